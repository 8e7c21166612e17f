"""A job on Ray's job server, as its client sees it. The log is the only way back, so results travel in it."""

import contextlib
import io
import json
import math
import re
import secrets
import sys
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tilewright.cluster.ray.node import QUIET_ENVIRONMENT
from tilewright.cluster.submit import bootstrap
from tilewright.cluster.submit.job_server import FINAL_STATUSES, JobDetails, JobServer, UnreachableError
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError
from tilewright.core.version import installed_version

# The label that marks our jobs among the cluster's. Its value is what the job does: run, plan or doctor.
ACTION_LABEL = "tilewright"
_PROGRAM = "tilewright_start.py"  # The name of the `bootstrap` module's copy among a job's files.
_ENTRYPOINT = f'exec "$(command -v python || echo python3)" {_PROGRAM}'
_COMMAND_NOT_FOUND = 127  # The shell's exit status.
_UNREACHABLE_TIMEOUT_SECONDS = 120.0  # How long to keep asking a server that has stopped answering.
_KILL_DELAY_SECONDS = 10  # How long after the grace period Ray kills a job that was told to stop.
_RAY_LOG_LINE = re.compile(r"Runtime env is setting up\.$|^Running entrypoint for job ")  # These are not shown.
_STATE_BY_RAY_STATUS = {"PENDING": "submitted", "RUNNING": "running", "STOPPED": "suspended"}
_STATE_BY_EXIT_STATUS = {
    FailedError.exit_status: "failed",
    RefusedError.exit_status: "refused",
    SuspendedError.exit_status: "suspended",
}


@dataclass
class Submission:
    """A submitted job, with its state and its log as of the last `refresh`."""

    server: JobServer
    name: str
    details: JobDetails = field(default_factory=dict)
    # What the job has sent to its client through the log, by key: "accepted", "result" or a doctor's "findings".
    messages: dict[str, Any] = field(default_factory=dict)
    log_lines: list[str] = field(default_factory=list)  # The log, without those messages and Ray's own lines.
    _log_offset: int = 0  # How many characters of the log have been read.

    @classmethod
    def create(
        cls, server: JobServer, payload: bytes, labels: dict[str, str], *, has_code: bool = False, grace: float = 0
    ) -> "Submission":
        """Submits a pickled payload as a new job. One that has code needs this version of Python on the head."""
        name = f"tw-{secrets.token_hex(4)}"
        python = "{}.{}".format(*sys.version_info) if has_code else None
        manifest = {"name": name, "version": installed_version(), "python": python, "action": labels[ACTION_LABEL]}
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_PROGRAM, Path(bootstrap.__file__).read_bytes())
            archive.writestr(bootstrap.MANIFEST_FILE, json.dumps(manifest))
            archive.writestr(bootstrap.PAYLOAD_FILE, payload)
        # By default Ray's stop kills a job 3 s after its SIGTERM, which would cut a suspension short.
        stop_settings = {
            "RAY_JOB_STOP_SIGNAL": "SIGTERM",
            "RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(grace) + _KILL_DELAY_SECONDS),
        }
        server.submit(name, _ENTRYPOINT, package.getvalue(), QUIET_ENVIRONMENT | stop_settings, labels)
        return cls(server, name)

    @classmethod
    def find(cls, server: JobServer, name: str) -> "Submission":
        """The run or dry run that was submitted under this name."""
        server.ray_version()  # Refuses an address that is not a job server's.
        details = server.job(name)
        if not details or not _is_run_or_plan(details):
            raise RefusedError(f"{server.url} has no Tilewright job '{name}'. `tilewright jobs` lists them.")
        return cls(server, details["submission_id"], details)

    @property
    def ended(self) -> bool:
        """Whether the job has ended, in any way."""
        return self.details.get("status") in FINAL_STATUSES

    def refresh(self) -> list[str]:
        """Fetches the job's state and its log.

        Returns the log's new lines, up to the result. What comes after only repeats that in words.
        """
        # The state comes first, so that the log of a job that has ended is whole.
        details = self.server.job(self.name)
        if details is None:
            raise SuspendedError(f"The cluster has forgotten {self.name}, as after a restart. Submit it again.")
        text = self.server.log(self.name)
        self.details = details
        end = len(text) if self.ended else text.rfind("\n") + 1  # A running job's last line may be unfinished.
        prefix = bootstrap.message_prefix(self.name)
        new_lines = []
        for line in text[self._log_offset : end].split("\n"):
            if line.startswith(prefix):
                with contextlib.suppress(ValueError):  # The job may have been killed half-way through the line.
                    self.messages |= json.loads(line.removeprefix(prefix))
            elif line and not _RAY_LOG_LINE.search(line):
                self.log_lines.append(line)
                if "result" not in self.messages:
                    new_lines.append(line)
        self._log_offset = max(end, self._log_offset)
        return new_lines

    def follow(self, show: Callable[[str], None], until: Callable[[], bool] = lambda: False) -> None:
        """Passes each new line of the log to `show`, until the job ends or `until` returns true."""
        began = last_answer = time.monotonic()
        while True:
            try:
                for line in self.refresh():
                    show(line)
                last_answer = time.monotonic()
            except UnreachableError as error:
                if time.monotonic() - last_answer > _UNREACHABLE_TIMEOUT_SECONDS:
                    raise SuspendedError(f"{error} The job {self.name} may still be running.") from None
            if self.ended or until():
                return
            # Each poll fetches the whole log, so they grow rarer.
            time.sleep(min(0.2 + (time.monotonic() - began) / 100, 3))

    def stop(self) -> None:
        """Suspends the job, and waits for that."""
        if not self.ended:
            self.server.stop(self.name)
            self.follow(lambda line: None)

    def missing_result_error(self) -> TilewrightError:
        """The error for a job that ended without sending a result. Unless it was cancelled, it has the log's end."""
        if self.details["status"] == "STOPPED":
            return SuspendedError(f"The job {self.name} was cancelled. Submit it again to continue.")
        code = self.details.get("driver_exit_code")
        cause = f"exit status {code}" if code is not None else str(self.details.get("message")).partition("\n")[0]
        if code == _COMMAND_NOT_FOUND:
            remedy = "Start Ray with Tilewright's Python on the PATH"
        else:
            remedy = "Submit it again to continue"
        summary = f"The job {self.name} ended without a result ({cause.rstrip('.')}). {remedy}."
        return FailedError("\n".join([summary, *self.log_lines[-10:]]))


