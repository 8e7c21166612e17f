import contextlib
import itertools

import pytest
from support import servers


@pytest.fixture(params=["folder", *servers.KINDS])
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
