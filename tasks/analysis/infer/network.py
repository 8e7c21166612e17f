"""A model on a worker, whatever library runs it: how it is called in batches that it takes and has room for."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.errors import FailedError
from tilewright.core.formatting import format_shape
from tilewright.tasks.compute.arrays import Array

# The shape of a batch that a model's graph takes, with None for each length that is free.
InputShape = tuple[int | None, ...]

_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|Failed to allocate memory|bad_alloc"
)


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error of Python, PyTorch or ONNX Runtime says that memory ran out."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class Network:
    """A model as a worker calls it. There is a subclass for each library.

    It takes and returns batches of that worker's arrays, which stay on its device and its CUDA stream.
    """

    def __init__(self, output: str | None) -> None:
        """`output` chooses among the model's outputs."""
        self.input_shape: InputShape | None = None  # Known once it is loaded, if its graph states one.
        self._output = output
        self._is_loaded = False
        self._min_batch, self._max_batch = 1, 1 << 30  # In windows.

    def __call__(self, count: int, cut: Callable[[slice], Array], *, xp: Any, half: bool, watch: bool) -> Array:
        """Predicts `count` windows, in smaller batches from then on if memory runs out.

        `cut` gives some of them as a new float32 array, since a model may work in place and then have to try again.
        The result holds only until the next call, since a model may reuse its buffer.
        With `watch`, the first batch fails if the model computes as in training.
        """
        parts: list[Array] = []
        with self._on_stream(xp):
            if not self._is_loaded:
                self.load("cpu" if xp is np else "cuda")
            while (done := sum(map(len, parts))) < count:
                size = min(count - done, self._max_batch)
                try:
                    part = self._predict_padded(cut(slice(done, done + size)), xp, half=half, watch=watch)
                    is_last = done + size == count
                    parts.append(part if is_last else part.copy())
                    continue
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if size <= self._min_batch:
                        raise MemoryError(f"The model has no room for its smallest batch: {error}") from None
                self._max_batch = max(size // 2, self._min_batch)
                if xp is not np:  # Out here, the traceback no longer holds the model's tensors.
                    self._release_gpu_memory(xp)
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def load(self, device: str) -> None:
        """Loads the model on "cpu" or "cuda". Raises UnusableModelError if it cannot serve."""
        self._open(device)
        if self.input_shape and (batch_size := self.input_shape[0]):
            self._min_batch = self._max_batch = batch_size
        self._is_loaded = True

    def _predict_padded(self, batch: Array, xp: Any, *, half: bool, watch: bool) -> Array:
        """Predicts a batch, padded to the smallest that the model takes, and checks the result's axes."""
        count = len(batch)
        if count < self._min_batch:
            batch = xp.concatenate([batch, xp.zeros((self._min_batch - count, *batch.shape[1:]), batch.dtype)])
        result = self._predict(batch, xp, half=half, watch=watch)
        if result.ndim != batch.ndim or len(result) != len(batch):
            raise FailedError(
                f"the model turns {format_shape(batch.shape)} into {format_shape(result.shape) or 'one number'}. "
                "Its output must have the axes of its input: the batch, the channels, and those of the window."
            )
        return result[:count]

    def _open(self, device: str) -> None:
        """Loads the model, and sets `input_shape` if that is known."""
        raise NotImplementedError

    def _predict(self, batch: Array, xp: Any, *, half: bool, watch: bool) -> Array:
        """The chosen output for a float32 batch, as float16 or float32."""
        raise NotImplementedError

    def _on_stream(self, xp: Any) -> contextlib.AbstractContextManager[Any]:
        """A block within which the library queues its work on this thread's CUDA stream."""
        return contextlib.nullcontext()

    def _release_gpu_memory(self, xp: Any) -> None:
        xp.get_default_memory_pool().free_all_blocks()
