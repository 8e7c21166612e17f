"""Arranges slices in a grid by the parts of their names, and refuses a gap or two files for one place."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Box, Index, Shape
from tilewright.storage.conventions.axes import axis_type
from tilewright.storage.formats.slices.numbers import find_gap, is_number, natural_key

_NUMBERS = re.compile(r"[-+]?\d[\d._:T -]*")  # A number, a date or a time.
_WAVELENGTHS = range(250, 1100)  # In nanometres.


@dataclass(frozen=True)
class Field:
    """A part of the slices' names that may differ among them."""

    texts: Sequence[str]  # As each file has it.
    label: str = ""  # The letters before it, in lower case.
    axis: str = ""  # The name of the axis that it stands for, if that is known.
    may_skip: bool = False  # Whether its numbers may have gaps.
    captions: Sequence[str] | None = None  # For each file, a word that says the same, as DAPI does in w1DAPI.

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether it is a number in every name."""
        return all(map(is_number, set(self.texts)))

    @functools.cached_property
    def indices(self) -> list[int]:
        """For each file, its index along the field. 5, 005 and 5.0 are the same."""
        keys = {text: _exact_number(text) if self.is_numeric else text.lower() for text in dict.fromkeys(self.texts)}
        ordered = sorted(set(keys.values()), key=lambda key: natural_key(key) if isinstance(key, str) else key)
        index_of = {key: index for index, key in enumerate(ordered)}
        return [index_of[keys[text]] for text in self.texts]

    @functools.cached_property
    def examples(self) -> list[int]:
        """For each index, the number of a file that has it."""
        files = dict(zip(reversed(self.indices), reversed(range(len(self.indices))), strict=True))
        return [files[index] for index in range(len(files))]

    @functools.cached_property
    def values(self) -> list[str]:
        """The text at each index."""
        return [self.texts[file] for file in self.examples]

    @property
    def is_wavelength(self) -> bool:
        """Whether its values could be those of a few lasers or filters."""
        return all(value.isdecimal() and len(value) <= 4 and int(value) in _WAVELENGTHS for value in self.values)


def _exact_number(text: str) -> int | Decimal:
    return int(text) if text.isdecimal() else Decimal(text)


class SliceGrid(NamedTuple):
    """The axes along which slices are stacked, and the slices in C order."""

    axes: tuple[str, ...]  # It has "" for an axis that the names do not explain.
    shape: Shape
    files: list[str]
    channel_names: list[str] | None = None


def arrange(source: str, files: Sequence[str], fields: Sequence[Field], remedy: str) -> SliceGrid:
    """The grid with an axis for each field. `remedy` says how to read the names in another way."""
    file_at: dict[Index, str] = {}
    for file, place in zip(files, zip(*(field.indices for field in fields), strict=True), strict=True):
        other = file_at.setdefault(place, file)
        if other != file:
            raise RefusedError(f"In {source}, {other} and {file} are for the same place. Move one away, or {remedy}.")
    for field in fields:
        _require_no_gap(source, files, field)
    shape = tuple(len(field.values) for field in fields)
    if (absent := math.prod(shape) - len(files)) > 0:
        index = next(index for index in Box.whole(shape).indices() if index not in file_at)
        raise RefusedError(
            f"{source} lacks {_describe_absent(files, fields, index)}"
            + (f", and {absent - 1:,} more of its {math.prod(shape):,} files" if absent > 1 else "")
            + f". Restore what is missing, move the rest of an incomplete set away, or {remedy}."
        )
    channels = next((field for field in fields if axis_type(field.axis) == "channel"), None)
    ordered = [file_at[index] for index in sorted(file_at)]
    channel_names = _channel_names(channels) if channels else None
    return SliceGrid(tuple(field.axis for field in fields), shape, ordered, channel_names)


def _require_no_gap(source: str, files: Sequence[str], field: Field) -> None:
    """Refuses a field whose numbers skip one."""
    has_only_numbers = all(map(_NUMBERS.fullmatch, field.values))
    if field.may_skip or not has_only_numbers or (axis_type(field.axis) == "channel" and field.is_wavelength):
        return
    if (gap := find_gap(field.values)) is None:
        return
    before, after = (files[file] for file in field.examples[gap : gap + 2])
    absent = ""
    if all(value.isdecimal() for value in field.values):
        numbers = list(map(int, field.values))
        step = math.gcd(*(number - numbers[0] for number in numbers))
        absent = f", such as {field.label}{numbers[gap] + step:0{len(field.values[gap])}}"
    raise RefusedError(
        f"{source} has a gap between {before} and {after}. Restore what is missing{absent}. To stack the files as "
        f"they are, give a pattern that has {{{field.axis or 'z'}:any}} in place of that number."
    )


def _describe_absent(files: Sequence[str], fields: Sequence[Field], index: Index) -> str:
    """Words for the file that a place lacks: its values, and its name if a neighbour's shows that."""
    words = ", ".join(
        f"{field.axis or field.label or 'number'} {(field.captions or field.texts)[field.examples[at]]}"
        for field, at in zip(fields, index, strict=True)
    )
    for number, file in enumerate(files):
        differing = [(field, at) for field, at in zip(fields, index, strict=True) if field.indices[number] != at]
        if len(differing) == 1 and not differing[0][0].captions:
            field, at = differing[0]
            own = f"({re.escape(field.label)}[-_ =]?){re.escape(field.texts[number])}(?!\\d)"
            if len(found := list(re.finditer(own, file, re.IGNORECASE))) == 1:
                return f"the file for {words} ({file[: found[0].end(1)]}{field.values[at]}{file[found[0].end() :]})"
    return f"the file for {words}"


def _channel_names(field: Field) -> list[str] | None:
    """The names of the channels that a field stands for. Numbers that only count them are no names."""
    if field.captions:
        return [field.captions[file] for file in field.examples]
    return field.values if field.is_wavelength or not field.is_numeric else None
