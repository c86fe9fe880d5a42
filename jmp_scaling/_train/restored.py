"""Checking the quantized arrays of a state that may have been restored in another format."""

import weakref

import jax

from jmp_scaling._base.quantized import is_quantized
from jmp_scaling._base.tree import PyTree, find_nodes, path_name
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._quantized.optimizer_state import check_restored
from jmp_scaling._quantized.restored import check_format


class RestoreCheck:
    """Checks each state that the step did not produce, so a running loop never waits for it.

    A state is recognized by the array that holds its step count.
    """

    def __init__(self) -> None:
        self._trusted = weakref.WeakValueDictionary[int, jax.Array]()

    def trust(self, count: object) -> None:
        if isinstance(count, jax.Array):
            self._trusted[id(count)] = count

    def check(self, count: object, params: PyTree, opt_state: PyTree) -> None:
        if id(count) in self._trusted:
            return
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_quantized):
            if is_quantized(node):
                check_format(node, f"The Quantized {path_name(path)!r}")
        for state in find_nodes(opt_state, QuantizedState):
            check_restored(state)
        self.trust(count)
