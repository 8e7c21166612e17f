"""The `infer` step: checks its parameters against the array and the model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.errors import RefusedError
from tilewright.core.validation import whole_number
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.infer.inference import Activation, Blend, Infer
from tilewright.tasks.analysis.infer.model import Model
from tilewright.tasks.steps.builtin import DTypeLike, Numbers, Sizes, builtin_step
from tilewright.tasks.steps.checks import axis_index, numeric_dtype, require_choice, require_real
from tilewright.tasks.steps.reshaping import new_axis_name
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.steps.window_axes import window_overlaps, window_sizes
from tilewright.tasks.usercode.fingerprint import describe_value


@builtin_step(reads_lengths=True)
def infer(
    step_input: StepInput,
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
    dtype: DTypeLike | None = None,
) -> ResolvedStep:
    """Slides a PyTorch model over the array, and blends its windows. model is an exported or TorchScript file.

    model: a file from torch.export.save or torch.jit.save, or in Python a module or a function of a tensor. It takes
        float32 (batch, channels, *window), and returns that shape with any number of channels.
    window: the size in pixels of what the model sees at once. Give one length for all axes of space, one for each of
        the last few, or lengths by name. Other axes are taken slice by slice.
    overlap: the fraction of a window that it shares with the next.
    blend: how overlapping windows are weighted. With gaussian their middles count most, and with flat all is equal.
    activation: what is applied to the model's channels after the blending. With argmax each pixel gets a class.
    half: whether the model runs with float16 autocast. The blending stays in float32.
    batch: how many windows the model is given at once. By default it suits the device, and halves if memory runs out.
    channel_axis: the source's axis of channels, by name or position. By default the metadata's.
    channels: how many channels the model returns. By default one window is tried on the CPU, so give it for a model
        that needs a GPU.
    dtype: the result's type. By default float32, or after argmax the narrowest unsigned type.
    """
    array = step_input.array
    require_real(array)
    require_choice("blend", blend, Blend)
    if activation is not None:
        require_choice("activation", activation, Activation)
    channel = array.channel if channel_axis is None else axis_index("channel_axis", channel_axis, array)
    kept_axes = [axis for axis in range(len(array.axes)) if axis != channel]
    sizes = window_sizes(window, array, channel)
    overlaps = window_overlaps(overlap, array, list(sizes))
    strides = {axis: _stride(sizes[axis], fraction) for axis, fraction in zip(sizes, overlaps, strict=True)}

    loaded = _shared_model(step_input, model)
    sample_shape = (1 if channel is None else array.shape[channel], *sizes.values())
    if channels is None:
        output_channels = loaded.output_channels(sample_shape)
    else:
        output_channels = whole_number("channels", channels, 1)
        loaded.require_evaluation_mode(sample_shape)
    if output_channels == 1 and activation in ("softmax", "argmax"):
        raise RefusedError(f"{activation} needs several channels, and the model returns one. Use sigmoid.")
    class_dtype = np.min_scalar_type(output_channels - 1)
    result_dtype = numeric_dtype(dtype or (class_dtype if activation == "argmax" else np.float32))
    if activation == "argmax" and not np.can_cast(class_dtype, result_dtype):
        raise RefusedError(f"dtype {result_dtype} cannot hold {output_channels} classes. Use {class_dtype}.")

    result_axes = list(map(Axis, kept_axes))
    if activation != "argmax" and (channel is not None or output_channels > 1):
        position, name = _output_channel_axis(array, channel)
        result_axes.insert(position, Axis(None, length=output_channels, name=name))
    operation = Infer(
        input_dtype=array.dtype,
        dtype=result_dtype,
        halo=(0,) * len(array.axes),
        nodata=array.nodata,
        regrid=Regrid(len(array.axes), tuple(result_axes)),
        expansion=output_channels if activation == "argmax" else 1,
        shape_dependent_axes=tuple(sizes),  # The last window ends at the array's edge.
        packed_task=loaded.packed_task,
        window=tuple(sizes.get(axis, 1) for axis in kept_axes),
        stride=tuple(strides.get(axis, 1) for axis in kept_axes),
        model_window=tuple(sizes.values()),
        channel_axis=channel,
        channels=output_channels,
        blend=blend,
        activation=activation,
        half=bool(half),
        batch=None if batch is None else whole_number("batch", batch, least=1),
        watch=loaded.needs_watching(sample_shape),
        output_nodata=math.nan if array.nodata is not None and result_dtype.kind == "f" else None,
    )
    # These names are the operation's attributes, and keys in the job record too.
    identifying = ("window", "stride", "blend", "activation", "half", "channel_axis", "channels")
    parameters = {name: describe_value(getattr(operation, name)) for name in identifying}
    identity = {"parameters": {"model": loaded.identity(sample_shape), **parameters, "dtype": result_dtype.name}}
    categorical = activation == "argmax" and result_dtype.kind in "iu"
    result = array.derived(
        result_dtype, regrid=operation.regrid, nodata=operation.output_nodata, categorical=categorical
    )
    return ResolvedStep(result, (operation,), identity)


def _shared_model(step_input: StepInput, model: Any) -> Model:
    """The model, loaded once for all the arrays of a run."""
    key = "model", model if isinstance(model, Path) else id(model)
    if key not in step_input.shared:
        step_input.shared[key] = Model(model)
    loaded: Model = step_input.shared[key]
    return loaded


def _output_channel_axis(array: ArrayDescription, channel: int | None) -> tuple[int, str | None]:
    """The position and the name of the result's channel axis.

    It takes the place of the input's, `channel`, or else comes just before the first axis of space.
    """
    position = array.spatial.index(True) if channel is None else channel
    keeps_name = channel is not None and channel == array.channel
    return position, array.axes[position] if keeps_name else new_axis_name(set(array.axes))


def _stride(size: int, overlap: float) -> int:
    return max(int(size * (1 - overlap)), 1)
