"""Checks that hold for every format whose arrays are named within a file."""

import pytest

import tilewright as tw
from support import run


def assert_overwrite_spares(path, name, output):
    """No job deletes the file that has the array of this name, or a copy that it reads, whatever its target."""
    run(path / name, output, tw.ops.copy)
    content, folder = path.read_bytes(), path.parent
    inside, unnamed, table = output / f"b{path.suffix}", folder / "plain", folder / "c.csv"
    for copy in (inside, unnamed, table):
        copy.write_bytes(content)
    for source, target in [(path, path), (path, path / "new"), (path, folder), (inside, output), (unnamed, unnamed)]:
        with pytest.raises(tw.RefusedError):
            run(source / name, target, tw.ops.maximum(size=3), overwrite=True)
    with pytest.raises(tw.RefusedError, match="the source itself"):
        tw.measure(table / name, to=table, overwrite=True, inline=True)
    assert {file.read_bytes() for file in (path, inside, unnamed, table)} == {content}
