"""Checkpoints that released versions wrote. `releases/make.py` made them."""

import json
import os
import tarfile
from decimal import Decimal
from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "releases" / "format-1.tar.xz"


def unpack(name, folder):
    """Puts a job's files into a folder, with their times to the nanosecond. Returns the words of its command."""
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.isfile() and member.name.startswith(f"./{name}/"):
                path = folder / member.name.removeprefix(f"./{name}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
                time = int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)
                os.utime(path, ns=(time, time))
    return [*json.loads((folder / "command.json").read_text()), "--inline"]
