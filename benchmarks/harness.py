"""Times Tilewright on workers that are already up, and its peers in processes of their own."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from volumes import GIB, GPU

from tilewright.cluster.driver.driver import run_jobs
from tilewright.cluster.engine.progress import Progress
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.pools.pool import Pool
from tilewright.core.control import SuspendControl
from tilewright.core.result import Result
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.request import Request


@dataclass(frozen=True)
class Timed:
    seconds: list[float]
    result: Result
    stats: RunStats  # Of the last repeat.

    def rate(self, gib: float) -> float:
        return rate(gib, self.seconds)


def rate(gib: float, seconds: list[float]) -> float:
    """GB/s of uncompressed source, by the median time."""
    return gib * GIB / 1e9 / statistics.median(seconds)


def machine() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    card = subprocess.check_output(query, text=True).strip() if GPU else None
    return {"card": card, "cores": len(os.sched_getaffinity(0))}


def remove(path: Path) -> None:
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda part: shutil.rmtree(part, ignore_errors=True), list(path.glob("c/*"))))
    shutil.rmtree(path, ignore_errors=True)


def ours(
    pool: Pool,
    source: Path,
    output: Path,
    step: Any,
    repeats: int = 3,
    planning: dict[str, Any] | None = None,
    **options: Any,
) -> Timed:
    """From reading the source's metadata to "complete": checksums, fsync, ledger and final audit included."""
    request = ArrayRequest(sources=[source], output=output, steps=[step], options=with_defaults(planning or {}))
    return timed(pool, request, repeats, **options)


def timed(pool: Pool, request: Request, repeats: int = 3, **options: Any) -> Timed:
    """As `ours`, for any request. The options are those of the engine."""
    seconds = []
    for _ in range(repeats):
        remove(Path(str(request.output)))
        began = time.monotonic()
        settings = EngineSettings(**options)
        planned = [replace(each, tile=settings.tile) for each in request.plan(lambda: None)]
        result, tally = run_jobs(planned, pool, settings, SuspendControl(), Progress(), began)
        seconds.append(time.monotonic() - began)
    return Timed(seconds, result, tally)


def peer(source: Path, output: Path, step: str, *words: str, timeout: float | None = None) -> dict[str, list[float]]:
    """The seconds of each repeat, for each setting."""
    command = [sys.executable, str(Path(__file__).with_name("peers.py")), str(source), str(output), step, *words]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=timeout).stdout
    return dict(json.loads(printed.splitlines()[-1]))
