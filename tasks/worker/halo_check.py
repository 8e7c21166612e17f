"""Catches a halo that was declared too small, by computing a sample under several tilings.

It runs for a new job and for new code, and with --check on a job that resumes. Of many sources, the first with data in
its sample stands for all. A result's range leaves out missing pixels, and the least and the greatest value. For a mask,
the share of differing pixels is of those beside the seam.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Index, unravel
from tilewright.storage.arrays.box_reader import read_box
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.source import Source
from tilewright.tasks.compute.arrays import Array, slice_along, to_host
from tilewright.tasks.compute.chain import Chain, chain_of
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.context import TileRun
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.filters.masking import is_missing
from tilewright.tasks.steps.task import UserOperation
from tilewright.tasks.steps.task_table import TableOperation
from tilewright.tasks.worker.messages import HaloCheckResult

_SAMPLE_ELEMENTS = 1 << 18
_MAX_READ_ELEMENTS = 1 << 23  # Of the source, for one sample.
_FEWEST_ELEMENTS = 1 << 9  # A halo shrinks a sample no further.
_SHORTEST_SIDE = 2  # A sample's side must have room for a seam.
_MAX_SAMPLES = 3  # After the first, samples are tried only while the result is flat.
_MAX_CHUNKS_SEARCHED = 16  # How many chunks of one shard are searched for data.
_SEARCH_STEP = 1 << 16  # Elements searched at a time, since their indices take more memory than they do.
_FEW_VALUES = 8  # A result with no more distinct values has no range to speak of without its ends.
_ROUNDING = 1e-5  # As a share of a floating result's range: above an FFT's rounding, below a Gaussian cut at 3 sigma.
_ROUNDED_SHARE = 0.01  # The share of an integer result's elements that may differ by 1.


def tasks_declaring_halos(stage: Stage) -> dict[int, UserOperation]:
    """The user's tasks in a stage that promise not to depend on the tiling, by their positions in its chain.

    A table task is left out, since the check compares arrays.
    """
    operations = chain.operations if (chain := chain_of(stage.computation)) else ()
    return {
        position: operation
        for position, operation in enumerate(operations)
        if isinstance(operation, UserOperation) and operation.tile is None and not isinstance(operation, TableOperation)
    }


def check_halos(stage: Stage, candidates: Sequence[int], run: TileRun) -> HaloCheckResult:
    """Checks each task that declares a halo, and returns the first problem, or else the last remark.

    `candidates` are stored objects of the source in which to look for data, the most promising first.
    """
    points = list(_points_with_data(stage.inputs[SOURCE], candidates))
    outcome = HaloCheckResult()
    for position, task in tasks_declaring_halos(stage).items():
        for point in points:
            checked = _TaskCheck(stage, position, task, run).check_around(point)
            if checked.conclusive:
                break
        if checked.problem:
            return checked
        if checked.remark:
            outcome = checked
    return outcome


class _TaskCheck:
    """Tries one task of a chain by itself, so that no other step hides its error or adds to it."""

    def __init__(self, stage: Stage, position: int, task: UserOperation, run: TileRun) -> None:
        chain = chain_of(stage.computation)
        assert chain
        self._stage = stage
        self._task = task
        self._run = run
        self._up_to_task = Chain(chain.source_description, chain.operations[: position + 1])
        self._alone = Chain(chain.descriptions[position], (task,))
        self._evaluate = self._alone.start(run.device)
        self._earlier_steps = (
            Chain(chain.source_description, chain.operations[:position]).start(run.device) if position else None
        )
        self._inputs: dict[str, list[tuple[Box, Array]]] = {}  # What the task has been given so far, by input.

    def check_around(self, point: Index) -> HaloCheckResult:
        """Computes a sample whole, and again with a seam across each axis. The seams meet at this source element."""
        name, tolerance, nodata = self._task.name, self._task.tolerance, self._task.marking.nodata
        axes = [axis for axis, result_axis in enumerate(self._alone.regrid().axes) if result_axis.origin is not None]
        shape, to_result = self._alone.descriptions[-1].shape, self._up_to_task.regrid()
        # The steps before may have left that element out, or may read far more than they give.
        centre = tuple(min(at, n - 1) for at, n in zip(to_result.box(Box.single(point)).start, shape, strict=True))
        max_elements = min(_SAMPLE_ELEMENTS / self._alone.expansion, _MAX_READ_ELEMENTS / self._up_to_task.expansion)
        sample = _sample_box(centre, shape, axes, max_elements)
        # A halo that spans a long axis makes a small sample read much.
        while max_elements > _FEWEST_ELEMENTS and self._given_elements(sample) > _MAX_READ_ELEMENTS:
            sample = _sample_box(centre, shape, axes, max_elements := max_elements / 2)
        whole = self._compute(sample)
        for axis in (axis for axis in axes if sample.shape[axis] > 1):
            halves = sample.cut(axis, max(centre[axis], sample.start[axis] + 1))
            joined = np.concatenate([self._compute(half) for half in halves], axis)
            seam = halves[0].shape[axis]
            differs = _differs(whole, joined, tolerance, nodata, slice_along(axis, seam - 1, seam + 1))
            if not differs.any():
                continue
            if _differs(whole, self._compute(sample), tolerance, nodata).any():
                return HaloCheckResult(remark=f"{name} gives two answers for one input, so its halo was not checked.")
            problem = (
                f"The result of {name} depends on the tiling: {sample} computed whole, and as {halves[0]} and "
                f"{halves[1]}, differs in {differs.sum():,} pixels, first at "
                f"{format_shape(np.argwhere(differs)[0] + sample.start)}. Declare a larger halo along axis {axis}, or "
                "halo=None if the task needs its whole tile. If the difference is too small to matter, declare "
                "tolerance= as a fraction of the result's range. --no-check skips this check."
            )
            return HaloCheckResult(problem=problem)
        if len(np.unique(whole if nodata is None else whole[~is_missing(whole, nodata)])) > 1:
            return HaloCheckResult()
        remark = f"The check of the halo of {name} shows little: the result is the same in every pixel of its sample."
        return HaloCheckResult(remark=remark, conclusive=False)

    def _given_elements(self, box: Box) -> int:
        return math.prod(self._alone.input_tile(0, box).read_shape)

    def _compute(self, box: Box) -> NDArray[Any]:
        return np.array(to_host(self._evaluate(box, self._read, self._run)))

    def _read(self, name: str, box: Box) -> Array:
        """Reads the task's input. Every tiling gets the very same values, cut from what the whole sample was given."""
        cached = self._inputs.setdefault(name, [])
        for whole, values in cached:
            if whole.overlap(box) == box:
                return values[box.slices(whole)].copy()
        if name == SOURCE and self._earlier_steps:
            values = self._earlier_steps(box, self._read_stored, self._run)
        else:
            values = self._read_stored(name, box)
        cached.append((box, values.copy()))
        return values

    def _read_stored(self, name: str, box: Box) -> Array:
        return self._run.device.xp.asarray(read_box(self._stage.inputs[name], box, self._run.check_cancelled))


