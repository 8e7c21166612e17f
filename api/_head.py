"""What a submitted job does on the cluster's head."""

import contextlib
import os
import pickle
import sys
from dataclasses import asdict
from typing import Any

from tilewright import _run
from tilewright._submit import Request
from tilewright._terminal import text
from tilewright._terminal.progress import Display
from tilewright.cluster.doctor import doctor
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.submit.start import tell
from tilewright.core.errors import RefusedError, TilewrightError
from tilewright.core.result import Result, error_result
from tilewright.tasks.usercode.parameters import conceal_secrets
from tilewright.tasks.usercode.shipping import unpack


class _Log(Display):
    def __init__(self, name: str) -> None:
        super().__init__(plain=True)
        self._submission = name

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        """By now the request has passed every check, and the run holds the output."""
        super().begin(name, done, total, object_bytes, noun)
        tell(self._submission, accepted=True)


def serve(manifest: dict[str, Any], payload: bytes) -> int:
    """Returns the exit status."""
    name, address = manifest["name"], os.environ["RAY_ADDRESS"]
    if manifest["action"] == "doctor":
        tell(name, findings=[asdict(finding) for finding in doctor.cluster(address, *pickle.loads(payload))])
        return 0
    with suspending(exiting=True):
        try:
            result, status, message = _run_request(name, address, _unpacked(payload)), 0, ""
        except TilewrightError as error:
            result = error_result(error)
            status, message = error.exit_status, text.error_text(error)
        described = result.to_dict()
        for output in described["outputs"]:
            output["command"] = None  # Its parameters may be secret.
        tell(name, result=described)
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr)
    return status


def _unpacked(payload: bytes) -> Request:
    try:
        request = pickle.loads(payload)
        return request if isinstance(request, Request) else unpack(request)
    except (ImportError, AttributeError) as error:
        raise RefusedError(
            f"The cluster's head cannot load the task: {error}. Your own files travel with a job, but libraries "
            "do not. Install the same ones on every node, or import GPU libraries inside the task."
        ) from None


def _run_request(name: str, address: str, request: Request) -> Result:
    for variable, value in request.environment.items():
        os.environ.setdefault(variable, value)
    _run.COMMAND.set(request.command)
    _run.DISPLAY.set(_Log(name))
    steps = [step.arrive() for step in request.steps]
    for step in steps:
        conceal_secrets(step.values)
    return _run.run(request.source, request.output, *steps, address=address, **request.options)
