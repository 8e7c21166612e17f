"""New files reach their places with no rename between folders, and a fenced writer still changes nothing."""

import errno
import itertools
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import ndimage
from support import COMMAND, assert_same, chunk_files, lines, noise, read, run, write
from support.power_cuts import before_each_native_change

import tilewright as tw
from tilewright.storage.locations import store_at
from tilewright.storage.native import files
from tilewright.storage.native.chunks import new_chunks
from tilewright.storage.stores import disk
from tilewright.storage.stores.folder_staging import FolderStaging

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def traced(trace, calls, *words, inject=()):
    """Runs a job, and returns the lines that strace prints for some of its system calls."""
    tracing = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", calls, *inject]
    subprocess.run([*tracing, *COMMAND, "run", *words, "--inline"], check=True)
    return lines(trace)


@needs_strace
@pytest.mark.parametrize("layout", [[], ["--zarr-format", "2"], ["--shards", "4"]], ids=str)
def test_no_chunk_or_batch_of_a_new_output_needs_a_rename(layout, source, output, tmp_path):
    data = noise((8, 16)) | 1
    data[4:, 7::2] = 0  # These chunks come out all fill.
    write(source, data, 2)
    renames = traced(tmp_path / "trace", "/^rename", source, output, "minimum", "size=1,2", "--chunks", "2", *layout)
    first_paths, second_paths = zip(
        *re.findall(rf'"{output}/([^"]*)".*"{output}/([^"]*)"', "\n".join(renames)), strict=True
    )
    assert [path for path in (*first_paths, *second_paths) if re.match(r"c/|\d", path)] == []
    assert [path for path in second_paths if "/ledger/" in path] == []
    assert_same(read(output), ndimage.minimum_filter(data, (1, 2)))
    assert {(output / key).stat().st_nlink for key in chunk_files(output)} == {1}


@needs_strace
def test_the_library_commits_on_a_file_system_without_hard_links(source, output, tmp_path):
    write(source, data := noise((8, 8)) | 1, 2)
    refusing = ["-e", "inject=/^link:error=EPERM"]
    calls = traced(tmp_path / "trace", "/^(link|rename)", source, output, "copy", "--chunks", "2", inject=refusing)
    # Only the library's staged files have a dash in their names.
    renamed = re.findall(rf'rename.*-[0-9a-f]+", .*"{output}/(c/[^"]*)"', "\n".join(calls))
    assert set(renamed) == set(chunk_files(output))
    assert_same(read(output), data)


@pytest.mark.usefixtures("python_io")
@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV])
def test_python_commits_on_a_file_system_without_hard_links(number, source, output, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(disk, "link", refuse)
    write(source, data := noise((8, 8)), 2)
    run(source, output, tw.ops.copy)
    assert_same(read(output), data)


def test_a_writer_that_is_fenced_before_any_native_call_changes_no_chunk_after_it(tmp_path):
    def commit(root, fence_at):
        """Adds, replaces and removes a chunk, and finds one absent. Returns the chunks as they were at the fence."""
        (holder := FolderStaging(store_at(root), "run")).open()
        holder.put("c/1/0", b"old")
        holder.put("c/2/0", b"old")
        writer, calls, at_fence = holder.delegate("worker"), itertools.count(), []

        def fence():
            if next(calls) == fence_at:
                holder.revoke(writer)
                at_fence.append(chunk_files(root))

        chunks = new_chunks(range(4))
        chunks["length"] = 3, 3, -1, -1
        with before_each_native_change(fence):
            keys = files.Keys.of(str(root), "c/", "/", (4, 1))
            files.commit_files(keys, chunks, np.frombuffer(b"new", "u1"), writer.temporary_path())
        return at_fence, chunks["served"].tolist()

    for fence_at in itertools.count():
        at_fence, served = commit(root := tmp_path / str(fence_at), fence_at)
        if not at_fence:
            break
        assert ([chunk_files(root)], served[-1]) == (at_fence, 0)
    assert (fence_at > 12, served) == (True, [1, 1, 1, 1])
    assert {key: content for key, (content, _) in chunk_files(root).items()} == {"c/0/0": b"new", "c/1/0": b"new"}


def test_removing_a_linked_folder_leaves_what_it_leads_to(tmp_path):
    (tmp_path / "store/tmp").mkdir(parents=True)
    (tmp_path / "scratch").mkdir()
    (kept := tmp_path / "scratch/kept").write_text("mine")
    (link := tmp_path / "store/temporary").symlink_to(kept.parent)
    FolderStaging(store_at(tmp_path / "store"), "tmp").remove_folder("temporary")
    assert kept.read_text() == "mine" and not link.is_symlink()
