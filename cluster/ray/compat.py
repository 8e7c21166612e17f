"""Every use of Ray's private interface. Check this module first when moving to a new version of Ray.

It imports only the standard library at its top, and Ray inside each function. Importing Ray is slow and reads the
environment, and `supervisor.py` loads this file by path, without the package.
"""

import contextlib
import os
import shlex
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_REGISTRATION_SECONDS = 5  # After that Ray waits by itself, and reports a failure.
_NO_PORT = -1  # What an agent reports for a service that it does not offer.
_QUOTED_CHARACTERS = 400  # Of a daemon's log.
_DRAIN_REASON_PREEMPTION = 2  # Ray's DrainNodeReason. A node cannot turn this one down.

# Ray imports requests, which silences this itself. But it does so on a thread of ours, where a `catch_warnings` of the
# main thread can undo that.
warnings.filterwarnings("ignore", "SOCKS support in urllib3")


def import_ray() -> None:
    """Imports Ray and the private modules that connecting needs, so that the caller decides when that happens."""
    import ray._private.authentication_test_utils
    import ray._private.ray_constants
    import ray.dag.compiled_dag_node  # noqa: F401  `ray.shutdown` would import it, and delay the exit.


def start_node(folder: str, cpus: int, gpus: int, host: str | None, head: str | None, home: str, warm: int) -> Any:
    """Starts a node with its files in `folder`, and returns it. Its `gcs_address` is where to connect.

    It listens at `host`, and joins the cluster at the address `head`, or else is a head itself. Its workers get `home`
    as their HOME, and the processes of `warm` of them start at once. It does what `ray start` would, less the services
    that take most of its time and that a job has no use for. Ray has no option to leave those out.
    """
    from ray import _raylet
    from ray._private import services, utils
    from ray._private.accelerators import NvidiaGPUAcceleratorManager
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    start_process = services.start_ray_process
    dashboard_agent = _Gate(os.path.join(folder, "dashboard_agent"))  # It is never opened.
    environment_agent = _Gate(os.path.join(folder, "runtime_env_agent"))
    changes: dict[str, Callable[[str], str]] = {  # To the values of the raylet's options.
        "--dashboard_agent_command": dashboard_agent.before,
        "--runtime_env_agent_command": environment_agent.before,
        "--num_prestart_python_workers": lambda _: str(warm),
    }

    def start_changed_process(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        options = (word.partition("=") for word in command)
        command = [name + equals + changes.get(name, str)(value) for name, equals, value in options]
        return start_process(command, *arguments, **keywords)

    class LeanNode(Node):
        def start_api_server(self, **options: Any) -> None:
            """Starts nothing. This server is also what asks the cloud metadata addresses."""

        def start_ray_processes(self) -> None:
            """Also answers for the agents, and waits for a head to register, which Ray looks for once a second."""
            os.environ["HOME"] = home
            for service in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):  # The raylet waits for these.
                name = getattr(_raylet, f"{service}_PORT_NAME")
                _raylet.persist_port(self._session_dir, self.node_id, name, _NO_PORT)  # type: ignore[attr-defined]
            # No job needs this agent, but a task that uses Ray itself may.
            self._ray_params.runtime_env_agent_port = environment_agent.open_on_demand(self.node_ip_address)
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            client = self.get_gcs_client()  # type: ignore[no-untyped-call]
            deadline = time.monotonic() + _REGISTRATION_SECONDS
            while self.head and not client.get_all_node_info() and time.monotonic() < deadline:
                time.sleep(0.01)

    settings = RayParams(
        num_cpus=cpus,
        num_gpus=gpus,
        temp_dir=folder,
        node_ip_address=host,
        gcs_address=head,
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        object_store_memory=256 << 20,  # It carries the job's description, never array data.
    )
    with (
        _overridden(services, "start_ray_process", start_changed_process),
        _overridden(utils, "get_dashboard_dependency_error", ImportError),  # It would import the dashboard's libraries.
        # No actor asks for a model of GPU, and Ray would start NVIDIA's management library twice to learn it.
        _overridden(NvidiaGPUAcceleratorManager, "get_current_node_accelerator_type", lambda: None),
    ):
        return LeanNode(settings, head=head is None, shutdown_at_exit=False, spawn_reaper=True)


