"""The two requests that obstore cannot make: for a file whose headers it rejects, and for an S3 bucket's region."""

import contextlib
import email.utils
import errno
import http.client
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from tilewright.storage.stores.remote.errors import Unreachable, status_error, unreachable
from tilewright.storage.stores.remote.urls import Origin

_TIMEOUT_SECONDS = 20


def download(origin: Origin, path: str) -> tuple[dict[str, Any], str, bytes]:
    """Fetches a whole file from a web server. Returns its metadata in obstore's form, its encoding and its bytes."""
    request = urllib.request.Request(f"{origin}/{quote(path)}" + (f"?{origin.query}" if origin.query else ""))
    for name, value in origin.headers.items():
        request.add_unredirected_header(name, value)  # A login must not follow a redirect to another host.
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as answer:
            headers, data = answer.headers, answer.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise status_error(origin, error.code) from None
    except (OSError, http.client.HTTPException) as error:  # Their text may quote the query.
        raise _connection_error(origin, error) from None
    modified = datetime.fromtimestamp(0, UTC)
    with contextlib.suppress(ValueError):
        modified = email.utils.parsedate_to_datetime(headers.get("Last-Modified", ""))
    meta = {"size": len(data), "e_tag": headers["ETag"], "last_modified": modified}
    return meta, headers.get("Content-Encoding", ""), data


def _connection_error(origin: Origin, error: Exception) -> Unreachable:
    reason = getattr(error, "reason", error)
    if isinstance(reason, ssl.SSLCertVerificationError):
        return unreachable(origin.host, "its certificate is not trusted")
    if isinstance(reason, TimeoutError):
        return unreachable(origin.host, "timed out")
    if isinstance(reason, http.client.IncompleteRead):
        return Unreachable(errno.ENETUNREACH, "the server keeps breaking off its answer. Check the network")
    return unreachable(origin.host, "the connection failed")


def bucket_region(bucket: str, settings: Mapping[str, str]) -> str | None:
    """The region that S3 names for a bucket, or None. It tells anyone who asks, even as it denies them access."""
    endpoint = settings.get("endpoint") or f"https://s3.{settings.get('region', 'us-east-1')}.amazonaws.com"
    try:
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{bucket}", method="HEAD")
        answer = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        answer = error
    except (OSError, ValueError, http.client.HTTPException):
        return None
    with answer:
        region: str = answer.headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[a-z0-9-]+", region) else None  # It becomes part of a host name.
