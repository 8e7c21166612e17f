"""A job depends on the files that its tasks are seen to use, and on their libraries' versions."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import zarr
from support import assert_same, half_done, read, run, snapshot, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright.tasks.usercode.environment_files import is_environment_file
from tilewright.tasks.usercode.importing import load_object

ONES = np.ones((16, 16), "i4")
PRELUDE = """
import ctypes, json, os, subprocess, sys, tempfile, warnings
from pathlib import Path
import numpy as np, zarr
import tilewright as tw

def read_in_c(path):
    "The number in a file, by a way that Python's audit events do not show."
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(16)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, 15), libc.close(descriptor)
    return int(buffer.value)
"""


@pytest.fixture(autouse=True)
def task_from(source, tmp_path, monkeypatch):
    """Loads `step` from the text of a file. The working folder has the source, and files that hold a gain of 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(source, ONES, 4)
    (tmp_path / "lab").mkdir()
    set_gain(2)

    def load(text):
        (file := tmp_path / "lab" / "steps.py").write_text(PRELUDE + textwrap.dedent(text))
        return load_object(f"{file}:step")

    return load


def set_gain(gain):
    for name in ("gain.cfg", "gain", "lab/gain.bin"):
        with open(name, "w") as file:
            file.write(str(gain))
    np.save("lab/gain.npy", gain)
    np.array([gain], "i4").tofile("lab/gain.raw")
    zarr.create_array("lab/gain.zarr", data=np.array([gain]), overwrite=True)


def function_of(gain, parameters="", before=""):
    return f"{before}\n@tw.task(halo=0)\ndef step(tile{parameters}):\n    return tile * int({gain})\n"


