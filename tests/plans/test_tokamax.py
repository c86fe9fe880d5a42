"""tokamax's kernels: their calls' values through its XLA implementation, and their compilation."""

import dataclasses
import functools
import sys
from contextlib import nullcontext

import compilers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scaling as js
from jmp_scaling._jax import kernel_check
from jmp_scaling._rewrites.attention import attention_kernels
from jmp_scaling._rewrites.attention.kernels.tokamax import Tokamax
from jmp_scaling._rewrites.matmuls import grouped_kernel
from tests.helpers import NOISE, error, needs_compiler, normal

tokamax = pytest.importorskip("tokamax")
BF16, LENGTH = "mixed_bfloat16", 128
ON_GPU = jax.default_backend() == "gpu"


@pytest.fixture
def calls(monkeypatch, as_if_on_gpu):
    """Runs the real kernels on a GPU, and tokamax's XLA elsewhere. Lists the functions called."""
    seen = []

    def spy(name, real, *args, **options):
        seen.append(name)
        return real(*args, **options)

    for name in ("dot_product_attention", "ragged_dot_general"):
        monkeypatch.setattr(tokamax, name, functools.partial(spy, name, getattr(tokamax, name)))
    if not ON_GPU:
        for kind in (Tokamax, grouped_kernel.GroupedKernel):
            monkeypatch.setattr(
                kind, "on", lambda self, _: dataclasses.replace(self, implementation="xla")
            )
        monkeypatch.setattr(Tokamax, "needs_live_device", False)
        monkeypatch.setattr("jmp_scaling._jax.target.Target.is_live", True)
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    return seen


POSITIONS = np.arange(LENGTH)
CAUSAL, SEGMENTS = POSITIONS[:, None] >= POSITIONS, POSITIONS // 50
MASKS = {
    "none": lambda n: True,
    "causal": lambda n: CAUSAL,
    "window": lambda n: CAUSAL & (POSITIONS[:, None] - POSITIONS < 20),
    "both ways": lambda n: abs(POSITIONS[:, None] - POSITIONS) < 20,
    "left padding": lambda n: CAUSAL & (POSITIONS >= n[:, None, None, None]),
    "packed": lambda n: CAUSAL & ((SEGMENTS[:, None] + n[:, None, None, None]) == SEGMENTS + n[0]),
}


def capped(mask):
    def loss(qkv, n):
        q, k, v = (jnp.tanh(x) for x in qkv)
        k, v = jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)
        scores = 2 * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2 / 2)
        weights = jax.nn.softmax(jnp.where(mask(n), scores, -1e30))
        return jnp.sin(4 * jnp.einsum("bhqk,bkhd->bqhd", weights, v)).sum()

    return loss


QKV = [normal(i, 2, LENGTH, heads, 64) for i, heads in enumerate((4, 2, 2))], jnp.array([0, 30])
SIZES = jnp.array([40, 0, 21, 9])  # Seven rows are in no group.
EXPERTS = [normal(0, 4, 70, 50, scale=0.1), normal(1, 4, 50, 70, scale=0.1), normal(2, 77, 70)]


def experts(p, sizes):
    hidden = jnp.tanh(lax.ragged_dot(jnp.tanh(p[2]), p[0], sizes))
    return jnp.sin(lax.ragged_dot(hidden, p[1], sizes) + 1).sum()


def check(loss, *args):
    ours = jax.jit(jax.value_and_grad(js.autocast(loss, BF16)))(*args)
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(jax.value_and_grad(loss))(*args)
    assert NOISE < error(ours[1], exact[1]) < 0.02


@pytest.mark.parametrize("name", MASKS)
def test_a_capped_attention(calls, name):
    check(capped(MASKS[name]), *QKV)
    assert "dot_product_attention" in calls


@pytest.mark.parametrize("own_cast", [False, True])
def test_experts_with_an_empty_group_and_rows_in_none(calls, own_cast):
    cast = lambda p, sizes: experts(js.cast_floating(p, jnp.bfloat16), sizes).astype(jnp.float32)
    if own_cast:
        ours = jax.jit(jax.grad(js.autocast(cast, BF16)))(EXPERTS, SIZES)
        assert error(ours, jax.grad(experts)(EXPERTS, SIZES)) < 0.02
    else:
        check(experts, EXPERTS, SIZES)
    assert len(calls) >= 6


def test_a_broken_tokamax_gives_one_warning_and_the_right_result(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokamax", type(sys)("tokamax"))
    sys.modules["tokamax"].__spec__ = tokamax.__spec__
    monkeypatch.setattr(attention_kernels, "KERNELS", [Tokamax()])
    for args in [(capped(MASKS["causal"]), *QKV), (experts, EXPERTS, SIZES)]:
        with pytest.warns(kernel_check.KernelFallbackWarning, match="tokamax") as warned:
            check(*args)
        assert len(warned) == 1


def kernels_of(fn, *args, cards=1, set_mesh=True):
    mesh = compilers.mesh("H100", cards)
    context = jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if set_mesh else nullcontext()
    with compilers.as_if_on("H100"), context:
        lowered = jax.jit(fn).lower(*compilers.placed(args, mesh, split=True))
    return [k for k in compilers.compile_plan(lowered).kernels if "mosaic" in k.signature]


@needs_compiler("H100")
@pytest.mark.parametrize("name, cards", [("window", 1), ("left padding", 1), ("causal", 2)])
def test_the_attention_compiles_with_one_forward_kernel(name, cards):
    ours = jax.value_and_grad(js.autocast(capped(MASKS[name]), BF16, attention="fused"))
    kernels = kernels_of(ours, *QKV, cards=cards)
    forward = min(k.flops for k in kernels)
    assert sorted(k.flops / forward for k in kernels) == [1, 1.5, 2]
    assert forward >= 2 * QKV[0][0].size * LENGTH / cards


@needs_compiler("H100")
@pytest.mark.parametrize("cards", [1, 2])
def test_the_experts_compile_with_six_kernels(cards):
    ours = jax.value_and_grad(js.autocast(experts, BF16))
    if cards > 1:
        specs = dict(in_specs=jax.P("data"), out_specs=jax.P("data"))
        ours = jax.shard_map(lambda *args, ours=ours: ours(*args)[1], **specs)
    args = [*EXPERTS[:2], normal(2, 78, 70)], SIZES
    kernels = kernels_of(ours, *args, cards=cards)
    assert len(kernels) == 6 and all(k.flops for k in kernels)


@needs_compiler("H100")
@pytest.mark.parametrize("cards", [1, 2])
def test_a_key_mask_compiles_if_only_the_arrays_name_the_mesh(cards):
    ours = jax.value_and_grad(js.autocast(capped(MASKS["left padding"]), BF16, attention="fused"))
    assert len(kernels_of(ours, *QKV, cards=cards, set_mesh=False)) == 3
