"""Units of length and time: from the symbols of OME-XML, which readers state, to the names of OME-Zarr."""

from typing import NamedTuple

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

# The length of each of OME-Zarr's units of space.
METRES_PER_UNIT: dict[str | None, float] = {
    **{f"{prefix}meter": float(f"1e{power}") for prefix, (_, power) in _PREFIXES.items()},
    "angstrom": 1e-10,
    "inch": 0.0254,
    "foot": 0.3048,
    "yard": 0.9144,
    "mile": 1609.344,
    "parsec": 3.0856775814913673e16,
}


class Unit(NamedTuple):
    """A multiple of one of OME-Zarr's units."""

    name: str
    multiple: float = 1.0


_UNITS = {
    **{f"{symbol}m": Unit(f"{prefix}meter") for prefix, (symbol, _) in _PREFIXES.items()},
    **{f"{symbol}s": Unit(f"{prefix}second") for prefix, (symbol, _) in _PREFIXES.items()},
    "Å": Unit("angstrom"),
    "in": Unit("inch"),
    "ft": Unit("foot"),
    "yd": Unit("yard"),
    "mi": Unit("mile"),
    "pc": Unit("parsec"),
    "min": Unit("minute"),
    "h": Unit("hour"),
    "d": Unit("day"),
    # OME-Zarr has no name for these.
    "dam": Unit("meter", 10),
    "das": Unit("second", 10),
    "thou": Unit("inch", 1 / 1000),
    "pt": Unit("inch", 1 / 72),
    "li": Unit("inch", 1 / 12),
    "ua": Unit("meter", 149_597_870_700),
    "ly": Unit("meter", 9_460_730_472_580_800),
}
# Other spellings, which attributes written by hand have.
_UNITS |= {unit.name: Unit(unit.name) for unit in _UNITS.values()}
_UNITS |= {f"{micro}{base}": _UNITS[f"µ{base}"] for micro in "u\N{GREEK SMALL LETTER MU}" for base in "ms"}
_UNITS |= {"micron": _UNITS["µm"], "\N{ANGSTROM SIGN}": _UNITS["Å"]}


def ome_zarr_unit(symbol: object) -> Unit | None:
    """The unit that a symbol stands for. None if it is no physical unit, such as "pixel", or is unknown."""
    return _UNITS.get(symbol) if isinstance(symbol, str) else None
