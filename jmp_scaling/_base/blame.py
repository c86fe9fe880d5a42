"""Naming the rewrite in which an error happens.

JAX calls a derivative rule, a transpose or a lowering long after the rewrite that defined it has
returned. So code that hands JAX such a function also records `blamed()`, and restores it there.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax

_OPENING = "This happened in jmp_scaling's rewrite"
_blamed = contextvars.ContextVar[tuple[str, ...]]("blamed", default=())


@contextlib.contextmanager
def blaming(*names: str) -> Iterator[None]:
    """Adds a note with these rewrites' names to any error, unless an inner call has added one.

    It is a context manager and a decorator.
    """
    token = _blamed.set(names)
    try:
        yield
    except Exception as error:
        if names and not any(x.startswith(_OPENING) for x in getattr(error, "__notes__", ())):
            error.add_note(
                f"{_OPENING} {' or '.join(map(repr, names))}. To turn that off, pass "
                f"rewrites={dict.fromkeys(names, False)}."
            )
        raise
    finally:
        _blamed.reset(token)


def blamed() -> tuple[str, ...]:
    """Returns the names of the rewrites that are being planned or applied."""
    return _blamed.get()


def with_derivative(
    fn: Callable[..., Any], rule: Callable[..., Any], symbolic_zeros: bool = True
) -> Callable[..., Any]:
    """Returns `fn` with a `custom_jvp` rule, whose errors name the rewrites being applied now."""
    with_rule = jax.custom_jvp(fn)
    with_rule.defjvp(blaming(*blamed())(rule), symbolic_zeros=symbolic_zeros)
    return with_rule
