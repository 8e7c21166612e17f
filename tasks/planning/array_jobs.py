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
from tilewright.storage.conventions.ome import Images, find_images
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.locations import Location, source_at, store_at
from tilewright.storage.outputs.group import Group
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.option_values import require_zarr_name


@dataclass(frozen=True)
class ArrayJob:
    """One array to process. Each has a checkpoint of its own."""

    source: Location
    output: Location
    group: "OutputGroup | None" = field(default=None, repr=False)  # Set if the output is part of a group.
    path: str = ""  # Within that group.
    image: str | None = None  # The path there of the OME-Zarr image whose full resolution it is.

    @property
    def axes(self) -> tuple[str, ...] | None:
        """As its image names them."""
        origin = self.group and self.group.origin
        return origin.axes(self.image) if isinstance(origin, Images) and self.image is not None else None

    @property
    def placement(self) -> Placement | None:
        origin = self.group and self.group.origin
        return origin.placement(self.image) if isinstance(origin, Images) and self.image is not None else None

    def fitted(self, result: Metadata, regrid: Regrid) -> Metadata:
        """Without references to what its group will lack."""
        origin = self.group and self.group.origin
        return origin.fitted(result, regrid) if isinstance(origin, Variable) and regrid.changes else result


@dataclass(eq=False)
class OutputGroup:
    """The members whose results make one group."""

    origin: Images | Variable
    output: Store
    members: list[ArrayJob] = field(default_factory=list)
    _inputs: dict[str, Images | None] = field(default_factory=dict)
    _planned: dict[str, tuple[Job, Shape | None]] | RefusedError | None = None

    def plan(
        self, array_job: ArrayJob, plan_array: Callable[[ArrayJob], tuple[Job, Shape | None, OutputDescription]]
    ) -> tuple[Job, Shape | None]:
        """The first call plans every array_job, since the group describes them all. It is refused if any one is."""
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
        return self._planned[array_job.path]

    def _group(self, planned: Mapping[str, tuple[Output, OutputDescription]]) -> Group:
        results = {path: description for path, (_, description) in planned.items()}
        origin = self.origin
        contents = origin.contents(results) if isinstance(origin, Images) else origin.contents(results[origin.name])
        return Group(self.output, origin.store, {path: output for path, (output, _) in planned.items()}, contents)

    def images_at(self, store: Store) -> Images | None:
        if store.root not in self._inputs:
            self._inputs[store.root] = find_images(store)
        return self._inputs[store.root]


def array_jobs(source: Location, output: Location, *, as_image: bool = False) -> list[ArrayJob]:
    """`as_image` makes an OME-Zarr image of any other array too."""
    store, target = source_at(source), store_at(output)
    target.require_writable()
    require_zarr_name(target)
    if images := find_images(store):
        group = OutputGroup(images, target)
        for image, path in images.levels.items():
            group.members.append(ArrayJob(_within(source, path), _within(output, path), group, path, image))
        return list(group.members)
    if as_image:
        group = OutputGroup(Images.around(store, "0"), target)
        group.members.append(ArrayJob(source, _within(output, "0"), group, "0"))
        return list(group.members)
    # In a group of the user's, the result is one more variable.
    variable = None if store.contains(target) else find_raster(store) if store.decoded else find_variable(store)
    if variable and (listed_arrays(target) or group_attributes(target.split()[0], optional=True) is None):
        group = OutputGroup(variable, target)
        group.members.append(ArrayJob(source, _within(output, variable.name), group, variable.name))
        return list(group.members)
    return [ArrayJob(source, output)]


def input_for(array_job: ArrayJob, location: Location) -> Location:
    """The array that a further input stands for: an image's full resolution, or in a plate that of the same image."""
    store = source_at(location)
    if (images := array_job.group.images_at(store) if array_job.group else find_images(store)) is None:
        return location
    if len(images.levels) == 1 and ("" in images.levels or not array_job.image):
        return _within(location, *images.levels.values())
    if array_job.image is None or array_job.image not in images.levels:
        raise RefusedError(
            f"The input {store} has no image that matches {array_job.image or 'the source'}. "
            f"Add the path of one, such as {next(iter(images.levels))}."
        )
    return _within(location, images.levels[array_job.image])


def outputs_in(store: Store) -> list[Store]:
    """The arrays with a checkpoint that the OUTPUT of a run stands for, begun or not."""
    return [store.child(path) for path in listed_arrays(store) or ()] or [store]


def _within(location: Location, path: str) -> str:
    """A URL keeps its login and query, which a store's root lacks."""
    if (store := store_at(location)).listable:
        return store.path(path)
    base, mark, query = os.fspath(location).partition("?")
    base = re.sub(r"/(zarr\.json|\.zgroup|\.zattrs)$", "", base.rstrip("/"))
    return f"{base}/{quote(path)}{mark}{query}"
