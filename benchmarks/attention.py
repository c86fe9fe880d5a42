"""Times the gradient of one causal attention at 4096 tokens, as written and in blocks."""

import argparse
import functools

import jax
import jax.numpy as jnp
import reference_models as models
from measuring import interleaved, peak_mib, report

import jmp_scaling as js


def loss(*qkv: jax.Array) -> jax.Array:
    return jnp.sin(models.grouped_attention(*qkv)).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    length = parser.parse_args().length
    qkv = [
        jax.random.normal(jax.random.key(i), (1, length, h, 64)) for i, h in enumerate((8, 2, 2))
    ]
    ways = {"float32, as written": loss} | {
        f"bfloat16, attention={way!r}": js.autocast(loss, "mixed_bfloat16", attention=way)
        for way in ("plain", "auto", "blockwise")
    }
    grads = {way: jax.jit(jax.grad(f, (0, 1, 2))).lower(*qkv).compile() for way, f in ways.items()}
    times = interleaved({way: functools.partial(f, *qkv) for way, f in grads.items()}, rounds=7)
    first = next(iter(times.values()))[0]
    report(
        [
            {"way": way, "ms": ms, "spread": f"{spread:.0%}", "over float32": ms / first}
            | {"peak MiB": peak_mib(grads[way])}
            for way, (ms, spread) in times.items()
        ]
    )


if __name__ == "__main__":
    main()
