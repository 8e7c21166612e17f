"""What an output's store lacks is found before any work is done, by a run and by `doctor` alike."""

import errno
import os
import pickle
import re
from pathlib import Path

import pytest
from support import assert_same, noise, read, run, snapshot, write
from support.commands import invoke_json
from support.servers import Place, error
from werkzeug import Response

import tilewright as tw
from tilewright.core.errors import FencedError
from tilewright.storage.locations import store_at
from tilewright.storage.stores import probe, retry
from tilewright.storage.stores.remote import staging
from tilewright.storage.stores.staging_factory import staging_for


@pytest.fixture(autouse=True)
def as_a_new_command(monkeypatch):
    monkeypatch.setattr(probe, "_passed", set())
    monkeypatch.setattr(retry, "PAUSES", (0,))
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)


@pytest.fixture
def data(source):
    write(source, data := noise((4, 4)) | 1, 2)
    return data


def doctor(output, status):
    return invoke_json("doctor", "--output", output, status=status)["checks"][-1]


def everything(folder):
    return snapshot(folder), sorted(folder.rglob("*"))


def fail_renames(monkeypatch, applies, number=errno.ENOTSUP):
    def rename(old, new, original=os.rename):
        if applies(Path(old), Path(new)):
            raise OSError(number, os.strerror(number))
        original(old, new)

    monkeypatch.setattr(os, "rename", rename)


MOUNTS = {
    "no folder": (lambda old, new: old.is_dir(), errno.ENOSYS, "rename folders"),
    "no full folder": (lambda old, new: old.is_dir() and any(old.iterdir()), errno.EMFILE, "rename folders"),
    "no replacing": (lambda old, new: new.exists(), errno.EPERM, "rename a file over another"),
}


@pytest.mark.parametrize("options", [{}, {"pyramid": 1}], ids=["array", "group"])
@pytest.mark.parametrize("mount", MOUNTS)
def test_a_mount_that_cannot_rename_is_refused_with_the_remedy(mount, options, data, source, tmp_path, monkeypatch):
    applies, number, lack = MOUNTS[mount]
    fail_renames(monkeypatch, applies, number)
    before, output = everything(tmp_path), tmp_path / "new" / "out.zarr"
    with pytest.raises(tw.RefusedError, match=f"cannot {lack} .*give the bucket's s3://"):
        run(source, output, tw.ops.copy, **options)
    finding = doctor(output, status=1)
    assert f"cannot {lack}" in finding["detail"]
    assert "give the bucket's s3://" in finding["remedy"]
    assert everything(tmp_path) == before


def test_a_mount_that_creates_a_file_twice_is_refused(data, source, output, monkeypatch):
    create = os.open
    monkeypatch.setattr(
        os, "open", lambda path, flags, *rest, **named: create(path, flags & ~os.O_EXCL, *rest, **named)
    )
    with pytest.raises(tw.RefusedError, match="cannot create a file only if there is none"):
        run(source, output, tw.ops.copy)


def test_a_finished_output_on_such_a_mount_can_be_checked_but_not_overwritten(data, source, output, monkeypatch):
    run(source, output, tw.ops.copy)
    probe._passed.clear()
    fail_renames(monkeypatch, lambda old, new: old.is_dir())
    before = everything(output)
    assert run(source, output, tw.ops.copy).state == tw.verify(output).state == "complete"
    with pytest.raises(tw.RefusedError, match="cannot rename folders"):
        run(source, output, tw.ops.minimum(size=3), overwrite=True)
    assert everything(output) == before


def test_a_full_disk_is_not_taken_for_a_lack(data, source, output, monkeypatch):
    fail_renames(monkeypatch, lambda old, new: True, errno.ENOSPC)
    with pytest.raises(tw.FailedError, match="Free some space"):
        run(source, output, tw.ops.copy)


def test_many_arrays_are_probed_once_and_a_dry_run_not_at_all(tmp_path, monkeypatch):
    for name in "abc":
        write(tmp_path / "in" / f"{name}.zarr", noise(2), 2)
    renamed = []
    fail_renames(monkeypatch, lambda old, new: renamed.append(old.name))
    for dry_run, probes in ((True, 0), (False, 1)):
        run(f"{tmp_path}/in/*.zarr", tmp_path / "out/{name}.zarr", tw.ops.copy, dry_run=dry_run)
        assert renamed.count("probe") == probes
    assert not list(tmp_path.rglob("probe*"))


def dropping(header):
    return lambda request: request.environ.pop(header, None) and None


