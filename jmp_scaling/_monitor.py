"""`Monitor`: a progress bar, history and health checks for a training loop.

Reading a metric from the device would stall the loop. So `update` only queues a step's metrics, and
they are read in batches once the device has finished them.
"""

import array
import collections
import math
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, Literal, Self, TextIO

import jax
import numpy as np
from jax.typing import ArrayLike

from jmp_scaling._base.checks import as_choice, as_count, as_scale
from jmp_scaling._base.extras import needs
from jmp_scaling._base.tree import is_array, is_key, path_name
from jmp_scaling._train.trainer import StepMetrics

# The recorded fields of `StepMetrics`, each with its `array.array` type code.
_COLUMNS = {
    "loss": "f",
    "loss_scale": "f",
    "grad_norm": "f",
    "applied": "B",
    "consecutive_skips": "i",
}
_LARGEST_TO_SQUARE = 2.0**64
_READ_EVERY_SECONDS = 0.2
_READ_EVERY_STEPS = 64
_MOST_UNREAD_STEPS = 4096
# tqdm's settings for a file or a pipe: a line of text every 30 seconds, with no bar to redraw.
_LOG_STYLE = {"mininterval": 30, "miniters": 1, "ncols": 0}


class Monitor:
    """Shows a run's progress, records its history, and warns if it is stuck or damaged.

    It reads a step's metrics only once the device has finished them, so a warning can come a few
    steps late. The history takes 17 bytes a step, and 8 for each scalar in `aux`. Use it as a
    context manager, or call `close`.

    Args:
        total: The number of steps, for the progress bar.
        description: The progress bar's label.
        progress: Whether to show the progress bar, which needs tqdm. If stderr is a file or a
            pipe, it gets a line every 30 seconds instead, and one at the end.
        max_skips: The run is stuck after this many skips, or non-finite losses, in a row.
        max_skips_at_floor: It is also stuck after this many in a row with the scale at its floor.
        min_scale: That floor, as in `LossScaleConfig`.
        on_stuck: "warn" once, or "raise" a `FloatingPointError`.
        log: Called for each step, once it has been read, with its row of `history` as a dict of
            plain numbers.

    Attributes:
        epochs: The summaries that `end_epoch` has returned.

    Examples:
        >>> init, step = js.make_train_step(lambda w: w * w, optax.sgd(0.25), "mixed_bfloat16")
        >>> state = init(2.0)
        >>> with js.Monitor(progress=False) as monitor:
        ...     for _ in range(3):
        ...         state, metrics = step(state)
        ...         monitor.update(metrics)
        >>> print(monitor.history["loss"])
        [4.   1.   0.25]
    """

    def __init__(
        self,
        total: int | None = None,
        *,
        description: str | None = None,
        progress: bool = True,
        max_skips: int = 25,
        max_skips_at_floor: int = 3,
        min_scale: float = 1.0,
        on_stuck: Literal["warn", "raise"] = "warn",
        log: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        if not (log is None or callable(log)):
            raise TypeError(f"log must be a function of a dict, such as wandb.log, not {log!r}.")
        self._log = log
        as_choice(on_stuck, "on_stuck", "warn", "raise")
        self.epochs: list[dict[str, float]] = []
        self._max_skips = as_count(max_skips, "max_skips", least=1)
        self._max_skips_at_floor = as_count(max_skips_at_floor, "max_skips_at_floor", least=1)
        self._floor = float(np.float32(as_scale(min_scale, "min_scale")))
        self._on_stuck = on_stuck
        self._columns: dict[str, Any] = {name: array.array(code) for name, code in _COLUMNS.items()}
        self._unread: collections.deque[dict[str, ArrayLike]] = collections.deque()
        self._last_read = -math.inf
        self._epoch_start = self._skips = self._skips_at_floor = self._bad_losses = 0
        self._reported = False
        self._warned: set[str] = set()
        self._bar: Any = None
        if progress:
            with needs("tqdm", "progress", "Monitor's progress bar (progress=False hides it)"):
                from tqdm.auto import tqdm
            style = {} if _can_redraw(sys.stderr) else {"file": _Lines(sys.stderr), **_LOG_STYLE}
            self._bar = tqdm(total=total, desc=description, unit="step", **style)

    def update(self, metrics: StepMetrics) -> None:
        """Records a step, or a stack of steps from `lax.scan`, with the scalars in its `aux`."""
        if not isinstance(metrics, StepMetrics):
            raise TypeError(
                f"update needs StepMetrics, not a {type(metrics).__name__}. Pass the second result "
                "of the train step, or build StepMetrics in your own."
            )
        values = [getattr(metrics, name) for name in _COLUMNS]
        if any(isinstance(x, jax.core.Tracer) for x in values):
            raise TypeError(
                "Monitor.update cannot run under jit. Return the metrics to it instead."
            )
        shapes = dict(zip(_COLUMNS, map(np.shape, values), strict=True))
        if len(set(shapes.values())) > 1:
            raise ValueError(f"The metrics differ in shape: {shapes}. Give each one value a step.")
        self._unread.append(dict(zip(_COLUMNS, values, strict=True)) | _scalars(metrics))
        overdue = time.monotonic() - self._last_read > _READ_EVERY_SECONDS
        if overdue or len(self._unread) % _READ_EVERY_STEPS == 0:
            self._read(max_unread=_MOST_UNREAD_STEPS)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """An array per metric with an entry per step, as `pandas.DataFrame` takes them.

        The keys are "step", "loss", "loss_scale", "grad_norm", "applied" and "consecutive_skips",
        then the path of each scalar in `aux`. A path that is one of those keys or starts with a
        digit gets the prefix "aux/". A step that lacks a scalar has NaN for it.
        """
        self._read(max_unread=0)
        return self._rows(0)

    def end_epoch(self) -> dict[str, float]:
        """Summarizes the steps since the last call.

        Returns:
            "epoch" (from 1), "steps", "skipped", the last "loss_scale", and the means of "loss" and
            "grad_norm" over the steps that were applied.
        """
        self._read(max_unread=0)
        steps = self._rows(self._epoch_start)
        applied = steps["applied"]
        if not len(applied):
            raise ValueError("This epoch has no steps. Call update(metrics) after each step.")

        def mean(name: str) -> float:
            return float(steps[name][applied].mean(dtype=np.float64)) if applied.any() else math.nan

        self._epoch_start += len(applied)
        self.epochs.append(
            {
                "epoch": len(self.epochs) + 1,
                "steps": len(applied),
                "loss": mean("loss"),
                "grad_norm": mean("grad_norm"),
                "loss_scale": float(steps["loss_scale"][-1]),
                "skipped": int((~applied).sum()),
            }
        )
        return self.epochs[-1]

    def close(self) -> None:
        """Waits for the last steps, checks them, and ends the progress bar."""
        try:
            self._read(max_unread=0)
        finally:
            if self._bar is not None:
                self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self, start: int) -> dict[str, np.ndarray]:
        columns = {name: np.array(x[start:]) for name, x in self._columns.items()}
        columns["applied"] = columns["applied"].astype(bool)
        return {"step": start + np.arange(len(columns["loss"])), **columns}

    def _read(self, max_unread: int) -> None:
        """Reads the finished steps, and waits for more until at most `max_unread` are left."""
        self._last_read = time.monotonic()
        ready = []
        while self._unread and (len(self._unread) > max_unread or _is_ready(self._unread[0])):
            ready.append(self._unread.popleft())
        if not ready:
            return
        start = len(self._columns["loss"])
        self._store(jax.device_get(ready))
        new = {name: column[start:] for name, column in self._columns.items()}
        self._skips += new["applied"].count(0)
        if self._bar is not None:
            shown = {"loss": f"{new['loss'][-1]:.4g}", "scale": f"{new['loss_scale'][-1]:g}"}
            self._bar.set_postfix(shown | {"skips": self._skips}, refresh=False)
            self._bar.update(len(new["loss"]))
        if self._log is not None:
            rows = self._rows(start)
            for row in zip(*(column.tolist() for column in rows.values()), strict=True):
                self._log(dict(zip(rows, row, strict=True)))
        self._check_applied(start, new)
        if not self._reported:
            self._check_stuck(start, new)

    def _store(self, steps: list[dict[str, ArrayLike]]) -> None:
        """Appends steps to the columns. A new scalar in `aux` gets NaN for earlier steps."""
        for name in (name for step in steps for name in step):
            if name not in self._columns:
                self._columns[name] = array.array("d", [math.nan]) * len(self._columns["loss"])
        for name, column in self._columns.items():
            parts = [s[name] if name in s else np.full(np.size(s["loss"]), np.nan) for s in steps]
            flat = [np.ravel(x).astype(column.typecode) for x in parts]
            column.frombytes(np.concatenate(flat).tobytes())

    def _check_applied(self, start: int, new: dict[str, Any]) -> None:
        """Warns once for each kind of problem in a step that was not skipped."""
        loss, norm, applied = (np.asarray(new[name]) for name in ("loss", "grad_norm", "applied"))
        problems = {
            "its loss is not finite, although its gradients are. A masked-out NaN can do that": (
                ~np.isfinite(loss) & np.isfinite(norm)
            ),
            "its gradients are too large to square in float32. Unless they are clipped, Adam's "
            "second moment may now be inf, which stops those parameters for good": (
                np.isfinite(norm) & (norm > _LARGEST_TO_SQUARE)
            ),
        }
        for problem, found in problems.items():
            if len(steps := np.flatnonzero(found & (applied != 0))) and problem not in self._warned:
                self._warned.add(problem)
                _warn(f"Step {start + steps[0]} was applied, but {problem}.")

    def _check_stuck(self, start: int, new: dict[str, Any]) -> None:
        """Reports the first of the `new` steps at which the run is stuck, if any."""
        rows = zip(new["loss"], new["loss_scale"], new["consecutive_skips"], strict=True)
        for step, (loss, scale, streak) in enumerate(rows, start):
            floored = streak and scale <= self._floor
            self._skips_at_floor = self._skips_at_floor + 1 if floored else 0
            self._bad_losses = 0 if math.isfinite(loss) else self._bad_losses + 1
            at_floor = self._skips_at_floor >= self._max_skips_at_floor
            if at_floor or streak >= self._max_skips:
                level = f"its floor of {scale:g}" if at_floor else f"{scale:g}"
                what = f"{streak} steps in a row were skipped, with the loss scale at {level}"
            elif self._bad_losses >= self._max_skips:  # With scaling disabled, nothing is skipped.
                what = f"{self._bad_losses} losses in a row were not finite"
            else:
                continue
            cause = (
                "The loss itself is finite, so the trouble is in the backward pass."
                if math.isfinite(loss)
                else f"The loss itself is {loss}, which no loss scale can cure."
            )
            message = (
                f"Training is stuck at step {step}: {what}. {cause} To find the operation, run "
                f"jmp_scaling.diagnose(loss_fn, policy, loss_scale={scale:g})(params, batch)."
            )
            self._reported = True
            if self._on_stuck == "raise":
                raise FloatingPointError(message)
            _warn(message)
            return


