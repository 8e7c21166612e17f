"""A client of Ray's job server, through its REST interface.

Ray's own client has no time limits, keeps the first token that it sees, and is slow to import.
"""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from tilewright.cluster.ray.token import find_token
from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes

SERVER_VARIABLE = "RAY_API_SERVER_ADDRESS"
MAX_PACKAGE_BYTES = 100 << 20  # Ray's limit on the files of a job.
FINAL_STATUSES = ("SUCCEEDED", "FAILED", "STOPPED")

_TIMEOUT_SECONDS = 30.0
_SLOWEST_UPLOAD_RATE = 100_000  # Bytes a second.
_ADDRESS_HINT = "It is the address of Ray's dashboard, such as http://HEAD:8265"

JobDetails = dict[str, Any]  # Ray's description of a job.


class UnreachableError(RefusedError):
    """The server did not answer, or not properly. It may do so later."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect, since the token would go along."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class JobServer:
    """One cluster's job server, and the token for it. Without a URL, it takes the one in the environment."""

    def __init__(self, url: str | None) -> None:
        self.url = _validate_url(url or os.environ.get(SERVER_VARIABLE))
        self._token, self._token_origin = find_token()
        self._opener = urllib.request.build_opener(_NoRedirects)

    def ray_version(self) -> str:
        """The server's version of Ray. It refuses an address at which something else answers."""
        answer = self._request("GET", "version")
        if not isinstance(answer, dict) or "ray_version" not in answer:
            raise RefusedError(f"{self.url} is not Ray's job server. Check --server. {_ADDRESS_HINT}.")
        return str(answer["ray_version"])

    def submit(
        self, name: str, entrypoint: str, package: bytes, environment: dict[str, str], labels: dict[str, str]
    ) -> None:
        """Starts a job: a shell command on the head, in the folder that the zip file `package` holds.

        Anyone who may list jobs sees all of this but the package.
        """
        if len(package) >= MAX_PACKAGE_BYTES:
            raise RefusedError(
                f"The tasks and their Path parameters take {format_bytes(len(package))}, and Ray's job server accepts "
                f"{format_bytes(MAX_PACKAGE_BYTES)}. Put large files where every node sees them, and name them in a "
                "str parameter."
            )
        file = f"_ray_pkg_{name.replace('-', '_')}.zip"
        self._request("GET", f"packages/gcs/{file}")  # So Ray keeps it until the job starts, and drops it after.
        self._request("PUT", f"packages/gcs/{file}", package)
        request = {
            "submission_id": name,
            "entrypoint": entrypoint,
            "runtime_env": {"working_dir": f"gcs://{file}", "env_vars": environment},
            "metadata": labels,
        }
        self._request("POST", "jobs/", json.dumps(request).encode())

    def jobs(self) -> list[JobDetails]:
        """Every job that the server knows, Tilewright's or not."""
        return list(self._request("GET", "jobs/") or ())

    def job(self, name: str) -> JobDetails | None:
        """The job of this name, or None if the server knows none."""
        if not name:  # That path would list every job.
            return None
        details: JobDetails | None = self._request("GET", f"jobs/{quote(name, safe='')}")
        return details

    def log(self, name: str) -> str:
        """The whole of a job's log so far."""
        return str((self._request("GET", f"jobs/{name}/logs") or {}).get("logs", ""))

    def stop(self, name: str) -> None:
        """Asks Ray to stop a job, and does not wait for that."""
        self._request("POST", f"jobs/{name}/stop")

    def delete(self, name: str) -> None:
        """Removes a job that has ended from the server's list."""
        self._request("DELETE", f"jobs/{name}")

    def _request(self, method: str, path: str, body: bytes | None = None) -> Any:
        """Makes one HTTP request, and returns its JSON. None if a GET finds nothing, or the answer is not JSON."""
        headers = {"Content-Type": "application/octet-stream"}
        if self._token:
            # Kubernetes' proxy takes the usual header for itself, so Ray reads a second one too.
            headers["Authorization"] = headers["X-Ray-Authorization"] = f"Bearer {self._token}"
        request = urllib.request.Request(f"{self.url}/api/{path}", body, headers, method=method)
        timeout = _TIMEOUT_SECONDS + len(body or b"") / _SLOWEST_UPLOAD_RATE  # The limit covers a whole upload.
        try:
            with self._opener.open(request, timeout=timeout) as response:
                answer = response.read()
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404 and method == "GET":
                    return None
                raise self._explain(error) from None
        except (OSError, http.client.HTTPException) as error:
            cause = "it does not speak HTTP" if type(error) is http.client.BadStatusLine else error
            raise UnreachableError(
                f"Cannot reach Ray's job server at {self.url}: {getattr(cause, 'reason', cause)}. Check that the "
                f"cluster is up, and --server. {_ADDRESS_HINT}, and may need a tunnel or a forwarded port."
            ) from None
        with contextlib.suppress(ValueError):
            return json.loads(answer)
        return None

    def _explain(self, error: urllib.error.HTTPError) -> RefusedError:
        """The error for an HTTP status, with its remedy."""
        remedy = "Set RAY_AUTH_TOKEN to the cluster's token"
        if error.code in (401, 403) and not self._token:
            return RefusedError(f"The cluster at {self.url} wants a token. {remedy}.")
        if error.code in (401, 403):
            # A cluster with no token of its own answers 401 to any.
            otherwise = ", or RAY_AUTH_MODE=disabled if it has none" if error.code == 401 else ""
            return RefusedError(
                f"The cluster at {self.url} does not accept the token in {self._token_origin}. {remedy}{otherwise}."
            )
        if error.code < 400:
            return RefusedError(f"{self.url} redirects elsewhere. Give --server the final address.")
        last_line = error.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self._token:  # Before the line is shortened, since a token cut in two would show.
            last_line = last_line.replace(self._token, "...")
        excerpt = last_line[:300].rstrip(".")
        error_type = UnreachableError if error.code >= 500 else RefusedError
        return error_type(f"{self.url} answered {error.code} {error.reason}: {excerpt}. Check the cluster's head.")


def _validate_url(url: str | None) -> str:
    """The server's URL with a scheme, and no slash at its end. It never quotes a bad one, which may hold a password."""
    if not url:
        raise RefusedError(f"Give --server, or set {SERVER_VARIABLE}. {_ADDRESS_HINT}.")
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set("@?# ")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return url
    raise RefusedError(
        f"--server takes an http:// or https:// address with no password or query. {_ADDRESS_HINT}. "
        "The token goes in RAY_AUTH_TOKEN."
    )
