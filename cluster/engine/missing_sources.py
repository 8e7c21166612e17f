"""Finds the source objects that should be there and are not, so that they do not pass for fill."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import xxhash

from tilewright.cluster.engine.auditor import Auditor, sums_within_reach
from tilewright.core.grid import Mask
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import Target
from tilewright.storage.checkpoint.audit import Audit
from tilewright.storage.checkpoint.consent import Change, digest_of
from tilewright.storage.checkpoint.missing_chunks import missing_chunks
from tilewright.storage.checkpoint.seen_sources import Seen, read_seen, write_seen
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.job import MASK, Job, sources_of


class MissingSources:
    """Holds the checkpoint's lists of seen objects, and compares them with the auditor's listings."""

    def __init__(self, job: Job, auditor: Auditor) -> None:
        self._job, self._auditor, self._sources = job, auditor, sources_of(job.stages)
        self._stored = read_seen(job.output.store, auditor.record.job_id)
        self._seen = dict(self._stored)
        self._reasons = dict.fromkeys(self._sources, "that an earlier run saw")

    def begin(self, audits: Sequence[Audit]) -> None:
        """Adds to what must be there all that the start of a run can tell. `audits` are those of a job that resumes."""
        for name, source in self._sources.items():
            present, nothing = self._auditor.present(source), np.zeros(source.layout.total, bool)
            seen = self._seen.get(name)
            expected, excused = (seen.present, seen.excused) if seen else (nothing, nothing)
            if seen is None and self._may_have_lost(name, ~present, audits):
                expected, self._reasons[name] = ~present, "that finished work may have been made from"
            elif (promised := missing_chunks(source.store, present) & ~excused & ~expected).any():
                expected, self._reasons[name] = expected | promised, "that the job which made it should have left"
            self._seen[name] = Seen.of(source.layout.grid, expected, excused)

    def _may_have_lost(self, name: str, absent: Mask, audits: Sequence[Audit]) -> bool:
        """For a job with no list: whether a stored result that no longer fits its source has a gap within reach."""
        for number, reached in self._reached(name, absent).items() if audits and absent.any() else ():
            audit = audits[number]
            unvouched = audit.stored & ~audit.recorded if self._auditor.record.completed else False
            unfit = audit.unwanted & audit.outside if name == MASK else (audit.outdated | unvouched) & ~audit.outside
            if (unfit & reached).any():
                return True
        return False

    def change(self, names: Collection[str] | None = None, copied: Sequence[str] = ()) -> Change | None:
        """What is absent of these sources, or of all, if that matters to a selected object.

        `copied` are absent chunks that the output has copies of, such as those of coordinates.
        """
        words, digests, at_stake = [], [], dict[int, Mask]()
        for name in self._sources.keys() if names is None else self._sources.keys() & names:
            source = self._sources[name]
            gone = self._seen[name].present & ~self._auditor.present(source)
            reached = self._selected(name, self._reached(name, gone)) if gone.any() else {}
            if any(mask.any() for mask in reached.values()):
                words.append(self._describe(source, gone, self._reasons[name]))
                digests.append((name, xxhash.xxh3_128_hexdigest(np.packbits(gone).data)))
                at_stake |= {number: mask | at_stake.get(number, False) for number, mask in reached.items()}
        if copied:
            words.append(
                f"the source's coordinates lack chunks that the output has copies of ({', '.join(copied[:3])})"
            )
        if not words:
            return None
        return Change(
            "missing-source", "; ".join(sorted(words)), self._stakes(at_stake), digest_of(sorted(digests), copied)
        )

    def _reached(self, name: str, objects: Mask) -> dict[int, Mask]:
        """For each stage that reads a source: which of its objects depend on any of these."""
        stages = list(enumerate(self._job.stages))
        if name == MASK:
            return {n: np.ones(stage.target.layout.total, bool) for n, stage in stages if stage.selection}
        readers = ((n, stage) for n, stage in stages if stage.inputs.get(name) == self._sources[name])
        return {n: sums_within_reach(stage, name, objects.astype(np.uint64)) > 0 for n, stage in readers}

    def _selected(self, name: str, reached: Mapping[int, Mask]) -> Mapping[int, Mask]:
        if name == MASK:  # It is what selects.
            return reached
        outside = {number: self._auditor.outside(self._job.stages[number]) for number in reached}
        return {n: mask if (left_out := outside[n]) is None else mask & ~left_out for n, mask in reached.items()}

    def _describe(self, source: Source, gone: Mask, reason: str) -> str:
        layout = source.layout
        keys = Target(layout).examples(np.flatnonzero(gone))
        return f"{source.store} lacks {gone.sum():,} of the {layout.noun}s {reason} ({keys})"

    def _stakes(self, at_stake: Mapping[int, Mask]) -> str:
        if not at_stake:
            return "Going on would remove them from the output."
        number = max(at_stake)  # The stage nearest to the result.
        depending, noun = at_stake[number], self._job.stages[number].target.layout.noun
        finished = depending & self._auditor.ledger(number).recorded()
        return f"That bears on {depending.sum():,} of the result's {noun}s, of which {finished.sum():,} are finished."

    def excuse(self) -> None:
        """Lets all that is absent now count as fill."""
        for name, source in self._sources.items():
            seen, present = self._seen[name], self._auditor.present(source)
            self._seen[name] = Seen.of(seen.grid, present, (seen.present | seen.excused) & ~present)

    def save(self, staging: Staging, names: Collection[str] | None = None) -> None:
        """Adds what is there now of these sources, or of all, to the checkpoint's lists."""
        for name in self._sources.keys() if names is None else self._sources.keys() & names:
            seen, present = self._seen[name], self._auditor.present(self._sources[name])
            self._seen[name] = Seen.of(seen.grid, seen.present | present, seen.excused & ~present)
        stored = self._stored
        if any(name not in stored or (seen.bits != stored[name].bits).any() for name, seen in self._seen.items()):
            write_seen(staging, self._auditor.record.job_id, self._seen)
            self._stored = dict(self._seen)

    def count(self) -> tuple[int, int]:
        """How many objects of the sources are absent, and how many there could be. The mask is left out."""
        sources = [source for name, source in self._sources.items() if name != MASK]
        total = sum(source.layout.total for source in sources)
        return total - sum(len(self._auditor.listing(source)) for source in sources), total
