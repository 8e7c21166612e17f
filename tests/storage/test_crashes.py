"""Cuts the power at every storage operation of a run in turn, and resumes from what the disk may then hold."""

import os
import shutil
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from groups import opened
from support import assert_same, chunk_files, noise, read, run, write

import tilewright as tw
from tilewright.storage import disk, lease


@dataclass(eq=False)
class Node:
    """A file or folder: what it holds now, and what of that is sure to survive."""

    now: bytes | dict
    durable: bytes | dict
    times: list = field(default_factory=list)  # Its mtime, shared by every later picture of it.


class Recorder:
    """Mirrors the operations on a folder, and after each keeps the pictures that a power cut could leave."""

    def __init__(self, root, monkeypatch):
        self.root, self.tree, self.open = root, self._load(root), {}
        self.pictures, self.random, lock = {}, np.random.default_rng(0), threading.RLock()
        for name in ("create", "write", "sync", "sync_folder", "make_folder", "rename", "delete"):
            original = getattr(disk, name)

            def mirrored(*arguments, name=name, original=original):
                with lock:
                    result = original(*arguments)
                    getattr(self, f"_{name}")(*arguments, *[result] * (name == "create"))
                    for luck in (0.0, 0.5, 1.0):  # The share of unsynced changes that reach the disk.
                        picture = dict(self._survivors(self.tree, "", luck))
                        self.pictures.setdefault(self._essence(picture), picture)
                    return result

            monkeypatch.setattr(disk, name, mirrored)

    def _load(self, path):
        content = {p.name: self._load(p) for p in path.iterdir()} if path.is_dir() else path.read_bytes()
        return Node(content, dict(content) if path.is_dir() else content, [path.stat().st_mtime_ns])

    def _node(self, path):
        node = self.tree
        for part in Path(os.path.normpath(path)).relative_to(self.root).parts:
            node = node.now.get(part, Node({}, {}))
        return node

    def _entries(self, path):
        return self._node(os.path.dirname(path)).now

    def _create(self, path, descriptor):
        self._entries(path)[os.path.basename(path)] = self.open[descriptor] = Node(b"", b"", [0])

    def _write(self, descriptor, data):
        self.open[descriptor].now += bytes(data)
        self.open[descriptor].times.append(os.fstat(descriptor).st_mtime_ns)

    def _sync(self, descriptor):
        self.open[descriptor].durable = self.open[descriptor].now

    def _sync_folder(self, path):
        self._node(path).durable = dict(self._node(path).now)

    def _make_folder(self, path):
        self._entries(path)[os.path.basename(path)] = Node({}, {})

    def _rename(self, old, new):
        self._entries(new)[os.path.basename(new)] = self._entries(old).pop(os.path.basename(old))

    def _delete(self, path):
        self._entries(path).pop(os.path.basename(path), None)

    def _survivors(self, folder, prefix, luck):
        for name in sorted(folder.now | folder.durable):
            node = (folder.now if self.random.random() < luck else folder.durable).get(name)
            if node and isinstance(node.now, dict):
                yield from self._survivors(node, f"{prefix}{name}/", luck)
            elif node:
                # The worst case for unsynced data: the right size and time, but zeros.
                whole = node.now == node.durable or self.random.random() < luck
                yield prefix + name, (node.now if whole else bytes(len(node.now)), node.times[-1])

    @staticmethod
    def _essence(picture):
        """Pictures that differ only in staged files, or in a heartbeat, resume alike."""
        kept = {key: value for key, value in picture.items() if "/tmp/" not in key}
        return frozenset((key, value[0][:1] if "/lease/" in key else value) for key, value in kept.items())


def restore(picture, root):
    shutil.rmtree(root)
    for key, (content, time) in picture.items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)
        os.utime(root / key, ns=(time, time))
    root.mkdir(exist_ok=True)


