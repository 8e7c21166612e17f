"""Cuts the power at every storage operation of a run in turn, and resumes from what the disk may then hold."""

import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from support import assert_same, chunk_files, noise, read, run, write
from support.groups import opened
from support.power_cuts import recording, restore

import tilewright as tw
from tilewright.storage.checkpoint import lease

HISTORIES = ["fresh", "edited source", "another job"]
LAYOUTS = [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (2, 4)}]
# Python writes every shard, and plain chunks too after the native library has met an error.
CASES = [(history, layout, "as installed") for history in HISTORIES for layout in LAYOUTS]
CASES += [("edited source", {"zarr_format": 3}, "after errors")]
CASES += [("edited output", {"zarr_format": 3}, "as installed")]


def says_complete(path):
    """An array without the mark looks like any other program's, and so complete."""
    try:
        return zarr.open_array(path, mode="r").attrs.get("tilewright", {}).get("state") != "incomplete"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize(("history", "layout", "build"), CASES, ids=str)
@pytest.mark.exhaustive
def test_a_power_cut_at_any_operation_resumes_to_the_clean_result(
    history, layout, build, source, tmp_path, fresh, monkeypatch, request
):
    if build == "after errors":
        request.getfixturevalue("python_io")
    (root := tmp_path / "disk").mkdir()
    output, step = root / "new" / "out.zarr", tw.ops.minimum(size=(1, 2))
    options = {"compressor": "none", "overwrite": history == "another job", "quiet": True, "device": "cpu", **layout}
    array = write(source, noise((10, 4)) | 1, 2)
    if history != "fresh":
        run(source, output, tw.ops.copy if history == "another job" else step, **options)
    if history == "edited output":
        zarr.open_array(output)[9, 0] = 77
        os.utime(source / "c/4/1")
    if history.startswith("edited"):  # The consent of the first attempt must last, however far that got.
        options["accept"] = ["missing-source", "lost-edits"]
    earlier = read(output) if history != "fresh" else None
    array[:2] = 0  # These chunks have no source now, so the driver removes them.
    array[6:8, ::2] = 0  # These come out empty, so a worker does.
    array[2, 3] = 1
    run(source, clean := fresh(), step, **options)

    before = chunk_files(output)
    with recording(root) as recorder:
        run(source, output, step, tile=2, **options)
    assert len(recorder.pictures) > 15
    native = {key.removeprefix("new/out.zarr/") for key in recorder.written_natively()}
    if build == "as installed" and "shards" not in layout:
        assert native == {key for key, file in chunk_files(output).items() if file != before.get(key)} != set()
    else:
        assert not native
    # A run that has returned is complete whatever happens next.
    restore(recorder.durable(), root)
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    assert says_complete(output)
    assert run(source, output, step, **options).objects.computed == 0

    expected, expected_files = read(clean), {key: value[0] for key, value in chunk_files(clean).items()}
    for picture in recorder.pictures:
        restore(picture, root)
        if says_complete(output):
            assert any(np.array_equal(read(output), whole) for whole in (expected, earlier))
        recorded = (
            tw.status(output).objects.done if history == "fresh" and (output / ".tilewright/job.json").exists() else 0
        )
        result = run(source, output, step, **options)
        assert result.objects.reused >= recorded
        assert {key: value[0] for key, value in chunk_files(output).items()} == expected_files
        assert_same(zarr.open_array(output, mode="r")[...], expected)
        assert not list((output / ".tilewright/tmp").iterdir())


@tw.task(halo=0)
def busy(tile, *, folder: str):
    """It gives other bytes each time, and reads much that changes from run to run."""
    Path("/proc/uptime").read_text()
    with tempfile.NamedTemporaryFile(dir=folder) as scratch:
        Path(scratch.name).read_bytes()
    with open(f"{folder}/cache", "a") as cache:
        cache.write("x")
    return tile // 256 * 256 + len(Path(folder, "cache").read_text()) % 256


@pytest.mark.exhaustive
def test_a_task_that_is_cut_off_while_recomputing_needs_no_consent(source, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    (tmp_path / "cache").touch()
    array, output, step = write(source, noise(6) | 256, 2), root / "out.zarr", busy(folder=str(tmp_path))
    options = {"device": "cpu", "tile": 2, "quiet": True, "check": False}
    with recording(root) as recorder:
        run(source, output, step, **options)
        recomputing = len(recorder.pictures)
        array[:4] = 512, 768, 1024, 1280
        os.utime(source / "c/2")
        assert run(source, output, step, **options).objects.computed == 2
    assert 15 < recomputing < len(recorder.pictures) - 10
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    for picture in recorder.pictures:
        restore(picture, root)
        assert run(source, output, step, **options).outputs[0].code_changes == []
        assert_same(zarr.open_array(output)[...] // 256, array[...] // 256)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("history", ["fresh", "edited source", "another job"])
@pytest.mark.exhaustive
def test_a_power_cut_never_shows_xarray_a_wrong_complete(history, zarr_format, source, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    given, output, expected = source / "v", root / "out.zarr", [1, 2, 0, 0]
    encoding = {"chunks": (2,), "_FillValue": None} | ({"fill_value": 0} if zarr_format == 3 else {})
    made = xarray.Dataset({"v": ("x", np.array(expected, "f4"))})
    made.to_zarr(source, zarr_format=zarr_format, consolidated=False, encoding={"v": encoding})
    options = {"overwrite": history == "another job", "quiet": True, "device": "cpu", "tile": 2}
    whole = [expected]
    if history != "fresh":
        zarr.open_array(given)[::3] = 9
        run(given, output, tw.ops.copy if history == "edited source" else tw.ops.rescale(offset=1), **options)
        whole.append(opened(output)["v"].values.tolist())
        zarr.open_array(given)[:] = expected
        options["accept"] = "missing-source"
    with recording(root) as recorder:
        run(given, output, tw.ops.copy, **options)
    assert len(recorder.pictures) > 15
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    # The test above covers the checkpoint's own states, so one picture will do for each that a reader can tell apart.
    visible = {
        frozenset((key, data) for key, (data, _) in picture.items() if ".tilewright" not in key): picture
        for picture in recorder.pictures
    }
    for picture in visible.values():
        restore(picture, root)
        shown = {}
        for consolidated in (True, False):
            try:
                with warnings.catch_warnings(action="ignore"):
                    found = xarray.open_zarr(output, chunks=None, consolidated=consolidated)["v"]
            except (FileNotFoundError, KeyError, ValueError):  # There is no group or variable yet.
                continue
            shown[consolidated] = found.attrs["tilewright"]["state"], found.values.tolist()
        if any(state == "complete" for state, _ in shown.values()):
            assert all(values in whole for _, values in shown.values())
        if history == "fresh":
            assert all(np.isnan(values[0]) or values[0] == 1 for _, values in shown.values())
        run(given, output, tw.ops.copy, **options)
        found = opened(output)["v"]
        assert (found.attrs["tilewright"]["state"], found.values.tolist()) == ("complete", expected)
