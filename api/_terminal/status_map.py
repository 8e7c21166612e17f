"""Draws an output's chunk map in characters, for `status`."""

import contextlib
import shutil
import sys
from collections.abc import Callable

import numpy as np

from tilewright._terminal.chunk_map import (
    LEVEL_DONE,
    LEVEL_TO_DO,
    ChunkMap,
    MapSize,
    axis_labels,
    build_chunk_map,
    failed_boxes,
)
from tilewright.core.errors import RefusedError
from tilewright.core.result import OutputResult, Result
from tilewright.storage.arrays.target import recorded_target
from tilewright.storage.checkpoint.ledger import OUTSIDE, Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.locations import store_at
from tilewright.storage.stores.store import Store

_MAX_ROWS = 12
_MAX_COLUMNS = 64
_MAX_MAPS = 4  # How many outputs get a map, when there are several.
# The character for each of `ChunkMap.levels`.
_BLOCK_MARKS = "·░▒▓█ "
_ASCII_MARKS = ".:+*# "


def map_drawer(result: Result) -> Callable[[OutputResult], list[str]]:
    """A function that gives the lines of an output's map.

    Of several outputs, just the first few that are under way have a map.
    """
    outputs = result.outputs
    if len(outputs) != 1:
        outputs = [output for output in outputs if _is_under_way(output)]
    mapped_paths = {output.path for output in outputs[:_MAX_MAPS]}

    def map_lines(output: OutputResult) -> list[str]:
        if output.path in mapped_paths:
            with contextlib.suppress(OSError, RefusedError):  # The counts are worth printing without the map.
                return _current_stage_map(store_at(output.path), output)
        return []

    return map_lines


def _is_under_way(output: OutputResult) -> bool:
    has_begun = bool(output.failures) or any(stage.objects.done for stage in output.stages)
    return has_begun and output.state != "complete"


def _current_stage_map(store: Store, output: OutputResult) -> list[str]:
    """The lines of the map of the first stage that is unfinished, or else of the last."""
    record = read_record(store)
    if record is None or len(record.stages) != len(output.stages):
        return []
    unfinished = (number for number, stage in enumerate(output.stages) if stage.objects.done < stage.objects.total)
    number = next(unfinished, len(output.stages) - 1)
    stage = output.stages[number]
    layout = recorded_target(record.stages[number]).layout
    if layout.total < 2:
        return []
    ledger = Ledger(store, record.job_id, number, layout.grid)
    # The counts may say it all, and a large ledger takes a while to read.
    all_or_none_done = stage.objects.done in (0, stage.objects.total)
    done = np.full(layout.total, stage.objects.done > 0) if all_or_none_done else ledger.recorded()
    outside = ledger.omissions()[OUTSIDE]
    failed = failed_boxes(output.failures, stage.name, layout)
    max_size = MapSize(panels=1, rows=_MAX_ROWS, columns=_available_columns())
    chunk_map = build_chunk_map(done.reshape(layout.grid), outside.reshape(layout.grid), failed, max_size)
    caption = chunk_map.caption(axis_labels(store, record, number), layout.noun)
    if len(output.stages) > 1:
        caption = f"{stage.name}: {caption}"
    return _draw(chunk_map, caption, sys.stdout.encoding or "ascii")


def _draw(chunk_map: ChunkMap, caption: str, encoding: str) -> list[str]:
    """A map of one panel with its legend and caption, in ASCII if the encoding has no block characters."""
    try:
        _BLOCK_MARKS.encode(encoding)
        marks = _BLOCK_MARKS
    except (UnicodeError, LookupError):
        marks = _ASCII_MARKS
        caption = caption.encode("ascii", "replace").decode()
    panel = np.where(chunk_map.failed, "X", np.array(list(marks))[chunk_map.levels])[0]
    # A character is about twice as tall as it is wide.
    cell_width = 2 if panel.shape[1] <= _available_columns() // 2 else 1
    rows = ["".join(row.repeat(cell_width)) for row in panel]
    partly_marks = marks[LEVEL_TO_DO + 1 : LEVEL_DONE]
    legend = f"{marks[LEVEL_DONE]} done  {partly_marks} partly  {marks[LEVEL_TO_DO]} to do  X failed"
    if (chunk_map.total == 0).any():
        legend += "  (blank: not selected)"
    caption = "".join(character if character.isprintable() else "?" for character in caption)
    return [f"    {line}".rstrip() for line in (*rows, legend, caption)]


def _available_columns() -> int:
    """How many characters wide a map may be, beside its indentation."""
    return max(min(shutil.get_terminal_size().columns - 5, _MAX_COLUMNS), 8)
