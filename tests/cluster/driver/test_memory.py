"""Memory is planned before anything is written. Each refusal's remedies are followed, and must work."""

import os
import re
import resource
import tracemalloc

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, cli, nodes, noise, read, run, snapshot, wait_until, write
from support.commands import invoke

import tilewright as tw
from tilewright.cluster.pools import hardware
from tilewright.tasks.compute import device

MIB, GIB = 1 << 20, 1 << 30
MEAN = """
import tilewright as tw

@tw.task(halo=0, drop_axes=0)
def mean(tile):
    return tile.mean(axis=0)
"""


@tw.task(halo=0, drop_axes=0)
def peak(tile):
    return tile.max(axis=0)


@tw.task(halo=None)
def negated(tile):
    return ~tile


@tw.task(halo=0)
def masked(tile, mask):
    return tile * mask


@pytest.fixture
def machine(monkeypatch):
    """Sets how much memory the machine and its GPU have free."""

    def with_free(size):
        for module in ("tasks.compute.device", "cluster.driver.capacity", "cluster.driver.memory_plan"):
            monkeypatch.setattr(f"tilewright.{module}.available_memory", lambda: size)
        monkeypatch.setattr(hardware, "free_gpu_memory", lambda: size)

    return with_free


def declare(path, shape, chunks, dtype="float32"):
    """An array of any size, with no chunk stored."""
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype)


def refusal(call, *arguments, **options):
    with pytest.raises(tw.RefusedError, match="needs about") as caught:
        call(*arguments, **options)
    return str(caught.value)


def options_in(text):
    return dict(re.findall(r"--(memory|chunks|shards|tile) (none|\d[\d,]*\d(?:[MG]iB)?|\d(?:[MG]iB)?)", text))


def remedy(message, start):
    (line,) = [line for line in message.splitlines()[1:] if line.strip().startswith(start)]
    return options_in(line)


@pytest.fixture
def one_pass(monkeypatch):
    """Plans no passes, as for a job that an earlier release began."""
    monkeypatch.setattr("tilewright.tasks.planning.planner.plan_passes", lambda stages, *_: stages)


def test_a_mean_over_ten_years_of_hourly_slices_is_planned_within_the_budget(source, output, machine):
    machine(16 * GIB)
    declare(source, (87_600, 721, 1440), (1, 721, 1440))
    plan = run(source, output, peak, dry_run=True).plan
    assert (plan["least_memory"] <= 2 * GIB, plan["passes"] > 1) == (True, True)


@pytest.mark.usefixtures("one_pass")
def test_a_mean_over_ten_years_of_hourly_slices_is_refused_before_anything_changes(source, output, tmp_path, machine):
    machine(16 * GIB)
    declare(source, (87_600, 721, 1440), (1, 721, 1440))
    (tmp_path / "steps.py").write_text(MEAN)
    step = f"{tmp_path}/steps.py:mean"
    for more in ([], ["--dry-run"], ["--memory", "1TiB"]):
        invoke("run", source, output, step, "--inline", *more, status=2)
        assert not output.exists()
    write(output, noise((4, 4)), 2)
    before = snapshot(output)
    message = refusal(run, source, output, peak, overwrite=True)
    assert snapshot(output) == before
    assert "87,600 chunks of 1,721,1440 from the source" in message
    assert "Use --" not in message  # Neither a budget nor the output's chunks would help.

    rechunking = remedy(message, "Rechunk the source")
    assert run(source, tmp_path / "a.zarr", tw.ops.copy, **rechunking, dry_run=True).plan["least_memory"] < 2 * GIB
    declare(tmp_path / "copy.zarr", (87_600, 721, 1440), tuple(map(int, rechunking["chunks"].split(","))))
    plan = run(tmp_path / "copy.zarr", tmp_path / "b.zarr", peak, dry_run=True).plan
    assert plan["least_memory"] <= plan["memory"] <= 0.6 * 16 * GIB


@pytest.mark.parametrize("given", [{}, {"chunks": (128, 128)}, {"shards": (128, 128)}])
@pytest.mark.usefixtures("one_pass")
def test_rechunking_the_source_as_told_makes_a_reduction_fit(given, source, output, fresh, machine):
    machine(6 * MIB)
    write(source, data := noise((256, 128, 128)), (1, 128, 128))
    message = refusal(run, source, output, peak, **given)
    (line,) = [line for line in message.splitlines() if "Rechunk" in line]
    copying, _, then = line.partition("then use")
    run(source, copy := fresh(), tw.ops.copy, **options_in(copying))
    run(copy, output, peak, **given | options_in(then))
    assert_same(read(output), data.max(axis=0))


