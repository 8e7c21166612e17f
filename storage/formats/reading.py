"""How a source is read, where there is a choice."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """The choices that decide which array a source stands for, and what its values mean."""

    stored_values: bool = False  # --stored-values: scales, offsets and masks are not applied.
    # The job was begun with checkpoint format 1, so the source must be the array that it was then.
    format_1: bool = False


DEFAULT_READING = Reading()
