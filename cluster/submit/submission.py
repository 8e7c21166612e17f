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

from tilewright.cluster.ray.connection import QUIET
from tilewright.cluster.submit import start as _start
from tilewright.cluster.submit.job_server import ENDED, Details, JobServer, UnreachableError
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError
from tilewright.core.version import installed_version

LABEL = "tilewright"  # Marks our jobs among the cluster's, and says what each does: run, plan or doctor.
_PROGRAM = "tilewright_start.py"
_ENTRYPOINT = f'exec "$(command -v python || echo python3)" {_PROGRAM}'
_PATIENCE_SECONDS = 120.0  # For a server that has stopped answering.
_STOPPING_SECONDS = 10  # Beyond the grace period, before Ray kills a job that was told to stop.
_RAYS_OWN_LINE = re.compile(r"Runtime env is setting up\.$|^Running entrypoint for job ")
_STATES = {
    FailedError.exit_status: "failed",
    RefusedError.exit_status: "refused",
    SuspendedError.exit_status: "suspended",
}


@dataclass
class Submission:
    server: JobServer
    name: str
    details: Details = field(default_factory=dict)
    told: dict[str, Any] = field(default_factory=dict)  # What the job has said to its client.
    lines: list[str] = field(default_factory=list)  # The rest of its log.
    _read: int = 0

    @classmethod
    def start(
        cls, server: JobServer, payload: bytes, labels: dict[str, str], *, has_code: bool = False, grace: float = 0
    ) -> "Submission":
        name = f"tw-{secrets.token_hex(4)}"
        python = "{}.{}".format(*sys.version_info) if has_code else None
        manifest = {"name": name, "version": installed_version(), "python": python, "action": labels[LABEL]}
        package = io.BytesIO()
        with zipfile.ZipFile(package, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as files:
            files.writestr(_PROGRAM, Path(_start.__file__).read_bytes())
            files.writestr(_start.MANIFEST, json.dumps(manifest))
            files.writestr(_start.PAYLOAD, payload)
        # By default Ray's stop kills a job 3 s after its SIGTERM, which would cut a suspension short.
        stopping = {
            "RAY_JOB_STOP_SIGNAL": "SIGTERM",
            "RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(grace) + _STOPPING_SECONDS),
        }
        server.submit(name, _ENTRYPOINT, package.getvalue(), QUIET | stopping, labels)
        return cls(server, name)

    @classmethod
    def find(cls, server: JobServer, name: str) -> "Submission":
        server.ray_version()
        details = server.job(name)
        if not details or not _is_ours(details):
            raise RefusedError(f"{server.url} has no Tilewright job '{name}'. `tilewright jobs` lists them.")
        return cls(server, details["submission_id"], details)

    @property
    def ended(self) -> bool:
        return self.details.get("status") in ENDED

    def refresh(self) -> list[str]:
        """Returns the log's new lines, up to the result. What comes after only repeats that in words."""
        # The state comes first, so that the log of a job that has ended is whole.
        if (details := self.server.job(self.name)) is None:
            raise SuspendedError(f"The cluster has forgotten {self.name}, as after a restart. Submit it again.")
        text = self.server.log(self.name)
        self.details = details
        end = len(text) if self.ended else text.rfind("\n") + 1
        fresh, marker = [], _start.marker(self.name)
        for line in filter(None, text[self._read : end].split("\n")):
            if line.startswith(marker):
                with contextlib.suppress(ValueError):  # It may have been killed half-way through.
                    self.told |= json.loads(line.removeprefix(marker))
            elif not _RAYS_OWN_LINE.search(line):
                self.lines.append(line)
                fresh += [line] * ("result" not in self.told)
        self._read = max(end, self._read)
        return fresh

    def follow(self, show: Callable[[str], None], enough: Callable[[], bool] = lambda: False) -> None:
        """Passes the log on until the job ends, or there is `enough`."""
        began = answered = time.monotonic()
        while True:
            try:
                for line in self.refresh():
                    show(line)
                answered = time.monotonic()
            except UnreachableError as error:
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    raise SuspendedError(f"{error} The job {self.name} may still be running.") from None
            if self.ended or enough():
                return
            time.sleep(min(0.2 + (time.monotonic() - began) / 100, 3))  # Each look fetches the whole log.

    def stop(self) -> None:
        """Suspends the job, and waits for that."""
        if not self.ended:
            self.server.stop(self.name)
            self.follow(lambda line: None)

    def silent_end(self) -> TilewrightError:
        """For a job that ended and gave no result."""
        if self.details["status"] == "STOPPED":
            return SuspendedError(f"The job {self.name} was cancelled. Submit it again to continue.")
        code = self.details.get("driver_exit_code")
        cause = f"exit status {code}" if code is not None else str(self.details.get("message")).partition("\n")[0]
        remedy = "Start Ray with Tilewright's Python on the PATH" if code == 127 else "Submit it again to continue"
        head = f"The job {self.name} ended without a result ({cause.rstrip('.')}). {remedy}."
        return FailedError("\n".join([head, *self.lines[-10:]]))


def _is_ours(details: Details) -> bool:
    return (details.get("metadata") or {}).get(LABEL) in ("run", "plan") and bool(details.get("submission_id"))


def describe(details: Details) -> dict[str, Any]:
    """What `jobs --json` prints of one job."""
    labels, status = details["metadata"], details["status"]
    state = {
        "PENDING": "submitted",
        "RUNNING": "running",
        "STOPPED": "suspended",
        "SUCCEEDED": "complete" if labels[LABEL] == "run" else "planned",
    }.get(status) or _STATES.get(details.get("driver_exit_code") or 0, "interrupted")
    start, end = details["start_time"] / 1000, (details.get("end_time") or 1000 * time.time()) / 1000
    return {
        "submission": details["submission_id"],
        "state": state,
        "started": datetime.fromtimestamp(start, UTC).isoformat(timespec="seconds"),
        "seconds": round(max(end - start, 0), 3),
        "steps": labels.get("steps", ""),
        "output": labels.get("output", ""),
    }


def listing(server: JobServer) -> list[dict[str, Any]]:
    server.ray_version()
    return [describe(job) for job in sorted(filter(_is_ours, server.jobs()), key=lambda job: job["start_time"])]
