"""The list of all rewrites: everything that `autocast` does to a program besides casting.

A rewrite is a module with the rewrite's name. Its docstring shows the code that it matches, its
conditions and its gain. Most are patterns, which have a function `find(context)` and need only
their line here. Any other rewrite checks `Options.rewrites` where it is applied, and reports its
name to `AnalyzedCall.fired`.
"""

import importlib
import inspect
from collections.abc import Mapping
from typing import TypeAlias

from jmp_scaling._base.checks import as_flag

Rewrites: TypeAlias = bool | Mapping[str, bool]


_MODULES = [
    # While the function is traced.
    "calls.inline_calls",
    "weights.separate_adapters",
    "weights.cast_after_lookup",
    "weights.late_upcast",
    "calls.masks_inside_calls",
    # Patterns. If two match the same equation, the earlier one gets it.
    "attention.fused_attention",
    "attention.blockwise_attention",
    "logits.fused_loss",
    "logits.blockwise_logits",
    "attention.softmax_from_result",
    "convnets.resnet_stream",
    "convnets.batch_norm",
    "convnets.max_pool",
    "convnets.recomputed_norm",
    "matmuls.grouped_matmul",
    "matmuls.joint_projection",
    "matmuls.shared_casts",
    "matmuls.stream_sums",
    "matmuls.biases",
    "memory.gated_products",
    "weights.recomputed_weights",
    "weights.bfloat16_exchange",
    # Inside the loops over blocks.
    "logits.online_softmax",
    "blocks.label_comparison",
    "attention.key_skipping",
    # Forms of a matmul and of a scan.
    "weights.bfloat16_gradients",
    "weights.scan_weights",
    "weights.scan_gradients",
    "matmuls.fused_quantization",
    # What the backward pass keeps.
    "memory.rematerialization",
    "memory.int8_activations",
]
REWRITES = {
    path.split(".")[1]: importlib.import_module(f"{__package__}.{path}") for path in _MODULES
}

# The rewrites that an option asks for, even under `rewrites=False`. It cannot do without the first.
_REQUESTS: dict[tuple[str, object], list[str]] = {
    ("attention", "fused"): ["fused_attention", "inline_calls"],
    ("attention", "blockwise"): ["blockwise_attention", "fused_attention", "inline_calls"],
    ("logits", "blockwise"): ["blockwise_logits", "fused_loss", "inline_calls"],
    ("recompute", True): ["rematerialization"],
    ("saved_activations", "int8"): ["int8_activations"],
}


def list_rewrites() -> dict[str, str]:
    """Returns each rewrite's name, with the code that it matches, its conditions and its gain.

    Examples:
        >>> only_one = {name: name == "fused_loss" for name in js.list_rewrites()}
        >>> cast = js.autocast(jnp.matmul, "mixed_bfloat16", rewrites=only_one)
    """
    return {name: inspect.getdoc(module) or "" for name, module in REWRITES.items()}


def requested_by(options: Mapping[str, object]) -> frozenset[str]:
    """Returns the names of the rewrites that `autocast`'s other options ask for."""
    requests = (names for (option, value), names in _REQUESTS.items() if options[option] == value)
    return frozenset().union(*requests)


def select(rewrites: Rewrites, options: Mapping[str, object]) -> frozenset[str]:
    """Returns the names of the rewrites that are on, given `autocast`'s other options."""
    if isinstance(rewrites, bool):
        return frozenset(REWRITES) if rewrites else requested_by(options)
    if not isinstance(rewrites, Mapping):
        raise TypeError(
            "rewrites must be True, False or a dict such as {'fused_loss': False}, "
            f"not {rewrites!r}."
        )
    for name in rewrites:
        if name not in REWRITES:
            raise ValueError(f"There is no rewrite {name!r}. The names are: {', '.join(REWRITES)}.")
    off = {name for name, flag in rewrites.items() if not as_flag(flag, f"rewrites[{name!r}]")}
    for (option, value), (needed, *_) in _REQUESTS.items():
        if options[option] == value and needed in off:
            raise ValueError(
                f"{option}={value!r} needs the rewrite {needed!r}, which `rewrites` turns off. "
                "Leave out one of the two."
            )
    return frozenset(REWRITES.keys() - off)
