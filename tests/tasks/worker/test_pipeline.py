"""The worker: its cache, its memory budget and its streams."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, chunk_files, job_of, lines, noise, read, run, run_job, wait_until, write

import tilewright as tw
from tilewright.tasks.chunkio.cache import ChunkCache
from tilewright.tasks.compute.tiling import COMPUTE_SHARE, Tiling, plan_tiling
from tilewright.tasks.steps.task import UserOperation
from tilewright.tasks.worker.budget import divide_memory
from tilewright.tasks.worker.computer import Computer
from tilewright.tasks.worker.pipeline import Pipeline
from tilewright.tasks.worker.session import Session


@pytest.mark.parametrize("tile", [None, (8, 8, 8)])
def test_each_source_chunk_is_read_once(tile, source, output):
    write(source, noise((32, 32, 32)), 8)
    _, tally = run_job(job_of(source, output, tw.ops.uniform(size=3)), tile=tile)
    assert tally.totals["chunks read"] == 64


def test_a_cache_that_holds_a_tenth_of_the_source_still_reads_most_chunks_once(source, output):
    write(source, data := noise((4096, 4096), "uint8"), 128, compressors=None)
    _, tally = run_job(job_of(source, output, tw.ops.maximum(size=3)), memory=4 << 20)
    assert 1024 <= tally.totals["chunks read"] <= 1.3 * 1024
    assert_same(read(output), ndimage.maximum_filter(data, 3))


def test_a_panel_is_as_wide_as_the_cache_allows(source, output):
    """A layer of the whole width is 3 by 32 chunks, and the cache holds 102."""
    write(source, noise((4096, 4096), "uint8"), 128, compressors=None)
    _, tally = run_job(job_of(source, output, tw.ops.maximum(size=3)), memory=4 << 20, tile=(128, 128))
    assert tally.totals["chunks read"] == 1024


def test_a_finished_job_frees_its_buffers_without_the_garbage_collector(source, output, monkeypatch):
    """A GPU fills up long before Python sees a reason to collect."""
    caches, original = weakref.WeakSet(), ChunkCache.__init__
    monkeypatch.setattr(ChunkCache, "__init__", lambda self, block: (caches.add(self), original(self, block))[1])
    write(source, noise((32, 32)), 8)
    gc.disable()
    try:
        run(source, output, tw.ops.uniform(size=3))
        wait_until(lambda: not caches, 20)
    finally:
        gc.enable()


def test_a_budget_below_one_tile_is_refused(source, output):
    write(source, noise((1024, 1024)), 512)
    with pytest.raises(tw.RefusedError, match=r"needs about [\d.]+ MiB, .* --memory is 1 MiB"):
        run(source, output, tw.ops.median(size=3), memory="1MiB")


@pytest.mark.parametrize("seed", range(20))
def test_units_cover_the_array_once(seed, source, output):
    random = np.random.default_rng(seed)
    shape, unit, panel = (tuple(random.integers(1, most, 3).tolist()) for most in (12, 3, 4))
    write(source, np.zeros(shape, "u1"), 1)
    tiling = Tiling(
        job_of(source, output, tw.ops.copy).stages[0].target.layout, unit, panel, tuple(random.permutation(3))
    )
    covered, done = np.zeros(shape, int), random.random(shape) < 0.8
    for number in range(tiling.total):
        covered[tiling.unit_box(number).slices()] += 1
    assert (covered == 1).all()
    expected = [n for n in range(tiling.total) if not done[tiling.unit_box(n).slices()].all()]
    assert list(tiling.pending(done.ravel())) == expected


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
@pytest.mark.parametrize(("width", "halo"), [(80, 16), (80, 3), (81, 16)])
def test_rows_move_whole_whether_or_not_they_are_aligned(width, halo, dtype, source, output):
    @tw.task(halo=(1, halo), mode="wrap")
    def shifted(tile, *, by: int):
        return tw.backend(tile)[0].roll(tile, (1, by), (0, 1))

    data = noise((9, width), dtype)
    data[:6, :32] = data[3:, 48:] = 7
    data[7, 65] = 8
    write(source, data, (3, 32), fill_value=7)
    run(source, output, shifted(by=halo), tile=(3, 64))
    assert_same(read(output), expected := np.roll(data, (1, halo), (0, 1)))
    kept = [(expected[y : y + 3, x : x + 32] != 7).any() for y in (0, 3, 6) for x in (0, 32, 64)]
    assert len(chunk_files(output)) == sum(kept)


def hungry(most):
    @tw.task(halo=1)
    def erode(tile):
        if tile.size > most:  # A real refusal by the device's allocator.
            tw.backend(tile)[0].empty(1 << 50, "u1")
        return tw.backend(tile)[1].minimum_filter(tile, 3)

    return erode


@pytest.mark.parametrize(("most", "shrinks_buffers"), [(1000, False), (30, True)])
def test_running_out_of_memory_shrinks_the_work(most, shrinks_buffers, source, output, capsys):
    write(source, data := noise((64, 64)), 32)
    run(source, output, hungry(most), tile=64)
    assert_same(read(output), ndimage.minimum_filter(data, 3))
    assert ("shrank its buffers" in capsys.readouterr().err) == shrinks_buffers


def test_a_tile_that_fits_at_no_size_fails_with_the_cause(source, output):
    write(source, noise((8, 8)), 8)
    with pytest.raises(tw.FailedError, match="MemoryError"):
        run(source, output, hungry(0))


def test_buffers_are_not_reused_early(source, output, monkeypatch):
    """64 tiles through the fewest buffers, with a slowed stream and a step that returns a temporary."""

    @tw.task(halo=0)
    def slow(tile):
        xp, _ = tw.backend(tile)
        if xp is not np:
            wait = 'extern "C" __global__ void wait() { for (long long t = clock64(); clock64() - t < 5000000;); }'
            xp.RawKernel(wait, "wait")((1,), (1,), ())
        return (tile + 1) - 1

    data = np.repeat(np.arange(64, dtype="i4"), 1 << 14).reshape(64, 128, 128)
    for compressor in ("none", "zstd"):
        write(source, data, (1, 128, 128), fill_value=-1, **({"compressors": None} if compressor == "none" else {}))
        monkeypatch.setattr("tilewright.tasks.worker.budget._MAX_CACHE_SLOTS", 2)
        monkeypatch.setattr("tilewright.tasks.worker.budget._MAX_BATCH_CHUNKS", 1)
        run(source, output, slow, tile=(1, 128, 128), overwrite=True)
        assert_same(read(output), data)


@pytest.mark.gpu
@pytest.mark.parametrize("compressor", ["none", "zstd", "blosc"])
def test_gpu_buffers_stay_within_the_budget(compressor, source, fresh):
    write(source, data := noise((256, 512, 512)) % 64, 64)
    run(source, source := fresh(), tw.ops.copy, compressor=compressor)
    _, tally = run_job(job_of(source, output := fresh(), tw.ops.maximum(size=3)), memory=256 << 20)
    assert 0 < tally.memory["gpu"] <= 256 << 20
    assert tally.totals["chunks left to the CPU"] == 0
    assert_same(read(output), ndimage.maximum_filter(data, 3))


@pytest.mark.gpu
def test_gpu_buffers_stay_within_the_budget_while_the_cpu_decodes(source, output, capsys):
    write(source, data := noise((256, 1024, 1024)) % 64, 128)
    result, tally = run_job(job_of(source, output, tw.ops.maximum(size=3)), memory=512 << 20)
    assert result.codecs == {"decode": "CPU (zstd)", "encode": "GPU (zstd)"}
    assert 0 < tally.memory["gpu"] <= 512 << 20
    assert tally.totals["chunks left to the CPU"] == 0
    assert "ran out of memory" not in capsys.readouterr().err
    assert_same(read(output), ndimage.maximum_filter(data, 3))


@pytest.mark.parametrize("gpu", [True, False])
def test_a_gpu_lends_the_decoders_share_to_the_cache_and_encoding_if_the_cpu_decodes(gpu, source, output):
    zarr.create_array(source, shape=(2048,) * 3, chunks=(128,) * 3, dtype="u2")
    (stage,) = job_of(source, output, tw.ops.gaussian(sigma=2)).stages
    memory, chunk = 2 << 30, 4 << 20
    device = SimpleNamespace(gpu=gpu, batch_bytes=512 << 20, store_lanes=4, max_units_in_flight=256)
    costs = {"source": lambda count: 2 * count * chunk}, lambda count: 5 * count * chunk
    arguments = stage, plan_tiling(stage, None, memory, gpu=True), device, memory, 3, *costs
    plain, lent = (divide_memory(*arguments, remote_output=False, cpu_decodes=each) for each in (False, True))
    if gpu:
        assert lent.cache_slots["source"] > plain.cache_slots["source"]
        assert lent.store_lanes > plain.store_lanes
        stored = (6 * lent.store_lanes + 1) * lent.store_batch
        assert (lent.cache_slots["source"] + stored) * chunk <= (1 - COMPUTE_SHARE) * memory
    else:
        assert lent == plain


@pytest.mark.gpu
@pytest.mark.parametrize("compressor", ["none", "zstd", "blosc"])
def test_codecs_can_be_kept_on_the_cpu_or_fall_back_there(compressor, source, fresh, monkeypatch):
    write(source, data := noise((40, 50)) % 9, 16)
    result = run(source, source := fresh(), tw.ops.copy, codec_device="cpu", compressor=compressor)
    assert [place[:3] for place in result.codecs.values()] == ["CPU", "CPU"]
    monkeypatch.setattr("tilewright.tasks.gpu.nvcomp.library", lambda: None)
    result = run(source, output := fresh(), tw.ops.copy)
    assert result.codecs["decode"][:3] == ("GPU" if compressor == "none" else "CPU")
    assert_same(read(output), data)


@pytest.mark.gpu
@pytest.mark.parametrize(("memory", "chunks"), [("256MiB", 128), ("3GiB", (128, 512, 256))])
def test_the_gpu_encodes_zstd_in_a_small_budget_and_in_large_chunks(memory, chunks, source, output):
    write(source, data := noise((128, 512, 1024)) % 64, chunks, compressors=None)
    result = run(source, output, tw.ops.copy, compressor="zstd", memory=memory)
    assert result.codecs["encode"] == "GPU (zstd)"
    assert_same(read(output), data)


@pytest.mark.gpu
def test_the_callers_own_arrays_are_outside_the_budget(source, output):
    import cupy

    own = cupy.ones(64 << 20, "uint8")
    write(source, data := noise((64, 128, 128)), 32)
    _, tally = run_job(job_of(source, output, tw.ops.copy), memory=16 << 20)
    assert 0 < tally.memory["gpu"] <= 16 << 20
    assert_same(read(output), data)
    assert own.all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("memory", "codec_device", "place"),
    [(None, "auto", "GPU"), ("256MiB", "auto", "CPU"), ("256MiB", "gpu", "GPU"), ("24MiB", "gpu", "CPU")],
)
def test_the_cpu_decodes_zstd_if_the_gpu_has_room_for_few_chunks(memory, codec_device, place, source, output):
    write(source, data := noise((128, 512, 1024)) % 64, (1, 512, 1024))
    result = run(source, output, tw.ops.copy, memory=memory, codec_device=codec_device)
    assert result.codecs["decode"] == f"{place} (zstd)"
    assert_same(read(output), data)


def test_one_tile_without_memory_does_not_slow_the_others(source, output, tmp_path):
    @tw.task(halo=0)
    def picky(tile, context, *, log: str):
        with open(log, "a") as file:
            print(tile.size, file=file)
        if max(context.origin) < 32:
            raise MemoryError
        return tile

    write(source, noise((128, 128)), 32)
    with pytest.raises(tw.FailedError, match="1 of 16 tiles failed"):
        run(source, output, picky(log=str(tmp_path / "log")), tile=32)
    assert len(lines(tmp_path / "log")) < 300


def test_a_tile_that_is_dropped_after_its_chunks_were_gathered_does_not_reach_the_task(source, output, monkeypatch):
    pipelines, calls, read_box = [], [], Computer._read

    def gather(computer, tile, *rest):
        calls.append("gather")
        if len(calls) == 1:
            pipelines[0].drop(tile.unit.number)
        return read_box(computer, tile, *rest)

    monkeypatch.setattr(Computer, "_read", gather)
    monkeypatch.setattr(Pipeline, "run", lambda p, wanted, run=Pipeline.run: pipelines.append(p) or run(p, wanted))
    monkeypatch.setattr(UserOperation, "_checked_result", lambda _, result, *rest: calls.append("task") or result)
    write(source, data := noise(4), 4)
    run(source, output, tw.task(halo=0)(lambda tile: tile), check=False)
    assert calls == ["gather", "gather", "task"]
    assert_same(read(output), data)


def test_after_a_silence_a_worker_trusts_only_the_second_call():
    session = Session(1, tracing=False)
    session._last_contact -= 60
    assert session.take_reports(1000) == []
    assert not session.is_in_contact()
    session.take_reports(0)
    assert session.is_in_contact()


@pytest.mark.parametrize("held_bytes", [0, 500, 1 << 20])
def test_a_tiles_tables_are_all_stored_whether_or_not_they_are_held(held_bytes, source, output, monkeypatch):
    monkeypatch.setattr("tilewright.tasks.worker.computer._HELD_TABLE_BYTES", held_bytes)
    monkeypatch.setattr("tilewright.tasks.compute.tiling._MAX_BLOCK_CHUNKS", 1)
    mask = noise((64, 64)) % 3 == 0
    mask[:9] = False
    write(source, mask.astype("uint8"), 4)
    _, tally = run_job(job_of(source, output, tw.ops.label))
    assert tally.totals["tiles"] < tally.stages[0].total
    assert_same(read(output), ndimage.label(mask)[0].astype("uint32"))
