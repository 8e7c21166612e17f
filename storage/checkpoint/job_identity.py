"""Compares the identities of two jobs, and hashes the secrets in one.

An identity is JSON. Its `steps` holds each step's `parameters`, and for a user's task its `code` and `version`.

A secret is stored as *** and 12 bytes of the scrypt hash of its `ascii()` (N = 2**14, r = 8, p = 1) under the record's
salt. A URL's login and query are first replaced by *** and 8 bytes of their SHA-256. A `tw.Secret` is *** alone.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.core.redaction import (
    HIDDEN,
    is_secret,
    map_strings,
    redact_patterns,
    register_secret,
    replace_url_secrets,
    salted_hash,
)
from tilewright.storage.arrays.documents import Document

_NAMED_SECTIONS = ("steps", "inputs")  # Messages call an entry of these by its own name alone.
_URL_HASH = re.compile(r"\*\*\*[0-9a-f]{16}\b")
_SALTED_HASH = re.compile(r"\*\*\*[0-9a-f]{24}\b")


def hash_urls(identity: Document) -> Document:
    """Replaces each URL's login and query by a plain hash. Format 1 stored that, and `hash_secrets` salts it."""

    def plain_hash(secret: str) -> str:
        return HIDDEN + hashlib.sha256(ascii(secret).encode()).hexdigest()[:16]

    hashed: Document = map_strings(identity, lambda text: replace_url_secrets(text, plain_hash))
    return hashed


def hash_secrets(identity: Document, salt: str) -> Document:
    """Replaces each secret by a salted hash. Doing it twice changes nothing more."""

    def with_urls_salted(text: str) -> str:
        return _URL_HASH.sub(lambda match: salted_hash(match[0], salt), text)

    def hash_parameter(step: Document, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [hash_parameter(step, name, item) for item in value]
        salted = map_strings(value, with_urls_salted)
        shown = without_hashes(salted)
        holds_secret = isinstance(shown, str) and redact_patterns(shown) != shown
        already_hidden = shown == HIDDEN
        if already_hidden or not (holds_secret or is_secret(name, value)):
            return salted
        register_secret(name, str(value))  # A secret from a record of format 1 may be in that job's other notes too.
        return salted_hash(str(value), salt)

    return _map_parameters(identity, hash_parameter)


def without_hashes(value: Any) -> Any:
    """A JSON value with *** alone in place of each secret's hash."""
    return map_strings(value, lambda text: _SALTED_HASH.sub(HIDDEN, text))


def without_code(identity: Document) -> Document:
    """An identity without all that `--accept new-code` lets change: code, versions, files' content and secrets."""

    def without_file_contents(value: Any) -> Any:
        if isinstance(value, list):
            return [without_file_contents(item) for item in value]
        if isinstance(value, dict) and "content" in value:
            return value.get("name", "a file")
        return value

    def fixed_part(step: Document, name: str, value: Any) -> Any:
        # The model of `infer` may get new weights with consent. Its mode may not change, since chunks that were made
        # in training mode are wrong, and not just older.
        if name == "model" and "code" not in step:
            return {"mode": value.get("mode") if isinstance(value, dict) else None}
        return without_hashes(without_file_contents(value))

    identity = _map_parameters(identity, fixed_part)
    tasks = {name: step | {"code": None, "version": None} for name, step in identity["steps"].items() if "code" in step}
    return identity | {"steps": identity["steps"] | tasks}


def _map_parameters(identity: Document, convert: Callable[[Document, str, Any], Any]) -> Document:
    """An identity with each parameter of each step replaced by `convert(step, name, value)`."""
    steps = {
        label: step | {"parameters": {name: convert(step, name, value) for name, value in step["parameters"].items()}}
        for label, step in identity["steps"].items()
    }
    return identity | {"steps": steps}


def compare(path: str, was: Any, now: Any) -> Iterator[str]:
    """The differences between two JSON values, in words. `path` is what messages call the value."""
    # As text, since 2 and 2.0 are equal yet can give different results.
    if json.dumps(was, sort_keys=True) == json.dumps(now, sort_keys=True):
        return
    if isinstance(was, dict) and isinstance(now, dict):
        yield from _compare_dicts(path, was, now)
        return
    only_secrets_differ = was != now and without_hashes(was) == without_hashes(now)
    if path.endswith("content") or only_secrets_differ:  # The two hashes would tell the reader nothing.
        yield f"{path} changed"
    elif was is None and isinstance(now, dict):
        yield f"{path} was added"
    elif isinstance(was, dict) and now is None:
        yield f"{path} was left out"
    else:
        yield f"{path} was {_format_value(without_hashes(was))}, now {_format_value(without_hashes(now))}"


def _compare_dicts(path: str, was: Document, now: Document) -> Iterator[str]:
    if path == "steps" and list(was) != list(now):
        yield f"the steps were {', '.join(was)}; now {', '.join(now)}"
        return
    for key in was | now:
        old, new = was.get(key), now.get(key)
        if key == "code" and isinstance(old, dict) and isinstance(new, dict):
            changed = [name for name in old | new if old.get(name) != new.get(name)]
            if changed:
                what = "the code or weights" if path.endswith(" model") else "the code"
                yield f"{what} of {', '.join(changed)} changed"
        else:
            yield from compare(_inner_path(path, key), old, new)


def _inner_path(path: str, key: str) -> str:
    """What messages call one entry of the dict at `path`: "gaussian sigma", not "steps gaussian parameters sigma"."""
    if key == "parameters":
        return path
    if path in _NAMED_SECTIONS:
        return key
    return f"{path} {key}".strip()


def _format_value(value: Any) -> str:
    """A JSON value as a message shows it, cut short if it is long."""
    if isinstance(value, list) and len(value) <= 16:
        return ",".join(map(_format_value, value))
    text = "unset" if value is None else str(value)
    return text if len(text) <= 80 else text[:77] + "..."
