"""The names by which people and programs call the axes of space."""

import re
from collections.abc import Sequence
from typing import Literal

Direction = Literal["z", "y", "x"]

# A letter, as in x, nx, dim_x, xc, xt_ocean, grid_xt, xgrid_0, x_2 and XDim:MOD_Grid. But tile_x counts tiles.
_LETTER = re.compile(
    r"(?:n|dim_?|axis_?|grid_|projection_)?([zyx])"
    r"(?:[cfghqtuv]|s|_?(?:dim|axis|grid|index|coords?|coordinate|pixels?|px|[nuµmk]?m|[tuv]|grid_[tuvw]))?"
    r"(?:_ocean)?(?:_?\d+)?(?::.*)?"
)
_LATITUDE = re.compile(r"(?:.*_)?[nrx]?lat(?:itude)?s?\d*(?:_.*)?")
_LONGITUDE = re.compile(r"(?:.*_)?[nrx]?lon(?:gitude)?s?\d*(?:_.*)?|long")
_WORDS: dict[Direction, re.Pattern[str]] = {
    "z": re.compile(r"(?:z_?)?(?:plane|slice)s?|pln"),
    "y": re.compile(r"northings?|south_north(?:_stag)?|eta_(?:rho|u|v|psi)"),
    "x": re.compile(r"eastings?|west_east(?:_stag)?|xi_(?:rho|u|v|psi)"),
}
# Names that have other uses: a plate has rows and columns of images, and an atmosphere has heights.
_AMBIGUOUS_SETS: tuple[dict[str, Direction], ...] = (
    {"row": "y", "rows": "y", "col": "x", "cols": "x", "column": "x", "columns": "x"},
    {"k": "z", "j": "y", "i": "x", "nk": "z", "nj": "y", "ni": "x"},
    {"depth": "z", "height": "y", "width": "x"},
)
_PLACEHOLDER = re.compile(r"(?:phony_|fake|_?zdim_|_?anonymous_)?(?:dim(?:ension)?|axis|d)?_?\d*")


def is_placeholder(name: str | None) -> bool:
    """Whether an axis has no name, or one that says nothing, such as dim_0 or phony_dim_1."""
    return not name or bool(_PLACEHOLDER.fullmatch(str(name).lower()))


def is_latitude(name: str | None) -> bool:
    """Whether a name is a spelling of latitude, such as lat, rlat or nav_lat."""
    return bool(_LATITUDE.fullmatch(str(name).lower()))


def is_longitude(name: str | None) -> bool:
    """Whether a name is a spelling of longitude."""
    return bool(_LONGITUDE.fullmatch(str(name).lower()))


def direction_of(name: str | None) -> Direction | None:
    """The direction in space that a name stands for, whatever the array's other axes are."""
    word = str(name).lower()
    if is_latitude(word) or is_longitude(word):
        return "y" if is_latitude(word) else "x"
    letter = _LETTER.fullmatch(word)
    for direction, pattern in _WORDS.items():
        if (letter and letter[1] == direction) or pattern.fullmatch(word):
            return direction
    return None


def with_ambiguous_names(names: Sequence[str | None], known: Sequence[Direction | None]) -> list[Direction | None]:
    """The `known` direction of each axis. If that lacks y or x, names such as row and col may supply them."""
    for meanings in ({}, *_AMBIGUOUS_SETS):
        found = [direction or meanings.get(str(name).lower()) for name, direction in zip(names, known, strict=True)]
        if "y" in found and "x" in found:
            return found
    return list(known)
