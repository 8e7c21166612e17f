"""Compares the regions of two jobs. A job whose region holds a stored job's continues that one.

An identity has a `region` if its job was begun with --region or --mask. That is a box of the result as `Box` prints it,
or None for all of it.
"""

import re

from tilewright.storage.arrays.documents import Document

REGION = "region"


def widens(was: Document, now: Document) -> bool:
    """Whether one identity has a larger region than another, which holds all of that one."""
    if not was.get(REGION) or REGION not in now or was[REGION] == now[REGION]:
        return False
    if now[REGION] is None:
        return True
    old, new = _spans(was[REGION]), _spans(now[REGION])
    return len(old) == len(new) and all(c <= a and b <= d for (a, b), (c, d) in zip(old, new, strict=True))


def with_region_of(identity: Document, wanted: Document) -> Document:
    """An identity with the region of another, if that widens it."""
    return identity | {REGION: wanted[REGION]} if widens(identity, wanted) else identity


def _spans(region: str) -> list[tuple[int, int]]:
    return [(int(start), int(stop)) for start, stop in re.findall(r"(\d+):(\d+)", region)]
