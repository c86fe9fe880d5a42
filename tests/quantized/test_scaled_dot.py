"""What every 8-bit and 4-bit recipe does, against the float64 emulation or a single narrow layer.

Recipes are paired with cases, not crossed with them, because each pair must be compiled. Every
case runs in an FP8 recipe and in a block recipe.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scaling as js
from tests import emulation
from tests.constructs import CONSTRUCTS, W, X
from tests.helpers import bits, equations, error, mlp_batch, mlp_loss, mlp_params, normal
from tests.quantized.narrow import (
    BFLOAT16_STEP,
    DENSE,
    POLICIES,
    assert_unbiased,
    cast,
    cotangent,
    dense,
    draws,
    einsum_arguments,
    pullback,
    without_known_weight,
)

every = pytest.mark.parametrize("name", POLICIES)
FP8, BLOCK = ["fp8 row", "fp8 tensor"], ["nvfp4", "int8", "mxfp8"]


def paired(cases, families=(FP8, BLOCK)):
    """Gives each case one recipe of each family, in turn."""
    return [(names[i % len(names)], case) for i, case in enumerate(cases) for names in families]


@functools.cache
def narrow_layer(name):
    """Returns `dense` in a recipe, compiled only once, and checked against the emulation."""
    layer = jax.jit(cast(dense, name))
    expected = emulation.product(name, DENSE, X, W, square=name == "nvfp4")
    assert error(pullback(layer)(W, X)[0], expected) < BFLOAT16_STEP
    return layer


LAYOUTS = ["km,nk->mn", "abk,kn->abn", "ajk,knj->an", "mbak,abkn->abmn", "bmk,nkb->bmn", DENSE]


@pytest.mark.parametrize("name, layout", [*paired(LAYOUTS), *paired(["k,kn->n"] * 2, [FP8])])
def test_each_product_matches_float64(name, layout):
    # No size is a whole number of blocks. With these sizes, none of NVFP4's rotated values lies on
    # a tie, which float32 and float64 would break differently.
    args = einsum_arguments(layout, m=18, k=33, n=9, a=2, b=3, j=4)
    fn = without_known_weight(lambda a, b: jnp.einsum(layout, a, b), name)
    y, *grads = draws(fn, *args) if name == "nvfp4" else jax.jit(pullback(fn))(*args)
    expected, *expected_grads = emulation.products(name, layout, *args, cotangent(*y.shape))
    assert y.shape == expected.shape and error(y, expected) < BFLOAT16_STEP
    if name == "nvfp4":
        assert_unbiased(grads, expected_grads)
    else:
        assert max(map(error, grads, expected_grads)) < BFLOAT16_STEP


@pytest.mark.parametrize("name", ["fp8 tensor", "mxfp8", "int8"])
def test_without_jit(name):
    x = normal(1, 8, 8)
    y, dw, dx = pullback(cast(dense, name))(W, x)
    expected = emulation.products(name, DENSE, x, W, cotangent(8, 8))
    assert max(map(error, (y, dx, dw), expected)) < BFLOAT16_STEP


# What each of `CONSTRUCTS` computes, in straight-line calls of the layer `f`.
UNROLLED = {
    "scan": lambda f, w, x: f(w.T, f(w, x)),
    "cond": lambda f, w, x: f(w, x),
    "shard_map": lambda f, w, x: jnp.concatenate([f(w, x[:2]), f(w, x[2:])]),
    "checkpoint": lambda f, w, x: f(w, x),
    "switch": lambda f, w, x: f(w, x),
    "fori_loop": lambda f, w, x: f(w, f(w, x)),
    "jit": lambda f, w, x: f(w, x),
    "then a layer": lambda f, w, x: jnp.tanh(f(w, h := f(w, x))) + h / 2,
}


@pytest.mark.parametrize("name, construct", paired(UNROLLED))
@pytest.mark.usefixtures("without_gpu_rewrites")
def test_constructs_change_nothing(name, construct):
    ours = jax.jit(pullback(cast(CONSTRUCTS[construct](dense), name)))(W, X)
    expected = pullback(functools.partial(UNROLLED[construct], narrow_layer(name)))(W, X)
    assert max(map(error, ours, expected)) < 1e-6


@pytest.mark.parametrize("name", ["fp8 tensor", "fp8 row", "mxfp8", "int8"])
def test_a_custom_vjp_rule_quantizes_each_of_its_products(name):
    ours = jax.jit(pullback(cast(CONSTRUCTS["custom_vjp"](dense), name)))(W, X)
    backward = functools.partial(emulation.product, name, is_backward=True)
    g = -cotangent(4, 8)  # As the rule has it.
    expected = backward("mn,mk->kn", g, X), backward("mn,kn->mk", g, W)
    assert error(ours[0], emulation.product(name, DENSE, X, W)) < BFLOAT16_STEP
    assert max(map(error, ours[1:], expected)) < BFLOAT16_STEP


def test_a_custom_jvp_function_runs_in_bfloat16():
    fn = js.autocast(CONSTRUCTS["custom_jvp"](dense), POLICIES["fp8 tensor"])
    with pytest.warns(UserWarning, match="inside a custom_jvp function"):
        y, *grads = jax.jit(pullback(fn))(W, X)
    w, x, g = emulation.bfloat16(W), emulation.bfloat16(X), 1.5 * cotangent(4, 8)
    assert min(error(y, x @ w), error(y, emulation.bfloat16(x @ w))) < 1e-6
    assert max(map(error, grads, (x.T @ g, g @ w.T))) < BFLOAT16_STEP


@pytest.mark.parametrize("name, in_axes", paired([(0, None), (None, 0), (0, 0)]))
def test_vmap_gives_each_example_its_own_scales(name, in_axes):
    examples = [(W, X), [x if a is None else x / -3 for x, a in zip((W, X), in_axes, strict=True)]]
    stack = lambda *xs: np.stack(xs)
    stacks = zip(jax.tree.map(stack, *map(list, examples)), in_axes, strict=True)
    args = [x[0] if axis is None else x for x, axis in stacks]
    fn = cast(dense, name)

    def outside(w, x):
        y, back = jax.vjp(jax.vmap(fn, in_axes), w, x)
        return y, *back(np.stack([cotangent(4, 8)] * 2))

    inner, outer = jax.jit(lambda *xs: (jax.vmap(pullback(fn), in_axes)(*xs), outside(*xs)))(*args)
    y, *grads = jax.tree.map(stack, *(pullback(narrow_layer(name))(*xs) for xs in examples))
    summed = [g.sum(0) if axis is None else g for g, axis in zip(grads, in_axes, strict=True)]
    assert max(map(error, (*inner, *outer), (y, *grads, y, *summed))) < 1e-6


@every
@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharding_changes_only_rounding(name, mode):
    args, g = (normal(0, 16, 64, scale=0.2), normal(1, 40, 16)), cotangent(40, 64)
    if name == "nvfp4":  # Only the same layer has the same random bits.
        expected = pullback(narrow_layer(name))(*args)[1:]
    else:
        expected = emulation.products(name, DENSE, *args[::-1], g)[:0:-1]
    grad = jax.jit(jax.grad(cast(lambda w, x: (x @ w * g).sum(), name), (0, 1)))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (mode,) * 2, devices=jax.devices("cpu"))):
        ours = grad(*jax.device_put(args, (jax.P(None, "b"), jax.P("a"))))
    assert error(ours, expected) < 2 * BFLOAT16_STEP  # Partial sums are rounded too.


@every
@pytest.mark.usefixtures("without_gpu_rewrites")
def test_forward_mode_multiplies_bfloat16_tangents_by_the_saved_operands(name):
    w, x, dw, dx = W, normal(1, 20, 8), cotangent(8, 8), cotangent(20, 8)
    if name.startswith("fp8"):
        saved_x, saved_w = emulation.rounded(x, name, 1), emulation.rounded(w, name, 0)
    else:
        turn = emulation.rotation(20) if name == "nvfp4" else np.eye(20)
        turned = emulation.bfloat16(turn @ np.float64(x)) if name == "nvfp4" else x
        saved_x, saved_w = turn.T @ emulation.rounded(turned, name, 0), emulation.bfloat16(w)
    tangent = jax.jit(lambda *tangents: jax.jvp(cast(dense, name), (w, x), tangents)[1])
    assert error(tangent(dw, 0 * dx), saved_x @ dw) < BFLOAT16_STEP
    assert error(tangent(0 * dw, dx), dx @ saved_w) < BFLOAT16_STEP


@every
def test_second_derivatives_are_refused(name):
    hessian = jax.hessian(cast(lambda w: jnp.tanh(X @ w).sum(), name))
    with pytest.raises(TypeError, match="first derivatives only.*precision_scope"):
        jax.eval_shape(hessian, W)


@every
def test_faults_skip_the_step_and_zeros_do_not(name):
    policy = POLICIES[name]
    init, step = js.make_train_step(mlp_loss, optax.sgd(0.1), policy, rules={"": policy})
    params, batch = jax.tree.map(np.asarray, (mlp_params(), mlp_batch()))

    def with_first(tree, key, value):
        changed = tree[key].copy()
        changed[0, 0] = value
        return {**tree, key: changed}

    jaxpr = jax.make_jaxpr(step)(init(params), batch)
    dtypes = {v.aval.dtype.name for eqn in equations(jaxpr) for v in eqn.outvars}
    assert {"nvfp4": "float4_e2m1fn", "int8": "int8"}.get(name, "float8_e4m3fn") in dtypes
    for key, bad in [("x", np.inf), ("x", np.nan), ("y", np.inf), ("y", np.nan)]:
        state, metrics = step(init(params), with_first(batch, key, bad))
        assert not metrics.applied and bits(state.params) == bits(params)
    assert step(state, batch)[1].applied
    assert not step(init(with_first(params, "w1", np.inf)), batch)[1].applied
    params, batch = jax.tree.map(np.zeros_like, (params, batch))
    assert step(init(params), batch)[1].applied
