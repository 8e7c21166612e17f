"""The part of a report that is about one array."""

from collections.abc import Iterator, Sequence

from tilewright._report import figures
from tilewright._report.advice import remedies
from tilewright._report.job_details import job_details
from tilewright._report.markup import Html, join_html, note, state_badge, tag, truncate, with_options
from tilewright._report.slice_pairs import slice_pairs
from tilewright._report.slices import StageState
from tilewright._report.times import format_duration
from tilewright._report.zoom import selected_box
from tilewright._terminal.chunk_map import MapSize, axis_labels, build_chunk_map, failed_boxes
from tilewright.cluster.driver.summary import PHASES
from tilewright.cluster.engine.history import history_of
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes, format_first_few, format_rate, plural
from tilewright.core.grid import Box
from tilewright.core.result import Counts, OutputResult, TileFailure, failed_tile, group_by_error, total_counts
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.run_status import ThroughputHistory
from tilewright.storage.locations import store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.chunkio.meter import bottleneck

_MAX_MAP_SIZE = MapSize(panels=8, rows=78, columns=78)
_MIN_TELLING_SECONDS = 5.0
_MAX_ERRORS = 10
_MAX_TILES_PER_ERROR = 12


def array_section(output: OutputResult, title: str, zoom: Box | RefusedError | None, *, only_array: bool) -> Html:
    """An array's progress, slices, chunk maps, throughput, failures and job.

    `zoom` is the box of the report's --region, or why that does not suit this array.
    The only array of a report gets more slices, and larger ones.
    """
    store = store_at(output.path)
    parts = [tag("h2", tag("span", title), state_badge(output.state))]
    record = read_record(store)
    if record is None:
        return join_html([*parts, note("No run has begun this array yet.")])
    holder = lease.latest_holder(store)
    history = history_of(holder, record.job_id)
    devices = holder.status.devices if holder else []
    noun = recorded_target(record.main_stage or record.stages[0]).layout.noun

    parts.append(_summary_cards(total_counts(output.stages), noun, history))
    if output.error:
        parts.append(tag("p", with_options(truncate(output.error, 2000)), class_="error"))
    parts += _slices_and_maps(store, record, output.failures, zoom, only_array=only_array)
    parts.append(_performance(history))
    if history and (slowest := bottleneck(history["busy"])):
        parts += _advice(remedies(slowest, record, store, devices), history)
    parts += _failed_tiles(output.failures)
    parts += [tag("h3", "Job"), job_details(store, record, output, devices, history)]
    return join_html(parts)


def _summary_cards(counts: Counts, noun: str, history: ThroughputHistory | None) -> Html:
    """The headline figures, each with a few words under it. `noun` is "chunk" or "shard"."""
    percent = 100 * counts.done // counts.total if counts.total else 100
    cards = [(f"{percent}%", f"{counts.done:,} of {counts.total:,} {noun}s done")]
    if counts.failed:
        cards.append((f"{counts.failed:,}", f"{plural(counts.failed, noun)} failed"))
    if history:
        seconds, size = history["points"][-1]
        cards.append((format_rate(size / seconds), f"{format_bytes(size)} in {format_duration(seconds)} of work"))
        if slowest := bottleneck(history["busy"]):
            cards.append((slowest, "is the bottleneck"))
    return tag("div", *(tag("div", tag("b", figure), tag("span", words)) for figure, words in cards), class_="cards")


