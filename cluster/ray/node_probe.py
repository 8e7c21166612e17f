"""Runs a function on every node of a cluster, however busy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilewright.cluster.ray import shared_connection

T = TypeVar("T")
_TIMEOUT_SECONDS = 150.0


@dataclass(frozen=True)
class Node(Generic[T]):
    name: str
    cpus: int
    gpus: int
    answer: T | None
    problem: str | None  # Why there is no answer.


def on_every_node(address: str, function: Callable[[int], T]) -> list[Node[T]]:
    """`function` is given the number of GPUs that Ray counts on its node."""
    with shared_connection.connected(address):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerHostname"])
        sizes = [(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0))) for node in nodes]
        # A task that asks for no resource waits for no other job, and sees all of its node's GPUs.
        task: Any = ray.remote(num_cpus=0, max_retries=0)(lambda gpus: function(gpus))
        calls = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(gpus)
            for node, (_, gpus) in zip(nodes, sizes, strict=True)
        ]
        ray.wait(calls, num_returns=len(calls), timeout=_TIMEOUT_SECONDS)
        found: list[Node[T]] = []
        for node, size, call in zip(nodes, sizes, calls, strict=True):
            name = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
            try:
                found.append(Node(name, *size, ray.get(call, timeout=1), None))
            except ray.exceptions.RayError as error:
                found.append(Node(name, *size, None, str(error).strip().splitlines()[-1]))
        return found
