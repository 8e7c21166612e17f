"""What the driver tells the other copies, in the lease that they all watch.

The lease file's `notice` has the fields of `DriverNotice`. `versions` are those of Tilewright, Ray and Python. `jobs`,
the up to eight `samples`, and the `signature` of those three fields and `address` are HMAC-SHA256 under the token.
`setbacks` counts hand-overs after a storage error or a failed set-up. `outcome` is as `--json` prints it.

The driver's address is signed with the token. So whoever can write the store cannot send the copies to an address that
no driver with that token has had.
"""

import functools
import hmac
import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from tilewright.cluster.ray.token import TOKEN_VARIABLE
from tilewright.core.errors import RefusedError
from tilewright.core.version import installed_version
from tilewright.storage.arrays.documents import Document
from tilewright.storage.checkpoint.lease import Holder
from tilewright.tasks.planning.request import PlannedJob

BATCH_VARIABLE = "TILEWRIGHT_BATCH"
_MAX_SAMPLES = 8


class OtherJobError(RefusedError):
    """The driver is at work on another job than this copy's."""


@dataclass(frozen=True)
class DriverNotice:
    """A driver's notice. Its signature covers the versions, the jobs and the address."""

    versions: dict[str, str] = field(default_factory=dict)  # Of all that must be equal on every node.
    jobs: str = ""  # A digest of all the command's jobs.
    samples: dict[str, str] = field(default_factory=dict)  # A digest of each of a few jobs, by its output.
    address: str = ""  # Of Ray's head. Empty while that starts.
    signature: str = ""
    gpu: bool = False  # Whether the workers compute on GPUs.
    batches: list[str] = field(default_factory=list)  # Those of the drivers so far. See `own_batch`.
    setbacks: int = 0  # How many drivers in a row have met what may be their own trouble, with no chunk computed.
    progress: Document | None = None  # A `StageProgress`.
    outcome: Document | None = None  # The `Result` that ends every copy, once there is one.

    @classmethod
    def of(cls, holder: Holder | None) -> "DriverNotice | None":
        """The notice in a lease, if it has one. Of another version's, it takes the fields that this one knows."""
        if not (holder and holder.status.notice):
            return None
        known = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in holder.status.notice.items() if name in known})

    def encode(self) -> Document:
        """The notice as the lease holds it."""
        return asdict(self)

    def signed(self, token: str) -> "DriverNotice":
        """The notice with its signature under a token."""
        return replace(self, signature=_keyed_digest(token, [self.versions, self.jobs, self.samples, self.address]))

    def require_compatible(self, own: "PlanDigests", token: str, driver: Holder) -> None:
        """Refuses unless a copy with this plan and this token may join the driver."""
        for name, version in own_versions().items():
            if self.versions.get(name) != version:
                raise RefusedError(
                    f"The driver ({driver}) has {name} {self.versions.get(name)}, but this copy has {version}. "
                    "Install the same for every copy."
                )
        if not hmac.compare_digest(self.signed(token).signature.encode(), str(self.signature).encode()):
            raise RefusedError(
                f"This copy's token is not that of the driver ({driver}), or else the driver's address was altered in "
                f"the store. Give every copy the same {TOKEN_VARIABLE}."
            )
        if not own.agrees_with(self):
            raise OtherJobError(
                f"The driver ({driver}) is at work on another job: its sources, steps, tasks' code or output's layout "
                "differ from this copy's. Give every copy the same command and files, or `tilewright pause` that job."
            )


@dataclass(frozen=True)
class PlanDigests:
    """Digests of a copy's planned jobs. They are keyed with the token, since parameters may be secret."""

    by_output: dict[str, str]  # Of all that tells each job from others. Empty for one that was refused.
    of_all: str

    @classmethod
    def of(cls, planned: Sequence[PlannedJob], token: str) -> "PlanDigests":
        """The digests of a plan."""
        by_output = dict.fromkeys((each.path for each in planned), "")
        for each in planned:
            if each.job and not each.error:
                record = each.job.output.record
                by_output[each.path] = _keyed_digest(token, [record.sources, record.identity, record.stages])
        return cls(by_output, _keyed_digest(token, by_output))

    def added_to(self, notice: DriverNotice) -> DriverNotice:
        """The notice of a driver with this plan, unsigned."""
        outputs = [path for path, digest in self.by_output.items() if digest]
        samples = {path: self.by_output[path] for path in outputs[:: len(outputs) // _MAX_SAMPLES + 1]}
        return replace(notice, versions=own_versions(), jobs=self.of_all, samples=samples)

    def agrees_with(self, notice: DriverNotice) -> bool:
        """Whether a driver runs the same command. A glob may have matched more or fewer sources there."""
        common = [path for path in notice.samples if self.by_output.get(path)]
        return bool(common) and all(notice.samples[path] == self.by_output[path] for path in common)


@functools.cache
def own_versions() -> dict[str, str]:
    """The versions that every copy must share. Ray demands the same Python, to its last number."""
    ray = importlib.metadata.version("ray")
    return {"Tilewright": installed_version(), "Ray": ray, "Python": platform.python_version()}


def own_batch() -> str | None:
    """What names the copies that were queued together with this one. A pause or a failure ends them all."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return os.environ.get(BATCH_VARIABLE) or (array and f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{array}")


def _keyed_digest(token: str, content: Any) -> str:
    return hmac.digest(token.encode(), json.dumps(content, sort_keys=True).encode(), "sha256").hex()
