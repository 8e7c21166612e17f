"""How much memory the workers of a pool can count on."""

from dataclasses import dataclass

from tilewright.cluster.pools import hardware
from tilewright.cluster.pools.pool import InlinePool, Pool
from tilewright.cluster.ray.pool import RayPool
from tilewright.core.memory import available_memory

# Ray does not say how large a cluster's GPUs are, nor the nodes that an autoscaler has yet to add.
_ASSUMED_GPU_BYTES = 40 << 30
_ASSUMED_NODE_BYTES = 16 << 30


@dataclass(frozen=True)
class Capacity:
    """The memory that a pool's workers share."""

    gpu: bool
    whole: int  # The free bytes of the machine, of the cluster's largest node, or of one GPU.
    share: float  # Each worker's part of that.
    workers: int | None  # None on a cluster, whose size may change.
    assumed: bool = False  # `whole` is a guess.


def capacity_of(pool: Pool) -> Capacity:
    """The capacity of a pool, measured on this machine or else taken from Ray's list of nodes."""
    assert isinstance(pool, InlinePool | RayPool)
    workers = pool.local_workers
    if pool.gpu:
        free = hardware.free_gpu_memory() if workers else None
        return Capacity(True, free or _ASSUMED_GPU_BYTES, pool.share, workers, assumed=free is None)
    if workers:
        return Capacity(False, available_memory(), 1 / workers, workers)
    assert isinstance(pool, RayPool)
    sizes = [int(node["memory"]) for node in pool.nodes if node.get("CPU") and node.get("memory")]
    return Capacity(False, max(sizes, default=_ASSUMED_NODE_BYTES), pool.share, None, assumed=not sizes)
