"""Validation of users' arguments.

Each `as_` function returns the value as a plain Python or NumPy object, or raises an error that
calls the argument by the `name` it is given.
"""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

# A scale and its reciprocal must both be normal float32 numbers.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-126, 2.0**126
LARGEST_COUNT = 2**31 - 1


def as_number(value: Any, name: str) -> float:
    if not isinstance(value, str | bytes | bool | np.bool_) and np.ndim(value) == 0:
        try:
            return float(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be a real number, not {value!r}.")


def as_scale(value: object, name: str) -> float:
    scale = as_number(value, name)
    if not SMALLEST_SCALE <= scale <= LARGEST_SCALE:
        raise ValueError(f"{name} must be positive and finite (2**-126 to 2**126), not {scale}.")
    return scale


def as_count(value: object, name: str, least: int) -> int:
    count = as_number(value, name)
    if not (least <= count <= LARGEST_COUNT and count.is_integer()):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31 - 1, not {value}.")
    return int(count)


def as_flag(value: ArrayLike, name: str) -> bool:
    if np.ndim(value) != 0 or np.asarray(value).dtype != bool:
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_choice(value: object, name: str, *choices: str) -> str:
    if not (isinstance(value, str) and value in choices):
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}.")
    return value


def as_pattern(value: str | re.Pattern[str], name: str) -> re.Pattern[str]:
    try:
        return re.compile(value)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{name} {value!r} is not a regular expression ({error}). To match literal "
            "text, use re.escape."
        ) from None


def as_floating_dtype(dtype: DTypeLike, name: str) -> np.dtype:
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a real floating dtype such as jnp.float16, not {dtype!r}.")


def as_pair(value: object, expected: str, flag: str) -> tuple[Any, Any]:
    """Unpacks a loss function's result, which must be the pair `expected` because `flag` is set."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(f"With {flag}=True the loss function must return {expected}.")
    return value[0], value[1]


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"The first argument must be a function, not {fn!r}.")
