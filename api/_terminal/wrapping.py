"""Breaks lines between words. A terminal would break them at its last column, wherever that falls."""

import contextlib
import os
import re
from typing import TextIO

from tilewright.core.redaction import escape_controls

# A word with the spaces before it. A command counts as one word, so that it can be copied and pasted.
_WORD = re.compile(r"\s*(?:cd \S.* && tilewright .*|(?<=: )tilewright .*|(?:`[^`]*`|\S)+)")
# What the further lines of a line are indented by: its own indentation, and its label if it is a row of a list.
_MARGIN = re.compile(r" +(?:\w+  +)*|")


def wrap(line: str, width: int) -> list[str]:
    """A line as lines of at most `width` characters. A longer word, path or command stays whole, on its own line."""
    if len(line) <= width:
        return [line]
    margin = _MARGIN.match(line)
    indent = " " * min(margin.end() if margin else 0, width // 3)
    lines = [""]
    for word in _WORD.findall(line.rstrip()):
        if lines[-1] and len(lines[-1]) + len(word) > width:
            lines.append(indent + word.lstrip())
        else:
            lines[-1] += word
    return lines


def terminal_width(stream: TextIO) -> int | None:
    """How many columns the terminal has that a stream leads to. None for a pipe, a file or a notebook."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if stream.isatty():
            return os.get_terminal_size(stream.fileno()).columns or None
    return None


def fitted(text: str, stream: TextIO) -> str:
    """A text as it is printed on a stream: with no control characters, and wrapped if that is a terminal.

    In a pipe or a log, a message stays on one line, where it can be searched for.
    """
    text = escape_controls(text)
    width = terminal_width(stream)
    return "\n".join(part for line in text.split("\n") for part in wrap(line, width)) if width else text
