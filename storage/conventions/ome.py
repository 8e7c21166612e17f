"""OME-Zarr images, plates and bioformats2raw collections: finds their arrays, and describes the results."""

import itertools
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import group_attributes, is_inner_path
from tilewright.storage.arrays.metadata import Document
from tilewright.storage.conventions.attributes import ATTRIBUTE, portable
from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.group_contents import GroupContents, group_documents
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.stores.store import Store

_COLLECTION = "bioformats2raw.layout"
_KEYS = ("multiscales", "omero", "image-label", "plate", "well", "series", _COLLECTION)
_XML = "OME/METADATA.ome.xml"
_PIXEL_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)},
    "bool": "bit",
    "float32": "float",
    "float64": "double",
    "complex64": "complex",
    "complex128": "double-complex",
}


@dataclass(frozen=True)
class Images:
    store: Store
    groups: dict[str, Document]  # The attributes of each group by its path, parents first, as 0.4 has them.
    levels: dict[str, str]  # For each image's path, the path of its full resolution.

    @classmethod
    def around(cls, store: Store, path: str) -> "Images":
        """For an array that is no image yet. Its product's placement will give the axes."""
        return cls(store, {"": {"multiscales": [{"axes": [], "datasets": [{"path": path}]}]}}, {"": path})

    def placement(self, image: str) -> Placement:
        multiscale = self.groups[image]["multiscales"][0]
        return Placement.of_level(_axes(multiscale), multiscale, multiscale["datasets"][0])

    def axes(self, image: str) -> tuple[str, ...]:
        return tuple(axis["name"] for axis in _axes(self.groups[image]["multiscales"][0]))

    def contents(self, results: Mapping[str, OutputDescription]) -> GroupContents:
        """For a copy of the hierarchy that has these arrays as its full resolutions."""
        zarr_format = next(iter(results.values())).metadata.layout.zarr_format
        described = {}
        for path, attributes in self.groups.items():
            if path in self.levels:
                attributes = _image(attributes, results[self.levels[path]])
            described[path] = portable(_versioned(attributes, zarr_format))
        contents = GroupContents(described.pop(""))
        for path, attributes in described.items():
            contents.documents |= group_documents(path, attributes, zarr_format)
        same_cells = not any(product.array.from_source.changes for product in results.values())
        if _COLLECTION in self.groups[""] and same_cells and (xml := self.store.get(_XML)):
            types = [results[level].metadata.layout.dtype.name for level in self.levels.values()]
            if xml := _retyped(xml, types, all(product.array.source_units for product in results.values())):
                contents.documents[_XML] = xml
        return contents


def find_images(store: Store) -> Images | None:
    """None unless the store is an OME-Zarr image, or a group of them."""
    root = _read(store)
    if not root or not {"multiscales", "plate", "well", _COLLECTION} & set(root):
        return None
    images = Images(store, {"": root}, {})
    try:
        _gather(images, "")
    except (LookupError, TypeError, AttributeError) as error:
        raise RefusedError(
            f"The OME-Zarr metadata of {store} is not that of version 0.4 or 0.5 ({error!r}). "
            "Give the path of one of its arrays."
        ) from None
    if not images.levels:
        raise RefusedError(f"{store} is an OME-Zarr group with no image in it.")
    return images


def _read(store: Store) -> Document | None:
    if (attributes := group_attributes(store)) is None:
        return None
    ome = attributes.get("ome")
    if isinstance(ome, dict):
        attributes = {**attributes, **{key: value for key, value in ome.items() if key != "version"}}
    return {key: value for key, value in attributes.items() if key not in ("ome", ATTRIBUTE)}


def _gather(images: Images, path: str) -> None:
    store, attributes = images.store, images.groups[path]
    if "multiscales" in attributes:
        multiscale = attributes["multiscales"][0]
        _axes(multiscale)
        images.levels[path] = _add_parents(images, path, multiscale["datasets"][0]["path"])
        return
    names = []
    if _COLLECTION in attributes and not path and (index := _read(store.child("OME"))) is not None:
        images.groups["OME"] = index
        names = index.get("series", [])
    if "plate" in attributes:
        names = [well["path"] for well in attributes["plate"]["wells"]]
    elif "well" in attributes:
        names = [image["path"] for image in attributes["well"]["images"]]
    elif _COLLECTION not in attributes:
        raise RefusedError(f"{store.path(path)} is listed as an image or a well, but is neither. Restore it.")
    elif not names:
        numbers = map(str, itertools.count())
        names = list(itertools.takewhile(lambda name: _read(store.child(posixpath.join(path, name))), numbers))
    paths = [_add_parents(images, path, name) for name in names]
    for inner, found in zip(paths, store.map(lambda each: _read(store.child(each)), paths), strict=True):
        if found is None:
            raise RefusedError(f"{store.path(inner)} is listed in the OME-Zarr metadata, but is missing. Restore it.")
        images.groups[inner] = found
        _gather(images, inner)


