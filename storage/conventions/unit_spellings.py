"""The ways in which people and programs spell units of length and time, and OME-XML's symbol for each."""

import re
from typing import Literal, NamedTuple


class SpelledUnit(NamedTuple):
    """A unit that a text stands for."""

    symbol: str  # As in OME-XML, and in the attribute `pixel_size_units`.
    name: str  # As in OME-Zarr.
    axis_type: Literal["space", "time"]


_PREFIXES = {"pico": "p", "nano": "n", "micro": "µ", "milli": "m"}
_LENGTHS = {f"{prefix}meter": f"{symbol}m" for prefix, symbol in (_PREFIXES | {"centi": "c", "deci": "d"}).items()}
_LENGTHS |= {"meter": "m", "kilometer": "km", "angstrom": "Å", "inch": "in", "foot": "ft", "yard": "yd", "mile": "mi"}
_TIMES = {f"{prefix}second": f"{symbol}s" for prefix, symbol in _PREFIXES.items()}
_TIMES |= {"second": "s", "minute": "min", "hour": "h", "day": "d"}
_UNITS = [SpelledUnit(symbol, name, "space") for name, symbol in _LENGTHS.items()]
_UNITS += [SpelledUnit(symbol, name, "time") for name, symbol in _TIMES.items()]
_BY_SYMBOL = {unit.symbol: unit for unit in _UNITS}
_BY_NAME = {unit.name: unit for unit in _UNITS}
_OTHER_SYMBOLS = {"um": "µm", "us": "µs", "A": "Å", "\N{ANGSTROM SIGN}": "Å", '"': "in"}
_OTHER_NAMES = {
    "micron": "micrometer",
    "ångström": "angstrom",
    "inche": "inch",
    "feet": "foot",
    "sec": "second",
    "msec": "millisecond",
    "usec": "microsecond",
    "µsec": "microsecond",
    "nsec": "nanosecond",
    "min": "minute",
    "hr": "hour",
}


def find_unit(text: str) -> SpelledUnit | None:
    """The unit of a symbol or a name, such as um, microns or Micrometre. None if it is not known."""
    text = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), text)  # As ImageJ writes µ and Å.
    text = text.strip().replace("\N{GREEK SMALL LETTER MU}", "µ")
    name = text.lower().replace("metre", "meter").removesuffix("s")
    return _BY_SYMBOL.get(_OTHER_SYMBOLS.get(text, text)) or _BY_NAME.get(_OTHER_NAMES.get(name, name))


def unit_symbol(text: str) -> str:
    """OME-XML's symbol for a unit. One that is not known stays as it is written."""
    unit = find_unit(text)
    return unit.symbol if unit else text
