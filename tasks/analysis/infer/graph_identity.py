"""Identifies TorchScript and exported programs that are given as objects, by all that decides their results."""

import re
from typing import Any

from tilewright.tasks.analysis.infer.torch_network import import_torch
from tilewright.tasks.usercode.identity.fingerprint import describe_value

_COMPOUND_CONSTANTS = ("t", "ts", "ival")  # The kinds that a graph's text abbreviates: tensors, and what may hold some.


def describe_exported(program: Any, *, chooses_output: bool) -> object:
    """What a job record holds of an exported program. The names of its outputs count if one of them is chosen."""
    # The body of a `no_grad` or `autocast` block, and each branch of `torch.cond`, is a graph of its own.
    code = "".join(module.code for module in program.graph_module.modules() if hasattr(module, "code"))
    if chooses_output:
        code += str(program.call_spec.out_spec)
    return describe_value({"code": code, **program.state_dict, **program.constants})


def describe_scripted(model: Any) -> object:
    """What a job record holds of a TorchScript module or function."""
    graph = model.inlined_graph
    # Tracing makes constants of the tensors that are no parameters or buffers, and freezing makes them of all.
    constants = [
        node.output().toIValue()
        for node in graph.findAllNodes("prim::Constant")
        if node.hasAttribute("value") and node.kindOf("value") in _COMPOUND_CONSTANTS
    ]
    return describe_value({"graph": _stable_text(graph), "constants": constants, "attributes": _attributes(model)})


def _stable_text(graph: Any) -> str:
    """A graph's text without what differs from one compilation to the next. Its variables are numbered in order."""
    text = re.sub(r"___torch_mangle_\d+\.| # .*", "", str(graph))
    numbers: dict[str, int] = {}
    return re.sub(r"%[\w.]+", lambda match: f"%{numbers.setdefault(match[0], len(numbers))}", text)


def _attributes(model: Any) -> list[Any]:
    """A TorchScript module's weights, and the plain attributes that its code may read. A function has none."""
    if not hasattr(model, "modules"):
        return []
    torch = import_torch()
    state = []
    for module in model.modules():
        attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
        by_name = sorted(attributes, key=lambda pair: pair[0])
        state.append([pair for pair in by_name if not isinstance(pair[1], torch._C.ScriptModule)])
    return state
