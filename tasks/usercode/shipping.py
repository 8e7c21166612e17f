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
from typing import Any

import cloudpickle
import numpy as np
from cloudpickle.cloudpickle import _dynamic_class_reduce

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode import user_code
from tilewright.tasks.usercode.references import references
from tilewright.tasks.usercode.source_code import find_definition, read_text
from tilewright.tasks.usercode.user_code import SHIPPED_MODULES, is_user_class, is_user_function, is_user_module

_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_LRU_CACHE = type(functools.cache(len))


def pack(obj: object) -> bytes:
    """Serialise an object, with as much of the user's code as it needs."""
    return user_code.after_its_imports(lambda: _pickled(obj))


def packed_objects(obj: object, opaque: type) -> list[Any]:
    """The objects, other than plain data, that `pack` meets in this one. Instances of `opaque` are passed over."""
    found: list[Any] = []

    class Lister(Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, opaque):
                return tuple, ()
            found.append(obj)
            return super().reducer_override(obj)

    user_code.after_its_imports(lambda: _pickled(obj, Lister))
    return list({id(each): each for each in found}.values())


def _pickled(obj: object, kind: "type[Pickler] | None" = None) -> bytes:
    stream = io.BytesIO()
    pickle.dump(sys.version_info[:2], stream)
    pickler = (kind or Pickler)(stream)
    try:
        pickler.dump(obj)
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(
            f"Cannot send {pickler.culprit()} to the workers: {error}. Make the task a class and "
            "build this object in its __init__, which runs once on each worker."
        ) from None
    return stream.getvalue()


def unpack(data: bytes) -> Any:
    """Rebuild what `pack` was given."""
    stream = io.BytesIO(data)
    packed, here = pickle.load(stream), sys.version_info[:2]
    if packed != here:  # foreign bytecode would crash the interpreter
        raise RefusedError(
            f"The job was started on Python {packed[0]}.{packed[1]}, but this worker runs "
            f"{here[0]}.{here[1]}. Use the same version on both."
        )
    return pickle.load(stream)


