"""Times train steps side by side with the peers', and prints one table."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import compilers
import contenders
import jax
import jax.numpy as jnp
import reference_models as models
from measuring import interleaved, peak_mib, repeatable, report


class Work(NamedTuple):
    loss: Callable[..., Any]
    args: Any
    dtype: str | None = None  # None leaves the loss in float32.
    only: tuple[str, ...] = ()  # Limits the contenders.


def works(toy: bool) -> dict[str, Work]:
    def update(leaves: int, width: int, only: tuple[str, ...] = ()) -> Work:
        params = [models.f32(width, width)] * leaves
        return Work(contenders.given_gradient, (params, params), only=only)

    gpt = models.gpt_args(1, 64, 256, 2, 32) if toy else models.gpt_args(2, 256, 1024, 4, 128)
    convnet = models.convnet_args(1, 4, 2, 8) if toy else models.convnet_args(2, 32, 8, 28)
    stack = models.stack_args(2, 16) if toy else models.stack_args()
    lm = models.gpt_args(1, 64, 512, 2, 32) if toy else models.gpt_args(1, 128, 32768, 4, 256)
    main = {
        "large vocabulary": Work(models.gpt_loss, lm, "bfloat16"),
        "transformer": Work(models.gpt_loss, gpt, "bfloat16"),
        "convnet": Work(models.convnet_loss, convnet, "bfloat16"),
        "small batch": Work(models.stack_loss, stack),
        "update": update(2, 16) if toy else update(20, 1024),
    }
    rivals = ("ours, make_train_step", contenders.BASELINE)
    larger = {
        "update, 10x": update(20, 3238, rivals),
        "100 leaves": update(100, 64, rivals),
        "1000 leaves": update(1000, 64, rivals),
    }
    return main if toy else main | larger


def planned(init: Callable[..., Any], step: Callable[..., Any], work: Work) -> dict[str, float]:
    """The step in XLA's plan for an H100."""
    state = jax.eval_shape(init, work.args[0])
    plan = compilers.plan(lambda *xs: step(*xs), state, work.args[1], donate_argnums=0)
    count = sum(x.size for x in jax.tree.leaves(work.args[0]))
    return {
        "H100 plan temp MiB": plan.temp_mib,
        "H100 plan bytes/param": plan.traffic_mib * 2**20 / count,
    }


def measure(title: str, work: Work, rounds: int) -> list[dict[str, object]]:
    params, batch = models.materialise(work.args)
    can_plan = jax.default_backend() == "cpu" and compilers.available("H100")
    rows, calls = {}, {}
    for name, make in ({"float32": contenders.float32} | contenders.installed()).items():
        if work.only and name not in work.only:
            continue
        dtype = work.dtype if work.dtype and name != "float32" else "float32"
        row = rows[name] = {"work": title, "contender": name, "dtype": dtype}
        print(", ".join(row.values()), file=sys.stderr)
        try:
            init, step = make(work.loss, work.dtype)
            state = init(jax.tree.map(jnp.copy, params))
            executable = step.lower(state, batch).compile()
        except Exception as error:  # A peer that this machine cannot run must not cost the table.
            if name.startswith("ours"):
                raise
            row["note"] = f"failed: {type(error).__name__}: {str(error).strip()[:80]!r}"
            continue
        calls[name] = repeatable(executable, state, batch)
        row |= {"ms": "", "spread": "", "over by hand": "", "peak MiB": peak_mib(executable)}
        if can_plan and title == "update":
            row |= planned(init, step, work)

    times = interleaved(calls, rounds)
    for name, (median, spread) in times.items():
        rows[name] |= {"ms": median, "spread": f"{spread:.0%}"}
        if baseline := times.get(contenders.BASELINE):
            rows[name]["over by hand"] = median / baseline[0]
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--toy", action="store_true", help="tiny sizes, to test the benchmark itself")
    add("--work", nargs="+", metavar="NAME", help="only these rows")
    add("--rounds", type=int, default=21)
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    known = works(options.toy)
    if unknown := set(options.work or ()) - set(known):
        parser.error(f"unknown work {sorted(unknown)}: choose from {list(known)}")
    titles = options.work or known
    rows = [row for title in titles for row in measure(title, known[title], options.rounds)]
    report(rows, options.json)


if __name__ == "__main__":
    main()