def says_complete(path):
    """An array without the mark looks like any other program's, and so complete."""
    try:
        return zarr.open_array(path, mode="r").attrs.get("tilewright", {}).get("state") != "incomplete"
    except FileNotFoundError:
        return False


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (2, 4)}], ids=str)
@pytest.mark.parametrize("history", ["fresh", "edited source", "another job"])
def test_a_power_cut_at_any_operation_resumes_to_the_clean_result(
    history, layout, source, tmp_path, fresh, monkeypatch
):
    (root := tmp_path / "disk").mkdir()
    output, step = root / "new" / "out.zarr", tw.ops.minimum(size=(1, 2))
    options = {"compressor": "none", "overwrite": history == "another job", "quiet": True, "device": "cpu", **layout}
    array = write(source, noise((10, 4)) | 1, 2)
    if history != "fresh":
        run(source, output, step if history == "edited source" else tw.ops.copy, **options)
    earlier = read(output) if history != "fresh" else None
    array[:2] = 0  # These chunks have no source now, so the driver removes them.
    array[6:8, ::2] = 0  # These come out empty, so a worker does.
    array[2, 3] = 1
    run(source, clean := fresh(), step, **options)

    with monkeypatch.context() as patch:
        recorder = Recorder(root, patch)
        run(source, output, step, tile=2, **options)
    assert len(recorder.pictures) > 15
    # A run that has returned is complete whatever happens next.
    restore(dict(recorder._survivors(recorder.tree, "", 0.0)), root)
    monkeypatch.setattr(lease.Holder, "gone", True)
    assert says_complete(output)
    assert run(source, output, step, **options).objects.computed == 0

    expected, expected_files = read(clean), {key: value[0] for key, value in chunk_files(clean).items()}
    for picture in recorder.pictures.values():
        restore(picture, root)
        if says_complete(output):
            assert any(np.array_equal(read(output), whole) for whole in (expected, earlier))
        recorded = (
            tw.status(output).objects.done if history == "fresh" and (output / ".tilewright/job.json").exists() else 0
        )
        result = run(source, output, step, **options)
        assert result.objects.reused >= recorded
        assert {key: value[0] for key, value in chunk_files(output).items()} == expected_files
        assert_same(zarr.open_array(output, mode="r")[...], expected)
        assert not list((output / ".tilewright/tmp").iterdir())


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("history", ["fresh", "edited source", "another job"])
def test_a_power_cut_never_shows_xarray_a_wrong_complete(history, zarr_format, source, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    given, output, expected = source / "v", root / "out.zarr", [1, 2, 0, 0]
    encoding = {"chunks": (2,), "_FillValue": None} | ({"fill_value": 0} if zarr_format == 3 else {})
    made = xarray.Dataset({"v": ("x", np.array(expected, "f4"))})
    made.to_zarr(source, zarr_format=zarr_format, consolidated=False, encoding={"v": encoding})
    options = {"overwrite": history == "another job", "quiet": True, "device": "cpu", "tile": 2}
    whole = [expected]
    if history != "fresh":
        zarr.open_array(given)[::3] = 9
        run(given, output, tw.ops.copy if history == "edited source" else tw.ops.rescale(offset=1), **options)
        whole.append(opened(output)["v"].values.tolist())
        zarr.open_array(given)[:] = expected
    with monkeypatch.context() as patch:
        recorder = Recorder(root, patch)
        run(given, output, tw.ops.copy, **options)
    assert len(recorder.pictures) > 15
    monkeypatch.setattr(lease.Holder, "gone", True)
    # The test above covers the checkpoint's own states, so one picture will do for each that a reader can tell apart.
    visible = {
        frozenset((key, data) for key, (data, _) in picture.items() if ".tilewright" not in key): picture
        for picture in recorder.pictures.values()
    }
    for picture in visible.values():
        restore(picture, root)
        shown = {}
        for consolidated in (True, False):
            try:
                with warnings.catch_warnings(action="ignore"):
                    found = xarray.open_zarr(output, chunks=None, consolidated=consolidated)["v"]
            except (FileNotFoundError, KeyError, ValueError):  # There is no group or variable yet.
                continue
            shown[consolidated] = found.attrs["tilewright"]["state"], found.values.tolist()
        if any(state == "complete" for state, _ in shown.values()):
            assert all(values in whole for _, values in shown.values())
        if history == "fresh":
            assert all(np.isnan(values[0]) or values[0] == 1 for _, values in shown.values())
        run(given, output, tw.ops.copy, **options)
        found = opened(output)["v"]
        assert (found.attrs["tilewright"]["state"], found.values.tolist()) == ("complete", expected)
