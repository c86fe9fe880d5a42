"""That the benchmarks run and compare like with like. Nothing here looks at a time."""

import json
import os
import re
import sys

import chart
import compilers
import contenders
import formats
import gpu
import jax
import jax.numpy as jnp
import mock_driver
import pytest
import reference_models as models
import roofline
import run as benchmark
import time_rewrites
import time_workloads
import workloads

from tests.helpers import error


def rows_of(module, monkeypatch, tmp_path, *args):
    monkeypatch.setattr(sys, "argv", ["benchmark", *args, "--json", str(tmp_path / "out.json")])
    module.main()
    return json.loads((tmp_path / "out.json").read_text())["rows"]


@pytest.mark.parametrize("name", contenders.installed())
def test_every_contender_takes_the_same_step(name):
    params, x = models.materialise(models.stack_args(2, 16))

    def movement(make):
        init, step = make(models.stack_loss, None)
        state, _ = step(init(jax.tree.map(jnp.copy, params)), x)
        return jax.tree.map(jnp.subtract, getattr(state, "params", state[0]), params)

    assert error(movement(contenders.installed()[name]), movement(contenders.float32)) < 1e-2


def test_the_cpu_benchmark_at_toy_size(monkeypatch, tmp_path):
    rows = rows_of(benchmark, monkeypatch, tmp_path, "--toy", "--rounds", "2", "--work", "update")
    ratios = {row["contender"]: row["over by hand"] for row in rows}
    assert ratios.keys() == {"float32", *contenders.installed()}
    assert ratios[contenders.BASELINE] == 1


@pytest.mark.parametrize("length", [16, 17])
@pytest.mark.parametrize("causal", [False, True])
def test_the_experts_attention_is_the_models(length, causal):
    qkv = jax.random.normal(jax.random.key(0), (3, 2, length, 2, 64))
    fused = models.fused_attention(*qkv, causal, implementation="xla")
    assert error(fused, models.plain_attention(*qkv, causal)) < 1e-2  # A GPU multiplies in TF32.


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.IN_PYTORCH)
def test_a_pytorch_twin_has_the_jax_models_loss_and_gradient(name):
    torch = pytest.importorskip("torch")
    import torch_amp

    workload = workloads.toy(name)
    args = models.seeded(workload.args)
    with jax.default_matmul_precision("highest"):
        loss, grads = jax.jit(jax.value_and_grad(workload.loss))(*args)
    params, *batch = torch_amp.tensors(args, "cpu")
    weights = [x.requires_grad_() for x in jax.tree.leaves(params)]
    twin = torch_amp.LOSSES[workload.loss.__name__](params, *batch)
    twin_grads = [g.numpy() for g in torch.autograd.grad(twin, weights)]
    expected = jax.tree.leaves(torch_amp.tensors([jax.device_get(grads)], "cpu"))
    assert twin.item() == pytest.approx(float(loss), rel=1e-5)
    assert error(twin_grads, [g.numpy() for g in expected]) < 1e-3


@pytest.mark.slow
def test_timing_a_workload_at_toy_size(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("PYTHONPATH", str(gpu.ROOT), prepend=os.pathsep)
    rows = rows_of(time_workloads, monkeypatch, tmp_path, "vit_b", "--toy", "--rounds", "2")
    ours, expert, pytorch = rows
    assert ours["first loss"] == pytest.approx(expert["first loss"], rel=0.01)
    assert ours["over expert"] == ours["ms"] / expert["ms"]
    assert bool(ours["estimate ms"]) == bool(roofline.chip_of(jax.devices()[0].device_kind))
    assert pytorch["note"] == "not installed"


def test_a_workload_that_is_out_of_time_fails_with_its_table(monkeypatch, tmp_path, capsys):
    with pytest.raises(SystemExit, match="no timing for mixed_bfloat16, expert"):
        rows_of(time_workloads, monkeypatch, tmp_path, "gpt2", "--toy", "--seconds", "0.01")
    assert "out of time" in capsys.readouterr().out


def test_the_gpu_run_has_a_part_for_each_workload():
    assert gpu.WORKLOADS == tuple(workloads.WORKLOADS)
    assert time_workloads.SECONDS < gpu.SECONDS < 8 * 60


@pytest.mark.parametrize("has_driver", [False, True])
def test_the_mock_driver_never_replaces_a_real_one(monkeypatch, has_driver):
    def load(name):
        if name == "libcuda.so.1" and not has_driver:
            raise OSError(name)

    built = []
    monkeypatch.setattr(mock_driver.ctypes, "CDLL", load)
    monkeypatch.setattr(mock_driver, "_installed_file", lambda package, pattern: pattern)
    monkeypatch.setattr(mock_driver, "_build_and_load", lambda: built.append("mock"))
    mock_driver.load_unless_real.__wrapped__()
    assert built == ([] if has_driver else ["mock"])


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr(compilers, "_GPU_PACKAGES", {"jax": "0.1."})
    assert not compilers.available("H100")
    with pytest.raises(SystemExit, match=r"needs jax==0\.1\.\*"):
        compilers.require("H100")


def test_missing_peers_are_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "jmp", None)
    assert "jmp" not in contenders.installed()


@pytest.mark.slow
def test_the_formats_benchmark_at_toy_size(monkeypatch, tmp_path):
    rows = rows_of(formats, monkeypatch, tmp_path, "--toy", "--only", "^(Flax )?FP8$")
    errors = {row["contender"]: float(row["gradient error"][:-1]) for row in rows}
    assert errors["FP8"] < 1.1 * errors["Flax FP8"] and all("ms" in row for row in rows)


@pytest.mark.parametrize(
    "part, outcome",
    [
        (gpu.Part(["-c", "import jmp_scaling"]), "passed"),
        (gpu.Part(["-c", "1 / 0"]), "failed in"),
        (gpu.Part(["-c", "pass"], needs=("no_such_package",)), "skipped"),
    ],
)
def test_how_a_part_of_the_gpu_run_ends(part, outcome):
    assert gpu.run(part)[0].startswith(outcome)


def test_a_part_of_the_gpu_run_is_stopped_in_time():
    assert "out of time" in gpu.run(gpu.Part(["-c", "while True: pass"]), seconds=0.1)[0]


def test_the_gpu_run_writes_one_report(monkeypatch, tmp_path):
    parts = {"good": gpu.Part(["-c", "print(6 * 7)"]), "bad": gpu.Part(["-c", "1 / 0"])}
    monkeypatch.setattr(gpu, "parts", lambda *_: parts)
    monkeypatch.setattr(sys, "argv", ["gpu", "--toy", "--report", str(tmp_path / "report")])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    text = (tmp_path / "report").read_text()
    assert re.search(r"(?s)## good: passed.*42.*## bad: failed.*ZeroDivisionError", text)


def test_the_chart_has_a_bar_for_each_of_our_ratios():
    ways = {"expert": 1, "mixed_bfloat16": 0.9, "mixed_float8": 0.7}
    rows = [
        {"workload": "gpt2", "way": way, "time ratio": ratio, "temp ratio": ratio / 2}
        for way, ratio in ways.items()
    ]
    widths = [[bar.get_width() for bar in axes.patches] for axes in chart.draw(rows).axes]
    assert widths == [[0.9, 0.7], [0.45, 0.35]]


def test_timing_the_rewrites_at_toy_size():
    rows = time_rewrites.measure("convnet", benchmark.works(toy=True)["convnet"], rounds=2)
    assert "batch_norm" in [row["rewrite"] for row in rows]
    assert all(row["time ratio"] > 0 and row["peak memory ratio"] > 0 for row in rows)
