"""Finds the PyTorch modules that a Python model holds, and checks that it computes in evaluation mode.

Each worker calls `.eval()` on its own copy of every module that the model holds, whether in a closure, a global, a
partial, a bound method or an attribute. The user's objects are not changed.

What that cannot reach is found by watching one window on the driver's CPU. With `channels`, an error in that trial is
ignored, and a module is tried only if the user's code names such an operation. Each worker then watches its own first
batch instead, so the job fails before it stores a chunk.
"""

import contextlib
import inspect
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.tasks.analysis.infer.graphs import TrainingModeError, is_training, operator_call
from tilewright.tasks.usercode.inspection.bytecode import nested_code
from tilewright.tasks.usercode.shipping import reachable_objects
from tilewright.tasks.usercode.user_code import is_user_function

# For a model that cannot be identified or pickled. Which of the two fails depends on PyTorch's version.
EXPORT_REMEDY = "Give it as an exported program, or as a file."
# Names in a user's code that may mean an operation which stays in training mode after .eval().
_TRAINING_NAMES = re.compile(r"\w*dropout(\dd)?_?|(batch|instance)_norm|rrelu_?|bernoulli_?|train|load|\w+_attention")

_compiler_stance_lock = threading.RLock()  # The stance of torch.compile is the whole process's.


class ModelContents:
    """What a function or module takes to the workers: its PyTorch modules, and the names in the user's code."""

    def __init__(self, model: Any) -> None:
        import torch

        packed = reachable_objects(model, opaque=torch.Tensor, remedy=EXPORT_REMEDY)
        self.names = _names_used(filter(is_user_function, packed))
        registered = set(map(id, model.modules())) if isinstance(model, torch.nn.Module) else set()
        # The modules that the model's own .eval(), if it has one, does not reach.
        self.wrapped = [value for value in packed if isinstance(value, torch.nn.Module) and id(value) not in registered]
        # The wrapped modules that are in training mode, where that may change the result.
        self.wrapped_in_training = [
            module
            for module in self.wrapped
            if module.training and ("training" in self.names or _depends_on_mode(module))
        ]

    @property
    def may_train(self) -> bool:
        """Whether the user's code names an operation that can stay in training mode after .eval()."""
        return any(map(_TRAINING_NAMES.fullmatch, self.names))


def _names_used(functions: Iterable[Any]) -> set[str]:
    """The names of the globals and attributes that these functions use."""
    return {name for function in functions for code in nested_code(function.__code__) for name in code.co_names}


def _depends_on_mode(module: Any) -> bool:
    """Whether a module itself, apart from its children, may compute otherwise in training."""
    import torch

    module_class = type(module)
    if module_class.__module__.startswith("torch.nn."):
        # These read their mode, but without dropout or running statistics it changes nothing.
        for setting in ("p", "dropout", "track_running_stats"):
            value = getattr(module, setting, None)
            if isinstance(value, int | float) and not value:
                return False
    if module_class.train is not torch.nn.Module.train:
        return True
    bases = (base for base in module_class.__mro__ if base is not torch.nn.Module)
    members = (member for base in bases for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return "training" in _names_used(filter(inspect.isfunction, methods))


def switch_to_evaluation(modules: Iterable[Any]) -> None:
    """Puts these modules in evaluation mode, wherever their mode can be changed."""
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

    training_operators: list[str] = []

    class OperatorWatch(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Or PyTorch imports its compiler, which takes seconds.

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            schema = getattr(operator, "_schema", None)
            if schema and is_training(operator_call(schema, args, kwargs or {})):
                training_operators.append(schema.name)
            return operator(*args, **(kwargs or {}))

    with contextlib.ExitStack() as stack:
        # torch.compile never compiles code that it has once met under a watch, so it is switched off meanwhile.
        if compiles or "torch._dynamo" in sys.modules:
            stack.enter_context(_compiler_stance_lock)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(OperatorWatch())
        try:
            yield
        finally:
            if training_operators:  # Whatever else went wrong may follow from it.
                operation = "dropout" if "bernoulli" in training_operators[0] else training_operators[0]
                raise TrainingModeError(
                    f"the model runs {operation} in training mode, so its results would depend on chance or on the "
                    "batch. Call .eval() on any module that it builds or loads, or before tracing or exporting one, "
                    "and pass training=False to functions such as dropout."
                ) from None
