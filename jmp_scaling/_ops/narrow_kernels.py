"""Multiplying 8-bit and 4-bit operands: by the device's kernel, or else in bfloat16.

bfloat16 holds such operands exactly, so both ways multiply the same numbers. Each product is
float32 and lacks its operands' float32 scales. It is rounded to bfloat16, unless that would cost a
kernel a pass. It is widened only after `by_target`, whose result is what a backward pass keeps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmp_scaling._formats.format import BFLOAT16, BLOCK_LENGTHS, FLOAT32
from jmp_scaling._formats.quantize import times_block_scales
from jmp_scaling._jax import versions
from jmp_scaling._jax.markers import QUANTIZED_SCOPE
from jmp_scaling._jax.shards import on_shards
from jmp_scaling._jax.target import Target, by_target
from jmp_scaling._ops.kernel_check import passes_check
from jmp_scaling._ops.sides import GROUPS, Side, batch_and_summed, contract, cut

Sides: TypeAlias = tuple[Side, Side, Side]
_Product: TypeAlias = Callable[..., list[jax.Array]]
_MOST_INT8_TERMS = 2**31 // 127**2  # More could overflow int32.
_MATRICES = Side((0, 2), None), Side((1, 2), None), Side((0, 1), None)


def fp8_product(
    a: Any, b: Any, *sizes: Any, sides: Sides, exact: bool, stays_wide: bool = False
) -> jax.Array:
    """A dot or a ragged dot.

    `exact` is for gradients, which sum over whole batches. On FP8 hardware the default precision
    selects a faster, coarser accumulator. `stays_wide` says that the result is to be stored in
    float32. The kernel then writes that, and XLA folds the caller's scale in, which saves a pass.
    """
    precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    result = FLOAT32 if stays_wide and not sizes else BFLOAT16
    kernel = functools.partial(_as_given, precision=precision, result=result)

    def choose(target: Target) -> _Product | None:
        has_fp8 = target.capability >= (8, 9)
        if sizes:
            is_used = (has_fp8 or target.platform == "tpu") and _is_trusted(
                "ragged FP8", target, kernel, _widened, sides, (a.dtype, b.dtype)
            )
            return None if is_used else functools.partial(_widened, sides)
        if not has_fp8:
            return None
        # Devices add up their parts in the product's dtype, and bfloat16 halves those bytes.
        written = BFLOAT16 if target.partitioned else result
        exactly = versions.exact_fp8_precision() if exact else precision
        return functools.partial(kernel, sides, precision=exactly, written=written)

    anywhere = functools.partial(kernel, sides)
    (product,) = by_target(anywhere, choose, a, b, *sizes) if exact or sizes else anywhere(a, b)
    return product.astype(FLOAT32)


def int8_product(a: Any, b: Any, sides: Sides) -> jax.Array:
    terms = math.prod(a.shape[axis] for axis in sides[0].missing_from(sides[2]))
    fits = isinstance(terms, int) and terms <= _MOST_INT8_TERMS
    kernel = functools.partial(_as_given, written=jnp.int32)

    def choose(target: Target) -> _Product:
        # A CPU has no fast integer matmul.
        if target.platform in ("cuda", "rocm", "tpu") and _is_trusted(
            "int8", target, kernel, _widened, _MATRICES, (a.dtype, b.dtype)
        ):
            return functools.partial(kernel if fits else _int8_in_parts, sides)
        return functools.partial(_widened, sides)

    anywhere = functools.partial(kernel if fits else _widened, sides)
    return by_target(anywhere, choose, a, b)[0].astype(FLOAT32)


def block_product(a: Any, b: Any, a_scales: Any, b_scales: Any, sides: Sides) -> jax.Array:
    """The product of operands with a scale for each short block along the contraction."""
    args = a, b, a_scales, b_scales
    is_whole = a.size == a_scales.size * BLOCK_LENGTHS[a_scales.dtype]

    def choose(target: Target) -> _Product | None:
        if target.capability < (10, 0) or not is_whole or any(s.sharding for s in sides):
            return None
        if target.devices > 1 and target.mesh is None:  # See `_scaled_dot`.
            return None
        dtypes = tuple(x.dtype for x in args)
        is_used = _is_trusted("scaled dot", target, _scaled_dot, _expanded, _MATRICES, dtypes)
        return functools.partial(_scaled_dot, sides, target=target) if is_used else None

    return by_target(functools.partial(_expanded, sides), choose, *args)[0].astype(FLOAT32)


def _as_given(
    sides: Sides, *args: Any, written: Any = BFLOAT16, result: Any = BFLOAT16, **options: Any
) -> list[Any]:
    """The kernel's own dtype is `written`, and that is cast to `result`."""
    with jax.named_scope(QUANTIZED_SCOPE):
        return [contract(*args, sides=sides, dtype=written, **options).astype(result)]


