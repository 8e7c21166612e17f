"""`tilewright report`, and the map that `status` draws."""

import base64
import io
import re
import shutil
import threading
from dataclasses import replace
from fractions import Fraction
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from support import noise, recorded, run, snapshot, wait_until, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright._report import slices
from tilewright._report.advice import remedies
from tilewright._terminal.chunk_map import MapSize, build_chunk_map
from tilewright.cluster.driver.summary import PHASES
from tilewright.cluster.engine.history import ThroughputRecorder, history_of
from tilewright.cluster.engine.run_stats import RunStats
from tilewright.core.grid import Box
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at

NO_DATA, TO_DO, FAILED, UNREADABLE = (138, 111, 191), (201, 214, 230), (224, 69, 47), (240, 180, 41)
NOT_SELECTED = 239, 233, 220
BOX = re.compile(r"\[(.*?)] of")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def pictures(self, alt):
        found = (each["src"] for name, each in self.tags if name == "img" and alt in each["alt"])
        files = (io.BytesIO(base64.b64decode(src.partition(",")[2])) for src in found)
        return [np.asarray(Image.open(file).convert("RGB")) for file in files]


def report(output="out.zarr", *words):
    return Page(invoke("report", output, *words).output.strip())


def where(picture, colour):
    return (picture == colour).all(-1)


def coloured(picture):
    return np.ptp(picture, axis=-1) > 0


def history(output="out.zarr"):
    store = store_at(output)
    return history_of(lease.latest_holder(store), read_record(store).job_id)


@tw.task(halo=0)
def fragile(tile, *, message: str = "too bright"):
    if (tile == 255).any():
        raise ValueError(message)
    return tile


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fail_one_tile(source="in.zarr", output="out.zarr", message="too bright", **options):
    data = noise((8, 12), "uint8") // 2
    data[5, 9] = 255
    write(source, data, 4, **options)
    with pytest.raises(tw.FailedError):
        run(source, output, fragile(message=message), tile=4)


def test_slices_are_the_pixels_that_the_captions_name(tmp_path):
    write("in.zarr", data := noise((16, 12, 20), "bool").astype("uint8"), 8, dimension_names=list("zyx"))
    run("in.zarr", "out.zarr", tw.ops.maximum(size=2))
    before = snapshot("out.zarr")
    page = report()
    assert (tmp_path / "out-report.html").exists() and snapshot("out.zarr") == before
    result = zarr.open_array("out.zarr")[...]
    captions = [line for line in page.text.splitlines() if " of 16,12,20: " in line]
    assert ["y down, x across" in captions[0], "z down, x across" in captions[1]] == [True, True]
    for number, (index,) in enumerate(places(page)):
        np.testing.assert_array_equal(page.pictures("Source")[number][..., 0], 255 * data[index])
        np.testing.assert_array_equal(page.pictures("Result")[number][..., 0], 255 * result[index])
    assert "12 of 12 chunks done" in page.text and "Bottleneck: " in page.text and "maximum size=2" in page.text


@tw.task(halo=0, drop_axes="c", add_axes={3: ("class", 2)})
def classify(tile):
    xp, _ = tw.backend(tile)
    return xp.stack([tile.min(axis=0), tile.max(axis=0)], axis=-1)


@tw.task(halo=0, scale=2)
def double(tile):
    for axis in range(1, tile.ndim):
        tile = tile.repeat(2, axis)
    return tile


def places(page):
    """For each pair of slices, the pixels that its caption names: the result's, then the source's."""
    for caption in (line for line in page.text.splitlines() if "Stored values" in line):
        boxes = [[list(map(int, word.split(":"))) for word in each.split(", ")] for each in BOX.findall(caption)]
        yield [tuple(slice(*ends) if len(ends) > 1 else ends[0] for ends in box) for box in boxes]


