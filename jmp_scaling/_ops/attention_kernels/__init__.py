"""The fused attention kernels that ship with JAX."""

from jmp_scaling._ops.attention_kernels.cudnn import Cudnn
from jmp_scaling._ops.attention_kernels.kernel import Kernel
from jmp_scaling._ops.attention_kernels.splash import Splash

KERNELS: list[Kernel] = [Cudnn(), Splash()]
