"""`measure` and `stats` of many sources in one run."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support import noise, run, snapshot, write
from support.commands import invoke

import tilewright as tw

NAMES = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def arrays(tmp_path, monkeypatch):
    """The labels and the image of each name."""
    monkeypatch.chdir(tmp_path)
    made = {}
    for seed, name in enumerate(NAMES):
        made[name] = noise((9, 7 + seed), "uint8", seed) % (3 + seed), noise((9, 7 + seed), "uint16", seed)
        write(f"labels/{name}.zarr", made[name][0], 4)
        write(f"raw/{name}.zarr", made[name][1], 4)
    return made


def assert_measured(path, labels, image):
    with open(path) as file:
        rows = list(csv.DictReader(file))
    assert [int(row["label"]) for row in rows] == np.unique(labels)[1:].tolist()
    for row in rows:
        inside = labels == int(row["label"])
        assert (int(row["size"]), float(row["mean_intensity"])) == (inside.sum(), pytest.approx(image[inside].mean()))


def test_each_array_of_labels_gets_its_own_table_and_image(arrays):
    words = "measure", "labels/*.zarr", "raw/{name}.zarr", "--to", "tables/{name}.csv", "--inline"
    assert invoke(*words).stdout.splitlines() == [
        f"{2 + seed} objects in {Path.cwd()}/tables/{name}.csv" for seed, name in enumerate(NAMES)
    ]
    for name in NAMES:
        assert_measured(f"tables/{name}.csv", *arrays[name])
    again = tw.measure("labels/*.zarr", "raw/{name}.zarr", to="tables/{name}.csv", inline=True)
    assert (again.objects.computed, again.table) == (0, None)
    assert [(Path(output.source).stem, output.table["rows"]) for output in again.outputs] == [
        ("a", 2),
        ("b", 3),
        ("c", 4),
    ]
    assert len(tw.verify("tables/{name}.csv").outputs) == 3
    Path("tables/b.csv").unlink()
    assert [output.state for output in tw.status("tables/{name}.csv").outputs] == ["complete", "failed", "complete"]


def test_a_glob_passes_over_the_tables_that_the_same_command_wrote(monkeypatch):
    monkeypatch.chdir("labels")
    for _ in range(2):
        result = tw.measure("*", inline=True)
        assert [Path(output.table["path"]).name for output in result.outputs] == [f"{n}-objects.csv" for n in NAMES]


def test_statistics_are_given_for_each_source_and_leave_nothing_behind(arrays):
    run("raw/a.zarr", "copy", tw.ops.copy)
    before = snapshot(".")
    result = tw.stats(["raw/*.zarr", "cop?"], inline=True)
    images = [arrays[name][1] for name in (*NAMES, "a")]
    assert [output.statistics[0]["mean"] for output in result.outputs] == [pytest.approx(i.mean()) for i in images]
    printed = invoke("stats", "raw/a.zarr", "raw/b.zarr", "--inline").stdout.split("\n\n")
    for text, name in zip(printed, "ab", strict=True):
        assert text.startswith(f"{Path.cwd()}/raw/{name}.zarr\ncount") and f" {arrays[name][1].max()}\n" in text
    assert snapshot(".") == before and not list(Path().glob(".*"))


@pytest.mark.parametrize("to", [None, "{name}.json"])
def test_a_bad_source_stops_no_other_and_their_work_is_kept(to, arrays):
    good = (chunk := Path("raw/b.zarr/c/0/0")).read_bytes()
    chunk.write_bytes(b"rubbish")
    with pytest.raises(tw.FailedError, match=r"(?s)1 of 3 outputs.*b\.zarr/c/0/0 is corrupt") as caught:
        tw.stats("raw/*.zarr", to=to, inline=True)
    assert [bool(output.statistics) for output in caught.value.result.outputs] == [True, False, True]
    chunk.write_bytes(good)
    outputs = tw.stats("raw/*.zarr", to=to, inline=True).outputs
    assert [sum(stage.objects.computed for stage in output.stages) > 0 for output in outputs] == [False, True, False]
    assert outputs[1].statistics[0]["max"] == arrays["b"][1].max()
    if to:
        assert json.loads(Path("b.json").read_text()) == outputs[1].statistics


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("measure labels/*.zarr --to all.csv", "Many sources need a file each"),
        ("stats raw/a.zarr raw/b.zarr --to all.json", "Many sources need a file each"),
        ("measure labels/a.zarr labels/b.zarr --to {name}.csv", "put their glob in quotes"),
        ("stats raw/*.zarr --to raw/a.zarr/{name}.json", "overlaps"),
        ("stats nothing/*.zarr", "Nothing matches"),
        ("stats raw/a.zarr --wait", "--wait is for a submitted job"),
        ("stats raw/a.zarr --submit", "A submitted job needs --to"),
        ("stats raw/a.zarr --submit --to a.json --inline", "Leave out inline"),
        ("submit measure labels/a.zarr --to a.csv", "--submit"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused_and_nothing_is_written(words, message):
    before = snapshot(".")
    assert message in invoke(*words.split(), status=2).stderr
    assert snapshot(".") == before


def test_a_file_that_the_run_did_not_write_is_kept_and_the_rest_go_on():
    Path("b.csv").write_text("mine")
    with pytest.raises(tw.FailedError, match=r"b\.csv already exists"):
        tw.measure("labels/*.zarr", to="{name}.csv", inline=True)
    assert Path("b.csv").read_text() == "mine" and Path("a.csv").exists() and Path("c.csv").exists()


def test_a_rewritten_table_is_damage_and_is_computed_again(arrays):
    tw.measure("labels/a.zarr", "raw/a.zarr", to="a.csv", inline=True)
    next(Path("a.csv.checkpoint/.tilewright/work/measure/c").glob("*/*")).write_bytes(b"rubbish")
    assert tw.measure("labels/a.zarr", "raw/a.zarr", to="a.csv", inline=True).objects.computed == 1
    assert_measured("a.csv", *arrays["a"])
