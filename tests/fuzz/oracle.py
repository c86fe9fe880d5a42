"""Runs a program in plain JAX, with the casts alone and with the rewrites, and compares them."""

import contextlib
import dataclasses
import linecache
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jmp_scaling as js
from jmp_scaling._autocast import transform
from jmp_scaling._autocast.options import Options
from jmp_scaling._rewrites.attention import attention_kernels
from jmp_scaling._rewrites.logits import search
from tests import rehearsal
from tests.fuzz import prelude
from tests.fuzz.derivatives import DERIVATIVES, placed
from tests.fuzz.programs import EIGHT_BITS
from tests.fuzz.unrounded import without_rounding
from tests.twin import Twin

LOSS_SCALE = 16  # Enough to keep these programs' gradients in float16's range.
UNROUNDED_TOLERANCE = 2e-3


class InvalidProgram(Exception):
    """Plain JAX refuses the program too."""


def check(source, rewrites=True):
    """Returns the rewrites that fired. Raises if they change a result by more than rounding."""
    return quickly(lambda: _check(source, rewrites))


def quickly(check):
    """Runs a check without LLVM's optimizations, which halves the time to compile.

    But then two kernels can round `a * b + c` differently, which makes a maximum's derivative NaN
    in plain JAX too. So a difference counts only if it repeats with the optimizations on.
    """
    try:
        with _optimizations(False):
            return check()
    except AssertionError:
        with _optimizations(True):
            return check()


@contextlib.contextmanager
def _optimizations(enabled):
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not enabled)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def load(source):
    """Runs a program's text, and returns its variables."""
    name = f"<program {hash(source):x}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # For tracebacks.
    program = dict(vars(prelude))
    exec(compile(source, name, "exec"), program)
    return program


def _check(source, rewrites):
    program = load(source)
    settings, loss = program["settings"], program["loss"]

    def cast(rewrites):
        options = Options.create(settings["policy"], rewrites=rewrites, **program["options"])
        short_of_memory = settings.get("short_of_memory", False)
        return transform.autocast_with(
            loss, dataclasses.replace(options, short_of_memory=short_of_memory)
        )

    def as_written(params, batch):
        return loss(js.cast_floating(js.dequantize(params), jnp.float32), batch)

    try:
        plain, args = _lower(as_written, program)
    except Exception as error:
        raise InvalidProgram(source) from error
    with _environment(settings["gpu"]) as fired:
        rewritten, _ = _lower(cast(rewrites), program)
        names = sorted(fired)
        # The options that ask for a rewrite are left out too.
        program["options"] = {"widen_params": program["options"].get("widen_params", False)}
        cast_only, _ = _lower(cast(False), program)

        def run(lowered):
            return leaves(lowered.compile()(*args))

        is_8_bit = settings["policy"] in EIGHT_BITS or "int8_activations" in names
        exact = run(without_rounding(plain))
        if not is_8_bit:
            compare(run(without_rounding(rewritten)), exact, UNROUNDED_TOLERANCE, "unrounded")
        # A ReLU or a max pool turns one rounding into a large error, on either side.
        has_kinks = "relu" in source or "lax.max" in source
        tolerance = 0.5 if is_8_bit or has_kinks else 0.1
        compare(run(rewritten), exact, tolerance, "rounded", run(cast_only))
    return names


@contextlib.contextmanager
def _environment(gpu):
    """Makes small logits count as large, and yields a set that receives the rewrites' names."""
    fired, run = set(), transform.AnalyzedCall.run

    def recording(call, plan, *values):
        fired.update(call.fired(plan))
        return run(call, plan, *values)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(search, "LEAST_LOGITS", 0))
        stack.enter_context(mock.patch.object(transform.AnalyzedCall, "run", recording))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        stack.enter_context(mock.patch.object(attention_kernels, "KERNELS", [Twin()]))
        stack.enter_context(mock.patch.multiple(Twin, forms=[], check=lambda *_: None))
        if gpu:
            stack.enter_context(rehearsal.as_if_on_gpu())
        else:
            stack.enter_context(mock.patch.object(Twin, "on", lambda *_: None))
        yield fired


def _lower(loss, program):
    """Returns the lowered derivative of `loss`, and the arguments to run it on."""
    settings, batch = program["settings"], program["batch"]
    frozen = {k: x for k, x in program["params"].items() if isinstance(x, js.Quantized)}
    params = {k: x for k, x in program["params"].items() if k not in frozen}

    def scaled(params, batch):
        stored = js.cast_floating(params, settings.get("stored", "float32"))
        value, aux = loss(stored | frozen, batch)
        return value * LOSS_SCALE, aux

    def derivative(params, batch):
        found = DERIVATIVES[settings["derivative"]](scaled, params, batch)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), found)

    params, batch = placed(settings["derivative"], params, batch)
    return jax.jit(derivative).lower(params, batch), (params, batch)


def leaves(results):
    pairs = jax.tree.leaves_with_path(results)
    return {jax.tree_util.keystr(path): np.asarray(x, np.float64) for path, x in pairs}


def _size(x):
    """The root mean square of the finite elements."""
    return np.sqrt(np.mean(np.square(x, where=np.isfinite(x), out=np.zeros_like(x))))


def compare(ours, exact, tolerance, how, cast_only=None):
    """Compares each leaf on its own. With `cast_only`, a few times its error is allowed too."""
    largest = max((_size(x) for name, x in exact.items() if "grads" in name), default=0)
    for name, expected in exact.items():
        found, size = ours[name], _size(expected)
        where = f"{name}, {how}:"
        is_finite = np.isfinite(expected).all()
        assert np.isfinite(found).all() == is_finite, f"{where} finite on one side only"
        if not is_finite:
            continue
        # Where large terms cancel, as in a bias before a norm, what is left is their rounding.
        scale = largest if "grads" in name else 1
        if max(size, _size(found)) > 1e-4 * scale and cast_only is None:
            assert found.any() == expected.any(), f"{where} zero on one side only"
        allowed = tolerance * (size + 0.02 * scale)
        if cast_only is not None:
            allowed += 4 * _size(cast_only[name] - expected)
            is_lost = cast_only[name].any() and size > 1e-4 * scale and not found.any()
            assert not is_lost, f"{where} zero on one side only"
        error = _size(found - expected)
        assert error <= allowed, f"{where} off by {error:.3g} of {size:.3g}, over {allowed:.3g}"
