"""Picks from an object the values that decide how it behaves, and leaves out its caches and addresses.

The results are hashed into stored fingerprints, so they must never change.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import io
import logging
import os
import pickle
import re
import sys
import threading
import types
import typing
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.tasks.usercode import user_code
from tilewright.tasks.usercode.inspection.references import find_references
from tilewright.tasks.usercode.inspection.source_code import code_form
from tilewright.tasks.usercode.user_code import is_user_class

SCALARS = (type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented))
# Loggers, open files, locks and the like, which are identified by their type alone.
_STATELESS_TYPES = (
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, io.IOBase, Executor, type(os.environ)),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore),
    *(threading.Event, threading.local),
)
# CuPy's kernels, by name since the driver may lack CuPy, and the attributes that define one.
_KERNEL_TYPES = {"RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel", "ParameterInfo"}
_KERNEL_FIELDS = (
    *("code", "name", "options", "backend", "name_expressions", "translate_cucomplex", "jitify"),
    *("in_params", "out_params", "operation", "preamble", "kwargs", "reduce_dims", "no_return"),
    *("return_tuple", "map_expr", "reduce_expr", "post_map_expr", "reduce_type", "identity"),
    *("dtype", "ctype", "raw", "is_const"),
)
# What Python and class builders note on an object: documentation, location, or a copy of other members.
_METADATA_ATTRIBUTES = re.compile(
    r"__(module|doc|qualname|dict|weakref|annotations|annotate|annotate_func|annotations_cache|type_params"
    r"|firstlineno|static_attributes|classcell|classdictcell|slotnames|orig_bases|orig_class|parameters"
    r"|abstractmethods|dataclass_\w+|protocol_attrs|\w*callable_proto_members\w*|signature"
    r"|pydantic_(core_schema|validator|serializer|decorators|parent_namespace|setattr_handlers))__"
    r"|_abc_impl|_is_protocol|_is_runtime_protocol"
)


class UnidentifiableError(Exception):
    """Says why a value cannot be fingerprinted. The fingerprinter adds its name and the remedy."""


def state_of(value: Any) -> object:
    """The values that decide how an object behaves, beside its type."""
    cls = type(value)
    if isinstance(value, _STATELESS_TYPES) and not isinstance(value, io.StringIO | io.BytesIO):
        return None
    if value is dataclasses.MISSING:
        return None
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, typing.TypeVar | typing.ParamSpec | typing.NewType):
        return getattr(value, "__name__", None)
    if cls.__name__ in _KERNEL_TYPES:
        return _kernel_state(value)
    if isinstance(value, types.FunctionType):
        return _library_function_state(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel, own_attributes(getattr(value, "__dict__", {}))
    if isinstance(value, functools.cached_property):
        return value.func
    if type(value) is np.vectorize:
        return [vars(value)[name] for name in ("pyfunc", "otypes", "excluded", "signature")]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords, own_attributes(vars(value))
    if cls.__module__.partition(".")[0] == "torch" and hasattr(value, "detach"):
        return _tensor_state(value)
    if is_wrapper(value) and not is_user_class(cls):
        return _wrapper_state(value)
    return _pickled_state(value)


def _tensor_state(value: Any) -> object:
    """The dtype, shape and elements of a PyTorch tensor. Its pickle would not do, as that holds a memory address."""
    tensor = value.detach().cpu()
    if tensor.is_quantized:  # NumPy has no such type. The integers and their values together imply the scales.
        return str(tensor.dtype), _tensor_state(tensor.int_repr()), _tensor_state(tensor.dequantize())
    return str(tensor.dtype), tuple(tensor.shape), TensorElements(tensor)


class TensorElements:
    """Stands for the array of a tensor's elements. A fingerprint keeps all that it meets, and that array is a copy."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def array(self) -> Any:
        """The elements. Floats become float64, since NumPy lacks some types, such as bfloat16."""
        return (self._tensor.double() if self._tensor.is_floating_point() else self._tensor).numpy()


def _wrapper_state(wrapper: Any) -> object:
    """The function in a compiler's wrapper, and its options: the plain public attributes. The others are caches."""
    attributes = getattr(wrapper, "__dict__", {})
    public = sorted((name, item) for name, item in attributes.items() if not name.startswith("_"))
    return wrapper.__wrapped__, [(name, item) for name, item in public if _is_plain(item) and item]


def _kernel_state(kernel: object) -> object:
    """The code and options of a CuPy kernel, without what it has compiled."""
    state = {name: getattr(kernel, name, None) for name in _KERNEL_FIELDS}
    if file := getattr(kernel, "file_path", None) or getattr(kernel, "path", None):
        try:
            state["code"] = Path(file).read_bytes()
        except OSError as error:
            raise UnidentifiableError(f"its kernel file cannot be read ({error})") from None
    if not any(state[name] for name in ("code", "operation", "map_expr", "ctype", "dtype")):
        return _pickled_state(kernel)
    return {name: item for name, item in state.items() if item is not None}


def _library_function_state(function: Any) -> object:
    """The state of a function that a library made, often around one of the user's."""
    if user_code.is_single_dispatch(function):
        return dict(function.registry)
    code = function.__code__
    name = library_form(function.__globals__["__name__"]), code.co_qualname
    bindings = find_references(function).bindings
    closure = {binding.name: binding.value for binding in bindings if binding.namespace is None}
    body = code_form(function) if code.co_name == "<lambda>" else None
    return name, body, closure, function.__defaults__, function.__kwdefaults__, own_attributes(vars(function))


def _pickled_state(value: Any) -> object:
    """What `pickle` would store of an object."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # It is pickled as the name of a global.
            if is_user_class(type(value)):
                return reduced, own_attributes(getattr(value, "__dict__", {}))
            pickle.dumps(value)  # This fails unless the name leads back to the value.
            return getattr(value, "__module__", None), reduced
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]  # The last three are optional.
        if type(state) is dict and all(type(key) is str for key in state):
            state = own_attributes(state)
        return build, arguments, state, list(items or ()), list(pairs or ())
    except Exception as error:
        raise UnidentifiableError(f"it holds a {type(value).__name__}, whose state cannot be read") from error


def own_attributes(attributes: Mapping[str, object]) -> dict[str, object]:
    """The attributes sorted by name, without the metadata that Python and class builders add."""
    return {name: attributes[name] for name in sorted(attributes) if not _METADATA_ATTRIBUTES.fullmatch(name)}


def library_form(module: str) -> object:
    """A library module's name without the private parts, which move; and its content, if the user compiled it."""
    package, *submodules = module.split(".")
    name = ".".join([package.lstrip("_"), *(part for part in submodules if not part.startswith("_"))])
    file = getattr(sys.modules.get(module), "__file__", None)
    if package != "tilewright" and file and not user_code.is_library_file(file) and os.path.isfile(file):
        return name, hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return name


def is_wrapper(value: object) -> bool:
    """Whether a value wraps a function or class, as `functools.wraps` marks it."""
    return inspect.getattr_static(value, "__wrapped__", None) is not None


def _is_plain(value: object) -> bool:
    """Whether a value holds only scalars, dtypes and types, in built-in containers."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in SCALARS or isinstance(value, np.dtype | type)
