"""Folders and patterns of TIFF slices: the axes that their names give, and the names that are refused."""

import itertools
import os
import pickle
import random

import numpy as np
import pytest
import scipy.ndimage
import zarr
from support import assert_same, noise, read, run
from support.commands import invoke

import tilewright as tw
from tilewright.cluster.submit.absolute_paths import absolute_location
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.formats import array_file
from tilewright.storage.formats.reading import Reading
from tilewright.storage.formats.slices import reader as tiff_stack
from tilewright.storage.formats.slices.axes import infer_grid
from tilewright.storage.formats.slices.numbers import natural_key
from tilewright.storage.locations import source_at
from tilewright.tasks.planning.patterns import anchored_glob

PATTERN = "img_t{t}_z{z}_{c}.tif"
DYES = ["Cy5", "DAPI"]


@pytest.fixture
def tifffile():
    return pytest.importorskip("tifffile")


def names(form, *values):
    """The names for every combination of the values, in C order. `n` is a running number."""
    return [form.format(*each, n=n) + ".tif" for n, each in enumerate(itertools.product(*values), 1)]


def grid_of(files):
    return infer_grid("stack", sorted(files, key=natural_key))


R2, R3 = range(2), range(3)
TIMES = ["2024-01-31_23-59-30", "2024-01-31_23-59-58", "2024-02-01_00-01-07"]
GRIDS = {
    "two counts": (names("cells_t{:03}_z{:03}", R2, range(12)), "t z", (2, 12), None),
    "no separators": (names("t{}c{}z{}", R2, R2, R3), "t c z", (2, 2, 3), None),
    "Fiji": (names("C{}-stack_Z{:04}.ome", [1, 2], R3), "c z", (2, 3), None),
    "words": (names("t{:03}_{}", R3, ["phase", "red"]), "t c", (3, 2), ["phase", "red"]),
    "words alone": (names("a_{}", ["DAPI", "GFP"]), "c", (2,), ["DAPI", "GFP"]),
    "dyes": (names("a_{}_z{}", ["Cy3", "Cy5"], R3), "c z", (2, 3), ["Cy3", "Cy5"]),
    "words of many forms": (
        names("z{}_{}_t{}", R2, forms := ["Alexa_488", "Cy3", "Cy5", "DAPI", "Texas Red"], R2),
        "z c t",
        (2, 5, 2),
        forms,
    ),
    "wavelengths": (names("a_{}_{:03}", [405, 488, 640], R3), "c z", (3, 3), ["405", "488", "640"]),
    "labelled wavelengths": (names("w{}_z{}", [400, 450, 600], R2), "c z", (3, 2), ["400", "450", "600"]),
    "MetaMorph": (names("e_w{}_s{}_t{}", ["1GFP", "2Cy5"], R2, R3), "c position t", (2, 2, 3), ["GFP", "Cy5"]),
    "Micro-Manager": (names("img_{:09}_{}_{:03}", R2, DYES, R3), "t c z", (2, 2, 3), DYES),
    "Micro-Manager in time": (names("img_{:09}_{}_000", R3, DYES), "t c", (3, 2), DYES),
    "Micro-Manager 2": (names("img_channel{:03}_position{:03}_time000000000_z000", R2, R3), "c position", (2, 3), None),
    "Opera": (names("r01c{:02}f01p{:02}-ch{}sk1fk1fl1", R2, R3, R2), "well_column z c", (2, 3, 2), None),
    "wells": (names("plate_{}_s{}", ["A01", "A07", "B02", "H12"], R2), "well position", (4, 2), None),
    "wells in a row": (names("A{:02}_{}", [1, 2, 5], DYES), "well c", (3, 2), DYES),
    "wells by name": (names("Well{}_Seq{n}_ch{}", ["A01", "B02"], R2), "well c", (2, 2), None),
    "days of a month": (names("a_2024-01-{:02}", [1, 2, 5, 9]), "t", (4,), None),
    "a count among wavelengths": (names("a{}", [405, 415, 425]), "", (3,), None),
    "wells with notes": (names("{}_ch{}", ["A1_drug", "B2_none", "C1_drug"], R2), "well c", (3, 2), None),
    "two words": (names("{}_{}", DYES, ["drug", "none"]), "c group", (2, 2), DYES),
    "tiles": (names("tile_x{}_y{}", [0, 512, 1024], R2), "tile_x tile_y", (3, 2), None),
    "stage": (names("{}_z{}", ["x-20.5_y7.25", "x3.0_y-9.5", "x11.2_y0.1"], R2), "position z", (3, 2), None),
    "stage beside its number": (names("pos{}_z{}", ["0_x9.5_y7", "1_x-3.0_y2"], R3), "position z", (2, 3), None),
    "steps of 2 and 10": (names("t{}_z{}", [0, 10, 20], [1, 3, 5, 7]), "t z", (3, 4), None),
    "a running number": (names("{n:04}_t{}_z{}", R2, R3), "t z", (2, 3), None),
    "a running number of one count": (names("img{n}_z{}", R3), "z", (3,), None),
    "bare counts": (names("a_{}_{}", R2, R3), " ", (2, 3), None),
    "counts with a point between": (names("a{}.{}", [1, 2], range(1, 12)), " ", (2, 11), None),
    "signs": (names("z{}", [-10, -5, 0, "+5", 10]), "z", (5,), None),
    "signs after a separator": (names("z_{}", [-3, -2, -1]), "z", (3,), None),
    "hyphens": (names("img-{}", [8, 9, 10]), "", (3,), None),
    "hyphens and signs": (names("img-{}", [-2, -1, 0, 1]), "", (4,), None),
    "decimals": (names("z{}um", [-0.25, 0, 0.25, 0.5, 0.75, 1]), "z", (6,), None),
    "halves": (names("z{}", [0.0, 0.5, 1.0, 1.5]), "z", (4,), None),
    "rounded thirds": (names("z{}", [0.0, 0.3, 0.7, 1.0, 1.3]), "z", (5,), None),
    "mixed padding": (names("z{}", ["08", 9, "010"]), "z", (3,), None),
    "timestamps": (names("{}_ch{}", TIMES, R2), "t c", (3, 2), None),
    "times of day": (names("a_{}", ["11-59-40", "11-59-50", "12-00-00"]), "t", (3,), None),
    "times as one number": (names("a_{}", [115940, 115950, 120000, 120010]), "", (4,), None),
    "days": (names("ndvi_{}", [20231230, 20231231, 20240101, 20240102]), "t", (4,), None),
    "months": (names("sst_{}", ["2023-11", "2023-12", "2024-01", "2024-02"]), "t", (4,), None),
    "irregular times": (names("t{}ms", [0, 1003, 2950, 3400]), "t", (4,), None),
    "a time in each name": (
        [f"t{t}_z{z}_{1699999000 + 61 * t + z * z}.tif" for t in R2 for z in R3],
        "t z",
        (2, 3),
        None,
    ),
    "a coordinate beside its count": (names("{}", ["z1_12.5um", "z2_12.0um", "z3_11.5um"]), "z", (3,), None),
    "a count and a time": ([f"{n}_{time}.tif" for n, time in enumerate(TIMES)], "", (3,), None),
    "sections": (names("s{:04}", R3), "", (3,), None),
    "one file": (["a.tif"], "", (1,), None),
}


