"""Injects random faults into jobs on a Ray of several nodes, and checks what they cost.

usage: python benchmarks/chaos.py [--faults 200] [--gpu]

Fails on a wrong voxel, on a tile begun after its chunks were recorded, and on any exit but 0 or 75.

Work lost is the tiles that were begun again, times a tile's time without faults. A worker that is frozen in the instant
before it calls a step runs that step on waking, which can trip the second check. `--gpu --faults 4` gives a SIGKILL
each of the worker, its node and the driver, and a SIGTERM.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import psutil
from volumes import CODECS, Kind, open_array

import tilewright as tw
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.checkpoint.marks import read_record

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import nodes

from tilewright.storage.locations import store_at

FAULTS = {
    "kill worker": 6,
    "kill node": 3,
    "kill driver": 4,
    "terminate driver": 4,
    "freeze worker": 3,
    "freeze driver": 2,
    "freeze driver, take over": 0.5,
}


class Chaos:
    def __init__(self, folder: Path, cluster: nodes.Nodes, gpu: bool, seed: int) -> None:
        self.folder, self.cluster, self.gpu, self.random = folder, cluster, gpu, random.Random(seed)
        self.chunk, self.tile = (128, 512) if gpu else (64, 128)
        self.shape = (4096, 1024, 1024) if gpu else (2048, 512, 512)
        self.grid = tuple(n // self.chunk for n in self.shape)
        self.source, self.output, self.log = folder / "in.zarr", folder / "out.zarr", folder / "log"
        self.nodes = [cluster.add(gpus=int(gpu)) for _ in range(1 if gpu else 2)]
        self.offset = 0
        self.recorded_at = np.full(math.prod(self.grid), np.inf)
        self.faults: Counter[str] = Counter()
        self.redone: list[int] = []  # Tiles that each lost worker had begun and that were begun again.
        self.suspensions: list[float] = []
        self.stalls: dict[str, list[float]] = defaultdict(list)
        self._make_source()

    def _make_source(self) -> None:
        layer = np.random.default_rng(0).integers(0, 1000, (self.chunk, *self.shape[1:]), np.uint16)
        open_array(self.source, Kind(CODECS["blosc"], (self.chunk,) * 3, self.shape))[: self.chunk] = layer
        for z in range(1, self.grid[0]):
            shutil.copytree(self.source / "c/0", self.source / f"c/{z}", copy_function=os.link)

    def start(self, output: Path | None = None) -> subprocess.Popen[bytes]:
        step = f"{Path(__file__).with_name('logged.py')}:blur", f"offset={self.offset}", f"log={self.log}"
        options = "--tile", self.tile, "--address", self.cluster.address, "--device", "gpu" if self.gpu else "cpu"
        words = sys.executable, "-m", "tilewright", "run", self.source, output or self.output, *step, *options
        with open(self.folder / "said", "a") as said:
            return subprocess.Popen([*map(str, words), "--overwrite", "--no-check"], stderr=said)

    def begun(self) -> list[tuple[float, int, tuple[int, ...]]]:
        rows = (line.split() for line in self.log.read_text().splitlines())
        return [(float(row[0]), int(row[1]), tuple(map(int, row[2:]))) for row in rows]

    def clean_run(self) -> None:
        """The reference, and the seconds that a worker spends on a tile at full speed."""
        self.expect(self.start(self.folder / "clean.zarr").wait(), 0)
        times = defaultdict(list)
        for when, worker, _ in self.begun():
            times[worker].append(when)
        self.tile_seconds = statistics.mean((each[-1] - each[1]) / (len(each) - 2) for each in times.values())

    def expect(self, status: int, *allowed: int) -> None:
        if status not in allowed:
            sys.exit(f"{(self.folder / 'said').read_text()[-3000:]}\nThe run exited with {status}.")

    def watch_ledger(self, earlier: str | None, ended: threading.Event) -> None:
        store, seen = store_at(self.output), set()
        while not ended.wait(0.02):
            if (record := read_record(store)) and record.job_id != earlier:
                ledger = Ledger(store, record.job_id, 0, Layout.from_description(record.stages[0]["layout"]).grid)
                new = set(ledger.batch_names()) - seen
                seen |= new
                for records in ledger.read(new):
                    np.minimum.at(self.recorded_at, records["number"], time.monotonic())

    def progressed(self) -> bool:
        """Waits for a tile begun from now on to be recorded. False if the job completes first."""
        since = time.monotonic()
        while self.driver.poll() is None:
            if any(self.when_recorded(origin) < np.inf for when, _, origin in self.begun()[-40:] if when > since):
                return True
            time.sleep(0.05)
        self.expect(self.driver.returncode, 0)
        return False

    def when_recorded(self, origin: tuple[int, ...]) -> float:
        return float(self.recorded_at.reshape(self.grid)[tuple(at // self.chunk for at in origin)])

    def job(self, faults: int) -> None:
        """One job, which overwrites the last, with faults until it completes or there have been enough."""
        self.offset += 1
        self.log.write_text("")
        self.recorded_at[:] = np.inf
        earlier, ended = read_record(store_at(self.output)), threading.Event()
        watcher = threading.Thread(target=self.watch_ledger, args=(earlier and earlier.job_id, ended), daemon=True)
        watcher.start()
        self.driver = self.start()
        try:
            running = self.progressed()
            while running and self.faults.total() < faults:
                time.sleep(self.random.uniform(0, 0.15 if self.gpu else 0.6))
                unseen = [kind for kind in list(FAULTS)[:-1] if not self.faults[kind]]
                kind = unseen[0] if unseen else self.random.choices(list(FAULTS), list(FAULTS.values()))[0]
                began = time.monotonic()
                if injected := self.driver.poll() is None and self.inject(kind):
                    self.faults[kind] += 1
                    print(time.strftime("%X"), kind, file=sys.stderr, flush=True)
                if (running := self.progressed()) and injected:
                    self.stalls[kind].append(time.monotonic() - began)
            self.expect(self.driver.wait(), 0)
        finally:
            ended.set()
            self.driver.kill()
        watcher.join()
        self.check()

    def inject(self, kind: str) -> bool:
        if kind == "kill node":
            self.cluster.kill(self.nodes.pop(self.random.randrange(len(self.nodes))))
            self.nodes.append(self.cluster.add(gpus=int(self.gpu)))
        elif kind.endswith("worker"):
            try:
                worker = psutil.Process(self.random.choice(self.begun()[-2:])[1])
                worker.kill() if kind == "kill worker" else self.freeze(worker)
            except psutil.NoSuchProcess:
                return False
        elif kind == "freeze driver":
            self.freeze(psutil.Process(self.driver.pid))
        elif kind == "freeze driver, take over":
            old = self.driver
            old.send_signal(signal.SIGSTOP)
            self.driver = self.start()
            while self.driver.poll() is None and "Taking over" not in (self.folder / "said").read_text()[-300:]:
                time.sleep(0.1)
            time.sleep(21)
            old.send_signal(signal.SIGCONT)
            self.expect(old.wait(), 0, 75)
        else:
            began = time.monotonic()
            self.driver.send_signal(signal.SIGKILL if kind == "kill driver" else signal.SIGTERM)
            self.expect(self.driver.wait(), 0, -signal.SIGKILL if kind == "kill driver" else 75)
            if self.driver.returncode == 75:
                self.suspensions.append(time.monotonic() - began)
            self.driver = self.start()
        return True

    def freeze(self, process: psutil.Process) -> None:
        process.suspend()
        time.sleep(self.random.uniform(0.2, 2 if self.gpu else 6))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()

    def check(self) -> None:
        tw.verify(self.output)
        actual, clean = open_array(self.output), open_array(self.folder / "clean.zarr")
        for z in range(0, self.shape[0], 256):
            if wrong := np.count_nonzero(np.asarray(actual[z : z + 256]) - self.offset != clean[z : z + 256]):
                sys.exit(f"{wrong} wrong voxels in planes {z} to {z + 256}.")
        attempts = defaultdict(list)
        for when, worker, origin in sorted(self.begun()):
            if when > self.when_recorded(origin):
                sys.exit(f"The tile at {origin} was begun {when - self.when_recorded(origin):.2f} s after its record.")
            attempts[origin].append(worker)
        self.redone += Counter(itertools.chain.from_iterable(each[:-1] for each in attempts.values())).values()
        print(f"job {self.offset} is right; {self.faults.total()} faults so far", file=sys.stderr, flush=True)

    def figures(self) -> dict[str, object]:
        return {
            "jobs": self.offset,
            "faults": dict(self.faults),
            "seconds for a tile": round(self.tile_seconds, 3),
            "mean seconds lost for a fault": round(sum(self.redone) * self.tile_seconds / self.faults.total(), 3),
            "most seconds lost by one worker": round(max(self.redone, default=0) * self.tile_seconds, 3),
            "longest suspension": round(max(self.suspensions, default=0), 2),
            "median seconds to new progress": {kind: round(statistics.median(s), 1) for kind, s in self.stalls.items()},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", default="/dev/shm")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder, nodes.cluster() as cluster:
        chaos = Chaos(Path(folder), cluster, given.gpu, given.seed)
        chaos.clean_run()
        while chaos.faults.total() < given.faults:
            chaos.job(given.faults)
        print(json.dumps(chaos.figures()))


if __name__ == "__main__":
    main()
