import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmp_scaling as js

SHAPES = dict(q=(64, 64), k=(64, 64), v=(64, 64), o=(64, 64), up=(64, 256), down=(256, 64))


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def transformer(params, tokens, key):
    x = params["table"][tokens]
    for p in params["layers"]:
        weights = jax.nn.softmax((x @ p["q"]) @ (x @ p["k"]).mT)
        weights *= jax.random.bernoulli(key, 0.9, weights.shape)
        x += weights @ (x @ p["v"]) @ p["o"]
        x += jnp.matmul(jnp.tanh(x @ p["up"]), p["down"], precision="highest")
    return -jax.nn.log_softmax(x @ params["table"].T)[..., 0].mean()


def explained(depth, **options):
    layer = {name: shaped(*shape) for name, shape in SHAPES.items()}
    params = {"table": shaped(512, 64), "layers": [layer] * depth}
    tokens = shaped(2, 256, dtype=jnp.int32)
    return js.explain(transformer, "mixed_bfloat16", **options)(params, tokens, jax.random.key(0))


def test_sixty_layers_fit_in_thirty_lines_and_every_row_is_kept():
    report = explained(60)
    lines = str(report).splitlines()
    assert len(lines) <= 30
    assert lines[0].startswith("FLOPs: 7") and "bfloat16" in lines[0]
    assert lines[1] == f"Rewrites: {', '.join(report.fired)}"
    assert report.saved_bytes < report.saved_bytes_as_written and "% of plain JAX's" in lines[2]
    assert sum("60 x" in line and "layers/*/up" in line for line in lines) == 1
    assert len(report.rows) == 60 * 8 + 1
    assert all(f"layers/{i}/up" in report.details() for i in range(60))


def test_what_is_left_alone_comes_largest_first_with_a_fix_that_works():
    attention, matmul = explained(2).left_alone
    assert (attention.repeats, matmul.repeats) == (2, 2)
    assert attention.share > matmul.share > 0.1
    assert "dropout" in attention.reason and 'attention="blockwise"' in attention.fix
    assert "precision" in matmul.reason and "precision" in matmul.fix
    assert explained(2, attention="blockwise").left_alone == (matmul,)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float8"])
def test_a_rule_is_offered_only_where_it_would_change_something(policy):
    def gram(w, x):
        hidden = jnp.tanh(x @ w)
        return hidden @ jnp.sin(hidden).T

    args = shaped(256, 256), shaped(256, 256)
    (item,) = js.explain(gram, policy)(*args).left_alone
    assert "rules" in item.fix and item.share == 0.5
    assert js.explain(gram, policy, rules={"#1": policy})(*args).left_alone == ()
    assert js.explain(gram, "float32")(*args).left_alone == ()


def test_nnx_explain_takes_a_model_with_state_and_leaves_it_alone():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(64, 64, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
    )
    model, x = nnx.Sequential(*layers, nnx.Linear(64, 64, rngs=rngs)), shaped(32, 64)
    loss_fn = lambda model, x: jnp.mean(model(x) ** 2)
    report = js.nnx.explain(loss_fn, "mixed_bfloat16", rules={"3/kernel": "float32"})(model, x)
    assert [(row.name, row.dtype) for row in report.rows] == [
        ("layers/0/kernel", "bfloat16"),
        ("layers/3/kernel", "float32"),
    ]
    assert not model.layers[1].mean[...].any() and model.layers[2].rngs.count[...] == 0
    head_alone = nnx.All(nnx.Param, nnx.PathContains(3))
    frozen = js.nnx.explain(loss_fn, "mixed_bfloat16", wrt=head_alone)(model, x)
    assert frozen.saved_bytes < js.nnx.explain(loss_fn, "mixed_bfloat16")(model, x).saved_bytes
