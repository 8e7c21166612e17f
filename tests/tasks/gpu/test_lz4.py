"""The GPU's own LZ4 encoder, against the reference decoder."""

import numcodecs
import numpy as np
import pytest
from scipy import ndimage
from support import noise

pytestmark = pytest.mark.gpu


def compressed(blocks):
    import cupy as cp

    from tilewright.tasks.gpu.lz4 import Lz4Compressor

    codec, sizes = Lz4Compressor(), np.array([len(block) for block in blocks])
    pitch = codec.bound(int(sizes.max()))
    plain, room = cp.asarray(np.concatenate(blocks)), cp.empty((len(blocks), pitch), np.uint8)
    sources, targets = plain.data.ptr + sizes.cumsum() - sizes, room.data.ptr + pitch * np.arange(len(blocks))
    lengths = codec.compress(sources, sizes, targets, None).get()
    assert all(length <= codec.bound(size) for length, size in zip(lengths, sizes, strict=True))
    return [row[:length].tobytes() for row, length in zip(room.get(), lengths, strict=True)]


def test_blocks_of_any_length_alignment_and_content_decode_and_are_the_same_each_time():
    random = np.random.default_rng(0)
    lengths = [*range(1, 80), *range(265, 290), 525, 5000, 1 << 16, 140_000]
    blocks = [random.integers(0, kinds, length, np.uint8) for length in lengths for kinds in (1, 2, 5, 256)]
    blocks += [np.repeat(noise(300, "uint8"), random.integers(1, 600, 300))]
    for gap in range(65_430, 65_440):  # Around the farthest that a match may lie.
        blocks.append(np.concatenate([noise(100, "uint8"), np.zeros(gap, np.uint8), noise(100, "uint8")]))
    for block, data in zip(blocks, first := compressed(blocks), strict=True):
        assert numcodecs.LZ4().decode(len(block).to_bytes(4, "little") + data) == block.tobytes()
    assert compressed(blocks) == first


def test_images_and_masks_come_out_about_as_small_as_from_the_reference():
    field = ndimage.gaussian_filter(noise((256, 256), "float32"), 4)
    blocks = [(field / 4).astype(np.int8).view(np.uint8).ravel(), (field > 5).astype(np.uint8).ravel()]
    for block, data in zip(blocks, compressed(blocks), strict=True):
        assert len(data) < 1.15 * len(numcodecs.LZ4().encode(block))
