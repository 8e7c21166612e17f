"""Chunks that are stored under other keys than the metadata gives are read or refused, and never taken for fill."""

import contextlib
import itertools
import json
import re
import shutil

import numpy as np
import pytest
from support import assert_same, noise, read, run, servers, snapshot, write

import tilewright as tw
from tilewright.storage.arrays import metadata
from tilewright.storage.locations import store_at

ENCODINGS = {"0.0": ("v2", "."), "0/0": ("v2", "/"), "c/0/0": ("default", "/"), "c.0.0": ("default", ".")}


def store(path, data, keys, zarr_format=2):
    name, separator = ENCODINGS[keys]
    write(path, data, 2, zarr_format=zarr_format, chunk_key_encoding={"name": name, "separator": separator})


def state(path, keys):
    """Makes the metadata give these keys, or with None no separator."""
    file = path / ".zarray" if (path / ".zarray").exists() else path / "zarr.json"
    document = json.loads(file.read_text())
    if keys is None:
        del document["dimension_separator"]
    elif file.name == ".zarray":
        document["dimension_separator"] = ENCODINGS[keys][1]
    else:
        name, separator = ENCODINGS[keys]
        document["chunk_key_encoding"] = {"name": name, "configuration": {"separator": separator}}
    file.write_text(json.dumps(document))


@pytest.fixture(params=["folder", "zip", "s3", "web"])
def publish(request, use, tmp_path):
    """Gives the location of a folder's content on each kind of store in turn."""
    if request.param == "folder":
        yield str
    elif request.param == "zip":
        yield lambda path: shutil.make_archive(path, "zip", tmp_path, path.name) + f"/{path.name}"
    elif request.param == "s3":
        bucket = use("s3").bucket()
        yield lambda path: servers.Place(f"{bucket}/{path.name}").upload(path).url
    else:
        with contextlib.closing(servers.Website(tmp_path)) as server:
            yield lambda path: f"{server.url}/{path.name}"


@pytest.mark.parametrize("keys", ["0/0", "0.0"])
@pytest.mark.parametrize("blank_rows", [0, 2, 4])
def test_an_array_that_states_no_separator_gives_its_values(keys, blank_rows, publish, source, output):
    data = noise((4, 3, 4))
    data[:blank_rows] = 0
    store(source, data, keys)
    state(source, None)
    run(publish(source), output, tw.ops.copy)
    assert_same(read(output), data)


def test_an_output_of_zeros_from_nested_chunks_is_not_called_complete(source, output, monkeypatch):
    store(source, data := noise((4, 4)), "0/0")
    state(source, None)
    with monkeypatch.context() as patch:  # As release 0.1.0 read it.
        patch.setattr(metadata, "with_stored_separator", lambda store, layout: layout)
        patch.setattr("tilewright.storage.arrays.chunk_keys.require_no_stray", lambda *arguments: None)
        run(source, output, tw.ops.copy)
    assert not read(output).any()
    with pytest.raises(tw.RefusedError, match=r"keys was 0\.0, now 0/0.*--overwrite"):
        run(source, output, tw.ops.copy)
    run(source, output, tw.ops.copy, overwrite=True)
    assert_same(read(output), data)


@pytest.mark.parametrize(("keys", "stated"), [("0/0", None), ("0.0", None), ("0/0", "0/0"), ("0.0", "0.0")])
def test_both_kinds_of_key_are_refused(keys, stated, publish, source, output):
    store(source, noise((4, 4)), keys)
    state(source, stated)
    old, new = ("1/1", "1.1") if keys == "0/0" else ("1.1", "1/1")
    (source / new).parent.mkdir(exist_ok=True)
    (source / old).rename(source / new)
    with pytest.raises(tw.RefusedError, match=rf"in\.zarr has chunks under two kinds of key.* and {re.escape(new)},"):
        run(publish(source), output, tw.ops.copy)
    assert not output.exists()


def test_keys_of_another_encoding_are_refused(publish, tmp_path, output):
    data = noise((4, 4))
    data[:2] = 0
    cases = [(2, "0/0", "0.0"), (2, "0.0", "0/0"), *((3, *pair) for pair in itertools.permutations(ENCODINGS, 2))]
    for number, (zarr_format, keys, stated) in enumerate(cases):
        store(path := tmp_path / f"{number}.zarr", data, keys, zarr_format)
        state(path, stated)
        found, expected = (re.escape(key.replace("0", "1", 1)) for key in (keys, stated))
        with pytest.raises(tw.RefusedError, match=rf"{number}\.zarr has a chunk at {found}, .* such as {expected},"):
            run(publish(path), output, tw.ops.copy)
    assert not output.exists()


