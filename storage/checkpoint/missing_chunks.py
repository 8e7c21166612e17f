"""For a source that another job made: finds the chunks that it lacks, as after a partial copy or a purge."""

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import none_if_invalid
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.conventions.attributes import TILEWRIGHT_ATTRIBUTE
from tilewright.storage.stores.store import SIBLING_PREFIX, Store


def missing_chunks(store: Store, present: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The stored objects of an array that are not `present`, though its ledger does not say that they are all fill.

    There are none if no job made the array, or if its checkpoint cannot be found.
    """
    ledger = _find_ledger(store) if store.listable and not present.all() else None
    if ledger is None:
        return np.zeros(len(present), bool)
    return ~present & ~ledger.known_absent()


def _find_ledger(store: Store) -> Ledger | None:
    """The ledger of the stage that filled an array, if a job made it."""
    metadata = read_metadata(store)
    mark = metadata.attributes.get(TILEWRIGHT_ATTRIBUTE)
    if not isinstance(mark, dict):
        return None
    parent, name = store.split()
    if _sound_record(store) is not None:
        candidates = [store]
        stage_folder = ""
    else:  # A pyramid's level is recorded in the checkpoint of the full resolution, which lies beside it.
        candidates = [parent.child(sibling) for sibling in parent.names()]
        stage_folder = SIBLING_PREFIX + name
    grid = metadata.layout.grid
    for candidate in candidates:
        record = _sound_record(candidate)
        if record and record.job_id == mark.get("job_id"):
            for number, stage in enumerate(record.stages):
                if stage["folder"] == stage_folder and Layout.from_description(stage["layout"]).grid == grid:
                    return Ledger(candidate, record.job_id, number, grid)
    return None


def _sound_record(store: Store) -> JobRecord | None:
    """An array's job record, or None if that is absent or damaged."""
    return none_if_invalid(lambda: read_record(store))
