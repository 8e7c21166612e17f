"""The stages that make the lower resolutions of an output image, for `--pyramid`."""

from collections.abc import Sequence

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.target import Target
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.pyramid import PyramidLevel
from tilewright.storage.stores.store import SIBLING_PREFIX, Store
from tilewright.tasks.analysis.downsampling import DownsampleMethod, default_method, downsample
from tilewright.tasks.compute.chain import Chain
from tilewright.tasks.compute.computation import SOURCE
from tilewright.tasks.compute.job import Stage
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
        step = downsample(level.factors, method=method).resolve(StepInput(array, {}, None))
        chain = Chain(array, step.operations)
        target = Target(level.metadata.layout, SIBLING_PREFIX + level.name)
        stage = Stage(f"level {number}", {SOURCE: previous.target.source(output)}, chain, target)
        stages.append(stage)
        previous = stage
        array = step.result
    return stages
