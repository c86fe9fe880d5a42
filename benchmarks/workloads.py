"""Whole train steps of real sizes, as we take them and as an expert writes them for a GPU.

The expert casts the model to bfloat16 by hand, calls cuDNN's attention where that fits, picks a
language model's labels by comparison and keeps float32 parameters. Both clip by the global norm and
apply AdamW.
"""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import everyday_models as everyday
import jax
import layouts
import optax
import reference_models as models

import jmp_scaling as js


class Workload(NamedTuple):
    """A model with its loss.

    Attributes:
        loss: What we are given.
        args: Abstract: the parameters, then the batch.
        expert: What the expert casts by hand. It takes `attention` if `has_attention` is set.
        has_attention: Whether cuDNN can run its attention.
        layout: How it is split over devices. See `layouts.py`.
        has_aux: Whether the loss also returns logits, from which the step takes an accuracy.
        with_tokamax: The arguments with which `expert` calls tokamax's kernels by hand.
    """

    loss: Callable[..., Any]
    args: tuple[Any, ...]
    expert: Callable[..., Any]
    has_attention: bool = True
    layout: layouts.Layout = "one"
    has_aux: bool = False
    with_tokamax: Mapping[str, Any] = {}


class TrainStep(NamedTuple):
    init: Callable[[optax.Params], Any]
    # Jitted. `step(state, *batch)` donates the state, and returns the next, and a pair of
    # the loss and any accuracy.
    step: Callable[..., tuple[Any, Any]]


def gpt2(
    layers: int = 12, width: int = 768, vocab: int = 50257, batch: int = 16, length: int = 1024
) -> Workload:
    expert = functools.partial(models.gpt_loss, head=models.cross_entropy_by_comparison)
    return Workload(models.gpt_loss, models.gpt_args(layers, width, vocab, batch, length), expert)


def llama(layers: int = 16, scanned: bool = True, **sizes: int) -> Workload:
    """Llama 3.2 1B by default. Scanned layers are checkpointed, as large models' usually are."""
    args = models.llama_args(layers, **sizes)
    expert = functools.partial(models.llama_loss, head=models.cross_entropy_by_comparison)
    return Workload(models.llama_loss, models.scanned(args, "layers") if scanned else args, expert)


def vit(layers: int = 12, width: int = 768, batch: int = 256, tokens: int = 197) -> Workload:
    return Workload(models.vit_loss, models.vit_args(layers, width, batch, tokens), models.vit_loss)


def resnet(stages: tuple[int, ...] = (3, 4, 6, 3), batch: int = 256, size: int = 224) -> Workload:
    args = models.resnet_args(stages, batch, size)
    return Workload(models.resnet_loss, args, models.resnet_loss, has_attention=False)


def _variant(
    make: Callable[..., Workload], sizes: Mapping[str, int], **fields: Any
) -> Callable[..., Workload]:
    """A workload at four layers, with other default sizes and other fields."""
    return lambda **given: make(**{"layers": 4, **sizes, **given})._replace(**fields)


def _with_loss(loss: Callable[..., Any]) -> dict[str, Any]:
    return dict(loss=loss, expert=functools.partial(loss, losses=models.token_losses_by_comparison))


def _cast_by_hand(
    loss: Callable[..., Any], args: Callable[..., Any], **with_tokamax: Any
) -> Callable[..., Workload]:
    """A workload in which cuDNN has nothing to do for the expert."""
    return lambda **sizes: Workload(loss, args(**sizes), loss, False, with_tokamax=with_tokamax)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "gpt2": gpt2,
    "llama_1b": llama,
    "llama_8b_layers": functools.partial(
        llama, layers=4, scanned=False, width=4096, hidden=14336, vocab=1024, kv_heads=16
    ),
    "vit_b": vit,
    "resnet_50": resnet,
    "gpt2_data": _variant(gpt2, dict(batch=128), layout="data"),
    "gpt2_shard_map": _variant(gpt2, dict(batch=128), layout="shard_map"),
    "llama_fsdp": _variant(llama, dict(batch=16), layout="fsdp"),
    "llama_tensor": _variant(llama, dict(batch=16), layout="tensor"),
    "in_bfloat16": _variant(llama, {}, loss=models.cast_by_hand(models.llama_loss)),
    "behind_jit": _variant(llama, {}, loss=everyday.behind_jit_loss),
    "logits_in_aux": _variant(llama, {}, **_with_loss(everyday.loss_and_logits), has_aux=True),
    "dpo": _variant(llama, dict(batch=8, length=1024), **_with_loss(everyday.dpo_loss)),
    "soft_cap": _variant(
        llama,
        {},
        **_with_loss(everyday.soft_cap_loss),
        has_attention=False,
        with_tokamax={"attention": everyday.tokamax_attention},
    ),
    "dropout": _cast_by_hand(everyday.bert_loss, everyday.bert_args),
    "experts": _cast_by_hand(
        everyday.experts_loss, everyday.experts_args, ragged_dot=everyday.tokamax_ragged_dot
    ),
    "maml": _cast_by_hand(everyday.maml_loss, everyday.maml_args),
}

