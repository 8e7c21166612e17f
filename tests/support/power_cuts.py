"""Records a run's file operations, Python's and the C library's, and works out what a power cut could leave.

    with power_cuts.recording(folder) as recorder:
        run(...)
    for picture in recorder.pictures:
        power_cuts.restore(picture, folder)

A picture maps each surviving file's relative path to its content and mtime.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from tilewright.storage.native import chunks
from tilewright.storage.stores import disk

_BEFORE = ctypes.CFUNCTYPE(None)
_LOOK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_AFTER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_long, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


@contextlib.contextmanager
def recording(root):
    """Gives a Recorder of all that this process does to a folder."""
    recorder = Recorder(root)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("create", "write", "sync", "sync_folder", "make_folder", "link", "rename", "delete"):
            patch.setattr(disk, name, functools.partial(recorder._python_call, name, getattr(disk, name)))
        _observed_library().observe(*recorder._callbacks)
        patch.setattr(chunks, "library", _observed_library)
        yield recorder
    if recorder._errors:
        raise recorder._errors[0]
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    mirrored = {key: content for key, (content, _) in recorder._survivors(recorder.tree, "", 1.0)}
    assert mirrored == files, "The folder was changed by a call that the recorder does not observe."


@contextlib.contextmanager
def before_each_native_change(callback):
    """Calls back before each system call by which the C library changes a file."""
    callbacks = _BEFORE(callback), _AFTER(lambda *_: None)
    with pytest.MonkeyPatch.context() as patch:
        _observed_library().observe(*callbacks)
        patch.setattr(chunks, "library", _observed_library)
        yield


@contextlib.contextmanager
def before_each_native_look(callback):
    """Calls back with "stat" or "list", and a path at or above the file, before the C library makes such a call."""
    look = _LOOK(lambda call, path: callback(call.decode(), Path(os.fsdecode(path))))
    with before_each_native_change(lambda: None):
        _observed_library().observe_looks(look)
        try:
            yield
        finally:
            _observed_library().observe_looks(None)


@functools.cache
def _observed_library():
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "observed.so")
        others = [path for path in (Path(__file__).parents[2] / "storage/native").glob("*.c") if path.stem != "files"]
        sources = [Path(__file__).with_suffix(".c"), *others]
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-pthread", "-o", built, *sources], check=True)
        return ctypes.CDLL(built)


@dataclass(eq=False)
class Node:
    """A file or folder: what it holds now, and what of that is sure to survive."""

    now: bytes | dict
    durable: bytes | dict
    times: list = field(default_factory=list)  # Its mtime, shared by every later picture of it.
    native: bool = False  # The C library wrote it.


class Recorder:
    """Mirrors the operations on a folder, and after each keeps the pictures that a power cut could leave."""

    def __init__(self, root):
        self.root, self.tree, self.open = root, self._load(root), {}
        self.random = np.random.default_rng(0)
        self._pictures, self._errors = {}, []
        self._lock = threading.RLock()  # Held around each call, so that the mirror has the disk's order.
        self._callbacks = _BEFORE(self._lock.acquire), _AFTER(self._native_call)

    @property
    def pictures(self):
        """Every different state that a cut during the recording could leave."""
        return list(self._pictures.values())

    def durable(self):
        """The picture of what is sure to survive a cut now."""
        return dict(self._survivors(self.tree, "", 0.0))

    def written_natively(self):
        """The relative paths of the present files that the C library wrote."""
        paths = (path for path in self.root.rglob("*") if self._node(path).native)
        return {str(path.relative_to(self.root)) for path in paths}

    def _python_call(self, name, call, *arguments):
        with self._lock:
            result = call(*arguments)
            self._mirror(name, *arguments, *([result] if name == "create" else []))
            return result

    def _native_call(self, name, result, descriptor, first, second):
        """Hears from power_cuts.c of a system call that has just returned, and frees the lock taken before it."""
        try:
            if result < 0:
                return
            name = name.decode()
            if name == "write":
                self._mirror(name, descriptor, ctypes.string_at(first, result))
                self.open[descriptor].native = True
            elif name == "sync":
                self._mirror(name, descriptor)
            else:
                paths = [os.fsdecode(ctypes.string_at(path)) for path in (first, second) if path]
                self._mirror(name, *paths, *([result] if name == "create" else []))
        except BaseException as error:  # It cannot pass through C.
            self._errors.append(error)
        finally:
            self._lock.release()

    def _mirror(self, name, *arguments):
        getattr(self, f"_{name}")(*arguments)
        for luck in (0.0, 0.5, 1.0):  # The share of unsynced changes that reach the disk.
            picture = dict(self._survivors(self.tree, "", luck))
            self._pictures.setdefault(self._essence(picture), picture)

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

    def _link(self, old, new):
        self._entries(new)[os.path.basename(new)] = self._entries(old)[os.path.basename(old)]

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
    """Replaces the folder's contents with a picture's."""
    shutil.rmtree(root)
    for key, (content, time) in picture.items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)
        os.utime(root / key, ns=(time, time))
    root.mkdir(exist_ok=True)
