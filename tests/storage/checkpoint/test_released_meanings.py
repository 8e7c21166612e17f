"""A job that a release began is finished as that release would have, though a new one would mean something else.

`releases/meanings.py` has each job's command and sources.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from support import released, run, snapshot
from support.commands import invoke, invoke_json
from typer.testing import CliRunner

from tilewright._cli.app import app
from tilewright._cli.step_parser import parse_run_arguments
from tilewright.cluster.submit.step_transport import to_portable
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.locations import store_at

JOBS = sorted(released.jobs_in(released.MEANINGS).keys() - {"nested-chunks", "before-coordinates", "before-wells"})
NOTE = "An earlier version of Tilewright began this job"
WELLS = ["out.zarr/A/1/0/0", "out.zarr/B/2/0/0"]


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 0.0)  # The killed runs were on another machine.


def unpack(job, folder=None):
    folder = folder or Path.cwd()
    words = released.unpack(job, folder, released.MEANINGS)
    if any(folder.rglob("*.tif")):
        pytest.importorskip("tifffile")
        pytest.importorskip("rasterio")
    return [*words, "--device", "cpu"]


def output_of(words):
    return next(word for word in words if word.startswith("out"))


def delete_outputs():
    for path in Path().glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_like_twin():
    made, twin = set(released.facts(".")), set(released.facts("twin"))
    lines = [f"today:   {line}" for line in made - twin] + [f"release: {line}" for line in twin - made]
    assert not lines, "\n".join(["The output is not the release's:", *sorted(lines, key=lambda line: line[9:])])


def facts_of_a_new_job(words):
    """What the command makes where there is no output yet. It may be refused, or fail."""
    delete_outputs()
    CliRunner().invoke(app, words, catch_exceptions=False)
    return released.facts(".")


@pytest.mark.parametrize("job", JOBS)
def test_a_requeued_job_is_finished_as_the_release_would_and_says_so(job):
    words = unpack(job)
    recorded = invoke_json("status", output_of(words), status=75)["objects"]["done"]
    done = invoke(*words, "--overwrite", "--json")
    assert_like_twin()
    assert json.loads(done.stdout)["objects"]["reused"] == recorded, "Finished chunks were lost."
    status = invoke("status", output_of(words))
    if facts_of_a_new_job(words) != released.facts("twin"):
        assert NOTE in done.stderr, "A new job gives another result, and the run did not say so."
        assert NOTE in status.stdout


@pytest.mark.parametrize("job", ["packed-task", "packed-stats", "plate", "geotiff-mask-band", "rgb-to-ome-zarr"])
def test_a_migrated_job_keeps_its_meaning(job):
    words = unpack(job)
    invoke(*words)
    assert invoke_json(*words)["objects"]["computed"] == 0
    invoke("verify", output_of(words))
    invoke("report", output_of(words), "--to", "report.html")
    assert "cannot be shown" not in Path("report.html").read_text()
    for ledger in Path().glob("out*/**/.tilewright/ledger"):
        shutil.rmtree(ledger)
    for chunk in Path().glob("out*/**/[0-9]*"):
        if chunk.is_file() and chunk.parts[1] not in ("x", "y"):
            chunk.unlink()
    assert invoke_json(*words)["objects"]["computed"] > 0
    assert_like_twin()


@pytest.mark.parametrize("job", ["plain", "group", "label", "measure", "npy"])
def test_nothing_is_said_of_a_job_that_would_be_the_same_today(job, tmp_path):
    words = released.unpack(f"{job}-half", tmp_path)
    assert "earlier version" not in invoke(*words).output + invoke("status", output_of(words)).output


def test_a_job_is_recognised_from_steps_as_submit_sends_them():
    words = unpack("packed-task")
    (source,), output, steps = parse_run_arguments(words[1:4])
    result = run(source, output, *(step.to_step() for step in to_portable(steps, ())), overwrite=True)
    assert result.objects.reused == 2
    assert NOTE in result.outputs[0].earlier_meaning
    assert_like_twin()


def test_a_dry_run_says_so_and_writes_nothing(tmp_path):
    words = unpack("packed-threshold")
    before = snapshot(tmp_path)
    done = invoke(*words, "--overwrite", "--dry-run", "--json")
    result = json.loads(done.stdout)
    assert (result["objects"]["done"], result["plan"]["deletes"]) == (2, [])
    assert "new output or delete this one" in result["outputs"][0]["earlier_meaning"]
    assert NOTE in done.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("job", "change"),
    [
        ("packed-threshold", "--chunks 2"),
        ("packed-threshold", "--nodata none"),
        ("packed-pyramid", "--nodata 0"),
        ("geotiff-pyramid", "--nodata none"),
        ("derivative", "--compressor none"),
        ("plate", "--pyramid-method max"),
    ],
)
def test_another_command_is_refused_and_overwrites_with_todays_meaning(job, change, tmp_path):
    words = [*unpack(job), *change.split()]
    before = snapshot(tmp_path)
    assert "holds a different job" in invoke(*words, status=2).stderr
    assert snapshot(tmp_path) == before
    assert NOTE not in invoke(*words, "--overwrite").stderr + invoke("status", "out.zarr").stdout
    assert released.facts(".") == facts_of_a_new_job(words)


def test_an_option_that_was_left_out_makes_another_job():
    words = unpack("nodata-option")
    assert "holds a different job" in invoke(*(word for word in words if "nodata" not in word), status=2).stderr


def test_a_source_with_another_scale_makes_another_job():
    words = unpack("packed-maximum")
    zarr.open_array("negative.zarr/v").attrs["scale_factor"] = -0.02
    assert "scale_factor was -0.01, now -0.02" in invoke(*words, status=2).stderr


def test_a_file_with_another_no_data_value_makes_another_job():
    words = unpack("geotiff-nodata")
    with pytest.importorskip("rasterio").open("nodata.tif", "r+") as file:
        file.nodata = 7
    assert "holds a different job" in invoke(*words, status=2).stderr


def test_a_job_of_today_is_never_the_one_that_the_release_began(tmp_path):
    invoke(*released.unpack("plain-half", tmp_path))
    migrated = read_record(store_at("out.zarr"))
    assert not migrated.differences(migrated)
    assert migrated.differences(replace(migrated, began_in_format_1=False))


@pytest.mark.parametrize("loss", ["a member", "the first member", "the list of members", "a well's metadata"])
def test_a_group_has_one_meaning(loss):
    words = unpack("plate")
    if loss.endswith("member"):
        shutil.rmtree(WELLS[loss == "a member"])
    else:
        Path("out.zarr/.zattrs" if loss == "the list of members" else "out.zarr/B/2/.zattrs").unlink()
    invoke(*words)
    assert_like_twin()


@pytest.mark.parametrize("loss", [".zattrs", ".zmetadata", "x", "band_data/.zattrs"])
def test_a_geotiffs_group_gets_no_array_that_it_never_had(loss):
    words = unpack("geotiff-zarr-2")
    path = Path("out.zarr", loss)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    invoke(*words)
    assert not [line for line in released.facts(".") if "spatial_ref" in line]
    assert [line for line in released.facts(".") if " holds " in line] == [
        line for line in released.facts("twin") if " holds " in line
    ]


@pytest.mark.parametrize("job", ["before-coordinates", "before-wells"])
def test_a_job_that_was_killed_before_it_had_a_record_is_a_new_one(job):
    words = unpack(job)
    invoke(*words)
    assert released.facts(".") == facts_of_a_new_job(words)


def test_a_datasets_coordinates_still_follow_the_source():
    words = unpack("packed-threshold")
    zarr.open_array("packed.zarr/lat")[0] = -5
    invoke(*words)
    assert zarr.open_array("out.zarr/lat")[0] == -5


def test_new_code_needs_consent_or_starts_afresh_with_todays_meaning():
    words = unpack("packed-task")
    invoke(*words)
    Path("steps.py").write_text(Path("steps.py").read_text().replace("return tile\n", "return tile + 0\n"))
    assert "--accept new-code" in invoke(*words, status=2).stderr
    assert NOTE in invoke(*words, "--dry-run", "--overwrite", "--accept", "new-code").stderr
    zarr.open_array("out.zarr/v")[0, 0] = 1
    assert "--accept lost-edits" in invoke(*words, "--overwrite", status=2).stderr
    assert NOTE not in invoke(*words, "--overwrite", "--accept", "lost-edits").stderr
    assert 280 < np.nanmean(zarr.open_array("out.zarr/v")[...]) < 300


def test_an_output_made_of_chunks_that_were_not_found_is_not_complete():
    words = unpack("nested-chunks")
    assert not zarr.open_array("out.zarr")[...].any()
    for command in ("status", "verify"):
        assert "did not find the nested chunks" in invoke(command, "out.zarr", status=1).output
    invoke(*words, status=2)
    invoke(*words, "--overwrite")
    assert zarr.open_array("out.zarr")[...].all()
    invoke("status", "out.zarr")
