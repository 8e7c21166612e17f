"""Object stores and a web server for tests to start, each with a hook that can delay or answer any request.

The tests of Azure need `azurite-blob` on PATH, which `.ci/install_packages` installs. Those of SeaweedFS need `weed`.
"""

import base64
import contextlib
import email.utils
import hmac
import http.client
import json
import logging
import os
import re
import secrets
import socket
import subprocess
import tempfile
import threading
import urllib.request
import zlib
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support import wait_until
from support.ports import reserved_port

KEY, SECRET = "AKIATESTKEYOFTHESUITE", "the-secret-of-the-suite"


def error(status, code):
    """Like S3's, it quotes credentials."""
    return Response(f"<Error><Code>{code}</Code><Message>{KEY} {SECRET}</Message></Error>", status)


def _aws_environment(url):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    return {"AWS_ENDPOINT_URL": url, **keys, "AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


class Server:
    """`hook` sees each request first, and may return the response."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.reset()
        self._server = make_server(host, port, Request.application(self._serve), threaded=True, ssl_context=tls)
        self._server.socket.listen(512)
        self.url = f"{'https' if tls else 'http'}://{host}:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.hook, self.log = lambda request: None, []

    def _serve(self, request):
        self.log.append(request)
        if (response := self.hook(request)) is None:
            return self.answer(request)
        request.get_data()
        return response

    def close(self):
        self._server.shutdown()


class S3(Server):
    """moto, one request at a time so that its conditional writes are atomic."""

    def __init__(self, *address):
        create_backend_app = pytest.importorskip("moto.server").create_backend_app

        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        super().__init__(*address)

    def answer(self, request):
        environ = {**request.environ, "wsgi.input": BytesIO(request.get_data())}
        with self._lock:
            return Response.from_app(self._moto, environ, buffered=True)

    def bucket(self, acl="private"):
        name = f"bucket-{secrets.token_hex(4)}"
        urllib.request.urlopen(urllib.request.Request(f"{self.url}/{name}", b"", {"x-amz-acl": acl}, method="PUT"))
        return f"s3://{name}"

    @property
    def environment(self):
        return _aws_environment(self.url)


class Gcs(S3):
    """A stand-in, not an emulator: Google's XML API is S3's, with generations for conditions."""

    def answer(self, request):
        environ = request.environ
        environ["HTTP_AUTHORIZATION"] = f"AWS {KEY}:unchecked"
        for name in ("RAW_URI", "REQUEST_URI"):
            environ[name] = environ[name].replace("%2F", "/").replace("%2D", "-")
        if (generation := request.headers.get("x-goog-if-generation-match")) == "0":
            environ["HTTP_IF_NONE_MATCH"] = "*"
        elif generation:
            environ["HTTP_IF_MATCH"] = f'"{generation}"'
        response = super().answer(request)
        if etag := response.headers.get("ETag"):
            response.headers["x-goog-generation"] = etag.strip('"')
        return response

    def bucket(self):
        return super().bucket().replace("s3:", "gs:")

    @property
    def environment(self):
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        return {"GOOGLE_BASE_URL": self.url, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}


class Program:
    """A server that is a process, in a folder of its own."""

    def __init__(self, words, port, environment):
        self._folder = tempfile.TemporaryDirectory()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(words, env=os.environ | environment, cwd=self._folder.name, **quiet)
        wait_until(lambda: listens("127.0.0.1", port))

    def close(self):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


class Azurite(Program):
    """Microsoft's emulator, from npm."""

    def __init__(self):
        port, self._key = reserved_port(), secrets.token_bytes(32)
        self.url = f"http://127.0.0.1:{port}/tests"
        self.environment = {
            "AZURE_STORAGE_ENDPOINT": self.url,
            "AZURE_STORAGE_ACCOUNT_NAME": "tests",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(self._key).decode(),
        }
        options = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --silent"
        accounts = {"AZURITE_ACCOUNTS": f"tests:{base64.b64encode(self._key).decode()}"}
        super().__init__(["azurite-blob", *options.split(), "--skipApiVersionCheck"], port, accounts)

    def bucket(self):
        name, date, version = f"bucket-{secrets.token_hex(4)}", email.utils.formatdate(usegmt=True), "2023-11-03"
        text = "PUT" + "\n" * 12 + f"x-ms-date:{date}\nx-ms-version:{version}\n/tests/tests/{name}\nrestype:container"
        signature = base64.b64encode(hmac.digest(self._key, text.encode(), "sha256")).decode()
        headers = {"x-ms-date": date, "x-ms-version": version, "Authorization": f"SharedKey tests:{signature}"}
        urllib.request.urlopen(
            urllib.request.Request(f"{self.url}/{name}?restype=container", None, headers, method="PUT")
        )
        return f"az://{name}"


class HierarchicalAzure(Server):
    """Azurite behind a proxy that imitates a hierarchical namespace, in which a folder outlives its blobs."""

    def __init__(self, azurite):
        self._azurite, self._lock = azurite, threading.Lock()
        self.folders = set()  # Each as /ACCOUNT/CONTAINER/PATH.
        self._blobs = set()
        self.deletes_folders = True
        super().__init__()
        self.bucket = azurite.bucket
        self.environment = azurite.environment | {"AZURE_STORAGE_ENDPOINT": f"{self.url}/tests"}

    def answer(self, request):
        with self._lock:
            if request.path in self.folders:
                if request.method == "PUT":
                    return error(409, "PathConflict")
                headers = {"x-ms-resource-type": "directory", "ETag": '"0x1"'}
                return Response(headers=headers | {"Last-Modified": email.utils.formatdate(usegmt=True)})
            response = self._forward(request)
            if request.method == "PUT" and response.status_code == 201:
                self._blobs.add(request.path)
                self.folders.update(map(str, Path(request.path).parents[:-3]))
            elif request.args.get("comp") == "batch":
                for path in re.findall(r"DELETE (\S+) HTTP", request.get_data(as_text=True)):
                    self._delete(unquote(path))
            elif "delimiter" in request.args:
                self._list_folders(request, response)
            return response

    def _forward(self, request):
        with contextlib.closing(http.client.HTTPConnection(self._azurite.url.split("/")[2])) as connection:
            connection.request(request.method, request.environ["RAW_URI"], request.get_data(), dict(request.headers))
            answer = connection.getresponse()
            headers = [header for header in answer.getheaders() if header[0].lower() != "transfer-encoding"]
            response = Response(answer.read(), answer.status, headers)
            if request.method == "HEAD":
                response.headers["Content-Length"] = answer.getheader("Content-Length", "0")
            return response

    def _delete(self, path):
        self._blobs.discard(path)
        if self.deletes_folders and not any(other.startswith(f"{path}/") for other in self.folders | self._blobs):
            self.folders.discard(path)

    def _list_folders(self, request, response):
        listed = Path(request.path, request.args.get("prefix", ""))
        names = (Path(folder).relative_to(request.path) for folder in self.folders if Path(folder).parent == listed)
        text = response.get_data(as_text=True).replace("<Blobs/>", "<Blobs></Blobs>")
        entries = (f"<BlobPrefix><Name>{name}/</Name></BlobPrefix>" for name in names)
        response.set_data(text.replace("<Blobs>", "<Blobs>" + "".join(each for each in entries if each not in text)))


class Seaweed(Program):
    """SeaweedFS, from conda-forge. Unlike moto it checks signatures, and is fast enough to measure against."""

    def __init__(self):
        port = reserved_port()
        self.url = f"http://127.0.0.1:{port}"
        self.environment = _aws_environment(self.url)
        ports = [
            f"-{part}.port{kind}={reserved_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports += [f"-s3.port={port}", f"-s3.port.grpc={reserved_port()}", "-s3.port.iceberg=0"]
        options = "-s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=1000"
        super().__init__(["weed", "server", *options.split(), *ports], port, self.environment)

    def bucket(self):
        boto3 = pytest.importorskip("boto3")

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        client = boto3.client("s3", "us-east-1", endpoint_url=self.url, **keys)
        client.create_bucket(Bucket=(name := f"bucket-{secrets.token_hex(4)}"))
        return f"s3://{name}"


class Website(Server):
    """Serves a folder's files, and lists nothing."""

    def __init__(self, folder, tls=None):
        self.folder, self.validator, self.ranges = Path(folder), "etag", True
        super().__init__(tls=tls)

    def answer(self, request):
        if not (path := self.folder / request.path[1:]).is_file():
            return Response(status=404)
        response = Response(data := path.read_bytes())
        if self.validator == "etag":
            response.set_etag(str(zlib.crc32(data)))
        elif self.validator == "time":
            response.last_modified = path.stat().st_mtime
        return response.make_conditional(request, self.ranges, len(data))


def listens(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


class Place:
    """A folder or a prefix, as another program would see and change it."""

    def __init__(self, url):
        from obstore.store import LocalStore, from_url

        self.url = str(url)
        remote = "://" in self.url
        self.store = from_url(url, client_options={"allow_http": True}) if remote else LocalStore(url, mkdir=True)

    def __fspath__(self):
        return self.url

    def __str__(self):
        return self.url

    def keys(self, folder=None):
        return sorted(meta["path"] for page in self.store.list(folder) for meta in page)

    def __getitem__(self, key):
        return bytes(self.store.get(key).bytes())

    def __setitem__(self, key, data):
        self.store.put(key, data)

    def __delitem__(self, key):
        self.store.delete(key)

    def contents(self):
        return {key: self[key] for key in self.keys()}

    def upload(self, folder):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self[str(path.relative_to(folder))] = path.read_bytes()
        return self

    def download(self, folder):
        for key, data in self.contents().items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(data)
        return folder


KINDS = {"s3": S3, "gs": Gcs, "az": Azurite, "seaweed": Seaweed}
