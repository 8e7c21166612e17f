"""Carries a checkpoint over to sources that have grown. Its stored objects keep their keys, but get new numbers.

The batches are published again for the new grid before the job record is replaced. The records within reach of the old
end then get a digest of 1 and a content of 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.grid import Mask, Shape, fits_within
from tilewright.storage.arrays.documents import Document
from tilewright.storage.arrays.target import TableTarget, recorded_target
from tilewright.storage.checkpoint.ledger import LEDGER, OMISSIONS, Ledger, Records
from tilewright.storage.checkpoint.marks import JOB
from tilewright.storage.checkpoint.partials import PARTIALS
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.staging import CHECKPOINT, Staging
from tilewright.storage.stores.store import Store

_NO_SOURCES = 1  # A digest that no audit expects. With no digest of content either, a record is beyond comparing.


def on_larger_grid(mask: Mask, grid: Shape, larger: Shape) -> Mask:
    """A mask by the numbers of one grid, by those of a grid that is no shorter along any axis."""
    return np.pad(mask.reshape(grid), [(0, new - old) for old, new in zip(grid, larger, strict=True)]).ravel()


def earlier_stage(stored: JobRecord, stage: Document) -> int | None:
    """The number in a stored record of the stage that a grown job's continues, if there is one."""
    for number, earlier in enumerate(stored.stages):
        if earlier["folder"] == stage["folder"]:
            if not stage["folder"].startswith(CHECKPOINT):
                return number
            # Tables begin again unless they say that they grow, and so do passes that were planned otherwise.
            shape = stage["layout"]["shape"]
            is_same = earlier | {"layout": earlier["layout"] | {"shape": shape}} == stage
            grows = stage.get("grows") or not isinstance(recorded_target(stage), TableTarget)
            return number if grows and is_same and fits_within(earlier["layout"]["shape"], shape) else None
    return None


@dataclass(frozen=True)
class GrownLedger(Ledger):
    """A view of a stage's ledger as it will be once its checkpoint is carried over. It is only for reading."""

    earlier: Ledger | None  # The ledger as it is stored. None if the stage begins again.
    outdated: Mask  # The stored objects that the growth affects. Their records stay, to show any edit of them.

    @classmethod
    def of(cls, store: Store, stored: JobRecord, wanted: JobRecord, number: int, outdated: Mask) -> "GrownLedger":
        """The ledger of the stage with this number in the `wanted` record."""
        earlier, earlier_number = None, earlier_stage(stored, wanted.stages[number])
        if earlier_number is not None:
            earlier = Ledger(store, stored.job_id, earlier_number, _grid_of(stored.stages[earlier_number]))
        return cls(store, stored.job_id, number, _grid_of(wanted.stages[number]), earlier, outdated)

    def batch_names(self, writer: Staging | None = None) -> list[str]:
        return self.earlier.batch_names(writer) if self.earlier else []

    def load(self, name: str) -> Records | None:
        assert self.earlier
        entries = self.earlier.load(name)
        if entries is None or not len(entries):
            return entries
        entries["number"] = np.ravel_multi_index(np.unravel_index(entries["number"], self.earlier.grid), self.grid)
        is_outdated = self.outdated[entries["number"]]
        entries["digest"][is_outdated], entries["content"][is_outdated] = _NO_SOURCES, 0
        return entries

    def omissions(self) -> Mask:
        if self.earlier is None:
            return np.zeros((2, math.prod(self.grid)), bool)
        carried = np.stack([on_larger_grid(row, self.earlier.grid, self.grid) for row in self.earlier.omissions()])
        return carried | super().omissions()  # Those are the same, if a carrying over was interrupted.


def _grid_of(stage: Document) -> Shape:
    return recorded_target(stage).layout.grid


def carry_over(staging: Staging, stored: JobRecord, wanted: JobRecord, views: Sequence[GrownLedger]) -> JobRecord:
    """Makes a checkpoint that of the grown job, and returns its record. `views` has a ledger for each stage.

    The record is replaced last. Until then a rerun starts over, since batches for another grid read as empty.
    """
    continued = {view.stage for view in views if view.earlier and view.earlier.stage == view.stage}
    for number in sorted(set(range(max(len(stored.stages), len(views)))) - continued):
        staging.clear(f"{LEDGER}/{number}", keep=())
        staging.remove_all([f"{OMISSIONS}/{number}"])
        if number < len(stored.stages) and stored.stages[number]["folder"].startswith(CHECKPOINT):
            staging.clear(stored.stages[number]["folder"], keep=())
    staging.clear(PARTIALS, keep=())

    superseded = []
    for view in (view for view in views if view.stage in continued):
        assert view.earlier
        ledger, names = Ledger(view.store, view.job_id, view.stage, view.grid), view.batch_names()
        ledger.write_omissions(staging, view.omissions())
        is_renumbered = view.grid != view.earlier.grid
        ledger.replace(staging, () if is_renumbered else names, view.entries(names))
        if is_renumbered:
            superseded.append((ledger, names))

    record = replace(stored, identity=stored.identity_grown_to(wanted), stages=wanted.stages)
    staging.put(JOB, record.encode())
    for ledger, names in superseded:
        ledger.replace(staging, names, ())
    return record
