"""Turns a request into a job, refusing whatever is wrong with it. Nothing is written here."""

import copy
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Box, Shape
from tilewright.core.values import ShapeLike, choice, parse_lengths, parse_shape, whole_number
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.output_layout import COMPRESSORS, derive_layout
from tilewright.storage.arrays.regrid import regridded
from tilewright.storage.arrays.selection import MaskAxis, Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.code_changes import Siblings
from tilewright.storage.checkpoint.consent import Accepted
from tilewright.storage.checkpoint.sink import Target
from tilewright.storage.conventions.attributes import ATTRIBUTE, Effect, decoding, inherit
from tilewright.storage.conventions.dataset import require_same_grid
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.storage.conventions.output_description import OutputDescription
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.pyramid import plan_levels
from tilewright.storage.locations import Location, store_at
from tilewright.storage.stores.store import Store
from tilewright.tasks.analysis.downsampling import Method
from tilewright.tasks.analysis.label.stages import Label
from tilewright.tasks.analysis.steps import default_method
from tilewright.tasks.compute.arrays import DType
from tilewright.tasks.compute.chain import MOST_STEPS, Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Job, Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.compute.tiling import check_tile
from tilewright.tasks.planning import options
from tilewright.tasks.planning.array_jobs import ArrayJob, input_for
from tilewright.tasks.planning.format_1 import Format1Steps
from tilewright.tasks.planning.limits import require_limits
from tilewright.tasks.planning.memory_remedies import Alternative
from tilewright.tasks.planning.options import Region
from tilewright.tasks.planning.sources import Opened, open_array, open_source
from tilewright.tasks.planning.stages import assemble, chain_stages, level_stages
from tilewright.tasks.steps.builtin import BUILTINS
from tilewright.tasks.steps.step import Resolved, Setting, Step, StepType, as_step


@dataclass(frozen=True)
class Format:
    """How the user wants the output stored. None keeps the source's."""

    chunks: ShapeLike | None = None
    shards: ShapeLike | None = None
    compressor: str | None = None
    zarr_format: int | None = None

    def layout(self, source: Layout, dtype: DType) -> Layout:
        rank = len(source.shape)
        return derive_layout(
            source,
            dtype,
            chunks=parse_shape("--chunks", self.chunks, rank),
            shards=() if str(self.shards) == "none" else parse_shape("--shards", self.shards, rank),
            compressor=choice("--compressor", self.compressor, COMPRESSORS),
            zarr_format=choice("--zarr-format", self.zarr_format, (2, 3)),
        )


@dataclass(frozen=True)
class Pyramid:
    levels: int | None  # Below the full resolution.
    method: Method | None

    @classmethod
    def parse(cls, levels: bool | int | str | None, method: Method | None) -> "Pyramid | None":
        if levels is None or levels is False:
            if method:
                raise RefusedError("--pyramid-method is for a run with --pyramid.")
            return None
        levels = int(levels) if isinstance(levels, str) and levels.isdecimal() else levels
        count = None if levels is True or levels == "auto" else whole_number("--pyramid", levels, least=1)
        return cls(count, choice("--pyramid-method", method, get_args(Method)))