@pytest.mark.parametrize("kind", GRIDS)
def test_the_axes_that_names_give(kind):
    files, axes, shape, channels = GRIDS[kind]
    assert grid_of(files) == (tuple(axes.split(" ")), shape, files, channels)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (names("z{:03}", [3, 4, 6, 7]), r"gap between z004\.tif and z006\.tif.* such as z005.*\{z:any\}"),
        (names("{:06}", [1, 2, 4]), "such as 000003"),
        (names("{:06}", [101, 102, 104]), "such as 000103"),
        (names("z{}", [0, 10, 30]), "such as z20"),
        (names("z{}", [1, 2, 3, 400]), r"between z3\.tif and z400\.tif"),
        (names("z{}", [-0.5, 0, 0.5, 1.5]), r"between z0\.5\.tif and z1\.5\.tif"),
        (names("t{}ms", [0, 1003, 1998, 4001]), "gap between t1998ms"),
        (names("a_{}", [20231230, 20231231, 20240101, 20240103]), "gap between a_20240101"),
        (names("t{}_z{}", R2, [0, 1, 3]), "such as z2"),
        (names("t{}_z{}", R2, R3)[:-1], r"lacks the file for t 1, z 2 \(t1_z2\.tif\)"),
        (names("{n}_z{}_{}", R3, DYES)[1:], "lacks the file for z 0, c Cy5"),
        (names("a_{:02}-{:02}-{:02}", [1, 2], [1, 2], [1, 2, 3])[1:], "lacks the file"),
        (["z1.tif", "z01.tif", "z2.tif"], r"z01\.tif and z1\.tif are for the same place"),
        (["z1.tif", "z1.tiff"], "same place"),
        (["t1_z1.tif", "t2_z2.tif", "t3_z3.tif"], r"vary together.* t1_z1\.tif to t2_z2\.tif.*pattern"),
        (["a_1_3.tif", "a_2_2.tif", "a_3_1.tif"], "vary together"),
        (names("{n}_{1}", R3, DYES), "vary together"),
        (names("{n}_{1}", R3, R2), "vary together"),
        ([*names("z{}", R3), "overview.tif"], r"overview\.tif has another form than that of z0\.tif"),
        ([*names("t{}_z{}", R2, R2), "MAX_t0.tif"], r"MAX_t0\.tif has another form"),
        ([*names("z{}", R3), "z1_mask.tif"], r"z1_mask\.tif has another form"),
    ],
)
def test_a_gap_or_an_ambiguity_is_refused_by_name(files, message):
    with pytest.raises(tw.RefusedError, match=message):
        grid_of(files)


