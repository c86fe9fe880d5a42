import jax
import jax.numpy as jnp

from jmp_scaling._graph.graph import graph_of
from tests.constructs import W, X


def test_it_looks_through_calls_that_hold_no_matmul():
    inner = jax.jit(lambda x: jnp.sin(jax.jit(jnp.exp)(x)))
    graph = graph_of(jax.make_jaxpr(lambda x: jax.jit(jnp.matmul)(inner(x), W))(X))
    assert [(node.op, node.index) for node in graph.nodes] == [("exp", 0), ("sin", 0), ("jit", 1)]


def test_a_value_knows_its_maker_and_its_users():
    graph = graph_of(jax.make_jaxpr(lambda x: (jnp.sin(x) * x, x))(X))
    (x,), (sin, mul) = graph.inputs, graph.nodes
    assert x.users == [sin, mul]
    assert mul.inputs[0].maker is sin
    assert [value.is_output for value in (x, *sin.outputs, *mul.outputs)] == [True, False, True]
