"""Control flow, derivative rules and transformations, nested in any way."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from reference import in_float32

import jmp_scaling as js
from tests.constructs import CONSTRUCTS, W, X, layer
from tests.helpers import (
    NOISE,
    compilations,
    equations,
    error,
    lowered,
    matmul_dtypes,
    matmuls,
    normal,
)

F16 = "mixed_float16"
HALF = {"float16"}


def check(f, run=jax.jit, **options):
    loss = lambda w, x: jnp.sum(f(w, x) ** 2)
    exact, cast = (jax.value_and_grad(g, (0, 1)) for g in (loss, js.autocast(loss, F16, **options)))
    assert matmul_dtypes(cast, W, X) == HALF
    (value, grads), (true_value, true_grads) = run(cast)(W, X), in_float32(jax.jit(exact))(W, X)
    assert value.dtype == jnp.float32 and error(value, true_value) < 3e-3
    assert NOISE < error(grads, true_grads) < 1e-2
    assert len(matmuls(cast, W, X)) == len(matmuls(exact, W, X))


@pytest.mark.parametrize("construct", CONSTRUCTS.values(), ids=CONSTRUCTS)
def test_each_construct(run, construct):
    check(construct(layer), run)


@given(
    st.lists(st.sampled_from(list(CONSTRUCTS)), min_size=2, max_size=4).filter(
        lambda names: names.count("shard_map") < 2
    ),
    st.booleans(),
)
@settings(max_examples=15)
def test_random_nestings(names, recompute):
    check(functools.reduce(lambda f, name: CONSTRUCTS[name](f), names, layer), recompute=recompute)


def test_while_loop_in_forward_mode(run):
    def loop(w):
        go_on = lambda c: (c[0] < 3) & ((c[1] @ w).argmax() < 1000)
        return lax.while_loop(go_on, lambda c: (c[0] + 1, layer(w, c[1])), (0, X))[1]

    cast = lambda w: jax.jvp(js.autocast(loop, F16), (w,), (w,))
    assert matmul_dtypes(cast, W) == HALF
    assert NOISE < error(run(cast)(W), jax.jvp(in_float32(loop), (W,), (W,))) < 3e-3


def test_a_rule_decides_the_gradient_even_if_only_it_has_a_matmul(run):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, ct: (-ct @ jnp.eye(8),))
    grad = jax.grad(js.autocast(lambda x: reverse(x).sum(), F16))
    assert (run(grad)(X) == -1).all() and matmul_dtypes(grad, X) == HALF


def test_rules_with_integer_static_and_symbolic_zero_arguments(run):
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def f(gain, w, index, x):
        return gain * (x @ w)[index]

    def forward(gain, w, index, x):
        return f(gain, w.value, index.value, x.value), x.value[index.value]

    f.defvjp(forward, lambda gain, row, ct: (gain * row.T @ ct, None, None), symbolic_zeros=True)
    g = jax.custom_jvp(lambda x, w, n: (x @ w, n))
    g.defjvp(
        lambda p, t: (g(*p), (t[0] @ p[1], np.zeros((), jax.dtypes.float0))), symbolic_zeros=True
    )
    loss = lambda w: g(f(2.0, w, jnp.arange(2), X), W, 3)[0].sum()
    assert (
        NOISE
        < error(run(jax.grad(js.autocast(loss, F16)))(W), in_float32(jax.grad(loss))(W))
        < 3e-3
    )


def attention_loss(w):
    h = jax.nn.relu(X @ w)
    return jnp.sum(jnp.sin(jax.nn.softmax(h @ h.T) @ h))


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "second order": lambda f: jax.grad(lambda w: jnp.sum(jax.grad(f)(w) ** 2)),
    "hessian": jax.hessian,
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (w,)),
    "vmap": lambda f: lambda w: jax.vmap(f)(jnp.stack([w, w.T])),
    "vmap of grad": lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, w.T])),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "itself": lambda f: jax.grad(js.autocast(f, F16)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_composition_in_either_order(name):
    transform = TRANSFORMS[name]
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(
            jax.grad(attention_loss) if name == "itself" else transform(attention_loss)
        )(W)
    for fn in (
        transform(js.autocast(attention_loss, F16)),
        js.autocast(transform(attention_loss), F16, rules={"": F16}),  # Even the smallest.
    ):
        assert matmul_dtypes(fn, W) == HALF
        assert NOISE < error(jax.jit(fn)(W), expected) < 1e-2


def test_a_jitted_function_that_has_run_in_float32():
    jitted = jax.jit(layer)
    exact = jitted(W, X)
    assert NOISE < error(js.autocast(jitted, F16)(W, X), in_float32(layer)(W, X)) < 1e-3
    assert error(js.autocast(jitted, "bf16")(W, X), exact) > 1e-3
    assert (jitted(W, X) == exact).all()


def with_loops(w):
    x, _ = lax.scan(lambda x, _: (jax.nn.relu(x @ w), None), X, length=2)
    return lax.cond(x[0, 0] > 0, lambda: layer(w, x), lambda: x).sum()


def with_calls(w):
    return jax.jit(lambda x: jax.nn.softmax(x) @ w)(layer(w, X)).sum()


# JAX itself compiles the eager gradient of a loop at every call.
@pytest.mark.parametrize(
    "fn",
    [
        js.autocast(with_loops, F16),
        js.autocast(with_calls, F16),
        jax.grad(js.autocast(with_calls, F16)),
    ],
)
def test_eager_calls_compile_once(fn):
    fn(W)
    with compilations() as seen:
        fn(W)
    assert not seen and matmul_dtypes(fn, W) == HALF


@pytest.mark.usefixtures("on_cpu")
def test_a_changed_closure_is_never_stale():
    box = {}

    def loop(x):
        return lax.scan(lambda x, _: (box["act"](x @ box["w"]) * box["gain"], None), x, length=1)[0]

    cast = js.autocast(loop, F16)
    for change in [
        dict(w=W, gain=1.0, act=jnp.sin),
        dict(gain=2.0),
        dict(w=-W),
        dict(act=jax.nn.relu),
        dict(w=np.array(W)),
    ]:
        box.update(change)
        assert NOISE < error(cast(X), loop(X)) < 2e-3


@pytest.mark.parametrize("function", [jnp.abs, jax.nn.relu])
def test_a_changed_rule_for_one_of_jaxs_functions_is_never_stale(function):
    def gradient(slope):
        act = jax.custom_jvp(function)
        act.defjvps(lambda t, ans, x: slope * t)
        loss = lambda w: lax.scan(lambda x, _: (act(x @ w), None), X, length=1)[0].sum()
        return jax.grad(lowered(loss, F16))(W)

    assert (gradient(2.0) == 2 * gradient(1.0)).all()


@pytest.fixture
def checking_leaks():
    gc.freeze()  # Otherwise each check walks through all that earlier tests left in JAX's caches.
    with jax.checking_leaks():
        yield
    gc.unfreeze()


def test_any_arguments_results_and_closures(run, checking_leaks):
    def model(x, depth, *, act, name, w, nothing=None):
        for _ in range(depth):
            x = act(x @ w)
        return {"x": x @ W, "name": name, "depth": depth, "nothing": nothing}

    def outer(w):
        out = js.autocast(functools.partial(model, w=w), F16)(
            np.asarray(X), 2, act=jnp.sin, name="a"
        )
        assert (out["name"], out["depth"], out["nothing"]) == ("a", 2, None)
        return out["x"].sum()

    exact = jax.grad(lambda w: model(X, 2, act=jnp.sin, name="", w=w)["x"].sum())(W)
    assert NOISE < error(run(jax.grad(outer))(W), exact) < 3e-3


@pytest.mark.parametrize("recompute", [False, True])
def test_effects_happen_once(run, recompute):
    calls = []

    def note(name):
        return lambda x: (calls.append(name), x)[1]

    def loss(w):
        h = layer(w, X)
        jax.debug.callback(note("debug"), h)
        io_callback(lambda: calls.append("io"), None, ordered=True)
        h = jnp.sin(h * jax.pure_callback(note("pure"), X, lax.stop_gradient(h)))
        return layer(w, h).sum()

    run(jax.value_and_grad(lowered(loss, F16, recompute=recompute)))(W)
    jax.effects_barrier()
    assert sorted(calls) == ["debug", "io", "pure"]


def test_refs_are_written_once(run):
    def loss(w, count):
        def body(x, _):
            count[...] += 1
            return layer(w, x), None

        return lax.scan(body, X, length=3)[0].sum()

    count = jax.new_ref(0)
    grad = run(jax.grad(js.autocast(loss, F16)))(W, count)
    assert count[...] == 3
    assert NOISE < error(grad, in_float32(jax.grad(lambda w: loss(w, count)))(W)) < 3e-3


def test_pallas_and_unknown_primitives_are_left_alone():
    def kernel(a, b, out):
        out[...] = a[...] @ b[...]

    batched = jax.custom_batching.sequential_vmap(lambda x: x @ W)
    fn = lambda x: batched(pl.pallas_call(kernel, X, interpret=True)(x, W)) @ W
    assert [pair[0] for pair in matmuls(js.autocast(fn, F16), X)] == [
        "float32",
        "float32",
        "float16",
    ]
    assert [call.split()[0] for call in js.explain(fn, F16)(X).opaque] == [
        "pallas_call",
        "custom_vmap_call",
    ]


@pytest.mark.parametrize(
    "policy",
    [
        None,
        jax.checkpoint_policies.dots_saveable,
        jax.checkpoint_policies.save_only_these_names("h"),
    ],
)
def test_a_users_checkpoint_policy_decides_what_is_recomputed(policy):
    block = jax.checkpoint(lambda w, x: layer(w, checkpoint_name(x @ w, "h")), policy=policy)
    loss = lambda w: layer(w, block(w, X)).sum()
    assert len(matmuls(jax.grad(lowered(loss, F16)), W)) == len(matmuls(jax.grad(loss), W))


@pytest.mark.parametrize("in_scan", [False, True])
def test_the_backward_pass_keeps_16_bit_activations(in_scan):
    def saved(**options):
        block = lambda w, x: jax.nn.gelu(x @ w) @ w.T
        model = (
            (lambda w, x: lax.scan(lambda x, _: (block(w, x), None), x, length=1)[0])
            if in_scan
            else block
        )
        _, pullback = jax.vjp(js.autocast(model, F16, **options), normal(0, 8, 32), X)
        return [x.dtype.name for x in jax.tree.leaves(pullback) if x.shape[-2:] == (4, 32)]

    assert saved() == ["float16"] * 2
    assert saved(recompute=True) == ["float16"]


def test_a_residual_stream_can_be_transposed():
    linear = lambda x: functools.reduce(lambda x, w: x + x @ w, [W] * 4, x)
    actual = jax.linear_transpose(js.autocast(linear, F16), X)(X)
    assert NOISE < error(actual, jax.linear_transpose(linear, X)(X)) < 2e-3


def test_unreduced_products_can_be_summed():
    mesh = jax.make_mesh(
        (4,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )

    def total(w, x):
        dot = lambda n: jnp.dot(x, n * w, out_sharding=jax.P(unreduced={"a"}))
        return jax.sharding.reshard(dot(1) + dot(2) + dot(3), jax.P())

    with jax.set_mesh(mesh):
        args = jax.device_put((W, X), (jax.P("a"), jax.P(None, "a")))
        actual = jax.jit(js.autocast(total, F16))(*args)
    assert NOISE < error(actual, 6 * np.float64(X) @ np.float64(W)) < 2e-3


@pytest.mark.usefixtures("on_cpu")
def test_explicit_shardings_survive():
    mesh = jax.make_mesh(
        (2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    loss = lambda w, x: jnp.dot(jax.jit(jnp.matmul)(x, w), w.T, out_sharding=jax.P("a")).sum()
    expected = jax.grad(lambda w: (X @ w @ w.T).sum())(W)
    with jax.set_mesh(mesh):
        args = jax.device_put((W, X), (jax.P(None, "b"), jax.P("a")))
        grad = jax.jit(jax.grad(js.autocast(loss, F16)))(*args)
    assert grad.sharding.spec == jax.P(None, "b") and NOISE < error(grad, expected) < 2e-3


def test_symbolic_shapes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    exported = jax.export.export(jax.jit(js.autocast(layer, F16)))(W, shape)
    assert NOISE < error(exported.call(W, X), in_float32(layer)(W, X)) < 1e-3


def test_profiles_show_the_users_names_and_lines():
    def model(w):
        with jax.named_scope("encoder"):
            return (X @ w).sum()

    jaxpr = jax.make_jaxpr(jax.grad(lowered(model, F16)))(W)
    dots = [e.source_info for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert len(dots) == 2
    for info in dots:
        assert "encoder" in str(info.name_stack)
        line = f"{__file__}:{model.__code__.co_firstlineno + 2}:"
        assert jax.extend.source_info_util.summarize(info).startswith(line)


def test_errors_name_the_users_function():
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match="function branching at .*test_programs"
    ):
        js.autocast(branching, F16)(X)


def test_a_forward_rule_with_optimize_remat():
    f = jax.custom_vjp(layer)
    f.defvjp(
        lambda w, x: (layer(w, x), (w, x)),
        lambda r, ct: jax.vjp(layer, *r)[1](ct),
        optimize_remat=True,
    )
    check(f)


def test_a_stopped_gradient_stays_stopped_after_a_checkpointed_stretch():
    def loss(w):
        frozen = lax.stop_gradient(layer(w, X))
        return (layer(w, X) * jax.pure_callback(np.sign, X, frozen)).sum()

    assert NOISE < error(jax.grad(js.autocast(loss, F16))(W), in_float32(jax.grad(loss))(W)) < 3e-3


@pytest.mark.parametrize("platform, barriers", [("cuda", 1), ("tpu", 0)])
def test_the_barrier_follows_the_platform_that_is_lowered_for(platform, barriers):
    grad = jax.jit(jax.grad(js.autocast(lambda w: layer(w, layer(w, X)).sum(), F16)))
    text = grad.trace(W).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("optimization_barrier") == barriers and "xf16>" in text


def test_a_scan_around_autocast_keeps_no_copy_of_its_inputs():
    cast = lowered(layer, F16, recompute=True)
    stacked = jnp.stack([W] * 3)
    loss = lambda ws: lax.scan(lambda x, w: (cast(w, x), None), X, ws)[0].sum()
    jaxpr = jax.make_jaxpr(jax.grad(loss))(stacked)
    forward = next(e for e in equations(jaxpr) if e.primitive.name == "scan")
    assert stacked.shape not in [v.aval.shape for v in forward.outvars]


@pytest.fixture
def flag(request):
    if request.param not in jax.config.values:
        pytest.skip(f"This jax has no {request.param}.")
    jax.config.update(request.param, True)
    yield
    jax.config.update(request.param, False)


@pytest.mark.parametrize(
    "flag, name",
    [
        ("jax_remat3", "checkpoint"),
        ("jax_remat3", "scan"),
        ("jax_custom_vjp3", "custom_vjp"),
        ("jax_custom_jvp3", "custom_jvp"),
    ],
    indirect=["flag"],
)
def test_jaxs_next_implementations_are_lowered_too(flag, name, run):
    check(CONSTRUCTS[name](lambda w, x: jax.nn.relu(layer(w, x))), run)
