"""What a copy brings to the cluster: its workers, and the token that admits it."""

import math
import os
from dataclasses import dataclass, field

from tilewright.cluster.driver.open_pool import local_workers, require_valid_fraction, usable_gpus
from tilewright.cluster.join.errors import CannotTakePart
from tilewright.cluster.join.network import own_address
from tilewright.cluster.pools import hardware
from tilewright.cluster.ray import shared_connection
from tilewright.cluster.ray.node import NodeSettings
from tilewright.cluster.ray.pool import workers_per_gpu
from tilewright.cluster.ray.token import MODE_VARIABLE, TOKEN_VARIABLE, find_token
from tilewright.core.errors import RefusedError
from tilewright.tasks.planning.options import RunOptions


def require_token(options: RunOptions) -> str:
    """Returns the copies' token. Refuses to join without one, or with an option that chooses another Ray."""
    if options["inline"] or options["address"]:
        raise RefusedError("With --join the copies start a Ray of their own. Leave out --inline and --address.")
    if shared_connection.caller_is_connected():
        raise RefusedError("With join=True the copies start a Ray of their own. Call ray.shutdown() first.")
    token, _ = find_token()
    if not token:
        raise RefusedError(
            f"--join needs a token, since whoever can reach a copy could otherwise run code on it. Give every copy the "
            f"same random text in {TOKEN_VARIABLE} or in ~/.ray/auth_token, and leave {MODE_VARIABLE} unset."
        )
    return token


@dataclass(frozen=True)
class Offer:
    """The workers that one copy has room for."""

    workers: int
    gpus: int  # 0 for workers on CPUs.
    fraction: float  # Each worker's part of a GPU, if this copy drives.
    host: str  # Where it listens, if it drives.
    token: str = field(repr=False)

    @classmethod
    def of_this_machine(cls, options: RunOptions, token: str) -> "Offer":
        """The workers that the command would have here without --join, within the cores that Slurm has given it."""
        require_valid_fraction(options["gpu_fraction"], options["device"])
        try:
            gpus, host = usable_gpus(options["device"]), own_address()
        except RefusedError as error:
            raise CannotTakePart(str(error)) from None
        asked = options["workers"] and int(options["workers"])
        workers = local_workers(gpus, asked, options["gpu_fraction"]) if gpus else asked or _cpu_workers()
        fraction = options["gpu_fraction"] or (1 / math.ceil(workers / gpus) if gpus else 1.0)
        gpus_in_use = min(gpus, math.ceil(workers / workers_per_gpu(fraction)))
        return cls(workers, gpus_in_use, fraction, host, token)

    def node(self, host: str) -> NodeSettings:
        """The settings of a node that makes this offer at an address."""
        return NodeSettings(cpus=self.workers, gpus=self.gpus, host=host, token=self.token)


def _cpu_workers() -> int:
    """The default number of CPU workers. Not every Slurm confines a job to its cores."""
    workers = hardware.default_cpu_workers()
    return min(workers, int(os.environ.get("SLURM_CPUS_ON_NODE", workers)))
