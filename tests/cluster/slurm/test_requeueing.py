"""The rule for requeueing, and what `submit --slurm` refuses before it calls Slurm."""

from dataclasses import replace

import pytest
from support import noise, write

import tilewright as tw
from tilewright.cluster.slurm.batch_job import LOCAL_TROUBLE, Attempt, reason_not_to_requeue
from tilewright.cluster.slurm.client import with_one_gpu
from tilewright.cluster.slurm.submission import SlurmSubmission, list_submissions

AT_TIME_LIMIT = Attempt(75, True, cancelled=False, made_progress=True, crashes=0, restarts=0, max_restarts=100)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"near_time_limit": False, "made_progress": False}, None),
        ({"near_time_limit": False, "status": -9, "made_progress": False, "crashes": 2}, None),
        ({"near_time_limit": False, "status": -9, "made_progress": False, "crashes": 3}, "3 times in a row"),
        ({"near_time_limit": False, "status": LOCAL_TROUBLE, "made_progress": False, "crashes": 1}, None),
        ({"made_progress": False}, "finished no chunk"),
        ({"cancelled": True}, "cancelled"),
        ({"status": 1}, "failed"),
        ({"status": 2}, "refused"),
        ({"restarts": 100}, "TILEWRIGHT_MAX_REQUEUES"),
    ],
)
def test_a_copy_is_requeued_only_where_that_helps(changes, reason):
    found = reason_not_to_requeue(replace(AT_TIME_LIMIT, **changes))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slurm": 0}, "from 1 up"),
        ({"slurm": 2.5}, "from 1 up"),
        ({"sbatch": "--time=5"}, "Add --slurm"),
        ({"slurm": 2, "server": "http://127.0.0.1:1"}, "not both"),
        ({"slurm": 2, "sbatch": "--comment='open"}, "Cannot split"),
        ({"slurm": 2, "sbatch": "--time=5 --array=1-9"}, "Leave --array=1-9 out"),
        ({"slurm": 2, "sbatch": ["-o", "log"]}, "Leave -o out"),
        ({"slurm": 2, "sbatch": "--no-requeue"}, "Leave --no-requeue out"),
        ({"slurm": 2, "sbatch": "-N 2"}, "one task on one node"),
        ({"slurm": 2, "sbatch": "--ntasks=4"}, "one task on one node"),
        ({"slurm": 2, "memory": "lots"}, "--memory"),
        ({"slurm": 2, "region": "0:4,0:4"}, "--region"),
        ({"slurm": 2, "sbatch": "-N1 --ntasks 1 --nodelist=a --wait-all-nodes=1"}, "sbatch is not on the PATH"),
    ],
)
def test_a_bad_submission_is_refused_and_leaves_nothing(source, output, tmp_path, monkeypatch, options, message):
    write(source, noise(8), 4)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tw.RefusedError, match=message):
        tw.submit(source, output, tw.ops.copy, **options)
    assert not output.exists()
    assert list(tmp_path.glob("state/tilewright/slurm/*")) == []


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("--time=5", "--gres=gpu:1"),
        ("--gres=lscratch:100", "--gres=lscratch:100,gpu:1"),
        ("--gres lscratch:100 --partition=gpu", "--gres=lscratch:100,gpu:1"),
        ("--gres=lscratch:100,gpu:a100:1", ""),
        ("--gres gpu:2", ""),
        ("--gpus-per-node=1", ""),
        ("-G1", ""),
        ("--gres=none", ""),
    ],
)
def test_a_gpu_is_asked_for_unless_the_user_has(given, added):
    assert with_one_gpu(given.split()) == f"{given} {added}".split()


def test_a_submission_that_found_its_output_held_has_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    submission = SlurmSubmission.create(b"a secret", "copy", "out.zarr")
    assert submission.folder.stat().st_mode & 0o777 == 0o700
    submission.note_ending("1", tw.Result(state="running", error="held by another run"), ends_all=True)
    assert [job["state"] for job in list_submissions()] == ["suspended"]
    assert sorted(file.name for file in submission.folder.iterdir()) == ["outcome.json", "submission.json"]
