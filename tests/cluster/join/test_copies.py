"""Real copies of one command, each a process with a Ray node of its own."""

import contextlib
import errno
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import zarr
from support import COMMAND, assert_same, chunk_files, lines, noise, read, recorded, run, wait_until, write
from support.servers import Place

import tilewright as tw
from tilewright.cluster.join.leading import Leader
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.core.errors import FencedError

pytestmark = pytest.mark.ray

STEPS = """
import os, time
import tilewright as tw

@tw.task(halo=0)
def dawdle(tile, context, *, folder: str):
    with open(f"{folder}/calls", "a") as calls:
        print(os.environ["COPY"], context.origin[0], file=calls)
    if os.path.exists(f"{folder}/fail"):
        raise ValueError("a real failure")
    time.sleep(0 if os.path.exists(f"{folder}/hurry") else 1)
    return tile
"""


class Copies:
    """Starts copies by name, and tells what each has done."""

    def __init__(self, stack):
        self._stack, self.words, self.processes = stack, (), {}

    def command(self, source, output, *options, before=()):
        task = "steps.py:dawdle", f"folder={Path.cwd()}"
        self.words = "run", source, output, *before, *task, *options
        self.words += "--join", "--device=cpu", "--workers=1", "--no-check", "--json"

    def start(self, name, **environment):
        with open(f"{name}.out", "w") as out, open(f"{name}.err", "w") as err:
            environment = os.environ | {"COPY": name} | environment
            process = subprocess.Popen([*COMMAND, *map(str, self.words)], env=environment, stdout=out, stderr=err)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        self.processes[name] = process

    def tiles(self, name):
        return [line.split()[1] for line in lines("calls") if line.split()[0] == name]

    def said(self, name):
        return Path(f"{name}.err").read_text()

    def await_work(self, *names):
        """Waits until each of these has begun two more tiles."""
        for name in names:
            wanted, process = len(self.tiles(name)) + 2, self.processes[name]
            wait_until(lambda: process.poll() is not None or len(self.tiles(name)) >= wanted)  # noqa: B023
            assert process.poll() is None, self.said(name)

    def ending(self, name):
        """Its exit status and its result."""
        status = self.processes[name].wait(200)
        assert "Traceback" not in self.said(name) or "a real failure" in self.said(name), self.said(name)
        return status, json.loads(Path(f"{name}.out").read_text())


@pytest.fixture
def copies():
    Path("steps.py").write_text(STEPS)
    with contextlib.ExitStack() as stack:
        yield Copies(stack)


def stored(path):
    return {key: data for key, (data, _) in chunk_files(path).items()}


def test_copies_finish_a_job_while_they_and_their_drivers_come_and_go(copies, source, output, fresh, token):
    write(source, noise((1600, 4)), 4)
    run(source, clean := fresh(), tw.ops.gaussian(sigma=1), device="cpu")
    copies.command(source, output, "--tile=4", "--grace=30", before=("gaussian", "sigma=1"))
    copies.start("first")
    copies.await_work("first")
    copies.start("leaver")
    copies.start("second")
    copies.await_work("leaver", "second")
    descendants = [each for process in copies.processes.values() for each in psutil.Process(process.pid).children(True)]
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert token not in " ".join(process.cmdline())
    assert not any(token.encode() in file.read_bytes() for file in output.glob(".tilewright/join/*/lease/*"))

    for name in ("leaver", "first"):
        copies.processes[name].terminate()
        status, result = copies.ending(name)
        assert (status, result["state"]) == (75, "suspended")
    assert "is draining" in copies.said("first")
    assert "Lost" not in copies.said("first")
    copies.await_work("second")
    assert "This copy drives" in copies.said("second")
    begun = [tile for name in ("first", "leaver", "second") for tile in copies.tiles(name)]
    assert len(begun) == len(set(begun))  # Being told to stop has lost no tile.

    copies.start("third")
    copies.await_work("third")
    copies.processes["second"].kill()
    wait_until(lambda: "This copy drives" in copies.said("third"))
    copies.start("last")
    copies.await_work("last")
    Path("hurry").touch()
    for name in ("third", "last"):
        status, result = copies.ending(name)
        assert (status, result["state"], result["objects"]["done"]) == (0, "complete", 400)
        assert token not in copies.said(name)
    assert "This copy drives" not in copies.said("last")
    assert tw.verify(output).state == "complete"
    assert stored(output) == stored(clean)
    assert not (output / ".tilewright/join").exists()
    assert psutil.wait_procs(descendants, timeout=30)[1] == []


def test_a_frozen_driver_is_replaced_and_then_follows(copies, s3, source, fresh):
    write(source, data := noise(240), 1)
    output = Place(f"{s3.bucket()}/out.zarr")
    copies.command(source, output, "--tile=1")
    copies.start("frozen")
    copies.await_work("frozen")
    copies.start("other")
    copies.await_work("other")
    copies.processes["frozen"].send_signal(signal.SIGSTOP)
    wait_until(lambda: "This copy drives" in copies.said("other"))
    copies.await_work("other")
    assert "is silent" not in copies.said("other")  # It did not wait a second time, for the array's own lease.
    copies.processes["frozen"].send_signal(signal.SIGCONT)
    wait_until(lambda: "Joining the driver" in copies.said("frozen"))
    copies.await_work("frozen")
    assert "This copy drives no longer" in copies.said("frozen")
    Path("hurry").touch()
    assert [copies.ending(name)[0] for name in ("frozen", "other")] == [0, 0]
    assert tw.verify(output).state == "complete"
    assert_same(read(output.download(fresh())), data)
    assert MeetingPlace(output).look() is None


