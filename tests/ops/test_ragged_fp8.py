import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jmp_scaling as js
from tests.helpers import error, matmuls, normal

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SIZES = np.int32([30, 0, 25, 5])  # Four rows belong to no expert.
W, X = normal(0, 4, 64, 80), normal(1, 64, 64)
G = normal(2, 64, 80).astype(jnp.bfloat16).astype(jnp.float32)
scalings = pytest.mark.parametrize("policy", ["mixed_float8", "c=bf16,fp8=row"])


def experts(w, x):
    return lax.ragged_dot(x, w, SIZES)


def products(fn, w=W):
    out, back = jax.vjp(fn, w, X)
    return out, *back(G)


def test_each_product_matches_float64(run):
    dtypes = (W, E4M3), (X, E4M3), (G, E5M2)
    w, x, g = (np.float64(js.dequantize(js.quantize(a, dtype))) for a, dtype in dtypes)
    owner = np.zeros((64, 4))
    owner[np.arange(60), np.repeat(np.arange(4), SIZES)] = 1
    expected = (
        np.einsum("me,mk,ekn->mn", owner, x, w),
        np.einsum("me,mk,mn->ekn", owner, x, g),
        np.einsum("me,mn,ekn->mk", owner, g, w),
    )
    ours = run(lambda: products(js.autocast(experts, "mixed_float8")))()
    assert max(map(error, ours, expected)) < 2**-8


@scalings
def test_all_three_are_fp8_and_an_idle_expert_gets_a_zero_gradient(policy):
    cast = lambda: products(js.autocast(experts, policy))
    assert matmuls(cast) == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    assert max(map(error, cast(), products(experts))) < 0.08
    assert not jax.jit(cast)()[1][1].any()


@scalings
def test_transposed_experts_and_forward_mode(policy):
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    fn, w = lambda w, x: lax.ragged_dot_general(x, w, SIZES, numbers), W.mT
    both = lambda f: [*products(f, w), jax.jvp(f, (w, X), (w[::-1], X.T))[1]]
    assert max(map(error, both(js.autocast(fn, policy)), both(fn))) < 0.08


@scalings
def test_diagnose(policy):
    report = js.diagnose(lambda w, x: (experts(w, x) * G).sum(), policy)(W, X)
    assert report.matmuls[0].info.dtype == E4M3
    assert report.cause is None


def test_a_rule_that_cannot_be_followed_says_so():
    with pytest.warns(UserWarning, match=r"rule 'w' cannot be followed.*not mxfp8: a ragged dot"):
        js.autocast(experts, "mixed_bfloat16", rules={"w": "mixed_mxfp8"})(W, X)
