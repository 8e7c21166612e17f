"""Hosts on one machine, each with its own name, network and processes. They reach each other, and nothing else."""

import contextlib
import ctypes
import secrets
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")
SWITCH_ADDRESS = "10.77.0.254"


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


class Host:
    """A network namespace that runs one command at a time, as the first process of a new PID namespace."""

    def __init__(self, switch: str, number: int) -> None:
        self.name = f"host{number}"
        self._switch = switch
        self.namespace = f"{switch}-{number}"
        self.process: subprocess.Popen[bytes] | None = None
        _ip(f"netns add {self.namespace}")
        _ip(f"-n {switch} link add name {self.name} type veth peer name eth0 netns {self.namespace}")
        _ip(f"-n {switch} link set {self.name} master eth0 up")
        _ip(f"-n {self.namespace} address add 10.77.0.{number}/24 dev eth0")
        _ip(f"-n {self.namespace} link set eth0 up")
        _ip(f"-n {self.namespace} link set lo up")

    def start(self, command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
        """Runs a command in a folder, where its log goes."""
        isolated = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        # The shell stays as the first process, since the kernel gives that one no signal which it does not handle.
        named = ["sh", "-c", f'hostname {self.name}; "$@"; exit', "sh"]
        with open(folder / f"{self.name}.log", "ab") as log:
            self.process = subprocess.Popen(
                [*isolated, *named, *command], cwd=folder, env=environment, stdout=log, stderr=log
            )

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def _processes(self) -> list[psutil.Process]:
        """The shell, the command, and all that it has started."""
        assert self.process
        return list(psutil.Process(self.process.pid).children(recursive=True))

    def tell_to_stop(self) -> None:
        """Sends the command SIGTERM."""
        self._processes()[1].terminate()

    def signal_all(self, number: signal.Signals) -> None:
        """Freezes or thaws the whole host."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        """Ends every process at once, as a power cut would."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def plug(self, connected: bool) -> None:
        _ip(f"-n {self._switch} link set {self.name} {'up' if connected else 'down'}")


class Network:
    """Hosts on one switch."""

    def __init__(self, switch: str, hosts: list[Host]) -> None:
        self._switch = switch
        self.hosts = hosts

    def on_switch(self, start_server: Callable[[], T]) -> T:
        """Calls a function on a thread in the switch's namespace, so that it can listen at SWITCH_ADDRESS."""

        def inside() -> T:
            with open(f"/run/netns/{self._switch}") as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                    raise OSError("cannot enter the switch's namespace")
            return start_server()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()


@contextlib.contextmanager
def network(count: int) -> Iterator[Network]:
    """Makes so many hosts, and removes them afterwards. It needs root."""
    switch = f"tw{secrets.token_hex(3)}"
    with contextlib.ExitStack() as stack:
        _ip(f"netns add {switch}")
        stack.callback(_ip, f"netns delete {switch}")
        _ip(f"-n {switch} link add eth0 type bridge")
        _ip(f"-n {switch} address add {SWITCH_ADDRESS}/24 dev eth0")
        _ip(f"-n {switch} link set eth0 up")
        _ip(f"-n {switch} link set lo up")
        hosts = []
        for number in range(1, count + 1):
            hosts.append(host := Host(switch, number))
            stack.callback(_ip, f"netns delete {host.namespace}")
            stack.callback(host.kill)
        yield Network(switch, hosts)
