"""What the manual says of its recipes, beyond what their own code asserts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmp_scaling as js
from tests.helpers import ROOT, bits
from tests.project.test_manual import blocks


def code_with(page, text):
    (block,) = (block for block in blocks(ROOT / "docs" / page) if text in block)
    return block


def test_the_average_is_float32_leaves_out_frozen_weights_and_ignores_a_skipped_step():
    definition = code_with("recipes.md", "def average_weights").split("\n\n\n")[0]
    exec(definition, names := {"js": js, "jnp": jnp, "optax": optax})
    optimizer = optax.chain(optax.sgd(1.0), names["average_weights"](0.999))
    loss_fn = lambda params, x: (x * params["w"] * params["frozen"]).mean()
    init, step = js.make_train_step(loss_fn, optimizer, "bfloat16", trainable="w", microbatches=2)
    state = init({"w": jnp.ones(()), "frozen": jnp.ones(())})
    for x in 0.5, np.nan:
        state, _ = step(state, np.full(2, x, np.float32))
        average = optax.tree.get(state.opt_state, "average")
        assert average["frozen"] is None and average["w"].dtype == jnp.float32
        np.testing.assert_allclose(average["w"], 0.9995, rtol=1e-6)


def test_your_own_nnx_loop_unscales_and_changes_nothing_on_a_skipped_step():
    x, y = jax.random.normal(jax.random.key(0), (16, 8)), jnp.zeros((16, 1))
    names = dict(js=js, jnp=jnp, optax=optax, nnx=nnx, x=x, y=y)
    names["POLICY"] = "mixed_float16"
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(1)))
    tx = js.mixed_precision(optax.adam(1e-3), "mixed_float16")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    names.update(model=model, optimizer=optimizer)
    exec(code_with("frameworks.md", "def nnx_step"), names)
    step = names["nnx_step"]
    optimizer.opt_state = js.set_loss_scale(optimizer.opt_state, scale=256)
    before = bits(jax.tree.leaves(nnx.state(model)))
    step(model, optimizer, x * jnp.inf, y)
    assert bits(jax.tree.leaves(nnx.state(model))) == before
    old_mean = np.array(model.layers[1].mean[...])
    step(model, optimizer, x, y)
    assert (model.layers[1].mean[...] != old_mean).all()
    # The loss is the mean square of four normalized features, each with a scale near 1.
    mu = js.inner_state(optimizer.opt_state)[0].mu["layers"][1]["scale"][...]
    assert ((0.04 < mu) & (mu < 0.1)).all()
