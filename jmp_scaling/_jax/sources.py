"""Where an equation came from: its named scopes and its line of source."""

import contextlib
import functools
import itertools
import os
import sysconfig
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util

from jmp_scaling._jax.types import Eqn

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


@contextlib.contextmanager
def context_of(eqn: Eqn) -> Iterator[None]:
    """Gives new operations the equation's traceback, scope names and sharding mode."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


@contextlib.contextmanager
def line_of(eqn: Eqn) -> Iterator[None]:
    """Gives new operations the equation's traceback alone."""
    with source_info_util.user_context(eqn.source_info.traceback):
        yield


def scope_names(eqn: Eqn) -> tuple[str, ...]:
    """Returns the named scopes around an equation within its jaxpr, outermost first."""
    stack = eqn.source_info.name_stack.stack
    return tuple(item.name for item in stack if type(item).__name__ == "Scope")


def is_transposed(eqn: Eqn) -> bool:
    """Whether an equation was made by a backward pass."""
    stack = eqn.source_info.name_stack.stack
    return any(type(item).__name__ != "Scope" and item.name == "transpose" for item in stack)


def is_linear_algebra(eqn: Eqn) -> bool:
    """Whether one of JAX's `linalg` modules wrote the equation."""
    traceback = eqn.source_info.traceback
    codes: list[types.CodeType] = traceback.raw_frames()[0] if traceback else []
    for code in codes:  # Innermost first.
        file = code.co_filename
        if file.startswith(JAX_FOLDER):
            if "linalg" in file.removeprefix(JAX_FOLDER):
                return True
        elif os.path.basename(file) not in ("contextlib.py", "functools.py"):
            break
    return False


def source_line(*eqns: Eqn) -> str:
    """Returns the `file:line` of the user's code that made an equation, or else of a library's.

    An equation inside one of JAX's own functions may have neither. So pass the calls around it too,
    innermost first.
    """
    frames = [frame for eqn in eqns for frame in _callers(eqn)]
    own = [f for f in frames if not f.file_name.startswith((*_INSTALLED, "<frozen"))]
    return next((f"{f.file_name}:{f.line_num}" for f in own or frames), "unknown")


def call_site(*eqns: Eqn) -> Hashable:
    """Returns a quick key for the call, outside JAX, that made an equation. See `source_line`."""
    for eqn in eqns:
        traceback: Any = eqn.source_info.traceback
        codes, offsets = traceback.raw_frames() if traceback else ([], [])
        for code, offset in zip(codes, offsets, strict=True):
            if not code.co_filename.startswith(JAX_FOLDER):
                return _place_in(code, offset)
    return None


@functools.lru_cache(4096)
def _place_in(code: types.CodeType, offset: int) -> Hashable:
    """Returns a call's lines and columns. Its offset can change once Python has specialized it."""
    return code.co_filename, next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))


def _callers(eqn: Eqn) -> list[Any]:
    """Returns the stack frames of the code that made an equation, without JAX's and ours."""
    traceback: Any = eqn.source_info.traceback
    frames: list[Any] = []
    for frame in traceback.frames if traceback else []:  # Innermost first.
        if frame.file_name.startswith(_PACKAGE) and frames:
            break  # The frames beyond ours belong to whoever called us.
        if not frame.file_name.startswith((JAX_FOLDER, _PACKAGE)):
            frames.append(frame)
    return frames
