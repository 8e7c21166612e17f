"""Draws the pictures of docs/internals/performance.md from the results of throughput.py.

usage: python benchmarks/charts.py results.json docs/internals
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tilewright.tasks.chunkio.meter import SECTIONS

LABELS = {
    "zstd": "zstd, 128³",
    "zstd-planes": "zstd, whole planes",
    "shards": "zstd in shards",
    "checksum": "zstd with its checksum",
    "crc32c": "zstd with crc32c",
    "nuclei": "zstd, real nuclei",
    "uint8": "zstd, 8 bits",
    "thin": "zstd, 4 x 256²",
    "odd": "zstd, 64 x 100 x 301",
    "sigma-1": "zstd, sigma 1",
    "sigma-5": "zstd, sigma 5",
    "raster": "zstd, 2-D raster",
    "bitshuffle": "Blosc-zstd, bit shuffle",
    "blosc": "Blosc-LZ4, 128³",
    "blosc-planes": "Blosc-LZ4, planes",
    "small": "Blosc-LZ4, 32³",
    "climate": "Blosc-LZ4, climate cube",
    "gzip": "gzip",
    "none": "uncompressed",
    "task": "zstd, a cupyx task",
    "median": "zstd, median 5",
}
PHASES = [phase for section in SECTIONS for phase in section]


def races(results: dict[str, Any]) -> Figure:
    rows = [name for name in LABELS if name in results]
    figure = Figure((7, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    own = [results[name]["ours"] for name in rows]
    fastest_peer = [results[name]["ours"] / results[name]["ratio"] for name in rows]
    for shift, rates, label, colour in (
        (-0.2, own, "Tilewright", "C0"),
        (0.2, fastest_peer, "The fastest peer", "0.6"),
    ):
        bars = axes.barh([row + shift for row in range(len(rows))], rates, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3)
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
    rows, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    results = {row.partition(":")[0]: figures for row, figures in rows.items()}  # A row may name its peers.
    races(results).savefig(folder / "throughput.png")
    timeline(results).savefig(folder / "timeline.png")


if __name__ == "__main__":
    main()
