"""What only a bucket can do wrong: refuse, throttle, deliver a write late, or leak a secret."""

import contextlib
import itertools
import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from support import assert_same, cli, job_of, noise, read, run, wait_until, write
from support.ports import reserved_port
from support.servers import KEY, SECRET, Place, error
from werkzeug import Response

import tilewright as tw
from tilewright.core.errors import FencedError
from tilewright.core.redaction import redact_word
from tilewright.storage.arrays.chunk_batch import read_batch
from tilewright.storage.arrays.metadata import read_metadata
from tilewright.storage.arrays.source import Source
from tilewright.storage.checkpoint import lease
from tilewright.storage.checkpoint.job_identity import hash_urls
from tilewright.storage.locations import store_at
from tilewright.storage.stores.remote import connection, credentials, parallel, staging, stores, upload
from tilewright.storage.stores.staging_factory import staging_for


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.2)


@pytest.fixture
def bucket(s3):
    return s3.bucket()


@pytest.fixture
def data(source):
    write(source, data := noise((4, 4)) | 1, 2)
    return data


def refusal(*places):
    with pytest.raises(tw.RefusedError) as caught:
        run(*places, tw.ops.copy)
    assert KEY not in str(caught.value)
    assert SECRET not in str(caught.value)
    return str(caught.value)


def test_a_store_out_of_reach_is_refused_with_the_cause(s3, bucket, data, source, output, monkeypatch):
    Place(f"{bucket}/in.zarr").upload(source)
    assert "does not exist. Did you mean 'in.zarr'?" in refusal(f"{bucket}/im.zarr", output)
    assert "lies inside the source" in refusal(f"{bucket}/in.zarr", f"{bucket}/in.zarr/out")
    assert "two slashes" in refusal(source, Path(f"{bucket}/out"))
    assert "belong in the environment" in refusal(f"s3://{KEY}:{SECRET}@bucket/in.zarr", output)
    assert "can only be read" in refusal(source, f"{s3.url}/out.zarr")

    def both(message, bucket=bucket):
        assert message in refusal(f"{bucket}/in.zarr", output)
        assert message in refusal(source, f"{bucket}/out")
        with pytest.raises(tw.RefusedError, match=message):
            tw.status(f"{bucket}/out")

    both("there is no bucket missing", "s3://missing")
    s3.hook = lambda request: error(403, "InvalidAccessKeyId")
    both("access was denied")
    s3.hook = lambda request: error(403, "AccessDenied") if request.method == "PUT" else None
    assert f"Cannot write to {bucket}/out: access was denied (403 AccessDenied)" in refusal(source, f"{bucket}/out")
    s3.hook = lambda request: request.environ.pop("HTTP_IF_NONE_MATCH", None) and None
    assert "ignores conditional writes" in refusal(source, f"{bucket}/out")
    assert Place(f"{bucket}/out").keys() == []
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{(port := reserved_port())}")
    both(f"127.0.0.1:{port} cannot be reached")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    both("no credentials were found")
    assert not output.exists()


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_is_followed_to_its_region(status, s3, bucket, data, source, fresh, monkeypatch):
    there, output = Place(f"{bucket}/in").upload(source), Place(f"{bucket}/out")
    monkeypatch.setenv("AWS_REGION", "us-west-2")

    def in_ireland(request):
        if "/eu-west-1/" not in request.headers.get("Authorization", ""):
            response = error(status, "PermanentRedirect" if status == 301 else "AuthorizationHeaderMalformed")
            response.headers["x-amz-bucket-region"] = "eu-west-1"
            return response

    s3.hook = in_ireland
    run(there, output, tw.ops.copy)
    assert store_at(there).version("zarr.json").size > 0  # The answer to HEAD has no body to name the error.
    assert len(list((store := store_at(there)).objects())) == 5
    s3.log.clear()
    assert pickle.loads(pickle.dumps(store)).get("zarr.json")
    assert len(s3.log) == 1  # A worker need not ask again.
    s3.reset()
    assert_same(read(output.download(fresh())), data)


@pytest.mark.parametrize(
    "headers", [{}, {"x-amz-bucket-region": "eu-west-1"}, {"x-amz-bucket-region": "a.b/"}], ids=str
)
def test_a_redirect_that_leads_nowhere_is_refused(headers, s3, bucket, output):
    s3.hook = lambda request: Response(status=301, headers=headers)
    assert "is in another region" in refusal(f"{bucket}/in", output)
    assert not any("a.b" in request.headers.get("Authorization", "") for request in s3.log)


