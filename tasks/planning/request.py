"""A request, as the driver sees it: something that plans into jobs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from tilewright.core.control import InterruptCheck
from tilewright.core.errors import RefusedError, TilewrightError, refusing_unreadable
from tilewright.core.grid import Shape
from tilewright.core.result import OutputResult
from tilewright.storage.locations import Location, store_at
from tilewright.tasks.compute.job import Job, Stage
from tilewright.tasks.planning.memory_remedies import Alternative
from tilewright.tasks.planning.options import RunOptions
from tilewright.tasks.steps.step import Step, StepType

Replan = Callable[[Alternative], Sequence[Stage]]


@dataclass
class PlannedJob:
    """One output of a run. It has a job, unless it was refused while that was planned."""

    path: str
    job: Job | None = None
    tile: Shape | None = None  # --tile, with a length for each axis of this output.
    replan: Replan = lambda alternative: ()  # The stages that the job would have with other chunks or tiles.
    # Called once the job is complete. It may add to the job's result.
    conclude: Callable[[OutputResult], OutputResult] = lambda result: result
    clean_up: Callable[[], None] = lambda: None  # Called once all the run's jobs are complete.
    error: TilewrightError | None = None
    outcome: OutputResult | None = None  # Set once the job has run.

    def result(self, command: str | None) -> OutputResult:
        """The outcome, even of a job that never ran."""
        state, message = (self.error.state, str(self.error)) if self.error else ("suspended", None)
        return self.outcome or OutputResult(self.path, state, [], command=command, error=message)


@dataclass(frozen=True, kw_only=True)
class Request(ABC):
    """A call of `run`, `measure` or `stats`."""

    sources: Sequence[Location]  # Any of them may be a glob.
    output: Location | None  # For many sources, a pattern.
    options: RunOptions
    steps: Sequence[Step | StepType] = ()

    @property
    @abstractmethod
    def title(self) -> str:
        """What it does, as `tilewright jobs` lists it."""

    @abstractmethod
    def plan(self, interrupt: InterruptCheck) -> list[PlannedJob]:
        """A job for each output. It writes nothing.

        A job that is refused has its error set, and stops only the others of its group. What is wrong with the request
        as a whole, such as a glob that matches nothing, is raised.
        """

    @abstractmethod
    def with_inputs_at(self, respell: Callable[[Location], str]) -> Self:
        """The request with each array that it reads besides its sources spelled anew, for another machine."""


@contextlib.contextmanager
def recording_refusal(output: Location, planned: list[PlannedJob]) -> Iterator[None]:
    """Turns a refusal into a planned job that has that error."""
    try:
        with refusing_unreadable():
            yield
    except RefusedError as error:
        planned.append(PlannedJob(store_at(output).root, error=error))