def list_jobs(server: JobServer) -> list[dict[str, Any]]:
    """What `jobs --json` prints: the runs and dry runs that a server knows, the oldest first."""
    server.ray_version()  # Refuses an address that is not a job server's.
    jobs = sorted(filter(_is_run_or_plan, server.jobs()), key=lambda details: details["start_time"])
    return [describe_job(details) for details in jobs]


def describe_job(details: JobDetails) -> dict[str, Any]:
    """What `jobs --json` prints of one job."""
    labels = details["metadata"]
    started = details["start_time"] / 1000  # Ray's times are in milliseconds.
    ended = details["end_time"] / 1000 if details.get("end_time") else time.time()
    return {
        "submission": details["submission_id"],
        "state": _job_state(details),
        "started": datetime.fromtimestamp(started, UTC).isoformat(timespec="seconds"),
        "seconds": round(max(ended - started, 0), 3),
        "steps": labels.get("steps", ""),
        "output": labels.get("output", ""),
    }


def _job_state(details: JobDetails) -> str:
    """A job's state in the terms of a `Result`, from Ray's status and the driver's exit status."""
    status = details["status"]
    if status == "SUCCEEDED":
        return "complete" if details["metadata"][ACTION_LABEL] == "run" else "planned"
    if status in _STATE_BY_RAY_STATUS:
        return _STATE_BY_RAY_STATUS[status]
    return _STATE_BY_EXIT_STATUS.get(details.get("driver_exit_code") or 0, "interrupted")


def _is_run_or_plan(details: JobDetails) -> bool:
    """Whether a job is a submitted run or dry run of Tilewright's, and not `doctor`'s or someone else's."""
    labels = details.get("metadata") or {}
    return labels.get(ACTION_LABEL) in ("run", "plan") and bool(details.get("submission_id"))
