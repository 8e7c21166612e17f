"""Finds the stored objects of a stage whose values may change when the job's sources grow.

They are the new ones, and those within reach of an old end, where a filter padded its edge or a chunk was not full.
With an instance task, all that follows the model is computed again. The whole result is computed again:

- with `label` and `fill_holes`, and with `reduce` along the axis that grew;
- with `infer` if its windows span that axis, and with `deconvolve` if its PSF does;
- with a task that may read `context.shape`;
- if `affine` or `deskew` moves that axis, and a filter or a change of shape follows.

If the axis that grew is not the first, the source is read once to compare its content. What follows a first stage, such
as a pyramid, is then computed again.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from tilewright.core.grid import Box, Mask, Shape
from tilewright.storage.checkpoint.growth import earlier_stage
from tilewright.storage.checkpoint.record import JobRecord
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.chain import chain_of
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Remapping


def outdated_by_growth(
    stages: Sequence[Stage], output: Store, wanted: JobRecord, stored: JobRecord, number: int
) -> Mask:
    """For each stored object of a stage, by its new number, whether it is new or within reach of an old end.

    Those that read a rewritten chunk are left to the audit, as after any other edit.
    """
    stage, layout = stages[number], stages[number].target.layout

    def earlier_result(number: int) -> Shape | None:
        earlier = earlier_stage(stored, wanted.stages[number])
        return None if earlier is None else tuple(stored.stages[earlier]["layout"]["shape"]) or (1,)

    def earlier_input(name: str) -> Shape | None:
        if not stage.inputs[name].is_intermediate:
            return tuple(stored.identity["inputs"][name]["shape"]) or (1,)
        results = [output.child(each.target.folder) for each in stages]
        return earlier_result(results.index(stage.inputs[name].store))

    everything = np.ones(layout.total, bool)
    source_shapes = (record.identity["inputs"][SOURCE]["shape"] for record in (stored, wanted))
    grown_axes = [axis for axis, (old, new) in enumerate(zip(*source_shapes, strict=True)) if old != new]
    old_shape = earlier_result(number)
    if old_shape is None or not layout.total or _depends_on_lengths(stage, grown_axes):
        return everything

    outdated = np.zeros(layout.grid, bool)
    for axis, (old, new, step) in enumerate(zip(old_shape, layout.shape, layout.stored_object_shape, strict=True)):
        if old != new:
            np.moveaxis(outdated, axis, 0)[old // step :] = True
    for name, source in stage.inputs.items():
        if (old_shape := earlier_input(name)) is None or not math.prod(old_shape):
            return everything
        spans = stage.spans(name, Box.whole(layout.shape), layout.stored_object_shape, (1,) * len(old_shape))
        for (start, stop), old, new in zip(spans, old_shape, source.layout.shape, strict=True):
            if old != new:
                outdated |= (start < 0) | (stop > old)
    return outdated.ravel()


def _depends_on_lengths(stage: Stage, grown_axes: Collection[int]) -> bool:
    """Whether longer axes of the source may change values whose reach ends before the old end."""
    chain = chain_of(stage.computation)
    if chain is None:
        return False
    for depth, operation in enumerate(chain.operations):
        origins = [axis.origin for axis in chain.descriptions[depth].from_source.axes]
        axes = list(operation.shape_dependent_axes)
        later = chain.operations[depth + 1 :]
        # A resampled array has ends of its own, which move for the steps that follow.
        if isinstance(operation, Remapping) and any(each.regrid or each.tile or any(each.halo) for each in later):
            resampled = (axis for axis in operation.regrid.axes if not (axis.picks or axis.is_unchanged))
            axes += [axis.origin for axis in resampled if axis.origin is not None]
        if any(origins[axis] in grown_axes for axis in axes):
            return True
    return False
