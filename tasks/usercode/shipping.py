"""Carries the user's code to workers that cannot import it: by value, and libraries by reference.

Each unpacking builds private copies of the parts of the user's modules that the code uses. They never
enter `sys.modules`, so two versions of one file can live in the same worker.
"""

import builtins
import enum
import functools
import gc
import importlib.util
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode import user_code
from tilewright.tasks.usercode.inspection.references import find_references
from tilewright.tasks.usercode.inspection.source_code import find_definition, read_text
from tilewright.tasks.usercode.user_code import SHIPPED_MODULES, is_user_class, is_user_function, is_user_module

_PROTOCOL = pickle.HIGHEST_PROTOCOL
_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_LRU_CACHE = type(functools.cache(len))
_SEARCH_DEPTH = 8  # How many levels of each variable are searched for an object that cannot be pickled.

# How to rebuild an object, as `__reduce__` returns it.
_Reduction = tuple[Any, ...]


_TASK_REMEDY = "Make the task a class and build this object in its __init__, which runs once on each worker."


def pack(obj: object, pickler_class: "type[Pickler] | None" = None) -> bytes:
    """Serialises an object, with as much of the user's code as it needs."""
    return user_code.repeat_until_no_imports(lambda: _dump(obj, pickler_class or Pickler, _TASK_REMEDY))


def reachable_objects(obj: object, opaque: type, remedy: str) -> list[Any]:
    """The objects, other than plain data, that `pack` meets in this one. Instances of `opaque` are passed over.

    `remedy` ends the refusal of one that cannot be pickled.
    """
    by_id: dict[int, Any] = {}

    class Collector(Pickler):
        """Keeps each object that it pickles."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, opaque):
                return tuple, ()
            by_id[id(obj)] = obj
            return super().reducer_override(obj)

    user_code.repeat_until_no_imports(lambda: _dump(obj, Collector, remedy))
    return list(by_id.values())


def _dump(obj: object, pickler_class: "type[Pickler]", remedy: str) -> bytes:
    """Pickles Python's version and then the object. Refuses by name what cannot be pickled."""
    stream = io.BytesIO()
    pickle.dump(sys.version_info[:2], stream)
    pickler = pickler_class(stream)
    try:
        pickler.dump(obj)
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(
            f"Cannot send {pickler.describe_failed_object()} to the workers: {error}. {remedy}"
        ) from None
    return stream.getvalue()


