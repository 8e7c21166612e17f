"""A Ray cluster of several nodes on this machine: loopback only, with its own token and HOME."""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from support.ports import reserved_port
from tilewright.cluster.ray.node import QUIET_ENVIRONMENT


class Nodes:
    """The head has no CPUs, so workers run only on nodes that are added."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.address, self.head = cluster.address, cluster.head_node
        self.server = f"http://{self.head.webui_url}"
        self._ever = [self.head]

    def add(self, gpus=0, cpus=1, environment=()):
        with mock.patch.dict(os.environ, environment):
            node = self._cluster.add_node(num_cpus=cpus, num_gpus=gpus, wait=False, dashboard_agent_listen_port=0)
        self._ever.append(node)
        return node

    def close(self):
        self._cluster.shutdown()
        # A client that is left over can abort this process as it exits.
        self._cluster.global_state.disconnect()
        for node in self._ever:
            node._gcs_client = None

    def state(self):
        """What Ray tells an autoscaler."""
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        return get_cluster_resource_state(self.head.get_gcs_client())

    def demand(self, kind="GPU"):
        """How much is asked for and not had."""
        return sum(r.count * r.request.resources_bundle.get(kind, 0) for r in self.state().pending_resource_requests)

    def free(self, kind="GPU"):
        return sum(node.available_resources.get(kind, 0) for node in self.state().node_states)

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def kill_added(self):
        """Waits until Ray knows, which takes it 15 s if nobody tells it."""
        for node in list(self._cluster.worker_nodes):
            self.head.get_gcs_client().drain_nodes([bytes.fromhex(node.node_id)])
            while self.is_alive(node):
                time.sleep(0.05)
            self.kill(node)

    def is_alive(self, node):
        from ray.core.generated.autoscaler_pb2 import NodeStatus

        return any(n.node_id.hex() == node.node_id and n.status != NodeStatus.DEAD for n in self.state().node_states)

    def kill_all(self):
        for node in self._cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False, allow_graceful=False)

    def drain(self, node):
        accepted, reason = self._cluster.head_node.get_gcs_client().drain_node(node.node_id, 2, "a spot notice", 0)
        assert accepted, reason

    @staticmethod
    def processes(node):
        import psutil

        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]


def require_job_server():
    """Skips a test where Ray is installed without its dashboard, which serves jobs and metrics."""
    import pytest

    pytest.importorskip("ray.dashboard.optional_deps", exc_type=ImportError)


@contextlib.contextmanager
def cluster(job_server=False):
    folder = tempfile.mkdtemp(prefix="tw-", dir="/tmp")
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    private = {"HOME": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    private |= {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token"}
    private["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # Jobs run `python`.
    private["RAY_metrics_report_interval_ms"] = "1000"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(mock.patch.dict(os.environ, QUIET_ENVIRONMENT | private))
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        from ray._private.authentication_test_utils import reset_auth_token_state
        from ray.cluster_utils import Cluster

        reset_auth_token_state()  # Ray keeps the first token that a process sees.
        stack.callback(reset_auth_token_state)
        head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": job_server}
        if job_server:
            head |= {"num_gpus": 0, "dashboard_port": reserved_port(), "dashboard_agent_listen_port": 0}
        yield stack.enter_context(contextlib.closing(Nodes(Cluster(initialize_head=True, head_node_args=head))))
