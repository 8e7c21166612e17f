"""The part of a report that is about one array."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from tilewright._report import figures
from tilewright._report.markup import Html, clipped, joined, note, tag
from tilewright._report.slice_pairs import open_result, pairs
from tilewright._terminal.chunk_map import axis_labels, chunk_map, failed_boxes
from tilewright.cluster.driver.summary import PHASES
from tilewright.cluster.engine.history import history_of
from tilewright.core.formatting import format_bytes, format_devices, format_rate, format_shape, format_some
from tilewright.core.result import Counts, OutputResult, TileFailure, by_error, summed, tile_of
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.job_identity import without_hashes
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import ThroughputHistory
from tilewright.storage.conventions.attributes import ATTRIBUTE
from tilewright.storage.locations import store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.chunkio.meter import bottleneck
from tilewright.tasks.compute.computation import SOURCE

_MAP = 8, 78, 78  # Panels, rows and columns.
_ERRORS, _TILES = 10, 12


def badge(state: str) -> Html:
    return tag("span", state, class_=f"state {state}")


def spell_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def section(output: OutputResult, title: str, *, alone: bool) -> Html:
    store = store_at(output.path)
    parts = [tag("h2", tag("span", title), badge(output.state))]
    if (record := read_record(store)) is None:
        return joined([*parts, note("No run has begun this array yet.")])
    holder = lease.holder(store)
    history = history_of(holder, record.job_id)
    layouts = [recorded_target(stage).layout for stage in record.stages]
    noun = recorded_target(record.main or record.stages[0]).layout.noun
    parts.append(_headline(summed(output.stages), noun, history))
    if output.error:
        parts.append(tag("p", clipped(output.error, 2000), class_="error"))
    maps, pictures = [], note("The array is empty." if record.main else "The result is a table.")
    for number, (stage, layout) in enumerate(zip(record.stages, layouts, strict=True)):
        if layout.total:
            ledger, labels = Ledger(store, record.job_id, number, layout.grid), axis_labels(store, len(layout.shape))
            done, failed = ledger.recorded(), failed_boxes(output.failures, stage["name"], layout)
            outside = ledger.omissions()[OUTSIDE]
            chart = chunk_map(done.reshape(layout.grid), outside.reshape(layout.grid), failed, _MAP)
            maps.append(tag("h3", f"{layout.noun.capitalize()}s" + f" of {stage['name']}" * (len(layouts) > 1)))
            maps.append(figures.map_figure(chart, layout, labels))
            if stage is record.main:
                pictures = joined(pairs(record, ledger, layout, done, outside, failed, labels, alone=alone))
    parts += [tag("h3", "Source and result"), pictures, *maps, _speed(history), *_failures(output.failures)]
    rows = _facts(store, record, output, holder.status.devices if holder else [], history)
    facts = tag("dl", *(joined([tag("dt", name), tag("dd", clipped(text, 4000))]) for name, text in rows))
    return joined([*parts, tag("h3", "Job"), facts])


def _headline(counts: Counts, noun: str, history: ThroughputHistory | None) -> Html:
    percent = 100 * counts.done // counts.total if counts.total else 100
    cards = [(f"{percent}%", f"{counts.done:,} of {counts.total:,} {noun}s done")]
    if counts.failed:
        cards.append((f"{counts.failed:,}", f"{noun}{'s' * (counts.failed > 1)} failed"))
    if history:
        seconds, size = history["points"][-1]
        cards.append((format_rate(size / seconds), f"{format_bytes(size)} in {figures.spell_seconds(seconds)} of work"))
        if slowest := bottleneck(history["busy"]):
            cards.append((slowest, "is the bottleneck"))
    return tag("div", *(tag("div", tag("b", figure), tag("span", words)) for figure, words in cards), class_="cards")


def _speed(history: ThroughputHistory | None) -> Html:
    if not history:
        return joined([tag("h3", "Throughput"), note("No run has recorded any yet.")])
    halves = [tag("div", tag("h3", "Throughput"), figures.throughput_figure(history))]
    if slowest := bottleneck(history["busy"]):
        halves.append(tag("div", tag("h3", f"Bottleneck: {PHASES[slowest]}"), figures.phases_figure(history["busy"])))
    return tag("div", *halves, class_="halves")


def _failures(failures: Sequence[TileFailure]) -> Iterator[Html]:
    if alike := by_error(failures):
        yield tag("h3", "Failed tiles")
    for number, group in enumerate(alike[:_ERRORS]):
        tiles = format_some([str(tile_of(each)) for each in group], len(group), _TILES)
        trace = [tag("pre", group[0].traceback)] if group[0].traceback else []
        yield tag("details", tag("summary", group[0].error), note(tiles), *trace, **({} if number else {"open": ""}))
    if len(alike) > _ERRORS:
        yield note(f"And {len(alike) - _ERRORS:,} other errors, which “tilewright status --json” lists.")


def _facts(
    store: Store, record: JobRecord, output: OutputResult, devices: list[str], history: ThroughputHistory | None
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
        for name, step in without_hashes(record.identity["steps"]).items()
    )
    yield "Steps", "\n".join(steps)
    if record.code_changes:
        yield "Several versions", "\n".join(record.code_changes)
    if region := record.identity.get("region"):
        yield "Region", region
    if devices:
        yield "Devices", format_devices(devices)
    if history:
        yield "Runs began", ", ".join(spell_time(run["began"]) for run in history["runs"])
    if output.command:
        yield "Command" if output.state in ("complete", "running") else "Resume with", output.command
    if record.main and not isinstance(opened := open_result(store, Layout.described(record.main["layout"])), str):
        attributes = [f"{key}: {_spelled(value)}" for key, value in opened[1].attributes.items() if key != ATTRIBUTE]
        yield "Attributes", "\n".join(attributes) or "none"


def _spelled(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, int | float) for each in value):
        return format_shape(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _storage(facts: Mapping[str, Any]) -> str:
    layout = Layout.described(dict(facts))
    size = format_bytes(math.prod(layout.shape) * layout.dtype.itemsize)
    shards = f" in shards of {format_shape(layout.shards)}" if layout.shards else ""
    return f"\n{format_shape(facts['shape']) or 'one'} {layout.dtype}, {size}, chunks of {format_shape(layout.chunks)}{shards}"
