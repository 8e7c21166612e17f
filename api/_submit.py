"""`tw.submit`."""

import os
import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright import _run
from tilewright._terminal.progress import Display
from tilewright.cluster.pools.preemption import URL_VARIABLE
from tilewright.cluster.submit.absolute_paths import absolute
from tilewright.cluster.submit.job_server import JobServer
from tilewright.cluster.submit.step_transport import Travelling, depart
from tilewright.cluster.submit.submission import LABEL, Submission
from tilewright.core.errors import FailedError, RefusedError, SuspendedError
from tilewright.core.redaction import redact_word
from tilewright.core.result import Result, error_result, result_from
from tilewright.core.values import positive
from tilewright.storage.locations import Location
from tilewright.tasks.planning.patterns import Sources, anchored, listed
from tilewright.tasks.steps.step import Step, StepType
from tilewright.tasks.usercode.shipping import pack

_LOCAL_OPTIONS = ("address", "inline")  # Of `run`. They choose where it runs, which `server` does here.
OPTIONS = [name for name in _run.DEFAULTS if name not in _LOCAL_OPTIONS]
_ACCEPTING_SECONDS = 60.0  # The first audit of a large output, or a --check that waits for a GPU, takes longer.


@dataclass(frozen=True)
class Request:
    """A call of `run`, for the head to make."""

    source: list[str]
    output: str
    steps: list[Travelling]
    options: dict[str, Any]
    command: str | None
    environment: dict[str, str]


def submit(
    source: Sources,
    output: Location,
    *steps: Step | StepType,
    server: str | None = None,
    wait: bool = False,
    **options: Any,
) -> Result:
    """Has a Ray cluster do what `run` would, with no need for this machine to stay on or to see the stores.

    server: Ray's job server, such as http://HEAD:8265. By default RAY_API_SERVER_ADDRESS.
    wait: follow the job to its end, then return or raise as `run` does. Otherwise this returns once the
        cluster has accepted the job, with the state "submitted" unless it has ended by then.
    options: the keywords of `run`, but for `address` and `inline`.
    """
    for name in _LOCAL_OPTIONS:
        if name in options:
            raise RefusedError(f"A submitted job runs on the cluster of its server. Leave out {name}.")
    options = _run.with_defaults(options, OPTIONS)
    display, grace = Display(quiet=options.pop("quiet"), plain=True), positive("--grace", options["grace"])
    if isinstance(inputs := options["inputs"] or {}, Mapping):  # `run` refuses anything else.
        options["inputs"] = {name: absolute(location) for name, location in inputs.items()}
    options["mask"] = options["mask"] and absolute(options["mask"])
    sources, command = [absolute(anchored(each)) for each in listed(source)], _run.COMMAND.get()
    environment = {name: os.environ[name] for name in [URL_VARIABLE] if name in os.environ}
    request = Request(sources, absolute(output), depart(steps, inputs), options, command, environment)
    has_code = any(step.has_code for step in request.steps)
    # Plain pickles suit any version of Python.
    payload = pickle.dumps(pack(request) if has_code else request, protocol=5)
    labels = {
        LABEL: "plan" if options["dry_run"] else "run",
        "steps": " ".join(step.kind if isinstance(step.kind, str) else step.kind.name for step in request.steps),
        "output": redact_word(request.output),
    }
    client = JobServer(server)
    client.ray_version()
    job = Submission.start(client, payload, labels, has_code=has_code, grace=grace)
    display.say(f"Submitted {job.name}. To follow it: tilewright logs --server {client.url} {job.name} --follow")
    deadline = time.monotonic() + _ACCEPTING_SECONDS

    def accepted() -> bool:
        return not (wait or options["dry_run"]) and ("accepted" in job.told or time.monotonic() > deadline)

    return outcome(job, display.say, accepted, command)


def outcome(
    job: Submission, say: Callable[[str], None], enough: Callable[[], bool] = lambda: False, command: str | None = None
) -> Result:
    """Follows a job, then returns or raises as its `run` did."""
    try:
        job.follow(say, enough)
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
            say("The cluster is still checking the job, and may yet refuse it. Its log will say.")
        return Result(state="submitted", submission=job.name)
    error.result = result
    raise error
