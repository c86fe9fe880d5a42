"""The registry of attention kernels. The first that can run an attention is the one used."""

from jmp_scaling._rewrites.attention.kernels.attention_kernel import AttentionKernel
from jmp_scaling._rewrites.attention.kernels.cudnn import Cudnn
from jmp_scaling._rewrites.attention.kernels.splash import Splash
from jmp_scaling._rewrites.attention.kernels.tokamax import Tokamax

KERNELS: list[AttentionKernel] = [Cudnn(), Tokamax(), Splash()]
