"""The registry of attention kernels. The first kernel that runs on a device is the one used."""

from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel
from jmp_scaling._rewrites.attention.kernels.cudnn import Cudnn
from jmp_scaling._rewrites.attention.kernels.splash import Splash

KERNELS: list[AttentionKernel] = [Cudnn(), Splash()]