@pytest.mark.parametrize("seed", range(60))
def test_random_names_are_put_in_their_places_and_none_can_be_lost(seed):
    rng = random.Random(seed)
    axes = rng.sample(["t", "z", "c", "position"], rng.randint(2, 4))
    parts, values = [], []
    for axis in axes:
        start, step = rng.choice([0, 1, 8]), rng.choice([1, 1, 2, 10])
        values.append([start + step * index for index in range(rng.randint(2, 4))])
        label = rng.choice({"c": ["c", "CH", "w"], "position": ["s", "Pos"]}.get(axis, [axis, axis.upper()]))
        parts.append(label + rng.choice(["", "_", "-"]) + rng.choice(["{}", "{:03}"]))
    separator = rng.choice(["_", "-", " ", ""])
    files = names("run7_" + separator.join(parts) + rng.choice(["", "_{n}"]), *values)
    assert grid_of(files)[:3] == (tuple(axes), tuple(map(len, values)), files)
    files.remove(rng.choice(files))
    with pytest.raises(tw.RefusedError):
        grid_of(files)


@pytest.fixture
def stack(tifffile, tmp_path, monkeypatch):
    """The values of the slices in the folder "stack", which is in the current folder."""
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 1 << 10)
    monkeypatch.chdir(tmp_path)
    os.mkdir("stack")
    data = noise((2, 5, 2, 12, 16))
    for t, z, c in np.ndindex(data.shape[:3]):
        tifffile.imwrite("stack/" + PATTERN.format(t=t, z=z + 8, c=DYES[c]), data[t, z, c])
    return data


