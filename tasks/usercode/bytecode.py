"""Reads bytecode in a form that does not depend on where lines break."""

import dis
from types import CodeType
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    name: str
    argument: Any
    offset: int
    jumps: bool


def instructions(code: CodeType) -> list[Instruction]:
    """The bytecode without the padding and the fused pairs that depend on where lines break."""
    found = []
    for step in dis.get_instructions(code):
        if "_FAST_" in step.opname and isinstance(step.argval, tuple):
            kinds = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            for kind, name in zip(kinds, step.argval, strict=True):
                found.append(Instruction(f"{kind}_FAST", name, step.offset, False))
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            argument = step.argval
            if step.opname == "KW_NAMES" and step.arg is not None:  # 3.11 leaves these unresolved
                argument = code.co_consts[step.arg]
            found.append(Instruction(step.opname, argument, step.offset, step.opcode in dis.hasjrel))
    return found
