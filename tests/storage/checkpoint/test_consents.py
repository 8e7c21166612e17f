"""Repeating a command never destroys what cannot be made again, and one consent covers one change."""

import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, half_done, noise, read, run, snapshot, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright.cluster.engine.stage_runner import StageRunner
from tilewright.storage.checkpoint.sink import Sink

ERODE = tw.ops.minimum(size=3)


@pytest.fixture
def data(source):
    write(source, data := noise((16, 16)) | 1, 4)
    return data


def refused(output, action, match):
    """The message of a refusal that leaves every file as it was."""
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=match) as caught:
        action()
    assert snapshot(output) == before
    return str(caught.value)


def consent_in(message):
    return re.search(r"add --accept ([\w:-]+)", message)[1]


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"dry_run": True}], ids=str)
def test_a_purged_source_leaves_a_finished_output_whole(options, data, source, output):
    run(source, output, ERODE)
    shutil.rmtree(source / "c")
    message = refused(output, lambda: run(source, output, ERODE, **options), "lacks 16 of the chunks")
    assert "16 of the result's chunks, of which 16 are finished" in message
    assert consent_in(message) == "missing-source"
    assert tw.status(output).state == "complete"
    assert_same(read(output), ndimage.minimum_filter(data, 3))


def test_a_chunk_that_was_never_read_is_missed_too(data, source, output):
    half_done(source, output, tw.ops.copy, tile=4)
    unread = next(key for key in ("c/3/3", "c/0/0") if not (output / key).exists())
    (source / unread).rename(source.with_name("kept"))
    refused(output, lambda: run(source, output, tw.ops.copy), f"{unread}.* of which 0 are finished")
    source.with_name("kept").rename(source / unread)
    assert run(source, output, tw.ops.copy).objects.reused == 8
    assert_same(read(output), data)


def test_with_consent_absent_chunks_are_fill_and_are_counted(data, source, output, capsys):
    run(source, output, ERODE)
    (source / "c/0/0").unlink()
    data[:4, :4] = 0
    result = run(source, output, ERODE, accept="missing-source")
    assert (result.objects.computed, result.absent) == (4, 1)
    assert "1 of 16 source chunks are absent" in capsys.readouterr().err
    assert_same(read(output), ndimage.minimum_filter(data, 3))
    assert run(source, output, ERODE).objects.computed == 0


@pytest.mark.parametrize("used_on", ["a change", "nothing"])
def test_a_requeued_command_does_not_carry_its_consent_to_later_changes(used_on, data, source, output):
    def command(*more):
        return run(source, output, ERODE, accept=["missing-source", *more])

    if used_on == "a change":
        run(source, output, ERODE)
        (source / "c/0/0").unlink()
    command()
    (source / "c/2/2").unlink()
    named = consent_in(refused(output, command, "covered only what it found"))
    (source / "c/3/3").rename(source.with_name("kept"))
    assert consent_in(refused(output, lambda: command(named), "lacks 2 of")) != named
    source.with_name("kept").rename(source / "c/3/3")
    assert command(named).objects.computed == 9

    # The very same loss, a second time.
    zarr.open_array(source)[8:12, 8:12] = 1
    command(named)
    (source / "c/2/2").unlink()
    assert consent_in(refused(output, lambda: command(named), "lacks 1 of")) != named


def test_one_consent_does_not_stand_for_another(data, source, output):
    run(source, output, ERODE)
    (source / "c/0/0").unlink()
    zarr.open_array(output)[15, 15] = 7
    both = refused(output, lambda: run(source, output, ERODE, accept="new-code"), "missing-source")
    assert "lost-edits" in both
    assert "missing-source" not in refused(output, lambda: run(source, output, ERODE, accept="missing-source"), "edits")
    invoke("run", source, output, "minimum", "size=3", "--inline", "--accept", "missing-source", "--accept=lost-edits")


@pytest.mark.parametrize(("given", "message"), [("missing", "Did you mean"), ("new-code:7", "ID"), (True, "cannot be")])
def test_a_wrong_consent_is_refused(given, message, data, source, output):
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, ERODE, accept=given)


def test_a_purge_during_the_run_stops_it_before_a_finished_chunk_is_replaced(data, source, output, monkeypatch):
    run(source, output, tw.ops.copy)
    zarr.open_array(source)[...] = data + 2
    original = StageRunner.run

    def purging(work, *arguments):
        if not work._begin.comparing:
            shutil.rmtree(source / "c/3")
        original(work, *arguments)

    monkeypatch.setattr(StageRunner, "run", purging)
    with pytest.raises(tw.TilewrightError, match=r"lacks 4 of the chunks.*--accept missing-source") as caught:
        run(source, output, tw.ops.copy, tile=4)
    assert caught.value.exit_status in (1, 2)
    assert_same(read(output)[12:], data[12:])


