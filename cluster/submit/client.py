"""Submits a request to a job server, and follows the job there."""

import logging
import os
import pickle
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tilewright.cluster.pools.preemption import URL_VARIABLE
from tilewright.cluster.submit.absolute_paths import absolute
from tilewright.cluster.submit.job_server import JobServer
from tilewright.cluster.submit.step_transport import Travelling, depart
from tilewright.cluster.submit.submission import LABEL, Submission
from tilewright.core.errors import FailedError, RefusedError, SuspendedError
from tilewright.core.redaction import redact_word
from tilewright.core.result import Result, error_result, result_from
from tilewright.core.values import positive
from tilewright.tasks.planning.options import LocalOptions, declared
from tilewright.tasks.planning.patterns import anchored_glob
from tilewright.tasks.planning.request import Request
from tilewright.tasks.usercode.shipping import pack

log = logging.getLogger(__name__)

_ACCEPTING_SECONDS = 60.0  # The first audit of a large output, or a --check that waits for a GPU, takes longer.


@dataclass(frozen=True)
class Payload:
    """What a submitted job brings to the cluster's head."""

    request: Request  # Without its steps.
    steps: list[Travelling]
    command: str | None
    environment: dict[str, str]


def submit_request(request: Request, server: str | None, *, wait: bool, command: str | None = None) -> Result:
    """Has a cluster run a request. Returns once the job is accepted, or with `wait` once it has ended."""
    options = request.options
    require_no_local_options({name: value for name, value in options.items() if value})
    if request.output is None:
        raise RefusedError("A submitted job needs --to, a file in a place that every node of the cluster sees.")
    grace = positive("--grace", options["grace"])
    request = request.with_inputs_at(absolute)
    sources, output = [absolute(anchored_glob(each)) for each in request.sources], absolute(request.output or "")
    steps = depart(request.steps, request.options["inputs"] or {})
    environment = {name: os.environ[name] for name in [URL_VARIABLE] if name in os.environ}
    payload = Payload(replace(request, sources=sources, output=output, steps=()), steps, command, environment)
    has_code = any(step.has_code for step in steps)
    pickled = pickle.dumps(pack(payload) if has_code else payload, protocol=5)  # Plain pickles suit any Python.
    labels = {LABEL: "plan" if options["dry_run"] else "run", "steps": request.title, "output": redact_word(output)}

    client = JobServer(server)
    client.ray_version()
    job = Submission.start(client, pickled, labels, has_code=has_code, grace=grace)
    log.info(f"Submitted {job.name}. To follow it: tilewright logs --server {client.url} {job.name} --follow")
    deadline = time.monotonic() + _ACCEPTING_SECONDS

    def accepted() -> bool:
        return not (wait or options["dry_run"]) and ("accepted" in job.told or time.monotonic() > deadline)

    return outcome(job, log.info, accepted, command)


def require_no_local_options(given: Collection[str]) -> None:
    """Refuses the options that show where a job runs, since the server does that."""
    for name in declared(LocalOptions):
        if name in given:
            raise RefusedError(f"A submitted job runs on the cluster of its server. Leave out {name}.")


def outcome(
    job: Submission, show: Callable[[str], None], enough: Callable[[], bool] = lambda: False, command: str | None = None
) -> Result:
    """Follows a job, then returns or raises as its `run` did."""
    try:
        job.follow(show, enough)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The job goes on. To suspend it: tilewright cancel --server {job.server.url} {job.name}")
        raise
    if "result" in job.told:
        result = replace(result_from(job.told["result"]), submission=job.name)
        result = replace(result, outputs=[replace(output, command=command) for output in result.outputs])
        if result.state in ("complete", "planned"):
            return result
        kinds = {"refused": RefusedError, "suspended": SuspendedError, "running": SuspendedError}
        error = kinds.get(result.state, FailedError)(result.error)
    elif job.ended:
        error = job.silent_end()
        result = replace(error_result(error), submission=job.name)
    else:
        if "accepted" not in job.told:
            show("The cluster is still checking the job, and may yet refuse it. Its log will say.")
        return Result(state="submitted", submission=job.name)
    error.result = result
    raise error
