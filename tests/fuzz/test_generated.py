"""The share of `make fuzz` that runs with the other tests.

A file in `kept/` is a program that once failed, or one whose first line lists rewrites that it
fires. Together those lines name every rewrite.
"""

import re

import jax
import pytest

import jmp_scaling as js
from jmp_scaling._rewrites.attention import softmax_from_result
from tests.fuzz import batches, oracle, run

SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(run.KEPT.glob("*.txt"))}


@pytest.fixture(autouse=True)
def needs_a_true_cpu(pytestconfig):
    if jax.default_backend() != "cpu" or pytestconfig.getoption("--rehearse-gpu"):
        pytest.skip("The oracle's bounds are too tight for TF32.")


def must_fire(source):
    return set(" ".join(re.findall(r"^# Fires: (.*)", source)).split())


@pytest.mark.parametrize("name", SOURCES)
def test_a_kept_program(name):
    check = batches.check if "'slices'" in SOURCES[name] else oracle.check
    assert set(check(SOURCES[name])) >= must_fire(SOURCES[name])


def test_the_kept_programs_fire_every_rewrite():
    assert (
        set().union(*map(must_fire, SOURCES.values()))
        == set(js.list_rewrites()) - run.NEED_AN_EXTRA
    )


@pytest.mark.parametrize("of_batches", [False, True])
def test_seeded_programs(of_batches):
    tally = run.Tally(of_batches)
    run.search(tally.strategy, tally.check, seed=0, count=8, shrink=False)
    assert tally.passed


def test_an_error_of_one_percent_in_a_rewrite_is_found(monkeypatch):
    apply = softmax_from_result.NarrowSoftmax.apply

    def spoiled(self, subgraph, args):
        scores = 1.01 * args[0] - jax.lax.stop_gradient(0.01 * args[0])
        return apply(self, subgraph, [scores, *args[1:]])

    source = """
settings, options = {"policy": "mixed_bfloat16", "derivative": "grad", "gpu": False}, {}
params, batch = dict(k=normal(0, (8, 16)), v=normal(1, (16, 8))), dict(x=normal(2, (4, 8)))
def loss(p, b):
    return read(jax.nn.softmax(b["x"] @ p["k"]) @ p["v"]), []
"""
    assert "softmax_from_result" in oracle.check(source)
    monkeypatch.setattr(softmax_from_result.NarrowSoftmax, "apply", spoiled)
    with pytest.raises(AssertionError, match=r"\['k'\], unrounded: off by"):
        oracle.check(source)


def test_a_failure_shrinks_to_a_small_program():
    def check(source):
        assert "reduce_window" not in source, source

    with pytest.raises(AssertionError) as raised:
        run.search(run.Tally().strategy, check, seed=0, count=200)
    body = str(raised.value).split("def loss")[1].split("return")[0]
    assert len(body.splitlines()) < 15
