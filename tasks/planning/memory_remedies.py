"""Finds chunks and tiles with which a job would fit in memory. Each is proved by planning the job again with it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape, count_chunks, replace_axis
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.chain import Chain, chain_of
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.footprint import Footprint, footprint
from tilewright.tasks.compute.job import Job, Stage
from tilewright.tasks.compute.tiling import smallest_tile, working_bytes
from tilewright.tasks.filters.operations import Cast
from tilewright.tasks.passes.temporaries import with_chunks
from tilewright.tasks.planning.limits import require_limits

_LEAST_CHUNK_SIZE = 256  # Elements. Smaller chunks would be no remedy.
_GOOD_CHUNK_BYTES = 4 << 20
_COPY_SHARE = 0.25  # Of the budget. A copy that needs more for one chunk cannot cache the source's for the next.


@dataclass(frozen=True)
class Alternative:
    """Other chunks or another tile to plan a job with. None keeps the job's own."""

    chunks: Shape | None = None  # The output's, which then has no shards.
    tile: Shape | None = None
    source_chunks: Mapping[str, Shape] = field(default_factory=dict)  # By the input's name.

    def rechunked(self, name: str, source: Source) -> Source:
        """An input as if it had been copied into the chunks that this gives it."""
        return with_chunks(source, self.source_chunks[name]) if name in self.source_chunks else source


@dataclass(frozen=True)
class Need:
    """The memory that a stage's smallest tile takes."""

    stage: Stage
    tile: Shape
    footprint: Footprint

    @property
    def total(self) -> int:
        """The bytes that it takes in all."""
        return self.footprint.total

    @property
    def is_mostly_halo(self) -> bool:
        """Whether computing a single element would take about as much."""
        single = working_bytes(self.stage, (1,) * len(self.tile))
        return self.stage.computation.splittable and 2 * single > self.footprint.working


def largest_need(stages: Iterable[Stage], tile: Shape | None) -> Need | None:
    """The need of the stage that takes most, or None if there is nothing to compute. `tile` is --tile."""
    tiles = ((stage, smallest_tile(stage, stage.own_tile(tile))) for stage in stages if stage.target.layout.total)
    needs = (Need(stage, least, footprint(stage, least)) for stage, least in tiles)
    return max(needs, key=lambda need: need.total, default=None)


def layout_remedy(
    job: Job, replan: Callable[[Alternative], Sequence[Stage]], preferred_budget: int, max_budget: int
) -> str | None:
    """A sentence that names chunks or a tile with which the job fits the preferred budget, or else the largest."""
    stages = job.step_stages or job.stages
    first, output = stages[0], next((stage for stage in stages if not stage.target.folder), None)
    operations = chain.operations if (chain := chain_of(first.computation)) else ()
    tile = next((operation.tile for operation in operations if operation.tile and not operation.owns_tile), None)

    def best(alternatives: Iterable[Alternative]) -> Alternative | None:
        found = None
        for alternative in alternatives:
            try:
                after = largest_need(replan(alternative), alternative.tile or tile)
            except RefusedError:
                continue
            if after is None or after.total <= preferred_budget:
                return alternative
            if after.total <= max_budget:
                found = found or alternative
        return found

    if output and (alternative := best(_smaller_outputs(output.target.layout, tile))):
        return f"Use {_options(alternative, output.target.layout)}."
    names = list(first.input_arrays)
    for some in [[name] for name in names] + ([names] if len(names) > 1 else []):
        if alternative := best(_rechunked_sources(first, some, output, tile, preferred_budget, max_budget)):
            return _copy_first(alternative, first, output)
    return None


def _smaller_outputs(layout: Layout, tile: Shape | None) -> Iterator[Alternative]:
    """Ever smaller tiles if the tiling is part of the job, and then ever smaller chunks."""
    if tile:
        for chunks in _halvings(count_chunks(tuple(map(min, tile, layout.shape)), layout.chunks), least=1):
            yield Alternative(tile=tuple(n * chunk for n, chunk in zip(chunks, layout.chunks, strict=True)))
    for chunks in _halvings(layout.chunks):
        yield Alternative(chunks, chunks if tile else None)


