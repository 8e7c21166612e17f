"""A PyTorch model on the driver: how it is identified, packed for the workers, and tried before the job starts."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.tasks.analysis.infer.graphs import TrainingModeError
from tilewright.tasks.analysis.infer.modes import EXPORT_REMEDY, ModelContents
from tilewright.tasks.analysis.infer.network import Network, import_torch, is_exported
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.usercode.fingerprint import describe_code, describe_value
from tilewright.tasks.usercode.packed_task import PackedTask
from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.shipping import pack, unpack


class Model:
    """A model on the driver, which describes it, packs it and tries a copy of it.

    Its methods take the shape of a `window` with the input's channels first, and remember their answer for each.
    """

    def __init__(self, model: Any) -> None:
        """`model` is a file's path, TorchScript, an exported program, a module or a function."""
        torch = import_torch()
        self._identity: Any
        self._payload: Any  # What the workers get: a file's bytes, or Python code as it is.
        self._contents: ModelContents | None = None  # Set if the model is Python code.
        if isinstance(model, Path):
            if model.expanduser().is_dir():
                raise RefusedError(f"{model} is a folder. Give the model's file.")
            shipped = ShippedPath.read(model)
            self._identity = shipped.describe()
            self._payload = shipped.files["."]
            is_exported(self._payload)  # It refuses a file of an unknown kind.
        # These two cannot be pickled, and their files differ from one save to the next.
        elif isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            graph = re.sub(r"___torch_mangle_\d+\.| # .*|%[\w.]+", "", str(model.inlined_graph))
            code = re.sub(r"___torch_mangle_\d+\.", "", model.code)
            self._identity = describe_value({"code": (graph, code), "state": _scripted_state(model)})
            with warnings.catch_warnings(action="ignore"):
                self._payload = _saved_bytes(torch.jit.save, model)
        elif isinstance(model, torch.export.ExportedProgram):
            self._identity = describe_value({"code": model.graph_module.code, **model.state_dict, **model.constants})
            self._payload = _saved_bytes(torch.export.save, model)
        elif callable(model) and not isinstance(model, type):
            self._identity = {"code": describe_code(model, EXPORT_REMEDY)}
            self._contents = ModelContents(model)
            self._payload = model
        else:
            raise RefusedError(f"model must be a file, a module or a function, but is {model!r}.")
        arguments = {"model": self._payload}
        if self._contents:
            arguments |= {"modules": self._contents.wrapped, "names": self._contents.names}
        self.packed_task = PackedTask(Network, arguments, libraries=["torch"])
        self._channels: dict[Shape, int] = {}  # The channels that it returned for each window that it was tried on.
        self._mode_checked: set[Shape] = set()  # The windows that have passed `require_evaluation_mode`.
        self._needs_switching: dict[Shape, bool] = {}  # The answer of `_would_train` for each window.

    def identity(self, window: Shape) -> object:
        """What the job record holds of the model.

        Version 0.1.0 left wrapped modules in training mode. Where that gave other results, the mode is part of the
        identity, so that its chunks are never mixed with these.
        """
        if window not in self._needs_switching:
            self._needs_switching[window] = self._would_train(window)
        return {**self._identity, "mode": "evaluation"} if self._needs_switching[window] else self._identity

    def _would_train(self, window: Shape) -> bool:
        """Whether a wrapped module would compute in training mode if it were not switched."""
        if not (self._contents and self._contents.wrapped_in_training):
            return False
        if self._contents.names.isdisjoint({"eval", "train"}):
            return True
        # The code may switch them itself, so a copy is run to see.
        model, modules = unpack(pack((self._payload, self._contents.wrapped_in_training)))
        with contextlib.suppress(Exception):  # It may need a GPU.
            _dry_run(Network(model), window)
        return any(module.training for module in modules)

    def needs_watching(self, window: Shape) -> bool:
        """Whether workers must check its mode, as it is Python code that the driver has not seen run."""
        return self._contents is not None and window not in self._channels

    def require_evaluation_mode(self, window: Shape) -> None:
        """Refuses a model that is stuck in training mode. For one whose channels are given, and that may need a GPU."""
        if window in self._mode_checked:
            return
        try:
            if self._contents is None:
                Network(self._payload).load("cpu")
            elif self._contents.may_train or not isinstance(self._payload, import_torch().nn.Module):
                self._channels[window] = _dry_run(self.packed_task.load({}), window, watch=True)
        except TrainingModeError as error:
            raise RefusedError(str(error)) from None
        except Exception:  # Whatever the model raises without a GPU. The workers check it again.
            pass
        self._mode_checked.add(window)

    def output_channels(self, window: Shape) -> int:
        """The number of channels that the model returns for a window. Found by trying it once on the CPU."""
        if window not in self._channels:
            try:
                self._channels[window] = _dry_run(self.packed_task.load({}), window, watch=self._contents is not None)
            except (RefusedError, FailedError) as error:
                raise RefusedError(str(error)) from None
            except Exception as error:  # Whatever the model raises.
                cause = str(error).strip().rpartition("\n")[2].rstrip(".")
                raise RefusedError(
                    f"the model fails on a batch of {format_shape((1, *window))}: {type(error).__name__}: {cause}. "
                    "Check window and channel_axis. If it runs on a GPU only, give the channels that it returns."
                ) from None
        return self._channels[window]


def _saved_bytes(save: Callable[[Any, io.BytesIO], object], model: Any) -> bytes:
    """The file that one of PyTorch's `save` functions writes for a model."""
    file = io.BytesIO()
    save(model, file)
    return file.getvalue()


def _dry_run(network: Callable[..., Array], window: Shape, *, watch: bool = False) -> int:
    """Predicts one window of zeros on the CPU. Returns the number of channels."""
    result = network(1, lambda _: np.zeros((1, *window), np.float32), xp=np, half=False, watch=watch)
    return int(result.shape[1])


def _scripted_state(model: Any) -> list[Any]:
    """A TorchScript model's weights, and the plain attributes that its code may read."""
    if not hasattr(model, "modules"):  # It is a function.
        return [model.code_with_constants[1].const_mapping] if hasattr(model, "code_with_constants") else []
    torch = import_torch()
    state = []
    for module in model.modules():
        attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
        by_name = sorted(attributes, key=lambda pair: pair[0])
        state.append([pair for pair in by_name if not isinstance(pair[1], torch._C.ScriptModule)])
    return state
