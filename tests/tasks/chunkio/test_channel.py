"""The queue between a worker's lanes."""

import numpy as np
import pytest

from tilewright.tasks.chunkio.channel import ArrayChannel


@pytest.mark.parametrize(
    ("keep_whole", "expected"), [(False, ["aaabb", "bcddd", "dddd"]), (True, ["aaa", "bbbc", "ddddd", "dd"])]
)
def test_batches_fill_up_or_keep_arrays_whole(keep_whole, expected):
    channel = ArrayChannel()
    for tag, length in zip("abcd", (3, 3, 1, 7), strict=True):
        channel.put(tag, np.arange(length))
    channel.close()
    batches = iter(lambda: channel.take(5, keep_whole=keep_whole), [])
    assert ["".join(tag * len(elements) for tag, elements in batch) for batch in batches] == expected
