"""`dot_general` with FP8 operands, forward and backward."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._formats.format import Format
from jmp_scaling._formats.quantize import Quantized, round_with_scale, scale_for, to_format
from jmp_scaling._formats.recipe import Recipe
from jmp_scaling._jaxpr.cuts import dot_labels
from jmp_scaling._jaxpr.linear import linear
from jmp_scaling._jaxpr.markers import QUANTIZED_SCOPE
from jmp_scaling._jaxpr.target import Target, by_target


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
    recipe: Recipe,
    *,
    lhs_is_gradient: bool = False,
    out_sharding: Any = None,
    accumulated: tuple[int, ...] = (),
) -> jax.Array:
    """`lax.dot_general` in an FP8 recipe, with a float32 result.

    Forward mode multiplies bfloat16 tangents by the same FP8 operands. `accumulated` lists the
    operands whose gradients are added up over micro-batches.
    """
    lhs, rhs = (lax.convert_element_type(x, jnp.float32) for x in (lhs, rhs))
    sides = _label(lhs, rhs, dimension_numbers, out_sharding)
    left, right, out = sides

    def forward(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, Quantized, Quantized]:
        formats = recipe.input_gradient if lhs_is_gradient else recipe.forward
        a = to_format(lhs, formats.lhs, left.shared_with(right, out))
        b = to_format(rhs, formats.rhs, right.shared_with(left, out))
        scale = _align(a.scale, left, out) * _align(b.scale, right, out)
        if lhs_is_gradient:
            return _gradient_product(a.values, b.values, scale, *sides), a, b
        with jax.named_scope(QUANTIZED_SCOPE):
            product = _contract(a.values, b.values, *sides)
        return product * scale, a, b

    @jax.custom_jvp
    def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return forward(lhs, rhs)[0]

    @functools.partial(dot.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result, *operands = forward(*primals)
        # A checkpoint passes what it keeps through `reduce_precision` if the forward pass uses it
        # too, and on jax 0.10 that makes NaN of E4M3 values above 240. A named copy is spared.
        a, b = (q._replace(values=checkpoint_name(q.values, "fp8_operand")) for q in operands)
        gradient = recipe.input_gradient.lhs
        terms = [
            linear(
                functools.partial(_tangent, own, other, out),
                functools.partial(_cotangent, own, other, out, gradient, side in accumulated),
                [tangents[side]],
                fixed,
                like=result,
            )
            for side, own, other, fixed in [(0, left, right, b), (1, right, left, a)]
            if not isinstance(tangents[side], SymbolicZero)
        ]
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    return dot(lhs, rhs)


def _tangent(
    own: _Side, other: _Side, out: _Side, tangents: list[Any], values: jax.Array, scale: jax.Array
) -> jax.Array:
    operands = tangents[0].astype(jnp.bfloat16), values.astype(jnp.bfloat16)
    return _contract(*operands, own, other, out) * _align(scale, other, out)


def _cotangent(
    own: _Side,
    other: _Side,
    out: _Side,
    format: Format,
    accumulated: bool,
    cotangent: jax.Array,
    values: jax.Array,
    scale: jax.Array,
) -> list[jax.Array]:
    # Each order of rounding and measuring is the one with which XLA moves fewer bytes.
    if format.block == "row":
        # The saved operand's scales now lie along the contraction, so they go into the cotangent.
        g = to_format(
            _via_bfloat16(cotangent) * _align(scale, other, out),
            format,
            out.shared_with(other, own),
        )
        scale = _align(g.scale, out, own)
    else:
        g = round_with_scale(
            _via_bfloat16(cotangent), scale_for(cotangent, format.dtype, None), format.dtype
        )
        scale = scale * g.scale
    product = _product_per_device if accumulated else _gradient_product
    return [product(g.values, values, scale, out, other, own)]


def _via_bfloat16(x: jax.Array) -> jax.Array:
    """`x` by way of a bfloat16 buffer. It must wait in memory while its maximum is found."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16)).astype(jnp.float32)


