"""The guard in front of nvCOMP. It is tested on the host: damaged frames never go to a GPU."""

import zlib

import google_crc32c
import numcodecs
import numpy as np
import pytest
import xxhash
from support import noise
from support.frames import walked

from tilewright.storage.arrays.codecs.frames import BLOSC_HEADER_BYTES
from tilewright.storage.native import frames
from tilewright.storage.native.chunks import new_chunks

PLAIN = np.concatenate([noise(100_000), noise(100_000) % 5, np.zeros(140_000, "u2")])
SIZE = PLAIN.nbytes


def is_sound(data, compressor, size=SIZE, **options):
    found, streams = walked(data, compressor, size, **options)
    assert bool(found["is_sound"][0]) == bool(len(streams))
    return bool(len(streams))


@pytest.mark.parametrize("plain", [PLAIN, PLAIN[:1], PLAIN[:200], PLAIN[100_000:130_000]])
@pytest.mark.parametrize("level", [-5, 0, 9])
def test_whole_zstd_frames_pass_at_their_size_only(plain, level):
    frame = numcodecs.Zstd(level).encode(plain)
    assert walked(frame, "zstd", plain.nbytes).streams.tolist() == [(0, 0, len(frame), 0, plain.nbytes, frames.ZSTD)]
    assert not is_sound(frame, "zstd", plain.nbytes + 1)


def test_zstd_frames_that_nvcomp_must_not_see():
    frame = numcodecs.Zstd().encode(PLAIN)
    first_block = 9
    bad = [frame[:cut] for cut in (*range(20), *range(20, len(frame), 997), len(frame) - 1)]
    bad += [frame + b"\0", frame + frame, b"\0" * 4 + frame[4:], frame[:4] + bytes([frame[4] | 1]) + frame[5:]]
    bad += [frame[:first_block] + header + frame[first_block + 3 :] for header in (b"\x06\0\0", b"\xf8\xff\xff")]
    assert not any(is_sound(damaged, "zstd") for damaged in bad)


def test_a_zstd_frame_loses_its_checksum_which_is_returned():
    buffer = np.frombuffer(bytearray(numcodecs.Zstd(checksum=True).encode(PLAIN)), np.uint8)
    chunks = new_chunks([0])
    chunks["length"] = buffer.size
    found, (stream,) = frames.walk_frames(chunks, buffer, "zstd", SIZE)
    assert found["checksum"] == xxhash.xxh64_intdigest(PLAIN.tobytes()) & 0xFFFFFFFF
    assert buffer[: stream["length"]].tobytes() == numcodecs.Zstd().encode(PLAIN)


@pytest.mark.parametrize(("name", "codec"), [("gzip", numcodecs.GZip()), ("zlib", numcodecs.Zlib())])
def test_a_deflate_stream_is_moved_to_its_chunks_start(name, codec):
    stored = codec.encode(PLAIN)
    chunks = new_chunks([0])
    chunks["length"] = len(stored)
    buffer = np.frombuffer(bytearray(stored), np.uint8)
    found, (stream,) = frames.walk_frames(chunks, buffer, name, SIZE)
    assert stream["offset"] == 0 and zlib.decompress(buffer[: stream["length"]], wbits=-15) == PLAIN.tobytes()
    checksum = zlib.crc32(PLAIN) if name == "gzip" else int.from_bytes(zlib.adler32(PLAIN).to_bytes(4, "big"), "little")
    assert found["checksum"] == checksum
    assert not any(is_sound(damaged, name) for damaged in (stored[:5], stored[1:], b"\0" + stored[1:]))
    assert name == "zlib" or not is_sound(stored[:-1], name)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 1000])
def test_a_crc32c_is_verified(size):
    data = noise(size, "uint8").tobytes()
    stored = data + google_crc32c.value(data).to_bytes(4, "little")
    assert is_sound(stored, "none", size, has_crc32c=True)
    for place in (0, size - 1, -1):
        damaged = bytearray(stored)
        damaged[place] ^= 16
        assert not is_sound(damaged, "none", size, has_crc32c=True)


def test_blosc_streams_decode_to_the_shuffled_content():
    frame = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.NOSHUFFLE, blocksize=1 << 16).encode(PLAIN)
    rebuilt = bytearray(SIZE)
    for _, at, length, to, size, codec in walked(frame, "blosc", SIZE).streams.tolist():
        stream = frame[at : at + length]
        rebuilt[to : to + size] = stream if codec == frames.COPIED else numcodecs.Zstd().decode(stream)
    assert rebuilt == PLAIN.tobytes()


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_no_damage_makes_a_blosc_stream_leave_its_frame_or_its_chunk(cname):
    frame, random, refused = numcodecs.Blosc(cname).encode(PLAIN), np.random.default_rng(0), 2000
    for _ in range(2000):
        damaged = bytearray(frame[: random.choice([len(frame), len(frame), random.integers(64, len(frame))])])
        damaged[random.integers(48)] = random.integers(256)
        if len(streams := walked(damaged, "blosc", SIZE).streams):
            at, length, to, size = (streams[field] for field in ("offset", "length", "start", "size"))
            refused -= 1
            assert at.min() >= BLOSC_HEADER_BYTES
            assert (at + length).max() <= len(damaged)
            assert (to == size.cumsum() - size).all()
            assert size.sum() == SIZE
    assert 1000 < refused < 2000
