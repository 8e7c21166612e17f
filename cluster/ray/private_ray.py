"""The supervisor of a private Ray: a program that starts it, prints its address, and ends it when its input closes.

It runs in a session of its own, so a signal to the driver's process group leaves Ray up while the
run suspends. Its input closes even if the driver is killed, so no process or file is left behind.
"""

import contextlib
import ctypes
import os
import runpy
import shutil
import signal
import sys
import threading

import psutil

_PR_SET_CHILD_SUBREAPER = 36  # An option of Linux's prctl.


def main() -> None:
    """Takes a folder and the numbers of CPUs and GPUs as arguments. Prints Ray's address, or "! " and an error."""
    folder, cpus, gpus = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with contextlib.suppress(AttributeError):  # On Linux, orphans then stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A scheduler may signal every process of a job, and Ray must outlast the suspension. Children inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
    # The driver reads one line from stdout, so whatever Ray prints goes to stderr.
    to_driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def wait_for_driver() -> None:
        os.read(0, 1)
        _clean_up_and_exit(folder)

    watcher = threading.Thread(target=wait_for_driver)
    watcher.start()
    try:
        # By path: the package is not imported, and no folder joins sys.path, where this one could pass for Ray.
        compat = runpy.run_path(os.path.join(os.path.dirname(__file__), "compat.py"))
        node = compat["start_head"](folder, cpus, gpus)
        print(node.gcs_address, file=to_driver, flush=True)
    except BaseException as error:
        print(f"! {type(error).__name__}: {error}".replace("\n", " "), file=to_driver, flush=True)
    watcher.join()


def _clean_up_and_exit(folder: str) -> None:
    """Kills every descendant of this process, deletes Ray's folder, and exits."""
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
