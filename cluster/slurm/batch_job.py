"""The program that Slurm runs for each copy. It starts the copy, and then decides whether to requeue it.

Its argument is the submission's folder. It is a process apart, so that it outlives a copy which crashes or is killed.
It uses only the standard library, so that it is ready for signals at once.
"""

import os
import random
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# Files of the submission's folder.
OUTCOME_FILE = "outcome.json"  # The result that has ended every copy.
CANCELLED_FILE = "cancelled"
# Endings of the files of one copy, which are named by its number.
PROGRESS_SUFFIX = ".progress"  # The job has computed a chunk during this attempt.
_CRASHES_SUFFIX = ".crashes"  # How many attempts in a row have crashed with no such progress.

MAX_REQUEUES_VARIABLE = "TILEWRIGHT_MAX_REQUEUES"
DEFAULT_MAX_REQUEUES = 100
_MAX_CRASHES = 3
_SLURM_TRIES = 5
LOCAL_TROUBLE = 71  # A copy's exit status if its node or a passing outage may be to blame. It counts as a crash.
_SUSPENDED = 75
_FINAL_STATUSES = (0, 1, 2)  # Complete, failed and refused.
_BUSY = re.compile("timed out|Unable to contact|temporarily|Zero Bytes")  # In the errors of Slurm's programs.


@dataclass(frozen=True)
class Attempt:
    """How one run of a copy has ended, while the job is still unfinished."""

    status: int  # Its exit status, or minus the signal that killed it.
    near_time_limit: bool
    cancelled: bool
    made_progress: bool
    crashes: int  # In a row and without progress, this one included.
    restarts: int
    max_restarts: int


def reason_not_to_requeue(attempt: Attempt) -> str | None:
    """Why requeueing would be wrong, or would not help. None if the copy should be requeued."""
    if attempt.cancelled:
        return "it was cancelled"
    if attempt.status in _FINAL_STATUSES:
        return "it has failed or was refused"
    if attempt.near_time_limit and not attempt.made_progress:
        return "this attempt finished no chunk, so the next would not either. Give it a longer --time"
    if attempt.crashes >= _MAX_CRASHES:
        return f"it has died or been unable to work {attempt.crashes} times in a row before a chunk was finished"
    if attempt.restarts >= attempt.max_restarts:
        return f"it has restarted {attempt.restarts} times, which is {MAX_REQUEUES_VARIABLE}"
    return None


def main() -> int:
    """Runs one attempt, and returns its exit status."""
    folder, number = Path(sys.argv[1]), os.environ["SLURM_ARRAY_TASK_ID"]
    array = os.environ["SLURM_ARRAY_JOB_ID"]
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    progress_file = folder / f"{number}{PROGRESS_SUFFIX}"
    progress_file.unlink(missing_ok=True)
    _say(f"Attempt {restarts + 1}, on {os.environ.get('SLURMD_NODENAME')}.")

    status, signals = _run_copy(folder)
    stopped = status in (_SUSPENDED, -signal.SIGTERM, -signal.SIGUSR1)  # By the last two before it was ready for them.
    exit_status = status if status in _FINAL_STATUSES else _SUSPENDED
    if (folder / OUTCOME_FILE).exists():
        _call_slurm("scancel", "--state=PENDING", array)
        return exit_status

    job = f"{array}_{number}"
    fields = _job_fields(job) if signal.SIGTERM in signals else {}
    timed_out = fields.get("Reason") == "TimeLimit"
    preempted = fields.get("PreemptTime", "None") != "None"
    slurm_is_ending_it = signal.SIGTERM in signals and fields.get("JobState") != "RUNNING"
    if slurm_is_ending_it and not (timed_out or preempted):  # By scancel, or by a requeue that needs no help.
        return exit_status
    made_progress = progress_file.exists()
    attempt = Attempt(
        status,
        near_time_limit=timed_out or signal.SIGUSR1 in signals,
        cancelled=(folder / CANCELLED_FILE).exists(),
        made_progress=made_progress,
        crashes=_count_crash(folder / f"{number}{_CRASHES_SUFFIX}", crashed=not (stopped or made_progress)),
        restarts=restarts,
        max_restarts=int(os.environ.get(MAX_REQUEUES_VARIABLE, DEFAULT_MAX_REQUEUES)),
    )
    if reason := reason_not_to_requeue(attempt):
        _say(f"Not requeued: {reason}.")
    else:
        _say("Requeueing." if stopped else f"Requeueing, as the copy has ended with status {status}.")
        # This fails if Slurm has requeued it already, as most preemptible partitions do.
        done = _call_slurm("scontrol", "requeue", job)
        if done.returncode and not preempted:
            _say(f"scontrol requeue failed: {done.stderr.strip()}")
    return exit_status


def _run_copy(folder: Path) -> tuple[int, set[int]]:
    """Runs the copy, and passes Slurm's signals on to it. Returns its status, and the signals that came."""
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.add(received))
    copy = subprocess.Popen([sys.executable, "-P", "-m", "tilewright._queued", str(folder)])
    passed_on = False
    while True:
        try:
            return copy.wait(0.1), signals
        except subprocess.TimeoutExpired:
            if signals and not passed_on:
                copy.send_signal(max(signals))
                passed_on = True


def _call_slurm(*words: str) -> "subprocess.CompletedProcess[str]":
    """Runs one of Slurm's programs, again if the controller is too busy. Many copies reach their limit together."""
    for _ in range(_SLURM_TRIES):
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if not (done.returncode and _BUSY.search(done.stderr + done.stdout)):
            break
        time.sleep(random.uniform(0.5, 3))
    return done


def _job_fields(job: str) -> dict[str, str]:
    """What `scontrol show job` says of a job. Empty if Slurm does not answer."""
    shown = _call_slurm("scontrol", "show", "job", job).stdout
    return dict(re.findall(r"(\w+)=(\S*)", shown))


def _count_crash(file: Path, *, crashed: bool) -> int:
    """Returns how many attempts in a row have crashed, which the file keeps between them."""
    count = int(file.read_text() or 0) + 1 if file.exists() else 1
    file.write_text(str(count if crashed else 0))
    return count if crashed else 0


def _say(text: str) -> None:
    print(f"tilewright on Slurm: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
