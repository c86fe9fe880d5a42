"""Compile a JAX function for an H100 on a machine that has no GPU, and summarise XLA's plan.

Set-up, in an environment of its own (about 1.3 GB), with V the installed jax version:

    pip install jax-cuda13-plugin==V jax-cuda13-pjrt==V nvidia-cuda-nvcc

Run with JAX_PLATFORMS=cpu. Nothing is executed: a plan shows memory and kernels, never time.
"""

import collections
import importlib.util
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

_DEVICE = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    registers_per_block_limit=65536,
    registers_per_core_limit=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_core=233472,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=65535,
    block_dim_limit_z=65535,
    l2_cache_size=50 * 2**20,
    device_memory_size=84978434048,
    memory_bandwidth=3352320000000,
)
_FIELDS = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
_TARGET = (
    f"gpu_device_info {{ {_FIELDS} cuda_compute_capability {{ major: 9 minor: 0 }} }} "
    "platform_name: 'CUDA' dnn_version_info { major: 9 minor: 29 } "
    "runtime_version { major: 13 minor: 0 } device_description_str: 'NVIDIA H100 80GB HBM3'"
)

# Autotuning needs a device. Without Triton every matmul shows as a named cuBLASLt call.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

# s8 is left out: here it is cuBLASLt's scratch space, not data.
_BYTES = dict(
    f64=8,
    s64=8,
    u64=8,
    f32=4,
    s32=4,
    u32=4,
    f16=2,
    bf16=2,
    s16=2,
    u16=2,
    pred=1,
    u8=1,
    f8e4m3fn=1,
    f8e5m2=1,
)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.\-]+) = (.*?) ([\w\-]+)\((.*?)\)(?:,|$)")


class Plan(NamedTuple):
    temp_bytes: int
    # Operands plus results of kernels. Branches are not counted. In a loop, a kernel that touches
    # one slice of a stacked array is charged for all of it, so the figure is an upper bound.
    traffic_bytes: int
    calls: dict[str, int]
    hlo: str


def available() -> bool:
    """Whether the compiler is installed."""
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def plan(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Plan:
    """XLA's H100 plan for `fn`. `args` are pytrees of arrays or of `jax.ShapeDtypeStruct`."""
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology="1x1x1"
    ).devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("gpu",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    compiled = jax.jit(fn, **jit_options).lower(*args).compile(_OPTIONS)
    hlo = compiled.as_text()
    calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', hlo))
    return Plan(compiled.memory_analysis().temp_size_in_bytes, _traffic(hlo), dict(calls), hlo)


def columns(ours: Plan, baseline: Plan) -> dict[str, float]:
    return {
        "H100 temp MiB": ours.temp_bytes / 2**20,
        "temp ratio": ours.temp_bytes / baseline.temp_bytes,
        "H100 traffic MiB": ours.traffic_bytes / 2**20,
        "traffic ratio": ours.traffic_bytes / baseline.traffic_bytes,
    }


def _traffic(hlo: str, header: str = "ENTRY") -> int:
    sizes, total = {}, 0
    for line in hlo[hlo.index(f"\n{header} ") :].partition("\n}")[0].splitlines():
        if not (match := _INSTRUCTION.match(line)):
            continue
        name, result_type, opcode, operands = match.groups()
        sizes[name] = sum(
            _BYTES.get(dtype, 0) * math.prod(int(n) for n in shape.split(",") if n)
            for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result_type)
        )
        if opcode in ("fusion", "custom-call", "copy"):
            inputs = set(re.findall(r"%[\w.\-]+", operands))
            total += sizes[name] + sum(sizes.get(x, 0) for x in inputs)
        if opcode == "while" and (trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', line)):
            total += int(trips[1]) * _traffic(hlo, re.findall(r"body=(%[\w.\-]+)", line)[0])
    return total
