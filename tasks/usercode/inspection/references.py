"""Finds the globals, closure variables and modules that a function refers to, by reading its bytecode."""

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
from tilewright.tasks.usercode.inspection.bytecode import (
    ATTRIBUTE_LOADS,
    LOCAL_LOADS,
    Instruction,
    instructions,
    nested_code,
)
from tilewright.tasks.usercode.user_code import (
    LOADED_BY_PATH,
    is_automatic_global,
    is_user_module,
    is_user_package,
    shipped_modules,
)

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}

AttributeChain = tuple[str, ...]  # The attributes read from a name: ("b", "c") in `a.b.c`.
_VALUE_ITSELF: AttributeChain = ()  # No attribute is read, as in `f(a)`, so any part of the value may be used.


class Binding(NamedTuple):
    """A name that a function reads, and what it holds now."""

    path: str  # As the function spells it: "GAIN", "helpers.normalise".
    namespace: dict[str, Any] | None  # The globals that hold it. None for a closure's variable.
    name: str
    value: Any
    is_intermediate: bool  # The value is a module of the user's that is used only to reach other bindings.


@dataclass
class References:
    """Everything that one function takes from outside itself."""

    bindings: list[Binding] = field(default_factory=list)
    imported: dict[str, ModuleType] = field(default_factory=dict)  # The user's modules that its body imports.
    whole_modules: list[ModuleType] = field(default_factory=list)  # The user's modules of which it may use any part.
    submodules: list[ModuleType] = field(default_factory=list)  # Libraries' submodules, such as `scipy.ndimage`.
    problems: list[str] = field(default_factory=list)  # Reasons why the fields above may be incomplete.
    reads_any_global: bool = False  # It looks up its module's globals by computed names.

    def add_binding(
        self, path: str, namespace: dict[str, Any] | None, name: str, value: object, chains: set[AttributeChain]
    ) -> None:
        """Adds a name, and if it holds a module, the attributes that `chains` read from that."""
        is_intermediate = is_user_module(value) and _VALUE_ITSELF not in chains
        self.bindings.append(Binding(path, namespace, name, value, is_intermediate))
        if isinstance(value, ModuleType):
            self.add_attributes(path, value, chains)

    def add_attributes(self, path: str, module: ModuleType, chains: set[AttributeChain]) -> None:
        """Adds the attributes that `chains` read from a module. Of a library, only submodules are added."""
        for name in sorted({chain[0] for chain in chains if chain}):
            tails = {chain[1:] for chain in chains if chain[:1] == (name,)}
            if not is_user_module(module):
                attribute = vars(module).get(name)
                if isinstance(attribute, ModuleType):
                    self.submodules.append(attribute)
                    self.add_attributes(path, attribute, tails)
            elif name == "__dict__":
                self.whole_modules.append(module)
            elif not is_automatic_global(name) and hasattr(module, name):
                self.add_binding(f"{path}.{name}", vars(module), name, getattr(module, name), tails)


class _Import(NamedTuple):
    """One name that an import statement in a function's body assigns."""

    module: str  # With its leading dots.
    names: tuple[str, ...]  # All that follow `from ... import`.
    chain: AttributeChain  # From the module that the statement yields to the value that it stores.
    variable: str | None  # The local variable that it is stored in. None if other functions can read it too.


def find_references(function: FunctionType) -> References:
    """Finds a function's references. This imports the user's modules that its body imports."""
    references = References()
    global_reads: dict[str, set[AttributeChain]] = defaultdict(set)
    local_reads: dict[str, set[AttributeChain]] = defaultdict(set)  # Closure variables too.
    imports: list[_Import] = []
    for code in nested_code(function.__code__):
        bytecode = instructions(code)
        cell_names = code.co_cellvars + code.co_freevars
        imports += _find_imports(bytecode, function.__code__.co_freevars)
        for index, (operation, argument, _, _) in enumerate(bytecode):
            if operation in _GLOBAL_LOADS:
                global_reads[argument].add(_attributes_after(bytecode, index))
            elif operation in _CELL_LOADS or (operation in LOCAL_LOADS and argument not in cell_names):
                local_reads[argument].add(_attributes_after(bytecode, index))
            if operation.startswith("LOAD_") and operation != "LOAD_CONST":
                references.problems += _dynamic_lookup_problems(function, bytecode, index)

    namespace = function.__globals__
    calls_globals = "globals" in global_reads and "globals" not in namespace
    sys_reads = global_reads.get("sys", set()) | local_reads.get("sys", set())
    # As in `sys.modules[__name__]`.
    finds_own_module = "__name__" in global_reads and any(chain[:1] == ("modules",) for chain in sys_reads)
    if calls_globals or finds_own_module:
        references.reads_any_global = True
        references.problems.append("it looks up its module's globals by computed names")
    for name, chains in sorted(global_reads.items()):
        if name in namespace and not is_automatic_global(name):
            references.add_binding(name, namespace, name, namespace[name], chains)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
        references.add_binding(name, None, name, value, local_reads[name] or {_VALUE_ITSELF})
    for statement in sorted(set(imports), key=repr):
        chains = local_reads.get(statement.variable or "") or {_VALUE_ITSELF}
        _follow_import(function, statement, chains, references)
    return references