class _Call:
    """Unpickles as the result of a call, made once however often it is referred to."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Functions and modules are made empty and filled afterwards, so that they can refer to each other."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.builtins = _Call(_new_builtins)
        self.shared: dict[object, _Call] = {}
        self.named: list[tuple[str, object]] = []
        self.latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if is_user_function(obj):
            return self.function(obj)
        if is_user_class(obj):
            return self.klass(obj)
        if is_user_module(obj):
            contents = self.note(f"{obj.__name__}.", user_code.contents(vars(obj)))
            return _same, (self.module(vars(obj)),), contents, None, None, _update
        if isinstance(obj, CodeType):  # some releases of cloudpickle drop the file's name
            return marshal.loads, (marshal.dumps(obj),)
        if sentinel := _library_sentinel(obj):  # a copy would fail `is`
            return pkgutil.resolve_name, (sentinel,)
        if isinstance(obj, functools.cached_property):  # it holds a lock on 3.11
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        if name := user_code.library_name(obj):
            if type(getattr(obj, "__self__", None)).__module__.startswith(("random", "numpy.random")):
                return pkgutil.resolve_name, (":".join(name),)  # a copy would repeat itself on every worker
            return super().reducer_override(obj)
        if user_code.is_single_dispatch(obj):
            return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
        if type(obj) is np.vectorize:  # once called, it caches ufuncs that do not pickle
            return object.__new__, (np.vectorize,), {**vars(obj), "_ufunc": {}}
        if type(obj) is _LRU_CACHE:
            state = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
            return _new_lru_cache, (obj.__wrapped__, obj.cache_parameters()), state
        if isinstance(obj, FunctionType):  # a library's wrapper, which has taken the name of the user's function
            return self.function(obj)
        if is_user_class(type(obj)):
            self.note(f"{type(obj).__name__}.", getattr(obj, "__dict__", {}))
        if isinstance(obj, typing.TypeVar | typing.ParamSpec | typing.TypeVarTuple):
            return type(obj), (obj.__name__,)
        if isinstance(obj, typing.NewType):
            return typing.NewType, (vars(obj)["__name__"], obj.__supertype__), vars(obj)
        if type(obj).__name__ == "TypeAliasType":
            return type(obj), (obj.__name__, Any)
        if type(obj) not in self.dispatch_table and is_user_module(sys.modules.get(getattr(obj, "__module__", ""))):
            reduced = obj.__reduce_ex__(self.proto)
            if isinstance(reduced, str):
                raise pickle.PicklingError(f"a {type(obj).__name__} can only be imported, not copied")
            return reduced
        return super().reducer_override(obj)

    def function(self, function: FunctionType) -> tuple[Any, ...]:
        code, found = function.__code__, references(function)
        cells = {
            name: self.shared.setdefault(id(cell), _Call(CellType))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        origin = str(function.__globals__.get("__name__"))
        installed = user_code.is_library_module(origin) and vars(sys.modules[origin]) is function.__globals__
        home = _Call(importlib.import_module, origin) if installed else self.module(function.__globals__)
        assignments: list[tuple[_Call, str, object]] = []
        for path, namespace, name, value, passing in found.bindings:
            self.named.append((f"'{path}' (used by {code.co_qualname})", value))
            value = self.module(vars(value)) if passing else value
            if namespace is None:
                assignments.append((cells[name], "cell_contents", value))
            elif not installed:
                assignments.append((self.module(namespace), name, value))
        if found.reads_globals and not installed:
            contents = self.note("", user_code.contents(function.__globals__))
            assignments += [(home, name, value) for name, value in contents.items()]
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        defaults = function.__defaults__, function.__kwdefaults__
        self.named.append((f"a default argument of {code.co_qualname}", defaults))
        imported = {name: self.module(vars(module)) for name, module in found.imported.items()}
        state = fields, assignments, imported, [found.whole, found.submodules, self.source(code)]
        return _new_function, (code, home, tuple(cells.values())), state, None, None, _fill_function

    def klass(self, cls: type) -> tuple[Any, ...]:
        self.note(f"{cls.__qualname__}.", vars(cls))
        build, arguments, state, _, _, fill = _dynamic_class_reduce(cls)
        # Given its tracking id, cloudpickle would overwrite the class from an earlier unpacking.
        arguments = (*arguments[:-2], None, arguments[-1])
        # It also forgets what the `__init__` of an enum has set on the members.
        members = cls.__members__ if issubclass(cls, enum.Enum) else {}
        extras = [(member, {k: v for k, v in vars(member).items() if k[-1] != "_"}) for member in members.values()]
        return build, arguments, (fill, state, extras), None, None, _fill_class

    def module(self, namespace: Mapping[str, Any]) -> _Call:
        if id(namespace) not in self.shared:
            basics = {name: namespace[name] for name in ("__name__", "__package__", "__file__") if name in namespace}
            self.shared[id(namespace)] = _Call(_new_module, basics, self.builtins)
        return self.shared[id(namespace)]

    def source(self, code: CodeType) -> _Call | None:
        """The text that tracebacks should quote."""
        definition = find_definition(code)
        if definition is None or definition.line != code.co_firstlineno:
            return None
        return self.shared.setdefault(code.co_filename, _Call(_offer_source, code.co_filename, definition.text))

    def note(self, prefix: str, values: Mapping[str, object]) -> Mapping[str, object]:
        self.named += [(f"'{prefix}{name}'", value) for name, value in values.items()]
        return values

    def culprit(self) -> str:
        """Name the variable nearest to the object at which pickling stopped."""
        level, seen = self.named[::-1], set()
        for _ in range(8):
            deeper = []
            for name, value in level:
                if value is self.latest:
                    return name
                if id(value) not in seen and not isinstance(value, type | FunctionType | ModuleType):
                    seen.add(id(value))
                    deeper += [(name, inner) for inner in gc.get_referents(value)]
            level = deeper
        return f"a {type(self.latest).__name__} object"


def _library_sentinel(value: object) -> str | None:
    """The name of an object without state that a library keeps, such as `dataclasses.MISSING`."""
    kind = type(value)
    is_empty = kind is object or (kind.__base__ is object and getattr(value, "__dict__", None) == {})
    if not is_empty or callable(value) or is_user_class(kind):
        return None
    for module_name, module in list(sys.modules.items()):
        for name, held in list(getattr(module, "__dict__", {}).items()):
            if held is value and user_code.is_library_module(module_name):
                return f"{module_name}:{name}"
    return None


def _new_builtins() -> dict[str, Any]:
    """Builtins under which an import statement finds the shipped modules first."""
    modules: dict[str, ModuleType] = {}

    def import_shipped(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        full = importlib.util.resolve_name("." * level + name, globals.get("__package__")) if level else name
        if full in modules:
            return modules[full if fromlist else full.partition(".")[0]]
        return builtins.__import__(name, globals, locals, fromlist, level)

    return {**vars(builtins), "__import__": import_shipped, SHIPPED_MODULES: modules}


def _new_module(basics: dict[str, Any], own_builtins: dict[str, Any]) -> ModuleType:
    module = ModuleType("__main__")
    vars(module).update(basics, __builtins__=own_builtins)
    return module


def _new_function(code: CodeType, module: ModuleType, cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, vars(module), closure=cells)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    fields, assignments, imported, _ = state  # the rest did its work by being unpickled
    for name, value in fields.items():
        setattr(function, name, value)
    for holder, name, value in assignments:
        setattr(holder, name, value)
    user_code.shipped_modules(function).update(imported)


def _fill_class(cls: type, state: tuple[Any, ...]) -> None:
    fill, attributes, extras = state
    fill(cls, attributes)
    for member, values in extras:
        _update(member, values)


def _new_lru_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, object]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _offer_source(file: str, text: str) -> None:
    if read_text(file) == text:
        linecache.cache.pop(file, None)
    else:
        linecache.cache[file] = len(text), None, io.StringIO(text).readlines(), file


def _update(holder: object, values: dict[str, object]) -> None:
    vars(holder).update(values)


def _same(value: object) -> object:
    return value
