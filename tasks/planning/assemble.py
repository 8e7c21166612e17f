"""Makes a job of its stages, by adding the record that identifies it and the output that it claims."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.checkpoint.consent import AcceptOption
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.checkpoint.regions import REGION
from tilewright.storage.conventions.pyramid import PyramidLevel
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.store import Store, is_in_stores
from tilewright.tasks.compute.chain import Chain, ChainTables
from tilewright.tasks.compute.growth import outdated_by_growth
from tilewright.tasks.compute.job import Job, Stage, selection_of, sources_of
from tilewright.tasks.usercode.packed_task import code_uses_of


def assemble(
    store: Store,
    metadata: Metadata,
    stages: Sequence[Stage],
    identity: dict[str, Any],
    overwrite: bool,
    accepted: AcceptOption,
    levels: Sequence[PyramidLevel] = (),
    regrid: Regrid | None = None,
    budget: int | None = None,
) -> Job:
    """The job that runs these stages and writes to `store`.

    `identity` describes the steps. The sources' layouts and the region are added to it here. `regrid` leads from the
    source's axes to the output's. `budget` is the memory that any passes were planned for.
    """
    sources = sources_of(stages)
    if selection := selection_of(stages):
        identity = {**identity, REGION: selection.region and str(selection.region)}
    record = JobRecord.new(
        store,
        {name: source.store for name, source in sources.items()},
        {**identity, "inputs": {name: source.layout.describe() for name, source in sources.items()}},
        [
            {"name": stage.name, "folder": stage.target.folder, "layout": stage.target.layout.describe()}
            | ({"axes": regrid.encode()} if regrid and not stage.target.folder else {})
            | ({"budget": budget, "pass": _describe_pass(stage)} if stage.target.is_temporary else {})
            | ({"grows": True} if isinstance(stage.computation, ChainTables) and stage.computation.grows else {})
            for stage in stages
        ],
    )
    beside = {level.name: level.metadata for level in levels}
    read = [source.store for source in sources.values()]
    named = {file for uses in code_uses_of(stages) for file in uses.files if not is_in_stores(file, [store, *read])}
    record = replace(record, named_files=sorted(named))
    output = Output(store, metadata, record, overwrite, levels=beside, sources=read, accepted=accepted)
    return Job(replace(output, outdated=functools.partial(outdated_by_growth, stages, store, record)), tuple(stages))


def _describe_pass(stage: Stage) -> list[Any] | None:
    """What tells a pass from another with the same layout: how far along the chain it gets, and on which grid."""
    chain = stage.computation
    return [len(chain.operations), chain.regrid().encode()] if isinstance(chain, Chain) else None
