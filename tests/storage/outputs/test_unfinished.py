"""What is not computed reads as missing, and the `tilewright` attribute shows the state, to xarray too."""

import json
import warnings

import numpy as np
import pytest
import xarray
import zarr
from support import assert_same, read, run, snapshot, write
from support.groups import opened
from support.servers import Place

import tilewright as tw
from tilewright._report.page import write_report
from tilewright.storage.stores.remote import staging

VALUES = np.array([1, 2, 0, 0, 5, 6])
FORMATS = pytest.mark.parametrize("zarr_format", [2, 3])
# The type, xarray's encoding, and what a chunk that is not computed reads as.
KINDS = {
    "float": ("f4", {"_FillValue": None}, np.nan),
    "float with NaN": ("f8", {}, np.nan),
    "float with a sentinel": ("f4", {"_FillValue": -999.0}, np.nan),
    "float with a missing value": ("f4", {"_FillValue": None, "missing_value": -999.0}, np.nan),
    "integer with a sentinel": ("i2", {"_FillValue": -99}, np.nan),
    "integer with a missing value": ("i2", {"missing_value": -99}, np.nan),
    "integer": ("u1", {}, 0),
}


def variable(path, zarr_format, kind="float"):
    dtype, encoding, _ = KINDS[kind]
    encoding = {"chunks": (2,), **encoding} | ({"fill_value": 0} if (zarr_format, kind) == (3, "float") else {})
    made = xarray.Dataset({"v": ("x", VALUES.astype(dtype))}, {"x": np.arange(6)})
    made.to_zarr(path, zarr_format=zarr_format, consolidated=False, encoding={"v": encoding})
    return path / "v"


def last_chunk(array):
    return max(path for path in array.rglob("[0-9]*") if path.is_file() and ".tilewright" not in str(path))


def fail(source, output, **options):
    """Runs a copy whose last chunk fails, and then mends the source."""
    sound = (chunk := last_chunk(source)).read_bytes()
    chunk.write_bytes(b"damaged")
    with pytest.raises(tw.FailedError):
        run(source, output, tw.ops.copy, tile=2, **options)
    chunk.write_bytes(sound)


def views(group, name="v"):
    """The state and the values that xarray shows, with consolidated metadata and without."""
    found = (opened(group, consolidated=consolidated)[name] for consolidated in (True, False))
    return [(each.attrs["tilewright"]["state"], each.values) for each in found]


def assert_complete(group, name="v"):
    for state, values in views(group, name):
        assert (state, values.tolist()) == ("complete", VALUES.tolist())


def consolidate(group):
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(group)


@FORMATS
@pytest.mark.parametrize("kind", KINDS)
def test_xarray_reads_what_failed_as_missing(kind, zarr_format, source, output):
    fail(given := variable(source, zarr_format, kind), output)
    for state, values in views(output):
        assert state == "incomplete"
        np.testing.assert_array_equal(values[[0, 1, 4, 5]], [1, 2, *[KINDS[kind][2]] * 2])
    with pytest.raises(tw.SuspendedError, match="Nothing is damaged"):
        tw.verify(output)
    assert run(given, output, tw.ops.copy).objects.computed == 1
    assert_complete(output)
    np.testing.assert_equal(zarr.open_array(output / "v").fill_value, zarr.open_array(given).fill_value)


@FORMATS
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_a_bare_array_has_nan_only_until_it_is_complete(dtype, zarr_format, source, output, tmp_path):
    write(source, data := VALUES.astype(dtype), 2, zarr_format=zarr_format)
    fail(source, output)
    assert np.isnan(read(output)).tolist() == [False] * 2 + [True] * 4
    assert "cannot be shown" not in write_report(output, tmp_path / "report.html").read_text()
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_a_pyramids_levels_read_as_missing_too(source, output):
    write(source, data := np.eye(4, dtype="f4"), 2)
    fail(source, output, pyramid=1)
    assert np.isnan(read(output / "1")).all()
    run(source, output, tw.ops.copy, pyramid=1)
    assert_same(read(output / "0"), data)
    assert_same(read(output / "1"), np.eye(2, dtype="f4") / 2)


@FORMATS
def test_damage_that_verify_finds_shows_to_xarray(zarr_format, source, output):
    run(given := variable(source, zarr_format), output, tw.ops.copy)
    last_chunk(output / "v").unlink()
    with pytest.raises(tw.FailedError):
        tw.verify(output)
    assert [(state, np.isnan(values[-1])) for state, values in views(output)] == [("incomplete", True)] * 2
    run(given, output, tw.ops.copy)
    assert_complete(output)
    before = {key: file for key, file in snapshot(output).items() if ".tilewright" not in key}
    run(given, output, tw.ops.copy)
    assert before.items() <= snapshot(output).items()


@pytest.mark.parametrize(("finished", "fill"), [(True, "NaN"), (False, 7.0)])
def test_another_programs_change_of_the_fill_value_is_still_refused(finished, fill, source, output):
    write(source, VALUES.astype("f4"), 2)
    fail(source, output)
    if finished:
        run(source, output, tw.ops.copy)
    document = output / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"fill_value": fill}))
    with pytest.raises(tw.RefusedError, match="metadata was changed"):
        run(source, output, tw.ops.copy)
    with pytest.raises(tw.FailedError, match="no longer describes its chunks"):
        tw.verify(output)


@FORMATS
def test_a_users_consolidated_copy_follows_the_output(zarr_format, source):
    fail(given := variable(source, zarr_format), source / "w")
    consolidate(source)
    run(given, source / "w", tw.ops.copy)
    assert_complete(source, "w")
    fail(given, source / "w", chunks=1, overwrite=True)
    assert [(state, np.isnan(values[-1])) for state, values in views(source, "w")] == [("incomplete", True)] * 2


@FORMATS
def test_a_job_mends_a_neighbours_entry_that_a_race_left_stale(zarr_format, source):
    fail(given := variable(source, zarr_format), source / "a")
    fail(given, source / "b")
    consolidate(source)
    stale = (listing := source / (".zmetadata" if zarr_format == 2 else "zarr.json")).read_bytes()
    run(given, source / "a", tw.ops.copy)
    listing.write_bytes(stale)
    run(given, source / "b", tw.ops.copy)
    assert_complete(source, "a")


@FORMATS
def test_the_state_shows_in_a_bucket(zarr_format, s3, source, fresh, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.05)
    fail(given := variable(source, zarr_format), there := Place(f"{s3.bucket()}/out.zarr"))
    found = views(there.download(fresh()))
    assert [(state, np.isnan(values[-1])) for state, values in found] == [("incomplete", True)] * 2
    run(given, there, tw.ops.copy)
    assert_complete(there.download(fresh()))
