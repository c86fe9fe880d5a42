"""A dot or a ragged dot with FP8 operands, forward and backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jmp_scaling._base.quantized import Quantized
from jmp_scaling._formats.format import FLOAT32, Format
from jmp_scaling._formats.quantize import round_with_scale, scale_for, to_format
from jmp_scaling._formats.recipe import Recipe
from jmp_scaling._formats.rounding import via_bfloat16
from jmp_scaling._jax.linear import linear
from jmp_scaling._ops.narrow_kernels import Sides, fp8_product
from jmp_scaling._ops.sides import Side, align, contract, cut, label


def fp8_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    *sizes: jax.Array,
    dimension_numbers: Any,
    recipe: Recipe,
    lhs_is_gradient: bool = False,
    out_sharding: Any = None,
    accumulated: tuple[int, ...] = (),
    wide_gradients: tuple[int, ...] = (),
) -> jax.Array:
    """`lax.dot_general`, or with `sizes` a ragged one, in an FP8 recipe and with a float32 result.

    Forward mode multiplies bfloat16 tangents by the same FP8 operands. `accumulated` lists the
    operands whose gradients are added up over micro-batches, and `wide_gradients` those whose
    gradients are stored in float32.
    """
    lhs, rhs = (lax.convert_element_type(x, jnp.float32) for x in (lhs, rhs))
    sides = label(lhs, rhs, dimension_numbers, out_sharding)
    left, right, out = sides

    def forward(lhs: Any, rhs: Any, *sizes: Any) -> tuple[jax.Array, Quantized, Quantized]:
        formats = recipe.input_gradient if lhs_is_gradient else recipe.forward
        a = to_format(lhs, formats.lhs, left.missing_from(out))
        b = to_format(rhs, formats.rhs, right.missing_from(out))
        scale = align(a.scale, left, out) * align(b.scale, right, out)
        product = fp8_product(a.values, b.values, *sizes, sides=sides, exact=lhs_is_gradient)
        return product * scale, a, b

    @jax.custom_jvp
    def dot(*args: jax.Array) -> jax.Array:
        return forward(*args)[0]

    @functools.partial(dot.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result, *operands = forward(*primals)
        # A checkpoint passes what it keeps through `reduce_precision` if the forward pass uses it
        # too, and on jax 0.10 that makes NaN of E4M3 values above 240. A named copy is spared.
        a, b = (q._replace(values=checkpoint_name(q.values, "fp8_operand")) for q in operands)
        terms = [
            linear(
                functools.partial(_tangent, own, other, out),
                functools.partial(
                    _cotangent,
                    (out, other, own),
                    recipe.input_gradient.lhs,
                    accumulated=side in accumulated,
                    stays_wide=side in wide_gradients,
                ),
                [tangents[side]],
                [*fixed, *primals[2:]],
                like=result,
            )
            for side, own, other, fixed in [(0, left, right, b), (1, right, left, a)]
            if not isinstance(tangents[side], SymbolicZero)
        ]
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    return dot(lhs, rhs, *sizes)


def _tangent(
    own: Side, other: Side, out: Side, tangents: list[Any], values: Any, scale: Any, *sizes: Any
) -> jax.Array:
    operands = tangents[0].astype(jnp.bfloat16), values.astype(jnp.bfloat16)
    product = contract(*operands, *sizes, sides=(own, other, out))
    return product.astype(FLOAT32) * align(scale, other, out)


def _cotangent(
    sides: Sides,
    format: Format,
    cotangent: jax.Array,
    values: jax.Array,
    scale: jax.Array,
    *sizes: jax.Array,
    accumulated: bool,
    stays_wide: bool,
) -> list[jax.Array]:
    out, other, own = sides
    # Each order of rounding and measuring is the one with which XLA moves fewer bytes.
    if format.block == "row":
        # The saved operand's scales now lie along the contraction, so they go into the cotangent.
        scaled = via_bfloat16(cotangent) * align(scale, other, out)
        g = to_format(scaled, format, out.missing_from(own))
        scale = align(g.scale, out, own)
    else:
        g = round_with_scale(
            via_bfloat16(cotangent), scale_for(cotangent, format.dtype, None), format.dtype
        )
        scale = scale * g.scale
    if accumulated and not sizes:
        return [_product_per_device(g.values, values, scale, out, other, own)]
    stays_wide &= format.block == "tensor"  # A kernel takes no more than one scale.
    product = fp8_product(g.values, values, *sizes, sides=sides, exact=True, stays_wide=stays_wide)
    return [product * scale]


def _product_per_device(
    g: jax.Array, x: jax.Array, scale: jax.Array, left: Side, right: Side, out: Side
) -> jax.Array:
    """A weight's gradient, with each device's part of the batch scaled before they are added.

    XLA sums over devices once a step, and not once a micro-batch, only if nothing but a cast
    stands between the two sums.
    """
    axis = min(left.missing_from(out), default=0)
    label, sharding = left.labels[axis], jax.typeof(g).sharding
    if left.sharding is not None or right.sharding is not None:
        count = g.shape[axis] // sharding.shard_shape(g.shape)[axis]
    else:  # The types do not say how the batch is split. By custom it is along the first axis.
        count = next((n for n in map(sharding.mesh.shape.get, sharding.mesh.auto_axes) if n > 1), 1)
    if count == 1 or label in out.labels or g.shape[axis] % count:
        return fp8_product(g, x, sides=(left, right, out), exact=True) * scale
    (g, left), (x, right) = cut(g, left, label, count), cut(x, right, label, count)
    stacked = out.sharding and out.sharding.update(
        spec=jax.P(sharding.spec[axis], *(None,) * len(out.labels))
    )
    parts = fp8_product(g, x, sides=(left, right, Side((-1, *out.labels), stacked)), exact=True)
    parts *= scale[None] if scale.ndim else scale
    total = lax.reduce_sum(parts.astype(jnp.bfloat16), [0], out_sharding=out.sharding)
    return total.astype(jnp.float32)
