"""Runs or submits a request, and shows its messages on the terminal. The Python functions and the commands use it."""

from collections.abc import Sequence

from tilewright._callback import ProgressCallback, calling_back
from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.driver import drive
from tilewright.cluster.join.copy import Copy
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.cluster.ray.idle_ray import idle_seconds
from tilewright.cluster.slurm.client import submit_copies
from tilewright.cluster.submit.client import submit_request
from tilewright.core.errors import RefusedError
from tilewright.core.result import Result
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.request import Request
from tilewright.tasks.usercode.importing import require_not_importing


def run_here(request: Request, command: str | None = None, callback: ProgressCallback | None = None) -> Result:
    """Runs a request with this process as its driver, or as one of the copies that join.

    `command` is the command line that made it.
    """
    require_not_importing()
    options = request.options
    display = ProgressDisplay(quiet=options["quiet"], plain=options["inline"])
    keep_for = 0.0 if command else idle_seconds()  # A command's process has no next run.
    with showing_messages(display), calling_back(callback, display) as progress:
        if options["dry_run"] or not isinstance(request, ArrayRequest):
            return drive(request, progress, command, keep_for)
        if options["join"]:
            return Copy(request, progress, progress, command).run()
        result = drive(request, progress, command, keep_for)
        MeetingPlace(request.output).remove_if_abandoned()
        return result


def run_on_cluster(request: Request, server: str | None, *, wait: bool, command: str | None = None) -> Result:
    """Submits a request to Ray's job server."""
    require_not_importing()
    with showing_messages(ProgressDisplay(quiet=request.options["quiet"], plain=True)):
        return submit_request(request, server, wait=wait, command=command)


def submit_arrays(
    request: ArrayRequest,
    server: str | None,
    slurm: int | None,
    sbatch: str | Sequence[str] | None,
    *,
    wait: bool,
    command: str | None = None,
) -> Result:
    """Submits a `run` to Slurm if `slurm` is given, and otherwise to Ray's job server."""
    if slurm is None:
        if sbatch:
            raise RefusedError("--sbatch is for jobs on Slurm. Add --slurm with their number, or leave it out.")
        return run_on_cluster(request, server, wait=wait, command=command)
    if server:
        raise RefusedError("Give --slurm or --server, but not both.")
    if request.options["dry_run"]:
        return run_here(request, command)
    require_not_importing()
    with showing_messages(ProgressDisplay(quiet=request.options["quiet"], plain=True)):
        return submit_copies(request, slurm, sbatch, wait=wait, command=command)


def run_summary(
    request: Request, server: str | None, *, submit: bool, wait: bool, command: str | None = None
) -> Result:
    """Runs `measure` or `stats`, or submits it if `submit` or a server is given."""
    if submit or server:
        return run_on_cluster(request, server, wait=wait, command=command)
    if wait:
        raise RefusedError("--wait is for a submitted job. Add --submit or --server, or leave it out.")
    return run_here(request, command)
