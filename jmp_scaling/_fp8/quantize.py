"""Where pickles from version 0.1 look for `Quantized`."""

from jmp_scaling._base.quantized import Quantized

__all__ = ["Quantized"]
