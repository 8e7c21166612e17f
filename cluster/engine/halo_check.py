"""Has a worker check the halos of a job's tasks, before anything is written."""

import time

import numpy as np

from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import setup_limit
from tilewright.cluster.pools.pool import Pool, WorkerDied
from tilewright.core.control import Control
from tilewright.core.errors import RefusedError
from tilewright.core.logs import job_logger
from tilewright.storage.arrays.source import Versions
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker import messages as m
from tilewright.tasks.worker.halo_check import declared_halos

log = job_logger(__name__)

CHECK_SECONDS = 30.0
_CANDIDATES = 16  # Of each of two kinds.
_WAITING_SECONDS = 15.0


class HaloCheck:
    """Only a halo that is shown to be too small stops a job. Any other trouble is left for the run to meet."""

    def __init__(self, pool: Pool, settings: EngineSettings, control: Control) -> None:
        self._pool, self._settings, self._control = pool, settings, control

    def run(self, stage: Stage, packed: bytes, listing: Versions, output: Store) -> None:
        """`listing` is that of the stage's source. Of a run's many arrays, one with data in it stands for all."""
        tasks = {task.packed_task.token for task in declared_halos(stage).values()}
        if not stage.target.layout.total or tasks <= self._settings.checked:
            return
        checked = self._ask(m.Check(packed, _candidates(listing), output))
        if checked.problem:
            raise RefusedError(checked.problem)
        if tasks <= self._settings.checked:  # Another array has been quicker.
            return
        if checked.conclusive:
            self._settings.checked.update(tasks)
        log.info(checked.remark or "Check passed: a sample gives the same result under different tilings.")

    def _ask(self, check: m.Check) -> m.Checked:
        asked, waiting_since, deadline = None, time.monotonic(), None
        while deadline is None or time.monotonic() < deadline:
            self._control.check()
            if asked is None and (workers := self._pool.workers(1)):
                self._pool.send(asked := workers[0], check)
            for worker, news in self._pool.poll(0.1):
                if worker == asked and isinstance(news, WorkerDied):
                    if news.fault:
                        return _failed(news.fault)
                    asked = deadline = None
                elif worker == asked and isinstance(news, m.Reply):
                    deadline = deadline or time.monotonic() + setup_limit(self._settings)
                    for report in news.reports:
                        if isinstance(report, m.CheckBegun):
                            deadline = time.monotonic() + CHECK_SECONDS
                        elif isinstance(report, m.Checked):
                            return report
                        elif isinstance(report, m.Broken):
                            self._pool.evict(worker)
                            return _failed(report.fault)
            if deadline is None and not self._pool.is_taken() and time.monotonic() - waiting_since > _WAITING_SECONDS:
                log.warning(f"No worker is ready. Waiting for a free {'GPU' if self._pool.gpu else 'CPU'}.")
                waiting_since = float("inf")
        assert asked is not None
        self._pool.evict(asked)
        return m.Checked(remark="The halo was not checked, as that took too long.")


def _failed(fault: m.Fault) -> m.Checked:
    return m.Checked(remark=f"The halo was not checked, as that failed: {fault.summary}")


def _candidates(listing: Versions) -> list[int]:
    """Stored objects that may hold data: the largest, since even regions compress well, and then any."""
    picks = np.random.default_rng(0).choice(len(listing), min(len(listing), 1 << 16), replace=False)
    largest = picks[np.argsort(-listing["size"][picks], kind="stable")]
    return list(dict.fromkeys(listing["number"][[*largest[:_CANDIDATES], *picks[:_CANDIDATES]]].tolist()))
