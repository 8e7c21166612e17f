"""What a released version stored opens whole, and its work is reused."""

import csv

import numpy as np
import pytest
import released
import xarray
import zarr
from commands import invoke, invoke_json
from scipy import ndimage
from support import assert_same, read

from tilewright.storage import lease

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
