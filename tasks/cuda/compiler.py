"""Compiles the CUDA sources beside this file. CuPy keeps the results on disk."""

import functools
from importlib.resources import files
from typing import Any

import cupy as cp

# The unsigned C type of each size in bytes.
UNSIGNED_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}


@functools.cache
def load_kernel(file: str, name: str, prelude: str = "") -> Any:
    """The kernel of this name in a .cu file. `prelude` is put before the source, to define its types and constants."""
    source = files("tilewright.tasks.cuda").joinpath(file).read_text()
    return cp.RawKernel(f"{prelude}\n{source}", name, options=("--std=c++17",))


def count_blocks(count: int, size: int) -> int:
    """How many blocks of `size` it takes to cover `count` items."""
    return -(-count // size)
