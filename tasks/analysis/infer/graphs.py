"""Finds the operators in a model's graph that compute as in training.

Exporting or tracing fixes a model's mode, so only its graph can tell whether that was for training.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tilewright.tasks.analysis.infer.heads import UnusableModelError


class OperatorCall(NamedTuple):
    """One call of a PyTorch operator."""

    name: str  # Such as "aten::dropout".
    arguments: dict[str, Any]  # By name.


class TrainingModeError(UnusableModelError):
    """A model computes as it would in training, and cannot be switched to evaluation."""


def is_training(call: OperatorCall) -> bool:
    """Whether an operator drops values at random, or normalises by the batch in place of its running statistics."""
    name, arguments = call
    drops = arguments.get("train") is True and bool(arguments.get("p", arguments.get("dropout")))
    attention_dropout = arguments.get("dropout_p")
    drops_attention = isinstance(attention_dropout, float) and attention_dropout > 0
    # Dropout and stochastic depth come down to this one. With a generator of its own it can be repeatable.
    draws_at_random = name.startswith("aten::bernoulli") and arguments.get("generator") is None
    told_to_train = (
        arguments.get("training") is True or arguments.get("use_input_stats") is True or "norm_with_update" in name
    )
    # Without running statistics a norm uses the batch's own in either mode.
    mode_matters = arguments.get("running_mean") is not None or name.startswith("aten::rrelu")
    return drops or drops_attention or draws_at_random or (told_to_train and mode_matters)


def require_evaluation_mode(calls: Iterable[OperatorCall]) -> None:
    """Raises TrainingModeError if any of a saved model's calls computes as in training."""
    for call in calls:
        if is_training(call):
            raise TrainingModeError(
                f"the model was saved in training mode, in which {call.name} gives other results. "
                "Call its .eval() before exporting or tracing it."
            )


def operator_call(schema: Any, arguments: Iterable[Any], keywords: Mapping[str, Any]) -> OperatorCall:
    """The call of the operator that has this schema, with its positional arguments named too."""
    names = (argument.name for argument in schema.arguments)
    return OperatorCall(schema.name, dict(zip(names, arguments, strict=False)) | dict(keywords))


def exported_calls(module: Any) -> Iterator[OperatorCall]:
    """The calls in the graphs of an exported program's module and of its submodules."""
    for submodule in module.modules():
        graph = getattr(submodule, "graph", None)
        for node in getattr(graph, "nodes", ()):
            if schema := getattr(node.target, "_schema", None):
                yield operator_call(schema, node.args, node.kwargs)


def traced_calls(module: Any) -> Iterator[OperatorCall]:
    """The calls in a TorchScript module's graph. An argument that is not a constant is given as its graph value."""
    import torch

    for node in module.inlined_graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (value.toIValue() if value.node().kind() == "prim::Constant" else value for value in node.inputs())
            yield OperatorCall(node.kind(), dict(zip(names, values, strict=False)))