def like_ceph(request):
    return error(412, "PreconditionFailed") if '"' in request.headers.get("If-Match", "") else None


SERVERS = {
    "ignores If-None-Match": (dropping("HTTP_IF_NONE_MATCH"), "ignores conditional writes"),
    "ignores If-Match": (dropping("HTTP_IF_MATCH"), "ignores conditional writes"),
    "rejects quotes, and ignores the rest": (
        lambda request: like_ceph(request) or dropping("HTTP_IF_MATCH")(request),
        "ignores conditional writes",
    ),
    "rejects If-Match": (
        lambda request: error(412, "PreconditionFailed") if "If-Match" in request.headers else None,
        "rejects valid conditional writes",
    ),
    "lacks If-Match": (
        lambda request: error(501, "NotImplemented") if "If-Match" in request.headers else None,
        "has no conditional writes",
    ),
    "lacks If-None-Match": (
        lambda request: error(501, "NotImplemented") if "If-None-Match" in request.headers else None,
        "has no conditional writes",
    ),
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_whose_conditions_fail_is_refused(server, s3, data, source):
    place = Place(bucket := s3.bucket())
    s3.hook, fault = SERVERS[server]
    with pytest.raises(tw.RefusedError, match=f"{fault}.*write to a folder"):
        run(source, f"{bucket}/out", tw.ops.copy)
    assert fault in doctor(f"{bucket}/out", status=1)["detail"]
    assert place.keys() == []


def test_a_server_whose_listings_lag_is_refused(s3, data, source):
    def lagging(request):
        if "list-type" in request.args:
            return Response(re.sub(rb"<Contents><Key>[^<]*/probe<.*?</Contents>", b"", s3.answer(request).get_data()))

    place = Place(bucket := s3.bucket())
    s3.hook = lagging
    with pytest.raises(tw.RefusedError, match="listings lag"):
        run(source, f"{bucket}/out", tw.ops.copy)
    assert place.keys() == []


def test_a_missing_right_to_delete_is_found_before_any_chunk_is_written(s3, data, source):
    output = Place(f"{s3.bucket()}/out")
    s3.hook = lambda request: error(403, "AccessDenied") if "delete" in request.args else None
    with pytest.raises(tw.RefusedError, match="access was denied"):
        run(source, output, tw.ops.copy)
    assert output.keys() == output.keys(".tilewright/tmp")


@pytest.mark.parametrize("kind", ["s3", "gs", "az"])
def test_doctor_passes_a_sound_bucket_and_leaves_it_empty(kind, use):
    bucket = use(kind).bucket()
    assert doctor(f"{bucket}/out", status=0)["detail"] == f"{bucket}/out can be written."
    assert Place(bucket).keys() == []


def test_a_server_that_wants_etags_without_quotes_is_served(s3, data, source, fresh):
    output = Place(f"{s3.bucket()}/out")
    s3.hook = like_ceph
    run(source, output, tw.ops.minimum(size=3))
    run(source, output, tw.ops.copy, overwrite=True)  # It has a new connection, and is not probed again.
    assert tw.verify(output).state == "complete"
    assert_same(read(output.download(fresh())), data)
    assert output.keys(".tilewright/tmp") == []


def test_a_late_write_is_kept_out_by_an_etag_without_quotes(s3, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0)
    place = Place(bucket := s3.bucket())
    place["c/0"] = b"old"
    s3.hook = like_ceph
    (run_staging := staging_for(store_at(bucket), ".tilewright/tmp/1-a")).open()
    worker = pickle.loads(pickle.dumps(run_staging.delegate("worker")))

    def taken_over_meanwhile(request):
        if request.method == "PUT" and '"' not in request.headers["If-Match"]:
            s3.hook = like_ceph
            run_staging.close()
            place["c/0"] = b"the next run's"
        return like_ceph(request)

    s3.hook = taken_over_meanwhile
    with pytest.raises(FencedError):
        worker.put("c/0", b"late")
    assert place["c/0"] == b"the next run's"


def test_a_takeover_during_the_probe_is_no_fault_of_the_server(s3, monkeypatch):
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 60)
    bucket, folder = s3.bucket(), ".tilewright/tmp/1-a"

    def take_over(request):
        if "If-Match" in request.headers:
            s3.hook = lambda request: None
            staging_for(store_at(bucket), folder).close()

    s3.hook = take_over
    with pytest.raises(FencedError):
        staging_for(store_at(bucket), folder).open()
    assert Place(bucket).keys() == []
