"""A job: stages that each fill one array or grid of tables, and the record that identifies them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from tilewright.core.digest import Hashes, Spans, box_sums, object_spans
from tilewright.core.grid import Box, Index, Shape, count
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.tables import TableSource
from tilewright.storage.arrays.target import TableTarget, Target
from tilewright.storage.checkpoint.consent import Change
from tilewright.storage.outputs.output import Output
from tilewright.storage.stores.staging import Staging
from tilewright.tasks.compute.computation import Computation

MASK = "--mask"  # The name of a job's mask among its sources.


@dataclass(frozen=True)
class Stage:
    name: str
    inputs: Mapping[str, Source]  # In the order that numbers them in a digest.
    computation: Computation
    target: Target
    selection: Selection | None = None
    grain: Shape | None = None  # If set, tiles are made of these, whatever the user asked for.

    @cached_property
    def arrays(self) -> dict[str, Source]:
        """The inputs whose chunks a worker caches. Tables are read as they are needed."""
        return {name: source for name, source in self.inputs.items() if not isinstance(source, TableSource)}

    @property
    def makes_tables(self) -> bool:
        """Whether its target is a grid of tables, and not an array."""
        return isinstance(self.target, TableTarget)

    @property
    def input_bytes(self) -> int:
        first = next((source.layout for source in self.arrays.values()), None)
        return math.prod(first.shape) * first.dtype.itemsize if first else 0

    @cached_property
    def divisible(self) -> tuple[int, ...]:
        """The axes along which a smaller box is less work. A new axis is computed whole."""
        followed = {axis for name in self.inputs for axis in self._followers(name) if axis is not None}
        return tuple(sorted(followed or range(len(self.target.layout.shape))))

    @property
    def keeps_blanks(self) -> bool:
        """Whether absent source chunks are sure to give chunks of fill, which need not be computed."""
        fills = [source.layout.fill_value for source in self.arrays.values()]
        result = self.computation.constant(fills[0]) if len(fills) == 1 else None
        return result is not None and bool(result.tobytes() == self.target.layout.fill)

    def _followers(self, name: str) -> tuple[int | None, ...]:
        return self.computation.followers(name) or tuple(range(len(self.target.layout.shape)))

    def spans(self, name: str, box: Box, step: Shape, source_step: Shape) -> list[Spans]:
        """Along each axis of an input: for each `step` of the result in `box`, the `source_step`s that it needs."""
        shape, found = self.target.layout.shape, []
        for axis, length, size in zip(self._followers(name), self.inputs[name].layout.shape, source_step, strict=True):
            if axis is None:
                cells = np.array([0]), np.array([length])
            else:
                start = np.arange(box.start[axis], box.stop[axis], step[axis])
                cells = self.computation.reach(name, axis, (start, np.minimum(start + step[axis], shape[axis])))
            found.append(object_spans(cells, length, size))
        return found

    def object_spans(self, name: str, box: Box) -> list[Spans]:
        """For each stored object of the result in `box`, the stored objects of an input that it depends on."""
        return self.spans(name, box, self.target.layout.objects, self.inputs[name].layout.objects)

    def needs(self, name: str, box: Box, source_step: Shape) -> Box:
        """The `source_step`s of an input that `box` needs. Indices outside their grid wrap around."""
        spans = self.spans(name, box, box.shape, source_step)
        return Box(tuple(int(start[0]) for start, _ in spans), tuple(int(stop[0]) for _, stop in spans))

    def chunks(self, name: str, box: Box) -> list[Index]:
        """The chunks of an input that `box` needs."""
        layout = self.inputs[name].layout
        needed, grid = self.needs(name, box, layout.chunks), count(layout.shape, layout.chunks)
        axes = ([i % n for i in range(a, b)] for a, b, n in zip(needed.start, needed.stop, grid, strict=True))
        return list(itertools.product(*axes))

    def sums(self, name: str, hashes: Hashes, spans: list[Spans], objects: Shape) -> Hashes:
        """An input's part of the digests of a box of the result's objects. Further axes of `hashes` are kept."""
        sums, followers, further = box_sums(hashes, spans), self._followers(name), hashes.shape[len(spans) :]
        shape = [length if axis in followers else 1 for axis, length in enumerate(objects)]
        return np.broadcast_to(sums.reshape(*shape, *further), (*objects, *further))


def sources_of(stages: Sequence[Stage]) -> dict[str, Source]:
    """The arrays that these stages read and do not make, by name."""
    sources = {name: source for stage in stages for name, source in stage.inputs.items() if not source.made}
    selection = stages[0].selection
    return sources | ({MASK: selection.mask} if selection and selection.mask else {})


class JobFile(Protocol):
    """A file that a job writes when it is complete."""

    def edit(self) -> Change | None:
        """How another program has changed it since."""

    def give_up_edit(self, staging: Staging) -> None:
        """Lets the job replace what the file holds now."""


@dataclass(frozen=True)
class Job:
    """The stages run in order."""

    output: Output
    stages: tuple[Stage, ...]
    finish: Callable[[Staging], None] | None = None  # Once they are all done, before "complete".
    file: JobFile | None = None  # That `finish` writes.
