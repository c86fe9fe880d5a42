"""A kernel on each device's shard."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmp_scaling as js
from jmp_scaling._jax.kernel_check import KernelFallbackWarning
from tests import attention_cases
from tests.attention_checks import BF16, F16, check, results
from tests.helpers import ROOT, error
from tests.spellings import by_einsum, causal, qkv

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


def attend(q, k, v):
    return by_einsum(q, k, v, causal)


def gradient(fn):
    return jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1, 2))


@pytest.mark.parametrize(
    "heads, kv_heads, batch, split, local",
    [
        (8, 2, 2, "heads", (2, 32, 2, 8)),  # Each key head is on two devices.
        (6, 6, 2, "heads", (2, 32, 3, 8)),
        (2, 2, 2, "batch", (1, 32, 2, 8)),
    ],
)
def test_an_array_that_xla_splits_along_part_of_a_mesh_axis(
    twin, heads, kv_heads, batch, split, local
):
    args = qkv(heads=heads, kv_heads=kv_heads, batch=batch)
    flat = [x.reshape(-1, 8) if split == "batch" else x.reshape(batch, 32, -1) for x in args]
    fn = lambda *xs: attend(*(x.reshape(y.shape) for x, y in zip(xs, args, strict=True)))
    spec = jax.P("d") if split == "batch" else jax.P(None, None, "d")
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")
    placed = jax.device_put(flat, jax.NamedSharding(mesh, spec))
    assert (
        error(jax.jit(gradient(js.autocast(fn, F16)))(*placed), jax.jit(gradient(fn))(*flat)) < 3e-3
    )
    assert twin[-1].queries == local


@pytest.mark.kernel_trial
def test_in_shardings_on_arrays_that_carry_no_mesh(twin):
    args = jax.tree.map(np.asarray, qkv(batch=4))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
    grad = jax.jit(gradient(js.autocast(attend, F16)), in_shardings=sharding)
    assert error(grad(*args), jax.jit(gradient(attend))(*args)) < 3e-3
    assert twin[-1].queries[0] == 1


@pytest.mark.parametrize("shape", [(2, 2), (4, 1)])
def test_a_shard_map_over_some_axes(twin, shape):
    mesh = jax.make_mesh(shape, ("a", "b"), (AUTO, AUTO), devices=jax.devices("cpu"))
    fn = jax.shard_map(
        attend, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), axis_names={"a"}
    )
    args = jax.device_put(qkv(batch=4), jax.NamedSharding(mesh, jax.P("a")))
    if shape[1] == 1:
        ours = results(js.autocast(fn, F16), *args)
    else:
        with pytest.warns(KernelFallbackWarning, match="name them all in axis_names"):
            ours = results(js.autocast(fn, F16), *args)
    assert error(ours, results(attend, *args)) < 3e-3
    assert bool(twin) == (shape[1] == 1)


@pytest.mark.parametrize("mode", ["one device", "Auto", "Explicit", "shard_map"])
def test_splash_lowers_for_a_tpu(mode):
    kind, spec = EXPLICIT if mode == "Explicit" else AUTO, jax.P("d")
    devices = jax.devices("cpu")[: 1 if mode == "one device" else 2]
    mesh = jax.make_mesh((len(devices),), ("d",), (kind,), devices=devices)
    fn = (
        jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)
        if mode == "shard_map"
        else attend
    )
    x = jax.ShapeDtypeStruct((2, 1024, 2, 64), jnp.float32, sharding=jax.NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        traced = jax.jit(gradient(js.autocast(fn, BF16))).trace(x, x, x)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert "x1024x1024x" not in text


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the tests have a cache only on a CPU")
def test_a_cache_that_would_never_be_hit_warns(twin):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "d"), jax.P("d"))
    with pytest.warns(match="jax_remove_custom_partitioning_ptr_from_cache_key"):
        jax.jit(js.autocast(attend, F16)).lower(*jax.device_put(qkv(), sharding))


PROGRAM = """
import sys, jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
import jmp_scaling as js
from jmp_scaling._rewrites.attention import attention_kernels
from tests.spellings import TREATMENTS, by_einsum, qkv
from tests.twin import Twin
attention_kernels.KERNELS[:] = [Twin()]
Twin.check = lambda *_: None
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
args = jax.device_put(qkv(), sharding)
for name in ("causal", "window"):
    def program(*xs):
        return by_einsum(*xs, lambda s: TREATMENTS[name](s, None))
    cast = js.autocast(program, "mixed_float16")
    assert jnp.allclose(jax.jit(cast)(*args), program(*args), atol=1e-2)
"""


def test_each_mask_has_its_own_key_in_the_persistent_cache_in_every_process(tmp_path):
    for _ in range(2):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT / "benchmarks")}
        subprocess.run(
            [sys.executable, "-c", PROGRAM, tmp_path], cwd=ROOT, env=environment, check=True
        )
        assert len(list(tmp_path.glob("jit_program-*-cache"))) == 2


@pytest.mark.parametrize("case", attention_cases.CASES, ids=str)
def test_random_forms_have_float32s_values(twin, case):
    mesh = case.mesh(jax.devices("cpu"))
    with jax.set_mesh(mesh):
        args = jax.device_put(case.arguments(), case.specs())
        whole = lambda *xs: jax.device_put(case.function(mesh)(*xs), jax.P())
        check(whole, *args, way="twin", policy=case.policy)
    assert twin
