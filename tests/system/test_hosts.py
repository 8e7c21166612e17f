"""Three hosts, each a network namespace with a Ray node, finish a job on an S3 server.

A fourth namespace has the switch, Ray's head, the driver and the server. None has a route outside.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import COMMAND, assert_same, chunk_files, noise, read, run, wait_until, write
from support.servers import S3, Place

import tilewright as tw
from tilewright.cluster.ray.node import QUIET_ENVIRONMENT

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]

ADDRESSES = {"head": "10.77.0.1", "steady": "10.77.0.2", "flaky": "10.77.0.3", "late": "10.77.0.4"}
HEAD = f"{ADDRESSES['head']}:6379"
STEPS = """
import os, time
import tilewright as tw

@tw.task(halo=0)
def dawdle(tile, *, folder: str):
    time.sleep(0 if os.path.exists(f"{folder}/hurry") else 1)
    return tile
"""


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, stack):
        self._stack, self._prefix = stack, f"tw{secrets.token_hex(3)}-"
        self.folder = Path(tempfile.mkdtemp(prefix="tw-", dir="/tmp"))  # Ray's socket paths must be short.
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_"))}
        private = {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.environment = {**inherited, **QUIET_ENVIRONMENT, **private, "RAY_memory_monitor_refresh_ms": "0"}
        # Ray does not give up on a node, so the worker that was cut off comes back alive, with tiles in hand.
        self.environment |= {
            "RAY_health_check_failure_threshold": "1000",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            "RAY_raylet_start_wait_time_s": "90",
        }
        head = self._prefix + "head"
        for host, address in ADDRESSES.items():
            ip(f"netns add {(space := self._prefix + host)}")
            stack.callback(self._remove, space)
            if host == "head":
                ip(f"-n {head} link add eth0 type bridge")
            else:
                ip(f"-n {head} link add name to-{host} type veth peer name eth0 netns {space}")
                ip(f"-n {head} link set to-{host} master eth0 up")
            ip(f"-n {space} address add {address}/24 dev eth0")
            ip(f"-n {space} link set eth0 up")
            ip(f"-n {space} link set lo up")

    @staticmethod
    def _remove(space):
        while pids := set(ip(f"netns pids {space}").split()) - {str(os.getpid())}:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        ip(f"netns delete {space}")

    def plug(self, host, state):
        ip(f"-n {self._prefix}head link set to-{host} {state}")

    def start(self, host, name, *command):
        with open(self.folder / f"{name}.out", "w") as out, open(self.folder / f"{name}.err", "w") as err:
            words = ["ip", "netns", "exec", self._prefix + host, *map(str, command)]
            process = subprocess.Popen(words, env=self.environment, cwd=self.folder, stdout=out, stderr=err)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def start_ray(self, host):
        role = "--head --port=6379 --include-dashboard=false" if host == "head" else f"--address={HEAD}"
        sizes = f"--num-cpus={int(host != 'head')} --num-gpus=0 --object-store-memory=100000000"
        words = f"start --block --node-ip-address={ADDRESSES[host]} {role} {sizes}"
        for _ in range(3):  # On a busy machine Ray may give up on its own daemons.
            process = self.start(host, host, sys.executable, "-u", "-m", "ray.scripts.scripts", *words.split())
            # The hosts share a disk, and two that start at once would pick the same names for their sockets.
            wait_until(lambda: "Ray runtime started" in self.said(host) or process.poll() is not None)  # noqa: B023
            if process.poll() is None:
                return
        pytest.fail(self.said(host))

    def said(self, name):
        return "".join((self.folder / f"{name}.{stream}").read_text() for stream in ("out", "err"))

    def serve_s3(self):
        """From a thread of this process, so that the test sees each request."""

        def inside():
            with open(f"/run/netns/{self._prefix}head") as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0
            return S3(ADDRESSES["head"])

        with ThreadPoolExecutor(1) as thread:
            server = self._stack.enter_context(contextlib.closing(thread.submit(inside).result()))
        self.environment |= server.environment
        return server


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        try:
            made = Network(stack)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr}")
        yield made


@pytest.fixture
def bucket(monkeypatch):
    """moto's buckets belong to the process, so this server on loopback shows the same ones."""
    with contextlib.closing(S3()) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server.bucket()


def test_three_hosts_finish_a_job_while_one_is_cut_off_and_another_joins_late(network, bucket, source, fresh):
    network.start_ray("head")
    s3 = network.serve_s3()
    write(source, noise((256, 384)), 16)
    there, output = Place(f"{bucket}/in.zarr").upload(source), Place(f"{bucket}/out.zarr")
    run(source, clean := fresh(), tw.ops.gaussian(sigma=2), device="cpu")
    (network.folder / "steps.py").write_text(STEPS)
    network.start_ray("steady")
    network.start_ray("flaky")
    steps = "gaussian", "sigma=2", "steps.py:dawdle", f"folder={network.folder}"
    options = f"--address={HEAD}", "--device=cpu", "--tile=16", "--json"
    driver = network.start("head", "driver", *COMMAND, "run", there, output, *steps, *options)

    def writers(host):
        """The workers on a host that have sent a ledger batch."""
        batches = (r.path for r in s3.log[:] if r.method == "PUT" and r.remote_addr == ADDRESSES[host])
        return {path.rpartition("/")[2].partition(".")[0] for path in batches if "/ledger/" in path}

    def await_(condition):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: driver.poll() is not None or condition())
        assert condition(), network.said("driver")

    await_(lambda: writers("steady") and writers("flaky"))
    network.start_ray("late")
    await_(lambda: writers("late"))  # Before the cut, or Ray might try to start that worker on the wrong side of it.
    network.plug("flaky", "down")
    await_(lambda: "Lost worker" in network.said("driver"))
    before = writers("flaky")
    network.plug("flaky", "up")
    await_(lambda: writers("flaky") - before)
    (network.folder / "hurry").touch()

    assert driver.wait(100) == 0, network.said("driver")
    result = json.loads((network.folder / "driver.out").read_text())
    assert (result["state"], result["objects"]["computed"], len(result["devices"])) == ("complete", 384, 3)
    assert tw.verify(output).state == "complete"
    copy = output.download(fresh())
    assert_same(read(copy), read(clean))
    stored, expected = ({key: data for key, (data, _) in chunk_files(each).items()} for each in (copy, clean))
    assert stored == expected
