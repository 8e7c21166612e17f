"""The job record: what an output is the result of.

`job.json` and `intent.json` are JSON, with the fields of `JobRecord` and a `fingerprint`: the 128-bit XXH3 of all the
other fields, as JSON with sorted keys. Three fields have a structure of their own:

- `sources` has each input and the mask. Either `path` or `relative` may match. A URL has no login or query.
- `identity` has each step's parameters, with a built-in's version or the digests of a task's code; each input's layout;
  the region, which is replaced when it is widened and is null once it is dropped; the pyramid; whether it is an image's
  labels; and the result's scale, units and no-data value. `job_identity` says how it holds secrets.
- `stages` has each stage's `name`, `folder` and `layout`. Stages are numbered from 0. The folder of the output's own is
  "", and a pyramid's levels lie beside it, such as "../1". A pass has the `budget` that it was planned for, and in
  `pass` what tells it from others with its layout. A stage of tables with `grows` keeps its records when the source
  grows.

The output's own stage may have `axes`, which only `report` reads. For each of its axes that holds null if the axis is
new. Otherwise it holds the source's axis and the numerator and denominator of its scale, and of its shift if it is cut
or resampled. Rows for the axes that `select` drops follow.

The checkpoint of a job that writes a file is that of an empty array. An array that was received has its sender's job
id, no sources, one stage named `receive`, and digests of 0.
"""

import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import xxhash

from tilewright.core.errors import NewerFormatError, RefusedError
from tilewright.core.grid import fits_within
from tilewright.storage.arrays.documents import Document, dump_json, read_document
from tilewright.storage.checkpoint.job_identity import compare, hash_secrets, hash_urls, without_code
from tilewright.storage.checkpoint.regions import widens, with_region_of
from tilewright.storage.stores.store import SIBLING_PREFIX, Store

FORMAT_VERSION = 2
_FORMAT_1_FIELDS = ("job_id", "sources", "identity", "stages")
_PROCESS_SALT = secrets.token_hex(16)  # One for all the arrays of a run, since each hash is slow.


@dataclass(frozen=True)
class Consent:
    """The user's consent, by `--accept`, to one change.

    It is written as pending, then acted on, then written again. A pending one covers its changes whatever the command
    says. One for new code stays pending until a tile is computed, and until then also covers what only workers can see.
    """

    kind: str
    time: int  # Unix time.
    digest: str | None = None  # The digest of the change that it covers. None if there was none.
    changes: str | None = None  # That change, in words.
    values: dict[str, list[str]] = field(default_factory=dict)  # The old and new values of each changed dependency.
    pending: bool = True  # Whether the job has yet to act on it.


