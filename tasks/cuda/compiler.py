"""Compiles the CUDA sources beside this file. CuPy keeps the results on disk."""

import functools
import re
from importlib.resources import files
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import ArrayLike, NDArray

# The unsigned C type of each size in bytes.
UNSIGNED_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
# The definition of Element for kernels that only move and compare values, by their size in bytes.
ELEMENT_TYPES = {
    **{size: f"typedef {name} Element;" for size, name in UNSIGNED_TYPES.items()},
    16: "struct alignas(16) Element { long long a, b; };\n"
    "__device__ bool operator!=(Element x, Element y) { return x.a != y.a || x.b != y.b; }",
}


@functools.cache
def load_kernel(file: str, name: str, prelude: str = "") -> Any:
    """The kernel of this name in a .cu file. `prelude` is put before the source, to define its types and constants."""
    return cp.RawKernel(f"{prelude}\n{_source(file)}", name, options=("--std=c++17",))


def _source(file: str) -> str:
    """A file's text with its headers in place. CuPy's cache would not notice a change in one that NVRTC opened."""
    text = files("tilewright.tasks.cuda").joinpath(file).read_text()
    return re.sub(r'(?m)^#include "(.+)"$', lambda include: _source(include[1]), text)


def by_value(words: ArrayLike) -> NDArray[np.void]:
    """A kernel's argument that is a struct of these 64-bit integers. Unlike a table, it needs no upload."""
    packed = np.array(words, np.int64)
    return packed.view(f"V{packed.nbytes}")


def count_blocks(count: int, size: int) -> int:
    """How many blocks of `size` it takes to cover `count` items."""
    return -(-count // size)
