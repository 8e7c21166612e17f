"""Chooses one of a model's several outputs, by the parameter `output`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewright.core.errors import FailedError


class UnusableModelError(FailedError):
    """A model cannot serve as it was given, on any device."""


def choose_name(names: Sequence[str], output: str | None, *, by_position: bool = True) -> str:
    """The name among a model's outputs that `output` is, or else whose position it gives."""
    if output is None and len(names) == 1:
        return names[0]
    if output in names:
        assert output is not None
        return output
    positions = {str(position): names[position] for position in range(-len(names), len(names))}
    if by_position and output in positions:
        return positions[output]
    if not names:
        raise UnusableModelError("the model returns nothing.")
    problem = f"has {len(names)} outputs" if output is None else f"has no output {output!r}"
    raise UnusableModelError(f"the model {problem}. Choose one of {', '.join(names)}, as in output={names[0]}.")


def choose_head(result: Any, output: str | None) -> Any:
    """The part of what a Python model returned that `output` names. Nested parts have names such as aux.0."""
    parts = _parts(result) or {"0": result}
    heads = dict(_leaves(parts))
    is_flat = heads.keys() == parts.keys()  # Otherwise a position could be counted in two ways.
    return heads[choose_name(list(heads), output, by_position=is_flat)]


def _leaves(parts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, part in parts.items():
        if inner := _parts(part):
            yield from _leaves(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, part


def _parts(value: Any) -> dict[str, Any]:
    """The items of a dict, dataclass, tuple or list, by name. Anything else has none."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    return {}
