"""Packs a Python model with its large tensors as files beside the pickle.

Within a pickle each tensor would be in memory several times: while it is packed, in a worker's inbox, and while it is
unpacked. A file goes to the worker's disk, and is read straight into its tensor.
"""

import pickle
from pathlib import Path
from typing import Any

from tilewright.tasks.usercode.shipped_files import ShippedPath
from tilewright.tasks.usercode.shipping import Pickler, pack, unpack

_MIN_FILE_BYTES = 1 << 18  # A smaller tensor stays in the pickle.


def pack_with_weights(model: object) -> tuple[bytes, ShippedPath | None]:
    """The pickled model, and a folder of its large tensors as they are now, if it has any."""
    import torch

    files: dict[str, bytes] = {}
    references: dict[int, tuple[object, object]] = {}  # By id. Each holds its tensor, so that the id stays unique.

    class TensorSeparator(Pickler):
        """Pickles a reference in place of each large, plain tensor."""

        def __init__(self, stream: Any) -> None:
            super().__init__(stream)
            files.clear()  # `pack` may start again.
            references.clear()

        def persistent_id(self, obj: Any) -> object:
            if type(obj) is not torch.Tensor or not _is_plain(obj) or obj.nbytes < _MIN_FILE_BYTES:
                return None
            if id(obj) not in references:
                name = str(len(files))
                files[name] = _bytes_of(obj).tobytes()
                references[id(obj)] = (name, obj.dtype, tuple(obj.shape)), obj
            return references[id(obj)][0]

    code = pack(model, TensorSeparator)
    weights = ShippedPath("weights", dict(files)) if files else None
    files.clear()  # The class refers to itself, so it would hold them until garbage is collected.
    references.clear()
    return code, weights


def unpack_with_weights(code: bytes, folder: Path | None) -> Any:
    """Rebuilds what `pack_with_weights` was given."""
    import torch

    tensors: dict[str, Any] = {}

    class TensorReader(pickle.Unpickler):
        """Reads the tensor of each reference, once."""

        def persistent_load(self, reference: Any) -> Any:
            name, dtype, shape = reference
            if name not in tensors:
                assert folder
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
                with (folder / name).open("rb") as file:
                    if file.readinto(_bytes_of(tensors[name])) != tensors[name].nbytes:
                        raise OSError(f"{file.name}, a copy of the model's weights, is too short")
            return tensors[name]

    model = unpack(code, TensorReader)
    tensors.clear()  # The class would hold them on the host after the model has moved to a GPU.
    return model


def _is_plain(tensor: Any) -> bool:
    """Whether a tensor is no more than its type, its shape and its bytes in C order."""
    import torch

    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    has_more = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return bool(tensor.is_contiguous() and not has_more)


def _bytes_of(tensor: Any) -> Any:
    """A NumPy view of a plain tensor's bytes."""
    import torch

    return tensor.view(-1).view(torch.uint8).numpy()
