"""The least that a command through Ray can take. It uses none of Tilewright's code, and `pipelines.py ray` times it.

It starts a private Ray with nothing but its two daemons, has one actor import NumPy and answer, and exits. With --gpu
the actor also imports CuPy and runs one kernel. Ray keeps to loopback, and its files to a temporary folder.

usage: python benchmarks/ray_floor.py [--gpu]
"""

import contextlib
import gc
import os
import secrets
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil

AGENTS = ("--dashboard_agent_command", "--runtime_env_agent_command")
IDLE_AGENT = "/bin/sh -c 'while kill -0 $PPID; do sleep 1; done'"  # The raylet ends if an agent does.


class Adder:
    def add(self, gpu: bool) -> int:
        import numpy as xp

        if gpu:
            import cupy as xp
        return int((xp.asarray([1]) + 1)[0])


def keep_private(folder: str) -> None:
    """Sets what Ray reads from the environment, as it is imported and as it starts."""
    os.environ.setdefault("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # With this in HOME, Ray asks no cloud who it is.
    os.environ.update(
        HOME=folder,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
        RAY_enable_worker_prestart="1",
        RAY_prestart_worker_first_driver="0",
    )


def start_head(folder: str, gpus: int, agent_port: int) -> str:
    """Starts the two daemons, and returns the head's address."""
    from ray import _raylet
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    def without_agents(command, *arguments, start=services.start_ray_process, **keywords):
        command = [f"{name}={IDLE_AGENT}" if (name := word.partition("=")[0]) in AGENTS else word for word in command]
        return start(command, *arguments, **keywords)

    class Head(Node):
        def start_api_server(self, **options):
            pass

        def start_ray_processes(self):
            for service in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                _raylet.persist_port(self._session_dir, self.node_id, getattr(_raylet, f"{service}_PORT_NAME"), -1)
            super().start_ray_processes()
            deadline = time.monotonic() + 5
            while not self.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
                time.sleep(0.01)

    services.start_ray_process, utils.get_dashboard_dependency_error = without_agents, ImportError
    settings = RayParams(
        num_cpus=1,
        num_gpus=gpus,
        temp_dir=folder,
        no_monitor=True,
        runtime_env_agent_port=agent_port,
        include_dashboard=False,
        include_log_monitor=False,
        object_store_memory=256 << 20,
    )
    return Head(settings, head=True, shutdown_at_exit=False).gcs_address


def main() -> None:
    gpu = "--gpu" in sys.argv
    gc.disable()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.create_server(("127.0.0.1", 0)) as unused:
        keep_private(folder)
        import ray

        ray.util.serialization_addons.apply = lambda context: None  # It would import pydantic and Arrow.
        try:
            ray.init(start_head(folder, int(gpu), unused.getsockname()[1]), logging_level="error", log_to_driver=False)
            actor = ray.remote(num_cpus=0, num_gpus=int(gpu))(Adder).remote()
            if ray.get(actor.add.remote(gpu), timeout=120) != 2:
                raise AssertionError("The actor's answer is wrong.")
        finally:
            children = psutil.Process().children(recursive=True)
            ray.shutdown()
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            while any(map(is_alive, children)):
                time.sleep(0.005)
    gc.freeze()  # The interpreter then exits sooner.


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
