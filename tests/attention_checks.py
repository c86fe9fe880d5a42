"""Comparing an attention under `autocast` with float32."""

import jax
import jax.numpy as jnp
import numpy as np

import jmp_scaling as js
from tests.helpers import NOISE, equations, error, normal
from tests.spellings import extras

F16, BF16 = "mixed_float16", "mixed_bfloat16"


def results(fn, *args):
    """The value, and the gradient of each floating argument."""
    leaves, tree = jax.tree.flatten(args)
    floats = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(*leaves):
        of_floats = lambda *xs: fn(
            *tree.unflatten((dict(enumerate(leaves)) | dict(zip(floats, xs, strict=True))).values())
        )
        out, pullback = jax.vjp(of_floats, *(leaves[i] for i in floats))
        return out, *pullback(normal(9, *out.shape))

    return jax.jit(both)(*leaves)


def check(fn, *args, way, policy=F16, **options):
    """That `fn` runs in that way, and agrees with float32 to rounding."""
    (info,) = js.explain(fn, policy, **options)(*args).attentions
    assert info.way == way, info
    with jax.default_matmul_precision("highest"):
        expected = results(fn, *args)
    found, limit = (
        results(js.autocast(fn, policy, **options), *args),
        3e-3 if policy == F16 else 2e-2,
    )
    for ours, exact in zip(found, expected, strict=True):
        assert error(ours, exact) < limit if np.asarray(exact).any() else not np.asarray(ours).any()
    assert error(found, expected) > NOISE
    return info


def spelt(product, treatment, softmax=jax.nn.softmax):
    return lambda q, k, v, e: product(q, k, v, lambda s: treatment(s, e), softmax)


def with_extras(*args):
    return *args, extras(*args[:2])


def largest_array(fn, *args):
    eqns = equations(jax.make_jaxpr(fn)(*args))
    return max(v.aval.size for eqn in eqns for v in eqn.outvars if hasattr(v.aval, "size"))
