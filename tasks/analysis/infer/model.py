"""A model on the driver: how it is identified, packed for the workers, and tried before the job starts.

The driver holds one copy of the model's files, and a second of its weights while it tries it.
"""

import contextlib
import functools
import gc
import io
import shutil
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.errors import FailedError, RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.tasks.analysis.infer.cropping import find_crop
from tilewright.tasks.analysis.infer.graph_identity import describe_exported, describe_scripted
from tilewright.tasks.analysis.infer.heads import UnusableModelError
from tilewright.tasks.analysis.infer.model_file import ModelFile, read_model_file
from tilewright.tasks.analysis.infer.modes import EXPORT_REMEDY, ModelContents
from tilewright.tasks.analysis.infer.network import InputShape, Network
from tilewright.tasks.analysis.infer.onnx_network import OnnxNetwork, import_onnxruntime
from tilewright.tasks.analysis.infer.torch_network import (
    ExportedNetwork,
    PythonNetwork,
    ScriptedNetwork,
    import_torch,
    in_evaluation_mode,
)
from tilewright.tasks.analysis.infer.weights import pack_with_weights
from tilewright.tasks.compute.arrays import Array
from tilewright.tasks.usercode.code_survey import CodeUses, survey_code
from tilewright.tasks.usercode.identity.fingerprint import describe_code
from tilewright.tasks.usercode.packed_task import PackedTask
from tilewright.tasks.usercode.parameters import map_instances
from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.shipping import pack, unpack

_NETWORKS = {"exported": ExportedNetwork, "scripted": ScriptedNetwork, "onnx": OnnxNetwork}
_LARGE_MODEL_BYTES = 64 << 20  # From this size on, it is worth collecting garbage to be rid of a copy.


class _Packed(NamedTuple):
    """How to make a model's Network, here or on a worker."""

    network: type[Network]
    arguments: dict[str, Any]  # All but `output`, with a ShippedPath for each path.
    uses: CodeUses


