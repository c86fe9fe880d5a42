"""Masks mean what the code says, and those of keys alone take linear memory."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jmp_scaling as js
from jmp_scaling._rewrites.attention import attention_kernels, masking
from jmp_scaling._rewrites.attention.kernels import cudnn_masks
from tests import spellings
from tests.attention_checks import (
    BF16,
    F16,
    check,
    results,
    spelt,
    with_extras,
)
from tests.helpers import NOISE, error, in_turn, normal, pairwise
from tests.spellings import BY_KEY, by_einsum, causal, distance, qkv
from tests.twin import Twin

both_policies = pytest.mark.parametrize("policy", [F16, BF16])


def padded_arguments():
    """Tests that differ only in the values of these arrays share their compiled programs."""
    return with_extras(*qkv(131, heads=4, kv_heads=2))


# Sorted by what the kernel gets, so that each kind of mask runs in each of the three places.
SORTED = sorted(BY_KEY, key=lambda name: BY_KEY[name][1])


@pytest.mark.parametrize(
    "name, where",
    in_turn(SORTED, ["twin"]) + in_turn(SORTED, ["blocks", "twin with no room for features"]),
)
def test_masks_of_keys(twin, monkeypatch, name, where):
    treatment, form = BY_KEY[name]
    if where != "twin":  # A head of 8 features is then as one of 128 is on an A100.
        monkeypatch.setattr(attention_kernels, "KERNELS", [Twin(most_features=8)])
    fn, args = spelt(by_einsum, treatment), padded_arguments()
    way = "blockwise" if where == "blocks" and form != "a key mask" else "twin"
    info = check(fn, *args, way=way, attention="blockwise" if where == "blocks" else "auto")
    assert info.form == f"scale 0.3536, {form}, 4 heads on 2"


@pytest.mark.parametrize("name", BY_KEY)
def test_an_example_that_is_all_padding(twin, name):
    *arrays, e = padded_arguments()
    e |= {"kept": e["kept"].at[1].set(False), "added": e["added"].at[1].set(-1e9)}
    fn = spelt(by_einsum, BY_KEY[name][0])
    exact = results(fn, *arrays, e)[0]
    if np.isfinite(exact).all():
        check(fn, *arrays, e, way="twin")
    else:
        ours = results(js.autocast(fn, F16), *arrays, e)[0]
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(exact))
        assert NOISE < error(np.nan_to_num(ours), np.nan_to_num(exact)) < 3e-3


@pytest.mark.parametrize("is_causal", [False, True])
def test_scores_that_survive_an_added_mask_count_in_an_empty_row(twin, is_causal):
    """At 1e8, float32 steps by 8. Whole numbers keep the scores exact in 16 bits."""
    q, k, v, e = with_extras(*qkv(20))
    e["kept"] = e["kept"].at[0, : 3 if is_causal else None].set(False)
    band = lambda s: distance(s) >= 0 if is_causal else True
    fn = spelt(by_einsum, lambda s, e: s - 1e8 * ~(spellings.holes(s, e) & band(s)))
    args = jnp.round(3 * q), jnp.round(k), v, e
    assert error(fn(*args)[0, :3], jnp.stack([v[0].mean(0)] * 3)) > 0.5
    check(fn, *args, way="twin")


def test_rows_of_minus_inf_that_the_model_discards_leave_the_querys_gradient_finite(twin):
    def loss(q, k, v, kept):
        mask = MASKS["keys and queries"](kept)
        out = by_einsum(q, k, v, lambda s: jnp.where(mask, s, -jnp.inf))
        return jnp.sin(jnp.where(kept[..., None, None], out, 0)).sum()

    *arrays, e = with_extras(*qkv())
    ours, exact = (
        jax.jit(jax.grad(f, (0, 1)))(*arrays, e["kept"]) for f in (js.autocast(loss, F16), loss)
    )
    assert NOISE < error(ours, exact) < 3e-3


@pytest.mark.parametrize("way", ["twin", "blockwise"])
@pytest.mark.parametrize("how", ["one sum", "two sums", "fixed"])
def test_a_term_that_cancels_an_added_mask(twin, way, how):
    def fn(q, k, v, prefix):
        hidden = causal(jnp.zeros((260, 260)))
        shown = -hidden * (jnp.arange(260) < 200 if how == "fixed" else prefix)
        treat = lambda s: s + (hidden + shown) if how == "one sum" else s + hidden + shown
        return by_einsum(q, k, v, treat)

    # Added one after the other, the two terms round the scores that they show to 0.
    q, k, v = qkv(260)
    args = q * (how == "one sum"), k, v, jnp.arange(260) < 200
    attention = "auto" if way == "twin" else way
    assert js.explain(fn, F16, attention=attention)(*args).attentions[0].way == way
    ours = jax.jit(js.autocast(fn, F16, attention=attention))(*args)
    assert NOISE < error(ours, fn(*args)) < 3e-3


@pytest.mark.parametrize("what", ["mask", "bias"])
def test_a_matmul_that_makes_a_mask_or_a_bias_is_no_second_attention(twin, what):
    def fn(q, k, v, kept, relative):
        if what == "bias":
            return by_einsum(q, k, v, lambda s: s + jnp.einsum("bqhd,qkd->bhqk", q, relative))
        both = jnp.einsum("bi,bj->bij", kept * 1.0, kept * 1.0)
        return by_einsum(q, k, v, lambda s: jnp.where(both[:, None] > 0, s, -1e9))

    *arrays, e = with_extras(*qkv())
    check(fn, *arrays, e["kept"], normal(5, 32, 32, 8) / 8, way="twin", attention="fused")


MASKINGS = {
    "added": lambda s, m: s + jnp.where(m, 0, -jnp.inf),
    "where": lambda s, m: jnp.where(m, s, -jnp.inf),
    "where, beside a bias": lambda s, m: jnp.where(m, s + distance(s) * 1e-9, -1e9),
}
WAYS = ["auto", "blockwise"]


@both_policies
@pytest.mark.parametrize("how", ["floats", *MASKINGS])
def test_a_huge_score_does_not_get_past_a_mask_that_is_an_argument(twin, policy, how):
    q, k = jnp.zeros((2, 2, 16, 8))
    q, k = q.at[..., 0].set(256), k.at[:, -1, 0].set(128)
    v, mask = jnp.broadcast_to(jnp.arange(16.0)[:, None], q.shape), jnp.tri(16, dtype=bool)
    treat, mask = (jnp.add, jnp.log(mask * 1.0)) if how == "floats" else (MASKINGS[how], mask)
    fn = js.autocast(lambda q, k, v, m: jax.nn.softmax(treat(q @ k.mT, m)) @ v, policy)
    np.testing.assert_array_equal(jax.jit(fn)(q, k, v, mask)[0, :3, 0], [0, 0.5, 1])
    assert twin


PADDINGS = [name for name in SORTED if "holes" in name and not re.search("10000|shown", name)]


@pytest.mark.parametrize("name, policy", in_turn(PADDINGS, [F16]) + in_turn(PADDINGS[::4], [BF16]))
def test_a_huge_score_does_not_get_past_padding(twin, policy, name):
    q, k, v, e = padded_arguments()
    k = jnp.where(e["kept"][..., None, None], k, 6e4).at[0, :3].set(0)
    fn = spelt(by_einsum, BY_KEY[name][0])
    is_real = e["kept"][..., None, None]  # Not in a row where the model's own score gets past.
    ours, exact = (results(f, abs(q), k, v, e)[0] * is_real for f in (js.autocast(fn, policy), fn))
    assert NOISE < error(ours, exact) < (3e-3 if policy == F16 else 2e-2)


def documents(kept):
    ids = jnp.arange(kept.shape[1]) // 50
    return (kept[:, None] & kept[..., None] & (ids[:, None] == ids))[:, None]


MASKS = {
    "keys": lambda kept: kept[:, None, None],
    "keys and queries": lambda kept: (kept[:, None] & kept[..., None])[:, None],
    "causal": lambda kept: kept[:, None, None] & jnp.tri(kept.shape[1], dtype=bool),
    "documents": documents,
}


@pairwise(attention=WAYS, how=["added", "where"], name=MASKS)
def test_a_row_of_nothing_but_minus_inf_is_nan(twin, attention, how, name):
    q, k, v, e = with_extras(*qkv(130))
    kept = e["kept"].at[1].set(name != "keys")
    fn = lambda *xs: jnp.nan_to_num(
        by_einsum(*xs[:3], lambda s: MASKINGS[how](s, MASKS[name](xs[3])))
    )
    ours, exact = js.autocast(fn, F16, attention=attention)(q, k, v, kept), fn(q, k, v, kept)
    is_empty = ~exact.any((2, 3))
    assert is_empty.any() and not ours[is_empty].any()
    assert NOISE < error(ours, exact) < 3e-3


@pairwise(
    attention=WAYS, policy=[F16, BF16], bias=[None, (1, 2, 130, 130), (1, 1, 1, 130)], name=MASKS
)
def test_a_nan_in_a_key_reaches_only_the_queries_that_see_it(twin, attention, policy, bias, name):
    def fn(q, k, v, kept, *bias):
        return by_einsum(q, k, v, lambda s: jnp.where(MASKS[name](kept), sum(bias, s), -1e9))

    q, k, v, e = with_extras(*qkv(130))
    k = jnp.where(e["kept"][..., None, None], k, jnp.nan)
    args = q, k.at[1, -1, 0, 0].set(jnp.nan), v, e["kept"], *([normal(5, *bias)] if bias else [])
    ours, exact = js.autocast(fn, policy, attention=attention)(*args), fn(*args)
    is_real = np.broadcast_to(e["kept"][..., None, None] | (bias is None), exact.shape)
    np.testing.assert_array_equal(jnp.isnan(ours)[is_real], jnp.isnan(exact)[is_real])
    assert jnp.isfinite(ours[0]).all()
    assert NOISE < error(ours[0], exact[0]) < (3e-3 if policy == F16 else 2e-2)


@both_policies
def test_a_bias_of_keys_keeps_float32s_precision(twin, policy):
    """ALiBi's bias grows to thousands, where bfloat16 steps by 16."""
    fn = lambda q, k, v, bias: by_einsum(q, k, v, lambda s: causal(s + bias, -jnp.inf))
    check(fn, *qkv(64), jnp.arange(64) // 8 * 500 + normal(3, 64), way="twin", policy=policy)


def test_padding_in_shard_map_trains(twin):
    def loss(w, x, kept):
        h = x @ w
        out = jax.nn.softmax(jnp.where(kept[:, None], h @ h.mT, -1e9)) @ h
        return jnp.mean(out**2)

    w, x = normal(0, 8, 8, scale=0.2), normal(1, 4, 20, 8)
    kept = jnp.arange(20) < jnp.array([[20], [5], [0], [11]])
    init, step = js.make_train_step(loss, optax.sgd(1.0), BF16, axis_name="d")
    mesh, specs = jax.sharding.Mesh(jax.devices("cpu")[:2], "d"), (jax.P(), jax.P("d"), jax.P("d"))
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P()))
    assert error(w - mapped(init(w), x, kept)[0].params, jax.grad(loss)(w, x, kept)) < 2e-2
    assert twin


