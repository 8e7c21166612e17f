"""Imports all that `tilewright.__all__` names. The form `name as name` tells type checkers that each is passed on."""

import tilewright.ops as ops  # noqa: F401  With `from`, the package would look for it here.
from tilewright._callback import ProgressUpdate as ProgressUpdate
from tilewright._export import export as export
from tilewright._inspect import pause as pause
from tilewright._inspect import status as status
from tilewright._inspect import verify as verify
from tilewright._preview import preview as preview
from tilewright._run import measure as measure
from tilewright._run import run as run
from tilewright._run import stats as stats
from tilewright._run import submit as submit
from tilewright.core.errors import FailedError as FailedError
from tilewright.core.errors import RefusedError as RefusedError
from tilewright.core.errors import SuspendedError as SuspendedError
from tilewright.core.errors import TilewrightError as TilewrightError
from tilewright.core.result import Result as Result
from tilewright.core.version import installed_version
from tilewright.tasks.analysis.instances import step as _instances  # noqa: F401  It gives `task` its `instances`.
from tilewright.tasks.compute.arrays import backend as backend
from tilewright.tasks.compute.context import Context as Context
from tilewright.tasks.steps import task_table as _tables  # noqa: F401  It gives `task` its `table`.
from tilewright.tasks.steps.task import task as task
from tilewright.tasks.usercode.parameters import Secret as Secret

__version__ = installed_version()