@pytest.mark.parametrize(
    ("steps", "result_place", "source_place"),
    [
        ([tw.ops.downsample(factor=3, method="max")], np.s_[1, 2, 0:5, 0:7], np.s_[1, 7, 0:14, 0:19]),
        ([double], np.s_[1, 13, 0:28, 0:38], np.s_[1, 6, 0:14, 0:19]),
        ([classify], np.s_[6, 0:14, 0:19, 1], np.s_[1, 6, 0:14, 0:19]),
        ([classify, tw.ops.label], np.s_[6, 0:14, 0:19, 1], np.s_[1, 6, 0:14, 0:19]),
    ],
)
def test_a_result_of_another_shape_has_the_source_under_it(steps, result_place, source_place):
    write("in.zarr", data := (noise((3, 13, 14, 19), "uint8") < 9).astype("uint8"), 64, dimension_names=list("czyx"))
    run("in.zarr", "out.zarr", *steps, chunks=64)
    page = report()
    assert next(places(page)) == [result_place, source_place]
    np.testing.assert_array_equal(page.pictures("Source")[0][..., 0], 255 * data[source_place])
    shown = page.pictures("Result")[0]
    is_set = coloured(shown) if tw.ops.label in steps else shown[..., 0] > 0
    np.testing.assert_array_equal(is_set, zarr.open_array("out.zarr")[result_place] > 0)
    aspects = [each["style"] for _, each in page.tags if "slice" in each.get("alt", "")]
    assert aspects[:2] == [f"aspect-ratio:{19 / 14:.4f}"] * 2
    write("other.zarr", data[:2], 64)
    shutil.rmtree("in.zarr")
    shutil.move("other.zarr", "in.zarr")
    assert "has shape 2,13,14,19, not 3,13,14,19" in report().text


@pytest.mark.parametrize("seed", range(4))
def test_paired_slices_overlap_and_keep_to_their_budgets(seed):
    random = np.random.default_rng(seed)
    write("in.zarr", noise((2, 2, 2)), 1)
    base = read_metadata(store_at("in.zarr")).layout
    for _ in range(200):
        shape = tuple(random.integers(1, 3000, 3).tolist())
        scales = [Fraction(*random.choice([1, 1, 2, 3, 1000], 2).tolist()) for _ in shape]
        regrid = Regrid(3, tuple(Axis(*each) for each in enumerate(scales)))
        grown = tuple(n + int(random.integers(3)) for n in regrid.shape(shape))  # As rounding in a chain leaves it.
        source, result = (
            replace(base, shape=n, chunks=tuple(random.integers(1, 99, 3).tolist())) for n in (shape, grown)
        )
        at = tuple(int(random.choice([random.integers(n), n - 1])) for n in grown)
        window = slices.window_around(at, (1, 2), 768, result)
        under, over = slices.pair_windows(window, at, (1, 2), 768, source, regrid)
        assert over.overlap(Box.single(at)) == Box.single(at) and over.overlap(window) == over
        assert under.overlap(regrid.input_box(over, shape)) == under
        for box, layout in ((under, source), (over, result)):
            assert (
                box.shape[0] == 1 and 0 < min(box.shape) <= max(box.shape) <= 768 and box.clipped(layout.shape) == box
            )
            assert box.covering(layout.chunks).size <= slices.MAX_CHUNKS


def test_users_text_stays_text_and_nothing_is_fetched(monkeypatch):
    monkeypatch.setattr("tilewright._report.array_section.bottleneck", lambda busy: "read")  # It decides the advice.
    nasty = "\"'><img src=x onerror=alert(1)><script>&amp;"
    closing = f"</pre></style></title>{nasty}"
    options = {"attributes": {closing: closing}, "dimension_names": ["<b>y", '"><u>x']}
    fail_one_tile(Path(f"in{nasty}.zarr"), f"out{nasty}.zarr", closing, **options)
    zarr.open_array(Path(f"out{nasty}.zarr")).attrs[closing] = closing
    fail_one_tile()
    page, plain = report(f"out{nasty}.zarr"), report()
    assert [(name, list(each)) for name, each in page.tags] == [(name, list(each)) for name, each in plain.tags]
    for text in (f"in{nasty}.zarr", f"out{nasty}.zarr", f"message={closing}", f"ValueError: {closing}"):
        assert text in page.text
    assert f"{closing}: {closing}" in page.text and '<b>y down, "><u>x across' in page.text
    assert "raise ValueError(message)" in page.text
    links = [value for _, each in page.tags for key, value in each.items() if key in ("src", "href")]
    assert links and all(link.startswith("data:image/png;") for link in links)
    assert not {"script", "link"} & {name for name, _ in page.tags} and "url(" not in page.text


