"""Has a worker check the halos of a job's tasks, before anything is written."""

import time

import numpy as np

from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import setup_limit
from tilewright.cluster.engine.waiting import WAITING_SECONDS, waiting_message
from tilewright.cluster.pools.pool import Pool, WorkerDied
from tilewright.core.control import SuspendControl
from tilewright.core.errors import RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.arrays.listing.objects import Versions
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.halo_check import tasks_declaring_halos

log = job_logger(__name__)

CHECK_SECONDS = 30.0  # The longest that a check may take, once the tasks are set up.
_CANDIDATES_PER_KIND = 16  # The kinds are the largest stored objects, and random ones.


class HaloCheck:
    """Tests on a sample that a stage's result does not depend on its tiling.

    Only a halo that is shown to be too small stops a job. Any other trouble is left for the run to meet.
    """

    def __init__(self, pool: Pool, settings: EngineSettings, control: SuspendControl) -> None:
        self._pool = pool
        self._settings = settings
        self._control = control

    def run(self, stage: Stage, packed: PackedStage, listing: Versions, output: Store) -> None:
        """Checks the tasks that this run has not checked yet, and refuses the job if a halo is too small.

        `listing` is that of the stage's source. Of a run's many arrays, one with data in it stands for all.
        """
        tasks = {task.packed_task.token for task in tasks_declaring_halos(stage).values()}
        if not stage.target.layout.total or tasks <= self._settings.checked_tasks:
            return
        checked = self._check_on_worker(m.CheckHalos(packed, _candidates(listing), output))
        if checked.problem:
            raise RefusedError(checked.problem)
        if tasks <= self._settings.checked_tasks:  # Another array has been quicker.
            return
        if checked.conclusive:
            self._settings.checked_tasks.update(tasks)
        log.info(checked.remark or "Check passed: a sample gives the same result under different tilings.")

    def _check_on_worker(self, check: m.CheckHalos) -> m.HaloCheckResult:
        """Sends the check to a worker, or to another if that one's node is lost, and waits for the outcome."""
        checker: int | None = None
        deadline: float | None = None  # None until the checker has answered at all.
        warn_at = time.monotonic() + WAITING_SECONDS
        while deadline is None or time.monotonic() < deadline:
            self._control.check()
            if checker is None and (workers := self._pool.workers(1)):
                checker = workers[0]
                self._pool.send(checker, check)
            for worker, event in self._pool.poll(0.1):
                if worker != checker:
                    continue
                if isinstance(event, WorkerDied):
                    if event.fault:
                        return _not_checked(event.fault)
                    checker = None
                    deadline = None
                elif isinstance(event, m.Reply):
                    if deadline is None:
                        deadline = time.monotonic() + setup_limit(self._settings)
                    for report in event.reports:
                        if isinstance(report, m.HaloCheckStarted):
                            deadline = time.monotonic() + CHECK_SECONDS
                        elif isinstance(report, m.HaloCheckResult):
                            return report
                        elif isinstance(report, m.Broken):
                            self._pool.evict(worker)
                            return _not_checked(report.fault)
            if deadline is None and not self._pool.is_busy_elsewhere() and time.monotonic() > warn_at:
                log.warning(waiting_message(self._pool, has_answered=False))
                warn_at = float("inf")
        assert checker is not None
        self._pool.evict(checker)
        return m.HaloCheckResult(remark="The halo was not checked, as that took too long.")


def _not_checked(fault: m.Fault) -> m.HaloCheckResult:
    return m.HaloCheckResult(remark=f"The halo was not checked, as that failed: {fault.summary}")


def _candidates(listing: Versions) -> list[int]:
    """Stored objects that may hold data: the largest, since uniform regions compress well, and then any."""
    sample = np.random.default_rng(0).choice(len(listing), min(len(listing), 1 << 16), replace=False)
    largest = sample[np.argsort(-listing["size"][sample], kind="stable")]
    rows = [*largest[:_CANDIDATES_PER_KIND], *sample[:_CANDIDATES_PER_KIND]]
    return list(dict.fromkeys(listing["number"][rows].tolist()))
