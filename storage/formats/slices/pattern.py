"""A pattern such as img_t{t}_z{z}_{c}.tif, which selects slices and names the axes that their names count."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.array_file import format_listing
from tilewright.storage.formats.slices.grid import Field, SliceGrid, arrange
from tilewright.storage.formats.slices.numbers import NUMBER, is_number, natural_key
from tilewright.storage.formats.tiff.reader import TiffImage

_FIELD = re.compile(r"\{([A-Za-z]\w*)(?::([^{}/]*))?\}", re.ASCII)
_COUNTED_AXES = ("t", "z")  # Their fields match only a number, or a date or a time in several parts.
_COUNT = rf"(?:{NUMBER}|\d+(?:[-_.:T ]\d+){{2,6}}?)(?!\d)"


def split_pattern(path: str) -> tuple[str, str]:
    """The folder in which a pattern begins, and the pattern. That is empty if the path has none.

    Braces in the name of something that exists are only braces.
    """
    if path.lower().endswith(TiffImage.suffixes):
        for field in _FIELD.finditer(path):
            start = path.rfind("/", 0, field.start()) + 1
            through_part = path[: field.end()] + path[field.end() :].partition("/")[0]
            if not os.path.lexists(os.path.expanduser(through_part)):
                return path[: max(start - 1, 1)] if start else ".", path[start:]
    return path, ""


def without_fields(pattern: str) -> str:
    """A name for what a pattern matches: img_t_z.tif for img_t{t}_z{z}_{c}.tif."""
    stem, suffix = os.path.splitext(_FIELD.sub("", pattern).replace("*", "").replace("/", "_"))
    return (re.sub("_+", "_", stem).strip("-_. ") or "slices") + suffix


@dataclass(frozen=True)
class SlicePattern:
    """A pattern of the paths of slices within a folder. `{axis}` is an axis, and `*` any text.

    `{t}` and `{z}` match a number, a date or a time, and other axes any text. `{z:03d}` matches exactly three digits.
    `{z:any}` matches any text and allows gaps, so '{z:any}.tif' stacks a whole folder, a2 before a10.
    """

    folder: str
    text: str

    def __str__(self) -> str:
        return os.path.join(self.folder, self.text)

    def matches(self, path: str) -> bool:
        """Whether the file at an absolute path is one of the slices, or would be."""
        prefix = os.path.join(self.folder, "")
        return path.startswith(prefix) and bool(_compiled(self.text).fullmatch(path.removeprefix(prefix)))

    def files(self) -> list[str]:
        """The matching paths within the folder, in natural order. Hidden files never match."""
        parts = self.text.split("/")
        paths = [""]
        for depth in range(1, len(parts) + 1):
            expression = _compiled("/".join(parts[:depth]))
            found = []
            for path in paths:
                with contextlib.suppress(NotADirectoryError, FileNotFoundError):
                    names = os.listdir(os.path.join(self.folder, path))
                    found += [os.path.join(path, name) for name in names if name[0] != "."]
            paths = list(filter(expression.fullmatch, found))
        return sorted(paths, key=natural_key)

    def grid(self, files: list[str]) -> SliceGrid:
        """The grid of the matching files, with the axes in the pattern's order."""
        for axis, form in _FIELD.findall(self.text):
            if axis == "name":
                raise RefusedError(
                    f"{{name}} belongs in an output, not in {self}. For many sources write * there, "
                    "and for an axis of one source its name, such as {c}."
                )
            if not re.fullmatch(r"any|\d*d|", form):
                raise RefusedError(f"{self} has {{{axis}:{form}}}. Write {{{axis}}} or {{{axis}:any}}.")
        if not files:
            names = sorted(os.listdir(self.folder), key=natural_key)
            raise RefusedError(f"Nothing matches {self}. Its folder has {format_listing(names) or 'nothing'}.")
        expression = _compiled(self.text)
        matches = [match for file in files if (match := expression.fullmatch(file))]
        may_skip = {axis for axis, form in _FIELD.findall(self.text) if form == "any"}
        fields = [
            Field([match[axis] for match in matches], axis=axis, may_skip=axis in may_skip)
            for axis in expression.groupindex
        ]
        for field in fields:
            self._require_one_form(field, files)
        return arrange(str(self), files, fields, "change the pattern")

    def _require_one_form(self, field: Field, files: list[str]) -> None:
        """Refuses a count that is a number in some names, and more than that in others."""
        is_count = field.axis in _COUNTED_AXES and not field.may_skip
        if is_count and not field.is_numeric and any(map(is_number, field.values)):
            odd = next(file for file, text in zip(files, field.texts, strict=True) if not is_number(text))
            raise RefusedError(f"{self} matches {odd}, whose {field.axis} is no number. Move that file away.")


@functools.lru_cache(64)
def _compiled(pattern: str) -> re.Pattern[str]:
    """The regular expression for a pattern, with a group for each axis. An axis that recurs must repeat its value."""
    expression, seen = "", set()
    pieces = _FIELD.split(pattern)  # Text, an axis and its form take turns.
    for text, axis, form in zip(pieces[::3], [*pieces[1::3], None], [*pieces[2::3], None], strict=True):
        expression += "[^/]*?".join(map(re.escape, re.split(r"\*+", text)))
        if axis in seen:
            expression += f"(?P={axis})"
        elif axis:
            seen.add(axis)
            if form and form != "any":  # As Python would format it, so {z:03d} has three digits and {z:d} any number.
                value = rf"\d{{{int(form[:-1])}}}" if form[:-1].isdecimal() else r"\d+"
            else:
                value = _COUNT if axis in _COUNTED_AXES and not form else r"[^/]+?(?!(?<=\d)\d)"
            expression += f"(?P<{axis}>{value})"
    return re.compile(expression)
