"""When a source has grown, the same command extends the output."""

import numpy as np
import pytest
import xarray
import zarr
from support import MODES, assert_same, chunk_files, noise, read, run, snapshot, write
from support.cubes import climate, computed, open_dataset, random_shape, stage_count
from support.power_cuts import recording, restore

import tilewright as tw
from tilewright.ops import affine, copy, downsample, gaussian, label, maximum, reduce, select, threshold, uniform
from tilewright.storage.checkpoint import lease
from tilewright.storage.conventions.datasets import variables
from tilewright.tasks.planning.datasets import planner as dataset_planner

pytestmark = pytest.mark.filterwarnings("ignore:.*Consolidated metadata")


@tw.task(halo=0, dtype="float32")
def by_length(tile, context):
    return tile / np.float32(context.shape[0])


CHAINS = [
    *([uniform(3, mode=mode)] for mode in MODES),
    [downsample(2), maximum(3)],
    [select("1::2,:2"), maximum(3, mode="wrap")],
    [reduce(0)],
    [reduce(1, "max")],
    [affine(0.5), uniform(3)],
    [affine([[1, 0.4], [0, 1]])],
    [threshold(30000), label],
    [by_length],
]


@pytest.mark.parametrize("seed", range(len(CHAINS)))
def test_the_result_is_that_of_a_new_job(seed, source, output, fresh):
    random, steps = np.random.default_rng(seed), CHAINS[seed]
    shape, chunks = random_shape(random, 2, 12, 16), random_shape(random, 2, 3, 5)
    array = write(source, noise(shape), chunks, shards=tuple(2 * n for n in chunks) if seed % 3 == 0 else None)
    options = {"chunks": 4, "shards": 8 if seed % 5 == 0 else "none"}
    run(source, output, *steps, **options)
    for axis in (0, 1):
        more = [int(random.integers(1, 7)) if each == axis else n for each, n in enumerate(array.shape)]
        if random.random() < 0.5:
            array.append(noise(more, seed=seed), axis)
        else:  # No chunk of the source changes.
            array.resize(tuple(n + more[axis] * (each == axis) for each, n in enumerate(array.shape)))
        run(source, output, *steps, **options)
        run(source, anew := fresh(), *steps, **options)
        assert_same(read(output), read(anew))
    assert tw.verify(output).state == "complete"


@pytest.mark.parametrize("axis", [0, 1])
def test_only_new_chunks_and_those_near_the_old_end_or_an_edit_are_computed(axis, source, output):
    array = write(source, noise((16, 16)), 4)
    run(source, output, maximum(3))
    zarr.open_array(output).attrs["note"] = "mine"
    array.append(noise((4, 16) if axis == 0 else (16, 4)), axis)
    array[0, 0] = 7
    before = snapshot(output)
    assert run(source, output, maximum(3), dry_run=True).plan["shape"] == list(array.shape)
    assert snapshot(output) == before
    assert computed(run(source, output, maximum(3))) == 4 + 4 + 4
    assert computed(run(source, output, maximum(3))) == 0
    assert zarr.open_array(output).attrs["note"] == "mine"


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_dataset_grows_with_its_coordinates(zarr_format, source, output, fresh):
    whole = climate(15)
    whole.isel(time=slice(12)).to_zarr(source, zarr_format=zarr_format)
    run(source, output, gaussian(1))
    whole.drop_vars("depth").isel(time=slice(12, None)).to_zarr(source, append_dim="time")
    assert run(source, output, gaussian(1)).objects.computed == 2 * 2
    run(source, anew := fresh(), gaussian(1))
    xarray.testing.assert_equal(open_dataset(output), open_dataset(anew))
    xarray.testing.assert_equal(open_dataset(output)["time"], whole["time"])


@pytest.mark.parametrize("step", [gaussian(1), select(time="1:", lat="2:")])
def test_a_carried_variable_may_grow_large(step, source, output, monkeypatch):
    for module in (dataset_planner, variables):
        monkeypatch.setattr(module, "LARGE_BYTES", 100)
    whole = climate(15).drop_vars("depth")
    whole.isel(time=slice(12)).to_zarr(source)
    run(source, output, step)
    whole.isel(time=slice(12, None)).to_zarr(source, append_dim="time")
    run(source, output, step)
    result = open_dataset(output)
    xarray.testing.assert_equal(result["index"], whole["index"][-result.sizes["time"] :])
    assert tw.verify(output).state == "complete"


