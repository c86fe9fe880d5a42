"""Telling the parameters that are trained from those that are frozen."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmp_scaling._base.checks import as_pattern
from jmp_scaling._base.quantized import Quantized, is_coded, is_quantized
from jmp_scaling._base.tree import PyTree, find_nodes, is_array, path_name, widen
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._optax.scaling import Scaler

Trainable: TypeAlias = str | re.Pattern[str] | Callable[[str, Any], bool] | PyTree
_MOST_PATHS_SHOWN = 40


class Frozen(NamedTuple):
    """The frozen leaves of some parameters. A pytree's other leaves go on without them.

    Attributes:
        treedef: The structure of all the parameters.
        leaves: The frozen ones, by their index.
    """

    treedef: Any
    leaves: dict[int, Any]

    def merged(self, trained: PyTree) -> PyTree:
        """All the parameters, from any pytree that holds the other leaves in their order."""
        others = iter(jax.tree.leaves(trained))
        indices = range(self.treedef.num_leaves)
        return self.treedef.unflatten(
            [self.leaves[i] if i in self.leaves else next(others) for i in indices]
        )


def partition(params: PyTree, frozen: Sequence[int]) -> tuple[PyTree, Frozen]:
    """The parameters with None for each frozen leaf, and those leaves."""
    leaves, treedef = jax.tree.flatten(params)
    held = {i: leaves[i] for i in frozen}
    trained = [None if i in held else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, trained), Frozen(treedef, held)


class Filter:
    """A checked `trainable`. Call it with parameters for the indices of their frozen arrays."""

    def __init__(self, trainable: Trainable) -> None:
        self._given, self._known = trainable, dict[Any, tuple[int, ...]]()
        self._never_frozen = set[Any]()  # Structures whose leaves need no look.
        leaves = jax.tree.leaves(trainable)
        # An Equinox model of booleans is callable too.
        self._is_prefix = bool(leaves) and all(isinstance(x, bool | np.bool_) for x in leaves)
        self._accepts: Any = trainable
        if isinstance(trainable, str | re.Pattern):
            pattern = as_pattern(trainable, "trainable")
            self._accepts = lambda path, _: pattern.search(path) is not None
        elif not (trainable is None or self._is_prefix or callable(trainable)):
            raise TypeError(
                "trainable must be a regular expression, a function of (path, leaf), or a pytree "
                f"of booleans, not {trainable!r}. For several names, write 'lora|head'."
            )

    def __call__(self, params: PyTree) -> tuple[int, ...]:
        leaves, treedef = jax.tree.flatten(params)
        if treedef in self._never_frozen:
            return ()
        key = treedef, tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
        if key not in self._known:  # This runs at every step.
            self._known[key] = _coded(params) if self._given is None else self._frozen(params)
            if self._given is None and not find_nodes(params, Quantized):
                self._never_frozen.add(treedef)
        return self._known[key]

    def _frozen(self, params: PyTree) -> tuple[int, ...]:
        named = [(path_name(path), x) for path, x in jax.tree.leaves_with_path(params)]
        could = jax.tree.leaves(jax.tree.map(_can_train, params, is_leaf=is_quantized))
        if self._is_prefix:
            chosen = self._spread(params)
        else:
            chosen = [can and self._accepts(*pair) for pair, can in zip(named, could, strict=True)]
        if labels := [x for x in chosen if isinstance(x, str)]:
            raise TypeError(f"trainable must return True or False, not the label {labels[0]!r}.")
        trained = {i for i, pair in enumerate(zip(could, chosen, strict=True)) if all(pair)}
        if not trained:
            paths = [name for (name, _), can in zip(named, could, strict=True) if can]
            more = len(paths) - _MOST_PATHS_SHOWN
            shown = [*paths[:_MOST_PATHS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
            listing = "".join(f"\n  {name}" for name in shown) or " none."
            raise ValueError(f"trainable selects nothing. The floating parameters are:{listing}")
        return tuple(i for i, (_, x) in enumerate(named) if i not in trained and _is_shaped(x))

    def _spread(self, params: PyTree) -> list[bool]:
        try:
            return jax.tree.leaves(jax.tree.broadcast(self._given, params))
        except ValueError as error:
            raise ValueError(f"trainable is not a prefix of the parameters: {error}") from None


def _coded(params: PyTree) -> tuple[int, ...]:
    # To freeze FP8 too would change the structure of states that users have stored.
    if any(not is_coded(q) and q.values.dtype.itemsize == 1 for q in find_nodes(params, Quantized)):
        warnings.warn(
            "The parameters hold a Quantized in FP8, which is widened and trained. To freeze it, "
            "pass trainable=True.",
            stacklevel=4,
        )
    flags = jax.tree.map(lambda x: jax.tree.map(lambda _: is_coded(x), x), params, is_leaf=is_coded)
    return tuple(i for i, is_frozen in enumerate(jax.tree.leaves(flags)) if is_frozen)


def _is_shaped(x: Any) -> bool:
    return is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def _can_train(node: Any) -> PyTree:
    if is_quantized(node):
        return jax.tree.map(lambda _: False, node)
    return _is_shaped(node) and bool(jnp.issubdtype(node.dtype, jnp.inexact))


def warn_if_frozen_by_optax(optimizer: Any, weights: PyTree, opt_state: Any) -> None:
    """Points to `trainable` if some parameters' updates are zeros whatever their gradients."""
    if not find_nodes(opt_state, (optax.PartitionState, optax.MaskedState)):
        return
    inner = optimizer.update.inner if isinstance(optimizer.update, Scaler) else optimizer

    def updates(weights: PyTree) -> PyTree:
        wide = jax.tree.map(widen, weights)
        return inner.update(wide, inner.init(wide), wide)[0]

    try:
        moves = depend_on_inputs(jax.make_jaxpr(updates)(weights))
    except (TypeError, NameError):  # It needs extra arguments, or a mesh's axes.
        return
    if not all(moves):
        warnings.warn(
            f"The optimizer freezes {moves.count(False)} of {len(moves)} parameters, but the step "
            "still differentiates and checks them. To save that memory and time, pass trainable= "
            "to make_train_step instead.",
            stacklevel=3,
        )
