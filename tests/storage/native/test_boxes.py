"""Values are cut into chunks, and gathered from them, whatever the length of a chunk's rows."""

import numpy as np

from tilewright.core.grid import Box
from tilewright.storage.native import boxes


def test_rows_of_every_length_are_copied_whole():
    fill = np.uint8(7)
    for length in range(1, 70):
        values = np.random.default_rng(length).integers(0, 256, (3, 150), np.uint8)
        padded = np.pad(values, [(0, 1), (0, -150 % length)], constant_values=fill)
        expected = padded.reshape(2, 2, -1, length).swapaxes(1, 2).reshape(-1, 2 * length)
        block = np.zeros_like(expected, order="C")
        addresses = block.ctypes.data + np.arange(len(block)) * 2 * length
        boxes.split(values, addresses, (2, length), fill)
        assert np.array_equal(block, expected)
        box = Box((1, length // 3), (3, 150))
        assert np.array_equal(boxes.gather(addresses, (2, length), fill, box), values[box.slices()])
