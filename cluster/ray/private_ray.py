"""The program that owns a private Ray: starts it, prints its address, and ends it when its input closes.

It runs in a session of its own, so a signal to the driver's process group leaves Ray up while the
run suspends. Its input closes even if the driver is killed, so no process or file is left behind.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from typing import Any

import psutil

_SET_CHILD_SUBREAPER = 36


def main() -> None:
    folder, cpus, gpus = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with contextlib.suppress(AttributeError):  # On Linux, orphans then stay our descendants.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A scheduler may signal every process of a job, and Ray must outlast the suspension. Children inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def watch() -> None:
        os.read(0, 1)
        _end(folder)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        node = _start_head(folder, cpus, gpus)
        print(node.gcs_address, file=answer, flush=True)
    except BaseException as error:
        print(f"! {type(error).__name__}: {error}".replace("\n", " "), file=answer, flush=True)
    watcher.join()


def _start_head(folder: str, cpus: int, gpus: int) -> Any:
    """As `ray.init` would, less the services that take half of its time and that one machine has no use for."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class Head(Node):
        def start_api_server(self, **options: Any) -> None:
            """This server is also what asks the cloud metadata addresses."""

    settings = RayParams(
        num_cpus=cpus,
        num_gpus=gpus,
        temp_dir=folder,
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        object_store_memory=256 << 20,  # It carries the job's description, never array data.
    )
    return Head(settings, head=True, shutdown_at_exit=False, spawn_reaper=True)


def _end(folder: str) -> None:
    for _ in range(50):
        children = psutil.Process().children(recursive=True)
        if not children:
            break
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
