"""Finds the C libraries that setup.py builds."""

import ctypes
import functools
import importlib.util
from typing import Any


@functools.cache
def load(name: str) -> Any:
    """None if Tilewright was installed without a C compiler."""
    spec = importlib.util.find_spec(f"tilewright.{name}")
    return spec and ctypes.CDLL(spec.origin)
