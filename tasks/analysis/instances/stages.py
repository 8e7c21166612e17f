"""The stages of a job that ends with an instance task.

Numbers follow the order of the tiles, and depend neither on the workers, on interruptions, nor on how the model
numbered its labels. After an edit or growth of the source, the model runs again only on the tiles that read a changed
chunk, but one new object renumbers all later ones. Matching and numbering run on the CPU.
"""

import math
from dataclasses import replace

from tilewright.core.grid import Box, Shape, count_chunks
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.tasks.analysis.blocks import TABLES, table_stage
from tilewright.tasks.analysis.instances.numbering import SEAMS, NumberObjects, WriteObjects
from tilewright.tasks.analysis.instances.seams import SEGMENTS, SELECTED, MatchSeams
from tilewright.tasks.analysis.instances.segmenting import Segment, Tiles
from tilewright.tasks.analysis.instances.selecting import BlockSelection, selection_stage
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.steps.step import JobChain

_MAX_WRITTEN_PIXELS = 1 << 24  # At once, unless one chunk has more.


def instance_stages(tile: Shape, halo: Shape, min_size: int, job: JobChain) -> list[Stage]:
    """Stages that segment each tile, match the seams, number the objects, and write them."""
    layout = job.target.layout
    tiles = Tiles(layout.shape, tile, halo)
    selection = job.selection and BlockSelection.of(job.selection, layout, tile)

    def result_of(stage: Stage) -> Source:
        return stage.target.source(job.output)

    segment = table_stage("segments", job.sources, Segment(job.chain, tiles), tiles.grid)
    segment = replace(segment, name=" ".join(job.names), selection=selection)
    stages, inputs = [segment], {SEGMENTS: result_of(segment)}
    if job.selection:
        stages.append(selection_stage(job.selection, layout))
        inputs[SELECTED] = result_of(stages[-1])
    matching = MatchSeams(tiles, min_size, layout.stored_object_shape if job.selection else None)
    match = replace(table_stage("match seams", inputs, matching, tiles.grid), selection=selection)
    numbering = NumberObjects(tiles.grid, min_size, layout.dtype)
    number = table_stage("number objects", {TABLES: result_of(match)}, numbering, tiles.grid)
    inputs = {SEGMENTS: result_of(segment), SEAMS: result_of(match), TABLES: result_of(number)}
    writing = WriteObjects(tiles, layout.dtype)
    write = Stage("write objects", inputs, writing, job.target, job.selection, _written_shape(tile, layout))
    return [*stages, match, number, write]


def _written_shape(tile: Shape, layout: Layout) -> Shape:
    """The chunks that cover a tile, so that its tables are read few times, or a part of them if they are too many."""
    chunks = Box.whole(count_chunks(tuple(map(min, tile, layout.shape)), layout.chunks))
    while chunks.size > 1 and chunks.size * math.prod(layout.chunks) > _MAX_WRITTEN_PIXELS:
        chunks = chunks.halves()[0]
    return chunks.scaled(layout.chunks).shape
