"""The rewrites that save a GPU's memory traffic, run on a CPU that is taken for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jmp_scaling as js
from jmp_scaling import nnx as js_nnx
from tests.helpers import equations, error, normal

POLICY = "mixed_bfloat16"
X = normal(0, 8, 6, 16)
pytestmark = pytest.mark.usefixtures("as_if_on_gpu")


def is_rounded(x):
    return bool((x == x.astype(jnp.bfloat16)).all())


def weights(seed, *stack):
    return normal(seed, *stack, 16, 16, scale=0.25)


def step_gradients(loss, params, policy=POLICY, **options):
    """The gradients of a train step, which its optimizer keeps as its state."""
    keep = optax.GradientTransformation(
        lambda p: jax.tree.map(jnp.zeros_like, p), lambda g, *_: (g, g)
    )
    init, step = js.make_train_step(loss, keep, policy, **options)
    state = step(init(jax.tree.map(jnp.copy, params)), X)[0]
    shapes = {x.shape for x in jax.tree.leaves(params)}
    return [x for x in jax.tree.leaves(state.opt_state) if x.shape in shapes]


def layer(x, w):
    return jnp.tanh(x @ w)


def head(x):
    return jnp.square(x @ (np.eye(16, dtype=np.float32) / 2)).mean()


def scanned(body):
    return lambda w, x: head(lax.scan(lambda x, w: (body(x, w), None), x, w)[0])


ONCE = {
    "plain": (lambda w, x: head(layer(x, w)), ()),
    "transposed in a call": (lambda w, x: head(jax.jit(lambda w: layer(x, w.T))(w)), ()),
    "scanned": (scanned(layer), (3,)),
    "scanned and checkpointed": (scanned(jax.checkpoint(jax.jit(layer))), (3,)),
    "two scans": (scanned(lambda x, w: lax.scan(lambda x, w: (layer(x, w), 0), x, w)[0]), (2, 2)),
}
SUMMED = {
    "twice": (lambda w, x: head(layer(layer(x, w), w)), ()),
    "with a penalty": (lambda w, x: head(layer(x, w)) + 1e-3 * jnp.square(w).sum(), ()),
    "shared": (lambda w, x: head(lax.fori_loop(0, 3, lambda _, x: layer(x, w), x)), ()),
    "twice in a scan": (scanned(lambda x, w: layer(layer(x, w), w)), (2,)),
}


@pytest.mark.parametrize("case", [*ONCE, *SUMMED])
def test_only_a_gradient_that_nothing_is_added_to_is_rounded(case):
    loss, stack = (ONCE | SUMMED)[case]
    (grad,) = step_gradients(loss, weights(1, *stack))
    assert grad.dtype == jnp.float32 and is_rounded(grad) == (case in ONCE)
    assert error(grad, jax.grad(loss)(weights(1, *stack), X)) < 0.02


@pytest.mark.parametrize("case", ["plain", "scanned"])
@pytest.mark.parametrize("options", [{"policy": "mixed_float16"}, {"microbatches": 2}], ids=str)
def test_float16_and_microbatches_keep_float32_gradients(case, options):
    loss, stack = ONCE[case]
    (grad,) = step_gradients(loss, weights(1, *stack), **options)
    assert (grad == grad.astype(jnp.bfloat16)).mean() < 0.01


def stacked_dtypes(fn, *args):
    scans = [eqn for eqn in equations(jax.make_jaxpr(fn)(*args)) if eqn.primitive.name == "scan"]
    return {v.aval.dtype.name for v in scans[0].invars if v.aval.shape == (3, 16, 16)}


def test_only_a_trained_stack_is_cast_before_its_scan():
    loss, params = ONCE["scanned and checkpointed"][0], {"w": weights(1, 3), "b": jnp.zeros(16)}

    def dtypes(**options):
        fn = lambda p, x: loss(p["w"], x + p["b"])
        init, step = js.make_train_step(fn, optax.sgd(0.1), POLICY, **options)
        return stacked_dtypes(step, init(params), X)

    assert dtypes() == {"bfloat16"}
    assert dtypes(trainable={"w": False, "b": True}) == dtypes(recompute=True) == {"float32"}
    assert stacked_dtypes(js.autocast(loss, POLICY), params["w"], X) == {"float32"}


def test_the_nnx_step_rounds_gradients_too():
    model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, js.mixed_precision(optax.trace(0.0), POLICY), wrt=nnx.Param)
    js_nnx.make_train_step(lambda m, x: head(jnp.tanh(m(x))), POLICY)(model, optimizer, X)
    (grad,) = (x for x in jax.tree.leaves(nnx.state(optimizer)) if x.shape == (16, 16))
    assert grad.any() and is_rounded(grad)


def block(p, x):
    """Has a table of positions, a bias, and an activation that two matmuls read."""
    x = x + p["positions"]
    h = jax.nn.standardize(x) * p["gain"]
    return head(x + (jax.nn.silu(h @ p["gate"] + p["bias"]) * (h @ p["up"])) @ p["down"])


PARAMS = {name: weights(seed) for seed, name in enumerate(["gate", "up", "down"], 1)}
PARAMS |= {"positions": normal(4, 6, 16), "gain": jnp.ones(16), "bias": normal(5, 16)}
TRANSFORMS = {
    "grad": jax.grad,
    "jvp": lambda f: lambda p, x: jax.jvp(lambda p: f(p, x), (p,), (p,))[1],
    "hvp": lambda f: lambda p, x: jax.jvp(lambda p: jax.grad(f)(p, x), (p,), (p,))[1],
    "grad of grad": lambda f: jax.grad(lambda p, x: jnp.square(jax.grad(f)(p, x)["up"]).sum()),
    "vmap": lambda f: lambda p, x: jax.vmap(jax.grad(f), (None, 0))(p, jnp.stack([x, -x])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_agree_with_float32(name):
    transform = TRANSFORMS[name]
    actual = jax.jit(transform(js.autocast(block, POLICY)))(PARAMS, X)
    expected = jax.jit(transform(block))(PARAMS, X)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 0.02


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_gradients_on_a_mesh_agree_with_float32(kind):
    axis_type = getattr(jax.sharding.AxisType, "Auto" if kind == "Manual" else kind)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",), axis_types=(axis_type,))
    loss = local = js.autocast(block, POLICY)
    if kind == "Manual":
        mean = lambda p, x: lax.pmean(local(p, x), "data")
        loss = jax.shard_map(mean, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    expected = jax.grad(block)(PARAMS, X)
    with jax.set_mesh(mesh):
        args = jax.device_put(PARAMS, jax.P()), jax.device_put(X, jax.P("data"))
        actual = jax.device_get(jax.jit(jax.grad(loss))(*args))
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 0.02


def test_a_bias_adds_up_rounded_cotangents_in_float32():
    cotangent = jnp.full((600, 16), 1 + 2.0**-10)  # bfloat16 rounds it to 1, and cannot hold 601.
    cotangent = cotangent.at[0].set(2.0)

    def loss(b, w):
        hidden = jnp.ones((600, 16)) @ w + b
        return (cotangent * hidden) @ jnp.ones((16, 16)) / 16

    grad = jax.jit(jax.grad(lambda *xs: js.autocast(loss, POLICY)(*xs).sum()))
    np.testing.assert_array_equal(grad(jnp.zeros(16), weights(1)), 601)


def attention(p, x):
    x = layer(x, weights(3))
    parts = jnp.split(x @ p["w"] + p["b"] if "b" in p else x @ p["w"], 3, -1)
    q, k, v = (z.reshape(8, 6, 2, 8) for z in parts)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    return head(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape))


@pytest.mark.parametrize("name, names", [("grad", "w"), ("grad", "wb"), ("hvp", "wb")])
def test_a_joint_projection_is_split_by_its_weight(name, names):
    params = {"w": normal(1, 16, 48, scale=0.25), "b": normal(2, 48, scale=0.25)}
    params = {key: params[key] for key in names}
    loss = js.autocast(attention, POLICY, attention="plain", widen_params=True)
    shapes = {
        v.aval.shape for eqn in equations(jax.make_jaxpr(loss)(params, X)) for v in eqn.outvars
    }
    assert (8, 6, 48) not in shapes
    actual, expected = (jax.jit(TRANSFORMS[name](f))(params, X) for f in (loss, attention))
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 0.02


def test_a_gated_product_is_recomputed():
    def loss(p, x):
        h = layer(x, p["in"])
        return head(layer(jax.nn.silu(h @ p["gate"]) * (h @ p["up"]), p["down"]))

    shapes = {"in": (16, 16), "gate": (16, 24), "up": (16, 24), "down": (24, 16)}
    params = {k: normal(i, *shape, scale=0.25) for i, (k, shape) in enumerate(shapes.items())}
    pullback = jax.eval_shape(lambda p: jax.vjp(js.autocast(loss, POLICY), p, X)[1], params)
    assert sum(x.shape == (8, 6, 24) for x in jax.tree.leaves(pullback)) == 2


def test_a_matmul_adds_its_unrounded_result_to_the_stream():
    w = jnp.zeros((16, 16)).at[0].set(1).at[1].set(2.0**-10)  # bfloat16 cannot hold their sum.
    seen = []

    def loss(w, x):
        new = x + jnp.sign(x @ weights(1)) ** 2 @ w
        jax.debug.callback(lambda y: seen.append(y), new - x)
        return head(layer(new, weights(2)))

    jax.block_until_ready(jax.jit(js.autocast(loss, POLICY))(w, X))
    np.testing.assert_allclose(seen[0], 1 + 2.0**-10, rtol=1e-5)
