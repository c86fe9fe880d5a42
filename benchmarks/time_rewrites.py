"""Times each rewrite in the steps of `run.py`: the step without it, over the step with it."""

import argparse
import sys
from pathlib import Path
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import reference_models as models
from measuring import interleaved, peak_mib, repeatable, report
from run import Work, works

import jmp_scaling as js


def measure(title: str, work: Work, rounds: int) -> list[dict[str, object]]:
    params, batch = models.materialise(work.args)
    policy = f"mixed_{work.dtype}"

    def compiled(**options: Any) -> tuple[Any, Any]:
        print(title, options or "", file=sys.stderr)
        init, step = js.make_train_step(work.loss, contenders.OURS, policy, **options)
        state = init(jax.tree.map(jnp.copy, params))
        executable = step.lower(state, batch).compile()
        return executable, repeatable(executable, state, batch)

    rows, (with_all, baseline) = [], compiled()
    for name in js.explain(work.loss, policy, widen_params=True)(params, batch).fired:
        without, call = compiled(rewrites={name: False})
        times = interleaved({"with": baseline, "without": call}, rounds)
        row: dict[str, object] = {"rewrite": name, "work": title}
        row["time ratio"] = times["without"][0] / times["with"][0]
        row["spread"] = f"{max(spread for _, spread in times.values()):.0%}"
        row["peak memory ratio"] = peak_mib(without) / peak_mib(with_all)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to test the benchmark")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    in_16_bits = {title: work for title, work in works(options.toy).items() if work.dtype}
    rows = [row for pair in in_16_bits.items() for row in measure(*pair, options.rounds)]
    report(rows, options.json)


if __name__ == "__main__":
    main()
