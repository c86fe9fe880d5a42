"""LoRA adapters that a loss adds to its weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

import jmp_scaling as js
from tests.helpers import NOISE, equations, error, in_turn, normal

BF16 = "mixed_bfloat16"
X, W = normal(0, 10, 48), normal(1, 3, 48, 48) / 7
A, B = normal(2, 3, 48, 4) / 7, normal(3, 3, 4, 48) / 7


def largest_product(fn, *args):
    """The size of the largest result of a matmul or of a lookup's gradient."""
    kinds = "dot_general", "ragged_dot_general", "conv_general_dilated", "scatter-add"
    eqns = equations(jax.make_jaxpr(fn)(*args))
    return max(eqn.outvars[0].aval.size for eqn in eqns if eqn.primitive.name in kinds)


@pytest.mark.parametrize("widen_params, dtype", [(False, "float32"), (True, "bfloat16")])
@pytest.mark.usefixtures("on_cpu")
def test_a_small_adapter_is_not_rounded_away(widen_params, dtype):
    x, a, b = normal(0, 32, 256), normal(1, 256, 8), normal(2, 8, 512)
    w = (normal(3, 256, 512) / 16).astype(jnp.bfloat16).astype(jnp.float32)
    b *= 0.0014 * jnp.linalg.norm(w) / jnp.linalg.norm(a @ b)

    def log_probs(p, x):
        merged = (p["w"] + p["a"] @ p["b"]).astype(dtype)
        return jax.nn.log_softmax(
            jnp.dot(x.astype(dtype), merged, preferred_element_type="float32")
        )

    ratios = lambda f: f(dict(w=w, a=a, b=b), x) - f(dict(w=w, a=a, b=0 * b), x)
    exact = ratios(lambda p, x: jax.nn.log_softmax(x @ (p["w"] + p["a"] @ p["b"])))
    assert (
        error(ratios(jax.jit(js.autocast(log_probs, BF16, widen_params=widen_params))), exact) < 0.1
    )


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(w, x, body=layer):
    return lax.scan(lambda x, w: (body(x, w), None), x, w)[0]


def by_heads(w, x):
    heads = jnp.tanh(jnp.einsum("td,dhk->thk", x, w[0].reshape(48, 6, 8)))
    return jnp.einsum("thk,hkd->td", heads, w[1].reshape(6, 8, 48))


def convolution(w, x):
    numbers = "NWC", "WIO", "NCW"
    return lax.conv_general_dilated(
        x.reshape(3, 10, 16), w[0].reshape(3, 16, 48), (2,), "SAME", dimension_numbers=numbers
    )


MODELS = {
    "scan and checkpoint": lambda w, x: scanned(w, x, jax.checkpoint(layer)),
    "jit and cond": jax.jit(lambda w, x: lax.cond(x[0, 0] < 9, scanned, lambda w, x: x, w, x)),
    "indexed": lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
    "on the left": lambda w, x: jax.vmap(lambda row: w[0] @ jnp.tanh(w[1].T @ row))(x),
    "heads": by_heads,
    "split": lambda w, x: sum(layer(x, part) for part in jnp.split(jnp.unstack(w)[2], 3, 1)),
    "experts": lambda w, x: jnp.einsum("etd,edf->tef", jnp.stack([x, -x, 2 * x]), w),
    "ragged": lambda w, x: lax.ragged_dot(x, w, jnp.array([3, 2, 5])),
    "convolution": convolution,
    "tied table": lambda w, x: layer(jnp.take(w[0], jnp.array([1, 5, 5]), 0), w[0].T),
}
MERGES = {
    "plain": lambda w, a, b: w + a @ b,
    "scaled first": lambda w, a, b: jnp.einsum("ldr,lrf->ldf", a, b) * 16 / 8 + w,
    "transposed": lambda w, a, b: w - (b.mT @ a.mT).mT,
    "jitted": jax.jit(jax.vmap(lambda w, a, b: w + a @ b * jnp.sqrt(2.0))),
    "two adapters": lambda w, a, b: 0.5 * (w + (a @ b + b.mT @ a.mT)),
}


@pytest.mark.parametrize("model, merge", in_turn(MODELS, MERGES))
@pytest.mark.usefixtures("on_cpu")
def test_no_product_has_the_size_of_a_weight(model, merge):
    loss = lambda lora, w: jnp.sin(MODELS[model](MERGES[merge](w, *lora), X)).sum()
    w = js.quantize_params(W, "int8") if list(MODELS).index(model) % 2 else W
    grad = jax.jit(jax.grad(js.autocast(loss, "float32")))
    assert largest_product(grad, (A, B), w) < W[0].size
    assert error(grad((A, B), w), jax.jit(jax.grad(loss))((A, B), js.dequantize(w))) < NOISE


