"""The job record: what an output is the result of."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from tilewright.storage.errors import NewerFormatError, RefusedError
from tilewright.storage.metadata import Document, dump, read_document
from tilewright.storage.remote.urls import with_secrets_hashed
from tilewright.storage.store import BESIDE, Store

FORMAT_VERSION = 1
_LISTS = ("steps", "inputs")  # Their entries go by their own names in messages.


@dataclass(frozen=True)
class JobRecord:
    job_id: str
    sources: dict[str, Document]  # By input name: where each is, by two paths.
    identity: Document  # Everything else that decides the result.
    stages: list[Document]  # The name, folder and layout of each stage's array.

    @classmethod
    def new(cls, output: Store, sources: dict[str, Store], identity: Document, stages: list[Document]) -> "JobRecord":
        places = {name: {"path": store.root, "relative": store.path_from(output)} for name, store in sources.items()}
        # A step's parameter may be a signed URL.
        return cls(secrets.token_hex(16), places, *with_secrets_hashed(json.loads(json.dumps([identity, stages]))))

    @classmethod
    def read(cls, store: Store, key: str) -> "JobRecord | None":
        if (document := read_document(store, key)) is None:
            return None
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{store} has checkpoint format {version}, and this Tilewright knows formats up to "
                f"{FORMAT_VERSION}. Upgrade Tilewright."
            )
        record = cls(*(document.get(name) for name in ("job_id", "sources", "identity", "stages")))  # type: ignore[arg-type]
        if document.get("fingerprint") != record.fingerprint:
            raise RefusedError(f"The job record {store.path(key)} is damaged.")
        return record

    @property
    def main(self) -> Document | None:
        """The stage that fills the output's own array. A job whose result is a table has none."""
        return next((stage for stage in self.stages if not stage["folder"]), None)

    @property
    def levels(self) -> dict[str, Document]:
        """The stages that fill arrays beside the output's own, by those arrays' names."""
        return {each["folder"].removeprefix(BESIDE): each for each in self.stages if each["folder"].startswith(BESIDE)}

    @property
    def fingerprint(self) -> str:
        text = json.dumps([self.job_id, self.sources, self.identity, self.stages], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(text.encode())

    def encode(self) -> bytes:
        return dump({"format_version": FORMAT_VERSION, **vars(self), "fingerprint": self.fingerprint})

    def differences(self, wanted: "JobRecord") -> list[str]:
        """In words. There are none if `wanted` is this job."""
        found = []
        for name in self.sources.keys() & wanted.sources.keys():
            was, now = self.sources[name], wanted.sources[name]
            # Either path will do: the output may have moved alone, or together with its sources.
            if was["path"] != now["path"] and was["relative"] != now["relative"]:
                found.append(f"{name} was {was['path']}, now {now['path']}")
        found += _compare("", self.identity, wanted.identity)
        if not found and self.main and wanted.main:  # The other stages' layouts follow from this one.
            found += _compare(self.main["name"], self.main["layout"], wanted.main["layout"])
        layouts = ({stage["name"]: stage["layout"] for stage in job.stages} for job in (self, wanted))
        return found or list(_compare("", *layouts))


def _compare(path: str, was: Any, now: Any) -> Iterator[str]:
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
                yield from _compare(inner, was.get(key), now.get(key))
    elif path.endswith("content"):
        yield f"{path} changed"
    elif {type(was), type(now)} == {dict, type(None)}:
        yield f"{path} was {'added' if was is None else 'left out'}"
    else:
        yield f"{path} was {_spell(was)}, now {_spell(now)}"


def _spell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 16:
        return ",".join(map(_spell, value))
    text = "unset" if value is None else str(value)
    return text if len(text) <= 80 else text[:77] + "..."
