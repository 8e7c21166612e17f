"""Splits the names of a folder's slices into the numbers and words that differ among them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.storage.formats.slices.grid import Field
from tilewright.storage.formats.slices.numbers import NUMBER, clock_readings, is_consecutive

_SUFFIX = re.compile(r"(\.ome)?\.\w+$", re.IGNORECASE)
# A number takes the hyphen before it, until all the names show whether that is a sign.
_TOKEN = re.compile(rf"(?P<number>-?{NUMBER})|(?P<word>[^\W\d_]+)|.", re.DOTALL)
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
# Dyes and markers whose names end in a number.
_DYE = re.compile(r"(cy|cd|af|cf|alexa|alexa.?fluor|atto|dylight|opal|jf|hoechst)[-_ ]?[\d.]+", re.IGNORECASE)
_WAVELENGTH = re.compile(r"\D*[3-8]\d\d\D*")
_WELL = re.compile(r"(?i:well)?[A-P]\d\d?")
# The numbers of digits in the parts of a date, a time of day, or both, with hyphens between them.
_TIMESTAMP = re.compile(r"(4-2-2|8)(-(2-2-2|6)(-3|-6)?|-2-2|-4|-2)?|4-2|4-3|(?P<time>(2-2-2|6)(-3)?)")
_ISO_TIMESTAMPS = ("4-2-2", "4-2-2-2-2-2")  # Nothing else is written like these.
_MAX_TIMESTAMP_COLUMNS = 13


class _Column(NamedTuple):
    """The text that each name has in one place."""

    kind: str  # It is "number", "word" or "time", or else the separator itself.
    texts: list[str]

    @property
    def varies(self) -> bool:
        return len({text.lower() for text in set(self.texts)}) > 1


def varying_fields(folder: str, files: Sequence[str], remedy: str) -> list[Field]:
    """The parts that differ among the names, in their order there. Refuses names that have no common form."""
    columns = _aligned([_SUFFIX.sub("", file) for file in files])
    columns = _with_whole_words(_with_timestamps(_with_signs_and_points(columns)))
    fields = []
    for place, column in enumerate(columns):
        if not column.varies:
            continue
        if column.kind == "word":
            words = [text.strip("-_. ") for text in column.texts]
            is_well = all(map(_WELL.fullmatch, words))
            if not is_well:
                _require_words(folder, files, words, remedy)
            fields.append(Field(words, axis="well" if is_well else ""))
        else:
            fields.append(Field(column.texts, _label(columns[:place]), "t" if column.kind == "time" else ""))
    return fields


def _aligned(stems: Sequence[str]) -> list[_Column]:
    """The names as columns of numbers, words and separators. A stretch in which their forms differ is one word."""
    # Names that differ only in their digits have their tokens in the same places, so few need to be split.
    templates = [stem.translate(_DIGITS_TO_ZERO) for stem in stems]
    tokens = {template: list(_TOKEN.finditer(template)) for template in dict.fromkeys(templates)}
    forms = {tuple(token.lastgroup or token[0] for token in row) for row in tokens.values()}
    tail = _common_length([form[::-1] for form in forms])
    head = _common_length([form[: len(form) - tail] for form in forms])

    def texts_in(spans: Mapping[str, slice]) -> list[str]:
        return [stem[spans[template]] for stem, template in zip(stems, templates, strict=True)]

    def columns_at(places: range) -> list[_Column]:
        form = next(iter(forms))
        return [
            _Column(form[place], texts_in({template: slice(*row[place].span()) for template, row in tokens.items()}))
            for place in places
        ]

    def between(row: Sequence[re.Match[str]]) -> slice:
        return slice(row[head - 1].end() if head else 0, row[-tail].start() if tail else None)

    before, after = columns_at(range(head)), columns_at(range(-tail, 0))
    if len(forms) == 1:
        return after
    middle = [_Column("word", texts_in({template: between(row) for template, row in tokens.items()}))]
    if before and before[-1].kind == "word":  # As in Cy5 and DAPI, which both begin with letters.
        middle.insert(0, before.pop())
    if after and after[0].kind == "word":
        middle.append(after.pop(0))
    return [*before, _joined("word", middle), *after]


def _common_length(forms: Sequence[tuple[str, ...]]) -> int:
    """How many items at their start all the forms share."""
    differing = (place for place, kinds in enumerate(zip(*forms, strict=False)) if len(set(kinds)) > 1)
    return next(differing, min(map(len, forms)))


def _joined(kind: str, columns: Sequence[_Column]) -> _Column:
    return _Column(kind, ["".join(texts) for texts in zip(*(column.texts for column in columns), strict=True)])


def _with_signs_and_points(columns: Sequence[_Column]) -> list[_Column]:
    """The columns, with hyphens and points split from the numbers where they only separate."""
    result: list[_Column] = []
    for kind, texts in columns:
        if kind == "number":
            follows_text = bool(result) and result[-1].kind in ("number", "word")
            if all(text[0] == "-" for text in texts) and (follows_text or any(text[1] in "-+" for text in texts)):
                result.append(_Column("-", ["-"] * len(texts)))
                texts = [text[1:] for text in texts]
            if _point_separates(texts):
                wholes, points, texts = map(list, zip(*(text.partition(".") for text in texts), strict=True))
                result += [_Column(kind, wholes), _Column(".", points)]
        result.append(_Column(kind, texts))
    return result


def _point_separates(texts: Sequence[str]) -> bool:
    """Whether numbers such as 1.1, 1.2, 2.1 and 2.2 are two counts, rather than decimals."""
    fractions = {text.partition(".")[2] for text in texts}
    if "" in fractions or len(fractions) == 1 or any(text[0] == "-" for text in texts):
        return False
    return is_consecutive(map(int, fractions)) and len(fractions) != 10 ** max(map(len, fractions))


def _with_timestamps(columns: list[_Column]) -> list[_Column]:
    """The columns, with those of each date or time, such as 2024-01-31_12-00-59, made one."""
    result: list[_Column] = []
    start = 0
    while start < len(columns):
        stops = range(min(start + _MAX_TIMESTAMP_COLUMNS, len(columns)), start + 2, -1)
        stop = next((stop for stop in stops if _is_timestamp(columns[start:stop])), None)
        result.append(_joined("time", columns[start:stop]) if stop else columns[start])
        start = stop or start + 1
    return result


def _is_timestamp(columns: Sequence[_Column]) -> bool:
    """Whether these columns are one date or time in several parts, and not several counts."""
    numbers, between = columns[::2], columns[1::2]
    if len(columns) % 2 == 0 or any(column.kind != "number" for column in numbers):
        return False
    if not all(re.fullmatch("[-_.: Thm]", column.texts[0]) and not column.varies for column in between):
        return False
    form = _TIMESTAMP.fullmatch("-".join(str(len(column.texts[0])) for column in numbers))
    lengths = [len(set(column.texts)) for column in numbers if column.varies]
    if not form or not lengths:
        return False
    stamps = sorted(set(_joined("time", columns).texts))
    are_counts = len(stamps) == math.prod(lengths)  # Each part that varies could count something of its own.
    if form[0] not in _ISO_TIMESTAMPS and (are_counts or not numbers[-1].varies):
        return False
    if form["time"] and is_consecutive(round(float(text)) for text in set(numbers[-1].texts)):
        return False
    return bool(clock_readings(stamps))


def _with_whole_words(columns: Sequence[_Column]) -> list[_Column]:
    """The columns, with the letters and the number of a dye or a well, such as Cy5 or B07, made one word."""
    result: list[_Column] = []
    for column in columns:
        if column.kind == "number" and result and result[-1].kind == "word":
            whole = _joined("word", [result[-1], column])
            names = set(whole.texts)
            is_well = result[-1].varies and all(map(_WELL.fullmatch, names))
            is_one_name = result[-1].varies and len(names) == len(set(result[-1].texts)) == len(set(column.texts))
            if is_well or is_one_name or all(map(_DYE.fullmatch, names)):
                result[-1] = whole
                continue
        result.append(column)
    return result


def _label(before: Sequence[_Column]) -> str:
    """The letters that come just before a number, or before one separator."""
    for column in reversed(before[-2:]):
        if column.kind in ("word", "number", "time"):
            return column.texts[0].lower() if column.kind == "word" and not column.varies else ""
    return ""


def _require_words(folder: str, files: Sequence[str], words: Sequence[str], remedy: str) -> None:
    """Refuses a word that is absent from some names, or that has a count in it. Some file is then not of the set."""
    forms = {word: re.sub(r"\d+", "0", word) for word in set(words)}
    counted = Counter(form for word, form in forms.items() if not (_DYE.fullmatch(word) or _WAVELENGTH.fullmatch(word)))
    if "" not in forms and max(counted.values(), default=0) < 2:
        return
    usual_form = Counter(forms[word] for word in words).most_common(1)[0][0]
    usual = next(file for file, word in zip(files, words, strict=True) if forms[word] == usual_form)
    odd = next((file for file, word in zip(files, words, strict=True) if forms[word] != usual_form), files[-1])
    raise RefusedError(
        f"In {folder}, the name of {odd} has another form than that of {usual}, so its place is not known. "
        f"Move away the files that do not belong, or {remedy}."
    )
