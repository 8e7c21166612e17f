"""The GPU's kernels label a mask just as SciPy does, since one job's blocks may be labelled on both."""

import itertools

import numpy as np
import pytest
from support import assert_same

from tilewright.tasks.analysis.label.mask_labelling import Neighbourhood, Plane, label_mask

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(70_000,), (1, 1), (130, 1), (2, 300), (33, 1, 70), (65, 66, 67), (5, 2, 6, 35)])
def test_the_kernels_find_the_same_components_faces_and_labels(shape):
    import cupy as cp

    from tilewright.tasks.analysis.label import gpu_mask_labelling

    random = np.random.default_rng(0)
    for density, connectivity in itertools.product((0, 0.1, 0.3, 0.6, 0.95, 1), range(1, len(shape) + 1)):
        mask, connected = random.random(shape) < density, tuple((random.random(len(shape)) < 0.8).tolist())
        planes = [Plane(a, upper) for upper in (False, True) for a in range(len(shape)) if random.random() < 0.8]
        question = Neighbourhood(connected, connectivity), planes
        expected, found = label_mask(mask, *question), gpu_mask_labelling.label_mask(cp.asarray(mask), *question)
        assert (found is None) == (expected is None) == (not mask.any())
        if expected:
            for ours, theirs in zip([found.firsts, *found.faces], [expected.firsts, *expected.faces], strict=True):
                np.testing.assert_array_equal(ours, theirs)
            numbers = random.integers(1, 1 << 32, len(expected.firsts) + 1, np.uint32)
            part = tuple(slice(n // 5, n - n // 7) for n in shape)
            assert_same(cp.asnumpy(found.paint(numbers, part)), expected.paint(numbers, part))
