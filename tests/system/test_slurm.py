"""The shipped script on a real Slurm. Its jobs share two nodes, at the same time."""

import re
import time

import pytest
from support import assert_same, chunk_files, cli, lines, noise, read, recorded, wait_until, write
from support import slurm as private

import tilewright as tw

pytestmark = pytest.mark.system

TASKS = """
import atexit, os, signal, subprocess, sys, time
import psutil, ray
import tilewright as tw

@tw.task(halo=1, mode="reflect")
def smooth(tile, context, *, folder: str):
    if "SLURM_JOB_ID" in os.environ:
        (node,) = (node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        names = "SLURM_RESTART_COUNT", "SLURMD_NODENAME", "RAY_AUTH_TOKEN", "HOME"
        with open(f"{folder}/calls", "a") as calls:
            print(context.origin[0], *(os.environ.get(name, 0) for name in names), node["Resources"]["GPU"], file=calls)
        time.sleep(0.3 * os.path.exists(f"{folder}/dawdle"))
    return tw.backend(tile)[1].median_filter(tile, 3)

@tw.task(halo=0)
def trouble(tile, context, *, kind: str, output: str):
    if kind == "raises":
        raise ValueError("a real failure")
    if context.origin[0] == (0 if kind == "stalls" else 3):
        if kind == "paused":
            subprocess.Popen(["tilewright", "pause", output])
        elif kind == "stranded":
            next(each for each in psutil.Process().parents() if each.name() == "raylet").kill()
        else:
            subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
        if kind == "capped":  # It also dies as it exits, which must not hide that it was suspended.
            atexit.register(lambda: (sys.stdout.flush(), os.kill(os.getpid(), signal.SIGKILL)))
    time.sleep(100 if kind == "stalls" else 0.3)
    return tile
"""

# Ray takes ten seconds of CPU to start, so the endings in which it has no part do without it.
# This head fails at its first try, and whenever another process could take the port that it was given.
IDLE_RAY = """#!/bin/sh
case "$*" in *--head*)
  mkdir "$HOME/tried" && exit 1
  port=$(echo "$*" | grep -oP 'client-server-port=\\K\\d+') || exit 1
  python3 -c "import socket; socket.socket().bind(('', $port))" && exit 1
  echo unused > "$HOME/ray_current_cluster"
  if [ "$DOOMED" ]; then
    sleep 600 &
    sleep 0.2
    echo "A daemon has died."
    exit 1
  fi
esac
exec sleep 600
"""

# Each kind of trouble, the script's exit status, and its reason.
ENDINGS = {
    "raises": (1, "ValueError: a real failure"),
    "stalls": (75, "Not requeued: this attempt finished no chunk"),
    "paused": (75, "Not requeued: the run was paused"),
    "capped": (75, "which is TILEWRIGHT_MAX_REQUEUES"),
    "stranded": (1, "Not requeued: Ray's head, or every node, ended"),
}


@pytest.fixture(scope="module")
def slurm():
    if lacking := private.missing():
        pytest.skip(f"needs {lacking}")
    with private.cluster() as cluster:
        (cluster.folder / "steps.py").write_text(TASKS)
        yield cluster


@pytest.fixture(scope="module")
def troubled(slurm):
    """A job for each kind of trouble. They queue for the GPUs that the long job leaves."""
    write(source := slurm.folder / "in.zarr", noise(1000), 1)
    (stand_ins := slurm.folder / "bin").mkdir()
    (stand_ins / "ray").write_text(IDLE_RAY)
    (stand_ins / "ray").chmod(0o755)
    jobs = {}
    for kind in (*ENDINGS, "beheaded"):
        output, settings = slurm.folder / f"{kind}.zarr", {"TILEWRIGHT_MAX_REQUEUES": "0" if kind == "capped" else "9"}
        words = [source, output, "steps.py:trouble", f"kind={kind}", f"output={output}", "--tile", "1", "--grace", "2"]
        words += ["--device", "cpu", "--no-check"]
        if kind != "stranded":
            words += ["--inline", "--address="]
            settings |= {"PATH": f"{stand_ins}:{slurm.environment['PATH']}", "DOOMED": "yes" * (kind == "beheaded")}
        jobs[kind] = slurm.submit(["--nodes=1"], *words, **settings)
    return jobs


