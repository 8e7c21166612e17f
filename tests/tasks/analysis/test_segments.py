"""Reductions of segments, against NumPy's."""

import numpy as np
import pytest

from tilewright.tasks.analysis.segments import reduce_segments

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("columns", [(), (3,)], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64", "float64"])
@pytest.mark.parametrize("ufunc", [np.add, np.minimum, np.maximum])
def test_segments_of_every_length_around_a_warp_are_reduced(ufunc, dtype, columns):
    import cupy as cp

    random = np.random.default_rng(0)
    lengths = random.permutation([*range(1, 70), 1000, 100_003])
    values, starts = random.integers(0, 200, (lengths.sum(), *columns)).astype(dtype), lengths.cumsum() - lengths
    reduced = reduce_segments(ufunc, cp.asarray(values), cp.asarray(starts))
    np.testing.assert_array_equal(reduced.get(), ufunc.reduceat(values, starts, dtype=dtype), strict=True)
