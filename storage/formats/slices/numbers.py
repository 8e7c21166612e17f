"""The numbers in the names of slices: their order, and whether a run of them has a gap."""

import contextlib
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal

NUMBER = r"[-+]?\d+(?:\.\d+)?"
_NUMBER = re.compile(NUMBER)
_DIGITS = re.compile(r"(\d+)")
DATE_DIGITS = 8  # A shorter number that could be a date or a time is as likely to be a count.
# What a number of so many digits may be, besides a count.
_CLOCK_FORMATS = {
    6: ("%H%M%S", "%Y%m", "%y%m%d"),
    7: ("%Y%j",),
    8: ("%Y%m%d",),
    9: ("%H%M%S%f",),
    10: ("%Y%m%d%H",),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S"),
    14: ("%Y%m%d%H%M%S",),
    17: ("%Y%m%d%H%M%S%f",),
    20: ("%Y%m%d%H%M%S%f",),
}
_YEARS = range(1900, 2200)
_EVEN_RATIO = 1.5  # Steps are even if the longest is less than this many times the shortest.
_JITTER = 0.15  # The share of a step by which a time or a coordinate may be off.
_SPARSEST_COUNT = 3  # A count has at least one in so many of its numbers.


def natural_key(text: str) -> tuple[list[str | int], str]:
    """The key that sorts names by their runs of digits, so that 2 comes before 10."""
    parts = _DIGITS.split(text)  # Text and digits alternate.
    return [int(part) if i % 2 else part.lower() for i, part in enumerate(parts)], text


def is_number(text: str) -> bool:
    """Whether a text is one number, with or without a sign and decimals."""
    return text.isdecimal() or bool(_NUMBER.fullmatch(text))


def is_consecutive(numbers: Iterable[int]) -> bool:
    """Whether no whole number is absent between the least and the greatest of these."""
    distinct = set(numbers)
    return max(distinct) - min(distinct) == len(distinct) - 1


def clock_readings(texts: Sequence[str]) -> list[list[float]]:
    """Each way of reading all these texts as dates or times of day, in seconds. Only their digits count."""
    digits = [text if text.isdecimal() else re.sub(r"\D", "", text) for text in texts]
    if len(set(map(len, digits))) != 1 or int(max(digits) or 0) < 100:  # 000001 is a count, not a second past midnight.
        return []
    readings = []
    for form in _CLOCK_FORMATS.get(len(digits[0]), ()):
        with contextlib.suppress(ValueError):
            times = [datetime.strptime(each, form) for each in digits]
            if all(time.year in _YEARS for time in times):
                readings.append([(time - times[0]).total_seconds() for time in times])
    return readings


def is_even(texts: Sequence[str]) -> bool:
    """Whether distinct, sorted numbers have about the same step throughout."""
    steps = _steps([Decimal(text) for text in texts])
    return not steps or max(steps) < _EVEN_RATIO * min(steps)


def is_count(texts: Sequence[str]) -> bool:
    """Whether distinct, sorted numbers count something, in steps of any size, rather than measure it."""
    if not all(text.isdecimal() for text in texts):
        return False
    numbers = list(map(int, texts))
    step = math.gcd(*(number - numbers[0] for number in numbers)) or 1
    return (numbers[-1] - numbers[0]) // step < _SPARSEST_COUNT * len(numbers)


def find_gap(texts: Sequence[str]) -> int | None:
    """The position of the first of these distinct, sorted numbers or times after which one is absent.

    Irregular times and coordinates have no gap. A number that may be a time, as 120059 may, is taken for one.
    """
    are_numbers = all(map(is_number, texts))
    if are_numbers and is_even(texts):
        return None
    may_count = len(texts[0]) < DATE_DIGITS and is_count(texts)
    gaps = [_first_long_step(_steps(seconds), is_regular=may_count) for seconds in clock_readings(texts)]
    if gaps:
        return None if None in gaps else gaps[0]
    return _first_long_step(_steps(list(map(Decimal, texts))), is_regular=is_count(texts)) if are_numbers else None


def _steps(values: Sequence[Decimal | float]) -> list[float]:
    return [float(Decimal(after) - Decimal(before)) for before, after in itertools.pairwise(values)]


def _first_long_step(steps: list[float], *, is_regular: bool) -> int | None:
    """The first step that skips something. Unless the steps are known to be regular, they must show it.

    They do if most have one length, and the rest are multiples of that.
    """
    limit = _EVEN_RATIO * min(steps, default=0)
    short = [step for step in steps if step < limit]
    if not short:
        return None
    if not is_regular:
        unit = statistics.median(short)
        if 2 * len(short) <= len(steps) or any(abs(step / unit - round(step / unit)) > _JITTER for step in steps):
            return None
    return next((position for position, step in enumerate(steps) if step >= limit), None)
