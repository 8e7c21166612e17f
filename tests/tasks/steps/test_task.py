"""Users' functions and classes."""

import enum
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from scipy import ndimage
from support import GPU, MODES, assert_same, lines, noise, read, run, write

import tilewright as tw
from tilewright.tasks.usercode.parameters import parameters_of, parse


def box_sum(mode=None):
    @tw.task(halo=lambda size: size // 2, dtype="float32", mode=mode, cval=3)
    def box(tile, *, size):
        xp, ndi = tw.backend(tile)
        return ndi.correlate(tile.astype(xp.float32), xp.ones((size,) * tile.ndim, xp.float32), mode="nearest")

    return box


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_task_gives_what_it_gives_on_the_whole_array(mode, source, output):
    write(source, data := noise((13, 10), "uint8"), (2, 3))
    run(source, output, box_sum(mode)(size=7), tile=(2, 3))
    assert_same(read(output), ndimage.correlate(data.astype("f4"), np.ones((7, 7)), mode=mode or "nearest", cval=3))


def test_a_task_is_still_a_function():
    assert box_sum()(np.ones(3), size=3).tolist() == [3, 3, 3]


def test_a_task_computes_on_the_runs_device_and_may_work_in_place(source, output):
    @tw.task(halo=2)
    def bump(tile):
        assert (tw.backend(tile)[0].__name__ == "cupy") == GPU
        assert tile.flags.c_contiguous
        tile += 1
        return tile

    write(source, data := noise((9, 9)), 3)
    run(source, output, bump, bump, tile=3)
    assert_same(read(output), data + 2)


def test_context_places_the_tile(source, output):
    @tw.task(halo=(1, 2), mode="reflect", dtype="int64", fills=True)
    def place(tile, context):
        assert (context.shape, context.axes, context.nodata) == ((5, 7), ("y", "x"), -1)
        y, x = np.indices(tile.shape)
        return 10 * (y + context.origin[0]) + x + context.origin[1]

    write(source, noise((5, 7), "int16"), 2, dimension_names=["y", "x"], attributes={"_FillValue": -1})
    run(source, output, place, tile=2)
    assert_same(read(output), np.add.outer(10 * np.arange(5), np.arange(7)))


def test_a_class_is_built_once_with_a_copy_of_its_file(source, output, tmp_path):
    @tw.task(halo=0, dtype="float64")
    class Model:
        def __init__(self, weights: Path, log: str):
            self.gain = float(weights.read_text())
            with open(log, "a") as file:
                print(weights, file=file)

        def __call__(self, tile):
            return tile * self.gain

    (tmp_path / "gain.txt").write_text("2.5")
    write(source, data := noise((8, 8)), 2)
    run(source, output, Model(weights=str(tmp_path / "gain.txt"), log=str(tmp_path / "log")), tile=2)
    assert_same(read(output), data * 2.5)
    (used,) = map(Path, lines(tmp_path / "log"))
    assert used.name == "gain.txt"
    assert used != tmp_path / "gain.txt"


@pytest.mark.parametrize(
    "holder",
    [str, lambda name: [name], lambda name: ((1, name),), lambda name: {"a": name}],
    ids=["alone", "list", "nested tuple", "dict"],
)
def test_edited_weights_are_refused_wherever_a_parameter_names_them(holder, source, output, tmp_path):
    step = tw.task(halo=0)(lambda tile, weights: tile)(weights=holder(str(file := tmp_path / "weights.npy")))
    write(source, noise(4), 4)
    np.save(file, 1)
    run(source, output, step)
    np.save(file, 2)
    with pytest.raises(tw.RefusedError, match="weights"):
        run(source, output, step)


@pytest.mark.parametrize("name", ["net.pt2", "NET.Keras", "settings"])
def test_a_named_file_counts_whatever_its_suffix(name, source, output, tmp_path):
    step = tw.task(halo=0)(lambda tile, file: tile)(file=str(file := tmp_path / name))
    write(source, noise(4), 4)
    file.write_text("1")
    run(source, output, step)
    file.write_text("2")
    with pytest.raises(tw.RefusedError, match=f"{name} changed"):
        run(source, output, step)


def test_named_inputs_have_their_own_chunks_and_join_any_step(source, output, fresh):
    @tw.task(halo=1, mode="wrap", dtype="int32")
    def combine(tile, dark, mask, *, gain=2):
        xp, _ = tw.backend(tile)
        return gain * (tile.astype("i4") - xp.roll(dark, 1, 0)) * mask

    inputs = {"dark": fresh(), "mask": fresh()}
    write(source, data := noise((11, 9)), 3)
    dark = write(inputs["dark"], noise((11, 9), "uint8", 1), (5, 2), zarr_format=2)
    mask = write(inputs["mask"], noise((11, 9), "bool", 2), 2, shards=4)
    steps = tw.ops.minimum(size=3), combine, tw.ops.maximum(size=3)

    def expected():
        combined = 2 * (ndimage.minimum_filter(data, 3).astype("i4") - np.roll(dark[...], 1, 0)) * mask[...]
        return ndimage.maximum_filter(combined, 3)

    run(source, output, *steps, inputs=inputs, tile=3)
    assert_same(read(output), expected())
    dark[10, 0] ^= 255
    assert 0 < run(source, output, *steps, inputs=inputs).objects.computed < 12
    assert_same(read(output), expected())


def test_an_array_given_as_a_parameter_fails_with_a_pointer_to_input(source, output):
    @tw.task(halo=0)
    def darken(tile, dark):
        return tile - dark

    write(source, noise((4, 4)), 4)
    with pytest.raises(tw.FailedError, match="write --input dark=PATH"):
        run(source, output, darken(dark="dark.zarr"))


def test_an_input_that_was_added_or_left_out_is_refused_by_name(source, fresh):
    @tw.task(halo=0)
    def darken(tile, dark=0):
        return tile - dark

    write(source, noise((4, 4)), 4)
    for first, then, change in (({}, {"dark": source}, "added"), ({"dark": source}, {}, "left out")):
        run(source, output := fresh(), darken, inputs=first)
        with pytest.raises(tw.RefusedError, match=rf"dark was {change}\. Choose"):
            run(source, output, darken, inputs=then)


@tw.task(halo=None, dtype="int32")
def below_tile_maximum(tile):
    return tile.max() - tile.astype("i4")


@pytest.mark.parametrize("shards", ["none", 8])
def test_halo_none_keeps_its_tiles_whatever_follows_or_is_left_to_do(shards, source, output):
    write(source, data := noise((13, 14)), 2)
    steps = below_tile_maximum, tw.ops.maximum(size=3, mode="wrap")
    expected = np.empty(data.shape, "i4")
    for y, x in np.ndindex(3, 3):
        where = np.s_[6 * y : 6 * y + 6, 6 * x : 6 * x + 6]
        expected[where] = below_tile_maximum(data[where])
    for computed in (49 if shards == "none" else 4, 1):
        assert run(source, output, *steps, tile=6, shards=shards).objects.computed == computed
        assert_same(read(output), ndimage.maximum_filter(expected, 3, mode="wrap"))
        (output / "c" / "1" / "1").unlink()
    with pytest.raises(tw.RefusedError, match="tile was 6,6, now 4,4"):
        run(source, output, *steps, tile=4, shards=shards)
    with pytest.raises(tw.RefusedError, match="--tile"):
        run(source, output, *steps)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile: tile * 0.5, "returned float64, but its dtype is uint16"),
        (lambda tile: tile[1:], "given a tile of 4,4 and returned 3,4"),
        (lambda tile: None, "returned NoneType, not an array"),
    ],
)
def test_a_wrong_result_is_an_error(function, message, source, output):
    write(source, noise((4, 4)), 4)
    with pytest.raises(tw.FailedError, match=message):
        run(source, output, tw.task(halo=0)(function))
    assert tw.status(output).state == "failed"


