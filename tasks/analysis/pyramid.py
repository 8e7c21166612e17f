"""The stages that make the lower resolutions of an output image, for `--pyramid`.

The levels belong to the job, so no array of the image is complete until all are. The full resolution keeps its path in
a source that is an image, and is otherwise "0".
"""

from collections.abc import Sequence

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.pyramid import PyramidLevel
from tilewright.storage.stores.store import SIBLING_PREFIX, Store
from tilewright.tasks.analysis.downsampling import DownsampleMethod, default_method, downsample
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.steps.basic.affine import affine
from tilewright.tasks.steps.basic.indexing import select
from tilewright.tasks.steps.step import StepInput


def pyramid_method(array: ArrayDescription, asked: DownsampleMethod | None) -> DownsampleMethod:
    """How the levels of this array are downsampled."""
    method = asked or default_method(array)
    if array.dtype.kind == "c" and method != "mean":
        raise RefusedError(f"Complex values have no {method}. Use --pyramid-method mean.")
    return method


def level_stages(
    full: Stage, array: ArrayDescription, output: Store, levels: Sequence[PyramidLevel], method: DownsampleMethod
) -> list[Stage]:
    """A stage for each level, made from the level before. `full` makes the full resolution, which `array` describes."""
    stages = []
    previous = full
    for number, level in enumerate(levels, 1):
        result, operations = _shrinking(array, level, method)
        chain = Chain(array, operations)
        target = Target(level.metadata.layout, SIBLING_PREFIX + level.name)
        stage = Stage(f"level {number}", {SOURCE: previous.target.source(output)}, chain, target)
        stages.append(stage)
        previous = stage
        array = result
    return stages


def _shrinking(
    array: ArrayDescription, level: PyramidLevel, method: DownsampleMethod
) -> tuple[ArrayDescription, tuple[Operation, ...]]:
    """The description of a level, and the operations that make it from `array`, the level before."""
    shape = level.metadata.layout.shape
    if level.factors:
        step = downsample(level.factors, method=method)
    else:
        ratios = np.divide(array.shape, shape)
        matrix = np.column_stack([np.diag(ratios), (ratios - 1) / 2])  # The two arrays' corners coincide.
        step = affine(matrix, output_shape=shape, order=0, mode="nearest")
    resolved = step.resolve(StepInput(array, {}, None))
    if resolved.result.shape == shape:
        return resolved.result, resolved.operations
    cropped = select(tuple(map(slice, shape))).resolve(StepInput(resolved.result, {}, None))
    return cropped.result, resolved.operations + cropped.operations
