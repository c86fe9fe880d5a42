"""`dot_general` with FP8 operands, forward and backward."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._fp8.linear import linear
from jmp_scaling._fp8.quantize import E4M3, E5M2, Quantized, quantize, rounded, scale_for

SCOPE = "fp8_matmul"  # Tells `fp8_kernels` which of a compiled program's matmuls were meant as FP8.


class _Side(NamedTuple):
    """An operand or a result, with its axes labelled as in an einsum."""

    labels: tuple[int, ...]
    sharding: Any  # None unless the mesh has explicit axes.

    def shared_with(self, other: "_Side", result: "_Side") -> tuple[int, ...]:
        """The axes that are summed away in a product with `other`."""
        summed = set(other.labels) - set(result.labels)
        return tuple(axis for axis, label in enumerate(self.labels) if label in summed)


def fp8_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: Any,
    *,
    by_row: bool,
    lhs_is_gradient: bool = False,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general` in E4M3, with E5M2 cotangents and a float32 result.

    Forward mode multiplies bfloat16 tangents by the same FP8 operands.
    """
    lhs, rhs = (lax.convert_element_type(x, jnp.float32) for x in (lhs, rhs))
    sides = _label(lhs, rhs, dimension_numbers, out_sharding)
    left, right, out = sides

    def forward(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, Quantized, Quantized]:
        axes = (
            (left.shared_with(right, out), right.shared_with(left, out)) if by_row else (None,) * 2
        )
        a = quantize(lhs, E5M2 if lhs_is_gradient else E4M3, axes[0])
        b = quantize(rhs, E4M3, axes[1])
        product = _fp8_contract(a.values, b.values, *sides, exact=lhs_is_gradient)
        return product * (_align(a.scale, left, out) * _align(b.scale, right, out)), a, b

    @jax.custom_jvp
    def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return forward(lhs, rhs)[0]

    @functools.partial(dot.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result, *operands = forward(*primals)
        # A checkpoint passes what it keeps through `reduce_precision` if the forward pass uses it
        # too, and on jax 0.10 that makes NaN of E4M3 values above 240. A named copy is spared.
        a, b = (q._replace(values=checkpoint_name(q.values, "fp8_operand")) for q in operands)
        terms = [
            linear(
                functools.partial(_tangent, own, other, out),
                functools.partial(_cotangent, own, other, out, by_row),
                tangent,
                *fixed,
            )
            for tangent, own, other, fixed in zip(
                tangents, (left, right), (right, left), (b, a), strict=True
            )
            if not isinstance(tangent, SymbolicZero)
        ]
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    return dot(lhs, rhs)


def _tangent(
    own: _Side, other: _Side, out: _Side, tangent: jax.Array, values: jax.Array, scale: jax.Array
) -> jax.Array:
    operands = tangent.astype(jnp.bfloat16), values.astype(jnp.bfloat16)
    return _contract(*operands, own, other, out, exact=False) * _align(scale, other, out)


def _cotangent(
    own: _Side,
    other: _Side,
    out: _Side,
    by_row: bool,
    cotangent: jax.Array,
    values: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    # Each order of rounding and measuring is the one with which XLA moves fewer bytes.
    if by_row:
        # The saved operand's scales now lie along the contraction, so they go into the cotangent.
        g = quantize(
            _stored(cotangent) * _align(scale, other, out), E5M2, out.shared_with(other, own)
        )
        scale = _align(g.scale, out, own)
    else:
        g = rounded(_stored(cotangent), scale_for(cotangent, E5M2, None), E5M2)
        scale = scale * g.scale
    return _fp8_contract(g.values, values, out, other, own, exact=True) * scale


def _stored(x: jax.Array) -> jax.Array:
    """`x` by way of a bfloat16 buffer. It must wait in memory while its maximum is found."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(jnp.float32)


def _label(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, out_sharding: Any
) -> tuple[_Side, _Side, _Side]:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers
    paired = dict(zip([*rhs_sum, *rhs_batch], [*lhs_sum, *lhs_batch], strict=True))
    left = tuple(range(lhs.ndim))
    right = tuple(paired.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
    out = (*lhs_batch, *(label for label in left + right if label not in paired.values()))
    shardings = (jax.typeof(x).sharding for x in (lhs, rhs))
    first, second = (s if s.mesh.explicit_axes else None for s in shardings)
    return _Side(left, first), _Side(right, second), _Side(out, out_sharding)


def _fp8_contract(a: jax.Array, b: jax.Array, *sides: _Side, exact: bool) -> jax.Array:
    with jax.named_scope(SCOPE):
        return _contract(a, b, *sides, exact=exact)


def _contract(
    a: jax.Array, b: jax.Array, left: _Side, right: _Side, out: _Side, *, exact: bool
) -> jax.Array:
    """The product of two unscaled operands, in float32 by way of bfloat16, which has its range."""
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in out.labels]
    summed = [label for label in shared if label not in out.labels]
    labels = batch + [label for label in left.labels + right.labels if label not in shared]
    sharding = out.sharding
    if sharding is not None and tuple(labels) != out.labels:
        spec = dict(zip(out.labels, sharding.spec, strict=False))
        sharding = sharding.update(spec=jax.P(*map(spec.get, labels)))

    def axes(group: list[int]) -> tuple[list[int], list[int]]:
        return [left.labels.index(i) for i in group], [right.labels.index(i) for i in group]

    product = lax.dot_general(
        a,
        b,
        (axes(summed), axes(batch)),
        # On FP8 hardware the default selects a faster, coarser accumulator. Gradients sum over
        # whole batches, and need the exact one.
        precision=lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,
        preferred_element_type=jnp.bfloat16,
        out_sharding=sharding,
    )
    return product.transpose([labels.index(label) for label in out.labels]).astype(jnp.float32)


def _align(scale: jax.Array, source: _Side, target: _Side) -> jax.Array:
    """An operand's scale, laid out to broadcast against a product that the operand is part of."""
    if scale.ndim == 0:
        return scale
    if jax.typeof(
        scale
    ).sharding.mesh.explicit_axes:  # The product may be sharded otherwise, and scales are small.
        scale = jax.sharding.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    kept = [source.labels.index(label) for label in target.labels if label in source.labels]
    summed = [axis for axis in range(scale.ndim) if axis not in kept]
    scale = scale.transpose(kept + summed).squeeze(tuple(range(len(kept), scale.ndim)))
    return jnp.expand_dims(
        scale, [i for i, x in enumerate(target.labels) if x not in source.labels]
    )
