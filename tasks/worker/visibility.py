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

_DESCRIPTION = "sources.json"
_SAMPLES = 8

Samples = dict[str, dict[str, Version]]  # By source and key.


def sample_sources(stage: Stage) -> Samples:
    return {name: _sample(source) for name, source in stage.inputs.items() if not source.made}


def describe_sources(samples: Samples, staging: Staging) -> None:
    staging.put(f"{staging.folder}/{_DESCRIPTION}", json.dumps(samples).encode())


def _sample(source: Source) -> dict[str, Version]:
    """The versions of a few objects spread over the array, or else of its metadata."""
    store, layout = source.store, source.layout
    numbers = {(layout.total - 1) * i // (_SAMPLES - 1) for i in range(_SAMPLES)}
    keys = [layout.key(unravel(number, layout.grid)) for number in sorted(numbers)]
    versions = zip(keys, store.map(store.version, keys), strict=True)
    metadata = "zarr.json" if layout.zarr_format == 3 else ".zarray"
    return {key: version for key, version in versions if version != ABSENT} or {metadata: store.version(metadata)}


def require_visible(begin: Begin, stage: Stage) -> bool:
    """A source that is missing on this node would read as all fill. Returns whether the ctimes agree too."""
    output, run = begin.staging.store, begin.staging.folder.rpartition("/")[0]
    try:
        with refusing_unreadable():
            if (description := output.get(f"{run}/{_DESCRIPTION}")) is None:
                raise _unshared(f"does not see {output}", output)
            agreeing = [_require_same(stage.inputs[name], sample) for name, sample in json.loads(description).items()]
            return all(agreeing)
    except UnreadableError as error:
        raise FailedError(f"A worker on {os.uname().nodename} needs access of its own. {error}") from None


def _require_same(source: Source, sample: dict[str, list[int]]) -> bool:
    store = source.store
    try:
        layout = read_metadata(store).layout
    except UnreadableError:
        raise
    except RefusedError:
        raise _unshared(f"does not see {store}", store) from None
    # One match will do, since chunks may be edited during a run.
    same_but_for_ctime = False
    for key, (size, stamp, ctime) in sample.items() if layout.reads_like(source.layout) else ():
        if (here := store.version(key)) == Version(size, stamp, ctime):
            return True
        same_but_for_ctime |= (here.size, here.stamp) == (size, stamp)
    if not same_but_for_ctime:
        raise _unshared(f"sees a different array at {store}, unless that was rewritten during the run", store)
    return False


def _unshared(problem: str, store: Store) -> FailedError:
    remedy = (
        "Give every node the same endpoint and account."
        if store.remote
        else "Put the source and the output on a file system that all nodes share."
    )
    return FailedError(f"A worker on {os.uname().nodename} {problem}. {remedy}")
