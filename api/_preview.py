"""`preview`: one box of a result, computed in this process."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from tilewright._terminal.handler import showing_messages
from tilewright._terminal.progress import ProgressDisplay
from tilewright.cluster.driver.open_pool import usable_gpus
from tilewright.cluster.pools import hardware
from tilewright.core.errors import refusing_unreadable, without_own_frames
from tilewright.core.grid import Box
from tilewright.core.validation import ShapeLike, parse_choice
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.tasks.compute.arrays import array_module, on_gpu, to_host
from tilewright.tasks.compute.device import Device
from tilewright.tasks.planning.option_values import parse_region
from tilewright.tasks.planning.options import DeviceChoice, Region, with_defaults
from tilewright.tasks.preview.preview import Preview
from tilewright.tasks.steps.step import Step, StepType
from tilewright.tasks.worker.worker import open_device

log = logging.getLogger("tilewright.preview")


@without_own_frames
def preview(
    source: Any,
    *steps: Step | StepType,
    region: Region | None = None,
    inputs: Mapping[str, Any] | None = None,
    nodata: float | Literal["none"] | None = None,
    stored_values: bool = False,
    pixel_size: str | Mapping[str, float | str] | None = None,
    tile: ShapeLike | None = None,
    chunks: ShapeLike | None = None,
    device: DeviceChoice = "auto",
    quiet: bool = False,
) -> Any:
    """Returns one box of the array that `run` would write. It computes in this process, and writes nothing.

    source: what `run` takes, or a NumPy, CuPy or xarray array. So may each of the `inputs` be.
    region: the box, in the result's pixels, such as np.s_[10:11, :256, :256] or "z=10:11,y=0:256". By default all.
    The other keywords are those of `run`.

    The array is CuPy's if the source is, and otherwise NumPy's. A step that spans the whole array, such as `label`,
    is applied to the box alone. An error in a task is raised as it is.

    - The values are the stored ones. If the output would be packed, so is the preview, and it prints the scale and
      offset.
    - An xarray array gives its axis names, coordinates and attributes, and NaN in it is missing. Its `encoding` is not
      applied. Of a lazy one, only the box and its halo are loaded.
    - Only the chunks within the box's reach are read. But `reduce` reads the whole of each axis that it drops, and
      `deconvolve` and `infer` compute each block or window that the box touches.
    - A task's halo is not checked. Try a task that returns a table with `run` and a region instead.
    """
    options = with_defaults(
        {
            "inputs": inputs,
            "nodata": nodata,
            "stored_values": stored_values,
            "pixel_size": pixel_size,
            "tile": tile,
            "chunks": chunks,
        }
    )
    with showing_messages(ProgressDisplay(quiet=quiet)):
        with refusing_unreadable():
            planned = Preview(source, steps, options)
        box = parse_region(region, planned.result) or Box.whole(planned.result.shape)
        with computing_on(device) as opened:
            values = planned.compute(box, opened)
            values = array_module(source).asarray(values) if on_gpu(source) else to_host(values)
        _log_packing(planned.result)
    return values.reshape(()) if planned.layout.scalar else values


@contextlib.contextmanager
def computing_on(choice: str) -> Iterator[Device]:
    """Gives the device that --device names, and waits for its work at the end."""
    parse_choice("--device", choice, get_args(DeviceChoice))
    gpu = hardware.has_cupy() and hardware.gpu_count() > 0 if choice == "auto" else usable_gpus(choice) > 0
    device = _device(gpu)
    try:
        with device.lane("compute"):
            yield device
    finally:
        device.release_memory()  # A run's workers would lack it.


@functools.cache
def _device(gpu: bool) -> Device:
    return open_device(gpu=gpu)


def _log_packing(result: ArrayDescription) -> None:
    """Says what the numbers of a packed result stand for."""
    if (packing := result.packing) and packing.is_scaled:
        missing = "" if result.nodata is None else f", and {result.nodata} is missing"
        log.info(
            f"The values are packed, as the output's would be: each stands for {packing.scale} times itself "
            f"plus {packing.offset}{missing}."
        )
