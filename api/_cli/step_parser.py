"""Reads steps from the words of a command line, and lists them in the same terms."""

import os
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from tilewright.core.errors import RefusedError, suggest
from tilewright.tasks.planning.patterns import NEEDS_PATTERN, is_pattern
from tilewright.tasks.steps.builtin import BUILTINS
from tilewright.tasks.steps.step import Step, StepType
from tilewright.tasks.usercode import parameters
from tilewright.tasks.usercode.importing import load_object


def step_type(word: str) -> StepType:
    if ":" in word:
        found = load_object(word)
        if not isinstance(found, StepType):
            raise RefusedError(f"{word} is not a task. Put @tw.task(halo=...) above its definition.")
        return found
    if word.endswith(".py") or os.sep in word:
        raise RefusedError(f"{word} is not a step. For a task in a file, write FILE.py:NAME.")
    if word not in BUILTINS:
        hint = "Write parameters as name=value, with no spaces." if not word[:1].isalpha() else suggest(word, BUILTINS)
        raise RefusedError(f"There is no step '{word}'. {hint}")
    return BUILTINS[word]


def parse_words(words: Sequence[str]) -> tuple[Sequence[str], str, list[Step]]:
    """The sources, the output and the steps that the words after `run` stand for."""
    sources, output, steps = _split_places(words)
    return sources, output, _parse_steps(steps)


def _is_parameter(word: str) -> bool:
    return "=" in word and word.partition("=")[0].replace("-", "_").isidentifier()


def _split_places(words: Sequence[str]) -> tuple[Sequence[str], str, Sequence[str]]:
    """The sources, the output, and the steps' words. Only an output pattern may follow several sources."""
    patterns = (at for at, word in enumerate(words) if at and is_pattern(word) and not re.match(r"\w+=", word))
    at = next(patterns, 1)
    if at == 1 and len(words) > 2 and all(map(os.path.exists, words[:3])) and _alike(words[:3]):
        raise RefusedError(NEEDS_PATTERN)
    if words[at] in BUILTINS or re.search(r"\.py:\w+$", words[at]):
        raise RefusedError(f"{words[at]} is a step, so the output is missing. Name one before it, such as out.zarr.")
    return words[:at], words[at], words[at + 1 :]


def _alike(paths: Sequence[str]) -> bool:
    """As if a shell had expanded a glob."""
    return len({os.path.splitext(path.rstrip("/"))[1] for path in paths}) == 1 and paths[-1] not in BUILTINS


def _parse_steps(words: Sequence[str]) -> list[Step]:
    """A word without `=` starts a step, and the `name=value` words after it are its parameters."""
    steps: list[tuple[StepType, dict[str, str]]] = []
    for word in words:
        if not _is_parameter(word):
            if steps and word in steps[-1][0].parameters and word not in BUILTINS:
                raise RefusedError(f"{word} needs a value. Write {word}=VALUE, with no spaces.")
            steps.append((step_type(word), {}))
            continue
        name, _, value = word.partition("=")
        if not steps:
            raise RefusedError(f"{word} comes before any step. Name the step first, as in `gaussian sigma=2`.")
        if (name := name.replace("-", "_")) in steps[-1][1]:
            raise RefusedError(f"{steps[-1][0].name} is given {name} twice. Keep one.")
        steps[-1][1][name] = value
    return [kind.parse(values) for kind, values in steps]


def parse_inputs(words: Sequence[str]) -> dict[str, str]:
    inputs = dict(word.split("=", 1) for word in words if _is_parameter(word))
    if len(inputs) < len(words):
        raise RefusedError("Write each input as --input NAME=PATH, and give each name once.")
    return inputs


def usage_lines(kind: StepType, *, detailed: bool) -> list[str]:
    words = [
        f"{name}=..." if p.default is p.empty else f"[{name}={'...' if p.default is None else p.default}]"
        for name, p in kind.parameters.items()
    ]
    lines = [
        " ".join([kind.name, *words]),
        *textwrap.wrap(kind.summary, 100, initial_indent="    ", subsequent_indent="    "),
    ]
    if detailed:
        lines += [f"    {name}: {parameters.describe(p.annotation)}" for name, p in kind.parameters.items()]
    return lines


def usage(kind: StepType) -> dict[str, Any]:
    """What `ops --json` prints of one step."""
    described = [
        {
            "name": name,
            "takes": parameters.describe(p.annotation),
            "required": p.default is p.empty,
            "default": None if p.default is p.empty else p.default,
        }
        for name, p in kind.parameters.items()
    ]
    return {"name": kind.name, "summary": kind.summary, "parameters": described}
