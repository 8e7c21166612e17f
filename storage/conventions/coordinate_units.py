"""The units of coordinates and pixel sizes, as OME and the CF conventions spell them."""

import contextlib
import datetime
import math
import re
from typing import NamedTuple

# For each quantity, the size of each unit in metres, degrees, pascals or seconds.
_SIZES = {
    "length": {
        "pm picometer": 1e-12,
        "å angstrom": 1e-10,
        "nm nanometer": 1e-9,
        "um µm μm micron micrometer": 1e-6,
        "mm millimeter": 1e-3,
        "cm centimeter": 1e-2,
        "in inch inche": 0.0254,
        "ft foot feet": 0.3048,
        "m meter": 1.0,
        "km kilometer": 1e3,
    },
    "angle": {"deg degree": 1.0, "rad radian": 180 / math.pi, "microradian": 180e-6 / math.pi},
    "pressure": {
        "pa pascal": 1.0,
        "hpa hectopascal mb mbar millibar": 1e2,
        "kpa": 1e3,
        "dbar decibar": 1e4,
        "bar": 1e5,
    },
    "duration": {
        "ns nanosecond": 1e-9,
        "us µs microsecond": 1e-6,
        "ms millisecond": 1e-3,
        "s sec second": 1.0,
        "min minute": 60.0,
        "h hr hour": 3600.0,
        "d day": 86400.0,
    },
}
_DATE = re.compile(r"(\d{1,4})-(\d\d?)-(\d\d?)(?:[ t]+(\d\d?)(?::(\d\d?)(?::([\d.]+))?)?)?\s*(?:z|utc|[+-]?00?:?0*)?")
_FIRST_GREGORIAN_YEAR = 1583


class Unit(NamedTuple):
    """A unit, as a multiple of its quantity's base unit."""

    quantity: str | None  # None if no unit is stated, or an unknown one.
    size: float = 1.0
    zero: float | None = 0.0  # Of times, the seconds from 1970 to their reference date. None if that is not known.


_UNITS = {
    word: Unit(quantity, size)
    for quantity, sizes in _SIZES.items()
    for words, size in sizes.items()
    for word in words.split()
}


def parse_unit(text: object, calendar: object = None) -> Unit:
    """The unit that a text such as "µm", "degrees_east" or "days since 2000-01-01" stands for."""
    word, since, date = str(text).strip().lower().replace("metre", "meter").partition(" since ")
    word = "degree" if word.startswith("degree") else word
    unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s")) or Unit(None)
    if not since:
        return unit
    if unit.quantity != "duration":  # Months and years have no fixed length.
        return Unit(None, zero=None)
    return Unit("time", unit.size, _seconds_from_1970(date.strip(), str(calendar or "standard").lower()))


def _seconds_from_1970(date: str, calendar: str) -> float | None:
    """The time from 1970 to a date. None unless it is a date of the Gregorian calendar, in universal time."""
    match = _DATE.fullmatch(date)
    if not match:
        return None
    is_gregorian = calendar in ("standard", "gregorian") and int(match[1]) >= _FIRST_GREGORIAN_YEAR
    if is_gregorian or calendar == "proleptic_gregorian":
        with contextlib.suppress(ValueError):
            day = datetime.date(*map(int, match.groups()[:3])) - datetime.date(1970, 1, 1)
            hours, minutes, seconds = (float(part or 0) for part in match.groups()[3:])
            return day.total_seconds() + 3600 * hours + 60 * minutes + seconds
    return None
