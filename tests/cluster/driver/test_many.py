"""Many sources in one run."""

import shutil
import threading

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, cli_json, lines, noise, read, run, snapshot, wait_until, write
from support.commands import invoke

import tilewright as tw
from tilewright.tasks.planning.patterns import anchored_glob, named_sources

ERODE = tw.ops.minimum(size=3)


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {name: noise((6 + seed, 8), seed=seed) for seed, name in enumerate(["a", "b c", "d.1", "e", "f"])}
    for name, data in found.items():
        write(f"in/{name}.zarr", data, 4)
    return found


def assert_eroded(arrays):
    for name, data in arrays.items():
        assert_same(read(f"out/{name}.zarr"), ndimage.minimum_filter(data, 3))


def test_a_glob_gives_each_source_a_checkpoint_of_its_own(arrays):
    plan = run("in/*.zarr", "out/{name}.zarr", ERODE, dry_run=True)
    assert (plan.plan["bytes"], plan.objects.done) == (sum(data.nbytes for data in arrays.values()), 0)
    result = run("in/*.zarr", "out/{name}.zarr", ERODE)
    assert result.objects.computed == result.objects.total == plan.objects.total == 24
    assert_eroded(arrays)
    assert tw.verify("out/{name}.zarr").objects.done == 24
    shutil.rmtree("out/e.zarr")
    assert tw.status("out/{name}.zarr").state == "interrupted"
    assert run("in/a.zarr", "out/a.zarr", ERODE).objects.reused == 4
    assert run([f"in/{name}.zarr" for name in arrays], "out/{name}.zarr", ERODE).objects.computed == 6
    assert tw.status("out/{name}.zarr").state == "complete"


def test_bad_files_stop_no_other_and_are_named(arrays, tmp_path):
    (tmp_path / "in/a.zarr/zarr.json").write_text("{")
    (tmp_path / "in/d.1.zarr/c/0/0").write_bytes(b"junk")
    with pytest.raises(tw.FailedError, match=r"(?s)2 of 5 outputs.*not valid JSON.*c/0/0 is corrupt") as caught:
        run("in/*.zarr", "out/{name}.zarr", ERODE)
    states = [output.state for output in caught.value.result.outputs]
    assert states == ["refused", "complete", "failed", "complete", "complete"]
    assert_eroded({name: arrays[name] for name in ("b c", "e", "f")})
    assert tw.status("out/{name}.zarr").state == "failed"


@pytest.mark.parametrize("ending", [".zarr", ".ome.zarr", ".OME.TIF", ".tiff", ".tf8", ".ozx", ".m4v", ".npy"])
def test_a_name_loses_any_ending_that_can_be_read(ending, tmp_path):
    assert list(named_sources([tmp_path / f"a.1{ending}"], tmp_path / "out/{name}.zarr")) == ["a.1"]


def test_names_begin_at_the_first_wildcard_and_fill_further_inputs(tmp_path, monkeypatch):
    @tw.task(halo=0)
    def subtract(tile, dark):
        return tile - dark

    monkeypatch.chdir(tmp_path)
    for day in (1, 2):
        write(f"day{day}/raw.zarr", np.full(4, 10 * day), 2)
        write(f"day{day}/raw-dark.zarr", np.full(4, day), 2)
    with pytest.raises(tw.RefusedError, match="both named raw"):
        run(["day1/raw.zarr", "day2/raw.zarr"], "out/{name}.zarr", tw.ops.copy)
    run("day*/raw.zarr", "out/{name}.zarr", subtract, inputs={"dark": "{name}-dark.zarr"})
    assert [read(f"out/day{day}/raw.zarr")[0] for day in (1, 2)] == [9, 18]
    assert len(tw.status("out/{name}.zarr").outputs) == 2


def test_outputs_beside_their_sources_do_not_become_sources(arrays):
    for computed in (24, 0):
        result = run("in/*.zarr", "in/{name}-eroded.zarr", ERODE)
        assert (len(result.outputs), result.objects.computed) == (5, computed)


@pytest.mark.parametrize(
    ("source", "output", "step", "message"),
    [
        ("in/*.zarr", "out.zarr", ERODE, "need an output pattern"),
        ("in/*.tif", "out/{name}.zarr", ERODE, "Nothing matches"),
        ([], "out/{name}.zarr", ERODE, "empty"),
        ("in/*.zarr", "out/{name}.zarr", tw.ops.median(size=(3, 3, 3)), "^median: size has 3 values"),
    ],
)
def test_a_request_that_suits_no_array_is_refused_whole(source, output, step, message, arrays, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, step)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("how", ["source", "glob", "within", "mask", "link", "same output", "nested output"])
def test_no_output_may_lie_where_another_source_is_read_or_written(how, arrays, tmp_path):
    sources, output, options = ["in/a.zarr", "in/e.zarr"], "out/{name}.zarr", {}
    if how in ("source", "glob"):
        write("in/a_2.zarr", noise(4), 2)
        sources, output = ["in/a.zarr", "in/a_2.zarr"] if how == "source" else "in/*.zarr", "in/{name}_2.zarr"
    elif how == "within":
        sources.append("out/a.zarr/b")
        write("out/a.zarr/b", noise(4), 2)
    elif how == "mask":
        write("out/e.zarr", np.ones((2, 2), bool), 2)
        options = {"mask": "out/e.zarr"}
    elif how == "link":
        shutil.move(tmp_path / "in/a.zarr", tmp_path / "out/e.zarr")
        (tmp_path / "in/a.zarr").mkdir()
        for name in ("c", "zarr.json"):
            (tmp_path / "in/a.zarr" / name).symlink_to(tmp_path / "out/e.zarr" / name)
    else:
        (tmp_path / "out/a").mkdir(parents=True)
        (tmp_path / "out/e").symlink_to(tmp_path / "out" / ("a" if how == "same output" else "a/x.zarr"))
        output = "out/{name}/x.zarr"
    before = snapshot(tmp_path)
    with pytest.raises(tw.RefusedError, match="the output of another source"):
        run(sources, output, ERODE, overwrite=True, **options)
    assert snapshot(tmp_path) == before


