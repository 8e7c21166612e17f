import gc
import itertools
import logging
import signal
import socket

import pytest
from support import GPU

from tilewright.cluster.driver.open_pool import open_pool


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in {mark.name for mark in item.iter_markers()} and not GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection of garbage walks through every library that the tests import.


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
    """As if installed without a C compiler, so that a test can stand between Tilewright and each file operation."""
    monkeypatch.setattr("tilewright.storage.bulk.library", lambda: None)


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
