"""Estimates a compiled program's time on a GPU, without running it.

Each kernel takes the longest of its arithmetic, its memory traffic and a launch. The estimate
knows nothing of caches, tiling or overlap, takes every matmul kernel for a good one, and leaves out
collectives. It serves to compare programs, and is not a timing.
"""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import hlo_parser
from hlo_parser import Instruction

Kind = Literal["matmul", "attention", "other"]


class Chip(NamedTuple):
    device_kind: str  # As JAX names the card that has these peaks.
    bytes_a_second: float
    teraflops: dict[int, float]  # Dense, by the bits of the operands. 32 is TF32.


CHIPS = {
    "A100": Chip("NVIDIA A100-SXM4-80GB", 2.04e12, {32: 156, 16: 312, 8: 624, 4: 312}),
    "H100": Chip("NVIDIA H100 80GB HBM3", 3.35e12, {32: 495, 16: 989, 8: 1979, 4: 989}),
    "H200": Chip("NVIDIA H200", 4.8e12, {32: 495, 16: 989, 8: 1979, 4: 989}),
    "B200": Chip("NVIDIA B200", 8.0e12, {32: 1125, 16: 2250, 8: 4500, 4: 9000}),
}
# The shares of the peaks that a kernel reaches, and a launch's time, as in torchao's roofline.
MATMUL_SHARE, MEMORY_SHARE, LAUNCH_SECONDS = 0.78, 0.92, 2e-6
ATTENTION_SHARE = 0.55  # An assumption.
# A soft cap adds a `tanh` to each score's `exp`, and the two together take about as long as the
# matmuls of a head of 64. So this assumes a fifth less for tokamax's attention.
MOSAIC_ATTENTION_SHARE = 0.45
# Untuned, tokamax's grouped matmul has tiles of 64 x 64, which do 32 FLOPs for each byte that they
# read from the L2 cache. At about 5.5 TB/s, that is this share of an H100's peak.
GROUPED_SHARE = 0.18


class Kernel(NamedTuple):
    """A kernel's totals, over all the times that it runs."""

    kind: Kind
    ms: float
    traffic_mib: float
    flops: float
    repeats: int
    instruction: Instruction

    @property
    def signature(self) -> str:
        """What it is and what it writes, such as "input_reduce_fusion -> f32[16,1024]"."""
        name = self.instruction.target or re.sub(r"^%|[._]\d+", "", self.instruction.name)
        results = [str(array) for array in self.instruction.results]
        return f"{name} -> {' '.join(results[:3])}{' ...' if results[3:] else ''}"


def kernels(hlo: str, chip: str) -> list[Kernel]:
    """The kernels of a compiled program's text. Of a conditional, the slowest branch counts."""

    def ms(instruction: Instruction) -> float:
        return _kernel(instruction, 1, CHIPS[chip]).ms if _is_kernel(instruction) else 0.0

    run = hlo_parser.executed(hlo_parser.parse(hlo), ms)
    return [_kernel(x, repeats, CHIPS[chip]) for x, repeats in run if _is_kernel(x)]


def estimate_ms(hlo: str, chip: str) -> float:
    return sum(kernel.ms for kernel in kernels(hlo, chip))


def chip_of(device_kind: str) -> str | None:
    """The name in `CHIPS` of a real card, if its peaks are known."""
    return next((name for name, chip in CHIPS.items() if chip.device_kind == device_kind), None)


def _is_kernel(instruction: Instruction) -> bool:
    if instruction.target == "AllocateBuffer":  # It reserves memory, and writes nothing.
        return False
    return instruction.opcode in ("fusion", "custom-call", "copy", "sort")


