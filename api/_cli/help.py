"""Lays out --help. Click's own layout breaks lines at hyphens, and cuts long words such as URLs."""

from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperGroup

from tilewright._terminal.wrapping import wrap

_ClickFormatter: Any = typer.Context.formatter_class  # Typer does not export it by name.


class _Formatter(_ClickFormatter):  # type: ignore[misc]
    def write_text(self, text: str) -> None:
        self.write("\n\n".join("\n".join(self._lines(part, self.current_indent)) for part in text.split("\n\n")) + "\n")

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        """Writes terms, each with its text in a second column. The text starts below a term that is too long."""
        terms = [(" " * self.current_indent + term + " " * col_spacing, text) for term, text in rows]
        column = min(max(len(term) for term, _ in terms), col_max, self.width // 3)
        for term, text in terms:
            first, *rest = self._lines(text, column)
            lines = [term + first[len(term) :]] if len(term) <= column else [term, first]
            self.write("".join(line.rstrip() + "\n" for line in (*lines, *rest)))

    def _lines(self, text: str, indent: int) -> list[str]:
        return [" " * indent + line for line in wrap(" ".join(text.split()), self.width - indent)]


class _Context(typer.Context):
    formatter_class = _Formatter


class CommandGroup(TyperGroup):
    """The `tilewright` command. It and each of its commands have this layout."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        for command in (self, *self.commands.values()):
            command.context_class = _Context
