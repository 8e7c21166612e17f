"""What a released version stored opens whole, and its work is reused."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, cli, read, released, snapshot
from support.commands import invoke, invoke_json
from support.power_cuts import recording, restore

import tilewright as tw
from tilewright.storage.checkpoint import lease

VALUES = np.random.default_rng(0).integers(1, 256, (16, 16), dtype="u1")
ERODED = ndimage.minimum_filter(VALUES, 3)


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 0.0)  # The killed runs were on another machine.


def check_eroded():
    assert_same(read("out.zarr"), ERODED)


def check_sparse():
    expected = ndimage.minimum_filter(zarr.open_array("sparse.zarr")[...], 3)
    expected[12:] = 0
    assert_same(read("out.zarr"), expected)


def check_group():
    dataset = xarray.open_zarr("out.zarr")
    assert_same(dataset.v.values, ERODED.astype("f4"))
    assert dataset.x.values.tolist() == list(range(16))


def check_label():
    assert_same(read("out.zarr/0"), ndimage.label(VALUES > 150)[0].astype("u4"))
    assert read("out.zarr/1").any()


def check_measure():
    with open("out.csv") as file:
        means = [float(row["mean_intensity"]) for row in csv.DictReader(file)]
    assert means == pytest.approx(ndimage.mean(VALUES, VALUES // 64, [1, 2, 3]))


def check_task():
    assert_same(read("out.zarr"), ndimage.maximum_filter(VALUES, 3).astype("f4") * 2 + 5)


CHECKS = dict.fromkeys(["plain", "sharded", "npy"], check_eroded)
CHECKS |= {"sparse": check_sparse, "group": check_group, "label": check_label, "measure": check_measure}
CHECKS |= {"task": check_task}


def output_of(words):
    return "out.csv" if words[0] == "measure" else "out.zarr"


@pytest.mark.parametrize("job", CHECKS)
def test_a_finished_job_is_complete_and_computes_nothing(job, tmp_path):
    words = released.unpack(f"{job}-finished", tmp_path)
    invoke("status", output_of(words))
    invoke("verify", output_of(words))
    for _ in range(2):
        assert invoke_json(*words)["objects"]["computed"] == 0
        CHECKS[job]()
    invoke("verify", output_of(words))


@pytest.mark.parametrize("job", CHECKS)
def test_a_killed_job_keeps_what_it_recorded(job, tmp_path):
    words = released.unpack(f"{job}-half", tmp_path)
    recorded = invoke_json("status", output_of(words), status=75)["objects"]
    assert 0 < recorded["done"] < recorded["total"]
    assert invoke_json(*words)["objects"]["reused"] == recorded["done"]
    CHECKS[job]()


def test_a_failed_job_computes_the_tiles_that_failed(tmp_path):
    words = released.unpack("task-failed", tmp_path)
    failed = invoke_json("status", "out.zarr", status=1)["objects"]["failed"]
    assert 0 < invoke_json(*words)["objects"]["computed"] == failed < 16
    check_task()


def test_a_saved_iteration_goes_on(tmp_path):
    words = released.unpack("iteration-half", tmp_path)
    assert (tmp_path / "iterations.log").read_text() == "x" * 4
    invoke(*words, "--device", "cpu")
    assert (tmp_path / "iterations.log").read_text() == "x" * 10
    assert_same(read("out.zarr"), VALUES + 10)


def format_version():
    with open("out.zarr/.tilewright/job.json") as file:
        return json.load(file)["format_version"]


@pytest.mark.parametrize("job", ["task-half", "sparse-finished"])
@pytest.mark.exhaustive
def test_a_migration_survives_a_power_cut_at_any_operation(job, tmp_path, monkeypatch):
    (folder := tmp_path / "job").mkdir()
    monkeypatch.chdir(folder)
    words = [*released.unpack(job, folder), "--device", "cpu"]
    done = tw.status("out.zarr").objects.done
    with recording(folder / "out.zarr") as recorder:
        invoke(*words)
    versions = set()
    for picture in recorder.pictures:
        restore(picture, folder / "out.zarr")
        versions.add(format_version())
        if job == "task-half":  # At no moment does nothing vouch for the weights.
            np.save("gain.npy", 3)
            invoke(*words, "--dry-run", status=2)
            np.save("gain.npy", 2)
        assert invoke_json(*words)["objects"]["reused"] >= done
        assert format_version() == 2
        CHECKS[job.partition("-")[0]]()
    assert versions == {1, 2}


@pytest.mark.parametrize("job", ["plain", "sharded", "npy", "label"])
def test_a_migrated_job_knows_its_source_by_content(job, tmp_path):
    words = released.unpack(f"{job}-finished", tmp_path)
    invoke(*words)
    for path in [tmp_path / words[1], *(tmp_path / words[1]).rglob("*")]:
        os.utime(path)
    assert invoke_json(*words)["objects"]["computed"] == 0


@pytest.mark.parametrize("job", ["plain-finished", "plain-half", "label-finished", "measure-finished"])
def test_a_source_that_was_purged_before_the_upgrade_is_missed(job, tmp_path):
    words = released.unpack(job, tmp_path)
    shutil.rmtree("in.zarr/c")
    before = snapshot(tmp_path)
    assert "--accept missing-source" in invoke(*words, status=2).stderr
    assert snapshot(tmp_path) == before


def test_edits_from_before_the_upgrade_are_kept(tmp_path):
    words = released.unpack("label-finished", tmp_path)
    zarr.open_array("out.zarr/0")[:4, :4] = 0
    assert "--accept lost-edits" in invoke(*words, status=2).stderr


@pytest.mark.parametrize("file", ["gain.npy", "offset.npy"])
def test_weights_that_changed_before_the_upgrade_need_consent(file, tmp_path):
    words = released.unpack("task-half", tmp_path)
    np.save(file, 3)
    assert "--accept new-code" in invoke(*words, status=2).stderr
    assert invoke_json(*words, "--accept", "new-code")["objects"]["reused"] == 8


def test_secrets_of_an_old_checkpoint_are_not_shown_and_are_scrubbed(tmp_path):
    words = released.unpack("task-failed", tmp_path)

    def stored():
        return b"".join(content for content, _ in snapshot("out.zarr").values())

    assert stored().count(b"-pinned") > 3
    # A process that has not been given the secret.
    shown = [cli("status", "out.zarr").stdout, cli("report", "out.zarr").stdout]
    assert "denied ***" in shown[0]
    shown.append((tmp_path / "out-report.html").read_text())
    shown.append(invoke(*(word.replace("4711", "0815") for word in words), status=2).stderr)
    assert "-pinned" not in "".join(shown)
    invoke(*words)
    assert b"-pinned" not in stored()
