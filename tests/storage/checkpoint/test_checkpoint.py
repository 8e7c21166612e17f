"""The store as the checkpoint: what a rerun computes, and what it refuses."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, chunk_files, noise, read, run, run_accepting, snapshot, write

import tilewright as tw
from tilewright.cluster.engine.stage_runner import StageRunner
from tilewright.storage.checkpoint.ledger import Ledger
from tilewright.storage.stores import disk, retry
from tilewright.storage.stores.folder import FileReader

ERODE = tw.ops.minimum(size=3)


@pytest.fixture
def data(source):
    write(source, data := noise((20, 20)) | 1, 4)
    return data


def rewritten(output, action):
    """The keys whose files `action` replaces or removes, after checking the count that it reports."""
    before, result = chunk_files(output), action()
    after = chunk_files(output)
    keys = {key for key in before | after if before.get(key) != after.get(key)}
    assert result.objects.computed == len(keys)
    assert result.objects.reused == result.objects.total - len(keys)
    return keys


def test_chunks_that_are_all_fill_count_as_done(source, output):
    write(source, np.array([0, 0, 1, 1], "u1"), 2, fill_value=0)
    assert [run(source, output, tw.ops.copy).objects.computed for _ in range(2)] == [2, 0]
    assert list(chunk_files(output)) == ["c/1"]


def test_a_short_chunk_and_a_deleted_one_are_recomputed(data, source, output, capsys):
    run(source, output, ERODE)
    os.truncate(output / "c/0/1", 5)
    (output / "c/4/4").unlink()
    assert rewritten(output, lambda: run(source, output, ERODE, tile=20)) == {"c/0/1", "c/4/4"}
    assert_same(read(output), ndimage.minimum_filter(data, 3))
    said = capsys.readouterr().err
    assert "damaged: c/0/1" in said
    assert "missing: c/4/4" in said


@pytest.mark.parametrize(("mode", "rows"), [("reflect", (0, 1)), ("wrap", (4, 0, 1))])
def test_an_edited_source_chunk_recomputes_just_its_halo(mode, rows, data, source, output, capsys):
    step = tw.ops.minimum(size=3, mode=mode)
    run(source, output, step)
    zarr.open_array(source)[:4, 8:12] = data[:4, 8:12] = 1
    assert rewritten(output, lambda: run(source, output, step)) == {f"c/{y}/{x}" for y in rows for x in (1, 2, 3)}
    assert_same(read(output), ndimage.minimum_filter(data, 3, mode=mode))
    assert "source changed" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_any_edit_of_the_source_is_caught_up_with(seed, source, output):
    random = np.random.default_rng(seed)
    shape, chunks = (tuple(random.integers(1, most, 2).tolist()) for most in (30, 6))
    array = write(source, noise(shape), chunks, shards=(2 * chunks[0], chunks[1]) if seed % 2 else None)
    modes = random.choice(["wrap", "mirror"], 2).tolist()
    steps = [tw.ops.maximum(size=(3, 6), mode=mode) for mode in modes]
    layout = {"chunks": 3, "shards": 6 if seed % 3 else "none"}
    run(source, output, *steps, **layout)
    for value in (65535, 0):
        y, x = random.integers(shape)
        array[y : y + 7, x : x + 7] = value
        run_accepting(source, output, *steps, **layout, tile=3 * random.integers(1, 4))
        expected = array[...]
        for mode in modes:
            expected = ndimage.maximum_filter(expected, (3, 6), mode=mode)
        assert_same(read(output), expected)


@pytest.mark.parametrize("shards", ["none", 4])
def test_a_chunk_whose_result_becomes_all_fill_is_removed(shards, data, source, output):
    run(source, output, tw.ops.copy, shards=shards)
    zarr.open_array(source)[:4, :4] = 0
    assert rewritten(output, lambda: run_accepting(source, output, tw.ops.copy, shards=shards)) == {"c/0/0"}
    assert not (output / "c/0/0").exists()


def test_a_chunk_that_appears_where_there_should_be_none_is_removed(source, output):
    write(source, np.array([0, 0, 1, 1], "u1"), 2)
    run(source, output, tw.ops.copy)
    shutil.copy(output / "c/1", output / "c/0")
    run(source, output, tw.ops.copy, accept="lost-edits")
    assert read(output).tolist() == [0, 0, 1, 1]


def after_each_pass(monkeypatch, action):
    original = StageRunner.run
    monkeypatch.setattr(StageRunner, "run", lambda *arguments: (original(*arguments), action()))


def test_a_source_edited_mid_run_is_recomputed_before_complete(data, source, output, monkeypatch):
    def edit_once():
        assert zarr.open_array(output).attrs["tilewright"]["state"] == "incomplete"
        if data[0, 0]:
            zarr.open_array(source)[0, 0] = data[0, 0] = 0

    after_each_pass(monkeypatch, edit_once)
    for _ in range(2):  # The second time the output was complete, and must stop saying so.
        zarr.open_array(source)[0, 0] = data[0, 0] = 9
        run(source, output, ERODE)
        assert_same(read(output), ndimage.minimum_filter(data, 3))


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda source: os.utime(source / "c/0/0", ns=(0, np.random.randint(1 << 60))), "keeps changing"),
        (lambda source: zarr.open_array(source).resize((24, 20)), "rewritten during the run"),
        (lambda source: shutil.rmtree(source, ignore_errors=True), "does not see|went away"),
    ],
)
def test_a_source_that_will_not_hold_still_is_never_complete(meddle, message, data, source, output, monkeypatch):
    after_each_pass(monkeypatch, lambda: meddle(source))
    with pytest.raises(tw.FailedError, match=message):
        run(source, output, ERODE)
    assert tw.status(output).state == "failed"


def test_a_half_copied_output_keeps_what_arrived(data, source, output, fresh):
    run(source, output, ERODE)
    shutil.copytree(output, copy := fresh(), copy_function=shutil.copyfile)  # Every stamp is new.
    shutil.rmtree(copy / "c/3")
    assert rewritten(copy, lambda: run(source, copy, ERODE)) == {f"c/3/{x}" for x in range(5)}
    assert_same(read(copy), read(output))


def test_source_and_output_may_move_together(tmp_path):
    write(tmp_path / "a/in.zarr", noise((8, 8)), 4)
    run(tmp_path / "a/in.zarr", tmp_path / "a/out.zarr", ERODE)
    (tmp_path / "a").rename(tmp_path / "b")
    assert run(tmp_path / "b/in.zarr", tmp_path / "b/out.zarr", ERODE).objects.computed == 0


def test_changed_parameters_are_refused_by_name(data, source, output):
    run(source, output, tw.ops.gaussian(sigma=2))
    shutil.rmtree(output / "c/2")
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"gaussian \(step 1\) sigma was 2.0,2.0, now 1.9,1.9.*--overwrite"):
        run(source, output, tw.ops.gaussian(sigma=1.9))
    with pytest.raises(tw.RefusedError, match=r"steps were gaussian \(step 1\); now minimum"):
        run(source, output, ERODE)
    with pytest.raises(tw.RefusedError, match="chunks was 4,4, now 5,5"):
        run(source, output, tw.ops.gaussian(sigma=2), chunks=5)
    with pytest.raises(tw.RefusedError, match=r"source was .*in.zarr, now .*twin"):
        run(shutil.copytree(source, source.with_name("twin")), output, tw.ops.gaussian(sigma=2))
    assert snapshot(output) == before
    assert run(source, output, tw.ops.gaussian((2.0, 2), truncate=4, dtype=np.uint16)).objects.computed == 5


def test_a_changed_file_parameter_is_refused_and_version_stands_for_the_code(data, source, output, tmp_path):
    @tw.task(halo=0, version=1)
    def scale(tile, weights: Path):
        return tile // int(weights.read_text())

    (weights := tmp_path / "weights").write_text("2")
    run(source, output, scale(weights=weights))

    @tw.task(halo=0, version=1)
    def scale(tile, weights: Path):
        return tile // int(weights.read_bytes())

    assert run(source, output, scale(weights=weights.rename(tmp_path / "moved"))).objects.computed == 0
    weights.write_text("3")
    with pytest.raises(tw.RefusedError, match="weights content changed"):
        run(source, output, scale(weights=weights))


def test_overwrite_replaces_another_job_and_resumes_the_same(data, source, output):
    run(source, output, tw.ops.copy, chunks=2, zarr_format=2)
    assert run(source, output, ERODE, overwrite=True).objects.computed == 25
    assert {path.name for path in output.iterdir()} == {".tilewright", "c", "zarr.json"}
    assert run(source, output, ERODE, overwrite=True).objects.computed == 0
    assert_same(read(output), ndimage.minimum_filter(data, 3))


@pytest.mark.parametrize("stray", ["thesis.tex", "c/0/notes.txt", "2024/06/photo.jpg", "scan.tif.partial"])
@pytest.mark.parametrize("is_zarr", [False, True])
def test_overwrite_deletes_nothing_but_a_zarr_store(stray, is_zarr, data, source, output):
    if is_zarr:
        write(output, data, 4)
    (output / stray).parent.mkdir(parents=True, exist_ok=True)
    (output / stray).write_text("precious")
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match="not just a Zarr store"):
        run(source, output, ERODE, overwrite=True)
    assert snapshot(output) == before


def test_overwrite_replaces_another_programs_array(data, source, output):
    write(output, data, 5)
    with pytest.raises(tw.RefusedError, match="not the output of a Tilewright job"):
        run(source, output, tw.ops.copy)
    run(source, output, tw.ops.copy, overwrite=True)
    assert_same(read(output), data)


def test_users_attributes_survive_but_a_resized_output_is_not_this_jobs(data, source, output):
    run(source, output, ERODE)
    zarr.open_array(output).attrs.put({"note": "mine"})
    (output / "c/0/0").unlink()
    run(source, output, ERODE)
    assert zarr.open_array(output).attrs["note"] == "mine"
    zarr.open_array(output).resize((40, 20))
    with pytest.raises(tw.RefusedError, match="metadata was changed"):
        run(source, output, ERODE)


def test_an_unfinished_output_is_no_source(data, source, output, fresh):
    run(source, output, ERODE)
    (output / "c/0/0").unlink()
    with pytest.raises(tw.FailedError):
        tw.verify(output)
    with pytest.raises(tw.RefusedError, match="unfinished output of another job"):
        run(output, fresh(), tw.ops.copy)


def test_a_newer_format_is_refused_even_with_overwrite(data, source, output):
    run(source, output, ERODE)
    record = output / ".tilewright/job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    for attempt in (lambda: run(source, output, ERODE, overwrite=True), lambda: tw.status(output)):
        with pytest.raises(tw.RefusedError, match=r"format 3.*Upgrade"):
            attempt()


@pytest.mark.parametrize("shards", ["none", 8])
def test_verify_finds_silent_damage_and_the_next_run_mends_it(shards, data, source, output):
    run(source, output, ERODE, compressor="none", shards=shards)
    assert tw.verify(output).state == "complete"
    victim = output / "c/1/2"
    status, content = victim.stat(), victim.read_bytes()
    victim.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    os.utime(victim, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(tw.FailedError, match="c/1/2") as caught:
        tw.verify(output)
    assert caught.value.result.outputs[0].damaged == ["c/1/2"]
    assert tw.status(output).state == "failed"
    assert rewritten(output, lambda: run(source, output, ERODE, compressor="none", shards=shards)) == {"c/1/2"}
    assert_same(read(output), ndimage.minimum_filter(data, 3))


def test_a_damaged_ledger_batch_loses_only_its_own_records(data, source, output, monkeypatch):
    monkeypatch.setattr(Ledger, "compact", lambda *arguments: None)
    run(source, output, ERODE)
    for key in ("c/0/0", "c/1/1"):
        (output / key).unlink()
    known = set((output / ".tilewright/ledger/0").iterdir())
    run(source, output, ERODE)
    batch = min(set((output / ".tilewright/ledger/0").iterdir()) - known, key=lambda path: path.stat().st_size)
    content = batch.read_bytes()
    held = (len(content) - 64) // 56
    damages = [content[:cut] for cut in range(len(content))] + [content + b"\0", bytes(len(content))]
    damages += [content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :] for at in range(len(content))]
    for damaged in damages:
        batch.write_bytes(damaged)
        assert tw.status(output).objects.done == 25 - held
    assert run(source, output, ERODE).objects.computed == held in (1, 2)


def test_a_reader_lists_again_when_a_compaction_takes_a_batch(data, source, output, monkeypatch):
    run(source, output, ERODE)
    load, folder = Ledger.load, output / ".tilewright/ledger/0"

    def racing(ledger, name):
        if not name.endswith("merged"):
            (folder / name).rename(folder / f"{name}merged")
        return load(ledger, name)

    monkeypatch.setattr(Ledger, "load", racing)
    assert tw.status(output).objects.done == 25


@pytest.mark.parametrize("compressor", ["none", "zstd", "blosc", "gzip"])
@pytest.mark.parametrize("shards", ["none", 4])
def test_a_corrupt_source_chunk_is_named(compressor, shards, data, source, fresh):
    """Cut short, so the host's guard stops it before any GPU."""
    run(source, source := fresh(), tw.ops.copy, compressor=compressor, shards=shards)
    content = (source / "c/2/3").read_bytes()
    (source / "c/2/3").write_bytes(content[:-3])
    with pytest.raises(tw.FailedError, match=f"{source}/c/2/3 is corrupt") as caught:
        run(source, output := fresh(), tw.ops.copy, tile=4)
    assert (caught.value.result.objects.done, caught.value.result.objects.failed) == (24, 1)
    (source / "c/2/3").write_bytes(content)
    assert run(source, output, tw.ops.copy).objects.computed == 1


