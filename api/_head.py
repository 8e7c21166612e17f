"""The program of a submitted job on the cluster's head. Its argument is the folder that came with the job."""

import contextlib
import json
import os
import pickle
import sys
from dataclasses import asdict, replace
from pathlib import Path

from tilewright import _public  # noqa: F401  It registers the steps.
from tilewright._terminal.errors import error_text
from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.doctor import doctor
from tilewright.cluster.driver.driver import drive
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.ray.connection import keeping_exit_status
from tilewright.cluster.submit.bootstrap import MANIFEST_FILE, PAYLOAD_FILE, send_to_client
from tilewright.cluster.submit.portable_request import PortableRequest
from tilewright.core.errors import TilewrightError
from tilewright.core.result import Result, error_result


class _JobLog(ProgressDisplay):
    """Writes progress to the job's log, and tells the client there when the job has been accepted."""

    def __init__(self, submission: str) -> None:
        super().__init__(plain=True)
        self._submission = submission

    def begin(self, name: str, done: int, total: int, object_bytes: float, noun: str) -> None:
        super().begin(name, done, total, object_bytes, noun)
        # By now the request has passed every check, and holds the output.
        send_to_client(self._submission, accepted=True)


def serve(folder: Path) -> int:
    """Does what the job's manifest asks for, and returns the exit status."""
    manifest, pickled = json.loads((folder / MANIFEST_FILE).read_text()), (folder / PAYLOAD_FILE).read_bytes()
    name, address = manifest["name"], os.environ["RAY_ADDRESS"]
    if manifest["action"] == "doctor":
        send_to_client(
            name, findings=[asdict(finding) for finding in doctor.check_cluster(address, *pickle.loads(pickled))]
        )
        return 0
    with suspending(exiting=True):
        try:
            result, status, message = _run(name, address, PortableRequest.decode(pickled)), 0, ""
        except TilewrightError as error:
            result, status, message = error_result(error), error.exit_status, error_text(error)
        described = result.to_dict()
        for output in described["outputs"]:
            output["command"] = None  # Its parameters may be secret.
        send_to_client(name, result=described)
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr)
    return status


def _run(name: str, address: str, payload: PortableRequest) -> Result:
    request = payload.restore()
    request = replace(request, options=request.options | {"address": address})
    with showing_messages(_JobLog(name)) as progress:
        return drive(request, progress, payload.command)


if __name__ == "__main__":
    with keeping_exit_status():
        sys.exit(serve(Path(sys.argv[1])))
