"""Reduces one function's code to a form that ignores comments, docstrings, layout and Python's version.

The form comes from the syntax tree. Without source that matches the code it comes from the bytecode, which does depend
on the version. Forms are hashed into stored fingerprints, so they must never change.
"""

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

from tilewright.tasks.usercode.inspection.bytecode import Instruction, instructions, nested_code
from tilewright.tasks.usercode.user_code import is_tilewright

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Definition(NamedTuple):
    """A function's `def` or `lambda` in source text."""

    text: str  # The whole file or notebook cell.
    node: _Function
    line: int  # Where it begins, at its first decorator if it has any.


# Definitions that were seen to compile to a code object, by that and its file. They outlast later edits of the file.
_verified: dict[tuple[CodeType, str], Definition] = {}


def code_form(function: FunctionType) -> str:
    """Text that is equal for equal code. Defaults, closures and globals are not part of it."""
    definition = find_definition(function.__code__)
    if definition is None:
        return ascii(_bytecode_form(function.__code__))
    node = definition.node
    groups = (node.args.posonlyargs, node.args.args, [node.args.vararg], node.args.kwonlyargs, [node.args.kwarg])
    parameters = [[parameter.arg for parameter in group if parameter] for group in groups]
    # A library's decorator may keep its options where the object that it returns does not show them.
    decorators = [item for item in getattr(node, "decorator_list", ()) if not _is_task_decorator(item, function)]
    return ascii((type(node).__name__, parameters, _tree_form(decorators), _tree_form(node.body)))


def find_definition(code: CodeType) -> Definition | None:
    """The definition that compiles to this code, if any does. The file may have changed since it was imported."""
    key = code, code.co_filename
    if key in _verified:
        return _verified[key]
    form = _bytecode_form(code)
    flags = code.co_flags & _FUTURE_ANNOTATIONS
    is_lambda = code.co_name == "<lambda>"
    for text in _candidate_texts(code.co_filename):
        for by_statement in (False, True):
            matches = [
                definition
                for compiled, definition in _compile_definitions(text, flags, is_lambda, by_statement)
                if compiled.co_qualname == code.co_qualname and _bytecode_form(compiled) == form
            ]
            if matches:
                _verified[key] = min(matches, key=lambda definition: abs(definition.line - code.co_firstlineno))
                return _verified[key]
    return _verified.get(key)


def read_text(file: str) -> str | None:
    """The text of a Python file, in the encoding that it declares. None if it cannot be read."""
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
        return stream.read()
    return None


def _candidate_texts(file: str) -> Iterator[str]:
    """Yields a file's present text, and then the cached one, which is all that a notebook cell or shipped code has."""
    if text := read_text(file):
        yield text
    if lines := linecache.getlines(file):
        yield "".join(lines)


@lru_cache(maxsize=64)
def _compile_definitions(text: str, flags: int, lambdas: bool, by_statement: bool) -> list[tuple[CodeType, Definition]]:
    """Compiles a file without running it, and pairs each def, or each lambda, with its code."""
    pairs = []
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        by_line_and_name = {}
        past_the_end = text.count("\n") + 2
        for unused_line, node in enumerate(list(ast.walk(tree)), start=past_the_end):
            if lambdas and isinstance(node, ast.Lambda):
                # Lambdas can share a line, so each gets a line of its own to be known by.
                by_line_and_name[unused_line, "<lambda>"] = Definition(text, node, node.lineno)
                node.lineno = node.end_lineno = unused_line
                node.col_offset = node.end_col_offset = 0
            elif not lambdas and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                by_line_and_name[line, node.name] = Definition(text, node, line)
        # IPython compiles a cell statement by statement, which gives slightly different bytecode.
        bodies = [[statement] for statement in tree.body] if by_statement else [tree.body]
        for body in bodies:
            module = ast.Module(body, type_ignores=[])
            module_code = compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            for code in nested_code(module_code):
                if definition := by_line_and_name.get((code.co_firstlineno, code.co_name)):
                    pairs.append((code, definition))
    return pairs


def _is_task_decorator(decorator: ast.expr, function: FunctionType) -> bool:
    """Whether a decorator of this function is `@task`, under any name."""
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    if isinstance(callee, ast.Name):
        return callee.id == "task" or is_tilewright(getattr(function.__globals__.get(callee.id), "__module__", ""))
    return isinstance(callee, ast.Attribute) and callee.attr == "task"


def _tree_form(node: object) -> object:
    """The form of a syntax tree, without positions or statements that do nothing."""
    if isinstance(node, list):
        return [_tree_form(item) for item in node if not _does_nothing(item)]
    if isinstance(node, ast.Constant):
        return "Constant", _constant_form(node.value)
    if isinstance(node, ast.JoinedStr):
        # Versions split the literal text of an f-string differently.
        parts: list[object] = []
        for is_literal, group in groupby(node.values, lambda part: isinstance(part, ast.Constant)):
            if not is_literal:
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
    """Whether a node is `pass`, or a bare constant such as a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _bytecode_form(code: CodeType) -> object:
    """The form of compiled code, without docstrings and line numbers. It holds for one version of Python."""
    kept: list[Instruction] = []
    for instruction in instructions(code):
        if instruction.name == "STORE_NAME" and instruction.argument in ("__doc__", "__firstlineno__"):
            kept.pop()  # The value that a class's body was about to store.
        else:
            kept.append(instruction)
    # Dropped instructions shift the offsets, so jumps and handlers refer to instructions by their index instead.
    offsets = [instruction.offset for instruction in kept]
    body = [
        (name, bisect_left(offsets, argument) if is_jump else _constant_form(argument))
        for name, argument, _, is_jump in kept
    ]
    handlers = [  # An entry begins with three offsets: its start, its end and its target.
        ([bisect_left(offsets, offset) for offset in entry[:3]], entry[3:])
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return counts, code.co_flags & _CALLING_FLAGS, code.co_varnames, code.co_freevars, body, handlers


def _constant_form(value: object) -> object:
    """The form of a constant in code, or of an instruction's argument."""
    if isinstance(value, CodeType):
        return value.co_name, _bytecode_form(value)
    if isinstance(value, tuple):
        return [_constant_form(item) for item in value]
    if isinstance(value, frozenset):
        return "frozenset", sorted(ascii(_constant_form(item)) for item in value)
    return hex(value) if type(value) is int else ascii(value)