def _can_redraw(stream: TextIO) -> bool:
    """Whether a stream is shown live, in a terminal or a notebook."""
    is_notebook = type(stream).__module__.startswith(("ipykernel", "marimo"))
    return is_notebook or (hasattr(stream, "isatty") and stream.isatty())


class _Lines:
    """A file for tqdm that writes each redraw of the bar as a line of its own."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        # With several bars open, tqdm also writes the code that moves the cursor up.
        if line := text.replace("\x1b[A", "").strip():
            print(line, file=self._stream, flush=True)


def _warn(message: str) -> None:
    # `warnings.warn` would drop the same message from a second run in this process.
    caller = next(f for f in reversed(traceback.extract_stack()) if f.filename != __file__)
    warnings.warn_explicit(message, RuntimeWarning, caller.filename, caller.lineno or 0)


def _scalars(metrics: StepMetrics) -> dict[str, ArrayLike]:
    """Returns, by column name, the real numbers in `aux` that have one value per step."""
    found = {}
    for path, x in jax.tree.leaves_with_path(metrics.aux):
        is_number = isinstance(x, int | float) or (is_array(x) and not is_key(x))
        if is_number and np.shape(x) == np.shape(metrics.loss) and not np.iscomplexobj(x):
            name = path_name(path)
            is_usable = name and name not in (*_COLUMNS, "step") and not name[0].isdigit()
            found[name if is_usable else f"aux/{name}".rstrip("/")] = x
    return found


def _is_ready(step: dict[str, ArrayLike]) -> bool:
    return all(not hasattr(x, "is_ready") or x.is_ready() for x in step.values())
