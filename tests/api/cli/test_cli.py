"""The command line: its words, its output and its exit statuses."""

import contextlib
import importlib.metadata
import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import COMMAND, GPU, ROOT, assert_same, cli, cli_json, noise, read, snapshot, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright._cli import demo
from tilewright.cluster.pools import hardware
from tilewright.cluster.pools.pool import InlinePool

STEPS = '''
import tilewright as tw
from helpers import shift
print("importing")

@tw.task(halo=0)
def brighten(tile, *, by: int):
    """Adds a constant."""
    return shift(tile, by)

@tw.task(halo=0)
def masked(tile, mask):
    return tile * mask

@tw.task(halo=0)
def broken(tile):
    raise ValueError("no light")

def bare(tile):
    return tile
'''


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "helpers.py").write_text("def shift(x, by):\n    return x + by\n")
    write("in.zarr", data := noise((6, 12, 12)) // 2, 4)
    return data


def test_run_status_and_verify_print_the_same_kind_of_json(data, output):
    words = "run", "in.zarr", "out.zarr", "maximum", "size=1,3,3", "--inline", "threshold", "level=32000"
    counts = {"total": 18, "done": 18, "computed": 18, "reused": 0, "failed": 0}
    result = cli_json(*words)
    assert (result["state"], result["objects"], len(result["devices"])) == ("complete", counts, 1)
    assert result["seconds"] > 0
    (described,) = result["outputs"]
    assert (described["path"], described["state"]) == (str(output), "complete")
    assert described["stages"] == [{"name": "maximum threshold", "objects": counts}]
    assert_same(read(output), (ndimage.maximum_filter(data, (1, 3, 3)) > 32000).astype("u1"))
    for again in (words, ("status", output), ("verify", output), ("pause", output)):
        later = invoke_json(*again)
        assert (later.keys(), later["objects"]) == (result.keys(), counts | {"computed": 0, "reused": 18})


def test_the_summary_names_device_codecs_and_bottleneck(data):
    done = invoke("run", "in.zarr", "out.zarr", "copy", "--inline", "--compressor", "gzip")
    assert done.stdout == ""
    assert ("Running on the CPU, with NumPy and SciPy" in done.stderr) != GPU
    assert "\x1b" not in done.stderr
    place = "GPU" if GPU else "CPU"
    for text in (
        "copy: 0/18 chunks",
        "Device      1 x",
        f"on the {place} (zstd), encoded on the {place} (gzip)",
        "Bottleneck",
    ):
        assert text in done.stderr


def test_a_terminal_gets_a_live_bar_with_rate_and_time_left(data, monkeypatch):
    @tw.task(halo=0)
    def wait(tile):
        time.sleep(0.15)
        return tile

    def shown_on(terminal):
        shown = b""
        with contextlib.suppress(OSError):  # Its other end has closed.
            while part := os.read(terminal, 1 << 16):
                shown += part
        os.close(terminal)
        return shown.decode()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    # With --inline there is no bar, which would get in a debugger's way.
    monkeypatch.setattr("tilewright.cluster.driver.driver.open_pool", lambda *_, **__: InlinePool(gpu=GPU))
    ours, theirs = pty.openpty()
    with ThreadPoolExecutor() as threads:
        shown = threads.submit(shown_on, ours)
        with open(theirs, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
            tw.run("in.zarr", "out.zarr", wait, tile=4)
    for text in ("━", "\x1b[2K", "B/s, 0:00:0", " left", "Bottleneck"):
        assert text in shown.result()


def test_a_task_from_a_file_or_a_module_resumes_until_a_helper_is_edited(data, output, tmp_path):
    assert cli_json("run", "in.zarr", output, "steps.py:brighten", "by=3", "--inline")["objects"]["computed"] == 18
    assert_same(read(output), data + 3)
    (tmp_path / "helpers.py").write_text("# A comment.\ndef shift(x, by):\n    return (x + by)\n")
    assert cli_json("run", "in.zarr", output, "steps:brighten", "by=3", "--inline")["objects"]["computed"] == 0
    (tmp_path / "helpers.py").write_text("def shift(x, by):\n    return x - by\n")
    refusal = cli_json("run", "in.zarr", output, "steps:brighten", "by=3", "--inline", status=2)
    assert refusal["state"] == "refused"
    assert "shift changed" in refusal["error"]


def test_a_failure_is_listed_by_run_and_status_with_a_command_that_resumes(data, output, tmp_path):
    write("my mask.zarr", mask := data > 9000, 6)
    done = cli("run", "in.zarr", "out.zarr", "steps.py:broken", "--inline", "--tile", "6,12,12")
    assert done.returncode == 1
    for text in (done.stderr, invoke("status", output, status=1).stdout):
        assert "Tile [0:6, 0:12, 0:12]: ValueError: no light" in text
        assert 'steps.py", line 17, in broken' in text

    cli_json("run", "in.zarr", "out.zarr", "steps.py:masked", "--input", "mask=my mask.zarr", "--inline", "--overwrite")
    (output / "c/0/0/0").unlink()
    assert invoke_json("verify", output, status=1)["outputs"][0]["damaged"] == ["c/0/0/0"]
    command = invoke("status", output, status=1).stdout.partition("Resume with: ")[2]
    command = command.replace("&& tilewright", f"&& {shlex.join(COMMAND)}")
    again = subprocess.run(command, shell=True, cwd="/", capture_output=True, check=True)
    assert json.loads(again.stdout)["objects"]["computed"] == 1
    assert_same(read(output), data * mask)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("im.zarr out.zarr copy", "does not exist. Did you mean 'in.zarr'?"),
        (". ../out.zarr copy", "is not a Zarr array"),
        (
            "group.zarr out.zarr copy",
            "is a Zarr group, not an array. Add the name of a member to the path; it holds a.",
        ),
        ("text.zarr out.zarr copy", "only numbers and booleans"),
        ("torn.zarr out.zarr copy", "zarr.json is not valid JSON"),
        ("ftp://host/in.zarr out.zarr copy", "ftp:// stores are not supported"),
        ("in.zarr in.zarr/ copy --overwrite", "both the source and the output"),
        ("in.zarr in.zarr/out copy", "lies inside the source"),
        ("in.zarr link/out copy", "lies inside the source"),
        ("group.zarr/a group.zarr copy --overwrite", "lies inside the output"),
        ("in.zarr group.zarr/a copy", "add --overwrite"),
        ("in.zarr steps.py copy --overwrite", "is a file"),
        ("in.zarr out.ome.TIF copy", "never a .TIF file. Name it out.ome.zarr."),
        ("in.zarr {name}.nc copy", "Name it in.zarr."),
        ("in.zarr laplace threshold level=3", "laplace is a step, so the output is missing"),
        ("in.zarr steps.py:brighten by=3", "the output is missing"),
        ("in.zarr out.zarr", "Name at least one step"),
        ("in.zarr out.zarr gausian sigma=2", "no step 'gausian'. Did you mean 'gaussian'?"),
        ("in.zarr out.zarr gaussian sigam=2", "no parameter 'sigam'. Did you mean 'sigma'?"),
        ("in.zarr out.zarr gaussian", "needs a value for sigma"),
        ("in.zarr out.zarr gaussian sigma = 2", "Write sigma=VALUE"),
        ("in.zarr out.zarr gaussian sigma=two", "cannot use sigma=two: expected a number"),
        ("in.zarr out.zarr gaussian sigma=-1", "sigma must be a finite number, 0 or more"),
        ("in.zarr out.zarr gaussian sigma=1,2", "sigma has 2 values, but the array has 3 axes"),
        ("in.zarr out.zarr gaussian sigma=1 sigma=2", "given sigma twice"),
        ("in.zarr out.zarr gaussian sigma=1 mode=edge", "one of reflect, constant, nearest, mirror, wrap"),
        ("in.zarr out.zarr sigma=1 gaussian", "comes before any step"),
        ("in.zarr out.zarr median size=0", "size must be a whole number, 1 or more"),
        ("in.zarr out.zarr cast dtype=uint12", "a dtype such as uint8"),
        ("in.zarr out.zarr convolve weights=1,2,1", "weights has 1 axes"),
        ("in.zarr out.zarr convolve weights=absent.npy", "No such file"),
        ("in.zarr out.zarr copy --tile 3,3,3", "such as --tile 4,4,4"),
        ("in.zarr out.zarr copy --chunks 100000", "bytes in a chunk, and the limit is"),
        ("in.zarr out.zarr gaussian sigma=1e308", "gaussian: "),
        ("in.zarr out.zarr cast dtype=,", "dtype"),
        pytest.param(f"in.zarr {'x' * 300} copy", "File name too long", id="long name"),
        ("in.zarr out.zarr copy --tile big", "--tile takes whole numbers"),
        ("in.zarr out.zarr copy --shards 6", "Use --shards 8,8,8"),
        ("in.zarr out.zarr copy --shards 8 --zarr-format 2", "Shards need Zarr format 3"),
        ("in.zarr out.zarr copy --compressor zstandard", "Did you mean 'zstd'?"),
        ("in.zarr out.zarr copy --workers 0", "--workers must be a number above 0"),
        ("in.zarr out.zarr copy --workers 2 --inline", "--inline runs one worker"),
        ("in.zarr out.zarr copy --gpu-fraction 2", "--gpu-fraction must be from 0.0001 to 1"),
        ("in.zarr out.zarr copy --gpu-fraction 0.5 --device cpu", "Leave it out with --device cpu"),
        ("in.zarr out.zarr copy --memory lots", "a size such as 4GiB"),
        ("in.zarr out.zarr copy --device cpu --codec-device gpu", "needs workers on a GPU"),
        ("in.zarr out.zarr copy --input mask=in.zarr", "No step has a parameter named mask"),
        ("in.zarr out.zarr steps.py:masked", "--input mask=PATH"),
        ("in.zarr out.zarr steps.py:masked --input mask=group.zarr/a", "same shape"),
        ("in.zarr out.zarr steps.py:brigten", "Did you mean 'brighten'?"),
        ("in.zarr out.zarr steps.py:bare", "Put @tw.task(halo=...) above"),
        ("in.zarr out.zarr steps.py", "write FILE.py:NAME"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(words, message, data, tmp_path, monkeypatch):
    zarr.open_group("group.zarr").create_array("a", data=np.ones(3))
    zarr.create_array("text.zarr", shape=3, dtype=str)
    write("torn.zarr", np.ones(3), 3)
    os.truncate("torn.zarr/zarr.json", 20)
    os.symlink("in.zarr", "link")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    done = invoke("run", *words.split(), status=2)
    assert done.stderr.startswith("tilewright: ")
    assert done.stderr.count("\n") == 1
    assert message in done.stderr
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_tiles_that_fail_alike_share_a_line(data):
    text = invoke("run", "in.zarr", "out.zarr", "steps.py:broken", "--inline", "--tile", 4, status=1).stderr
    (line,) = (line for line in text.splitlines() if line.startswith("Tile") and "set aside" not in line)
    assert line.startswith("Tiles [") and line.endswith(" more: ValueError: no light")


def test_near_misses_are_told_what_to_write(data, tmp_path):
    assert "Write sigma=VALUE" in invoke("run", "in.zarr", "out.zarr", "gaussian", "--sigma", 2, status=2).stderr
    assert "{name} in place of a wildcard" in invoke("status", "out/*.zarr", status=2).stderr
    assert "not a glob" in invoke("measure", "in.zarr", "*.zarr", status=2).stderr
    zipped = shutil.make_archive("all", "zip", tmp_path, "in.zarr")
    assert "all.zip/in.zarr." in invoke("run", zipped, "out.zarr", "copy", status=2).stderr
    with pytest.raises(tw.RefusedError, match="cannot reach this ndarray"):
        tw.run(data, "out.zarr", tw.ops.copy)


def test_an_address_where_nothing_listens_is_refused(data, output, closed_address):
    (line,) = invoke("run", "in.zarr", output, "copy", "--address", closed_address, status=2).stderr.splitlines()
    assert line.startswith(f"tilewright: Cannot use the Ray cluster at {closed_address}")
    assert not output.exists()


@pytest.mark.parametrize("function", [tw.measure, tw.stats])
def test_a_summary_takes_only_some_keywords_of_run(function, data):
    for options, message in (({"worker": 2}, "Did you mean 'workers'"), ({"tile": 4}, "no option 'tile'")):
        with pytest.raises(tw.RefusedError, match=message):
            function("in.zarr", **options)


def test_measure_does_not_ignore_a_no_data_value_that_has_no_image(data):
    assert "--nodata is for the image" in invoke("measure", "in.zarr", "--nodata", 7, "--inline", status=2).stderr


def test_status_does_not_take_a_table_for_the_work_of_run(data):
    tw.measure("in.zarr", to="t.csv", inline=True)
    table = next(path for path in Path("t.csv.checkpoint").rglob("0") if path.is_file())
    table.unlink()
    invoke("verify", "t.csv.checkpoint", status=1)
    assert "Resume with: the same call in Python" in invoke("status", "t.csv.checkpoint", status=1).stdout


def test_the_version_is_the_installed_one():
    assert tw.__version__ == importlib.metadata.version("tilewright")
    assert invoke("--version").stdout == f"tilewright {tw.__version__}\n"


def test_help_cuts_no_summary_short():
    assert "..." not in invoke("--help").stdout.partition("Commands:")[2]


@pytest.mark.parametrize("command", ["status", "verify", "pause"])
def test_other_commands_refuse_what_is_no_output(command, data):
    for path, message in (("in.zarr", "not the output of a Tilewright job"), ("absent", "does not exist")):
        assert message in invoke(command, path, status=2).stderr


@pytest.mark.parametrize(("driver", "extra"), [(None, "cuda13"), ("550.54", "cuda12"), ("580.1", "cuda13")])
def test_a_missing_gpu_or_cupy_says_what_to_install(driver, extra, data, tmp_path, monkeypatch, capsys):
    if driver:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "has_cupy", lambda: False)
    with pytest.raises(tw.RefusedError, match=rf"{'CuPy is not' if driver else 'No GPU'}.*pip install .*\[{extra}\]"):
        tw.run("in.zarr", "out.zarr", tw.ops.copy, device="gpu")
    assert tw.run("in.zarr", "out.zarr", tw.ops.copy, inline=True).devices == ["CPU"]
    assert (extra in capsys.readouterr().err) == bool(driver)


def test_a_dry_run_tells_what_would_be_reused_and_writes_nothing(data, output):
    words = "run", "in.zarr", output, "median", "size=3", "--inline"
    assert "18 of 18 chunks" in invoke(*words, "--dry-run").stdout
    assert "the halo was not checked" in invoke(*words, "--dry-run", "--check").stderr
    assert not output.exists()
    invoke(*words)
    (output / "c/0/0/0").unlink()
    before = snapshot(output)
    plan = invoke_json(*words, "--dry-run", "--tile", "8")
    assert (plan["state"], plan["objects"]["reused"], plan["plan"]["tile"]) == ("planned", 17, [8, 8, 8])
    assert snapshot(output) == before


def test_ops_lists_every_step_with_its_parameters(data):
    listing = invoke("ops").stdout
    assert "gaussian sigma=... [order=0] [truncate=4.0] [mode=reflect]" in listing
    assert sorted(line.split()[0] for line in listing.splitlines() if line[0] != " ") == tw.ops.__all__
    (described,) = cli_json("ops", "steps.py:brighten")["steps"]
    assert (described["summary"], described["parameters"][0]["takes"]) == ("Adds a constant.", "a whole number")


def test_the_sharpen_example(data, output):
    invoke("run", "in.zarr", output, f"{ROOT}/examples/sharpen.py:sharpen", "sigma=1.5", "--inline", "--check")
    np.testing.assert_allclose(read(output), 2.0 * data - ndimage.gaussian_filter(data.astype(float), 1.5), atol=0.05)


@pytest.mark.gpu
def test_the_raw_kernel_example(data, output):
    cli_json("run", "in.zarr", output, f"{ROOT}/examples/raw_kernel.py:local_rank", "radius=1", "--inline")
    share = ndimage.generic_filter(
        data.astype(float), lambda w: (w < w[13]).sum() / np.isfinite(w).sum(), 3, mode="constant", cval=np.nan
    )
    np.testing.assert_allclose(read(output), share, atol=1e-6)


@pytest.mark.ray
def test_the_demo_is_killed_resumes_and_draws_a_picture(tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    if (
        not GPU and hardware.default_cpu_workers() <= 4
    ):  # There, a third of the volume still lasts long enough to be killed.
        monkeypatch.setattr(demo, "_SHAPE", (64, 256, 512))
    done, _, total = invoke("demo").stdout.partition("Killed, with ")[2].split()[:3]
    assert 0 < int(done) < int(total)
    picture = np.asarray(Image.open(tmp_path / "tilewright-demo/before-after.png"), float)
    before, after = (np.abs(np.diff(half)).mean() for half in (picture[:, :512], picture[:, -512:]))
    assert before > 5 * after > 0


def test_an_installed_task_is_identified_by_its_code(data, output, tmp_path):
    (package := tmp_path / "site-packages" / "lab").mkdir(parents=True)
    (package / "__init__.py").write_text(STEPS.replace("from helpers", "from .helpers"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), *sys.path])}
    for sign, status in (("+", 0), ("-", 2)):
        (package / "helpers.py").write_text(f"def shift(x, by):\n    return x {sign} by{' ' * status}\n")
        result = cli_json("run", "in.zarr", output, "lab:brighten", "by=3", "--inline", status=status, env=environment)
    assert "shift changed" in result["error"]
