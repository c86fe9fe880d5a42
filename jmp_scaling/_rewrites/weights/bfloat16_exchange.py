"""Lets devices add up their gradients of a weight in bfloat16, as they do for a hand cast.

    x = table[tokens]  # With the tokens split over devices.

Each device sums its own tokens in float32, and rounds that partial sum once. This also applies to
the weight of the fused loss, and to the weights of bfloat16 matmuls in a step with `axis_name`.

Conditions: the policy computes in bfloat16, which cannot overflow in the sum.

Gain: half the bytes between devices.
"""

import math
from collections.abc import Iterator, Sequence

import jax
from jax import Array

from jmp_scaling._base.axes import is_partitioned
from jmp_scaling._base.blame import with_derivative
from jmp_scaling._formats.format import BFLOAT16, FLOAT32
from jmp_scaling._graph import indexing, parts
from jmp_scaling._graph.graph import Node
from jmp_scaling._graph.windows import without_explicit_axes
from jmp_scaling._jax import traits
from jmp_scaling._jax.derivatives import tangent_with_gradients
from jmp_scaling._jax.partial_sums import by_shard, most_shards, sum_of_shards
from jmp_scaling._rewrites.interface import Context, Match, Rewrite, Subgraph


def find(context: Context) -> Iterator[Match]:
    if not context.rewrites or context.options.policy.compute_dtype != BFLOAT16:
        return
    for node in context.graph.nodes if is_partitioned(context.graph.mesh) else ():
        if _is_embedding(node) and context.analysis.is_parameter(node.inputs[0]):
            rows = node.outputs[0]
            if (shards := math.gcd(rows.shape[0], most_shards(rows.aval, 0))) > 1:
                yield Match((node.index,), _Lookup(shards))


def _is_embedding(node: Node) -> bool:
    """Whether a node is `table[ids]`, for a float32 matrix and ids of a static shape."""
    if not parts.is_lookup(node.eqn, may_be_sharded=True) or traits.has_partial_sums(node.eqn):
        return False
    table, ids = node.inputs
    is_static = all(isinstance(n, int) and n for n in ids.shape)
    is_matrix = len(table.shape) == 2 and table.aval.dtype == FLOAT32
    return is_static and is_matrix and len(ids.shape) > 1 and not node.inside


class _Lookup(Rewrite):
    """A lookup whose gradient is a sum of `shards` partial sums, along the ids' first axis."""

    shards: int

    def apply(self, subgraph: Subgraph, args: Sequence[Array]) -> list[Array]:
        def look_up(table: Array, ids: Array) -> Array:
            return subgraph.as_written([table, ids])[0]

        def backward(cotangent: Array, table: Array, ids: Array) -> list[Array]:
            def of_shard(cotangent: Array, ids: Array) -> Array:
                gather = lambda table: indexing.bind_part(subgraph.eqn, [table, ids], (), {})[0]
                return jax.vjp(gather, table)[1](cotangent)[0]

            stacks = (by_shard(x, 0, self.shards) for x in (cotangent, ids))
            return [sum_of_shards(jax.vmap(of_shard)(*stacks))]

        def derivative(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            rows, sharding = look_up(*primals), jax.typeof(primals[0]).sharding
            gradients = without_explicit_axes(backward, [sharding])
            return rows, tangent_with_gradients(look_up, gradients, primals, {0: tangents[0]}, rows)

        return [with_derivative(look_up, derivative)(*args)]
