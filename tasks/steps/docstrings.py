"""Reads what a step does, and what its parameters mean, from its docstring.

The first paragraph is the summary. Each parameter then has a line `name: meaning`, whose further lines are indented.
Parameters may share one, as in `mode, cval: ...`.
"""

import inspect
import re

# Indentation and a type in brackets are allowed, so that a user's task may have Google's `Args:` section instead.
_ENTRY = re.compile(r"^( *)(\w+(?:, \w+)*)(?: \(.*?\))?: +(\S.*(?:\n\1 +\S.*)*)", re.MULTILINE)


def summary_of(docstring: str | None) -> str:
    """The first paragraph, on one line."""
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def parameter_meanings(docstring: str | None) -> dict[str, str]:
    """What each parameter means, on one line, by its name."""
    entries = _ENTRY.findall(inspect.cleandoc(docstring or "").partition("\n\n")[2])
    return {name: " ".join(meaning.split()) for _, names, meaning in entries for name in names.split(", ")}
