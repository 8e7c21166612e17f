"""The kernel that pads tiles, against NumPy's indexing."""

import numpy as np
import pytest

from tilewright.tasks.compute.arrays import take_along_axes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", ["bool", "uint16", "float32", "int64", "complex128"])
def test_values_are_taken_from_any_view_along_any_axes(dtype, seed):
    import cupy as cp

    random = np.random.default_rng(seed)
    rank = 1 + seed % 4
    whole = random.integers(0, 50, random.integers(3, 30, rank)).astype(dtype)
    view = tuple(slice(None, None, int(random.choice([1, 2, -1]))) for _ in range(rank))
    expected = whole[view].T
    axes = random.permutation(rank)[: random.integers(1, rank + 1)].tolist()
    indices = {axis: random.integers(0, expected.shape[axis], random.integers(1, 40)) for axis in axes}
    for axis, own in indices.items():
        expected = expected.take(own, axis)
    np.testing.assert_array_equal(take_along_axes(cp.asarray(whole)[view].T, indices).get(), expected, strict=True)
