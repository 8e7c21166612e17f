"""Reads a model's file, tells its format, and finds the files of weights that an ONNX model keeps beside it.

Those must lie in the model's folder or below it. They travel to the workers, and count in the job as the model does.
"""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.tasks.analysis.infer.onnx_network import missing_extra
from tilewright.tasks.usercode.shipped_files import ShippedPath

ModelFormat = Literal["exported", "scripted", "onnx"]


class ModelFile(NamedTuple):
    """A saved model, as it was when the run began."""

    format: ModelFormat
    shipped: ShippedPath  # The file, and any that it refers to.


def read_model_file(path: Path) -> ModelFile:
    """Reads a model's files. Refuses those of an unknown format, and an ONNX model in training mode."""
    path = path.expanduser()
    if path.is_dir():
        raise RefusedError(f"{path} is a folder. Give the model's file.")
    shipped = ShippedPath.read(path)
    data = shipped.files["."]
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"archive_format", "serialized_exported_program.json"}:
            return ModelFile("exported", shipped)
        if "constants.pkl" in names:
            return ModelFile("scripted", shipped)
    if path.suffix.lower() == ".onnx" or data.startswith(b"\x08"):  # That is the tag of ONNX's first field.
        parts = list(_graph_parts(_parse_onnx(data, path)))
        _require_evaluation_mode(parts)
        weights = {f"../{location}": _read_weights(path, location) for location in _weight_locations(parts)}
        return ModelFile("onnx", ShippedPath(shipped.name, shipped.files | weights))
    raise RefusedError(
        "the model's file is not an exported program, TorchScript or ONNX. Weights alone, as torch.save writes them, "
        "lack the network: save that with torch.export.save, or in Python pass the module itself."
    )


def _parse_onnx(data: bytes, path: Path) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise missing_extra("the onnx package") from None
    with contextlib.suppress(DecodeError):
        model = onnx.load_model_from_string(data)
        if model.HasField("graph"):
            return model
    raise RefusedError(f"{path} is not an ONNX model, or is cut short. Export or download it again.")


def _kind(part: Any) -> str:
    return str(part.DESCRIPTOR.name)


def _graph_parts(message: Any) -> Iterator[Any]:
    """A protobuf message and all within it, down to the tensors: those of subgraphs, attributes and functions too."""
    yield message
    if _kind(message) == "TensorProto":  # Listing its fields would copy its data.
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _graph_parts(inner)


def _weight_locations(parts: Sequence[Any]) -> list[str]:
    """The files that hold the data of a model's tensors, relative to its folder."""
    external = (part for part in parts if _kind(part) == "TensorProto" and part.data_location == part.EXTERNAL)
    entries = (entry for tensor in external for entry in tensor.external_data)
    return sorted({os.path.normpath(entry.value) for entry in entries if entry.key == "location"})


def _read_weights(model: Path, location: str) -> bytes:
    # A model must not make the run read, send or overwrite other files.
    if os.path.isabs(location) or location.split(os.sep)[0] == os.pardir:
        raise RefusedError(f"{model} keeps weights in {location}, outside its folder. Save them beside it.")
    try:
        return (model.parent / location).read_bytes()
    except OSError as error:
        raise RefusedError(
            f"{model} keeps weights in {error.filename}, which cannot be read: {error.strerror}. "
            "Copy that file along with the model, under the name that it was saved with."
        ) from None


def _require_evaluation_mode(parts: Sequence[Any]) -> None:
    """Refuses a graph that drops values at random, or normalises by the batch."""
    from onnx.numpy_helper import to_array

    nodes = [part for part in parts if _kind(part) == "NodeProto"]
    constants = {part.name: part for part in parts if _kind(part) == "TensorProto"}
    constants |= {node.output[0]: each.t for node in nodes if node.op_type == "Constant" for each in node.attribute}

    def is_zero(name: str) -> bool:
        tensor = constants.get(name)
        is_known = tensor is not None and tensor.data_type and tensor.data_location != tensor.EXTERNAL
        return bool(is_known and tensor is not None and not to_array(tensor).any())

    for node in nodes:
        if node.op_type == "Dropout":
            ratio, training = [*node.input, "", ""][1:3]
            is_training = training and not is_zero(training) and not is_zero(ratio)
        else:
            has_mode = any(each.name == "training_mode" and each.i for each in node.attribute)
            is_training = node.op_type == "BatchNormalization" and (has_mode or any(node.output[1:]))
        if is_training:
            raise RefusedError(
                f"the model was saved in training mode, in which {node.op_type} gives other results. "
                "Call its .eval() before exporting it."
            )