CLASS = """
@tw.task(halo=0)
class step:
    def __init__(self):
        self.gain = {}
    def __call__(self, tile):
        return tile * int(self.gain)
"""
# The task, its parameters, and the file that a refusal must name.
READERS = {
    "a literal": (function_of("open('gain.cfg').read()"), {}, "gain.cfg"),
    "a joined path": (function_of("np.load(DIR / 'gain.npy')", before="DIR = Path('lab')"), {}, "lab/gain.npy"),
    "a computed name": (function_of("Path('niag'[::-1]).read_text()"), {}, "gain"),
    "a parameter": (function_of("json.load(open(config))", ", config"), {"config": "gain.cfg"}, "gain.cfg"),
    "set-up": (CLASS.format("np.load('lab/gain' + '.npy'[:])"), {}, "lab/gain.npy"),
    "another thread": (function_of("zarr.open_array('lab/gain.zarr', mode='r')[0]"), {}, "gain.zarr/c/0"),
    "a writable map": (function_of("np.memmap('lab/gain.raw', 'i4')[0]"), {}, "lab/gain.raw"),
    "C, by a literal": (function_of("read_in_c('gain.cfg')"), {}, "gain.cfg"),
    "C, by a parameter": (function_of("read_in_c(file)", ", file"), {"file": "gain"}, "gain"),
    "C, by a constant": (function_of("read_in_c(FILE)", before="FILE = Path('lab/gain.bin')"), {}, "lab/gain.bin"),
    "C, beside the code": (CLASS.format("read_in_c(Path(__file__).parent / 'gain.bin')"), {}, "lab/gain.bin"),
    "with a version": (function_of("eval(open('gain.cfg').read())").replace("=0", "=0, version=1"), {}, "gain.cfg"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_file_is_refused_by_name(reader, task_from, source, output):
    text, values, file = READERS[reader]
    step = task_from(text)(**values)
    half_done(source, output, step, tile=4)
    set_gain(3)
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=rf"the file \S*{file} changed.*--accept new-code.*--overwrite"):
        run(source, output, step)
    assert snapshot(output) == before
    set_gain(2)  # The same content, with new times.
    assert run(source, output, step).objects.reused == 8
    assert_same(read(output), ONES * 2)
    set_gain(3)
    with pytest.raises(tw.RefusedError, match="changed"):
        run(source, output, step)
    run(source, output, step, overwrite=True)
    assert_same(read(output), ONES * 3)


def test_a_cache_of_kernels_hides_no_file_beside_it(task_from, source, output, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    half_done(source, output, step := task_from(READERS["a computed name"][0]), tile=4)
    set_gain(3)
    with pytest.raises(tw.RefusedError, match="gain changed"):
        run(source, output, step)


def test_a_purged_chunk_of_an_array_that_the_task_opens_is_not_read_as_fill(task_from, source, output):
    half_done(source, output, step := task_from(CLASS.format("zarr.open_array('lab/gain.zarr', mode='r')[0] + 1")))
    os.remove("lab/gain.zarr/c/0")
    with pytest.raises(tw.RefusedError, match=r"gain\.zarr/c/0"):
        run(source, output, step)
    assert set(read(output).ravel()) == {0, 3}


def test_a_file_among_the_slices_of_a_source_counts(task_from, output, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    (slices := tmp_path / "slices").mkdir()
    for number in range(4):
        tifffile.imwrite(slices / f"z{number}.tif", ONES)
    (slices / "gain.txt").write_text("2")
    run(slices, output, step := task_from(function_of("open('slices/gain.txt').read()")))
    (slices / "gain.txt").write_text("3")
    with pytest.raises(tw.RefusedError, match=r"gain\.txt changed"):
        run(slices, output, step)


def test_new_code_under_overwrite_replaces_nothing_that_cannot_be_made_again(task_from, source, output):
    run(source, output, step := task_from(READERS["a literal"][0]))
    set_gain(3)
    (source / "c/0/0").unlink()
    with pytest.raises(tw.RefusedError, match="--accept missing-source"):
        run(source, output, step, overwrite=True)
    assert_same(read(output), ONES * 2)


def test_weights_that_torch_loads_count(task_from, source, output):
    torch = pytest.importorskip("torch")
    torch.save(torch.tensor(2), "weights.pt")
    step = task_from(CLASS.format("torch.load('weights.pt')").replace("@tw", "import torch\n@tw"))
    half_done(source, output, step, tile=4)
    torch.save(torch.tensor(3), "weights.pt")
    with pytest.raises(tw.RefusedError, match=r"weights\.pt changed"):
        run(source, output, step)


def test_with_consent_the_output_says_that_several_versions_made_it(task_from, source, output):
    step = task_from(READERS["set-up"][0])
    half_done(source, output, step, tile=4)
    set_gain(3)
    assert run(source, output, step, accept="new-code").objects.computed == 8
    assert np.bincount(read(output).ravel()).tolist() == [0, 0, 128, 128]
    changes = ["the file lab/gain.npy changed"]
    assert run(source, output, step).outputs[0].code_changes == changes
    assert f"Several versions made this output: {changes[0]}" in invoke("status", output).stdout
    assert "delete this one, since --overwrite resumes it" in invoke("status", output).stdout
    invoke("report", output, "--to", "report.html")
    assert changes[0] in (output.parent / "report.html").read_text()
    set_gain(4)
    with pytest.raises(tw.RefusedError, match=r"--accept new-code:\w{8}"):
        run(source, output, step, accept="new-code", overwrite=True)


def test_mended_code_computes_only_the_tiles_that_failed(task_from, source, output):
    text = """
    @tw.task(halo=0)
    def step(tile, context, *, gain: int):
        return tile * gain // (1 if context.origin[0] < 12 else {divisor})
    """
    words = "run", source, output, "lab/steps.py:step", "--tile", 4, "--inline"
    task_from(text.format(divisor="None"))
    assert invoke_json(*words, "gain=2", status=1)["objects"]["failed"] == 4
    task_from(text.format(divisor=1))
    assert "the code of step changed" in invoke(*words, "gain=2", status=2).stderr
    assert "gain was 2, now 3" in invoke(*words, "gain=3", "--accept", "new-code", status=2).stderr
    assert invoke_json(*words, "gain=2", "--accept", "new-code")["objects"]["computed"] == 4
    assert_same(read(output), ONES * 2)
    assert invoke_json(*words, "gain=2")["objects"]["computed"] == 0


@pytest.mark.parametrize("reader", ["a literal", "C, by a literal"])
def test_a_file_that_changes_during_the_run_stops_it(reader, task_from, source, output, monkeypatch):
    step, calls = task_from(READERS[reader][0]), []

    def changing(computer, *arguments, original=sys.modules["tilewright.tasks.worker.computer"].Computer.compute):
        calls.append(None)
        if len(calls) == 6:
            set_gain(3)
        return original(computer, *arguments)

    monkeypatch.setattr("tilewright.tasks.worker.computer.Computer.compute", changing)
    with pytest.raises(tw.FailedError, match=r"has stopped.*gain\.cfg changed"):
        run(source, output, step, tile=4)
    assert set(read(output).ravel()) <= {0, 2}


def test_a_file_that_was_loaded_once_may_change_during_the_run(task_from, source, output, monkeypatch):
    step, publish = task_from(READERS["set-up"][0]), sys.modules["tilewright.storage.checkpoint.sink"].Sink.publish
    monkeypatch.setattr("tilewright.storage.checkpoint.sink.Sink.publish", lambda *both: (set_gain(3), publish(*both)))
    run(source, output, step, tile=4)
    assert_same(read(output), ONES * 2)


def test_a_file_that_stopped_every_tile_may_be_mended(task_from, source, output):
    step = task_from(READERS["a literal"][0])
    set_gain(2.5)
    with pytest.raises(tw.FailedError):
        run(source, output, step)
    set_gain(2)
    assert run(source, output, step).outputs[0].code_changes == []


def test_a_module_of_constants_counts_by_those_that_are_used(task_from, source, output, tmp_path):
    (module := tmp_path / "lab" / "lab_settings.py").write_text("GAIN = 2")
    step = task_from(function_of("lab_settings.GAIN", before="import lab_settings"))
    run(source, output, step)
    module.write_text("GAIN = 2  # As calibrated.")
    assert run(source, output, step).objects.computed == 0


BUSY = """
@tw.task(halo=0)
def step(tile, context, *, log: str):
    open("/proc/self/stat").read(), open("/proc/uptime").read(), open("/dev/urandom", "rb").read(1)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(f"date +%N > {folder}/now", shell=True)
        open(f"{folder}/now").read()
    subprocess.run("date +%N > scratch.txt; date +%N >> c.log", shell=True)
    open("scratch.txt").read()
    if not os.path.exists("cache.json"):
        Path("cache.part").write_text(os.urandom(8).hex())
        os.replace("cache.part", "cache.json")
    Path("cache.json").read_text()
    with open(os.path.abspath(log), "a") as file:
        print(context.origin, "c.log", file=file)
    open(log).read()
    np.memmap("counts.raw", "i4")[0] += 1
    os.utime("counts.raw")
    warnings.formatwarning("quotes its source", UserWarning, __file__, 1)
    return tile * int(zarr.open_array("in.zarr", mode="r")[0, 0])
"""


def test_what_a_task_makes_for_itself_needs_no_consent(task_from, source, output, tmp_path):
    for name in ("run.log", "c.log", "scratch.txt", "counts.raw"):  # An earlier job has left them.
        (tmp_path / name).write_bytes(bytes(4))
    half_done(source, output, task_from(BUSY)(log="run.log"), tile=4)
    (tmp_path / "cache.json").unlink()
    zarr.open_array(source)[0, 0] = 1
    step = task_from("# A comment.\n" + BUSY)(log="run.log")
    result = run(source, output, step, tile=4)
    assert (result.objects.reused, result.outputs[0].code_changes) == (8, [])
    assert run(source, output, step).objects.computed == 0


SHARED_CACHE = """
@tw.task(halo=0)
def step(tile):
    if not os.path.exists("cache.txt"):
        Path("cache.txt").write_text(os.urandom(8).hex())
    return tile * bool(Path("cache.txt").read_text() + " ")
"""


def test_a_cache_that_the_task_made_for_one_source_is_its_own_for_all(task_from, tmp_path):
    for name in "abcdefghijkl":
        write(tmp_path / f"many/{name}.zarr", ONES, 16)
    run("many/*.zarr", "results/{name}", step := task_from(SHARED_CACHE), check=False)
    (tmp_path / "cache.txt").write_text("made again")
    assert run("many/*.zarr", "results/{name}", step).objects.reused == 12


def test_a_database_that_the_task_keeps_needs_no_consent(task_from, source, output):
    text = """
    import contextlib, sqlite3
    @tw.task(halo=0)
    def step(tile):
        with contextlib.closing(sqlite3.connect("tiles.db")) as database, database:
            database.execute("create table if not exists tiles (cells)")
            database.execute("insert into tiles values (?)", [tile.size])
        return tile
    """
    with contextlib.closing(sqlite3.connect("tiles.db")) as database:
        database.execute("create table tiles (cells)")
    half_done(source, output, step := task_from(text), tile=4)
    assert run(source, output, step, tile=4).objects.reused == 8


@pytest.mark.parametrize(
    ("path", "left_out"),
    [
        ("/proc/cpuinfo", True),
        ("/usr/share/zoneinfo/UTC", True),
        ("/usr/local/cuda-13.0/include/a.h", True),
        ("/home/me/.cupy/kernel_cache/a.cubin", True),
        ("/tmp/torchinductor_me/a.json", True),
        ("/home/me/.aws/credentials", True),
        (np.__file__, True),
        ("/dev/shm/weights.pt", False),
        ("/tmp/weights.pt", False),
        ("/usr/src/app/weights.pt", False),
        ("/library/weights.pt", False),
        ("/home/me/.cache/huggingface/hub/model.safetensors", False),
    ],
)
def test_a_users_file_counts_wherever_it_lies(path, left_out):
    assert is_environment_file(path) == left_out


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a version of a library, whose distribution has another name than its module."""
    site = tmp_path / "site-packages"
    (site / "gain_kit.dist-info").mkdir(parents=True)
    (site / "gainlib.py").write_text("def apply(tile):\n    return tile * 2\n")
    (site / "gain_kit.dist-info/top_level.txt").write_text("gainlib\n")
    monkeypatch.syspath_prepend(site)
    sys.modules["tilewright.tasks.usercode.code_survey"]._distributions.cache_clear()
    yield lambda version: (site / "gain_kit.dist-info/METADATA").write_text(f"Name: gain-kit\nVersion: {version}\n")
    sys.modules.pop("gainlib", None)


USERS = {
    "a module": "import gainlib\n@tw.task(halo=0)\ndef step(tile):\n    return gainlib.apply(tile)",
    "a function": "from gainlib import apply\n@tw.task(halo=0)\ndef step(tile):\n    return apply(tile)",
    "a late import": "@tw.task(halo=0)\ndef step(tile):\n    import gainlib\n    return gainlib.apply(tile)",
}


@pytest.mark.parametrize("found_by", ["the driver", "a worker"])
@pytest.mark.parametrize("use", USERS)
def test_an_upgraded_library_is_refused_by_name(use, found_by, install, task_from, source, output, monkeypatch):
    if found_by == "a worker":  # As on a cluster.
        monkeypatch.setattr("tilewright.cluster.engine.review.Review._library_change", lambda *_: None)
    install("1.0+cpu")
    half_done(source, output, step := task_from(USERS[use]), tile=4)
    install("2.0")
    with pytest.raises(tw.RefusedError, match=r"library gainlib changed \(1.0 and 2.0\).*--accept new-code "):
        run(source, output, step)
    assert tw.status(output).objects.done == 8
    if use == "a module":
        install("1.0+cu130")
        assert run(source, output, step).outputs[0].code_changes == []
    elif use == "a function":
        assert run(source, output, step, overwrite=True).objects.computed == 16
    else:
        assert run(source, output, step, accept="new-code").objects.computed == 8
        assert "gainlib" in tw.status(output).outputs[0].code_changes[0]
    assert_same(read(output), ONES * 2)
    install("3.0")
    os.utime(source / "c/0/0")
    assert run(source, output, step).objects.computed == 0  # Nothing is left for it to compute.


def test_a_change_that_a_worker_finds_is_named_alike_by_the_next_run(install, task_from, source, output, monkeypatch):
    install("1")
    half_done(source, output, step := task_from(USERS["a module"]), tile=4, accept="new-code")
    install("2")
    with monkeypatch.context() as patch, pytest.raises(tw.RefusedError) as caught:
        patch.setattr("tilewright.cluster.engine.review.Review._library_change", lambda *_: None)
        run(source, output, step, accept="new-code")
    assert run(source, output, step, accept=re.search(r"new-code:\w+", str(caught.value))[0]).objects.computed == 8


def test_the_images_of_a_plate_are_not_made_by_two_versions(install, task_from, tmp_path, output):
    from support import groups

    install("1")
    groups.plate(plate := tmp_path / "plate.zarr")
    last = run(plate, output, step := task_from(USERS["a module"])).outputs[-1].path
    subprocess.run(["rm", "-r", last], check=True)  # As if the run had been killed before it.
    install("2")
    for overwrite in (False, True):
        with pytest.raises(tw.FailedError, match="gainlib changed"):
            run(plate, output, step, overwrite=overwrite)


@pytest.mark.ray
def test_workers_of_ray_observe_too(task_from, source, output):
    step = task_from(READERS["set-up"][0])
    tw.run(source, output, step, workers=2, tile=4)
    (note,) = (output / ".tilewright/dependencies").iterdir()
    assert set(json.loads(note.read_bytes()[24:-8])["values"]) == {"file lab/gain.npy", "library numpy"}
    set_gain(3)
    with pytest.raises(tw.RefusedError, match=r"gain\.npy changed"):
        tw.run(source, output, step)
