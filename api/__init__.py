"""Tilewright runs a function over Zarr arrays too large for one machine."""

from tilewright import ops
from tilewright._inspect import pause, status, verify
from tilewright._result import Result
from tilewright._run import run
from tilewright._submit import submit
from tilewright._summarise import measure, stats
from tilewright.cluster.connection import installed_version as _installed_version
from tilewright.storage.errors import FailedError, RefusedError, SuspendedError, TilewrightError
from tilewright.tasks.arrays import backend
from tilewright.tasks.context import Context
from tilewright.tasks.parameters import Secret
from tilewright.tasks.task import task

__version__ = _installed_version()
__all__ = [
    "Context",
    "FailedError",
    "RefusedError",
    "Result",
    "Secret",
    "SuspendedError",
    "TilewrightError",
    "backend",
    "measure",
    "ops",
    "pause",
    "run",
    "stats",
    "status",
    "submit",
    "task",
    "verify",
]
