"""A variable of an xarray or GDAL store, and what must go with it: coordinates, their bounds, and the CRS."""

import functools
import warnings
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import group_attributes, is_inner_path
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import (
    XARRAY_NAMES,
    Document,
    Metadata,
    documents,
    dump,
    read_metadata,
)
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.regrid import Regrid, without_grid
from tilewright.storage.conventions.attributes import ATTRIBUTE, inherit, is_statistic, portable
from tilewright.storage.conventions.axes import is_image_level
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.raw_array import REFERENCES, RawArray, referenced
from tilewright.storage.stores.store import Store

_SIDECAR = "pam.aux.xml"

# For each dimension that a job changes: its scale and new length, or None if it is gone or new.
Changes = dict[str | None, tuple[Fraction, int] | None]


@dataclass(frozen=True)
class Variable:
    store: Store  # The group.
    name: str

    def fitted(self, result: Metadata, regrid: Regrid) -> Metadata:
        """Without references to coordinates that a change of axes has left behind."""
        found = self._companions(result, [], regrid)
        names = [name for name in str(result.attributes.get("coordinates", "")).split() if name in found]
        lost = [key for key in REFERENCES if not set(referenced({key: result.attributes.get(key)})) <= set(found)]
        attributes = {key: value for key, value in result.attributes.items() if key not in lost}
        return replace(result, attributes=attributes | ({"coordinates": " ".join(names)} if names else {}))

    def contents(self, product: OutputDescription) -> GroupContents:
        """For a store that has this result as its one variable."""
        result = product.metadata
        attributes = {
            key: value
            for key, value in (group_attributes(self.store) or {}).items()
            if key not in (ATTRIBUTE, "multiscales")
            and not key.lower().startswith("_nczarr")
            and (product.array.source_values or not is_statistic(key))
        }
        shared = str(attributes.pop("coordinates", "")).split()
        companions = self._companions(result, shared, product.array.from_source)
        if shared := [name for name in shared if name in companions]:
            attributes["coordinates"] = " ".join(shared)
        contents = GroupContents(
            portable(without_grid(attributes) if product.array.from_source.changes else attributes)
        )
        for name, array in companions.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    _add(contents, name, array, result.layout.zarr_format)
            except (OSError, RefusedError):
                raise
            except Exception as error:  # zarr-python raises many kinds.
                raise RefusedError(f"Cannot read {array.store}, a coordinate of {self.name}: {error}") from None
        contents.consolidate(self.name, result)
        if sidecar := self._sidecar():
            contents.documents[_SIDECAR] = sidecar
        return contents

    def _companions(self, result: Metadata, shared: list[str], regrid: Regrid) -> dict[str, RawArray]:
        found: dict[str, RawArray] = {}
        changed = self._changed(result, regrid)
        names = [*map(str, result.names or ()), *referenced(result.attributes)]
        queue, seen = [*names, *shared], {self.name}
        for name in queue:
            if name in seen or "/" in name or not is_inner_path(name):
                continue
            seen.add(name)
            if (array := RawArray.at(self.store.child(name))) is None:
                continue
            if name in shared and name not in names and not set(array.dimensions) <= set(result.names or ()):
                continue
            mark = array.attributes.get(ATTRIBUTE)
            if isinstance(mark, dict) and mark.get("state") != "complete":
                raise RefusedError(f"{array.store} is the unfinished output of another job. Finish that job first.")
            if changed and (array := _following(array, changed)) is None:
                continue
            found[name] = array
            queue += [*map(str, array.dimensions), *referenced(array.attributes)]
        return found

    def _changed(self, result: Metadata, regrid: Regrid) -> Changes:
        if not regrid.changes:
            return {}
        changed: Changes = dict.fromkeys(read_metadata(self.store.child(self.name)).names or ())
        for name, axis, length in zip(result.names or (), regrid.axes, result.layout.shape, strict=True):
            changed[name] = None if axis.origin is None else (axis.scale, length)
        return {name: change for name, change in changed.items() if not change or change[0] != 1}

    def _sidecar(self) -> bytes | None:
        """GDAL keeps the CRS of several bands in a file of its own, along with statistics."""
        try:
            root = ElementTree.fromstring(self.store.get(_SIDECAR) or b"<PAMDataset/>")
        except ElementTree.ParseError as error:
            raise RefusedError(f"{self.store.path(_SIDECAR)} is not valid XML ({error}). Restore that file.") from None
        kept = ElementTree.Element(root.tag)
        for array in root.findall("Array"):
            if f"/{self.name} " in f"{array.get('name')} " and (systems := array.findall("SRS")):
                ElementTree.SubElement(kept, array.tag, array.attrib).extend(systems)
        return ElementTree.tostring(kept, encoding="unicode").encode() if len(kept) else None


def find_variable(store: Store) -> Variable | None:
    """None unless the store is an array with named dimensions, in a group that is no OME-Zarr image."""
    array = RawArray.at(store)
    if array is None or not array.dimensions or None in array.dimensions:
        return None
    above, name = store.split()
    if not is_inner_path(name) or group_attributes(above, optional=True) is None:
        return None
    return None if is_image_level(store, len(array.dimensions)) else Variable(above, name)


