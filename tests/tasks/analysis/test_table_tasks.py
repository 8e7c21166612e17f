"""Tasks with `table=True`, against the same function on the whole array."""

import csv
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet
import pytest
from scipy import ndimage
from support import cli, noise, run, snapshot, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright._launch import run_here
from tilewright.cluster.submit.portable_request import PortableRequest
from tilewright.storage.outputs.files import table_sorting
from tilewright.tasks.compute.arrays import to_host
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import with_defaults


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def columns(path):
    return pyarrow.parquet.read_table(path).to_pydict()


def rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def find_peaks(tile):
    xp, ndi = tw.backend(tile)
    found = xp.nonzero(tile == ndi.maximum_filter(tile, 3))
    return dict(zip("zyx"[-tile.ndim :], found, strict=True)) | {"height": tile[found]}


peaks = tw.task(halo=1, table=True)(find_peaks)


def assert_peaks(path, values, keep=slice(None)):
    assert columns(path) == {name: column[keep].tolist() for name, column in find_peaks(values).items()}


@pytest.mark.parametrize("seed", range(6))
def test_any_tiling_gives_the_rows_of_the_whole_array_in_order(seed, source, monkeypatch):
    monkeypatch.setattr(table_sorting, "_RUN_BYTES", 3000)
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(5, 25, 2 + seed % 2).tolist())
    write(source, values := noise(shape, "f4", seed), 4, dimension_names="zyx"[-len(shape) :] if seed % 3 else None)
    tile = tuple(random.integers(3, 12, len(shape)).tolist()) if seed else None
    result = run(source, "t.parquet", peaks, tile=tile)
    assert_peaks("t.parquet", values)
    assert result.table["rows"] == len(columns("t.parquet")["x"])
    assert not Path("t.parquet.checkpoint/.tilewright/sorting").exists()


@tw.task(halo=3, table=True)
def planted(tile, context, *, points, error: float):
    """Finds the points that lie over the tile, each tile with an error of its own."""
    local = np.array(points) - context.origin
    ids = np.flatnonzero(((local > -1) & (local < tile.shape)).all(axis=1))[::-1]
    errors = np.random.default_rng(context.origin).uniform(-error, error, (len(ids), 2))
    return dict(zip("yx", (local[ids] + errors).astype("f4").T, strict=True)) | {"id": ids}


@pytest.mark.parametrize("error", [0, 1e-4, 8e-4])
def test_positions_on_seams_corners_and_edges_come_once(error, source):
    write(source, np.ones((16, 16), "u1"), 4)
    places = [-0.9, -0.5, 0, 3.3, 3.5, 4, 7.4999, 7.75, 11.502, 11.498, 15.5, 15.9]
    points = [(y, x) for y in places for x in places] + [(3.5, 3.5), (3.5, 9)] * 2  # Some lie on top of each other.
    run(source, "t.parquet", planted(points=points, error=error))
    found = columns("t.parquet")
    assert len(found["id"]) == len(points)
    assert set(found["id"]) >= set(range(len(places) ** 2)) - {4 * len(places) + 4}
    np.testing.assert_allclose(np.transpose([found["y"], found["x"]]), np.array(points)[found["id"]], atol=1e-3)
    if not error:
        run(source, "other.parquet", planted(points=points, error=error), tile=(7, 16))
        assert columns("other.parquet")["id"] == found["id"]


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_rows_in_the_padding_are_dropped(mode, source):
    write(source, values := noise((9, 10), "f4"), 4)
    run(source, "t.parquet", tw.task(halo=2, table=True, mode=mode)(find_peaks))
    y, x = np.nonzero(values == ndimage.maximum_filter(values, 3, mode=mode))
    assert columns("t.parquet") == {"y": y.tolist(), "x": x.tolist(), "height": values[y, x].tolist()}


def test_without_a_halo_no_row_is_dropped(source):
    write(source, np.ones(8, "u1"), 2, dimension_names=["t"])
    run(source, "t.parquet", tw.task(halo=0, table=True)(lambda tile: {"t": np.arange(len(tile)) + 0.75}))
    assert columns("t.parquet") == {"t": (np.arange(8) + 0.75).tolist()}


TEXTS = ["=1+1", "+x", "-2", "@a", "\t=b", " =c", "'=d", 'say "a,b"', "two\nlines\r", "", "\0", "µm 細胞", "007"]


@tw.task(halo=0, table=True)
def named(tile):
    return {"x": np.arange(len(tile)), "=name, é": [TEXTS[n] for n in to_host(tile)], "gain": -1.5}


