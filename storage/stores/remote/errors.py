"""Turns obstore's errors into ours. Its own text is not passed on: that can quote keys, tokens and signed URLs."""

import errno
import re

from tilewright.storage.stores.remote.urls import WEB, Origin

_CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for public data AWS_SKIP_SIGNATURE=true",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or for public data GOOGLE_SKIP_SIGNATURE=true",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, or for public data AZURE_SKIP_SIGNATURE=true",
}
_METADATA_SERVICE = re.compile(r"/latest/(api/token|meta-data/)|/computeMetadata/|/metadata/identity/")
_CAUSES = {
    "InvalidCertificate": "its certificate is not trusted",
    "dns error": "its name is unknown",
    "ConnectionRefused": "connection refused",
    "TimedOut": "timed out",
    "Timeout": "timed out",
}


class StoreError(OSError):
    """A request failed. `strerror` has the cause and the remedy."""

    exhausted = False  # It was repeated for long enough, so a request around this one need not repeat it.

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
    pass


def no_credentials(scheme: str) -> StoreError:
    return StoreError(errno.EACCES, f"no credentials were found. {_CREDENTIALS[scheme]}")


def translated(error: Exception, origin: Origin) -> StoreError:
    text, kind = str(error), type(error).__name__
    headline = text.partition("\n")[0]
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", headline)) else 0
    code = found[1] if (found := re.search(r"<Code>(\w{1,60})</Code>", text)) else ""
    answer = f"{status} {code}".strip()
    if origin.scheme not in WEB and _METADATA_SERVICE.search(headline):
        return Unreachable(errno.EACCES, no_credentials(origin.scheme).strerror)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return StoreError(errno.ENXIO, f"there is no bucket {origin.host}. Check its name and the endpoint, or make it")
    if kind in ("AlreadyExistsError", "PreconditionError"):
        return Conflict(errno.EEXIST, "another writer keeps changing it")
    if isinstance(error, FileNotFoundError) and status == 404:
        return Absent(errno.ENXIO, f"the server answered {answer}. Check the bucket's name and the endpoint")
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        remedy = "Check the credentials, and their right to list, read and (for an output) write and delete"
        if origin.scheme in WEB:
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
        server = found[1] if (found := re.search(r"https?://(?:[^\s/]*@)?([^\s/?]+)", headline)) else "the server"
        cause = next((words for sign, words in _CAUSES.items() if sign in text), "the connection failed")
        return Unreachable(errno.ENETUNREACH, f"{server} cannot be reached ({cause}). Check the address and network")
    # What remains is mostly about settings. URLs, and anything quoted, may be secret.
    plain = re.sub(r"\w+://\S+|\".*\"|'.*'|`.*`", "...", headline)
    return StoreError(errno.EINVAL, plain[:200].rstrip(".") or kind)
