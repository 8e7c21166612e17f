"""Catches a halo that was declared too small, by computing a sample under several tilings."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Index, unravel
from tilewright.storage.arrays.codecs import CpuCodec
from tilewright.storage.arrays.source import Source
from tilewright.tasks.compute.arrays import Array, along, to_host
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.steps.task import UserOperation
from tilewright.tasks.worker.messages import Checked

_SAMPLE_CELLS = 1 << 18
_SHORTEST_SIDE = 2  # It has room for a seam.
_MOST_SAMPLES = 3  # Further ones are tried only while the result is flat.
_MOST_CHUNKS = 16  # Of one shard, that are searched for data.
_SEARCHED_CELLS = 1 << 16  # At a time, since their indices take more memory than they do.
_FEW_VALUES = 8  # A result with no more has no range to speak of without its ends.
_ROUNDING = 1e-5  # Of a floating result's range: above an FFT's rounding, below a Gaussian cut at 3 sigma.
_ROUNDED_SHARE = 0.01  # Of the cells of an integer result, that may differ by 1.


def declared_halos(stage: Stage) -> dict[int, UserOperation]:
    """The user's tasks in a stage that promise not to depend on the tiling, by their places in its chain."""
    operations = stage.computation.operations if isinstance(stage.computation, Chain) else ()
    return {i: each for i, each in enumerate(operations) if isinstance(each, UserOperation) and each.tile is None}


def check_halos(stage: Stage, candidates: Sequence[int], run: TileRun) -> Checked:
    """`candidates` are stored objects of the source in which to look for data, the most promising first."""
    points = list(_points_with_data(stage.inputs[SOURCE], candidates))
    outcome = Checked()
    for place, task in declared_halos(stage).items():
        for point in points:
            if (checked := _Trial(stage, place, task, run).around(point)).conclusive:
                break
        if checked.problem:
            return checked
        if checked.remark:
            outcome = checked
    return outcome


class _Trial:
    """Tries one task of a chain by itself, so that no other step hides its error or adds to it."""

    def __init__(self, stage: Stage, place: int, task: UserOperation, run: TileRun) -> None:
        chain = stage.computation
        assert isinstance(chain, Chain)
        self._stage, self._task, self._run = stage, task, run
        self._to_result = Chain(chain.info, chain.operations[: place + 1]).regrid()
        self._alone = Chain(chain.infos[place], (task,))
        self._evaluate = self._alone.start(run.device)
        self._earlier = Chain(chain.info, chain.operations[:place]).start(run.device) if place else None
        self._given: dict[str, list[tuple[Box, Array]]] = {}

    def around(self, point: Index) -> Checked:
        """Computes a sample whole, and again with a seam across each axis. The seams meet at this source cell."""
        name, tolerance = self._task.name, self._task.tolerance
        axes = [axis for axis, each in enumerate(self._alone.regrid().axes) if each.origin is not None]
        centre = self._to_result.box(Box.cell(point)).start
        sample = _sample(centre, self._alone.infos[-1].shape, axes, _SAMPLE_CELLS / self._alone.expansion)
        whole = self._compute(sample)
        for axis in (axis for axis in axes if sample.shape[axis] > 1):
            halves = sample.cut(axis, max(centre[axis], sample.start[axis] + 1))
            joined = np.concatenate([self._compute(half) for half in halves], axis)
            seam = halves[0].shape[axis]
            differs = _differs(whole, joined, tolerance, along(axis, seam - 1, seam + 1))
            if not differs.any():
                continue
            if _differs(whole, self._compute(sample), tolerance).any():
                return Checked(remark=f"{name} gives two answers for one input, so its halo was not checked.")
            problem = (
                f"The result of {name} depends on the tiling: {sample} computed whole, and as {halves[0]} and "
                f"{halves[1]}, differs in {differs.sum():,} cells, first at "
                f"{format_shape(np.argwhere(differs)[0] + sample.start)}. Declare a larger halo along axis {axis}, or "
                "halo=None if the task needs its whole tile. If the difference is too small to matter, declare "
                "tolerance= as a fraction of the result's range. --no-check skips this check."
            )
            return Checked(problem=problem)
        if len(np.unique(whole)) > 1:
            return Checked()
        remark = f"The check of the halo of {name} shows little: the result is the same in every cell of its sample."
        return Checked(remark=remark, conclusive=False)

    def _compute(self, box: Box) -> NDArray[Any]:
        return np.array(to_host(self._evaluate(box, self._read, self._run)))

    def _read(self, name: str, box: Box) -> Array:
        """Every tiling gets the very same values, as each is cut from what the whole sample was given."""
        held = self._given.setdefault(name, [])
        for whole, values in held:
            if whole.overlap(box) == box:
                return values[box.slices(whole)].copy()
        is_computed = name == SOURCE and self._earlier
        values = self._earlier(box, self._stored, self._run) if is_computed else self._stored(name, box)  # type: ignore[misc]
        held.append((box, values.copy()))
        return values

    def _stored(self, name: str, box: Box) -> Array:
        return self._run.device.xp.asarray(_read(self._stage.inputs[name], box, self._run.proceed))


