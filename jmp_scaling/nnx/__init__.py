"""Autocast and a train step for Flax NNX, which update modules in place."""

from jmp_scaling._base.extras import needs as _needs

with _needs("flax", "flax", "jmp_scaling.nnx"):
    import flax as _flax  # noqa: F401

from jmp_scaling.nnx._autocast import autocast
from jmp_scaling.nnx._reports import diagnose, explain, tune
from jmp_scaling.nnx._train import make_train_step

__all__ = ["autocast", "diagnose", "explain", "make_train_step", "tune"]
