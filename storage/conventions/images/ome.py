"""Finds the images in an OME-Zarr source: one image, a plate, a well or a bioformats2raw collection."""

import itertools
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import Document, group_attributes, is_inner_path
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE, json_safe
from tilewright.storage.conventions.axes import ImageLevel, multiscale_axes
from tilewright.storage.conventions.group_contents import GroupContents, group_documents
from tilewright.storage.conventions.images.ome_output import (
    COLLECTION_KEY,
    image_attributes,
    retype_ome_xml,
    with_ome_version,
)
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.stores.store import Store

_OME_XML_PATH = "OME/METADATA.ome.xml"


@dataclass(frozen=True)
class OmeHierarchy:
    """An OME-Zarr hierarchy and the images in it. Paths are within `store`, and that of its root is empty."""

    store: Store
    groups: dict[str, Document]  # The attributes of each group by its path, parents first, as version 0.4 has them.
    full_resolutions: dict[str, str]  # For each image's path, the path of its full resolution.

    @classmethod
    def wrapping_array(cls, store: Store, path: str) -> "OmeHierarchy":
        """A hierarchy of one image, for an array that is no image yet. Its output's placement will give the axes."""
        return cls(store, {"": {"multiscales": [{"axes": [], "datasets": [{"path": path}]}]}}, {"": path})

    def placement(self, image: str) -> Placement:
        """The placement of the full resolution of the image at this path."""
        multiscale = self.groups[image]["multiscales"][0]
        return Placement.of_level(ImageLevel(multiscale_axes(multiscale), multiscale, multiscale["datasets"][0]))

    def axes(self, image: str) -> tuple[str, ...]:
        """The names of the axes of the image at this path."""
        return tuple(axis["name"] for axis in multiscale_axes(self.groups[image]["multiscales"][0]))

    def group_contents(self, outputs: Mapping[str, OutputDescription]) -> GroupContents:
        """The metadata of a copy of the hierarchy that has these outputs, by path, as its full resolutions."""
        zarr_format = next(iter(outputs.values())).metadata.layout.zarr_format
        output_groups = {}
        for path, attributes in self.groups.items():
            if path in self.full_resolutions:
                attributes = image_attributes(attributes, outputs[self.full_resolutions[path]])
            output_groups[path] = json_safe(with_ome_version(attributes, zarr_format))
        contents = GroupContents(output_groups.pop(""))
        for path, attributes in output_groups.items():
            contents.documents |= group_documents(path, attributes, zarr_format)
        if xml := self._output_xml(outputs):
            contents.documents[_OME_XML_PATH] = xml
        return contents

    def _output_xml(self, outputs: Mapping[str, OutputDescription]) -> bytes | None:
        """A collection's OME-XML for these outputs. None if it has none, or if that cannot describe them."""
        grid_changes = any(output.array.from_source.changes for output in outputs.values())
        is_resized = any("pixel_size" in output.metadata.attributes for output in outputs.values())
        if grid_changes or is_resized or COLLECTION_KEY not in self.groups[""]:
            return None
        xml = self.store.get(_OME_XML_PATH)
        if not xml:
            return None
        dtypes = [outputs[path].metadata.layout.dtype.name for path in self.full_resolutions.values()]
        return retype_ome_xml(xml, dtypes, keeps_units=all(output.array.source_units for output in outputs.values()))


def find_images(store: Store) -> OmeHierarchy | None:
    """The hierarchy at a store, or None unless it is an OME-Zarr image or a group of them."""
    root = _read_group(store)
    if not root or not {"multiscales", "plate", "well", COLLECTION_KEY} & set(root):
        return None
    images = OmeHierarchy(store, {"": root}, {})
    try:
        _collect_images(images, "")
    except (LookupError, TypeError, AttributeError) as error:
        raise RefusedError(
            f"The OME-Zarr metadata of {store} is not that of version 0.4 or 0.5 ({error!r}). "
            "Give the path of one of its arrays."
        ) from None
    if not images.full_resolutions:
        raise RefusedError(f"{store} is an OME-Zarr group with no image in it.")
    return images


def _read_group(store: Store) -> Document | None:
    """A group's attributes as version 0.4 has them, with no "ome" namespace. None if it is no group."""
    attributes = group_attributes(store)
    if attributes is None:
        return None
    ome = attributes.get("ome")
    if isinstance(ome, dict):
        attributes = attributes | {key: value for key, value in ome.items() if key != "version"}
    return {key: value for key, value in attributes.items() if key not in ("ome", TILEWRIGHT_ATTRIBUTE)}


def _collect_images(images: OmeHierarchy, path: str) -> None:
    """Adds to `images` all that lies below the group at `path`, whose own attributes it has already."""
    store = images.store
    attributes = images.groups[path]
    if "multiscales" in attributes:
        multiscale = attributes["multiscales"][0]
        multiscale_axes(multiscale)  # Raises if they are malformed.
        images.full_resolutions[path] = _add_parent_groups(images, path, multiscale["datasets"][0]["path"])
        return
    child_paths = [_add_parent_groups(images, path, name) for name in _child_names(images, path)]
    children = store.map(lambda child_path: _read_group(store.child(child_path)), child_paths)
    for child_path, child in zip(child_paths, children, strict=True):
        if child is None:
            raise RefusedError(
                f"{store.path(child_path)} is listed in the OME-Zarr metadata, but is missing. Restore it."
            )
        images.groups[child_path] = child
        _collect_images(images, child_path)


def _child_names(images: OmeHierarchy, path: str) -> list[str]:
    """The relative paths of a plate's wells, or of a well's or a collection's images.

    A collection may list its images in a group named OME, which is then added to `images`.
    """
    store = images.store
    attributes = images.groups[path]
    series: list[str] = []
    if COLLECTION_KEY in attributes and not path:
        ome_group = _read_group(store.child("OME"))
        if ome_group is not None:
            images.groups["OME"] = ome_group
            series = ome_group.get("series", [])
    if "plate" in attributes:
        return [well["path"] for well in attributes["plate"]["wells"]]
    if "well" in attributes:
        return [image["path"] for image in attributes["well"]["images"]]
    if COLLECTION_KEY not in attributes:
        raise RefusedError(f"{store.path(path)} is listed as an image or a well, but is neither. Restore it.")
    if series:
        return series
    numbers = map(str, itertools.count())  # Without a list, the images are numbered from 0.
    return list(itertools.takewhile(lambda name: _read_group(store.child(posixpath.join(path, name))), numbers))


def _add_parent_groups(images: OmeHierarchy, parent: str, name: str) -> str:
    """Adds the groups between a group and a path in it, such as a plate's rows, and returns the whole path."""
    name = name.removeprefix("./").rstrip("/")
    if not is_inner_path(name):
        raise RefusedError(f"The OME-Zarr metadata of {images.store.path(parent)} lists {name!r}, which is not in it.")
    for part in name.split("/")[:-1]:
        parent = posixpath.join(parent, part)
        if parent not in images.groups:
            images.groups[parent] = _read_group(images.store.child(parent)) or {}
    return posixpath.join(parent, posixpath.basename(name))
