"""`submit`, `jobs`, `logs`, `cancel` and `doctor` against Ray's real job server, which wants a token."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from support import (
    assert_same,
    cli_json,
    clouds,
    lines,
    nodes,
    noise,
    read,
    recorded,
    run,
    snapshot,
    started,
    wait_until,
    write,
)
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright.cluster.submit import job_server, submission
from tilewright.cluster.submit.absolute_paths import absolute_location
from tilewright.core.redaction import redact_word

pytestmark = pytest.mark.ray

STEPS = """
import os, time
from pathlib import Path
import numpy as np
import tilewright as tw
from lab_helpers import shift

@tw.task(halo=0)
def brighten(tile, mask, *, table: Path, gate: str, password: str, by: Path = Path("by.npy")):
    if os.path.exists(gate):
        with open(gate, "a") as file:
            print(table, file=file)
        time.sleep(float(open(gate).readline()))
    return shift(np.load(table)[tile], np.load(by)) * mask
"""
NOTEBOOK = """
import sys, tilewright as tw

GAIN = 3

@tw.task(halo=0, dtype="int64")
def amplify(tile):
    return GAIN * tile.astype("int64")

result = tw.submit("in.zarr", "out.zarr", amplify, tw.ops.copy, server=sys.argv[1], wait=True, workers=1)

assert (result.state, result.objects.computed) == ("complete", 4)

