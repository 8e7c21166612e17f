"""`tophat` against SciPy on the whole array."""

import numpy as np
import pytest
import xarray
from scipy import ndimage
from support import MODES, assert_same, noise, read, run, write
from support.cubes import climate, open_dataset, random_layout, random_shape, write_randomly

from tilewright.ops import opening, tophat


@pytest.mark.parametrize("seed", range(15))
def test_it_equals_scipy(seed, source, output):
    random = np.random.default_rng(seed)
    data = noise(random_shape(random, 2, 5, 30), ["uint16", "float32", "uint64"][seed % 3], seed)
    size, mode = random_shape(random, 2, 1, 8), MODES[seed % 5]
    write_randomly(random, source, data)
    run(source, output, tophat(size, mode=mode), **random_layout(random, data.shape))
    if data.dtype == "uint64":  # SciPy's filters round it, so they get its ranks.
        values, ranks = np.unique(np.append(data, np.uint64(0)), return_inverse=True)
        opened = values[ndimage.grey_opening(ranks[:-1].reshape(data.shape), size, mode=mode)]
    else:
        opened = ndimage.grey_opening(data, size, mode=mode)
    # At an edge, an even box can open to more than the input. SciPy's unsigned difference then wraps around.
    assert_same(read(output), data - (opened if data.dtype.kind == "f" else np.minimum(opened, data)))


def test_a_difference_beyond_the_type_is_clipped_unless_it_is_widened(source, output, fresh):
    write(source, np.array([-100, -100, 100, -100, -100], "int8"), 2)
    run(source, output, tophat(3))
    run(source, wide := fresh(), tophat(3, dtype="int16"))
    assert (read(output).tolist(), read(wide).tolist()) == ([0, 0, 127, 0, 0], [0, 0, 200, 0, 0])


@pytest.mark.filterwarnings("ignore:.*Consolidated metadata")
def test_packed_data_with_gaps_gives_physical_differences(source, output, fresh):
    climate().to_zarr(source)
    run(source / "sst", output, tophat(3), chunks=(4, 3, 3))
    run(source / "sst", opened := fresh(), opening(3))
    xarray.testing.assert_allclose(
        open_dataset(output)["sst"], open_dataset(source)["sst"] - open_dataset(opened)["sst"]
    )
