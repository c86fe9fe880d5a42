"""Draws the README's chart from the JSON file of `plans.py workloads --json FILE`."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

TITLES = {
    "gpt2": "GPT-2",
    "llama_1b": "Llama 3.2 1B",
    "llama_8b_layers": "Llama 8B, 4 layers",
    "vit_b": "ViT-B/16",
    "resnet_50": "ResNet-50",
    "gpt2_data": "GPT-2, 8 cards",
    "llama_fsdp": "Llama, FSDP",
    "dpo": "Llama, DPO",
    "soft_cap": "Soft cap",
    "experts": "Mixture of experts",
}
COLOURS = {"mixed_bfloat16": "#1f5fa8", "mixed_float8": "#e08a1e"}


def draw(rows: list[dict]) -> Figure:
    """Returns bars of each workload's time and memory, as ratios to the expert's."""
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    rows = [row for row in rows if row["workload"] in TITLES]
    names = list(dict.fromkeys(row["workload"] for row in rows))
    panels = {"time ratio": "Estimated time", "temp ratio": "Temporary memory"}
    for axes, column in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for offset, policy in zip((-0.2, 0.2), COLOURS, strict=True):
            own = [row for row in rows if row["way"] == policy]
            places = [names.index(row["workload"]) + offset for row in own]
            values = [row[column] for row in own]
            bars = axes.barh(places, values, 0.38, color=COLOURS[policy], label=policy)
            axes.bar_label(bars, fmt="%.2f", padding=-26, color="white", fontsize=9)
        axes.axvline(1, color="black", linestyle="--", linewidth=1, zorder=0, label="cast by hand")
        axes.set(title=panels[column], xlim=(0, 1.3))
        axes.set_yticks(range(len(names)), [TITLES[name] for name in names])
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path, help="such as docs/workloads.svg")
    flags = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = draw(json.loads(flags.json.read_text("utf-8"))["rows"])
        figure.savefig(flags.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
