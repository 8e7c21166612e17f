"""A client of Ray's job server, through its REST interface.

Ray's own client has no time limits, keeps the first token that it sees, and is slow to import.
"""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_bytes

SERVER_VARIABLE = "RAY_API_SERVER_ADDRESS"
LARGEST_PACKAGE = 100 << 20  # Ray's limit.
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")

_TIMEOUT_SECONDS = 30.0
_WHERE = "It is the address of Ray's dashboard, such as http://HEAD:8265"

Details = dict[str, Any]  # Of a job, as Ray gives them.


class UnreachableError(RefusedError):
    """The server did not answer, or not properly. It may do so later."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """The token would go along."""


class JobServer:
    def __init__(self, url: str | None) -> None:
        self.url = _checked(url or os.environ.get(SERVER_VARIABLE))
        self._token, self._token_place = _find_token()
        self._opener = urllib.request.build_opener(_NoRedirects)

    def ray_version(self) -> str:
        answer = self._ask("GET", "version")
        if not isinstance(answer, dict) or "ray_version" not in answer:
            raise RefusedError(f"{self.url} is not Ray's job server. Check --server. {_WHERE}.")
        return str(answer["ray_version"])

    def submit(
        self, name: str, entrypoint: str, package: bytes, environment: dict[str, str], labels: dict[str, str]
    ) -> None:
        """Runs a shell command on the head, in the folder that the zip file `package` holds.

        Anyone who may list jobs sees all of this but the package.
        """
        if len(package) >= LARGEST_PACKAGE:
            raise RefusedError(
                f"The tasks and their Path parameters take {format_bytes(len(package))}, and Ray's job server accepts "
                f"{format_bytes(LARGEST_PACKAGE)}. Put large files where every node sees them, and name them in a "
                "str parameter."
            )
        file = f"_ray_pkg_{name.replace('-', '_')}.zip"
        self._ask("GET", f"packages/gcs/{file}")  # This makes Ray keep it until the job starts, and drop it after.
        self._ask("PUT", f"packages/gcs/{file}", package)
        request = {
            "submission_id": name,
            "entrypoint": entrypoint,
            "runtime_env": {"working_dir": f"gcs://{file}", "env_vars": environment},
            "metadata": labels,
        }
        self._ask("POST", "jobs/", json.dumps(request).encode())

    def jobs(self) -> list[Details]:
        return list(self._ask("GET", "jobs/") or ())

    def job(self, name: str) -> Details | None:
        details: Details | None = self._ask("GET", f"jobs/{quote(name, safe='')}") if name else None
        return details

    def log(self, name: str) -> str:
        return str((self._ask("GET", f"jobs/{name}/logs") or {}).get("logs", ""))

    def stop(self, name: str) -> None:
        self._ask("POST", f"jobs/{name}/stop")

    def forget(self, name: str) -> None:
        self._ask("DELETE", f"jobs/{name}")

    def _ask(self, method: str, path: str, body: bytes | None = None) -> Any:
        """None if there is no such thing, or the answer is not JSON."""
        # Kubernetes' proxy takes the usual header for itself, so Ray reads a second one too.
        names = ("Authorization", "X-Ray-Authorization") if self._token else ()
        headers = {"Content-Type": "application/octet-stream"} | dict.fromkeys(names, f"Bearer {self._token}")
        request = urllib.request.Request(f"{self.url}/api/{path}", body, headers, method=method)
        try:
            # The limit covers a whole upload, so allow for a line of 100 kB/s.
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS + len(body or b"") / 1e5) as response:
                answer = response.read()
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404 and method == "GET":
                    return None
                raise self._explained(error) from None
        except (OSError, http.client.HTTPException) as error:
            cause = "it does not speak HTTP" if type(error) is http.client.BadStatusLine else error
            raise UnreachableError(
                f"Cannot reach Ray's job server at {self.url}: {getattr(cause, 'reason', cause)}. Check that the "
                f"cluster is up, and --server. {_WHERE}, and may need a tunnel or a forwarded port."
            ) from None
        with contextlib.suppress(ValueError):
            return json.loads(answer)
        return None

    def _explained(self, error: urllib.error.HTTPError) -> RefusedError:
        remedy = "Set RAY_AUTH_TOKEN to the cluster's token"
        if error.code in (401, 403) and not self._token:
            return RefusedError(f"The cluster at {self.url} wants a token. {remedy}.")
        if error.code in (401, 403):
            # A cluster with no token of its own answers 401 to any.
            otherwise = ", or RAY_AUTH_MODE=disabled if it has none" if error.code == 401 else ""
            return RefusedError(
                f"The cluster at {self.url} does not accept the token in {self._token_place}. {remedy}{otherwise}."
            )
        if error.code < 400:
            return RefusedError(f"{self.url} redirects elsewhere. Give --server the final address.")
        last = error.read().decode(errors="replace").strip().rpartition("\n")[2]
        last = (last.replace(self._token, "...") if self._token else last)[:300]  # A token cut in two would show.
        kind = UnreachableError if error.code >= 500 else RefusedError
        return kind(f"{self.url} answered {error.code} {error.reason}: {last.rstrip('.')}. Check the cluster's head.")


def _checked(url: str | None) -> str:
    """Never quotes a bad address, which may hold a password."""
    if not url:
        raise RefusedError(f"Give --server, or set {SERVER_VARIABLE}. {_WHERE}.")
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and not set(url) & set("@?# ")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url
    raise RefusedError(
        f"--server takes an http:// or https:// address with no password or query. {_WHERE}. "
        "The token goes in RAY_AUTH_TOKEN."
    )


def _find_token() -> tuple[str, str]:
    """The token and its place, looked for as Ray does."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return "", ""
    token, place = os.environ.get("RAY_AUTH_TOKEN", "").strip(), "RAY_AUTH_TOKEN"
    if not token:
        given = os.environ.get("RAY_AUTH_TOKEN_PATH")
        place = given or os.path.expanduser("~/.ray/auth_token")
        try:
            token = Path(place).read_text(errors="replace").strip()
        except OSError as error:
            if given:
                raise RefusedError(f"Cannot read RAY_AUTH_TOKEN_PATH, {given}: {error.strerror}.") from None
    if not (token.isascii() and token.isprintable()):  # http.client's own complaint would quote it.
        raise RefusedError(f"The token in {place} is not one line of plain text. Copy it again.")
    return token, place
