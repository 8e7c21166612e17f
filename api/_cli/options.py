"""Gives a command the options that `tasks/planning/options.py` declares."""

import functools
import os
import re
from dataclasses import make_dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import typer
from typer.core import TyperCommand
from typer.main import get_command

from tilewright.tasks.planning.options import PreviewOptions, RunOptions, SubmitOptions, SummaryOptions, declared
from tilewright.tasks.steps.builtin import BUILTINS


class _CommandWithOptions(TyperCommand):
    """A command whose function finds the values of the declared options in its context's `obj`."""

    options: ClassVar[type]

    def __init__(self, *arguments: Any, params: list[Any], **keywords: Any) -> None:
        super().__init__(*arguments, params=[*params, *_parameters(self.options)], **keywords)

    def invoke(self, ctx: Any) -> Any:
        values = {name: ctx.params.pop(name) for name in declared(self.options)}
        ctx.obj = {name: value for name, value in values.items() if value not in (None, (), [])}
        return super().invoke(ctx)


class SummaryCommand(_CommandWithOptions):
    """`measure` or `stats`."""

    options = SummaryOptions


class RunCommand(_CommandWithOptions):
    """`run`. Typer cannot express that the number after --pyramid may be left out, and knows no step's parameters."""

    options: ClassVar[type] = RunOptions

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        owners = {name: word for word in args if word in BUILTINS for name in BUILTINS[word].parameters}
        for option in (word.partition("=")[0] for word in args if word.startswith("--")):
            if (name := option[2:].replace("-", "_")) in owners:
                ctx.fail(f"{option} is not an option, but a parameter of {owners[name]}. Write {name}=VALUE after it.")
        completed = [
            "--pyramid=auto" if word == "--pyramid" and not re.match(r"-?\d+$", after) else word
            for word, after in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, completed)


class PreviewCommand(RunCommand):
    """`preview`."""

    options = PreviewOptions


class SubmitCommand(RunCommand):
    """`submit`."""

    options = SubmitOptions

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] in ("measure", "stats") and not os.path.exists(args[0]):
            ctx.fail(
                f"To submit {args[0]}, write `tilewright {args[0]} ... --submit`. For a source, write ./{args[0]}."
            )
        return super().parse_args(ctx, args)


@functools.cache
def _parameters(options: type) -> list[Any]:
    """The declared options as Typer's parameters, each of which is None unless it is given."""
    fields = []
    for name, option in declared(options).items():
        spelling = option.spelling or f"--{name.replace('_', '-')}"
        kind: Any = bool if option.metavar is None else list[str] if option.repeats else option.word
        details = typer.Option(spelling, metavar=option.metavar, help=option.help, show_default=False)
        fields.append((name, Annotated[kind | None, details], None))
    # Typer reads parameters from a callable's annotations, and a dataclass is one that can be built from a list.
    holder = typer.Typer(add_completion=False)
    holder.command()(make_dataclass("Options", fields))
    return list(get_command(holder).params)
