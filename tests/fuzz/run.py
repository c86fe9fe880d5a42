"""Checks generated programs, for as long as it is told. `make fuzz` runs this."""

import argparse
import collections
import random
import sys
import time
import traceback
import zlib
from pathlib import Path

import hypothesis
import jax
from hypothesis import HealthCheck, Phase

import conftest  # noqa: F401  It sets XLA's flags and the number of devices.
import jmp_scaling as js
from tests.fuzz import batches, oracle
from tests.fuzz.programs import programs

KEPT = Path(__file__).parent / "kept"

NEED_AN_EXTRA = {"grouped_matmul"}  # `tests/plans/test_tokamax.py` has its tests.
PROGRAMS_PER_SEED = 50
# Hypothesis follows each program with several near copies. Drawing is cheap beside compiling, so
# only one program in this many is checked, until there is a failure to shrink.
THINNING = 8


class Tally:
    """The distinct programs that were checked, and in how many of them each rewrite fired.

    With `of_batches` it checks the programs of `batches.py`, and counts their outcomes instead.
    """

    def __init__(self, of_batches=False):
        self.passed, self.invalid, self.failures = set(), set(), {}
        self.strategy = batches.programs() if of_batches else programs()
        self._check = batches.check if of_batches else oracle.check
        self.fired = collections.Counter(dict.fromkeys([] if of_batches else js.list_rewrites(), 0))

    def check(self, source):
        if source in self.passed or source in self.invalid:
            return
        try:
            self.fired.update(self._check(source))
        except oracle.InvalidProgram:
            self.invalid.add(source)
        except Exception:
            self.failures[source] = traceback.format_exc()
            raise
        else:
            self.passed.add(source)

    @property
    def never_fired(self):
        return [
            name for name, count in self.fired.items() if not count and name not in NEED_AN_EXTRA
        ]

    def __str__(self):
        lines = [f"{count:>7}  {name}" for name, count in self.fired.most_common()]
        totals = f"{len(self.passed)} programs passed. Plain JAX refused {len(self.invalid)} more."
        return "\n".join([*lines, totals])


def search(strategy, check, seed, count, shrink=True):
    """Calls `check` on about `count` programs. A failure is shrunk, and then raised."""
    has_failed = False

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count * THINNING,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def each(source):
        nonlocal has_failed
        if has_failed or zlib.crc32(source.encode()) % THINNING == 0:
            try:
                check(source)
            except Exception:
                has_failed = True
                raise

    each()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first one")
    parser.add_argument("--keep-going", action="store_true", help="save each failure, unshrunk")
    parser.add_argument("--folder", type=Path, default=KEPT, help="where failures are saved")
    parser.add_argument("--batches", action="store_true", help="check slices and devices instead")
    flags = parser.parse_args()
    tally, seed, end = Tally(flags.batches), flags.seed, time.monotonic() + 60 * flags.minutes

    def save(source):
        flags.folder.mkdir(parents=True, exist_ok=True)
        path = flags.folder / f"seed_{seed}_program_{len(tally.passed) + len(tally.failures)}.txt"
        path.write_text(source, "utf-8")
        print(f"{source}\n{tally.failures[source]}\nSaved as {path}\n", flush=True)

    def check(source):
        is_shrinking = tally.failures and not flags.keep_going
        if not is_shrinking and (time.monotonic() > end or source in tally.failures):
            return
        try:
            tally.check(source)
        except Exception as error:
            if not flags.keep_going:
                error.source = source
                raise
            save(source)

    while time.monotonic() < end:
        print(f"Seed {seed}, after {len(tally.passed)} programs", flush=True)
        try:
            search(tally.strategy, check, seed, PROGRAMS_PER_SEED)
        except Exception as error:
            if not hasattr(error, "source"):
                raise
            save(error.source)
            break
        seed += 1
        jax.clear_caches()
    print(tally)
    if tally.failures:
        sys.exit("A program failed. Give its file a name that says why, and keep it as a test.")
    if tally.never_fired:
        sys.exit(f"These rewrites never fired, so they are untested: {tally.never_fired}")


if __name__ == "__main__":
    main()
