"""The version of Tilewright that is installed."""

import importlib.metadata


def installed_version() -> str:
    try:
        return importlib.metadata.version("tilewright")
    except importlib.metadata.PackageNotFoundError:  # It runs from a source tree.
        return "unknown"
