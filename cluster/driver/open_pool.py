"""Chooses the device and the pool that a run's options ask for."""

import logging
import math
from collections.abc import Callable

from tilewright.cluster.pools import hardware
from tilewright.cluster.pools.fair_shares import PARTS
from tilewright.cluster.pools.pool import InlinePool, Pool
from tilewright.cluster.pools.preemption import Preemption
from tilewright.cluster.ray import shared_connection
from tilewright.cluster.ray.pool import RayPool, workers_per_gpu
from tilewright.core.cuda_support import CudaSupport
from tilewright.core.errors import RefusedError

log = logging.getLogger(__name__)


def open_pool(
    interrupt: Callable[[], None],
    *,
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    inline: bool = False,
    gpu_fraction: float | None = None,
    preemption: Preemption | None = None,
    priority: int = 0,
    grace: float = math.inf,
    keep_for: float = 0.0,
) -> Pool:
    """The pool that these options ask for: in this process, on an existing cluster, or on a private Ray."""
    require_valid_fraction(gpu_fraction, device)
    fraction = gpu_fraction or 1.0
    if inline and (address or (workers or 1) > 1):
        raise RefusedError("--inline runs one worker in this process. Leave out --address and --workers with it.")
    if not inline and (address not in (None, "local") or shared_connection.caller_is_connected()):
        gpu = None if device == "auto" else device == "gpu"
        pool = RayPool.on_cluster(
            address,
            interrupt,
            gpu=gpu,
            max_workers=workers,
            fraction=fraction,
            preemption=preemption,
            priority=priority,
            grace=grace,
        )
        if gpu is None and not pool.gpu:
            log.info("The cluster has no GPU now: running on CPUs, with NumPy and SciPy. --device gpu waits for one.")
        return pool
    gpus = usable_gpus(device)
    if inline:
        return InlinePool(gpu=gpus > 0, share=fraction if gpus else 1.0)
    count = local_workers(gpus, workers, gpu_fraction)
    return RayPool.private(gpus=gpus, workers=count, fraction=gpu_fraction, keep_for=keep_for)


def require_valid_fraction(gpu_fraction: float | None, device: str) -> None:
    """Checks --gpu-fraction."""
    if gpu_fraction is not None and not 1 / PARTS <= gpu_fraction <= 1:
        raise RefusedError(f"--gpu-fraction must be from {1 / PARTS} to 1, but is {gpu_fraction}.")
    if gpu_fraction and device == "cpu":
        raise RefusedError("--gpu-fraction is for workers on GPUs. Leave it out with --device cpu.")


def local_workers(gpus: int, workers: int | None, gpu_fraction: float | None) -> int:
    """How many workers these options ask of this machine, on so many of its GPUs, or on its CPUs for none."""
    room = gpus * workers_per_gpu(gpu_fraction or 1.0)
    if gpus and gpu_fraction and (workers or 0) > room:
        raise RefusedError(
            f"With --gpu-fraction {gpu_fraction} this machine has room for {room} workers, not {workers}. "
            "Lower one of the two, or leave one out."
        )
    return workers or room or hardware.default_cpu_workers()


def usable_gpus(device: str) -> int:
    """The number of this machine's GPUs that the run will use. Refuses --device gpu if there is none."""
    if device == "cpu":
        return 0
    gpus = hardware.gpu_count()
    if gpus and hardware.has_cupy():
        return gpus
    if gpus:
        problem = f"There is a GPU, but CuPy is not installed: run {CudaSupport.of_this_machine().install_command()}."
    else:
        problem = "No GPU was found."
        if device == "gpu":
            problem += (
                " It takes an NVIDIA card that `nvidia-smi` lists and CUDA_VISIBLE_DEVICES allows, "
                f"its driver, and {CudaSupport.of_this_machine().install_command()}."
            )
    if device == "gpu":
        raise RefusedError(f"{problem} Or use --device cpu.")
    log.info(f"{problem} Running on the CPU, with NumPy and SciPy.")
    return 0
