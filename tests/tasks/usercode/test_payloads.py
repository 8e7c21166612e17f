"""A task's code and files travel once to each worker, in pieces."""

import errno
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, job_of, lines, nodes, noise, read, run, wait_until, write

import tilewright as tw
from tilewright.cluster.pools.pool import Mailbox
from tilewright.tasks.usercode import payloads
from tilewright.tasks.usercode.packed_stage import PackedStage
from tilewright.tasks.usercode.shipped_files import SCRATCH_VARIABLE

MIB = 1 << 20
SIZE = 4 * MIB


@tw.task(halo=0)
def add_last(tile, weights: Path):
    return tile + weights.read_bytes()[-1]


@pytest.fixture
def weights(tmp_path):
    (file := tmp_path / "weights.bin").write_bytes(os.urandom(SIZE - 1) + b"\x07")
    return file


@pytest.fixture
def sent(monkeypatch):
    """The pickled size of each exchange's commands, by the worker's mailbox. A piece is 1 MiB."""
    for module in ("tasks.usercode.payloads", "cluster.pools.pool"):
        monkeypatch.setattr(f"tilewright.{module}.PIECE_BYTES", MIB)
    sizes = {}

    def take(mailbox, original=Mailbox.take):
        commands = original(mailbox)
        sizes.setdefault(mailbox, []).append(len(pickle.dumps(commands)))
        return commands

    monkeypatch.setattr(Mailbox, "take", take)
    return sizes


def eight_arrays(folder):
    """They differ in type and rank, so that the task is planned several times."""
    arrays = [noise((4,) * (1 + n % 2), ("u1", "u2", "i4", "i8")[n // 2], n) // 2 for n in range(8)]
    for number, data in enumerate(arrays):
        write(folder / f"in/{number}.zarr", data, 2)
    return arrays


@pytest.mark.parametrize("options", [{"inline": True}, pytest.param({"workers": 2}, marks=pytest.mark.ray)], ids=str)
def test_a_file_goes_once_to_each_worker_for_eight_arrays(options, weights, sent, tmp_path):
    arrays = eight_arrays(tmp_path)
    tw.run(tmp_path / "in/*.zarr", tmp_path / "out/{name}.zarr", add_last(weights=weights), **options)
    for number, data in enumerate(arrays):
        assert_same(read(tmp_path / f"out/{number}.zarr"), data + 7)
    assert SIZE < max(map(sum, sent.values())) < 1.2 * SIZE
    assert max(map(max, sent.values())) < 2.2 * MIB


@pytest.mark.ray
@pytest.mark.usefixtures("sent")
def test_the_workers_of_a_cluster_share_one_copy_in_its_object_store(weights, tmp_path, monkeypatch):
    arrays, stored = eight_arrays(tmp_path), []
    with nodes.cluster() as cluster:
        import ray

        monkeypatch.setattr(ray, "put", lambda piece, put=ray.put: stored.append(piece.size) or put(piece))
        cluster.add(cpus=2)
        step = add_last(weights=weights)
        tw.run(tmp_path / "in/*.zarr", tmp_path / "out/{name}.zarr", step, address=cluster.address, workers=2)
    assert_same(read(tmp_path / "out/7.zarr"), arrays[7] + 7)
    assert SIZE < sum(stored) < 1.2 * SIZE


def test_large_values_in_the_code_go_once_too(sent, tmp_path):
    table = np.full(SIZE, 7, "u1")

    @tw.task(halo=0)
    def add(tile):
        return tile + int(table[-1])

    arrays = eight_arrays(tmp_path)
    run(tmp_path / "in/*.zarr", tmp_path / "out/{name}.zarr", add)
    assert_same(read(tmp_path / "out/7.zarr"), arrays[7] + 7)
    (sizes,) = sent.values()
    assert SIZE < sum(sizes) < 1.2 * SIZE


def test_the_driver_holds_a_file_once_for_many_arrays(weights, tmp_path, fresh):
    eight_arrays(tmp_path)
    stages = [job_of(tmp_path / f"in/{n}.zarr", fresh(), add_last(weights=weights)).stages[0] for n in range(8)]
    tasks = [stage.computation.operations[-1].packed_task for stage in stages]
    assert len({id(task._values["weights"]) for task in tasks}) == len({id(task.payload) for task in tasks}) == 1
    assert len(PackedStage.of(stages[0]).data) < SIZE // 100
    weights.write_bytes(weights.read_bytes()[::-1])
    edited = job_of(tmp_path / "in/0.zarr", fresh(), add_last(weights=weights)).stages[0]
    assert PackedStage.of(edited).payloads[0].key != tasks[0].payload.key


@pytest.mark.usefixtures("sent")
def test_folders_arrive_whole_and_are_deleted_afterwards(source, output, tmp_path, monkeypatch):
    @tw.task(halo=0)
    class Compare:
        def __init__(self, full: Path, empty: Path, log: str):
            found = {str(file.relative_to(full)): file.read_bytes() for file in full.rglob("*") if file.is_file()}
            assert (found, list(empty.iterdir()), full.name, empty.name) == (contents, [], "full", "empty")
            Path(log).write_text(str(full))

        def __call__(self, tile):
            return tile

    contents = {"a/b/large": os.urandom(2 * MIB + 1), "a/exact": os.urandom(MIB), "nothing": b""}
    contents |= {f"many/{number}": bytes([number % 256]) for number in range(300)}
    for name, content in contents.items():
        (file := tmp_path / "full" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    for name in ("empty", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path / "scratch"))
    write(source, data := noise(4), 2)
    run(source, output, Compare(full=tmp_path / "full", empty=tmp_path / "empty", log=str(tmp_path / "log")))
    assert_same(read(output), data)
    assert lines(tmp_path / "log")[0].startswith(str(tmp_path / "scratch"))
    wait_until(lambda: not os.listdir(tmp_path / "scratch"))


def test_a_worker_with_no_room_for_the_files_says_so(weights, source, output, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(payloads, "scratch_folder", full)
    write(source, noise(4), 2)
    with pytest.raises(tw.FailedError, match=r"cannot store its copy of the task's files.*No space left.*TMPDIR"):
        run(source, output, add_last(weights=weights))