def test_text_stays_text(source):
    write(source, np.arange(len(TEXTS)), 3)
    run(source, "t.csv", named)
    run(source, "t.parquet", named)
    assert columns("t.parquet")["=name, é"] == TEXTS
    guarded = [f"'{text}" for text in TEXTS[:7]] + TEXTS[7:]
    assert rows("t.csv") == [["x", "'=name, é", "gain"], *([str(n), text, "-1.5"] for n, text in enumerate(guarded))]
    data = Path("t.csv").read_bytes()
    assert data.startswith(b"\xef\xbb\xbf")
    assert data.endswith(b'12,"007",-1.5\n')


@tw.task(halo=0, table=True)
def uneven(tile):
    return [
        None,
        {},
        {"x": [], "kind": [], "unused": []},
        {"x": [0], "n": [2**60 + 1], "size": [1], "kind": [None], "hash": [2**63 + 1]},
        {"size": np.float32([0.1, 2]), "x": [0, 0.25], "kind": np.array([b"b", b"a"]), "ok": [True, None]},
    ][int(tile[0])]


def test_tiles_may_have_no_rows_or_other_columns(source):
    write(source, np.arange(5), 1)
    run(source, "t.parquet", uneven)
    run(source, "t.csv", uneven)
    assert columns("t.parquet") == {
        "x": [3, 4, 4.25],
        "kind": [None, "b", "a"],
        "unused": [None] * 3,
        "n": [2**60 + 1, None, None],
        "size": [1, float(np.float32(0.1)), 2],
        "hash": [2**63 + 1, None, None],
        "ok": [None, True, None],
    }
    assert rows("t.csv")[1] == ["3.0", "", "", str(2**60 + 1), "1.0", str(2**63 + 1), ""]


@tw.task(halo=0, table=True)
def framed(tile):
    return pandas.DataFrame({"x": [0, 1], "id": pandas.array([2**60 + 1, None], "Int64"), "name": [None, "a"]})


def test_a_data_frame_keeps_its_types_and_gaps(source):
    write(source, np.ones(2), 2)
    run(source, "t.parquet", framed)
    assert columns("t.parquet") == {"x": [0, 1], "id": [2**60 + 1, None], "name": [None, "a"]}


def test_a_request_that_has_travelled_is_the_same_job(source):
    write(source, values := noise((8, 8), "f4"), 4)
    request = ArrayRequest(sources=[source], output="t.parquet", steps=[peaks], options=with_defaults({"inline": True}))
    run_here(PortableRequest.decode(PortableRequest.of(request, None).encode()).restore())
    assert_peaks("t.parquet", values)
    assert run(source, "t.parquet", peaks).objects.computed == 0


@pytest.mark.parametrize("shape", [(4, 4), (0, 4)])
def test_no_rows_leave_a_header(shape, source):
    write(source, np.zeros(shape, "u1"), 2)
    for name in ("t.csv", "t.parquet"):
        assert run(source, name, tw.task(halo=1, table=True)(lambda tile: None)).table["rows"] == 0
    assert (rows("t.csv"), columns("t.parquet")) == ([["y", "x"]], {"y": [], "x": []})


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("tile", "returned ndarray, but it has table=True"),
        ("{'row': [0]}", "no column 'x', but only 'row'"),
        ("{'x': [0], 'a': [1, 2]}", "different numbers of rows"),
        ("{'x': [np.nan]}", "finite number in every row"),
        ("{'x': [40]}", "far outside its tile"),
        ("{'x': [0], 'a': np.ones((1, 2))}", "shape 1,2"),
        ("{'x': [0], 'a': [1j]}", "holds complex128"),
        ("{'x': [0, 0], 'a': ['b', 1]}", "mixes text with int"),
        ("{'x': [0], 'a': [b'\\xff']}", "not valid UTF-8"),
        ("{None: [0]}", "column named None"),
        ("{'x': [0], 'a': ['b' if tile[0] else 1]}", "as int64 for one tile and as text for another"),
    ],
)
def test_a_bad_result_fails_with_its_cause(returned, message, source):
    write(source, np.arange(2), 1)
    task = tw.task(halo=0, table=True, version=1)(eval(f"lambda tile: {returned}"))
    with pytest.raises(tw.FailedError, match=message):
        run(source, "t.csv", task)
    assert not Path("t.csv").exists()


@tw.task(halo=0)
def too_small_a_halo(tile):
    return tw.backend(tile)[1].uniform_filter(tile, 5)


@pytest.mark.parametrize(
    ("output", "steps", "options", "message"),
    [
        ("t.zarr", [peaks], {}, "must end in .csv or .parquet"),
        ("t.csv", [tw.ops.copy], {}, "table=True"),
        ("t.csv", [peaks, tw.ops.copy], {}, "must be the last step"),
        ("t.csv", [tw.ops.label, peaks], {}, "label needs the whole array"),
        ("t.csv", [tw.ops.fill_holes, peaks], {}, "fill_holes needs the whole array. Store its result first"),
        ("t.csv", [too_small_a_halo, peaks], {}, "depends on the tiling"),
        ("t.csv", [peaks], {"pyramid": True}, "--pyramid is for an array"),
        ("t.csv", [tw.task(halo=None, table=True)(find_peaks)], {}, "--tile"),
        ("mine.csv", [peaks], {}, "already exists"),
    ],
)
def test_refusals(output, steps, options, message, source, tmp_path):
    write(source, noise((16, 16), "f4"), 4)
    Path("mine.csv").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(tw.RefusedError, match=message):
        run(source, output, *steps, **options)
    assert snapshot(tmp_path) == before


