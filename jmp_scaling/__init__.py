"""Mixed-precision training for JAX."""

import importlib as _importlib
import types as _types

from jmp_scaling._autocast.cast_inputs import cast_inputs
from jmp_scaling._autocast.scopes import precision_scope
from jmp_scaling._autocast.transform import autocast
from jmp_scaling._base.norms import all_finite, global_norm
from jmp_scaling._base.quantized import Quantized
from jmp_scaling._base.tree import cast_floating
from jmp_scaling._diagnosis.diagnose import diagnose
from jmp_scaling._diagnosis.faults import Fault
from jmp_scaling._diagnosis.report import Diagnosis, MatmulStats
from jmp_scaling._diagnosis.stats import TensorStats
from jmp_scaling._monitor import Monitor
from jmp_scaling._optax.clipping import (
    ClipByGlobalNormState,
    ClipByValueState,
    clip_by_global_norm,
    clip_by_value,
    clip_grad_norm,
    clip_grad_value,
)
from jmp_scaling._optax.gradients import scaled_value_and_grad
from jmp_scaling._optax.quantized import QuantizedState
from jmp_scaling._optax.scaling import LossScalingState, mixed_precision, with_loss_scaling
from jmp_scaling._optax.weights import (
    KahanSummationState,
    MasterWeightsState,
    StochasticRoundingState,
    with_kahan_summation,
    with_master_weights,
    with_stochastic_rounding,
)
from jmp_scaling._policy import Fp8Recipe, Policy, get_policy
from jmp_scaling._quantized.files import load_safetensors, save_safetensors
from jmp_scaling._quantized.optimizer_state import inner_state, with_quantized_state
from jmp_scaling._quantized.params import quantize_params
from jmp_scaling._quantized.quantize import dequantize, quantize
from jmp_scaling._reports.explain import Explanation, MatmulInfo, explain
from jmp_scaling._reports.kernels import Fp8Kernels, fp8_kernels
from jmp_scaling._reports.regions import AttentionInfo
from jmp_scaling._rewrites.registry import list_rewrites
from jmp_scaling._scale.access import get_loss_scale, set_loss_scale
from jmp_scaling._scale.config import LossScaleConfig
from jmp_scaling._scale.saving import load_state_dict, state_dict
from jmp_scaling._scale.state import (
    LossScaleState,
    init_loss_scale,
    scale_loss,
    unscale,
    update_loss_scale,
)
from jmp_scaling._train.splitting.microbatched import microbatched
from jmp_scaling._train.step import make_train_step
from jmp_scaling._train.trainer import StepMetrics, TrainState
from jmp_scaling._tuning.report import Tuning
from jmp_scaling._tuning.tune import tune

__version__ = "0.4.0"

__all__ = [
    "AttentionInfo",
    "ClipByGlobalNormState",
    "ClipByValueState",
    "Diagnosis",
    "Explanation",
    "Fault",
    "Fp8Kernels",
    "Fp8Recipe",
    "KahanSummationState",
    "LossScaleConfig",
    "LossScaleState",
    "LossScalingState",
    "MasterWeightsState",
    "MatmulInfo",
    "MatmulStats",
    "Monitor",
    "Policy",
    "Quantized",
    "QuantizedState",
    "StepMetrics",
    "StochasticRoundingState",
    "TensorStats",
    "TrainState",
    "Tuning",
    "all_finite",
    "autocast",
    "cast_floating",
    "cast_inputs",
    "clip_by_global_norm",
    "clip_by_value",
    "clip_grad_norm",
    "clip_grad_value",
    "dequantize",
    "diagnose",
    "explain",
    "fp8_kernels",
    "get_loss_scale",
    "get_policy",
    "global_norm",
    "init_loss_scale",
    "inner_state",
    "list_rewrites",
    "load_safetensors",
    "load_state_dict",
    "make_train_step",
    "microbatched",
    "mixed_precision",
    "precision_scope",
    "quantize",
    "quantize_params",
    "save_safetensors",
    "scale_loss",
    "scaled_value_and_grad",
    "set_loss_scale",
    "state_dict",
    "tune",
    "unscale",
    "update_loss_scale",
    "with_kahan_summation",
    "with_loss_scaling",
    "with_master_weights",
    "with_quantized_state",
    "with_stochastic_rounding",
]


def __getattr__(name: str) -> _types.ModuleType:
    """Imports the optional modules on first use, as they need packages that may be missing."""
    if name in ("compat", "keras", "nnx", "plot", "torchax"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
