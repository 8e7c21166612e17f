"""Makes the stages that write and read a job's temporary arrays."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.grid import Box, Shape
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.output_layout import derive_layout
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import TEMPORARY, Target
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE, Computation, Evaluate
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage, inputs_read
from tilewright.tasks.compute.operation import Operation


@dataclass(frozen=True)
class InputCopy(Computation):
    """Gives the stored values of its one input."""

    name: str = SOURCE  # That input's name.

    def working_bytes(self, box: Box, itemsizes: Mapping[str, int]) -> int:
        return box.size * itemsizes[self.name]

    def constant_result(self, value: Any) -> Any:
        return value

    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: read(self.name, box)


def with_chunks(source: Source, chunks: Shape) -> Source:
    """An input as if it had these chunks, to work out what reading it would then take."""
    return replace(source, layout=replace(source.layout, chunks=chunks, shards=None))


def with_input(stage: Stage, name: str, source: Source) -> Stage:
    """A stage that reads another array for one of its inputs."""
    return replace(stage, inputs={**stage.inputs, name: source})


class Temporaries:
    """Makes the stages of one job that write temporary arrays, each in a folder of its own."""

    def __init__(self, output: Store) -> None:
        self._output = output
        self._numbers = itertools.count()

    def result_of(self, stage: Stage) -> Source:
        """What a stage writes, for a later one to read."""
        return stage.target.source(self._output)

    def copy(self, name: str, source: Source, chunks: Shape) -> Stage:
        """The stage that copies an input into these chunks."""
        layout = source.layout
        plain = Layout.plain(layout.shape, layout.dtype, chunks, layout.fill_value.tobytes())
        return self._stage("rechunk", {name: source}, InputCopy(name), plain, compress=True)

    def cut(
        self, stage: Stage, head: Sequence[Operation], tail: Sequence[Operation], chunks: Shape, *, compress: bool
    ) -> tuple[Stage, Stage]:
        """Two stages in place of one whose chain does `head` and then `tail`. The array between has these chunks."""
        assert isinstance(stage.computation, Chain)
        first_chain = replace(stage.computation, operations=tuple(head))
        between, dtype = first_chain.descriptions[-1], head[-1].dtype
        fill = first_chain.constant_result(stage.inputs[SOURCE].layout.fill_value)  # So empty regions stay empty.
        layout = Layout.plain(between.shape, dtype, chunks, bytes(dtype.itemsize) if fill is None else fill.tobytes())
        first = self._stage(stage.name, inputs_read(stage.inputs, head), first_chain, layout, compress=compress)
        inputs = inputs_read(stage.inputs, tail) | {SOURCE: self.result_of(first)}
        return first, replace(stage, inputs=inputs, computation=Chain(between, tuple(tail)) if tail else InputCopy())

    def _stage(
        self, name: str, inputs: Mapping[str, Source], computation: Computation, layout: Layout, *, compress: bool
    ) -> Stage:
        """A stage that writes a temporary array. One that is made from uncompressed arrays is not compressed either."""
        if compress and any(source.layout.compressor.name != "none" for source in inputs.values()):
            layout = replace(derive_layout(layout, layout.dtype, compressor="blosc"), fill=layout.fill)
        target = Target(layout, f"{TEMPORARY}/{next(self._numbers)}")
        return Stage(name, inputs, computation, target, tile_multiple=layout.chunks)  # --tile is for the output.