@pytest.mark.parametrize("start", ["Use --memory", "Use --chunks"])
@pytest.mark.parametrize("shards", [None, 2048])
def test_output_chunks_that_are_too_large(start, shards, source, output):
    write(source, data := noise((2048, 2048)), 128, compressors=None)
    given = {"chunks": 2048, "shards": shards, "memory": "16MiB"}
    run(source, output, tw.ops.copy, **given | remedy(refusal(run, source, output, tw.ops.copy, **given), start))
    assert_same(read(output), data)


def test_smaller_output_chunks_are_not_offered_when_the_sources_are_too_large(source, output):
    write(source, data := noise((2048, 2048)), 2048, compressors=None)
    message = refusal(run, source, output, tw.ops.copy, chunks=64, memory="8MiB")
    assert "1 chunk of 2048,2048 from the source" in message
    assert "--chunks" not in message
    run(source, output, tw.ops.copy, chunks=64, **remedy(message, "Use --memory"))
    assert_same(read(output), data)


def test_a_tile_that_is_too_large_for_a_task_that_needs_it_whole(source, output):
    write(source, data := noise((2048, 2048)), 128, compressors=None)
    message = refusal(run, source, output, negated, tile=2048, memory="16MiB")
    run(source, output, negated, memory="16MiB", **remedy(message, "Use --tile"))
    assert_same(read(output), ~data)


@pytest.mark.usefixtures("one_pass")
def test_an_input_with_large_chunks_is_named(source, output, fresh):
    write(source, data := noise((16, 512, 512)), (16, 128, 128), compressors=None)
    write(mask := fresh(), cells := noise(data.shape) % 2, (1, 512, 512), compressors=None)
    message = refusal(run, source, output, masked, inputs={"mask": mask}, memory="8MiB")
    assert "16 chunks of 1,512,512 from the input mask" in message
    run(source, output, masked, inputs={"mask": mask}, memory="8MiB", **remedy(message, "Use --chunks"))
    assert_same(read(output), data * cells)


def test_a_halo_that_cannot_fit_is_named(source, output, machine):
    machine(16 * GIB)
    declare(source, (64, 64, 64), (32, 32, 32))
    message = refusal(run, source, output, tw.task(halo=10**9, mode="reflect")(lambda tile: tile))
    assert "smaller halo" in message
    assert "--chunks" not in message


def test_a_pyramid_is_planned_level_by_level(source, output):
    write(source, data := noise((2048, 2048)), 512, compressors=None, dimension_names="yx")
    run(source, output, tw.ops.copy, memory="5MiB", dry_run=True)
    message = refusal(run, source, output, tw.ops.copy, pyramid=1, memory="5MiB")
    assert "of level 1" in message
    run(source, output, tw.ops.copy, pyramid=1, memory="5MiB", **remedy(message, "Use --chunks"))
    assert_same(read(output / "0"), data)


def test_label_plans_its_blocks(source, output):
    write(source, data := noise((1024, 1024), "uint8") > 250, 1024, compressors=None)
    message = refusal(run, source, output, tw.ops.label, memory="16MiB")
    run(source, output, tw.ops.label, memory="16MiB", **remedy(message, "Use --chunks"))
    assert_same(read(output), ndimage.label(data)[0].astype("uint32"))


@pytest.mark.parametrize(("summary", "name"), [(tw.stats, "stats.json"), (tw.measure, "objects.csv")])
def test_measure_and_stats_are_planned_too(summary, name, source, tmp_path, fresh, machine):
    write(source, np.arange(1 << 20, dtype="u4").reshape(1024, 1024) >> 18, 1024, compressors=None)
    machine(24 * MIB)
    message = refusal(summary, source, to=tmp_path / name, inline=True)
    assert [path.name for path in tmp_path.iterdir()] == [source.name]
    run(source, copy := fresh(), tw.ops.copy, **remedy(message, "Rechunk the source"))
    result = summary(copy, to=tmp_path / name, inline=True)
    assert (result.table["rows"] if result.table else result.statistics[0]["max"]) == 3


@pytest.mark.usefixtures("one_pass")
def test_of_many_sources_only_the_one_that_cannot_fit_is_refused(tmp_path, machine):
    machine(GIB)
    write(tmp_path / "in" / "small.zarr", data := noise((4, 8, 8), "float32"), 4)
    declare(tmp_path / "in" / "large.zarr", (87_600, 721, 1440), (1, 721, 1440))
    with pytest.raises(tw.FailedError, match=r"large\.zarr: The smallest tile"):
        run(f"{tmp_path}/in/*.zarr", f"{tmp_path}/out/{{name}}.zarr", peak)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["small.zarr"]
    assert_same(read(tmp_path / "out" / "small.zarr"), data.max(axis=0))


def test_the_default_budget_grows_to_the_smallest_tile_with_fewer_workers(source, output, machine):
    machine(20 * GIB)
    declare(source, (4096, 1024, 1024), (256, 1024, 1024))
    plan = tw.run(source, output, tw.ops.copy, device="cpu", workers=8, dry_run=True).plan
    assert 4 * GIB < plan["memory"] == plan["least_memory"] < 9 * GIB
    assert plan["workers"] == 2
    said = invoke("run", source, output, "copy", "--device", "cpu", "--workers", "8", "--dry-run").output
    assert "budget is raised" in said
    assert "memory for 2 of the 8 workers" in said


