"""The CPU's decoder and encoder work by batches."""

import dataclasses
import itertools

import numpy as np
import pytest
from support import assert_same, noise, read, run, write

import tilewright as tw
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.tasks.chunkio.encoding import CpuEncoder, Rows
from tilewright.tasks.compute.device import Device


@pytest.mark.parametrize("name", ["none", "zstd", "gzip"])
def test_any_run_of_encoded_chunks_can_be_fetched(name):
    layout = dataclasses.replace(Layout.plain((50,), np.dtype("u1"), (50,), b"\0"), compressor=Compressor(name))
    block = (noise((12, 64)) % np.arange(1, 13)[:, None]).astype("u1")
    rows = [Rows(block, np.array(numbers)) for numbers in ([7, 0, 3, 11, 4, 5, 9], [2], [10, 1])]
    expected = [bytes(CpuCodec(layout).encode(block[number, :50])) for _, numbers in rows for number in numbers]
    encoder = CpuEncoder(device := Device(), layout)
    assert encoder.encode(rows).tolist() == list(map(len, expected))
    for start, stop in itertools.combinations(range(len(expected) + 1), 2):
        with encoder.fetch(start, stop) as data:
            assert bytes(data) == b"".join(expected[start:stop])
    device.close()


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (8, 8)}], ids=str)
def test_no_sound_chunk_needs_a_call_of_its_own(layout, source, output, monkeypatch):
    write(source, data := noise((16, 16)), 4, **layout)
    for name in ("decode", "encode"):
        monkeypatch.delattr(CpuCodec, name)
    run(source, output, tw.ops.copy, device="cpu")
    assert_same(read(output), data)
