"""An OME-Zarr output goes with the file that it was made from, though its channels have moved."""

import csv

import numpy as np
import pytest
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, write

import tilewright as tw

# The axes of a file, and its shape. With equal lengths only the names can tell the axes apart.
FILES = [("zcyx", (3, 3, 3, 3)), ("tzcyx", (2, 3, 2, 2, 3)), ("yxc", (6, 3, 3))]


@tw.task(halo=1, dtype="int32")
def less_peaks(tile, other):
    return tile.astype("int32") - tw.backend(tile)[1].maximum_filter(other, 3)


def in_order(data, axes, wanted):
    return data.transpose([axes.index(name) for name in wanted])


def omes(axes):
    return "".join(name for name in "tczyx" if name in axes)


def means(labels, image, folder):
    tw.measure(labels, image, to=folder / "objects.csv", inline=True)
    with open(folder / "objects.csv") as file:
        rows = list(csv.DictReader(file))
    return np.array([[float(row[key]) for row in rows] for key in rows[0] if key.startswith("mean_intensity")])


def scipys_means(labels, image):
    return ndimage.mean(image, labels, np.unique(labels[labels > 0]))


@pytest.mark.parametrize(("axes", "shape"), FILES)
def test_labels_are_measured_in_the_file_that_they_came_from(axes, shape, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    data, file, labels = noise(shape, "uint8"), tmp_path / "fiji.tif", tmp_path / "labels.ome.zarr"
    tifffile.imwrite(file, data, imagej=True, metadata={"axes": "YXS" if axes == "yxc" else axes.upper()})
    run(file, labels, tw.ops.threshold(level=int(np.median(data))), tw.ops.label(), chunks=2)
    expected = scipys_means(read(labels / "0"), in_order(data, axes, omes(axes)))
    np.testing.assert_allclose(means(labels, file, tmp_path), [expected])


@pytest.mark.parametrize(
    ("label_axes", "label_shape", "axes", "shape"),
    [
        ("zyx", (4, 4, 4), "tczyx", (1, 4, 4, 4, 4)),
        ("tczyx", (2, 1, 3, 4, 5), "tzcyx", (2, 3, 3, 4, 5)),
        ("tczyx", (1, 1, 3, 4, 5), "zcyx", (3, 3, 4, 5)),
        ("tczyx", (1, 1, 1, 4, 5), "yxc", (4, 5, 3)),
    ],
)
def test_labels_of_one_channel_are_measured_in_each(label_axes, label_shape, axes, shape, fresh, tmp_path):
    write(labels := fresh(), numbers := noise(label_shape) % 5, 2, dimension_names=list(label_axes))
    write(image := fresh(), data := noise(shape, seed=1), 3, dimension_names=list(axes))
    expected = [scipys_means(numbers.squeeze(), each.squeeze()) for each in np.moveaxis(data, axes.index("c"), 0)]
    np.testing.assert_allclose(means(labels, image, tmp_path), expected)


@pytest.mark.parametrize(
    ("axes", "shape"), [("czxy", (3, 3, 3, 3)), ("zcyx", (3, 2, 3, 3)), ("tpczyx", (2, 2, 3, 2, 3, 3))]
)
def test_an_image_that_differs_otherwise_is_refused(axes, shape, fresh, tmp_path):
    write(labels := fresh(), noise((3, 3, 3, 3)), 2, dimension_names=list("czyx"))
    write(image := fresh(), noise(shape), 2, dimension_names=list(axes))
    with pytest.raises(tw.RefusedError, match=r"Transpose it|It needs their shape"):
        means(labels, image, tmp_path)


def test_a_table_follows_an_edit_of_the_image(fresh, tmp_path):
    write(labels := fresh(), numbers := noise((4, 4, 4, 4)) % 9, 2, dimension_names=list("czyx"))
    write(image := fresh(), data := noise((4, 4, 4, 4), seed=1), (1, 2, 3, 4), dimension_names=list("zcyx"))
    means(labels, image, tmp_path)
    zarr.open_array(image)[3, 0] = data[3, 0] = 7
    np.testing.assert_allclose(means(labels, image, tmp_path), [scipys_means(numbers, data.swapaxes(0, 1))])


@pytest.mark.parametrize("name", ["plain.zarr", "image.ome.zarr"])
@pytest.mark.parametrize(("axes", "shape"), FILES)
def test_an_input_is_paired_by_name_and_its_edits_are_followed(axes, shape, name, source, fresh, tmp_path):
    write(source, data := noise(shape), 2, dimension_names=list(axes))
    other = in_order(noise(shape, seed=1), axes, omes(axes)).copy()
    write(path := fresh(), other, 2, dimension_names=["channel" if each == "c" else each for each in omes(axes)])
    for _ in range(2):
        run(source, tmp_path / name, less_peaks, inputs={"other": path}, tile=2)
        expected = data.astype("int32") - ndimage.maximum_filter(in_order(other, omes(axes), axes), 3)
        if name == "plain.zarr":
            assert_same(read(tmp_path / name), expected)
        else:
            assert_same(read(tmp_path / name / "0"), in_order(expected, axes, omes(axes)))
        zarr.open_array(path)[0, -1] = other[0, -1] = 65535


def test_other_names_for_an_inputs_axes_make_another_job(source, output, fresh):
    write(source, noise((2, 2, 4, 4)), 2, dimension_names=list("zcyx"))
    write(path := fresh(), noise((2, 2, 4, 4), seed=1), 2, dimension_names=list("czyx"))
    run(source, output, less_peaks, inputs={"other": path})
    metadata = path / "zarr.json"
    metadata.write_text(metadata.read_text().replace('"z"', '"?"').replace('"c"', '"z"').replace('"?"', '"c"'))
    with pytest.raises(tw.RefusedError, match="input axes"):
        run(source, output, less_peaks, inputs={"other": path})


@pytest.mark.parametrize("name", ["plain.zarr", "image.ome.zarr"])
@pytest.mark.parametrize(("axes", "shape"), FILES)
def test_a_mask_is_paired_by_name(axes, shape, name, source, fresh, tmp_path):
    write(source, data := noise(shape) | 1, 3, dimension_names=list(axes))
    chosen = noise(shape, seed=1) % 7 == 0
    write(mask := fresh(), in_order(chosen, axes, omes(axes)), 2, dimension_names=list(omes(axes)))
    run(source, tmp_path / name, tw.ops.copy, mask=mask, chunks=1)
    found = read(tmp_path / name) if name == "plain.zarr" else in_order(read(tmp_path / name / "0"), omes(axes), axes)
    assert_same(found, data * chosen)
