"""Units of pixel sizes and coordinates, as OME-XML, OME-Zarr, the CF conventions and people spell them."""

import contextlib
import datetime
import math
import re
from typing import NamedTuple


class PhysicalUnit(NamedTuple):
    """A unit, as a multiple of its quantity's base unit: the metre, the second, the degree or the pascal."""

    quantity: str | None  # It is length, duration, time (since a date), angle or pressure. None if it is not known.
    size: float = 1.0
    symbol: str = ""  # As in OME-XML, and in the attribute `pixel_size_units`.
    ome_name: str = ""  # The unit that OME-Zarr states it in. Only lengths and durations have one.
    ome_multiple: float = 1.0  # How many of those it is.
    zero: float | None = 0.0  # Of times, the seconds from 1970 to their reference date. None if that is not known.


# The symbol and the power of ten of each prefix that OME-Zarr has.
_PREFIXES = {
    "yotta": ("Y", 24),
    "zetta": ("Z", 21),
    "exa": ("E", 18),
    "peta": ("P", 15),
    "tera": ("T", 12),
    "giga": ("G", 9),
    "mega": ("M", 6),
    "kilo": ("k", 3),
    "hecto": ("h", 2),
    "": ("", 0),
    "deci": ("d", -1),
    "centi": ("c", -2),
    "milli": ("m", -3),
    "micro": ("µ", -6),
    "nano": ("n", -9),
    "pico": ("p", -12),
    "femto": ("f", -15),
    "atto": ("a", -18),
    "zepto": ("z", -21),
    "yocto": ("y", -24),
}

_OME_ZARR_UNITS = {
    unit.ome_name: unit
    for unit in (
        *(
            PhysicalUnit(quantity, float(f"1e{power}"), symbol + base[0], prefix + base)
            for quantity, base in (("length", "meter"), ("duration", "second"))
            for prefix, (symbol, power) in _PREFIXES.items()
        ),
        PhysicalUnit("length", 1e-10, "Å", "angstrom"),
        PhysicalUnit("length", 0.0254, "in", "inch"),
        PhysicalUnit("length", 0.3048, "ft", "foot"),
        PhysicalUnit("length", 0.9144, "yd", "yard"),
        PhysicalUnit("length", 1609.344, "mi", "mile"),
        PhysicalUnit("length", 3.0856775814913673e16, "pc", "parsec"),
        PhysicalUnit("duration", 60.0, "min", "minute"),
        PhysicalUnit("duration", 3600.0, "h", "hour"),
        PhysicalUnit("duration", 86400.0, "d", "day"),
    )
}


def _multiple(symbol: str, multiple: float, ome_name: str) -> PhysicalUnit:
    """A unit of OME-XML that OME-Zarr lacks."""
    unit = _OME_ZARR_UNITS[ome_name]
    return unit._replace(size=unit.size * multiple, symbol=symbol, ome_multiple=multiple)


_BY_SYMBOL = {
    unit.symbol: unit
    for unit in (
        *_OME_ZARR_UNITS.values(),
        _multiple("dam", 10, "meter"),
        _multiple("das", 10, "second"),
        _multiple("thou", 1 / 1000, "inch"),
        _multiple("pt", 1 / 72, "inch"),
        _multiple("li", 1 / 12, "inch"),
        _multiple("ua", 149_597_870_700, "meter"),
        _multiple("ly", 9_460_730_472_580_800, "meter"),
        PhysicalUnit("angle", 1.0, "deg"),
        PhysicalUnit("angle", 180 / math.pi, "rad"),
        PhysicalUnit("angle", 180e-6 / math.pi, "µrad"),
        PhysicalUnit("pressure", 1.0, "Pa"),
        PhysicalUnit("pressure", 1e2, "hPa"),
        PhysicalUnit("pressure", 1e3, "kPa"),
        PhysicalUnit("pressure", 1e4, "dbar"),
        PhysicalUnit("pressure", 1e5, "bar"),
    )
}
# The other spellings of each symbol, in lower case and in the singular.
_OTHER_SPELLINGS = {
    "µm": "um micron",
    "Å": "å ångström",
    "in": 'inche "',
    "ft": "feet",
    "s": "sec",
    "ms": "msec",
    "µs": "us usec µsec",
    "ns": "nsec",
    "h": "hr",
    "deg": "degree",
    "rad": "radian",
    "µrad": "microradian",
    "Pa": "pa pascal",
    "hPa": "hpa hectopascal mb mbar millibar",
    "kPa": "kpa",
    "dbar": "decibar",
}
_BY_SPELLING = (
    _BY_SYMBOL
    | _OME_ZARR_UNITS
    | {word: _BY_SYMBOL[symbol] for symbol, words in _OTHER_SPELLINGS.items() for word in words.split()}
    | {"A": _BY_SYMBOL["Å"]}
)
_DATE = re.compile(r"(\d{1,4})-(\d\d?)-(\d\d?)(?:[ t]+(\d\d?)(?::(\d\d?)(?::([\d.]+))?)?)?\s*(?:z|utc|[+-]?00?:?0*)?")
_FIRST_GREGORIAN_YEAR = 1583


def find_unit(text: object) -> PhysicalUnit | None:
    """The unit of a symbol or a name, such as um, microns or Micrometre. None if it is not known, or is "pixel".

    Case counts only where it tells two symbols apart, as for Mm and mm.
    """
    if not isinstance(text, str):
        return None
    exact = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), text)  # As ImageJ writes µ and Å.
    exact = exact.strip().replace("\N{GREEK SMALL LETTER MU}", "µ")
    word = exact.lower().replace("metre", "meter")
    return _BY_SPELLING.get(exact) or _BY_SPELLING.get(word) or _BY_SPELLING.get(word.removesuffix("s"))


def ome_unit(text: object) -> PhysicalUnit | None:
    """The unit of length or duration that a text stands for, if any. An image's axes can have no other."""
    unit = find_unit(text)
    return unit if unit and unit.ome_name else None


def unit_symbol(text: str) -> str:
    """OME-XML's symbol for a unit of length or duration. Any other text stays as it is written."""
    unit = ome_unit(text)
    return unit.symbol if unit else text


def parse_unit(text: object, calendar: object = None) -> PhysicalUnit:
    """The unit of a coordinate, such as "µm", "degrees_east" or "days since 2000-01-01"."""
    word, *date = re.split(" since ", str(text).strip(), maxsplit=1, flags=re.IGNORECASE)
    unit = find_unit("degree" if word.lower().startswith("degree") else word) or PhysicalUnit(None)
    if not date:
        return unit
    if unit.quantity != "duration":  # Months and years have no fixed length.
        return PhysicalUnit(None, zero=None)
    zero = _seconds_from_1970(date[0].strip().lower(), str(calendar or "standard").lower())
    return PhysicalUnit("time", unit.size, zero=zero)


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
