"""A PyTorch model on a worker: how it is loaded, and called on that worker's own arrays."""

import contextlib
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.cuda_support import CudaSupport
from tilewright.core.errors import FailedError, RefusedError
from tilewright.tasks.analysis.infer.graphs import exported_calls, require_evaluation_mode, traced_calls
from tilewright.tasks.analysis.infer.heads import UnusableModelError, choose_head
from tilewright.tasks.analysis.infer.modes import refusing_training, switch_to_evaluation
from tilewright.tasks.analysis.infer.network import Network, is_out_of_memory
from tilewright.tasks.analysis.infer.weights import unpack_with_weights
from tilewright.tasks.compute.arrays import Array


def import_torch() -> Any:
    """The torch module. It refuses, and says how to install PyTorch, if that is missing."""
    try:
        import torch
    except ImportError:
        raise RefusedError(
            f"it needs PyTorch, here and on each worker. Run {CudaSupport.of_this_machine().torch_install_command()}."
        ) from None
    return torch


class TorchNetwork(Network):
    """A model that PyTorch runs. Each subclass loads one form of them."""

    _forward: Callable[[Any], Any]  # The loaded model.
    _compiles = False  # Its code may use torch.compile.
    _was_watched = False  # A batch has been checked for training mode.

    def _on_stream(self, xp: Any) -> Any:
        torch = import_torch()
        if xp is np:
            return contextlib.nullcontext()
        if not torch.cuda.is_available():
            raise FailedError("This worker's PyTorch has no CUDA. Install a build that has, or use --device cpu.")
        return torch.cuda.stream(torch.cuda.ExternalStream(xp.cuda.get_current_stream().ptr))

    def _release_gpu_memory(self, xp: Any) -> None:
        super()._release_gpu_memory(xp)
        import_torch().cuda.empty_cache()

    def _predict(self, batch: Array, xp: Any, *, half: bool, watch: bool) -> Array:
        torch = import_torch()
        call = self._call_watched if watch and not self._was_watched else self._call
        with torch.no_grad(), torch.autocast("cpu" if xp is np else "cuda", torch.float16, enabled=half):
            return xp.from_dlpack(call(torch.from_dlpack(batch)))

    def _call_watched(self, batch: Any) -> Any:
        """Calls the model, and raises TrainingModeError if an operator ran as in training."""
        result = None
        copy = batch.clone()  # A model may work in place.
        try:
            with refusing_training(compiles=self._compiles):
                result = self._call(copy)
        except Exception as error:
            if isinstance(error, FailedError) or is_out_of_memory(error):
                raise
        if result is None:  # A few operators cannot be watched. Any other error comes again.
            result = self._call(batch)
        self._was_watched = True
        return result

    def _call(self, batch: Any) -> Any:
        """The chosen output for a tensor, on that tensor's device."""
        torch = import_torch()
        result = choose_head(self._forward(batch), self._output)
        if not isinstance(result, torch.Tensor):
            raise UnusableModelError(f"the model returned {type(result).__name__}, where a tensor is needed.")
        dtype = torch.float16 if result.dtype == torch.float16 else torch.float32
        return result.detach().to(batch.device, dtype)


class PythonNetwork(TorchNetwork):
    """A module or a function."""

    def __init__(self, code: bytes, weights: Path | None, names: Collection[str], output: str | None) -> None:
        """`code` and `weights` are the packed model with the modules that it wraps, which are this copy's own.

        `names` are those of its ModelContents.
        """
        super().__init__(output)
        self._wrapped_modules: Sequence[Any]
        self._forward, self._wrapped_modules = unpack_with_weights(code, weights)
        self._compiles = "compile" in names

    def _open(self, device: str) -> None:
        self._forward = in_evaluation_mode(self._forward, device)
        switch_to_evaluation(self._wrapped_modules)


class ScriptedNetwork(TorchNetwork):
    """A file of TorchScript."""

    def __init__(self, file: Path, output: str | None) -> None:
        super().__init__(output)
        self._file = file

    def _open(self, device: str) -> None:
        load = import_torch().jit.load
        with warnings.catch_warnings(action="ignore"):
            module = load(self._file, map_location="cpu")
            if device != "cpu":
                # Loading quantized weights onto a GPU crashes PyTorch.
                if re.search(r"= (quantized::|aten::quantized_)", str(module.inlined_graph)):
                    raise UnusableModelError("the model is quantized, and PyTorch runs such only with --device cpu.")
                module = load(self._file, map_location=device)  # Unlike `to`, this moves the graph's constants too.
        require_evaluation_mode(traced_calls(module))
        self._forward = in_evaluation_mode(module, device)


class ExportedNetwork(TorchNetwork):
    """A file with an exported program."""

    def __init__(self, file: Path, output: str | None) -> None:
        super().__init__(output)
        self._file = file

    def _open(self, device: str) -> None:
        torch = import_torch()
        from torch.export.passes import move_to_device_pass

        with warnings.catch_warnings(action="ignore"):
            program = torch.export.load(self._file)
            require_evaluation_mode(exported_calls(program.graph_module))
            input_name = program.graph_signature.user_inputs[0]
            shape = next(node for node in program.graph.nodes if node.name == input_name).meta["val"].shape
            self.input_shape = tuple(length if isinstance(length, int) else None for length in shape)
            if self.input_shape[0] is None and (bounds := program.range_constraints.get(shape[0].node.expr)):
                self._min_batch = 1 if bounds.lower <= 2 else int(bounds.lower)  # A bound of 2 is not enforced.
                self._max_batch = int(min(bounds.upper, self._max_batch))
            self._forward = move_to_device_pass(program, device).module()


def in_evaluation_mode(model: Any, device: str) -> Any:
    """A module on a device and in evaluation mode, or a function as it is."""
    if isinstance(model, import_torch().nn.Module):
        model = model.to(device)
        with contextlib.suppress(NotImplementedError):  # An exported one's mode is fixed.
            model.eval()
    return model
