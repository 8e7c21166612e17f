"""Lays out the stages that compute a chain and its pyramid, and makes a job of any stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint.consent import Accepted
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.sink import Target
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.storage.conventions.pyramid import Level
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import BESIDE, Store, is_in_stores
from tilewright.tasks.analysis.blocks import WORK, result_of
from tilewright.tasks.analysis.downsampling import Method, downsampling
from tilewright.tasks.analysis.label.stages import Foreground, Label, label_stages
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Job, Stage, sources_of
from tilewright.tasks.filters.operations import Threshold
from tilewright.tasks.usercode.packed_task import uses_of


def chain_stages(
    names: Sequence[str],
    sources: Mapping[str, Source],
    chain: Chain,
    output: Store,
    target: Target,
    selection: Selection | None,
) -> list[Stage]:
    """The last one fills `target`."""
    *operations, label = chain.operations
    if not isinstance(label, Label):
        return [Stage(" ".join(names), sources, chain, target, selection)]
    if not operations and not selection:
        return label_stages(label, sources[SOURCE], output, target, None)
    # Labelling reads its input twice, and must find the very same cells both times, on any device.
    binary = np.dtype(np.uint8)
    if not (operations and isinstance(operations[-1], Threshold)):
        operations.append(Foreground(takes=label.takes, dtype=binary, halo=label.halo, nodata=label.nodata))
    layout = replace(derive_layout(target.layout, binary, compressor="blosc", zarr_format=3), fill=b"\0")
    chain, stored = replace(chain, operations=tuple(operations)), Target(layout, f"{WORK}/foreground")
    mask = Stage(" ".join(names[:-1]) or "select", sources, chain, stored, selection)
    return [mask, *label_stages(replace(label, nodata=None), result_of(mask, output), output, target, selection)]


def level_stages(full: Stage, info: ArrayInfo, output: Store, levels: Sequence[Level], method: Method) -> list[Stage]:
    """Each is made from the one before. `info` describes the full resolution."""
    stages = [full]
    for number, level in enumerate(levels, 1):
        chain = Chain(info, (downsampling(info.dtype, level.factors, method, info.nodata),))
        target, info = Target(level.metadata.layout, BESIDE + level.name), chain.infos[-1]
        stages.append(Stage(f"level {number}", {SOURCE: result_of(stages[-1], output)}, chain, target))
    return stages[1:]


def assemble(
    store: Store,
    metadata: Metadata,
    stages: Sequence[Stage],
    identity: dict[str, Any],
    overwrite: bool,
    accepted: Accepted,
    levels: Sequence[Level] = (),
    regrid: Regrid | None = None,
) -> Job:
    """`regrid` leads from the source to the output's own array."""
    sources = sources_of(stages)
    if selection := stages[0].selection:
        identity = {**identity, "region": selection.region and str(selection.region)}
    record = JobRecord.new(
        store,
        {name: source.store for name, source in sources.items()},
        {**identity, "inputs": {name: source.layout.describe() for name, source in sources.items()}},
        [
            {"name": stage.name, "folder": stage.target.folder, "layout": stage.target.layout.describe()}
            | ({"axes": regrid.encode()} if regrid and not stage.target.folder else {})
            for stage in stages
        ],
    )
    beside = {level.name: level.metadata for level in levels}
    read = [source.store for source in sources.values()]
    named = {file for uses in uses_of(stages) for file in uses.files if not is_in_stores(file, [store, *read])}
    record = replace(record, named_files=sorted(named))
    return Job(
        Output(store, metadata, record, overwrite, levels=beside, sources=read, accepted=accepted), tuple(stages)
    )
