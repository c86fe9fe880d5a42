"""The Llama example's merged model, and how the examples write their results."""

import errno
import json

import jax
import llama
import numpy as np
import outputs
import pytest
from reference import in_float32

from tests.helpers import numbers
from tests.project.test_finetuning import finetune, folder  # noqa: F401

# ruff: noqa: F811


def test_a_small_adapter_survives_merging_into_a_bfloat16_weight():
    a, b = np.full((1, 4), 2.0**-6, np.float32), np.full((2, 1), 2.0**-6, np.float32)
    params = {"q/weight": np.ones((2, 4), "bfloat16"), "q/lora_A/weight": a, "q/lora_B/weight": b}
    ((name, weight),) = llama.merged(params).items()
    assert name == "q/weight" and weight.tolist() == [[1 + 2**-12] * 4] * 2


def test_a_quantized_base_is_merged_with_the_values_that_training_saw(folder):
    params, loss_fn, _ = llama.load(str(folder))
    params = llama.with_quantized_layers(llama.with_adapters(params, 2), "int8")
    params |= {path: x + 0.1 for path, x in params.items() if "lora_B" in path}
    loss = jax.jit(in_float32(loss_fn))
    tokens = (np.arange(80) ** 2 % 31).reshape(2, 40)
    np.testing.assert_allclose(loss(llama.merged(params), tokens), loss(params, tokens), 1e-4)


@pytest.mark.slow
def test_the_merged_folder_loads_with_the_trained_loss(finetune, folder, tmp_path):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    first = finetune("--steps", 5, "--merged", (merged := tmp_path / "merged"))
    before, after = numbers(r"loss \w+: ([\d.]+)", first)
    assert after < before - 0.01
    second = finetune("--steps", 1, "--model", merged)
    assert numbers(r"before: ([\d.]+)", second) == pytest.approx([after], abs=1e-4)
    assert json.loads((merged / "config.json").read_text())["dtype"] == "float32"
    assert (merged / "chat_template.jinja").read_text() == "{{ messages }}"
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    "args, message",
    [
        ("--merged llama", "exists"),
        ("--merged text", "exists"),
        ("--merged missing/new", "cannot write in"),
        ("--merged text/new", "cannot write in"),
        ("--merged new --checkpoint new/saved", "a folder of its own"),
        ("--merged new --output new", "a folder of its own"),
        ("--output text", "would overwrite the text"),
    ],
)
def test_a_bad_destination_is_refused_early(finetune, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(llama, "load")
    with pytest.raises(SystemExit, match=message):
        finetune(*args.split())


@pytest.mark.parametrize(
    "failure, raised",
    [(OSError(errno.ENOSPC, "Disk full"), SystemExit), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_things_as_they_were(tmp_path, failure, raised):
    (old := tmp_path / "old").write_text("whole")
    for path in old, tmp_path / "new":
        with pytest.raises(raised), outputs.staged(path) as draft:
            draft.write_text("half")
            raise failure
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "whole"


def test_a_folder_that_appears_during_training_is_kept_and_so_is_the_result(tmp_path):
    (taken := tmp_path / "taken").mkdir()
    (taken / "file").write_text("theirs")
    with pytest.raises(SystemExit, match="The result is in"), outputs.staged(taken) as draft:
        draft.mkdir()
        (draft / "file").write_text("ours")
    assert [(path / "file").read_text() for path in (taken, draft)] == ["theirs", "ours"]
