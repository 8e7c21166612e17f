"""Finds the C libraries that setup.py builds."""

import ctypes
import functools
import importlib.util
from typing import Any


@functools.cache
def load(name: str) -> Any:
    """Loads a C library by its module name within the package."""
    spec = importlib.util.find_spec(f"tilewright.{name}")
    if spec is None:
        raise ImportError(f"Tilewright's C library {name} is not built. Install Tilewright with pip, which builds it.")
    return ctypes.CDLL(spec.origin)
