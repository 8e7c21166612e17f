"""The shipped script and `submit --slurm` on a real Slurm. Their jobs share two nodes."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path

import psutil
import pytest
import scipy.ndimage
from support import assert_same, chunk_files, cli, lines, noise, read, recorded, wait_until, write
from support import slurm as private

import tilewright as tw
from tilewright.cluster.join.meeting_place import MeetingPlace

pytestmark = pytest.mark.system

TASKS = """
import os, subprocess, time
import psutil
import tilewright as tw

@tw.task(halo=1, mode="reflect")
def smooth(tile, context, *, folder: str):
    if "SLURM_JOB_ID" in os.environ:
        names = "SLURM_RESTART_COUNT", "SLURMD_NODENAME", "RAY_AUTH_TOKEN", "HOME", "SLURM_ARRAY_TASK_ID"
        with open(f"{folder}/calls", "a") as calls:
            print(context.origin[0], *(os.environ.get(name, 0) for name in names), file=calls)
        time.sleep(os.path.exists(f"{folder}/dawdle"))
    return tw.backend(tile)[1].median_filter(tile, 3)

@tw.task(halo=0)
def trouble(tile, context, *, kind: str, output: str):
    if kind == "raises":
        raise ValueError("a real failure")
    if kind != "waits" and context.origin[0] == (0 if kind == "stalls" else 3):
        if kind == "paused":
            subprocess.Popen(["tilewright", "pause", output])
        elif kind == "stranded":
            next(each for each in psutil.Process().parent().parent().children() if each.name() == "gcs_server").kill()
        else:
            subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True)
    time.sleep(100 if kind == "stalls" else 0.3)
    return tile
"""

# Each kind of trouble, the script's exit status, and its reason.
ENDINGS = {
    "raises": (1, "ValueError: a real failure"),
    "stalls": (75, "Not requeued: this attempt finished no chunk"),
    "paused": (75, "Not requeued: the run was paused"),
    "capped": (75, "it has reached TILEWRIGHT_MAX_REQUEUES"),
    "stranded": (1, "Ray's head has ended: its gcs_server exited"),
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
    jobs = {}
    for kind in ENDINGS:
        output, settings = slurm.folder / f"{kind}.zarr", {"TILEWRIGHT_MAX_REQUEUES": "0" if kind == "capped" else "9"}
        words = [source, output, "steps.py:trouble", f"kind={kind}", f"output={output}", "--tile", "1", "--grace", "2"]
        words += ["--device", "cpu", "--no-check"]
        jobs[kind] = slurm.submit(["--nodes=1", "--gpus-per-node=2"], *words, **settings)
    return jobs


def stored(path):
    return {key: data for key, (data, _) in chunk_files(path).items()}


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
    assert stored(output) == stored(clean)

    assert len({call[0] for call in calls(0)}) == len(calls(0))
    assert not {call[0] for call in calls(0)} & {call[0] for call in calls(1) + calls(2)}  # The warning lost no tile.
    every = calls(0) + calls(1) + calls(2)
    assert len({call[3] for call in every}) == 3  # A token for each attempt.
    assert not any(call[3] in slurm.log(job) for call in every)
    assert {call[4] for call in every} == {str(slurm.home)}


@pytest.mark.parametrize("kind", ENDINGS)
def test_a_job_that_requeueing_would_not_help_ends(slurm, troubled, kind):
    fields, (status, reason) = reach(slurm, troubled[kind], JobState="FAILED"), ENDINGS[kind]
    assert (fields["ExitCode"], fields["Restarts"]) == (f"{status}:0", "0")
    assert reason in slurm.log(troubled[kind])
    assert tw.status(slurm.folder / f"{kind}.zarr").state == ("failed" if kind == "raises" else "suspended")


class Submission:
    """A job of `submit --slurm`, whose copies each take a whole node's GPUs, so that two run at a time."""

    def __init__(self, slurm, copies, *words, sbatch=""):
        self.slurm = slurm
        self.words = "tilewright", "submit", *words, "--device=cpu", "--no-check", f"--slurm={copies}"
        self.words += (f"--sbatch=--gres=gpu:4 --mem=1G --time=60 {sbatch}",)

    def submit(self):
        done = self.slurm.run(*self.words)
        assert done.returncode == 0, done.stderr
        self.name, self.array = done.stdout.strip(), re.search(r"Slurm's job (\d+)", done.stderr)[1]
        return self

    def queue(self):
        """The state of each copy that is in the queue, by its job."""
        time.sleep(0.3)
        listed = self.slurm.call("squeue", "--noheader", "--array", f"--name={self.name}", "--format=%i %T")
        return dict(map(str.split, listed.splitlines()))

    def state(self):
        jobs = json.loads(self.slurm.call("tilewright", "jobs", "--json"))["jobs"]
        return next(job["state"] for job in jobs if job["submission"] == self.name)

    def log(self):
        return self.slurm.call("tilewright", "logs", self.name)


