"""Works out from the names of a folder's slices which axes they have.

Each part that differs among the names is an axis, in the names' order, before the axes within a file. Numbers are
ordered by value, with any padding, sign or decimals, and words by the alphabet.

- A number after one of the `_LABELS` counts that axis. If nothing else differs, one after `_LABELS_OF_SLICES_TOO` is
  `z`. Numbers after x and y are one `position` if they are coordinates on no grid.
- A date or a time, such as 2024-01-31_12-00-59, is `t`. A well, such as B07, is `well`.
- Words such as DAPI, Cy5 or w1GFP, and wavelengths such as 405 and 488, are `c`, and name the channels. A second word
  is `group`.
- Another number is `z` if it is all that differs, or the only such number beside channels. Otherwise it is `file_0`,
  `file_1` and so on, which filters leave alone.
- A running number, time or coordinate that says nothing more than the rest is no axis.

The names that Micro-Manager 1.4 and Opera write are known as such.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.slices.grid import Field, SliceGrid, arrange
from tilewright.storage.formats.slices.names import varying_fields
from tilewright.storage.formats.slices.numbers import DATE_DIGITS, clock_readings, is_count, is_even

# The letters before a number that say which axis it counts.
_LABELS = {
    "t": ("t", "tp", "tm", "time", "timepoint", "frame"),
    "z": ("z", "zs", "slice", "plane", "section"),
    "c": ("c", "ch", "chn", "chan", "channel", "w", "wavelength"),
    "position": ("s", "p", "f", "m", "pos", "position", "xy", "site", "series", "scene", "fov", "fld", "field"),
    "tile_x": ("x",),
    "tile_y": ("y",),
    "well_row": ("row",),
    "well_column": ("col", "column"),
    **{name: (name,) for name in ("well", "tile", "angle", "view", "cycle", "round", "band")},
}
_AXIS_OF_LABEL = {label: axis for axis, labels in _LABELS.items() for label in labels}
# Where they are the only count in a folder, these are as likely to count sections or planes.
_LABELS_OF_SLICES_TOO = ("s", "p", "f", "m", "xy", "x", "y", "series", "frame")
# Opera and Operetta write r01c02f03p04-ch1sk5fk1fl1.
_OPERA_NAME = re.compile(r"r\d+c\d+f\d+p\d+-ch\d+sk\d+")
_OPERA_AXES = {"r": "well_row", "c": "well_column", "p": "z", "sk": "t"}
# Micro-Manager 1.4 writes img_000000001_DAPI_002, for the time, the channel and the slice.
_MICRO_MANAGER_NAME = re.compile(r"img_\d{9}_.*_\d{3}\.")
_CHANNEL_WORD = re.compile(r"dapi|fp|fitc|tritc|cherry|hoechst|cy\d|alexa|red|green|blue|phase|bright", re.IGNORECASE)
_PLACES = ("position", "well", "tile")
_MIN_WAVELENGTH_STEP = 10
_MAX_WAVELENGTHS = 8


def infer_grid(folder: str, files: Sequence[str]) -> SliceGrid:
    """The grid of a folder's slices, with an axis for each thing that their names count."""
    remedy = f"name the axes with a pattern, such as '{folder}/img_t{{t}}_z{{z}}_{{c}}.tif'"
    fields = [_named(field, files[0]) for field in varying_fields(folder, files, remedy)]
    fields = [field for field in fields if len(field.values) > 1]
    fields = _without_repeats(_with_captions(_with_stage_positions(fields)))
    for first, second in itertools.permutations(fields, 2):
        if _determines(first, second):
            one, other = second.examples[:2]
            raise RefusedError(
                f"In {folder}, two parts of the names vary together, as {first.label}{first.texts[one]} and "
                f"{second.label}{second.texts[one]} do from {files[one]} to {files[other]}, so the axes are not known. "
                f"Restore any missing files, or {remedy}, with * for a part to ignore."
            )
    return arrange(folder, files, _with_guessed_axes(fields) or [Field([""] * len(files))], remedy)


def _named(field: Field, file: str) -> Field:
    """A field with the axis that its label or its form stands for, if any. `file` is any of the names."""
    axis = field.axis or _AXIS_OF_LABEL.get(field.label, "")
    if _OPERA_NAME.match(file):
        axis = _OPERA_AXES.get(field.label, axis)
    elif _MICRO_MANAGER_NAME.match(file) and field.is_numeric and file.endswith(f"_{field.texts[0]}.tif"):
        axis = "z"
    elif _MICRO_MANAGER_NAME.match(file) and field.label == "img":
        axis = "t"
    elif not axis and field.is_wavelength and 1 < len(field.values) <= _MAX_WAVELENGTHS:
        numbers = list(map(int, field.values))
        steps = [after - before for before, after in itertools.pairwise(numbers)]
        is_count_like = len(set(steps)) == 1 and (len(steps) > 1 or steps[0] % 10 == 0)
        axis = "" if is_count_like or min(steps) < _MIN_WAVELENGTH_STEP else "c"
    return field if axis == field.axis else replace(field, axis=axis)


def _is_word(field: Field) -> bool:
    return not field.is_numeric and not field.axis


