"""The changes that a rerun acts on only with `--accept`, and how far one use of that option reaches.

A bare `--accept KIND` works once for a job. After that each change needs the `KIND:ID` that its refusal names, so a
requeued command does not carry its consent over to later changes.

That one use covers what the first run that has it finds, even if that is nothing. Resuming needs no consent, even
half-way through acting on one. For new code, `--overwrite` starts afresh unless the command has `--accept new-code`
too. In a plate, it then replaces all images together, and a new library is refused. An array that is received always
follows its sender.
"""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tilewright.core.errors import RefusedError, suggest_name
from tilewright.storage.checkpoint.record import Consent, JobRecord, json_digest

Kind = Literal["missing-source", "lost-edits", "new-code"]

_KINDS: tuple[Kind, ...] = get_args(Kind)
_REMEDIES: dict[Kind, str] = {
    "missing-source": "Restore what is absent, or add {option} to count it as fill.",
    "lost-edits": "To keep the edits, leave the output as it is. To compute those parts again, add {option}.",
    "new-code": "Undo that, or add {option} to keep the finished chunks and compute the rest with what is there now.",
}


@dataclass(frozen=True)
class DetectedChange:
    """Something that has happened since the last run, and that needs consent."""

    kind: Kind
    text: str  # What has happened, in words.
    stakes: str  # What going on would do, as a sentence.
    digest: str  # Tells this change from every other.
    values: dict[str, list[str]] = field(default_factory=dict)  # The old and new values of each changed dependency.

    def accept_value(self, record: JobRecord) -> str:
        """The value of --accept that would cover this change now: KIND, or KIND:ID once the job has used that."""
        kind_is_used = any(consent.kind == self.kind for consent in record.consents)
        return self.kind_and_id(record) if kind_is_used else self.kind

    def kind_and_id(self, record: JobRecord) -> str:
        """This change as KIND:ID. The same change has a new ID each time that it comes back."""
        times_accepted = sum(consent.digest == self.digest and not consent.pending for consent in record.consents)
        return f"{self.kind}:{change_digest(self.digest, times_accepted)[:8]}"


def change_digest(*parts: Any) -> str:
    """The digest of a change, from any JSON values that tell it from others."""
    return json_digest(parts)


def format_refusal(
    output: object, changes: Sequence[DetectedChange], record: JobRecord, restart_advice: str = ""
) -> str:
    """The message that refuses changes with no consent. `restart_advice` says how to start afresh with new code."""
    lines = []
    for change in changes:
        value = change.accept_value(record)
        sentences = [f"{output} needs consent: {change.text}.", change.stakes]
        if value != change.kind:
            sentences.append(f"An earlier --accept {change.kind} covered only what it found.")
        sentences.append(_REMEDIES[change.kind].format(option=f"--accept {value}"))
        if restart_advice and change.kind == "new-code":
            sentences.append(restart_advice)
        lines.append(" ".join(sentences))
    return "\n".join(lines)


@dataclass(frozen=True)
class AcceptOption:
    """The values of --accept in a command."""

    words: frozenset[str] = frozenset()  # Each is KIND, or KIND:ID.

    @classmethod
    def parse(cls, option: str | Iterable[str] | None) -> "AcceptOption":
        """Parses one comma-separated list, or several. Refuses an unknown kind or a malformed ID."""
        texts: Iterable[str]
        if option is None:
            texts = ()
        elif isinstance(option, str) or not isinstance(option, Iterable):  # A wrong type is refused below, as text.
            texts = [option]
        else:
            texts = option
        words = frozenset(word.strip() for text in texts for word in str(text).split(","))
        for word in words:
            kind, colon, change_id = word.partition(":")
            if kind not in _KINDS:
                raise RefusedError(f"--accept cannot be {kind!r}. {suggest_name(kind, _KINDS)}")
            if colon and not re.fullmatch("[0-9a-f]{8}", change_id):
                raise RefusedError(f"--accept {word} has no valid ID. Copy it from the refusal.")
        return cls(words)

    def mentions(self, kind: Kind) -> bool:
        """Whether the command names this kind, with an ID or without."""
        return any(word.partition(":")[0] == kind for word in self.words)

    def covers(self, change: DetectedChange, record: JobRecord) -> bool:
        """Whether a change has consent.

        A pending consent covers its change whatever the command says, so that a killed run can resume.
        """
        if any(consent.pending and consent.digest == change.digest for consent in record.consents):
            return True
        return change.accept_value(record) in self.words or change.kind_and_id(record) in self.words

    def with_pending_consents(self, changes: Sequence[DetectedChange], record: JobRecord) -> JobRecord:
        """The record with a pending consent for each change. A KIND with nothing to cover is used up all the same."""
        now = round(time.time())
        consents = list(record.consents)
        already_pending = {consent.digest for consent in consents if consent.pending}
        for change in changes:
            if change.digest not in already_pending:
                consents.append(Consent(change.kind, now, change.digest, change.text, change.values))
        used_kinds = {consent.kind for consent in consents}
        for kind in _KINDS:
            if kind in self.words and kind not in used_kinds:
                consents.append(Consent(kind, now))
        return replace(record, consents=consents)


def with_consents_applied(record: JobRecord, *kinds: Kind) -> JobRecord:
    """The record with its consents of these kinds no longer pending, since the job has acted on them."""
    consents = [replace(consent, pending=False) if consent.kind in kinds else consent for consent in record.consents]
    return replace(record, consents=consents)
