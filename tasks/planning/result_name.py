"""Checks the name that --name gives a result."""

import json
import re

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.metadata import XARRAY_NAMES, Metadata
from tilewright.storage.conventions.datasets.dataset import GDAL_SIDECAR
from tilewright.storage.conventions.group_contents import GroupContents
from tilewright.storage.stores.store import METADATA_FILES

# What is safe as a folder, as part of a URL and as a Zarr node, whose name may not begin with two underscores.
_VALID_NAME = re.compile(r"(?!__)\w([\w .+-]*[\w+-])?")
_MAX_NAME_BYTES = 200


def parse_name(name: object) -> str | None:
    """The value of --name. Refuses one that cannot be the name of a Zarr array."""
    if name is None:
        return None
    if not isinstance(name, str) or not _VALID_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise RefusedError(
            f"--name cannot be {name!r}. Use up to {_MAX_NAME_BYTES} letters, digits and underscores, such as "
            "sst_smooth. It may have spaces, dots, + and - within it."
        )
    if name in (*METADATA_FILES, GDAL_SIDECAR):
        raise RefusedError(f"--name cannot be {name}, which is the name of a group's own file. Choose another.")
    return name


def require_free_name(name: str, result: Metadata, contents: GroupContents) -> None:
    """Refuses a name that one of the result's dimensions or coordinates has."""
    dimensions = {*(result.names or ())}
    for path, data in contents.documents.items():
        if path.endswith(("/zarr.json", "/.zattrs")):
            document = json.loads(data)
            dimensions.update(document.get("dimension_names") or document.get(XARRAY_NAMES) or ())
    if name in dimensions or any(path.startswith(f"{name}/") for path in contents.documents):
        raise RefusedError(
            f"--name cannot be {name}, which is a dimension or a coordinate of the result. Choose another."
        )
