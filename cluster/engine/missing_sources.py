"""Finds the source chunks and shards that should be there and are not, so that they do not pass for fill."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import xxhash

from tilewright.cluster.engine.auditor import Auditor, sums_within_reach
from tilewright.core.grid import Mask
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.audit import Audit
from tilewright.storage.checkpoint.consent import DetectedChange, change_digest
from tilewright.storage.checkpoint.growth import on_larger_grid
from tilewright.storage.checkpoint.missing_chunks import missing_chunks
from tilewright.storage.checkpoint.seen_sources import SeenObjects, read_seen, write_seen
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.job import MASK, Job, sources_of


class MissingSources:
    """Holds the checkpoint's lists of the stored objects seen in each source, and compares them with its listing.

    A source is known by its `name` in the job, and a stage by its number.
    """

    def __init__(self, job: Job, auditor: Auditor) -> None:
        self._job = job
        self._auditor = auditor
        self._sources = sources_of(job.stages)
        self._stored = read_seen(job.output.store, auditor.record.job_id)  # The lists as the checkpoint has them.
        self._seen = dict(self._stored)  # The lists with what this run has added.
        self._reasons = dict.fromkeys(self._sources, "that an earlier run saw")  # Why each source should have more.

    def add_expected(self, audits: Sequence[Audit]) -> None:
        """Adds to the lists all else that the start of a run shows must be there.

        `audits` are those of a job that resumes, and otherwise empty.
        """
        for name, source in self._sources.items():
            present = self._auditor.present(source)
            seen = self._seen.get(name)
            if seen:
                rows = seen.expected, seen.accepted_absent  # The source may have grown since.
                expected, excused = (on_larger_grid(row, seen.grid, source.layout.grid) for row in rows)
            else:
                expected = excused = np.zeros(source.layout.total, bool)
            if seen is None and self._may_have_lost(name, ~present, audits):
                expected = ~present
                self._reasons[name] = "that finished work may have been made from"
            else:
                # If another job made the source, its ledger says what the source should have.
                promised = missing_chunks(source.store, present) & ~excused & ~expected
                if promised.any():
                    expected = expected | promised
                    self._reasons[name] = "that the job which made it should have left"
            self._seen[name] = SeenObjects.of(source.layout.grid, expected, excused)

    def _may_have_lost(self, name: str, absent: Mask, audits: Sequence[Audit]) -> bool:
        """For a job with no list: whether a stored chunk that no longer fits its source depends on an absent one."""
        if not audits or not absent.any():
            return False
        for number, dependents in self._dependents(name, absent).items():
            audit = audits[number]
            if name == MASK:
                unfit = audit.unwanted & audit.outside  # Stored, but no longer selected.
            else:
                unfit = audit.source_stamps_changed
                if self._auditor.record.completed:  # Then all that is stored had a record once.
                    unfit = unfit | (audit.stored & ~audit.recorded)
                unfit = unfit & ~audit.outside
            if (unfit & dependents).any():
                return True
        return False

    def change(self, names: Collection[str] | None = None, copied: Sequence[str] = ()) -> DetectedChange | None:
        """The change to consent to, if these sources, or any, lack something that a selected chunk depends on.

        `copied` are absent chunks that the output has copies of, such as those of coordinates.
        """
        descriptions = []
        digests = []
        at_stake: dict[int, Mask] = {}
        for name in self._known(names):
            source = self._sources[name]
            gone = self._seen[name].expected & ~self._auditor.present(source)
            if not gone.any():
                continue
            dependents = self._only_selected(name, self._dependents(name, gone))
            if any(mask.any() for mask in dependents.values()):
                descriptions.append(self._describe(source, gone, self._reasons[name]))
                digests.append((name, xxhash.xxh3_128_hexdigest(np.packbits(gone).data)))
                at_stake |= {number: mask | at_stake.get(number, False) for number, mask in dependents.items()}
        if copied:
            descriptions.append(
                f"the source's coordinates lack chunks that the output has copies of ({', '.join(copied[:3])})"
            )
        if not descriptions:
            return None
        text = "; ".join(sorted(descriptions))
        return DetectedChange("missing-source", text, self._stakes(at_stake), change_digest(sorted(digests), copied))

    def _known(self, names: Collection[str] | None) -> Collection[str]:
        """Those of these names that are the job's sources, or all of them for None."""
        return self._sources.keys() if names is None else self._sources.keys() & names

    def _dependents(self, name: str, objects: Mask) -> dict[int, Mask]:
        """For each stage that reads a source: which of its stored objects depend on any of these of the source's."""
        dependents = {}
        for number, stage in enumerate(self._job.stages):
            if name == MASK:
                if stage.selection:
                    dependents[number] = np.ones(stage.target.layout.total, bool)
            elif stage.inputs.get(name) == self._sources[name]:
                dependents[number] = sums_within_reach(stage, name, objects.astype(np.uint64)) > 0
        return dependents

    def _only_selected(self, name: str, dependents: Mapping[int, Mask]) -> Mapping[int, Mask]:
        """The dependents of a source, less those that a region or mask leaves out."""
        if name == MASK:  # It is what selects.
            return dependents
        selected = {}
        for number, mask in dependents.items():
            outside = self._auditor.outside(self._job.stages[number])
            selected[number] = mask if outside is None else mask & ~outside
        return selected

    def _describe(self, source: Source, gone: Mask, reason: str) -> str:
        layout = source.layout
        keys = Target(layout).example_keys(np.flatnonzero(gone))
        return f"{source.store} lacks {gone.sum():,} of the {layout.noun}s {reason} ({keys})"

    def _stakes(self, at_stake: Mapping[int, Mask]) -> str:
        """A sentence on what going on would do to the result."""
        if not at_stake:
            return "Going on would remove them from the output."
        number = max(at_stake)  # The stage nearest to the result.
        affected = at_stake[number]
        noun = self._job.stages[number].target.layout.noun
        finished = affected & self._auditor.ledger(number).recorded()
        return f"That bears on {affected.sum():,} of the result's {noun}s, of which {finished.sum():,} are finished."

    def accept(self) -> None:
        """Lets all that is absent now count as fill."""
        for name, source in self._sources.items():
            seen = self._seen[name]
            present = self._auditor.present(source)
            self._seen[name] = SeenObjects.of(seen.grid, present, (seen.expected | seen.accepted_absent) & ~present)

    def save(self, staging: Staging, names: Collection[str] | None = None) -> None:
        """Adds what is there now of these sources, or of all, to the checkpoint's lists."""
        for name in self._known(names):
            seen = self._seen[name]
            present = self._auditor.present(self._sources[name])
            self._seen[name] = SeenObjects.of(seen.grid, seen.expected | present, seen.accepted_absent & ~present)
        stored = self._stored
        if any(name not in stored or not seen.equals(stored[name]) for name, seen in self._seen.items()):
            write_seen(staging, self._auditor.record.job_id, self._seen)
            self._stored = dict(self._seen)

    def count(self) -> tuple[int, int]:
        """How many chunks or shards of the sources are absent, and how many there could be. The mask is left out."""
        sources = [source for name, source in self._sources.items() if name != MASK]
        total = sum(source.layout.total for source in sources)
        present = sum(len(self._auditor.listing(source)) for source in sources)
        return total - present, total
