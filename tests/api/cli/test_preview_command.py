"""`tilewright preview` draws before and after."""

import numpy as np
import pytest
from PIL import Image
from support import write
from typer.testing import CliRunner

from tilewright._cli.app import app


@pytest.fixture(autouse=True)
def _two_squares(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = np.zeros((3, 32, 64), "float32")
    data[1, 8:16, 8:16], data[1, 8:16, 40:48], data[1, 24:, :8] = 100, 50, np.nan
    write(source, data, 16, fill_value=np.nan, dimension_names=tuple("zyx"))


def preview(*words, status=0):
    done = CliRunner().invoke(app, ["preview", "in.zarr", *words])
    assert done.exit_code == status, done.output
    return done


def halves(path="preview.png"):
    pixels = np.asarray(Image.open(path).convert("RGB")).astype(int)
    width = (pixels.shape[1] - 8) // 2
    return pixels[:, :width], pixels[:, -width:]


def test_labels_are_in_colour_beside_the_source(tmp_path):
    done = preview("threshold", "level=10", "label", "--region", "1:2")
    assert "Right: [1:2, 0:32, 0:64] of the result, 2 labels in colour" in done.stdout
    assert "applied it to the box alone" in done.stderr
    before, after = (half[::8, ::8] for half in halves())
    assert before.shape == after.shape == (32, 64, 3)
    assert before[[0, 10, 10], [0, 10, 44], 0] == pytest.approx([0, 255, 128], abs=2)
    assert np.ptp(before[28, 2]) > 0  # What is missing is no grey.
    first, second = after[10, 10], after[10, 44]
    assert np.ptp(first) > 50 and np.ptp(second) > 50 and abs(first - second).max() > 50
    assert (after.any(axis=2) == (np.ptp(before, axis=2) == 0) & before.any(axis=2)).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "preview.png"]


@pytest.mark.parametrize(
    "words",
    [
        "transpose axes=x,y,z --region x=4:50,y=0:20",
        "downsample factor=1,2,2 method=max --region z=1:2,y=0:10",
        "select z=1 y=20:0:-1",
        "select z=1 y=10",
        "reduce axis=z method=max --region 0:20",
    ],
)
def test_both_halves_show_the_same_place(words):
    preview(*words.split())
    before, after = halves()
    assert before.max() == 255
    assert (before == after).all()


def test_it_replaces_only_an_earlier_preview_and_names_a_tasks_error(tmp_path):
    for _ in range(2):
        preview("copy", "--to", "a.png")
    Image.new("L", (4, 4)).save("mine.png")
    assert "not an earlier preview" in preview("copy", "--to", "mine.png", status=2).stderr
    assert Image.open("mine.png").size == (4, 4)
    preview("copy", "--to", "mine.png", "--overwrite")
    assert "must end in .png" in preview("copy", "--to", "a.jpg", status=2).stderr
    assert "no folder" in preview("copy", "--to", "absent/a.png", status=2).stderr
    (tmp_path / "broken.py").write_text("import tilewright as tw\n@tw.task(halo=0)\ndef f(tile):\n    return 1 / 0\n")
    said = preview("broken.py:f", status=1).stderr
    assert "ZeroDivisionError" in said and "return 1 / 0" in said and "chain.py" not in said


@pytest.mark.parametrize("steps", ["threshold level=0 fill_holes label min_size=100", "found.py:solid"])
def test_by_default_objects_are_found_in_a_volume_as_a_run_finds_them(steps, tmp_path):
    data = np.zeros((70, 16, 16), "uint8")
    data[30:40, 4:12, 4:12] = 1  # Its 64 pixels in a plane are fewer than min_size.
    data[34:37, 7:9, 7:9] = 0
    write("cube.zarr", data, 70, dimension_names=tuple("zyx"))
    (tmp_path / "found.py").write_text(
        "import tilewright as tw\nfrom scipy import ndimage\n@tw.task(halo=4, instances=True, min_size=100)\n"
        "def solid(tile):\n    return ndimage.binary_fill_holes(tile).astype(int)\n"
    )
    done = CliRunner().invoke(app, ["preview", "cube.zarr", *steps.split(), "--device", "cpu"])
    assert "Right: [35:36, 0:16, 0:16] of the result, 1 label in colour" in done.stdout
    assert (halves()[1][::32, ::32].any(axis=2) == data[31]).all()


def test_by_default_a_2d_model_is_run_on_one_plane(tmp_path):
    (tmp_path / "flat.py").write_text(
        "import tilewright as tw\n@tw.task(halo={'y': 4, 'x': 4}, instances=True)\n"
        "def planes(tile):\n    print('called')\n    return (tile > 0).astype(int)\n"
    )
    assert preview("flat.py:planes").stderr.count("called") == 1
