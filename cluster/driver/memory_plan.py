"""Plans a run's memory before anything is written: each worker's budget, and which jobs cannot fit in it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cluster.driver.capacity import Capacity, capacity_of
from tilewright.cluster.pools.pool import Pool
from tilewright.cluster.ray.pool import RayPool
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes, format_shape, plural
from tilewright.core.memory import available_memory
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.device import USABLE_SHARE, default_memory
from tilewright.tasks.compute.job import Job
from tilewright.tasks.compute.tiling import chunk_bytes_needed, chunks_needed
from tilewright.tasks.planning.memory_remedies import Need, largest_need, layout_remedy
from tilewright.tasks.planning.request import PlannedJob, Replan

_MOST_SHARE = 0.9  # Of the free memory, that a budget may grow to.
_PROCESS_BYTES = 256 << 20  # What a CPU worker's process takes besides its budget.
_GPU_HEADROOM = 1.25  # There --memory is a hard limit, and the pool's blocks are not all of use.


@dataclass(frozen=True)
class MemoryPlan:
    """The workers' memory, as a dry run prints it."""

    budget: int  # Each worker's, in bytes.
    least: int  # What the largest of the jobs' smallest tiles needs.
    workers: int | None  # None on a cluster.
    notes: list[str]  # Where it departs from the options or their defaults.


def plan_memory(planned_jobs: Sequence[PlannedJob], pool: Pool, asked: int | None) -> MemoryPlan:
    """Sets the error of each job that cannot fit, and lowers the number of workers if the rest need that.

    `asked` is --memory. Workers are not sent the plan: each takes what one tile needs, whatever its budget.
    """
    limits, least = _Limits(capacity_of(pool), asked), 0
    refusals: dict[str, RefusedError] = {}  # Finding remedies is slow, and many sources are often alike.
    for planned in planned_jobs:
        if planned.job and (need := largest_need(planned.job.stages, planned.tile)):
            if need.total <= limits.most:
                least = max(least, need.total)
                continue
            key = repr(
                [(stage.target.layout, [s.layout for s in stage.inputs.values()]) for stage in planned.job.stages]
            )
            planned.error = refusals[key] = refusals.get(key) or _refusal(planned.job, need, planned.replan, limits)
    return _fit_workers(pool, limits, least)


@dataclass(frozen=True)
class _Limits:
    """What the capacity and --memory allow a worker."""

    capacity: Capacity
    asked: int | None

    @property
    def room(self) -> int:
        """The most that one worker can have. CPU workers can be made fewer, but a GPU's are given their shares."""
        capacity = self.capacity
        return int(_MOST_SHARE * capacity.whole * (capacity.share if capacity.gpu else 1))

    @property
    def most(self) -> int:
        """The most that a tile may need."""
        if self.asked and self.capacity.assumed:
            return self.asked
        return min(self.asked or self.room, self.room)

    def budget(self, share: float) -> int:
        """What a worker with this share of the device chooses, unless one tile needs more."""
        if self.asked and self.capacity.assumed:
            return self.asked
        usable = int(USABLE_SHARE * self.capacity.whole * share)
        return min(self.asked or (usable if self.capacity.gpu else default_memory(gpu=False)), usable)

    @property
    def place(self) -> str:
        """Where the workers run, as a message says it."""
        capacity = self.capacity
        if capacity.assumed:
            return "a GPU of unknown size" if capacity.gpu else "a node that has not started yet"
        if capacity.gpu:
            return "this GPU"
        return "this machine" if capacity.workers else "the cluster's largest node"


