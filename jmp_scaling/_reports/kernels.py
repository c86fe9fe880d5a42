"""`fp8_kernels`: reads a compiled program's HLO to see which matmuls really run in 8 or 4 bits.

`autocast` puts each such matmul in a named scope, which survives in the HLO's `op_name`. A matmul
that has that label but no narrow operands has fallen back to a wider type.
"""

import dataclasses
import re

import jax

from jmp_scaling._jax.markers import QUANTIZED_SCOPE
from jmp_scaling._reports.table import Report, Table

# Captures the name, the type, the opcode and the operands in "%dot.1 = f32[8,8] dot(%a, %b), ...".
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%[\w.\-]+) = (.*?) ([\w\-]+)\((.*?)\)(?:,|$)")
_MATMUL_CALL = re.compile(r'custom_call_target="([^"]*(?:matmul|gemm)[^"]*)"', re.IGNORECASE)
_TPU_WITHOUT_FP8 = re.compile(r"TPU v[2-6]")
_LABEL = re.compile(rf'op_name="([^"]*{QUANTIZED_SCOPE}[^"]*)"(?:.*stack_frame_id=(\d+))?')


@dataclasses.dataclass(frozen=True, repr=False)
class Fp8Kernels(Report):
    """The result of `fp8_kernels`. A matmul in a loop counts once.

    Attributes:
        cublaslt: How many matmuls became narrow calls to cuBLASLt.
        triton: How many kept narrow operands in a kernel that XLA generates, which on an NVIDIA
            GPU is a Triton one.
        fell_back: The names of the matmuls that were meant to be narrow and run in a wider type.
        device: The kind of device that the program was compiled for.
    """

    cublaslt: int
    triton: int
    fell_back: tuple[str, ...]
    device: str = ""

    def _parts(self) -> list[str | Table]:
        total = self.cublaslt + self.triton
        kinds = f" ({self.cublaslt} cuBLASLt, {self.triton} Triton)"
        summary = (
            f"{total} narrow matmul kernels{'' if self.device.startswith('TPU') else kinds}, "
            f"{len(self.fell_back)} fell back to a wider type."
        )
        if _TPU_WITHOUT_FP8.match(self.device):
            summary += f" A {self.device} has no FP8 arithmetic."
        table = Table(["fell back"], [[name] for name in self.fell_back])
        return [summary, table] if self.fell_back else [summary]


def fp8_kernels(compiled: jax.stages.Compiled) -> Fp8Kernels:
    """Counts the matmuls of a compiled function that really run in 8 or 4 bits.

    It covers every recipe, and names the matmuls that fell back to 16 or 32 bits. XLA does that
    silently, on hardware that lacks the format and on shapes that its kernels do not take.
    The numbers are then the same, but nothing is gained.

    Args:
        compiled: The result of `step.lower(*args).compile()`, for any jitted function.

    Examples:
        >>> x = jnp.ones((64, 64))
        >>> compiled = jax.jit(js.autocast(jnp.matmul, "mixed_float8")).lower(x, x).compile()
        >>> kernels = js.fp8_kernels(compiled)
        >>> kernels.cublaslt + kernels.triton + len(kernels.fell_back)
        1
    """
    compiled = getattr(compiled, "compiled", compiled)  # NNX wraps it.
    text = compiled.as_text() if isinstance(compiled, jax.stages.Compiled) else None
    if text is None:
        raise TypeError(
            f"fp8_kernels reads a compiled program, not a {type(compiled).__name__}. Pass "
            "step.lower(state, batch).compile()."
        )
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return read_kernels(text, next((d.device_kind for s in shardings for d in s.device_set), ""))


def read_kernels(hlo: str, device: str = "") -> Fp8Kernels:
    """Counts the narrow matmuls in the text of an optimized HLO module."""
    cublaslt, triton, fell_back = 0, 0, []
    types, matmuls, multiplies = {}, set(), {}
    # A TPU without FP8 arithmetic still takes FP8 operands, and widens them inside the kernel.
    has_fp8 = not _TPU_WITHOUT_FP8.match(device)
    for match in filter(None, map(_INSTRUCTION.match, hlo.splitlines())):
        name, types[name], opcode, operands = match.groups()
        target, label = _MATMUL_CALL.search(match.string), _LABEL.search(match.string)
        origin = label.groups() if label else None  # Identifies the matmul in the source.
        if not target and opcode not in ("dot", "convolution", "scaled-dot", "ragged-dot"):
            if label and opcode == "multiply":
                multiplies[origin] = label[1]
            continue
        matmuls.add(origin)
        inputs = re.findall(r"%[\w.\-]+", operands)[:2]
        kinds = {types.get(x, "")[:2] for x in inputs}
        if target and (target[1].endswith("$f8") or kinds == {"s8"}):
            cublaslt += 1
        elif not target and (kinds == {"s8"} or (has_fp8 and kinds <= {"f8", "f4"})):
            triton += 1
        elif label:
            fell_back.append(label[1])
    # XLA writes a very thin matmul as a multiply and a reduce. Look for the multiply, because a
    # reduce is also the last step of a narrow kernel that is split along the contraction.
    fell_back += [label for origin, label in multiplies.items() if origin not in matmuls]
    return Fp8Kernels(cublaslt, triton, tuple(fell_back), device)
