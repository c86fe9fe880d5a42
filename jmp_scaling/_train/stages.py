"""Ahead-of-time compilation of a step whose program takes the frozen parameters separately."""

from collections.abc import Callable
from typing import Any

import jax

from jmp_scaling._base.tree import PyTree


class SplitStage:
    """A lowered or compiled step. It has the attributes of JAX's object, which it wraps.

    Once compiled, it takes the same arguments as the step. `run(program, *args)` takes the frozen
    parameters out of them, and calls the program.
    """

    def __init__(
        self, stage: jax.stages.Lowered | jax.stages.Compiled, run: Callable[..., PyTree]
    ) -> None:
        self._stage: Any = stage
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)

    def compile(self, *args: Any, **kwargs: Any) -> "SplitStage":
        return SplitStage(self._stage.compile(*args, **kwargs), self._run)

    @property
    def compiled(self) -> jax.stages.Compiled:
        """JAX's own object, under the name that NNX's wrapper gives it."""
        return getattr(self._stage, "compiled", self._stage)

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._run(self._stage, *args, **kwargs)
