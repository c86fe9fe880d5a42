"""Exists only because pickles from version 0.1 name `jmp_scaling._fp8.quantize`."""