def _add_parents(images: Images, parent: str, name: str) -> str:
    """Notes the groups between a group and a path in it, such as a plate's rows, and returns the whole path."""
    if not is_inner_path(name := name.removeprefix("./").rstrip("/")):
        raise RefusedError(f"The OME-Zarr metadata of {images.store.path(parent)} lists {name!r}, which is not in it.")
    for part in name.split("/")[:-1]:
        if (parent := posixpath.join(parent, part)) not in images.groups:
            images.groups[parent] = _read(images.store.child(parent)) or {}
    return posixpath.join(parent, posixpath.basename(name))


def _axes(multiscale: Document) -> list[Document]:
    """Before 0.4 they were names, and before 0.3 always these five."""
    axes = "tczyx" if multiscale.get("version") in ("0.1", "0.2") else multiscale["axes"]
    typed = ({"name": axis, "type": axis_type(axis)} if isinstance(axis, str) else axis for axis in axes)
    return [{"name": axis["name"], **axis} for axis in typed]


def _image(attributes: Document, product: OutputDescription) -> Document:
    source, array = attributes["multiscales"][0], product.array
    axes, level = _axes(source), source["datasets"][0]
    unscaled = {"coordinateTransformations": [{"type": "scale", "scale": [1.0] * len(axes)}]}
    # These two say how the source's lower resolutions were made.
    multiscale = {key: value for key, value in source.items() if key not in ("type", "metadata")}
    multiscale |= {"axes": axes, "datasets": [unscaled | level | {"path": level["path"].removeprefix("./")}]}
    if product.placement:
        multiscale |= _placed(product, product.placement, multiscale["datasets"][0]["path"])
    kept = {key: value for key, value in attributes.items() if array.source_units or key == "omero"}
    if not array.source_values:
        kept.pop("image-label", None)
    if array.categorical:
        kept.setdefault("image-label", {})
    if None in (*product.array.from_source.followers, *(axis.origin for axis in product.array.from_source.axes)):
        kept.pop("omero", None)  # The channels may be others.
    if not array.source_units and isinstance(omero := kept.get("omero"), dict):
        window = _window(product.metadata.layout.dtype, array)
        kept["omero"] = omero | {"channels": [channel | {"window": window} for channel in omero.get("channels", [])]}
    return kept | {"multiscales": [multiscale]}


def _placed(product: OutputDescription, placement: Placement, path: str) -> Document:
    places = {path: placement}
    places |= {posixpath.join(posixpath.dirname(path), level.name): level.placement for level in product.levels}
    datasets = [{"path": key, "coordinateTransformations": each.own.describe()} for key, each in places.items()]
    described = {"axes": list(placement.axes), "datasets": datasets} | (
        {"type": product.method} if product.levels else {}
    )
    return described | ({"coordinateTransformations": placement.shared.describe()} if placement.shared else {})


def _window(dtype: np.dtype[Any], array: ArrayDescription) -> Document:
    """A channel must have one, and the values are not known yet."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" and not array.binary else (0, 1)
    return {"min": low, "max": high, "start": low, "end": high}


def _versioned(attributes: Document, zarr_format: int) -> Document:
    """Zarr 2 goes with OME-Zarr 0.4, which has a version in each part. 0.5 has one, and a namespace."""

    def part(value: Any) -> Any:
        if isinstance(value, list):
            return [part(each) for each in value]
        if not isinstance(value, dict):
            return value
        bare = {key: each for key, each in value.items() if key != "version"}
        return bare | {"version": "0.4"} if zarr_format == 2 else bare

    ome = {key: part(value) for key, value in attributes.items() if key in _KEYS}
    if zarr_format == 3 and "plate" in ome:  # Its readers still look for one here.
        ome["plate"]["version"] = "0.5"
    others = {key: value for key, value in attributes.items() if key not in _KEYS}
    return others | ({"ome": {"version": "0.5", **ome}} if ome and zarr_format == 3 else ome)


def _retyped(xml: bytes, dtypes: list[str], keeps_meaning: bool) -> bytes | None:
    """OME-XML with the pixel types of the results, or None if it cannot state them."""
    pixels = re.compile(rb"<(?:\w+:)?Pixels\s[^>]*>")
    if not set(dtypes) <= set(_PIXEL_TYPES) or (len(set(dtypes)) > 1 and len(pixels.findall(xml)) != len(dtypes)):
        return None
    types = itertools.cycle(dtypes)

    def mended(match: re.Match[bytes]) -> bytes:
        tag = re.sub(rb"""(?<=\s)Type=["'][^"']*["']""", f'Type="{_PIXEL_TYPES[next(types)]}"'.encode(), match[0])
        return tag if keeps_meaning else re.sub(rb"""\sSignificantBits=["']\d+["']""", b"", tag)

    return pixels.sub(mended, xml)
