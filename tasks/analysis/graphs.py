"""Exporting or tracing fixes a model's mode, so only its graph can tell whether that was for training."""

from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.storage.errors import FailedError

Call = tuple[str, dict[str, Any]]  # An operator, and its arguments by name.


def require_evaluating(calls: Iterable[Call]) -> None:
    for name, given in calls:
        drops = given.get("train") is True and given.get("p", given.get("dropout"))
        # Without running statistics a norm uses the batch's own in either mode.
        learns = True in (given.get("training"), given.get("use_input_stats")) and given.get("running_mean") is not None
        if drops or learns:
            raise FailedError(
                f"the model was saved in training mode, in which {name} gives other results. "
                "Call its .eval() before exporting or tracing it."
            )


def exported_calls(module: Any) -> Iterator[Call]:
    for part in module.modules():
        for node in getattr(getattr(part, "graph", None), "nodes", ()):
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                yield schema.name, dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def traced_calls(module: Any) -> Iterator[Call]:
    """An argument that is no constant stands for itself."""
    import torch

    for node in module.inlined_graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            values = (each.toIValue() if each.node().kind() == "prim::Constant" else each for each in node.inputs())
            yield node.kind(), dict(zip(names, values, strict=False))
