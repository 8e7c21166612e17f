"""The Ray actor: a worker in a process of its own."""

import functools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import ray

from tilewright.cluster.pools.preemption import WARNING_SECONDS, Preemption
from tilewright.cluster.ray import compat
from tilewright.core.logs import PACKAGE_LOGGER
from tilewright.core.redaction import redact
from tilewright.core.version import installed_version
from tilewright.tasks.usercode.shipped_files import SCRATCH_VARIABLE
from tilewright.tasks.worker.messages import Command, Reply
from tilewright.tasks.worker.worker import Worker

log = logging.getLogger(__name__)

_CAPTURED_CHARACTERS = 1 << 16  # Output beyond this between two exchanges reaches only Ray's log.


class Place(NamedTuple):
    """Where Ray has put an actor."""

    node: str
    gpu: str  # As CUDA_VISIBLE_DEVICES names it. Empty for a worker on a CPU.


class _Tee:
    """A stream that also captures what a task prints, for the driver to show. Secrets reach neither copy."""

    def __init__(self, stream: object, captured: list[str]) -> None:
        self._stream = stream
        self._captured = captured

    def write(self, text: str) -> int:
        shown = redact(text)
        if sum(map(len, self._captured)) < _CAPTURED_CHARACTERS:
            self._captured.append(shown)
        self._stream.write(shown)  # type: ignore[attr-defined]
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class Actor:
    """The class that Ray runs as an actor. It sets up its process, and passes messages to and from a `Worker`."""

    def __init__(
        self,
        version: str,
        gpu: bool,
        share: float,
        path: list[str] | None,
        preemption: Preemption | None,
        driver_node: str,
        workers_per_node: int,
    ) -> None:
        """`version` is the driver's, and so is the import `path`, which is None on a cluster of the user's."""
        sys.path += [folder for folder in path or () if folder not in sys.path and os.path.isdir(folder)]
        node_version = installed_version()
        if version != node_version:  # A step's meaning may differ between them.
            raise RuntimeError(
                f"{os.uname().nodename} has Tilewright {node_version}, but the driver has {version}. "
                "Install the same on every node."
            )
        if path is None:  # A node that Tilewright has started has a folder for all its workers.
            os.environ[SCRATCH_VARIABLE] = _scratch_folder()
        self._place = Place(ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids())))
        if gpu:  # A cluster may be set to leave this variable alone, and all its workers would then use GPU 0.
            os.environ["CUDA_VISIBLE_DEVICES"] = self._place.gpu
        signal.signal(signal.SIGUSR1, lambda *_: None)  # The driver suspends the job; workers must outlast it.
        self._printed: list[str] = []
        sys.stdout = _Tee(sys.stdout, self._printed)
        sys.stderr = _Tee(sys.stderr, self._printed)
        PACKAGE_LOGGER.addHandler(logging.StreamHandler(sys.stdout))  # So that the driver shows its messages too.
        self._new_worker = functools.partial(Worker, gpu=gpu, share=share)
        self._worker = self._new_worker()
        if preemption:
            node = self._place.node
            if node != driver_node:  # The driver watches its own node, and suspends the run rather than drain it.
                on_this_node = Preemption.for_cloud(preemption.cloud, preemption.url)
                on_this_node.watch(lambda: _drain_node(node, preemption.cloud), workers_per_node)

    def exchange(self, commands: "Sequence[Command | ray.ObjectRef[Command]]", wait: float) -> tuple[Reply, Place, str]:
        """Delivers commands, and returns the worker's reply, its place, and what it has printed meanwhile."""
        fetched = [ray.get(command) if isinstance(command, ray.ObjectRef) else command for command in commands]
        reply = self._worker.exchange(fetched, wait)
        # One at a time, since other threads may be adding more.
        printed = "".join(self._printed.pop(0) for _ in range(len(self._printed)))
        return reply, self._place, printed

    def renew(self) -> bool:
        """Gets ready for another run, and frees its memory. Returns False if this process must not serve one."""
        if not (self._worker.leaves_no_trace and self._worker.close()):
            return False
        self._worker = self._new_worker()
        self._printed.clear()
        return True


def _scratch_folder() -> str:
    """Makes a folder for copies of a task's files.

    Actors end by being killed, so another process deletes it when this one is gone.
    """
    folder = tempfile.mkdtemp(prefix="tilewright-", dir=os.environ.get(SCRATCH_VARIABLE))
    read_end, _write_end = os.pipe()  # The write end stays open until this process dies.
    # In the background and in its own session, since Ray also kills an actor's children and process group.
    script = 'exec 3<&0; (read _ <&3; rm -rf -- "$0") >/dev/null 2>&1 &'
    subprocess.run(["/bin/sh", "-c", script, folder], stdin=read_end, start_new_session=True, check=False)
    os.close(read_end)
    return folder


def _drain_node(node: str, cloud: str) -> None:
    """Drains a node through Ray, so that every job leaves it, none comes, and an autoscaler replaces it."""
    log.warning(f"{os.uname().nodename} has a preemption notice from {cloud}.")
    compat.drain_node(node, f"a notice from {cloud}", deadline=time.time() + WARNING_SECONDS[cloud])
