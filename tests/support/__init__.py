"""What the tests share. They compute on the GPU if there is one, and on the CPU otherwise."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr

import tilewright as tw
from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.driver import run_jobs
from tilewright.cluster.engine.settings import EngineSettings
from tilewright.cluster.engine.stage_runner import StageRunner
from tilewright.cluster.pools import hardware
from tilewright.cluster.pools.pool import InlinePool
from tilewright.core.control import SuspendControl
from tilewright.storage.checkpoint.sink import Sink
from tilewright.tasks.planning.array_pairs import array_pairs
from tilewright.tasks.planning.options import with_defaults
from tilewright.tasks.planning.planner import Planner
from tilewright.tasks.planning.request import PlannedJob

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("TILEWRIGHT_TEST_DATA", ROOT.parent / "shared" / "data"))
GPU = hardware.gpu_count() > 0 and hardware.has_cupy()
COMMAND = [sys.executable, "-m", "tilewright"]
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
REAL = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
REAL += ["float16", "float32", "float64"]
DTYPES = [*REAL, "complex64", "complex128"]

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public test data is absent")


def noise(shape, dtype="uint16", seed=0):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = 100 * random.standard_normal(shape)
    return np.asarray(values + 1j * random.standard_normal(shape) if dtype.kind == "c" else values, dtype)


def write(path, data, chunks, **options):
    """Stores an array with zarr-python."""
    data = np.asarray(data)
    chunks, options["shards"] = ((n,) * data.ndim if isinstance(n, int) else n for n in (chunks, options.get("shards")))
    array = zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, overwrite=True, **options)
    array[...] = data
    return array


def read(path):
    """The values as tensorstore reads them. zarr-python must agree, and give no warning."""
    driver = "zarr3" if Path(path, "zarr.json").exists() else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    values = tensorstore.open(spec, read=True).result().read().result()
    with warnings.catch_warnings(action="error"):
        assert_same(np.asarray(zarr.open_array(path, mode="r")[...]), values)
    return values


def assert_same(actual, expected):
    """Bit for bit."""
    if (actual.dtype, actual.shape, actual.tobytes()) != (expected.dtype, expected.shape, expected.tobytes()):
        np.testing.assert_array_equal(actual, expected, strict=True)  # It is slow, but says where.
        pytest.fail("The values are equal, but their bits are not.")


def run(source, output, *steps, **options):
    return tw.run(source, output, *steps, inline=True, **options)


def run_accepting(source, output, *steps, **options):
    """Runs a job, and if that is refused for want of consent, again with the consents that the refusal names."""
    try:
        return run(source, output, *steps, **options)
    except tw.RefusedError as error:
        return run(source, output, *steps, accept=re.findall(r"add --accept ([\w:-]+)", str(error)), **options)


def half_done(source, output, *steps, **options):
    """Runs a job that is suspended with just the first half of its chunks recorded."""

    def publish(sink, committed, original=Sink.publish):
        original(sink, committed[committed["number"] < sink.ledger.total // 2])

    def run_once(work, *arguments, original=StageRunner.run):
        original(work, *arguments)
        for key in work._begin.ledger.total // 2 + np.arange(work._begin.ledger.total // 2):
            Path(output, work.tiling.layout.key(np.unravel_index(key, work.tiling.layout.grid))).unlink()
        raise tw.SuspendedError("half-way")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(tw.SuspendedError, match="half-way"):
        patch.setattr(Sink, "publish", publish)
        patch.setattr(StageRunner, "run", run_once)
        run(source, output, *steps, **options)


def job_of(source, output, *steps, overwrite=False, **wanted):
    return Planner(steps, with_defaults(wanted | {"overwrite": overwrite})).plan(*array_pairs(source, output), {})[0]


def run_job(job, pool=None, control=None, check=False, **options):
    """Returns the result and the tally. Without a pool it runs inline. It checks no halo unless asked."""
    with contextlib.nullcontext(pool) if pool else contextlib.closing(InlinePool(gpu=GPU)) as pool:
        planned = [PlannedJob(job.output.store.root, job, options.pop("tile", None))]
        settings = EngineSettings(check=check, **options)
        with showing_messages(ProgressDisplay()) as progress:
            return run_jobs(planned, pool, settings, control or SuspendControl(), progress, time.monotonic())


def cli(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def cli_json(*words, status=0, **options):
    done = cli(*words, "--json", **options)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def started(*words, within=(), **options):
    """A command in a process group of its own, killed at the end if it still runs."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*within, *COMMAND, *map(str, words)], start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=120):
    deadline = (looked := time.monotonic()) + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(min(0.02 + 5 * (time.monotonic() - looked), 0.2))  # Looking must not take the core that is watched.
        looked = time.monotonic()
    return value


def recorded(output):
    try:
        return tw.status(output).objects.done
    except tw.RefusedError:
        return 0


def snapshot(folder):
    """Every file's content and time, to show that nothing was touched."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def chunk_files(folder):
    return {key: value for key, value in snapshot(folder).items() if key[0] in "c0123456789"}


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []
