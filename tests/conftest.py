import contextlib
import functools
import gc
import itertools
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from support import GPU, ROOT
from support.servers import KINDS

from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.ray import idle_ray

PROGRAMS = {"az": "azurite-blob", "seaweed": "weed"}
MEMORY = Path("/dev/shm")
MEMORY_NEEDED = 2 << 30  # Room for the files of the largest tests, several at a time.
SLOW_MARKS = {"exhaustive", "ray", "system"}  # These tests always have the disk and all the cores.
ON_DISK = ["storage/native", "storage/stores"]  # The file system is their subject.
# These are about values and files, and not about threads or processes.
ON_ONE_CORE = [f"storage/{name}" for name in ("arrays", "checkpoint", "conventions", "formats", "outputs")]
ON_ONE_CORE += [f"tasks/{name}" for name in ("analysis", "filters", "passes", "planning", "preview", "steps")]


def _marks(test):
    return {mark.name for mark in test.iter_markers()}


def _is_in(test, folders):
    return str(test.path.resolve()).startswith(tuple(f"{ROOT}/tests/{folder}/" for folder in folders))


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For tests that import ONNX Runtime before Tilewright does.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make many objects and little garbage.
    try:
        return (yield)
    finally:
        gc.freeze()  # Otherwise each collection of garbage walks through every library that the tests import.
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in _marks(item) and not GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Freezes a large library that a test has imported, too."""
    modules = len(sys.modules)
    result = yield
    if len(sys.modules) > modules + 100:
        gc.collect()
        gc.freeze()
    return result


@pytest.fixture(scope="session")
def memory_folder():
    """A folder in memory, or None if there is none that has room and lets programs run, as in most containers."""
    usable = os.access(MEMORY, os.W_OK) and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC
    if not usable or shutil.disk_usage(MEMORY).free < MEMORY_NEEDED:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="pytest-", dir=MEMORY) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def tmp_path(tmp_path, memory_folder, request):
    """Like pytest's, but in memory, since a tiny job spends up to half of its time making its files durable.

    The files of a test that fails are copied to pytest's own folder.
    """
    if not memory_folder or _marks(request.node) & SLOW_MARKS or _is_in(request.node, ON_DISK):
        yield tmp_path
        return
    (folder := memory_folder / tmp_path.name).mkdir()
    failed_before = request.session.testsfailed
    yield folder
    if request.session.testsfailed > failed_before:
        with contextlib.suppress(shutil.Error):  # It has copied all but pipes and the like.
            shutil.copytree(folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _move_threads(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


@pytest.fixture(autouse=True)
def _own_core(request):
    """Where there is a process of tests for every core, keeps each to its own.

    A tiny job's threads hand Python's lock to each other hundreds of times, which costs far more between cores.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    one_each = len(cores) == int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", -1))
    if GPU or not one_each or _marks(request.node) & SLOW_MARKS or not _is_in(request.node, ON_ONE_CORE):
        yield
        return
    _move_threads([cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)]])
    yield
    _move_threads(cores)


@pytest.fixture(autouse=True)
def _own_modules_forgotten(tmp_path_factory, memory_folder):
    """Unloads the modules that a test wrote, or a later test's `steps.py` would not be the one that it imports."""
    before = set(sys.modules)
    yield
    folders = tuple(str(folder) for folder in (tmp_path_factory.getbasetemp(), memory_folder) if folder)
    for name in sys.modules.keys() - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(folders):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _idle_ray_stopped():
    """Ends the Ray that a test's run has kept, since later tests count processes."""
    yield
    idle_ray.stop()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch, request):
    """A tile that fails still has its three attempts, but without the wait. On Ray, the wait is the real one."""
    if not _marks(request.node) & {"ray", "system"}:
        monkeypatch.setattr("tilewright.cluster.engine.scheduler.RETRY_PAUSES", (0.01, 0.01))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.zarr"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def fresh(tmp_path):
    """Gives a new path at each call."""
    numbers = itertools.count()
    return lambda: tmp_path / f"{next(numbers)}.zarr"


@pytest.fixture
def closed_address():
    """HOST:PORT where nothing listens. The port stays bound, so that nobody else can take it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture(scope="module")
def four_workers():
    """A private Ray that stays up for a module's tests."""
    pool = open_pool(lambda: None, workers=4)
    yield pool
    pool.close()


@pytest.fixture
def python_io(monkeypatch):
    """As if every native read and commit met an error, so that a test can stand in for each file operation."""
    for name in ("read_files", "commit_files"):
        monkeypatch.setattr(f"tilewright.storage.native.files.{name}", lambda *_: 0)
    for name in ("Uploader.upload", "download_files"):
        monkeypatch.setattr(f"tilewright.storage.native.relay.{name}", lambda *_: None)
    monkeypatch.setattr("tilewright.storage.native.files.sync_folders", list)


@pytest.fixture
def said():
    """The messages that Tilewright logs during a test, on any thread."""
    messages = []

    class Collecting(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())

    logging.getLogger("tilewright").addHandler(handler := Collecting())
    yield messages
    logging.getLogger("tilewright").removeHandler(handler)


@pytest.fixture(scope="session")
def running():
    """Gives the server of a kind, starting it when first asked."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(contextlib.closing(KINDS[kind]())))


@pytest.fixture
def use(running, monkeypatch):
    """Points this process at a server, and at no account of the developer's."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)

    def use(kind):
        if kind in PROGRAMS and not shutil.which(PROGRAMS[kind]):
            if kind == "az" and os.environ.get("TILEWRIGHT_REQUIRE_SYSTEM"):  # .ci/install_packages installs it.
                pytest.fail(f"TILEWRIGHT_REQUIRE_SYSTEM is set, and {PROGRAMS[kind]} is not installed")
            pytest.skip(f"{PROGRAMS[kind]} is not installed")
        server = running(kind)
        if kind not in PROGRAMS:
            server.reset()
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        return server

    return use


@pytest.fixture
def s3(use):
    return use("s3")
