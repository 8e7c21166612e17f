"""Measures copies that join, on hosts that come and go. All but `simulate` need root.

usage: python benchmarks/joining.py churn|takeover|isolation|simulate [--hosts N] [--minutes M] [--seed S]

churn      Each copy lives for a random time, and is then replaced. Gives the share of their time that was useful.
takeover   Gives the time from a driver's SIGTERM, and from its host's death, until work resumes.
isolation  Freezes a driver and cuts one off, with the output on S3, and checks that no stale worker's chunk is kept.
simulate   The real scheduler, with 1,000 simulated copies that live an hour on average.

The hosts are network namespaces, each with one CPU worker, and the step only waits 2 s. In `churn`, half of the copies
get SIGTERM and the rest are killed. The manual's figure is from 23 minutes on a busy machine, with 19 endings, one of
them a driver's. Its figures for `takeover` are from two trials of each kind. In `isolation`, each stale host computes
wrong values and then comes back. In `simulate`, tiles take 10 s, a copy takes 30 s to start, and a driver dies each
hour, which stops all work for 2 minutes.
"""

import argparse
import contextlib
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import zarr
from hosts import SWITCH_ADDRESS, Host, Network, network

import tilewright as tw
from tilewright.cluster.join.meeting_place import MeetingPlace

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support import fleet, servers  # noqa: E402

T = TypeVar("T")
TILE_SECONDS = 2.0
MEAN_LIFE_SECONDS = 600.0


class Tile(NamedTuple):
    """A line of the step's log."""

    began: float
    ended: float
    host: str
    driver: str  # Ray's address.
    is_stale: bool


class Job:
    """One command, and the hosts that run copies of it."""

    def __init__(self, folder: Path, hosts: list[Host], tiles: int, output: str | None = None) -> None:
        self.folder, self.hosts = folder, hosts
        self.output = output or str(folder / "out.zarr")
        self.data = np.random.default_rng(0).integers(1, 1 << 30, tiles)
        zarr.create_array(folder / "in.zarr", data=self.data, chunks=(1,))
        self.log = folder / "tiles"
        self.log.touch()
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(16), "TMPDIR": str(folder)}

    def start(self, host: Host, **environment: str) -> None:
        step = f"{HERE}/waiting.py:wait", f"seconds={TILE_SECONDS}", f"log={self.log}"
        options = "--join", "--device=cpu", "--workers=1", "--tile=1", "--no-check"
        command = [sys.executable, "-m", "tilewright", "run", "in.zarr", self.output, *step, *options]
        host.start(command, self.folder, self._environment | environment)

    def tiles(self, since: float = 0) -> list[Tile]:
        """The tiles that were begun after a time, and have ended."""
        rows = map(str.split, self.log.read_text().splitlines())
        tiles = (Tile(float(row[0]), float(row[1]), row[2], row[4], row[5] == "1") for row in rows)
        return [tile for tile in tiles if tile.began > since]

    def driver(self) -> tuple[Host, str] | None:
        """The driver's host and Ray's address, by the lease."""
        place = MeetingPlace(self.output)
        notice = place.look()
        if not (notice and place.holder and place.holder.process):
            return None
        return next(host for host in self.hosts if host.name == place.holder.process.host), notice.address

    def await_all_at_work(self) -> tuple[Host, str]:
        """Waits until every host computes for one driver, and returns that."""
        since = time.time()

        def all_at_work() -> tuple[Host, str] | None:
            driver = self.driver()
            working = {tile.host for tile in self.tiles(since) if driver and tile.driver == driver[1]}
            return driver if len(working) == len(self.hosts) else None

        return wait_for(all_at_work)

    def await_other_driver(self, address: str, since: float) -> Tile:
        """The first tile that a worker of another driver than this one computes."""
        return wait_for(lambda: min((tile for tile in self.tiles(since) if tile.driver != address), default=None))

    def finish(self) -> None:
        """Has the copies complete the output without waiting, and checks it."""
        Path(f"{self.log}.hurry").touch()
        statuses = [host.process.wait() for host in self.hosts if host.process]
        copy = servers.Place(self.output).download(self.folder / "copy.zarr") if "://" in self.output else self.output
        is_exact = np.array_equal(zarr.open_array(copy)[...], self.data)
        print(f"exit statuses {statuses}; output {tw.verify(self.output).state}, {'exact' if is_exact else 'WRONG'}")
        if any(statuses) or not is_exact:
            sys.exit(1)


def wait_for(find: Callable[[], T | None], seconds: float = 600) -> T:
    deadline = time.monotonic() + seconds
    while (found := find()) is None:
        if time.monotonic() > deadline:
            sys.exit("The copies have made no progress.")
        time.sleep(0.5)
    return found


