"""A copy's part while another drives: it keeps a Ray node in the driver's cluster."""

import logging
import math
import time

from tilewright.cluster.join.errors import CannotTakePart, RayFailed
from tilewright.cluster.join.network import NETWORK_VARIABLE, address_seen_by
from tilewright.cluster.join.notice import DriverNotice
from tilewright.cluster.join.offer import Offer
from tilewright.cluster.ray.node import Node
from tilewright.storage.checkpoint.lease import TAKEOVER_SECONDS, Holder

log = logging.getLogger(__name__)

MAX_NODE_FAILURES = 3  # In a row. Ray gives up if its agents are slow to start, as on a cold shared file system.
_SOUND_SECONDS = 120.0  # A node that has lived for so long did not end for a fault of its own.
_UNREACHABLE_SECONDS = 2 * TAKEOVER_SECONDS  # By then a driver that had died would have been replaced.
_REMEDY = f"The copies must reach each other on any TCP port. {NETWORK_VARIABLE} chooses their network."


class Follower:
    """Joins each driver in turn, and joins it again if its own node ends."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._node: Node | None = None
        self._started_at = -math.inf
        self._has_joined = False  # Whether a node of its has ever been up.
        # About the present driver.
        self._driver = ""  # Its staging folder, which no other has.
        self._node_failures = 0
        self._unreachable_since: float | None = None

    @property
    def is_in_cluster(self) -> bool:
        """Whether its node is up."""
        return bool(self._node and self._node.address and not self._node.cause_of_end)

    def follow(self, notice: DriverNotice, driver: Holder) -> None:
        """Sees to it that a node is in this driver's cluster, or on its way there. It is called often."""
        if driver.staging != self._driver:
            self.leave()
            self._driver = driver.staging
            self._node_failures = 0
            self._unreachable_since = None
            if notice.gpu and not self._offer.gpus:
                raise CannotTakePart(f"The driver ({driver}) computes on GPUs, and this copy has none that it can use.")
        self._has_joined |= self.is_in_cluster
        if self._node and (cause := self._node.cause_of_end):
            self.leave()
            was_sound = time.monotonic() - self._started_at > _SOUND_SECONDS
            self._node_failures = 1 if was_sound else self._node_failures + 1
            if self._node_failures == MAX_NODE_FAILURES:
                raise RayFailed(f"Ray keeps ending on this machine: {cause}. {_REMEDY}")
            log.warning(f"Ray has ended on this machine: {cause}.")
        elif not self._node and notice.address and (host := self._reach(notice.address, driver)):
            log.info(f"Joining the driver ({driver}) at {notice.address}.")
            self._node = Node(self._offer.node(host), head=notice.address)
            self._started_at = time.monotonic()

    def _reach(self, address: str, driver: Holder) -> str | None:
        """This machine's address as the driver sees it, or None if the driver is out of reach.

        A copy that has worked before waits, since the trouble is then more likely the driver's than its own.
        """
        try:
            host = address_seen_by(address)
        except OSError as error:
            problem = f"Cannot reach the driver ({driver}) at {address}: {error.strerror or error}."
            if self._unreachable_since is None:
                self._unreachable_since = time.monotonic()
                log.warning(f"{problem} Trying again.")
            if not self._has_joined and time.monotonic() - self._unreachable_since > _UNREACHABLE_SECONDS:
                raise CannotTakePart(f"{problem} {_REMEDY}") from None
            return None
        self._unreachable_since = None
        return host

    def drain(self, seconds: float) -> None:
        """Has the node's workers commit what they have computed, and leave."""
        if self._node:
            self._node.drain(seconds)

    def leave(self) -> None:
        """Ends the node at once."""
        if self._node:
            self._has_joined |= self._node.address is not None
            self._node.stop()
            self._node = None
