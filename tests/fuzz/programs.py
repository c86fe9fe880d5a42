"""The strategy that draws a whole program: a model, a loss, disturbances, and how to run it."""

from hypothesis import strategies as st

from tests.fuzz import disturbances, layers, losses
from tests.fuzz.source import Program

EIGHT_BITS = ["p=f32,c=bf16,fp8=tensor:0"]  # With no `min_dim`, since these layers are small.
POLICIES = ["mixed_bfloat16"] * 9 + ["mixed_float16"] * 2 + EIGHT_BITS
# See `derivatives.py`.
ON_DEVICES = ["shard_map", "mesh", "fsdp", "tensor"]
DERIVATIVES = ["grad"] * 6 + ["grad of jit", "grad of aux", "vmap", "hvp", *ON_DEVICES]


@st.composite
def programs(draw):
    g = Program(draw)
    rows = g.choose(2, 4, 3)
    _model(g, rows)
    _settings(g, rows)
    for _ in range(g.choose(0, 1, 1, 2, 3)):
        disturbances.disturb_value(g)
    for _ in range(g.choose(0, 0, 1, 3)):
        disturbances.reorder(g)
    calls = list(disturbances.CALLS)
    if g.settings["derivative"] != "hvp":
        calls += disturbances.CUSTOM_RULES
    if g.settings["derivative"] not in ON_DEVICES and g.sometimes(8):
        disturbances.move_into_call(g, "in_shard_map", rows)
    for _ in range(g.choose(0, 1, 1, 2)):
        disturbances.move_into_call(g, g.choose(*calls), rows)
    return str(g)


def _model(g, rows):
    every = [layers.mlp, layers.attention, layers.scanned_layers]
    kind = g.choose("head", "head", "layer", "layer", "long attention", "two layers", "convnet")
    if kind == "convnet":
        x, sizes = layers.convnet(g, rows)
    else:
        lengths = [131, 260] if kind == "long attention" else [16, 17, 24, 64]
        sizes = layers.Sizes(rows, g.choose(*lengths), g.choose(16, 16, 9))
        x = layers.embedding(g, sizes)
        if kind == "long attention":
            x = layers.attention(g, x, sizes)
            g.options["attention"] = g.choose("blockwise", "blockwise", "auto")
        for _ in range({"layer": 1, "two layers": 2}.get(kind, 0)):
            x = g.choose(*every)(g, x, sizes)
    is_classifier = kind == "head" or g.sometimes(3)
    (losses.classification if is_classifier else losses.regression)(g, x, sizes)
    if is_classifier and g.sometimes(4):
        g.options["logits"] = "blockwise"


def _settings(g, rows):
    policy, derivative = g.choose(*POLICIES), g.choose(*DERIVATIVES)
    is_8_bit = policy in EIGHT_BITS
    if (rows % 2 and derivative in ON_DEVICES) or (is_8_bit and derivative == "hvp"):
        derivative = "grad"
    g.settings = {"policy": policy, "derivative": derivative, "gpu": not g.sometimes(4)}
    if not g.sometimes(4):  # As in a train step.
        g.options["widen_params"] = True
        if g.sometimes(6):
            g.settings["stored"] = "bfloat16"
        if g.sometimes():
            g.settings["short_of_memory"] = True
    if g.sometimes(10):
        g.options["recompute"] = True
    if derivative != "hvp" and g.sometimes(14):
        g.options["saved_activations"] = "int8"
