import importlib
import itertools
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import jmp_scaling as js
from jmp_scaling import plot
from tests.helpers import normal

pyplot.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def deep():
    def loss(params, x):
        for w in params["$h_"]:
            x = x + jnp.tanh(x @ w)
        return jnp.mean(x * x)

    params = {"$h_": [normal(i, 8, 8, scale=0.1) for i in range(100)]}
    return js.diagnose(loss, "mixed_float16", loss_scale=16)(params, normal(0, 4, 8))


@pytest.mark.parametrize("draw", [plot.ranges, plot.errors])
@pytest.mark.parametrize("own_axes", [False, True])
def test_a_hundred_layers_are_legible(deep, draw, own_axes):
    given = pyplot.subplots()[1] if own_axes else None
    ax = draw(deep, given)
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert ax is given or len(boxes) == 100
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_scaling_shifts_the_histogram(deep):
    before, after = (patch.get_data() for patch in plot.exponents(deep).patches[:2])
    assert (after.edges - before.edges == 4).all() and before.values.sum() == pytest.approx(1)
    assert {text.get_text() for text in plot.exponents(deep, of="values").texts} == {
        "float16",
        "bfloat16",
        "FP8 E4M3",
        "FP8 E5M2",
    }


@pytest.mark.parametrize("steps", [10, 10**6])
def test_history_marks_skips(steps):
    applied = np.arange(steps) != steps // 2
    run = dict(
        step=np.arange(steps),
        loss=np.where(applied, 2, np.nan),
        loss_scale=np.ones(steps),
        applied=applied,
    )
    loss, skips = plot.history(run).lines
    assert skips.get_xdata().tolist() == [steps // 2]
    assert np.nanmax(loss.get_ydata()) == np.nanmin(loss.get_ydata()) == 2


def test_misuse():
    with pytest.raises(TypeError, match="Diagnosis"):
        plot.ranges({})
    with pytest.raises(ValueError, match="no steps"):
        plot.history(js.Monitor(progress=False))


@pytest.mark.parametrize("module, package", [("plot", "matplotlib"), ("nnx", "flax")])
def test_a_missing_extra_is_named(monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"jmp_scaling.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
        importlib.import_module(f"jmp_scaling.{module}")
