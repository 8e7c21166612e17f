"""Compares the identities of two jobs, and hashes the secrets in one.

An identity is JSON. Its `steps` holds each step's `parameters`, and for a user's task its `code` and `version`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.core.redaction import HIDDEN, conceal, cover_url, is_secret, map_text, redact_by_form, salted_hash
from tilewright.storage.arrays.metadata import Document

_LISTS = ("steps", "inputs")  # Their entries go by their own names in messages.
_URL_HASH = re.compile(r"\*\*\*[0-9a-f]{16}\b")
_SALTED_HASH = re.compile(r"\*\*\*[0-9a-f]{24}\b")


def hash_urls(identity: Document) -> Document:
    """Replaces each URL's login and query by a plain hash. Format 1 stored that, and `hash_secrets` salts it."""

    def plain_hash(secret: str) -> str:
        return HIDDEN + hashlib.sha256(ascii(secret).encode()).hexdigest()[:16]

    hashed: Document = map_text(identity, lambda text: cover_url(text, plain_hash))
    return hashed


def hash_secrets(identity: Document, salt: str) -> Document:
    """Replaces each secret by a salted hash. Doing it twice changes nothing more."""

    def with_urls_salted(text: str) -> str:
        return _URL_HASH.sub(lambda found: salted_hash(found[0], salt), text)

    def hashed(step: Document, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [hashed(step, name, item) for item in value]
        salted = map_text(value, with_urls_salted)
        shown = without_hashes(salted)
        holds_secret = isinstance(shown, str) and redact_by_form(shown) != shown
        if shown == HIDDEN or not (holds_secret or is_secret(name, value)):
            return salted
        conceal(name, str(value))  # One from a record of format 1 may stand in that job's other notes too.
        return salted_hash(str(value), salt)

    return _map_parameters(identity, hashed)


def without_hashes(value: Any) -> Any:
    """A JSON value with *** alone in place of each secret's hash."""
    return map_text(value, lambda text: _SALTED_HASH.sub(HIDDEN, text))


def without_code(identity: Document) -> Document:
    """Leaves out all that `--accept new-code` lets change."""

    def without_files(value: Any) -> Any:
        if isinstance(value, list):
            return [without_files(item) for item in value]
        return value.get("name", "a file") if isinstance(value, dict) and "content" in value else value

    def lasting(step: Document, name: str, value: Any) -> Any:
        if name == "model" and "code" not in step:  # Chunks made in training mode are wrong, and not just older.
            return {"mode": value.get("mode") if isinstance(value, dict) else None}
        return without_hashes(without_files(value))

    identity = _map_parameters(identity, lasting)
    steps = {name: step | {"code": None, "version": None} for name, step in identity["steps"].items() if "code" in step}
    return identity | {"steps": identity["steps"] | steps}


def _map_parameters(identity: Document, change: Callable[[Document, str, Any], Any]) -> Document:
    steps = {
        label: step | {"parameters": {name: change(step, name, value) for name, value in step["parameters"].items()}}
        for label, step in identity["steps"].items()
    }
    return identity | {"steps": steps}


def compare(path: str, was: Any, now: Any) -> Iterator[str]:
    """The differences between two JSON values, in words. `path` names the place at which they stand."""
    # As text, since 2 and 2.0 are equal yet can give different results.
    if json.dumps(was, sort_keys=True) == json.dumps(now, sort_keys=True):
        return
    if isinstance(was, dict) and isinstance(now, dict):
        if path == "steps" and list(was) != list(now):
            yield f"the steps were {', '.join(was)}; now {', '.join(now)}"
            return
        for key in {**was, **now}:
            if key == "code" and isinstance(was.get(key), dict) and isinstance(now.get(key), dict):
                names = [name for name in {**was[key], **now[key]} if was[key].get(name) != now[key].get(name)]
                if names:
                    yield f"the code of {', '.join(names)} changed"
            else:
                inner = path if key == "parameters" else key if path in _LISTS else f"{path} {key}".strip()
                yield from compare(inner, was.get(key), now.get(key))
    elif path.endswith("content") or (was != now and without_hashes(was) == without_hashes(now)):
        yield f"{path} changed"
    elif {type(was), type(now)} == {dict, type(None)}:
        yield f"{path} was {'added' if was is None else 'left out'}"
    else:
        yield f"{path} was {_spell(without_hashes(was))}, now {_spell(without_hashes(now))}"


def _spell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 16:
        return ",".join(map(_spell, value))
    text = "unset" if value is None else str(value)
    return text if len(text) <= 80 else text[:77] + "..."