@pytest.mark.parametrize("role", ["input", "mask", "shard", "zip"])
def test_every_kind_of_source_is_missed(role, data, source, output, fresh):
    write(other := fresh(), data, 4, shards=8 if role == "shard" else None)
    add = tw.task(halo=0)(lambda tile, more: tile + more)
    packed = other.with_suffix(".zip")
    commands = {
        "input": lambda: run(source, output, add, inputs={"more": other}),
        "mask": lambda: run(source, output, ERODE, mask=other),
        "shard": lambda: run(other, output, ERODE),
        "zip": lambda: run(shutil.make_archive(packed.with_suffix(""), "zip", other), output, ERODE),
    }
    commands[role]()
    (other / "c/1/1").unlink()
    refused(output, commands[role], "lacks 1 of the")


def test_chunks_beyond_the_reach_of_a_region_may_go(data, source, output):
    run(source, output, ERODE, region=":4")
    shutil.rmtree(source / "c/3")
    assert run(source, output, ERODE, region=":4").objects.computed == 0
    (source / "c/1/0").unlink()
    refused(output, lambda: run(source, output, ERODE, region=":4"), "2 of the result's chunks")


def test_a_purge_that_takes_the_list_of_seen_chunks_too_is_refused(data, source, output):
    run(source, output, ERODE)
    (output / ".tilewright/seen").unlink()
    shutil.rmtree(source / "c/0")
    refused(output, lambda: run(source, output, ERODE), "may have been made from")
    shutil.rmtree(output / ".tilewright/ledger")
    refused(output, lambda: run(source, output, ERODE), "may have been made from")


def test_purged_coordinates_stay_in_the_output(source, output):
    xarray.Dataset({"v": ("x", np.arange(1.0, 5))}, {"x": [5, 6, 7, 8]}).to_zarr(source, zarr_format=2)
    run(source / "v", output, tw.ops.copy)
    (source / "x/0").unlink()
    refused(output, lambda: run(source / "v", output, tw.ops.copy), r"coordinates lack.*x/0")
    assert xarray.open_zarr(output).x.values.tolist() == [5, 6, 7, 8]


def test_of_many_sources_only_the_purged_one_is_refused(tmp_path):
    for name in "ab":
        write(tmp_path / f"in/{name}.zarr", noise((8, 8)) | 1, 4)
    words = "run", tmp_path / "in/*.zarr", tmp_path / "out/{name}.zarr", "copy", "--inline"
    invoke(*words)
    shutil.rmtree(tmp_path / "in/b.zarr/c")
    assert [each["state"] for each in invoke_json(*words, status=1)["outputs"]] == ["complete", "refused"]
    assert [each["state"] for each in invoke_json(*words, "--dry-run")["outputs"]] == ["planned", "refused"]
    assert read(tmp_path / "out/b.zarr").all()
    invoke(*words, "--accept", "missing-source")
    assert not read(tmp_path / "out/b.zarr").any()


@pytest.mark.parametrize("command", ["measure", "stats"])
def test_a_table_outlasts_its_source(command, data, source, tmp_path):
    (results := tmp_path / "results").mkdir()
    file = results / ("t.csv" if command == "measure" else "t.json")
    words = command, source, "--to", file, "--inline"
    invoke(*words)
    shutil.rmtree(source / "c/1")
    before = snapshot(results)
    assert "--accept missing-source" in invoke(*words, status=2).stderr
    assert snapshot(results) == before
    invoke(*words, "--accept", "missing-source")
    assert file.read_bytes() != before[file.name][0]
    file.unlink()
    assert file.name in invoke("status", file, status=1).stdout


@pytest.mark.parametrize("layout", [{}, {"shards": 8}, {"compressor": "none"}, {"zarr_format": 2}], ids=str)
def test_an_edit_of_the_output_is_kept_until_it_has_consent(layout, data, source, output):
    run(source, output, ERODE, **layout)
    zarr.open_array(output)[5, 5] = 12345
    refused(output, lambda: run(source, output, ERODE, overwrite=True, **layout), "rewritten 1 of the")
    with pytest.raises(tw.FailedError, match="Edited in") as caught:
        tw.verify(output)
    assert (len(caught.value.result.outputs[0].edited), caught.value.result.outputs[0].damaged) == (1, [])
    assert tw.status(output).state == "complete"
    zarr.open_array(source)[5, 5] = data[5, 5] = 1  # Nor does a change of its source excuse it.
    refused(output, lambda: run(source, output, ERODE, **layout), "--accept lost-edits")
    run(source, output, ERODE, accept="lost-edits", **layout)
    assert_same(read(output), ndimage.minimum_filter(data, 3))
    zarr.open_array(output)[5, 5] = 12345
    refused(output, lambda: run(source, output, ERODE, accept="lost-edits", **layout), r"lost-edits:\w{8}")


