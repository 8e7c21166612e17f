"""Finds the PyTorch modules that a Python model holds, and checks that it computes in evaluation mode."""

import contextlib
import inspect
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.tasks.analysis.infer.graphs import TrainingModeError, call_of, is_training
from tilewright.tasks.usercode.shipping import packed_objects
from tilewright.tasks.usercode.user_code import is_user_function, nested_code

_TRAINING_NAMES = re.compile(r"\w*dropout(\dd)?_?|(batch|instance)_norm|rrelu_?|bernoulli_?|train|load|\w+_attention")

_watching = threading.RLock()  # The compiler's stance is the whole process's.


class Contents:
    """What a function or module takes to the workers: its PyTorch modules, and the names in the user's code."""

    def __init__(self, model: Any) -> None:
        import torch

        found = packed_objects(model, opaque=torch.Tensor)
        self.names = _names(filter(is_user_function, found))
        registered = set(map(id, model.modules())) if isinstance(model, torch.nn.Module) else set()
        # Those that the model's own .eval(), if it has one, does not reach.
        self.wrapped = [each for each in found if isinstance(each, torch.nn.Module) and id(each) not in registered]
        self.wrapped_in_training = [
            module for module in self.wrapped if module.training and ("training" in self.names or _has_modes(module))
        ]

    @property
    def may_train(self) -> bool:
        """Whether the user's code names an operation that can stay in training mode after .eval()."""
        return any(map(_TRAINING_NAMES.fullmatch, self.names))


def _names(functions: Iterable[Any]) -> set[str]:
    return {name for function in functions for code in nested_code(function.__code__) for name in code.co_names}


def _has_modes(module: Any) -> bool:
    """Whether a module itself, apart from its children, may compute otherwise in training."""
    import torch

    kind = type(module)
    if kind.__module__.startswith("torch.nn."):
        # These read their mode, but without dropout or running statistics it changes nothing.
        for setting in ("p", "dropout", "track_running_stats"):
            if isinstance(value := getattr(module, setting, None), int | float) and not value:
                return False
    members = (member for base in kind.__mro__ if base is not torch.nn.Module for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return kind.train is not torch.nn.Module.train or "training" in _names(filter(inspect.isfunction, methods))


def switch_to_evaluation(modules: Iterable[Any]) -> None:
    for module in modules:
        if module.training:
            with contextlib.suppress(NotImplementedError):  # An exported one's mode is fixed.
                module.eval()


@contextlib.contextmanager
def refusing_training(*, compiles: bool) -> Iterator[None]:
    """Watches the operators that this thread calls, and raises at the end if one ran as in training.

    `compiles` says that the code inside may be the first to use torch.compile.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    found: list[str] = []

    class Watch(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or PyTorch imports its compiler, which takes seconds.

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if (schema := getattr(operator, "_schema", None)) and is_training(call_of(schema, args, kwargs or {})):
                found.append(schema.name)
            return operator(*args, **(kwargs or {}))

    with contextlib.ExitStack() as stack:
        if compiles or "torch._dynamo" in sys.modules:  # It never compiles code that it has once met under a watch.
            stack.enter_context(_watching)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(Watch())
        try:
            yield
        finally:
            if found:  # Whatever else went wrong may follow from it.
                operation = "dropout" if "bernoulli" in found[0] else found[0]
                raise TrainingModeError(
                    f"the model runs {operation} in training mode, so its results would depend on chance or on the "
                    "batch. Call .eval() on any module that it builds or loads, or before tracing or exporting one, "
                    "and pass training=False to functions such as dropout."
                ) from None
