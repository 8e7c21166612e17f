"""`tilewright doctor`: checks this machine, or every node of a cluster."""

import contextlib
import functools
import os
import pickle
import platform
import time
from collections.abc import Sequence
from dataclasses import replace

from tilewright.cluster.doctor.checks import Finding, check_gpu, check_stores
from tilewright.cluster.ray.node_probe import on_every_node
from tilewright.cluster.submit.absolute_paths import absolute_location
from tilewright.cluster.submit.job_server import SERVER_VARIABLE, JobServer
from tilewright.cluster.submit.submission import ACTION_LABEL, Submission
from tilewright.core.errors import RefusedError, TilewrightError
from tilewright.core.version import installed_version

_WHOLE_CLUSTER = "the cluster"  # The `where` of a finding that is about no single node.
_JOB_TIMEOUT_SECONDS = 240.0


def run_checks(sources: Sequence[str], output: str | None, *, server: str | None, address: str | None) -> list[Finding]:
    """Checks the cluster at a Ray address or behind a job server, or else this machine."""
    if server and address:
        raise RefusedError("Give --server or --address, not both.")
    sources = [absolute_location(source) for source in sources]
    if output:
        output = absolute_location(output)
    if address:
        return check_cluster(address, sources, output)
    server = server or os.environ.get(SERVER_VARIABLE)
    if server:
        return _check_through_server(server, sources, output)
    return [*check_gpu(required=False), *check_stores(sources, output)]


def _check_through_server(server: str, sources: Sequence[str], output: str | None) -> list[Finding]:
    """Checks a job server and its cluster. A short job does the latter, since this machine may reach nothing else."""
    try:
        client = JobServer(server)
        detail = f"{client.url} runs Ray {client.ray_version()}, and lets you in."
    except TilewrightError as error:
        return [_finding_from_error("server", error)]
    server_finding = Finding("server", "ok", detail, where=_WHOLE_CLUSTER)
    try:
        return [server_finding, *_run_doctor_job(client, sources, output)]
    except TilewrightError as error:
        return [server_finding, _finding_from_error("cluster", error)]


def _run_doctor_job(client: JobServer, sources: Sequence[str], output: str | None) -> list[Finding]:
    """Submits a job that checks the cluster from its head, and waits for its findings."""
    job = Submission.create(client, pickle.dumps((sources, output), protocol=5), {ACTION_LABEL: "doctor"})
    deadline = time.monotonic() + _JOB_TIMEOUT_SECONDS
    job.follow(show=lambda line: None, until=lambda: time.monotonic() > deadline)
    if not job.ended:
        client.stop(job.name)
        raise RefusedError(f"A trial job did not end in {_JOB_TIMEOUT_SECONDS:g} s. Look at Ray's logs on the head.")
    if not job.messages:
        raise job.missing_result_error()
    with contextlib.suppress(TilewrightError):
        client.delete(job.name)
    if "result" in job.messages:  # The head refused the job, for the versions that it has.
        raise RefusedError(job.messages["result"]["error"])
    return [Finding(**fields) for fields in job.messages["findings"]]


def check_cluster(address: str, sources: Sequence[str], output: str | None) -> list[Finding]:
    """Checks every node of the cluster at a Ray address, from one of its nodes."""
    try:
        nodes = on_every_node(address, functools.partial(_check_node, installed_version(), sources, output))
    except TilewrightError as error:
        return [_finding_from_error("cluster", error)]
    cpus = sum(node.cpus for node in nodes)
    gpus = sum(node.gpus for node in nodes)
    remedy = None if gpus else "Add a node with a GPU, unless an autoscaler will. Until then jobs run on CPUs."
    detail = f"Nodes: {len(nodes)}, CPUs: {cpus}, GPUs: {gpus}."
    findings = [Finding("cluster", "ok" if gpus else "warning", detail, remedy, _WHOLE_CLUSTER)]
    for node in nodes:
        remedy = "Install the same Tilewright on this node, and look at Ray's logs there."
        on_node = node.answer or [Finding("software", "failed", f"The checks did not run: {node.problem}", remedy)]
        findings += [replace(finding, where=node.name) for finding in on_node]
    return findings


def _check_node(expected_version: str, sources: Sequence[str], output: str | None, gpus: int) -> list[Finding]:
    """Checks the node that it runs on: its Tilewright, its GPU's software if Ray gives it any GPUs, and the stores."""
    version = installed_version()
    detail = f"Tilewright {version} on Python {platform.python_version()}."
    if version == expected_version:
        findings = [Finding("software", "ok", detail)]
    else:
        remedy = f"Install Tilewright {expected_version}, as on the node that asked."
        findings = [Finding("software", "failed", detail, remedy)]
    if gpus:
        findings += check_gpu(required=True)
    return findings + check_stores(sources, output)


def _finding_from_error(check: str, error: Exception) -> Finding:
    """A failed check of the cluster. An error's first sentence says what is wrong, and the rest how to mend it."""
    detail, _, remedy = str(error).partition(". ")
    return Finding(check, "failed", f"{detail.rstrip('.')}.", remedy or None, _WHOLE_CLUSTER)


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    """The findings as a table, with a heading wherever the machine changes, and each remedy under its finding."""
    rows = []
    where = None
    for finding in findings:
        if finding.where != where:
            where = finding.where
            rows.append(f"On {where}")
        rows.append(f"  {finding.state:<8}{finding.check:<10}{finding.detail}")
        if finding.remedy:
            rows.append(f"{'':<20}{finding.remedy}")
    return rows
