"""Five whole train steps of real sizes, as we take them and as an expert writes them for a GPU.

The expert casts the model to bfloat16 by hand, calls cuDNN's attention, picks a language model's
labels by comparison and keeps float32 parameters. We get the model as plain float32 code. Both clip
by the global norm and apply AdamW.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax
import reference_models as models

import jmp_scaling as js


class Workload(NamedTuple):
    loss: Callable[..., jax.Array]
    args: tuple[Any, ...]  # Abstract: the parameters, then the batch.
    has_attention: bool = True


class TrainStep(NamedTuple):
    init: Callable[[optax.Params], Any]
    # Jitted. `step(state, *batch)` donates the state, and returns the next state first.
    step: Callable[..., tuple[Any, Any]]


def gpt2(
    layers: int = 12, width: int = 768, vocab: int = 50257, batch: int = 16, length: int = 1024
) -> Workload:
    return Workload(models.gpt_loss, models.gpt_args(layers, width, vocab, batch, length))


def llama(layers: int = 16, scanned: bool = True, **sizes: int) -> Workload:
    """Llama 3.2 1B by default. Scanned layers are checkpointed, as large models' usually are."""
    args = models.llama_args(layers, **sizes)
    return Workload(models.llama_loss, models.scanned(args, "layers") if scanned else args)


def vit(layers: int = 12, width: int = 768, batch: int = 256, tokens: int = 197) -> Workload:
    return Workload(models.vit_loss, models.vit_args(layers, width, batch, tokens))


def resnet(stages: tuple[int, ...] = (3, 4, 6, 3), batch: int = 256, size: int = 224) -> Workload:
    args = models.resnet_args(stages, batch, size)
    return Workload(models.resnet_loss, args, has_attention=False)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "gpt2": gpt2,
    "llama_1b": llama,
    "llama_8b_layers": functools.partial(
        llama, layers=4, scanned=False, width=4096, hidden=14336, vocab=1024, kv_heads=16
    ),
    "vit_b": vit,
    "resnet_50": resnet,
}
_TOY_LLAMA = dict(layers=2, width=128, hidden=64, vocab=256, batch=2, length=32, kv_heads=1)
_TOY_SIZES: dict[str, Mapping[str, object]] = {
    "gpt2": dict(layers=1, width=128, vocab=256, batch=2, length=32),
    "llama_1b": _TOY_LLAMA,
    "llama_8b_layers": _TOY_LLAMA,
    "vit_b": dict(layers=1, width=128, batch=2, tokens=17),
    "resnet_50": dict(stages=(2, 1), batch=4, size=32),
}


def toy(name: str) -> Workload:
    """A workload that is small enough for tests and rehearsals on a CPU."""
    return WORKLOADS[name](**_TOY_SIZES[name])


def optimizer(
    clip: Callable[[float], optax.GradientTransformation] = optax.clip_by_global_norm,
) -> optax.GradientTransformation:
    return optax.chain(clip(1.0), optax.adamw(1e-3))


def our_step(workload: Workload, policy: str, **options: Any) -> TrainStep:
    tx = optimizer(js.clip_by_global_norm)
    return TrainStep(*js.make_train_step(workload.loss, tx, policy, **options))


def expert_step(workload: Workload, implementation: models.Implementation = "cudnn") -> TrainStep:
    """With `implementation="xla"` the step also runs on a CPU."""
    tx, loss = optimizer(), workload.loss
    if workload.has_attention:
        attention = functools.partial(models.fused_attention, implementation=implementation)
        loss = functools.partial(loss, attention=attention)
    if workload.loss in (models.gpt_loss, models.llama_loss):
        loss = functools.partial(loss, head=models.cross_entropy_by_comparison)

    def step(state: tuple[optax.Params, optax.OptState], *batch: jax.Array) -> Any:
        params, opt_state = state
        value, grads = jax.value_and_grad(models.cast_by_hand(loss))(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    return TrainStep(lambda params: (params, tx.init(params)), jax.jit(step, donate_argnums=0))
