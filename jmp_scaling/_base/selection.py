"""Selecting the leaves of a tree of parameters, as the options `trainable` and `where` do."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jmp_scaling._base.checks import as_pattern
from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, are_within, path_name

Selection: TypeAlias = str | re.Pattern[str] | Callable[[str, Any], bool] | PyTree
_MOST_PATHS_SHOWN = 40


class Selector:
    """A regular expression, a function of `(path, leaf)` or a pytree prefix of booleans, checked.

    `name` is the option's name, for errors.
    """

    def __init__(self, selection: Selection, name: str) -> None:
        self._selection, self._name = selection, name
        leaves = jax.tree.leaves(selection)
        # An Equinox model of booleans is callable too.
        self._is_prefix = bool(leaves) and all(isinstance(x, bool | np.bool_) for x in leaves)
        self._accepts: Any = selection
        self.pattern: re.Pattern[str] | None = None
        if isinstance(selection, str | re.Pattern):
            self.pattern = pattern = as_pattern(selection, name)
            self._accepts = lambda path, _: pattern.search(path) is not None
        elif not (self._is_prefix or callable(selection)):
            raise TypeError(
                f"{name} must be a regular expression, a function of (path, leaf), or a pytree "
                f"of booleans, not {selection!r}. For several names, write 'lora|head'."
            )

    def __call__(self, params: PyTree, is_eligible: Callable[[Any], bool]) -> set[int]:
        """Returns the indices of the selected leaves, and raises if there are none.

        Only eligible leaves can be selected. The arrays of a `Quantized` never are.
        """

        named = [(path_name(path), x) for path, x in jax.tree.leaves_with_path(params)]
        pairs = zip(named, are_within(params, is_quantized), strict=True)
        eligible = [not in_quantized and is_eligible(x) for (_, x), in_quantized in pairs]
        if self._is_prefix:
            chosen = self._broadcast_prefix(params)
        else:
            chosen = [ok and self._accepts(*pair) for pair, ok in zip(named, eligible, strict=True)]
        if labels := [x for x in chosen if isinstance(x, str)]:
            raise TypeError(f"{self._name} must return True or False, not the label {labels[0]!r}.")
        selected = {i for i, pair in enumerate(zip(eligible, chosen, strict=True)) if all(pair)}
        if not selected:
            paths = [name for (name, _), ok in zip(named, eligible, strict=True) if ok]
            more = len(paths) - _MOST_PATHS_SHOWN
            shown = [*paths[:_MOST_PATHS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
            listing = "".join(f"\n  {name}" for name in shown) or " none."
            raise ValueError(f"{self._name} selects nothing. The floating parameters are:{listing}")
        return selected

    def _broadcast_prefix(self, params: PyTree) -> list[bool]:
        try:
            return jax.tree.leaves(jax.tree.broadcast(self._selection, params))
        except ValueError as error:
            raise ValueError(f"{self._name} is not a prefix of the parameters: {error}") from None
