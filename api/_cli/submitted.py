"""What `jobs`, `logs` and `cancel` do, for a job on Slurm or on Ray's job server."""

import os
from collections.abc import Callable
from typing import Any

from tilewright.cluster.slurm.client import wait_for_copies
from tilewright.cluster.slurm.submission import SlurmSubmission, list_submissions
from tilewright.cluster.submit import submission
from tilewright.cluster.submit.client import wait_for_result
from tilewright.cluster.submit.job_server import SERVER_VARIABLE, JobServer
from tilewright.core.errors import RefusedError


def list_jobs(server: str | None) -> list[dict[str, Any]]:
    """The jobs of a server. Without one, this user's on Slurm, and those of the server in the environment."""
    on_slurm = [] if server else list_submissions()
    if on_slurm and not os.environ.get(SERVER_VARIABLE):
        return on_slurm
    return on_slurm + submission.list_jobs(JobServer(server))


def show_log(name: str, server: str | None, show: Callable[[str], None], *, follow: bool) -> None:
    """Passes each line of a job's log to `show`. With `follow` it goes on to the job's end, and raises as that did."""
    job = _find(name, server)
    if isinstance(job, SlurmSubmission):
        if follow:
            wait_for_copies(job, show)
        lines = job.new_log_lines()
    elif follow:
        wait_for_result(job, show)
        lines = []
    else:
        job.refresh()
        lines = job.log_lines
    for line in lines:
        show(line)


def cancel_job(name: str, server: str | None) -> dict[str, Any]:
    """Suspends a job, waits for that, and returns what `jobs --json` would print of it."""
    job = _find(name, server)
    job.stop()
    return job.describe(()) if isinstance(job, SlurmSubmission) else submission.describe_job(job.details)


def _find(name: str, server: str | None) -> SlurmSubmission | submission.Submission:
    if not server and (on_slurm := SlurmSubmission.named(name)):
        return on_slurm
    if not (server or os.environ.get(SERVER_VARIABLE)) and SlurmSubmission.all():
        raise RefusedError(f"No job '{name}' was submitted to Slurm. `tilewright jobs` lists them. Or give --server.")
    return submission.Submission.find(JobServer(server), name)