def churn(folder: Path, hosts: list[Host], minutes: float, seed: int) -> None:
    """Half of the copies get SIGTERM at the end of their life, and the others' hosts die without notice."""
    draw = random.Random(seed)
    job = Job(folder, hosts, round(len(hosts) * minutes * 60 / TILE_SECONDS))
    began = time.monotonic()
    ends: dict[Host, float] = {}
    alive = 0.0
    deaths = {"SIGTERM": 0, "kill": 0, "of the driver": 0}
    looked = began
    while not any(host.process and host.process.poll() == 0 for host in hosts):
        for host in hosts:
            if not host.is_running and not (host.process and host.process.returncode == 0):
                job.start(host)
                ends[host] = time.monotonic() + max(draw.expovariate(1 / MEAN_LIFE_SECONDS), 1)
            elif host.is_running and time.monotonic() > ends[host]:
                ends[host] = float("inf")
                driver = job.driver()
                deaths["of the driver"] += driver is not None and driver[0] is host
                how = draw.choice(["SIGTERM", "kill"])
                deaths[how] += 1
                host.tell_to_stop() if how == "SIGTERM" else host.kill()
        time.sleep(0.1)
        alive += (time.monotonic() - looked) * sum(host.is_running for host in hosts)
        looked = time.monotonic()
    useful = len(job.data) * TILE_SECONDS
    print(f"{len(hosts)} hosts for {(looked - began) / 60:.1f} min; endings: {deaths}")
    print(f"useful: {useful / alive:.1%} of {alive:,.0f} s alive; {len(job.tiles()) - len(job.data)} tiles done twice")
    job.finish()


def takeover(folder: Path, hosts: list[Host], repeats: int) -> None:
    """Work has resumed when the new driver's first tile begins."""
    job = Job(folder, hosts, len(hosts) * repeats * 100)
    for host in hosts:
        job.start(host)
    for how in ("SIGTERM", "SIGKILL") * repeats:
        host, address = job.await_all_at_work()
        since = time.time()
        host.tell_to_stop() if how == "SIGTERM" else host.kill()
        first = job.await_other_driver(address, since)
        last_to_resume = wait_for(lambda: _all_resumed(job, first, len(hosts) - 1))  # noqa: B023
        print(
            f"{how}: work resumes after {first.began - since:.1f} s, on all hosts after {last_to_resume - since:.1f} s"
        )
        host.kill()
        job.start(host)
    job.await_all_at_work()
    job.finish()


def _all_resumed(job: Job, first: Tile, hosts: int) -> float | None:
    """When the last of so many hosts began its first tile for the driver of this tile, if it has."""
    began = {tile.host: tile.began for tile in reversed(job.tiles()) if tile.driver == first.driver}
    return max(began.values()) if len(began) >= hosts else None


def isolation(folder: Path, hosts: Network) -> None:
    """A driver's host that is out of touch computes wrong values. So the output is exact only if it cannot write."""
    with _bucket(hosts) as (bucket, environment):
        job = Job(folder, hosts.hosts, 100 * len(hosts.hosts), f"{bucket}/out.zarr")
        for host in job.hosts:
            job.start(host, **environment)
        for how in ("frozen", "cut off"):
            host, address = job.await_all_at_work()
            since = time.time()
            host.signal_all(signal.SIGSTOP) if how == "frozen" else host.plug(False)
            Path(f"{job.log}.stale-{host.name}-{address}").touch()
            first = job.await_other_driver(address, since)
            host.signal_all(signal.SIGCONT) if how == "frozen" else host.plug(True)
            job.await_all_at_work()
            stale = sum(tile.is_stale and tile.driver == address for tile in job.tiles())
            print(f"{how}: replaced after {first.began - since:.1f} s, and then follows; {stale} wrong tiles computed")
        job.finish()


@contextlib.contextmanager
def _bucket(hosts: Network) -> Iterator[tuple[str, dict[str, str]]]:
    """A bucket, and the hosts' environment for it. This process sees it through a second server, on loopback."""
    with (
        contextlib.closing(servers.S3()) as local,
        contextlib.closing(hosts.on_switch(lambda: servers.S3(SWITCH_ADDRESS))) as remote,
    ):
        os.environ.update(local.environment)
        yield local.bucket(), remote.environment


def simulate(seed: int) -> None:
    run = fleet.JoinedFleet(3_000_000, 1000, tile_seconds=10, preempted_per_minute=1 / 60, seed=seed).run()
    print(f"{run.now / 3600:.1f} h, {run.preempted:,} copies and {run.drivers_lost} drivers lost without notice")
    print(f"useful: {run.of_full_fleet:.1%} of the time that copies are alive")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["churn", "takeover", "isolation", "simulate"])
    parser.add_argument("--hosts", type=int, default=6)
    parser.add_argument("--minutes", type=float, default=20, help="Of churn, if no time were lost.")
    parser.add_argument("--repeats", type=int, default=3, help="Of each takeover.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.part == "simulate":
        return simulate(options.seed)
    with tempfile.TemporaryDirectory(prefix="tw-", dir="/tmp") as name, network(options.hosts) as hosts:
        try:
            if options.part == "churn":
                churn(Path(name), hosts.hosts, options.minutes, options.seed)
            elif options.part == "takeover":
                takeover(Path(name), hosts.hosts, options.repeats)
            else:
                isolation(Path(name), hosts)
        except BaseException:
            for log in sorted(Path(name).glob("*.log")):
                print(log.name, *log.read_text().splitlines()[-15:], sep="\n  ", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
