"""Which arrays a source stands for, and where the result of each goes."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import group_attributes
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.checkpoint.marks import listed_arrays
from tilewright.storage.conventions.dataset import Variable, find_variable
from tilewright.storage.conventions.geotiff import find_raster
from tilewright.storage.conventions.ome import OmeHierarchy, find_images
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.locations import Location, source_at, store_at
from tilewright.storage.outputs.group import Group
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.option_values import require_zarr_name


@dataclass(frozen=True)
class ArrayPair:
    """One array to process, and the place of its result. Each has a checkpoint of its own."""

    source: Location
    output: Location
    group: "OutputGroup | None" = field(default=None, repr=False)  # Set if the output is part of a group.
    path: str = ""  # Within that group.
    image: str | None = None  # The path there of the OME-Zarr image whose full resolution it is.
    reading: Reading = DEFAULT_READING

    @property
    def axes(self) -> tuple[str, ...] | None:
        """The names of its axes, if it belongs to an OME-Zarr image."""
        origin = self.group.origin if self.group else None
        return origin.axes(self.image) if isinstance(origin, OmeHierarchy) and self.image is not None else None

    @property
    def placement(self) -> Placement | None:
        """Its scale and translation, if it belongs to an OME-Zarr image."""
        origin = self.group.origin if self.group else None
        return origin.placement(self.image) if isinstance(origin, OmeHierarchy) and self.image is not None else None

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """The result's metadata, without references to coordinates that its group will lack."""
        origin = self.group.origin if self.group else None
        return (
            origin.drop_stale_references(result, regrid) if isinstance(origin, Variable) and regrid.changes else result
        )


@dataclass(eq=False)
class OutputGroup:
    """The arrays whose results make one Zarr group: an image, a plate, or a dataset with its coordinates."""

    origin: OmeHierarchy | Variable  # What the source is.
    output: Store
    members: list[ArrayPair] = field(default_factory=list)
    _inputs: dict[str, OmeHierarchy | None] = field(default_factory=dict)
    _planned: dict[str, tuple[Job, Shape | None]] | RefusedError | None = None

    def plan(
        self, pair: ArrayPair, plan_array: Callable[[ArrayPair], tuple[Job, Shape | None, OutputDescription]]
    ) -> tuple[Job, Shape | None]:
        """The job of one member, and its tile.

        The first call plans every member, since the group's metadata describes them all. If one is refused, all are.
        """
        if self._planned is None:
            try:
                planned = {each.path: plan_array(each) for each in self.members}
                stored = self._group(
                    {path: (job.output, description) for path, (job, _, description) in planned.items()}
                )
            except RefusedError as error:
                self._planned = error
            else:
                self._planned = {
                    path: (replace(job, output=replace(job.output, group=stored)), tile)
                    for path, (job, tile, _) in planned.items()
                }
        if isinstance(self._planned, RefusedError):
            raise self._planned
        return self._planned[pair.path]

    def _group(self, planned: Mapping[str, tuple[Output, OutputDescription]]) -> Group:
        """The group to write around the planned outputs."""
        results = {path: description for path, (_, description) in planned.items()}
        origin = self.origin
        contents = (
            origin.group_contents(results)
            if isinstance(origin, OmeHierarchy)
            else origin.group_contents(results[origin.name])
        )
        return Group(self.output, origin.store, {path: output for path, (output, _) in planned.items()}, contents)

    def images_at(self, store: Store) -> OmeHierarchy | None:
        """The OME-Zarr images in a further input. They are looked for once, however many members ask."""
        if store.root not in self._inputs:
            self._inputs[store.root] = find_images(store)
        return self._inputs[store.root]


def array_pairs(
    source: Location, output: Location, *, as_image: bool = False, reading: Reading = DEFAULT_READING
) -> list[ArrayPair]:
    """The arrays to process in a source: itself, or the full resolution of each of its images.

    With `as_image`, the result of any other array is an OME-Zarr image too.
    """
    store, target = source_at(source, reading), store_at(output)
    target.require_writable()
    require_zarr_name(target)
    if images := find_images(store):
        group = OutputGroup(images, target)
        for image, path in images.full_resolutions.items():
            group.members.append(ArrayPair(_within(source, path), _within(output, path), group, path, image, reading))
        return list(group.members)
    if as_image:
        group = OutputGroup(OmeHierarchy.wrapping_array(store, "0"), target)
        group.members.append(ArrayPair(source, _within(output, "0"), group, "0", reading=reading))
        return list(group.members)
    variable: Variable | None = None
    if not store.contains(target):
        variable = find_raster(store) if store.is_virtual else find_variable(store)
    # A variable's result gets a dataset of its own, unless it goes into a group of the user's.
    if variable and (listed_arrays(target) or group_attributes(target.split()[0], optional=True) is None):
        group = OutputGroup(variable, target)
        group.members.append(ArrayPair(source, _within(output, variable.name), group, variable.name, reading=reading))
        return list(group.members)
    return [ArrayPair(source, output, reading=reading)]


def input_for(pair: ArrayPair, location: Location) -> Location:
    """The array that a further input stands for: an image's full resolution, or in a plate that of the same image."""
    store = source_at(location, pair.reading)
    if (images := pair.group.images_at(store) if pair.group else find_images(store)) is None:
        return location
    if len(images.full_resolutions) == 1 and ("" in images.full_resolutions or not pair.image):
        return _within(location, *images.full_resolutions.values())
    if pair.image is None or pair.image not in images.full_resolutions:
        raise RefusedError(
            f"The input {store} has no image that matches {pair.image or 'the source'}. "
            f"Add the path of one, such as {next(iter(images.full_resolutions))}."
        )
    return _within(location, images.full_resolutions[pair.image])


def outputs_in(store: Store) -> list[Store]:
    """The arrays with a checkpoint that the OUTPUT of a run stands for, begun or not."""
    return [store.child(path) for path in listed_arrays(store) or ()] or [store]


def _within(location: Location, path: str) -> str:
    """The location of a path within a store. A web URL keeps its login and query, which a store's root lacks."""
    if (store := store_at(location)).listable:
        return store.path(path)
    base, mark, query = os.fspath(location).partition("?")
    base = re.sub(r"/(zarr\.json|\.zgroup|\.zattrs)$", "", base.rstrip("/"))
    return f"{base}/{quote(path)}{mark}{query}"
