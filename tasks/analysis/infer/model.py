"""A PyTorch model: how it is identified and shipped, and how a worker calls it on its own arrays."""

import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import FailedError, RefusedError, install_command
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.tasks.analysis.infer.graphs import TrainingModeError, exported_calls, require_evaluating, traced_calls
from tilewright.tasks.analysis.infer.modes import Contents, refusing_training, switch_to_evaluation
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.usercode.fingerprint import describe_code, describe_value
from tilewright.tasks.usercode.packed_task import PackedTask
from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.shipping import pack, unpack

_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise RefusedError(f"it needs PyTorch, here and on each worker. Run {install_command('torch')}.") from None
    return torch


class Model:
    """A model on the driver, which describes it, packs it and tries a copy of it."""

    def __init__(self, given: Any) -> None:
        torch, saved = _torch(), io.BytesIO()
        self._identity: Any
        self._contents: Contents | None = None  # Of a model that is Python code.
        if isinstance(given, Path):
            if given.expanduser().is_dir():
                raise RefusedError(f"{given} is a folder. Give the model's file.")
            shipped = ShippedPath.read(given)
            self._identity, given = shipped.describe(), shipped.files["."]
            _is_exported(given)
        # These two cannot be pickled, and their files differ from one save to the next.
        elif isinstance(given, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            graph = re.sub(r"___torch_mangle_\d+\.| # .*|%[\w.]+", "", str(given.inlined_graph))
            code = re.sub(r"___torch_mangle_\d+\.", "", given.code)
            self._identity = describe_value({"code": (graph, code), "state": _scripted_state(given)})
            with warnings.catch_warnings(action="ignore"):
                torch.jit.save(given, saved)
        elif isinstance(given, torch.export.ExportedProgram):
            self._identity = describe_value({"code": given.graph_module.code, **given.state_dict, **given.constants})
            torch.export.save(given, saved)
        elif callable(given) and not isinstance(given, type):
            self._identity = {"code": describe_code(given, "Give it as an exported program, or as a file.")}
            self._contents = Contents(given)
        else:
            raise RefusedError(f"model must be a file, a module or a function, but is {given!r}.")
        self._given = saved.getvalue() or given
        held = {"modules": self._contents.wrapped, "names": self._contents.names} if self._contents else {}
        self.packed_task = PackedTask(Network, {"model": self._given, **held}, libraries=["torch"])
        self._channels: dict[Shape, int] = {}
        self._checked: set[Shape] = set()
        self._switched: dict[Shape, bool] = {}

    def identity(self, window: Shape) -> object:
        """What the job record holds of it.

        Version 0.1.0 left wrapped modules in training mode. Where that gave other results, the mode is part of the
        identity, so that its chunks are never mixed with these.
        """
        if window not in self._switched:
            self._switched[window] = self._would_train(window)
        return {**self._identity, "mode": "evaluation"} if self._switched[window] else self._identity

    def _would_train(self, window: Shape) -> bool:
        """Whether a wrapped module would compute in training mode if it were not switched."""
        if not (self._contents and self._contents.wrapped_in_training):
            return False
        if self._contents.names.isdisjoint({"eval", "train"}):
            return True
        # The code may switch them itself.
        model, modules = unpack(pack((self._given, self._contents.wrapped_in_training)))
        with contextlib.suppress(Exception):  # It may need a GPU.
            _try(Network(model), window)
        return any(module.training for module in modules)

    def is_unwatched(self, window: Shape) -> bool:
        """Whether it is Python code that the driver has not seen run in evaluation mode, so that workers must watch."""
        return self._contents is not None and window not in self._channels

    def require_evaluating(self, window: Shape) -> None:
        """Refuses a model that is stuck in training mode, where its channels are given and it may need a GPU."""
        if window in self._checked:
            return
        try:
            if self._contents is None:
                Network(self._given)._load("cpu")
            elif self._contents.may_train or not isinstance(self._given, _torch().nn.Module):
                self._channels[window] = _try(self.packed_task.opened({}), window, watch=True)
        except TrainingModeError as error:
            raise RefusedError(str(error)) from None
        except Exception:  # Whatever the model raises without a GPU. The workers check it again.
            pass
        self._checked.add(window)

    def channels(self, window: Shape) -> int:
        """How many it returns for a window, channels first. Found by trying it once on the CPU."""
        if window not in self._channels:
            try:
                self._channels[window] = _try(self.packed_task.opened({}), window, watch=self._contents is not None)
            except (RefusedError, FailedError) as error:
                raise RefusedError(str(error)) from None
            except Exception as error:  # Whatever the model raises.
                cause = str(error).strip().rpartition("\n")[2].rstrip(".")
                raise RefusedError(
                    f"the model fails on a batch of {format_shape((1, *window))}: {type(error).__name__}: {cause}. "
                    "Check window and channel_axis. If it runs on a GPU only, give the channels that it returns."
                ) from None
        return self._channels[window]


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _try(network: Callable[..., Array], window: Shape, *, watch: bool = False) -> int:
    """Predicts one window of zeros on the CPU. Returns the number of channels."""
    result = network(1, lambda _: np.zeros((1, *window), np.float32), xp=np, half=False, watch=watch)
    return int(result.shape[1])


def _scripted_state(model: Any) -> list[Any]:
    """Its weights, and the plain attributes that its code may read."""
    if not hasattr(model, "modules"):
        return [model.code_with_constants[1].const_mapping] if hasattr(model, "code_with_constants") else []
    found = []
    for module in model.modules():
        names = sorted(_torch()._C._jit_debug_module_iterators(module._c)["named_attributes"], key=lambda pair: pair[0])
        found.append([pair for pair in names if not isinstance(pair[1], _torch()._C.ScriptModule)])
    return found


def _is_exported(data: bytes) -> bool:
    """Or else it is TorchScript."""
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


class Network:
    """On a worker. Takes and returns batches of that worker's arrays, which stay on its device and its stream."""

    def __init__(self, model: Any, modules: Sequence[Any] = (), names: Collection[str] = ()) -> None:
        """`modules` and `names` are from the model's Contents. Unpacked with it, the modules are this copy's own."""
        self._given, self._modules, self._compiles = model, modules, "compile" in names
        self._watched = False
        self._call: Callable[[Any], Any] | None = None
        self._least, self._most = 1, 1 << 30  # Windows in a batch.

    def __call__(self, count: int, cut: Callable[[slice], Array], *, xp: Any, half: bool, watch: bool) -> Array:
        """Predicts `count` windows, in smaller batches from then on if memory runs out.

        `cut` gives some of them as a new float32 array, since a model may work in place and then have to try again.
        The result holds only until the next call, since a model may reuse its buffer.
        With `watch`, the first batch fails if the model computes as in training.
        """
        torch, device = _torch(), "cpu" if xp is np else "cuda"
        if device == "cuda" and not torch.cuda.is_available():
            raise FailedError("This worker's PyTorch has no CUDA. Install a build that has, or use --device cpu.")
        with contextlib.ExitStack() as stack:
            if device == "cuda":
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(xp.cuda.get_current_stream().ptr)))
            self._call = self._call or self._load(device)
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(device, torch.float16, enabled=half))
            parts: list[Array] = []
            while (done := sum(map(len, parts))) < count:
                size = min(count - done, self._most)
                predict = self._predict_watched if watch and not self._watched else self._predict
                try:
                    part = xp.from_dlpack(predict(torch.from_dlpack(cut(slice(done, done + size)))))
                    parts.append(part if done + size == count else part.copy())
                    continue
                except (MemoryError, RuntimeError) as error:
                    if not _is_out_of_memory(error):
                        raise
                    if size <= self._least:
                        raise MemoryError(f"The model has no room for its smallest batch: {error}") from None
                self._most = max(size // 2, self._least)
                if device == "cuda":  # Out here, the traceback no longer holds the model's tensors.
                    xp.get_default_memory_pool().free_all_blocks()
                    torch.cuda.empty_cache()
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)

    def _predict_watched(self, batch: Any) -> Any:
        result, copy = None, batch.clone()  # A model may work in place.
        try:
            with refusing_training(compiles=self._compiles):
                result = self._predict(copy)
        except Exception as error:
            if isinstance(error, FailedError) or _is_out_of_memory(error):
                raise
        if result is None:  # A few operators cannot be watched. Any other error comes again.
            result = self._predict(batch)
        self._watched = True
        return result

    def _predict(self, batch: Any) -> Any:
        torch, count = _torch(), len(batch)
        assert self._call
        if count < self._least:
            batch = torch.cat([batch, batch.new_zeros((self._least - count, *batch.shape[1:]))])
        result = self._call(batch)
        if not isinstance(result, torch.Tensor):
            raise FailedError(f"the model returned {type(result).__name__}. Wrap it so that it returns one tensor.")
        if result.ndim != batch.ndim or (len(result), *result.shape[2:]) != (len(batch), *batch.shape[2:]):
            raise FailedError(
                f"the model turns {format_shape(batch.shape)} into {format_shape(result.shape)}. Only the second axis, that of "
                "channels, may change."
            )
        dtype = torch.float16 if result.dtype == torch.float16 else torch.float32
        return result[:count].detach().to(batch.device, dtype)

    def _load(self, device: str) -> Any:
        torch, model = _torch(), self._given
        if isinstance(model, bytes):
            with warnings.catch_warnings(action="ignore"):
                if _is_exported(model):
                    return self._exported(torch.export.load(io.BytesIO(model)), device)
                model = torch.jit.load(io.BytesIO(model), map_location=device)
            require_evaluating(traced_calls(model))
        if isinstance(model, torch.nn.Module):
            model = model.to(device)
            with contextlib.suppress(NotImplementedError):  # An exported one's mode is fixed.
                model.eval()
        switch_to_evaluation(self._modules)
        return model

    def _exported(self, program: Any, device: str) -> Any:
        from torch.export.passes import move_to_device_pass

        require_evaluating(exported_calls(program.graph_module))
        name = program.graph_signature.user_inputs[0]
        size = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[0]
        if isinstance(size, int):
            self._least = self._most = size
        elif bounds := program.range_constraints.get(size.node.expr):
            self._least = 1 if bounds.lower <= 2 else int(bounds.lower)  # A bound of 2 is not enforced.
            self._most = int(min(bounds.upper, self._most))
        return move_to_device_pass(program, device).module()
