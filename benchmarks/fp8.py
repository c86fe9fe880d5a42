"""FP8 on the reference MLP, beside Flax's FP8 dot and qwix: plan, gradient error and GPU time."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import compilers
import jax
import jax.numpy as jnp
import optax
import reference_models as models
from measuring import interleaved, peak_mib, plan_columns, report

import jmp_scaling as js

MATMUL = (((1,), (0,)), ((), ()))


def stateless(loss: Callable[..., Any]) -> Any:
    """A contender is `gradient(params, x, state) -> (loss, grads, state)` and `init(params)`."""
    return lambda params, x, _: (*jax.value_and_grad(loss)(params, x), None), lambda params: None


def with_flax() -> Any:
    """Delayed scaling. Flax returns each dot's next scales as their gradients."""
    from flax.linen.fp8_ops import Fp8DirectDotGeneralOp

    op = Fp8DirectDotGeneralOp()

    def loss(params: Any, x: jax.Array, state: Any) -> jax.Array:
        scales = iter(state)
        dot = lambda a, b: op.apply(next(scales), a, b, MATMUL, precision=None)
        return models.cast_by_hand(functools.partial(models.mlp_loss, dot=dot))(params, x)

    def gradient(params: Any, x: jax.Array, state: Any) -> Any:
        value, grads = jax.value_and_grad(loss, (0, 2))(params, x, state)
        return value, *grads

    def init(params: Any) -> Any:
        x = jnp.ones((16, 16), jnp.bfloat16)
        return [
            op.init(jax.random.key(0), x, x, MATMUL, precision=None)
            for _ in jax.tree.leaves(params)
        ]

    return gradient, init


def with_qwix() -> Any:
    """Quantized training with qwix's own choice of scales."""
    import flax.linen as nn
    import qwix

    class Mlp(nn.Module):
        def __call__(self, params: Any, x: jax.Array) -> jax.Array:
            return models.mlp_loss(params, x, lambda a, b: jax.lax.dot_general(a, b, MATMUL))

    rule = qwix.QtRule(
        weight_qtype=jnp.float8_e4m3fn, act_qtype=jnp.float8_e4m3fn, bwd_qtype=jnp.float8_e5m2
    )
    model = qwix.quantize_model(Mlp(), qwix.QtProvider([rule]))
    return stateless(models.cast_by_hand(functools.partial(model.apply, {})))


def contenders() -> dict[str, Any]:
    peers = {"Flax": ("flax", with_flax), "qwix": ("qwix", with_qwix)}
    return {
        "bfloat16 by hand": stateless(models.cast_by_hand(models.mlp_loss)),
        "ours, tensor": stateless(js.autocast(models.mlp_loss, "mixed_float8")),
        "ours, row": stateless(js.autocast(models.mlp_loss, "c=bf16,fp8=row")),
        **{
            name: make()
            for name, (module, make) in peers.items()
            if importlib.util.find_spec(module)
        },
    }


def gradient_error(gradient: Any, init: Any) -> str:
    params, x = models.materialise(models.mlp_args(width=256, hidden=896, tokens=512))
    with jax.default_matmul_precision("highest"):
        exact = jax.grad(models.mlp_loss)(params, x)
    state, gradient = init(params), jax.jit(gradient)
    for _ in range(10):  # Lets delayed scales settle.
        _, grads, state = gradient(params, x, state)
    return f"{js.global_norm(optax.tree.sub(grads, exact)) / js.global_norm(exact):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="time tiny sizes, on any device")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    timed = options.toy or jax.default_backend() != "cpu"
    args = models.mlp_args(1, 64, 64, 64) if options.toy else models.mlp_args()
    args = models.materialise(args) if timed else args
    rows, calls, plans = {}, {}, []
    for name, (gradient, init) in contenders().items():
        rows[name] = {"contender": name, "gradient error": gradient_error(gradient, init)}
        state = init(args[0])
        if timed:
            executable = jax.jit(gradient).lower(*args, state).compile()
            calls[name] = functools.partial(executable, *args, state)
            kernels = js.fp8_kernels(executable)
            rows[name] |= {
                "peak MiB": peak_mib(executable),
                "FP8 kernels": kernels.cublaslt + kernels.triton,
            }
        elif compilers.available("H100"):
            plans.append(plan := compilers.plan(gradient, *args, state))
            rows[name] |= plan_columns(plan, plans[0])
            rows[name]["FP8 kernels"] = plan.calls.get("__cublas$lt$matmul$f8", 0)
    for name, (median, spread) in interleaved(calls, 21).items():
        rows[name] |= {"ms": median, "spread": f"{spread:.0%}"}
    report(list(rows.values()), options.json)


if __name__ == "__main__":
    main()
