"""Separating frozen parameters from trained parameters, as the `trainable` option asks.

A train step differentiates and updates a tree with None in place of each frozen leaf. It merges the
frozen leaves back in only to call the loss function.
"""

import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmp_scaling._base.checks import as_pattern
from jmp_scaling._base.quantized import Quantized, is_int8_or_blockwise, is_quantized
from jmp_scaling._base.tree import PyTree, find_nodes, is_shaped, path_name, widen
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._optax.scaling import Scaler

Trainable: TypeAlias = str | re.Pattern[str] | Callable[[str, Any], bool] | PyTree
_MOST_PATHS_SHOWN = 40


class Frozen(NamedTuple):
    """The frozen leaves that `partition` took out of the parameters.

    Attributes:
        treedef: The structure of all the parameters.
        leaves: The frozen leaves, by their index among all leaves.
    """

    treedef: Any
    leaves: dict[int, jax.Array]

    def merged(self, trained: PyTree) -> PyTree:
        """Returns all the parameters, given any pytree that holds the trained leaves in order."""
        others = iter(jax.tree.leaves(trained))
        indices = range(self.treedef.num_leaves)
        return self.treedef.unflatten(
            [self.leaves[i] if i in self.leaves else next(others) for i in indices]
        )


def partition(params: PyTree, frozen: Sequence[int]) -> tuple[PyTree, Frozen]:
    """Returns the parameters with None at each leaf index in `frozen`, and the removed leaves."""
    leaves, treedef = jax.tree.flatten(params)
    frozen_leaves = {i: leaves[i] for i in frozen}
    trained = [None if i in frozen_leaves else x for i, x in enumerate(leaves)]
    return jax.tree.unflatten(treedef, trained), Frozen(treedef, frozen_leaves)


class Filter:
    """A validated `trainable` option. Calling it returns the indices of the frozen leaves."""

    def __init__(self, trainable: Trainable) -> None:
        self._trainable, self._cache = trainable, dict[Hashable, tuple[int, ...]]()
        self._never_frozen = set[Hashable]()  # Tree structures that have no frozen leaf.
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
        if key not in self._cache:  # Cached, as this runs at every step.
            self._cache[key] = (
                _frozen_by_default(params) if self._trainable is None else self._frozen(params)
            )
            if self._trainable is None and not find_nodes(params, Quantized):
                self._never_frozen.add(treedef)
        return self._cache[key]

    def _frozen(self, params: PyTree) -> tuple[int, ...]:
        """Returns the indices of the arrays that are not selected or cannot be trained."""
        named = [(path_name(path), x) for path, x in jax.tree.leaves_with_path(params)]
        can_train = jax.tree.leaves(jax.tree.map(_can_train, params, is_leaf=is_quantized))
        if self._is_prefix:
            chosen = self._broadcast_prefix(params)
        else:
            chosen = [
                can and self._accepts(*pair) for pair, can in zip(named, can_train, strict=True)
            ]
        if labels := [x for x in chosen if isinstance(x, str)]:
            raise TypeError(f"trainable must return True or False, not the label {labels[0]!r}.")
        trained = {i for i, pair in enumerate(zip(can_train, chosen, strict=True)) if all(pair)}
        if not trained:
            paths = [name for (name, _), can in zip(named, can_train, strict=True) if can]
            more = len(paths) - _MOST_PATHS_SHOWN
            shown = [*paths[:_MOST_PATHS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
            listing = "".join(f"\n  {name}" for name in shown) or " none."
            raise ValueError(f"trainable selects nothing. The floating parameters are:{listing}")
        return tuple(i for i, (_, x) in enumerate(named) if i not in trained and is_shaped(x))

    def _broadcast_prefix(self, params: PyTree) -> list[bool]:
        try:
            return jax.tree.leaves(jax.tree.broadcast(self._trainable, params))
        except ValueError as error:
            raise ValueError(f"trainable is not a prefix of the parameters: {error}") from None


def is_stored_quantized(x: object) -> bool:
    """Whether `x` is a `Quantized` whose values have not been cast to 16 bits or more."""
    return is_int8_or_blockwise(x) or (
        is_quantized(x) and is_shaped(x.values) and x.values.dtype.itemsize == 1
    )


def _frozen_by_default(params: PyTree) -> tuple[int, ...]:
    """Returns the indices of the leaves of each `Quantized` in 8 or 4 bits."""
    flags = jax.tree.map(
        lambda x: jax.tree.map(lambda _: is_stored_quantized(x), x),
        params,
        is_leaf=is_stored_quantized,
    )
    return tuple(i for i, is_frozen in enumerate(jax.tree.leaves(flags)) if is_frozen)


def _can_train(node: object) -> PyTree:
    """Returns True for a floating or complex array, and a tree of False for a `Quantized`."""
    if is_quantized(node):
        return jax.tree.map(lambda _: False, node)
    return is_shaped(node) and bool(jnp.issubdtype(node.dtype, jnp.inexact))


def warn_if_frozen_by_optax(
    optimizer: optax.GradientTransformation, weights: PyTree, opt_state: optax.OptState
) -> None:
    """Warns if the optimizer itself freezes some parameters, since `trainable` is cheaper."""
    if not find_nodes(opt_state, (optax.PartitionState, optax.MaskedState)):
        return
    inner = optimizer.update.inner if isinstance(optimizer.update, Scaler) else optimizer

    def updates(weights: PyTree) -> PyTree:
        wide = jax.tree.map(widen, weights)
        return inner.update(wide, inner.init(wide), wide)[0]

    try:
        updated = depend_on_inputs(jax.make_jaxpr(updates)(weights))
    except (TypeError, NameError):  # The optimizer needs extra arguments or a mesh's axes.
        return
    if not all(updated):
        warnings.warn(
            f"The optimizer freezes {updated.count(False)} of {len(updated)} parameters, but the "
            "step still differentiates and checks them. To save that memory and time, pass "
            "trainable= to make_train_step instead.",
            stacklevel=3,
        )