@pytest.mark.parametrize(
    "use",
    [
        lambda w: layer(X, w.reshape(-1, 36)[:48]),  # This mixes the axes of the two factors.
        lambda w: layer(X, w[0] / jnp.linalg.norm(w[0], axis=0)) + layer(X, w[1]),
        lambda w: (layer(X, w[0] * X[0]), w),
        lambda w: w[0] @ w[1],
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_other_uses_of_the_sum_get_its_value(use):
    fn = lambda w, a, b: use(w + 2 * (a @ b))
    assert error(jax.jit(js.autocast(fn, "float32"))(W, A, B), jax.jit(fn)(W, A, B)) < NOISE


def test_a_layer_with_a_skip_connection_is_no_adapter():
    fn = lambda w, skip, x: (skip + x @ w[0]) @ w[1]
    assert len(js.explain(fn, BF16)(W, X, X).rows) == 2
    assert len(js.explain(fn, BF16, widen_params=True)(W[:, :4, :4], X[:, :4], X[:, :4]).rows) == 2


def test_a_flax_model_on_a_base_that_the_loss_closes_over():
    model = nn.Dense(48, dtype=jnp.bfloat16, use_bias=False)

    def loss(lora, x):
        merged = jax.tree.map(lambda w, ab: w + ab[0] @ ab[1], {"kernel": W[0]}, lora)
        return jnp.sin(model.apply({"params": merged}, x).astype(jnp.float32)).sum()

    lora, grad = {"kernel": (A[0], B[0])}, jax.grad(js.autocast(loss, BF16))
    assert largest_product(grad, lora, X) < W[0].size
    exact = jax.grad(lambda ab: jnp.sin(X @ (W[0] + ab[0] @ ab[1])).sum())(lora["kernel"])
    assert NOISE < error(jax.jit(grad)(lora, X), exact) < 0.02


@pytest.mark.parametrize("is_parameter", [True, False])
def test_a_bfloat16_stack_is_never_copied(is_parameter):
    loss = lambda p, w, x: jnp.sin(scanned(p.get("w", w) + p["a"] @ p["b"], x)).sum()
    w = W.astype(jnp.bfloat16)
    params = {"a": A, "b": B} | ({"w": w} if is_parameter else {})
    init, step = js.make_train_step(loss, optax.sgd(0.1), BF16, trainable="a|b")
    eqns = equations(step.trace(init(params), w, X).jaxpr)
    assert all(v.aval.size < W.size for eqn in eqns for v in eqn.outvars)
    if not is_parameter:
        assert 0 < error(step(init(params), w, X)[1].loss, jax.jit(loss)(params, w, X)) < 0.02


def test_the_nnx_step():
    class Adapted(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(js.quantize_params(W, "int8"))
            self.a, self.b = nnx.LoRAParam(A), nnx.LoRAParam(B)

    loss = lambda m, x: jnp.sin(scanned(m.w[...] + m.a[...] @ m.b[...], x)).sum()
    model, step = Adapted(), js.nnx.make_train_step(loss, BF16)
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.sgd(0.1), BF16), wrt=nnx.LoRAParam)
    assert largest_product(lambda *xs: step(*nnx.clone(xs), X), model, optimizer) < W[0].size
    exact = loss(js.dequantize(model), X)
    assert error(step(model, optimizer, X).loss, exact) < 0.02


@pytest.mark.slow
@pytest.mark.slowest
@pytest.mark.parametrize("mode", ["Explicit", "step in shard_map", "loss in shard_map"])
def test_on_a_mesh(mode):
    kind = jax.sharding.AxisType["Explicit" if mode == "Explicit" else "Auto"]
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    params = {"w": js.quantize_params(W, "int8"), "lora": (A, B)}
    merged = lambda p: p["w"] + 2 * p["lora"][0] @ p["lora"][1] * 0.25
    mean = lambda w, x: jnp.sin(scanned(w, x)).mean()
    exact = jax.jit(jax.grad(lambda lora: mean(merged(js.dequantize(params) | {"lora": lora}), X)))
    expected, model, options = exact((A, B)), mean, {}
    specs = jax.P(None, "d") if mode == "Explicit" else jax.P()
    with jax.set_mesh(mesh):
        if mode == "Explicit":
            model = lambda w, x: mean(jax.reshard(w, jax.P()), x)
        elif mode == "loss in shard_map":
            specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P()}
            model = jax.shard_map(lambda w, x: lax.pmean(mean(w, x), "d"), **specs)
            specs = jax.P()
        else:
            options = {"axis_name": "d"}
        loss = lambda p, x: model(merged(p), x)
        init, step = js.make_train_step(loss, optax.trace(0.0), BF16, **options)
        state = init(jax.device_put(params, {"w": specs, "lora": (specs, jax.P())}))
        if options:
            step = jax.jit(jax.shard_map(step, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P()))
        x = jax.device_put(X, jax.P("d"))
        assert largest_product(step, state, x) < W[0].size
        state, _ = step(state, x)
    assert NOISE < error(js.inner_state(state.opt_state).trace, expected) < 0.02
