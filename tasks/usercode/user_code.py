"""Tells the user's code from installed libraries, and finds what a function of the user's refers to."""

import dis
import importlib
import importlib.util
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard, TypeVar

from tilewright.core.errors import RefusedError

LOADED_BY_PATH = "__tilewright_by_path__"  # marks a module as the user's, wherever its file lies
SHIPPED_MODULES = "__tilewright_modules__"  # in the builtins of unpacked code: what it may import

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib")), *site.getsitepackages())
]
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_LOCAL_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}

_TASK_PACKAGES: set[str] = set()

T = TypeVar("T")
Chain = tuple[str, ...]  # the attributes read from a name: ("b", "c") in `a.b.c`


def declares_a_task(module: str) -> None:
    """Makes a module's package the user's own, even if it is installed."""
    _TASK_PACKAGES.add(module.partition(".")[0])


def after_its_imports(walk: Callable[[], T]) -> T:
    """Repeats a walk over the user's code until it imports nothing.

    A module imported on the way may have added to a registry that the walk had already passed.
    """
    while True:
        modules = len(sys.modules)
        result = walk()
        if len(sys.modules) == modules:
            return result


def is_tilewright(module: object) -> bool:
    """Whether a module of this name is one of ours."""
    return str(module).partition(".")[0] == "tilewright"


@cache
def is_library_file(file: str) -> bool:
    path = Path(file).resolve()
    return not {"site-packages", "dist-packages"}.isdisjoint((*path.parts, *Path(file).parts)) or any(
        folder in _LIBRARY_FOLDERS or path.relative_to(folder).as_posix() in _installed_in(folder)
        for folder in (path, *path.parents)
    )


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put there, perhaps beside the user's own."""
    with suppress(OSError, ValueError):
        if any(Path(entry).resolve() == folder for entry in sys.path):
            rows = (row for record in folder.glob("*.dist-info/RECORD") for row in record.read_text().splitlines())
            return frozenset(row.rsplit(",", 2)[0] for row in rows)
    return frozenset()


def _is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that workers import for themselves."""
    name = str(namespace.get("__name__"))
    top = name.partition(".")[0]
    if name == "__main__" or LOADED_BY_PATH in namespace:
        return False
    if is_tilewright(name):
        return True
    if top in _TASK_PACKAGES:
        return str(namespace.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    if isinstance(file := namespace.get("__file__"), str):
        return is_library_file(file) or file.endswith(tuple(EXTENSION_SUFFIXES))
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return True
    if folders := list(namespace.get("__path__") or ()):
        return all(map(is_library_file, folders))
    return top != name and is_library_module(top)


def is_library_module(name: object) -> bool:
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module is not None and _is_library_namespace(getattr(module, "__dict__", {}))


def is_user_module(value: object) -> TypeGuard[ModuleType]:
    return isinstance(value, ModuleType) and not _is_library_namespace(vars(value))


def library_name(value: object) -> tuple[str, str] | None:
    """The module and the name under which an installed library offers this very object, if one does."""
    if isinstance(value, type):
        if value.__flags__ & _IMMUTABLE_TYPE or not value.__flags__ & _HEAP_TYPE:
            return value.__module__, value.__qualname__
    elif not callable(value):
        return None
    # The second module finds the likes of `random.random`, a method of a hidden instance.
    for module in (getattr(value, "__module__", None), type(getattr(value, "__self__", None)).__module__):
        for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
            if isinstance(module, str) and isinstance(name, str) and is_library_module(module):
                found: object = sys.modules[module]
                for part in name.split("."):
                    found = getattr(found, part, None)
                if found is value:
                    return module, name
    return None


def is_user_class(value: object) -> TypeGuard[type]:
    return isinstance(value, type) and library_name(value) is None


def is_user_function(value: object) -> TypeGuard[FunctionType]:
    # The globals decide, since `functools.wraps` copies `__module__` from one function to another.
    return (
        isinstance(value, FunctionType) and not _is_library_namespace(value.__globals__) and library_name(value) is None
    )


def is_single_dispatch(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"


def shipped_modules(function: Any) -> dict[str, ModuleType]:
    """The user's modules that came with an unpacked function, for its import statements."""
    modules: dict[str, ModuleType] = function.__builtins__.get(SHIPPED_MODULES, {})
    return modules


def contents(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What a module defines, without the entries that Python adds."""
    return {
        name: value for name, value in sorted(namespace.items()) if not _is_bookkeeping(name) and name != LOADED_BY_PATH
    }


def _is_bookkeeping(name: str) -> bool:
    """Whether Python itself sets the global of this name."""
    return name.startswith("__") and name.strip("_") in {
        *("name", "file", "package", "path", "doc", "spec", "loader", "cached"),
        *("builtins", "annotations", "warningregistry"),
    }


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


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


def is_users(top: str) -> bool:
    """Whether a top-level module is the user's, without importing it: the driver may lack a GPU."""
    if top in sys.modules:
        return is_user_module(sys.modules[top])
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            file = spec.origin if spec.has_location else None
            folders = spec.submodule_search_locations
            return not _is_library_namespace({"__name__": top, "__file__": file, "__path__": folders, "__spec__": spec})
    return False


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
