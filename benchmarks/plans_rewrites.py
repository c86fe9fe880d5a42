"""What each rewrite gains: the estimate of a step without it, over that of the step with it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import reference_models as models
from step_plans import FUSED, POLICY, Rows, plans_in_each_pipeline
from workloads import WORKLOADS, Workload, our_step

import jmp_scaling as js


def _frozen() -> Workload:
    workload = WORKLOADS["llama_8b_layers"](batch=1, length=512)
    params = jax.eval_shape(lambda x: js.quantize_params(x, "int8"), workload.args[0])
    return workload._replace(args=(params, *workload.args[1:]))


def _padded_scan() -> Workload:
    """A scan over attention layers, whose mask is built outside it."""

    def loss(weights: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
        mask = jnp.tri(x.shape[1], dtype=bool) & (jnp.arange(x.shape[1]) < lengths[:, None, None])

        def layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
            q = (x @ w).reshape(*x.shape[:2], -1, 64)
            out = jax.nn.dot_product_attention(q, q, q, mask=mask[:, None])
            return x + out.reshape(x.shape), None

        return jax.lax.scan(layer, x, weights)[0].mean()

    lengths = jax.ShapeDtypeStruct((4,), jnp.int32)
    return Workload(loss, (models.f32(4, 512, 512), models.f32(4, 8192, 512), lengths), loss)


_GPT2 = functools.partial(WORKLOADS["gpt2"], layers=4)
# For each step: its workload, its options, and the rewrites that are measured on it.
STEPS: dict[str, tuple[Callable[[], Workload], dict[str, Any], str]] = {
    "gpt2": (
        WORKLOADS["gpt2"],
        FUSED,
        "fused_attention fused_loss joint_projection biases online_softmax "
        "label_comparison rematerialization",
    ),
    "vit_b": (WORKLOADS["vit_b"], FUSED, "stream_sums"),
    "gpt2, int8": (_GPT2, dict(FUSED, saved_activations="int8"), "int8_activations"),
    "llama_1b": (WORKLOADS["llama_1b"], FUSED, "scan_weights bfloat16_gradients"),
    "llama_1b, 8-bit Adam": (
        WORKLOADS["llama_1b"],
        dict(FUSED, quantized_state=True),
        "scan_gradients",
    ),
    "llama_8b_layers": (WORKLOADS["llama_8b_layers"], FUSED, "gated_products"),
    "llama_8b_layers, FP8": (
        WORKLOADS["llama_8b_layers"],
        dict(FUSED, policy="mixed_float8"),
        "fused_quantization",
    ),
    "llama_8b_layers, int8 weights under float32": (
        _frozen,
        dict(policy="float32", trainable=lambda _, leaf: leaf.ndim == 1),
        "recomputed_weights",
    ),
    "llama_1b, in bfloat16": (WORKLOADS["llama_1b"], dict(FUSED, policy="bfloat16"), "late_upcast"),
    "resnet_50": (WORKLOADS["resnet_50"], {}, "resnet_stream batch_norm max_pool recomputed_norm"),
    "gpt2_data": (WORKLOADS["gpt2_data"], FUSED, "bfloat16_exchange"),
    "llama_tensor": (WORKLOADS["llama_tensor"], FUSED, "shared_casts"),
    "behind_jit": (WORKLOADS["behind_jit"], FUSED, "inline_calls"),
    "dpo, blockwise": (WORKLOADS["dpo"], dict(FUSED, logits="blockwise"), "blockwise_logits"),
    "soft_cap, blockwise": (
        WORKLOADS["soft_cap"],
        dict(attention="blockwise", rewrites={"fused_attention": False}),
        "blockwise_attention key_skipping",
    ),
    "dropout": (WORKLOADS["dropout"], {}, "softmax_from_result"),
    "experts": (WORKLOADS["experts"], {}, "grouped_matmul"),
    "padded scan": (_padded_scan, FUSED, "masks_inside_calls"),
}
# A rewrite that an option asks for is turned off with that option.
_OPTIONS = {
    "fused_attention": "attention",
    "blockwise_attention": "attention",
    "blockwise_logits": "logits",
    "int8_activations": "saved_activations",
}


def _without(name: str, options: dict[str, Any]) -> dict[str, Any]:
    off = {name: False, "fused_loss": False} if name == "blockwise_logits" else {name: False}
    kept = {key: value for key, value in options.items() if key != _OPTIONS.get(name)}
    return kept | {"rewrites": options.get("rewrites", {}) | off}


def rewrites(names: Sequence[str] = ()) -> Rows:
    """Each ratio is that of the pipeline in which the rewrite gains more."""
    rows: Rows = []
    for step, (make, options, measured) in STEPS.items():
        chosen = [name for name in measured.split() if not names or name in names]
        if not chosen:
            continue
        workload, options = make(), {"policy": POLICY, **options}
        on = plans_in_each_pipeline(our_step(workload, **options), workload)
        for name in chosen:
            off = plans_in_each_pipeline(our_step(workload, **_without(name, options)), workload)
            row: dict[str, object] = {"rewrite": name, "step": step}
            for column, field in (
                ("time", "ms"),
                ("temp", "temp_mib"),
                ("exchange", "exchanged_mib"),
            ):
                ratios = (getattr(off[x], field) / y for x in on if (y := getattr(on[x], field)))
                row[f"{column} ratio"] = max(ratios, default="")
            rows.append(row)
    return rows