def _is_measure(field: Field) -> bool:
    """Whether a field is a time or a coordinate, rather than a count or a word."""
    if not field.is_numeric:
        return field.axis == "t"
    return field.axis != "c" and (not is_count(field.values) or _is_date(field))


def _is_date(field: Field) -> bool:
    return len(field.values[0]) >= DATE_DIGITS and bool(clock_readings(field.values))


def _is_well(field: Field) -> bool:
    """Whether a field has the numbers of wells in one row, as in A01 and A05."""
    is_row = not field.axis and re.fullmatch("(well)?[a-p]", field.label)
    return bool(is_row) and all(re.fullmatch(r"[01]\d|2[0-4]", value) for value in field.values)


def _determines(first: Field, second: Field) -> bool:
    """Whether files that agree in one field also agree in the other."""
    return len(set(zip(first.indices, second.indices, strict=True))) == len(first.values)


def _are_twins(first: Field, second: Field) -> bool:
    """Whether two fields tell the same files apart."""
    return first is not second and len(first.values) == len(second.values) and _determines(first, second)


def _with_stage_positions(fields: list[Field]) -> list[Field]:
    """The fields, with x and y made one position if they are coordinates that lie on no grid."""
    pair = [field for field in fields if field.label in ("x", "y") and field.is_numeric]
    if len(pair) != 2:
        return fields
    are_counts = all(is_count(field.values) and int(field.values[0]) <= 1 for field in pair)
    if are_counts or (all(is_even(field.values) for field in pair) and not _are_twins(*pair)):
        return fields
    ranks = [f"at {first}, {second}" for first, second in zip(pair[0].indices, pair[1].indices, strict=True)]
    captions = [f"{first}, {second}" for first, second in zip(pair[0].texts, pair[1].texts, strict=True)]
    position = Field(ranks, axis="position", captions=captions)
    others = [field for field in fields if all(field is not each for each in pair)]
    if any(_determines(field, position) and (field.axis in _PLACES or _are_twins(field, position)) for field in others):
        return [replace(f, axis=f.axis or "position") if _are_twins(f, position) else f for f in others]
    return [position if field is pair[0] else field for field in fields if field is not pair[1]]


def _with_captions(fields: list[Field]) -> list[Field]:
    """The fields, without the words that only say what a channel's number, a well or a position does."""
    for word in filter(_is_word, list(fields)):
        others = [field for field in fields if field is not word]
        for place, field in enumerate(others):
            if field.is_numeric and field.axis in ("c", "") and _are_twins(field, word):
                others[place] = replace(field, axis="c", may_skip=True, captions=word.texts)
            elif not (field.axis in _PLACES and _determines(field, word)):
                continue
            fields = others
            break
    return fields


def _without_repeats(fields: list[Field]) -> list[Field]:
    """The fields, without the running numbers, times and coordinates that the others make needless."""

    def worth(field: Field) -> tuple[bool, bool, int, bool]:
        """A key that sorts the fields which say least first."""
        has_twin = any(_are_twins(field, other) for other in fields)
        is_uneven_measure = _is_measure(field) and not (field.is_numeric and is_even(field.values))
        is_labelled = field.label in _AXIS_OF_LABEL
        return is_labelled and has_twin, not is_uneven_measure, -len(field.values), not _is_measure(field)

    last_first = fields[::-1]  # Of two that say as much, the earlier stays.
    for field in sorted(last_first, key=worth):
        others = [other for other in fields if other is not field]
        if others and _may_repeat(field, others):
            places = list(zip(*(other.indices for other in others), strict=True))
            if len(set(zip(places, field.indices, strict=True))) == len(set(places)):
                fields = others
    return fields


def _may_repeat(field: Field, others: Sequence[Field]) -> bool:
    """Whether a field is of a kind that can be left out. One that comes round again, as channels do, cannot."""
    twins = [other for other in others if _are_twins(field, other)]
    if _is_measure(field):
        return True
    if _is_word(field) or field.axis:
        return any(twin.axis == field.axis for twin in twins)
    if twins:  # Two bare counts must agree on the order.
        return any(twin.axis or _is_measure(twin) or twin.indices == field.indices for twin in twins)
    return len(field.values) == len(field.texts)


def _with_guessed_axes(fields: list[Field]) -> list[Field]:
    """The fields, with an axis for those that have none, where a guess cannot mix channels."""
    if len(fields) == 1 and fields[0].label in _LABELS_OF_SLICES_TOO and not fields[0].captions:
        return [replace(fields[0], axis="")]
    if len(fields) > 1:
        fields = [replace(field, axis="well", may_skip=True) if _is_well(field) else field for field in fields]
    words = [field for field in fields if _is_word(field)]
    has_channels = any(field.axis == "c" for field in fields)
    dyes = [word for word in words if any(map(_CHANNEL_WORD.search, word.values))]
    channel_word = (dyes or words)[-1] if words and not has_channels else None
    numbers = [field for field in fields if field.is_numeric and not field.axis]
    has_slices = any(field.axis == "z" for field in fields)

    def guess(field: Field) -> str:
        if _is_word(field):
            return "c" if field is channel_word else "group"
        if _is_date(field):
            return "t"
        return "z" if (has_channels or words) and len(numbers) == 1 and not has_slices else ""

    return [field if field.axis else replace(field, axis=guess(field)) for field in fields]