def require_same_grid(store: Store, result: Metadata) -> None:
    """One variable of another length than its coordinate stops xarray from opening the whole group."""
    above, own = store.split()
    if not result.names or group_attributes(above, optional=True) is None:
        return
    for name, length in zip(result.names, result.layout.shape, strict=True):
        array = RawArray.at(above.child(name)) if name and name != own and is_inner_path(name) else None
        if array and array.dimensions == [name] and (stated := array.document["shape"][0]) != length:
            raise RefusedError(
                f"The result has {length:,} cells along {name}, but in {above} that coordinate has {stated:,}, "
                "so xarray could no longer open the group. Choose an output outside it."
            )


def _following(array: RawArray, changed: Changes) -> RawArray | None:
    """A coordinate on the result's grid. Only one that runs steadily along one axis can be moved to it."""
    rescaled = any(changed.values())
    if not (touched := [changed[name] for name in array.dimensions if name in changed]):
        return replace(array, attributes=without_grid(array.attributes)) if rescaled else array
    if len(array.dimensions) > 1 or touched[0] is None:
        return None
    with warnings.catch_warnings(action="ignore"):
        values, (scale, length) = array.opened()[...], touched[0]
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return None
    steps = np.diff(values := values.astype(np.float64))
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    centres = (np.arange(length) + 0.5) / float(scale) - 0.5
    below = centres.astype(int).clip(0, len(steps) - 1)
    moved = values[below] + steps[below] * (centres - below)
    stale = ("bounds", "climatology", "_FillValue", "missing_value", "resolution", XARRAY_NAMES)
    attributes = {key: value for key, value in array.attributes.items() if key not in stale and not is_statistic(key)}
    return RawArray.of(array.store, coordinate(array.dimensions[0], moved, attributes, array.document["zarr_format"]))


def coordinate(name: str, values: NDArray[np.float64], attributes: Document, zarr_format: int) -> dict[str, bytes]:
    """The files of a one-chunk array. Its chunk comes last."""
    layout = Layout.plain(values.shape, values.dtype, values.shape, np.float64(np.nan).tobytes(), zarr_format)
    return documents(Metadata(layout, (name,), attributes)) | {layout.key((0,)): values.tobytes()}


def _add(contents: GroupContents, name: str, array: RawArray, zarr_format: int) -> None:
    attributes = portable({key: value for key, value in array.attributes.items() if key != ATTRIBUTE})
    if array.document["zarr_format"] != zarr_format:
        files, chunks = _converted(array, attributes, zarr_format)
        contents.chunks |= {f"{name}/{key}": functools.partial(chunks.get, key) for key in chunks}
    else:
        files = {".zattrs": dump(attributes), ".zarray": dump(array.document)}
        if zarr_format == 3:
            files = {"zarr.json": dump(array.document | {"attributes": attributes})}
        contents.chunks |= {f"{name}/{key}": functools.partial(array.get, key) for key in array.keys()}  # noqa: SIM118
    contents.documents |= {f"{name}/{key}": data for key, data in files.items()}


def _converted(array: RawArray, attributes: Document, zarr_format: int) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The metadata files and the chunks in the other format. They are uncompressed, which every reader takes."""
    import zarr
    from zarr.core.buffer import cpu

    source = array.opened()
    if array.chunks:
        attributes.pop(XARRAY_NAMES, None)
        *described, chunk = coordinate(array.dimensions[0], source[...], attributes, zarr_format).items()
        return dict(described), dict([chunk])
    objects: dict[str, Any] = {}
    if source.dtype.kind in "biufc":
        before = replace(read_metadata(array.store), names=tuple(array.dimensions))
        layout = derive_layout(
            before.layout, before.layout.dtype, shards=(), compressor="none", zarr_format=zarr_format
        )
        metadata = inherit(
            before,
            layout,
            ArrayDescription(layout.shape, layout.dtype, (None,) * len(layout.shape), ("space",) * len(layout.shape)),
        )
        objects |= {key: cpu.Buffer.from_bytes(data) for key, data in documents(metadata).items()}
        target = zarr.open_array(objects, mode="r+")
    else:
        attributes.pop(XARRAY_NAMES, None)
        target = zarr.create_array(
            objects,
            shape=source.shape,
            chunks=source.chunks,
            dtype=source.metadata.dtype,
            compressors=None,
            fill_value=None,
            zarr_format=2 if zarr_format == 2 else 3,
            attributes=attributes | ({XARRAY_NAMES: array.dimensions} if zarr_format == 2 else {}),
            dimension_names=array.dimensions if zarr_format == 3 else None,
        )
    files = {key: data.to_bytes() for key, data in objects.items()}
    target.with_config({"write_empty_chunks": True})[...] = source[...]
    return files, {key: data.to_bytes() for key, data in objects.items() if key not in files}
