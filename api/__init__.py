"""Tilewright runs a function over Zarr arrays too large for one machine."""

import importlib as _importlib
from typing import TYPE_CHECKING

# ruff: noqa: F405
__all__ = [
    "Context",
    "FailedError",
    "ProgressUpdate",
    "RefusedError",
    "Result",
    "Secret",
    "SuspendedError",
    "TilewrightError",
    "backend",
    "export",
    "measure",
    "ops",
    "pause",
    "preview",
    "run",
    "stats",
    "status",
    "submit",
    "task",
    "verify",
]

# The first use of a name imports `_public`. So the command can start Ray before that, and a worker does without it.
if TYPE_CHECKING:
    from tilewright import ops
    from tilewright._public import *  # noqa: F403

    __version__: str
else:
    _USED_BY_TASKS = {"backend": "tilewright.tasks.compute.arrays", "Context": "tilewright.tasks.compute.context"}

    def __getattr__(name: str) -> object:
        if name not in (*__all__, "__version__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(_USED_BY_TASKS.get(name, "tilewright._public"))
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