@pytest.mark.parametrize("key", ["c/0.0", "c0/0", "c\\0\\0", "c/00/00", "c/0/0/0", "c/0"])
def test_keys_of_no_encoding_are_refused(key, source, output):
    store(source, noise((2, 2)), "c/0/0", 3)
    content = (source / "c/0/0").read_bytes()
    shutil.rmtree(source / "c")
    (source / key).parent.mkdir(parents=True, exist_ok=True)
    (source / key).write_bytes(content)
    with pytest.raises(tw.RefusedError, match=f"has a chunk at {re.escape(key)},"):
        run(shutil.make_archive(source, "zip", source), output, tw.ops.copy)


@pytest.mark.parametrize("shape", [(), (4,)])
def test_arrays_of_few_axes_are_checked_too(shape, source, output):
    store(source, noise(shape), "0.0", 3)
    state(source, "c/0/0")
    with pytest.raises(tw.RefusedError, match="has a chunk at 0,"):
        run(source, output, tw.ops.copy)


def test_a_mask_or_a_rerun_with_wrong_keys_is_refused_before_anything_is_deleted(source, output, tmp_path):
    store(source, noise((4, 4)), "0.0")
    store(mask := tmp_path / "mask.zarr", np.ones((4, 4), bool), "0/0")
    state(mask, "0.0")
    run(source, output, tw.ops.copy)
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"mask\.zarr has a chunk at 0/0"):
        run(source, output, tw.ops.copy, mask=mask, overwrite=True)
    (source / "1").mkdir()
    shutil.copy(source / "1.1", source / "1/1")
    for step in (tw.ops.copy, tw.ops.maximum(size=3)):
        with pytest.raises(tw.RefusedError, match="two kinds of key"):
            run(source, output, step, overwrite=True)
    assert snapshot(output) == before


@pytest.mark.parametrize("keys", ["0.0", "0/0"])
def test_what_is_no_chunk_is_left_alone(keys, source, output):
    store(source, data := noise((4, 4)), keys)
    state(source, None)
    for name in ("notes.txt", "2024", "7.7", "._0.0", "0.0.bak"):
        (source / name).touch()
    (source / "c/0").mkdir(parents=True)
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_finding_the_separator_takes_few_requests_and_no_listing(use, source):
    server = use("s3")
    store(source, noise((8, 8)), "0/0")
    state(source, None)
    place = servers.Place(f"{server.bucket()}/a.zarr").upload(source)
    server.log.clear()
    assert metadata.read_metadata(store_at(place.url)).layout.separator == "/"
    assert [request.method for request in server.log] == ["GET"] * 3 + ["HEAD"] * 2


def test_nested_coordinates_that_do_not_say_so_are_copied_with_their_values(source, output):
    xarray = pytest.importorskip("xarray")
    height = noise((4, 4), "float64", seed=1)
    dataset = xarray.Dataset({"v": (("y", "x"), noise((4, 4), "float32"))}, {"height": (("y", "x"), height)})
    nested = {"chunks": (2, 2), "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    dataset.to_zarr(source, zarr_format=2, consolidated=False, encoding={"v": nested, "height": nested})
    for name in ("v", "height"):
        assert (source / name / "0" / "0").exists()
        state(source / name, None)
    run(source / "v", output, tw.ops.copy)
    assert_same(xarray.open_zarr(output, chunks=None)["height"].values, height)


@pytest.mark.parametrize("region", [None, "0:2,0:2"])
def test_an_export_takes_no_chunk_under_another_key_for_fill(region, source, tmp_path):
    pytest.importorskip("tifffile")
    pytest.importorskip("imagecodecs")
    store(source, noise((12, 12)), "0/0")
    state(source, "0.0")
    with pytest.raises(tw.RefusedError, match="has a chunk at 0/0"):
        tw.export(source, tmp_path / "out.ome.tif", region=region)
    assert not (tmp_path / "out.ome.tif").exists()
