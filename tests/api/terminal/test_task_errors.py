"""What a user is told when a task fails, or is slow to start."""

import re
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from support import noise, run, write
from support.commands import invoke

import tilewright as tw
from tilewright.core.result import error_pattern
from tilewright.tasks.filters.operations import Median
from tilewright.tasks.usercode import tracebacks


@tw.task(halo=1)
def cropped(tile):
    return tile[1:]


@tw.task(halo=1)
def cropped_inside(tile, context):
    return tile[1:] if context.origin[0] else tile


@tw.task(halo=1)
def halved(tile):
    return tile * 0.5


def blur(tile):
    return ndimage.gaussian_filter(np.ones(tile.shape), (1, 2, 3))


@tw.task(halo=1)
def raising(tile):
    try:
        return blur(tile)
    except RuntimeError as error:
        raise ValueError(f"no good for {tile.shape}") from error


@tw.task(halo=0)
def compiled(tile):
    return np.random.default_rng(0).integers(0)


@tw.task(halo=0)
class Unready:
    def __init__(self):
        Path("no such folder/weights").read_bytes()

    def __call__(self, tile):
        return tile


def frames(text):
    return [(Path(file).name, function) for file, function in re.findall(r'File "(.*)", line \d+, in (\S+)', text)]


@pytest.mark.parametrize(
    ("task", "message", "where"),
    [
        ("cropped", "was given a tile of", "--inline"),
        ("cropped_inside", "was given a tile of", "--inline"),
        ("halved", "returned float64", "--inline"),
        pytest.param("cropped", "was given a tile of", "--workers=2", marks=pytest.mark.ray),
    ],
)
def test_a_wrong_result_is_one_message_whatever_the_tiles(task, message, where, source, output):
    write(source, noise((14, 15)), 4)
    said = invoke("run", source, output, f"{__file__}:{task}", "--tile", 4, where, status=1).stderr
    for text in (said, invoke("status", output, status=1).stdout):
        assert text.count(message) == 1 and "Traceback" not in text and "Error" not in text
    assert said.count("set aside") <= 1


def test_a_wrong_result_is_one_message_for_many_arrays(tmp_path):
    for length in (5, 9, 14):
        write(tmp_path / f"{length}.zarr", noise(length), 8)
    words = f"{tmp_path}/*.zarr", f"{tmp_path}/out/{{name}}.zarr", f"{__file__}:cropped", "--inline"
    said = invoke("run", *words, status=1).stderr
    assert said.count("was given a tile of") == 1 and "3 of 3 outputs are not complete" in said


def test_in_python_the_traceback_ends_at_the_call(source, output):
    write(source, noise((4, 4)), 4)
    with pytest.raises(tw.FailedError, match="returned float64") as caught:
        tw.run(source, output, halved, inline=True)
    assert [file for file, _ in frames("".join(traceback.format_exception(caught.value)))] == [Path(__file__).name]


@pytest.mark.parametrize(
    ("task", "functions"),
    [("raising", ["raising", "blur", "raising"]), ("Unready", ["__init__"]), ("compiled", ["compiled"])],
)
def test_an_exception_shows_the_users_frames_once(task, functions, source, output):
    write(source, noise((14, 15)), 4)
    said = invoke("run", source, output, f"{__file__}:{task}", "--tile", 4, "--inline", status=1).stderr
    assert frames(said) == [(Path(__file__).name, function) for function in functions]
    assert said.count("\nTile") <= 1


def test_a_task_that_is_installed_keeps_the_frames_of_libraries(source, output, monkeypatch):
    write(source, noise((4, 4)), 4)
    monkeypatch.setattr(tracebacks, "is_library_file", lambda file: True)
    with pytest.raises(tw.FailedError) as caught:
        run(source, output, raising)
    assert [function for _, function in frames(str(caught.value))][:3] == ["raising", "blur", "gaussian_filter"]
    assert "packed_task.py" not in str(caught.value)


def test_a_fault_of_tilewright_keeps_its_frames(source, output, monkeypatch):
    write(source, noise((4, 4)), 4)
    monkeypatch.setattr(Median, "apply", None)
    with pytest.raises(tw.FailedError, match=r"computer\.py"):
        run(source, output, tw.ops.median(3), device="cpu")


def test_errors_that_name_other_files_or_types_stay_apart():
    messages = ["/in.zarr/c/0/1 is corrupt", "/in.zarr/c/0/2 is corrupt", "returned float32", "returned float64"]
    assert len(set(map(error_pattern, messages))) == len(messages)


@tw.task(halo=0)
class Slow:
    def __init__(self):
        time.sleep(1)

    def __call__(self, tile):
        return tile


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inline": True, "check": False}, "Still starting up: the workers are setting up the steps."),
        pytest.param({"workers": 1}, "Still starting up: Ray and its workers are loading.", marks=pytest.mark.ray),
    ],
)
def test_a_slow_start_is_called_that(options, message, source, output, said, monkeypatch):
    monkeypatch.setattr("tilewright.cluster.engine.stage_runner.WAITING_SECONDS", 0.5)
    monkeypatch.setattr("tilewright.cluster.engine.halo_check.WAITING_SECONDS", 0)
    write(source, noise(4), 4)
    tw.run(source, output, Slow, **options)
    assert message in said and not any("Waiting" in line for line in said)
