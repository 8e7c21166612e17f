"""The manual's examples run, and its links and tables are true."""

import functools
import re
import runpy

import numpy as np
import pytest
import zarr
from support import ROOT, assert_same, noise, read, run, write

import tilewright as tw
from tilewright._cli.app import app
from tilewright.storage.formats import registry
from tilewright.tasks.planning.options import RunOptions, declared
from tilewright.tasks.steps.builtin import BUILTINS

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
REFERENCE = [ROOT / "README.md", *sorted(DOCS.glob("reference/*.md"))]  # test_guides.py follows the other pages.
EXAMPLES = [code for page in REFERENCE for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_runs(code, tmp_path, monkeypatch):
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tw, "run", functools.partial(tw.run, inline=True, check=True))
    for name in ("raw.zarr", "dark.zarr"):
        write(name, noise((12, 20, 20)), 8)
    np.save("table.npy", np.sqrt(np.arange(65536)))
    (tmp_path / "example.py").write_text(code)
    runpy.run_path("example.py")
    (made,) = {path.name for path in tmp_path.iterdir() if path.suffix in (".zarr", ".csv")} - {"raw.zarr", "dark.zarr"}
    values = np.loadtxt(made, delimiter=",", skiprows=1) if made.endswith(".csv") else zarr.open_array(made)[...]
    assert values.any()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text())
    assert {ROOT / path for path in listed} == set(DOCS.rglob("*.md"))


def test_every_command_option_field_and_step_is_documented():
    running, steps = ((DOCS / "reference" / name).read_text() for name in ("commands.md", "steps.md"))
    for name in declared(RunOptions):
        assert f"`--{name.replace('_', '-').replace('inputs', 'input')}" in running
    for command in app.registered_commands:
        assert f"`{command.callback.__name__}" in running
    for name in tw.Result(state="complete").to_dict():
        assert f"| `{name}` |" in running
    for name in tw.ops.__all__:
        assert f"`{name}`" in steps


def test_the_paths_on_the_architecture_page_exist():
    page = (DOCS / "internals" / "architecture.md").read_text()
    paths = re.findall(r"`((?:api|cluster|core|storage|tasks|tests)/[\w/.]*)`", page)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    tree = set(re.findall(r"(\w+)/", page.partition("## The tree")[2].split("```")[1]))
    layers = (ROOT / name for name in ("api", "cluster", "core", "storage", "tasks"))
    assert {file.parent.name for layer in layers for file in layer.rglob("__init__.py")} <= tree


def test_the_new_step_and_the_new_format_of_the_architecture_page_work(tmp_path, output, monkeypatch):
    step, reader = {"__name__": __name__}, {"__name__": __name__}
    codes = re.findall(r"```py\n(.*?)```", (DOCS / "internals" / "architecture.md").read_text(), re.DOTALL)
    monkeypatch.setitem(BUILTINS, "clip", None)  # So that it is taken out again.
    for code, names in zip(codes, (step, reader), strict=True):
        exec(code, names)
    monkeypatch.setattr(registry, "READERS", (*registry.READERS, reader["Square"]))
    (source := tmp_path / "image.square").write_bytes(bytes(8) + (data := noise((9, 9), "uint8")).tobytes())
    run(source, output, step["clip"](most=100), chunks=4)
    assert_same(read(output), data.clip(None, 100))