def _fit_workers(pool: Pool, limits: _Limits, least: int) -> MemoryPlan:
    """Limits the pool to as many workers as can have `least` bytes each, and notes what the user should know."""
    capacity, asked, notes = limits.capacity, limits.asked, []
    share, workers = capacity.share, capacity.workers
    if isinstance(pool, RayPool) and not capacity.gpu and least > limits.budget(share):
        fitting = max(limits.room // (least + _PROCESS_BYTES), 1)
        if workers is None:
            pool.reserve_memory(min(least + _PROCESS_BYTES, limits.room) if not capacity.assumed else least)
            notes.append("Each node runs only as many workers as its memory holds.")
        elif fitting < workers:
            pool.limit_workers(fitting)
            notes.append(f"This machine has memory for {fitting} of the {workers} workers, so the run uses {fitting}.")
            share, workers = 1 / fitting, fitting
    usual = limits.budget(share)
    budget = max(usual, least)
    if asked and budget < asked:
        notes.insert(0, f"--memory is more than {limits.place} can spare, so the budget is {format_bytes(budget)}.")
    elif not asked and budget > usual:
        notes.insert(0, f"The smallest tile needs {format_bytes(least)}, so each worker's budget is raised to that.")
    return MemoryPlan(budget, least, workers, notes)


def _refusal(job: Job, need: Need, replan: Replan, limits: _Limits) -> RefusedError:
    """The refusal of a job that cannot fit, with remedies that are known to work."""
    if limits.most == limits.asked:
        limit = f"--memory is {format_bytes(limits.most)}"
    else:
        verb = "is taken to have" if limits.capacity.assumed else "has"
        limit = f"a worker {verb} at most {format_bytes(limits.most)} on {limits.place}"

    remedies = _more_memory(need.total, limits)
    usual = min(limits.budget(limits.capacity.share), limits.most)
    if remedy := layout_remedy(job, replan, usual, limits.most):
        remedies.append(remedy)
    if need.total > limits.room and not limits.capacity.assumed:
        device = "GPU" if limits.capacity.gpu else "machine"
        without = ", without --memory" if limits.asked else ""
        remedies.append(f"Run it on a {device} with {_rounded_up(need.total / _MOST_SHARE)} free{without}.")
    if need.footprint.working > need.total / 2 and need.is_mostly_halo:
        remedies.append("Give the steps a smaller halo or window, which is what takes the memory.")
    lead = "To make it fit, do one of these:" if len(remedies) > 1 else "To make it fit:"
    return RefusedError("\n  ".join([f"{_cause(need)}, but {limit}. {lead}", *remedies]))


def _cause(need: Need) -> str:
    """The clause that says what takes the memory."""
    stage, parts = need.stage, need.footprint
    subject = f"A block of {stage.name}" if stage.makes_tables else f"The smallest tile, {format_shape(need.tile)},"
    if stage.target.folder and not stage.makes_tables:
        subject = f"The smallest tile of {stage.name}, {format_shape(need.tile)},"
    sizes = {"to compute": parts.working, "for results on their way to the output": parts.results}
    if stage.input_arrays:
        name = max(
            stage.input_arrays,
            key=lambda n: chunks_needed(stage, n, need.tile) * stage.input_arrays[n].layout.chunk_bytes,
        )
        count, layout = chunks_needed(stage, name, need.tile), stage.input_arrays[name].layout
        whose = "the source" if name == SOURCE else f"the input {name}"
        if stage.input_arrays[name].is_intermediate:
            whose = "its input"
        reading = f"for reading {count:,} {plural(count, 'chunk')} of {format_shape(layout.chunks)} from {whose}"
        sizes[reading] = chunk_bytes_needed(stage, need.tile) + parts.decoding
    return f"{subject} needs about {format_bytes(need.total)}, chiefly {max(sizes, key=sizes.__getitem__)}"


def _more_memory(need: int, limits: _Limits) -> list[str]:
    """The options that would give a worker `need` bytes."""
    capacity, remedies = limits.capacity, []
    enough = f"--memory {_rounded_up(need * (_GPU_HEADROOM if capacity.gpu else 1))}"
    also = f", with {enough}" if limits.asked and limits.asked < need else ""
    if need <= limits.room:
        return [f"Use {enough}."]
    if capacity.assumed:
        remedies.append(f"Use {enough}, if each worker will have that much.")
    if capacity.gpu and need <= _MOST_SHARE * capacity.whole:
        remedies.append(f"Give each worker a whole GPU: leave out --gpu-fraction and --workers{also}.")
    if capacity.gpu and capacity.workers and need <= _MOST_SHARE * available_memory():
        remedies.append(f"Use --device cpu{also}.")
    return remedies


def _rounded_up(size: float) -> str:
    """A size that is no smaller, as --memory takes it."""
    unit, name = (1 << 30, "GiB") if size > 4 << 30 else (1 << 20, "MiB")
    return f"{-int(-size // unit)}{name}"
