import contextlib
import functools
import itertools
import os
import shutil

import pytest
from support import servers

KINDS = {"s3": servers.S3, "gs": servers.Gcs, "az": servers.Azurite, "seaweed": servers.Seaweed}
PROGRAMS = {"az": "azurite-blob", "seaweed": "weed"}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    """A tile that fails still has its three attempts, but without the wait."""
    monkeypatch.setattr("tilewright.cluster.engine.scheduler.RETRY_PAUSES", (0.01, 0.01))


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


@pytest.fixture(params=["folder", *KINDS])
def place(request, use, tmp_path):
    """Gives a new place at each call, on each kind of store in turn."""
    root, numbers = tmp_path if request.param == "folder" else use(request.param).bucket(), itertools.count()
    return lambda: servers.Place(f"{root}/a b/é{next(numbers)}.zarr")


@pytest.fixture
def website(tmp_path):
    with contextlib.closing(servers.Website(tmp_path)) as server:
        yield server


@pytest.fixture
def copy(tmp_path):
    """Where a receiver writes."""
    return tmp_path / "far" / "copy.zarr"
