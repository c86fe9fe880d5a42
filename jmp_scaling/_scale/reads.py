"""Noticing that nothing has read a loss scale, so that no gradient can have been scaled by it.

An optimizer cannot tell from a gradient's values whether it carries the scale. But a program that
scales its loss must read `LossScaleState.scale` somewhere, if only while it is traced. This module
counts those reads. It changes no state that users store, and costs a compiled step nothing.
"""

import contextlib
import contextvars
import gc
import weakref
from collections.abc import Iterator

import jax

from jmp_scaling._base.identity import with_lowering_hook


class _TracedRead:
    """Lives in the jaxpr of a function that read the scale, for as long as JAX keeps that."""

    def __init__(self, scale: jax.Array) -> None:
        self.scale = weakref.ref(scale)

    def __call__(self) -> None:
        """Does nothing. It is a hook only so that the trace holds on to it."""


_count = 0
_is_ours = contextvars.ContextVar("is_ours", default=False)
_traced = weakref.WeakSet[_TracedRead]()  # Such a function may run again without a new trace.


def count() -> int:
    return _count


def note(scale: jax.Array) -> None:
    """Records a read of the scale, unless it is the package's own."""
    global _count
    if _is_ours.get():
        return
    _count += 1
    if isinstance(scale, jax.core.Tracer) and not _reads_of(scale):
        _traced.add(read := _TracedRead(scale))
        with_lowering_hook(scale, read)


def _reads_of(scale: jax.Array) -> list[_TracedRead]:
    return [read for read in _traced if read.scale() is scale]


def forget(scale: jax.Array) -> None:
    """Call this at an update: a function that uses up its own gradients hands none on."""
    _traced.difference_update(_reads_of(scale))


def may_have_scaled(since: int) -> bool:
    """Whether a gradient could carry a scale, given `count()` from when its optimizer was made."""
    if _count > since:
        return True
    if _traced:
        gc.collect()
    return bool(_traced)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the package's own code, which reads the scale without handing out scaled gradients."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)