class Planner:
    """Plans the same steps for any number of arrays."""

    def __init__(
        self,
        steps: Sequence[Step | StepType],
        *,
        wanted: Format,
        tile: ShapeLike | None = None,
        overwrite: bool = False,
        accepted: Accepted | None = None,
        region: Region | None = None,
        nodata: float | str | None = None,
        pyramid: Pyramid | None = None,
    ) -> None:
        self._region, self._nodata, self.pyramid = region, nodata, pyramid
        self._steps, self._wanted, self.overwrite = _checked(steps), wanted, overwrite
        self._tile = parse_lengths("--tile", tile)
        self._resolved: dict[str, tuple[dict[str, Resolved], tuple[Operation, ...]]] = {}
        self._shared: dict[Any, Any] = {}
        self._requests: dict[str, tuple[ArrayJob, Mapping[str, Location], Location | None]] = {}  # By output.
        self._change = Alternative()
        self.outputs: list[Location] = []  # Of the whole run, as far as they are known.
        self._siblings = Siblings(lambda: map(store_at, self.outputs))
        self._accepted = accepted or Accepted()
        self._format_1 = Format1Steps(lambda setting: Planner(steps, wanted=wanted)._resolve(setting)[0])

    def plan(
        self, member: ArrayJob, inputs: Mapping[str, Location], mask: Location | None = None
    ) -> tuple[Job, Shape | None]:
        """The job, and the tile as parsed."""
        self._requests[store_at(member.output).root] = member, inputs, mask
        if member.family:
            return member.family.plan(member, lambda each: self._plan_array(each, inputs, mask))
        return self._plan_array(member, inputs, mask)[:2]

    def replan(self, job: Job, change: Alternative) -> Sequence[Stage]:
        """The stages that a job of this planner would have after a change."""
        planner = copy.copy(self)
        planner._change, planner._tile = change, change.tile or self._tile
        if change.chunks:
            planner._wanted = replace(self._wanted, chunks=change.chunks, shards="none")
        return planner._plan_array(*self._requests[job.output.store.root])[0].stages

    def _plan_array(
        self, member: ArrayJob, inputs: Mapping[str, Location], mask: Location | None
    ) -> tuple[Job, Shape | None, OutputDescription]:
        store = store_at(member.output)
        whole = member.family.output if member.family else store  # All that --overwrite may replace.
        store.require_writable()
        main = open_array(member.source, whole, member.axes, self._nodata)
        further = {name: open_source(input_for(member, inputs[name]), whole)[0] for name in sorted(inputs)}
        if self._change.source_chunks:
            further = {name: self._change.rechunked(name, source) for name, source in further.items()}
            source = self._change.rechunked(SOURCE, main.source)
            main = main._replace(source=source, metadata=replace(main.metadata, layout=source.layout))
        dtypes = {name: source.layout.dtype for name, source in further.items()}
        resolved, operations = self._resolve(setting := Setting(main.info, dtypes, self._tile, self._shared))
        chain, last = Chain(main.info, operations), list(resolved.values())[-1]
        _require_fitting(chain, further)
        result = replace(chain.infos[-1], dtype=operations[-1].dtype, nodata=last.nodata, categorical=last.categorical)

        keeps_meaning = all(step.keeps_meaning for step in resolved.values())
        kinds = [step.type.name for step in self._steps]
        copies = set(kinds) <= {"copy", "cast"} and mask is None and self._region is None
        effect = Effect(keeps_meaning, keeps_meaning and copies, kinds[-1] == "threshold", result.categorical)
        product = self._product(member, main, chain, result, effect)
        if not member.family:
            require_same_grid(store, product.metadata)
        layout, levels = product.metadata.layout, product.levels
        if tile := parse_shape("--tile", self._tile, len(layout.shape)):
            check_tile(tile, layout)

        selection = self._select(chain, None if mask is None else input_for(member, mask), whole)
        stages = chain_stages(kinds, {SOURCE: main.source, **further}, chain, store, Target(layout), selection)
        identity: dict[str, Any] = {"steps": {key: step.identity for key, step in resolved.items()}}
        identity["attribute"] = decoding(product.metadata)
        if self.pyramid:
            method = self._method(result)
            stages += level_stages(stages[-1], result, store, levels, method)
            identity["pyramid"] = {"method": method, "levels": [format_shape(level.factors) for level in levels]}
        job = assemble(
            store, product.metadata, stages, identity, self.overwrite, self._accepted, levels, product.regrid
        )
        job = replace(job, output=replace(job.output, siblings=self._siblings))
        return self._format_1.recognising(job, setting), tile, product

    def _product(
        self, member: ArrayJob, main: Opened, chain: Chain, result: ArrayInfo, effect: Effect
    ) -> OutputDescription:
        regrid, placement = chain.regrid(), None
        like = regridded(main.metadata, regrid, result.shape, result.dtype.itemsize)
        if self.pyramid or (member.axes and regrid.changes):
            placement = member.placement or Placement.of_array(main.source.store, main.metadata)
            placement = placement.regridded(regrid).as_image()
        wanted = self._wanted
        if main.source.store.decoded:  # Such a source has no compressor to pass on.
            wanted = replace(wanted, compressor=wanted.compressor or "zstd")
        layout = wanted.layout(like.layout, result.dtype)
        require_limits(layout)
        if layout.fill and not effect.keeps_meaning and (effect.categorical or self._thresholds):
            layout = replace(layout, fill=bytes(len(layout.fill)))  # What is not computed must read as background.

        names = placement.names if placement else member.axes
        if names:  # An image's group names the axes. In Zarr 2 their names would make xarray's rules apply.
            like = replace(like, names=names if main.metadata.names else None)
        elif layout.zarr_format == 2 and like.names and like.names != main.metadata.names:  # It takes all or none.
            like = replace(like, names=tuple(name or f"dim_{axis}" for axis, name in enumerate(like.names)))
        metadata = inherit(like, layout, result.nodata, effect)
        if names and layout.zarr_format == 3:
            metadata = replace(metadata, names=names)
        metadata.attributes.pop(ATTRIBUTE, None)
        product = OutputDescription(member.fitted(metadata, regrid), effect, regrid, placement)
        if not (self.pyramid and placement):
            return product
        levels = plan_levels(posixpath.basename(member.path), metadata, placement, self.pyramid.levels)
        return replace(product, levels=levels, method=self._method(result))

    @property
    def _thresholds(self) -> bool:
        return any(step.type is BUILTINS["threshold"] for step in self._steps)

    def _method(self, result: ArrayInfo) -> Method:
        method = (self.pyramid and self.pyramid.method) or default_method(result)
        if result.dtype.kind == "c" and method != "mean":
            raise RefusedError(f"Complex values have no {method}. Use --pyramid-method mean.")
        return method

    def _select(self, chain: Chain, location: Location | None, output: Store) -> Selection | None:
        """The region and the mask lie over the source, and the selection over the result."""
        info, regrid = chain.info, chain.regrid()
        region, mask, axes = options.region(self._region, info.shape), None, tuple[int, ...]()
        if location is not None:
            mask = open_source(location, output)[0]
            axes = _mask_axes(mask.layout.shape, info)
        cut = [axis for axis, length in enumerate(region.shape) if length < info.shape[axis]] if region else []
        if lost := [axis for axis in (*cut, *axes) if regrid.followers[axis] is None]:
            raise RefusedError(f"A step needs all of axis {lost[0]}, so --region and --mask cannot select along it.")
        if not (region or mask):
            return None
        region = region and regrid.box(region).overlap(Box.whole(chain.infos[-1].shape))
        places = {axis: regrid.followers[axis] or 0 for axis in axes}
        return Selection(
            region, mask, tuple(MaskAxis(at, info.shape[a], regrid.axes[at].scale) for a, at in places.items())
        )

    def _resolve(self, setting: Setting) -> tuple[dict[str, Resolved], tuple[Operation, ...]]:
        """Each step by a name that is unique in the job, and all their operations. To most, lengths do not matter."""
        shape = setting.array.shape if any(step.type.reads_lengths for step in self._steps) else ()
        key = repr(replace(setting, array=replace(setting.array, shape=shape)))
        if key not in self._resolved:
            resolved: dict[str, Resolved] = {}
            operations: list[Operation] = []
            for position, step in enumerate(self._steps):
                result = resolved[f"{step.type.name} (step {position + 1})"] = step.resolve(setting)
                _require_order(operations, result.operations, step.type.name)
                operations += (replace(operation, position=position) for operation in result.operations)
                array = Chain(setting.array, result.operations).infos[-1]
                array = replace(array, dtype=operations[-1].dtype, nodata=result.nodata, categorical=result.categorical)
                setting = replace(setting, array=array)
            self._resolved[key] = resolved, tuple(operations)
        return self._resolved[key]


