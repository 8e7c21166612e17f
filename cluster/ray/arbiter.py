"""Shares a cluster among jobs with different drivers, through claims in the key-value store of Ray's head.

No process arbitrates, so none can die: each driver posts its claim, reads the others', and keeps to its own share.

Claims are posted once a second. A worker is handed over between tiles, once it has committed what it has computed. For
a higher priority it has only its own job's --grace, and then loses the tile in hand. As a job runs out of tiles it
releases idle workers, all but one that stands in for stragglers until another job wants it.
"""

import contextlib
import json
import secrets
import time
from collections import deque
from dataclasses import asdict

from tilewright.cluster.pools.fair_shares import PARTS, Claim, Limit, limit_for
from tilewright.cluster.ray import compat

_NAMESPACE = b"tilewright-claims-1"  # The number is that of the claims' format.
_TIMEOUT_SECONDS = 5.0
_EXPIRY_SECONDS = 10.0  # A claim that is not renewed for so long is that of a driver which is gone.
_START_SECONDS = 10.0  # For so long, room that is taken but in no claim may be that of a worker which is starting.


class Arbiter:
    """One job's part in sharing a resource, "GPU" or "CPU". Its methods call Ray's head, and so may block."""

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self._prefix = f"{resource}/"
        self._key = self._prefix + secrets.token_hex(8)
        self._seen: dict[str, tuple[bytes, float]] = {}  # Each claim as stored, and since when it has been so.
        self._unclaimed = deque([(time.monotonic(), 0)])  # Recent times, with the parts in use beyond all claims.

    def limit(self, claim: Claim, total: float) -> Limit | None:
        """Posts this job's claim, and returns its limit. `total` is how much of the resource the cluster has."""
        import ray

        store = compat.key_value_store()
        posted = json.dumps([asdict(claim), secrets.token_hex(4)]).encode()  # Different each time.
        store.internal_kv_put(self._key.encode(), posted, True, _NAMESPACE, _TIMEOUT_SECONDS)
        claims = self._live_claims() | {self._key: claim}
        in_use = round((total - ray.available_resources().get(self._resource, 0)) * PARTS)
        unclaimed = in_use - sum(each.held * each.parts for each in claims.values())
        return limit_for(self._key, claims, round(total * PARTS) - self._used_by_other_programs(unclaimed))

    def _live_claims(self) -> dict[str, Claim]:
        """The claims that are being renewed. It deletes the others."""
        store = compat.key_value_store()
        keys = store.internal_kv_keys(self._prefix.encode(), _NAMESPACE, _TIMEOUT_SECONDS)
        stored = store.internal_kv_multi_get(keys, _NAMESPACE, _TIMEOUT_SECONDS)
        now = time.monotonic()
        seen_before, self._seen = self._seen, {}
        for key, value in stored.items():
            last_value, since = seen_before.get(key.decode(), (value, now))
            if value != last_value:
                since = now
            if now - since > _EXPIRY_SECONDS:
                store.internal_kv_del(key, False, _NAMESPACE, _TIMEOUT_SECONDS)
            else:
                self._seen[key.decode()] = value, since
        return {key: Claim(**json.loads(value)[0]) for key, (value, _) in self._seen.items()}

    def _used_by_other_programs(self, unclaimed: int) -> int:
        """The parts that have been in use beyond all claims for longer than a worker takes to start."""
        now = time.monotonic()
        self._unclaimed.append((now, max(unclaimed, 0)))
        while now - self._unclaimed[1][0] > _START_SECONDS:
            self._unclaimed.popleft()
        return min(parts for _, parts in self._unclaimed)

    def withdraw(self) -> None:
        """Deletes this job's claim, which would otherwise stand until it expires."""
        import ray

        with contextlib.suppress(ray.exceptions.RayError):
            compat.key_value_store().internal_kv_del(self._key.encode(), False, _NAMESPACE, _TIMEOUT_SECONDS)