@pytest.mark.parametrize("source", ["stack", f"stack/{PATTERN}"])
def test_slices_are_filtered_in_space_alone_and_an_edit_is_followed(source, stack, tifffile, output):
    step = tw.ops.maximum(size=3)
    run(source, output, step)
    assert_same(read(output), scipy.ndimage.maximum_filter(stack, (1, 3, 1, 3, 3)))
    array = zarr.open_array(output)
    assert (array.metadata.dimension_names, array.attrs["channel_names"]) == (tuple("tzcyx"), DYES)
    assert run(source, output, step).objects.computed == 0
    before = dict(source_at(source).walk("c", 5))
    stack[1, 4, 0] = 60000
    tifffile.imwrite("stack/img_t1_z12_Cy5.tif", stack[1, 4, 0])
    store = pickle.loads(pickle.dumps(source_at(source)))
    after = dict(store.walk("c", 5))
    assert all(store.version(key) == version for key, version in after.items())
    changed = {tuple(key.split("/")[1:4]) for key in before if before[key] != after[key]}
    assert changed == {("1", str(4 // store.layout.chunks[1]), "0")}
    assert 0 < run(source, output, step).objects.computed <= len(before) // 4
    assert_same(read(output), scipy.ndimage.maximum_filter(stack, (1, 3, 1, 3, 3)))
    os.remove("stack/img_t0_z9_DAPI.tif")
    with pytest.raises(tw.RefusedError, match=r"lacks the file for t 0, z 9, c DAPI \(img_t0_z9_DAPI\.tif\)"):
        run(source, output, step)


@tw.task(halo=0)
def subtract(tile, other):
    return tile - other


def test_a_pattern_serves_every_command_and_its_outputs_may_lie_beside_it(stack, tifffile):
    os.chdir("stack")
    tifffile.imwrite("overview.tif", stack[0, 0, 0, :5])
    invoke("run", PATTERN, "out.zarr", "copy", "--inline")
    assert_same(read("out.zarr"), stack)
    run("out.zarr", "zero.zarr", subtract, inputs={"other": PATTERN})
    assert not read("zero.zarr").any()
    statistics = tw.stats(PATTERN, inline=True, quiet=True).statistics
    assert [channel["max"] for channel in statistics] == stack.max((0, 1, 3, 4)).tolist()
    invoke("measure", "img_t0_z{z}_DAPI.tif", "--inline")
    with open("img_t0_z_DAPI-objects.csv") as table:
        assert len(table.readlines()) == 1 + len(np.setdiff1d(stack[0, :, 1], [0]))
    with pytest.raises(tw.RefusedError):
        tw.export(PATTERN, "img_t0_z8_Cy5.tif", overwrite=True)
    pytest.importorskip("imagecodecs")
    tw.export(PATTERN, "all.ome.tif")
    assert 'Name="DAPI"' in tifffile.tiffcomment("all.ome.tif")
    submitted = absolute_location(anchored_glob("img_t1_z{z}_D*.tif"))
    os.chdir("..")
    run(submitted, "submitted.zarr", tw.ops.copy)
    assert_same(read("submitted.zarr"), stack[1, :, 1])


def test_a_pattern_may_span_folders_or_follow_a_glob_of_them(tifffile, tmp_path, output):
    data = noise((2, 3, 4, 5))
    for position, z in np.ndindex(2, 3):
        (tmp_path / f"{{raw}}/Pos{position}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / f"{{raw}}/Pos{position}/{position}_{z}_{7 * z % 5}.tif", data[position, z])
    run(tmp_path / "{raw}/Pos{position}/{position}_{z}_*.tif", output, tw.ops.copy)
    assert_same(read(output), data)
    assert zarr.open_array(output).metadata.dimension_names == ("position", "z", "y", "x")
    for _ in range(2):  # The glob matches the outputs the second time.
        run(tmp_path / "{raw}/*/*_{z}_*.tif", tmp_path / "{raw}/{name}.zarr", tw.ops.copy)
        for position in range(2):
            assert_same(read(tmp_path / f"{{raw}}/Pos{position}.zarr"), data[position])


def test_a_pattern_can_admit_a_gap(stack, output):
    os.remove("stack/img_t0_z10_DAPI.tif")
    with pytest.raises(tw.RefusedError, match=r"\{z:any\}"):
        run("stack/img_t0_z{z}_DAPI.tif", output, tw.ops.copy)
    run("stack/img_t0_z{z:any}_DAPI.tif", output, tw.ops.copy)
    assert_same(read(output), stack[0, [0, 1, 3, 4], 1])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("stack/img_t{t}_z{z}_*.tif", r"img_t0_z8_Cy5\.tif and img_t0_z8_DAPI\.tif are for the same place"),
        ("stack/img_{z}.tif", "Nothing matches .* has img_t0_z8_Cy5"),
        ("nowhere/img_{z}.tif", "no folder"),
        ("stack/img_{name}.tif", "belongs in an output"),
        ("stack/img_t{t:all}.tif", r"Write \{t\} or \{t:any\}"),
        ("stack/img_t{t}_z{y}_{c}.tif", "names the axis y, but each of its files has the axes y, x"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(pattern, message, stack, output):
    with pytest.raises(tw.RefusedError, match=message):
        run(pattern, output, tw.ops.copy)


def test_coloured_channels_keep_their_samples_apart(tifffile, tmp_path):
    for name in names("z{}_CH{}", R2, R2):
        tifffile.imwrite(tmp_path / name, noise((4, 5, 3), "uint8"))
    assert read_metadata(source_at(tmp_path)).names == ("z", "c", "y", "x", "rgb")


@pytest.mark.parametrize(("form", "axis"), [("a{}", "z"), ("t{}", "t"), ("ch{}", "c"), ("pos{}", "position")])
def test_one_count_gives_the_layout_and_the_versions_of_format_1(form, axis, tifffile, tmp_path, monkeypatch):
    monkeypatch.setattr(array_file, "CHUNK_BYTES", 2 << 10)
    for name in names(form, range(11)):
        tifffile.imwrite(tmp_path / name, noise((12, 16)))
    new, old = source_at(tmp_path), source_at(tmp_path, Reading(format_1=True))
    assert (read_metadata(new).names[0], read_metadata(old).names[0]) == (axis, "z")
    assert (new.layout, new.layout.chunks) == (old.layout, (4, 12, 16))
    assert list(new.walk("c", 3)) == list(old.walk("c", 3))
    files = [(name, (tmp_path / name).stat()) for name in names(form, range(4, 8))]
    expected = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
    assert tiff_stack.TiffStack(str(tmp_path)).file_stamps(1).sizes_and_times == expected


def test_format_1_reads_any_folder_as_one_stack(stack):
    os.remove("stack/img_t0_z9_DAPI.tif")
    metadata = read_metadata(source_at("stack", Reading(format_1=True)))
    assert (metadata.layout.shape, metadata.names, metadata.attributes) == ((19, 12, 16), ("z", "y", "x"), {})


def test_a_folder_has_the_pixel_size_that_its_slices_share(tifffile, tmp_path, fresh):
    def save(z, size):
        metadata = {"PhysicalSizeX": size, "PhysicalSizeY": size, "PhysicalSizeZ": 9}
        tifffile.imwrite(folder / f"z{z}.ome.tif", noise((4, 5)), metadata=metadata)

    (folder := tmp_path / "stack").mkdir()
    for z in range(3):
        save(z, 0.5)
    run(folder, output := fresh(), tw.ops.copy)
    assert zarr.open_array(output).attrs["pixel_size"] == {"y": 0.5, "x": 0.5}
    save(1, 0.25)
    with pytest.raises(tw.FailedError, match=r"z1\.ome\.tif and z0\.ome\.tif have different pixel sizes"):
        run(folder, fresh(), tw.ops.copy)
    save(2, 0.25)
    run(folder, output := fresh(), tw.ops.copy)
    assert "pixel_size" not in zarr.open_array(output).attrs