def test_earlier_outputs_do_not_make_a_failed_run_complete(arrays, tmp_path):
    run("in/a.zarr", "out/a.zarr", tw.ops.copy)
    with pytest.raises(tw.FailedError, match="different job") as caught:
        run("in/*.zarr", "out/{name}.zarr", ERODE)
    assert str(caught.value).count("out/a.zarr") == 1
    assert tw.status("out/{name}.zarr").state == "interrupted"
    write("in/deeper/g.zarr", noise((4, 4)), 2)
    run("in/**/*.zarr", "out/{name}.zarr", ERODE, overwrite=True)
    assert tw.status("out/{name}.zarr").state == "complete"
    (tmp_path / "out/deeper/g.zarr/c/0/0").write_bytes(b"junk")
    with pytest.raises(tw.FailedError, match="deeper/g"):
        tw.verify("out/{name}.zarr")


@pytest.mark.parametrize(
    ("sources", "output"), [("*", "{name}.zarr"), ("*", "out/{name}.zarr"), ("../zips/*.zip/x", "{name}.zarr")]
)
def test_a_glob_resumes_wherever_it_is_typed(sources, output, tmp_path, monkeypatch):
    (folder := tmp_path / "exp[1]").mkdir()
    monkeypatch.chdir(folder)
    for name in "ab":
        np.save(name, noise(4))
        write(tmp_path / name / "x", noise(4), 4)
        shutil.make_archive(tmp_path / "zips" / name, "zip", tmp_path / name)
    for source, computed in [(sources, 2), (sources, 0), (anchored_glob(sources), 0)]:
        result = run(source, output, ERODE)
        assert (len(result.outputs), result.objects.computed) == (2, computed)


def test_a_pause_suspends_them_all(arrays, tmp_path):
    @tw.task(halo=1, mode="reflect")
    def slow(tile):
        import time

        time.sleep(0 if (tmp_path / "go").exists() else 0.4)
        return tw.backend(tile)[1].minimum_filter(tile, 3)

    pauser = threading.Thread(
        target=lambda: wait_until((tmp_path / "out/a.zarr/c").exists) and tw.pause("out/{name}.zarr")
    )
    pauser.start()
    with pytest.raises(tw.SuspendedError, match="pause") as caught:
        run("in/*.zarr", "out/{name}.zarr", slow)
    pauser.join()
    assert tw.status("out/{name}.zarr").state == "suspended"
    (tmp_path / "go").touch()
    assert run("in/*.zarr", "out/{name}.zarr", slow).objects.reused == caught.value.result.objects.done > 0
    assert_eroded(arrays)


TASK = """
import os, time
import tilewright as tw

@tw.task(halo=1, mode="reflect")
class Erode:
    def __init__(self, log: str):
        self.log = log
        with open(log, "a") as file:
            print("built", os.getpid(), file=file)
        while len(open(log).readlines()) < 2:
            time.sleep(0.05)

    def __call__(self, tile, context):
        if context.shape[0] == 9 and not os.path.exists(self.log + "-crashed"):
            open(self.log + "-crashed", "w").close()
            os._exit(1)
        return tw.backend(tile)[1].minimum_filter(tile, 3)
"""


@pytest.mark.ray
def test_files_from_a_shells_glob_share_workers_that_are_set_up_once(arrays, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    sources = [f"in/{name}.zarr" for name in arrays]
    assert "output pattern" in invoke("run", *sources, "out.zarr", "copy", status=2).stderr
    result = cli_json("run", *sources, "out/{name}.zarr", "task.py:Erode", f"log={tmp_path}/log", "--workers", 2)
    assert (result["objects"]["computed"], len(result["devices"])) == (24, 2)
    assert_eroded(arrays)
    built = lines(tmp_path / "log")
    assert len(set(built)) == len(built) <= 3  # One replaces the worker that crashed.


def test_a_set_up_that_always_fails_is_not_tried_for_every_file(arrays):
    @tw.task(halo=0)
    class Broken:
        def __init__(self):
            raise OSError("no weights")

        def __call__(self, tile):
            return tile

    for i in range(10):
        write(f"in/more{i}.zarr", noise((2, 2)), 2)
    with pytest.raises(tw.FailedError, match="no weights") as caught:
        run("in/*.zarr", "out/{name}.zarr", Broken)
    assert sum(output.state == "failed" for output in caught.value.result.outputs) <= 6
