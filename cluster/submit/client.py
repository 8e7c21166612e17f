"""Submits a request to a job server, and follows the job there.

A job is accepted once the head has checked the request and holds the output, so a refusal comes back at once. If
that takes over 60 s, the client returns anyway and says so. While it follows a job, it exits 75 on Ctrl-C or after two
minutes without an answer, and the job goes on.

The client need not see the stores, but must have the cluster's version of Tilewright. Of a request, Ray's listing shows
only the steps' names and the output.
"""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from tilewright.cluster.submit.job_server import JobServer
from tilewright.cluster.submit.portable_request import PortableRequest
from tilewright.cluster.submit.submission import ACTION_LABEL, Submission
from tilewright.core.errors import RefusedError
from tilewright.core.redaction import redact_word
from tilewright.core.result import Result, error_result, require_success, result_from_dict
from tilewright.core.validation import require_positive
from tilewright.tasks.planning.options import LocalOptions, declared
from tilewright.tasks.planning.request import Request

log = logging.getLogger(__name__)

# How long to wait for the cluster to accept a job. The first audit of a large output, or a --check that waits for a
# GPU, takes longer.
_ACCEPT_TIMEOUT_SECONDS = 60.0


def submit_request(request: Request, server: str | None, *, wait: bool, command: str | None = None) -> Result:
    """Has a cluster run a request. Returns once the job is accepted, or with `wait` once it has ended."""
    options = request.options
    require_no_local_options([name for name, value in options.items() if value])
    if request.output is None:
        raise RefusedError("A submitted job needs --to, a file in a place that every node of the cluster sees.")
    grace = require_positive("--grace", options["grace"])

    payload = PortableRequest.of(request, command)
    action = "plan" if options["dry_run"] else "run"
    labels = {ACTION_LABEL: action, "steps": request.title, "output": redact_word(str(payload.request.output))}
    pickled = payload.encode()

    client = JobServer(server)
    client.ray_version()  # Refuses an address that is not a job server's.
    job = Submission.create(client, pickled, labels, has_code=payload.has_code, grace=grace)
    log.info(f"Submitted {job.name}. To follow it: tilewright logs --server {client.url} {job.name} --follow")
    deadline = time.monotonic() + _ACCEPT_TIMEOUT_SECONDS

    def can_detach() -> bool:
        if wait or options["dry_run"]:
            return False
        return "accepted" in job.messages or time.monotonic() > deadline

    return wait_for_result(job, log.info, can_detach, command)


def require_no_local_options(option_names: Collection[str]) -> None:
    """Refuses the options that say where a job runs, since the server decides that."""
    for name in declared(LocalOptions):
        if name in option_names:
            raise RefusedError(f"A submitted job runs on the cluster of its server. Leave out {name}.")


def wait_for_result(
    job: Submission, show: Callable[[str], None], until: Callable[[], bool] = lambda: False, command: str | None = None
) -> Result:
    """Follows a job's log, then returns or raises as its `run` did.

    If `until` ends that before the job has a result, the result's state is "submitted". `command` is put back into each
    output, since the head leaves it out of the log.
    """
    try:
        job.follow(show, until)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The job goes on. To suspend it: tilewright cancel --server {job.server.url} {job.name}")
        raise
    if "result" in job.messages:
        result = result_from_dict(job.messages["result"])
        outputs = [replace(output, command=command) for output in result.outputs]
        return require_success(replace(result, submission=job.name, outputs=outputs))
    if job.ended:
        error = job.missing_result_error()
        error.result = replace(error_result(error), submission=job.name)
        raise error
    if "accepted" not in job.messages:
        show("The cluster is still checking the job, and may yet refuse it. Its log will say.")
    return Result(state="submitted", submission=job.name)
