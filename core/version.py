"""The version of Tilewright that is installed."""

import importlib.metadata


def installed_version() -> str:
    """The version in the package's metadata, or "unknown" if it has none."""
    try:
        return importlib.metadata.version("tilewright")
    except importlib.metadata.PackageNotFoundError:  # It runs from a source tree.
        return "unknown"