def flaky(monkeypatch, owner, name, number, fails):
    """Makes `owner.name` raise that errno on the calls that `fails` picks by their count."""
    original, calls = getattr(owner, name), []

    def attempt(*arguments):
        calls.append(None)
        if fails(len(calls)):
            raise OSError(number, os.strerror(number))
        return original(*arguments)

    monkeypatch.setattr(owner, name, attempt)


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("shards", ["none", 8])
@pytest.mark.parametrize(
    ("owner", "name"), [(disk, "write"), (disk, "sync"), (disk, "place"), (disk, "link"), (FileReader, "read")]
)
def test_passing_storage_errors_are_retried(owner, name, shards, data, source, output, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.001,) * 4)
    flaky(monkeypatch, owner, name, errno.EIO, lambda call: call in (3, 4, 10, 15, 16, 23))
    run(source, output, ERODE, shards=shards, tile=4)
    assert_same(read(output), ndimage.minimum_filter(data, 3))


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize(("number", "after"), [(errno.ENOSPC, 20), (errno.ENOSPC, 0), (errno.EROFS, 20)])
def test_an_unwritable_output_stops_with_the_cause_and_resumes(number, after, data, source, output, monkeypatch):
    with monkeypatch.context() as patch:
        flaky(patch, disk, "write", number, lambda call: call > after)
        with pytest.raises(tw.FailedError, match=f"Cannot write to {output}: {os.strerror(number)}"):
            run(source, output, ERODE, tile=4)
    run(source, output, ERODE)
    assert_same(read(output), ndimage.minimum_filter(data, 3))


