"""Reads the groups of a benchmark's JSON file, and draws their speed-ups."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

TITLES = {
    "lstm": "LSTM",
    "lstm_large": "LSTM, large batches",
    "gru": "GRU",
    "rnn": "RNN",
    "rnn_relu": "ReLU RNN",
    "scan": "Your own cell",
    "ctc": "CTC",
    "linear_ctc": "CTC",
    "transducer": "Transducer",
    "decoding": "Decoding",
    "reduce": "Reductions",
    "depthwise_conv": "Depthwise convolution",
    "max_pool": "Max pooling",
    "ocr": "Line recogniser",
    "models": "Converted models",
}


@dataclass(frozen=True)
class Group:
    family: str
    name: str
    hardware: str
    speedup: float  # the geometric mean
    cases: list[float]


def read_groups(file: Path) -> list[Group]:
    results = json.loads(file.read_text(encoding="utf-8"))
    return [
        Group(
            results["family"].removesuffix("_cpu"),
            group["group"],
            results["hardware"],
            group["speedup"],
            [r["peer"] / r["ours"] for r in results["rows"] if r["group"] == group["group"]],
        )
        for group in results["groups"]
    ]


def draw(groups: Sequence[Group], path: Path) -> None:
    """A bar for each group's geometric mean, and a dot for each of its cases."""
    figure = Figure(figsize=(9, 1.1 + 0.36 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for place, group in enumerate(groups):
        axes.barh(place, group.speedup - 1, left=1, height=0.66, color="#8fc1e3")
        axes.plot(group.cases, [place] * len(group.cases), ".", color="#17405c", markersize=5)
    names = [f"{TITLES.get(group.family, group.family)}: {group.name}" for group in groups]
    axes.set_yticks(range(len(groups)), names)
    means = axes.secondary_yaxis("right")
    means.set_yticks(range(len(groups)), [f"{g.speedup:.1f}×" for g in groups], fontweight="bold")
    for side in (axes, means):
        side.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("Bars are geometric means; dots are single shapes")
    hardware = ", ".join(dict.fromkeys(group.hardware for group in groups))
    figure.suptitle(f"Speed-up over stock PyTorch on {hardware}")
    with rc_context({"svg.hashsalt": "seqfuse"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
