"""A job that was submitted to Slurm: a private folder with its request, its token, its logs and its outcome.

The request and the token are deleted once the job has completed, failed or been paused, and by `cancel`. The user may
delete the rest at any time.
"""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tilewright.cluster.slurm import commands
from tilewright.cluster.slurm.batch_job import CANCELLED_FILE, OUTCOME_FILE
from tilewright.core.errors import RefusedError
from tilewright.core.result import Result, result_from_dict
from tilewright.core.version import installed_version

_RECORD_FILE = "submission.json"
_PAYLOAD_FILE = "payload.pickle"
_TOKEN_FILE = "token"
_ENDING_SUFFIX = ".ending"  # Of the file with the result of a copy's last attempt, if that ended it alone.
_LOG_SUFFIX = ".log"
_POLL_SECONDS = 0.5
_MAX_QUEUE_POLL_SECONDS = 30.0  # Slurm's controller serves the whole cluster, so it is asked less and less often.


@dataclass(frozen=True)
class SubmissionRecord:
    """What `jobs` lists of a submission."""

    steps: str
    output: str
    submitted: float  # Unix time.
    version: str  # Tilewright's.


def submissions_folder() -> Path:
    """The folder of this user's submissions."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser().absolute() / "tilewright" / "slurm"


class SlurmSubmission:
    """One submission. Its folder's name is its own, and that of its jobs in Slurm."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self._log_offsets: dict[Path, int] = {}  # How many bytes of each log have been read.

    @classmethod
    def create(cls, payload: bytes, steps: str, output: str) -> "SlurmSubmission":
        """Makes the folder of a new submission, which only its owner can read, with a token of its own."""
        folder = submissions_folder() / f"tw-{secrets.token_hex(4)}"
        try:
            folder.mkdir(mode=0o700, parents=True)
            (folder / _TOKEN_FILE).write_text(secrets.token_hex(32))
            (folder / _PAYLOAD_FILE).write_bytes(payload)
            record = SubmissionRecord(steps, output, time.time(), installed_version())
            _write_json(folder / _RECORD_FILE, asdict(record))
        except OSError as error:
            raise RefusedError(
                f"Cannot write {folder}: {error.strerror}. Set XDG_STATE_HOME to a folder that the nodes share."
            ) from None
        return cls(folder)

    @classmethod
    def all(cls) -> "list[SlurmSubmission]":
        """This user's submissions, the oldest first."""
        found = [cls(record.parent) for record in submissions_folder().glob(f"*/{_RECORD_FILE}")]
        return sorted(found, key=lambda submission: submission.record.submitted)

    @classmethod
    def named(cls, name: str) -> "SlurmSubmission | None":
        """The submission of this name, if there is one."""
        folder = submissions_folder() / name
        return cls(folder) if folder.name == name and (folder / _RECORD_FILE).exists() else None

    @property
    def record(self) -> SubmissionRecord:
        """What was submitted, and when."""
        return SubmissionRecord(**json.loads((self.folder / _RECORD_FILE).read_text()))

    @property
    def log_pattern(self) -> str:
        """The copies' logs, as sbatch's --output takes them."""
        return f"{str(self.folder).replace('%', '%%')}/%a{_LOG_SUFFIX}"

    # What a copy uses.

    def payload_and_token(self) -> tuple[bytes, str]:
        """What a copy needs to run. Refuses if Tilewright was replaced while it was queued."""
        if self.record.version != installed_version():
            raise RefusedError(
                f"{self.name} was submitted by Tilewright {self.record.version}, but this node has "
                f"{installed_version()}. Submit it again."
            )
        return (self.folder / _PAYLOAD_FILE).read_bytes(), (self.folder / _TOKEN_FILE).read_text()

    def note_ending(self, copy: str, result: Result, *, ends_all: bool) -> None:
        """Stores how a copy has ended. If that ends them all, the request and the token are no longer needed."""
        if result.state == "running":  # That is said of another run, which holds the output.
            result = replace(result, state="suspended")
        _write_json(self.folder / (OUTCOME_FILE if ends_all else copy + _ENDING_SUFFIX), result.to_dict())
        if ends_all:
            self._forget_request()

    def _forget_request(self) -> None:
        for name in (_PAYLOAD_FILE, _TOKEN_FILE):
            (self.folder / name).unlink(missing_ok=True)

    def outcome(self) -> Result | None:
        """The result that has ended every copy, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            return self._read_result(self.folder / OUTCOME_FILE)
        if (self.folder / CANCELLED_FILE).exists():
            error = f"The job {self.name} was cancelled. Submit it again to continue."
            return Result(state="suspended", error=error, submission=self.name)
        return None

    def _read_result(self, file: Path) -> Result:
        return replace(result_from_dict(json.loads(file.read_text())), submission=self.name)

    # What `jobs`, `logs` and `cancel` use.

    def final_result(self) -> Result:
        """How it has ended, once no copy is in the queue. Without an outcome, that is how the last copy did."""
        if outcome := self.outcome():
            return outcome
        advice = f"No copy of {self.name} is left in the queue: `tilewright logs {self.name}` says why."
        if endings := sorted(self.folder.glob(f"*{_ENDING_SUFFIX}"), key=os.path.getmtime):
            last = self._read_result(endings[-1])
            return replace(last, error=f"{last.error}\n{advice}")
        return Result(state="interrupted", error=advice, submission=self.name)

    def describe(self, slurm_states: Collection[str]) -> dict[str, Any]:
        """What `jobs --json` prints of it. `slurm_states` are those of its copies that are in the queue."""
        record = self.record
        if slurm_states and not self.outcome():
            state = "submitted" if set(slurm_states) == {"PENDING"} else "running"
            ended = time.time()
        else:
            state = self.final_result().state
            ended = self.folder.stat().st_mtime
        return {
            "submission": self.name,
            "state": state,
            "started": datetime.fromtimestamp(record.submitted, UTC).isoformat(timespec="seconds"),
            "seconds": round(max(ended - record.submitted, 0), 3),
            "steps": record.steps,
            "output": record.output,
        }

    def new_log_lines(self) -> list[str]:
        """The whole lines that the copies have logged since the last call, each with its copy's number."""
        lines = []
        for log in sorted(self.folder.glob(f"*{_LOG_SUFFIX}"), key=lambda path: (len(path.name), path.name)):
            offset = self._log_offsets.get(log, 0)
            with open(log, "rb") as file:
                file.seek(offset)
                text = file.read()
            whole = text[: text.rfind(b"\n") + 1]
            self._log_offsets[log] = offset + len(whole)
            lines += [f"[{log.stem}] {line}" for line in whole.decode(errors="replace").splitlines() if line]
        return lines

    def follow(self, show: Callable[[str], None]) -> Result:
        """Passes each new line of the logs to `show` until the job has ended, and returns how it has."""
        began = ask_at = time.monotonic()
        while True:
            ended = (self.folder / OUTCOME_FILE).exists()
            if not ended and time.monotonic() >= ask_at:
                ask_at = time.monotonic() + min(1 + (time.monotonic() - began) / 10, _MAX_QUEUE_POLL_SECONDS)
                with contextlib.suppress(RefusedError):  # A busy controller may not answer.
                    ended = self.name not in commands.queued_jobs()
            for line in self.new_log_lines():
                show(line)
            if ended:
                self._forget_request()
                return self.final_result()
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """Suspends the copies that run, cancels those that wait, and returns once none is left."""
        if self.name in commands.queued_jobs():
            (self.folder / CANCELLED_FILE).touch()  # First, so that no copy requeues itself.
            commands.cancel_jobs(self.name)
        while states := commands.queued_jobs().get(self.name):
            if "PENDING" in states:  # It was being requeued just then.
                commands.cancel_jobs(self.name)
            time.sleep(1)
        self._forget_request()


def list_submissions() -> list[dict[str, Any]]:
    """What `jobs --json` prints of this user's submissions to Slurm."""
    submissions = SlurmSubmission.all()
    queue = commands.queued_jobs() if any(each.outcome() is None for each in submissions) else {}
    return [each.describe(queue.get(each.name, ())) for each in submissions]


def _write_json(file: Path, document: dict[str, Any]) -> None:
    """Replaces a file in one step, since several copies may write it while a client reads."""
    temporary = file.with_name(f".{secrets.token_hex(4)}")
    temporary.write_text(json.dumps(document))
    temporary.replace(file)
