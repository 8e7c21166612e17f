"""A worker's proof that it sees the same stores as its driver.

The driver describes the sources in its staging folder, so finding that description proves the output.
The audit would reject what was computed from other data anyway; this says why, before any work is wasted.
"""

import json
import os

from tilewright.core.errors import FailedError, RefusedError, UnreadableError, refusing_unreadable
from tilewright.core.grid import unravel
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import ABSENT, Store, Version
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.messages import Begin

_SAMPLES_FILE = "sources.json"
_SAMPLE_COUNT = 8

Samples = dict[str, dict[str, Version]]  # The versions of some stored objects, by source and key.


def sample_sources(stage: Stage) -> Samples:
    """Samples the versions in each source that the job does not make itself. For the driver."""
    return {name: _sample_versions(source) for name, source in stage.inputs.items() if not source.is_intermediate}


def publish_source_samples(samples: Samples, staging: Staging) -> None:
    """Puts the driver's samples in its staging folder, where workers look for them."""
    staging.put(f"{staging.folder}/{_SAMPLES_FILE}", json.dumps(samples).encode())


def _sample_versions(source: Source) -> dict[str, Version]:
    """The versions of a few stored objects spread over the array, or else of its metadata."""
    store, layout = source.store, source.layout
    numbers = {(layout.total - 1) * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)}
    keys = [layout.key(unravel(number, layout.grid)) for number in sorted(numbers)]
    versions = zip(keys, store.map(store.version, keys), strict=True)
    metadata = "zarr.json" if layout.zarr_format == 3 else ".zarray"
    present = {key: version for key, version in versions if version != ABSENT}
    return present or {metadata: store.version(metadata)}


def require_visible(begin: Begin, stage: Stage) -> bool:
    """Raises FailedError unless this node sees the driver's output and sources. Returns whether the ctimes agree too.

    A source that is missing on this node would read as all fill.
    """
    output = begin.staging.store
    run_folder = begin.staging.folder.rpartition("/")[0]
    try:
        with refusing_unreadable():
            description = output.get(f"{run_folder}/{_SAMPLES_FILE}")
            if description is None:
                raise _not_shared_error(f"does not see {output}", output)
            samples = json.loads(description)
            # A list, so that every source is checked.
            ctimes_agree = [_require_same_source(stage.inputs[name], sample) for name, sample in samples.items()]
            return all(ctimes_agree)
    except UnreadableError as error:
        raise FailedError(f"A worker on {os.uname().nodename} needs access of its own. {error}") from None


def _require_same_source(source: Source, sample: dict[str, list[int]]) -> bool:
    """Raises FailedError unless a source matches the driver's sample of it. Returns whether the ctimes agree too."""
    store = source.store
    try:
        layout = read_metadata(store).layout
    except UnreadableError:
        raise
    except RefusedError:
        raise _not_shared_error(f"does not see {store}", store) from None
    # One match will do, since chunks may be edited during a run.
    same_but_for_ctime = False
    if layout.reads_like(source.layout):
        for key, (size, stamp, ctime) in sample.items():
            local = store.version(key)
            if local == Version(size, stamp, ctime):
                return True
            if (local.size, local.stamp) == (size, stamp):
                same_but_for_ctime = True
    if not same_but_for_ctime:
        raise _not_shared_error(f"sees a different array at {store}, unless that was rewritten during the run", store)
    return False


def _not_shared_error(problem: str, store: Store) -> FailedError:
    """The error for a store that this node does not share with the driver, with its remedy."""
    remedy = (
        "Give every node the same endpoint and account."
        if store.remote
        else "Put the source and the output on a file system that all nodes share."
    )
    return FailedError(f"A worker on {os.uname().nodename} {problem}. {remedy}")
