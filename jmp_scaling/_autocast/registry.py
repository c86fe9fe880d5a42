"""The list of all rewrites: everything that `autocast` does to a program besides casting.

`Options.rewrites` has the names that are on. A pattern needs only its line here. Any other rewrite
checks that set where it is applied, and reports its name to `AnalyzedCall.fired`.
"""

import inspect
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from jmp_scaling._autocast import (
    adapters,
    matmul_rewrites,
    residuals,
    saved_int8,
    scan_stacks,
    weight_gradients,
)
from jmp_scaling._autocast.patterns import (
    attention,
    biases,
    blockwise,
    gated_products,
    joint_projection,
    logits,
    one_pass,
    online_softmax,
    recomputed_weights,
    saved_sums,
    softmax,
    stream_sums,
)
from jmp_scaling._autocast.patterns.attention import fused, in_blocks
from jmp_scaling._autocast.patterns.convnets import activations, batch_norm, pools, stream
from jmp_scaling._autocast.patterns.pattern import Pattern
from jmp_scaling._base.checks import as_flag
from jmp_scaling._graph import lookups, mask_inputs, widening, windows

Rewrites: TypeAlias = bool | Mapping[str, bool]


class Entry(NamedTuple):
    """A rewrite.

    Attributes:
        home: The module or function whose docstring shows the code that it matches, its conditions
            and its gain.
        find: For a pattern, the function that finds its matches.
    """

    home: object
    find: Pattern | None = None


REWRITES: dict[str, Entry] = {
    # While the function is traced.
    "separate_adapters": Entry(adapters),
    "cast_after_lookup": Entry(lookups),
    "late_upcast": Entry(widening),
    "masks_inside_calls": Entry(mask_inputs),
    # Patterns. If two match the same equation, the earlier one gets it.
    "fused_attention": Entry(fused, attention.find_fused),
    "blockwise_attention": Entry(in_blocks, attention.find_blockwise),
    "fused_loss": Entry(one_pass, logits.find_fused),
    "blockwise_logits": Entry(blockwise, logits.find_blockwise),
    "softmax_from_result": Entry(softmax, softmax.find),
    "resnet_stream": Entry(stream, stream.find),
    "batch_norm": Entry(batch_norm, batch_norm.find),
    "max_pool": Entry(pools, pools.find),
    "recomputed_norm": Entry(activations, activations.find),
    "joint_projection": Entry(joint_projection, joint_projection.find),
    "stream_sums": Entry(stream_sums, stream_sums.find),
    "biases": Entry(biases, biases.find),
    "gated_products": Entry(gated_products, gated_products.find),
    "saved_sums": Entry(saved_sums, saved_sums.find),
    "recomputed_weights": Entry(recomputed_weights, recomputed_weights.find),
    # Inside the loops over blocks.
    "online_softmax": Entry(online_softmax),
    "label_comparison": Entry(windows.pick_by_comparison),
    "key_skipping": Entry(in_blocks.key_skipping),
    # Forms of a matmul and of a scan.
    "bfloat16_gradients": Entry(weight_gradients),
    "scan_weights": Entry(scan_stacks.cast_stacks),
    "scan_gradients": Entry(scan_stacks.scan_with_narrow_gradients),
    "fused_quantization": Entry(matmul_rewrites.in_gpu_form),
    # What the backward pass keeps.
    "rematerialization": Entry(residuals),
    "int8_activations": Entry(saved_int8),
}

# The rewrites that an option asks for, even under `rewrites=False`. It cannot do without the first.
_REQUESTS: dict[tuple[str, object], list[str]] = {
    ("attention", "fused"): ["fused_attention"],
    ("attention", "blockwise"): ["blockwise_attention", "fused_attention"],
    ("logits", "blockwise"): ["blockwise_logits", "fused_loss"],
    ("recompute", True): ["rematerialization"],
    ("saved_activations", "int8"): ["int8_activations"],
}


def list_rewrites() -> dict[str, str]:
    """Returns each rewrite's name, with the code that it matches, its conditions and its gain.

    Examples:
        >>> only_one = {name: name == "fused_loss" for name in js.list_rewrites()}
        >>> cast = js.autocast(jnp.matmul, "mixed_bfloat16", rewrites=only_one)
    """
    return {name: inspect.getdoc(entry.home) or "" for name, entry in REWRITES.items()}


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
