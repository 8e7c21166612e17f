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

import pytest
from support import GPU
from support.servers import KINDS

from tilewright.cluster.driver.open_pool import open_pool
from tilewright.cluster.ray import idle_ray

PROGRAMS = {"az": "azurite-blob", "seaweed": "weed"}


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For tests that import ONNX Runtime before Tilewright does.


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in {mark.name for mark in item.iter_markers()} and not GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection of garbage walks through every library that the tests import.


@pytest.fixture(autouse=True)
def _own_modules_forgotten(tmp_path_factory):
    """Unloads the modules that a test wrote, or a later test's `steps.py` would not be the one that it imports."""
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(str(tmp_path_factory.getbasetemp())):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _idle_ray_stopped():
    """Ends the Ray that a test's run has kept, since later tests count processes."""
    yield
    idle_ray.stop()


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
