"""A step that only waits, and logs each tile. `joining.py` and `priorities.py` run it."""

import os
import socket
import time
from typing import Any

import ray

import tilewright as tw


@tw.task(halo=0)
def wait(tile: Any, context: tw.Context, *, seconds: float, log: str) -> Any:
    """Returns the tile, or wrong values once the benchmark has marked this host and its driver as out of touch."""
    driver = ray.get_runtime_context().gcs_address
    began = time.time()
    time.sleep(0 if os.path.exists(f"{log}.hurry") else seconds)
    is_stale = os.path.exists(f"{log}.stale-{socket.gethostname()}-{driver}")
    with open(log, "a") as file:
        print(began, time.time(), socket.gethostname(), os.getpid(), driver, int(is_stale), file=file)
    return tile + 1 if is_stale else tile