def test_an_edit_of_an_unfinished_output_is_kept_too(data, source, output):
    half_done(source, output, tw.ops.copy, tile=4)
    zarr.open_array(output)[0, 0] = 12345
    refused(output, lambda: run(source, output, tw.ops.copy), "c/0/0")


@pytest.mark.parametrize("place", ["an erased object", "an empty chunk", "a level", "outside the region"])
def test_corrections_of_labels_are_kept(place, source, output):
    mask = np.zeros((16, 16), "u1")
    mask[1:3, 1:3] = mask[9:11, 9:11] = 1
    write(source, mask, 4)

    def command(**options):
        return run(source, output, tw.ops.label, pyramid=1, region=":12", **options)

    command()
    level, cells, value = {
        "an erased object": (0, np.s_[:4, :4], 0),
        "an empty chunk": (0, np.s_[1, 13], 3),
        "a level": (1, np.s_[0, 0], 9),
        "outside the region": (0, np.s_[14, 14], 3),
    }[place]
    zarr.open_array(output / str(level))[cells] = value
    refused(output, command, "--accept lost-edits")
    (output / "0/c/2/2").write_bytes(b"damage")  # So that `verify` has the output say incomplete.
    with pytest.raises(tw.FailedError):
        tw.verify(output)
    refused(output, command, "1 of the chunks")
    command(accept="lost-edits")
    assert_same(read(output / "0"), ndimage.label(mask)[0].astype("u4"))


def test_a_copy_of_a_straggler_that_was_written_last_is_no_edit(data, source, output, monkeypatch):
    """Two workers store a unit with different bytes, and the second is killed before it records its own."""
    original = StageRunner.run

    def doubling(work, *arguments):
        work._announce_rewriting(0)
        original(work, *arguments)
        zarr.open_array(output)[:4, :4] = 7
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageRunner, "run", doubling)
        run(source, output, tw.ops.copy, tile=4)
    assert run(source, output, tw.ops.copy).objects.computed == 1
    assert_same(read(output), data)


def test_chunks_that_a_killed_run_rewrote_are_no_edits(data, source, output, monkeypatch):
    run(source, output, tw.ops.copy)
    zarr.open_array(source)[...] = data + 2
    with monkeypatch.context() as patch, pytest.raises(tw.FailedError):
        patch.setattr(Sink, "publish", lambda *_: 1 / 0)
        run(source, output, tw.ops.copy)
    assert (read(output) != data).any()
    run(source, output, tw.ops.copy)
    assert_same(read(output), data + 2)


@pytest.mark.parametrize("array", ["", "0", "1"], ids=["plain", "image", "level"])
def test_a_copy_that_lacks_chunks_is_not_complete_and_is_no_source(array, data, source, output, fresh):
    run(source, output, ERODE, pyramid=1 if array else False)
    shutil.copytree(output, copy := fresh())
    shutil.rmtree(copy / array / "c/1")
    status = invoke_json("status", copy, status=1)
    lost = 2 if array == "1" else 4
    assert status["objects"]["total"] - status["objects"]["done"] == len(status["outputs"][0]["missing"]) == lost
    with pytest.raises(tw.RefusedError, match=f"lacks {lost} of the chunks that the job which made it"):
        run(copy / array, later := fresh(), tw.ops.copy)
    assert not later.exists()
    assert run(copy / array, later, tw.ops.copy, accept="missing-source").absent == lost
    assert run(copy / array, later, tw.ops.copy).objects.computed == 0


def test_an_output_whose_absent_chunks_are_fill_is_a_source(source, output, fresh):
    write(source, np.array([0, 0, 5, 5, 1, 1], "u1"), 2)
    run(source, output, tw.ops.threshold(level=3))
    assert run(output, fresh(), tw.ops.copy).absent == 2


def test_consent_to_lose_an_edit_outlasts_a_kill(data, source, output, monkeypatch):
    run(source, output, tw.ops.copy)
    zarr.open_array(output)[5, 5] = 12345
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageRunner, "run", Mock(side_effect=KeyboardInterrupt))
        run(source, output, tw.ops.copy, accept="lost-edits")
    assert run(source, output, tw.ops.copy).objects.computed == 1
    assert_same(read(output), data)
