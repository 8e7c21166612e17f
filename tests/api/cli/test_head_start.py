"""The command starts Ray before it imports the package, and nothing comes of a wrong guess."""

import os
import pickle
import subprocess
import sys
import tempfile

import psutil
import pytest
from support import COMMAND, assert_same, noise, read, run, write

import tilewright as tw
from tilewright._cli.head_start import needs_private_ray


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run a b copy --workers 2", True),
        ("stats a", True),
        ("run", False),
        ("run --help", False),
        ("run a b --inline", False),
        ("run a b --address=auto", False),
        ("measure a --server http://head:8265", False),
        ("status a", False),
    ],
)
def test_only_a_command_that_computes_here_gets_one(line, expected):
    assert needs_private_ray(line.split()) == expected


def test_little_is_imported_before_ray_starts():
    program = "import sys, tilewright.__main__; assert not {'numpy', 'ray', 'typer'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_result_opens_in_a_process_that_has_only_unpickled_it(source, output):
    write(source, noise(4), 2)
    program = "import pickle, sys; assert pickle.load(sys.stdin.buffer).open().shape == (4,)"
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(run(source, output, tw.ops.copy)), check=True)


@pytest.mark.ray
def test_a_refused_command_leaves_no_process_and_no_file(source, output):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A short path, or Ray would not use it.
        ended = subprocess.run([*COMMAND, "run", source, output, "copy"], env=os.environ | {"TMPDIR": folder})
        assert (ended.returncode, os.listdir(folder)) == (2, [])
        assert [each for each in psutil.process_iter(["cmdline"]) if folder in str(each.info["cmdline"])] == []


STEPS = """
import os
import tilewright as tw

os.environ["GAIN"] = "3"

@tw.task(halo=0, dtype="int64")
def scale(tile):
    import ray

    remote = ray.remote(num_cpus=0, runtime_env={"env_vars": {"SIGN": "-"}})
    gain = remote(lambda: os.getenv("SIGN") + os.getenv("GAIN"))
    return int(ray.get(gain.remote(), timeout=120)) * tile.astype("i8")
"""


@pytest.mark.ray
def test_workers_get_the_variables_that_a_tasks_file_sets_and_may_use_runtime_environments(source, output, tmp_path):
    write(source, data := noise(4), 4)
    (tmp_path / "steps.py").write_text(STEPS)
    words = "run", source, output, "steps.py:scale", "--device", "cpu", "--no-check"
    subprocess.run([*COMMAND, *words], cwd=tmp_path, check=True)
    assert_same(read(output), -3 * data.astype("i8"))
