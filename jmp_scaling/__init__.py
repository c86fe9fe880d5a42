"""Mixed-precision training for JAX."""

import importlib as _importlib
import types as _types

from jmp_scaling._autocast.cast_inputs import cast_inputs as cast_inputs
from jmp_scaling._autocast.scopes import precision_scope as precision_scope
from jmp_scaling._autocast.transform import autocast as autocast
from jmp_scaling._base.norms import all_finite as all_finite
from jmp_scaling._base.norms import global_norm as global_norm
from jmp_scaling._base.quantized import Quantized as Quantized
from jmp_scaling._base.tree import cast_floating as cast_floating
from jmp_scaling._diagnosis.diagnose import diagnose as diagnose
from jmp_scaling._diagnosis.faults import Fault as Fault
from jmp_scaling._diagnosis.report import Diagnosis as Diagnosis
from jmp_scaling._diagnosis.report import MatmulStats as MatmulStats
from jmp_scaling._diagnosis.stats import TensorStats as TensorStats
from jmp_scaling._monitor import Monitor as Monitor
from jmp_scaling._optax.clipping import ClipByGlobalNormState as ClipByGlobalNormState
from jmp_scaling._optax.clipping import ClipByValueState as ClipByValueState
from jmp_scaling._optax.clipping import clip_by_global_norm as clip_by_global_norm
from jmp_scaling._optax.clipping import clip_by_value as clip_by_value
from jmp_scaling._optax.clipping import clip_grad_norm as clip_grad_norm
from jmp_scaling._optax.clipping import clip_grad_value as clip_grad_value
from jmp_scaling._optax.gradients import scaled_value_and_grad as scaled_value_and_grad
from jmp_scaling._optax.quantized import QuantizedState as QuantizedState
from jmp_scaling._optax.scaling import LossScalingState as LossScalingState
from jmp_scaling._optax.scaling import mixed_precision as mixed_precision
from jmp_scaling._optax.scaling import with_loss_scaling as with_loss_scaling
from jmp_scaling._optax.weights import KahanSummationState as KahanSummationState
from jmp_scaling._optax.weights import MasterWeightsState as MasterWeightsState
from jmp_scaling._optax.weights import StochasticRoundingState as StochasticRoundingState
from jmp_scaling._optax.weights import with_kahan_summation as with_kahan_summation
from jmp_scaling._optax.weights import with_master_weights as with_master_weights
from jmp_scaling._optax.weights import with_stochastic_rounding as with_stochastic_rounding
from jmp_scaling._policy import Fp8Recipe as Fp8Recipe
from jmp_scaling._policy import Policy as Policy
from jmp_scaling._policy import get_policy as get_policy
from jmp_scaling._quantized.files import load_safetensors as load_safetensors
from jmp_scaling._quantized.files import save_safetensors as save_safetensors
from jmp_scaling._quantized.optimizer_state import inner_state as inner_state
from jmp_scaling._quantized.optimizer_state import with_quantized_state as with_quantized_state
from jmp_scaling._quantized.params import quantize_params as quantize_params
from jmp_scaling._quantized.quantize import dequantize as dequantize
from jmp_scaling._quantized.quantize import quantize as quantize
from jmp_scaling._reports.explain import Explanation as Explanation
from jmp_scaling._reports.explain import MatmulInfo as MatmulInfo
from jmp_scaling._reports.explain import explain as explain
from jmp_scaling._reports.kernels import Fp8Kernels as Fp8Kernels
from jmp_scaling._reports.kernels import fp8_kernels as fp8_kernels
from jmp_scaling._reports.regions import AttentionInfo as AttentionInfo
from jmp_scaling._rewrites.registry import list_rewrites as list_rewrites
from jmp_scaling._scale.access import get_loss_scale as get_loss_scale
from jmp_scaling._scale.access import set_loss_scale as set_loss_scale
from jmp_scaling._scale.config import LossScaleConfig as LossScaleConfig
from jmp_scaling._scale.saving import load_state_dict as load_state_dict
from jmp_scaling._scale.saving import state_dict as state_dict
from jmp_scaling._scale.state import LossScaleState as LossScaleState
from jmp_scaling._scale.state import init_loss_scale as init_loss_scale
from jmp_scaling._scale.state import scale_loss as scale_loss
from jmp_scaling._scale.state import unscale as unscale
from jmp_scaling._scale.state import update_loss_scale as update_loss_scale
from jmp_scaling._train.splitting.microbatched import microbatched as microbatched
from jmp_scaling._train.step import make_train_step as make_train_step
from jmp_scaling._train.trainer import StepMetrics as StepMetrics
from jmp_scaling._train.trainer import TrainState as TrainState
from jmp_scaling._tuning.report import Tuning as Tuning
from jmp_scaling._tuning.tune import tune as tune

__version__ = "0.4.0"
__all__ = [name for name in dir() if not name.startswith("_")]


def __getattr__(name: str) -> _types.ModuleType:
    """Imports the optional modules on first use, as they need packages that may be missing."""
    if name in ("compat", "keras", "nnx", "plot", "torchax"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
