"""Draws the pictures of docs/performance.md from the results of throughput.py.

usage: python benchmarks/charts.py results.json docs
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tilewright.tasks.chunkio.meter import SECTIONS

LABELS = {
    "none": "uncompressed",
    "blosc": "Blosc-LZ4",
    "zstd": "zstd",
    "shards": "zstd in shards",
    "raster": "2-D raster",
    "task": "a cupyx task",
    "median": "median 5",
}
PHASES = [phase for section in SECTIONS for phase in section]


def races(results: dict[str, Any]) -> Figure:
    rows = [name for name in LABELS if name in results]
    figure = Figure((7, 1 + 0.65 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, rates, label, colour in (
        (-0.28, results.get("halves", {}), "Tilewright, two workers", "C9"),
        (0, {name: results[name]["ours"] for name in rows}, "Tilewright", "C0"),
        (0.28, {name: results[name]["dask"] for name in rows}, "Dask + CuPy", "0.6"),
    ):
        bars = axes.barh([rows.index(name) + shift for name in rates], rates.values(), 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
    if "copy" in results:
        axes.axvline(results["copy"]["copy"], color="0.3", linestyle=":", label="plain copy")
    axes.set_yticks(range(len(rows)), [LABELS[name] for name in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="GB/s of uncompressed source", title=results["card"])
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def timeline(results: dict[str, Any]) -> Figure:
    spans = results["timeline"]["spans"]
    lanes = list(dict.fromkeys(span[1] for span in sorted(spans, key=lambda s: (PHASES.index(s[0]), s[1]))))
    figure = Figure((9, 3.2), layout="constrained")
    axes = figure.subplots()
    for phase in PHASES:
        rows = [(lanes.index(lane), end - start, start) for name, lane, start, end in spans if name == phase]
        places, widths, starts = zip(*rows, strict=True)
        axes.barh(places, widths, left=starts, label=phase, edgecolor="white", linewidth=0.4)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.invert_yaxis()
    axes.set(xlabel="seconds")
    figure.legend(loc="outside lower center", ncols=len(PHASES), frameon=False)
    return figure


def main() -> None:
    results, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    races(results).savefig(folder / "throughput.png")
    timeline(results).savefig(folder / "timeline.png")


if __name__ == "__main__":
    main()
