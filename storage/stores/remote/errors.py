"""Turns obstore's errors into ours. Its own text is not passed on: that can quote keys, tokens and signed URLs."""

import errno
import re

from tilewright.storage.stores.remote.urls import Origin

_CREDENTIAL_REMEDIES = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for public data AWS_SKIP_SIGNATURE=true",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or for public data GOOGLE_SKIP_SIGNATURE=true",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, or for public data AZURE_SKIP_SIGNATURE=true",
}
_METADATA_SERVICE = re.compile(r"/latest/(api/token|meta-data/)|/computeMetadata/|/metadata/identity/")
# Why a connection failed, by what obstore's text contains.
_CONNECTION_CAUSES = {
    "InvalidCertificate": "its certificate is not trusted",
    "dns error": "its name is unknown",
    "ConnectionRefused": "connection refused",
    "TimedOut": "timed out",
    "Timeout": "timed out",
}
# What is wrong with an answer's headers, by what obstore's text contains.
_HEADER_FAULTS = {
    "MissingContentLength": "no Content-Length",
    "InvalidContentLength": "an invalid Content-Length",
    "InvalidLastModified": "an invalid Last-Modified",
}
# 520 to 524 are Cloudflare's, for a server behind it that is slow or away.
_BUSY_STATUSES = {408, 425, 429, 500, 502, 503, 504, 509, 520, 521, 522, 523, 524, 529}
_BUSY_CODES = {"InternalError", "OperationAborted", "RequestTimeout", "ServiceUnavailable", "SlowDown"}
_DENIED_CODES = {"AccessDenied", "ExpiredToken", "InvalidToken"}
_NO_BUCKET_CODES = {"ContainerNotFound", "NoSuchBucket"}
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"}


class StoreError(OSError):
    """A request failed. `strerror` has the cause and the remedy."""

    exhausted = False  # Whether it was retried for long enough, so that a request around this one need not retry.

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename else str(self.strerror)


class Absent(StoreError):
    """The server is there, and says that the object is not."""


class Folder(Absent):
    """There is no such object, but a folder of its name, in a bucket that has real folders."""


class Forbidden(StoreError):
    """The server answered 403. Some say that of what they lack."""


class BadRequest(StoreError):
    """The server answered 400, and gave no reason. S3 does so for HEAD in the wrong region."""


class WrongRegion(StoreError):
    """The bucket is in another region than the request was made for."""


class NotImplementedByServer(StoreError):
    """The server does not know a method or a header of the request."""


class Conflict(StoreError):
    """A write's condition did not hold."""


class NoRange(StoreError):
    """The server cannot give that part of the object."""


class BadHeaders(NoRange):
    """The server answered with headers that obstore rejects. From a web server, the whole file can still be had."""


class Busy(StoreError):
    """The server asks for another try."""


class Unreachable(StoreError):
    """The server did not answer."""


def no_credentials(scheme: str) -> StoreError:
    """The error for a kind of bucket for which no credentials were found."""
    return StoreError(errno.EACCES, f"no credentials were found. {_CREDENTIAL_REMEDIES[scheme]}")


def unreachable(server: str, cause: str) -> Unreachable:
    """The error for a connection that failed."""
    return Unreachable(errno.ENETUNREACH, f"{server} cannot be reached ({cause}). Check the address and network")


def status_error(origin: Origin, status: int, code: str = "") -> StoreError:
    """The error for an HTTP status and a cloud's error code. The status is 0 if only the code is known."""
    answer = f"{status or ''} {code}".strip()
    if code in _NO_BUCKET_CODES:
        return StoreError(errno.ENXIO, f"there is no bucket {origin.host}. Check its name and the endpoint, or make it")
    if status == 404 or code == "NoSuchKey":
        return Absent(errno.ENXIO, f"the server answered {answer}. Check the bucket's name and the endpoint")
    if status in (401, 403) or code in _DENIED_CODES:
        remedy = "Check the credentials, and their right to list, read and (for an output) write and delete"
        if origin.is_web:
            remedy = "Check the URL, and its login or signature"
        return (Forbidden if status == 403 else StoreError)(errno.EACCES, f"access was denied ({answer}). {remedy}")
    if status == 416:
        return _no_range()
    if status in _BUSY_STATUSES or code in _BUSY_CODES:
        return Busy(errno.EREMOTEIO, f"the server keeps answering {answer}. Try later, or with fewer workers")
    if code in _REGION_CODES:
        return _wrong_region()
    if status == 501 or code == "NotImplemented":
        return NotImplementedByServer(errno.EPROTO, f"the server answered {answer}")
    return (BadRequest if answer == "400" else StoreError)(errno.EPROTO, f"the server answered {answer}")


def _no_range() -> NoRange:
    return NoRange(errno.EINVAL, "the server does not give parts of objects")


def _wrong_region() -> WrongRegion:
    return WrongRegion(errno.EINVAL, "the bucket is in another region. Set AWS_REGION, and check the endpoint")


def translate_error(error: Exception, origin: Origin) -> StoreError:
    """Our error for one of obstore's, with a cause and a remedy but no secret."""
    text = str(error)
    kind = type(error).__name__
    headline = text.partition("\n")[0]
    status = int(_first_group(r"status code: (\d{3})", headline) or 0)
    code = _first_group(r"<Code>(\w{1,60})</Code>", text)
    # A bulk delete answers for each key: Azure with a status, and S3 with a code.
    if for_key := _first_group(r"(?s)failed for key .*?\(code: (\w{1,60})\)$", text.partition("\n\nDebug source:")[0]):
        status, code = (int(for_key), "") if for_key.isdecimal() else (0, for_key)
    if not origin.is_web and _METADATA_SERVICE.search(headline):
        return Unreachable(errno.EACCES, no_credentials(origin.scheme).strerror)
    if kind in ("AlreadyExistsError", "PreconditionError") and code not in _NO_BUCKET_CODES:
        return Conflict(errno.EEXIST, "another writer keeps changing it")
    if status == 404 and not isinstance(error, FileNotFoundError) and code not in _NO_BUCKET_CODES:
        return StoreError(errno.EPROTO, "the server answered 404")  # Not for an object, but for a token, say.
    if status or code:
        return status_error(origin, status, code)
    if "x-ms-resource-type: directory" in headline:
        return Folder(errno.ENXIO, "it is a folder")
    if "NotPartial" in text or "RangeNotSupported" in text:
        return _no_range()
    if "BareRedirect" in text and origin.scheme == "s3":
        return _wrong_region()
    if fault := next((fault for marker, fault in _HEADER_FAULTS.items() if marker in text), None):
        return BadHeaders(errno.EBADMSG, f"the server's answer has {fault}")
    if "HttpError" in text or "HTTP error" in headline:
        server = _first_group(r"https?://(?:[^\s/]*@)?([^\s/?]+)", headline) or "the server"
        causes = (cause for marker, cause in _CONNECTION_CAUSES.items() if marker in text)
        return unreachable(server, next(causes, "the connection failed"))
    # What remains is mostly about settings. URLs, and anything quoted, may be secret.
    plain = re.sub(r"\w+://\S+|\".*\"|'.*'|`.*`", "...", headline)
    return StoreError(errno.EINVAL, plain[:200].rstrip(".") or kind)


def _first_group(pattern: str, text: str) -> str:
    """What the pattern's first group matches in the text, or "" if the pattern is not found."""
    match = re.search(pattern, text)
    return match[1] if match else ""
