"""Which arrays a source stands for, and where the result of each goes."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_first_few
from tilewright.core.grid import Shape
from tilewright.storage.arrays.documents import group_attributes
from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.checkpoint.marks import has_record, listed_arrays
from tilewright.storage.conventions.datasets.dataset import LoneArray, Variable, find_variable
from tilewright.storage.conventions.datasets.geotiff import find_raster
from tilewright.storage.conventions.datasets.variables import Dataset, find_dataset
from tilewright.storage.conventions.images.label_image import LabelledImage
from tilewright.storage.conventions.images.ome import OmeHierarchy, find_images
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.formats.reading import DEFAULT_READING, Reading
from tilewright.storage.locations import Location, source_at, store_at
from tilewright.storage.outputs.added_variable import AddedVariable, added_variables
from tilewright.storage.outputs.group import Group
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.memory import MemoryStore
from tilewright.storage.stores.staging import CHECKPOINT
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Job
from tilewright.tasks.planning.option_values import require_zarr_name
from tilewright.tasks.planning.result_name import require_free_name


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

    @property
    def labelled(self) -> LabelledImage | None:
        """The image in whose `labels` group its result goes, if any."""
        return self.group.labelled if self.group else None

    def drop_stale_references(self, result: Metadata, regrid: Regrid) -> Metadata:
        """The result's metadata as its group needs it: above all, without references to coordinates that it lacks."""
        origin = self.group.origin if self.group else None
        if isinstance(origin, LoneArray):
            return origin.as_variable(result, regrid)
        if isinstance(origin, Dataset):
            origin = Variable(origin.store, self.path)
        if isinstance(origin, Variable) and regrid.changes:
            return origin.drop_stale_references(result, regrid)
        return result


@dataclass(eq=False)
class OutputGroup:
    """The arrays whose results make one Zarr group: an image, a plate, or a dataset with its coordinates."""

    origin: OmeHierarchy | Variable | Dataset  # What the source is.
    output: Store  # All that --overwrite may replace: the group, or with `joins` just the variable.
    members: list[ArrayPair] = field(default_factory=list)
    joins: bool = False  # Whether its one variable is added to the dataset that another job wrote there.
    labelled: LabelledImage | None = None  # The image whose `labels` group it lies in.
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
                outputs = self._outputs(
                    {path: (job.output, description) for path, (job, _, description) in planned.items()}
                )
            except RefusedError as error:
                self._planned = error
            else:
                self._planned = {
                    path: (replace(job, output=outputs[path]), tile) for path, (job, tile, _) in planned.items()
                }
        if isinstance(self._planned, RefusedError):
            raise self._planned
        return self._planned[pair.path]

    def _outputs(self, planned: Mapping[str, tuple[Output, OutputDescription]]) -> dict[str, Output]:
        """The planned outputs, with the group to write around them."""
        outputs = {path: output for path, (output, _) in planned.items()}
        results = {path: description for path, (_, description) in planned.items()}
        origin = self.origin
        if isinstance(origin, Variable):
            contents = origin.group_contents(results[origin.name])
            if origin.stored_name != origin.name and origin.stored_name is not None:
                require_free_name(origin.name, results[origin.name].metadata, contents)
            if self.joins:
                return {origin.name: AddedVariable.of(outputs[origin.name], contents)}
        else:
            contents = origin.group_contents(results)
        group = Group(self.output, origin.store, outputs, contents)
        return {path: replace(output, group=group) for path, output in outputs.items()}

    def images_at(self, store: Store) -> OmeHierarchy | None:
        """The OME-Zarr images in a further input. They are looked for once, however many members ask."""
        if store.root not in self._inputs:
            self._inputs[store.root] = find_images(store)
        return self._inputs[store.root]


def array_pairs(
    source: Location,
    output: Location,
    *,
    as_image: bool = False,
    reading: Reading = DEFAULT_READING,
    name: str | None = None,
) -> list[ArrayPair]:
    """The arrays to process in a source: itself, the full resolution of each of its images, or its data variables.

    With `as_image`, the result of any other array is an OME-Zarr image too. `name` is what --name says.
    """
    store, target = source_at(source, reading), store_at(output)
    target.require_writable()
    require_zarr_name(target)
    images = find_images(store)
    if labelled := None if reading.format_1 else LabelledImage.around(target):
        if images and "" not in images.full_resolutions:
            raise RefusedError(
                f"{target} holds the labels of one image, and {store} is a group of images. "
                f"Add the path of one, such as {next(iter(images.full_resolutions))}."
            )
        as_image, name = True, name or target.split()[1]
    if images:
        group = OutputGroup(_named_image(images, name), target, labelled=labelled)
        for image, path in images.full_resolutions.items():
            group.members.append(ArrayPair(_within(source, path), _within(output, path), group, path, image, reading))
        return list(group.members)

    companions: tuple[str, ...] = ()
    if dataset := dataset_at(store, output=target if name is None else target.child(name)):
        if len(dataset.variables) > 1 and not as_image and name is None:
            group = OutputGroup(dataset, target)
            for path in dataset.variables:
                group.members.append(
                    ArrayPair(_within(source, path), _within(output, path), group, path, reading=reading)
                )
            return list(group.members)
        only = _only_variable(dataset, "an OME-Zarr image holds one" if as_image else "--name names one")
        companions = tuple(path for path in dataset.arrays if path != only)
        source = _within(source, only)
        store = source_at(source, reading)

    if as_image:
        group = OutputGroup(_named_image(OmeHierarchy.wrapping_array(store, "0"), name), target, labelled=labelled)
        group.members.append(ArrayPair(source, _within(output, "0"), group, "0", reading=reading))
        return list(group.members)
    variable: Variable | None = None
    if not store.contains(target):
        variable = find_variable(store) or (find_raster(store) if store.is_virtual else None)
    if variable and companions:
        variable = replace(variable, companions=companions)
    joins = False
    if name is not None:
        variable = variable.renamed(name) if variable else LoneArray(store, name, stored_name="")
        joins = _holds_other_variables(target, name)
    elif not listed_arrays(target) and group_attributes(target.split()[0], optional=True) is not None:
        variable = None  # Its result gets no dataset of its own, since it goes into a group of the user's.
    if variable:
        group = OutputGroup(variable, target.child(variable.name) if joins else target, joins=joins)
        group.members.append(ArrayPair(source, _within(output, variable.name), group, variable.name, reading=reading))
        return list(group.members)
    return [ArrayPair(source, output, reading=reading)]