@pytest.mark.timeout(900)
def test_an_array_finishes_one_output_whatever_becomes_of_its_jobs(slurm, source, output, tmp_path):
    write(source, noise((2400, 4, 4)), 4)
    (tmp_path / "dawdle").touch()
    words = f"{slurm.folder}/steps.py:smooth", f"folder={tmp_path}", "--tile=4"
    submission = Submission(slurm, 5, source, output, *words, sbatch="--signal=B:USR1@600").submit()

    def two_at_work():
        """Waits until two copies have each computed, with one of them driving. Returns the driver's job first."""
        since = len(lines(tmp_path / "calls"))

        def found():
            calls = [line.split() for line in lines(tmp_path / "calls")[since:]]
            running = [job for job, state in submission.queue().items() if state == "RUNNING"]
            assert submission.queue(), submission.log()
            working = [job for job in running if sum(call[5] == job.partition("_")[2] for call in calls) >= 4]
            place.look()
            driver = place.holder.process.pid if place.holder and not place.holder.released else None
            drivers = [job for job in working if driver == inner_pid(slurm.copy_of(job))]
            return len(working) == 2 and drivers and sorted(working, key=lambda job: job not in drivers)

        return wait_until(found, 300)

    def inner_pid(process):
        return process and int(re.search(r"NSpid:.*?(\d+)\n", Path(f"/proc/{process.pid}/status").read_text())[1])

    def await_requeue(job, restarts):
        reach(slurm, job, Restarts=str(int(restarts) + 1), JobState="PENDING|RUNNING")

    place = MeetingPlace(output)
    driver, _ = two_at_work()
    assert submission.state() == "running"
    again = slurm.run(*submission.words)
    assert (again.returncode, f"{submission.name} is queued for" in again.stderr) == (75, True)

    # The driver is preempted from another partition, and a copy that has waited starts late.
    fields = slurm.show(driver)
    slurm.call("sbatch", "--partition=urgent", "--exclusive", "--mem=1G", f"-w{fields['NodeList']}", "--wrap=true")
    await_requeue(driver, fields["Restarts"])

    # The other copy nears its time limit. Slurm's warning comes at its next look at the clock, within 30 s.
    _, other = two_at_work()
    restarts = slurm.show(other)["Restarts"]
    slurm.call("scontrol", "update", f"JobId={other}", "TimeLimit=10")
    await_requeue(other, restarts)
    slurm.call("scontrol", "update", f"JobId={other}", "TimeLimit=60")

    # The driver's process is killed, as for lack of memory. Then the next driver's whole job is.
    driver, _ = two_at_work()
    restarts = slurm.show(driver)["Restarts"]
    slurm.copy_of(driver).kill()
    await_requeue(driver, restarts)
    driver, _ = two_at_work()
    batch_job = slurm.copy_of(driver).parent()
    (supervisor,) = slurm.copy_of(driver).children()
    rays_folder = supervisor.environ()["TILEWRIGHT_SCRATCH"]
    for process in (batch_job, *batch_job.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: driver not in submission.queue())
    shutil.rmtree(rays_folder, ignore_errors=True)  # Nothing is left of that job to remove it.
    two_at_work()

    waiting = [job for job, state in submission.queue().items() if state == "PENDING"]
    slurm.call("scontrol", "hold", ",".join(waiting))  # Or they could start in the room that the others leave.
    (tmp_path / "dawdle").unlink()
    followed = slurm.run("tilewright", "logs", submission.name, "--follow")
    assert followed.returncode == 0, followed.stdout + followed.stderr
    wait_until(lambda: not submission.queue())
    assert [slurm.show(job)["JobState"] for job in waiting] == ["CANCELLED"] * 2
    assert submission.state() == "complete"

    assert cli("run", source, clean := tmp_path / "clean.zarr", *words, "--device=cpu", "--inline").returncode == 0
    assert tw.verify(output).state == "complete"
    assert stored(output) == stored(clean)
    log = submission.log()
    for text in ("Suspended by SIGTERM", "Suspended by SIGUSR1", "the copy has ended with status -9"):
        assert text in log
    (token,) = {line.split()[3] for line in lines(tmp_path / "calls")}
    assert token not in log
    assert not any(token.encode() in file.read_bytes() for file in slurm.folder.glob("submissions/*/*/*/*"))


