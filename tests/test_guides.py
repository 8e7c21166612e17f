"""The tutorial and the guides work from top to bottom, and print what they show.

Their `console` blocks are commands with output, `pycon` blocks are doctests, and `python` blocks are programs, or files
if they begin with a comment that names one.
"""

import doctest
import functools
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import GPU, ROOT, cli
from support.commands import invoke

import tilewright as tw
from tilewright._cli.demo import write_volume

PAGES = [ROOT / "docs" / "tutorial.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
# Times, ports, and the lines of a summary or a plan that describe the machine.
VARYING = r"[\d.]+ s\b|(?<=127\.0\.0\.1:)\d+|(?<=^  )(Device|Codecs|Throughput|Bottleneck|Tiles|Memory) .*"


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    write_volume(path := tmp_path_factory.mktemp("demo") / "raw.zarr")
    return path


def comparable(text):
    text = re.sub(VARYING, r"\1", text.replace(str(Path.cwd()), "/data"), flags=re.MULTILINE)
    if GPU:  # It rounds otherwise, so counts may differ a little.
        text = re.sub(r"\d[\d,.]*", "0", text)
    return " ".join(text.split())


def output_of(command, shown, monkeypatch):
    program, *words = shlex.split(command)
    if program == "export":
        name = words[0].partition("=")[0]
        monkeypatch.setenv(name, subprocess.check_output(f'{command}; printf %s "${name}"', shell=True, text=True))
        return ""
    if program != "tilewright":
        return subprocess.run([program, *words], capture_output=True, text=True, check=True).stdout
    if "--join" in words:
        done = cli(*words)
        assert done.returncode == 0, done.stderr
        return done.stderr
    if words[0] in ("run", "stats", "measure"):
        words.append("--inline")  # Other tests start Ray.
    return invoke(*words, status=2 if shown.startswith("tilewright: ") else 0).output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, volume, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_HEAD_IP", "127.0.0.1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tw, "run", functools.partial(tw.run, inline=True))
    shutil.copytree(volume, "raw.zarr")
    blocks = re.findall(r"^```(console|python|pycon)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for language, text in blocks:
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                printed = comparable(output_of(command, shown, monkeypatch))
                if not (GPU and " doctor " in command):  # The page shows a machine without one.
                    assert [line for line in shown.splitlines() if comparable(line) not in printed] == [], printed
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            assert doctest.DocTestRunner().run(session, clear_globs=False).failed == 0
            names = session.globs
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        else:
            Path("program.py").write_text(text)
            runpy.run_path("program.py")
