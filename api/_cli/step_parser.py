"""Reads steps from the words of a command line, and lists them in the same terms."""

import os
import re
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from tilewright._terminal.wrapping import wrap
from tilewright.core.errors import RefusedError, suggest_name
from tilewright.tasks.planning.patterns import NEEDS_PATTERN, is_pattern
from tilewright.tasks.steps.builtin import BUILTINS
from tilewright.tasks.steps.docstrings import parameter_meanings
from tilewright.tasks.steps.step import Step, StepType
from tilewright.tasks.usercode import parameters
from tilewright.tasks.usercode.importing import load_object

_MAX_TEXT_WIDTH = 100


class _UnparsedStep(NamedTuple):
    """A step whose parameters are still text."""

    kind: StepType
    texts: dict[str, str]  # By parameter.


def find_step_type(word: str) -> StepType:
    """The built-in step of this name, or the user's task that FILE.py:NAME or MODULE:NAME stands for."""
    if ":" in word:
        loaded = load_object(word)
        if not isinstance(loaded, StepType):
            raise RefusedError(f"{word} is not a task. Put @tw.task(halo=...) above its definition.")
        return loaded
    if word.endswith(".py") or os.sep in word:
        raise RefusedError(f"{word} is not a step. For a task in a file, write FILE.py:NAME.")
    if word not in BUILTINS:
        hint = suggest_name(word, BUILTINS) if word[:1].isalpha() else "Write parameters as name=value, with no spaces."
        raise RefusedError(f"There is no step '{word}'. {hint}")
    return BUILTINS[word]


def parse_run_arguments(words: Sequence[str]) -> tuple[Sequence[str], str, list[Step]]:
    """The sources, the output and the steps that the words after `run` stand for."""
    position = _output_position(words)
    return words[:position], words[position], parse_steps(words[position + 1 :])


def _output_position(words: Sequence[str]) -> int:
    """Which word is the output: the first pattern, since only that may follow several sources, or else the second."""
    patterns = (
        position for position, word in enumerate(words) if position and is_pattern(word) and not re.match(r"\w+=", word)
    )
    position = next(patterns, 1)
    if position == 1 and len(words) > 2 and _look_like_expanded_glob(words[:3]):
        raise RefusedError(NEEDS_PATTERN)
    output = words[position]
    if output in BUILTINS or re.search(r"\.py:\w+$", output):
        raise RefusedError(f"{output} is a step, so the output is missing. Name one before it, such as out.zarr.")
    return position


def _look_like_expanded_glob(words: Sequence[str]) -> bool:
    """Whether these are existing paths with one extension, as if a shell had expanded a glob."""
    extensions = {os.path.splitext(word.rstrip("/"))[1] for word in words}
    return all(map(os.path.exists, words)) and len(extensions) == 1 and words[-1] not in BUILTINS


def _is_parameter(word: str) -> bool:
    """Whether a word has the form `name=value`."""
    return "=" in word and word.partition("=")[0].replace("-", "_").isidentifier()


def parse_steps(words: Sequence[str]) -> list[Step]:
    """The steps in these words. A word without `=` starts one, and `name=value` words after it are its parameters."""
    steps: list[_UnparsedStep] = []
    for word in words:
        if not _is_parameter(word):
            if steps and word in steps[-1].kind.parameters and word not in BUILTINS:
                raise RefusedError(f"{word} needs a value. Write {word}=VALUE, with no spaces.")
            steps.append(_UnparsedStep(find_step_type(word), {}))
            continue
        if not steps:
            raise RefusedError(f"{word} comes before any step. Name the step first, as in `gaussian sigma=2`.")
        current = steps[-1]
        name, _, text = word.partition("=")
        name = name.replace("-", "_")
        if name in current.texts:
            raise RefusedError(f"{current.kind.name} is given {name} twice. Keep one.")
        current.texts[name] = text
    return [kind.parse(texts) for kind, texts in steps]


def parse_inputs(words: Sequence[str]) -> dict[str, str]:
    """The path of each further input by its name, from the NAME=PATH values of --input."""
    inputs = dict(word.split("=", 1) for word in words if _is_parameter(word))
    if len(inputs) < len(words):
        raise RefusedError("Write each input as --input NAME=PATH, and give each name once.")
    return inputs


def usage_lines(kind: StepType, width: int | None, *, detailed: bool) -> list[str]:
    """What `ops` prints of one step: how to type it, its summary, and if `detailed` each parameter's type and meaning.

    `width` is the terminal's, if there is one.
    """
    usage = " ".join([kind.name, *(_parameter_usage(name, parameter) for name, parameter in kind.parameters.items())])
    paragraphs = [f"    {kind.summary}"] if kind.summary else []
    if detailed and kind.parameters:
        paragraphs.append("")
        longest = max(map(len, kind.parameters))
        for parameter in describe_step_type(kind)["parameters"]:
            name, takes = parameter["name"], parameter["takes"]
            meaning = f"{parameter['meaning'].removesuffix('.')}. " if parameter["meaning"] else ""
            paragraphs.append(f"    {name:<{longest}}  {meaning}Takes {takes}.")
    text_width = min(width or _MAX_TEXT_WIDTH, _MAX_TEXT_WIDTH)
    return [
        *(wrap(usage, width) if width else [usage]),
        *(line for text in paragraphs for line in wrap(text, text_width)),
    ]


def _parameter_usage(name: str, parameter: Parameter) -> str:
    """A parameter as it is typed. An optional one is in brackets, with its default."""
    if parameter.default is parameter.empty:
        return f"{name}=..."
    if parameter.default is None:
        return f"[{name}=...]"
    return f"[{name}={parameter.default}]"


def describe_step_type(kind: StepType) -> dict[str, Any]:
    """What `ops --json` prints of one step."""
    meanings = parameter_meanings(kind.__doc__)
    descriptions = []
    for name, parameter in kind.parameters.items():
        required = parameter.default is parameter.empty
        descriptions.append(
            {
                "name": name,
                "takes": parameters.describe_annotation(parameter.annotation),
                "meaning": meanings.get(name),
                "required": required,
                "default": None if required else parameter.default,
            }
        )
    return {"name": kind.name, "summary": kind.summary, "parameters": descriptions}
