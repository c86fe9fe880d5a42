"""Separating frozen parameters from trained parameters, as the `trainable` option asks.

A train step differentiates and updates a tree with None in place of each frozen leaf. It merges the
frozen leaves back in only to call the loss function.
"""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jmp_scaling._base.quantized import Quantized, is_int8_or_blockwise, is_quantized
from jmp_scaling._base.selection import Selection, Selector
from jmp_scaling._base.tree import PyTree, are_within, find_nodes, is_shaped, path_name, widen
from jmp_scaling._graph.graph import depend_on_inputs
from jmp_scaling._optax.scaling import Scaler

Trainable: TypeAlias = Selection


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
        self._selector = None if trainable is None else Selector(trainable, "trainable")
        self._cache = dict[Hashable, tuple[int, ...]]()
        self._never_frozen = set[Hashable]()  # Tree structures that have no frozen leaf.

    def __call__(self, params: PyTree) -> tuple[int, ...]:
        leaves, treedef = jax.tree.flatten(params)
        if treedef in self._never_frozen:
            return ()
        key = treedef, tuple((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves)
        if key not in self._cache:  # Cached, as this runs at every step.
            self._cache[key] = self._frozen(params)
            if self._selector is None and not find_nodes(params, Quantized):
                self._never_frozen.add(treedef)
        return self._cache[key]

    def _frozen(self, params: PyTree) -> tuple[int, ...]:
        """Returns the indices of the arrays that are not selected or cannot be trained."""
        if self._selector is None:
            return tuple(i for i, x in enumerate(are_within(params, is_stored_quantized)) if x)
        _warn_if_quantized_by_mistake(self._selector, params)
        trained, leaves = self._selector(params, _can_train), jax.tree.leaves(params)
        return tuple(i for i, x in enumerate(leaves) if i not in trained and is_shaped(x))


def _warn_if_quantized_by_mistake(selector: Selector, params: PyTree) -> None:
    """Warns if `trainable` names some quantized weights, unless it simply matches everything."""
    if selector.pattern is None:
        return
    nodes = {path_name(p): x for p, x in jax.tree.leaves_with_path(params, is_leaf=is_quantized)}
    named = [name for name in nodes if selector.pattern.search(name)]
    if len(named) < len(nodes) and (found := [x for x in named if is_quantized(nodes[x])]):
        warnings.warn(
            f"trainable matches {len(found)} quantized weights, such as {found[0]!r}, but "
            "quantized weights are always frozen. To train them, leave them out of "
            "quantize_params. Otherwise, narrow the pattern.",
            stacklevel=2,
        )


def is_stored_quantized(x: object) -> bool:
    """Whether `x` is a `Quantized` whose values have not been cast to 16 bits or more."""
    return is_int8_or_blockwise(x) or (
        is_quantized(x) and is_shaped(x.values) and x.values.dtype.itemsize == 1
    )


def _can_train(x: object) -> bool:
    return is_shaped(x) and bool(jnp.issubdtype(x.dtype, jnp.inexact))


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
