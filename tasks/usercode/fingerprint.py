"""Identifies a user's step by its code and by everything that the code uses from the user's files.

The walk goes over live objects, so it describes what will run. Source is consulted only to give each
function a form that does not depend on the version of Python.
"""

import enum
import hashlib
import inspect
import math
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.tasks.usercode import user_code
from tilewright.tasks.usercode.format_1 import named_content
from tilewright.tasks.usercode.object_state import (
    SCALARS,
    UnidentifiableError,
    is_wrapper,
    library_form,
    own_attributes,
    state_of,
)
from tilewright.tasks.usercode.references import references
from tilewright.tasks.usercode.source_code import code_form
from tilewright.tasks.usercode.user_code import is_user_class, is_user_function, is_user_module, library_name

_CLASS_BUILDERS = {"dataclasses", "collections", "enum", "typing"}
_SET_VERSION = 'Set version="1" on @tw.task to identify the code yourself, and change it with each edit.'

# Checkpoints hold these spellings of where Tilewright's public names are defined, so they stay when the code moves.
_PINNED_MODULES = {
    "backend": "tilewright.tasks.arrays",
    "Context": "tilewright.tasks.context",
    "task": "tilewright.tasks.task",
    **dict.fromkeys(("TilewrightError", "RefusedError", "FailedError", "SuspendedError"), "tilewright.storage.errors"),
}


def describe_code(target: Callable[..., Any] | type, remedy: str = _SET_VERSION) -> dict[str, str]:
    """A digest, by name, of a function or class and of each helper and constant that it uses."""
    name = getattr(target, "__name__", type(target).__name__)
    return _describe(target, name, remedy)


