"""The GPU's own encoders, against libzstd, zlib and tensorstore. Without a GPU their kernels run on the host."""

import ctypes
import functools
import shutil
import subprocess

import numcodecs
import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import DATA, GPU, ROOT, assert_same, job_of, needs_data, noise, read, run, run_job, write
from support.frames import walked
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import tilewright as tw

BLOCK, DEFLATE_BLOCK = 1 << 16, 65520
FORMATS = {"zstd": numcodecs.Zstd(3), "gzip": numcodecs.GZip(5), "zlib": numcodecs.Zlib(5)}


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")

    @functools.cache
    def encoder(name):
        library = tmp_path_factory.mktemp(name) / "encoder.so"
        options = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", f"-I{ROOT / 'tasks' / 'cuda'}"]
        options += [f'-DKERNELS="{"zstd" if name == "zstd" else "deflate"}.cu"', f"-DIS_GZIP={int(name == 'gzip')}"]
        options.append(
            "-Wl,-Bsymbolic"
        )  # Or zlib's `compress`, if Python has loaded it, would stand in for the kernel.
        subprocess.run(["g++", *options, "-o", library, ROOT / "tests" / "support" / "encoder_on_host.cpp"], check=True)
        encode = ctypes.CDLL(library).encode
        encode.argtypes = [ctypes.c_void_p, ctypes.c_longlong, *[ctypes.c_void_p] * 2, *[ctypes.c_bool] * 2]
        return encode

    def compress(name, streams, strides=(1, 0, 0), checksum=False, backwards=False):
        strides, compressed = np.array(strides, np.uint32), []
        for number, stream in enumerate(streams):
            plain = np.pad(stream, (8 + number % 8, 8))[8 + number % 8 :]
            room = np.empty(len(stream) + len(stream) // 1000 + 32, np.uint8)
            addresses = plain.ctypes.data, len(stream), room.ctypes.data, strides.ctypes.data
            compressed.append(room[: encoder(name)(*addresses, checksum or name != "zstd", backwards)].tobytes())
        return compressed

    return compress


def on_gpu(name, streams, strides=(1, 0, 0), checksum=False):
    import cupy as cp

    from tilewright.tasks.gpu.lz_encoders import LzCompressor
    from tilewright.tasks.gpu.scratch import Scratch

    codec, sizes = LzCompressor(name, strides, checksum=checksum), np.array([len(stream) for stream in streams])
    bounds = np.array([codec.bound(size) for size in sizes.tolist()])
    plain, room, starts = (
        cp.asarray(np.concatenate(streams)),
        cp.empty(bounds.sum(), np.uint8),
        bounds.cumsum() - bounds,
    )
    scratch = Scratch()
    lengths = codec.compress(plain.data.ptr + sizes.cumsum() - sizes, sizes, room.data.ptr + starts, scratch).get()
    assert (lengths <= bounds).all()
    room = room.get()
    return [room[start : start + length].tobytes() for start, length in zip(starts, lengths, strict=True)]


@pytest.fixture
def compress(request):
    return on_gpu if GPU else request.getfixturevalue("on_host")


def assert_read_back(name, streams, compressed):
    for stream, frame in zip(streams, compressed, strict=True):
        assert FORMATS[name].decode(frame) == stream.tobytes()
        assert walked(frame, name, len(stream)).frames["is_sound"]


def content(kind, length, random):
    """Bytes of one kind, with random settings."""

    def noise_of(size, kinds=256):
        return random.integers(0, kinds, size, np.uint8)

    if kind == "noise":
        return noise_of(length, random.choice([1, 2, 3, 17, 128, 129, 130, 255, 256]))
    if kind == "skewed":  # Its Huffman tree is deeper than a code may be long.
        return random.permutation(256).astype(np.uint8)[random.geometric(random.uniform(0.02, 0.7), length) % 256]
    if kind == "periodic":
        return np.resize(noise_of(random.choice([1, 2, 3, 7, 8, 31, 33, 300, 40_000])), length)
    if kind == "runs":
        longest = random.choice([3, 9, 40, 300, 70_000])
        count = length // longest + 1
        return np.resize(
            np.repeat(noise_of(count, random.choice([2, 256])), random.integers(1, longest, count)), length
        )
    if kind == "words":  # As many short matches as can be, with few literals between them.
        words = noise_of((random.choice([2, 9, 200]), random.integers(5, 8)))
        return words[random.integers(len(words), size=length // 5 + 1)].ravel()[:length]
    if kind == "echoes":  # Copies at a few offsets, after literals of every count, which uses each recent offset.
        data, offsets, at = noise_of(length), random.integers(1, 200, 4), 200
        while at < length:
            offset, count = random.choice(offsets), min(int(2 ** random.uniform(2, 9)), length - at)
            data[at : at + count] = np.resize(data[at - offset : at], count)
            at += count + int(2 ** random.uniform(-3, 8))
        return data
    pieces = [content(random.choice(KINDS[:-1]), length // 3 + 1, random) for _ in range(3)]
    return np.concatenate(pieces)[:length]


KINDS = ["noise", "skewed", "periodic", "runs", "words", "echoes", "mixed"]
# Around each size at which a header, a table or the number of blocks changes.
LENGTHS = [*range(1, 70, 3), *(edge + step for edge in (256, 1024, 4096, 16384) for step in (-1, 0, 1))]
LENGTHS += [BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 7, BLOCK + 9, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1, 200_003]
LENGTHS += [DEFLATE_BLOCK, DEFLATE_BLOCK + 1]


@pytest.mark.parametrize("seed", range(10 if GPU else 2))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
def test_streams_of_any_kind_length_and_alignment_are_read_back(name, kind, seed, compress):
    random = np.random.default_rng([KINDS.index(kind), seed, list(FORMATS).index(name)])
    streams = [content(kind, length, random) for length in LENGTHS]
    strides = random.choice([0, 1, 2, 3, 4, 100, 1 << 15, (1 << 15) + 1, BLOCK, 70_000], 3).tolist()
    assert_read_back(name, streams, compress(name, streams, strides, checksum=seed % 2))


def test_the_longest_literal_runs_and_matches(compress):
    tails = [np.concatenate([noise(BLOCK - tail, "uint8") % 16, np.zeros(tail, np.uint8)]) for tail in (6, 7, 40_000)]
    streams = [*tails, np.tile(noise(BLOCK, "uint8"), 3)]
    compressed = compress("zstd", streams, (1, BLOCK, 0))
    assert_read_back("zstd", streams, compressed)
    assert len(compressed[-1]) < BLOCK + 100


def test_a_frame_beyond_the_window_states_that_and_keeps_within_it(compress):
    plane = np.zeros(8 << 20, np.uint8)
    plane[:100] = noise(100, "uint8")
    streams = [np.concatenate([plane, plane[:500]])]
    for stride in (len(plane) - 1, len(plane)):
        (frame,) = compress("zstd", streams, (1, stride, 0))
        assert_read_back("zstd", streams, [frame])
        assert frame[4] & 0x20 == 0 and frame[5] == (23 - 10) << 3


@pytest.mark.parametrize("name", ["gzip", "zlib"])
def test_deflate_reaches_back_as_far_as_it_may_and_no_further(name, compress):
    streams = [np.tile(noise(period, "uint8"), 3) for period in (1 << 15, (1 << 15) + 1)]
    near, far = compress(name, streams, (1 << 15, (1 << 15) + 1, 0))
    assert_read_back(name, streams, [near, far])
    assert len(near) < 34_000 < 98_000 < len(far)


@pytest.mark.parametrize("name", FORMATS)
def test_the_result_depends_on_neither_the_order_of_the_lanes_nor_the_device(name, on_host):
    random = np.random.default_rng(0)
    streams = [content(kind, length, random) for kind in KINDS for length in (900, 70_000)]
    options = {"strides": (1, 4, 100), "checksum": True}
    expected = on_host(name, streams, **options)
    assert on_host(name, streams, **options, backwards=True) == expected
    assert not GPU or on_gpu(name, streams, **options) == expected


@functools.cache
def volumes(real):
    """Images, a mask and labels, by name."""
    if real:
        imread = pytest.importorskip("tifffile").imread
        image, labels = (
            imread(DATA / "napari-bio-sample-data" / name)[22:38, :128, :128]
            for name in ("nuclei.tif", "nuclei_label.tif")
        )
    else:
        field = ndimage.gaussian_filter(noise((16, 128, 128), "float32"), 4)
        image = np.random.default_rng(0).poisson(100 + 1500 * (field / field.std() - 1).clip(0)).astype("uint16")
        labels = ndimage.label(field > field.std())[0].astype("uint32")
    smooth = ndimage.gaussian_filter(image.astype("float32"), 2)
    images = {"raw": image, "smooth": smooth.round().astype("uint16"), "floats": smooth}
    return images | {"mask": (labels > 0).astype("uint8"), "labels": labels}


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=needs_data)])
@pytest.mark.parametrize("name", ["raw", "smooth", "floats", "mask", "labels"])
@pytest.mark.parametrize(
    ("codec", "stated"), [("zstd", ZstdCodec(checksum=True)), ("gzip", GzipCodec())], ids=["zstd", "gzip"]
)
def test_volumes_come_out_about_as_small_as_from_the_usual_library(codec, stated, name, real, compress, source):
    volume = np.ascontiguousarray(volumes(real)[name])
    (frame,) = compress(codec, [volume.view(np.uint8).ravel()], volume.strides[::-1], checksum=True)
    assert len(frame) < (1.2 if codec == "zstd" else 1.25) * len(FORMATS[codec].encode(volume))
    write(source, volume, volume.shape, compressors=stated)
    (source / "c" / "0" / "0" / "0").write_bytes(frame)
    assert_same(read(source), volume)


def format_for(codecs):
    return 2 if isinstance(codecs[0], numcodecs.Zlib) else 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "codecs",
    [
        [ZstdCodec()],
        [ZstdCodec(checksum=True)],
        [ZstdCodec(checksum=True), Crc32cCodec()],
        [Crc32cCodec()],
        [GzipCodec()],
        [numcodecs.Zlib()],
        *([BloscCodec(cname="zstd", shuffle=shuffle)] for shuffle in ("noshuffle", "shuffle", "bitshuffle")),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("name", ["raw", "smooth", "labels"])
def test_the_gpu_reads_what_it_wrote(name, codecs, source, fresh):
    write(source, volume := volumes(False)[name], (9, 128, 100), compressors=codecs, zarr_format=format_for(codecs))
    for _ in range(2):
        _, tally = run_job(job_of(source, source := fresh(), tw.ops.copy), codec_device="gpu")
        assert tally.totals["chunks left to the CPU"] == 0
        assert_same(read(source), volume)


@pytest.mark.parametrize(
    ("codecs", "key", "place"),
    [
        ([ZstdCodec(checksum=True)], "c/1/0", -1),
        ([ZstdCodec(), Crc32cCodec()], "c/1/0", -1),
        ([GzipCodec()], "c/1/0", -5),
        ([numcodecs.Zlib()], "1.0", -1),
    ],
    ids=["zstd", "crc32c", "gzip", "zlib"],
)
def test_a_wrong_checksum_on_a_sound_frame_fails_the_job(codecs, key, place, source, output):
    write(source, noise((64, 64)) % 9, 32, compressors=codecs, zarr_format=format_for(codecs))
    content = bytearray((source / key).read_bytes())
    content[place] ^= 1
    (source / key).write_bytes(content)
    with pytest.raises(tw.FailedError, match=f"{key} is corrupt"):
        run(source, output, tw.ops.copy)
    assert not zarr.open_array(output)[32:, :32].any()
