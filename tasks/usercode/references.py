"""Finds the globals, closure variables and modules that a function refers to."""

import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode.bytecode import Instruction, instructions
from tilewright.tasks.usercode.user_code import (
    LOADED_BY_PATH,
    _is_bookkeeping,
    is_user_module,
    is_users,
    nested_code,
    shipped_modules,
)

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
Chain = tuple[str, ...]  # the attributes read from a name: ("b", "c") in `a.b.c`


class Binding(NamedTuple):
    """A name that a function reads, and what it holds now."""

    path: str  # as the function spells it: "GAIN", "helpers.normalise"
    namespace: dict[str, Any] | None  # None for a closure's variable
    name: str
    value: Any
    passing: bool  # a module of the user's that is used only to reach other bindings


@dataclass
class References:
    """Everything that one function takes from outside itself."""

    bindings: list[Binding] = field(default_factory=list)
    imported: dict[str, ModuleType] = field(default_factory=dict)  # the user's modules, by its own imports
    whole: list[ModuleType] = field(default_factory=list)  # those of them that it may use any part of
    submodules: list[ModuleType] = field(default_factory=list)  # of libraries: `scipy.ndimage`
    obstacles: list[str] = field(default_factory=list)  # why the lists above may be incomplete
    reads_globals: bool = False

    def bind(self, path: str, namespace: dict[str, Any] | None, name: str, value: object, chains: set[Chain]) -> None:
        self.bindings.append(Binding(path, namespace, name, value, is_user_module(value) and () not in chains))
        if isinstance(value, ModuleType):
            self.follow(path, value, chains)

    def follow(self, path: str, module: ModuleType, chains: set[Chain]) -> None:
        for name in sorted({chain[0] for chain in chains if chain}):
            rest = {chain[1:] for chain in chains if chain[:1] == (name,)}
            if not is_user_module(module):
                if isinstance(inner := vars(module).get(name), ModuleType):
                    self.submodules.append(inner)
                    self.follow(path, inner, rest)
            elif name == "__dict__":
                self.whole.append(module)
            elif not _is_bookkeeping(name) and hasattr(module, name):
                self.bind(f"{path}.{name}", vars(module), name, getattr(module, name), rest)


class _Import(NamedTuple):
    module: str  # with its leading dots
    names: tuple[str, ...]  # after `from ... import`
    chain: Chain  # from the module that the statement yields to the value that it stores
    variable: str | None  # None if other functions can read it too


def references(function: FunctionType) -> References:
    """Find a function's references. This imports the user's modules that its body imports."""
    found = References()
    outer: dict[str, set[Chain]] = defaultdict(set)
    inner: dict[str, set[Chain]] = defaultdict(set)
    imports: list[_Import] = []
    for code in nested_code(function.__code__):
        steps = instructions(code)
        imports += _imports(steps, function.__code__.co_freevars)
        for index, step in enumerate(steps):
            if step.name in _GLOBAL_LOADS:
                outer[step.argument].add(_chain(steps, index))
            elif step.name in _CELL_LOADS or (
                step.name in _LOCAL_LOADS and step.argument not in code.co_cellvars + code.co_freevars
            ):
                inner[step.argument].add(_chain(steps, index))
            if step.name.startswith("LOAD_") and step.name != "LOAD_CONST":
                found.obstacles += _dynamic_lookup(function, steps, index)

    namespace = function.__globals__
    found.reads_globals = ("globals" in outer and "globals" not in namespace) or (
        "__name__" in outer and any(chain[:1] == ("modules",) for chain in outer.get("sys", set()) | inner["sys"])
    )
    if found.reads_globals:
        found.obstacles.append("it looks up its module's globals by computed names")
    for name, chains in sorted(outer.items()):
        if name in namespace and not _is_bookkeeping(name):
            found.bind(name, namespace, name, namespace[name], chains)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:
            continue
        found.bind(name, None, name, value, inner[name] or {()})
    for statement in sorted(set(imports), key=repr):
        _follow_import(function, statement, inner.get(statement.variable or "") or {()}, found)
    return found


def _chain(steps: list[Instruction], index: int) -> Chain:
    end = index + 1
    while steps[end].name in _ATTRIBUTE_LOADS:
        end += 1
    return tuple(step.argument for step in steps[index + 1 : end])


def _dynamic_lookup(function: FunctionType, steps: list[Instruction], index: int) -> Iterator[str]:
    name = steps[index].argument
    if name in ("eval", "exec") and steps[index].name in _GLOBAL_LOADS and name not in function.__globals__:
        yield f"it calls {name}()"
    elif name == "__subclasses__":
        yield "it calls __subclasses__()"
    elif name in ("import_module", "__import__"):
        first, then, *_ = [*(step for step in steps[index + 1 : index + 4] if step.name != "PUSH_NULL"), None]
        literal = first and then and first.name == "LOAD_CONST" and "CALL" in then.name and first.argument
        if not isinstance(literal, str) or literal.startswith(".") or is_users(literal.partition(".")[0]):
            yield f"it calls {name}() where an import statement would show what it uses"


def _imports(steps: list[Instruction], shared: Iterable[str]) -> Iterator[_Import]:
    for index, step in enumerate(steps):
        if step.name != "IMPORT_NAME":
            continue
        module, names = "." * steps[index - 2].argument + step.argument, steps[index - 1].argument or ()
        chain: Chain = ()
        left = len(names) or 1
        for later in steps[index + 1 :]:
            if later.name == "IMPORT_FROM":
                chain += (later.argument,)
            elif later.name.startswith("STORE_"):
                local = later.name in ("STORE_FAST", "STORE_DEREF") and later.argument not in shared
                yield _Import(module, names, chain, later.argument if local else None)
                chain, left = (), left - 1
                if not left:
                    break


def _follow_import(function: FunctionType, statement: _Import, chains: set[Chain], found: References) -> None:
    modules = shipped_modules(function)
    try:
        name = importlib.util.resolve_name(statement.module, function.__globals__.get("__package__"))
        top = name.partition(".")[0]
        if name not in modules:
            if not is_users(top):
                return
            __import__(name, fromlist=statement.names)
            modules = sys.modules
    except (Exception, SystemExit) as error:
        found.obstacles.append(f"importing {statement.module} fails here ({type(error).__name__}: {error})")
        return
    _refuse_namesake(function, modules[top])
    found.imported |= {name: modules[name], top: modules[top]}
    root = name if statement.names else top
    chains = {statement.chain + chain for chain in chains}
    if () in chains:
        found.whole.append(modules[root])
    found.follow(statement.module if statement.names else top, modules[root], chains)


def _refuse_namesake(function: FunctionType, module: ModuleType) -> None:
    """Step files from two folders share one `sys.modules`, so a late import can get the other's sibling."""
    if LOADED_BY_PATH in function.__globals__:
        sibling = PathFinder.find_spec(module.__name__, [str(Path(function.__globals__["__file__"]).parent)])
        if sibling and sibling.origin and sibling.origin != (file := getattr(module, "__file__", None)):
            raise RefusedError(
                f"{function.__qualname__} imports '{module.__name__}', which is both {sibling.origin} "
                f"and {file}. Rename one of them, or move the import to the top of the file."
            )
