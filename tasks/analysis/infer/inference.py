"""Sliding-window inference. The windows lie on one grid for the whole array, so a tile's edge leaves no seam."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.errors import FailedError
from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.arrays import Array, add_product, best_channel, convert, module_of
from tilewright.tasks.compute.context import Context, Interrupted
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Operation
from tilewright.tasks.filters.masking import is_missing, marked
from tilewright.tasks.usercode.packed_task import PackedTask

Blend = Literal["gaussian", "flat"]
Activation = Literal["softmax", "sigmoid", "argmax"]

_SIGMA = 0.125  # Of a window's length.
_LEAST_WEIGHT = 1e-3
_BATCH_VALUES = {True: 1 << 24, False: 1 << 19}  # That the model returns, on a GPU and not.
_LONGEST_BATCH = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Infer(Operation):
    """`window` and `stride` span the axes that it keeps: all but that of channels."""

    packed_task: PackedTask
    window: Shape
    stride: Shape
    model_window: Shape  # Less the axes that are taken slice by slice.
    channel_axis: int | None  # Of the input.
    channels: int  # That the model returns.
    blend: Blend
    activation: Activation | None
    half: bool
    batch: int | None
    watch: bool  # Whether each worker checks its first batch for training mode.
    marker: float | None  # Of cells with no data.
    caches_predictions: bool = True
    runs_ahead: bool = True

    @functools.cached_property
    def kept(self) -> list[int]:
        """Those axes' places in the result."""
        assert self.regrid
        return [place for place, axis in enumerate(self.regrid.axes) if axis.origin is not None]

    def reads(self, axis: int, spans: Spans, length: int) -> Spans:
        size, step = self.window[self.kept.index(axis)], self.stride[self.kept.index(axis)]
        last = max(length - size, 0)
        first = np.clip(-(-(spans[0] - size + 1) // step) * step, 0, last)
        return first, np.where(spans[1] > last, last, (spans[1] - 1) // step * step) + size

    def scratch_bytes(self, given: int, result: int) -> int:
        """The float32 scores and their weights, and one window with its prediction. The model's own is unknown."""
        return int(4 * (3 * self.inner * result + given + (2 * self.channels + 1) * math.prod(self.window)))

    def start(self, device: Device) -> Kernel:
        network = self.packed_task.opened(device.built)  # It stays there for as long as the kernel holds it.
        bells = (np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (_SIGMA * n)) ** 2) for n in self.window)
        weights = np.maximum(math.prod(np.ix_(*bells)), _LEAST_WEIGHT) if self.blend == "gaussian" else 1
        weights = device.xp.asarray(np.broadcast_to(weights, self.window).astype(np.float32))
        batch = self.batch or max(1, min(_BATCH_VALUES[device.gpu] // weights.size // self.channels, _LONGEST_BATCH))

        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            predict = functools.partial(network, xp=device.xp, half=self.half, watch=self.watch)
            with np.errstate(all="ignore"):
                return _Tile(self, predict, weights, tile, context).result(batch)

        return kernel


class _Tile:
    def __init__(
        self, infer: Infer, network: Callable[..., Array], weights: Array, tile: Array, context: Context
    ) -> None:
        self._infer, self._network, self._weights, self._run = infer, network, weights, context._run
        self._xp = xp = module_of(tile)
        axes = [axis for axis in range(tile.ndim) if axis != infer.channel_axis]
        self._data = tile[None] if infer.channel_axis is None else xp.moveaxis(tile, infer.channel_axis, 0)
        self._shape, origin = (tuple(each[axis] for axis in axes) for each in (context.shape, context.origin))
        self._given = Box(origin, tuple(map(sum, zip(origin, self._data.shape[1:], strict=True))))
        self._wanted = context._wanted
        self._box = Box(*(tuple(edge[axis] for axis in infer.kept) for edge in self._wanted))
        self._missing = None
        if infer.nodata is not None:
            missing = is_missing(self._data, infer.nodata)
            self._data, self._missing = xp.where(missing, tile.dtype.type(0), self._data), missing.any(axis=0)

    def result(self, batch: int) -> Array:
        infer, xp, box = self._infer, self._xp, self._box
        values = xp.zeros((infer.channels, *box.shape), np.float32)
        total = None if infer.activation == "argmax" else xp.zeros(box.shape, np.float32)  # It would change no class.
        for window, predicted in self._predictions(batch):
            part = window.overlap(box)
            here, there = part.slices(box), part.slices(window)
            add_product(values[(..., *here)], predicted[(..., *there)], self._weights[there])
            if total is not None:
                weights = total[here]
                weights += self._weights[there]
        if total is None:
            values = best_channel(values)[None]
        else:
            values /= total
            values = self._activated(values)
        values = convert(values, infer.dtype)
        if self._missing is not None:
            values = marked(values, self._missing[box.slices(self._given)], infer.marker)
        channel = next((axis for axis in range(len(self._wanted.start)) if axis not in infer.kept), None)
        if channel is None:
            return values[0]
        return xp.moveaxis(values[self._wanted.slices()[channel]], 0, channel)

    def _activated(self, values: Array) -> Array:
        xp = self._xp
        if self._infer.activation == "sigmoid":
            return 1 / (1 + xp.exp(-values))
        if self._infer.activation == "softmax":
            values -= values.max(axis=0)
            xp.exp(values, out=values)
            values /= functools.reduce(xp.add, values)  # In one order, whatever the tile.
        return values

    def _windows(self) -> Iterator[Box]:
        """In C order, so that each cell's sum has the same order in any tile."""
        axes = []
        for size, step, length, a, b in zip(
            self._infer.window, self._infer.stride, self._shape, *self._box, strict=True
        ):
            last = length - size if length >= size else -((size - length) // 2)  # A short array lies in the middle.
            starts = [*range(max(-(-(a - size + 1) // step), 0) * step, min(last, b), step), *[last] * (last < b)]
            axes.append([(start, start + size) for start in starts])
        return (Box(*zip(*edges, strict=True)) for edges in itertools.product(*axes))

    def _predictions(self, batch: int) -> Iterator[tuple[Box, Array]]:
        """Each window with its prediction, which an earlier tile may have left in the cache."""
        predictions, position = self._run.predictions, self._infer.position
        waiting: dict[Box, Array | None] = {}
        fresh: list[Box] = []
        for window in itertools.chain(self._windows(), [None]):
            if window is not None:
                waiting[window] = predictions.get((position, window))
                fresh += [window] * (waiting[window] is None)
            if fresh and (window is None or len(fresh) == batch):
                for each, predicted in zip(fresh, self._predict(fresh), strict=True):
                    waiting[each] = predicted
                    if self._is_needed_again(each):
                        predictions.put((position, each), predicted.copy())
                fresh = []
            if not fresh:
                for each, predicted in waiting.items():
                    if not self._is_needed_again(each):
                        predictions.drop((position, each))
                    yield each, predicted
                waiting = {}

    def _is_needed_again(self, window: Box) -> bool:
        """Tiles come in rising order along each axis."""
        return any(min(end, n) > stop for end, n, stop in zip(window.stop, self._shape, self._box.stop, strict=True))

    def _predict(self, windows: list[Box]) -> Array:
        infer, count = self._infer, len(windows)
        if self._run.stop.requested:
            raise Interrupted
        predicted = self._network(count, functools.partial(self._cut, windows))
        if predicted.shape[1] != infer.channels:
            raise FailedError(f"The model returned {predicted.shape[1]} channels, where {infer.channels} were planned.")
        return predicted.reshape(count, infer.channels, *infer.window)

    def _cut(self, windows: list[Box], some: slice) -> Array:
        windows = windows[some]
        batch = self._xp.empty((len(windows), len(self._data), *self._infer.window), np.float32)
        for into, window in zip(batch, windows, strict=True):
            if (part := window.overlap(self._given)) != window:
                into.fill(0)
            into[(..., *part.slices(window))] = self._data[(..., *part.slices(self._given))]
        return batch.reshape(*batch.shape[:2], *self._infer.model_window)