def _sample(centre: Index, whole: Index, axes: Sequence[int], most_cells: float) -> Box:
    """A box around a cell, which is off its middle, since tiles of equal size can hide a period."""
    shape = list(whole)
    while math.prod(shape) > most_cells and shape[longest := max(axes, key=shape.__getitem__)] > _SHORTEST_SIDE:
        shape[longest] = -(-shape[longest] // 2)
    start = tuple(min(max(c - max(n * 4 // 9, 1), 0), end - n) for c, n, end in zip(centre, shape, whole, strict=True))
    return Box(start, tuple(a + n for a, n in zip(start, shape, strict=True)))


def _differs(a: NDArray[Any], b: NDArray[Any], tolerance: float, seam: tuple[slice, ...] = ()) -> NDArray[np.bool_]:
    """The cells in which two results differ by more than rounding, and more than this share of their range.

    `seam` selects the cells beside the cut that the second was computed with.
    """
    if a.dtype.kind in "fc":
        finite = a[np.isfinite(a)].astype(np.result_type(a, np.float64))
        slack = max(tolerance, _ROUNDING) * max(_range(finite.real), _range(finite.imag))
        return np.asarray(~np.isclose(a, b, rtol=4 * float(np.finfo(a.dtype).eps), atol=slack, equal_nan=True))
    a, b = (each.astype(np.uint8) if each.dtype.kind == "b" else each for each in (a, b))
    # As unsigned numbers, since the difference of signed ones can overflow.
    distance, spread = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.dtype.itemsize}"), _range(a)
    beyond: NDArray[np.bool_] = distance > tolerance * spread
    # In a mask every error is by 1. Rounding makes a few anywhere, and a small halo many at the seam.
    share = max(beyond.mean(), beyond[seam].mean()) if spread <= 1 else beyond.mean()
    return beyond & (distance > 1) if share < _ROUNDED_SHARE else beyond


def _range(values: NDArray[Any]) -> float:
    """From the second least value to the second greatest, since either end may be a marker such as 1e20."""
    distinct = np.unique(values).astype(np.float64)
    inner = distinct[1:-1] if len(distinct) > _FEW_VALUES else distinct
    return float(inner[-1] - inner[0]) if len(inner) else 0.0


def _points_with_data(source: Source, candidates: Sequence[int]) -> Iterator[Index]:
    """A few cells of the source that stand out from their surroundings, or else its middle."""
    layout, codec, found = source.layout, CpuCodec(source.layout), 0
    for number in candidates:
        chunks = layout.chunks_in(unravel(number, layout.grid))
        picks = np.random.default_rng(0).permutation(chunks.size)[:_MOST_CHUNKS]
        for index in (tuple(np.add(unravel(pick, chunks.shape), chunks.start).tolist()) for pick in picks):
            cells = Box.cell(index).scaled(layout.chunks).clipped(layout.shape)
            if (data := source.read([index])[0].data) is None or not codec.accepts(data):
                continue
            if (place := _unusual_cell(codec.values(data)[cells.slices(cells)])) is not None:
                yield tuple(np.add(place, cells.start).tolist())
                found += 1
                break
        if found == _MOST_SAMPLES:
            return
    if not found:
        yield tuple(length // 2 for length in layout.shape)


def _unusual_cell(values: NDArray[Any]) -> Index | None:
    """One near the middle of those whose value is neither NaN nor the commonest. None if all values are alike."""
    flat, found = values.ravel(), []
    kinds, counts = np.unique(flat[:: flat.size >> 12 | 1], return_counts=True)
    for start in range(0, flat.size, _SEARCHED_CELLS):
        part = flat[start : start + _SEARCHED_CELLS]
        unusual = np.flatnonzero((part != kinds[counts.argmax()]) & (part == part))
        found.append(start + unusual[:: unusual.size >> 5 | 1])
    places = np.column_stack(np.unravel_index(np.concatenate(found), values.shape))
    if not len(places):
        return None
    return tuple(places[np.abs(places - np.median(places, axis=0)).sum(axis=1).argmin()].tolist())


def _read(source: Source, box: Box, proceed: Callable[[], None]) -> NDArray[Any]:
    layout, codec = source.layout, CpuCodec(source.layout)
    values = np.full(box.shape, layout.fill_value)
    for index in box.covering(layout.chunks).indices():
        proceed()
        if (data := source.read([index])[0].data) is not None:
            try:
                decoded = codec.values(data)
            except Exception as error:
                raise source.corrupt(index, error) from None
            chunk = Box.cell(index).scaled(layout.chunks)
            values[chunk.overlap(box).slices(box)] = decoded[chunk.overlap(box).slices(chunk)]
    return values
