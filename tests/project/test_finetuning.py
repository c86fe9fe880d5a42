"""The Llama example, on tiny random models."""

import json
import shutil

import finetune_llama
import jax
import llama
import numpy as np
import pytest
from safetensors.flax import load_file

import jmp_scaling as js
from tests.helpers import DATA, bits, numbers

WORDS = {str(i): i for i in range(32)}
TOKENIZER = {"model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "0"}}
TOKENIZER |= {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}


def copy_of(name, tmp_path):
    folder = shutil.copytree(DATA / "tiny_models" / name, tmp_path / name)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


@pytest.fixture
def folder(tmp_path):
    return copy_of("llama", tmp_path)


@pytest.fixture
def finetune(call, folder, tmp_path):
    (tmp_path / "text").write_text(" ".join(str(i * i % 31) for i in range(2000)))
    fixed = "--model", folder, "--text", tmp_path / "text"
    return lambda *args: call(finetune_llama, *fixed, *args).out


@pytest.mark.parametrize("name, expected", [("llama", 4.118671), ("qwen2", 3.799561)])
def test_the_loss_is_that_of_transformers(tmp_path, name, expected):
    params, loss_fn, _ = llama.load(str(copy_of(name, tmp_path)))
    loss = js.autocast(loss_fn, "float32", widen_params=True)
    with jax.default_matmul_precision("highest"):
        assert float(loss(params, (np.arange(80) ** 2 % 31).reshape(2, 40))) == pytest.approx(
            expected
        )


@pytest.mark.slow
def test_16_bit_runs_end_near_float32s(finetune):
    policies = "float32", "mixed_bfloat16", "mixed_float16"
    runs = [
        numbers(r"loss \w+: ([\d.]+)", finetune("--policy", p, "--steps", 100)) for p in policies
    ]
    (before, exact), *others = runs
    assert exact < 0.9 * before
    assert [after for _, after in others] == pytest.approx([exact] * 2, rel=0.01)


@pytest.mark.slow
def test_it_resumes_exactly_and_writes_its_adapters(finetune, tmp_path):
    saving = "--checkpoint", tmp_path / "saved"
    finetune("--steps", 2, *saving)
    assert "resuming after step 2" in finetune("--steps", 4, *saving, "--output", tmp_path / "a")
    finetune("--steps", 4, "--output", tmp_path / "b")
    resumed, whole = (load_file(tmp_path / name) for name in "ab")
    assert bits(resumed) == bits(whole)
    assert whole["model.layers.1.self_attn.v_proj.lora_B.weight"].any()
    with pytest.raises(SystemExit, match="holds a run with another"):
        finetune("--rank", 4, *saving)


@pytest.mark.slow
def test_all_weights_are_written_as_a_model_that_loads(finetune, tmp_path):
    trained = copy_of("llama", tmp_path / "trained")
    for file in trained.glob("model*"):
        file.unlink()
    first = finetune("--rank", 0, "--steps", 3, "--output", trained / "model.safetensors")
    second = finetune("--rank", 0, "--steps", 1, "--model", trained)
    assert numbers(r"after: ([\d.]+)", first) == numbers(r"before: ([\d.]+)", second)


@pytest.mark.slow
def test_qlora_learns_and_resumes(finetune, tmp_path):
    options = "--base", "nvfp4", "--checkpoint", tmp_path / "saved"
    before, middle = numbers(r"loss \w+: ([\d.]+)", finetune(*options, "--steps", 20))
    assert numbers(r"after: ([\d.]+)", finetune(*options, "--steps", 40))[0] < middle < before


def configure(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def retokenize(**changes):
    return lambda folder: (folder / "tokenizer.json").write_text(
        json.dumps(TOKENIZER | changes), "utf-8-sig"
    )


def test_a_tokenizers_own_truncation_is_ignored(folder):
    retokenize(truncation={"max_length": 3, "strategy": "LongestFirst", "stride": 0})(folder)
    assert llama.load(str(folder))[2].encode("1 2 3 4 5").ids == [1, 2, 3, 4, 5]


def test_the_model_is_never_written_over(finetune, folder):
    with pytest.raises(SystemExit, match="would spoil the model"):
        finetune("--output", folder / "model.safetensors")


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda folder: (folder / "config.json").unlink(), "lacks config.json"),
        (lambda folder: (folder / SHARD).unlink(), "a shard may be missing"),
        (cut(SHARD), f"{SHARD} is damaged"),
        (cut("config.json"), "config.json is damaged"),
        (cut("tokenizer.json"), "tokenizer.json is damaged"),
        (retokenize(model=TOKENIZER["model"] | {"vocab": WORDS | {"1": 99}}), "gives the id 99"),
        (configure(model_type="gpt2"), "is a gpt2 model"),
        (configure(intermediate_size=64), "not as floats of shape"),
        (configure(num_hidden_layers=1), "would not use"),
        (configure(vocab_size=None), "lacks 'vocab_size'"),
        (configure(rope_parameters={"rope_type": "yarn"}), "rope type 'yarn'"),
    ],
)
def test_a_bad_model_gets_one_line(finetune, folder, spoil, message):
    spoil(folder)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        finetune()


def test_an_output_that_cannot_be_written_is_refused_before_training(finetune, tmp_path):
    with pytest.raises(SystemExit, match="cannot write"):
        finetune("--output", tmp_path / "missing" / "file")
