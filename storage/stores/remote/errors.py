"""Turns obstore's errors into ours. Its own text is not passed on: that can quote keys, tokens and signed URLs."""

import errno
import re

from tilewright.storage.stores.remote.urls import WEB_SCHEMES, Origin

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


class StoreError(OSError):
    """A request failed. `strerror` has the cause and the remedy."""

    exhausted = False  # Whether it was retried for long enough, so that a request around this one need not retry.

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename else str(self.strerror)


class Absent(StoreError):
    """The server is there, and says that the object is not."""


class Conflict(StoreError):
    """A write's condition did not hold."""


class NoRange(StoreError):
    """The server cannot give that part of the object."""


class Busy(StoreError):
    """The server asks for another try."""


class Unreachable(StoreError):
    """The server did not answer."""


def no_credentials(scheme: str) -> StoreError:
    """The error for a kind of bucket for which no credentials were found."""
    return StoreError(errno.EACCES, f"no credentials were found. {_CREDENTIAL_REMEDIES[scheme]}")


def translate_error(error: Exception, origin: Origin) -> StoreError:
    """Our error for one of obstore's, with a cause and a remedy but no secret."""
    text = str(error)
    kind = type(error).__name__
    headline = text.partition("\n")[0]
    status = int(_first_group(r"status code: (\d{3})", headline) or 0)
    code = _first_group(r"<Code>(\w{1,60})</Code>", text)
    answer = f"{status} {code}".strip()
    if origin.scheme not in WEB_SCHEMES and _METADATA_SERVICE.search(headline):
        return Unreachable(errno.EACCES, no_credentials(origin.scheme).strerror)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return StoreError(errno.ENXIO, f"there is no bucket {origin.host}. Check its name and the endpoint, or make it")
    if kind in ("AlreadyExistsError", "PreconditionError"):
        return Conflict(errno.EEXIST, "another writer keeps changing it")
    if isinstance(error, FileNotFoundError) and status == 404:
        return Absent(errno.ENXIO, f"the server answered {answer}. Check the bucket's name and the endpoint")
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        remedy = "Check the credentials, and their right to list, read and (for an output) write and delete"
        if origin.scheme in WEB_SCHEMES:
            remedy = "Check the URL's login or signature, and that the server answers 404 for what is missing"
        return StoreError(errno.EACCES, f"access was denied ({answer}). {remedy}")
    if status == 416 or "NotPartial" in text or "RangeNotSupported" in text:
        return NoRange(errno.EINVAL, "the server does not give parts of objects")
    if status in (408, 429, 500, 502, 503, 504) or code in ("RequestTimeout", "SlowDown", "InternalError"):
        return Busy(errno.EREMOTEIO, f"the server keeps answering {answer}. Try later, or with fewer workers")
    if "BareRedirect" in text or code in ("PermanentRedirect", "AuthorizationHeaderMalformed"):
        return StoreError(errno.EINVAL, "the bucket is in another region. Set AWS_REGION")
    if status:
        return StoreError(errno.EPROTO, f"the server answered {answer}")
    if "HttpError" in text or "HTTP error" in headline:
        server = _first_group(r"https?://(?:[^\s/]*@)?([^\s/?]+)", headline) or "the server"
        causes = (cause for marker, cause in _CONNECTION_CAUSES.items() if marker in text)
        cause = next(causes, "the connection failed")
        return Unreachable(errno.ENETUNREACH, f"{server} cannot be reached ({cause}). Check the address and network")
    # What remains is mostly about settings. URLs, and anything quoted, may be secret.
    plain = re.sub(r"\w+://\S+|\".*\"|'.*'|`.*`", "...", headline)
    return StoreError(errno.EINVAL, plain[:200].rstrip(".") or kind)


def _first_group(pattern: str, text: str) -> str:
    """What the pattern's first group matches in the text, or "" if the pattern is not found."""
    match = re.search(pattern, text)
    return match[1] if match else ""
