"""Makes a path absolute, so that it names the same place on another machine."""

import os
import re
from pathlib import Path

from tilewright.core.errors import RefusedError
from tilewright.storage.locations import Location, location_of


def absolute_location(location: Location) -> str:
    """A path made absolute, or a URL as it is.

    Links are left for the cluster to follow, since this machine's may differ.
    """
    location = location_of(location)
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not text:
        raise RefusedError(f"Expected the path of a Zarr array, but got {location!r}.")
    # pathlib turns "s3://" into "s3:/". Such a URL is passed on too, for the cluster to refuse.
    is_url = "://" in text or re.match(r"(s3|gs|az|https?):/", text)
    return text if is_url else str(Path(os.path.expanduser(text)).absolute())
