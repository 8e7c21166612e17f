"""Applies --region and --mask, which select chunks of the output, to the tiles, which need not align with those."""

from dataclasses import dataclass

import numpy as np

from tilewright.core.control import InterruptCheck
from tilewright.core.digest import box_sums
from tilewright.core.grid import Mask, Shape
from tilewright.storage.arrays.layout import Layout
from tilewright.storage.arrays.selection import Selection
from tilewright.storage.arrays.target import Target
from tilewright.tasks.analysis.blocks import WORK_FOLDER
from tilewright.tasks.compute.computation import Computation, Evaluate
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage


@dataclass(frozen=True, kw_only=True)
class BlockSelection(Selection):
    """Selects, of a grid with an entry for each block of the output, those that touch a selected chunk or shard."""

    output: Layout
    block: Shape

    @classmethod
    def of(cls, selection: Selection, output: Layout, block: Shape) -> "BlockSelection":
        """The selection of blocks that covers a selection of the output."""
        return cls(**vars(selection), output=output, block=block)

    def outside(self, layout: Layout, interrupt: InterruptCheck) -> Mask:
        inside = ~super().outside(self.output, interrupt).reshape(self.output.grid)
        if not inside.size:
            return inside.ravel()
        spans = []
        for length, block, step in zip(self.output.shape, self.block, self.output.stored_object_shape, strict=True):
            starts = np.arange(0, length, block)
            spans.append((starts // step, -(-(starts + block).clip(max=length) // step)))
        return np.asarray(box_sums(inside.astype(np.uint64), spans) == 0).ravel()


@dataclass(frozen=True)
class _Ones(Computation):
    def start(self, device: Device) -> Evaluate:
        return lambda box, read, run: device.xp.ones(box.shape, np.uint8)


def selection_stage(selection: Selection, output: Layout) -> Stage:
    """A stage that stores a 1 for each selected chunk or shard of the output.

    Only the driver reads a mask. This tells the workers, so that they number just the objects that will be written.
    """
    single = (1,) * len(output.grid)
    target = Target(Layout.plain(output.grid, np.dtype(np.uint8), single, b"\0"), f"{WORK_FOLDER}/selection")
    selected = BlockSelection.of(selection, output, output.stored_object_shape)
    return Stage("note selection", {}, _Ones(), target, selected, tile_multiple=single)
