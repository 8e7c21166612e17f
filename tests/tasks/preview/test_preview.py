"""A preview is a box of what a run writes."""

import os
import sys

import numpy as np
import pytest
import tifffile
import xarray
import zarr
from scipy import ndimage
from support import GPU, MODES, assert_same, noise, read, run, snapshot, write
from support.cubes import random_shape, with_gaps, write_randomly
from support.encodings import random_variable
from support.groups import dataset, image, plate

import tilewright as tw
from tilewright import ops
from tilewright.storage.arrays.source import Source
from tilewright.tasks.steps.step import ResolvedStep, StepType


@tw.task(halo=1, dtype="float64", mode="wrap")
def plus_shifted(tile, other):
    return tile.astype("f8") + tw.backend(tile)[0].roll(other, 1, -1)


@tw.task(halo=None, dtype="float64")
def less_first(tile, context):
    return tile.astype("f8") - tile.ravel()[0] + sum(context.origin)


def random_step(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    edge = {"mode": pick(*MODES)}
    return pick(
        ops.gaussian(sigma=pick(0.7, 2), **edge),
        ops.uniform(size=pick(2, 5), **edge),
        ops.median(size=3, **edge),
        ops.opening(size=3, **edge),
        ops.gradient_magnitude(sigma=1, **edge),
        ops.tophat(size=3),
        ops.rescale(scale=0.5, offset=3),
        ops.threshold(10),
        ops.cast("float32"),
        ops.copy(),
        ops.downsample(pick(2, 3), method=pick("mean", "max")),
        ops.affine([[0.9, 0.3], [-0.3, 0.9]], offset=1, order=pick(0, 1)),
        ops.transpose(axes=(1, 0)),
        ops.select(index=pick(np.s_[1:, ::3], np.s_[::-1, :-1])),
        ops.deconvolve(np.outer([1, 2, 1], [1, 3, 1]), 2, block=4),
    )


def random_region(random, shape):
    starts = [int(random.integers(length)) for length in shape]
    return tuple(slice(a, int(random.integers(a, n)) + 1) for a, n in zip(starts, shape, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_any_box_equals_the_runs(seed, tmp_path, output):
    random = np.random.default_rng(seed)
    shape = random_shape(random, 2, 9, 16)
    options = {}
    if seed % 2:
        source = random_variable(tmp_path / "in.zarr", seed, shape)
        options["stored_values"] = seed % 10 == 1
    else:
        data = noise(shape, ["uint8", "int16", "float32"][seed % 3], seed)
        data[: shape[0] // 2, :4] = 0  # Absent chunks.
        write_randomly(random, source := tmp_path / "in.zarr", with_gaps(random, data) if seed % 6 == 2 else data)
        options["nodata"] = [None, 0][seed % 4 // 2]
    steps = [random_step(random) for _ in range(random.integers(1, 4))]
    if seed % 5 == 0:
        write_randomly(random, other := tmp_path / "other.zarr", noise(shape, "uint8", seed + 1))
        steps.insert(0, plus_shifted)
        options["inputs"] = {"other": other}
    if seed % 8 == 3:
        steps.append(less_first)
        options |= {"tile": 4, "chunks": 2}
    elif seed % 4 == 1:
        steps.append(ops.reduce(seed % 8 // 4, ["mean", "std", "max"][seed % 3]))

    expected = run(source, output, *steps, check=False, **options).open()[...]
    assert_same(tw.preview(source, *steps, **options), expected)
    for region in (random_region(random, expected.shape) for _ in range(3)):
        assert_same(tw.preview(source, *steps, region=region, **options), expected[region])


def test_infer_equals_the_run(source, output):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    write(source, noise((21, 30), "float32"), 8)
    step = ops.infer(torch.nn.Conv2d(1, 2, 3, padding=1).eval(), window=8, overlap=0.5)
    expected = run(source, output, step).open()[...]
    for region in (np.s_[:, 3:9, 11:30], np.s_[1:, 20:, :1]):
        assert_same(tw.preview(source, step, region=region), expected[region])


def test_label_works_on_the_box_alone_after_exact_steps_and_says_so(source, output, capsys):
    write(source, noise((40, 50), "float32"), 4)
    steps = ops.gaussian(1), ops.threshold(10), ops.label(min_size=1)
    mask = tw.preview(source, *steps[:2])
    assert_same(tw.preview(source, *steps), run(source, output, *steps, quiet=True).open()[...])
    assert capsys.readouterr().err == ""
    region = np.s_[5:31, 7:44]
    assert_same(tw.preview(source, *steps, region=region), ndimage.label(mask[region])[0].astype("uint32"))
    assert "label spans the whole array, and this preview applied it to the box alone" in capsys.readouterr().err
    assert_same(tw.preview(mask, ops.label, region=region), ndimage.label(mask[region])[0].astype("uint32"))


@pytest.mark.parametrize("looks_at_lengths", [False, True])
def test_any_step_with_stages_of_its_own_gets_the_box_and_its_inputs_alone(looks_at_lengths):
    @tw.task(halo=1, drop_axes=0)
    def weighted(tile, weights):
        return ((tile * weights).sum(axis=0) > 2).astype(tile.dtype)

    class WeightedObjects(StepType):
        name, parameters, reads_lengths = "weighted_objects", {}, looks_at_lengths

        def resolve(self, values, step_input):
            first = weighted.resolve({}, step_input)
            then = ops.label.resolve({}, type(step_input)(first.result, {}, None))
            return ResolvedStep(then.result, first.operations, {}, then.stages)

    data, weights = noise((2, 20, 30), "uint8") % 3, noise((20, 30), "uint8", 1) % 3
    region = np.s_[3:17, 10:25]
    expected = ndimage.label(((data * weights).sum(axis=0) > 2)[region])[0].astype("uint32")
    assert_same(tw.preview(data, WeightedObjects(), region=region, inputs={"weights": weights}), expected)


def test_only_the_chunks_within_reach_of_a_huge_source_are_read_and_nothing_is_written(source, tmp_path, monkeypatch):
    array = zarr.create_array(source, shape=(1 << 12, 1 << 15, 1 << 15), chunks=(64, 256, 256), dtype="u1")
    array[100, 1000:1100, 1000:1100] = data = noise((100, 100), "uint8")
    before, asked, writes = snapshot(tmp_path), [], []
    original = Source.read
    monkeypatch.setattr(Source, "read", lambda self, chunks: asked.extend(chunks) or original(self, chunks))
    monkeypatch.setattr("tilewright.cluster.ray.node.Node.__init__", None)
    monkeypatch.chdir(tmp_path)

    def note(event, arguments):
        if watching and (event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            writes.append(str(arguments[0]))

    watching = True
    sys.addaudithook(note)
    values = tw.preview(source, ops.maximum((1, 3, 3)), region="100:101,1030:1060,1010:1023", device="cpu")
    watching = False
    assert_same(values[0], ndimage.maximum_filter(data, 3)[30:60, 10:23])
    assert sorted(asked) == [(1, 4, 3)]
    assert [path for path in writes if "__pycache__" not in path] == []
    assert snapshot(tmp_path) == before

    asked.clear()
    assert tw.preview(source, ops.select(index=np.s_[100, 1000::1024, 1001]), region="0:3").tolist() == [
        data[0, 1],
        0,
        0,
    ]
    assert sorted(asked) == [(1, 3, 3), (1, 7, 3), (1, 11, 3)]
    with pytest.raises(tw.RefusedError, match="Give a smaller region"):
        tw.preview(source, ops.copy)


def test_a_box_whose_steps_need_much_memory_is_computed_in_pieces(monkeypatch):
    monkeypatch.setattr("tilewright.tasks.preview.evaluation._PIECE_BYTES", 20_000)
    data = noise((50, 30, 20), "uint8")

    @tw.task(halo=0, dtype="int64")
    def size_of_tile(tile):
        return 0 * tile.astype("i8") + tile.size

    assert_same(tw.preview(data, ops.reduce(0, "max")), data.max(axis=0))
    assert tw.preview(data, size_of_tile).max() < data.size / 8


def test_arrays_in_memory_and_files_give_what_their_zarr_does(source, output, tmp_path):
    write(source, data := noise((6, 20, 20)), 8)
    expected = run(source, output, ops.gaussian(1)).open()[2:4, :9, 15:]
    np.save(tmp_path / "a.npy", data)
    tifffile.imwrite(tmp_path / "a.tif", data)
    others = [data, data.astype(">u2"), np.asfortranarray(data), zarr.open_array(source), zarr.array(data)]
    for each in [*others, xarray.DataArray(data), tmp_path / "a.npy", str(tmp_path / "a.tif")]:
        assert_same(tw.preview(each, ops.gaussian(1), region=np.s_[2:4, :9, -5:]), expected)
    assert_same(tw.preview(np.array(3.0), ops.rescale(scale=2)), np.array(6.0))
    assert tw.preview(np.zeros((0, 4)), ops.gaussian(1)).shape == (0, 4)
    assert tw.preview(np.ma.masked_equal([[1.0, 9, 3]], 9), ops.reduce(1, "mean")).tolist() == [2]


def test_a_task_cannot_change_the_callers_array_and_its_error_is_raised_as_it_is():
    @tw.task(halo=None)
    def in_place(tile, *, by: int):
        tile += 6 // by
        return tile

    data = np.zeros((9, 9), "uint8")
    assert (tw.preview(data, in_place(by=2), tile=5) == 3).all()
    assert not data.any()
    with pytest.raises(ZeroDivisionError):
        tw.preview(data, in_place(by=0), tile=5)


@pytest.mark.gpu
def test_a_cupy_array_gives_one():
    import cupy

    data = noise((20, 30), "float32")
    for device in ("auto", "cpu"):
        values = tw.preview(cupy.asarray(data), ops.median(3), region="2:9", device=device)
        assert isinstance(values, cupy.ndarray)
        assert_same(values.get(), ndimage.median_filter(data, 3)[2:9])


@pytest.mark.parametrize("decoded", [False, True])
def test_xarray_gives_its_axes_coordinates_and_attributes(decoded, tmp_path, output, capsys):
    stored = noise((3, 2, 4, 9, 8), "int16")
    stored[stored % 7 == 0] = -9
    coordinates = {
        "when": np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]"),
        "band": ["red", "green"],
        "row": ("row", np.arange(9.0), {"units": "degrees_north"}),
        "column": ("column", np.arange(8.0), {"units": "degrees_east"}),
    }
    attributes = {"scale_factor": 0.25, "add_offset": np.float64(3), "_FillValue": np.int16(-9)}
    array = xarray.DataArray(stored, coordinates, ("when", "band", "member", "row", "column"), "heat", attributes)
    if decoded:
        array = xarray.decode_cf(array.to_dataset()).heat.drop_encoding()
    array.to_zarr(tmp_path / "in.zarr", consolidated=False)
    steps = ops.select(band="green"), ops.gaussian(1)
    expected = run(tmp_path / "in.zarr", output, *steps, quiet=True).open()[1:2, :, 2:5]
    for each in (array, array.to_dataset()):
        assert_same(tw.preview(each, *steps, region={"when": slice(1, 2), "row": slice(2, 5)}), expected)
    assert ("0.25 times itself plus 3.0, and -9 is missing" in capsys.readouterr().err) != decoded


def test_an_image_has_the_order_of_axes_that_a_run_gives_it(tmp_path, output):
    image(source := tmp_path / "in.ome.zarr")
    steps = ops.transpose(axes=("x", "c", "y")), ops.maximum(3)
    expected = read(run(source, output, *steps).outputs[0].path)
    assert_same(tw.preview(source, *steps, region="1:2,1:4,3:8"), expected[1:2, 1:4, 3:8])


def test_what_cannot_be_previewed_is_refused_with_a_remedy(source, tmp_path):
    write(source, data := noise((4, 4)), 2)
    plate(tmp_path / "plate.zarr")
    variables = dataset(tmp_path / "set.zarr", 3)
    refusals = {
        "Add to its path: A/1/0/s0": (tmp_path / "plate.zarr", {}),
        "Add to its path: heat": (tmp_path / "set.zarr", {}),
        "Give one of them": (variables, {}),
        "no list or glob": (str(tmp_path / "*.zarr"), {}),
        "only numbers and booleans": (np.array(["a"]), {}),
        "with nodata=VALUE": (np.ma.masked_greater(data, 100), {}),
        "selects nothing": (source, {"region": "9:12"}),
        "would go unused": (data, {"inputs": {"dark": data}}),
        "--device": (data, {"device": "tpu"}),
    } | ({} if GPU else {"--device cpu": (data, {"device": "gpu"})})
    for message, (given, options) in refusals.items():
        with pytest.raises(tw.RefusedError, match=message):
            tw.preview(given, ops.copy, **options)

    (source / "c/0/0").write_bytes(b"damaged")
    (source / "c/0/1").unlink()
    (source / "c/0/1").symlink_to("gone")
    for region, message in {":2,:2": "c/0/0 is corrupt", ":2,2:": "link to something that is missing"}.items():
        with pytest.raises(tw.FailedError, match=message):
            tw.preview(source, ops.copy, region=region)
    assert_same(tw.preview(source, ops.copy, region="2:"), data[2:])


def test_a_named_axis_of_a_region_takes_one_position_and_stays(source):
    write(source, data := noise((2, 3, 8)), 4, dimension_names=tuple("cyx"))
    for region in ("c=0,y=-1,x=2:5", {"c": np.int64(0), "y": 2, "x": slice(2, 5)}):
        assert np.array_equal(tw.preview(source, tw.ops.copy, region=region), data[:1, 2:, 2:5])
    for region, problem in (("c=2", "selects nothing"), ("c=-3", "selects nothing"), ({"c": 0.5}, "one position")):
        with pytest.raises(tw.RefusedError, match=problem):
            tw.preview(source, tw.ops.copy, region=region)