def _attributes_after(bytecode: list[Instruction], index: int) -> AttributeChain:
    """The attributes that are read in a row from the value that an instruction loads."""
    end = index + 1
    while bytecode[end].name in ATTRIBUTE_LOADS:
        end += 1
    return tuple(instruction.argument for instruction in bytecode[index + 1 : end])


def _dynamic_lookup_problems(function: FunctionType, bytecode: list[Instruction], index: int) -> Iterator[str]:
    """Yields a reason if an instruction loads a function that can reach code which the bytecode does not name."""
    name = bytecode[index].argument
    if name in ("eval", "exec") and bytecode[index].name in _GLOBAL_LOADS and name not in function.__globals__:
        yield f"it calls {name}()"
    elif name == "__subclasses__":
        yield "it calls __subclasses__()"
    elif name in ("import_module", "__import__"):
        module = _sole_constant_argument(bytecode, index)
        if not isinstance(module, str) or module.startswith(".") or is_user_package(module.partition(".")[0]):
            yield f"it calls {name}() where an import statement would show what it uses"


def _sole_constant_argument(bytecode: list[Instruction], index: int) -> object:
    """The argument, if the function that an instruction loads is called at once with one constant. Otherwise None."""
    following = [instruction for instruction in bytecode[index + 1 : index + 4] if instruction.name != "PUSH_NULL"]
    if len(following) >= 2 and following[0].name == "LOAD_CONST" and "CALL" in following[1].name:
        return following[0].argument
    return None


def _find_imports(bytecode: list[Instruction], closure_names: Iterable[str]) -> Iterator[_Import]:
    """Yields each name that an import statement in this bytecode assigns."""
    for index, instruction in enumerate(bytecode):
        if instruction.name != "IMPORT_NAME":
            continue
        # The two instructions before it load the number of leading dots, and the names after `from ... import`.
        module = "." * bytecode[index - 2].argument + instruction.argument
        names = bytecode[index - 1].argument or ()
        chain: AttributeChain = ()
        stores_left = len(names) or 1
        for later in bytecode[index + 1 :]:
            if later.name == "IMPORT_FROM":
                chain += (later.argument,)
            elif later.name.startswith("STORE_"):
                is_local = later.name in ("STORE_FAST", "STORE_DEREF") and later.argument not in closure_names
                yield _Import(module, names, chain, later.argument if is_local else None)
                chain = ()
                stores_left -= 1
                if not stores_left:
                    break


def _follow_import(
    function: FunctionType, statement: _Import, chains: set[AttributeChain], references: References
) -> None:
    """Imports a statement's module, if it is the user's, and adds what `chains` read from the assigned name."""
    modules = shipped_modules(function)
    try:
        name = importlib.util.resolve_name(statement.module, function.__globals__.get("__package__"))
        package = name.partition(".")[0]
        if name not in modules:
            if not is_user_package(package):
                return
            __import__(name, fromlist=statement.names)
            modules = sys.modules
    except (Exception, SystemExit) as error:
        references.problems.append(f"importing {statement.module} fails here ({type(error).__name__}: {error})")
        return
    _refuse_name_clash(function, modules[package])
    references.imported |= {name: modules[name], package: modules[package]}
    # `from a.b import c` starts at the module `a.b`, but `import a.b` at `a`.
    root = modules[name if statement.names else package]
    chains = {statement.chain + chain for chain in chains}
    if _VALUE_ITSELF in chains:
        references.whole_modules.append(root)
    references.add_attributes(statement.module if statement.names else package, root, chains)


def _refuse_name_clash(function: FunctionType, module: ModuleType) -> None:
    """Refuses an imported module if another of its name lies beside the function's file.

    Step files from two folders share one `sys.modules`, so a late import can get the other's sibling.
    """
    if LOADED_BY_PATH not in function.__globals__:
        return
    folder = Path(function.__globals__["__file__"]).parent
    sibling = PathFinder.find_spec(module.__name__, [str(folder)])
    file = getattr(module, "__file__", None)
    if sibling and sibling.origin and sibling.origin != file:
        raise RefusedError(
            f"{function.__qualname__} imports '{module.__name__}', which is both {sibling.origin} "
            f"and {file}. Rename one of them, or move the import to the top of the file."
        )
