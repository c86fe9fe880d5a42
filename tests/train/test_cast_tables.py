"""An embedding table that the model casts to 16 bits before it looks rows up."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

import jmp_scaling as js
from tests.helpers import bits, normal

IDS = jnp.zeros(4096, int)
narrow = lambda table: table.astype(jnp.bfloat16)
LOOKUPS = {
    "take": lambda t: jnp.take(narrow(t), IDS, axis=0),
    "transposed": lambda t: narrow(t).T[:, IDS],
    "tied": lambda t: (n := narrow(t))[IDS] + 0 * (n.T @ n)[0],
    "in a checkpoint": jax.checkpoint(lambda t: narrow(t)[IDS]),
    "in a scan": lambda t: (lambda n: lax.map(lambda i: n[i], IDS.reshape(2, -1)))(narrow(t)),
    "in a branch": lambda t: lax.cond(True, lambda n: n[IDS], lambda n: -n[IDS], narrow(t)),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradient_is_summed_in_float32(name, dtype):
    table = normal(0, 8, 4).astype(dtype)
    cast = js.autocast(LOOKUPS[name], "mixed_bfloat16", widen_params=True)
    rows, pullback = jax.vjp(jax.jit(cast), table)
    assert bits(rows) == bits(LOOKUPS[name](table))
    assert (pullback(jnp.ones_like(rows))[0][0] == 4096).all()


def test_in_the_core_step():
    loss = lambda table: LOOKUPS["take"](table).astype(jnp.float32).sum()
    init, step = js.make_train_step(loss, optax.sgd(1.0), "bfloat16")
    assert step(init(normal(0, 8, 4)))[1].grad_norm == 2 * 4096


@pytest.mark.parametrize("dtypes", [{"param_dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16}])
def test_in_the_nnx_step(dtypes):
    model = nnx.Embed(8, 4, rngs=nnx.Rngs(0), **dtypes)
    tx = js.mixed_precision(optax.sgd(1.0), "mixed_bfloat16")
    step = js.nnx.make_train_step(lambda m, t: m(t).astype("float32").sum(), "mixed_bfloat16")
    assert step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), IDS).grad_norm == 2 * 4096