def _slices_and_maps(
    store: Store,
    record: JobRecord,
    failures: Sequence[TileFailure],
    zoom: Box | RefusedError | None,
    *,
    only_array: bool,
) -> list[Html]:
    """The slices of the main stage's result and of its source, then the chunk map of every stage.

    Of several stages, those that are finished are folded away.
    """
    pictures = note("The array is empty." if record.main_stage else "The result is a table.")
    maps: list[Html] = []
    finished_maps: list[Html] = []
    for number, stage in enumerate(record.stages):
        layout = recorded_target(stage).layout
        if not layout.total:
            continue
        ledger = Ledger(store, record.job_id, number, layout.grid)
        labels = axis_labels(store, record, number)
        done = ledger.recorded()
        outside = ledger.omissions()[OUTSIDE]
        failed = failed_boxes(failures, stage["name"], layout)
        chunk_map = build_chunk_map(done.reshape(layout.grid), outside.reshape(layout.grid), failed, _MAX_MAP_SIZE)
        heading = f"{layout.noun.capitalize()}s"
        if len(record.stages) > 1:
            heading += f" of {stage['name']}"
        figure = join_html([tag("h3", heading), figures.map_figure(chunk_map, layout, labels)])
        is_folded = len(record.stages) > 1 and done.all() and not failed
        (finished_maps if is_folded else maps).append(figure)
        if stage is record.main_stage:
            state = StageState(ledger, layout, done, outside, failed)
            pictures = join_html(_pictures(record, state, labels, zoom, only_array=only_array))
    if count := len(finished_maps):
        summary = tag("summary", f"{count:,} finished {plural(count, 'stage')}")
        maps.append(tag("details", summary, *finished_maps, class_="stages"))
    return [tag("h3", "Source and result"), pictures, *maps]


def _pictures(
    record: JobRecord, state: StageState, labels: list[str], zoom: Box | RefusedError | None, *, only_array: bool
) -> Iterator[Html]:
    """The slices within the box that was asked for, or else within what the job selects."""
    whole = Box.whole(state.layout.shape)
    if isinstance(zoom, RefusedError):
        yield note(f"This array is not zoomed. {zoom}")
    if isinstance(zoom, Box) and len(zoom.shape) == len(whole.shape) and zoom.overlap(whole) == zoom:
        yield note(f"Zoomed to {zoom}.")
    elif (zoom := selected_box(record, state)) != whole:
        yield note(
            with_options(f"Zoomed to {zoom}, around what the job selects. Give the report --region for another.")
        )
    yield from slice_pairs(record, state, labels, zoom, only_array=only_array)


def _performance(history: ThroughputHistory | None) -> Html:
    """The charts of the throughput and of the time in each phase, side by side."""
    if not history:
        return join_html([tag("h3", "Throughput"), note("No run has recorded any yet.")])
    halves = [tag("div", tag("h3", "Throughput"), figures.throughput_figure(history))]
    if slowest := bottleneck(history["busy"]):
        halves.append(tag("div", tag("h3", f"Bottleneck: {PHASES[slowest]}"), figures.phases_figure(history["busy"])))
    return tag("div", *halves, class_="halves")


def _advice(sentences: Sequence[str], history: ThroughputHistory) -> Iterator[Html]:
    """The list of what would make the job faster."""
    yield tag("h3", "To go faster")
    yield tag("ul", *(tag("li", with_options(sentence)) for sentence in sentences))
    if history["points"][-1][0] < _MIN_TELLING_SECONDS:
        yield note("This job worked for only a few seconds, so a larger one may have another bottleneck.")


def _failed_tiles(failures: Sequence[TileFailure]) -> Iterator[Html]:
    """Each different error once, with its tiles and its traceback. Only the first is unfolded."""
    groups = group_by_error(failures)
    if groups:
        yield tag("h3", "Failed tiles")
    for number, group in enumerate(groups[:_MAX_ERRORS]):
        tiles = format_first_few([str(failed_tile(failure)) for failure in group], len(group), _MAX_TILES_PER_ERROR)
        children = [tag("summary", group[0].error), note(tiles)]
        if group[0].traceback:
            children.append(tag("pre", group[0].traceback))
        attributes = {"open": ""} if number == 0 else {}
        yield tag("details", *children, class_="error", **attributes)
    if len(groups) > _MAX_ERRORS:
        yield note(f"And {len(groups) - _MAX_ERRORS:,} other errors, which “tilewright status --json” lists.")