@pytest.mark.timeout(600)
def test_a_job_requeues_itself_where_slurm_would_end_it(slurm, source, output, tmp_path):
    write(source, data := noise(200), 1)
    (tmp_path / "dawdle").touch()
    words = source, output, f"{slurm.folder}/steps.py:smooth", f"folder={tmp_path}", "--tile=1"
    # SIGURG is ignored, so the time limit comes unwarned.
    submission = Submission(slurm, 1, *words, sbatch="--partition=unforgiving --signal=B:URG@1").submit()
    job = f"{submission.array}_1"

    def await_work(restarts):
        fields, before = reach(slurm, job, Restarts=restarts, JobState="RUNNING"), recorded(output)
        wait_until(lambda: recorded(output) > before + 2)
        return fields

    node = await_work("0")["NodeList"]
    slurm.call("sbatch", "--partition=urgent", "--exclusive", "--mem=1G", f"-w{node}", "--wrap=true")
    await_work("1")
    slurm.call("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    wait_until(lambda: submission.log().count("Requeueing") == 2)
    assert re.search("DUE TO PREEMPTION.*DUE TO TIME LIMIT", submission.log(), re.DOTALL)
    reach(slurm, job, Restarts="2", JobState="PENDING|RUNNING")
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (tmp_path / "dawdle").unlink()
    assert slurm.run("tilewright", "logs", submission.name, "--follow").returncode == 0
    assert_same(read(output), scipy.ndimage.median_filter(data, 3))


@pytest.mark.parametrize("ending", ["raises", "paused", "cancelled"])
def test_a_failure_a_pause_or_cancel_ends_every_copy_of_an_array(slurm, source, output, ending):
    write(source, noise(1000), 1)
    kind = "waits" if ending == "cancelled" else ending
    submission = Submission(
        slurm, 4, source, output, "steps.py:trouble", f"kind={kind}", f"output={output}", "--tile=1"
    )
    if ending == "cancelled":
        submission.submit()
        wait_until(lambda: recorded(output))
        assert slurm.call("tilewright", "cancel", submission.name).strip() == f"{submission.name}: suspended"
        assert submission.queue() == {}
    else:
        done = slurm.run(*submission.words, "--wait", "--json")
        result = json.loads(done.stdout)
        submission.name = result["submission"]
        assert done.returncode == (1 if ending == "raises" else 75), done.stderr
        assert ("a real failure" if ending == "raises" else "tilewright pause") in done.stderr.rpartition(
            "\ntilewright: "
        )[2]
        wait_until(lambda: not submission.queue())
    assert submission.state() == tw.status(output).state == ("failed" if ending == "raises" else "suspended")
    assert not re.search("Requeueing|Attempt 2", submission.log())


def test_what_slurm_refuses_is_quoted(slurm, source, output):
    write(source, noise(4), 1)
    done = slurm.run(*Submission(slurm, 2, source, output, "copy", sbatch="--partition=absent").words)
    assert (done.returncode, "invalid partition specified: absent" in done.stderr) == (2, True)


def test_jobs_leave_nothing_behind_and_contact_nothing(slurm, troubled):
    wait_until(lambda: time.sleep(0.3) or not slurm.call("squeue", "--noheader"))
    wait_until(lambda: not slurm.processes(), 10)
    assert list(slurm.home.iterdir()) == list(slurm.scratch.iterdir()) == []
    calls = slurm.connections()
    assert len(calls) > 100
    # Ray finds its own address by connecting a UDP socket to a name server's, which sends nothing.
    allowed = r'"(::ffff:)?(127\.0\.0\.1|10\.77\.0\.\d+)"|"::1"|<UDP.*htons\(53\).*"(8\.8\.8\.8|2001:4860:4860::8888)"'
    assert [call for call in calls if not re.search(allowed, call)] == []
