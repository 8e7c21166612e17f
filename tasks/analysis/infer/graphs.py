"""Exporting or tracing fixes a model's mode, so only its graph can tell whether that was for training."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilewright.core.errors import FailedError

Call = tuple[str, dict[str, Any]]  # An operator, and its arguments by name.


class TrainingModeError(FailedError):
    """A model computes as it would in training, and cannot be switched to evaluation."""


def is_training(call: Call) -> bool:
    """Whether an operator drops values at random, or normalises by the batch in place of its running statistics."""
    name, given = call
    drops = given.get("train") is True and bool(given.get("p", given.get("dropout")))
    drops_attention = isinstance(rate := given.get("dropout_p"), float) and rate > 0
    # Dropout and stochastic depth come down to this one. With a generator of its own it can be repeatable.
    draws = name.startswith("aten::bernoulli") and given.get("generator") is None
    training = given.get("training") is True or given.get("use_input_stats") is True or "norm_with_update" in name
    # Without running statistics a norm uses the batch's own in either mode.
    learns = training and (given.get("running_mean") is not None or name.startswith("aten::rrelu"))
    return drops or drops_attention or draws or learns


def require_evaluating(calls: Iterable[Call]) -> None:
    for name, _ in filter(is_training, calls):
        raise TrainingModeError(
            f"the model was saved in training mode, in which {name} gives other results. "
            "Call its .eval() before exporting or tracing it."
        )


def call_of(schema: Any, arguments: Iterable[Any], keywords: Mapping[str, Any]) -> Call:
    names = (argument.name for argument in schema.arguments)
    return schema.name, dict(zip(names, arguments, strict=False)) | dict(keywords)


def exported_calls(module: Any) -> Iterator[Call]:
    for part in module.modules():
        for node in getattr(getattr(part, "graph", None), "nodes", ()):
            if schema := getattr(node.target, "_schema", None):
                yield call_of(schema, node.args, node.kwargs)


def traced_calls(module: Any) -> Iterator[Call]:
    """An argument that is no constant stands for itself."""
    import torch

    for node in module.inlined_graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (each.toIValue() if each.node().kind() == "prim::Constant" else each for each in node.inputs())
            yield node.kind(), dict(zip(names, values, strict=False))
