"""A task's halo is checked when its job is created."""

import contextlib
import time

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, half_done, lines, noise, read, run, snapshot, write
from support.commands import invoke

import tilewright as tw


def blur(halo, sigma=3, **declared):
    @tw.task(halo=halo, **declared)
    def smooth(tile):
        xp, ndi = tw.backend(tile)
        values = ndi.gaussian_filter(tile.astype("f4"), sigma)
        return values if tile.dtype.kind == "f" else xp.rint(values).astype(tile.dtype)

    return smooth


@tw.task(halo=0, dtype="float32")
def centred(tile):
    return (tile - tile.mean()).astype("f4")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32"])
@pytest.mark.parametrize("step", [blur(2), blur((12, 2)), centred], ids=["small", "small on one axis", "the mean"])
def test_a_wrong_halo_is_refused_before_anything_is_written(step, dtype, source, output):
    write(source, noise((64, 64), "uint8").astype(dtype), 16)
    with pytest.raises(tw.RefusedError, match=r"depends on the tiling.*--no-check"):
        run(source, output, step)
    assert not output.exists()


def test_a_huge_value_for_missing_cells_hides_no_wrong_halo(source, output):
    @tw.task(halo=2)
    def smooth(tile):
        xp, ndi = tw.backend(tile)
        return xp.where(tile > 1e19, tile, ndi.gaussian_filter(xp.where(tile > 1e19, 0, tile), 3))

    write(source, np.where(noise((64, 64), "u1") < 20, 1e20, noise((64, 64), "f4")).astype("f4"), 16)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, smooth)


def test_the_errors_of_a_mask_are_not_taken_for_rounding(source, output):
    write(source, (noise((256, 256), "u1") < 12).astype("u1"), 256)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, tw.task(halo=0)(lambda tile: tw.backend(tile)[1].binary_dilation(tile).astype("u1")))


def test_nor_is_anything_deleted(source, output):
    write(source, noise((64, 64), "f4"), 16)
    run(source, output, tw.ops.copy)
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, blur(2), overwrite=True)
    assert snapshot(output) == before


@pytest.mark.parametrize("layout", [{}, {"compressors": None}, {"shards": 1024}, {"fill_value": 9}], ids=str)
def test_the_sample_is_taken_where_the_data_is(layout, source, output):
    data = np.zeros((2048, 2048), "f4")
    data[1900:1906, 30:36] = 100
    write(source, data, 512, **layout)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, blur(2))


def test_a_later_step_hides_no_wrong_halo_and_an_earlier_one_makes_none(source, output):
    write(source, noise((64, 64), "f4"), 16)
    with pytest.raises(tw.RefusedError, match="smooth depends"):
        run(source, output, tw.ops.downsample(factor=2), blur(2), tw.ops.threshold(level=1e6))
    run(source, output, blur(9, tolerance=0.01), tw.task(halo=0)(lambda tile: tile * 1000 % 1))


def test_a_task_that_drops_an_axis_is_checked_along_the_others(source, output):
    write(source, noise((3, 32, 32), "f4"), 8)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, tw.task(halo=0, drop_axes=0)(lambda tile: tile.max(axis=0) - tile.min()))


@pytest.mark.parametrize(("every", "by", "passes"), [(200, 1, True), (20, 1, False), (200, 2, False)])
def test_integers_may_differ_by_one_in_a_few_cells(every, by, passes, source, output):
    @tw.task(halo=0)
    def rounded(tile):
        return tile + (by * (tile % every == 0) * (tile.size < 4096)).astype(tile.dtype)

    write(source, np.arange(1, 4097, dtype="i2").reshape(64, 64), 64)
    with contextlib.nullcontext() if passes else pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, rounded)
    assert output.exists() == passes


def test_a_tolerance_admits_a_practical_halo(source, output):
    write(source, data := noise((64, 64), "f4"), 16)
    for declared, message in ((1e-4, "depends on the tiling"), (2, "from 0 to 1")):
        with pytest.raises(tw.RefusedError, match=message):
            run(source, output, blur(8, tolerance=declared))
    run(source, output, blur(8, tolerance=0.02))
    expected = ndimage.gaussian_filter(data, 3)
    assert np.abs(read(output) - expected).max() < 0.02 * np.ptp(expected)
    assert run(source, output, blur(8, tolerance=0.5)).objects.computed == 0  # It is no part of the job.


def random(tile):
    return tile + tw.backend(tile)[0].asarray(np.random.default_rng().random(tile.shape, "f4"))


def particular(tile):
    if tile.shape != (16, 16):
        raise ValueError("only whole chunks")
    return tile


def slow(tile):
    time.sleep(1 if tile.shape != (16, 16) else 0)
    return tile


@pytest.mark.parametrize(
    ("function", "remark"), [(random, "two answers"), (particular, "only whole chunks"), (slow, "took too long")]
)
def test_a_task_that_cannot_be_checked_runs_all_the_same(function, remark, source, output, monkeypatch, capsys):
    if function is slow:
        monkeypatch.setattr("tilewright.cluster.engine.halo_check.CHECK_SECONDS", 0.2)
    write(source, data := noise((32, 32), "f4"), 16)
    run(source, output, tw.task(halo=0)(function), tile=16)
    assert remark in capsys.readouterr().err
    assert np.abs(read(output) - data).max() <= 1.001


def test_it_is_checked_once_for_a_job_and_for_many_sources(tmp_path, capsys):
    for name in "abcdef":
        write(tmp_path / f"in/{name}.zarr", noise((16, 16), "f4"), 4)
    half_done(tmp_path / "in/a.zarr", tmp_path / "one", blur(12), tile=4)
    assert "Check passed" in capsys.readouterr().err
    run(tmp_path / "in/a.zarr", tmp_path / "one", blur(12))
    assert "Check" not in capsys.readouterr().err
    run(tmp_path / "in/a.zarr", tmp_path / "one", blur(12), check=True)
    assert "Check passed" in capsys.readouterr().err
    run(tmp_path / "in/*.zarr", tmp_path / "out/{name}", blur(12))
    assert capsys.readouterr().err.count("Check passed") == 1


def test_new_code_is_checked_again(source, output):
    write(source, noise((32, 32), "f4"), 8)
    half_done(source, output, blur(4, sigma=1), tile=8)
    with pytest.raises(tw.RefusedError, match="depends on the tiling"):
        run(source, output, blur(4, sigma=3), accept="new-code")


def test_no_check_calls_the_task_on_its_tiles_alone(source, output, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import tilewright as tw\n@tw.task(halo=0)\ndef lowest(tile, log: str):\n"
        "    print(tile.size, file=open(log, 'a'))\n    return tile * 0 + tile.min()"
    )
    write(source, np.arange(1, 9, dtype="u1"), 4)
    words = "run", source, output, f"{tmp_path}/steps.py:lowest", f"log={tmp_path}/log", "--inline", "--tile", 4
    invoke(*words, "--no-check")
    assert lines(tmp_path / "log") == ["4", "4"]
    assert_same(read(output), np.repeat([1, 5], 4).astype("u1"))