def key_error(key, code):
    """S3's answer to a bulk delete in which one key has failed."""
    return Response(
        f"<DeleteResult><Error><Key>{key}</Key><Code>{code}</Code><Message>No.</Message></Error></DeleteResult>"
    )


@pytest.mark.parametrize("code", ["InternalError", "ServiceUnavailable", "OperationAborted", "NoSuchKey"])
def test_a_bulk_delete_in_which_a_key_fails_is_repeated(code, s3, bucket):
    place = Place(bucket)
    place["c/0"] = place["c/1"] = b""
    (writer := staging_for(store_at(bucket), ".tilewright/tmp/1-a")).open()
    answers = [key_error("c/0", code)]
    s3.hook = lambda request: answers.pop() if answers and "delete" in request.args else None
    writer.remove_all(["c/0", "c/1"])
    assert (answers, place.keys("c")) == ([], [])
    s3.hook = lambda request: key_error("c/0", "AccessDenied") if "delete" in request.args else None
    with pytest.raises(OSError, match=r"access was denied \(AccessDenied\)"):
        writer.remove_all(["c/0", "c/1"])


def test_a_404_from_the_service_that_gives_tokens_is_no_absent_object(use, website, monkeypatch):
    container = use("az").bucket()
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID"):
        monkeypatch.setenv(f"AZURE_{name}", "test")
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", website.url)
    with pytest.raises(OSError, match="answered 404"):
        store_at(container).get("c/0")
    assert website.log[0].path.endswith("/token")


