"""What a job makes of one array, as the group around it must describe that."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.storage.arrays.metadata import Metadata
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.attributes import Effect
from tilewright.storage.conventions.placement import Placement
from tilewright.storage.conventions.pyramid import Level


@dataclass(frozen=True)
class OutputDescription:
    metadata: Metadata
    effect: Effect
    regrid: Regrid
    placement: Placement | None = None  # Of an image, unless the source's holds.
    levels: Sequence[Level] = ()
    method: str | None = None  # By which they are made.