def test_metadata_that_changes_a_results_meaning_is_refused(source, output, fresh):
    write(source, data := noise((3, 8, 8)), 4, attributes={"scale_factor": 0.01})
    run(source, output, tw.ops.laplace)
    run(source, copy := fresh(), tw.ops.copy)
    write(source, data, 4, dimension_names=["c", "y", "x"], attributes={"scale_factor": 0.5})
    with pytest.raises(tw.RefusedError, match="spatial axes was True,True,True, now False,True,True"):
        run(source, output, tw.ops.laplace)
    with pytest.raises(tw.RefusedError, match=r"scale_factor was 0.01, now 0.5"):
        run(source, copy, tw.ops.copy)


@pytest.mark.parametrize("how", [str, Path])
def test_weights_named_by_text_or_by_a_constant_count_too(how, data, source, fresh, tmp_path):
    constant = how(tmp_path / "gain.npy")
    steps = (
        tw.task(halo=0)(lambda tile: tile // int(np.load(constant))),
        tw.task(halo=0)(lambda tile, gain: tile // int(np.load(gain)))(gain=str(constant)),
    )
    for step in steps:
        np.save(constant, 2)
        run(source, output := fresh(), step)
        np.save(constant, 3)
        with pytest.raises(tw.RefusedError, match="changed"):
            run(source, output, step)


def test_overwrite_spares_what_the_source_links_to(data, source, fresh):
    (view := fresh()).mkdir()
    shutil.copy(source / "zarr.json", view)
    (view / "c").symlink_to(source / "c")
    with pytest.raises(tw.RefusedError, match="would destroy the source"):
        run(view, source, ERODE, overwrite=True)
    assert_same(read(source), data)


@pytest.mark.parametrize("key", ["c/1/1", "c/1"])
def test_a_link_to_missing_data_is_no_chunk_of_fill(key, data, source, output, tmp_path):
    (source / key).rename(tmp_path / "annex")
    (source / key).symlink_to(tmp_path / "fetched")
    with pytest.raises(tw.FailedError, match=f"{key} is a link to something that is missing"):
        run(source, output, tw.ops.copy)
    (tmp_path / "annex").rename(tmp_path / "fetched")
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_a_source_that_is_briefly_away_costs_no_record(data, source, output, tmp_path, monkeypatch):
    after_each_pass(monkeypatch, lambda: source.rename(tmp_path / "away"))
    with pytest.raises(tw.FailedError, match="went away"):
        run(source, output, ERODE)
    (tmp_path / "away").rename(source)
    assert run(source, output, ERODE).objects.computed == 0


def test_a_read_only_output_is_fine_if_complete(data, source, output, monkeypatch):
    run(source, output, ERODE)
    flaky(monkeypatch, disk, "make_folder", errno.EROFS, lambda call: True)
    assert run(source, output, ERODE).objects.reused == tw.verify(output).objects.done == 25
    (output / "c/0/0").unlink()
    with pytest.raises(tw.FailedError, match="Read-only file system"):
        run(source, output, ERODE)