@pytest.mark.parametrize("name", ["holes, in floats", "causal, then holes in floats"])
@pytest.mark.parametrize("split", ["masks", "arrays"])
def test_masks_and_arrays_that_vary_along_different_mesh_axes(twin, name, split):
    q, k, v, e = with_extras(*qkv(20, batch=4))
    specs = jax.P(), jax.P("d")
    (of_arrays, of_masks), fn = specs if split == "masks" else specs[::-1], BY_KEY[name][0]
    mapped = jax.shard_map(
        lambda q, k, v, added: by_einsum(q, k, v, lambda s: fn(s, {"added": added})),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "d"),
        in_specs=(of_arrays,) * 3 + (of_masks,),
        out_specs=jax.P("d"),
    )
    added = e["added"]
    args = (q[:2], k[:2], v[:2], added) if split == "masks" else (q, k, v, added[:2])
    check(mapped, *args, way="twin")


def by_hand(ids):
    return ((ids[:, :, None] == ids[:, None]) & jnp.tri(ids.shape[1], dtype=bool))[:, None]


def by_flax(ids):
    same = nn.make_attention_mask(ids, ids, jnp.equal)
    return nn.combine_masks(
        nn.make_attention_mask(ids > 0, ids > 0), nn.make_causal_mask(ids), same
    )


