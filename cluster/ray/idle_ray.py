"""Keeps a private Ray and its workers up for a while after a run, so that the process's next run starts at once.

The process is not connected to it meanwhile, so the caller's program may use Ray, or fork, as it could without it.

So the workers are detached actors, which the next run finds by name. One that has run a task is replaced, because
nothing short of a new process undoes what a task may have cached.

Only a run on the main thread leaves one. What the next run gets depends on what came before:

- After built-in steps on Zarr in folders, it has the same workers. On a GPU they free their buffers meanwhile.
- After a task, a model, a bucket or another format, it has new workers, which start as the first run ends.
- After a change of `workers` or of `sys.path`, it has new workers. Those take a second or two to start.
- After a change of an environment variable, the current folder, the umask or the installed packages, it has a new Ray.

benchmarks/interactive.py times these cases. The command also leaves a Ray here for its own run, with `start_ahead`.
"""

import atexit
import contextlib
import math
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.cluster.ray.node import Node, NodeSettings
from tilewright.core.errors import RefusedError

IDLE_VARIABLE = "TILEWRIGHT_IDLE_SECONDS"
_DEFAULT_IDLE_SECONDS = 120.0
_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")  # A connection leaves these in the environment.


class Spare(NamedTuple):
    """An actor that outlives its run, and waits for the next."""

    name: str  # By which Ray finds it.
    settings: dict[str, Any]  # The resources and arguments that it was made with.


@dataclass
class IdleRay:
    """A private Ray that no run is using."""

    node: Node
    settings: NodeSettings
    surroundings: object  # What `surroundings` gave when it started.
    spares: list[Spare]


_lock = threading.Lock()  # Held while the idle Ray stops too, so that an exit waits for that.
_idle: IdleRay | None = None
_timer: threading.Timer | None = None


def idle_seconds() -> float:
    """For how long to keep a private Ray after a run on this thread."""
    if threading.current_thread() is not threading.main_thread():  # Runs on threads share a Ray by overlapping.
        return 0.0
    text = os.environ.get(IDLE_VARIABLE) or str(_DEFAULT_IDLE_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX)
    raise RefusedError(f"{IDLE_VARIABLE} must be a number of seconds, such as 0 or 600, but is {text!r}.")


def surroundings() -> object:
    """What a new Ray's processes would take from this one. An idle Ray is of use only while that is the same."""

    def stamp(path: str) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            return status.st_ino, status.st_mtime_ns
        return None

    # Installing or upgrading a package changes its folder's time.
    libraries = {path: stamp(path) for path in sys.path if os.path.basename(path).endswith("-packages")}
    umask = []
    with contextlib.suppress(OSError):  # `os.umask` cannot tell it without changing it.
        umask = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Umask")]
    folder = os.stat(".")
    environment = {name: value for name, value in os.environ.copy().items() if name not in _SET_BY_RAY}
    return environment, (folder.st_dev, folder.st_ino), libraries, umask


def keep(idle: IdleRay, seconds: float) -> None:
    """Holds a Ray until `take` is called, so many seconds have passed, or the process exits."""
    global _idle, _timer
    stop()
    with _lock:
        _idle, _timer = idle, threading.Timer(seconds, stop, [idle])
        _timer.daemon = True
        _timer.start()


def start_ahead(cpus: int, gpus: int) -> None:
    """Starts a private Ray for a run that has yet to be planned. How many workers that needs is not known."""
    settings = NodeSettings(cpus, gpus)
    keep(IdleRay(Node(settings, warm=1), settings, surroundings(), []), _DEFAULT_IDLE_SECONDS)


def take(gpus: int) -> IdleRay | None:
    """The idle Ray, if a run that needs so many GPUs can use it. One that is of no use is stopped."""
    global _idle
    with _lock:
        idle = _idle
        if idle and gpus <= idle.settings.gpus and not idle.node.cause_of_end and idle.surroundings == surroundings():
            assert _timer
            _timer.cancel()
            _idle = None
            return idle
    stop()
    return None


@atexit.register
def stop(only: IdleRay | None = None) -> None:
    """Ends the idle Ray, if there is one, and waits until its processes are gone."""
    global _idle
    with _lock:
        if _idle and _timer and (only is None or only is _idle):
            _timer.cancel()
            idle, _idle = _idle, None
            idle.node.stop()


def _disown() -> None:
    """A forked child must neither use nor stop its parent's Ray."""
    global _idle, _lock
    _idle, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_disown)
