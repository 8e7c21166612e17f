"""How far a job scales: python benchmarks/scaling.py scheduler|driver|actors. docs/internals/scaling.md has figures.

Costs are CPU time, so other work on the machine disturbs them little. Exits 1 if a target is missed.

scheduler: tiles take 0.5 to 1.5 s, machines differ by up to 25%, and each worker holds 8 tiles. Each minute 5% of the
machines vanish without notice. A loss is noticed after 20 s, and a replacement is ready after 30 s. By default that
makes about 10,000 simulated seconds, 8,000 preemptions and 20 million events.

driver: a Ray call is measured on the real pool, with 1,000 calls at a time to one actor that does nothing. Dispatch is
measured on the real loop, scheduler included, and compaction on a local disk. The simulation's clock advances as if all
those costs were on one core, and each tile were a batch. It leaves out the driver's work on losing a worker, which
includes listing the ledger.

actors: each worker has 100 tiles, on four Ray nodes of one machine. The rate counts from the last worker's first tile
until the output is complete, so it includes writing and the audit.
"""

import argparse
import contextlib
import heapq
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import harness
import logged
import zarr

from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.engine import scheduler as s
from tilewright.cluster.engine import stage_runner
from tilewright.cluster.ray import pool as ray_pool
from tilewright.cluster.ray.actor_state import ActorState
from tilewright.storage.checkpoint.ledger import Ledger, Record
from tilewright.tasks.worker import messages as m

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import fleet, nodes

TOTALS = dict.fromkeys(["read", "decode", "compute", "encode", "write", "record", "tiles", "bytes written"], 1.0)


