"""Reading one box of an array on the CPU."""

import pytest
from support import noise, write

import tilewright as tw
from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec


def test_a_lack_of_memory_is_not_taken_for_a_corrupt_chunk(source, monkeypatch):
    def values(self, data):
        raise MemoryError

    write(source, noise(4), 2)
    monkeypatch.setattr(CpuCodec, "values", values)
    with pytest.raises(MemoryError):
        tw.preview(source, tw.ops.copy)