def _named_image(images: OmeHierarchy, name: str | None) -> OmeHierarchy:
    """An image with the name that --name gives it. Refuses a hierarchy of several."""
    if name is None:
        return images
    image, *others = images.full_resolutions
    if others:
        raise RefusedError(
            f"{images.store} has {len(others) + 1:,} images, and --name names one. "
            f"Leave it out, or add the path of one, such as {image}."
        )
    attributes = images.groups[image]
    multiscale = attributes["multiscales"][0] | {"name": name}
    return replace(images, groups=images.groups | {image: attributes | {"multiscales": [multiscale]}})


def _holds_other_variables(output: Store, name: str) -> bool:
    """Whether an output is the dataset of a job that wrote no variable of this name."""
    listed = listed_arrays(output)
    if not listed or name in listed or find_images(output):
        return False
    return any(has_record(output.child(path)) for path in listed)


def dataset_at(store: Store, output: Store | None = None) -> Dataset | None:
    """The dataset at a store, if any. Refuses a job's output in which some variables have not been begun.

    A job's own `output` is not among its variables.
    """
    dataset = find_dataset(store)
    if dataset is None:
        return None
    listed = listed_arrays(store) or []
    if absent := [path for path in listed if path not in dataset.arrays]:
        is_being_written = store.listable and CHECKPOINT in store.names()
        if is_being_written or any(has_record(store.child(path)) for path in listed):  # xarray's copy has no record.
            raise RefusedError(
                f"{store} is the unfinished output of another job, since it lacks {absent[0]}. "
                f"Finish that job first: `tilewright status {store}` shows how."
            )
    variables = [path for path in dataset.variables if store.child(path) != output] or dataset.variables
    # A job's result counts even if it is a coordinate.
    variables = variables or [path for path in listed if path in dataset.arrays]
    return replace(dataset, variables=variables) if variables else None


def _only_variable(dataset: Dataset, reason: str) -> str:
    """The name of a dataset's one data variable. With several it refuses, for this reason."""
    first, *others = names = dataset.variables
    if others:
        raise RefusedError(
            f"{dataset.store} has {len(names):,} variables, and {reason}. "
            f"Add the name of one to the path: {format_first_few(names, len(names))}."
        )
    return first


def input_for(pair: ArrayPair, location: Location) -> Location:
    """The one array that an input stands for.

    That is a dataset's only variable, an image's full resolution, or in a plate that of the same image.
    """
    store = source_at(location, pair.reading)
    if (images := pair.group.images_at(store) if pair.group else find_images(store)) is None:
        dataset = dataset_at(store, output=store_at(pair.output))
        return _within(location, _only_variable(dataset, "one array is needed here")) if dataset else location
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
    listed = listed_arrays(store)
    return [store.child(path) for path in (*listed, *added_variables(store))] if listed else [store]


def arrays_at(location: Location) -> list[Store]:
    """The arrays that a SOURCE stands for: its images' full resolutions, its numeric data variables, or itself."""
    store = source_at(location)
    paths: list[str] = []
    if images := find_images(store):
        paths = list(images.full_resolutions.values())
    elif dataset := dataset_at(store):
        paths = [path for path in dataset.variables if dataset.arrays[path].numeric_bytes is not None]
    return [source_at(_within(location, path)) for path in paths] or [store]


def _within(location: Location, path: str) -> Location:
    """The location of a path within a store. A web URL keeps its login and query, which a store's root lacks."""
    if isinstance(location, MemoryStore):
        return location.child(path)
    if (store := store_at(location)).listable:
        return store.path(path)
    base, mark, query = os.fspath(location).partition("?")
    base = re.sub(r"/(zarr\.json|\.zgroup|\.zattrs)$", "", base.rstrip("/"))
    return f"{base}/{quote(path)}{mark}{query}"
