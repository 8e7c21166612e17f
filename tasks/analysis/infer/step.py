"""The `infer` step: checks its parameters against the array and the model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.values import whole_number, whole_numbers
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.tasks.analysis.infer.inference import Activation, Blend, Infer
from tilewright.tasks.analysis.infer.model import Model
from tilewright.tasks.steps.builtin import Numbers, Sizes, Type, builtin_step
from tilewright.tasks.steps.checks import axis_number, numeric_dtype, require_choice, require_real
from tilewright.tasks.steps.reshaping import new_axis_name
from tilewright.tasks.steps.step import ResolvedStep, Setting
from tilewright.tasks.usercode.fingerprint import describe_value


@builtin_step(reads_lengths=True)
def infer(
    setting: Setting,
    model: Path | Callable[[Any], Any],
    *,
    window: Sizes,
    overlap: Numbers = 0.25,
    blend: Blend = "gaussian",
    activation: Activation | None = None,
    half: bool = False,
    batch: int | None = None,
    channel_axis: int | str | None = None,
    channels: int | None = None,
    dtype: Type | None = None,
) -> ResolvedStep:
    """Slides a PyTorch model over the array, and blends its windows. model is an exported or TorchScript file."""
    array = setting.array
    require_real(array)
    require_choice("blend", blend, Blend)
    if activation is not None:
        require_choice("activation", activation, Activation)
    channel = array.channel if channel_axis is None else axis_number("channel_axis", channel_axis, array)
    kept = [axis for axis in range(len(array.axes)) if axis != channel]
    sizes = _window(window, [axis for axis in kept if array.spatial[axis]], kept)
    strides = dict(zip(sizes, map(_stride, sizes.values(), _overlaps(overlap, len(sizes))), strict=True))

    key = "model", model if isinstance(model, Path) else id(model)
    loaded = setting.shared[key] = setting.shared.get(key) or Model(model)
    sample = (1 if channel is None else array.shape[channel], *sizes.values())
    if channels is None:
        made = loaded.channels(sample)
    else:
        made = whole_number("channels", channels, 1)
        loaded.require_evaluating(sample)
    if made == 1 and activation in ("softmax", "argmax"):
        raise RefusedError(f"{activation} needs several channels, and the model returns one. Use sigmoid.")
    classes = np.min_scalar_type(made - 1)
    result = numeric_dtype(dtype or (classes if activation == "argmax" else np.float32))
    if activation == "argmax" and not np.can_cast(classes, result):
        raise RefusedError(f"dtype {result} cannot hold {made} classes. Use {classes}.")

    axes = list(map(Axis, kept))
    if activation != "argmax" and (channel is not None or made > 1):
        place = next(i for i, axis in enumerate(kept) if array.spatial[axis]) if channel is None else channel
        name = new_axis_name(set(array.axes)) if channel is None or channel != array.channel else array.axes[channel]
        axes.insert(place, Axis(None, length=made, name=name))
    operation = Infer(
        takes=array.dtype,
        dtype=result,
        halo=(0,) * len(array.axes),
        nodata=array.nodata,
        regrid=Regrid(len(array.axes), tuple(axes)),
        inner=made if activation == "argmax" else 1,
        packed_task=loaded.packed_task,
        window=tuple(sizes.get(axis, 1) for axis in kept),
        stride=tuple(strides.get(axis, 1) for axis in kept),
        model_window=tuple(sizes.values()),
        channel_axis=channel,
        channels=made,
        blend=blend,
        activation=activation,
        half=bool(half),
        batch=None if batch is None else whole_number("batch", batch, least=1),
        watch=loaded.is_unwatched(sample),
        marker=math.nan if array.nodata is not None and result.kind == "f" else None,
    )
    described = ("window", "stride", "blend", "activation", "half", "channel_axis", "channels")
    parameters = {name: describe_value(getattr(operation, name)) for name in described}
    identity = {"parameters": {"model": loaded.identity(sample), **parameters, "dtype": result.name}}
    labels = activation == "argmax" and result.kind in "iu"
    description = array.derived(result, regrid=operation.regrid, nodata=operation.marker, categorical=labels)
    return ResolvedStep(description, (operation,), identity)


def _window(window: Any, spatial: list[int], kept: list[int]) -> dict[int, int]:
    """The window's length along each axis that the model sees."""
    sizes = whole_numbers("window", tuple(window) if np.ndim(window) else (window,) * len(spatial), least=1)
    if not 0 < len(sizes) <= len(kept):
        raise RefusedError(f"window has {len(sizes)} values, but the array has {len(kept)} axes besides channels.")
    return dict(zip((spatial if len(sizes) <= len(spatial) else kept)[-len(sizes) :], sizes, strict=True))


def _overlaps(overlap: Any, count: int) -> tuple[float, ...]:
    overlaps = tuple(overlap) if np.ndim(overlap) else (overlap,) * count
    if len(overlaps) != count or not all(isinstance(x, int | float | np.floating) and 0 <= x < 1 for x in overlaps):
        raise RefusedError(f"overlap is a fraction of the window, from 0 to below 1, or {count} such, not {overlap!r}.")
    return overlaps


def _stride(size: int, overlap: float) -> int:
    return max(int(size * (1 - overlap)), 1)
