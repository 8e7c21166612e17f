"""The changes that a rerun acts on only with `--accept`, and how far one use of that option reaches."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tilewright.core.errors import RefusedError, suggest
from tilewright.storage.checkpoint.record import Consent, JobRecord, json_digest

Kind = Literal["missing-source", "lost-edits", "new-code"]

_REMEDIES: dict[Kind, str] = {
    "missing-source": "Restore what is absent, or add {option} to count it as fill.",
    "lost-edits": "To keep the edits, leave the output as it is. To compute those parts again, add {option}.",
    "new-code": "Undo that, or add {option} to keep the finished chunks and compute the rest with what is there now.",
}


@dataclass(frozen=True)
class Change:
    """Something that has happened since the last run, and that needs consent."""

    kind: Kind
    text: str  # What it is.
    stakes: str  # What acting on it would do, as a sentence.
    digest: str  # Tells it from every other change.
    values: dict[str, list[str]] = field(default_factory=dict)  # Of each dependency that changed, old and new.

    def option(self, record: JobRecord) -> str:
        """The value of --accept that would cover it now."""
        used = any(consent.kind == self.kind for consent in record.consents)
        return self.named(record) if used else self.kind

    def named(self, record: JobRecord) -> str:
        """KIND:ID. The same change has a new ID each time that it comes back."""
        earlier = sum(consent.digest == self.digest and not consent.pending for consent in record.consents)
        return f"{self.kind}:{digest_of(self.digest, earlier)[:8]}"


def digest_of(*parts: Any) -> str:
    """Of any JSON values."""
    return json_digest(parts)


def explain(place: object, changes: Sequence[Change], record: JobRecord, restart: str = "") -> str:
    """The refusal of changes that have no consent. `restart` says how to start afresh with new code."""
    lines = []
    for change in changes:
        option = change.option(record)
        remedy = _REMEDIES[change.kind].format(option=f"--accept {option}")
        remedy += f" {restart}" if restart and change.kind == "new-code" else ""
        spent = "" if option == change.kind else f" An earlier --accept {change.kind} covered only what it found."
        lines.append(f"{place} needs consent: {change.text}. {change.stakes}{spent} {remedy}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Accepted:
    """The values of --accept in a command: each KIND, or KIND:ID."""

    words: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, given: str | Iterable[str] | None) -> "Accepted":
        texts = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else given or ()
        words = frozenset(word.strip() for text in texts for word in str(text).split(","))
        for word in words:
            kind, colon, name = word.partition(":")
            if kind not in get_args(Kind):
                raise RefusedError(f"--accept cannot be {kind!r}. {suggest(kind, get_args(Kind))}")
            if colon and not re.fullmatch("[0-9a-f]{8}", name):
                raise RefusedError(f"--accept {word} has no valid ID. Copy it from the refusal.")
        return cls(words)

    def mentions(self, kind: Kind) -> bool:
        return any(word.partition(":")[0] == kind for word in self.words)

    def covers(self, change: Change, record: JobRecord) -> bool:
        """A pending consent covers its change whatever the command says, so that a killed run can resume."""
        pending = any(consent.pending and consent.digest == change.digest for consent in record.consents)
        return pending or not self.words.isdisjoint({change.option(record), change.named(record)})

    def noted(self, changes: Sequence[Change], record: JobRecord) -> JobRecord:
        """The record with a pending consent for each change. A KIND with nothing to cover is used up all the same."""
        now, pending = round(time.time()), {consent.digest for consent in record.consents if consent.pending}
        new = [Consent(c.kind, now, c.digest, c.text, c.values) for c in changes if c.digest not in pending]
        used = {consent.kind for consent in (*record.consents, *new)}
        new += [Consent(kind, now) for kind in get_args(Kind) if kind in self.words - used]
        return replace(record, consents=[*record.consents, *new])


def acted_on(record: JobRecord, *kinds: Kind) -> JobRecord:
    """The record with no consent of these kinds pending."""
    consents = [replace(each, pending=False) if each.kind in kinds else each for each in record.consents]
    return replace(record, consents=consents)
