"""Checks and small models that several test files use."""

import contextlib
import itertools
import logging
import re
from pathlib import Path

import compilers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jmp_scaling as js

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
# A relative error above this comes from rounding to 16 bits or fewer, and not from float32's
# arithmetic. As a lower bound, it makes a test fail if nothing was lowered.
NOISE = 1e-5


def bits(tree):
    """A snapshot that is equal only for the same structure, dtypes and bytes."""

    def snapshot(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return str(x.dtype), x.shape, np.asarray(x).tobytes()

    return jax.tree.structure(tree), [snapshot(x) for x in jax.tree.leaves(tree)]


def types(tree):
    return jax.tree.structure(tree), [jax.typeof(x) for x in jax.tree.leaves(tree)]


def flat(tree):
    return np.concatenate([np.asarray(x).astype(np.float64).ravel() for x in jax.tree.leaves(tree)])


def whole_error(actual, expected):
    """The relative L2 error over whole trees. It hides a fault in a small leaf: prefer `error`."""
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


def error(actual, expected):
    """The largest relative L2 error of any leaf. It is NaN if any value is.

    A leaf that is zero but for float32's noise, as the gradient of a bias before a norm is, has no
    size of its own. Its error is relative to the whole tree.
    """
    whole, errors = np.linalg.norm(flat(expected)), []
    for ours, exact in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        size = np.linalg.norm(flat(exact))
        errors.append(
            np.linalg.norm(flat(ours) - flat(exact)) / (size if size > 1e-7 * whole else whole)
        )
    return np.max(errors)


def equations(jaxpr):
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        held = getattr(eqn.params.get("_prim"), "params", eqn.params)  # As `jax_remat3` has them.
        held = {k: v.jaxpr if isinstance(v, jax.stages.Traced) else v for k, v in held.items()}
        for inner in jaxprs_in_params(held):
            yield from equations(inner)


def matmuls(fn, *args):
    """The operands' dtype names of every matmul in `fn`, at any depth."""
    found = [e for e in equations(jax.make_jaxpr(fn)(*args)) if e.primitive.name in MATMULS]
    return [tuple(v.aval.dtype.name for v in eqn.invars[:2]) for eqn in found]


def matmul_dtypes(fn, *args):
    return {dtype for pair in matmuls(fn, *args) for dtype in pair}


def lowered(fn, policy, **options):
    """Returns `js.autocast(fn, ...)`, but a call fails unless it lowers some matmul."""
    cast = js.autocast(fn, policy, **options)

    def checked(*args):
        assert matmul_dtypes(cast, *args) - {"float32"}, "no matmul was lowered"
        return cast(*args)

    return checked


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) * scale, jnp.float32)


def mlp_params(width=8):
    return {
        "w1": normal(0, 8, width, scale=0.3),
        "b": jnp.zeros(width),
        "w2": normal(1, width, 4, scale=0.3),
    }


def mlp_batch(rows=16, seed=2):
    return {"x": normal(seed, rows, 8), "y": normal(seed + 100, rows, 4)}


def mlp_loss(params, batch):
    out = jnp.tanh(batch["x"] @ params["w1"] + params["b"][None]) @ params["w2"]
    return jnp.mean((out - batch["y"]) ** 2)


def poisoned(batch, row=0):
    return {**batch, "x": batch["x"].at[row, 0].set(jnp.inf)}


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each XLA compilation."""
    seen = []

    class Handler(logging.Handler):
        def emit(self, record):
            if "Finished XLA compilation" in record.getMessage():
                seen.append(record.getMessage())

    logger, handler = logging.getLogger("jax"), Handler()
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logger.removeHandler(handler)


def pairwise(**options):
    """Parametrizes a test so that any two values of two options meet in at least one case.

    That takes far fewer cases than the full product, and most faults need no more than two options.
    """

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    every = list(itertools.product(*(range(len(values)) for values in options.values())))
    missing, cases = set().union(*map(pairs, every)), []
    while missing:
        case = max(every, key=lambda case: len(pairs(case) & missing))
        missing -= pairs(case)
        cases.append([list(values)[i] for values, i in zip(options.values(), case, strict=True)])
    return pytest.mark.parametrize(list(options), cases)


def in_turn(values, others):
    """Pairs each of `values` with one of `others`: ("abc", "xy") gives ax, by and cx."""
    return list(zip(values, itertools.cycle(others)))


def needs_compiler(chip):
    return pytest.mark.skipif(not compilers.available(chip), reason=f"no compiler for {chip}")


def numbers(pattern, text):
    return [float(x) for x in re.findall(pattern, text)]
