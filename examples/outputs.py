"""Writing an example's result, so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError


def check_new_folder(path: Path, flag: str) -> None:
    """Exits unless a folder can be made at `path`. Call it before training, to lose no work."""
    if os.path.lexists(path):
        raise SystemExit(f"error: {path} exists, and is not overwritten. Give {flag} a new name.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise SystemExit(f"error: cannot write in {path.parent}. Give {flag} another place.")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary path at which to write a file or a folder, and then moves it to `path`.

    A file replaces an older file. A folder never replaces anything with data in it.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            folder = tempfile.mkdtemp(".partial", f"{path.name}.", path.parent)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            yield (draft := Path(folder, path.name))
        except (OSError, SafetensorError) as error:
            raise SystemExit(f"error: cannot write {path} ({error}). It is unchanged.") from None
        try:
            draft.replace(path)
        except OSError as error:  # Something took the name during training. Keep both.
            cleanup.pop_all()
            raise SystemExit(
                f"error: cannot write {path} ({error.strerror}). The result is in {draft}."
            ) from None
