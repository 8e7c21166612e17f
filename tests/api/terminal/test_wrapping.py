"""Messages break between words on a terminal, and not at all in a pipe or a file."""

import contextlib
import os
import pty
import re
import sys
import termios

import pytest
from support import noise, write

from tilewright._cli.app import app
from tilewright._terminal.progress import ProgressDisplay
from tilewright._terminal.wrapping import wrap


@contextlib.contextmanager
def terminal(columns):
    """Leads stdout and stderr to a terminal. Afterwards the list holds the lines that it got."""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, columns))
    lines = []
    with open(writer, "w") as stream, contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        yield lines
    received = b""
    with contextlib.suppress(OSError):  # Which is how a closed terminal ends.
        while data := os.read(reader, 4096):
            received += data
    os.close(reader)
    lines += re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", received.decode()).splitlines()


def command(*words):
    with contextlib.suppress(SystemExit):
        app(list(map(str, words)))


@pytest.mark.parametrize("columns", [30, 47])
def test_a_terminal_gets_whole_words_and_a_pipe_whole_lines(columns, tmp_path, capsys):
    write(source := tmp_path / "a-source-with-a-long-name-and-many-hyphens.zarr", noise((4, 4)), 2)
    # On a GPU the plan would show the free memory, which changes.
    dry_run = ("run", source, tmp_path / "o.zarr", "copy", "--dry-run", "--inline", "--device", "cpu")
    commands = [("run", source, source, "copy"), dry_run]
    for words in (*commands, ("ops", "deskew")):
        with terminal(columns) as lines:
            command(*words)
        command(*words)
        printed = capsys.readouterr()
        piped = printed.err + printed.out
        assert " ".join(lines).split() == piped.split() and len(lines) > piped.count("\n")
        assert all(len(line) <= columns or len(line.split()) == 1 for line in lines)
    command(*commands[0])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("before", "whole"),
    [
        ("Resume with:", "cd '/my data' && tilewright run in.zarr out.zarr copy"),
        ("To follow it:", "tilewright logs job --follow"),
        ("First, run", "`pip install some thing`."),
    ],
)
def test_a_command_stays_on_one_line(before, whole):
    assert wrap(f"{before} {whole}", 14) == [before, whole]


def test_the_rows_of_a_list_keep_their_column():
    assert wrap("  Memory   up to 2 GiB for each of 4 workers", 36) == [
        "  Memory   up to 2 GiB for each of 4",
        "           workers",
    ]


def test_a_narrow_bar_cuts_no_word_short(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    with terminal(40) as lines:
        assert sys.stderr.isatty()
        (display := ProgressDisplay()).begin("gaussian threshold", 120_000, 240_000, 1, "chunk")
        display.end()
    assert {"gaussian", "threshold", "120,000/240,000", "chunks", "(50%)"} <= set(" ".join(lines).split())
