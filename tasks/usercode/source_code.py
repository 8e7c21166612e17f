"""Reduces one function's code to a form that ignores comments, docstrings, layout and Python's version."""

import __future__

import ast
import dis
import inspect
import linecache
import tokenize
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from types import CodeType, FunctionType
from typing import NamedTuple

from tilewright.tasks.usercode.bytecode import Instruction, instructions
from tilewright.tasks.usercode.user_code import is_tilewright, nested_code

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Definition(NamedTuple):
    text: str  # the whole file or notebook cell
    node: _Function
    line: int


_verified: dict[tuple[CodeType, str], Definition] = {}  # outlasts later edits of the file


def code_form(function: FunctionType) -> str:
    """Text that is equal for equal code. Defaults, closures and globals are not part of it."""
    definition = find_definition(function.__code__)
    if definition is None:
        return ascii(_bytecode_form(function.__code__))
    node, given = definition.node, definition.node.args
    groups = (given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg])
    parameters = [[parameter.arg for parameter in group if parameter] for group in groups]
    # A library's decorator may keep its options where the object that it returns does not show them.
    decorators = [item for item in getattr(node, "decorator_list", ()) if not _is_task(item, function)]
    return ascii((type(node).__name__, parameters, _tree_form(decorators), _tree_form(node.body)))


def find_definition(code: CodeType) -> Definition | None:
    """The definition that compiles to this code. The file may have changed since it was imported."""
    key = code, code.co_filename
    if key not in _verified:
        form = _bytecode_form(code)
        for text in _texts(code.co_filename):
            for piecewise in (False, True):
                flags = code.co_flags & _FUTURE_ANNOTATIONS
                matches = [
                    definition
                    for compiled, definition in _definitions(text, flags, code.co_name == "<lambda>", piecewise)
                    if compiled.co_qualname == code.co_qualname and _bytecode_form(compiled) == form
                ]
                if matches:
                    _verified[key] = min(matches, key=lambda definition: abs(definition.line - code.co_firstlineno))
                    return _verified[key]
    return _verified.get(key)


def read_text(file: str) -> str | None:
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
        return stream.read()
    return None


def _texts(file: str) -> Iterator[str]:
    if text := read_text(file):
        yield text
    if lines := linecache.getlines(file):
        yield "".join(lines)


@lru_cache(maxsize=64)
def _definitions(text: str, flags: int, lambdas: bool, piecewise: bool) -> list[tuple[CodeType, Definition]]:
    """Compile a file without running it, and pair each def, or each lambda, with its code."""
    found = []
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        by_line = {}
        for number, node in enumerate(list(ast.walk(tree)), start=text.count("\n") + 2):
            if lambdas and isinstance(node, ast.Lambda):
                # Lambdas can share a line, so each gets a line of its own to be known by.
                by_line[number, "<lambda>"] = Definition(text, node, node.lineno)
                node.lineno = node.end_lineno = number
                node.col_offset = node.end_col_offset = 0
            elif not lambdas and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                by_line[line, node.name] = Definition(text, node, line)
        # IPython compiles a cell statement by statement, which gives slightly different bytecode.
        for body in [[statement] for statement in tree.body] if piecewise else [tree.body]:
            module = ast.Module(body, type_ignores=[])
            top = compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            for code in nested_code(top):
                if definition := by_line.get((code.co_firstlineno, code.co_name)):
                    found.append((code, definition))
    return found


def _is_task(decorator: ast.expr, function: FunctionType) -> bool:
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    if isinstance(callee, ast.Name):
        return callee.id == "task" or is_tilewright(getattr(function.__globals__.get(callee.id), "__module__", ""))
    return isinstance(callee, ast.Attribute) and callee.attr == "task"


def _tree_form(node: object) -> object:
    if isinstance(node, list):
        return [_tree_form(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.Constant):
        return "Constant", _constant_form(node.value)
    if isinstance(node, ast.JoinedStr):
        # Versions split the literal text of an f-string differently.
        parts: list[object] = []
        for literal, group in groupby(node.values, lambda part: isinstance(part, ast.Constant)):
            if not literal:
                parts += map(_tree_form, group)
            elif text := "".join(str(part.value) for part in group if isinstance(part, ast.Constant)):
                parts.append(text)
        return "JoinedStr", parts
    if isinstance(node, ast.AST):
        # Fields that newer versions add are empty in code that older versions can read.
        fields = [(name, _tree_form(value)) for name, value in sorted(ast.iter_fields(node)) if name != "ctx"]
        return type(node).__name__, [(name, form) for name, form in fields if form not in (None, [])]
    return node


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _bytecode_form(code: CodeType) -> object:
    steps: list[Instruction] = []
    for step in instructions(code):
        if step.name == "STORE_NAME" and step.argument in ("__doc__", "__firstlineno__"):
            steps.pop()  # the value that a class's body was about to store
        else:
            steps.append(step)
    offsets = [step.offset for step in steps]
    body = [
        (step.name, bisect_left(offsets, step.argument) if step.jumps else _constant_form(step.argument))
        for step in steps
    ]
    handlers = [
        ([bisect_left(offsets, offset) for offset in entry[:3]], entry[3:])
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return counts, code.co_flags & _CALLING_FLAGS, code.co_varnames, code.co_freevars, body, handlers


def _constant_form(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_name, _bytecode_form(value)
    if isinstance(value, tuple):
        return [_constant_form(item) for item in value]
    if isinstance(value, frozenset):
        return "frozenset", sorted(ascii(_constant_form(item)) for item in value)
    return hex(value) if type(value) is int else ascii(value)
