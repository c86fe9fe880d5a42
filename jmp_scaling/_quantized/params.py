"""Quantizing the weights in a tree of parameters."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.selection import Selection, Selector
from jmp_scaling._base.tree import PyTree, are_within, is_shaped, path_name
from jmp_scaling._formats.format import Format
from jmp_scaling._quantized.quantize import as_format, to_format
from jmp_scaling._quantized.weights import why_no_weights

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
