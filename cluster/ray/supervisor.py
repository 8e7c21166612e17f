"""A program that starts a Ray node, and ends it when its input closes. `node.py` runs it.

It runs in a session of its own, so a signal to its owner's process group leaves Ray up while the
run suspends. Its input closes even if the owner is killed, so no process or file is left behind.

It prints the address of the cluster's head once the node is up, and "! " with the cause once the node has ended or
failed to start. A line of input with a number of seconds drains the node, and an empty one ends it.
"""

import contextlib
import ctypes
import gc
import importlib.util
import json
import os
import runpy
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36  # An option of Linux's prctl.
_POLL_SECONDS = 0.1


def main() -> None:
    """Takes the keywords of `compat.start_node` as one argument, in JSON."""
    settings = json.loads(sys.argv[1])
    with contextlib.suppress(AttributeError):  # On Linux, orphans then stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A scheduler may signal every process of a job, and Ray must outlast the suspension. Children inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
    # The owner reads stdout, so whatever Ray prints goes to stderr.
    to_owner = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    deadlines: list[float] = []  # Of the requests to drain, in Unix time.

    def obey_owner() -> None:
        while seconds := sys.stdin.readline().strip():
            deadlines.append(time.time() + float(seconds))
        _clean_up_and_exit(settings["folder"])

    listener = threading.Thread(target=obey_owner)
    listener.start()
    try:
        # By path: the package is not imported, and no folder joins sys.path, where this one could pass for Ray.
        compat = runpy.run_path(os.path.join(os.path.dirname(__file__), "compat.py"))
        if _workers_find_this_package():
            os.environ["RAY_preload_python_modules"] = "tilewright.cluster.ray.preload"  # noqa: SIM112
        gc.disable()  # Importing Ray makes little garbage, and takes an eighth less time so.
        node = compat["start_node"](**settings)
        gc.enable()
        print(node.gcs_address, file=to_owner)
        cause = _watch(compat, node, deadlines)
    except BaseException as error:
        cause = f"{type(error).__name__}: {error}"
    with contextlib.suppress(OSError):
        print("!", cause.replace("\n", " "), file=to_owner)
    listener.join()


def _workers_find_this_package() -> bool:
    """Whether a worker imports this very Tilewright even before it has been told the driver's folders."""
    spec = importlib.util.find_spec("tilewright")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "cluster/ray/supervisor.py") == Path(__file__) for folder in folders or ())


def _watch(compat: dict[str, Any], node: Any, deadlines: list[float]) -> str:
    """Drains the node when asked to, and returns the cause once it has ended."""
    while not (cause := compat["cause_of_end"](node)):
        if deadlines:
            compat["drain_node"](node.node_id, "it was told to stop", deadlines.pop(), node.get_gcs_client())
        time.sleep(_POLL_SECONDS)
    return str(cause)


def _clean_up_and_exit(folder: str) -> None:
    """Kills every descendant of this process, deletes Ray's folder, and exits."""
    for _ in range(50):
        children = psutil.Process().children(recursive=True)
        if not children:
            break
        for child in children:  # Parents come first, so that Ray takes no worker's death for a crash.
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # With any daemon that the main thread has started meanwhile.


if __name__ == "__main__":
    main()
