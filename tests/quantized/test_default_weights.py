"""By default `quantize_params` rounds only weights."""

import jax
import jax.numpy as jnp
import pytest

import jmp_scaling as js

WEIGHTS = {"up": (1024, 4096), "down": (4096, 1024), "table": (50000, 1024)}


def stacked(layers, **shapes):
    return {name: (layers, *shape) for name, shape in shapes.items()}


TREES = {  # The weights, and the other arrays.
    "16 layers": (stacked(16, w=(256, 256)), stacked(16, b=(256,), g=(256,))),
    "80 layers": (stacked(80, w=(128, 512)), stacked(80, b=(512,), g=(128,))),
    "heads": (stacked(32, q=(2048, 32, 64), o=(32, 64, 2048)), stacked(32, qb=(32, 64))),
    "experts": (stacked(8, w=(512, 512), e=(8, 512, 512)), stacked(8, g=(512,))),
    "beside a stack": (stacked(64, e=(64, 64)) | {"q": (64, 64)}, {}),
    "rank 16": ({"w": (1024, 1024)}, {"a": (1024, 16), "b": (16, 1024)}),
    "rank 64": (WEIGHTS, {"a": (1024, 64), "b": (64, 4096)}),
    "stacked adapters": (stacked(32, w=(1024, 1024)), stacked(32, a=(1024, 32), b=(32, 1024))),
    "names": (
        {"normal_kernel": (128, 128), "upscale": (128, 128), "flora": (128, 128)},
        dict.fromkeys(["q_lora_a", "running_var", "post_norm/weight", "bias"], (128, 128)),
    ),
    "convolutions": ({"hwio": (3, 3, 64, 128), "oihw": (128, 64, 3, 3)}, {"dw": (7, 7, 1, 512)}),
    "attention in Flax": (WEIGHTS | {"query": (1024, 16, 64), "out": (16, 64, 1024)}, {}),
}


@pytest.mark.parametrize("name", TREES)
def test_only_the_weights_are_quantized(name):
    weights, others = TREES[name]
    params = {
        k: jax.ShapeDtypeStruct(shape, jnp.float32) for k, shape in (weights | others).items()
    }
    result = js.quantize_params(params, "nvfp4")
    assert {k for k, x in result.items() if isinstance(x, js.Quantized)} == set(weights)
    assert all(result[k] is params[k] for k in others)


def test_the_report_and_where():
    params, lines = {"lora": {"a": jnp.ones((64, 64))}, "w": jnp.ones((64, 64)), "n": 3}, []
    js.quantize_params(params, "int8", report=lines.append)
    js.quantize_params(params, "int8", where="lora", report=lines.append)
    assert lines == [
        "lora/a (64, 64): left as it is, named like an adapter",
        "w (64, 64): quantized",
        "lora/a (64, 64): quantized",
        "w (64, 64): left as it is, not selected",
    ]
