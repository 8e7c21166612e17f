"""The `infer` step: checks its parameters against the array and the model."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.formatting import format_shape
from tilewright.core.grid import Shape
from tilewright.core.named_axes import by_position, is_per_axis
from tilewright.core.validation import whole_number, whole_numbers
from tilewright.storage.arrays.regrid import Axis, Regrid
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.analysis.infer.inference import Activation, Blend, Infer
from tilewright.tasks.analysis.infer.model import Model
from tilewright.tasks.analysis.infer.normalization import Normalization
from tilewright.tasks.analysis.infer.window_axes import window_overlaps, window_sizes
from tilewright.tasks.steps.builtin import AxisList, DTypeLike, Numbers, Sizes, builtin_step
from tilewright.tasks.steps.checks import axis_index, axis_indices, numeric_dtype, require_choice, require_real
from tilewright.tasks.steps.reshaping import new_axis_name
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.usercode.identity.fingerprint import describe_value


@builtin_step(reads_lengths=True)
def infer(
    step_input: StepInput,
    model: Path | Callable[[Any], Any],
    *,
    window: Sizes | None = None,
    overlap: Numbers = 0.25,
    blend: Blend = "gaussian",
    activation: Activation | None = None,
    output: int | str | None = None,
    normalize: Literal["window"] | NDArray[Any] | tuple[Any, Any] | None = None,
    flips: int | bool | AxisList | None = None,  # In this order, the words 0 and 1 are axes.
    crop: Sizes | None = None,
    half: bool = False,
    batch: int | None = None,
    channel_axis: int | str | None = None,
    channels: int | None = None,
    dtype: DTypeLike | None = None,
) -> ResolvedStep:
    """Slides a PyTorch or ONNX model over the array, and blends its windows.

    model: an ONNX file, one from torch.export.save or torch.jit.save, or in Python a module or a function of a tensor.
        It takes float32 (batch, channels, *window), and returns that shape or its middle, with any number of channels.
    window: the size in pixels of what the model sees at once. Give one length for all axes of space, one for each of
        the last few, or lengths by name. Other axes are taken slice by slice. By default the size that the model fixes.
    overlap: the fraction of a window that it shares with the next.
    blend: how overlapping windows are weighted. With gaussian their middles count most, and with flat all is equal.
    activation: what is applied to the model's channels after the blending. With argmax each pixel gets a class.
    output: which of a model's several outputs to take, by position or name. Nested ones are named as in aux.0.
    normalize: MEAN,STD gives the model (value - MEAN) / STD, and [[MEANS],[STDS]] does so for each channel. With
        window, each window's own mean and deviation are used.
    flips: the axes along which each window is also predicted mirrored, and the answers averaged, or true for all.
        Each axis doubles the time. It is not for outputs with a direction, such as flows.
    crop: the pixels that the model's output lacks on each side of its window. By default a trial finds them.
    half: whether a PyTorch model runs with float16 autocast. The blending stays in float32.
    batch: how many windows the model is given at once. By default it suits the device, and halves if memory runs out.
        It may change between the runs of a job.
    channel_axis: the source's axis of channels, by name or position. By default the metadata's.
    channels: how many channels the model returns. By default one window is tried on the CPU, so give it for a model
        that needs a GPU.
    dtype: the result's type. By default float32, or after argmax the narrowest unsigned type.

    The result's channels take the place of the source's. If it had none and the model returns several, they get a new
    axis before those of space, and argmax leaves no such axis. An array that is shorter than a window is padded with
    zeros. Missing pixels become 0 after normalize. With normalize=window they and the padding are left out of the mean
    and deviation, and a constant window becomes 0.

    If the output is smaller than the window, overlap is a fraction of the output, and 0 is often enough. Giving
    channels skips the trial that finds crop, so give both. A model whose output is strided or resized is refused:
    resize it within the model.
    """
    array = step_input.array
    require_real(array)
    require_choice("blend", blend, Blend)
    if activation is not None:
        require_choice("activation", activation, Activation)
    channel = array.channel if channel_axis is None else axis_index("channel_axis", channel_axis, array)
    kept_axes = [axis for axis in range(len(array.axes)) if axis != channel]
    input_channels = 1 if channel is None else array.shape[channel]
    normalization = None if normalize is None else Normalization.parse(normalize, input_channels)

    head = None if output is None else str(output)
    loaded = _shared_model(step_input, model, head)
    if half and loaded.is_onnx:
        raise RefusedError("half is for PyTorch models. An ONNX model has the precision that it was exported with.")
    with loaded.trying():
        sizes = window_sizes(_graph_window(loaded) if window is None else window, array, channel)
        overlaps = window_overlaps(overlap, array, list(sizes))
        flipped_axes = _flipped_axes(flips, array, list(sizes))
        given_crop = None if crop is None else _parse_crop(crop, array, sizes)
        sample_shape = (input_channels, *sizes.values())
        _require_graph_shape(loaded, sample_shape)
        output_channels, margins = _channels_and_crop(loaded, sample_shape, channels, given_crop)
    crops = dict(zip(sizes, margins, strict=True))
    strides = {axis: _stride(sizes[axis] - 2 * crops[axis], share) for axis, share in zip(sizes, overlaps, strict=True)}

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
        crop=tuple(crops.get(axis, 0) for axis in kept_axes),
        model_axes=tuple(map(kept_axes.index, sizes)),
        flips=tuple(map(list(sizes).index, flipped_axes)),
        normalization=normalization,
        input_channels=input_channels,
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
    # Each of these counts only if it is used, so that it does not change the identity of other jobs.
    optional = {
        "output": head,
        "normalize": normalization and normalization.describe(),
        "flips": flipped_axes or None,
        "crop": list(operation.crop) if any(margins) else None,
    }
    parameters |= {name: value for name, value in optional.items() if value is not None}
    identity = {"parameters": {"model": loaded.identity(sample_shape), **parameters, "dtype": result_dtype.name}}
    categorical = activation == "argmax" and result_dtype.kind in "iu"
    result = array.derived(
        result_dtype, regrid=operation.regrid, nodata=operation.output_nodata, categorical=categorical
    )
    return ResolvedStep(result, (operation,), identity)


def _shared_model(step_input: StepInput, model: Any, output: str | None) -> Model:
    """The model, loaded once for all the arrays of a run."""
    key = "model", model if isinstance(model, Path) else id(model), output
    if key not in step_input.shared:
        step_input.shared[key] = Model(model, output)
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


def _graph_window(model: Model) -> Shape:
    """The window that is fixed in a model's graph. Refuses a model that has none."""
    window = (model.input_shape or ())[2:]
    if not window or None in window:
        raise RefusedError("needs a value for window, since the model does not fix one. Add window=...")
    return tuple(filter(None, window))


