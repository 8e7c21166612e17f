"""Compares the regions of two jobs. A job whose region holds a stored job's continues that one.

An identity has a `region` if its job was begun with --region or --mask. That is a box of the result as `Box` prints it,
or None for all of it.
"""

import re

from tilewright.core.grid import Box
from tilewright.storage.arrays.documents import Document

REGION = "region"


def region_of(identity: Document) -> Box | None:
    """The box that a job's --region selects of its result, if it has one."""
    spans = re.findall(r"(\d+):(\d+)", identity.get(REGION) or "")
    return Box(tuple(int(start) for start, _ in spans), tuple(int(stop) for _, stop in spans)) if spans else None


def widens(was: Document, now: Document) -> bool:
    """Whether one identity has a larger region than another, which holds all of that one."""
    old, new = region_of(was), region_of(now)
    if old is None or REGION not in now or old == new:
        return False
    return new is None or (len(old.shape) == len(new.shape) and new.overlap(old) == old)


def with_region_of(identity: Document, wanted: Document) -> Document:
    """An identity with the region of another, if that widens it."""
    return identity | {REGION: wanted[REGION]} if widens(identity, wanted) else identity
