"""Takes URLs apart, so that their secrets go to the server and nowhere else."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tilewright.core.errors import RefusedError
from tilewright.core.redaction import HIDDEN
from tilewright.storage.stores.store import METADATA_FILES

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("http", "https")


@dataclass(frozen=True)
class Origin:
    """A bucket, or a web server. Its login and query are secret, so `str` and `repr` leave them out."""

    scheme: str
    host: str  # A bucket's name, or a server's name and port.
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    @property
    def is_web(self) -> bool:
        """Whether this is a web server, and not a bucket."""
        return self.scheme in WEB_SCHEMES

    @property
    def headers(self) -> dict[str, str]:
        """The headers of every request to a web server."""
        headers = {"Accept-Encoding": "identity"}  # Without it, a server may compress in any way it likes.
        if self.login:
            login = self.login if ":" in self.login else f"{self.login}:"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        return headers

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}"


def parse(url: str) -> tuple[Origin, str]:
    """Splits a URL into its origin and the path within that.

    No refusal repeats the URL, since a malformed one cannot be redacted.
    """
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme in BUCKET_SCHEMES:
        host, _, path = rest.partition("/")
        if not re.fullmatch(r"[\w.$-]+", host) or "?" in path:
            raise RefusedError(f"Write {scheme}://BUCKET/PATH. Credentials and settings belong in the environment.")
        origin = Origin(scheme, host)
    elif scheme in WEB_SCHEMES:
        try:
            parts = urlsplit(url)
            valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise RefusedError(f"Write {scheme}://HOST/PATH, and percent-encode any / ? or # in a password.")
        login, _, host = parts.netloc.rpartition("@")
        origin = Origin(scheme, host, unquote(login), parts.query)
        path = unquote(parts.path[1:])
        if HIDDEN in (login, parts.query):
            raise RefusedError(f"The {HIDDEN} in the URL on {host} stands for a secret that was not kept. Put it back.")
    else:
        raise RefusedError(f"{scheme}:// stores are not supported. Give a path, or an s3, gs, az or https URL.")
    names = path.rstrip("/").split("/") if path.strip("/") else []
    if names and names[-1] in METADATA_FILES:
        names.pop()
    if {"", ".", ".."} & set(names) or not path.isprintable():
        raise RefusedError(f"A path in {origin} cannot have an empty part, . or .., or a control character.")
    return origin, "/".join(names)
