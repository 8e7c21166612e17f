"""A source on a web server, which cannot be listed and may tell little about its files."""

import contextlib
import gzip
import itertools
import os
import shutil
import subprocess
import zlib

import pytest
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, run_accepting, write
from support.servers import Website, error
from werkzeug import Response

import tilewright as tw
from tilewright.storage.locations import store_at
from tilewright.storage.stores.remote import connection

ERODE = tw.ops.minimum(size=3)


@pytest.mark.parametrize(
    ("validator", "ranges", "layout"),
    [
        ("etag", True, {"chunks": 2, "shards": 4}),
        ("etag", True, {"chunks": 4, "zarr_format": 2}),
        ("time", False, {"chunks": 2, "shards": 4}),
        (None, True, {"chunks": 2, "shards": 4}),
        (None, False, {"chunks": 4}),
    ],
    ids=str,
)
def test_edits_additions_and_removals_are_caught_up_with(validator, ranges, layout, website, source, output):
    website.validator, website.ranges = validator, ranges
    array = write(source, noise((4, 24)) | 1, compressors=None, **layout)
    array[:, 20:] = 0
    for path in source.rglob("*"):
        os.utime(path, (1e9, 1e9))  # HTTP tells the time in whole seconds.

    def computed():
        count = run_accepting(f"{website.url}/in.zarr", output, ERODE).objects.computed
        assert_same(read(output), ndimage.minimum_filter(array[...], 3))
        return count

    assert [computed(), computed()] == [6, 0]
    array[0, 3] = 2  # The size stays.
    assert computed() == 2
    array[:, 8:12], array[:, 20:] = 0, 5
    assert computed() == 5


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_chunk_that_is_withheld_is_no_chunk_of_fill(method, website, source, output):
    write(source, noise(4), 2)
    website.hook = lambda request: error(403, "No") if (request.method, request.path[-3:]) == (method, "c/1") else None
    with pytest.raises(tw.FailedError, match="c/1: access was denied"):
        run(f"{website.url}/in.zarr", output, tw.ops.copy)
    assert tw.status(output).state == "failed" if method == "GET" else not output.exists()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_needs_a_certificate_that_is_trusted(source, output, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_CONTACT_SECONDS", 0.1)
    write(source, data := noise(4), 2)
    tls = certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    words += f" -addext basicConstraints=CA:FALSE -out {certificate} -keyout {key}"
    subprocess.run(["openssl", *words.split()], check=True, capture_output=True)
    with contextlib.closing(Website(tmp_path, tls)) as server:
        with pytest.raises(tw.RefusedError, match="its certificate is not trusted"):
            run(f"{server.url}/in.zarr", output, tw.ops.copy)
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        run(f"{server.url}/in.zarr", output, tw.ops.copy)
    assert_same(read(output), data)


def test_a_url_that_is_no_array_is_refused(website, source, output):
    zarr.open_group(source)
    for name, message in {"in.zarr": "is a Zarr group", "im.zarr": "has no zarr.json or .zarray"}.items():
        with pytest.raises(tw.RefusedError, match=message):
            run(f"{website.url}/{name}", output, tw.ops.copy)
    with pytest.raises(tw.RefusedError, match="cannot be read over HTTP"):
        tw.status(f"{website.url}/in.zarr")


def altering(website, alter):
    """Has the website change each answer that holds a file, or a part of one."""

    def hook(request):
        response = website.answer(request)
        return alter(request, response) or response if response.status_code < 300 else response

    website.hook = hook


def without_length(request, response):
    response.response, response.automatically_set_content_length = iter([response.get_data()]), False
    del response.headers["Content-Length"]


def with_a_bad_date(request, response):
    response.headers["Last-Modified"] = "yesterday"


def encoded(name, encode):
    def alter(request, response):
        response.set_data(encode(response.get_data()))
        response.headers["Content-Encoding"] = name

    return alter


def gzipped_as_it_is_sent(request, response):
    """HEAD tells of the file itself."""
    if request.method == "GET":
        encoded("gzip", gzip.compress)(request, response)
        without_length(request, response)


def refusing_head(status):
    return lambda request, response: Response(status=status) if request.method == "HEAD" else None


HABITS = {
    "no length": without_length,
    "bad date": with_a_bad_date,
    "gzip": encoded("gzip", gzip.compress),
    "deflate": encoded("deflate", zlib.compress),
    "gzip as it is sent": gzipped_as_it_is_sent,
    "a label that is no compression": encoded("utf-8", bytes),
    **{f"{status} to HEAD": refusing_head(status) for status in (403, 404, 405, 501)},
}


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": 4}], ids=str)
@pytest.mark.parametrize("habit", HABITS)
def test_a_server_is_read_and_its_edits_seen_whatever_its_habits(habit, layout, website, source, output):
    array = write(source, noise(12) | 1, 4 if "zarr_format" in layout else 2, **layout)
    array[8:] = 0
    altering(website, HABITS[habit])

    def computed():
        count = run(f"{website.url}/in.zarr", output, tw.ops.copy).objects.computed
        assert_same(read(output), array[...])
        return count

    assert computed() >= 2
    assert computed() == 0
    array[0] = 2
    assert computed() == 1


@pytest.mark.parametrize(("name", "message"), [("br", "br, which is not supported"), ("gzip", "no whole gzip stream")])
def test_an_encoding_that_cannot_be_undone_is_named(name, message, website, source, output):
    write(source, noise(4), 2)
    altering(website, encoded(name, lambda data: gzip.compress(data)[:-4]))
    with pytest.raises(tw.RefusedError, match=message):
        run(f"{website.url}/in.zarr", output, tw.ops.copy)


def test_a_download_without_a_length_has_the_login_and_the_query_and_quotes_neither(website, tmp_path):
    (tmp_path / "a é").write_bytes(b"data")
    store = store_at(website.url.replace("//", "//ada:hunter%402@") + "/?sig=SIGNATURE")
    altering(website, without_length)
    assert store.get("a é") == b"data"
    assert {(each.authorization.password, each.query_string) for each in website.log} == {
        ("hunter@2", b"sig=SIGNATURE")
    }
    turns = itertools.count()
    altering(website, lambda *exchange: error(401, "No") if next(turns) else without_length(*exchange))
    with pytest.raises(OSError, match="access was denied") as caught:
        store.get("a é")
    assert "SIGNATURE" not in str(caught.value)


@pytest.mark.parametrize("status", [520, 522, 524])
def test_a_proxy_whose_server_is_away_is_asked_again(status, website, source, output):
    write(source, data := noise(4), 2)
    asked = set()

    def fail_once(request):
        if (exchange := (request.method, request.path)) not in asked:
            asked.add(exchange)
            return Response(status=status)

    website.hook = fail_once
    run(f"{website.url}/in.zarr", output, tw.ops.copy)
    assert_same(read(output), data)


@pytest.fixture
def denying(website):
    """A website that answers 403 for what it lacks, as a bucket does that may not be listed."""
    website.hook = lambda request: None if (website.folder / request.path[1:]).is_file() else error(403, "AccessDenied")
    return website


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_403_for_what_is_absent_is_fill_only_if_the_user_says_so(zarr_format, denying, source, fresh, monkeypatch):
    array, url = write(source, noise(6) | 1, 2, zarr_format=zarr_format), f"{denying.url}/in.zarr"
    run(url, output := fresh(), tw.ops.copy)
    assert_same(read(output), array[...])
    array[2:4] = 0
    with pytest.raises(tw.FailedError, match=r"1: access was denied \(403\).*TILEWRIGHT_403_IS_ABSENT=true"):
        run(url, output := fresh(), tw.ops.copy)
    assert not output.exists()
    monkeypatch.setenv("TILEWRIGHT_403_IS_ABSENT", "true")
    run(url, output, tw.ops.copy)
    assert_same(read(output), array[...])


def test_a_signature_that_expires_makes_nothing_absent(denying, source, output, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_403_IS_ABSENT", "true")
    write(source, noise(4), 2)
    store = store_at(f"{denying.url}/in.zarr")
    assert store.get("zarr.json")
    assert store.get("c/2") is None
    denying.hook = lambda request: error(403, "AccessDenied")
    for ask in (store.get, store.version):
        with pytest.raises(OSError, match="access was denied"):
            ask("c/2")
    with pytest.raises(tw.RefusedError, match="access was denied"):
        run(f"{denying.url}/in.zarr", output, tw.ops.copy)


def test_attributes_that_alone_are_denied_are_not_taken_for_absent(website, source, output):
    write(source, noise(4), 2, zarr_format=2)
    website.hook = lambda request: error(403, "No") if request.path == "/in.zarr/.zattrs" else None
    with pytest.raises(tw.RefusedError, match=r"\.zattrs: access was denied"):
        run(f"{website.url}/in.zarr", output, tw.ops.copy)
