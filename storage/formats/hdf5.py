"""The reader of a dataset in an HDF5 file."""

import contextlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box
from tilewright.storage.formats.array_file import MAX_LISTED, ArrayFile, choose_chunks, format_listing, import_optional
from tilewright.storage.formats.cf_attributes import dataset_value_attributes
from tilewright.storage.formats.hdf5_access import find_node, open_hdf5, read_unit, require_readable


class Hdf5Dataset(ArrayFile):
    """One dataset of an HDF5 file, with the values that h5py reads.

    Axes are named if every dimension has a label, or by ilastik's `axistags`. `element_size_um` gives the pixel size,
    and makes three unnamed axes z, y and x. Besides packing and missing values, the only other attribute kept is
    `units`.

    h5py decodes on one core in each process, so a compressed file is read faster by more workers, not by more threads.
    """

    format_name = "HDF5"
    suffixes = (".h5", ".hdf5")
    signatures = (b"\x89HDF\r\n\x1a\n",)
    takes_inner_path = True

    def __init__(self, path: str, inner_path: str = "") -> None:
        """`inner_path` is the dataset's name. It may be empty if the file has just one."""
        super().__init__(path)
        with open_hdf5(path) as file:
            self._name = inner_path or _only_dataset(file, path)
            dataset = _open_dataset(file, path, self._name)
            require_readable(dataset, path)
            self.shape = dataset.shape
            self.dtype = np.dtype(dataset.dtype.str)  # Without h5py's notes, such as the names of an enumeration.
            self.names = _axis_names(dataset)
            self.attributes, missing = dataset_value_attributes(dataset.attrs, self.dtype, f"{path}/{self._name}")
            sizes = np.ravel(dataset.attrs.get("element_size_um", ()))  # As Fiji's HDF5 plugin writes it.
            names = self.names or tuple("zyx" if dataset.ndim == 3 else "")
            if len(sizes) == 3 and sizes.dtype.kind in "iuf" and (sizes > 0).all() and set("zyx") <= set(names):
                self.names = names
                self.attributes["pixel_size"] = dict(zip("zyx", map(float, sizes.astype(str)), strict=True))
                self.attributes["pixel_size_units"] = dict.fromkeys("zyx", "µm")
            has_fill = dataset.id.get_create_plist().fill_value_defined()
            unwritten = dataset.fillvalue.item() if has_fill else 0
            self.fill = unwritten if missing is None else missing
            self.chunks = choose_chunks(self.shape, read_unit(dataset), self.dtype.itemsize, self.names)

    def read(self, box: Box) -> NDArray[Any]:
        with open_hdf5(self.path) as file:
            dataset = file[self._name]
            return np.asarray(dataset[box.slices()]) if self.shape else np.reshape(dataset[()], 1)


def _only_dataset(file: Any, path: str) -> str:
    """The name of a file's one dataset. Refuses a file with more, or with none."""
    names = _first_datasets(file, path)
    if len(names) != 1:
        raise RefusedError(_choose_dataset(path, names))
    return names[0]


def _open_dataset(file: Any, path: str, name: str) -> Any:
    """The dataset with this name. Refuses a group, or a name that the file does not have."""
    h5py = import_optional("h5py", "hdf5", path)
    node = find_node(file, path, name)
    if isinstance(node, h5py.Dataset):
        return node
    if isinstance(node, h5py.Group):
        members = [f"{name}/{member}" for member in _first_datasets(node, path)]
        raise RefusedError(f"{name} is a group. {_choose_dataset(path, members or _first_datasets(file, path))}")
    raise RefusedError(f"There is no dataset {name}. {_choose_dataset(path, _first_datasets(file, path))}")


def _choose_dataset(path: str, names: list[str]) -> str:
    """The message that asks for one of these datasets."""
    if not names:
        return f"{path} has no datasets. Give another file."
    return f"Choose a dataset of {path}, as in {path}/{names[0]}. It has {format_listing(names)}."


def _first_datasets(group: Any, path: str) -> list[str]:
    """The names of the datasets below a group, up to one more than a message lists. Links to other files count."""
    h5py = import_optional("h5py", "hdf5", path)
    links: list[tuple[str, Any]] = []
    group.visititems_links(lambda name, link: links.append((name, link)))
    names = []
    for name, link in links:
        is_dataset = isinstance(link, h5py.HardLink) and isinstance(group[name], h5py.Dataset)
        if is_dataset or isinstance(link, h5py.ExternalLink):
            names.append(name)
        if len(names) > MAX_LISTED:
            break
    return names


def _axis_names(dataset: Any) -> tuple[str, ...] | None:
    """The labels of a dataset's dimensions, if each has one of its own."""
    stated = np.ravel(dataset.attrs.get("DIMENSION_LABELS", ())).tolist()
    if not stated:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # As ilastik writes them.
            stated = [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    labels = tuple(label.decode(errors="replace") if isinstance(label, bytes) else str(label) for label in stated)
    return labels if labels and all(labels) and len(set(labels)) == len(labels) == dataset.ndim else None