@dataclass(frozen=True)
class JobRecord:
    """The content of `job.json`: what tells one job from another, and what the user has consented to."""

    job_id: str
    sources: dict[str, Document]  # By input name: its absolute `path`, and its path `relative` to the output.
    identity: Document  # Everything else that decides the result. `encode` hashes its secrets.
    stages: list[Document]  # The name, folder and layout of each stage's array.
    named_files: list[str] = field(default_factory=list)  # Files that the tasks name, and that existed at the start.
    consents: list[Consent] = field(default_factory=list)
    completed: bool = False  # Whether the output has ever been complete.
    ignores_ctime: bool = False  # Whether the sources' ctimes have proved to mean nothing.
    began_in_format_1: bool = False  # If so, it keeps the meaning and layout that it had then. It never changes.
    earlier_meaning: str | None = None  # What the last run said about that, if a new job would differ.
    salt: str = _PROCESS_SALT  # For the hashes of secrets.
    format_version: int = FORMAT_VERSION  # The version that was read. `encode` writes the newest.

    @classmethod
    def new(cls, output: Store, sources: dict[str, Store], identity: Document, stages: list[Document]) -> "JobRecord":
        """The record of a job that has not run yet, with a random id."""
        paths = {name: {"path": store.root, "relative": store.path_from(output)} for name, store in sources.items()}
        identity, stages = json.loads(json.dumps([identity, stages]))  # As they will be read back.
        return cls(secrets.token_hex(16), paths, hash_urls(identity), stages)

    @classmethod
    def read(cls, store: Store, key: str) -> "JobRecord | None":
        """Reads a record of any known format, or returns None if it is absent. Refuses a damaged or newer one."""
        document = read_document(store, key)
        if document is None:
            return None
        version = document.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{store} has checkpoint format {version}, and this Tilewright knows formats up to "
                f"{FORMAT_VERSION}. Upgrade Tilewright."
            )
        fingerprint = document.pop("fingerprint", None)
        fingerprinted = [document.get(name) for name in _FORMAT_1_FIELDS] if version == 1 else document
        if fingerprint != json_digest(fingerprinted):
            raise RefusedError(f"The job record {store.path(key)} is damaged.")
        if version == 1:  # It holds secrets in the clear, which nothing may show.
            record = cls(**document, salt=document["job_id"], began_in_format_1=True)
            return replace(record, identity=hash_secrets(record.identity, record.salt))
        document["consents"] = [Consent(**consent) for consent in document["consents"]]
        return cls(**document)

    @property
    def main_stage(self) -> Document | None:
        """The stage that fills the output's own array. A job whose result is a table has none."""
        return next((stage for stage in self.stages if not stage["folder"]), None)

    @property
    def levels(self) -> dict[str, Document]:
        """The stages that fill pyramid levels beside the output's own array, by those levels' names."""
        beside = (stage for stage in self.stages if stage["folder"].startswith(SIBLING_PREFIX))
        return {stage["folder"].removeprefix(SIBLING_PREFIX): stage for stage in beside}

    @property
    def pass_budget(self) -> int | None:
        """The memory that the job's passes were planned for. None if it has no temporary array."""
        return next((stage["budget"] for stage in self.stages if "budget" in stage), None)

    @property
    def code_changes(self) -> list[str]:
        """What has changed between the versions of the code that made the output, in words."""
        return [consent.changes for consent in self.consents if consent.kind == "new-code" and consent.changes]

    def encode(self) -> bytes:
        """The record as it is stored: in the newest format, with its secrets hashed and a fingerprint."""
        document = asdict(self) | {"identity": hash_secrets(self.identity, self.salt), "format_version": FORMAT_VERSION}
        return dump_json({**document, "fingerprint": json_digest(document)})

    def widens_to(self, wanted: "JobRecord") -> bool:
        """Whether another record has a larger region, which holds all of this one's."""
        return widens(self.identity, wanted.identity)

    def has_grown_to(self, wanted: "JobRecord") -> bool:
        """Whether some of the job's sources are longer in another record. Only one that writes an array can follow."""
        if not (self.sources and self.main_stage and wanted.main_stage) or self.began_in_format_1:
            return False
        return self.identity_grown_to(wanted) != self.identity

    def identity_grown_to(self, wanted: "JobRecord") -> Document:
        """The identity, with the shapes that its sources have in another record, where those are no smaller."""
        inputs, wanted_inputs = self.identity["inputs"], wanted.identity.get("inputs", {})
        return self.identity | {"inputs": {name: _grown(inputs[name], wanted_inputs.get(name)) for name in inputs}}

    def differences(self, wanted: "JobRecord") -> list[str]:
        """What makes `wanted` another job, in words. New code, a wider region and grown sources do not."""
        differences = []
        for name in self.sources.keys() & wanted.sources.keys():
            was, now = self.sources[name], wanted.sources[name]
            # Either path will do: the output may have moved alone, or together with its sources.
            if was["path"] != now["path"] and was["relative"] != now["relative"]:
                differences.append(f"{name} was {was['path']}, now {now['path']}")
        own_identity, wanted_identity = self._hashed_identities(wanted)
        differences += compare("", without_code(own_identity), without_code(wanted_identity))
        layouts, wanted_layouts = self._layouts(), wanted._layouts()
        if self.has_grown_to(wanted):  # The arrays that users see may only grow. The others can be made anew.
            wanted_layouts = {each["name"]: each["layout"] for each in wanted.stages if _is_public(each)}
            public = (each for each in self.stages if _is_public(each))
            layouts = {each["name"]: _grown(each["layout"], wanted_layouts.get(each["name"])) for each in public}
        elif not differences and self.main_stage and wanted.main_stage:  # The other layouts follow from this one.
            differences += compare(self.main_stage["name"], self.main_stage["layout"], wanted.main_stage["layout"])
        if not differences:
            differences += compare("", layouts, wanted_layouts)
        # An identity need not show a change of meaning. A received array has no sources, and no meaning of its own.
        if not differences and self.sources and self.began_in_format_1 != wanted.began_in_format_1:
            differences.append("another version of Tilewright began it, and may have given it another meaning")
        return differences

    def code_differences(self, wanted: "JobRecord") -> list[str]:
        """What is new code in a record of the same job: its tasks' code, the files that travel with it, and secrets."""
        own_identity, wanted_identity = self._hashed_identities(wanted)
        return list(compare("", own_identity, wanted_identity))

    def _hashed_identities(self, other: "JobRecord") -> tuple[Document, Document]:
        """The identities of this record and another, with their secrets hashed under one salt so that they compare."""
        identity = self.identity_grown_to(other) if self.has_grown_to(other) else self.identity
        identity = with_region_of(identity, other.identity)
        return hash_secrets(identity, self.salt), hash_secrets(other.identity, self.salt)

    def _layouts(self) -> Document:
        """Each stage's layout, by the stage's name."""
        return {stage["name"]: stage["layout"] for stage in self.stages}


def _is_public(stage: Document) -> bool:
    """Whether a stage fills the output's own array or a level of its pyramid."""
    return not stage["folder"] or stage["folder"].startswith(SIBLING_PREFIX)


def _grown(layout: Document, wanted: Document | None) -> Document:
    """A recorded layout with the shape of another, if that is no shorter along any axis."""
    return layout | {"shape": wanted["shape"]} if wanted and fits_within(layout["shape"], wanted["shape"]) else layout


def json_digest(content: Any) -> str:
    """A hash of a JSON value that does not depend on the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
