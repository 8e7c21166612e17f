"""Identifies a user's step by its code and by everything that the code uses from the user's files.

The walk goes over live objects, so it describes what will run. Source is consulted only to give each
function a form that does not depend on the version of Python.

A value's "form" is plain data that stands for it, and a digest is the hash of a form's text. Checkpoints store the
digests, so any change to a form, even to a tag or from a tuple to a list, keeps users' jobs from resuming.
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
from tilewright.tasks.usercode.identity.format_1 import named_file_digest
from tilewright.tasks.usercode.identity.object_state import (
    SCALARS,
    TensorElements,
    UnidentifiableError,
    is_wrapper,
    library_form,
    own_attributes,
    state_of,
)
from tilewright.tasks.usercode.inspection.references import find_references
from tilewright.tasks.usercode.inspection.source_code import code_form
from tilewright.tasks.usercode.user_code import (
    LibraryName,
    is_user_class,
    is_user_function,
    is_user_module,
    library_name,
)

_CLASS_BUILDERS = {"dataclasses", "collections", "enum", "typing"}  # Modules that add methods to users' classes.
_LONG_DOUBLES = "gG"  # NumPy's characters for the real and the complex type.
_SET_VERSION = 'Set version="1" on @tw.task to identify the code yourself, and change it with each edit.'

# Checkpoints hold these spellings of where Tilewright's public names are defined, so they stay when the code moves.
_PINNED_MODULES = {
    "backend": "tilewright.tasks.arrays",
    "Context": "tilewright.tasks.context",
    "Step": "tilewright.tasks.step",
    "task": "tilewright.tasks.task",
    **dict.fromkeys(("TilewrightError", "RefusedError", "FailedError", "SuspendedError"), "tilewright.storage.errors"),
}
# Likewise what stands for a built-in step that a task refers to, as in a table of settings. Others go by their names.
_PINNED_STEPS = {
    "cast": "af93b3629783dcdd64adc2ce2eb70956",
    "closing": "f88133540c7ba8684e2d57ed45aa9359",
    "convolve": "b7b9e0a85f09fcbb84d12e330ac777ad",
    "copy": "8cd94ac62e4146a67bf81ba566c08141",
    "diffuse": "605d085417a2a3bbd20598a9aa5de4c4",
    "downsample": "e7477a39191516288f7d038f85216efc",
    "gaussian": "12e176074245a1e4247f9aa379a98bd7",
    "gradient_magnitude": "33dbc200627c7024da068f8ec524d187",
    "infer": "31807d526e44e7546511d7cc0b25c26d",
    "label": "505b8cec4975f1d74c8c504cd63732b0",
    "laplace": "5b71653e56b525d203566110b7fd0bd5",
    "maximum": "2b0480afa2a6ea423ee21638d02b170d",
    "median": "e15fe2b5923b9c5a137e7ebeef87f078",
    "minimum": "a84c3d868e75c4df99744423220a4d65",
    "opening": "db71edb259d2f82aab233c487ce25969",
    "rescale": "4de599f34fe409eba08a551e10630a1f",
    "threshold": "f2e692e8059e7c15052a5fce925b40bf",
    "uniform": "bb737b354cef3db85edccc0775227a29",
}


def describe_code(target: Callable[..., Any] | type, remedy: str = _SET_VERSION) -> dict[str, str]:
    """A digest, by name, of a function or class and of each helper and constant that it uses.

    Code that cannot be identified is refused, with `remedy` at the end of the message.
    """
    name = getattr(target, "__name__", type(target).__name__)
    return _describe(target, name, remedy)


def describe_value(value: object) -> object:
    """A stable description of a step's parameter that JSON can hold: plain data as it is, the rest as a digest."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU" and value.dtype.char not in _LONG_DOUBLES:
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return repr(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is tuple or type(value) is list:
        return [describe_value(item) for item in value]
    type_name = "class" if isinstance(value, type) else type(value).__name__
    remedy = "Pass plain data or a Path instead, and build the object in the __init__ of a class task."
    return f"{type_name}:{_digest(_describe(value, type_name, remedy))}"


def _describe(root: object, name: str, remedy: str) -> dict[str, str]:
    return user_code.repeat_until_no_imports(lambda: _Fingerprinter(remedy).run(root, name))


def _digest(form: object) -> str:
    return hashlib.sha256(ascii(form).encode()).hexdigest()[:32]


class _Fingerprinter:
    """Gives each function, class and global an entry, which refers to other entries only by their names.

    So cycles need no care, and an edit changes the entry of the thing that was edited and no other.
    """

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy
        # The name of the root's module. Its entries have no prefix, as it may be `__main__` in one run only.
        self.root_module: object = None
        self.entries: dict[str, str] = {}  # The digest for each key.
        self.keys: dict[object, str] = {}  # Each entry's key, by the identity of what it describes.
        self.pending: deque[tuple[str, Callable[[], object]]] = deque()  # Keys, and how to get their forms.
        self.forms: dict[int, object] = {}  # By id, for the values met so far.
        self.kept_alive: list[object] = []  # An id is unique only while its object lives.
        self.depth = 0  # How many values enclose the one being described.

    def run(self, root: Any, name: str) -> dict[str, str]:
        """The digest of each entry that `root` leads to. A root that is no function or class is listed as `name`."""
        unwrapped = root
        while is_wrapper(unwrapped) and not isinstance(unwrapped, type):
            unwrapped = unwrapped.__wrapped__
        if _is_definition(unwrapped):
            self.root_module = _module_of(unwrapped)
        if _is_definition(root):
            root_key = self.definition_key(root)
        else:
            root_key = self.entry_key(None, "", lambda: self.form(root))
        while self.pending:
            key, get_form = self.pending.popleft()
            try:
                self.entries[key] = _digest((key == root_key, get_form()))
            except (UnidentifiableError, RecursionError) as error:
                raise RefusedError(
                    f"Cannot identify '{key or name}', so a resumed job could not tell whether it has "
                    f"changed: {error}. {self.remedy}"
                ) from None
        if root_key == "":  # It is named last, so that a function which it wraps keeps the plain name.
            self.entries[self.unused_key(name)] = self.entries.pop(root_key)
        return dict(sorted(self.entries.items()))

    def unused_key(self, name: str) -> str:
        """The first of `name`, `name#2`, `name#3` and so on that no entry has."""
        key, number = name, 1
        while key in self.entries:
            number += 1
            key = f"{name}#{number}"
        return key

    def entry_key(self, identity: object, name: str, get_form: Callable[[], object]) -> str:
        """The key of the entry with this identity. A new entry is queued, to get its digest later."""
        if identity not in self.keys:
            key = self.keys[identity] = self.unused_key(name)
            self.entries[key] = ""
            self.pending.append((key, get_form))
        return self.keys[identity]

    def qualified_name(self, module: object, name: str) -> str:
        """A name with its module's last part in front, unless that is the root's module.

        If the root has no module, the first one that is met stands in.
        """
        self.root_module = self.root_module or module
        if module == self.root_module:
            return name
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        stem = Path(file).stem if file else "__init__"
        prefix = str(module).rpartition(".")[2] if stem == "__init__" else stem
        return f"{prefix}.{name}"

    def definition_key(self, value: Any, variable: str = "") -> str:
        """The key of the entry for a function or class. A lambda is named after the `variable` that holds it."""
        self.kept_alive.append(value)
        is_class = isinstance(value, type)
        name = (value.__qualname__ if is_class else value.__code__.co_qualname).replace("<locals>.", "")
        if variable and name.endswith("<lambda>"):
            name = variable
        name = self.qualified_name(_module_of(value), name)
        form_of = self.class_form if is_class else self.function_form
        return self.entry_key(id(value), name, lambda: form_of(value))

    def global_form(self, namespace: Mapping[str, Any], name: str, value: object) -> object:
        """The form of a reference to a global. A constant gets an entry under the variable's name."""
        value = _unwrap_task(value)
        if _is_definition(value):
            return "entry", self.definition_key(value, name)
        if isinstance(value, types.ModuleType) or library_name(value) or is_wrapper(value):
            try:
                return self.form(value)
            except UnidentifiableError as error:
                raise UnidentifiableError(f"it uses '{name}', and {error}") from None
        qualified = self.qualified_name(namespace.get("__name__", "__main__"), name)
        return "entry", self.entry_key((id(namespace), name), qualified, lambda: self.form(value))

    def function_form(self, function: types.FunctionType) -> object:
        """The form of a function: its code, what it refers to, its defaults and its attributes."""
        references = find_references(function)
        if references.problems:
            raise UnidentifiableError(references.problems[0])
        bindings = [
            (path, self.form(value) if namespace is None else self.global_form(namespace, name, value))
            for path, namespace, name, value, is_intermediate in references.bindings
            if not is_intermediate
        ]
        defaults = self.form(function.__defaults__), self.attributes_form(function.__kwdefaults__ or {})
        return (
            code_form(function),
            bindings,
            self.form(references.whole_modules),
            defaults,
            self.attributes_form(vars(function)),
        )

    def class_form(self, cls: type) -> object:
        """The form of a class: its metaclass, its bases, and the members that the user wrote."""
        members = {name: value for name, value in vars(cls).items() if not _is_generated(cls, name, value)}
        declarations = _dataclass_declarations(cls) + _enum_declarations(cls)
        return self.form((type(cls), cls.__bases__, declarations)), self.attributes_form(members)

    def attributes_form(self, attributes: Mapping[str, object]) -> object:
        """The name and form of each attribute that affects behaviour."""
        return [(name, self.form(value)) for name, value in own_attributes(attributes).items()]

    def form(self, value: Any) -> object:
        """Plain data that stands for any value: a scalar's text, or else the digest of the value's parts."""
        if file_digest := named_file_digest(value):
            return "file", file_digest
        if type(value) in SCALARS:
            return hex(value) if type(value) is int else ascii(value)  # Python limits the length of decimals.
        if _is_builtin_step(value):
            return _PINNED_STEPS.get(value.name, f"step {value.name}")
        value = _unwrap_task(value)
        if id(value) not in self.forms:
            self.kept_alive.append(value)
            self.forms[id(value)] = "cycle", self.depth  # What the value's own parts get if they lead back to it.
            self.depth += 1
            self.forms[id(value)] = _digest(self.parts_form(value))
            self.depth -= 1
        return self.forms[id(value)]

    def parts_form(self, value: Any) -> object:
        """The form of a value that is no scalar: what kind of thing it is, and the forms of its parts."""
        cls = type(value)
        if cls is TensorElements:
            return "array", self.array_form(value.array())
        if cls in (tuple, list):
            return cls.__name__, [self.form(item) for item in value]
        if cls in (dict, types.MappingProxyType):  # In order, since code may loop over it.
            return "dict", [(self.form(key), self.form(item)) for key, item in value.items()]
        if isinstance(value, set | frozenset):
            items = sorted(value, key=lambda item: ascii(_SortKeyFingerprinter(self.remedy).form(item)))
            return self.form((cls, items)), self.attributes_form(getattr(value, "__dict__", {}))
        if is_user_module(value):
            contents = user_code.defined_globals(vars(value))
            return "module", [(name, self.global_form(vars(value), name, item)) for name, item in contents.items()]
        if isinstance(value, types.ModuleType):
            return "library", library_form(value.__name__)
        if library := library_name(value):
            return "library", _module_in_fingerprint(library), library.name
        if _is_definition(value):
            return "entry", self.definition_key(value)
        if isinstance(value, np.generic):
            return "scalar", self.array_form(np.asarray(value))
        if cls in (np.ndarray, np.memmap):
            return "array", self.array_form(np.asarray(value))
        if isinstance(value, np.dtype):
            return "dtype", str(value)
        if isinstance(value, PurePath) and not is_user_class(cls):
            return "path", value.as_posix()
        return self.form(cls), self.form(state_of(value))

    def array_form(self, array: np.ndarray[Any, Any]) -> object:
        """The form of an array: its dtype, shape and elements, whatever its layout in memory."""
        content: object
        if array.dtype.names:  # The padding between fields is arbitrary.
            content = [self.array_form(array[name]) for name in array.dtype.names]
        elif array.dtype.hasobject:
            content = self.form(array.tolist())
        elif array.dtype.char in _LONG_DOUBLES:  # Their padding is arbitrary too.
            content = self.form(array.astype(str).tolist())
        else:
            content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
        return str(array.dtype), array.shape, content


class _SortKeyFingerprinter(_Fingerprinter):
    """Makes the forms by which a set's members are sorted. It uses no entry keys, as those depend on the order."""

    def definition_key(self, value: Any, variable: str = "") -> str:
        return str(value.__qualname__) + ("" if isinstance(value, type) else code_form(value))


def _dataclass_declarations(cls: type) -> list[object]:
    """The options and fields that a dataclass's generated methods are made from. Empty for another class."""
    fields = vars(cls).get("__dataclass_fields__")
    if not fields:
        return []
    options = vars(cls)["__dataclass_params__"]
    declarations: list[object] = [getattr(options, name) for name in ("init", "repr", "eq", "order", "frozen")]
    declarations += [
        (f.name, f._field_type.name, f.default, f.default_factory, f.init, f.compare, f.kw_only)
        for f in fields.values()
    ]
    declarations += [dict(f.metadata) for f in fields.values()]
    return declarations


def _enum_declarations(cls: type) -> list[object]:
    """The name, value and attributes of each member of an enum. Empty for another class."""
    declarations: list[object] = []
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            attributes = {key: value for key, value in vars(member).items() if not _is_enum_internal(key)}
            declarations.append((name, member.value, attributes))
    return declarations


def _module_in_fingerprint(library: LibraryName) -> object:
    """How a fingerprint spells the module that defines a library's function or class."""
    if user_code.is_tilewright(library.module):
        return _PINNED_MODULES.get(library.name, "tilewright")
    return library_form(library.module)


def _is_builtin_step(value: object) -> bool:
    """Whether it is one of `tilewright.ops`. Their class lies in a higher layer, so it is known by an attribute."""
    return user_code.is_tilewright(type(value).__module__) and getattr(value, "is_builtin", False)


def _is_definition(value: object) -> bool:
    """Whether a value is one of the user's functions or classes."""
    return is_user_function(value) or is_user_class(value)


def _unwrap_task(value: Any) -> object:
    """The function or class under a `@task` decorator. Any other value is returned as it is."""
    is_task = user_code.is_tilewright(type(value).__module__) and is_wrapper(value)
    return value.__wrapped__ if is_task else value


def _module_of(value: Any) -> object:
    """The name of the module that defines a function or class."""
    name = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")
    return "__main__" if name in (None, "builtins") else name  # Code made by `exec` has one of these two.


def _is_enum_internal(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _is_generated(cls: type, name: str, member: Any) -> bool:
    """Whether Python made this member of a class. What it makes differs between versions."""
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return True
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if isinstance(function, types.FunctionType):
        if name == "__repr__":  # A dataclass wraps its own in a guard against recursion.
            function = inspect.unwrap(function)
        module = str(getattr(function, "__globals__", {}).get("__name__"))
        made_by_dataclass = hasattr(function, "__code__") and "__create_fn__" in function.__code__.co_qualname
        if made_by_dataclass or module.startswith("namedtuple_"):
            return True
        return module in _CLASS_BUILDERS and name.startswith("_")
    if issubclass(cls, enum.Enum):
        return name in cls.__members__ or _is_enum_internal(name)
    return type(member).__name__ == "_tuplegetter"  # A field of a named tuple.
