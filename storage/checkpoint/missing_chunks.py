"""Finds the chunks that a finished output should have and lacks, as after a partial copy or a purge."""

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import if_sound
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.conventions.attributes import ATTRIBUTE
from tilewright.storage.stores.store import BESIDE, Store


def missing_chunks(store: Store, present: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The objects of an array that are not `present`, although the job that made it does not vouch for their absence.

    There are none if no job made it, or if its checkpoint is not to be had.
    """
    ledger = _ledger_of(store) if store.listable and not present.all() else None
    return ~present & ~ledger.rightly_absent() if ledger else np.zeros(len(present), bool)


def _ledger_of(store: Store) -> Ledger | None:
    metadata = read_metadata(store)
    if not isinstance(mark := metadata.attributes.get(ATTRIBUTE), dict):
        return None
    # A pyramid's level is recorded in the checkpoint of the full resolution, which lies beside it.
    above, name = store.split()
    places = [(store, "")]
    if if_sound(lambda: read_record(store)) is None:
        places = [(above.child(sibling), BESIDE + name) for sibling in above.names()]
    for place, folder in places:
        record = if_sound(lambda: read_record(place))  # noqa: B023
        if record and record.job_id == mark.get("job_id"):
            for number, stage in enumerate(record.stages):
                if stage["folder"] == folder and Layout.described(stage["layout"]).grid == metadata.layout.grid:
                    return Ledger(place, record.job_id, number, metadata.layout.grid)
    return None
