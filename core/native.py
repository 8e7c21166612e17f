"""Finds the C libraries that setup.py builds."""

import ctypes
import functools
import importlib.util
from typing import Any


@functools.cache
def load(name: str) -> Any:
    """Loads a C library by its module name within the package.

    Returns None if Tilewright was installed without a C compiler.
    """
    spec = importlib.util.find_spec(f"tilewright.{name}")
    return None if spec is None else ctypes.CDLL(spec.origin)
