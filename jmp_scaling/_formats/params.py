"""Quantizing the weights in a tree of parameters."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmp_scaling._base.quantized import Quantized, is_quantized
from jmp_scaling._base.selection import Selection, Selector
from jmp_scaling._base.tree import PyTree, is_shaped
from jmp_scaling._formats.format import Format
from jmp_scaling._formats.quantize import as_format, to_format

_LEAST_SIZE = 4096
_LEAST_RUN = 16  # Along a shorter axis, the scales would take a large share of the memory.


def quantize_params(params: PyTree, format: DTypeLike, *, where: Selection = None) -> PyTree:
    """Returns a tree of parameters with a `Quantized` in place of each selected weight.

    The model needs no change: `autocast` and the train steps show it each `Quantized` as float32.
    Values share a scale along a weight's last axis that has 16 or more of them. In FP8, a whole
    weight shares one.

    Args:
        params: Any pytree, such as Flax's parameters, an Equinox model or a list of arrays.
        format: "int8", "nvfp4", "mxfp4", "mxfp8", "float8", or anything else that `quantize` takes.
        where: The floating arrays to quantize: a regular expression that is searched in each path,
            a function of `(path, leaf)`, or a pytree prefix of booleans. The default takes those
            with two axes or more and 4096 values or more. A `Quantized` stays as it is.

    Examples:
        >>> params = js.quantize_params({"w": jnp.ones((64, 64)), "b": jnp.ones(64)}, "int8")
        >>> print(params["w"].values.dtype, params["b"].dtype)
        int8 float32
    """
    chosen_format = as_format(format, None, "format")
    if where is None:
        is_large = lambda x: _is_float_array(x) and x.ndim >= 2 and x.size >= _LEAST_SIZE
        quantized = lambda x: _quantize_weight(x, chosen_format) if is_large(x) else x
        return jax.tree.map(quantized, params, is_leaf=is_quantized)
    selected = Selector(where, "where")(params, _is_float_array)
    leaves, treedef = jax.tree.flatten(params)
    new = [_quantize_weight(x, chosen_format) if i in selected else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, new)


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
