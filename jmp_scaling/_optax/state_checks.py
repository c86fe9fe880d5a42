"""Rejecting an optimizer or a state that would train wrongly without an error.

An optax transformation is a pair of opaque functions, so the order of its parts is read from its
state. That state must also belong to the optimizer and the parameters.
"""

import collections
from collections.abc import Iterator, Mapping

import jax
import optax

from jmp_scaling._base.tree import PyTree, find_nodes, is_narrow, is_shaped, path_name
from jmp_scaling._optax.clipping import ClipByGlobalNormState, ClipByValueState
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._optax.weights import WEIGHT_STATES
from jmp_scaling._scale.state import LossScaleState

_PARTIAL = "the other parameters' gradients would never be unscaled"
# For each state class, the transformation's name and what would go wrong.
_NOT_AROUND_SCALER = {
    optax.MultiStepsState: ("MultiSteps", "one overflow would leave its accumulator NaN for good"),
    optax.ApplyIfFiniteState: ("apply_if_finite", "the scale would never learn of an overflow"),
    optax.PartitionState: ("partition", _PARTIAL),
    optax.MaskedState: ("masked", _PARTIAL),
}
_NOT_BEFORE_SCALER = {
    ClipByGlobalNormState: "clip_by_global_norm",
    ClipByValueState: "clip_by_value",
    optax.ApplyEvery: "apply_every",
    optax.ZeroNansState: "zero_nans",
    optax.ScaleByAdamState: "adam",
    optax.TraceState: "trace",
}


def check_order(opt_state: PyTree) -> None:
    """Raises if an optimizer's state shows that it was put together in a harmful order."""
    _check_scaler(opt_state)
    _check_rounding(opt_state)


def check_scaler_is_alone(node: PyTree) -> None:
    """Raises if the loss scaler is one of several links of a chain.

    That is harmless only in a train step, which unscales and skips for the whole optimizer.
    """
    if not find_nodes(node, LossScaleState) or isinstance(node, LossScaleState):
        return
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    if _is_chain(node) and len(children) > 1:
        harm = (
            "after the loss scaler, so it would still run on a skipped step"
            if find_nodes(children[0], LossScaleState)
            else "before the loss scaler, so it would see scaled gradients"
        )
        raise ValueError(
            f"A transformation comes {harm}. Move it inside: with_loss_scaling(optax.chain(...))."
        )
    for child in children:
        check_scaler_is_alone(child)


def _is_chain(state: PyTree) -> bool:
    """Whether a state is that of `optax.chain` or `optax.named_chain`."""
    return type(state) is tuple or isinstance(state, collections.OrderedDict)


def _check_rounding(node: PyTree) -> None:
    """Raises if a wrapper for 16-bit parameters leaves part of the optimizer outside."""
    if _is_chain(node):
        states = list(node.values() if isinstance(node, dict) else node)
        if any(jax.tree.leaves(state[0]) for state in find_nodes(states[:-1], WEIGHT_STATES)):
            raise ValueError(
                "A transformation comes after the wrapper that rounds 16-bit parameters, so its "
                "changes would be rounded away. Wrap the whole chain in it."
            )
    if any(map(is_narrow, jax.tree.leaves(getattr(node, "hyperparams", ())))):
        raise ValueError(
            "inject_hyperparams holds its values in 16 bits, where 0.999 is 1. Put it inside the "
            "wrapper for 16-bit parameters: with_master_weights(optax.inject_hyperparams(...))."
        )
    for child in jax.tree.leaves(node, is_leaf=lambda x: x is not node):
        if isinstance(child, tuple | dict) and child is not node:
            _check_rounding(child)


def _check_scaler(opt_state: PyTree) -> None:
    """Raises if the loss scaler is inside a harmful wrapper, or too late in a chain."""
    for kind, (name, harm) in _NOT_AROUND_SCALER.items():
        if any(find_nodes(node, LossScaleState) for node in find_nodes(opt_state, kind)):
            raise ValueError(
                f"The loss scaler is inside optax.{name}, so {harm}. Swap them: "
                f"with_loss_scaling(optax.{name}(...))."
            )
    first = find_nodes(opt_state, (LossScaleState, *_NOT_BEFORE_SCALER))[0]
    if name := _NOT_BEFORE_SCALER.get(type(first), ""):
        raise ValueError(
            f"{name} comes before the loss scaler, so it would see scaled gradients. Move it "
            f"inside: with_loss_scaling(optax.chain({name}(...), ...))."
        )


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
