"""A format is detected from what its reader states, so a new one needs only a reader and an entry in the registry."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import zarr
from support import assert_same, noise, read, run, write

import tilewright as tw
from tilewright.storage.formats import registry
from tilewright.storage.formats.array_file import ArrayFile
from tilewright.storage.locations import source_at

SIGNATURE = b"TOY FILE\n"


class ToyFile(ArrayFile):
    """A made-up format: a signature, then JSON with named images. The inner path picks one."""

    format_name = "toy"
    suffixes = (".toy", ".toy.txt")
    signatures = (SIGNATURE,)
    takes_inner_path = True

    def __init__(self, path, inner_path=""):
        super().__init__(path)
        images = json.loads(Path(path).read_bytes().removeprefix(SIGNATURE))
        self._values = np.array(images[inner_path or "main"], "uint16")
        self.shape, self.dtype = self._values.shape, self._values.dtype
        self.chunks = (8, 8)
        self.names = ("y", "x")
        self.attributes = {"units": "toys"}

    def read(self, box):
        return self._values[tuple(map(slice, box.start, box.stop))]


def write_toy(path, images, signature=SIGNATURE):
    path.write_bytes(signature + json.dumps({name: image.tolist() for name, image in images.items()}).encode())
    return path


@pytest.fixture
def toy_format(monkeypatch):
    monkeypatch.setattr(registry, "READERS", [*registry.READERS, ToyFile])


@pytest.mark.usefixtures("toy_format")
@pytest.mark.parametrize(
    ("name", "signature"), [("a.toy", b""), ("A.TOY.TXT", b""), ("no-suffix", SIGNATURE)], ids=["suffix", "two", "none"]
)
def test_a_job_runs_on_a_registered_format(name, signature, tmp_path, output):
    data = noise((20, 30))
    path = write_toy(tmp_path / name, {"main": data}, signature)
    assert run(path, output, tw.ops.maximum(size=3)).objects.computed == 12
    assert_same(read(output), scipy.ndimage.maximum_filter(data, 3))
    array = zarr.open_array(output)
    assert (array.metadata.dimension_names, array.attrs["units"]) == (("y", "x"), "toys")
    assert run(path, output, tw.ops.maximum(size=3)).objects.computed == 0


@pytest.mark.usefixtures("toy_format")
def test_only_a_reader_that_takes_an_inner_path_is_given_one(tmp_path, output, monkeypatch):
    data = noise((9, 9), seed=1)
    path = write_toy(tmp_path / "a.toy", {"main": noise((4, 4)), "more/second": data})
    run(path / "more/second", output, tw.ops.copy)
    assert_same(read(output), data)
    monkeypatch.setattr(ToyFile, "takes_inner_path", False)
    with pytest.raises(tw.RefusedError, match=r"a\.toy is a file, so there is no more/second in it"):
        source_at(path / "more/second")


def test_the_refusal_of_an_unknown_file_lists_the_registered_formats(tmp_path, request):
    (path := tmp_path / "a.png").write_text("text")
    with pytest.raises(tw.RefusedError) as refusal:
        source_at(path)
    assert str(refusal.value) == (
        f"{path} is not a Zarr array, nor a zip, TIFF, HDF5, Imaris, NetCDF, .npy or video file. "
        "Convert it to one of those."
    )
    request.getfixturevalue("toy_format")
    with pytest.raises(tw.RefusedError, match=r"nor a zip, TIFF, HDF5, Imaris, NetCDF, \.npy, video or toy file"):
        source_at(path)


def test_built_in_formats_are_detected_without_their_suffixes(source, tmp_path, fresh):
    tifffile = pytest.importorskip("tifffile")
    write(source, data := noise((8, 9)), 4)
    np.save(tmp_path / "a.npy", data)
    tifffile.imwrite(tmp_path / "a.tif", data)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in source.rglob("*"):
            archive.write(file, file.relative_to(source))
    for suffix in ("npy", "tif", "zip"):
        run((tmp_path / f"a.{suffix}").rename(tmp_path / f"was-{suffix}"), output := fresh(), tw.ops.copy)
        assert_same(read(output), data)