def blank(path: Path, tiles: int) -> Path:
    """A source of that many tiles, of which only the metadata is stored."""
    zarr.create_array(path, shape=(tiles // 100, 10, 10), chunks=(1, 1, 1), dtype="uint8", overwrite=True)
    return path


def scheduler(options: argparse.Namespace) -> bool:
    """The events are replayed in batches to a second scheduler, so that its time holds none of the simulation's."""
    twin, batch, spent, count = s.Scheduler(options.tiles), [], 0.0, 0

    def replay() -> None:
        nonlocal spent, count
        began = time.process_time()
        for event, now in batch:
            twin.handle(event, now)
        spent, count = spent + time.process_time() - began, count + len(batch)
        batch.clear()

    def watch(event: s.Event, now: float) -> None:
        batch.append((event, now))
        if len(batch) == 10_000:
            replay()

    run = fleet.Fleet(options.tiles, options.workers, tile_seconds=options.tile_seconds, watch=watch).run()
    replay()
    assert twin.finished and run.completions.count(1) == options.tiles
    print(f"{options.tiles:,} tiles on {options.workers:,} workers: {run.now:,.0f} s, {run.preempted:,} preemptions")
    print(f"busy: {run.busy:.2%} of living workers' time, {run.of_full_fleet:.2%} of the full fleet's")
    print(f"assigned again: {run.assigned - options.tiles:,}; not next to the last: {run.jumps / run.assigned:.2%}")
    print(f"{count:,} events at {1e6 * spent / count:.1f} us each: {spent / run.now:.1%} of a core")
    return run.of_full_fleet >= 0.95


@dataclass
class Costs:
    """The driver's CPU seconds outside the dispatch loop, in all its threads."""

    call: float
    carried: float  # For each tile that a call carries.
    scan: float  # For each worker that has not answered, at each turn of the loop.
    compacted: float  # For each batch of the ledger.


class Echo:
    """An actor whose tiles take no time."""

    def stall(self) -> None:
        time.sleep(3600)

    def exchange(self, commands: list[m.Work], wait: float) -> tuple[m.Reply, str, str]:
        reports: list[m.Report] = [m.Done(work.unit) for work in commands]
        return m.Reply(0, reports, dict(TOTALS), [], {"device": 1, "pinned": 1}), "f" * 56, ""


def ray_costs(members: int = 1000) -> tuple[float, float, float]:
    """The real pool over real Ray calls. Its members share one actor, as a machine cannot hold a thousand."""
    with contextlib.closing(open_pool(lambda: None, device="cpu", workers=1)) as pool:
        pool.prepare()
        while not pool._wait_until_ready(0.1):
            pass
        import ray

        actor = ray.remote(Echo).remote()
        pool._actors = {worker: ActorState(actor) for worker in range(members)}

        def per_call(tiles: int) -> float:
            began, calls = time.process_time(), 0
            for _ in range(10):
                for worker, unit in itertools.product(range(members), range(tiles)):
                    pool.send(worker, m.Work(unit))
                calls += len(pool.poll(0))
                if waiting := [member.call for member in pool._actors.values() if member.call]:
                    ray.wait(waiting, num_returns=len(waiting))
                    calls += len(pool.poll(0))
            return (time.process_time() - began) / calls

        per_call(1)
        one, eight = (statistics.median(per_call(tiles) for _ in range(3)) for tiles in (1, 8))
        actor.stall.remote()
        pool._silence_limit = float("inf")  # They are meant to be silent, however long this takes.
        for _ in range(3):
            pool.poll(0.5)
        began = time.process_time()
        for _ in range(200):
            assert not pool.poll(0)
        scan = (time.process_time() - began) / 200 / members
    carried = max(eight - one, 0) / 7
    return one - carried, carried, scan


@dataclass
class Pretender:
    pace: float
    commands: list[m.Command] = field(default_factory=list)
    tiles: deque[tuple[float, float, int]] = field(default_factory=deque)  # End, seconds and unit.
    free: float = 0.0


class Enough(Exception):
    pass


class Simulated:
    """A pool of simulated workers, with a clock that the driver's own CPU time and the measured costs advance."""

    gpu = False

    def __init__(self, workers: int, tile_seconds: float, costs: Costs) -> None:
        self.now = self.useful = self.looping = self.longest = 0.0
        self.tiles = 0
        # Long enough for a driver that falls behind to empty the workers' windows.
        self.warm = self.measured = 3 + 3 * fleet.WINDOW * tile_seconds
        self._random, self._tile_seconds, self._costs = random.Random(0), tile_seconds, costs
        self._workers = [Pretender(self._random.uniform(0.75, 1.25)) for _ in range(workers)]
        self._unasked = list(range(workers))
        self._answers: list[tuple[float, int, list[m.Report]]] = []
        self._left: float | None = None

    def workers(self, most: int) -> list[int]:
        return list(range(len(self._workers)))

    def send(self, worker: int, command: m.Command) -> None:
        self._workers[worker].commands.append(command)

    def poll(self, wait: float) -> list[tuple[int, m.Reply]]:
        began, looping = self.now, time.thread_time() - self._left if self._left else 0.0
        self.now += looping
        for worker in self._unasked:
            self.now += self._costs.call / 2
            self._ask(worker)
        idle = min(max(self._answers[0][0] - self.now, 0), wait)
        self.now += idle
        answered = []
        while self._answers and self._answers[0][0] <= self.now:
            answered.append(heapq.heappop(self._answers)[1:])
        self._unasked = [worker for worker, _ in answered]
        tiles = sum(len(reports) for _, reports in answered)
        self.now += len(answered) * self._costs.call / 2 + len(self._answers) * self._costs.scan
        self.now += tiles * (self._costs.carried + self._costs.compacted)  # At worst each tile is a batch.
        if began >= self.warm:
            self.looping, self.tiles = self.looping + looping, self.tiles + tiles
            self.longest = max(self.longest, self.now - began - idle)
        if self.now > self.warm + self.measured + self.longest:
            raise Enough
        news = [(worker, m.Reply(1, reports, dict(TOTALS) if reports else {})) for worker, reports in answered]
        self._left = time.thread_time()
        return news

    def _ask(self, number: int) -> None:
        """As a worker's `exchange`: it answers at its first news, or with a heartbeat."""
        worker, reports = self._workers[number], []
        for command in worker.commands:
            if isinstance(command, m.Begin):
                reports.append(m.Ready(fleet.WINDOW, "simulated", "", ""))
            elif isinstance(command, m.Work):
                seconds = self._tile_seconds * worker.pace * self._random.uniform(0.5, 1.5)
                worker.free = max(worker.free, self.now) + seconds
                worker.tiles.append((worker.free, seconds, command.unit))
                start, end = max(worker.free - seconds, self.warm), min(worker.free, self.warm + self.measured)
                self.useful += max(end - start, 0)
        worker.commands.clear()
        first = self.now if reports else worker.tiles[0][0] if worker.tiles else float("inf")
        when = min(max(first, self.now), self.now + ray_pool._EXCHANGE_SECONDS)
        while worker.tiles and worker.tiles[0][0] <= when:
            reports.append(m.Done(worker.tiles.popleft()[2]))
        heapq.heappush(self._answers, (when, number, reports))

    def release(self, most: int, idle: list[int]) -> list[int]:
        return []

    def _ignore(self, *_: object) -> None:
        pass

    prepare = is_busy_elsewhere = evict = publish = close = _ignore


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="scaling-") as folder:
        yield Path(folder)


def simulate(workers: int, tile_seconds: float, costs: Costs) -> Simulated:
    """The real engine and dispatch loop, on a job too long to end."""
    pool = Simulated(workers, tile_seconds, costs)
    clock = SimpleNamespace(monotonic=lambda: pool.now)
    with (
        scratch() as folder,
        mock.patch.object(stage_runner, "time", clock),
        mock.patch.object(
            stage_runner.StageRunner, "_remove_worker"
        ),  # Seeing the workers off is slow, and is not measured.
        contextlib.suppress(Enough),
    ):
        step = logged.copy(log=os.devnull)  # A built-in step would skip the absent chunks.
        harness.ours(
            pool, blank(folder / "in", 1_000_000), folder / "out", step, repeats=1, tile=(1, 1, 1), check=False
        )
    return pool


def compaction_cost(batches: int = 2000) -> float:
    """Borrows the ledger of a run that is under way."""
    spent = []

    def measure(pool: Simulated, wait: float) -> None:
        begin = pool._workers[0].commands[0]
        ledger: Ledger = begin.ledger
        for number in range(batches):
            ledger.publish(begin.staging, [Record(number, 1, 1, 1, 1)])
        began = time.process_time()
        ledger.compact(begin.staging, ledger.batch_names())
        spent.append((time.process_time() - began) / batches)
        raise Enough

    with mock.patch.object(Simulated, "poll", measure):
        simulate(1, 1.0, Costs(0, 0, 0, 0))
    return spent[0]


def driver(options: argparse.Namespace) -> bool:
    costs = Costs(*ray_costs(), compaction_cost())
    print(", ".join(f"{name} {1e6 * seconds:.1f} us" for name, seconds in vars(costs).items()))
    print("| Tile, s | Workers | Busy | Tiles/s | Longest turn, s | Dispatch loop, us per tile |\n" + "|---" * 6 + "|")
    busy = {}
    for seconds, sizes in {0.05: (50, 100, 200), 0.25: (250, 500, 1000), 1.0: (1000, 2000, 4000)}.items():
        for workers in sizes:
            pool = simulate(workers, seconds, costs)
            busy[seconds, workers] = share = pool.useful / workers / pool.measured
            figures = f"{share:.1%}", f"{pool.tiles / (pool.now - pool.warm):,.0f}", f"{pool.longest:.2f}"
            print(f"| {seconds:g} | {workers:,} | {' | '.join(figures)} | {1e6 * pool.looping / pool.tiles:.0f} |")
    return busy[1.0, 1000] >= 0.95


def actors(options: argparse.Namespace) -> bool:
    """From the moment that the last worker begins its first tile until the output is complete."""
    rates = {}
    with scratch() as folder, nodes.cluster() as cluster:
        for _ in range(4):
            cluster._cluster.add_node(num_cpus=2)
        for workers in (1, 8):
            log, tiles = folder / f"{workers}.log", 100 * workers
            source, step = blank(folder / "in", tiles), logged.copy(log=str(log), stall=options.stall)
            pool = open_pool(lambda: None, device="cpu", workers=workers, address=cluster.address)
            with contextlib.closing(pool):
                (whole,) = harness.ours(
                    pool, source, folder / "out", step, repeats=1, tile=(1, 1, 1), check=False
                ).seconds
                ended = time.monotonic()
            begun = [(float(line.split()[0]), line.split()[1]) for line in log.read_text().splitlines()]
            firsts = {process: when for when, process in sorted(begun, reverse=True)}
            assert len(firsts) == workers
            began = max(firsts.values())
            rates[workers] = rate = (tiles - sum(when < began for when, _ in begun)) / (ended - began)
            print(f"{workers} on {tiles} tiles: {rate:.2f} tiles/s, {rate * options.stall / workers:.1%} of the ideal")
            print(f"  with the actors' start: {tiles / whole:.2f} tiles/s")
    print(f"{rates[8] / rates[1] / 8:.1%} of linear; load average {os.getloadavg()[0]:.1f}")
    return rates[8] / rates[1] / 8 >= 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts: Any = parser.add_subparsers(required=True)
    commands = {part: parts.add_parser(part.__name__) for part in (scheduler, driver, actors)}
    for part, command in commands.items():
        command.set_defaults(part=part)
    commands[scheduler].add_argument("--tiles", type=int, default=10_000_000)
    commands[scheduler].add_argument("--workers", type=int, default=1000)
    commands[scheduler].add_argument("--tile-seconds", type=float, default=1.0)
    commands[actors].add_argument("--stall", type=float, default=1.0, help="seconds that each tile waits")
    options = parser.parse_args()
    sys.exit(0 if options.part(options) else "The target was missed.")


if __name__ == "__main__":
    main()