def test_a_task_must_state_its_halo():
    for declare in (lambda: tw.task(lambda tile: tile), lambda: tw.task(dtype="uint8")):
        with pytest.raises(tw.RefusedError, match="halo"):
            declare()


@pytest.mark.parametrize(("halo", "passes"), [(8, True), ((8, 5), False), (0, False)])
def test_check_refuses_a_halo_that_is_too_small(halo, passes, source, output, capsys):
    @tw.task(halo=halo, dtype="float32")
    def blur(tile):
        return tw.backend(tile)[1].gaussian_filter(tile.astype("f4"), 2)

    data = np.zeros((2000, 600), "u2")  # The sample has to find the one corner that is not empty.
    data[:500, :300] = noise((500, 300))
    write(source, data, (500, 300))
    if passes:
        run(source, output, blur, check=True)
        assert "Check passed" in capsys.readouterr().err
    else:
        with pytest.raises(tw.RefusedError, match=f"larger halo along axis {int(halo != 0)}"):
            run(source, output, blur, check=True)
        assert not output.exists()


class Colour(enum.Enum):
    RED = "r"


@pytest.mark.parametrize(
    ("text", "annotation", "value"),
    [
        ("2", float, 2.0),
        ("1,2", float, (1.0, 2.0)),
        ("1,2", str, "1,2"),
        ("007", str, "007"),
        ("no", bool, False),
        ("none", int | None, None),
        ("3", tuple[int, ...], (3,)),
        ("(1, 2.5)", tuple[int, float], (1, 2.5)),
        ("a,b", list[str], ["a", "b"]),
        ("2", Literal[1, 2], 2),
        ("RED", Colour, Colour.RED),
        ("a,b.txt", Path, Path("a,b.txt")),
        ("1,2.5,x,true", object, (1, 2.5, "x", True)),
    ],
)
def test_words_are_parsed_by_annotation(text, annotation, value):
    assert repr(parse(text, annotation)) == repr(value)


@pytest.mark.parametrize(
    ("text", "annotation"), [("2.5", int), ("maybe", bool), ("1,2,3", tuple[int, int]), ("", float)]
)
def test_words_of_the_wrong_type(text, annotation):
    with pytest.raises(ValueError, match="expected"):
        parse(text, annotation)


def test_a_task_may_return_the_same_buffer_each_time(source, output):
    @tw.task(halo=0)
    class Thrifty:
        buffer = None

        def __call__(self, tile):
            if self.buffer is None:
                self.buffer = tw.backend(tile)[0].empty(32, tile.dtype)
            self.buffer[: len(tile)] = tile
            return self.buffer[: len(tile)]

    write(source, data := noise(32), 8)
    run(source, output, Thrifty, tw.ops.maximum(size=5, mode="wrap"), tile=8)
    assert_same(read(output), ndimage.maximum_filter(data, 5, mode="wrap"))


def test_a_default_of_false_makes_no_a_truth_value():
    assert parse("no", parameters_of(lambda tile, invert=False: tile)["invert"].annotation) is False
