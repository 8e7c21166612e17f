"""The program of a copy that `submit --slurm` has queued. Its argument is the submission's folder."""

import contextlib
import os
import sys
from pathlib import Path

from tilewright import _public  # noqa: F401  It registers the steps.
from tilewright._terminal.errors import error_text
from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.signals import suspending
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.join.copy import Copy
from tilewright.cluster.join.errors import LocalError
from tilewright.cluster.ray.connection import keeping_exit_status
from tilewright.cluster.ray.token import MODE_VARIABLE, TOKEN_VARIABLE
from tilewright.cluster.slurm.batch_job import LOCAL_TROUBLE, PROGRESS_SUFFIX
from tilewright.cluster.slurm.submission import SlurmSubmission
from tilewright.cluster.submit.portable_request import PortableRequest
from tilewright.core.errors import TilewrightError, UnreadableError
from tilewright.core.result import Result, error_result, require_success


class _ProgressMarker(Progress):
    """Makes a file once the job has computed a chunk, which tells the batch job that requeueing will help."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._is_made = False

    def advance(self, objects: int) -> None:
        if objects and not self._is_made:
            with contextlib.suppress(OSError):  # The job must not fail for it.
                self._file.touch()
                self._is_made = True


class _DriverLog(ProgressDisplay):
    """Writes the progress to the copy's log while it drives, and marks it."""

    def __init__(self, marker: _ProgressMarker) -> None:
        super().__init__(plain=True)
        self._marker = marker

    def advance(self, objects: int) -> None:
        super().advance(objects)
        self._marker.advance(objects)


class _QueuedCopy:
    """One attempt of one of a submission's copies."""

    def __init__(self, submission: SlurmSubmission, number: str) -> None:
        self._submission = submission
        self._number = number
        self._copy: Copy | None = None

    def serve(self) -> int:
        """Runs the copy, notes how it has ended, and returns the exit status."""
        is_local = False
        try:
            result, status = self._run(), 0
        except TilewrightError as error:
            print(error_text(error), file=sys.stderr)
            result, status = error_result(error), error.exit_status
            is_local = isinstance(error, LocalError | UnreadableError)
        ends_all = self._copy is not None and (self._copy.ended_with_all or status == 0)
        self._submission.note_ending(self._number, result, ends_all=ends_all)
        return LOCAL_TROUBLE if is_local and not ends_all else status

    def _run(self) -> Result:
        if outcome := self._submission.outcome():
            return require_success(outcome)
        pickled, os.environ[TOKEN_VARIABLE] = self._submission.payload_and_token()
        os.environ[MODE_VARIABLE] = "token"
        payload = PortableRequest.decode(pickled)
        request = payload.restore()
        if request.options["device"] == "auto" and int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
            request.options["device"] = "gpu"  # Or a GPU that cannot be used would be held for slow work on CPUs.
        marker = _ProgressMarker(self._submission.folder / f"{self._number}{PROGRESS_SUFFIX}")
        with showing_messages(_DriverLog(marker)) as display:
            self._copy = Copy(request, display, marker, payload.command)
            return self._copy.run()


if __name__ == "__main__":
    with keeping_exit_status(), suspending(exiting=True):
        sys.exit(_QueuedCopy(SlurmSubmission(Path(sys.argv[1])), os.environ["SLURM_ARRAY_TASK_ID"]).serve())