def test_failed_chunks_show_in_the_slice_and_both_maps():
    fail_one_tile()
    page = report()
    expected = np.zeros((8, 12), bool)
    expected[4:, 8:] = True
    np.testing.assert_array_equal(where(page.pictures("Result")[0], FAILED), expected)
    (chart,) = page.pictures("5 of 6 chunks done")
    np.testing.assert_array_equal(where(chart, FAILED)[:: len(chart) // 2, :: len(chart) // 2], expected[::4, ::4])
    assert "    ██████\n    ████XX\n" in invoke("status", "out.zarr", status=1).output
    assert "    ######\n    ####XX\n" in invoke("status", "out.zarr", status=1, charset="ascii").output
    assert invoke_json("status", "out.zarr", status=1) == tw.status("out.zarr").to_dict()


@tw.task(halo=0, version="1")
def held(tile):
    if (tile == 255).any():
        wait_until(Path("go").exists)
    return tile


def test_a_running_job_has_a_report():
    data = noise((4, 16), "uint8") // 2
    data[:, 12:] = 255
    write("in.zarr", data, 4)
    thread = threading.Thread(target=run, args=("in.zarr", "out.zarr", held), kwargs={"tile": 4, "check": False})
    thread.start()
    try:
        wait_until(lambda: recorded("out.zarr") and history())
        page = report()
    finally:
        Path("go").touch()
        thread.join()
    waiting = where(page.pictures("Result")[0], TO_DO)
    assert waiting[:, 12:].all() and not waiting.all()
    assert "\nrunning\n" in page.text and "svg" in dict(page.tags)


@pytest.mark.parametrize(
    ("shape", "dtype", "shown"),
    [
        ((), "float64", (1, 1)),
        ((9,), "complex64", (1, 9)),
        ((6, 7, 3), "bool", (6, 7)),
        ((2, 1, 3, 5, 6), "float16", (5, 6)),
        ((7, 1), "uint64", (1, 7)),
        ((0, 5), "int8", None),
    ],
)
def test_any_rank_and_type(shape, dtype, shown):
    write("in.zarr", noise(shape, dtype), 4)
    run("in.zarr", "out.zarr", tw.ops.copy())
    page = report()
    assert [picture.shape[:2] for picture in page.pictures("slice")] == ([shown] * 2 if shown else [])
    np.testing.assert_array_equal(page.pictures("Source"), page.pictures("Result"))


def test_no_data_takes_no_part_in_the_contrast():
    data = np.tile(np.array([1, 2, -9999, np.nan, np.inf], "float32"), (5, 1))
    write("in.zarr", data, 2, shards=4, attributes={"nodata": -9999})
    run("in.zarr", "out.zarr", tw.ops.copy())
    for picture in report().pictures("slice"):
        assert picture[0].tolist() == [[0] * 3, [255] * 3, *[list(NO_DATA)] * 3]


def test_a_source_that_moved_broke_or_went():
    write("a/in.zarr", noise((8, 8)), 4)
    run("a/in.zarr", "a/out.zarr", tw.ops.copy())
    shutil.move("a", "b")
    Path("b/in.zarr/c/0/1").write_bytes(b"torn")
    unreadable = where(report("b/out.zarr").pictures("Source")[0], UNREADABLE)
    assert unreadable[:4, 4:].all() and unreadable.sum() == 16
    shutil.rmtree("b/in.zarr")
    page = report("b/out.zarr")
    assert not page.pictures("Source") and page.pictures("Result") and "in.zarr does not exist" in page.text


def test_a_source_that_is_a_file():
    data = noise((5, 6, 7), "bool").astype("uint8")
    tifffile.imwrite("in.tif", data)
    run("in.tif", "out.zarr", tw.ops.copy())
    (source,) = report().pictures("Source")
    np.testing.assert_array_equal(source[..., 0], 255 * data[2])


def test_reads_are_bounded_and_find_the_one_place_with_data(monkeypatch):
    source = zarr.create_array("in.zarr", shape=(60, 90), chunks=(3, 3), dtype="uint8")
    source[3:6, 84:87] = 200
    run("in.zarr", "out.zarr", tw.ops.copy(), chunks=6)
    asked, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda self, chunks, *rest: asked.extend(chunks) or read(self, chunks, *rest))
    page = report()
    assert 0 < len(asked) <= 2 * slices.MAX_CHUNKS and f"from {len(asked)} chunks" in page.text
    assert [where(picture, 255).sum() for picture in page.pictures("slice")] == [9, 9]


def test_chunks_outside_a_region_are_not_called_done():
    write("in.zarr", noise((8, 12)), 4)
    run("in.zarr", "out.zarr", tw.ops.copy(), region="0:4,4:12")
    page = report("out.zarr", "--region", ":")
    assert np.argwhere(~where(page.pictures("Result")[0], NOT_SELECTED))[[0, -1]].tolist() == [[0, 4], [3, 11]]
    assert page.pictures("2 of 2 chunks done") and "\n      ████\n\n" in invoke("status", "out.zarr").output


def test_the_page_replaces_only_a_report(tmp_path):
    write("in.zarr", noise((4, 4)), 4)
    run("in.zarr", "out.zarr", tw.ops.copy())
    (mine := tmp_path / "index.html").write_text(text := "<!doctype html><title>Mine</title>")
    assert "is not a report" in invoke("report", "out.zarr", "--to", mine, status=2).output
    assert mine.read_text() == text
    mine.write_text("")
    for _ in range(2):
        invoke("report", "out.zarr", "--to", mine)


def test_the_page_stays_out_of_the_store(tmp_path, monkeypatch):
    write("in.zarr", noise((4, 4)), 4)
    run("in.zarr", "out.zarr", tw.ops.copy())
    assert "inside the output" in invoke("report", "out.zarr", "--to", "out.zarr/r.html", status=2).output
    assert "Cannot write" in invoke("report", "out.zarr", "--to", "absent/r.html", status=2).output
    assert "not the output of a Tilewright job" in invoke("report", "in.zarr", status=2).output
    monkeypatch.chdir("out.zarr")
    assert invoke("report", ".").output.strip() == str(tmp_path / "out-report.html")


def test_several_arrays_each_have_a_row_and_the_unfinished_come_first(monkeypatch):
    for name in "ab":
        write(f"in/{name}.zarr", np.ones((4, 8), "uint8"), 4)
    fail_one_tile("in/c.zarr", "all/c.zarr")
    run(["in/a.zarr", "in/b.zarr"], "all/{name}.zarr", fragile)
    monkeypatch.setattr("tilewright._report.page._MAX_SECTIONS", 2)
    page = report("all/{name}.zarr")
    assert "2 of 3 arrays complete" in page.text and [name for name, _ in page.tags].count("tr") == 4
    assert Path("all-report.html").exists() and invoke("status", "all/{name}.zarr", status=1).output.count("XX") == 1
    assert [where(picture, FAILED).any() for picture in page.pictures("Result")] == [True, False]


def test_history_lasts_as_long_as_its_job():
    fail_one_tile()
    first = history()
    assert first["points"][-1][1] == 5 * 16
    zarr.open_array("in.zarr")[5, 9] = 1
    run("in.zarr", "out.zarr", fragile, tile=4)
    both = history()
    assert both["points"][: len(first["points"])] == first["points"] and both["points"][-1][1] == 6 * 16
    assert [each["at"] for each in both["runs"]] == [0, first["points"][-1][0]]
    tw.verify("out.zarr")
    run("in.zarr", "out.zarr", fragile, tile=4)
    assert history() == both
    assert "where a run resumed" in report().text
    run("in.zarr", "out.zarr", tw.ops.copy(), overwrite=True)
    assert (len(history()["runs"]), history()["points"][-1][1]) == (1, 6 * 16)


def test_a_long_history_is_small_and_true():
    stats = RunStats()
    kept = ThroughputRecorder(held := SimpleNamespace(previous=None, status=RunStatus()), "job", stats)
    for second in range(1, 20_001):
        stats.working_seconds, stats.processed_bytes = second, stats.processed_bytes + (10 if second <= 5000 else 1)
        kept.sample()
    seconds, totals = np.array(held.status.history["points"]).T
    assert len(seconds) <= 128 and np.diff(seconds).min() > 0 and np.diff(seconds).max() < 20_000 / 25
    np.testing.assert_array_equal(totals, seconds + 9 * np.minimum(seconds, 5000))


@pytest.mark.parametrize("grid", [(1,), (50,), (9, 1, 31), (3, 11, 2, 7, 13)])
def test_a_map_counts_every_chunk_in_its_own_cell(grid):
    done, last = noise(grid, "bool"), tuple(n - 1 for n in grid)
    done[last] = False
    chart = build_chunk_map(done, np.zeros(grid, bool), [Box.single(last)], MapSize(2, 4, 6))
    for cell in np.ndindex(chart.done.shape):
        part = [slice(None)] * len(grid)
        for axis, edges, i in zip(chart.axes, chart.edges, cell, strict=True):
            if axis is not None:
                part[axis] = slice(edges[i], edges[i + 1])
        assert (chart.done[cell], chart.total[cell]) == (done[tuple(part)].sum(), done[tuple(part)].size)
    assert chart.total.sum() == done.size and chart.failed.sum() == chart.failed[-1, -1, -1] == 1


def test_an_image_with_its_axes_in_another_order_is_shown_as_its_source_is(source, tmp_path):
    write(source, noise((12, 20, 2)), (4, 5, 1), dimension_names=["x", "y", "c"])
    run(source, image := tmp_path / "out.ome.zarr", tw.ops.copy)
    page = report(image)
    np.testing.assert_array_equal(*page.pictures("Source"), *page.pictures("Result"))
    assert "y down, x across" in page.text
    run(source, image, tw.ops.threshold(level=9), tw.ops.label, overwrite=True)
    before, after = report(image).text.split("Chunks of label")
    assert "axis 0" in before
    assert "axis 0" not in after


@pytest.mark.parametrize(
    ("steps", "under"),
    [
        ([], np.s_[:, :]),
        ([tw.ops.select(index="::-1,3:17")], np.s_[::-1, 3:17]),
        ([tw.ops.downsample(factor=3, method="max")], np.s_[1::3, 1::3]),
        ([tw.ops.transpose()], None),
    ],
)
def test_labels_are_in_colour_over_the_source(steps, under):
    data = noise((18, 24), "uint8") // 2
    data[:2, :2], data[3:12, 3:9], data[9:15, 15:21] = 0, 255, 255
    write("in.zarr", data, 6)
    run("in.zarr", "out.zarr", *steps, tw.ops.threshold(level=200), tw.ops.label)
    page, labels = report(), zarr.open_array("out.zarr")[...]
    (shown,) = page.pictures("Result")
    np.testing.assert_array_equal(coloured(shown), labels > 0)
    np.testing.assert_array_equal(shown[..., 0][labels == 0], (data[under] if under else data.T)[labels == 0])
    first, second = ({*map(tuple, shown[labels == label])} for label in (1, 2))
    assert first.isdisjoint(second) and "2 labels here, over the source" in page.text


def test_labels_lie_on_black_if_no_image_lies_under_them():
    data = np.repeat([[0, 2**62 + 1, 2**62 + 2, 7]], 4, axis=0).astype("uint64")  # Floats would merge two of them.
    write("in.zarr", data, 4, attributes={"categorical": True, "nodata": 7})
    run("in.zarr", "out.zarr", tw.ops.copy())
    source, result = report().pictures("slice")
    np.testing.assert_array_equal(source, result)
    background, first, second, missing = map(tuple, result[0])
    assert (background, missing) == ((0, 0, 0), NO_DATA) and first != second
    write("grey.zarr", noise((8, 8), "uint8"), 4)
    run("grey.zarr", "turned.zarr", tw.ops.affine([[0, 1], [1, 0]]), tw.ops.threshold(level=128), tw.ops.label)
    (turned,) = report("turned.zarr").pictures("Result")
    np.testing.assert_array_equal(turned.any(-1), zarr.open_array("turned.zarr")[...] > 0)


@pytest.mark.parametrize("steps", [[tw.ops.copy], [tw.ops.copy, tw.ops.label]])
def test_slices_zoom_to_the_runs_region(steps):
    write("in.zarr", data := noise((20, 24, 28), "bool").astype("uint8"), 8, dimension_names=list("zyx"))
    run("in.zarr", "out.zarr", *steps, region="z=2:5,y=9:20,x=3:14")
    page = report()
    assert list(places(page)) == [[np.s_[3, 9:20, 3:14]]]
    np.testing.assert_array_equal(page.pictures("Source")[0][..., 0], 255 * data[3, 9:20, 3:14])


def test_slices_zoom_to_the_chunks_of_a_mask():
    write("in.zarr", noise((16, 20)), 4)
    mask = np.zeros((16, 20), "uint8")
    mask[5, 9] = mask[10, 13] = 1
    write("mask.zarr", mask, 4)
    run("in.zarr", "out.zarr", tw.ops.copy, mask="mask.zarr")
    assert list(places(page := report())) == [[np.s_[4:12, 8:16]]]
    assert where(page.pictures("Result")[0], NOT_SELECTED).sum() == 32


def test_slices_zoom_to_the_region_that_is_asked_for():
    write("in.zarr", data := noise((6, 900, 20), "bool").astype("uint8"), (3, 300, 10), dimension_names=list("zyx"))
    run("in.zarr", "out.zarr", tw.ops.copy)
    for region, place in (("z=1:2,y=-30:", np.s_[1, 870:900, 0:20]), (":,10:700,4:5", np.s_[0:6, 10:700, 4])):
        page = report("out.zarr", "--region", region)
        assert list(places(page)) == [[place]]
        for picture in page.pictures("slice"):
            np.testing.assert_array_equal(picture[..., 0], 255 * data[place])
    for region, problem in (("t=0:1", "axes are z, y, x"), ("7:9", "selects nothing"), ("3", "START:STOP")):
        assert problem in invoke("report", "out.zarr", "--region", region, "--to", "no.html", status=2).stderr
    assert not Path("no.html").exists()


def test_a_region_zooms_those_of_several_arrays_that_it_suits():
    write("in/large.zarr", noise((16, 8)), 8)
    write("in/small.zarr", noise((4, 8)), 8)
    run("in/*.zarr", "all/{name}.zarr", tw.ops.copy)
    page = report("all/{name}.zarr", "--region", "9:12")
    assert list(places(page)) == [[np.s_[9:12, 0:8]], [np.s_[0:4, 0:8]]] and "not zoomed" in page.text


def test_an_image_goes_by_its_name_and_not_by_its_levels(tmp_path):
    fail_one_tile(output="cells.ome.zarr", dimension_names=list("yx"))
    run("in.zarr", "plate/B/3/0", tw.ops.copy)
    for output, title, file in (
        ("cells.ome.zarr", "cells.ome.zarr", "cells.ome-report.html"),
        ("cells.ome.zarr/0", "cells.ome.zarr", "cells.ome-report.html"),
        ("plate/B/3/0", "B/3/0", "B-3-0-report.html"),
    ):
        assert invoke("report", output).stdout.strip() == str(tmp_path / file)
        text = Path(file).read_text()
        assert f"<title>{title}: " in text and f"<h2><span>{title}</span>" in text


def test_the_remedies_suit_the_bottleneck_and_the_job():
    write("in.zarr", noise((4, 4)), 4)
    run("in.zarr", "out.zarr", tw.ops.copy, compressor="none")
    store = store_at("out.zarr")
    said = {phase: " ".join(remedies(phase, read_record(store), store, ["CPU"])) for phase in PHASES}
    assert len(set(said.values())) == len(PHASES)
    assert "on a GPU" in said["compute"] and "--shards" in said["record"] and "--compressor zstd" in said["write"]
    assert "only 32 B each" in said["read"] and "--compressor" not in said["encode"]
    assert "Add GPUs" in remedies("compute", read_record(store), store, ["NVIDIA H100"])[0]
    text = report().text
    (slowest,) = (phase for phase, words in PHASES.items() if f"Bottleneck: {words}" in text)
    advice = remedies(slowest, read_record(store), store, tw.status("out.zarr").devices)
    assert "To go faster" + "".join(advice) in text.replace("\n", "")
