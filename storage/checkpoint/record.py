"""The job record: what an output is the result of."""

import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from tilewright.core.errors import NewerFormatError, RefusedError
from tilewright.storage.arrays.metadata import Document, dump, read_document
from tilewright.storage.checkpoint.job_identity import compare, hash_secrets, hash_urls, without_code
from tilewright.storage.stores.store import BESIDE, Store

FORMAT_VERSION = 2
_FORMAT_1_FIELDS = ("job_id", "sources", "identity", "stages")
_PROCESS_SALT = secrets.token_hex(16)  # One for all the arrays of a run, since each hash is slow.


@dataclass(frozen=True)
class Consent:
    """One use of `--accept`."""

    kind: str
    time: int  # Unix time.
    digest: str | None = None  # Of the changes that it covers. None if there were none.
    changes: str | None = None  # In words.
    values: dict[str, list[str]] = field(default_factory=dict)  # Of each dependency that changed, old and new.
    pending: bool = True  # The job has not acted on it yet.


@dataclass(frozen=True)
class JobRecord:
    job_id: str
    sources: dict[str, Document]  # By input name: where each is, by two paths.
    identity: Document  # Everything else that decides the result. `encode` hashes its secrets.
    stages: list[Document]  # The name, folder and layout of each stage's array.
    named_files: list[str] = field(default_factory=list)  # That its tasks name, and that existed when it began.
    consents: list[Consent] = field(default_factory=list)
    completed: bool = False  # It has been complete at some time.
    ignores_ctime: bool = False  # Its sources' ctimes have proved to mean nothing.
    salt: str = _PROCESS_SALT  # For the hashes of secrets.
    format_version: int = FORMAT_VERSION  # As it was found. `encode` writes the newest.

    @classmethod
    def new(cls, output: Store, sources: dict[str, Store], identity: Document, stages: list[Document]) -> "JobRecord":
        places = {name: {"path": store.root, "relative": store.path_from(output)} for name, store in sources.items()}
        identity, stages = json.loads(json.dumps([identity, stages]))
        return cls(secrets.token_hex(16), places, hash_urls(identity), stages)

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
        fingerprint = document.pop("fingerprint", None)
        vouched_for = [document.get(name) for name in _FORMAT_1_FIELDS] if version == 1 else document
        if fingerprint != json_digest(vouched_for):
            raise RefusedError(f"The job record {store.path(key)} is damaged.")
        if version == 1:  # It holds secrets in the clear, which nothing may show.
            record = cls(**document, salt=document["job_id"])
            return replace(record, identity=hash_secrets(record.identity, record.salt))
        document["consents"] = [Consent(**each) for each in document["consents"]]
        return cls(**document)

    @property
    def main(self) -> Document | None:
        """The stage that fills the output's own array. A job whose result is a table has none."""
        return next((stage for stage in self.stages if not stage["folder"]), None)

    @property
    def levels(self) -> dict[str, Document]:
        """The stages that fill arrays beside the output's own, by those arrays' names."""
        return {each["folder"].removeprefix(BESIDE): each for each in self.stages if each["folder"].startswith(BESIDE)}

    @property
    def code_changes(self) -> list[str]:
        """What has changed between the versions of the code that made the output, in words."""
        return [consent.changes for consent in self.consents if consent.kind == "new-code" and consent.changes]

    def encode(self) -> bytes:
        document = asdict(self) | {"identity": hash_secrets(self.identity, self.salt), "format_version": FORMAT_VERSION}
        return dump({**document, "fingerprint": json_digest(document)})

    def differences(self, wanted: "JobRecord") -> list[str]:
        """What makes `wanted` another job, in words. New code does not: see `code_differences`."""
        found = []
        for name in self.sources.keys() & wanted.sources.keys():
            was, now = self.sources[name], wanted.sources[name]
            # Either path will do: the output may have moved alone, or together with its sources.
            if was["path"] != now["path"] and was["relative"] != now["relative"]:
                found.append(f"{name} was {was['path']}, now {now['path']}")
        found += compare("", *(without_code(hash_secrets(job.identity, self.salt)) for job in (self, wanted)))
        if not found and self.main and wanted.main:  # The other stages' layouts follow from this one.
            found += compare(self.main["name"], self.main["layout"], wanted.main["layout"])
        layouts = ({stage["name"]: stage["layout"] for stage in job.stages} for job in (self, wanted))
        return found or list(compare("", *layouts))

    def code_differences(self, wanted: "JobRecord") -> list[str]:
        """For the same job: the changes of its tasks' code, of the files that travel with it, and of secrets."""
        return list(compare("", *(hash_secrets(job.identity, self.salt) for job in (self, wanted))))


def json_digest(content: Any) -> str:
    """A hash of a JSON value that does not depend on the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
