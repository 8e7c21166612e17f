"""Finds out from a task's bytecode whether it reads `context.nodata` or `context.shape`."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from tilewright.tasks.usercode.inspection.bytecode import (
    ATTRIBUTE_LOADS,
    LOCAL_LOADS,
    Instruction,
    instructions,
    nested_code,
)
from tilewright.tasks.usercode.inspection.references import find_references
from tilewright.tasks.usercode.user_code import is_user_class, is_user_function

_VARIABLE_LOADS = LOCAL_LOADS | {"LOAD_DEREF"}


def reads_context_nodata(target: Any) -> bool:
    """Whether a task's code, or the user's code that it hands its context to, shows a read of `context.nodata`."""
    pairs = [pair for function in _functions_used_by(target) for pair in _instruction_pairs(function)]
    after_context = [second for first, second in pairs if _loads_variable(first, "context")]
    if any(map(_loads_nodata, after_context)):
        return True
    if all(second.name in ATTRIBUTE_LOADS for second in after_context):
        return False
    # The context may have another name by now, or be given to `getattr`.
    return any(
        (_loads_nodata(second) and not _loads_variable(first, "self") and first.name != "LOAD_GLOBAL")
        or (first.name in _VARIABLE_LOADS and second.name == "LOAD_CONST" and second.argument == "nodata")
        for first, second in pairs
    )


def may_read_context_shape(target: Any) -> bool:
    """Whether a task's code reads `context.shape`, or hands its context to code that might."""
    pairs = (pair for function in _functions_used_by(target) for pair in _instruction_pairs(function))
    after_context = (second for first, second in pairs if _loads_variable(first, "context"))
    return any(second.name not in ATTRIBUTE_LOADS or second.argument == "shape" for second in after_context)


def _loads_variable(instruction: Instruction, name: str) -> bool:
    return instruction.name in _VARIABLE_LOADS and instruction.argument == name


def _loads_nodata(instruction: Instruction) -> bool:
    return instruction.name in ATTRIBUTE_LOADS and instruction.argument == "nodata"


def _instruction_pairs(function: FunctionType) -> Iterator[tuple[Instruction, Instruction]]:
    """Each instruction of a function, and of the functions within it, with the one after it."""
    for code in nested_code(function.__code__):
        yield from itertools.pairwise(instructions(code))


def _functions_used_by(target: Any) -> list[FunctionType]:
    """A task's own functions, and those of the user's that they refer to at any depth."""
    functions = []
    seen: dict[int, Any] = {}  # By id, which is unique only while its object lives.
    pending = [(target, True)]  # With whether it is part of the task itself, which may come from a library.
    while pending:
        value, is_own = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType) and (is_own or is_user_function(value)):
            functions.append(value)
            pending += [(binding.value, False) for binding in find_references(value).bindings]
        pending += [(part, is_own) for part in _callable_parts(value, is_own)]
    return functions


def _callable_parts(value: Any, is_own: bool) -> list[Any]:
    """What a call of this value may lead to: a class's methods, an instance's class, or what a wrapper wraps."""
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if is_own or is_user_class(base)]
        members = (member for base in bases for member in vars(base).values())
        return [member for member in members if isinstance(member, FunctionType | staticmethod | classmethod)]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func]
    if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        return [wrapped]
    return [type(value)] if is_own or is_user_class(type(value)) else []
