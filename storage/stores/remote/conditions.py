"""Makes the conditions of writes to a bucket, and tests whether its server honours them."""

import errno
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.storage.stores.remote.errors import Conflict, NotImplementedByServer
from tilewright.storage.stores.remote.stores import BucketStore
from tilewright.storage.stores.retry import UnsupportedStore

Condition = str | dict[str, str]  # obstore's `mode`: CREATE, or the ETag and version that the object must have.
CREATE = "create"

_REMEDY = "Use a server that has them, or write to a folder and copy the finished output"


def unchanged_since(meta: Mapping[str, Any] | None, *, bare: bool) -> Condition:
    """The condition that an object is still as `meta` shows it, or still absent. A `bare` ETag has no quotes."""
    if meta is None:
        return CREATE
    condition = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
    if bare and "e_tag" in condition:
        condition["e_tag"] = condition["e_tag"].strip('"')
    return condition


def try_conditions(store: BucketStore, key: str, send: Callable[[bytes, Condition], object]) -> bool:
    """Tries conditional writes on a new object, which `send` writes. Returns whether ETags must be bare.

    A form of condition counts only if the server accepts it when it holds, and rejects it when it does not: a server
    may well ignore a header that it cannot parse. Raises UnsupportedStore if no form does.

    Ceph and DigitalOcean Spaces may take If-Match only without quotes.
    """

    def is_accepted(data: bytes, condition: Condition) -> bool:
        try:
            send(data, condition)
        except Conflict:  # Perhaps with our own attempt, whose answer was lost.
            return store.get(key) == data
        except NotImplementedByServer:
            raise unsupported_conditions("has no") from None
        return True

    if not is_accepted(b"created", CREATE):
        raise unsupported_conditions("rejects valid")
    if is_accepted(b"created again", CREATE):
        raise unsupported_conditions("ignores")
    fault = "rejects valid"
    for bare in (False, True):
        meta = store.head(key)
        if meta is None:
            raise UnsupportedStore(errno.ENOTSUP, "the server does not show what was just written. Use one that does")
        if not meta["e_tag"]:
            raise unsupported_conditions("gives no ETags for")
        condition = unchanged_since(meta, bare=bare)
        if is_accepted(f"replaced {bare}".encode(), condition):
            if not is_accepted(f"replaced again {bare}".encode(), condition):
                return bare
            fault = "ignores"
    raise unsupported_conditions(fault)


def unsupported_conditions(fault: str) -> UnsupportedStore:
    """The error for a server that does this with conditional writes, such as "ignores"."""
    problem = f"the server {fault} conditional writes, which keep two runs apart"
    return UnsupportedStore(errno.ENOTSUP, f"{problem}. {_REMEDY}")
