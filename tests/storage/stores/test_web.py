"""A source on a web server, which cannot be listed and may tell little about its files."""

import contextlib
import os
import shutil
import subprocess

import pytest
import zarr
from scipy import ndimage
from support import assert_same, noise, read, run, run_accepting, write
from support.servers import Website, error

import tilewright as tw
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
