"""A file system that cannot sync folders is tolerated. Every other error of a sync stops the run."""

import errno
import os
import shutil
import stat
import subprocess
import sys

import pytest
from support import assert_same, noise, read, run, write

import tilewright as tw
from tilewright.storage.stores import retry


def refuse_syncs(monkeypatch, is_refused, number):
    """Makes Python's fsync raise that errno for the files whose mode `is_refused` accepts."""

    def fsync(descriptor, original=os.fsync):
        if is_refused(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        original(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(retry, "PAUSES", ())


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_job_runs_where_folders_cannot_be_synced(number, source, output, monkeypatch):
    write(source, data := noise((8, 8)), 4)
    refuse_syncs(monkeypatch, stat.S_ISDIR, number)
    run(source, output, tw.ops.copy, pyramid=1)
    assert tw.verify(output).state == "complete"
    assert_same(read(output / "0"), data)


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize(
    ("kind", "number"), [(stat.S_ISDIR, errno.EIO), (stat.S_ISDIR, errno.ENOSPC), (stat.S_ISREG, errno.EINVAL)]
)
def test_any_other_failure_to_sync_stops_the_run(kind, number, source, output, monkeypatch):
    write(source, noise((8, 8)), 4)
    refuse_syncs(monkeypatch, kind, number)
    with pytest.raises(tw.TilewrightError, match=os.strerror(number)):
        run(source, output, tw.ops.copy)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(("error", "left"), [("EINVAL", 0), ("EOPNOTSUPP", 0), ("EIO", 1)])
def test_the_library_tolerates_the_same_errors(error, left, tmp_path):
    failing = ["strace", "-f", "--seccomp-bpf", "-o", os.devnull, "-e", "fsync", "-e", f"inject=fsync:error={error}"]
    program = "from tilewright.storage.native import files; print(len(files.sync_folders(['.'])))"
    assert int(subprocess.check_output([*failing, sys.executable, "-c", program], cwd=tmp_path)) == left
