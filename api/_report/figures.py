"""Draws a report's slices, map, throughput and phases."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright._report.markup import Html, joined, note, tag
from tilewright._report.png import png
from tilewright._report.slices import FAILED, NO_DATA, NOT_SELECTED, TO_DO, UNREADABLE, VALUE, Slice
from tilewright._terminal.chunk_map import ChunkMap
from tilewright.core.formatting import format_rate
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.run_status import ThroughputHistory
from tilewright.tasks.chunkio.meter import SECTIONS, bottleneck

Range = tuple[float, float]

_KINDS = {
    NO_DATA: ("no data, NaN or infinite", "8a6fbf"),
    TO_DO: ("to do", "c9d6e6"),
    FAILED: ("failed", "e0452f"),
    UNREADABLE: ("unreadable", "f0b429"),
    NOT_SELECTED: ("not selected", "efe9dc"),
}
_WHITE = 255 - len(_KINDS)  # A slice's palette is greys up to this place, then the kinds.
_GREYS = np.linspace(0, 255, _WHITE + 1).round().astype(np.uint8).repeat(3).tobytes()
_SLICE_PALETTE = _GREYS + bytes.fromhex("".join(colour for _, colour in _KINDS.values()))
_LEVELS = (_KINDS[TO_DO][1], "9cc9cf", "6bb3b5", "3d9896", "0f766e", _KINDS[NOT_SELECTED][1], _KINDS[FAILED][1])
_BINS = 60
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 520, 200, 76, 20, 24


def _image(pixels: NDArray[Any], palette: bytes, **attributes: object) -> Html:
    data = base64.b64encode(png(pixels.astype(np.uint8), palette)).decode()
    return tag("img", src=f"data:image/png;base64,{data}", **attributes)


def _key(entries: Sequence[tuple[str, str]]) -> Html:
    swatches = (tag("span", tag("i", style=f"background:#{colour}"), text) for text, colour in entries)
    return tag("p", *swatches, class_="key") if entries else Html()


def _range(part: Slice) -> Range | None:
    """Outliers are left out, unless they are all that there is to see."""
    values = part.values[part.kinds == VALUE]
    if not values.size:
        return None
    low, high = np.percentile(values, (0.5, 99.5), method="nearest").tolist()
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _shared(ranges: Sequence[Range | None]) -> Range | None:
    """One range for all, so that they can be compared, if none would lose most of its contrast."""
    known = [each for each in ranges if each]
    if len(known) < 2:
        return None
    low, high = min(a for a, _ in known), max(b for _, b in known)
    return (low, high) if all(b - a >= (high - low) / 3 for a, b in known) else None


def _aspect(parts: Iterable[Slice]) -> float:
    """One for all, since they show the same place: that of the first that is a plane."""
    planes = (shape for part in parts if len(shape := part.values.squeeze().shape) == 2)
    height, width = next(planes, (1, 10))
    # A thin slice is stretched, and a tall one squeezed, so that there is something to see on one screen.
    return min(max(width / height, 0.75), 10)


def _picture(name: str, part: Slice, limits: Range | None, aspect: float) -> Html:
    low, high = limits or (0, 0)
    with np.errstate(all="ignore"):  # Halves, since the range of float64 itself overflows.
        shares = (
            (part.values / 2 - low / 2) / (high / 2 - low / 2) if low < high else np.full(part.values.shape, low > 0)
        )
    greys = np.rint(np.nan_to_num(shares.astype(float)).clip(0, 1) * _WHITE)
    pixels = np.atleast_2d(np.where(part.kinds == VALUE, greys, _WHITE + part.kinds).squeeze())
    scale = f"black {low:.6g}, white {high:.6g}" if low < high else f"every value is {low:.6g}"
    return tag(
        "figure",
        tag("figcaption", tag("b", name), tag("span", scale if limits else "no values here")),
        _image(pixels, _SLICE_PALETTE, alt=f"{name} slice", style=f"aspect-ratio:{aspect:.4f}"),
    )


def slices_figure(sides: Mapping[str, Slice | str], caption: str) -> Html:
    """A side that is a string says why there is no picture."""
    parts = {name: side for name, side in sides.items() if isinstance(side, Slice)}
    ranges = {name: _range(part) for name, part in parts.items()}
    shared, aspect = _shared(list(ranges.values())), _aspect(parts.values())
    figures = (
        _picture(name, side, shared or ranges[name], aspect)
        if isinstance(side, Slice)
        else tag("figure", tag("figcaption", tag("b", name)), tag("p", side, class_="absent"))
        for name, side in sides.items()
    )
    seen = [entry for kind, entry in _KINDS.items() if any((part.kinds == kind).any() for part in parts.values())]
    return joined([tag("div", *figures, class_="pair"), _key(seen), note(caption)])


def map_figure(chart: ChunkMap, layout: Layout, labels: Sequence[str]) -> Html:
    cells = np.where(chart.failed, len(_LEVELS) - 1, chart.levels)
    count, rows, columns = cells.shape
    across = count if count <= 4 else -(-count // 2) if count <= 8 else 4
    # In whole pixels, so that the lines between cells are even.
    size = max(min((1000 // across - 12) // columns, (320 if count <= 4 else 240) // rows, 28), 2)
    panels = []
    for number, panel in enumerate(cells):
        pixels = panel.repeat(size, 0).repeat(size, 1)
        if size > 4:
            pixels[size - 1 :: size] = pixels[:, size - 1 :: size] = len(_LEVELS)
        title = ""
        if (axis := chart.axes[0]) is not None:
            start, stop = chart.edges[0][number : number + 2] * layout.objects[axis]
            title = f"{labels[axis]} {start}:{min(stop, layout.shape[axis])}"
        alt = f"{chart.done[number].sum():,} of {chart.total[number].sum():,} {layout.noun}s done"
        image = _image(pixels, bytes.fromhex("".join(_LEVELS) + "ffffff"), alt=alt, title=alt)
        panels.append(tag("figure", image, tag("figcaption", title)))
    partly = [("partly done", _LEVELS[2])] * int(chart.total.max() > 1)
    outside = [_KINDS[NOT_SELECTED]] * int(chart.total.min() == 0)
    key = _key([("done", _LEVELS[4]), *partly, _KINDS[TO_DO], _KINDS[FAILED], *outside])
    return joined([tag("div", *panels, class_="map"), key, note(chart.caption(labels, layout.noun) + ".")])


def spell_seconds(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.3g} {unit}" if seconds / size < 999 else f"{seconds / size:,.0f} {unit}"


def throughput_figure(history: ThroughputHistory) -> Html:
    seconds, totals = np.array(history["points"], float).T
    edges = np.linspace(0, seconds[-1], min(max(len(seconds) // 2, 1), _BINS) + 1)
    rates = np.diff(np.interp(edges, seconds, totals)) / np.diff(edges)
    unit = 10 ** math.floor(math.log10(max(rates.max(), 1)))
    top, floor = 2 * unit * math.ceil(max(rates.max(), 1) / unit / 2), _HEIGHT - _BOTTOM

    def x(at: float) -> float:
        return round(float(_LEFT + at / seconds[-1] * (_WIDTH - _LEFT - 2)), 1)

    def y(rate: float) -> float:
        return round(float(floor - rate / top * (floor - _TOP)), 1)

    marks = []
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        rate, at = share * top, share * seconds[-1]
        marks += [
            tag("path", d=f"M{_LEFT} {y(rate)}H{_WIDTH}", class_="rule"),
            tag("text", format_rate(rate) if rate else "0", x=_LEFT - 8, y=y(rate) + 4, text_anchor="end"),
            tag("text", spell_seconds(at), x=x(at), y=_HEIGHT - 6, text_anchor=anchor),
        ]
    steps = "".join(f"V{y(rate)}H{x(end)}" for rate, end in zip(rates, edges[1:], strict=True))
    marks.append(tag("path", d=f"M{_LEFT} {floor}{steps}V{floor}", class_="area"))
    resumed = [run["at"] for run in history["runs"] if run["at"]]
    marks += [tag("path", d=f"M{x(at)} {_TOP - 8}V{floor}", class_="resumed") for at in resumed]
    words = "Uncompressed source, over the time that workers were up."
    chart = tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Throughput over time")
    return joined([chart, note(words + " A dashed line is where a run resumed." * bool(resumed))])


def phases_figure(busy: Mapping[str, float]) -> Html:
    """A bar for each section of the pipeline. They work at once, so the longest sets the pace."""
    longest, slowest = max(sum(busy[phase] for phase in section) for section in SECTIONS), bottleneck(busy)
    rows = []
    for section in SECTIONS:
        bars = (
            tag("i", style=f"width:{busy[phase] / longest:.1%}", class_="slowest" if phase == slowest else "")
            for phase in section
        )
        times = " + ".join(spell_seconds(round(busy[phase], 3)) for phase in section)
        rows += [tag("span", " + ".join(section)), tag("div", *bars), tag("span", times, class_="note")]
    words = "Busy time in the last run that computed, summed over workers. The rows overlap: the longest sets the pace."
    return joined([tag("div", *rows, class_="phases"), note(words)])
