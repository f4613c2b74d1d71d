"""Draws the speeds of `benchmarks.inference`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.inference import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure((9, 0.42 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for shift, label, field, colour in ((-0.2, "Batch", "batch", "#1f6fb2"), (0.2, "One row", "one_row", "#e8963a")):
        places, speeds = zip(*((n + shift, s) for n, row in enumerate(rows) if (s := getattr(row, field))), strict=True)
        axes.barh(places, [speed - 1 for speed in speeds], 0.38, left=1, color=colour, label=label)
        for place, speed in zip(places, speeds, strict=True):
            axes.text(max(speed, 1) * 1.06, place, f"{speed:.{int(speed < 10)}f}x", va="center", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed as a multiple of onnxruntime's, one thread", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