def _rechunked_sources(
    stage: Stage, names: list[str], output: Stage | None, tile: Shape | None, preferred_budget: int, max_budget: int
) -> Iterator[Alternative]:
    """Ever smaller chunks for these inputs, each of which `copy` can make within `max_budget` bytes."""
    for shapes in zip(*(_narrower_chunks(stage, name, preferred_budget) for name in names), strict=False):
        chosen = dict(zip(names, shapes, strict=True))
        if all(_copying_bytes(stage.input_arrays[name], chunks) <= max_budget for name, chunks in chosen.items()):
            yield Alternative(source_chunks=chosen)
            if output and SOURCE in chosen:  # For output chunks or a tile that were given, and are too large as well.
                followers = stage.computation.result_axes(SOURCE) or range(len(chosen[SOURCE]))
                along = dict(zip(followers, chosen[SOURCE], strict=True))
                chunks = tuple(min(n, along.get(axis, n)) for axis, n in enumerate(output.target.layout.chunks))
                yield Alternative(chunks, chunks if tile else None, chosen)


def _narrower_chunks(stage: Stage, name: str, budget: int) -> Iterator[Shape]:
    """Chunks of an input that shrink along the result's axes. They grow along the axes that a tile needs whole."""
    source = stage.input_arrays[name]
    layout, followers = source.layout, stage.computation.result_axes(name) or ()
    whole = [axis for axis, follower in enumerate(followers) if follower is None]
    kept = [axis for axis in range(len(layout.shape)) if axis not in whole]
    for chunks in _halvings(tuple(map(min, layout.chunks, layout.shape)), kept, least=1 if whole else None):
        for axis in whole:
            while chunks[axis] < layout.shape[axis] and math.prod(chunks) * layout.dtype.itemsize < _GOOD_CHUNK_BYTES:
                longer = replace_axis(chunks, axis, min(2 * chunks[axis], layout.shape[axis]))
                if _copying_bytes(source, longer) > _COPY_SHARE * budget:
                    break
                chunks = longer
        yield chunks


def _halvings(shape: Shape, axes: Sequence[int] | None = None, least: int | None = None) -> Iterator[Shape]:
    """Halves the longest of these axes, or of all, again and again, while `least` elements remain."""
    axes = range(len(shape)) if axes is None else axes
    while axes and shape[axis := max(axes, key=shape.__getitem__)] > 1:
        shape = replace_axis(shape, axis, -(-shape[axis] // 2))
        if math.prod(shape) < (least or _LEAST_CHUNK_SIZE):
            return
        yield shape


def _copying_bytes(source: Source, chunks: Shape) -> float:
    """The memory that `copy` needs to give an array these chunks. Infinite if it would be refused."""
    layout, rank = replace(source.layout, chunks=chunks, shards=None), len(chunks)
    try:
        require_limits(layout)
    except RefusedError:
        return math.inf
    info = ArrayDescription(layout.shape, layout.dtype, (None,) * rank, ("space",) * rank)
    copy = Chain(info, (Cast(input_dtype=layout.dtype, dtype=layout.dtype, halo=(0,) * rank),))
    return footprint(Stage("copy", {SOURCE: source}, copy, Target(layout)), chunks).total


def _options(alternative: Alternative, output: Layout) -> str:
    """The command-line options that ask for an alternative's chunks and tile."""
    words = []
    if alternative.chunks:
        words.append(f"--chunks {format_shape(alternative.chunks)}" + (" --shards none" if output.shards else ""))
    if alternative.tile:
        words.append(f"--tile {format_shape(alternative.tile)}")
    return " ".join(words)


def _copy_first(alternative: Alternative, stage: Stage, output: Stage | None) -> str:
    """The sentence that tells how to rechunk the inputs with `copy`."""
    copies = []
    for name, chunks in alternative.source_chunks.items():
        options = _options(Alternative(chunks), stage.input_arrays[name].layout)
        what = "the source" if name == SOURCE else f"the input {name}"
        copies.append(f"{what} with `tilewright run {name.upper()} COPY copy {options}`")
    further = f", with {_options(alternative, output.target.layout)}" if output and alternative.chunks else ""
    return f"Rechunk {' and '.join(copies)}, then use the {'copies' if len(copies) > 1 else 'copy'} instead{further}."