@pytest.mark.ray
def test_a_run_starts_only_the_workers_that_fit(source, output, machine):
    machine(48 * MIB)
    write(source, data := noise((4096, 2048)), (1024, 2048))
    assert tw.run(source, output, tw.ops.copy, device="cpu", workers=4).devices == ["CPU"]
    assert_same(read(output), data)


def test_a_budget_beyond_the_machine_is_lowered(source, output, machine):
    machine(10 * GIB)
    write(source, noise((8, 8)), 4)
    plan = run(source, output, tw.ops.copy, memory="1TiB", dry_run=True).plan
    assert plan["memory"] == 6 * GIB
    assert "--memory is more than" in plan["notes"][0]


@pytest.mark.parametrize("step", [tw.ops.copy, tw.ops.gaussian(sigma=2), tw.ops.median(size=(1, 3, 3)), peak])
@pytest.mark.parametrize("chunks", [(32, 256, 256), (16, 256, 128)])
@pytest.mark.usefixtures("one_pass")
def test_a_run_stays_within_the_least_budget_that_is_accepted(step, chunks, source, output):
    write(source, noise((32, 256, 512)), chunks)
    least = run(source, output, step, device="cpu", dry_run=True).plan["least_memory"]
    refusal(run, source, output, step, device="cpu", memory=least - 1)
    tracemalloc.start()
    try:
        run(source, output, step, device="cpu", memory=least)
        assert least / 4 < tracemalloc.get_traced_memory()[1] < least + 2 * MIB  # Python's own objects.
    finally:
        tracemalloc.stop()


def test_a_gpu_is_planned_by_its_free_memory(source, output, machine, monkeypatch):
    machine(40 * GIB)
    monkeypatch.setattr(hardware, "gpu_count", lambda: 1)
    monkeypatch.setattr(hardware, "has_cupy", lambda: True)
    declare(source, (4096, 1024, 1024), (256, 1024, 1024))
    assert tw.run(source, output, tw.ops.copy, gpu_fraction=0.5, dry_run=True).plan["memory"] == 12 * GIB
    message = refusal(tw.run, source, output, tw.ops.copy, gpu_fraction=0.1, dry_run=True)
    assert "leave out --gpu-fraction" in message
    assert tw.run(source, output, tw.ops.copy, dry_run=True).plan["memory"] == 24 * GIB


@pytest.mark.parametrize(
    ("free", "visible", "expected"),
    [("900 MiB 500 MiB", "0,1", 500), ("900 MiB 500 MiB", "GPU-a", 900), ("[N/A] [N/A]", "0", None)],
)
def test_free_gpu_memory_is_that_of_the_fullest_visible_card(free, visible, expected, monkeypatch):
    monkeypatch.setattr(hardware, "_query_gpus", {"uuid": ["GPU-a1", "GPU-b2"], "memory.free": free.split()}.get)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.free_gpu_memory() == (expected and expected * MIB)


@pytest.mark.ray
@pytest.mark.usefixtures("one_pass")
def test_a_cluster_is_planned_by_its_nodes(source, output, fresh, monkeypatch, capsys):
    declare(huge := fresh(), (876_000, 721, 1440), (1, 721, 1440))
    write(source, data := noise((1024, 1024)), 512)
    with nodes.cluster() as cluster:
        where = {"address": cluster.address, "device": "cpu"}
        assert "if each worker will have that much" in refusal(tw.run, huge, output, peak, **where)
        cluster.add(cpus=2)
        wait_until(lambda: cluster.free("CPU") == 2)
        assert "the cluster's largest node" in refusal(tw.run, huge, output, peak, memory="100TiB", **where)
        assert not output.exists()
        monkeypatch.setattr(device, "DEFAULT_CPU_MEMORY", MIB)
        tw.run(source, output, tw.ops.copy, **where)
    assert "only as many workers as its memory holds" in capsys.readouterr().err
    assert_same(read(output), data)


@pytest.mark.parametrize(("shape", "status"), [((1 << 28,), 2), ((512, 512, 1024), 2), ((128, 128, 256), 0)])
def test_the_limit_on_chunks_holds_in_a_small_process(shape, status, source, output):
    zarr.create_array(source, shape=shape, chunks=(1,) * len(shape), dtype="u1")[(5,) * len(shape)] = 3

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (5 << 30, 5 << 30))

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}  # Threads reserve addresses.
    done = cli("run", source, output, "copy", "--inline", "--device=cpu", preexec_fn=limit, env=environment)
    assert done.returncode == status, done.stderr
    assert ("Keeping count of them takes about" in done.stderr) == (not output.exists()) == bool(status)
