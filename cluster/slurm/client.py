"""Checks a request, and queues copies of it in Slurm.

--sbatch may not set the job's name, log or array, nor ask for more than one node or task. Each job suspends its copy
one or two minutes before its time limit, unless --sbatch has `--signal=B:USR1@SECONDS`. A second submission for the
same output exits 75 while the first is in the queue.
"""

import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from numbers import Integral

from tilewright.cluster.driver.driver import parse_preemption, parse_settings
from tilewright.cluster.driver.open_pool import require_valid_fraction
from tilewright.cluster.driver.outcome import require_any_job
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.cluster.slurm import batch_job, commands
from tilewright.cluster.slurm.submission import SlurmSubmission, list_submissions
from tilewright.cluster.submit.portable_request import PortableRequest
from tilewright.core.errors import HeldError, RefusedError, refusing_unreadable
from tilewright.core.redaction import redact_word
from tilewright.core.result import Result, require_success
from tilewright.tasks.planning.request import Request

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60  # Before the time limit. Slurm may give its warning up to a minute sooner.
_GPU_OPTION = re.compile(r"(^| )(-G|--gpus|--(gres|tres-per-task)[= ](\S*gpu|none))")
_GRES_OPTION = re.compile(r"(?:^| )--gres[= ](\S+)")
_RESERVED_OPTION = re.compile(r"-[aoeJW]|--(array|output|error|job-name|no-requeue|wait|wrap|test-only)(=|$)")
_SIZE_OPTION = re.compile(r"(?:-[Nn] ?|--(?:nodes|ntasks)[= ])(\S+)")


def submit_copies(
    request: Request, copies: int, sbatch: str | Sequence[str] | None, *, wait: bool, command: str | None = None
) -> Result:
    """Queues so many copies of a request. Returns at once, or with `wait` once the job has ended."""
    if isinstance(copies, bool) or not isinstance(copies, Integral) or int(copies) < 1:
        raise RefusedError(f"--slurm takes the number of jobs to queue, from 1 up, not {copies!r}.")
    sbatch_options = _parse_sbatch_options(sbatch)
    if request.options["device"] != "cpu":
        sbatch_options = with_one_gpu(sbatch_options)
    _require_runnable(request)
    payload = PortableRequest.of(request, command)
    output = redact_word(str(payload.request.output))
    _require_no_other_copies(request, output)

    submission = SlurmSubmission.create(payload.encode(), request.title, output)
    try:
        array = _queue(submission, copies, sbatch_options)
    except RefusedError:
        shutil.rmtree(submission.folder)
        raise
    name = submission.name
    log.info(f"Submitted {name} as Slurm's job {array}. To follow it: tilewright logs {name} --follow")
    return wait_for_copies(submission, log.info) if wait else Result(state="submitted", submission=name)


def wait_for_copies(submission: SlurmSubmission, show: Callable[[str], None]) -> Result:
    """Follows the copies' logs, and then returns or raises as a run does."""
    try:
        return require_success(submission.follow(show))
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The job goes on. To suspend it: tilewright cancel {submission.name}")
        raise


def _parse_sbatch_options(sbatch: str | Sequence[str] | None) -> list[str]:
    """The words of --sbatch. Refuses those that the copies cannot run under."""
    try:
        words = shlex.split(sbatch) if isinstance(sbatch, str) else [str(word) for word in sbatch or ()]
    except ValueError as error:
        raise RefusedError(f"Cannot split --sbatch into words: {error}.") from None
    if reserved := next(filter(_RESERVED_OPTION.match, words), None):
        raise RefusedError(f"Leave {reserved} out of --sbatch. Tilewright names, logs and requeues the jobs itself.")
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if (size := _SIZE_OPTION.match(f"{word} {following}")) and size[1] != "1":
            raise RefusedError(f"Each job is one task on one node, so leave {word} out of --sbatch. Raise --slurm.")
    return words


def with_one_gpu(words: list[str]) -> list[str]:
    """sbatch's options with a request for a GPU, unless they have one. Of two --gres, sbatch takes the last."""
    text = " ".join(words)
    if _GPU_OPTION.search(text):
        return words
    others = _GRES_OPTION.findall(text)[-1:]
    return [*words, f"--gres={','.join([*others, 'gpu:1'])}"]


def _require_runnable(request: Request) -> None:
    """Refuses here what every copy would refuse after its wait in the queue, as far as that takes no worker."""
    options = request.options
    parse_settings(options)
    parse_preemption(options)
    require_valid_fraction(options["gpu_fraction"], options["device"])
    if not os.environ.get(batch_job.MAX_REQUEUES_VARIABLE, "0").isdecimal():
        raise RefusedError(f"{batch_job.MAX_REQUEUES_VARIABLE} must be a whole number. Correct it, or unset it.")
    with refusing_unreadable():
        require_any_job(request.plan(lambda: None))


def _require_no_other_copies(request: Request, output: str) -> None:
    """Raises HeldError if other copies are at work on the output, or queued for it. They have another token."""
    for job in list_submissions():
        if job["output"] == output and job["state"] in ("submitted", "running"):
            name = job["submission"]
            raise HeldError(f"{name} is queued for {output} already. Wait for it, or `tilewright cancel {name}`.")
    assert request.output is not None
    place = MeetingPlace(request.output)
    with refusing_unreadable():
        notice = place.look()
    if notice and not notice.outcome and place.holder and place.holder.seems_live:
        raise HeldError(f"{output} is held by another run ({place.holder}). Wait for it, or `tilewright pause` it.")


def _queue(submission: SlurmSubmission, copies: int, options: Sequence[str]) -> str:
    """Calls sbatch, and returns the job array's id."""
    program = shlex.join([sys.executable, "-P", batch_job.__file__, str(submission.folder)])
    defaults = [f"--signal=B:USR1@{_WARNING_SECONDS}", "--nodes=1", "--ntasks=1"]
    required = [f"--array=1-{copies}", f"--job-name={submission.name}", "--requeue", "--parsable"]
    logs = [f"--output={submission.log_pattern}", "--open-mode=append"]
    answer = commands.call("sbatch", *defaults, *required, *logs, *options, script=f"#!/bin/sh\nexec {program}\n")
    return answer.strip().partition(";")[0]
