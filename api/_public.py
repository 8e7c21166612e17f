"""Imports all that `tilewright` offers, and joins its parts. Each of the package's programs imports this too."""

import tilewright.ops as ops  # With `from`, the package would look for it here.
from tilewright._callback import ProgressUpdate
from tilewright._export import export
from tilewright._inspect import pause, status, verify
from tilewright._preview import preview
from tilewright._results import ResultViewer as _ResultViewer
from tilewright._run import measure, run, stats, submit
from tilewright.core.errors import FailedError, RefusedError, SuspendedError, TilewrightError
from tilewright.core.result import Result
from tilewright.core.version import installed_version as _installed_version
from tilewright.tasks.analysis.instances import step as _instances  # noqa: F401  It gives `task` its `instances`.
from tilewright.tasks.compute.arrays import backend
from tilewright.tasks.compute.context import Context
from tilewright.tasks.steps import task_table as _tables  # noqa: F401  It gives `task` its `table`.
from tilewright.tasks.steps.task import task
from tilewright.tasks.usercode.parameters import Secret

Result.viewer = _ResultViewer()

__version__ = _installed_version()
__all__ = [
    "Context",
    "FailedError",
    "ProgressUpdate",
    "RefusedError",
    "Result",
    "Secret",
    "SuspendedError",
    "TilewrightError",
    "__version__",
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
