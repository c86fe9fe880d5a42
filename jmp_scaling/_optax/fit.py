"""Checking, while a step is traced, that a state belongs to its optimizer and parameters."""

from collections.abc import Iterator, Mapping

import jax
import optax

from jmp_scaling._base.tree import PyTree, is_shaped, path_name
from jmp_scaling._optax.quantized import QuantizedState


def check_fit(optimizer: optax.GradientTransformation, opt_state: PyTree, params: PyTree) -> None:
    """Raises unless `opt_state` has the structure and shapes of `optimizer.init(params)`."""
    try:
        expected = jax.eval_shape(optimizer.init, params)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return  # This `init` reads the parameters' values, so there is nothing to compare with.
    # Inside `shard_map`, `init` sees one shard, and Adafactor's shapes do not follow from that.
    with_shapes = not jax.sharding.get_abstract_mesh().manual_axes
    for path, found, needed in _differences(opt_state, expected, (), with_shapes):
        raise ValueError(
            f"The state does not fit the optimizer: {path_name(('opt_state', *path))} is {found} "
            f"where this step needs {needed}. It was made with another optimizer, another "
            "`trainable` (in NNX, `wrt`), or parameters of other shapes or dtypes. Use the "
            "settings that made it, or start a new optimizer state from its parameters."
        )


def _differences(
    found: PyTree, needed: PyTree, path: tuple[object, ...], with_shapes: bool
) -> Iterator[tuple[tuple[object, ...], str, str]]:
    """Yields each path at which two trees differ, with a description of both sides."""
    a, b = _describe(found, with_shapes), _describe(needed, with_shapes)
    if a != b:
        yield path, a, b
    else:
        ours, theirs = _children(found), _children(needed)
        for key in ours | theirs:
            yield from _differences(ours.get(key), theirs.get(key), (*path, key), with_shapes)


def _describe(node: PyTree, with_shapes: bool) -> str:
    if is_shaped(node) or isinstance(node, int | float | complex):
        shape = node.shape if is_shaped(node) else ()
        return f"an array of shape {shape}" if with_shapes else "an array"
    if node is None:
        return "nothing"
    if isinstance(node, Mapping):  # Checkpoint libraries may restore another kind of mapping.
        return "a mapping"
    return "a sequence" if type(node) in (list, tuple) else f"a {type(node).__name__}"


def _children(node: PyTree) -> dict[str, PyTree]:
    if isinstance(node, QuantizedState):  # `with_quantized_state` checks its own scales.
        return {"inner_state": node.inner_state}
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {path_name(path): child for path, child in pairs if path}
