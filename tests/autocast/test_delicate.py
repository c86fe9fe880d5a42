"""Results that rounding would spoil, weight gradients, and matmuls too small to pay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jmp_scaling as js
from tests.constructs import CONSTRUCTS, W, X
from tests.helpers import equations, error, lowered, matmul_dtypes, normal

F16, BF16 = "mixed_float16", "mixed_bfloat16"
MODEL = {"x": normal(90, 512, 512), "w": normal(91, 512, 512, scale=0.05)}


def exact_in(dtype, x):
    return x.astype(dtype).astype(jnp.float32)


def in_float32(fn):
    return jax.default_matmul_precision("highest")(fn)


def beside_a_model(run, fn, *args):
    """`fn` under bfloat16 beside far more work, and as it is written."""
    both = lambda m, *args: (jnp.tanh(m["x"] @ m["w"]) @ m["w"], fn(*args))
    assert "bfloat16" in matmul_dtypes(js.autocast(both, BF16), MODEL, *args)
    return run(js.autocast(both, BF16))(MODEL, *args)[1], run(fn)(*args)


def attend(q, k, v, dtype=jnp.float32):
    """A careful hand cast: narrow operands, float32 scores and softmax."""
    q, k, v = (z.astype(dtype) for z in (q, k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores / q.shape[-1] ** 0.5).astype(dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(jnp.float32)


@pytest.mark.parametrize(
    "policy, dtype, means", [(F16, "float16", (34, 34)), (BF16, "bfloat16", (3, 8))]
)
def test_attention_with_large_scores_is_as_good_as_a_hand_cast(run, policy, dtype, means):
    q, k = (exact_in(dtype, mean + normal(i, 1, 32, 2, 64)) for i, mean in enumerate(means))
    v, exact = normal(3, 1, 32, 2, 64), in_float32(attend)
    ours = run(lowered(jax.nn.dot_product_attention, policy))(q, k, v)
    assert error(ours, exact(q, k, v)) <= error(attend(q, k, v, dtype), exact(q, k, v)) < 4e-3


@given(
    st.sampled_from([(F16, "float16"), (BF16, "bfloat16")]),
    st.floats(0, 30),
    st.floats(0, 30),
    st.floats(0.1, 4),
    st.integers(0, 99),
)
def test_no_worse_than_a_careful_hand_cast(policy, q_mean, k_mean, spread, seed):
    args = [
        mean + normal(seed + i, 2, 16, 2, 16, scale=spread)
        for i, mean in enumerate([q_mean, k_mean, 0])
    ]
    args = [normal(seed + 3, 32, 24, scale=spread), *args]
    exact, careful, ours = (np.array(x) for x in _classified(*policy)(*args))
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(careful - exact) * 1.001 + 1e-6


@functools.cache
def _classified(policy, dtype):
    def model(w, q, k, v, dtype=jnp.float32):
        x = attend(q, k, v, dtype).reshape(32, 32).astype(dtype)
        return jax.nn.log_softmax(jnp.dot(x, w.astype(dtype), preferred_element_type=jnp.float32))

    ways = in_float32(model), functools.partial(model, dtype=dtype), lowered(model, policy)
    return jax.jit(lambda *args: [way(*args) for way in ways])


def test_no_token_changes_experts(run):
    x, w = exact_in("bfloat16", normal(0, 2048, 64)), exact_in("bfloat16", normal(1, 64, 64))
    route = lambda w, x: jax.nn.one_hot(lax.top_k(x @ w, 8)[1], 64).sum(1) @ jnp.eye(64)
    assert np.array_equal(run(lowered(route, BF16))(w, x), in_float32(route)(w, x))


def test_k_means_on_pixels(run):
    def loss(c, x):
        return ((x * x).sum(1)[:, None] - 2 * x @ c.T + (c * c).sum(1)).min(1).mean()

    x = jnp.float32(np.random.default_rng(0).integers(0, 256, (512, 16)))
    ours, exact = (
        run(jax.value_and_grad(f))(x[:8] + 1, x) for f in (lowered(loss, F16), in_float32(loss))
    )
    assert max(map(error, ours, exact)) < 0.01


def test_a_gram_matrix(run):
    a = 8 * jax.nn.relu(normal(0, 4096, 8))
    gram = lowered(lambda a: (a.T @ a / len(a)) @ jnp.eye(8), F16)
    np.testing.assert_allclose(jnp.diag(run(gram)(a)), 32, rtol=0.1)


@pytest.mark.parametrize("name", ["plain", *CONSTRUCTS])
def test_a_summed_loss_does_not_overflow_the_weights_gradient(name):
    dense = CONSTRUCTS.get(name, lambda f: f)(lambda w, x: x @ w + x)
    loss, x = lambda w, x: jnp.sum((dense(w, x) - 5) ** 2), 1 + normal(0, 16384, 8, scale=0.1)
    ours, exact = (jax.jit(jax.grad(f))(0 * W, x) for f in (lowered(loss, F16), loss))
    assert jnp.abs(exact).max() > 65504
    assert error(ours, exact) < 2e-3


def test_a_linear_model_with_a_summed_loss_trains():
    x = jnp.ones((16384, 4))
    init, step = js.make_train_step(lambda w: jnp.sum((x @ w - 5) ** 2), optax.adam(0.1), F16)
    state = init(jnp.zeros((4, 2)))
    for _ in range(60):
        state, metrics = step(state)
    assert metrics.loss < 0.05 * 25 * 2 * 16384
    assert matmul_dtypes(step, state) == {"float16"}


def test_a_weight_that_the_model_computes_gets_a_float32_gradient_too():
    loss = lambda p: jnp.sum(
        (jnp.tanh(jnp.ones((32768, 8)) @ W) @ (p["w"] + p["a"] @ p["a"]) - 5) ** 2
    )
    params = {"w": 0 * W, "a": 0 * W}
    assert error(jax.grad(lowered(loss, F16))(params), jax.grad(loss)(params)) < 2e-3


def clipped_policy_ratio(x, w):
    logits = x @ w
    return jnp.exp(logits[:, 0] - logits[:, 1])


def image_variance(image):
    blur = lambda z: lax.conv(z[None, None], jnp.full((1, 1, 3, 3), 1 / 9), (1, 1), "VALID")
    return blur(image**2) - blur(image) ** 2


SMALL = {
    "one-hot lookup": (jnp.matmul, jnp.eye(3), jnp.array([257.0, 2049, 50257])),
    "running count": (lambda x: jnp.tri(600) @ x, jnp.ones(600)),
    "position table": (lambda t, f: jnp.sin(t @ f), 4000 + 99 * normal(0, 16, 2), normal(1, 2, 8)),
    "spectrum": (lambda x, f: jnp.log((x @ f) ** 2), 100 + normal(0, 8, 64), normal(1, 64, 16)),
    "image variance": (image_variance, 200 + normal(0, 24, 24)),
    "policy ratio": (clipped_policy_ratio, 20 + normal(0, 16, 8), 1 + normal(1, 8, 2, scale=0.01)),
}


@pytest.mark.parametrize("case", SMALL.values(), ids=SMALL)
def test_small_matmuls_beside_a_model_stay_as_written(run, case):
    np.testing.assert_array_equal(*beside_a_model(run, *case))


LARGE = {
    "contrastive loss": lambda a, b: optax.softmax_cross_entropy(a @ b.T, jnp.eye(64)),
    "distances": lambda a, b: (a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1),
    "nearest neighbours": lambda a, b: jnp.eye(64)[jnp.argmax(a @ b.T, 1)] @ jnp.eye(64),
    "fourier features": lambda a, b: exact_in("bfloat16", jnp.cos(a @ b.T) > 0) @ jnp.eye(64),
}


@pytest.mark.parametrize("fn", LARGE.values(), ids=LARGE)
def test_with_exact_operands_a_delicate_result_is_exact(run, fn):
    a, b = (exact_in("bfloat16", 5 + normal(i, 64, 32)) for i in range(2))
    assert matmul_dtypes(js.autocast(fn, BF16), a, b) == {"bfloat16"}
    assert error(run(js.autocast(fn, BF16))(a, b), in_float32(fn)(a, b)) < 1e-4


@pytest.mark.parametrize(
    "after, reason",
    [
        (jax.nn.softmax, "feeds a softmax or exp"),
        (lambda y: y - jax.nn.logsumexp(y), "feeds a softmax or exp"),
        (jnp.sort, "feeds a sort or argmax"),
        (jnp.cos, "feeds sin, cos or a rounding"),
        *(
            (f, "")
            for f in (jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.softplus, jax.nn.standardize)
        ),
    ],
)
def test_explain_gives_each_results_dtype_and_the_reason(after, reason):
    first, last = js.explain(lambda w, x: after(x @ w) @ w, F16)(W, X).rows
    assert (first.result_dtype, first.result_reason) == ("float32" if reason else "float16", reason)
    assert last.result_reason == "last before an output"


@pytest.mark.parametrize("name", CONSTRUCTS)
@pytest.mark.parametrize("inside", ["matmul", "softmax"])
def test_the_use_is_found_through_calls_and_loops(name, inside):
    dense, weigh = (lambda w, x: x @ w + x), (lambda w, x: jax.nn.softmax(x) + 0 * w[0])
    if inside == "matmul":
        dense = CONSTRUCTS[name](dense)
    else:
        weigh = CONSTRUCTS[name](weigh)
    rows = js.explain(lambda w, x: weigh(w, dense(w, x)) @ w, F16)(W, X).rows
    assert rows[0].result_reason == "feeds a softmax or exp"


def test_a_carry_is_followed_into_the_next_iteration():
    loop = lambda w, x: lax.scan(lambda x, _: (jnp.exp(x) @ w, None), x, length=2)[0] @ w
    assert js.explain(loop, F16)(W, X).rows[0].result_reason == "feeds a softmax or exp"


def test_only_attentions_second_product_of_two_activations_is_rounded():
    def model(w, x):
        h = jnp.tanh(x @ w)
        return (jax.nn.softmax(h @ h.T) @ h) @ w, (h.T @ h) @ w

    assert [
        row.result_dtype[-2:] for row in js.explain(model, F16)(W, X).rows
    ] == "16 32 16 32 32 32".split()


def test_batch_norms_statistics_do_not_widen_a_convolution():
    def model(w, x):
        y = lax.conv(x, w, (1,), "SAME")
        return lax.conv(jax.nn.standardize(y), w, (1,), "SAME"), y.mean()

    rows = js.explain(model, BF16)(jnp.ones((4, 4, 3)), jnp.ones((2, 4, 8))).rows
    assert [row.result_dtype for row in rows] == ["bfloat16", "float32"]


def test_a_deep_stack_decides_together_and_a_rule_or_scope_overrides():
    def model(m, w):
        for _ in range(100):
            m["x"] = m["x"].at[:8, :8].set(m["x"][:8, :8] @ w["deep"])
        with jax.named_scope("tiny"):
            tiny = X @ w["deep"]
        return m["x"][:128] @ m["w"], tiny, js.precision_scope(F16)(jnp.matmul)(X[:2], w["deep"])

    def dtypes(**options):
        rows = js.explain(model, F16, **options)(MODEL, {"deep": W}).rows
        return {row.dtype for row in rows[:100]}, rows[100].dtype, rows[102].dtype

    assert dtypes() == ({"float32"}, "float32", "float16")
    assert dtypes(rules={"tiny": F16}) == ({"float32"}, "float16", "float16")


@pytest.mark.parametrize("policy, summed_in", [(BF16, "bfloat16"), (F16, "float32")])
def test_on_a_mesh_only_bfloat16_gradients_are_summed_narrow(policy, summed_in):
    grad = jax.grad(lowered(lambda w, x: jnp.tanh(x @ w).sum(), policy))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), "d")):
        jaxpr = jax.make_jaxpr(grad)(*jax.device_put((W, X), (jax.P(), jax.P("d"))))
    assert [e for e in equations(jaxpr) if e.primitive.name == "dot_general"][-1].outvars[
        0
    ].aval.dtype == summed_in


def exported(x):
    return jax.export.export(jax.jit(jnp.matmul))(W, W).call(x, x)


def root(x):
    return lax.custom_root(lambda y: y @ x - 1, x[0], lambda f, y: y - f(y), lambda g, y: y)


@pytest.mark.parametrize("fn", [exported, root])
def test_explain_is_never_silent_about_a_call_with_matmuls(fn):
    report = js.explain(fn, F16)(W)
    assert report.opaque or report.rows
    assert "No matmuls or convolutions." not in str(report)


@pytest.mark.parametrize("layout", ["btk,kn->btn", "btk,nk->btn", "kbt,kn->nbt", "btk,bkn->bnt"])
def test_wide_results_and_gradients_run_in_any_layout(layout):
    sizes = {"b": 2, "t": 300, "k": 64, "n": 32}
    x, w = (normal(i, *map(sizes.get, term)) / 4 for i, term in enumerate(layout[:-5].split(",")))
    loss = lambda x, w: jnp.sin(jnp.einsum(layout, x, w).T).sum()
    ours = jax.jit(jax.grad(lowered(loss, "mixed_bfloat16"), (0, 1)))(x, w)
    assert error(ours, jax.grad(loss, (0, 1))(x, w)) < 1e-2


@pytest.mark.parametrize(
    "treat, dtype",
    [
        (lambda s: jax.nn.softmax(s, where=s > -9), "float32"),
        (lambda s: 10**s, "float32"),
        (jnp.sinh, "float32"),
        (lambda s: s**1.5, "bfloat16"),
    ],
)
def test_other_spellings_of_an_exponential(treat, dtype):
    assert js.explain(lambda w, x: treat(x @ w) @ w, BF16)(W, X).rows[0].result_dtype == dtype


@pytest.mark.filterwarnings("ignore:attention=.blockwise. found no")  # It may be a custom rule.
def test_attention_with_softmax_where_has_wide_scores():
    q, k, v = (exact_in(jnp.bfloat16, normal(i, 256, 32) + 8 * (i < 2)) for i in range(3))
    fn = lambda q, k, v: jax.nn.softmax(q @ k.T / 32**0.5, where=np.tri(256, dtype=bool)) @ v
    for way in ("auto", "blockwise"):
        assert error(lowered(fn, BF16, attention=way)(q, k, v), in_float32(fn)(q, k, v)) < 0.005
