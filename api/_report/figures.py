"""Draws a report's figures: slices, chunk maps, the throughput and the time in each phase."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright._report.markup import Html, join_html, note, tag
from tilewright._report.png import encode_png
from tilewright._report.slice_pictures import KIND_SWATCHES, Contrast, Swatch, grey_picture, label_picture, own_contrast
from tilewright._report.slices import FAILED, NOT_SELECTED, TO_DO, Slice
from tilewright._report.times import format_duration
from tilewright._terminal.chunk_map import ChunkMap
from tilewright.core.formatting import format_rate
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.run_status import ThroughputHistory
from tilewright.tasks.chunkio.meter import SECTIONS, bottleneck

_PARTLY_DONE_SWATCH = Swatch("partly done", "6bb3b5")
_DONE_SWATCH = Swatch("done", "0f766e")
# A map's palette has a colour for each of `ChunkMap.levels`, then one for failed cells and one for the grid lines.
_MAP_COLOURS = (
    KIND_SWATCHES[TO_DO].colour,
    "9cc9cf",
    _PARTLY_DONE_SWATCH.colour,
    "3d9896",
    _DONE_SWATCH.colour,
    KIND_SWATCHES[NOT_SELECTED].colour,
    KIND_SWATCHES[FAILED].colour,
    "ffffff",
)
_MAP_FAILED = len(_MAP_COLOURS) - 2
_MAP_GRID_LINE = len(_MAP_COLOURS) - 1
_MAP_PALETTE = bytes.fromhex("".join(_MAP_COLOURS))

_MAX_THROUGHPUT_BINS = 60
# The throughput chart's size, and the edges of its plot area, in SVG units.
_CHART_WIDTH, _CHART_HEIGHT = 520, 200
_PLOT_LEFT, _PLOT_TOP, _PLOT_BOTTOM = 92, 20, 176


def slices_figure(sides: Mapping[str, Slice | str], caption: str, backdrop: Slice | None = None) -> Html:
    """Slices of one place side by side, each under its name. A side that is a string says why it has no picture.

    Labels are drawn over `backdrop`, which has their shape.
    """
    slices = {name: side for name, side in sides.items() if isinstance(side, Slice)}
    contrasts = {name: own_contrast(side) for name, side in slices.items() if side.labels is None}
    shared_contrast = _shared_contrast(contrasts.values())
    aspect_ratio = _aspect_ratio(slices.values())
    pictures = []
    for name, side in sides.items():
        if isinstance(side, Slice):
            if side.labels is None:
                picture = grey_picture(side, shared_contrast or contrasts[name])
            else:
                picture = label_picture(side.labels, side.kinds, backdrop, next(iter(contrasts.values()), None))
                picture = picture._replace(scale=picture.scale + (" here, over the source" if backdrop else " here"))
            style = f"aspect-ratio:{aspect_ratio:.4f}"
            image = _inline_image(picture.pixels, picture.palette, alt=f"{name} slice", style=style)
            pictures.append(tag("figure", tag("figcaption", tag("b", name), tag("span", picture.scale)), image))
        else:
            pictures.append(tag("figure", tag("figcaption", tag("b", name)), tag("p", side, class_="absent")))
    swatches = [
        swatch for kind, swatch in KIND_SWATCHES.items() if any((side.kinds == kind).any() for side in slices.values())
    ]
    return join_html([tag("div", *pictures, class_="pair"), _legend(swatches), note(caption)])


def _shared_contrast(contrasts: Iterable[Contrast | None]) -> Contrast | None:
    """One range for all the slices, so that they can be compared, if none would lose most of its contrast."""
    known = [contrast for contrast in contrasts if contrast]
    if len(known) < 2:
        return None
    low = min(contrast.low for contrast in known)
    high = max(contrast.high for contrast in known)
    if all(contrast.high - contrast.low >= (high - low) / 3 for contrast in known):
        return Contrast(low, high)
    return None


def _aspect_ratio(images: Iterable[Slice]) -> float:
    """One ratio of width to height for all the slices, since they show the same place: that of the first 2-D one."""
    shapes = (image.values.squeeze().shape for image in images)
    height, width = next((shape for shape in shapes if len(shape) == 2), (1, 10))
    # A thin slice is stretched, and a tall one shortened, so that there is something to see on one screen.
    return min(max(width / height, 0.75), 10)


def map_figure(chunk_map: ChunkMap, layout: Layout, labels: Sequence[str]) -> Html:
    """A chunk map, with an image for each of its panels."""
    colours = np.where(chunk_map.failed, _MAP_FAILED, chunk_map.levels)
    cell_side = _map_cell_side(*colours.shape)
    panel_axis = chunk_map.axes[0]
    panels = []
    for number, panel in enumerate(colours):
        pixels = panel.repeat(cell_side, 0).repeat(cell_side, 1)
        if cell_side > 4:
            pixels[cell_side - 1 :: cell_side, :] = _MAP_GRID_LINE
            pixels[:, cell_side - 1 :: cell_side] = _MAP_GRID_LINE
        title = ""
        if panel_axis is not None:
            start, stop = chunk_map.edges[0][number : number + 2] * layout.stored_object_shape[panel_axis]
            title = f"{labels[panel_axis]} {start}:{min(stop, layout.shape[panel_axis])}"
        alt = f"{chunk_map.done[number].sum():,} of {chunk_map.total[number].sum():,} {layout.noun}s done"
        panels.append(tag("figure", _inline_image(pixels, _MAP_PALETTE, alt=alt, title=alt), tag("figcaption", title)))

    swatches = [_DONE_SWATCH]
    if chunk_map.total.max() > 1:
        swatches.append(_PARTLY_DONE_SWATCH)
    swatches += [KIND_SWATCHES[TO_DO], KIND_SWATCHES[FAILED]]
    if chunk_map.total.min() == 0:
        swatches.append(KIND_SWATCHES[NOT_SELECTED])
    caption = note(chunk_map.caption(labels, layout.noun) + ".")
    return join_html([tag("div", *panels, class_="map"), _legend(swatches), caption])


def _map_cell_side(panels: int, rows: int, columns: int) -> int:
    """The side of a map's cell, in whole pixels so that the lines between cells are even. Four panels fit in a row."""
    if panels <= 4:
        panels_across, panel_height = panels, 320
    else:
        panels_across, panel_height = min(math.ceil(panels / 2), 4), 240
    panel_width = 1000 // panels_across - 12  # The page's width, less the style sheet's gap.
    return max(min(panel_width // columns, panel_height // rows, 28), 2)


def throughput_figure(history: ThroughputHistory) -> Html:
    """A step chart of the source bytes processed each second, over all of a job's runs."""
    seconds, total_bytes = np.array(history["points"], float).T
    duration = seconds[-1]
    bins = min(max(len(seconds) // 2, 1), _MAX_THROUGHPUT_BINS)
    edges = np.linspace(0, duration, bins + 1)
    rates = np.diff(np.interp(edges, seconds, total_bytes)) / np.diff(edges)
    # The axis ends at an even multiple of a power of ten, so that its middle is a round number too.
    peak_rate = max(rates.max(), 1)
    power_of_ten = 10 ** math.floor(math.log10(peak_rate))
    top_rate = 2 * power_of_ten * math.ceil(peak_rate / power_of_ten / 2)

    def x(time: float) -> float:
        return round(float(_PLOT_LEFT + time / duration * (_CHART_WIDTH - _PLOT_LEFT - 2)), 1)

    def y(rate: float) -> float:
        return round(float(_PLOT_BOTTOM - rate / top_rate * (_PLOT_BOTTOM - _PLOT_TOP)), 1)

    marks = []
    for fraction, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):  # Three ticks on each axis.
        rate = fraction * top_rate
        time = fraction * duration
        marks += [
            tag("path", d=f"M{_PLOT_LEFT} {y(rate)}H{_CHART_WIDTH}", class_="rule"),
            tag("text", format_rate(rate) if rate else "0", x=_PLOT_LEFT - 8, y=y(rate) + 4, text_anchor="end"),
            tag("text", format_duration(time), x=x(time), y=_CHART_HEIGHT - 6, text_anchor=anchor),
        ]
    outline = "".join(f"V{y(rate)}H{x(end)}" for rate, end in zip(rates, edges[1:], strict=True))
    marks.append(tag("path", d=f"M{_PLOT_LEFT} {_PLOT_BOTTOM}{outline}V{_PLOT_BOTTOM}", class_="area"))
    resumptions = [run["at"] for run in history["runs"] if run["at"]]
    marks += [tag("path", d=f"M{x(time)} {_PLOT_TOP - 8}V{_PLOT_BOTTOM}", class_="resumed") for time in resumptions]
    caption = "Uncompressed source, over the time that workers were up."
    if resumptions:
        caption += " A dashed line is where a run resumed."
    view_box = f"0 0 {_CHART_WIDTH} {_CHART_HEIGHT}"
    chart = tag("svg", *marks, viewBox=view_box, role="img", aria_label="Throughput over time")
    return join_html([chart, note(caption)])


def phases_figure(busy: Mapping[str, float]) -> Html:
    """A bar of busy seconds for each section of the pipeline. They work at once, so the longest sets the pace."""
    longest = max(sum(busy[phase] for phase in section) for section in SECTIONS)
    slowest = bottleneck(busy)
    rows = []
    for section in SECTIONS:
        bars = (
            tag("i", style=f"width:{busy[phase] / longest:.1%}", class_="slowest" if phase == slowest else "")
            for phase in section
        )
        times = " + ".join(format_duration(round(busy[phase], 3)) for phase in section)
        rows += [tag("span", " + ".join(section)), tag("div", *bars), tag("span", times, class_="note")]
    caption = note(
        "Busy time in the last run that computed, summed over workers. The rows overlap: the longest sets the pace."
    )
    return join_html([tag("div", *rows, class_="phases"), caption])


def _inline_image(pixels: NDArray[Any], palette: bytes, **attributes: object) -> Html:
    """An `img` element that holds its own PNG."""
    data = base64.b64encode(encode_png(pixels.astype(np.uint8), palette)).decode()
    return tag("img", src=f"data:image/png;base64,{data}", **attributes)


def _legend(swatches: Sequence[Swatch]) -> Html:
    if not swatches:
        return Html()
    entries = (tag("span", tag("i", style=f"background:#{swatch.colour}"), swatch.label) for swatch in swatches)
    return tag("p", *entries, class_="key")
