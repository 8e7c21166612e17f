import os
import py_compile
import sys

import pytest

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode.importing import load_object


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_a_file_imports_its_siblings_early_and_late(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("my code/early.py", "K = 1")
    write("my code/late.py", "K = 2")
    write("my code/my steps.py", "import early\ndef step():\n import late\n return early.K, late.K")
    assert load_object("~/my code/my steps.py:step")() == (1, 2)


def test_a_file_runs_once_however_it_is_reached(write, tmp_path, capsys):
    write("steps.py", "print('ran')\ndef a(): pass")
    write("more.py", "from steps import a")
    assert load_object("steps.py:a") is load_object(f"{tmp_path}/steps.py:a") is load_object("more.py:a")
    assert capsys.readouterr().out == "ran\n"


def test_a_file_that_a_sibling_imported_is_not_run_again(write):
    write("steps.py", "def a(): pass")
    write("more.py", "from steps import a")
    assert load_object("more.py:a") is load_object("steps.py:a")


@pytest.mark.parametrize(("stem", "member"), [("json", "dumps"), ("colorsys", "rgb_to_hsv")])
def test_a_file_does_not_replace_a_module_of_its_name(write, monkeypatch, stem, member):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    write(f"code/{stem}.py", f"import {stem}\nstep = {stem}.{member}")
    assert load_object(f"code/{stem}.py:step") is getattr(sys.modules[stem], member)


def test_two_folders_keep_their_own_siblings(write):
    for folder in "ab":
        write(f"{folder}/helpers.py", f"K = '{folder}'")
        write(f"{folder}/steps.py", "import helpers\ndef step(): return helpers.K")
    steps = [load_object(f"{folder}/steps.py:step") for folder in "aba"]
    assert [step() for step in steps] == ["a", "b", "a"]
    assert steps[0] is steps[2]


def test_dataclasses_work(write):
    text = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A: k: int = 3"
    write("steps.py", text)
    assert load_object("steps.py:A")().k == 3


@pytest.mark.parametrize("reference", ["steps.py:K", "steps:K"])
def test_stale_bytecode_does_not_hide_an_edit(write, reference):
    for name, text in {"steps.py": "from kit.values import K; K += 10", "kit/values.py": "K = 1"}.items():
        file = write(name, text)
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        stamp = file.stat().st_mtime_ns
        file.write_text(text.replace("1", "2"))
        os.utime(file, ns=(stamp, stamp))
    write("kit/__init__.py", "")
    assert load_object(reference) == 22


def test_an_edited_file_is_run_again(write):
    write("steps.py", "K = 1")
    assert load_object("steps.py:K") == 1
    write("steps.py", "K = 2")
    assert load_object("steps.py:K") == 2


def test_modules_come_from_the_current_directory_or_a_library(write):
    write("kit/__init__.py", "")
    write("kit/values.py", "K = 5")
    write("kit/steps.py", "from .values import K\nclass A: k = K")
    assert load_object("kit.steps:A.k") == 5
    assert load_object("os.path:join") is os.path.join


@pytest.mark.parametrize(
    ("reference", "text", "message"),
    [
        ("steps.py", "", "Write steps.py:name"),
        (":a", "", "Write steps.py:name"),
        ("step.py:a", "", "no such file.*Did you mean 'steps.py'"),
        ("nowhere/steps.py:a", "", "no folder .*nowhere"),
        ("stepz:a", "", "no module 'stepz'.*Did you mean 'steps'"),
        ("json.decodr:a", "", "no module 'decodr' in json.*Did you mean 'decoder'"),
        ("steps.py:sharpn", "def sharpen(): pass", "has no 'sharpn'.*Did you mean 'sharpen'"),
        ("steps.py:a", "\ndef a(:", r"steps\.py, line 2: SyntaxError"),
        ("steps.py:a", "import json\n\njson.loads('')", r"steps\.py, line 3: JSONDecodeError"),
        ("steps.py:a", "import broken", r"broken\.py, line 2: ZeroDivisionError"),
        ("steps:a", "import absent_library", r"steps\.py, line 1: ModuleNotFoundError.*absent_library"),
        ("steps.py:a", "raise SystemExit(0)", "line 1: it exits when imported"),
        ("steps.py:a", "from . import broken", "line 1: .*package.module:name"),
    ],
)
def test_a_failure_is_one_message(write, reference, text, message):
    write("steps.py", text)
    write("broken.py", "\n1 / 0")
    for _ in range(2):  # a half-run module must not pass for a loaded one
        with pytest.raises(RefusedError, match=message) as caught:
            load_object(reference)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("call", ["run('a', 'b', tw.ops.copy)", "submit('a', 'b', tw.ops.copy)", "stats('a')"])
def test_a_file_may_not_start_a_job_as_it_is_imported(call, write):
    write("script.py", f"import tilewright as tw\ndef step(): pass\ntw.{call}")
    with pytest.raises(RefusedError, match=r"line 3: it starts a job when imported.*__main__"):
        load_object("script.py:step")