class Model:
    """A model on the driver, which describes it, packs it and tries a copy of it.

    Its methods take the shape of a `window` with the input's channels first, and remember their answer for each.
    Those that try the model are called within `trying`.
    """

    def __init__(self, model: Any, output: str | None = None) -> None:
        """`model` is a file's path, TorchScript, an exported program, a module or a function."""
        self._model = model
        self._output = output
        self._identity: Any
        self._contents: ModelContents | None = None  # Set if the model is Python code.
        if isinstance(model, Path):
            file = read_model_file(model)
            self._identity = file.shipped.describe()
            self._packed = _packed_file(file)
        elif type(model).__module__.startswith("onnx"):
            raise RefusedError(f"model is an ONNX {type(model).__name__}. Give the path of its file instead.")
        # These two cannot be pickled, and their files differ from one save to the next.
        elif isinstance(model, (torch := import_torch()).jit.ScriptModule | torch.jit.ScriptFunction):
            self._identity = describe_scripted(model)
            with warnings.catch_warnings(action="ignore"):
                self._packed = _packed_file(ModelFile("scripted", _saved(torch.jit.save, model)))
        elif isinstance(model, torch.export.ExportedProgram):
            self._identity = describe_exported(model, chooses_output=output is not None)
            self._packed = _packed_file(ModelFile("exported", _saved(torch.export.save, model)))
        elif callable(model) and not isinstance(model, type):
            self._identity = {"code": describe_code(model, EXPORT_REMEDY)}
            self._contents = ModelContents(model)
            self._packed = _packed_code(model, self._contents)
        else:
            raise RefusedError(f"model must be a file, a module or a function, but is {model!r}.")
        arguments = {**self._packed.arguments, "output": output}
        self.packed_task = PackedTask(self._packed.network, arguments, uses=self._packed.uses)
        self._trial: Network | None = None  # The driver's copy, while it is being tried.
        self._output_shapes: dict[Shape, Shape] = {}  # What it returned for each window that it was tried on.
        self._crops: dict[Shape, Shape] = {}  # The answer of `crop` for each window.
        self._mode_checked: set[Shape] = set()  # The windows that have passed `require_usable`.
        self._needs_switching: dict[Shape, bool] = {}  # The answer of `_would_train` for each window.

    @property
    def is_onnx(self) -> bool:
        """Whether ONNX Runtime runs it, rather than PyTorch."""
        return self._packed.network is OnnxNetwork

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """A block within which a copy of the model is loaded once at most. Its memory is freed at the end."""
        try:
            yield
        finally:
            if self._trial:
                self._trial = None
                if sum(piece.size for piece in self.packed_task.payload.pieces) > _LARGE_MODEL_BYTES:
                    gc.collect()  # An exported program's parts refer to each other.

    def _loaded(self) -> Network:
        """The driver's copy, on the CPU. It is made from the very bytes that the workers get."""
        if self._trial is None:
            with contextlib.ExitStack() as cleanup:

                def unpacked(shipped: ShippedPath) -> Path:
                    try:
                        path = shipped.unpack()
                    except OSError as error:
                        raise RefusedError(
                            f"cannot store a copy of the model: {error}. Point TMPDIR at a folder that has room."
                        ) from None
                    cleanup.callback(shutil.rmtree, path.parent, ignore_errors=True)
                    return path

                arguments = map_instances(self._packed.arguments, ShippedPath, unpacked)
                network = self._packed.network(**arguments, output=self._output)
                network.load("cpu")
            self._trial = network
        return self._trial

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
        torch = import_torch()
        model, modules = unpack(pack((self._model, self._contents.wrapped_in_training)))
        with contextlib.suppress(Exception), torch.no_grad():  # It may need a GPU.
            in_evaluation_mode(model, "cpu")(torch.from_numpy(np.zeros((1, *window), np.float32)))
        return any(module.training for module in modules)

    def needs_watching(self, window: Shape) -> bool:
        """Whether workers must check its mode, as it is Python code that the driver has not seen run."""
        return self._contents is not None and window not in self._output_shapes

    @functools.cached_property
    def input_shape(self) -> InputShape | None:
        """The shape of a batch that its graph states. None if it states none, or cannot be loaded without a GPU."""
        if self._packed.network in (OnnxNetwork, ExportedNetwork):
            with _refusing_only_faults():
                return self._loaded().input_shape
        return None

    def require_usable(self, window: Shape) -> None:
        """Refuses a model that is stuck in training mode. For one whose channels are given, and that may need a GPU."""
        if window in self._mode_checked:
            return
        with _refusing_only_faults():
            if self._contents is None:
                self._loaded()
            elif self._contents.may_train or not isinstance(self._model, import_torch().nn.Module):
                self._output_shapes[window] = self._predict(np.zeros(window, np.float32), watch=True).shape
        self._mode_checked.add(window)

    def output_shape(self, window: Shape) -> Shape:
        """The shape of its prediction for a window, with the channels first. Found by trying it once on the CPU."""
        if window not in self._output_shapes:
            with _refusing_errors(window):
                zeros = np.zeros(window, np.float32)
                self._output_shapes[window] = self._predict(zeros, watch=self._contents is not None).shape
        return self._output_shapes[window]

    def crop(self, window: Shape) -> Shape:
        """The pixels of a window that its prediction lacks on each side of each axis. Found by trying it."""
        if window not in self._crops:
            with _refusing_errors(window):
                self._crops[window] = find_crop(self._predict, window, self.output_shape(window)[1:])
        return self._crops[window]

    def _predict(self, window: Array, *, watch: bool = False) -> Array:
        """The prediction for one window, on the CPU."""
        return self._loaded()(1, lambda _: window[None], xp=np, half=False, watch=watch)[0]


@contextlib.contextmanager
def _refusing_errors(window: Shape) -> Iterator[None]:
    """Turns whatever a model raises in a trial into a refusal."""
    try:
        yield
    except (RefusedError, FailedError) as error:
        raise RefusedError(str(error)) from None
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise RefusedError(
            f"the model fails on a batch of {format_shape((1, *window))}: {type(error).__name__}: {cause}. "
            "Check window and channel_axis. If it runs on a GPU only, give the channels that it returns."
        ) from None


@contextlib.contextmanager
def _refusing_only_faults() -> Iterator[None]:
    """Ignores what a model raises in a trial, unless it would raise that on a GPU too. The workers check it again."""
    try:
        yield
    except (RefusedError, UnusableModelError) as error:
        raise RefusedError(str(error)) from None
    except Exception:
        pass


def _packed_file(file: ModelFile) -> _Packed:
    is_onnx = file.format == "onnx"
    library = import_onnxruntime() if is_onnx else import_torch()
    # PyTorch complains of an exported program with another suffix.
    shipped = file.shipped if is_onnx else replace(file.shipped, name="model.pt2")
    return _Packed(_NETWORKS[file.format], {"file": shipped}, CodeUses(libraries=frozenset({library.__name__})))


def _packed_code(model: Any, contents: ModelContents) -> _Packed:
    uses = survey_code((model, contents.wrapped), texts=(), ignored=(), secrets=())
    code, weights = pack_with_weights((model, contents.wrapped))
    arguments = {"code": code, "weights": weights, "names": contents.names}
    return _Packed(PythonNetwork, arguments, replace(uses, libraries=uses.libraries | {"torch"}))


def _saved(save: Callable[[Any, io.BytesIO], object], model: Any) -> ShippedPath:
    """The file that one of PyTorch's `save` functions writes for a model."""
    file = io.BytesIO()
    save(model, file)
    return ShippedPath("model", {".": file.getvalue()})
