"""Which outputs are OME-Zarr images by their name, and the order of axes that an image must have.

A source that is already a valid image keeps its own order. `label` numbers objects before the axes are reordered.
"""

import re
from collections.abc import Sequence

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.storage.arrays.regrid import Regrid
from tilewright.storage.conventions.axes import OTHER
from tilewright.storage.stores.store import Store

# An image's axes form three groups, with a letter each: t for time, c for channels or any other type, s for space.
_GROUP_LETTERS = {"time": "t", "space": "s"}
_GROUP_SIZES = {"t": 1, "c": 1, "s": 3}  # The most axes in each, in the order of the groups.
_VALID_ORDER = re.compile("t?c?sss?")
_SPACE_ORDER = ("z", "y", "x")


def has_image_name(output: Store) -> bool:
    """Whether an output's name says that it is an OME-Zarr image."""
    return output.split()[1].lower().endswith(".ome.zarr")


def is_image_order(types: Sequence[str]) -> bool:
    """Whether an image may have axes of these types, in this order."""
    return bool(_VALID_ORDER.fullmatch("".join(map(_group_of, types))))


def image_order(
    names: Sequence[str],
    types: Sequence[str],
    shape: Shape,
    *,
    sort_space: bool,
    space_order: Sequence[str] = _SPACE_ORDER,
) -> Regrid:
    """The regrid that puts axes in an image's order. Refuses axes that no image can have.

    Where there are too many of a kind, some of length 1 are dropped. With `sort_space`, axes of space that are all
    named in `space_order` are put in that order.

    So y x c becomes c y x, and z c y x becomes c z y x. One axis of another kind may stand where channels would, as in
    t position y x. Several positions with several channels, both c and rgb, or fewer than two axes of space fit no
    image.
    """
    order = []
    for letter, most in _GROUP_SIZES.items():
        group = [axis for axis, kind in enumerate(types) if _group_of(kind) == letter]
        # The first to go are those that mean least to a viewer.
        spare = [axis for axis in group if shape[axis] == 1]
        spare.sort(key=lambda axis: (types[axis] == "channel", names[axis].lower() in ("t", "c", *_SPACE_ORDER)))
        dropped = spare[: max(len(group) - most, 0)]
        group = [axis for axis in group if axis not in dropped]
        if letter == "s" and sort_space and all(names[axis].lower() in space_order for axis in group):
            group.sort(key=lambda axis: space_order.index(names[axis].lower()))
        order += group
    if not is_image_order([types[axis] for axis in order]):
        problem = "has two or three of space, at most one of time, and at most one of channels or any other kind"
    elif len({names[axis] for axis in order}) < len(order):
        problem = "has another name for each"
    else:
        return Regrid.permuting(len(shape), order)
    axes = ", ".join(f"{name} ({kind}, {length})" for name, kind, length in zip(names, types, shape, strict=True))
    others = [name for name, kind, length in zip(names, types, shape, strict=True) if kind == OTHER and length > 1]
    regions = ",".join(f"{name}=0:1" for name in others)
    raise RefusedError(
        f"The result's axes would be {axes}, but an OME-Zarr image {problem}. Write a plain array instead: "
        "leave out --pyramid, name the output .zarr and not .ome.zarr, and for a source that is an image give the "
        "path of its full resolution."
        + (
            f" `tilewright export OUTPUT part.ome.tif --region {regions}` then makes an image of one part."
            if others
            else ""
        )
    )


def _group_of(kind: str) -> str:
    return _GROUP_LETTERS.get(kind, "c")
