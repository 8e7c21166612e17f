"""Catches a halo that was declared too small, by computing a sample under two tilings."""

import numpy as np

from tilewright.storage.codecs import CpuCodec
from tilewright.storage.grid import Box, Index, count, spell, unravel
from tilewright.storage.source import Source
from tilewright.tasks.arrays import Array, on_gpu
from tilewright.tasks.chain import Chain
from tilewright.tasks.computation import SOURCE, Evaluate
from tilewright.tasks.context import Stop, TileRun
from tilewright.tasks.device import Device
from tilewright.tasks.job import Stage
from tilewright.tasks.messages import Checked

_SAMPLE_CELLS = 1 << 18
_CANDIDATES = 32
_TOLERANCE = 1e-5  # Of the result's range: above an FFT's rounding, below a Gaussian cut at 3 sigma.


def check_halo(stage: Stage, evaluate: Evaluate, device: Device) -> Checked:
    run = TileRun(device, Stop(device))
    assert isinstance(stage.computation, Chain)
    sample = stage.computation.regrid().box(_sample(stage.inputs[SOURCE]))

    def compute(box: Box) -> Array:
        values = evaluate(box, lambda name, part: device.xp.asarray(_read(stage.inputs[name], part)), run)
        return values.get() if on_gpu(values) else np.array(values)

    whole = compute(sample)
    # A seam across each axis in turn, off centre, since tiles of equal size can hide a period.
    for axis, length in enumerate(sample.shape):
        if length > 1 and axis in stage.divisible:
            halves = sample.cut(axis, sample.start[axis] + max(length * 4 // 9, 1))
            differs = _differs(whole, np.concatenate([compute(half) for half in halves], axis))
            if differs.any():
                where = np.argwhere(differs)[0] + sample.start
                problem = (
                    f"The result depends on the tiling: {sample} computed whole, and as {halves[0]} and "
                    f"{halves[1]}, differs in {differs.sum()} cells, first at {spell(where)}. Declare a larger "
                    f"halo along axis {axis}, or halo=None if the task is random or needs its whole tile."
                )
                return Checked(problem, conclusive=True)
    return Checked(None, conclusive=len(np.unique(whole)) > 1)


def _differs(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "fc":
        return a != b
    finite = a[np.isfinite(a)].astype(np.result_type(a, np.float64))
    spread, size = (np.abs(values).max(initial=0) for values in (finite - finite[:1].sum(), finite))
    slack = _TOLERANCE * spread + 4 * float(np.finfo(a.dtype).eps) * size
    return ~np.isclose(a, b, rtol=0, atol=slack, equal_nan=True)


def _sample(source: Source) -> Box:
    """A box around whichever of some chunks takes most room, since an even region shows nothing."""
    layout = source.layout
    grid = count(layout.shape, layout.chunks)
    total = Box.whole(grid).size
    picks = np.random.default_rng(0).choice(total, min(total, _CANDIDATES), replace=False)
    candidates = [tuple(n // 2 for n in grid), *(unravel(pick, grid) for pick in picks)]

    def stored_bytes(chunk: Index) -> int:
        return len(source.read([chunk])[0].data or b"")

    chunk = Box.cell(max(candidates, key=stored_bytes)).scaled(layout.chunks).clipped(layout.shape)
    shape = list(layout.shape)
    while np.prod(shape, dtype=float) > _SAMPLE_CELLS:
        shape[int(np.argmax(shape))] = -(-max(shape) // 2)
    centres = ((a + b) // 2 for a, b in zip(chunk.start, chunk.stop, strict=True))
    start = tuple(min(max(c - n // 2, 0), end - n) for c, n, end in zip(centres, shape, layout.shape, strict=True))
    return Box(start, tuple(a + n for a, n in zip(start, shape, strict=True)))


def _read(source: Source, box: Box) -> Array:
    layout, codec = source.layout, CpuCodec(source.layout)
    values = np.full(box.shape, layout.fill_value)
    for index in box.covering(layout.chunks).indices():
        if (data := source.read([index])[0].data) is not None:
            try:
                decoded = codec.values(data)
            except Exception as error:
                raise source.corrupt(index, error) from None
            chunk = Box.cell(index).scaled(layout.chunks)
            values[chunk.overlap(box).slices(box)] = decoded[chunk.overlap(box).slices(chunk)]
    return values
