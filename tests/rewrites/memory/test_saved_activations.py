"""`saved_activations="int8"`: fewer bytes, the same results, and nearly the same gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import jmp_scaling as js
import jmp_scaling.nnx
from jmp_scaling._rewrites.memory.storage import Int8Blocks
from tests.helpers import bits, error, normal

W, X = normal(0, 2, 64, 64, scale=0.15), normal(1, 96, 64)
INT8 = {"saved_activations": "int8"}


def layer(x, w):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w) @ w.T


def scanned(layer):
    return lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


def unrolled(layer):
    return lambda w, x: layer(layer(x, w[0]), w[1])


def kept(fn, *args):
    """The arrays that the backward pass keeps, besides the arguments."""
    jaxpr = jax.make_jaxpr(lambda w, *xs: jax.vjp(lambda w: fn(w, *xs), w)[1])(*args).jaxpr
    found = {id(v): v.aval for v in jaxpr.outvars if not any(v is x for x in jaxpr.invars)}
    return list(found.values())


def activation_bytes(arrays):
    return sum(x.size * x.dtype.itemsize for x in arrays if 96 in x.shape)


def compare(model, policy="float32", args=(W, X), limit=0.015):
    """Checks the results and the gradient. Returns the activation bytes with int8, and without."""
    sizes = []

    def run(w, x, **options):
        out, backward = jax.vjp(lambda w: js.autocast(model, policy, **options)(w, x), w)
        sizes.append(activation_bytes(v for v in jax.tree.leaves(backward) if v is not x))
        return out, backward(jnp.zeros_like(out) + normal(9, *out.shape))

    out, grads = jax.jit(lambda *args: run(*args, **INT8))(*args)
    expected, expected_grads = jax.jit(run)(*args)
    assert bits(out) == bits(expected)
    assert error(grads, expected_grads) < limit
    return sizes


def share(*args, **options):
    with_int8, without = compare(*args, **options)
    return with_int8 / without


@pytest.mark.parametrize(
    ("policy", "most"),
    [
        ("mixed_bfloat16", 0.35),
        # Unoptimized, LLVM contracts other multiplications in a gradient than in a forward pass.
        pytest.param("mixed_float16", 0.35, marks=[pytest.mark.optimized, pytest.mark.slowest]),
        pytest.param("mixed_float8", 0.76, marks=pytest.mark.slowest),
    ],
)
def test_every_policy_keeps_less(policy, most):
    # FP8 rounds each cotangent, so a small change moves some of them by a whole step.
    assert share(unrolled(layer), policy, limit=0.06 if "8" in policy else 0.015) < most


def small(x, w):
    return jnp.tanh(x @ w)


SAVE_DOTS = jax.checkpoint_policies.dots_saveable
STRUCTURES = {
    "jit of a scan": jax.jit(scanned(small)),
    "scan of checkpoints": scanned(jax.checkpoint(layer)),
    "checkpoint that saves dots": unrolled(jax.checkpoint(small, policy=SAVE_DOTS)),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, unrolled(small), lambda _, x: x, w, small(x, w[0])),
    "relu": unrolled(lambda x, w: jax.nn.relu(x @ w)),
    "exact gelu": lambda w, x: jax.nn.gelu(x @ w[0], approximate=False),
    "odd width": lambda w, x: small(x @ w[0], normal(2, 64, 67, scale=0.1)),
}


@pytest.mark.parametrize("model", STRUCTURES.values(), ids=STRUCTURES)
def test_every_structure_keeps_less(model):
    assert share(model) < 0.45


@pytest.mark.slowest
def test_jax_remat3():
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        assert share(scanned(small), "mixed_bfloat16") < 0.7
    finally:
        jax.config.update("jax_remat3", before)


@pytest.mark.slowest
def test_transformations_from_outside():
    fn, pair = js.autocast(unrolled(small), "float32", **INT8), jnp.stack([X, -X])
    mapped = jax.vmap(fn, (None, 0))
    assert activation_bytes(kept(mapped, W, pair)) == 2 * activation_bytes(kept(fn, W, X))

    def gradient(fn):
        return jax.jit(jax.grad(lambda w: jnp.sin(fn(w, X)).sum()))(W)

    expected = gradient(unrolled(small))
    assert error(gradient(lambda w, x: mapped(w, x[None])), expected) < 0.015
    assert error(gradient(jax.checkpoint(fn)), expected) < 0.015
    assert error(gradient(js.autocast(fn, "float32", **INT8)), expected) < 0.015


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2, devices=jax.devices("cpu"))

    def model(w, x):
        if kind == "shard_map":
            specs = dict(in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
            return jax.shard_map(scanned(small), **specs)(w, x)
        return jax.nn.relu(jax.nn.gelu(x @ w[0]))

    with jax.set_mesh(mesh):
        w = jax.device_put(W, jax.P() if kind == "shard_map" else jax.P(None, None, "columns"))
        args = w, jax.device_put(X, jax.P("rows"))
        compare(model, "mixed_bfloat16", args)
        assert any(x.dtype == jnp.int8 for x in kept(js.autocast(model, "float32", **INT8), *args))


def routed(x, w):
    scores, _ = lax.top_k(x @ w, 4)
    return scores


def batch_norm(h):
    return jax.nn.standardize(h * jnp.logspace(-2, 2, 64), 0, epsilon=0)


# Each would have a large or non-finite error if its input were simply rounded to 8 bits.
DELICATE = {
    "softmax": lambda h, w: jax.nn.softmax(30 * h),
    "log of probabilities": lambda h, w: jnp.log(jax.nn.softmax(5 * h)),
    "log": lambda h, w: jnp.log(h * h),
    "division": lambda h, w: w[0] / h,
    "sine": lambda h, w: jnp.sin(100 * h),
    "maximum": lambda h, w: h.max(-1),
    "large mean": lambda h, w: jax.nn.standardize(h + 100),
    "uneven channels": lambda h, w: batch_norm(h),
    "small difference": lambda h, w: jnp.square(h - lax.stop_gradient(1.001 * h)) + 0 * h * h,
    "recomputed scores": jax.checkpoint(lambda h, w: jax.nn.softmax(30 * h @ w)),
    "recomputed routing": jax.checkpoint(lambda h, w: routed(h @ w, w)),
    "recomputed relu": jax.checkpoint(lambda h, w: jax.nn.relu(h @ w)),
}


@pytest.mark.parametrize("tail", DELICATE.values(), ids=DELICATE)
def test_delicate_values_are_not_spoiled(tail):
    compare(lambda w, x: tail(jnp.tanh(x @ w[0]) @ w[1], w[1]))


def test_weights_statistics_and_small_values_stay():
    def model(p, x):
        h = jnp.tanh(x @ (p["w"] + p["a"] @ p["b"]))
        h = jnp.tanh(h @ (p["a"] @ p["b"])) @ jnp.tanh(p["w"])
        return jnp.tanh(h @ p["a"]) * jnp.tanh(h.reshape(-1, 2).sum(-1).reshape(96, 32)).sum()

    params = {"w": W[0], "a": W[1, :, :8], "b": W[1, :8]}
    for policy in ("float32", "mixed_bfloat16"):
        found = kept(js.autocast(model, policy, widen_params=True, **INT8), params, X)
        assert {x.shape for x in found if x.dtype == jnp.int8} == {X.shape}


def test_a_loss_in_one_pass_keeps_its_gradients_unrounded():
    def loss(w, x):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, jnp.arange(96) % 64).mean()

    fn = js.autocast(loss, "mixed_bfloat16", logits="blockwise", **INT8)
    assert not any(x.dtype == jnp.int8 for x in kept(fn, W[0], X))


def test_an_inner_autocast_and_a_custom_vjp_decide_for_themselves():
    @jax.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
    as_written = js.autocast(unrolled(small), "float32", enabled=False)
    for model in (as_written, lambda w, x: cube(x @ w[0])):
        compare(model, limit=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_the_storage_at_its_limits(dtype):
    largest = float(jnp.finfo(dtype).max) * (1 if dtype == jnp.float16 else 0.9)
    x = np.tile(np.asarray(X[0, :32]), (7, 1))
    x[0], x[1], x[2, 0], x[3, :2] = 0, 5, 0, (largest, -largest)
    x[4:, 0] = np.inf, -np.inf, np.nan
    x = jnp.asarray(x, dtype)
    form = Int8Blocks.fitting(jax.typeof(x), 1)
    back = jax.jit(lambda x: form.unpack(form.pack(x)))(x)
    x, back = np.asarray(x, np.float64), np.asarray(back, np.float64)
    assert (np.abs(back - x)[:4].max(1) <= np.abs(x[:4]).max(1) / 120).all()
    assert back[2, 0] == 0 and np.isnan(back[4:]).all()


class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.copy(W))


def overflowing(w, x):
    """Has a finite loss even if a saved value is infinite."""
    return jnp.tanh(jnp.square(jnp.tanh(X) @ w[0] @ w[1] + x)).mean()


@pytest.mark.parametrize("api", ["core", "nnx"])
def test_the_steps_use_it_and_skip_an_inf(api):
    policy = "mixed_bfloat16"
    tx = js.mixed_precision(optax.sgd(1.0), policy)
    init, core_step = js.make_train_step(overflowing, tx, policy, **INT8)
    nnx_step = js.nnx.make_train_step(lambda m, x: overflowing(m.w[...], x), policy, **INT8)

    def update(x):
        if api == "core":
            return W - core_step(init(jnp.copy(W)), x)[0].params
        nnx_step(model := Model(), nnx.Optimizer(model, tx, wrt=nnx.Param), x)
        return W - model.w[...]

    assert 1e-3 < error(update(X), jax.jit(jax.grad(js.autocast(overflowing, policy)))(W, X)) < 0.03
    assert not update(X.at[0, 0].set(jnp.inf)).any()


def test_forward_mode_works_and_a_second_derivative_is_refused():
    model = js.autocast(unrolled(small), "float32", **INT8)
    tangent = lambda fn: jax.jit(lambda w: jax.jvp(lambda w: fn(w, X), [w], [w])[1])(W)
    assert error(tangent(model), tangent(unrolled(small))) < 0.015
    gradient = jax.grad(lambda w: model(w, X).sum())
    for second in (jax.jacfwd(gradient), jax.grad(lambda w: gradient(w).sum())):
        with pytest.raises(ValueError, match="cannot be differentiated again"):
            jax.eval_shape(second, W)
    # The fix that the error names.
    compare(lambda w, x: jax.grad(lambda x: jnp.tanh(x @ w[0] @ w[1]).sum())(x))


def test_a_cpu_holds_one_layer_at_a_time():
    def temporaries(**options):
        def loss(ws, x):
            for w in ws:
                x = x + jax.nn.gelu(x @ w) @ w.T
            return x.sum()

        args = [jax.ShapeDtypeStruct((32, 256), "float32")] * 8, normal(0, 2048, 32)
        lowered = jax.jit(jax.grad(js.autocast(loss, "float32", **options))).lower(*args)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(**INT8) < 0.6 * temporaries()


def test_explain_counts_the_bytes():
    model = lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w)
    explained = js.explain(model, "float32", **INT8)(W[0], jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert explained.saved_bytes == 2 * X.size * (1 + 4 / 32)
    assert "Kept for the backward pass: 13,824 bytes" in str(explained)
    assert js.explain(model, "float32")(W[0], X).saved_bytes >= 2 * X.size * 4
    assert js.explain(jnp.matmul, "float32")(jnp.ones((2, 2), int), X[:2, :2]).saved_bytes is None


@pytest.mark.slowest
def test_diagnose_and_tune_measure_it():
    loss = lambda w, x: jnp.square(jnp.tanh(x @ w) @ w).mean()
    assert 1e-3 < js.diagnose(loss, "float32", **INT8)(W[0], X).gradient_error < 0.015
    tuned = js.tune(loss, ["mixed_float16", "float32"], max_error=0.02, progress=False, **INT8)
    assert 1e-3 < tuned(W[0], X).error < 0.02


@pytest.mark.parametrize("value", ["int4", True, jnp.int8])
def test_other_values_are_refused(value):
    with pytest.raises(ValueError, match="saved_activations must be None or 'int8'"):
        js.autocast(jnp.matmul, "float32", saved_activations=value)


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_decides_whether_a_weights_copy_is_kept(recompute):
    fn = js.autocast(unrolled(small), "mixed_bfloat16", recompute=recompute, **INT8)
    copies = [x for x in kept(fn, W, X) if x.dtype == jnp.bfloat16 and x.shape == W.shape[1:]]
    assert bool(copies) != recompute
