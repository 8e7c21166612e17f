"""An ONNX model on a worker, which ONNX Runtime runs on that worker's own arrays.

A fixed batch size is filled up with zeros. On a GPU, only the operators that compute shapes may run on the CPU.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import FailedError, RefusedError, install_command
from tilewright.tasks.analysis.infer.heads import UnusableModelError, choose_name
from tilewright.tasks.analysis.infer.network import Network
from tilewright.tasks.compute.arrays import Array

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_INPUT_TYPES = {"tensor(float16)": "float16", "tensor(float)": "float32", "tensor(double)": "float64"}
_OUTPUT_TYPES = _INPUT_TYPES | {
    f"tensor({name})": name
    for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}
# The operators that graphs compute shapes with. ONNX Runtime keeps such work on the host on purpose.
_SHAPE_OPERATORS = frozenset(
    {"Shape", "Size", "Constant", "ConstantOfShape", "Range", "Identity", "Cast", "MemcpyToHost", "MemcpyFromHost"}
    | {"Gather", "ScatterND", "Slice", "Split", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose"}
    | {"Expand", "Tile", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Floor", "Ceil", "Sqrt", "Pow", "Min", "Max"}
    | {"ReduceProd", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Where"}
)


def import_onnxruntime() -> Any:
    """The onnxruntime module. It refuses, and says how to install that, if it is missing."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or it reports each model's use to its makers.
    try:
        import onnxruntime
    except ImportError:
        raise missing_extra("ONNX Runtime") from None
    return onnxruntime


def missing_extra(library: str) -> RefusedError:
    """The refusal of an ONNX model where one of its libraries is not installed."""
    return RefusedError(
        f"an ONNX model needs {library}, here and on each worker. "
        f"Run {install_command('onnx')}, with onnx-gpu in place of onnx for a GPU."
    )


class OnnxNetwork(Network):
    """An ONNX file, with any files of weights beside it."""

    def __init__(self, file: Path, output: str | None) -> None:
        super().__init__(output)
        self._file = file

    def _open(self, device: str) -> None:
        self._session = _cpu_session(self._file) if device == "cpu" else _cuda_session(self._file)
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(each.name for each in inputs) or "none"
            raise UnusableModelError(f"the model's inputs are {names}. Export it with one, the batch of windows.")
        outputs = {each.name: each.type for each in self._session.get_outputs()}
        self._input_name, self._output_name = inputs[0].name, choose_name(list(outputs), self._output)
        if inputs[0].type not in _INPUT_TYPES:
            raise UnusableModelError(f"the model takes {inputs[0].type}. Export it to take float32 or float16.")
        if (output_type := outputs[self._output_name]) not in _OUTPUT_TYPES:
            raise UnusableModelError(f"the model returns {output_type}. Export it to return float32 or float16.")
        self._input_dtype, self._output_dtype = _INPUT_TYPES[inputs[0].type], _OUTPUT_TYPES[output_type]
        lengths = (length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape)
        self.input_shape = tuple(lengths) or None  # A graph need not state even the number of axes.

    def _predict(self, batch: Array, xp: Any, *, half: bool, watch: bool) -> Array:
        with np.errstate(over="ignore"):
            values = xp.ascontiguousarray(batch, self._input_dtype)
        if values.dtype == np.float16 and (xp.isinf(values) != xp.isinf(batch)).any():
            raise FailedError(
                "The model takes float16, which cannot hold the source's values beyond 65504. "
                "Scale them as in the model's training, with normalize or a rescale step."
            )
        if xp is np:
            device, device_id, address = "cpu", 0, values.ctypes.data
        else:
            device, device_id, address = "cuda", values.device.id, values.data.ptr
        binding = self._session.io_binding()
        binding.bind_input(self._input_name, device, device_id, values.dtype.type, list(values.shape), address)
        binding.bind_output(self._output_name, device, device_id)
        self._session.run_with_iobinding(binding)
        result = binding.copy_outputs_to_cpu()[0] if xp is np else self._device_output(binding, xp)
        return result if result.dtype == np.float16 else result.astype(np.float32, copy=False)

    def _device_output(self, binding: Any, xp: Any) -> Array:
        """A CuPy view of the output. Once that is dropped, ONNX Runtime reuses its memory on the same stream."""
        (value,) = binding.get_outputs()
        memory = xp.cuda.UnownedMemory(value.data_ptr(), value.tensor_size_in_bytes(), owner=(value, binding))
        return xp.ndarray(tuple(value.shape()), self._output_dtype, xp.cuda.MemoryPointer(memory, 0))


def _session(file: Path, provider: str, provider_options: dict[str, str]) -> Any:
    """A session that never answers an error by going on with the CPU, as it would by default."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised too.
    threads = os.environ.get("OMP_NUM_THREADS", "")  # A worker's share of the cores. ONNX Runtime would take them all.
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The codecs need the cores meanwhile.
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return onnxruntime.InferenceSession(str(file), options, [(provider, provider_options)], enable_fallback=False)


def _cpu_session(file: Path) -> Any:
    return _session(file, _CPU, {})


def _cuda_session(file: Path) -> Any:
    """A session on the current GPU and CUDA stream. It fails if any of the model would run on the CPU instead."""
    onnxruntime = import_onnxruntime()
    if _CUDA not in onnxruntime.get_available_providers():
        raise FailedError(
            "This worker's ONNX Runtime has no CUDA. Use --device cpu, or run `pip uninstall onnxruntime` and then "
            f"{install_command('onnx-gpu')}."
        )
    import cupy

    onnxruntime.preload_dlls()  # It finds CUDA's libraries and cuDNN among the installed packages.
    provider_options = {
        "device_id": str(cupy.cuda.Device().id),
        "user_compute_stream": str(cupy.cuda.get_current_stream().ptr),
        "arena_extend_strategy": "kSameAsRequested",  # Its default doubles, and the GPU is shared with CuPy.
    }
    session = _session(file, _CUDA, provider_options)
    require_cuda(session.get_providers(), session.get_provider_graph_assignment_info())
    return session


def require_cuda(providers: Iterable[str], subgraphs: Iterable[Any]) -> None:
    """Fails unless a session with these providers, and its graph so divided, computes on the GPU."""
    if _CUDA not in providers:
        raise FailedError(
            "ONNX Runtime could not start CUDA on this worker. Check that its build suits the driver, "
            "and that cuDNN is installed, or use --device cpu."
        )
    on_cpu = {node.op_type for subgraph in subgraphs if subgraph.ep_name == _CPU for node in subgraph.get_nodes()}
    if operators := sorted(on_cpu - _SHAPE_OPERATORS):
        raise FailedError(
            f"ONNX Runtime would run the model's {', '.join(operators)} on the CPU, as it has no CUDA kernel for that. "
            "Export the model for an earlier opset, upgrade ONNX Runtime, or use --device cpu."
        )
