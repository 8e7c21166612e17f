"""`tilewright doctor`: checks this machine, or every node of a cluster."""

import contextlib
import functools
import os
import pickle
import platform
import time
from collections.abc import Sequence
from dataclasses import replace

from tilewright.cluster.doctor import checks
from tilewright.cluster.doctor.checks import Finding
from tilewright.cluster.ray.node_probe import on_every_node
from tilewright.cluster.submit.absolute_paths import absolute
from tilewright.cluster.submit.job_server import SERVER_VARIABLE, JobServer
from tilewright.cluster.submit.submission import LABEL, Submission
from tilewright.core.errors import RefusedError, TilewrightError
from tilewright.core.version import installed_version

_CLUSTER = "the cluster"
_JOB_SECONDS = 240.0


def examine(sources: Sequence[str], output: str | None, *, server: str | None, address: str | None) -> list[Finding]:
    if server and address:
        raise RefusedError("Give --server or --address, not both.")
    sources, output = [absolute(source) for source in sources], output and absolute(output)
    if address:
        return cluster(address, sources, output)
    if server := server or os.environ.get(SERVER_VARIABLE):
        return _through(server, sources, output)
    return [*checks.gpus(required=False), *checks.stores(sources, output)]


def _failure(check: str, error: Exception) -> Finding:
    """An error's first sentence says what is wrong, and the rest how to mend it."""
    detail, _, remedy = str(error).partition(". ")
    return Finding(check, "failed", f"{detail.rstrip('.')}.", remedy or None, _CLUSTER)


def _through(server: str, sources: Sequence[str], output: str | None) -> list[Finding]:
    """A short job does the checking, since this machine may reach nothing but the job server."""
    found = []
    try:
        client = JobServer(server)
        detail = f"{client.url} runs Ray {client.ray_version()}, and lets you in."
        found.append(Finding("server", "ok", detail, where=_CLUSTER))
        job = Submission.start(client, pickle.dumps((sources, output), protocol=5), {LABEL: "doctor"})
        deadline = time.monotonic() + _JOB_SECONDS
        job.follow(lambda line: None, lambda: time.monotonic() > deadline)
        if not job.ended:
            client.stop(job.name)
            raise RefusedError(f"A trial job did not end in {_JOB_SECONDS:g} s. Look at Ray's logs on the head.")
        if not job.told:
            raise job.silent_end()
        with contextlib.suppress(TilewrightError):
            client.forget(job.name)
        if "result" in job.told:
            raise RefusedError(job.told["result"]["error"])
    except TilewrightError as error:
        return [*found, _failure("cluster" if found else "server", error)]
    return found + [Finding(**finding) for finding in job.told["findings"]]


def cluster(address: str, sources: Sequence[str], output: str | None) -> list[Finding]:
    try:
        nodes = on_every_node(address, functools.partial(_node, installed_version(), sources, output))
    except TilewrightError as error:
        return [_failure("cluster", error)]
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    remedy = None if gpus else "Add a node with a GPU, unless an autoscaler will. Until then jobs run on CPUs."
    detail = f"Nodes: {len(nodes)}, CPUs: {cpus}, GPUs: {gpus}."
    found = [Finding("cluster", "ok" if gpus else "warning", detail, remedy, _CLUSTER)]
    for node in nodes:
        remedy = "Install the same Tilewright on this node, and look at Ray's logs there."
        answer = node.answer or [Finding("software", "failed", f"The checks did not run: {node.problem}", remedy)]
        found += [replace(finding, where=node.name) for finding in answer]
    return found


def _node(version: str, sources: Sequence[str], output: str | None, gpus: int) -> list[Finding]:
    here = installed_version()
    remedy = None if here == version else f"Install Tilewright {version}, as on the node that asked."
    detail = f"Tilewright {here} on Python {platform.python_version()}."
    software = Finding("software", "failed" if remedy else "ok", detail, remedy)
    return [software, *(checks.gpus(required=True) if gpus else ()), *checks.stores(sources, output)]


def lines(findings: Sequence[Finding]) -> list[str]:
    shown, where = [], None
    for finding in findings:
        if finding.where != where:
            shown.append(f"On {(where := finding.where)}")
        shown.append(f"  {finding.state:<8}{finding.check:<10}{finding.detail}")
        shown += [f"{'':<20}{finding.remedy}"] * bool(finding.remedy)
    return shown