def padding_by_flax(ids):
    return nn.combine_masks(nn.make_attention_mask(ids > 0, ids > 0), nn.make_causal_mask(ids))


def two_layers(layer):
    return lambda x, mask: layer(layer(x, mask), mask)


def scanned(layer):
    return lambda x, mask: lax.scan(lambda x, _: (layer(x, mask), None), x, length=2)[0]


STACKS = {
    "unrolled": two_layers,
    "jit": lambda layer: two_layers(jax.jit(layer)),
    "checkpoint": lambda layer: two_layers(jax.checkpoint(layer)),
    "scan of checkpoint": lambda layer: scanned(jax.checkpoint(layer)),
}


def stacked_loss(stack, make_mask):
    def layer(x, mask):
        return x + nn.dot_product_attention(x, x, x, mask=mask) / 2

    return jax.jit(lambda x, ids: jnp.sin(STACKS[stack](layer)(x, make_mask(ids))).sum())


def largest_live_array(fn, *args):
    """In the program that JAX hands to XLA, from which it has removed what nothing reads."""
    return max(
        np.prod([int(n) for n in dims.split("x")[:-1]])
        for dims in re.findall(r"tensor<((?:\d+x)+)", jax.jit(fn).lower(*args).as_text())
    )


@pytest.mark.parametrize("stack, make_mask", in_turn(STACKS, [by_hand, by_flax]))
def test_packed_documents_in_blocks_take_linear_memory(stack, make_mask):
    loss = stacked_loss(stack, make_mask)
    grad = jax.grad(js.autocast(loss, F16, attention="blockwise"))
    short, long = (largest_live_array(grad, qkv(n)[0], jnp.ones((2, n), int)) for n in (1024, 4096))
    assert long <= 4 * short
    args = qkv(140)[0], jnp.stack([jnp.arange(140) // 50, 3 - jnp.arange(140) // 40])
    assert error(jax.jit(grad)(*args), jax.jit(jax.grad(loss))(*args)) < 3e-3


@pytest.mark.parametrize("stack", STACKS)
def test_padding_that_is_made_outside_a_layer_is_still_a_mask_of_keys(twin, stack):
    loss, args = stacked_loss(stack, padding_by_flax), (qkv()[0], jnp.tri(2, 32, 20, int)[:, ::-1])
    for info in js.explain(loss, F16)(*args).attentions:
        assert "causal, a key mask" in info.form
    assert error(jax.jit(jax.grad(js.autocast(loss, F16)))(*args), jax.grad(loss)(*args)) < 3e-3
    assert twin


def test_sequence_lengths_are_read_without_computing_a_mask(twin, monkeypatch):
    computed = []
    monkeypatch.setattr(masking, "fixed_mask", lambda *args: computed.append(args))
    x, lengths = jax.ShapeDtypeStruct((2, 4096, 2, 8), jnp.float32), jnp.ones(2, jnp.int32)
    fn = lambda x, n: jax.nn.dot_product_attention(x, x, x, key_value_seq_lengths=n)
    (info,) = js.explain(fn, BF16)(x, lengths).attentions
    assert ("a key mask" in info.form, computed) == (True, [])


@pytest.mark.parametrize(
    "padding, is_right",
    [
        (lambda n: jnp.arange(32) < n[:, None], True),
        (lambda n: n[:, None] > jnp.arange(32)[None], True),
        (lambda n: jnp.arange(32) >= n[:, None], False),
        (lambda n: 31 - jnp.arange(32) < n[:, None], False),
    ],
)
def test_padding_at_the_end_of_a_causal_sequence_becomes_a_length(twin, padding, is_right):
    def loss(qkv, n):
        q, k, v = map(jnp.tanh, qkv)
        mask = jnp.tri(32, dtype=bool) & padding(n)[:, None, None]
        weights = jax.nn.softmax(jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9))
        return jnp.sin(jnp.einsum("bhqk,bkhd->bqhd", weights, v)).sum()

    args = [normal(i, 3, 32, 2, 8) for i in range(3)], jnp.array([32, 0, 11])
    found = jax.jit(jax.grad(js.autocast(loss, "mixed_float16")))(*args)
    assert error(found, jax.jit(jax.grad(loss))(*args)) < 5e-3
    assert {cudnn_masks.encoding(spec, 256) is cudnn_masks.as_lengths for spec in twin} == {
        is_right
    }
