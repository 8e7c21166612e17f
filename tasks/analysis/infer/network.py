"""A PyTorch model on a worker: how it is loaded, and called on that worker's own arrays."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tilewright.core.cuda_support import CudaSupport
from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.formatting import format_shape
from tilewright.tasks.analysis.infer.graphs import exported_calls, require_evaluation_mode, traced_calls
from tilewright.tasks.analysis.infer.modes import refusing_training, switch_to_evaluation
from tilewright.tasks.compute.arrays import Array

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


def import_torch() -> Any:
    """The torch module. It refuses, and says how to install PyTorch, if that is missing."""
    try:
        import torch
    except ImportError:
        raise RefusedError(
            f"it needs PyTorch, here and on each worker. Run {CudaSupport.of_this_machine().torch_install_command()}."
        ) from None
    return torch


def is_exported(data: bytes) -> bool:
    """Whether a model's file is an exported program rather than TorchScript. A file that is neither is refused."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"archive_format", "serialized_exported_program.json"}:
            return True
        if "constants.pkl" in names:
            return False
    raise RefusedError(
        "the model's file is neither an exported program nor TorchScript. Weights alone, as torch.save writes them, "
        "lack the network: save that with torch.export.save, or in Python pass the module itself."
    )


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class Network:
    """A model as a worker calls it.

    It takes and returns batches of that worker's arrays, which stay on its device and its CUDA stream.
    """

    def __init__(self, model: Any, modules: Sequence[Any] = (), names: Collection[str] = ()) -> None:
        """`model` is a file's bytes, a module or a function.

        `modules` and `names` are from its ModelContents. Unpacked with it, the modules are this copy's own.
        """
        self._model = model
        self._wrapped_modules = modules
        self._compiles = "compile" in names
        self._was_watched = False  # A batch has been checked for training mode.
        self._forward: Callable[[Any], Any] | None = None  # The loaded model.
        self._min_batch, self._max_batch = 1, 1 << 30  # In windows.

    def __call__(self, count: int, cut: Callable[[slice], Array], *, xp: Any, half: bool, watch: bool) -> Array:
        """Predicts `count` windows, in smaller batches from then on if memory runs out.

        `cut` gives some of them as a new float32 array, since a model may work in place and then have to try again.
        The result holds only until the next call, since a model may reuse its buffer.
        With `watch`, the first batch fails if the model computes as in training.
        """
        torch = import_torch()
        device = "cpu" if xp is np else "cuda"
        if device == "cuda" and not torch.cuda.is_available():
            raise FailedError("This worker's PyTorch has no CUDA. Install a build that has, or use --device cpu.")
        with contextlib.ExitStack() as stack:
            if device == "cuda":
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(xp.cuda.get_current_stream().ptr)))
            self._forward = self._forward or self.load(device)
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(device, torch.float16, enabled=half))
            parts: list[Array] = []
            while (done := sum(map(len, parts))) < count:
                size = min(count - done, self._max_batch)
                predict = self._predict_watched if watch and not self._was_watched else self._predict
                try:
                    part = xp.from_dlpack(predict(torch.from_dlpack(cut(slice(done, done + size)))))
                    is_last = done + size == count
                    parts.append(part if is_last else part.copy())
                    continue
                except (MemoryError, RuntimeError) as error:
                    if not _is_out_of_memory(error):
                        raise
                    if size <= self._min_batch:
                        raise MemoryError(f"The model has no room for its smallest batch: {error}") from None
                self._max_batch = max(size // 2, self._min_batch)
                if device == "cuda":  # Out here, the traceback no longer holds the model's tensors.
                    xp.get_default_memory_pool().free_all_blocks()
                    torch.cuda.empty_cache()
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def _predict_watched(self, batch: Any) -> Any:
        """Predicts a batch, and raises TrainingModeError if an operator ran as in training."""
        result = None
        copy = batch.clone()  # A model may work in place.
        try:
            with refusing_training(compiles=self._compiles):
                result = self._predict(copy)
        except Exception as error:
            if isinstance(error, FailedError) or _is_out_of_memory(error):
                raise
        if result is None:  # A few operators cannot be watched. Any other error comes again.
            result = self._predict(batch)
        self._was_watched = True
        return result

    def _predict(self, batch: Any) -> Any:
        """Calls the model on a batch, padded to the smallest that it takes, and checks what it returns."""
        torch = import_torch()
        count = len(batch)
        assert self._forward
        if count < self._min_batch:
            batch = torch.cat([batch, batch.new_zeros((self._min_batch - count, *batch.shape[1:]))])
        result = self._forward(batch)
        if not isinstance(result, torch.Tensor):
            raise FailedError(f"the model returned {type(result).__name__}. Wrap it so that it returns one tensor.")
        if result.ndim != batch.ndim or (len(result), *result.shape[2:]) != (len(batch), *batch.shape[2:]):
            raise FailedError(
                f"the model turns {format_shape(batch.shape)} into {format_shape(result.shape)}. "
                "Only the second axis, that of channels, may change."
            )
        dtype = torch.float16 if result.dtype == torch.float16 else torch.float32
        return result[:count].detach().to(batch.device, dtype)

    def load(self, device: str) -> Any:
        """The model on a device, in evaluation mode. Raises TrainingModeError if it was saved in training mode."""
        torch = import_torch()
        model = self._model
        if isinstance(model, bytes):
            with warnings.catch_warnings(action="ignore"):
                if is_exported(model):
                    return self._load_exported(torch.export.load(io.BytesIO(model)), device)
                model = torch.jit.load(io.BytesIO(model), map_location=device)
            require_evaluation_mode(traced_calls(model))
        if isinstance(model, torch.nn.Module):
            model = model.to(device)
            with contextlib.suppress(NotImplementedError):  # An exported one's mode is fixed.
                model.eval()
        switch_to_evaluation(self._wrapped_modules)
        return model

    def _load_exported(self, program: Any, device: str) -> Any:
        """An exported program's module on a device. It also notes the sizes of batch that the program takes."""
        from torch.export.passes import move_to_device_pass

        require_evaluation_mode(exported_calls(program.graph_module))
        input_name = program.graph_signature.user_inputs[0]
        input_node = next(node for node in program.graph.nodes if node.name == input_name)
        batch_size = input_node.meta["val"].shape[0]
        if isinstance(batch_size, int):
            self._min_batch = self._max_batch = batch_size
        elif bounds := program.range_constraints.get(batch_size.node.expr):
            self._min_batch = 1 if bounds.lower <= 2 else int(bounds.lower)  # A bound of 2 is not enforced.
            self._max_batch = int(min(bounds.upper, self._max_batch))
        return move_to_device_pass(program, device).module()
