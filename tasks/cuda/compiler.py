"""Compiles the CUDA sources beside this file. CuPy keeps the results on disk."""

import functools
import re
from importlib.resources import files
from typing import Any

import cupy as cp

# The unsigned C type of each size in bytes.
UNSIGNED_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}


@functools.cache
def load_kernel(file: str, name: str, prelude: str = "") -> Any:
    """The kernel of this name in a .cu file. `prelude` is put before the source, to define its types and constants."""
    return cp.RawKernel(f"{prelude}\n{_source(file)}", name, options=("--std=c++17",))


def _source(file: str) -> str:
    """A file's text with its headers in place. CuPy's cache would not notice a change in one that NVRTC opened."""
    text = files("tilewright.tasks.cuda").joinpath(file).read_text()
    return re.sub(r'(?m)^#include "(.+)"$', lambda include: _source(include[1]), text)


def count_blocks(count: int, size: int) -> int:
    """How many blocks of `size` it takes to cover `count` items."""
    return -(-count // size)
