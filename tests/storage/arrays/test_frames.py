"""The guard in front of nvCOMP. It is tested on the host: damaged frames never go to a GPU."""

import contextlib

import numcodecs
import numpy as np
import pytest
from support import noise

from tilewright.storage.arrays import frames

PLAIN = np.concatenate([noise(100_000), noise(100_000) % 5, np.zeros(140_000, "u2")])
SIZE = PLAIN.nbytes


@pytest.mark.parametrize("plain", [PLAIN, PLAIN[:1], PLAIN[:200], PLAIN[100_000:130_000]])
@pytest.mark.parametrize("level", [-5, 0, 9])
def test_whole_zstd_frames_pass_at_their_size_only(plain, level):
    frame = numcodecs.Zstd(level).encode(plain)
    frames.check_zstd(frame, plain.nbytes)
    with pytest.raises(ValueError, match="holds"):
        frames.check_zstd(frame, plain.nbytes + 1)


def test_zstd_frames_that_nvcomp_must_not_see():
    frame = numcodecs.Zstd().encode(PLAIN)
    first_block = 9
    bad = [frame[:cut] for cut in (*range(20), *range(20, len(frame), 997), len(frame) - 1)]
    bad += [frame + b"\0", frame + frame, b"\0" * 4 + frame[4:], numcodecs.Zstd(checksum=True).encode(PLAIN)]
    bad += [frame[:first_block] + header + frame[first_block + 3 :] for header in (b"\x06\0\0", b"\xf8\xff\xff")]
    for damaged in bad:
        with pytest.raises(ValueError, match=r"frame|block"):
            frames.check_zstd(damaged, SIZE)


def test_blosc_streams_decode_to_the_shuffled_content():
    frame = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.NOSHUFFLE, blocksize=1 << 16).encode(PLAIN)
    rebuilt = bytearray(SIZE)
    for at, length, to, size in np.reshape(frames.blosc_streams(frame, SIZE)[1], (-1, 4)):
        stream = frame[at : at + length]
        rebuilt[to : to + size] = stream if length == size else numcodecs.Zstd().decode(stream)
    assert rebuilt == PLAIN.tobytes()


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
def test_no_damage_makes_a_blosc_stream_leave_its_frame_or_its_chunk(cname):
    frame, random, refused = numcodecs.Blosc(cname).encode(PLAIN), np.random.default_rng(0), 2000
    for _ in range(2000):
        damaged = bytearray(frame[: random.choice([len(frame), len(frame), random.integers(64, len(frame))])])
        damaged[random.integers(48)] = random.integers(256)
        with contextlib.suppress(ValueError):
            at, length, to, size = np.reshape(frames.blosc_streams(damaged, SIZE)[1], (-1, 4)).T
            refused -= 1
            assert at.min() >= frames.BLOSC_HEADER_BYTES
            assert (at + length).max() <= len(damaged)
            assert (to == size.cumsum() - size).all()
            assert size.sum() == SIZE
    assert 1000 < refused < 2000