def _require_graph_shape(model: Model, sample_shape: Shape) -> None:
    """Refuses a window, given with its channels first, that the model's graph does not take."""
    if model.input_shape is None:
        return
    taken = model.input_shape[1:]
    same_rank = len(taken) == len(sample_shape)
    if same_rank and all(length in (None, given) for length, given in zip(taken, sample_shape, strict=True)):
        return
    lengths = [length or "any" for length in taken]
    remedy = "Check window and channel_axis."
    if same_rank and taken[0] != sample_shape[0] == taken[-1]:
        remedy = "If it has its channels last, export it with them first."
    raise RefusedError(
        f"the model's graph takes {format_shape(lengths)} as channels and window, "
        f"but would be given {format_shape(sample_shape)}. {remedy}"
    )


def _channels_and_crop(
    model: Model, sample_shape: Shape, channels: int | None, crop: Shape | None
) -> tuple[int, Shape]:
    """The channels of a prediction, and what it lacks of the window on each side: as given, or else by trial."""
    window = sample_shape[1:]
    if channels is not None:  # It may run on a GPU only, so it is the workers that check the shape.
        channels = whole_number("channels", channels, 1)
        model.require_usable(sample_shape)
        return channels, crop or (0,) * len(window)
    channels, *lengths = model.output_shape(sample_shape)
    if crop is None:
        return channels, model.crop(sample_shape)
    expected = [size - 2 * margin for size, margin in zip(window, crop, strict=True)]
    if lengths != expected:
        raise RefusedError(
            f"crop={format_shape(crop)} leaves {format_shape(expected)} of a window of {format_shape(window)}, "
            f"but the model returns {format_shape(lengths)}. Correct crop, or leave it out."
        )
    return channels, crop


def _parse_crop(crop: Any, array: ArrayDescription, sizes: Mapping[int, int]) -> Shape:
    """The checked crop along each of the window's axes. Along one that a dict leaves out, there is none."""
    if isinstance(crop, Mapping):
        named = by_position("crop", crop, array.axes)
        if outside := [axis for axis in named if axis not in sizes and named[axis] != 0]:
            raise RefusedError(f"crop names {array.axes[outside[0]]}, which the window does not span. Leave it out.")
        crop = [named.get(axis, 0) for axis in sizes]
    margins = whole_numbers("crop", tuple(crop) if is_per_axis(crop) else (crop,) * len(sizes), least=0)
    if len(margins) != len(sizes) or any(2 * n >= size for n, size in zip(margins, sizes.values(), strict=True)):
        raise RefusedError(
            f"crop needs one number, or one for each axis of the window of {format_shape(sizes.values())}, "
            f"below half its length, but is {format_shape(margins)}."
        )
    return margins


def _flipped_axes(flips: Any, array: ArrayDescription, window_axes: list[int]) -> list[int]:
    """The array's axes that `flips` names, in order. True stands for all those of the window."""
    if flips is None or isinstance(flips, bool | np.bool_):
        return window_axes if flips else []
    axes = sorted(axis_indices("flips", flips, array))
    if outside := [axis for axis in axes if axis not in window_axes]:
        name = array.axes[outside[0]] or f"axis {outside[0]}"
        raise RefusedError(f"flips names {name}, which the window does not span. Leave it out.")
    return axes
