"""Sliding-window inference. The windows lie on one grid for the whole array, so a tile's edge leaves no seam."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilewright.core.digest import Spans
from tilewright.core.errors import FailedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.tasks.analysis.infer.normalization import Normalization
from tilewright.tasks.compute.arrays import Array, add_product, argmax_channel, array_module, convert
from tilewright.tasks.compute.context import Context, Interrupted
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.operation import Kernel, Operation
from tilewright.tasks.compute.padding import Padding
from tilewright.tasks.filters.masking import is_missing, mark_missing
from tilewright.tasks.usercode.packed_task import PackedTask

Blend = Literal["gaussian", "flat"]
Activation = Literal["softmax", "sigmoid", "argmax"]

_SIGMA = 0.125  # The width of the Gaussian that weights a window, as a share of the window's length.
_MIN_WEIGHT = 1e-3
_GPU_BATCH_VALUES = 1 << 24  # By default a batch has as many windows as make the model return so many values.
_CPU_BATCH_VALUES = 1 << 19
_MAX_DEFAULT_BATCH = 256  # In windows.


@dataclass(frozen=True, kw_only=True, eq=False)
class Infer(Operation):
    """Runs a model on overlapping windows, and blends their predictions.

    The kept axes are all the input's but that of channels. `window`, `crop` and `stride` have a length for each.
    It is the predictions that lie on the grid of windows. The model sees `crop` more on each side of one.
    """

    packed_task: PackedTask  # It opens as a Network.
    window: Shape  # What the model sees.
    crop: Shape  # What its prediction lacks of that, on each side.
    stride: Shape
    model_axes: tuple[int, ...]  # Those of the kept axes that the model has. The rest are taken slice by slice.
    flips: tuple[int, ...]  # The model's axes, counted from 0, over whose mirror images a prediction is averaged.
    normalization: Normalization | None
    channel_axis: int | None  # The input's channel axis.
    input_channels: int
    channels: int  # The number of channels that the model returns.
    blend: Blend
    activation: Activation | None
    half: bool  # Whether the model runs under float16 autocast.
    batch: int | None  # The windows in a batch, if the user chose that.
    watch: bool  # Whether each worker checks its first batch for training mode.
    output_nodata: float | None  # What marks a missing element of the result. None stands for 0.
    caches_predictions: bool = True
    runs_ahead: bool = True

    @functools.cached_property
    def kept_axes(self) -> list[int]:
        """Where the kept axes lie among the result's."""
        assert self.regrid
        return [number for number, axis in enumerate(self.regrid.axes) if axis.origin is not None]

    @functools.cached_property
    def output_window(self) -> Shape:
        """The shape of a prediction."""
        return tuple(size - 2 * crop for size, crop in zip(self.window, self.crop, strict=True))

    def input_spans(self, axis: int, spans: Spans, length: int) -> Spans:
        """For each span, the elements from the first window that overlaps it to the last."""
        kept_axis = self.kept_axes.index(axis)
        size, stride, crop = self.output_window[kept_axis], self.stride[kept_axis], self.crop[kept_axis]
        start, stop = spans
        # Windows begin at multiples of the stride, and a final one ends at the array's edge.
        final_window = max(length - size, 0)
        first_window = np.clip(-(-(start - size + 1) // stride) * stride, 0, final_window)
        last_window = np.where(stop > final_window, final_window, (stop - 1) // stride * stride)
        return first_window - crop, last_window + size + crop

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        """The float32 scores and their weights, and one window with its prediction. The model's own is unknown."""
        window_values = (2 * self.channels + 1) * math.prod(self.window)
        if self.flips:  # The sum of the predictions.
            window_values += self.channels * math.prod(self.window)
        if self.normalization:  # Three float64 arrays.
            window_values += 6 * self.input_channels * math.prod(self.window)
        return int(4 * (3 * self.expansion * result_size + input_size + window_values))

    def start(self, device: Device) -> Kernel:
        # The device keeps the opened model for as long as the kernel holds it.
        network = self.packed_task.load(device.opened_tasks)
        weights = device.xp.asarray(self._blending_weights())
        batch_values = _GPU_BATCH_VALUES if device.gpu else _CPU_BATCH_VALUES
        batch = self.batch or max(1, min(batch_values // math.prod(self.window) // self.channels, _MAX_DEFAULT_BATCH))

        def kernel(tile: Array, inputs: Mapping[str, Array], context: Context) -> Array:
            predict = functools.partial(network, xp=device.xp, half=self.half, watch=self.watch)
            with np.errstate(all="ignore"):
                return _TileInference(self, predict, weights, tile, context).result(batch)

        return kernel

    def _blending_weights(self) -> Array:
        """The float32 weight of each element of a window, on the host."""
        weights: Any = 1
        if self.blend == "gaussian":
            bells = (np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (_SIGMA * n)) ** 2) for n in self.output_window)
            weights = np.maximum(math.prod(np.ix_(*bells)), _MIN_WEIGHT)
        return np.broadcast_to(weights, self.output_window).astype(np.float32)


class _TileInference:
    """The inference for one tile. Its arrays have their channels first, and its boxes span only the kept axes."""

    def __init__(
        self, infer: Infer, network: Callable[..., Array], weights: Array, tile: Array, context: Context
    ) -> None:
        self._infer = infer
        self._network = network
        self._weights = weights
        self._run = context._run
        self._xp = xp = array_module(tile)
        self._data = tile[None] if infer.channel_axis is None else xp.moveaxis(tile, infer.channel_axis, 0)

        input_axes = [axis for axis in range(tile.ndim) if axis != infer.channel_axis]
        self._array_shape = _select_axes(context.shape, input_axes)
        origin = _select_axes(context.origin, input_axes)
        stop = tuple(start + length for start, length in zip(origin, self._data.shape[1:], strict=True))
        self._input_box = Box(origin, stop)
        self._result_box = result_box = context._result_box  # This one alone has the result's channel axis too.
        self._box = Box(_select_axes(result_box.start, infer.kept_axes), _select_axes(result_box.stop, infer.kept_axes))

        self._missing = None  # The pixels at which any channel is missing.
        self._present = xp.broadcast_to(xp.ones((), bool), self._data.shape)  # For each channel, to normalise by.
        if infer.nodata is not None:
            missing = is_missing(self._data, infer.nodata)
            if infer.normalization:
                self._present = ~missing
            self._data = xp.where(missing, tile.dtype.type(0), self._data)
            self._missing = missing.any(axis=0)

    def result(self, batch: int) -> Array:
        """Predicts the windows, `batch` at a time, and blends them into the tile's result."""
        infer, xp, box = self._infer, self._xp, self._box
        values = xp.zeros((infer.channels, *box.shape), np.float32)
        # For argmax, dividing by the weights would change no class.
        total_weights = None if infer.activation == "argmax" else xp.zeros(box.shape, np.float32)
        for window, prediction in self._predictions(batch):
            part = window.overlap(box)
            in_box, in_window = part.slices(box), part.slices(window)
            add_product(values[(..., *in_box)], prediction[(..., *in_window)], self._weights[in_window])
            if total_weights is not None:
                weights = total_weights[in_box]
                weights += self._weights[in_window]
        if total_weights is None:
            values = argmax_channel(values)[None]
        else:
            values /= total_weights
            values = self._activated(values)
        values = convert(values, infer.dtype)
        if self._missing is not None:
            values = mark_missing(values, self._missing[box.slices(self._input_box)], infer.output_nodata)
        result_axes = range(len(self._result_box.start))
        channel_axis = next((axis for axis in result_axes if axis not in infer.kept_axes), None)
        if channel_axis is None:
            return values[0]
        return xp.moveaxis(values[self._result_box.slices()[channel_axis]], 0, channel_axis)

    def _activated(self, values: Array) -> Array:
        """Applies the sigmoid or the softmax, if one was asked for."""
        xp = self._xp
        if self._infer.activation == "sigmoid":
            return 1 / (1 + xp.exp(-values))
        if self._infer.activation == "softmax":
            values -= values.max(axis=0)
            xp.exp(values, out=values)
            values /= functools.reduce(xp.add, values)  # In one order, whatever the tile.
        return values

    def _windows(self) -> Iterator[Box]:
        """The windows that overlap the tile's result, in C order, so that each sum has the same order in any tile."""
        infer, box = self._infer, self._box
        intervals = []
        for size, stride, length, start, stop in zip(
            infer.output_window, infer.stride, self._array_shape, box.start, box.stop, strict=True
        ):
            # The final window ends at the array's edge. An array that is shorter than a window lies in its middle.
            final_window = length - size if length >= size else -((size - length) // 2)
            first_window = max(-(-(start - size + 1) // stride), 0) * stride
            corners = list(range(first_window, min(final_window, stop), stride))
            if final_window < stop:
                corners.append(final_window)
            intervals.append([(corner, corner + size) for corner in corners])
        return (Box(*zip(*edges, strict=True)) for edges in itertools.product(*intervals))

    def _predictions(self, batch: int) -> Iterator[tuple[Box, Array]]:
        """Each window, in order, with its prediction, which an earlier tile may have left in the cache."""
        cache = self._run.predictions
        # The windows that have not been handed out. A cached one waits here behind any that are yet to be predicted.
        queued: dict[Box, Array | None] = {}
        uncached: list[Box] = []
        for window in self._windows():
            queued[window] = cache.get(self._cache_key(window))
            if queued[window] is None:
                uncached.append(window)
            if not uncached or len(uncached) == batch:
                yield from self._drain(queued, uncached)
                queued, uncached = {}, []
        yield from self._drain(queued, uncached)

    def _drain(self, queued: dict[Box, Array | None], uncached: list[Box]) -> Iterator[tuple[Box, Array]]:
        """Predicts the `uncached` windows, and yields all the `queued` ones. The cache keeps what is needed again."""
        cache = self._run.predictions
        if uncached:
            for window, prediction in zip(uncached, self._predict(uncached), strict=True):
                queued[window] = prediction
                if self._is_needed_again(window):
                    cache.put(self._cache_key(window), prediction.copy())
        for window, prediction in queued.items():
            if not self._is_needed_again(window):
                cache.drop(self._cache_key(window))
            yield window, prediction

    def _cache_key(self, window: Box) -> tuple[int, Box]:
        return self._infer.position, window

    def _is_needed_again(self, window: Box) -> bool:
        """Whether a window reaches into a later tile. Tiles come in rising order along each axis."""
        stops = zip(window.stop, self._array_shape, self._box.stop, strict=True)
        return any(min(window_stop, length) > tile_stop for window_stop, length, tile_stop in stops)

    def _predict(self, windows: list[Box]) -> Array:
        """The model's predictions for these windows, averaged over their mirror images."""
        flips = [axis + 2 for axis in self._infer.flips]  # As axes of a batch.
        predicted = self._predict_flipped(windows, ())
        if flips:
            predicted = predicted.astype(np.float32)  # A copy, since the model may reuse its buffer.
            for count in range(1, len(flips) + 1):
                for axes in itertools.combinations(flips, count):
                    predicted += self._predict_flipped(windows, axes)
            predicted /= 2 ** len(flips)
        return predicted.reshape(len(windows), self._infer.channels, *self._infer.output_window)

    def _predict_flipped(self, windows: list[Box], axes: tuple[int, ...]) -> Array:
        """The predictions for these windows mirrored along some axes of the batch, and mirrored back."""
        infer, xp = self._infer, self._xp
        if self._run.stop.requested:
            raise Interrupted

        def cut(selection: slice) -> Array:
            batch = self._batch(windows[selection])
            return xp.flip(batch, axes).copy() if axes else batch

        predicted = self._network(len(windows), cut)
        if predicted.shape[1] != infer.channels:
            raise FailedError(f"The model returned {predicted.shape[1]} channels, where {infer.channels} were planned.")
        planned = _select_axes(infer.output_window, infer.model_axes)
        if predicted.shape[2:] != planned:
            raise FailedError(
                f"The model turns a window of {format_shape(_select_axes(infer.window, infer.model_axes))} into "
                f"{format_shape(predicted.shape[2:])}, where {format_shape(planned)} was planned. If that is the "
                "window's middle, give the pixels that it lacks on each side as crop. "
                "A strided output is not supported."
            )
        return xp.flip(predicted, axes) if axes else predicted

    def _batch(self, windows: list[Box]) -> Array:
        """A new float32 batch of what the model sees for these windows."""
        infer = self._infer
        if infer.normalization:
            present = self._cut(self._present, windows, bool)
            batch = infer.normalization.apply(self._cut(self._data, windows, np.float64), present)
        else:
            batch = self._cut(self._data, windows, np.float32)
        return batch.reshape(*batch.shape[:2], *_select_axes(infer.window, infer.model_axes))

    def _cut(self, values: Array, windows: list[Box], dtype: type) -> Array:
        """Copies windows, with their margins, out of values that lie on the tile.

        Beyond the array's edge they have zeros, or the array's mirror image if the model crops.
        """
        infer = self._infer
        batch = self._xp.empty((len(windows), len(values), *infer.window), dtype)

        def get(box: Box) -> Array:
            return values[(..., *Box(box.start[1:], box.stop[1:]).slices(self._input_box))]

        for sample, window in zip(batch, windows, strict=True):
            seen = window.grown(infer.crop)
            part = seen.overlap(self._input_box)
            if part != seen and any(infer.crop):
                with_channels = Box((0, *seen.start), (len(values), *seen.stop))
                sample[...] = Padding(with_channels, (len(values), *self._array_shape), "mirror").padded(get)
                continue
            if part != seen:
                sample.fill(0)
            sample[(..., *part.slices(seen))] = values[(..., *part.slices(self._input_box))]
        return batch


def _select_axes(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)
