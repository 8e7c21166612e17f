"""Spells a path or URL for another machine."""

import os
import re
from pathlib import Path

from tilewright.core.errors import RefusedError
from tilewright.storage.locations import Location, location_of


def absolute(location: Location) -> str:
    """As the cluster should read it. Links are left for the cluster to follow, since this machine's may differ."""
    location = location_of(location)
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise RefusedError(f"Expected the path of a Zarr array, but got {location!r}.")
    is_url = "://" in text or re.match(r"(s3|gs|az|https?):/", text)  # Or one that pathlib has spoilt, to be refused.
    return text if is_url else str(Path(os.path.expanduser(text)).absolute())
