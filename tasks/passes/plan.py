"""Decides in which passes a stage is computed. The result is the same in any, so they may follow the memory budget.

- Chunks that cut across the source's or an input's are reached by one or more copies, into chunks between the two.
- A task that needs whole time series, for an output of maps, runs in narrow tiles between such copies.
- `reduce` folds blocks of its axis first, if a tile would read more than a fifth of the budget, or 256 MiB.
- `deconvolve` stores its blocks first, unless the output's chunks hold whole blocks.

A resumed job keeps the passes that it began with. The temporary arrays are in the output's `.tilewright/temporary`.
After a later edit of the source, only those of their chunks are made again that the outdated results need.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.grid import Shape
from tilewright.storage.arrays.source import Source
from tilewright.storage.arrays.target import TEMPORARY
from tilewright.storage.stores.store import Store
from tilewright.tasks.compute.chain import Chain, chain_of
from tilewright.tasks.compute.footprint import footprint
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.compute.tiling import smallest_tile
from tilewright.tasks.passes.folding import split_folding
from tilewright.tasks.passes.rechunking import rechunked
from tilewright.tasks.passes.temporaries import Temporaries

_MAX_DOUBLINGS = 8  # Of a budget that no passes fit in.
_WORTH_PASSES = 2  # Passes that exceed the budget too must need so many times less than one pass would.
_MAX_CHUNKS = 1 << 26  # Of a temporary array. The driver keeps count of each.


def plan_passes(stages: Sequence[Stage], tile: Shape | None, budget: int, output: Store) -> list[Stage]:
    """A job's stages, with any that should be split replaced by its passes. `tile` is --tile."""
    planner = _PassPlanner(tile, Temporaries(output))
    return _numbered([each for stage in stages for each in planner.best_passes(stage, budget)], output)


class _PassPlanner:
    def __init__(self, tile: Shape | None, temporaries: Temporaries) -> None:
        self._tile = tile
        self._temporaries = temporaries

    def best_passes(self, stage: Stage, budget: int) -> list[Stage]:
        """Passes that fit the budget, or else one that is raised as little as may be. Failing that, the stage."""
        if chain_of(stage.computation) is None or not stage.target.layout.total:
            return [stage]
        for doublings in range(_MAX_DOUBLINGS + 1):
            passes = self._passes(stage, budget << doublings)
            need = max(map(self._need, passes))
            temporary_layouts = (each.target.layout for each in passes[:-1])
            if need <= budget << doublings and all(layout.total <= _MAX_CHUNKS for layout in temporary_layouts):
                if need <= budget or _WORTH_PASSES * need <= self._need(stage):
                    return passes
                break
        return self._cut_after_own_tiles(stage) or [stage]

    def _passes(self, stage: Stage, budget: int) -> list[Stage]:
        parts: Sequence[Stage] | None = None
        if isinstance(stage.computation, Chain):
            parts = self._cut_after_own_tiles(stage)
            parts = parts or split_folding(stage, self._smallest_tile(stage), budget, self._temporaries)
        if parts:
            first, second = (self._passes(part, budget) for part in parts)
            return first + second
        if self._need(stage) <= budget:
            return [stage]
        return rechunked(stage, self._smallest_tile(stage), budget, self._temporaries)

    def _cut_after_own_tiles(self, stage: Stage) -> list[Stage] | None:
        """Two stages, if an operation has tiles of its own that several of the result's would each compute again."""
        chain, layout = stage.computation, stage.target.layout
        if not isinstance(chain, Chain):
            return None
        for depth, operation in enumerate(chain.operations):
            if operation.owns_tile and operation.tile:
                head, tail = chain.operations[: depth + 1], chain.operations[depth + 1 :]
                if not any(each.regrid or each.tile or any(each.halo) for each in tail):
                    lengths = zip(layout.chunks, operation.tile, layout.shape, strict=True)
                    if all(chunk % own == 0 or chunk >= length for chunk, own, length in lengths):
                        return None
                return list(self._temporaries.cut(stage, head, tail, operation.tile, compress=False))
        return None

    def _smallest_tile(self, stage: Stage) -> Shape:
        return smallest_tile(stage, stage.own_tile(self._tile))

    def _need(self, stage: Stage) -> int:
        return footprint(stage, self._smallest_tile(stage)).total


def _numbered(stages: Sequence[Stage], output: Store) -> list[Stage]:
    """The stages, with a name and a folder for each pass that follow from its place alone."""
    renamed: dict[Store, Source] = {}  # The temporary arrays, by their old stores.
    numbered = []
    for number, stage in enumerate(stages, 1):
        if any(source.store in renamed for source in stage.inputs.values()):
            stage = replace(stage, inputs={name: renamed.get(each.store, each) for name, each in stage.inputs.items()})
        if stage.target.is_temporary:
            target = replace(stage.target, folder=f"{TEMPORARY}/{number}")
            renamed[stage.target.source(output).store] = target.source(output)
            stage = replace(stage, name=f"{stage.name} (pass {number})", target=target)
        numbered.append(stage)
    return numbered