def _require_order(before: Sequence[Operation], operations: Sequence[Operation], name: str) -> None:
    if before and isinstance(before[-1], Label):
        raise RefusedError(f"label needs the whole array, so it must end a chain. Run {name} as a second job.")
    if any(each.tile for each in before) and any(each.regrid and each.regrid.changes for each in operations):
        raise RefusedError(
            f"{name} changes the array's shape, so --tile cannot stand for the tiles of the task with halo=None "
            f"before it. Run {name} as a second job."
        )


def _require_fitting(chain: Chain, inputs: Mapping[str, Source]) -> None:
    if unused := set(inputs).difference(*(operation.inputs for operation in chain.operations)):
        raise RefusedError(f"No step has a parameter named {min(unused)}, so that input would go unused.")
    for operation, given in zip(chain.operations, chain.infos, strict=False):
        for name in operation.inputs:
            if (shape := inputs[name].layout.shape) != given.shape:
                raise RefusedError(
                    f"The input {name} has shape {format_shape(shape)}, but its step is given an array of "
                    f"{format_shape(given.shape)}. They need the same shape."
                )
    if 0 in chain.info.shape and 0 not in chain.infos[-1].shape:
        raise RefusedError(f"The source, of shape {format_shape(chain.info.shape)}, has no cell to make a result from.")


def _mask_axes(shape: Shape, info: ArrayInfo) -> tuple[int, ...]:
    rank, spatial = len(shape), [axis for axis, kind in enumerate(info.spatial) if kind]
    axes = tuple(spatial if len(spatial) == rank else range(len(info.shape))[-rank:])
    if len(axes) != rank or not all(0 < n <= info.shape[axis] for axis, n in zip(axes, shape, strict=True)):
        raise RefusedError(
            f"The mask has shape {format_shape(shape)}, and the source {format_shape(info.shape)}. A mask spans the "
            "source's axes, or its spatial or last ones, with as many cells or fewer."
        )
    return axes


def checked_inputs(inputs: Mapping[str, Location]) -> Mapping[str, Location]:
    if not isinstance(inputs, Mapping):
        raise RefusedError('inputs maps names to paths, as in inputs={"mask": "mask.zarr"}.')
    if reserved := {SOURCE, "context"} & set(inputs):
        raise RefusedError(f"An input cannot be named {reserved.pop()}. Give it another name.")
    return inputs


def _checked(steps: Sequence[Step | StepType]) -> list[Step]:
    if not steps:
        raise RefusedError("Name at least one step, such as `copy` or `gaussian sigma=2`. `tilewright ops` lists them.")
    if len(steps) > MOST_STEPS:
        raise RefusedError(
            f"The job has {len(steps):,} steps, and the limit is {MOST_STEPS:,}. "
            "Run the rest as a second job on this one's output."
        )
    return [as_step(given) for given in steps]
