"""Draws the headline ratios."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .report import Result, geometric_ratio

HEADLINES = {
    "training step": "A model's training step",
    "MiniLM": "MiniLM embeddings",
    "attention, short": "Attention, short items",
    "attention, long": "Attention, long items",
    "softmax": "softmax",
    "sum": "sum",
    "sort": "sort",
    "nested_tensor": "Building a batch",
    "to_padded": "to_padded",
    "build and pad images": "Building and padding images",
    "pack, unsorted": "Packing for an RNN",
    "cat": "cat",
    "sparse_mul": "sparse_mul",
}


def draw(results: list[Result], path: Path) -> None:
    ratios = {
        label: factor
        for family, label in HEADLINES.items()
        if (factor := geometric_ratio([r for r in results if r["family"] == family and not r["backward"]]))
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="gray", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over that of the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
