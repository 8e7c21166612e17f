"""Reads bytecode in a form that does not depend on where lines break."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


class Instruction(NamedTuple):
    """One bytecode instruction."""

    name: str  # Such as "LOAD_GLOBAL".
    argument: Any  # The name, constant or jump target that its numeric argument stands for.
    offset: int
    is_jump: bool


def instructions(code: CodeType) -> list[Instruction]:
    """The bytecode without the padding and the fused pairs that depend on where lines break."""
    result = []
    for raw in dis.get_instructions(code):
        if "_FAST_" in raw.opname and isinstance(raw.argval, tuple):  # A fused pair, such as STORE_FAST_LOAD_FAST.
            actions = [word for word in raw.opname.split("_") if word in ("LOAD", "STORE")]
            for action, variable in zip(actions, raw.argval, strict=True):
                result.append(Instruction(f"{action}_FAST", variable, raw.offset, is_jump=False))
        elif raw.opname not in ("NOP", "EXTENDED_ARG"):
            argument = raw.argval
            if raw.opname == "KW_NAMES" and raw.arg is not None:  # Python 3.11 leaves these unresolved.
                argument = code.co_consts[raw.arg]
            result.append(Instruction(raw.opname, argument, raw.offset, is_jump=raw.opcode in dis.hasjrel))
    return result


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yields a code object, and those of the functions, classes and comprehensions within it at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