def _sample_box(centre: Index, whole: Index, axes: Sequence[int], max_elements: float) -> Box:
    """A box around `centre`, shortened along `axes`. The centre is off its middle, as equal tiles can hide a period."""
    shape = list(whole)
    while math.prod(shape) > max_elements:
        longest = max(axes, key=shape.__getitem__)
        if shape[longest] <= _SHORTEST_SIDE:
            break
        shape[longest] = -(-shape[longest] // 2)
    start, stop = [], []
    for middle, length, end in zip(centre, shape, whole, strict=True):
        before_centre = max(length * 4 // 9, 1)
        first = min(max(middle - before_centre, 0), end - length)
        start.append(first)
        stop.append(first + length)
    return Box(tuple(start), tuple(stop))


def _differs(
    a: NDArray[Any], b: NDArray[Any], tolerance: float, nodata: float | None = None, seam: tuple[slice, ...] = ()
) -> NDArray[np.bool_]:
    """A mask of where just one of two results is missing, or else their values differ.

    `seam` selects the elements beside the cut that the second was computed with.
    """
    beside_seam = np.zeros(a.shape, bool)
    beside_seam[seam] = True
    missing_a, missing_b = (np.zeros(a.shape, bool) if nodata is None else is_missing(each, nodata) for each in (a, b))
    differs: NDArray[np.bool_] = missing_a != missing_b
    if (valid := ~(missing_a | missing_b)).any():
        differs[valid] = _values_differ(a[valid], b[valid], tolerance, beside_seam[valid])
    return differs


def _values_differ(a: NDArray[Any], b: NDArray[Any], tolerance: float, seam: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A mask of where values differ by more than rounding, and by more than `tolerance` times their range."""
    if a.dtype.kind in "fc":
        finite = a[np.isfinite(a)].astype(np.result_type(a, np.float64))
        slack = max(tolerance, _ROUNDING) * max(_value_range(finite.real), _value_range(finite.imag))
        return np.asarray(~np.isclose(a, b, rtol=4 * float(np.finfo(a.dtype).eps), atol=slack, equal_nan=True))
    a, b = (values.astype(np.uint8) if values.dtype.kind == "b" else values for values in (a, b))
    # As unsigned numbers, since the difference of signed ones can overflow.
    distance = (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.dtype.itemsize}")
    spread = _value_range(a)
    beyond: NDArray[np.bool_] = distance > tolerance * spread
    # In a mask every error is by 1. Rounding makes a few anywhere, and a small halo many at the seam.
    share = max(beyond.mean(), beyond[seam].mean()) if spread <= 1 and seam.any() else beyond.mean()
    if share < _ROUNDED_SHARE:
        return beyond & (distance > 1)
    return beyond


def _value_range(values: NDArray[Any]) -> float:
    """The range from the second least value to the second greatest, since either end may be a marker such as 1e20."""
    distinct = np.unique(values).astype(np.float64)
    inner = distinct[1:-1] if len(distinct) > _FEW_VALUES else distinct
    return float(inner[-1] - inner[0]) if len(inner) else 0.0


def _points_with_data(source: Source, candidates: Sequence[int]) -> Iterator[Index]:
    """The positions of a few elements of the source that stand out from their surroundings, or else of its middle."""
    layout = source.layout
    codec = CpuCodec(layout)
    point_count = 0
    for number in candidates:
        chunks = layout.chunks_in(unravel(number, layout.grid))
        picks = np.random.default_rng(0).permutation(chunks.size)[:_MAX_CHUNKS_SEARCHED]
        for pick in picks:
            index = tuple(np.add(unravel(pick, chunks.shape), chunks.start).tolist())
            region = Box.single(index).scaled(layout.chunks).clipped(layout.shape)
            data = source.read([index])[0].data
            if data is None or not codec.accepts(data):
                continue
            position = _unusual_element(codec.values(data)[region.slices(region)])
            if position is not None:
                yield tuple(np.add(position, region.start).tolist())
                point_count += 1
                break
        if point_count == _MAX_SAMPLES:
            return
    if not point_count:
        yield tuple(length // 2 for length in layout.shape)


def _unusual_element(values: NDArray[Any]) -> Index | None:
    """The position of an element amid those that are neither NaN nor the commonest value. None if all are alike."""
    flat = values.ravel()
    # The commonest value is estimated from a few thousand elements. An odd stride does not follow the rows' period.
    distinct, counts = np.unique(flat[:: flat.size >> 12 | 1], return_counts=True)
    commonest = distinct[counts.argmax()]
    candidates = []
    for start in range(0, flat.size, _SEARCH_STEP):
        part = flat[start : start + _SEARCH_STEP]
        not_nan = part == part
        unusual = np.flatnonzero((part != commonest) & not_nan)
        candidates.append(start + unusual[:: unusual.size >> 5 | 1])  # A few dozen will do.
    positions = np.column_stack(np.unravel_index(np.concatenate(candidates), values.shape))
    if not len(positions):
        return None
    distances = np.abs(positions - np.median(positions, axis=0)).sum(axis=1)
    return tuple(positions[distances.argmin()].tolist())
