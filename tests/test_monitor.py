import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jmp_scaling as js


def metrics(loss=1.0, scale=8.0, streak=0):
    return js.StepMetrics(
        *map(jnp.asarray, (loss, 0, np.equal(streak, 0), scale, 2 * np.asarray(loss), streak))
    )


def test_history_epochs_and_the_bar(capsys):
    with js.Monitor(4, description="run") as monitor:
        for step in (metrics(1.0), metrics(np.inf, streak=1), metrics(3.0, 4.0)):
            monitor.update(step)
        first = monitor.end_epoch()
        monitor.update(metrics(5.0, 4.0))
    assert first == dict(epoch=1, steps=3, loss=2, grad_norm=4, loss_scale=4, skipped=1)
    assert monitor.end_epoch()["loss"] == 5 and len(monitor.epochs) == 2
    assert pd.DataFrame(monitor.history).query("~applied").step.tolist() == [1]
    assert "4/4" in (bar := capsys.readouterr().err) and "loss=5, scale=4, skips=1" in bar
    with pytest.raises(ValueError, match="no steps"):
        monitor.end_epoch()


def test_it_does_not_wait_for_the_device(monkeypatch):
    monkeypatch.setattr("jmp_scaling._monitor._is_ready", lambda x: False)
    monitor, step = js.Monitor(progress=False, on_stuck="raise"), metrics(streak=99)
    for _ in range(1000):
        monitor.update(step)
    with pytest.raises(FloatingPointError):
        monitor.close()
    assert len(monitor.history["loss"]) == 1000


def test_stacked_steps():
    monitor = js.Monitor(progress=False)
    monitor.update(metrics(np.arange(5000.0), np.full(5000, 8.0), np.zeros(5000, int)))
    assert monitor.history["loss"].tolist() == monitor.history["step"].tolist() == list(range(5000))


@pytest.mark.parametrize(
    "loss, scale, message",
    [
        (np.nan, 8.0, "step 24: 25 steps.*loss itself is nan"),
        (1.0, 1.0, "step 2: 3 steps.*floor of 1.*itself is finite"),
    ],
)
def test_a_stuck_run_warns_once(loss, scale, message):
    with (
        pytest.warns(RuntimeWarning, match=f"{message}.*diagnose") as caught,
        js.Monitor(progress=False) as monitor,
    ):
        for streak in range(1, 200):
            monitor.update(metrics(loss, scale, streak))
    assert len(caught) == 1


def test_finding_the_scale_at_the_start_is_not_stuck():
    with js.Monitor(progress=False, on_stuck="raise") as monitor:
        for streak in [*range(1, 17), 0]:
            monitor.update(metrics(scale=2.0 ** (17 - streak), streak=streak))
    assert monitor.end_epoch()["skipped"] == 16


def test_misuse(monkeypatch):
    with pytest.raises(TypeError, match="StepMetrics"):
        js.Monitor(progress=False).update({"loss": 1.0})
    with pytest.raises(ValueError, match="'warn' or 'raise'"):
        js.Monitor(on_stuck="ignore")
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tqdm"):
        js.Monitor()


def test_a_run_that_skips_nothing_can_be_stuck_too():
    with (
        pytest.raises(FloatingPointError, match="25 losses in a row"),
        js.Monitor(progress=False, on_stuck="raise") as monitor,
    ):
        for _ in range(25):
            monitor.update(metrics(np.nan))


def test_metrics_of_unequal_shapes():
    with pytest.raises(ValueError, match="one value a step"):
        js.Monitor(progress=False).update(metrics(np.ones(4)))


def with_aux(aux, shape=()):
    one = np.ones(shape, np.float32)
    return js.StepMetrics(one, aux, one > 0, one, one, np.zeros(shape, np.int32))


def test_scalars_in_aux_join_the_history():
    monitor = js.Monitor(progress=False)
    monitor.update(with_aux({"tokens": 2**24 + 1, "logits": jnp.ones(3), "name": "x"}))
    monitor.update(with_aux({"loss": jnp.bfloat16(0.5), "parts": {"z": jnp.array(True)}}))
    monitor.update(with_aux({"tokens": jnp.array([3, 4])}, shape=(2,)))
    extra = {k: v for k, v in monitor.history.items() if k in ("tokens", "aux/loss", "parts/z")}
    assert len(monitor.history) == 9
    np.testing.assert_equal(extra["tokens"], [2**24 + 1, np.nan, 3, 4])
    np.testing.assert_equal(extra["aux/loss"], [np.nan, 0.5, np.nan, np.nan])
    np.testing.assert_equal(extra["parts/z"], [np.nan, 1, np.nan, np.nan])


def test_log_gets_each_step_once_as_plain_numbers():
    rows = []
    with js.Monitor(progress=False, log=rows.append) as monitor:
        for i in range(3):
            monitor.update(with_aux(jnp.float32(i)))
    assert [(row["step"], row["aux"]) for row in rows] == [(0, 0), (1, 1), (2, 2)]
    assert {type(x) for x in rows[0].values()} == {int, float, bool}
