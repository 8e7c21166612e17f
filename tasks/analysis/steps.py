"""The built-in steps that change an array's shape, or that need all of it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, Literal, get_args

import numpy as np

from tilewright.core.errors import RefusedError, suggest
from tilewright.core.values import whole_number, whole_numbers
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayInfo
from tilewright.tasks.analysis.downsampling import Method, downsampling
from tilewright.tasks.analysis.infer.inference import Activation, Blend, Infer
from tilewright.tasks.analysis.infer.model import Model
from tilewright.tasks.analysis.label.stages import Label
from tilewright.tasks.steps.builtin import BUILTINS, Builtin, Numbers, P, Sizes, Type
from tilewright.tasks.steps.reshaping import new_axis_name
from tilewright.tasks.steps.step import Resolved, Setting, axis_number, numeric_dtype, per_spatial_axis, require_real
from tilewright.tasks.usercode.fingerprint import describe_value


class _Step(Builtin[P]):
    """Its function checks its own parameters, and deals with missing cells itself."""

    def resolve(self, values: dict[str, Any], setting: Setting) -> Resolved:
        resolved: Resolved = self._build(setting, **self.completed(values))
        resolved.identity.update(version=self._version, nodata=describe_value(setting.array.nodata))
        return resolved


def _step(
    *, version: int = 1, reads_lengths: bool = False
) -> Callable[[Callable[Concatenate[Setting, P], Resolved]], Builtin[P]]:
    def register(build: Callable[Concatenate[Setting, P], Resolved]) -> Builtin[P]:
        BUILTINS[build.__name__] = step_type = _Step[P](build, version, keeps_meaning=False)
        step_type.reads_lengths = reads_lengths
        return step_type

    return register


def _require_choice(name: str, value: Any, allowed: Any) -> None:
    if value not in get_args(allowed):
        raise RefusedError(f"{name} cannot be {value!r}. {suggest(str(value), get_args(allowed))}")


def default_method(array: ArrayInfo) -> Method:
    return "mode" if array.categorical else "mean"


@_step()
def downsample(setting: Setting, factor: Sizes = 2, *, method: Method | None = None) -> Resolved:
    """One cell for each box of factor cells: their mean, max or mode. By default the mode of labels, else the mean."""
    array = setting.array
    method = method or default_method(array)
    _require_choice("method", method, Method)
    if method != "mean":
        require_real(array)
    factors = whole_numbers("factor", per_spatial_axis("factor", factor, array, neutral=1), least=1)
    identity = {"parameters": {"factor": list(factors), "method": method}}
    operation = downsampling(array.dtype, factors, method, array.nodata)
    labels = array.categorical and method != "mean"
    return Resolved((operation,), identity, keeps_meaning=True, nodata=array.nodata, categorical=labels)


@_step()
def label(
    setting: Setting, connectivity: int | Literal["full"] = 1, *, min_size: int = 1, dtype: Type = "uint32"
) -> Resolved:
    """Numbers the connected non-zero cells 1 to N as SciPy does, less objects below min_size. It ends a chain."""
    array, numbers = setting.array, numeric_dtype(dtype)
    axes = sum(array.spatial)
    reach = axes if connectivity == "full" else whole_number("connectivity", connectivity, least=1)
    if reach > axes:
        raise RefusedError(f"connectivity is from 1, by faces, to {axes}, by corners too, but is {connectivity}.")
    if numbers.kind not in "iu":
        raise RefusedError(f"dtype must be an integer type, but is {numbers}.")
    operation = Label(
        takes=array.dtype,
        dtype=numbers,
        halo=(0,) * len(array.axes),
        nodata=array.nodata,
        connected=array.spatial,
        connectivity=reach,
        min_size=max(whole_number("min_size", min_size, least=0), 1),
    )
    parameters = {"connectivity": reach, "min_size": operation.min_size, "dtype": numbers.name}
    identity = {"parameters": parameters, "spatial axes": list(array.spatial)}
    return Resolved((operation,), identity, keeps_meaning=False, categorical=True)


@_step(reads_lengths=True)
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
) -> Resolved:
    """Slides a PyTorch model over the array, and blends its windows. model is an exported or TorchScript file."""
    array = setting.array
    require_real(array)
    _require_choice("blend", blend, Blend)
    if activation is not None:
        _require_choice("activation", activation, Activation)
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
    return Resolved((operation,), identity, keeps_meaning=False, nodata=operation.marker, categorical=labels)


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