def _label(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, out_sharding: Any
) -> tuple[_Side, _Side, _Side]:
    (left, right), out = dot_labels(lhs.ndim, rhs.ndim, dimension_numbers)
    shardings = (jax.typeof(x).sharding for x in (lhs, rhs))
    first, second = (s if s.mesh.explicit_axes else None for s in shardings)
    return _Side(left, first), _Side(right, second), _Side(out, out_sharding)


def _gradient_product(g: jax.Array, x: jax.Array, scale: jax.Array, *sides: _Side) -> jax.Array:
    """A product of a backward pass, times `scale`."""

    # On FP8 hardware the default precision selects a faster, coarser accumulator. Gradients sum
    # over whole batches, and need the exact one.
    def product(g: Any, x: Any, precision: Any = lax.Precision.HIGHEST) -> list[Any]:
        with jax.named_scope(QUANTIZED_SCOPE):
            return [_contract(g, x, *sides, precision=precision)]

    def choose(target: Target) -> Any:
        # Before jax 0.12 Triton ignores HIGHEST. Devices without FP8 refuse this preset.
        if target.capability >= (8, 9) and jax.__version_info__ < (0, 12):
            return functools.partial(product, precision=lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
        return None

    return by_target(product, choose, g, x)[0] * scale


def _product_per_device(
    g: jax.Array, x: jax.Array, scale: jax.Array, left: _Side, right: _Side, out: _Side
) -> jax.Array:
    """`_gradient_product`, with each device's part of the batch scaled before they are added.

    XLA sums over devices once a step, and not once a micro-batch, only if nothing but a cast
    stands between the two sums.
    """
    axis = min(left.shared_with(right, out), default=0)
    label, sharding = left.labels[axis], jax.typeof(g).sharding
    if left.sharding is not None or right.sharding is not None:
        count = g.shape[axis] // sharding.shard_shape(g.shape)[axis]
    else:  # The types do not say how the batch is split. By custom it is along the first axis.
        count = next((n for n in map(sharding.mesh.shape.get, sharding.mesh.auto_axes) if n > 1), 1)
    if count == 1 or label in out.labels or g.shape[axis] % count:
        return _gradient_product(g, x, scale, left, right, out)

    def cut(z: jax.Array, side: _Side) -> tuple[jax.Array, _Side]:
        at = side.labels.index(label)
        parts = z.reshape(*z.shape[:at], count, -1, *z.shape[at + 1 :])
        return parts, side._replace(labels=(*side.labels[:at], -1, *side.labels[at:]))

    (g, left), (x, right) = cut(g, left), cut(x, right)
    stacked = out.sharding and out.sharding.update(
        spec=jax.P(sharding.spec[axis], *(None,) * len(out.labels))
    )
    scale = scale[None] if scale.ndim else scale
    parts = _gradient_product(g, x, scale, left, right, _Side((-1, *out.labels), stacked))
    total = lax.reduce_sum(parts.astype(jnp.bfloat16), [0], out_sharding=out.sharding)
    return total.astype(jnp.float32)


def _contract(
    a: jax.Array, b: jax.Array, left: _Side, right: _Side, out: _Side, *, precision: Any = None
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
        precision=precision or lax.Precision.DEFAULT,
        preferred_element_type=jnp.bfloat16,
        out_sharding=sharding,
    )
    return product.transpose([labels.index(label) for label in out.labels]).astype(jnp.float32)


def _align(scale: jax.Array, source: _Side, target: _Side) -> jax.Array:
    """An operand's scale, laid out to broadcast against a product that the operand is part of."""
    if scale.ndim == 0:
        return scale
    if jax.typeof(scale).sharding.mesh.explicit_axes:
        # The product may be sharded otherwise, and scales are small.
        scale = jax.sharding.reshard(scale, jax.typeof(scale).sharding.update(spec=jax.P()))
    kept = [source.labels.index(label) for label in target.labels if label in source.labels]
    summed = [axis for axis in range(scale.ndim) if axis not in kept]
    scale = scale.transpose(kept + summed).squeeze(tuple(range(len(kept), scale.ndim)))
    return jnp.expand_dims(
        scale, [i for i, x in enumerate(target.labels) if x not in source.labels]
    )