def describe_value(value: object) -> object:
    """A stable description of a step's parameter that JSON can hold."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU" and value.dtype.char not in "gG":
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return repr(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is tuple or type(value) is list:
        return [describe_value(item) for item in value]
    kind = "class" if isinstance(value, type) else type(value).__name__
    remedy = "Pass plain data or a Path instead, and build the object in the __init__ of a class task."
    return f"{kind}:{_digest(_describe(value, kind, remedy))}"


def _describe(root: object, name: str, remedy: str) -> dict[str, str]:
    return user_code.after_its_imports(lambda: _Walk(remedy).run(root, name))


def _digest(form: object) -> str:
    return hashlib.sha256(ascii(form).encode()).hexdigest()[:32]


class _Walk:
    """Gives each function, class and global an entry, which refers to other entries only by their names.

    So cycles need no care, and an edit changes the entry of the thing that was edited and no other.
    """

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy
        self.home: object = None  # its names have no prefix, as it may be `__main__` in one run only
        self.entries: dict[str, str] = {}
        self.keys: dict[object, str] = {}
        self.pending: deque[tuple[str, Callable[[], object]]] = deque()
        self.seen: dict[int, object] = {}
        self.held: list[object] = []  # an id is unique only while its object lives
        self.depth = 0

    def run(self, root: Any, name: str) -> dict[str, str]:
        inner = root
        while is_wrapper(inner) and not isinstance(inner, type):
            inner = inner.__wrapped__
        if _is_definition(inner):
            self.home = _module_of(inner)
        first = self.definition(root) if _is_definition(root) else self.entry(None, "", lambda: self.form(root))
        while self.pending:
            key, describe = self.pending.popleft()
            try:
                self.entries[key] = _digest((key == first, describe()))
            except (UnidentifiableError, RecursionError) as error:
                raise RefusedError(
                    f"Cannot identify '{key or name}', so a resumed job could not tell whether it has "
                    f"changed: {error}. {self.remedy}"
                ) from None
        if not first:
            self.entries[self.unused(name)] = self.entries.pop(first)
        return dict(sorted(self.entries.items()))

    def unused(self, name: str) -> str:
        key, number = name, 1
        while key in self.entries:
            number += 1
            key = f"{name}#{number}"
        return key

    def entry(self, identity: object, name: str, describe: Callable[[], object]) -> str:
        if identity not in self.keys:
            key = self.keys[identity] = self.unused(name)
            self.entries[key] = ""
            self.pending.append((key, describe))
        return self.keys[identity]

    def qualify(self, module: object, name: str) -> str:
        self.home = self.home or module
        if module == self.home:
            return name
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        stem = Path(file).stem if file else "__init__"
        return f"{str(module).rpartition('.')[2] if stem == '__init__' else stem}.{name}"

    def definition(self, value: Any, alias: str = "") -> str:
        self.held.append(value)
        is_class = isinstance(value, type)
        name = (value.__qualname__ if is_class else value.__code__.co_qualname).replace("<locals>.", "")
        name = self.qualify(_module_of(value), alias if alias and name.endswith("<lambda>") else name)
        return self.entry(id(value), name, lambda: self.klass(value) if is_class else self.function(value))

    def binding(self, namespace: Mapping[str, Any], name: str, value: object) -> object:
        """Refer to a global: constants get an entry under the variable's name."""
        value = _without_task(value)
        if _is_definition(value):
            return "entry", self.definition(value, name)
        if isinstance(value, types.ModuleType) or library_name(value) or is_wrapper(value):
            try:
                return self.form(value)
            except UnidentifiableError as error:
                raise UnidentifiableError(f"it uses '{name}', and {error}") from None
        key = self.qualify(namespace.get("__name__", "__main__"), name)
        return "entry", self.entry((id(namespace), name), key, lambda: self.form(value))

    def function(self, function: types.FunctionType) -> object:
        found = references(function)
        if found.obstacles:
            raise UnidentifiableError(found.obstacles[0])
        uses = [
            (path, self.form(value) if namespace is None else self.binding(namespace, name, value))
            for path, namespace, name, value, passing in found.bindings
            if not passing
        ]
        defaults = self.form(function.__defaults__), self.attributes(function.__kwdefaults__ or {})
        return code_form(function), uses, self.form(found.whole), defaults, self.attributes(vars(function))

    def klass(self, cls: type) -> object:
        members = {name: value for name, value in vars(cls).items() if not _is_generated(cls, name, value)}
        built: list[object] = []
        if fields := vars(cls).get("__dataclass_fields__"):
            options = vars(cls)["__dataclass_params__"]
            built += [getattr(options, name) for name in ("init", "repr", "eq", "order", "frozen")]
            built += [
                (f.name, f._field_type.name, f.default, f.default_factory, f.init, f.compare, f.kw_only)
                for f in fields.values()
            ]
            built += [dict(f.metadata) for f in fields.values()]
        if issubclass(cls, enum.Enum):
            for name, member in cls.__members__.items():
                extras = {key: value for key, value in vars(member).items() if not _is_enum_internal(key)}
                built.append((name, member.value, extras))
        return self.form((type(cls), cls.__bases__, built)), self.attributes(members)

    def attributes(self, values: Mapping[str, object]) -> object:
        return [(name, self.form(value)) for name, value in own_attributes(values).items()]

    def form(self, value: object) -> object:
        """Plain data that stands for any value."""
        if content := named_content(value):
            return "file", content
        if type(value) in SCALARS:
            return hex(value) if type(value) is int else ascii(value)
        value = _without_task(value)
        if id(value) not in self.seen:
            self.held.append(value)
            self.seen[id(value)] = "cycle", self.depth
            self.depth += 1
            self.seen[id(value)] = _digest(self.parts(value))
            self.depth -= 1
        return self.seen[id(value)]

    def parts(self, value: Any) -> object:
        kind = type(value)
        if kind in (tuple, list):
            return kind.__name__, [self.form(item) for item in value]
        if kind in (dict, types.MappingProxyType):  # in order, since code may loop over it
            return "dict", [(self.form(key), self.form(item)) for key, item in value.items()]
        if isinstance(value, set | frozenset):
            items = sorted(value, key=lambda item: ascii(_Outline(self.remedy).form(item)))
            return self.form((kind, items)), self.attributes(getattr(value, "__dict__", {}))
        if is_user_module(value):
            names = user_code.contents(vars(value))
            return "module", [(name, self.binding(vars(value), name, item)) for name, item in names.items()]
        if isinstance(value, types.ModuleType):
            return "library", library_form(value.__name__)
        if name := library_name(value):
            return "library", _module_in_fingerprint(*name), name[1]
        if _is_definition(value):
            return "entry", self.definition(value)
        if isinstance(value, np.generic) or kind in (np.ndarray, np.memmap):
            return "scalar" if isinstance(value, np.generic) else "array", self.array(np.asarray(value))
        if isinstance(value, np.dtype):
            return "dtype", str(value)
        if isinstance(value, PurePath) and not is_user_class(kind):
            return "path", value.as_posix()
        return self.form(kind), self.form(state_of(value))

    def array(self, array: np.ndarray[Any, Any]) -> object:
        content: object
        if array.dtype.names:  # the padding between fields is arbitrary
            content = [self.array(array[name]) for name in array.dtype.names]
        elif array.dtype.hasobject:
            content = self.form(array.tolist())
        elif array.dtype.char in "gG":  # so is the padding of long doubles
            content = self.form(array.astype(str).tolist())
        else:
            content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
        return str(array.dtype), array.shape, content


class _Outline(_Walk):
    """Orders the members of a set, without the names that would depend on their order."""

    def definition(self, value: Any, alias: str = "") -> str:
        return str(value.__qualname__) + ("" if isinstance(value, type) else code_form(value))


def _module_in_fingerprint(module: str, name: str) -> object:
    """How a fingerprint spells the module that defines a library's function or class."""
    return _PINNED_MODULES.get(name, "tilewright") if user_code.is_tilewright(module) else library_form(module)


def _is_definition(value: object) -> bool:
    return is_user_function(value) or is_user_class(value)


def _without_task(value: Any) -> object:
    is_task = user_code.is_tilewright(type(value).__module__) and is_wrapper(value)
    return value.__wrapped__ if is_task else value


def _module_of(value: Any) -> object:
    name = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")
    return "__main__" if name in (None, "builtins") else name  # as `exec` leaves them


def _is_enum_internal(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _is_generated(cls: type, name: str, member: Any) -> bool:
    """Whether Python made this member of a class. What it makes differs between versions."""
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return True
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if isinstance(function, types.FunctionType):
        function = inspect.unwrap(function) if name == "__repr__" else function
        origin = str(getattr(function, "__globals__", {}).get("__name__"))
        made_by_dataclass = hasattr(function, "__code__") and "__create_fn__" in function.__code__.co_qualname
        if made_by_dataclass or origin.startswith("namedtuple_"):
            return True
        return origin in _CLASS_BUILDERS and name.startswith("_")
    if issubclass(cls, enum.Enum):
        return name in cls.__members__ or _is_enum_internal(name)
    return type(member).__name__ == "_tuplegetter"
