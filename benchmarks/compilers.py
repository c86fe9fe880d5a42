"""Compiles a JAX function for GPUs or a TPU on a machine that has none, and sums up the plan.

`make plans` installs the compilers. Nothing is executed: a plan shows memory and kernels, with
cuDNN's real attention among them. A GPU's time and a TPU's cycles are estimates.
Run this file to check that the GPU's compiler is installed.
"""

import collections
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import hlo_parser
import jax
import mock_driver
import numpy as np
import roofline
from jax.experimental import topologies

GPUS = {"A100": 8, "H100": 9, "B200": 10}  # Compute capabilities. All else is as on an H100.
TPUS = {"v5e": "v5e:2x2", "tpu7x": "tpu7x:2x2x1"}
MIB = 2**20

_H100 = """
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    l2_cache_size: 52428800 device_memory_size: 84978434048 memory_bandwidth: 3352320000000
"""
_GPU_TARGET = """
    gpu_device_info {{
        {device} cuda_compute_capability {{ major: {major} minor: 0 }}
        dnn_version: '9.23.2' runtime_version: '13.0.0' driver_version: '13.0.0'
    }}
    platform_name: 'CUDA' dnn_version_info {{ major: 9 minor: 23 patch: 2 }}
    runtime_version {{ major: 13 minor: 0 }} device_description_str: 'NVIDIA H100 80GB HBM3'
"""
# What a GPU's plan needs, with the start of the version where only some work without a device.
_GPU_PACKAGES = {
    "jax-cuda13-plugin": "0.12.",
    "nvidia-cudnn-cu13": "9.23.",
    "nvidia-cublas": "",
    "nvidia-cuda-nvcc": "",
    "nvidia-cuda-nvrtc": "",
    "nvidia-cuda-runtime": "",
}
# Without these, libtpu asks the cloud's metadata server which machine it is on.
_TPU_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class _Card(NamedTuple):
    """What tokamax reads of the default device."""

    compute_capability: str
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    core_count: int = 132
    shared_memory_per_block_optin: int = 232448


class Plan(NamedTuple):
    compiled: jax.stages.Compiled
    hlo: str
    chip: str

    @property
    def temp_mib(self) -> float:
        return self.compiled.memory_analysis().temp_size_in_bytes / MIB

    @property
    def kernels(self) -> list[roofline.Kernel]:
        """A GPU's kernels, each with its estimated time."""
        return roofline.kernels(self.hlo, self.chip)

    @property
    def ms(self) -> float:
        """The estimated time on one GPU, without collectives."""
        return roofline.estimate_ms(self.hlo, self.chip)

    @property
    def traffic_mib(self) -> float:
        """What a GPU's kernels read and write."""
        return sum(kernel.traffic_mib for kernel in self.kernels)

    @property
    def megacycles(self) -> float:
        """A TPU's. A loop's body counts once, and a kernel that has no estimate not at all."""
        cycles = map(int, re.findall(r'"estimated_cycles":"(\d+)"', self.hlo))
        return sum(n for n in cycles if n != 2**63 - 1) / 1e6

    @property
    def calls(self) -> collections.Counter[str]:
        return collections.Counter(re.findall(r'custom_call_target="([^"]+)"', self.hlo))

    def collective_mib(self, kind: str) -> float:
        """What each device has received from collectives of a kind, such as "all-gather"."""

        def received(instruction: hlo_parser.Instruction) -> float:
            return instruction.result_bytes if instruction.opcode in (kind, f"{kind}-done") else 0

        run = hlo_parser.executed(hlo_parser.parse(self.hlo), received)
        return sum(repeats * received(instruction) for instruction, repeats in run) / MIB

    @property
    def exchanged_mib(self) -> float:
        """The size of each collective's whole array. An all-reduce sends it twice."""

        def sent(instruction: hlo_parser.Instruction) -> float:
            kind = instruction.opcode.removesuffix("-done")
            if kind in ("all-gather", "all-reduce", "all-to-all", "collective-permute"):
                return instruction.result_bytes * (2 if kind == "all-reduce" else 1)
            if instruction.opcode in ("reduce-scatter", "reduce-scatter-start"):
                return sum(x.result_bytes for x in instruction.operands)
            return sum(map(sent, instruction.called[0])) if instruction.opcode == "fusion" else 0

        run = hlo_parser.executed(hlo_parser.parse(self.hlo), sent)
        return sum(repeats * sent(instruction) for instruction, repeats in run) / MIB


