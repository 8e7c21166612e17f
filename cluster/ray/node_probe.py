"""Runs a function on every node of a cluster, however busy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilewright.cluster.ray import shared_connection

T = TypeVar("T")
_TIMEOUT_SECONDS = 150.0


@dataclass(frozen=True)
class NodeAnswer(Generic[T]):
    """One node of a cluster, and the outcome of running a function on it."""

    name: str
    cpus: int
    gpus: int
    answer: T | None  # What the function returned there.
    problem: str | None  # Why there is no answer.


def on_every_node(address: str, function: Callable[[int], T]) -> list[NodeAnswer[T]]:
    """Runs `function` on each live node, and gives it the number of GPUs that Ray counts there."""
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
        results: list[NodeAnswer[T]] = []
        for node, (cpus, gpus), call in zip(nodes, sizes, calls, strict=True):
            name = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
            try:
                results.append(NodeAnswer(name, cpus, gpus, answer=ray.get(call, timeout=1), problem=None))
            except ray.exceptions.RayError as error:
                last_line = str(error).strip().splitlines()[-1]
                results.append(NodeAnswer(name, cpus, gpus, answer=None, problem=last_line))
        return results
