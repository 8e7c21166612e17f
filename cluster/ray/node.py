"""A Ray node that this process owns: a private Ray, or one node of a cluster that copies of a command form."""

import contextlib
import ipaddress
import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.cluster.ray.token import MODE_VARIABLE, TOKEN_VARIABLE
from tilewright.tasks.usercode.shipped_files import SCRATCH_VARIABLE

# The environment in which Ray reports no usage statistics, uploads nothing and prints no tips.
QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run`, Ray uploads the working folder.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # The default of newer versions. Ray 2.55 warns unless it is set.
}
_MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # At "0", Ray uses loopback only.
_LONGEST_FOLDER = 38  # Ray's socket paths begin with it, and must fit in 107 bytes.


@dataclass(frozen=True, eq=False)
class NodeSettings:
    """What a node offers, and who can reach it. By default nobody else can."""

    cpus: int
    gpus: int
    host: str = "127.0.0.1"  # The address at which it listens.
    token: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    @property
    def is_on_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the node needs, and so does a driver that connects to it."""
        network = {_MULTI_NODE_VARIABLE: "0" if self.is_on_loopback else "1"}
        return {**QUIET_ENVIRONMENT, **network, MODE_VARIABLE: "token", TOKEN_VARIABLE: self.token}


class Node:
    """A Ray node, which begins to start at once under the program in `supervisor.py`.

    It contacts nothing but its cluster, and writes nothing outside a temporary folder.
    """

    def __init__(self, settings: NodeSettings, head: str | None = None, *, warm: int | None = None) -> None:
        """`head` is the address of the cluster to join. Without one, the node is the head of a new cluster.

        The processes of `warm` workers start before any is asked for. By default there is one for each CPU.
        """
        self.address: str | None = None  # That of the cluster's head, once the node is up.
        self.cause_of_end: str | None = None  # Set once it has ended, or has failed to start.
        self._started_or_ended = threading.Event()

        fits = len(tempfile.gettempdir()) + len("/tw-12345678") <= _LONGEST_FOLDER
        self._folder = folder = tempfile.mkdtemp(prefix="tw-", dir=None if fits else "/tmp")
        # Should Ray ever start its API server after all, this file in its HOME keeps that from the network.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
            SCRATCH_VARIABLE: folder,
            # Ray would kill workers for other programs' use of memory, and they would be taken for crashes.
            "RAY_memory_monitor_refresh_ms": "0",
            # Workers start with the node, rather than with the first driver, which would wait for them.
            "RAY_enable_worker_prestart": "1",
            "RAY_prestart_worker_first_driver": "0",
            # Ray sets this only when a worker becomes an actor, which is too late for what `preload` imports.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        }
        arguments = {
            "folder": folder,
            "cpus": settings.cpus,
            "gpus": settings.gpus,
            "host": None if settings.is_on_loopback else settings.host,
            "head": head,
            "home": os.path.expanduser("~"),
            "warm": settings.cpus if warm is None else warm,
        }
        with open(Path(folder, "supervisor.log"), "wb") as log:
            self._supervisor = subprocess.Popen(
                # By path, so that it starts without importing the package. -P keeps its siblings off the path.
                [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py")), json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **settings.environment, **environment},
                start_new_session=True,
                text=True,
            )
        threading.Thread(target=self._read_reports, name="ray-node", daemon=True).start()

    def _read_reports(self) -> None:
        """Takes in the supervisor's two lines: the address, and then the cause of the node's end."""
        assert self._supervisor.stdout is not None
        with self._supervisor.stdout as reports:
            line = reports.readline().strip()
            if line and not line.startswith("!"):
                self.address = line
                self._started_or_ended.set()
                line = reports.readline().strip()
        self.cause_of_end = line.removeprefix("! ").rstrip(".") or "it was killed"
        self._started_or_ended.set()

    def wait_for_start(self) -> None:
        """Returns once the node is up, or has failed to start."""
        self._started_or_ended.wait()

    def drain(self, seconds: float) -> None:
        """Tells the cluster that the node will be gone in so many seconds. It ends once its workers have left."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError):
            print(seconds, file=self._supervisor.stdin, flush=True)

    def stop(self) -> None:
        """Ends the node, and waits until its processes and files are gone."""
        assert self._supervisor.stdin is not None
        # A line rather than just the end of input: a forked child may hold the pipe open.
        with contextlib.suppress(OSError, ValueError), self._supervisor.stdin as pipe:
            pipe.write("\n")
        self._supervisor.wait()
        shutil.rmtree(self._folder, ignore_errors=True)  # A node that was still starting may have made it again.
