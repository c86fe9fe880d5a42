import codecs
import json
import re
import subprocess
import sys
import time

import corpus
import finetune_gpt2
import numpy as np
import pretrained
import pytest
import regression
import train_lm

import jmp_scaling as js
from tests.helpers import ROOT, bits, numbers

TEXT = "Größe, 大小 and size.\n" * 40


def test_regression(call, tmp_path):
    out = call(regression, "--epochs", 4, "--export", tmp_path / "w.npz").out
    losses = numbers(r"epoch +\d+ +loss ([\d.]+) +scale \d+ +skipped \d+", out)
    assert len(losses) == 4 and losses[-1] < losses[0] / 4
    assert "stored in float16, exported in float32" in out
    assert np.load(tmp_path / "w.npz")["hidden/w"].dtype == np.float32


def test_sharded():
    out = subprocess.check_output([sys.executable, ROOT / "examples/sharded.py"], text=True)
    losses = numbers(r"loss ([\d.]+)", out)
    assert losses[-1] < losses[0] / 4 and "sharded as P('data'" in out


@pytest.mark.slow
@pytest.mark.slowest
@pytest.mark.optimized
def test_the_language_model_agrees_across_policies(call):
    policies = ["float32", "mixed_float16", "mixed_bfloat16", "mixed_float8"]
    output = call(train_lm, "--steps", 100, "--policy", *policies)
    exact, *halves, fp8 = numbers(r"float\d+ +([\d.]+) +\d+ +\d+", output.out)
    assert "tokens/s" in output.out and "peak MiB" in output.out
    assert exact < 3.2 and "100/100" in output.err
    assert halves == pytest.approx([exact] * 2, rel=0.01) and fp8 == pytest.approx(exact, rel=0.02)


def test_its_layers_are_fp8_and_its_head_is_not():
    tokens = np.zeros((train_lm.ROWS, train_lm.LENGTH), np.int32)
    report = js.explain(train_lm.loss_fn, "mixed_float8")(train_lm.init_params(tokens), tokens)
    *layers, head = (row for row in report.rows if row.paths)
    assert {row.dtype for row in layers} == {"float8_e4m3fn"}
    assert head.dtype == "bfloat16"


@pytest.mark.slow
@pytest.mark.slowest
def test_it_resumes_after_a_kill_in_mid_save(call, tmp_path):
    import orbax.checkpoint as ocp

    def arguments(name):
        return [*"--policy f16 --steps 8 --save-every 2 --checkpoint".split(), str(tmp_path / name)]

    process = subprocess.Popen([sys.executable, train_lm.__file__, *arguments("killed")])
    try:
        while process.poll() is None and not list(tmp_path.glob("killed/*/[46]*tmp*")):
            time.sleep(0.002)
    finally:
        process.kill()
    assert process.wait() != 0
    resumed, whole = (call(train_lm, *arguments(name)).out for name in ("killed", "whole"))
    assert re.match(r"f16: resuming after step [246]\n", resumed)
    results = [out.splitlines()[-1].split()[:4] for out in (resumed, whole)]  # All but the speed.
    assert results[0] == results[1]
    with ocp.StandardCheckpointer() as checkpointer:
        first, second = (checkpointer.restore(path) for path in tmp_path.glob("*/*/8/default"))
    assert bits(first) == bits(second)
    with pytest.raises(SystemExit, match="another text, --steps"):
        call(train_lm, *arguments("whole"), "--steps", 50)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
    ],
    ids=["plain", "bom", "crlf", "utf-16"],
)
def test_text_files_as_people_save_them(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert corpus.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    "data, message",
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"short", "too short"),
        (b"caf\xe9 " * 99, "UTF-8"),
        (b"a\0" * 999, "NUL"),
    ],
    ids=["missing", "empty", "short", "latin-1", "binary"],
)
def test_bad_text_files_get_one_line(call, tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        call(train_lm, "--text", tmp_path / "text")


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        return pretrained.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=pretrained.FILES
        )
    except Exception as error:
        pytest.skip(f"The Hugging Face hub cannot be reached: {type(error).__name__}")


@pytest.mark.parametrize("policy, limit", [("mixed_float16", 1), ("mixed_bfloat16", 5)])
@pytest.mark.slow
@pytest.mark.slowest
def test_distilgpt2(call, distilgpt2, policy, limit):
    out = call(finetune_gpt2, "--model", distilgpt2, "--policy", policy, "--steps", 3).out
    ours, whole_model = numbers(r"error, .*: ([\d.]+|nan)%", out)
    before, after = numbers(r"held-out loss \w+: ([\d.]+)", out)
    assert 0 < ours < limit and (whole_model > 50 or policy == "mixed_bfloat16")
    assert after <= before < 5


@pytest.mark.slow
def test_another_seed_is_refused_and_a_folder_that_records_none_resumes(call, tmp_path):
    arguments = ["--policy", "f32", "--steps", 1, "--checkpoint", tmp_path, "--seed"]
    call(train_lm, *arguments, 1)
    with pytest.raises(SystemExit, match="another .* --seed"):
        call(train_lm, *arguments, 2)
    (file,) = tmp_path.glob("*/1/_CHECKPOINT_METADATA")
    saved = json.loads(file.read_text())
    saved["custom_metadata"] = {
        k: saved["custom_metadata"][k] for k in ("text", "steps", "weights")
    }
    file.write_text(json.dumps(saved))
    printed = call(train_lm, *arguments, 1)
    assert "resuming after step 1" in printed.out and "does not record its seed" in printed.err


@pytest.mark.slow
@pytest.mark.slowest
def test_a_truncated_checkpoint_gets_one_line(call, tmp_path):
    arguments = ["--policy", "f32", "--steps", 2, "--checkpoint", tmp_path]
    call(train_lm, *arguments)
    for file in tmp_path.glob("*/2/default/**/d/*"):
        file.write_bytes(file.read_bytes()[:9])
    command = [sys.executable, train_lm.__file__, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert re.fullmatch(r"error: the checkpoint .* is damaged or cut short.*\n", result.stderr)