def test_a_pause_and_a_failure_end_every_copy_of_a_batch(copies, source, output):
    write(source, data := noise(300), 1)
    copies.command(source, output, "--tile=1")

    def start_two(batch):
        for name in ("a", "b"):  # At once, so that one plans while the other makes the output.
            copies.start(name, TILEWRIGHT_BATCH=batch)

    start_two("paused")
    copies.await_work("a", "b")
    assert tw.pause(output).state == "suspended"
    done = recorded(output)
    copies.start("queued", TILEWRIGHT_BATCH="paused")
    for name in ("a", "b", "queued"):
        status, result = copies.ending(name)
        assert (status, "`tilewright pause`" in result["error"]) == (75, True)
    assert (recorded(output), copies.tiles("queued")) == (done, [])

    Path("fail").touch()
    start_two("failed")
    endings = [copies.ending(name) for name in ("a", "b")]
    Path("fail").unlink()
    copies.start("queued", TILEWRIGHT_BATCH="failed")
    for status, result in (*endings, copies.ending("queued")):
        assert (status, result["outputs"][0]["failures"][0]["error"]) == (1, "ValueError: a real failure")
    assert copies.tiles("queued") == []

    Path("hurry").touch()
    with pytest.MonkeyPatch.context() as patch:  # Without --join it is the same job.
        patch.setenv("COPY", "alone")
        words = [str(word) for word in copies.words if word != "--join"]
        assert subprocess.run([*COMMAND, *words, "--inline"], capture_output=True).returncode == 0
    assert_same(read(output), data)
    assert not (output / ".tilewright/join").exists()


def test_one_lease_leads_a_glob_of_images_that_replace_others(copies):
    images = {name: noise((40, 40), seed=seed) for seed, name in enumerate("abcdef")}
    for name, image in images.items():
        write(f"in/{name}.zarr", image, 4)
    run("in/a.zarr", "out/a.zarr", tw.ops.gaussian(sigma=1))
    copies.command("in/*.zarr", "out/{name}.zarr", "--tile=4", "--pyramid=1", "--overwrite")
    copies.start("first")
    copies.await_work("first")
    copies.start("second")
    copies.await_work("second")
    assert "This copy drives" not in copies.said("second")
    copies.processes["first"].terminate()
    assert copies.ending("first")[0] == 75
    Path("hurry").touch()
    assert copies.ending("second")[0] == 0
    assert sorted(os.listdir("out")) == [f"{name}.zarr" for name in images]
    for name, image in images.items():
        assert_same(read(f"out/{name}.zarr/0"), image)


def test_a_copy_alone_from_python_leaves_a_clean_group_and_sees_a_later_edit(source, output, monkeypatch):
    array = write(source, data := noise((16, 16)), 4)
    run(source, output, tw.ops.gaussian(sigma=1))
    options = {"join": True, "workers": 1, "pyramid": 1, "device": "cpu"}
    monkeypatch.setenv("TILEWRIGHT_BATCH", "one")
    assert tw.run(source, output, tw.ops.copy, overwrite=True, **options).state == "complete"
    assert sorted(name for name, _ in zarr.open_group(output).members()) == ["0", "1"]
    assert not (output / ".tilewright").exists()
    array[0, 0] = data[0, 0] = 7
    assert tw.run(source, output, tw.ops.copy, **options).objects.computed == 2
    assert_same(read(output / "0"), data)


@pytest.mark.parametrize("outages", [2, 3])
def test_only_the_third_storage_error_of_drivers_in_a_row_ends_the_job(source, output, monkeypatch, outages):
    def start_head(leader, original=Leader._start_head):
        if errors:
            raise errors.pop()
        original(leader)

    write(source, data := noise(8), 4)
    errors = [OSError(errno.EIO, "Input/output error") for _ in range(outages - 1)]
    errors.append(FencedError("Cannot renew the lease"))
    monkeypatch.setattr(Leader, "_start_head", start_head)
    monkeypatch.setattr("tilewright.cluster.join.copy._SETBACK_SECONDS", 0)
    if outages == 3:
        with pytest.raises(tw.RefusedError, match="Input/output error"):
            tw.run(source, output, tw.ops.copy, join=True, workers=1)
        assert (errors, output.exists()) == ([], False)
    else:
        tw.run(source, output, tw.ops.copy, join=True, workers=1)
        assert_same(read(output), data)


def test_a_copy_whose_ray_ends_starts_it_again_unless_it_drives(copies, source, output):
    write(source, data := noise(400), 1)
    copies.command(source, output, "--tile=1")

    def kill(name, daemon):
        next(each for each in psutil.Process(copies.processes[name].pid).children(True) if each.name() == daemon).kill()

    copies.start("driver")
    copies.await_work("driver")
    copies.start("other")
    copies.await_work("other")
    kill("other", "raylet")
    wait_until(lambda: copies.said("other").count("Joining the driver") == 2)
    assert "Ray has ended on this machine: its raylet exited with status -9" in copies.said("other")
    copies.await_work("other")
    kill("driver", "gcs_server")
    status, result = copies.ending("driver")
    assert (status, "Ray's head has ended: its gcs_server exited" in result["error"]) == (1, True)
    Path("hurry").touch()
    assert copies.ending("other")[0] == 0
    assert_same(read(output), data)