assert tw.run("in.zarr", "out.zarr", amplify, tw.ops.copy, inline=True).objects.reused == 4
"""


@pytest.fixture(scope="module")
def cluster():
    nodes.require_job_server()
    with nodes.cluster(job_server=True) as running:
        running.add()
        yield running


@pytest.fixture(autouse=True)
def laptop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(job_server.SERVER_VARIABLE, raising=False)


def states(cluster):
    listed = invoke_json("jobs", "--server", cluster.server)["jobs"]
    return {job["submission"]: job["state"] for job in listed}


def fetch(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read().decode()


def metrics(cluster, output):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{cluster.head.metrics_export_port}/metrics"))
    return {
        " ".join([sample.name.removeprefix("ray_tilewright_"), sample.labels.get("phase", "")]).strip(): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("output") == str(output)
    }


def test_a_job_outlives_its_sender_is_cancelled_and_is_the_same_job_as_under_run(cluster, source, output, tmp_path):
    write(source, data := noise(40, "u1"), 1)
    write("mask.zarr", mask := data > 30, 8)
    (desk := tmp_path / "desk").mkdir()
    (desk / "lab_steps.py").write_text(STEPS)
    (desk / "lab_helpers.py").write_text("def shift(x, by):\n    return x + by\n")
    np.save(desk / "table.npy", table := np.arange(256, dtype="u1")[::-1])
    np.save(desk / "by.npy", np.uint8(3))
    (gate := tmp_path / "gate").write_text("0.4\n")
    job = "../in.zarr", "../out.zarr", "lab_steps.py:brighten", "table=table.npy", f"gate={gate}", "password=hunter2"
    job += "--input", "mask=../mask.zarr", "--tile", "1", "--grace", "30"
    server = "--server", cluster.server

    submitted = cli_json("submit", *job, *server, cwd=desk)
    name = submitted["submission"]
    assert (submitted["state"], tw.status(output).state, states(cluster)[name]) == ("submitted", "running", "running")
    desk.rename(tmp_path / "closed")  # The worker has not started yet.

    def after_two_chunks():
        time.sleep(1)  # The agent of Ray 2.55 can deadlock if it is scraped just as it registers a metric.
        seen = metrics(cluster, output)  # Ray 2.55 serves each report of a gauge only once.
        return seen.get("computed_objects_total", 0) >= 2 and seen.get("done_objects", 0) >= 2 and seen

    seen = wait_until(after_two_chunks)
    assert (seen["objects"], seen["workers"], seen["failed_objects"]) == (40, 1, 0)
    assert seen["source_bytes_total"] == seen["computed_objects_total"]
    assert 2 <= seen["done_objects"] <= recorded(output)
    assert 0 < seen["source_bytes_per_second"] < 3
    assert min(seen["read_bytes_total"], seen["written_bytes_total"], seen["busy_seconds_total compute"]) > 0

    (tmp_path / "next").write_text("5\n")  # Longer than Ray waits by default, between its SIGTERM and its SIGKILL.
    (tmp_path / "next").replace(gate)
    copy = wait_until(lambda: lines(gate)[1:])[0]
    assert os.path.exists(copy)
    assert invoke("cancel", name, *server).stdout == f"{name}: suspended\n"
    assert tw.status(output).state == "suspended"
    wait_until(lambda: not os.path.exists(copy), 30)
    assert "tilewright submit" in tw.status(output).outputs[0].command
    log = invoke("logs", name, *server).stdout
    assert "brighten: 0/40 chunks" in log
    assert "Suspended by SIGTERM" in log
    invoke("logs", name, "--follow", *server, status=75)
    for shown in (fetch(f"{cluster.server}/api/jobs/"), fetch(f"{cluster.server}/api/jobs/{name}/logs")):
        assert os.environ["RAY_AUTH_TOKEN"] not in shown
        assert "hunter2" not in shown

    gate.unlink()
    before = recorded(output)
    counts = cli_json("run", *job, "--inline", "--device", "cpu", cwd=tmp_path / "closed")["objects"]
    assert (counts["reused"], counts["computed"]) == (before, 40 - before)
    assert 2 <= before < 40
    assert_same(read(output), (table[data] + 3) * mask)


def test_a_task_from_a_notebook_is_submitted_and_awaited(cluster, source, output, tmp_path):
    pytest.importorskip("IPython")
    write(source, data := noise(8), 2)
    shell = "from IPython import InteractiveShell as S; s = S.instance()\n"
    cells = "".join(f"s.run_cell({cell!r}).raise_error()\n" for cell in NOTEBOOK.split("\n\n"))
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", shell + cells, cluster.server], env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert b"Complete: 4 of 4 chunks done" in done.stderr
    assert_same(read(output), 3 * data.astype("i8"))
    assert states(cluster).popitem()[1] == "complete"


def test_submit_resumes_a_run_and_raises_as_it_would(cluster, source, output):
    @tw.task(halo=0)
    def choosy(tile, context):
        if context.origin == (3,):
            raise ValueError("no light")
        return tile

    write(source, noise(4), 1)
    with pytest.raises(tw.FailedError):
        run(source, output, choosy, tile=1)
    (output / "c/0").unlink()
    with pytest.raises(tw.FailedError, match=r"Tile \[3:4\]: ValueError: no light") as caught:
        tw.submit(source, output, choosy, tile=1, server=cluster.server, wait=True)
    result = caught.value.result
    assert (result.objects.reused, result.objects.computed, result.objects.failed) == (2, 1, 1)
    assert 'raise ValueError("no light")' in result.outputs[0].failures[0].traceback
    assert states(cluster)[result.submission] == "failed"


def test_a_model_travels_and_makes_the_same_job(cluster, source, output):
    model = pytest.importorskip("torch").nn.Conv2d(1, 2, 3, padding=1)
    write(source, noise((8, 8)), 4)
    steps = tw.ops.infer(model, window=4, activation="argmax"), tw.ops.label
    assert tw.submit(source, output, *steps, pyramid=1, server=cluster.server, wait=True, workers=1).state == "complete"
    assert run(source, output, *steps, pyramid=1).objects.computed == 0


def test_the_clusters_refusal_comes_back_without_wait_and_a_plan_is_not_called_complete(cluster, source, monkeypatch):
    monkeypatch.setenv(job_server.SERVER_VARIABLE, cluster.server)
    write(source, noise(4), 1)
    refused = invoke_json("submit", "im.zarr", "out.zarr", "copy", status=2)
    assert "does not exist. Did you mean 'in.zarr'?" in refused["error"]
    assert "4 of 4 chunks" in invoke("submit", "in.zarr", "out.zarr", "copy", "--dry-run").stdout
    assert [line.split()[1] for line in invoke("jobs").stdout.splitlines()[-2:]] == ["refused", "planned"]


def test_ctrl_c_ends_the_waiting_and_a_killed_driver_is_never_called_complete(cluster, source, output):
    import psutil

    write(source, noise(4), 1)
    words = "submit", source, output, "copy", "--device", "gpu", "--server", cluster.server, "--wait"
    with started(*words) as process:
        name = process.stderr.readline().split()[1].rstrip(".")
        assert "copy: 0/4 chunks" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "The job goes on. To suspend it: tilewright cancel" in process.communicate()[1]
    assert (process.returncode, states(cluster)[name]) == (75, "running")
    driver = int(json.loads(fetch(f"{cluster.server}/api/jobs/{name}"))["driver_info"]["pid"])
    assert psutil.Process(driver) in cluster.processes(cluster.head)
    os.kill(driver, signal.SIGKILL)
    assert "ended without a result" in invoke("logs", name, "--follow", "--server", cluster.server, status=1).stderr
    assert states(cluster)[name] == "interrupted"


def test_another_version_of_tilewright_or_python_is_refused(cluster, source, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(submission, "installed_version", lambda: "0.0.1")
        said = invoke("submit", source, output, "copy", "--server", cluster.server, status=2).stderr
        assert "but this machine has 0.0.1. Install the same version on both." in said
    monkeypatch.setattr(submission, "sys", type("sys", (), {"version_info": (3, 99)}))
    with pytest.raises(tw.RefusedError, match=r"this machine runs 3\.99.*Submit from Python 3\.\d\d\."):
        tw.submit(source, output, tw.task(halo=0)(lambda tile: tile), server=cluster.server)


@pytest.mark.parametrize("words", ["submit in.zarr out.zarr copy", "jobs", "logs tw-1", "cancel tw-1", "doctor"])
def test_a_bad_token_or_address_gets_its_remedy(words, cluster, closed_address, tmp_path, monkeypatch):
    def said(server):
        output = invoke(*words.split(), "--server", server, status=1 if words == "doctor" else 2).output
        assert output.count("\n") == (3 if words == "doctor" else 1)
        assert "hunter2" not in output
        return output

    assert "Check that the cluster is up" in said(closed_address)
    assert "The token goes in RAY_AUTH_TOKEN" in said(cluster.server.replace("//", "//me:hunter2@"))
    with clouds.cloud() as other:
        assert "answered 400" in said(other.url)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2")
    assert "does not accept the token in RAY_AUTH_TOKEN" in said(cluster.server)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2\nhunter2")
    assert "Copy it again" in said(cluster.server)
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "wants a token" in said(cluster.server)


def test_the_token_may_be_in_a_file_and_a_job_must_exist(cluster, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(os.environ["RAY_AUTH_TOKEN"] + "\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    for name in ("tw-0", "../version"):
        assert f"no Tilewright job '{name}'" in invoke("cancel", name, "--server", cluster.server, status=2).stderr


def test_what_cannot_be_sent_is_refused_here(cluster, tmp_path, monkeypatch):
    before = states(cluster)
    for options, message in (({"worker": 2}, "Did you mean 'workers'"), ({"inline": True}, "Leave out inline")):
        with pytest.raises(tw.RefusedError, match=message):
            tw.submit("in.zarr", "out.zarr", tw.ops.copy, server=cluster.server, **options)
    monkeypatch.setattr(job_server, "MAX_PACKAGE_BYTES", 50_000)
    with pytest.raises(tw.RefusedError, match="Put large files where every node sees them"):
        tw.submit("in.zarr", "out.zarr", tw.ops.convolve(weights=noise(10_000, "f8")), server=cluster.server)
    assert states(cluster).keys() == before.keys()


def test_a_submitted_job_needs_the_same_consents_and_keeps_its_secrets(cluster, source, output, tmp_path):
    (tmp_path / "gain.cfg").write_text("2")
    (tmp_path / "steps.py").write_text(
        "import tilewright as tw\n@tw.task(halo=0)\ndef scale(tile, config: str, pin: tw.Secret):\n"
        "    print('pin', pin)\n    return tile * int(open(config).read())"
    )
    write(source, np.arange(1, 5, dtype="u1"), 1)
    step = "steps.py:scale", f"config={tmp_path}/gain.cfg", "pin=pin-4711"
    words = "submit", source, output, *step, "--server", cluster.server, "--wait", "--workers", 1
    name = cli_json(*words)["submission"]
    log = invoke("logs", name, "--server", cluster.server).stdout
    assert "pin ***" in log
    assert "pin-4711" not in log + str(snapshot(output))
    (tmp_path / "gain.cfg").write_text("3")
    (source / "c/0").unlink()
    assert "gain.cfg changed" in invoke_json(*words, status=2)["error"]
    done = invoke_json(*words, "--accept", "new-code", "--accept", "missing-source")
    assert (done["absent"], len(done["outputs"][0]["code_changes"])) == (1, 1)
    assert read(output).tolist() == [0, 4, 6, 8]


def test_urls_go_as_they_are_and_are_listed_without_their_secrets(tmp_path):
    urls = ["s3://b/a@2.zarr", "https://me:hunter2@host/a.zarr?sig=hunter2", "s3://key:hun/ter2@b/a", "s3:/b/a"]
    assert [absolute_location(url) for url in urls] == urls
    assert [redact_word(url) for url in urls[:3]] == ["s3://b/a@2.zarr", "https://***@host/a.zarr?***", "s3://***@b/a"]
    assert absolute_location("link/../a.zarr") == f"{tmp_path}/link/../a.zarr"


def test_doctor_checks_every_node_through_the_job_server(cluster, source, output):
    write(source, noise(4), 1)
    words = "doctor", "in.zarr", "absent.zarr", "--output", "out.zarr", "--server", cluster.server
    checks = invoke_json(*words, status=1)["checks"]
    each_node = [("software", "ok"), ("source", "ok"), ("source", "failed"), ("output", "ok")]
    assert [(c["check"], c["state"]) for c in checks] == [("server", "ok"), ("cluster", "warning"), *2 * each_node]
    assert checks[1]["detail"] == "Nodes: 2, CPUs: 1, GPUs: 0."
    assert len({check["where"] for check in checks[2:]}) == 2
    assert not output.exists()


def test_measure_and_stats_are_submitted_with_globs_and_are_the_same_jobs_as_here(cluster):
    labels, image = np.array([[1, 1, 0, 2]], "u1"), np.array([[2, 4, 9, 7]], "u2")
    for name, gain in {"a": 1, "b": 10}.items():
        write(f"labels/{name}.zarr", labels, 2)
        write(f"raw/{name}.zarr", gain * image, 2)
    words = "measure", "labels/*.zarr", "raw/{name}.zarr", "--to", "{name}.csv", "--workers", "1"
    name = invoke_json(*words, "--server", cluster.server)["submission"]
    wait_until(lambda: states(cluster)[name] == "complete")
    assert [[line.rpartition(",")[2] for line in lines(f"{n}.csv")[1:]] for n in "ab"] == [
        ["3.0", "7.0"],
        ["30.0", "70.0"],
    ]
    assert invoke_json(*words, "--inline")["objects"]["computed"] == 0

    result = tw.stats("raw/b.zarr", to="b.json", bins=2, server=cluster.server, wait=True, workers=1)
    assert (result.statistics[0]["mean"], result.statistics[0]["histogram"]["counts"]) == (55, [2, 2])
    listed = invoke_json("jobs", "--server", cluster.server)["jobs"]
    assert [job["steps"] for job in listed[-2:]] == ["measure", "stats"]
