import jax
import pytest
from jax import lax

from jmp_scaling._graph import dataflow

REACHES = dataflow.Flow(False, lambda _, node, facts: [any(facts)] * len(node.outputs))
IS_NEEDED = dataflow.Flow(
    False, lambda _, node, facts: [any(facts)] * len(node.inputs), predicate=True
)


def shift(carry):
    """The first value reaches the third only in the second iteration, and never the fourth."""
    return carry[0], carry[0] * 2, carry[1] * 2, carry[3] * 2


LOOPS = {
    "scan": lambda *xs: lax.scan(lambda carry, _: (shift(carry), None), xs, length=3)[0],
    "while": lambda *xs: lax.while_loop(lambda carry: carry[0] < 0, shift, xs),
    "nested": lambda *xs: lax.fori_loop(0, 2, lambda _, carry: jax.checkpoint(shift)(carry), xs),
}


def frame_of(fn, count):
    return dataflow.Frame(jax.make_jaxpr(fn)(*[1.0] * count))


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_is_repeated_to_a_fixed_point_in_both_directions(loop):
    frame = frame_of(loop, 4)
    facts = dataflow.forward(REACHES, frame, [True, False, False, False])
    assert facts.of(frame, frame.graph.outputs) == [True, True, True, False]
    facts = dataflow.backward(IS_NEEDED, frame, [False, False, True, False])
    may_not_run = loop is LOOPS["while"]
    assert facts.of(frame, frame.inputs) == [True, True, may_not_run, False]


def test_each_call_of_one_jaxpr_has_its_own_facts():
    double = jax.checkpoint(lambda x: 2 * x)
    frame = frame_of(lambda x, y: (double(x), double(y)), 2)
    facts = dataflow.forward(REACHES, frame, [True, False])
    assert facts.of(frame, frame.graph.outputs) == [True, False]


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_condition_is_needed_if_the_results_are(is_needed):
    frame = frame_of(lambda x, y: lax.cond(x > 0, lambda: y, lambda: -y), 2)
    assert (
        dataflow.backward(IS_NEEDED, frame, [is_needed]).of(frame, frame.inputs) == [is_needed] * 2
    )