IN_PYTORCH = "gpt2", "llama_1b", "llama_8b_layers", "vit_b", "resnet_50"  # In `torch_amp.py`.
_TOY_GPT = dict(layers=1, width=128, vocab=256, batch=8, length=32)
_TOY_LLAMA = dict(layers=2, width=128, hidden=64, vocab=256, batch=8, length=32, kv_heads=1)
_TOY_SIZES: dict[str, Mapping[str, object]] = {
    **{name: _TOY_GPT if name.startswith("gpt2") else _TOY_LLAMA for name in WORKLOADS},
    "vit_b": dict(layers=1, width=128, batch=2, tokens=17),
    "resnet_50": dict(stages=(2, 1), batch=4, size=32),
    "dropout": dict(layers=1, width=128, batch=2, length=32),
    "experts": dict(layers=1, width=64, hidden=32, count=8, tokens=32),
    "maml": dict(layers=2, width=32, tasks=2, shots=8),
}


def toy(name: str) -> Workload:
    """A workload that is small enough for tests and rehearsals on a CPU."""
    return WORKLOADS[name](**_TOY_SIZES[name])


def optimizer(
    clip: Callable[[float], optax.GradientTransformation] = optax.clip_by_global_norm,
) -> optax.GradientTransformation:
    return optax.chain(clip(1.0), optax.adamw(1e-3))


def our_step(
    workload: Workload, policy: str, quantized_state: bool = False, **options: Any
) -> TrainStep:
    if workload.layout == "shard_map":
        options["axis_name"] = "data"
    tx = optimizer(js.clip_by_global_norm)
    tx = js.with_quantized_state(tx) if quantized_state else tx
    init, inner = js.make_train_step(workload.loss, tx, policy, has_aux=workload.has_aux, **options)

    def step(state: js.TrainState, *batch: jax.Array) -> Any:
        state, metrics = inner(state, *batch)
        return state, (metrics.loss, _accuracy(metrics.aux, batch[0]))

    if workload.layout == "shard_map":
        batch_specs = [jax.P("data")] * len(workload.args[1:])
        step = jax.shard_map(step, in_specs=(jax.P(), *batch_specs), out_specs=jax.P())
    return TrainStep(init, jax.jit(step, donate_argnums=0))


def expert_step(workload: Workload, implementation: models.Implementation = "cudnn") -> TrainStep:
    """With `implementation="xla"` the step also runs on a CPU. It never needs `shard_map`."""
    tx, loss = optimizer(), workload.expert
    if workload.has_attention:
        attention = functools.partial(models.fused_attention, implementation=implementation)
        loss = functools.partial(loss, attention=attention)
    gradient = jax.value_and_grad(models.cast_by_hand(loss), has_aux=workload.has_aux)

    def step(state: tuple[optax.Params, optax.OptState], *batch: jax.Array) -> Any:
        params, opt_state = state
        out, grads = gradient(params, *batch)
        value, logits = out if workload.has_aux else (out, None)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), (
            value,
            _accuracy(logits, batch[0]),
        )

    return TrainStep(lambda params: (params, tx.init(params)), jax.jit(step, donate_argnums=0))


def tokamax_step(workload: Workload) -> TrainStep | None:
    """The expert's step with tokamax called by hand, if that is installed and has a kernel."""
    if not workload.with_tokamax or not importlib.util.find_spec("tokamax"):
        return None
    expert = functools.partial(workload.expert, **workload.with_tokamax)
    return expert_step(workload._replace(expert=expert))


def _accuracy(logits: jax.Array | None, tokens: jax.Array) -> jax.Array | None:
    return None if logits is None else (logits.argmax(-1) == tokens).mean()