def test_credentials_come_from_where_aws_keeps_them(s3, bucket, website, tmp_path, monkeypatch):
    def signer():
        store_at(bucket).get("zarr.json")
        return s3.log[-1].headers.get("Authorization", "nobody")

    assert KEY in signer()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    # The machine's role, of which this mock of the metadata service has none.
    with monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", website.url)
        patch.delenv("AWS_EC2_METADATA_DISABLED")
        with pytest.raises(OSError, match="no credentials were found"):
            signer()
        assert website.log[0].path == "/latest/api/token"

    (keys := tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "MADE", "SecretAccessKey": "s"}))
    files = {
        "AWS_SHARED_CREDENTIALS_FILE": "[default]\naws_access_key_id = USUAL\naws_secret_access_key = 100%\n"
        "[lab]\naws_access_key_id = LAB\naws_secret_access_key = s\naws_session_token = t\n",
        "AWS_CONFIG_FILE": f"[profile lab]\nregion = eu-west-2\n[profile tool]\ncredential_process = cat {keys}\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setenv(name, str(tmp_path / name))
    assert "=USUAL/" in signer()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert ("=LAB/" in signer(), "/eu-west-2/" in signer(), s3.log[-1].headers["x-amz-security-token"]) == (1, 1, "t")
    monkeypatch.setenv("AWS_PROFILE", "tool")
    assert "=MADE/" in signer()
    monkeypatch.setenv("AWS_PROFILE", "lba")
    with pytest.raises(OSError, match="no AWS profile named lba"):
        signer()
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert signer() == "nobody"


def test_keys_in_the_environment_come_before_a_profile(s3, bucket, tmp_path, monkeypatch):
    (path := tmp_path / "keys").write_text("[lab]\naws_access_key_id = LAB\naws_secret_access_key = s\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    for profile in ("lab", ""):
        monkeypatch.setenv("AWS_PROFILE", profile)
        store_at(bucket).get("zarr.json")
        assert KEY in s3.log[-1].headers["Authorization"]


def test_botocore_leaves_the_metadata_service_alone(s3, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    session = credentials._aws_session(makes_requests=True)
    monkeypatch.setattr(credentials, "_aws_session", lambda **_: session)
    monkeypatch.setattr(session, "get_credentials", lambda: None)
    with pytest.raises(OSError, match="no credentials were found"):
        credentials._aws_credentials()
    assert "iam-role" not in [provider.METHOD for provider in session.get_component("credential_provider").providers]
    assert session.get_config_variable("defaults_mode") != "auto"


def test_a_broken_aws_file_is_named_but_not_quoted(s3, bucket, output, tmp_path, monkeypatch):
    (path := tmp_path / "keys").write_text(f"aws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    assert f"{path} is not a valid AWS settings file" in refusal(f"{bucket}/in", output)


@pytest.mark.parametrize("successes", [0, 1], ids=["at first", "within a request"])
def test_a_failure_to_get_keys_is_not_quoted(successes, s3, bucket, output, monkeypatch):
    from botocore.credentials import Credentials  # Late, so that the file's other tests run without it.

    calls, get_keys = itertools.count(), Credentials.get_frozen_credentials

    def failing(self):
        if next(calls) >= successes:
            raise RuntimeError(f"The process printed {SECRET}")
        return get_keys(self)

    monkeypatch.setattr(Credentials, "get_frozen_credentials", failing)
    assert "gave no credentials (RuntimeError)" in refusal(f"{bucket}/in", output)


def test_a_worker_inherits_the_endpoint_but_no_key(s3, bucket, monkeypatch):
    Place(bucket)["key"] = b"value"
    (store := store_at(bucket)).get("key")
    sent = pickle.dumps(store)
    assert KEY.encode() not in sent
    assert SECRET.encode() not in sent
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert pickle.loads(sent).connection._client(False, False).config["endpoint"] == s3.url


def test_a_worker_gets_the_login_and_query_of_a_url(website):
    store = store_at(website.url.replace("//", "//ada:hunter%402@") + "/in.zarr?sig=SIGNATURE")
    pickle.loads(pickle.dumps(store)).get("zarr.json")
    assert (website.log[0].authorization.password, website.log[0].query_string) == ("hunter@2", b"sig=SIGNATURE")


def test_throttling_and_lost_answers_cost_nothing(s3, bucket, data, source, fresh, capsys, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE", 0.001)
    there, output, count = Place(f"{bucket}/in").upload(source), Place(f"{bucket}/out"), itertools.count()

    def unreliable(request):
        turn = next(count) % 7
        if turn == 3:
            s3.answer(request)  # It takes effect, but the client is not told so.
            return error(500, "InternalError")
        return error(503, "SlowDown") if turn == 0 else None

    s3.hook = unreliable
    assert run(there, output, tw.ops.copy).objects.computed == 4
    assert "Recomputing" not in capsys.readouterr().err
    s3.reset()
    assert_same(read(output.download(fresh())), data)


@pytest.mark.parametrize("key", ["out/.tilewright/job.json", "out/zarr.json", "image/zarr.json"])
def test_an_outage_is_not_taken_for_an_answer(key, s3, bucket, data, source, monkeypatch):
    """Or --overwrite would delete the job's own work, or the image's axes would lose their meaning."""
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0.1)
    there, output = Place(f"{bucket}/image/0").upload(source), Place(f"{bucket}/out")
    if key.startswith("out"):
        run(source, output, tw.ops.copy)
    s3.reset()
    s3.hook = lambda request: error(503, "SlowDown") if request.path.endswith(key) else None
    with pytest.raises(tw.RefusedError, match=f"{key}: the server keeps answering 503 SlowDown"):
        run(source if key.startswith("out") else there, output, tw.ops.copy, overwrite=True)
    assert {request.method for request in s3.log} <= {"GET", "HEAD"}


@pytest.mark.parametrize("shape", [(30,), (2, 21), (1, 2, 21), (30, 1)], ids=str)
def test_listings_are_followed_through_their_pages(shape, s3, bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "20")
    monkeypatch.setattr(stores, "PAGE_SIZE", 20)
    place, keys = Place(f"{bucket}/in"), ["c/" + "/".join(map(str, index)) for index in np.ndindex(shape)]
    for key in keys:
        place[key] = b""
    assert sorted(key for key, _ in store_at(place).walk("c", len(shape))) == sorted(keys)
    assert any("continuation-token" in request.args for request in s3.log)


def test_many_reads_and_writes_are_in_flight_at_once(s3, bucket, source, fresh):
    """The server answers none until 32 are waiting."""
    write(source, data := noise(32 << 19, "u1") % 2, 1 << 19)
    there, output = Place(f"{bucket}/in").upload(source), Place(f"{bucket}/out")
    gates = {"GET": threading.Barrier(32, timeout=20), "PUT": threading.Barrier(32, timeout=20)}

    def hold(request):
        if request.method in gates and "/c/" in request.path:
            with contextlib.suppress(threading.BrokenBarrierError):
                gates[request.method].wait()

    s3.hook = hold
    run(there, output, tw.ops.copy, tile=len(data), device="cpu")
    assert [method for method, gate in gates.items() if gate.broken] == []
    s3.reset()
    assert_same(read(output.download(fresh())), data)


def test_remote_chunks_land_in_the_buffer_that_a_gpu_uploads(s3, bucket, source, output):
    write(source, np.array([1, 2, 0, 0, 5, 6, 7, 8], "u1"), 2, compressors=None)
    array = job_of(Place(f"{bucket}/in").upload(source), output, tw.ops.copy).stages[0].inputs["source"]
    batch = read_batch(array, np.arange(4), buffer := np.zeros(32, "u1"))
    assert {place: list(data) for place, data in batch.contents()} == {0: [1, 2], 2: [5, 6], 3: [7, 8]}
    assert buffer.reshape(2, 16)[:, :2].tolist() == [[1, 2], [5, 6]]  # The last had no room.


def test_an_outage_is_waited_for_once_and_not_for_each_chunk(s3, source, monkeypatch):
    write(source, noise(1), 1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved_port()}")
    array, asked, read = Source(store_at("s3://away/in"), read_metadata(store_at(source)).layout), [], Source.read
    monkeypatch.setattr(Source, "read", lambda *arguments: asked.append(1) or read(*arguments))
    outcomes = list(array.read_each([[(i,)] for i in range(500)]))
    assert ["cannot be reached" in str(outcome) for outcome in outcomes] == [True] * 500
    assert len(asked) <= parallel.MAX_IN_FLIGHT


def test_a_shard_is_read_in_ranges_of_one_version(s3, bucket, source):
    array = write(source, noise((8, 1 << 18)), (1, 1 << 18), shards=(8, 1 << 18), compressors=None)
    place = Place(f"{bucket}/in").upload(source)
    shard = Source(store := store_at(place), read_metadata(store).layout)

    def assert_reads(rows):
        s3.log.clear()
        for row, (stored, version) in zip(rows, shard.read([(row, 0) for row in rows]), strict=True):
            assert (stored, version) == (array[row].tobytes(), store.version("c/0/0"))
        return [request.headers["Range"] for request in s3.log if request.method == "GET"]

    assert sorted(assert_reads([1, 2, 6])) == ["bytes=-132", "bytes=3145728-3670015", "bytes=524288-1572863"]

    def rewrite(request):
        if request.headers.get("Range", "").startswith("bytes=5"):
            s3.hook = lambda request: None
            array[:2] = np.array([[0], [7]])  # Row 1 moves to the shard's start.
            place.upload(source)

    s3.hook = rewrite
    assert assert_reads([1])[-1] == "bytes=0-524287"


def test_a_large_object_is_sent_as_it_grows_and_a_dropped_one_is_aborted(s3, bucket, monkeypatch):
    monkeypatch.setattr(upload, "MAX_BUFFERED_BYTES", 1 << 20)
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    (writer := staging_for(store_at(bucket), ".tilewright/tmp/1-a")).open()
    (draft := writer.draft("c/0")).append(bytes(11 << 20))
    wait_until(lambda: any("partNumber" in request.args for request in s3.log), 20)
    writer.close()
    with pytest.raises(FencedError):
        draft.commit()
    draft.close()
    wait_until(lambda: any(request.method == "DELETE" and "uploadId" in request.args for request in s3.log), 20)
    assert Place(bucket).keys() == []


@pytest.mark.exhaustive
def test_a_kill_at_any_write_of_an_overwrite_resumes_to_the_clean_result(s3, bucket, source, fresh, monkeypatch):
    write(source, data := np.array([0, 0, 5, 6], "u1"), 2)
    run(source, output := Place(f"{bucket}/out"), tw.ops.rescale(offset=1))
    pictures, one_at_a_time = {}, threading.Lock()

    def take_picture(request):
        if request.method in ("PUT", "POST") and "/lease/" not in request.path and "/tmp/" not in request.path:
            with one_at_a_time:
                picture = output.contents()
                pictures[frozenset(item for item in picture.items() if "/lease/" not in item[0])] = picture
                return s3.answer(request)

    s3.hook = take_picture
    run(source, output, tw.ops.copy, overwrite=True)
    s3.reset()
    assert len(pictures) > 8
    monkeypatch.setattr(lease.Holder, "has_ended", True)
    monkeypatch.setattr(staging, "TRUSTED_SECONDS", 0.05)
    for number, picture in enumerate(pictures.values()):
        left = Place(f"{bucket}/{number}")
        for key, content in picture.items():
            left[key] = content
        if b'"complete"' in picture.get("zarr.json", b""):
            assert read(left.download(fresh())).tolist() in (data.tolist(), (data + 1).tolist())
        run(source, left, tw.ops.copy, overwrite=True)
        assert_same(read(left.download(fresh())), data)
        assert left.keys(".tilewright/tmp") == []


class Delay:
    """Holds the first write that `picks` picks in the network, and every later one of the same run's heartbeats."""

    def __init__(self, s3, picks, monkeypatch):
        self.caught, self.release, self._picks = threading.Event(), threading.Event(), picks
        s3.hook = self
        monkeypatch.setattr(lease, "TAKEOVER_SECONDS", 0.3)

    def __call__(self, request):
        if request.method == "PUT":
            heartbeat = self.caught.is_set() and request.path.endswith("lease/1")
            if heartbeat or (not self.caught.is_set() and self._picks(request)):
                self.caught.set()
                self.release.wait(60)

    def around(self, old_run, meanwhile):
        with ThreadPoolExecutor(1) as threads:
            old = threads.submit(old_run)
            try:
                wait_until(lambda: self.caught.is_set() or old.done())
                time.sleep(0.1)  # For a heartbeat that was under way.
                meanwhile()
            finally:
                self.release.set()
            with pytest.raises(tw.SuspendedError, match="taken over"):
                old.result()


def marks_complete(request):
    return request.path.endswith("zarr.json") and b'"complete"' in request.get_data()


@pytest.mark.parametrize("late", ["chunk", "mark", "chunk where there is none"])
def test_a_write_that_arrives_after_another_job_has_finished(late, s3, bucket, source, fresh, monkeypatch):
    write(source, data := np.array([9, 9] if late != "chunk where there is none" else [0, 0], "u1"), 2)
    output = Place(f"{bucket}/out")
    delay = Delay(s3, marks_complete if late == "mark" else lambda request: request.path.endswith("c/0"), monkeypatch)
    delay.around(
        lambda: run(source, output, tw.ops.rescale(offset=1)), lambda: run(source, output, tw.ops.copy, overwrite=True)
    )
    if late == "chunk where there is none":  # The limit that the manual states: no condition can stop this one.
        with pytest.raises(tw.FailedError, match="c/0"):
            tw.verify(output)
        assert run(source, output, tw.ops.copy, accept="lost-edits").objects.computed == 1
    assert tw.verify(output).state == "complete"
    assert_same(read(output.download(fresh())), data)


def test_a_late_mark_cannot_call_complete_what_a_later_run_is_rewriting(s3, bucket, data, source, monkeypatch):
    output = Place(f"{bucket}/out")

    def fail_on_an_edited_source():
        (source / "c/0/0").write_bytes(b"corrupt")
        with pytest.raises(tw.FailedError, match="corrupt"):
            run(source, output, tw.ops.copy)

    Delay(s3, marks_complete, monkeypatch).around(lambda: run(source, output, tw.ops.copy), fail_on_an_edited_source)
    assert json.loads(output["zarr.json"])["attributes"]["tilewright"]["state"] == "incomplete"


@pytest.mark.parametrize("secret", ["plain", 'a "b\\ é', "a@b", "a'b,c"])
def test_any_login_or_query_is_censored_and_a_change_still_shows(secret):
    word = f"--input=mask=https://ada:{secret}@host/a@2x.zarr?sig={secret}"
    assert redact_word(word) == "--input=mask=https://***@host/a@2x.zarr?***"
    hashed = hash_urls({"model": [word]})
    assert secret not in hashed["model"][0]
    assert hashed != hash_urls({"model": [word + "x"]})


def test_no_secret_is_kept_or_printed(s3, bucket, website, data, source, fresh, tmp_path):
    """From a signed URL with a login into a bucket: one run that fails, and one that completes."""
    url = website.url.replace("//", "//ada:hunter%402@") + "/in.zarr?sig=SIGNATURE&se=1"
    (tmp_path / "steps.py").write_text(
        "import tilewright as tw\n@tw.task(halo=0)\ndef fetch(tile, *, model: str):\n    return tile\n"
    )
    output, denied, said = Place(f"{bucket}/out"), ["c/1/1"], []

    def guard(request):
        if request.query_string != b"sig=SIGNATURE&se=1" or request.authorization.password != "hunter@2":
            return error(401, "Unauthorized")
        return error(403, "SIGNATURE.") if request.method == "GET" and request.path[9:] in denied else None

    website.hook = guard
    words = ["run", url, output, "steps.py:fetch", f"model={website.url}/net?token=TOKEN", "--tile=2"]
    for status in (1, 0):
        done = cli(*words, "--inline", "--json", cwd=tmp_path)
        assert done.returncode == status, done.stderr
        said += [done.stdout, done.stderr, repr(tw.status(output)), repr(output.contents())]
        denied.clear()
    for secret in ("hunter", "SIGNATURE", "TOKEN", KEY, SECRET):
        assert secret not in "".join(said)
    assert "in.zarr/c/1/1: access was denied (403)" in said[1]
    censored = website.url.replace("//", "//***@") + "/in.zarr?***"
    assert censored in tw.status(output).outputs[0].command
    assert "Put it back" in refusal(censored, output)
    assert_same(zarr.open_array(output.download(fresh()))[...], data)
