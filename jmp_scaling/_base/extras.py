"""Importing optional dependencies."""

import contextlib
import importlib.util
from collections.abc import Iterator


@contextlib.contextmanager
def needs(package: str, extra: str, feature: str) -> Iterator[None]:
    """Turns a failed import of `package` into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {package}. Run `pip install {package}`, or install jmp_scaling with "
            f"its [{extra}] extra.",
            name=package,
        ) from None


def is_installed(package: str) -> bool:
    """Whether an optional package is there, without importing it."""
    return importlib.util.find_spec(package) is not None
