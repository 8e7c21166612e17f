"""Checkpoints that released versions wrote. `releases/make.py` and `releases/meanings.py` made them."""

import functools
import json
import os
import tarfile
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import zarr

CHECKPOINTS = Path(__file__).parents[1] / "releases" / "format-1.tar.xz"
MEANINGS = CHECKPOINTS.with_name("format-1-meanings.tar.xz")


@functools.cache
def jobs_in(archive_path):
    """The files of each job in an archive, by the job's name: their paths, their bytes and their times."""
    jobs = defaultdict(list)
    with tarfile.open(archive_path) as archive:
        for member in archive:
            if member.isfile():
                _, name, path = member.name.split("/", 2)
                time = int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)
                jobs[name].append((path, archive.extractfile(member).read(), time))
    return dict(jobs)


def unpack(name, folder, archive=CHECKPOINTS):
    """Puts a job's files into a folder, with their times to the nanosecond. Returns the words of its command."""
    for relative, content, time in jobs_in(archive)[name]:
        path = folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, ns=(time, time))
    return [*json.loads((folder / "command.json").read_text()), "--inline"]


def facts(folder):
    """All that a reader sees of the outputs in a folder, as lines that can be compared. Their marks are left out."""
    folder = Path(folder)
    files = (path for output in folder.glob("out*") for path in (output, *output.rglob("*")) if path.is_file())
    lines = []
    for path in files:
        name = str(path.relative_to(folder))
        if ".tilewright/" in name or ".checkpoint/" in name:
            continue
        if path.name in ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata") or path.suffix == ".json":
            document = json.loads(path.read_text())
            lines += _leaves(name, document)
            if path.name == ".zarray" or (path.name == "zarr.json" and document["node_type"] == "array"):
                lines.append(f"{path.parent.relative_to(folder)} holds {zarr.open_array(path.parent)[...].tolist()}")
        elif path.suffix in (".csv", ".xml"):
            lines += (f"{name}: {line}" for line in path.read_text().splitlines())
        else:
            lines.append(f"{name} is a chunk")
    return sorted(lines)


def _leaves(name, value):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return [f"{name} = {json.dumps(value)}"]
    return [line for key, item in value.items() if key != "tilewright" for line in _leaves(f"{name} > {key}", item)]
