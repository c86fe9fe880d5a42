"""Saving and resuming an example's run with orbax."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def manager_for(folder: Path) -> Iterator[Any]:
    """An orbax manager, which shows a checkpoint only once all of it is written."""
    import orbax.checkpoint as ocp

    settings = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(
            f"error: cannot use {folder}: {error.strerror}. Check --checkpoint."
        ) from None
    with ocp.CheckpointManager(
        folder.resolve(), options=settings, item_handlers=ocp.StandardCheckpointHandler()
    ) as manager:
        yield manager


def resume(
    manager: Any, state: Any, run: dict[str, Any], flags: str, newer: dict[str, Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """The latest checkpoint if there is one, and otherwise `state`, with the settings to save.

    Args:
        manager: From `manager_for`.
        state: A fresh state.
        run: The settings that a checkpoint must have been saved with.
        flags: Their names, for the error if it was not.
        newer: More settings, which folders from before version 0.4 do not record.
    """
    import orbax.checkpoint as ocp

    in_full = run | (newer or {})
    if (latest := manager.latest_step()) is None:
        return state, in_full
    # After a failure, each read still pending would print a traceback as the program exits.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        logging.disable(logging.ERROR)  # orbax logs a traceback of its own.
        recorded = manager.metadata(latest).custom_metadata
        if recorded in (run, in_full):
            state = manager.restore(latest, args=ocp.args.StandardRestore(state))
    except Exception as error:  # Damage shows as many kinds of error.
        raise SystemExit(
            f"error: the checkpoint {manager.directory / str(latest)} is damaged or cut short "
            f"({type(error).__name__}). Delete it to go back to the one before."
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    sys.unraisablehook = hook
    if recorded == run != in_full:
        print(
            f"{manager.directory} does not record its seed, so --seed is ignored.", file=sys.stderr
        )
    if recorded in (run, in_full):
        return state, recorded
    raise SystemExit(
        f"error: {manager.directory} holds a run with another {flags}. Repeat those, or give "
        "--checkpoint a new folder."
    )
