"""Quantizing the weights in a tree of parameters, which it knows by their names and shapes.

In doubt an array counts as no weight. Leaving a weight unquantized only costs memory, while
rounding a gain or freezing an adapter changes the training.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.selection import Selection, Selector
from jmp_scaling._base.tree import PyTree, are_within, is_shaped, path_name
from jmp_scaling._formats.format import Format
from jmp_scaling._quantized.quantize import as_format, to_format

_Shape: TypeAlias = tuple[int, ...]

_LEAST_SIZE = 4096
_LEAST_WIDTH = 17  # Stacks of 16 layers and adapters of rank 16 are common, and such weights not.
_MOST_LAYERS = 256
_THIN = 8  # An adapter's rank is at most this many times smaller than its other side.
_ADAPTER = re.compile(r"(?<![a-z])(lora|dora|adapter)", re.IGNORECASE)
_VECTOR = re.compile(
    r"((?<![a-z])(bias|biases|scale|gain|gamma|beta|offset|mean|var|variance)|(norm|ln)\w*/weight)"
    r"(/value)?$",
    re.IGNORECASE,
)

_LEAST_RUN = 16  # Along a shorter axis, the scales would take a large share of the memory.


def quantize_params(
    params: PyTree,
    format: DTypeLike,
    *,
    where: Selection = None,
    report: Callable[[str], object] | None = None,
) -> PyTree:
    """Returns a tree of parameters with a `Quantized` in place of each selected weight.

    The model needs no change: `autocast` and the train steps show it each `Quantized` as float32.
    Values share a scale along a weight's last axis that has 16 or more of them. In FP8, a whole
    weight shares one.

    Args:
        params: Any pytree, such as Flax's parameters, an Equinox model or a list of arrays.
        format: "int8", "nvfp4", "mxfp4", "mxfp8", "float8", or anything else that `quantize` takes.
        where: The floating arrays to quantize: a regular expression that is searched in each path,
            a function of `(path, leaf)`, or a pytree prefix of booleans. The default takes the
            weights of matmuls and convolutions, and embedding tables. It leaves small arrays,
            adapters, and biases, gains and statistics, stacked or not.
            A `Quantized` always stays as it is.
        report: Is called with a line for each floating array, which says what became of it and why.
            Pass `print`.

    Examples:
        >>> params = js.quantize_params({"w": jnp.ones((64, 64)), "b": jnp.ones(64)}, "int8")
        >>> print(params["w"].values.dtype, params["b"].dtype)
        int8 float32
    """
    chosen_format = as_format(format, None, "format")
    named = dict(enumerate(jax.tree.leaves_with_path(params)))
    is_done = are_within(params, is_quantized)
    eligible = {i: x for i, x in named.items() if _is_float_array(x[1]) and not is_done[i]}
    if where is None:
        shapes = {path: x.shape for path, x in eligible.values()}
        reasons = dict(zip(eligible, why_no_weights(shapes), strict=True))
    else:
        selected = Selector(where, "where")(params, _is_float_array)
        reasons = {i: None if i in selected else "not selected" for i in eligible}
    leaves = [x for _, x in named.values()]
    for i, (path, x) in eligible.items():
        if reasons[i] is None:
            leaves[i] = _quantize_weight(x, chosen_format)
        if report:
            outcome = f"left as it is, {reasons[i]}" if reasons[i] else "quantized"
            report(f"{path_name(path)} {x.shape}: {outcome}")
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def _is_float_array(x: object) -> bool:
    return is_shaped(x) and x.ndim > 0 and bool(jnp.issubdtype(x.dtype, jnp.floating))


def _quantize_weight(x: jax.Array, format: Format) -> Quantized:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.eval_shape(lambda x: _quantize(x, format), x)
    return _quantize(x, format)


@functools.partial(jax.jit, static_argnums=1)  # Fused, so that it makes no float32 copies.
def _quantize(x: jax.Array, format: Format) -> Quantized:
    axis = max((i for i, size in enumerate(x.shape) if size >= _LEAST_RUN), default=x.ndim - 1)
    return to_format(x.astype(jnp.float32), format, (axis,))


def why_no_weights(shapes: Mapping[KeyPath, _Shape]) -> Iterator[str | None]:
    """Yields for each array why it is no weight, or None if it is one."""
    matrices = {shape for shape in shapes.values() if len(shape) > 1}
    square = (shape[-2:] for shape in matrices if not _is_thin(shape))
    widths = {size for sides in square if math.prod(sides) >= _LEAST_SIZE for size in sides}
    thin_by_parent = {(path[:-1], shape) for path, shape in shapes.items() if _is_thin(shape)}

    def is_adapter(path: KeyPath, shape: _Shape) -> bool:
        """Whether its short side is none of the model's widths. A stack also needs its partner."""
        if not _is_thin(shape) or not widths or (rank := min(shape[-2:])) in widths:
            return False
        place = -1 if shape[-2] == rank else -2
        siblings = (other for parent, other in thin_by_parent if parent == path[:-1])
        return len(shape) == 2 or any(other[place] == rank for other in siblings)

    for path, shape in shapes.items():
        if len(shape) < 2 or math.prod(shape) < _LEAST_SIZE:
            yield "a vector" if len(shape) < 2 else f"under {_LEAST_SIZE} values"
        elif _VECTOR.search(name := path_name(path)):
            yield "named like a bias, a gain or a statistic"
        elif _ADAPTER.search(name):
            yield "named like an adapter"
        elif any(_has_a_row_of(shape, stack) for stack in matrices):
            yield "a vector for each of some stacked layers"
        elif sorted(shape)[-2] < _LEAST_WIDTH or is_adapter(path, shape):
            yield "as thin as an adapter or a stack of vectors"
        else:
            yield None


def _is_thin(shape: _Shape) -> bool:
    return len(shape) > 1 and _THIN * min(shape[-2:]) <= max(shape[-2:])


def _has_a_row_of(shape: _Shape, stack: _Shape) -> bool:
    """Whether a shape is that of the biases or gains for a stack of weights."""
    if shape[0] != stack[0] or not 3 < shape[0] <= _MOST_LAYERS:
        return False
    # Stacked experts have one axis more than the stacked weights beside them.
    has_heads = len(shape) == 3 and shape[1] <= shape[2] <= _MOST_LAYERS
    is_vector = has_heads or (len(shape) == 2 and shape[0] != shape[1])
    return is_vector and any(shape == (*stack[:i], *stack[i + 1 :]) for i in range(1, len(stack)))