def _kernel(instruction: Instruction, repeats: int, chip: Chip) -> Kernel:
    products = list(_products(instruction))
    is_mosaic = "mosaic_gpu" in instruction.target
    is_attention = "cudnn$fmha" in instruction.target or (
        is_mosaic and len(_16_bit_operands(instruction)) > 2
    )
    kind: Kind = "attention" if is_attention else "matmul" if products else "other"
    share = ATTENTION_SHARE if is_attention else MATMUL_SHARE
    if is_mosaic:
        share = MOSAIC_ATTENTION_SHARE if is_attention else GROUPED_SHARE
    traffic = hlo_parser.traffic_bytes(instruction)
    seconds = max(
        sum(flops / (chip.teraflops[bits] * 1e12 * share) for flops, bits in products),
        traffic / (chip.bytes_a_second * MEMORY_SHARE),
        LAUNCH_SECONDS,
    )
    ms, mib, flops = 1e3 * seconds, traffic / 2**20, sum(flops for flops, _ in products)
    return Kernel(kind, repeats * ms, repeats * mib, repeats * flops, repeats, instruction)


def _products(instruction: Instruction) -> Iterator[tuple[float, int]]:
    """The FLOPs of each matrix product in an instruction, and the bits of its operands."""
    opcode, target = instruction.opcode, instruction.target
    if opcode == "fusion":
        for inner in instruction.called[0]:
            yield from _products(inner)
    elif "cudnn$fmha" in target:
        yield _attention_flops(instruction), 16
    elif "mosaic_gpu" in target:
        yield _tokamax_flops(instruction), 16
    elif opcode in ("dot", "scaled-dot") or "cublas" in target:
        yield _dot_flops(instruction), _operand_bits(instruction)
    elif opcode == "convolution" or "cudnn$conv" in target:
        yield _convolution_flops(instruction), _operand_bits(instruction)


def _operand_bits(product: Instruction) -> int:
    return min(32, max(x.results[0].bits for x in product.operands[:2]))


def _numbers(pattern: str, instruction: Instruction) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", re.findall(pattern, instruction.line)[0])]


def _attention_flops(call: Instruction) -> float:
    """Two matmuls forward and five backward, each as large as the scores times a head."""
    scores = math.prod(_numbers(r'"dimensions": ?\[(.*?)\]', call))
    # cuDNN has kernels for heads of 64, 128 and 256 features, and pads any other to the next.
    features = 2 ** math.ceil(math.log2(max(call.operands[0].results[0].shape[-1], 64)))
    matmuls = 5 if "Backward" in call.target else 2
    # A causal kernel skips half of the scores. A window counts as causal.
    computed = 0.5 if re.search(r'"mask_type": ?"\w*CAUSAL', call.line) else 1
    return 2 * matmuls * computed * scores * features


def _16_bit_operands(call: Instruction) -> list[hlo_parser.Array]:
    return [x.results[0] for x in call.operands if x.results[0].bits == 16]


def _tokamax_flops(call: Instruction) -> float:
    """A grouped matmul multiplies each row by one matrix. An attention has three kernels."""
    first, second, *others = _16_bit_operands(call)
    if not others:
        return 2 * first.size * second.shape[-1]
    # The gradient of the queries takes three matmuls, and that of the keys and the values four.
    matmuls = 2 if len(others) == 1 else 3 if len(call.results) == 1 else 4
    computed = 0.5 if re.search(r'causal_mask[\\"]*:\{', call.line) else 1
    return 2 * matmuls * computed * first.size * second.shape[-3]


def _dot_flops(dot: Instruction) -> float:
    contracted = _numbers(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', dot)
    left = dot.operands[0].results[0]
    return 2 * dot.results[0].size * math.prod(left.shape[axis] for axis in contracted)


def _convolution_flops(convolution: Instruction) -> float:
    """cuDNN's two gradients cost what the forward convolution does, and take its arrays."""
    left, right = (x.results[0] for x in convolution.operands[:2])
    if "BackwardFilter" in convolution.target:
        weights, output = convolution.results[0], right
    elif "BackwardInput" in convolution.target:
        weights, output = right, left
    else:
        weights, output = right, convolution.results[0]
    weight_axes = re.findall(r"dim_labels=\w+?_(\w+)->", convolution.line)[0]
    return 2 * output.size * weights.size / weights.shape[weight_axes.index("o")]
