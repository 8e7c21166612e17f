"""The part of a report that is about one array."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from tilewright import _report_figures as figures
from tilewright import _report_slices as slices
from tilewright._map import axis_labels, chunk_map, failed_boxes
from tilewright._progress import spell_rate
from tilewright._report_html import Html, clipped, joined, note, tag
from tilewright._result import Counts, OutputResult, TileFailure, summed, tile_of
from tilewright._text import PHASES, spell_devices, spell_some
from tilewright.cluster.history import history_of
from tilewright.storage import lease
from tilewright.storage.audit import Mask
from tilewright.storage.errors import RefusedError, TilewrightError
from tilewright.storage.grid import Box, spell, spell_bytes
from tilewright.storage.layout import Layout
from tilewright.storage.ledger import OUTSIDE, Ledger
from tilewright.storage.meaning import axis_names, axis_types, nodata, spatial_axes
from tilewright.storage.metadata import Metadata, read_metadata
from tilewright.storage.output import ATTRIBUTE, read_record
from tilewright.storage.record import JobRecord
from tilewright.storage.source import Source
from tilewright.storage.store import Store
from tilewright.tasks.computation import SOURCE
from tilewright.tasks.meter import bottleneck

_Readable = tuple[Store, Metadata]

_MAP = 8, 78, 78  # Panels, rows and columns.
_SIDE, _SMALL_SIDE = 768, 256  # Of a slice, alone and among several arrays.
_ERRORS, _TILES = 10, 12


def badge(state: str) -> Html:
    return tag("span", state, class_=f"state {state}")


def spell_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def section(output: OutputResult, title: str, *, alone: bool) -> Html:
    store = Store.at(output.path)
    parts = [tag("h2", tag("span", title), badge(output.state))]
    if (record := read_record(store)) is None:
        return joined([*parts, note("No run has begun this array yet.")])
    holder = lease.holder(store)
    history = history_of(holder, record.job_id)
    layouts = [Layout.described(stage["layout"]) for stage in record.stages]
    noun = Layout.described((record.main or record.stages[0])["layout"]).noun
    parts.append(_headline(summed(output.stages), noun, history))
    if output.error:
        parts.append(tag("p", clipped(output.error, 2000), class_="error"))
    maps, pictures = [], note("The array is empty." if record.main else "The result is a table.")
    for number, (stage, layout) in enumerate(zip(record.stages, layouts, strict=True)):
        if layout.total:
            ledger, labels = Ledger(store, record.job_id, number, layout.total), axis_labels(store, len(layout.shape))
            done, failed = ledger.recorded(), failed_boxes(output.failures, stage["name"], layout)
            outside = ledger.omissions()[OUTSIDE]
            chart = chunk_map(done.reshape(layout.grid), outside.reshape(layout.grid), failed, _MAP)
            maps.append(tag("h3", f"{layout.noun.capitalize()}s" + f" of {stage['name']}" * (len(layouts) > 1)))
            maps.append(figures.map_figure(chart, layout, labels))
            if stage is record.main:
                pictures = joined(_slices(record, ledger, layout, done, outside, failed, labels, alone))
    parts += [tag("h3", "Source and result"), pictures, *maps, _speed(history), *_failures(output.failures)]
    rows = _facts(store, record, output, holder.details.get("devices", []) if holder else [], history)
    facts = tag("dl", *(joined([tag("dt", name), tag("dd", clipped(text, 4000))]) for name, text in rows))
    return joined([*parts, tag("h3", "Job"), facts])


def _headline(counts: Counts, noun: str, history: Mapping[str, Any]) -> Html:
    percent = 100 * counts.done // counts.total if counts.total else 100
    cards = [(f"{percent}%", f"{counts.done:,} of {counts.total:,} {noun}s done")]
    if counts.failed:
        cards.append((f"{counts.failed:,}", f"{noun}{'s' * (counts.failed > 1)} failed"))
    if history:
        seconds, size = history["points"][-1]
        cards.append((spell_rate(size / seconds), f"{spell_bytes(size)} in {figures.spell_seconds(seconds)} of work"))
        if slowest := bottleneck(history["busy"]):
            cards.append((slowest, "is the bottleneck"))
    return tag("div", *(tag("div", tag("b", figure), tag("span", words)) for figure, words in cards), class_="cards")


def _open_source(record: JobRecord, output: Store, layout: Layout) -> _Readable | str:
    """The source, or why it cannot be shown. It may have moved together with the output."""
    if not (place := record.sources.get(SOURCE) or next(iter(record.sources.values()), None)):
        return "This array was received, and has no source here."
    paths, problems = [place["path"]], []
    if not output.remote and "://" not in place["relative"]:
        paths.append(os.path.normpath(os.path.join(output.root, place["relative"])))
    for path in paths:
        try:
            metadata = read_metadata(store := Store.for_reading(path))
            if metadata.layout.shape != layout.shape:
                raise RefusedError(f"{store} has shape {spell(metadata.layout.shape)}, unlike the result.")
            return store, metadata
        except (TilewrightError, OSError) as error:
            problems.append(str(error))
    return f"The source cannot be shown. {problems[0]}"


def _open_result(store: Store, layout: Layout) -> _Readable | str:
    try:
        metadata = read_metadata(store)
    except RefusedError as error:
        return f"The result cannot be shown. {error}"
    same = metadata.layout.reads_like(layout)
    return (store, metadata) if same else "The result cannot be shown: its Zarr metadata is not this job's."


def _slices(
    record: JobRecord,
    ledger: Ledger,
    layout: Layout,
    done: Mask,
    outside: Mask,
    failed: list[Box],
    labels: list[str],
    alone: bool,
) -> Iterator[Html]:
    sides = {"Source": _open_source(record, ledger.store, layout), "Result": _open_result(ledger.store, layout)}
    opened = {name: side for name, side in sides.items() if not isinstance(side, str)}
    spatial = (True,) * len(layout.shape)
    if first := next(iter(opened.values()), None):
        spatial = spatial_axes(axis_types(first[0], axis_names(*first)))
    at = slices.focus(ledger, layout, done & ~outside)
    layouts = [layout, *(metadata.layout for _, metadata in opened.values())]
    for axes in slices.planes(layout.shape, spatial)[: None if alone else 1]:
        box = slices.window(at, axes, _SIDE if alone else _SMALL_SIDE, layouts)
        kinds = {"Result": slices.progress(box, layout, done, outside, failed)}
        read = {
            name: slices.read_slice(Source(store, metadata.layout), box, nodata(metadata), kinds.get(name))
            for name, (store, metadata) in opened.items()
        }
        shown = {name: side if isinstance(side, str) else read[name] for name, side in sides.items()}
        chunks = sum(part.chunks for part in read.values())
        caption = f"{_whereabouts(box, layout, labels)} Stored values, from {chunks:,} chunk{'s' * (chunks != 1)}."
        complex_ = any(each.dtype.kind == "c" for each in layouts)
        yield figures.slices_figure(shown, caption + " Complex numbers show as their magnitude." * complex_)


def _whereabouts(box: Box, layout: Layout, labels: Sequence[str]) -> str:
    if layout.scalar:
        return "The array's one value."
    index = ", ".join(str(a) if b - a == 1 else f"{a}:{b}" for a, b in zip(box.start, box.stop, strict=True))
    long = [label for label, n in zip(labels, box.shape, strict=True) if n > 1]
    ways = ", ".join(f"{label} {way}" for label, way in zip(long, ("down", "across")[2 - len(long) :], strict=True))
    return f"[{index}] of {spell(layout.shape)}{': ' * bool(ways)}{ways}."


def _speed(history: Mapping[str, Any]) -> Html:
    if not history:
        return joined([tag("h3", "Throughput"), note("No run has recorded any yet.")])
    halves = [tag("div", tag("h3", "Throughput"), figures.throughput_figure(history))]
    if slowest := bottleneck(history["busy"]):
        halves.append(tag("div", tag("h3", f"Bottleneck: {PHASES[slowest]}"), figures.phases_figure(history["busy"])))
    return tag("div", *halves, class_="halves")


def _failures(failures: Sequence[TileFailure]) -> Iterator[Html]:
    """Tiles with the same error go together."""
    alike: dict[str, list[TileFailure]] = defaultdict(list)
    for failure in failures:
        alike[failure.error].append(failure)
    if alike:
        yield tag("h3", "Failed tiles")
    for number, (error, group) in enumerate(list(alike.items())[:_ERRORS]):
        tiles = spell_some([str(tile_of(each)) for each in group], len(group), _TILES)
        trace = [tag("pre", group[0].traceback)] if group[0].traceback else []
        yield tag("details", tag("summary", error), note(tiles), *trace, **({} if number else {"open": ""}))
    if len(alike) > _ERRORS:
        yield note(f"And {len(alike) - _ERRORS:,} other errors, which “tilewright status --json” lists.")


def _facts(
    store: Store, record: JobRecord, output: OutputResult, devices: list[str], history: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    for name, place in record.sources.items():
        stored = record.identity.get("inputs", {}).get(name)
        yield (
            {SOURCE: "Source", "--mask": "Mask"}.get(name, f"Input {name}"),
            place["path"] + (_storage(stored) if stored else ""),
        )
    yield "Output", store.root + (_storage(record.main["layout"]) if record.main else "")
    steps = (
        " ".join([name.partition(" ")[0], *(f"{key}={_spelled(value)}" for key, value in step["parameters"].items())])
        for name, step in record.identity.get("steps", {}).items()
    )
    yield "Steps", "\n".join(steps)
    if region := record.identity.get("region"):
        yield "Region", region
    if devices:
        yield "Devices", spell_devices(devices)
    if history:
        yield "Runs began", ", ".join(spell_time(run["began"]) for run in history["runs"])
    if output.command:
        yield "Command" if output.state in ("complete", "running") else "Resume with", output.command
    if record.main and not isinstance(opened := _open_result(store, Layout.described(record.main["layout"])), str):
        attributes = [f"{key}: {_spelled(value)}" for key, value in opened[1].attributes.items() if key != ATTRIBUTE]
        yield "Attributes", "\n".join(attributes) or "none"


def _spelled(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, int | float) for each in value):
        return spell(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _storage(facts: Mapping[str, Any]) -> str:
    layout = Layout.described(dict(facts))
    size = spell_bytes(math.prod(layout.shape) * layout.dtype.itemsize)
    shards = f" in shards of {spell(layout.shards)}" if layout.shards else ""
    return f"\n{spell(facts['shape']) or 'one'} {layout.dtype}, {size}, chunks of {spell(layout.chunks)}{shards}"