def test_a_pyramid_grows(source, output, fresh):
    array = write(source, noise((3, 16, 16)), (1, 8, 8), dimension_names="tyx")
    first = run(source, output, copy, pyramid=1)
    array.append(noise((1, 16, 16), seed=1))
    assert 3 * run(source, output, copy, pyramid=1).objects.computed == first.objects.computed
    run(source, anew := fresh(), copy, pyramid=1)
    for level in "01":
        assert_same(read(output / level), read(anew / level))


def test_a_mean_may_outgrow_its_passes(source, output):
    array, stages = write(source, noise((8, 32, 32), "float32"), (1, 32, 32)), []
    for more in (0, 64, 1, 240):
        array.append(np.zeros((1, 32, 32), "float32") if more == 1 else noise((more, 32, 32), "float32", more))
        stages.append(stage_count(run(source, output, reduce(0), memory="512KiB")))
        np.testing.assert_allclose(read(output), array[...].mean(0, "float64"), rtol=1e-6)
    assert stages[0] == 1 < stages[1] < stages[3]
    assert tw.verify(output).state == "complete"


def test_a_rechunked_output_grows(source, output):
    array, options = write(source, noise((256, 32, 32), "float32"), (1, 32, 32)), {"chunks": (128, 8, 8)}
    assert stage_count(run(source, output, copy, memory="512KiB", **options)) > 1
    array.append(noise((3, 32, 32), "float32", 1))
    assert computed(run(source, output, copy, **options)) == 16
    assert_same(read(output), array[...])


def test_a_deconvolved_block_whose_halo_ends_just_before_the_old_end_is_computed_again(source, output, fresh):
    array, step = write(source, noise((20, 8), "float32"), 4), tw.ops.deconvolve(np.ones((7, 1)), 3, halo=3, block=8)
    run(source, output, step)
    array.append(noise((12, 8), "float32", 1))
    run(source, output, step)
    run(source, anew := fresh(), step)
    assert_same(read(output), read(anew))


def test_edits_and_vanished_chunks_still_need_consent(source, output):
    array = write(source, noise((6, 8)), 4)
    run(source, output, copy)
    array.append(noise((6, 4)), axis=1)
    zarr.open_array(output)[5, 7] = 1
    (source / "c/1/0").unlink()
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"(?s)c/1/0.*c/1/1"):
        run(source, output, copy)
    assert snapshot(output) == before
    run(source, output, copy, accept=["missing-source", "lost-edits"])
    assert_same(read(output), array[...])


@pytest.mark.parametrize(
    ("step", "options", "length", "message"),
    [
        (copy, {}, 6, "shape was 8,8, now 6,8"),
        (copy, {"chunks": (-1, 4)}, 9, "chunks was 8,4, now 9,4"),
        (select("-2:"), {}, 9, "index was"),
    ],
)
def test_what_cannot_be_extended_is_another_job(step, options, length, message, source, output):
    array = write(source, noise((8, 8)), 4)
    run(source, output, step, **options)
    array.resize((length, 8))
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step, **options)


@pytest.mark.parametrize("length", [6, 7])  # In the same grid of chunks, and in a larger one.
@pytest.mark.exhaustive
def test_a_power_cut_at_any_operation_resumes_to_the_grown_result(length, source, tmp_path, fresh, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    output, step, options = root / "out.zarr", tw.ops.minimum((1, 3)), {"device": "cpu", "quiet": True}
    array = write(source, noise((4, 5)) | 1, 2, compressors=None)
    run(source, output, step, **options)
    earlier = read(output)
    array.resize((4, length))
    run(source, clean := fresh(), step, **options)
    with recording(root) as recorder:
        run(source, output, step, **options)
    assert len(recorder.pictures) > 15
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    expected = {key: value[0] for key, value in chunk_files(clean).items()}
    for picture in recorder.pictures:
        restore(picture, root)
        if (stored := zarr.open_array(output, mode="r")).attrs["tilewright"]["state"] == "complete":
            assert any(np.array_equal(stored[...], whole) for whole in (earlier, read(clean)))
        assert run(source, output, step, **options).objects.reused >= 2
        assert {key: value[0] for key, value in chunk_files(output).items()} == expected