class _Gate:
    """Holds back a command that the raylet insists on running. A shell waits in its place, until this process ends."""

    def __init__(self, path: str) -> None:
        os.mkfifo(path, 0o600)
        self._path = path
        self._pipe = os.open(path, os.O_RDWR)

    def before(self, command: str) -> str:
        """The command line that waits at the gate, and then becomes `command`."""
        waiting = shlex.join(["/bin/sh", "-c", 'read _ < "$0" && exec "$@"', self._path])
        return f"{waiting} {command}"

    def open_on_demand(self, host: str) -> int:
        """Returns a port for the command to listen at. The first to connect opens the gate, and must try again."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)

        def wait_for_client() -> None:
            with listener:
                listener.accept()[0].close()
            os.write(self._pipe, b"\n")

        port: int = listener.getsockname()[1]
        threading.Thread(target=wait_for_client, daemon=True).start()
        return port


def cause_of_end(node: Any) -> str | None:
    """Which daemon of a node from `start_node` has ended, and the last that it wrote. None while all of them run."""
    for name, process in node.dead_processes():
        log = Path(node.get_logs_dir_path(), f"{name}.err")
        last_words = log.read_text(errors="replace").partition("*** StackTrace")[0] if log.exists() else ""
        return f"its {name} exited with status {process.returncode}. {last_words[-_QUOTED_CHARACTERS:]}".strip()
    return None


def without_crash_handler() -> contextlib.AbstractContextManager[None]:
    """Keeps `ray.init` from installing its handler of fatal signals.

    That handler takes SIGTERM for a crash, and aborts the process if it lives 3 s longer. The environment variable
    for this is read only when Ray is imported.
    """
    from ray._private import ray_constants

    return _overridden(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def without_worker_logs() -> contextlib.AbstractContextManager[None]:
    """Keeps Ray from printing pages on stdout for each lost worker. `log_to_driver=False` does not cover those."""
    from ray._private import worker

    return _overridden(worker, "_worker_logs_enabled", False)


def without_serializer_addons() -> contextlib.AbstractContextManager[None]:
    """Keeps a process's first message from importing pydantic, Starlette and Arrow, whose objects no message holds."""
    from ray.util import serialization_addons

    return _overridden(serialization_addons, "apply", lambda context: None)


def loopback_only(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Sets whether Ray keeps to loopback, rather than swap it for this host's address.

    The environment variable for this is read only when Ray is imported.
    """
    from ray._private import ray_constants

    return _overridden(ray_constants, "ENABLE_RAY_CLUSTER", not wanted)


def reload_auth_token() -> None:
    """Makes Ray read its token from the environment again.

    Ray keeps the first token that a process sees, and has no public call to forget it. Each private Ray has its own.
    """
    from ray._private.authentication_test_utils import reset_auth_token_state

    reset_auth_token_state()


def autoscaler_max_resources() -> dict[str, float]:
    """The most of each resource that the autoscaler may provide. Empty if there is no autoscaler.

    `ray.cluster_resources` counts only the nodes that are up.
    """
    from ray._private.state import state

    return dict(state.get_max_resources_from_cluster_config() or {})


def draining_nodes() -> set[str]:
    """The ids of the nodes that are being drained. `ray.nodes` lists them as alive, like any other."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def drain_node(node: str, message: str, deadline: float, client: Any = None) -> None:
    """Tells Ray that a node will be preempted at `deadline`, in Unix time. By default it uses this worker's client.

    Ray offers this only as the command `ray drain-node`, and not as a function.
    """
    from ray._private.worker import global_worker

    client = client or global_worker.gcs_client  # type: ignore[attr-defined]
    client.drain_node(node, _DRAIN_REASON_PREEMPTION, message, int(1000 * deadline))


def key_value_store() -> Any:
    """The client of the head's key-value store. Unlike `ray.experimental.internal_kv`, its calls take a timeout."""
    from ray._private.worker import global_worker

    return global_worker.gcs_client  # type: ignore[attr-defined]


@contextlib.contextmanager
def _overridden(module: object, name: str, value: object) -> Iterator[None]:
    """Replaces a global of one of Ray's modules for a while: the caller may have imported Ray, or may use it later."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
