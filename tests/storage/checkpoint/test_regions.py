"""A trial with --region is continued when that is widened or dropped."""

import numpy as np
import pytest
import xarray
import zarr
from scipy import ndimage
from support import assert_same, chunk_files, noise, read, released, run, snapshot, write
from support.commands import invoke, invoke_json
from support.groups import WELLS, opened, plate

import tilewright as tw
from tilewright.cluster.engine.engine import Engine
from tilewright.cluster.engine.review import Review
from tilewright.cluster.engine.stage_loop import StageLoop
from tilewright.storage.checkpoint import lease

ERODE = tw.ops.minimum(size=3)


def test_only_the_new_chunks_are_computed(source, output):
    write(source, values := noise((16, 16)) | 1, 4)
    run(source, output, ERODE, region="4:8,4:8")
    trial = chunk_files(output)
    assert run(source, output, ERODE, dry_run=True).objects.done == 1
    counts = [run(source, output, ERODE, region=region).objects.computed for region in ("4:12,:8", None, None)]
    assert counts == [3, 12, 0]
    assert_same(read(output), ndimage.minimum_filter(values, 3))
    assert trial.items() <= chunk_files(output).items()
    assert (tw.status(output).objects.total, tw.verify(output).state) == (16, "complete")


JOBS = {
    "label": ([tw.ops.label], {"pyramid": 1}, "0 1"),
    "holes": ([tw.ops.threshold(0), tw.ops.fill_holes, tw.ops.label], {}, ""),
    "shards": ([ERODE], {"shards": (2, 8, 8), "pyramid": 1}, "0 1"),
    "beyond the source": ([tw.ops.affine(np.eye(3), output_shape=(2, 20, 12), cval=7)], {}, ""),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_result_is_that_of_a_whole_run(name, source, output, fresh):
    steps, options, arrays = JOBS[name]
    write(source, (np.random.default_rng(0).random((2, 12, 12)) < 0.6).astype("u1"), 4, dimension_names="tyx")
    options = options | {"chunks": (2, 4, 4)}
    run(source, output, *steps, region=":,8:,4:", **options)
    run(source, output, *steps, **options)
    run(source, whole := fresh(), *steps, **options)
    for array in arrays.split(" "):
        assert_same(read(output / array), read(whole / array))


def test_passes_make_again_what_they_need(source, output):
    write(source, values := noise((160, 32, 32), "float32"), (1, 32, 32))
    options = {"chunks": (-1, 8, 8), "memory": "512KiB"}
    assert len(run(source, output, tw.ops.copy, region=":,:8", **options).outputs[0].stages) == 2
    assert run(source, output, tw.ops.copy, **options).outputs[0].stages[1].objects.computed == 12
    assert_same(read(output), values)


@pytest.mark.parametrize(("first", "second"), [("4:12", "4:8"), ("4:12", "8:"), ("4:12", ":,:8"), (None, "4:12")])
def test_a_narrower_or_moved_region_is_refused(first, second, source, output):
    write(source, noise((16, 16)), 8)
    for region in ("4:6", first):
        run(source, output, ERODE, region=region)
    before = snapshot(output)
    with pytest.raises(tw.RefusedError, match=r"region was .* may only be widened"):
        run(source, output, ERODE, region=second)
    assert snapshot(output) == before


def test_a_mask_stays_and_a_source_may_grow_meanwhile(source, output, fresh):
    array = write(source, values := noise(8) | 1, 2)
    write(mask := fresh(), np.array([1, 1, 0, 1], "u1"), 2)
    run(source, masked := fresh(), tw.ops.copy, mask=mask, region=":2")
    assert run(source, masked, tw.ops.copy, mask=mask).objects.computed == 2
    assert_same(read(masked), values * np.repeat([1, 1, 0, 1], 2).astype("u2"))
    run(source, output, ERODE, region="4:")
    for region in ("4:", None):
        array.append(np.ones(3, "u2"))
        run(source, output, ERODE, region=region)
    assert_same(read(output), ndimage.minimum_filter(array[...], 3))


def test_what_was_drawn_outside_the_trial_needs_consent(source, output):
    write(source, noise((8, 8)) | 1, 4)
    run(source, output, ERODE, region=":4")
    zarr.open_array(output)[7, 7] = 5
    with pytest.raises(tw.RefusedError, match="lost-edits"):
        run(source, output, ERODE)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_variables_keep_the_trials_form_unless_it_is_replaced(zarr_format, source, output):
    values = np.arange(64.0).reshape(8, 8)
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": None, "chunks": (4, 4)}
    with pytest.warns(xarray.SerializationWarning):
        xarray.Dataset(dict.fromkeys("ab", (("y", "x"), values))).to_zarr(
            source, encoding={"a": packing, "b": {"chunks": (4, 4)}}, zarr_format=zarr_format, consolidated=False
        )
    run(source, output, tw.ops.copy, region="y=:4")
    assert opened(output).a[4:].isnull().all()
    assert run(source, output, tw.ops.copy, overwrite=True).objects.computed == 4
    for variable in opened(output).values():
        assert_same(variable.values, values)
        assert variable.attrs["tilewright"]["state"] == "complete"


def test_new_code_is_refused_as_such_and_overwrite_forgets_the_trial(source, output, fresh):
    def task(version):
        return tw.task(halo=0, version=version)(lambda tile: tile)

    write(source, noise((8, 8), "float32"), 4, dimension_names="yx")
    run(source, output, task("1"), region=":4")
    with pytest.raises(tw.RefusedError, match="--accept new-code"):
        run(source, output, task("2"))
    assert "_FillValue" in zarr.open_array(output).attrs
    assert run(source, output, task("2"), overwrite=True).objects.computed == 4
    assert "_FillValue" not in zarr.open_array(output).attrs


@pytest.mark.parametrize(("owner", "method"), [(Review, "apply"), (StageLoop, "run_until_done")])
def test_an_interrupted_widening_is_not_complete(owner, method, source, output, monkeypatch):
    def stop(*arguments):
        raise tw.SuspendedError("stopped")

    write(source, values := noise((8, 8)) | 1, 4)
    run(source, output, tw.ops.copy, region=":4")
    with monkeypatch.context() as patch, pytest.raises(tw.SuspendedError):
        patch.setattr(owner, method, stop)
        run(source, output, tw.ops.copy)
    assert tw.status(output).state == "suspended"
    assert zarr.open_array(output).attrs["tilewright"]["state"] == "incomplete"
    assert run(source, output, tw.ops.copy).objects.computed == 2
    assert_same(read(output), values)


def test_a_plate_is_not_complete_between_its_wells(source, output, monkeypatch):
    def first_well_only(engine, status, original=Engine.run):
        if WELLS[0] not in engine._job.output.store.root:
            raise tw.FailedError("never begun")
        original(engine, status)

    plate(source)
    run(source, output, tw.ops.copy, region="x=:4")
    with monkeypatch.context() as patch, pytest.raises(tw.FailedError):
        patch.setattr(Engine, "run", first_well_only)
        run(source, output, tw.ops.copy)
    assert [each.state for each in tw.status(output).outputs] == ["complete", "interrupted"]
    assert run(source, output, tw.ops.copy).objects.computed == 1


@pytest.mark.parametrize(
    ("job", "archive"),
    [
        ("sparse-finished", released.CHECKPOINTS),
        ("packed-region", released.MEANINGS),
        ("float-region", released.MEANINGS),
    ],
)
def test_a_trial_of_the_release_continues(job, archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 0.0)
    words = [*released.unpack(job, tmp_path, archive), "--device", "cpu"]  # As for its chunks. A GPU rounds otherwise.
    del words[(place := words.index("--region")) : place + 2]
    before = {key: file for key, file in snapshot("out.zarr").items() if "/c/" in f"/{key}"}
    counts = invoke_json(*words)["objects"]
    assert min(counts["reused"], counts["computed"]) > 0
    assert before.items() & snapshot("out.zarr").items()
    assert invoke_json(*words)["objects"]["computed"] == 0
    invoke(*[word.replace("out.zarr", "whole.zarr") for word in words])
    inner = "v" if job == "packed-region" else ""
    assert_same(read(tmp_path / "out.zarr" / inner), read(tmp_path / "whole.zarr" / inner))
