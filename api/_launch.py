"""Runs or submits a request, and shows its messages on the terminal. The Python functions and the commands use it."""

from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.driver import drive
from tilewright.cluster.submit.client import submit_request
from tilewright.core.errors import RefusedError
from tilewright.core.result import Result
from tilewright.tasks.planning.request import Request
from tilewright.tasks.usercode.importing import require_not_importing


def run_here(request: Request, command: str | None = None) -> Result:
    """Runs a request with this process as its driver. `command` is the command line that made it."""
    require_not_importing()
    display = ProgressDisplay(quiet=request.options["quiet"], plain=request.options["inline"])
    with showing_messages(display):
        return drive(request, display, command)


def run_on_cluster(request: Request, server: str | None, *, wait: bool, command: str | None = None) -> Result:
    """Submits a request to Ray's job server."""
    require_not_importing()
    with showing_messages(ProgressDisplay(quiet=request.options["quiet"], plain=True)):
        return submit_request(request, server, wait=wait, command=command)


def run_summary(
    request: Request, server: str | None, *, submit: bool, wait: bool, command: str | None = None
) -> Result:
    """Runs `measure` or `stats`, or submits it if `submit` or a server is given."""
    if submit or server:
        return run_on_cluster(request, server, wait=wait, command=command)
    if wait:
        raise RefusedError("--wait is for a submitted job. Add --submit or --server, or leave it out.")
    return run_here(request, command)
