"""Batches of chunks are decoded and encoded just as numcodecs does one chunk, and no damage gets further."""

import dataclasses

import google_crc32c
import numcodecs
import numpy as np
import pytest

from tilewright.storage.arrays.codecs.chunk_codec import CpuCodec
from tilewright.storage.arrays.layout import Compressor, Layout
from tilewright.storage.native import codecs
from tilewright.storage.native.chunks import new_chunks

GUARD = 0xA5  # Fills the bytes around decoded chunks.


def blosc(cname, shuffle, clevel=5, blocksize=0):
    return Compressor("blosc", {"cname": cname, "clevel": clevel, "shuffle": shuffle, "blocksize": blocksize})


COMPRESSORS = [
    Compressor("none"),
    Compressor("zstd"),
    Compressor("zstd", {"level": -3}),
    Compressor("zstd", {"level": 7, "checksum": True}),
    Compressor("blosc"),
    blosc("lz4", -1),
    blosc("lz4hc", 0, blocksize=256),
    blosc("zstd", 2, clevel=2),
    blosc("blosclz", 1, clevel=0),
    blosc("zlib", 1),
]


def codec_of(compressor, dtype, length):
    layout = Layout.plain((length,), np.dtype(dtype), (length,), bytes(np.dtype(dtype).itemsize))
    return CpuCodec(dataclasses.replace(layout, compressor=compressor))


def samples(dtype, length):
    """Rows of bytes: values that do not compress, that do, and that are all the same."""
    random = np.random.default_rng(length)
    noise = random.integers(0, 256, length * np.dtype(dtype).itemsize, np.uint8)
    return np.stack([noise, *(each.astype(dtype).view("u1") for each in (random.poisson(3, length), np.ones(length)))])


def addresses(rows):
    return rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]


def decoded(decode, stored, size):
    """What one call makes of each stored chunk, or None where it declines."""
    chunks = new_chunks(range(len(stored)))
    chunks["length"] = list(map(len, stored))
    chunks["offset"] = chunks["length"].cumsum() - chunks["length"]
    rows = np.full((len(stored), size + 64), GUARD, np.uint8)
    is_decoded = decode(chunks, np.frombuffer(b"".join(stored), np.uint8), addresses(rows))
    assert (rows[:, size:] == GUARD).all()
    return [row[:size].tobytes() if sound else None for row, sound in zip(rows, is_decoded, strict=True)]


@pytest.mark.parametrize(("dtype", "length"), [("u1", 1), ("u1", 1001), ("u2", 4096), ("f4", 40_000), ("c16", 300)])
def test_a_batch_has_the_bytes_that_numcodecs_gives(dtype, length):
    rows = samples(dtype, length)
    for compressor in COMPRESSORS:
        codec = codec_of(compressor, dtype, length)
        expected = [bytes(codec.encode(row)) for row in rows]
        data, lengths = codec.encode_batch(addresses(rows))
        assert (data.tobytes(), lengths.tolist()) == (b"".join(expected), list(map(len, expected))), compressor
        assert decoded(codec.decode_batch, expected, rows.shape[1]) == [row.tobytes() for row in rows], compressor


@pytest.mark.parametrize("compressor", COMPRESSORS, ids=str)
def test_a_damaged_chunk_is_declined_or_decodes_as_it_does_alone(compressor):
    codec, row = codec_of(compressor, "u2", 600), samples("u2", 600)[1]
    sound = bytes(codec.encode(row))
    misfits = [sound[:length] for length in (0, 3, 15, 16, len(sound) - 1)] + [sound + b"\0", sound * 2]
    misfits += [bytes(codec_of(compressor, "u2", n).encode(samples("u2", n)[1])) for n in (599, 601, 100_000)]
    assert decoded(codec.decode_batch, [*misfits, sound], row.size) == [None] * len(misfits) + [row.tobytes()]

    places = [*range(24), *range(24, len(sound), 17)]
    flipped = [sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :] for at in places for bit in (1, 8, 128)]
    for stored, plain in zip(flipped, decoded(codec.decode_batch, flipped, row.size), strict=True):
        if plain is not None:
            assert plain == codec.decode(stored).tobytes()
            assert plain == row.tobytes() or not compressor.settings.get("checksum")


def test_a_crc32c_is_verified():
    plain = samples("u2", 600)[1].tobytes()
    frame = numcodecs.Zstd().encode(plain)
    right, wrong = (frame + (google_crc32c.value(frame) ^ error).to_bytes(4, "little") for error in (0, 1))
    codec = codecs.BatchCodec.for_decoding("zstd", len(plain), has_crc32c=True)
    results = decoded(lambda *given: codecs.decode_chunks(codec, *given), [wrong, frame, b"\0", right], len(plain))
    assert results == [None, None, None, plain]


def test_a_build_of_numcodecs_that_hides_its_functions_is_left_to_do_the_work(monkeypatch):
    monkeypatch.setitem(codecs._FUNCTIONS, "zstd", ("ZSTD_hidden",))
    monkeypatch.setattr(codecs, "_functions", codecs._functions.__wrapped__)
    codec, rows = codec_of(Compressor("zstd"), "u1", 100), samples("u1", 100)
    assert codec.encode_batch(addresses(rows)) is None
    assert decoded(codec.decode_batch, [codec.encode(rows[0])], 100) == [None]