def _widened(sides: Sides, a: Any, b: Any, *sizes: Any) -> list[Any]:
    return _as_given(sides, a.astype(BFLOAT16), b.astype(BFLOAT16), *sizes)


def _expanded(sides: Sides, a: Any, b: Any, a_scales: Any, b_scales: Any) -> list[Any]:
    return _as_given(
        sides, times_block_scales(a, a_scales, BFLOAT16), times_block_scales(b, b_scales, BFLOAT16)
    )


def _int8_in_parts(sides: Sides, a: Any, b: Any) -> list[Any]:
    """A sum too long for int32, as a few shorter ones."""
    left, right, out = sides
    axes = left.missing_from(out)
    least = -(-math.prod(a.shape[axis] for axis in axes) // _MOST_INT8_TERMS)
    cuts = ((i, n) for n in range(least, 4 * least) for i in axes if a.shape[i] % n == 0)
    axis, count = next(cuts, (0, 0))
    if not count or any(side.sharding is not None for side in sides):
        return _widened(sides, a, b)
    label = left.labels[axis]
    (a, left), (b, right) = cut(a, left, label, count), cut(b, right, label, count)
    with jax.named_scope(QUANTIZED_SCOPE):
        parts = contract(a, b, sides=(left, right, Side((-1, *out.labels), None)), dtype=jnp.int32)
    return [parts.astype(FLOAT32).sum(0).astype(BFLOAT16)]


def _scaled_dot(
    sides: Sides, a: Any, b: Any, a_scales: Any, b_scales: Any, target: Target | None = None
) -> list[Any]:
    """The kernel takes matrices, or stacks of them, with their blocks along the rows."""
    left, right, out = sides
    batch, summed = batch_and_summed(*sides)
    sizes = dict(zip(left.labels + right.labels, a.shape + b.shape, strict=True))
    summed.sort(key=lambda x: a_scales.shape[left.labels.index(x)] != sizes[x])
    rows, columns = ([x for x in s.labels if x not in batch + summed] for s in (left, right))

    def matrices(x: Any, side: Side, free: list[int]) -> jax.Array:
        x = x.transpose([side.labels.index(label) for label in batch + free + summed])
        return x.reshape(*(math.prod(sizes[i] for i in part) for part in (batch, free) if part), -1)

    def kernel(a: Any, b: Any, a_scales: Any, b_scales: Any) -> list[Any]:
        numbers = ((a.ndim - 1,),) * 2, (tuple(range(a.ndim - 2)),) * 2
        with jax.named_scope(QUANTIZED_SCOPE):
            return [
                lax.scaled_dot(
                    a, b, lhs_scale=a_scales, rhs_scale=b_scales, dimension_numbers=numbers
                )
            ]

    args = list(map(matrices, (a, b, a_scales, b_scales), (left, right) * 2, (rows, columns) * 2))
    run: Any = kernel
    if target and target.devices > 1:
        # XLA fails to compile a program for several devices that holds this operation, even within
        # `shard_map`, unless it first sees it after it has split the program.
        x, w, y = ("b" + term if batch else term for term in ("mk", "nk", "mn"))
        counts = dict(zip(x + w, args[2].shape + args[3].shape, strict=True))
        inputs, output = [" ".join(term) for term in (x, w, x, w)], " ".join(y)
        run = on_shards(kernel, inputs, [output], counts, target)
    (product,) = run(*args)
    labels = batch + rows + columns
    product = product.reshape([sizes[x] for x in labels])
    return [product.transpose([labels.index(x) for x in out.labels])]


def _is_trusted(
    name: str, target: Target, kernel: Any, plain: Any, sides: Any, dtypes: tuple[Any, ...]
) -> bool:
    """Whether a kernel passes its check on operands of these dtypes, and any scales after them."""
    sides = tuple(side._replace(sharding=None) for side in sides)

    def trial(product: Any) -> list[Any]:
        rng = np.random.default_rng(0)
        shapes = ([4 if x == GROUPS else 128 for x in side.labels] for side in sides[:2])
        args = [rng.integers(-4, 5, s).astype(d) for s, d in zip(shapes, dtypes, strict=False)]
        args += [
            (2.0 ** rng.integers(-2, 3, (128, 128 // BLOCK_LENGTHS[d]))).astype(d)
            for d in dtypes[2:]
        ]
        if any(GROUPS in side.labels for side in sides):
            args.append(np.array([40, 0, 70, 18], np.int32))
        return jax.jit(functools.partial(product, sides))(*args)

    return not target.is_live or passes_check(
        name, (sides, dtypes), lambda: trial(kernel), lambda: trial(plain)
    )
