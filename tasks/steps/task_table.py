"""What `@task(table=True)` changes about a task's step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilewright.core.errors import RefusedError
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.steps.step import JobChain, ResolvedStep

_FOR_TABLES = ("table", "halo", "mode", "cval", "drop_axes", "tolerance")


@dataclass(frozen=True)
class TableForm:
    """How the rows of a table task relate to its tiles."""

    position_names: tuple[tuple[str, ...], ...]  # For each axis, the names that its column may have.
    whole_axes: tuple[int, ...]  # The axes that a tile holds whole.
    needs_positions: bool  # False if the tiling matters, since a row may then describe a whole tile.


def table_declarations(declared: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluated arguments of `@task`, such that nothing is marked as missing. Refuses those that are for arrays."""
    for name, value in declared.items():
        is_default = value is None or value is False or (name == "scale" and repr(value) == "1")
        if name not in _FOR_TABLES and not is_default:
            raise RefusedError(f"{name} describes an array, and it returns a table. Leave {name} out of @tw.task.")
    return {**declared, "fills": True, "nodata": None}


def as_table_step(resolved: ResolvedStep, array: ArrayDescription) -> ResolvedStep:
    """A task's step, whose last operation gives what the task returns for a tile as it is."""
    task: Any = resolved.operations[-1]
    places = task.regrid.result_axes if task.regrid else range(len(array.shape))
    whole_axes = tuple(axis for axis, place in enumerate(places) if place is None)
    form = TableForm(_position_names(array), whole_axes, needs_positions=task.tile is None)
    halo = tuple(0 if axis in whole_axes else length for axis, length in enumerate(task.halo))
    task = replace(task, table=form, halo=halo, regrid=None, tile=None, trims_halo=True)
    identity = resolved.identity | {"table": [names[0] for names in form.position_names]}
    return ResolvedStep(array.derived(array.dtype), (*resolved.operations[:-1], task), identity, _refuse_array)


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
