"""A task with `table=True`: its declarations, and the operation that calls it.

It may declare `halo`, `mode`, `cval`, `drop_axes` and `version`. Its tile may have any shape, and is part of the job.
By default it is whole chunks, at least two halos long, with all channels if there are up to 16.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.context import Context
from tilewright.tasks.steps.step import JobChain, ResolvedStep, StepInput
from tilewright.tasks.steps.task import Task, UserOperation
from tilewright.tasks.steps.task_marking import Gaps

_FOR_TABLES = ("halo", "mode", "cval", "drop_axes", "tolerance")


class TableTask(Task, kind="table"):
    """A task that returns columns of rows for each tile."""

    makes_table = True

    @classmethod
    def completed(cls, declared: dict[str, Any]) -> dict[str, Any]:
        for name, value in declared.items():
            is_default = value is None or value is False or (name == "scale" and repr(value) == "1")
            if name not in _FOR_TABLES and not is_default:
                raise RefusedError(f"{name} describes an array, and the task has table=True. Leave {name} out.")
        return declared | {"fills": True, "nodata": None}  # So that nothing is marked as missing.

    def _finished(self, step: ResolvedStep, declared: Mapping[str, Any], step_input: StepInput) -> ResolvedStep:
        *decoding, operation = step.operations
        array = step_input.array
        places = operation.regrid.result_axes if operation.regrid else range(len(array.shape))
        whole_axes = tuple(axis for axis, place in enumerate(places) if place is None)
        halo = tuple(0 if axis in whole_axes else length for axis, length in enumerate(operation.halo))
        tabulating = TableOperation(
            **vars(replace(operation, halo=halo, regrid=None, tile=None, trims_halo=True)),
            position_names=_position_names(array),
            whole_axes=whole_axes,
            needs_positions=operation.tile is None,
        )
        identity = step.identity | {"table": [names[0] for names in tabulating.position_names]}
        return ResolvedStep(array.derived(array.dtype), (*decoding, tabulating), identity, _refuse_array)


@dataclass(frozen=True, kw_only=True, eq=False)
class TableOperation(UserOperation):
    """Calls a table task, and passes on what it returns as it is."""

    position_names: tuple[tuple[str, ...], ...]  # For each axis, the names that its column may have.
    whole_axes: tuple[int, ...]  # The axes that a tile holds whole.
    needs_positions: bool  # False if the tiling matters, since a row may then describe a whole tile.

    def _accepted(self, result: Any, xp: Any, shape: Shape, gaps: list[Gaps], context: Context) -> Any:
        return result


def _position_names(array: ArrayDescription) -> tuple[tuple[str, ...], ...]:
    """An axis with no name of its own goes by its number, and by that which OME-Zarr would give it."""
    unused = [name for name in "tczyx" if name not in array.axes]
    names: list[tuple[str, ...]] = []
    for axis, name in reversed(list(enumerate(array.axes))):
        if name and array.axes.count(name) == 1:
            names.append((name,))
        else:
            names.append((unused.pop(), str(axis)) if unused and not name else (str(axis),))
    return tuple(reversed(names))


def _refuse_array(job: JobChain) -> NoReturn:
    raise RefusedError(f"{job.names[-1]} returns a table, not an array. Run it with a .csv or .parquet file as OUTPUT.")