def unpack(data: bytes, unpickler_class: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    """Rebuilds what `pack` was given."""
    stream = io.BytesIO(data)
    packed_on = pickle.load(stream)
    running = sys.version_info[:2]
    if packed_on != running:  # Foreign bytecode would crash the interpreter.
        raise RefusedError(
            f"The job was started on Python {packed_on[0]}.{packed_on[1]}, but this worker runs "
            f"{running[0]}.{running[1]}. Use the same version on both."
        )
    return unpickler_class(stream).load()


class _Call:
    """Unpickles as the result of a call, made once however often it is referred to."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> _Reduction:
        return self._reduction


def _build_then_fill(
    build: Callable[..., object], arguments: tuple[Any, ...], fill: Callable[[Any, Any], None], state: object
) -> _Reduction:
    """Unpickles as `obj = build(*arguments)` and then `fill(obj, state)`, so `state` may refer to the object."""
    return build, arguments, state, None, None, fill


class _ClassParts(NamedTuple):
    """A class taken apart. `fill(build(*arguments), state)` makes a new one."""

    build: Callable[..., type]
    arguments: tuple[Any, ...]
    fill: Callable[[type, Any], object]
    state: object


def _class_by_value(cls: type) -> _ClassParts:
    """Takes a class apart with cloudpickle. This is the only use of its private interface.

    The public `register_pickle_by_value` affects every thread of the process. And it gives the class a tracking id,
    by which unpickling overwrites the original or an earlier copy. No public option leaves that id out.
    """
    build, arguments, state, _, _, fill = cloudpickle.cloudpickle._dynamic_class_reduce(cls)
    *definition, _tracking_id, extra = arguments
    return _ClassParts(build, (*definition, None, extra), fill, state)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's functions, classes and modules by value, and libraries by reference.

    Functions and modules are made empty and filled afterwards, so that they can refer to each other.
    """

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, protocol=_PROTOCOL)
        self._builtins = _Call(_new_builtins)
        # What functions share: closure cells and modules by the original's id, and source texts by their file.
        self._shared: dict[object, _Call] = {}
        # For messages: each variable met so far with the words for it, and the object being pickled.
        self._variables: list[tuple[str, object]] = []
        self._current: object = None

    def reducer_override(self, obj: Any) -> Any:
        """Says how to rebuild an object. `pickle` calls it for all but plain data."""
        self._current = obj
        if is_user_function(obj):
            return self._reduce_function(obj)
        if is_user_class(obj):
            return self._reduce_class(obj)
        if is_user_module(obj):
            contents = user_code.defined_globals(vars(obj))
            self._note_variables(f"{obj.__name__}.", contents)
            return _build_then_fill(_identity, (self.module_copy(vars(obj)),), _update_attributes, contents)
        if isinstance(obj, CodeType):  # Some releases of cloudpickle drop the file's name.
            return marshal.loads, (marshal.dumps(obj),)
        if sentinel := _library_sentinel(obj):  # A copy would fail `is`.
            return pkgutil.resolve_name, (sentinel,)
        if isinstance(obj, functools.cached_property):  # It holds a lock on Python 3.11.
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        if library := user_code.library_name(obj):
            owner = getattr(obj, "__self__", None)
            if type(owner).__module__.startswith(("random", "numpy.random")):
                # A copy of the hidden generator would give the same numbers on every worker.
                return pkgutil.resolve_name, (f"{library.module}:{library.name}",)
            return super().reducer_override(obj)
        if user_code.is_single_dispatch(obj):
            return _build_then_fill(functools.singledispatch, (obj.__wrapped__,), _register_all, dict(obj.registry))
        if type(obj) is np.vectorize:  # Once called, it caches ufuncs that do not pickle.
            return object.__new__, (np.vectorize,), {**vars(obj), "_ufunc": {}}
        if type(obj) is _LRU_CACHE:
            state = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
            return _new_lru_cache, (obj.__wrapped__, obj.cache_parameters()), state
        if isinstance(obj, FunctionType):  # A library's wrapper, which has taken the name of the user's function.
            return self._reduce_function(obj)
        if is_user_class(type(obj)):
            self._note_variables(f"{type(obj).__name__}.", getattr(obj, "__dict__", {}))
        # The rest would by default be pickled as a name in the user's module, which workers cannot import.
        if isinstance(obj, typing.TypeVar | typing.ParamSpec | typing.TypeVarTuple):
            return type(obj), (obj.__name__,)
        if isinstance(obj, typing.NewType):
            return typing.NewType, (vars(obj)["__name__"], obj.__supertype__), vars(obj)
        if type(obj).__name__ == "TypeAliasType":
            return type(obj), (obj.__name__, Any)
        if type(obj) not in self.dispatch_table and is_user_module(sys.modules.get(getattr(obj, "__module__", ""))):
            reduction = obj.__reduce_ex__(_PROTOCOL)
            if isinstance(reduction, str):
                raise pickle.PicklingError(f"a {type(obj).__name__} can only be imported, not copied")
            return reduction
        return super().reducer_override(obj)

    def _reduce_function(self, function: FunctionType) -> _Reduction:
        """Copies a function with its closure, and with the globals and modules that it refers to."""
        code = function.__code__
        references = find_references(function)
        cells = {
            name: self._shared.setdefault(id(cell), _Call(CellType))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        # A function that a library made finds its globals in the worker's own import of that library.
        module_name = str(function.__globals__.get("__name__"))
        in_library = user_code.is_library_module(module_name) and vars(sys.modules[module_name]) is function.__globals__
        module = _Call(importlib.import_module, module_name) if in_library else self.module_copy(function.__globals__)

        assignments: list[tuple[_Call, str, object]] = []  # Arguments for `setattr`.
        for path, namespace, name, value, is_intermediate in references.bindings:
            self._variables.append((f"'{path}' (used by {code.co_qualname})", value))
            if is_intermediate:
                value = self.module_copy(vars(value))
            if namespace is None:
                assignments.append((cells[name], "cell_contents", value))
            elif not in_library:
                assignments.append((self.module_copy(namespace), name, value))
        if references.reads_any_global and not in_library:
            contents = user_code.defined_globals(function.__globals__)
            self._note_variables("", contents)
            assignments += [(module, name, value) for name, value in contents.items()]

        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        defaults = function.__defaults__, function.__kwdefaults__
        self._variables.append((f"a default argument of {code.co_qualname}", defaults))
        imported = {name: self.module_copy(vars(original)) for name, original in references.imported.items()}
        # Unpickling these fills the modules, imports the submodules, and registers the source.
        side_effects = [references.whole_modules, references.submodules, self._source_for_tracebacks(code)]
        state = fields, assignments, imported, side_effects
        return _build_then_fill(_new_function, (code, module, tuple(cells.values())), _fill_function, state)

    def _reduce_class(self, cls: type) -> _Reduction:
        """Copies a class, so that each unpacking makes a new one."""
        self._note_variables(f"{cls.__qualname__}.", vars(cls))
        parts = _class_by_value(cls)
        # cloudpickle forgets what the `__init__` of an enum has set on the members.
        members = cls.__members__.values() if issubclass(cls, enum.Enum) else ()
        member_attributes = [
            (member, {name: value for name, value in vars(member).items() if not name.endswith("_")})
            for member in members
        ]
        return _build_then_fill(parts.build, parts.arguments, _fill_class, (parts.fill, parts.state, member_attributes))

    def module_copy(self, namespace: Mapping[str, Any]) -> _Call:
        """Stands for the one copy of the module that has these globals. It is empty until something fills it."""
        if id(namespace) not in self._shared:
            basics = {name: namespace[name] for name in ("__name__", "__package__", "__file__") if name in namespace}
            self._shared[id(namespace)] = _Call(_new_module, basics, self._builtins)
        return self._shared[id(namespace)]

    def _source_for_tracebacks(self, code: CodeType) -> _Call | None:
        """Carries the text that tracebacks should quote. None if no text matches the code and its line numbers."""
        definition = find_definition(code)
        if definition is None or definition.line != code.co_firstlineno:
            return None
        return self._shared.setdefault(code.co_filename, _Call(_register_source, code.co_filename, definition.text))

    def _note_variables(self, prefix: str, values: Mapping[str, object]) -> None:
        """Remembers these variables' names, in case one holds something that cannot be pickled."""
        self._variables += [(f"'{prefix}{name}'", value) for name, value in values.items()]

    def describe_failed_object(self) -> str:
        """Names the variable nearest to the object at which pickling stopped."""
        level = self._variables[::-1]  # The search is breadth-first, and prefers the latest variables.
        seen = set()
        for _ in range(_SEARCH_DEPTH):
            next_level = []
            for name, value in level:
                if value is self._current:
                    return name
                if id(value) not in seen and not isinstance(value, type | FunctionType | ModuleType):
                    seen.add(id(value))
                    next_level += [(name, referent) for referent in gc.get_referents(value)]
            level = next_level
        return f"a {type(self._current).__name__} object"


def _library_sentinel(value: object) -> str | None:
    """The name of an object without state that a library keeps, such as `dataclasses.MISSING`."""
    cls = type(value)
    is_empty = cls is object or (cls.__base__ is object and getattr(value, "__dict__", None) == {})
    if not is_empty or callable(value) or is_user_class(cls):
        return None
    for module_name, module in list(sys.modules.items()):
        for name, candidate in list(getattr(module, "__dict__", {}).items()):
            if candidate is value and user_code.is_library_module(module_name):
                return f"{module_name}:{name}"
    return None


# The functions below run during unpickling.


def _new_builtins() -> dict[str, Any]:
    """Builtins under which an import statement finds the shipped modules first."""
    modules: dict[str, ModuleType] = {}

    def import_shipped(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        absolute = importlib.util.resolve_name("." * level + name, globals.get("__package__")) if level else name
        if absolute in modules:
            return modules[absolute if fromlist else absolute.partition(".")[0]]
        return builtins.__import__(name, globals, locals, fromlist, level)

    return {**vars(builtins), "__import__": import_shipped, SHIPPED_MODULES: modules}


def _new_module(basics: dict[str, Any], own_builtins: dict[str, Any]) -> ModuleType:
    module = ModuleType("__main__")
    vars(module).update(basics, __builtins__=own_builtins)
    return module


def _new_function(code: CodeType, module: ModuleType, cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, vars(module), closure=cells)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    """Sets a new function's attributes, and the variables and modules that it refers to."""
    fields, assignments, imported, _side_effects = state
    for name, value in fields.items():
        setattr(function, name, value)
    for holder, name, value in assignments:
        setattr(holder, name, value)
    user_code.shipped_modules(function).update(imported)


def _fill_class(cls: type, state: tuple[Any, ...]) -> None:
    """Sets a new class's attributes, and those of its members if it is an enum."""
    fill, class_state, member_attributes = state
    fill(cls, class_state)
    for member, attributes in member_attributes:
        _update_attributes(member, attributes)


def _new_lru_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register_all(dispatcher: Any, registry: dict[type, object]) -> None:
    """Gives a `functools.singledispatch` function its implementations."""
    for cls, function in registry.items():
        dispatcher.register(cls, function)


def _register_source(file: str, text: str) -> None:
    """Makes tracebacks quote this text, even if the file is absent or different here."""
    if read_text(file) == text:
        linecache.cache.pop(file, None)
    else:
        linecache.cache[file] = len(text), None, io.StringIO(text).readlines(), file


def _update_attributes(holder: object, values: dict[str, object]) -> None:
    vars(holder).update(values)


def _identity(value: object) -> object:
    return value
