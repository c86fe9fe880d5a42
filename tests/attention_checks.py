"""Comparing an attention under `autocast` with float32."""

import jax
import jax.numpy as jnp

import jmp_scaling as js
from tests.helpers import equations, error, normal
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
    assert_close(results(js.autocast(fn, policy, **options), *args), expected, policy)
    return info


def spelt(product, treatment, softmax=jax.nn.softmax):
    return lambda q, k, v, e: product(q, k, v, lambda s: treatment(s, e), softmax)


def with_extras(*args):
    return *args, extras(*args[:2])


def largest_array(fn, *args):
    eqns = equations(jax.make_jaxpr(fn)(*args))
    return max(v.aval.size for eqn in eqns for v in eqn.outvars if hasattr(v.aval, "size"))


def check_masked(fn, q, k, v, e, policy=F16, **options):
    """As `check`, for masks that may leave a row empty. Returns what `explain` says.

    Under an added mask, JAX gives such a row's scores a gradient although they are lost in
    rounding. So all rows' results are compared, and the gradients of the rows that see a key.
    """
    (info,) = js.explain(fn, policy, **options)(q, k, v, e).attentions
    with jax.default_matmul_precision("highest"):
        exact, without_scores = jax.jit(lambda: (fn(q, k, v, e), fn(0 * q, k, v, e)))()
        is_empty = jnp.isclose(exact, without_scores, 1e-5, 1e-6).all((2, 3), keepdims=True)

    def both(f):
        def run(q, k, v, e):
            out = f(q, k, v, e)
            return jnp.where(is_empty, jax.lax.stop_gradient(out), out)

        return results(run, q, k, v, e)

    with jax.default_matmul_precision("highest"):
        expected = both(fn)
    assert_close(both(js.autocast(fn, policy, **options)), expected, policy)
    return info


def assert_close(found, expected, policy):
    for ours, exact in zip(found, expected, strict=True):
        limit = 3e-3 if policy == F16 else 2e-2
        assert error(ours, exact) < limit if exact.any() else not ours.any()