def missing(chip: str) -> str | None:
    """What has to be installed before a chip's programs can be compiled, if anything."""
    if chip in TPUS:
        return None if importlib.util.find_spec("libtpu") else "libtpu"
    for package, version in _GPU_PACKAGES.items():
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        if found is None or not found.version.startswith(version):
            return f"{package}=={version}*" if version else package
    return None if shutil.which("cc") else "a C compiler, as `cc`"


def available(chip: str) -> bool:
    """Whether the compiler for a chip is installed."""
    return missing(chip) is None


def require(chip: str) -> None:
    """Ends the program if the compiler for a chip is not installed."""
    if needed := missing(chip):
        raise SystemExit(f"error: a plan for the {chip} needs {needed}. See benchmarks/README.md.")


def mesh(chip: str, count: int = 1) -> jax.sharding.Mesh:
    """Devices to compile for, along an axis called "data"."""
    if chip in TPUS:
        os.environ.update(_TPU_ENVIRONMENT)
        devices = topologies.get_topology_desc(TPUS[chip], "tpu").devices[:count]
    else:
        mock_driver.load_unless_real()
        target = _GPU_TARGET.format(device=_H100, major=GPUS[chip])
        try:
            devices = topologies.get_topology_desc(
                chip, "cuda", target_config=target, topology=f"1x1x{count}"
            ).devices
        except NotImplementedError as error:
            error.add_note("Without a GPU, JAX loads its CUDA plugin only if JAX_PLATFORMS=cpu.")
            raise
    return jax.sharding.Mesh(np.array(devices), ("data",))


@contextlib.contextmanager
def as_if_on(chip: str) -> Iterator[None]:
    """Makes JAX and tokamax accept what their kernels do on a chip. Trace and lower inside this.

    Otherwise they ask the host's own card. JAX then refuses heads of more than 128 features.
    """
    if chip in TPUS:
        yield
        return
    from jax._src.cudnn import fused_attention_stablehlo  # The check has no public hook.

    def is_at_least(capability: str) -> bool:
        return GPUS[chip] >= float(capability)

    with (
        mock.patch.object(fused_attention_stablehlo, "check_compute_capability", is_at_least),
        mock.patch("jax.extend.backend.get_default_device", lambda: _Card(f"{GPUS[chip]}.0")),
    ):
        yield


def placed(tree: Any, on: jax.sharding.Mesh, split: bool = False) -> Any:
    """Abstract arrays on a mesh: replicated, or with `split` cut along their first axis."""

    def place(x: Any) -> jax.ShapeDtypeStruct:
        spec = jax.P("data") if split and x.ndim else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(on, spec))

    return jax.tree.map(place, tree)


def plan(
    fn: Callable[..., Any], *args: Any, chip: str = "H100", triton: bool = False, **jit_options: Any
) -> Plan:
    """The plan for `fn` on one chip. `args` are pytrees of arrays or of `jax.ShapeDtypeStruct`."""
    with as_if_on(chip):
        lowered = jax.jit(fn, **jit_options).lower(*placed(args, mesh(chip)))
    return compile_plan(lowered, chip, triton)


def compile_plan(lowered: jax.stages.Lowered, chip: str = "H100", triton: bool = False) -> Plan:
    """The plan of a program that was lowered for a `mesh` of that chip."""
    options = {
        "xla_gpu_autotune_level": 0,  # Autotuning needs a device.
        "xla_gpu_enable_triton_gemm": triton,  # Without it every matmul is a named cuBLASLt call.
        "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO",
    }
    with as_if_on(chip):  # XLA's partitioner calls back into JAX, which traces the kernel again.
        compiled = lowered.compile(options if chip in GPUS else None)
    return Plan(compiled, compiled.as_text(), chip)


if __name__ == "__main__":
    require("H100")