def reach(slurm, job, **wanted):
    """Waits until each field of a job matches its pattern. One that ends otherwise shows its log."""

    def reached():
        time.sleep(0.3)
        fields = slurm.show(job)
        if all(re.fullmatch(pattern, fields[name]) for name, pattern in wanted.items()):
            return fields
        assert fields["JobState"] not in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"), slurm.log(job)

    return wait_until(reached, 200)


@pytest.mark.timeout(600)
def test_a_job_outlives_its_time_limit_and_a_requeue(slurm, request, source, output, tmp_path):
    clean = tmp_path / "clean.zarr"
    write(source, noise((2400, 4, 4)), 4)
    (tmp_path / "dawdle").touch()
    words = f"{slurm.folder}/steps.py:smooth", f"folder={tmp_path}", "--tile", "4", "--device", "cpu", "--no-check"
    job = slurm.submit(["--gpus-per-node=2"], source, output, *words)

    def calls(attempt):
        return [call for call in map(str.split, lines(tmp_path / "calls")) if call[1] == str(attempt)]

    def work_on_both_nodes(attempt):
        before = recorded(output)
        wait_until(lambda: reach(slurm, job, JobState="RUNNING") and {c[2] for c in calls(attempt)} == {"n1", "n2"})
        wait_until(lambda: recorded(output) > before)

    # Slurm's own warning comes at its next look at the clock, within 30 s.
    work_on_both_nodes(0)
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    request.getfixturevalue("troubled")
    reach(slurm, job, Restarts="1", JobState="PENDING|RUNNING")
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert "Suspended by SIGUSR1" in slurm.log(job)
    assert tw.status(output).state == "suspended"

    # As preemption does.
    work_on_both_nodes(1)
    slurm.call("scontrol", "requeue", job)
    reach(slurm, job, Restarts="2", JobState="PENDING|RUNNING")
    assert "Suspended by SIGTERM" in slurm.log(job)
    assert tw.status(output).state == "suspended"

    (tmp_path / "dawdle").unlink()
    assert cli("run", source, clean, *words, "--inline").returncode == 0
    assert reach(slurm, job, JobState="COMPLETED")["Restarts"] == "2"
    assert "--device gpu" in tw.status(output).outputs[0].command  # The script's choice, which ours replaced.
    assert tw.verify(output).state == "complete"
    assert_same(read(output), read(clean))
    ours, theirs = ({key: data for key, (data, _) in chunk_files(each).items()} for each in (output, clean))
    assert ours == theirs

    assert len({call[0] for call in calls(0)}) == len(calls(0))
    assert not {call[0] for call in calls(0)} & {call[0] for call in calls(1) + calls(2)}  # The warning lost no tile.
    every = calls(0) + calls(1) + calls(2)
    assert len({call[3] for call in every}) == 3  # A token for each attempt.
    assert not any(call[3] in slurm.log(job) for call in every)
    assert {(call[4], call[5]) for call in every} == {(str(slurm.home), "2.0")}


@pytest.mark.parametrize("kind", ENDINGS)
def test_a_job_that_requeueing_would_not_help_ends(slurm, troubled, kind):
    fields, (status, reason) = reach(slurm, troubled[kind], JobState="FAILED"), ENDINGS[kind]
    assert (fields["ExitCode"], fields["Restarts"]) == (f"{status}:0", "0")
    assert reason in slurm.log(troubled[kind])
    assert tw.status(slurm.folder / f"{kind}.zarr").state == ("failed" if kind == "raises" else "suspended")


def test_a_head_that_ends_as_the_run_starts_is_quoted(slurm, troubled):
    assert reach(slurm, troubled["beheaded"], JobState="FAILED")["ExitCode"] == "1:0"
    assert re.search("Ray's head ended: .*A daemon has died.*Not requeued", slurm.log(troubled["beheaded"]), re.S)


def test_jobs_leave_nothing_behind_and_contact_nothing(slurm, troubled):
    wait_until(lambda: time.sleep(0.3) or not slurm.call("squeue", "--noheader"))
    wait_until(lambda: not slurm.processes(), 10)
    assert list(slurm.home.iterdir()) == list(slurm.scratch.iterdir()) == []
    calls = slurm.connections()
    assert len(calls) > 100
    # Ray finds its own address by connecting a UDP socket to a name server's, which sends nothing.
    allowed = r'"(::ffff:)?(127\.0\.0\.1|10\.77\.0\.\d+)"|"::1"|<UDP.*htons\(53\).*"(8\.8\.8\.8|2001:4860:4860::8888)"'
    assert [call for call in calls if not re.search(allowed, call)] == []
