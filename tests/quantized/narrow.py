"""Running a matmul and its gradients in each 8-bit or 4-bit recipe."""

import jax
import numpy as np
from jax import lax

import jmp_scaling as js
from tests import emulation
from tests.helpers import error, normal

# By the names that `tests.emulation` uses.
POLICIES = {
    "fp8 tensor": "c=bf16,fp8=tensor:1",
    "fp8 row": "c=bf16,fp8=row:1",
    **{name: f"mixed_{name}" for name in ("mxfp8", "nvfp4", "int8")},
}
BFLOAT16_STEP = 2**-8  # Products are rounded to bfloat16, which the emulation leaves out.
DENSE = "mk,kn->mn"


def dense(w, x):
    return x @ w


def cast(fn, name):
    """Runs every matmul of `fn` in a recipe. The first argument is declared to be the weight."""
    with_params = lambda params, *args: fn(params["w"], *args)
    wrapped = js.autocast(with_params, "float32", rules={"": POLICIES[name]}, widen_params=True)
    return lambda w, *args: wrapped({"w": w}, *args)


def without_known_weight(fn, name):
    """Like `cast`, but nothing says which argument is the weight."""
    wrapped = js.autocast(lambda _, *args: fn(*args), "float32", rules={"": POLICIES[name]})
    return lambda *args: wrapped(None, *args)


def einsum_arguments(layout, **sizes):
    terms = layout.split("->")[0].split(",")
    return [normal(i, *map(sizes.get, letters)) for i, letters in enumerate(terms)]


def cotangent(*shape):
    """Returns bfloat16 values. The largest has a prime mantissa, so scaling by it makes no ties."""
    values = emulation.bfloat16(np.random.default_rng(9).normal(size=shape)).clip(-4, 4)
    values.flat[0] = 131 / 32
    return np.float32(values)


def pullback(fn):
    """Returns a function that gives the result of `fn` and both gradients, for `cotangent`."""

    def both(a, b):
        out, back = jax.vjp(fn, a, b)
        return out, *back(cotangent(*out.shape))

    return both


def draws(fn, a, b):
    """Like `pullback`, but stacks the gradients for 100 choices of NVFP4's random bits."""

    @jax.jit
    def run(a, b, factors):
        out, back = jax.vjp(fn, a, b)
        draw = lambda factor: [part / factor for part in back(cotangent(*out.shape) * factor)]
        return out, *lax.map(draw, factors)

    # A power of two changes the random bits and nothing else.
    return run(a, b, np.float32(2.0 ** np.arange(-50, 50)))


def assert_unbiased(stacks, means):
    """Checks that averaging each stack of draws shrinks its error as fast as noise would."""
    for stack, mean in zip(map(np.asarray, stacks), means, strict=True):
        noise = error(stack, np.broadcast_to(mean, stack.shape))
        assert error(stack.mean(0), mean) < 1.2 * noise / len(stack) ** 0.5
