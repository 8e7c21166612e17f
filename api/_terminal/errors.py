"""Errors and failed tiles as a command prints them."""

import sys

from tilewright._terminal.wrapping import fitted
from tilewright.core.errors import TilewrightError
from tilewright.core.formatting import format_first_few, plural
from tilewright.core.result import TileFailure, failed_tile, group_by_error

_MAX_ERRORS = 50
_MAX_TILES_PER_ERROR = 3


def error_text(error: TilewrightError) -> str:
    """The message that a command prints on stderr for an error. If tiles of its only output failed, it lists them."""
    lines = [str(error)]
    outputs = error.result.outputs if error.result else []
    if error.state == "failed" and len(outputs) == 1:
        output = outputs[0]
        is_from_verify = bool(output.damaged or output.edited)
        if output.failures and not is_from_verify:
            lines = [str(error).partition("\n")[0], *failure_lines(output.failures)]
    return fitted("tilewright: " + "\n".join(lines), sys.stderr)


def failure_lines(failures: list[TileFailure]) -> list[str]:
    """Each different error and traceback once, with the coordinates of its tiles."""
    groups = group_by_error(failures)
    lines = []
    shown_stacks = set()
    for group in groups[:_MAX_ERRORS]:
        boxes = [str(failed_tile(failure)) for failure in group[:_MAX_TILES_PER_ERROR]]
        tiles = format_first_few(boxes, len(group), _MAX_TILES_PER_ERROR)
        first = group[0]
        lines.append(f"{plural(len(group), 'Tile')} {tiles}: {first.error}")
        if first.traceback:
            traceback = first.traceback.rstrip()
            stack = traceback.rpartition("\n")[0]  # Without the message, which may differ from tile to tile.
            if stack not in shown_stacks:
                shown_stacks.add(stack)
                lines += ["    " + line for line in traceback.splitlines()]
    if unlisted := sum(map(len, groups[_MAX_ERRORS:])):
        lines.append(f"... and {unlisted:,} more, which --json lists.")
    return lines