def test_a_declaration_for_arrays_is_refused_at_once():
    with pytest.raises(tw.RefusedError, match="Leave scale out"):
        tw.task(halo=0, table=True, scale=2)


def test_an_edit_is_followed_and_only_its_tiles_run_again(source):
    array = write(source, noise((16, 16), "f4"), 4)
    assert run(source, "t.parquet", peaks, dry_run=True).plan["tiles"] == 16
    run(source, "t.parquet", peaks)
    array[0, 0] = 1e6
    assert run(source, "t.parquet", peaks).outputs[0].stages[0].objects.computed == 4
    assert_peaks("t.parquet", array[...])
    assert (tw.status("t.parquet").state, tw.verify("t.parquet").state) == ("complete", "complete")
    with pytest.raises(tw.RefusedError, match="tile was 4,4, now 8,8"):
        run(source, "t.parquet", peaks, tile=8)


def test_a_region_is_exact_and_a_mask_selects_tiles(source, fresh):
    write(source, values := noise((20, 24), "f4"), 2)
    y, x, _ = find_peaks(values).values()
    run(source, "region.parquet", peaks, region="3:9,5:", tile=6)
    assert_peaks("region.parquet", values, (y >= 3) & (y < 9) & (x >= 5))
    mask = np.zeros((10, 12), "u1")
    mask[4, 10] = 1
    write(other := fresh(), mask, 5)
    run(source, "mask.parquet", peaks, mask=other, tile=6)
    assert_peaks("mask.parquet", values, (y // 6 == 1) & (x // 6 == 3))


def test_steps_before_it_may_change_the_grid(source, fresh):
    write(source, noise((2, 30, 22), "f4"), (1, 8, 8), dimension_names="cyx")
    steps = tw.ops.select(c=1), tw.ops.gaussian(1), tw.ops.downsample(2)
    run(source, between := fresh(), *steps)
    run(between, "two.csv", peaks)
    run(source, "one.csv", *steps, peaks)
    assert len(rows("one.csv")) > 3
    assert rows("one.csv") == rows("two.csv")


@tw.task(halo=0, table=True, drop_axes="t")
def hottest(tile, offset):
    xp, _ = tw.backend(tile)
    return {"lon": xp.arange(tile.shape[1]), "most": xp.nanmax(tile + offset, axis=0)}


def test_packed_values_a_further_input_and_a_whole_axis(source, fresh):
    attributes = {"scale_factor": 0.5, "_FillValue": 99}
    write(source, np.int16([[2, 99], [99, 8], [6, 4]]), 1, dimension_names=["t", "lon"], attributes=attributes)
    write(other := fresh(), np.float32([10, 20]), 1, dimension_names=["lon"])
    run(source, "t.parquet", hottest, inputs={"offset": other})
    assert columns("t.parquet") == {"lon": [0, 1], "most": [13, 24]}


def test_with_no_halo_declared_a_row_may_describe_a_tile(source):
    write(source, np.arange(10), 2)
    run(source, "t.parquet", tw.task(halo=None, table=True)(lambda tile: {"sum": tile.sum()}), tile=4)
    assert columns("t.parquet") == {"sum": [6, 22, 17]}


SPOTS = """
import tilewright as tw

@tw.task(halo=1, table=True)
def spots(tile, *, level: float):
    return dict(zip("yx", (tile > level).nonzero()))
"""


def test_the_command_with_many_sources(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("many_spots.py").write_text(SPOTS)
    for name in "ab":
        write(f"{name}.zarr", np.eye(6) * (name == "a"), 2)
    words = "run", "*.zarr", "{name}.csv", "many_spots.py:spots", "level=0.5", "--inline"
    assert "a table" in invoke(*words, "--dry-run").stdout
    assert [line.split(" in ")[0] for line in invoke(*words).stdout.splitlines()] == ["6 rows", "0 rows"]
    assert rows("a.csv") == [["y", "x"], *([str(n)] * 2 for n in range(6))]
    assert invoke_json("status", "{name}.csv")["state"] == "complete"


@pytest.mark.ray
def test_ray_workers_give_the_same_file(source):
    Path("spots.py").write_text(SPOTS)
    write(source, values := noise((40, 40), "f4"), 4)
    done = cli("run", source, "t.csv", "spots.py:spots", "level=50", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert rows("t.csv")[1:] == np.argwhere(values > 50).astype(str).tolist()
