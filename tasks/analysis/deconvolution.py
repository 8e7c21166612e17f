"""The `deconvolve` step: its point spread function (PSF), and the blocks in which it works."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.errors import RefusedError
from tilewright.core.grid import Shape
from tilewright.core.validation import whole_number, whole_numbers
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.formats.array_file import import_optional
from tilewright.tasks.compute.arrays import work_dtype_for
from tilewright.tasks.filters.richardson_lucy import RichardsonLucy
from tilewright.tasks.steps.builtin import Sizes, builtin_step
from tilewright.tasks.steps.checks import per_spatial_axis, require_real
from tilewright.tasks.steps.step import ResolvedStep, StepInput
from tilewright.tasks.usercode.identity.fingerprint import describe_value

Floats = NDArray[np.float64]

_BLOCK_ELEMENTS = 1 << 21  # A block is about a cube of so many, unless its halo calls for more.
_BLOCK_MULTIPLE = 64  # So that blocks often hold whole chunks.
_BLOCK_HALOS = 3  # A block is at least so many halos long, or most of the work would be for those.


@builtin_step(reads_lengths=True)
def deconvolve(
    step_input: StepInput,
    psf: Path | NDArray[Any],
    iterations: int = 10,
    *,
    halo: Sizes | None = None,
    block: Sizes | None = None,
) -> ResolvedStep:
    """Richardson-Lucy deconvolution, with the PSF in a TIFF or .npy file. Gives floats, and resumes within a tile.

    psf: the point spread function, sampled as the data is and centred at length // 2. Its sum does not matter.
        It has the last axes of space, or all axes. In Python it may be an array.
    iterations: how many times the estimate is refined. More sharpen further, and amplify noise.
    halo: how many pixels are read around each block. More bring the result closer to the whole array's. By default it
        is the PSF's radius plus its standard deviation times 2 + sqrt(iterations).
    block: the side of the blocks that are deconvolved together, in pixels. By default 128 in 3-D and 1,024 in 2-D, or
        three halos if that is more.
    """
    array = step_input.array
    require_real(array)
    count = whole_number("iterations", iterations, least=1)
    weights = _checked_psf(_read_psf(Path(psf)) if isinstance(psf, str | os.PathLike) else np.asarray(psf), array)
    is_blurred = [length > 1 for length in weights.shape]

    def per_axis(name: str, value: Sizes | None, defaults: Shape, least: int) -> Shape:
        given = defaults if value is None else per_spatial_axis(name, value, array, neutral=-1)
        given = tuple(default if n == -1 else n for n, default in zip(given, defaults, strict=True))
        return tuple(
            n if blurred else least for n, blurred in zip(whole_numbers(name, given, least), is_blurred, strict=True)
        )

    halos = per_axis("halo", halo, _default_halo(weights, count), least=0)
    blocks = per_axis("block", block, _default_block(halos, array.shape, sum(is_blurred)), least=1)
    dtype = work_dtype_for(array.dtype)
    operation = RichardsonLucy(
        input_dtype=array.dtype,
        dtype=dtype,
        halo=halos,
        tile=tuple(max(min(n, length), 1) for n, length in zip(blocks, array.shape, strict=True)),
        nodata=array.nodata,
        # A block sees the array's edge from a PSF's radius beyond its halo.
        shape_dependent_axes=tuple(axis for axis, blurred in enumerate(is_blurred) if blurred),
        psf=weights,
        iterations=count,
    )
    result = array.derived(dtype, nodata=None if array.nodata is None else math.nan, keeps_units=True)
    result = replace(result, source_nodata=array.source_nodata and array.nodata is None)
    parameters = {"psf": describe_value(weights), "iterations": count, "halo": list(halos), "block": list(blocks)}
    return ResolvedStep(result, (operation,), {"parameters": parameters}, repacks=False)


def _read_psf(path: Path) -> NDArray[Any]:
    path = path.expanduser()
    if path.suffix.lower() not in (".npy", ".tif", ".tiff"):
        raise RefusedError(f"psf must be a TIFF or a .npy file, but is {path}.")
    read = np.load if path.suffix.lower() == ".npy" else import_optional("tifffile", "tiff", str(path)).imread
    try:
        return np.asarray(read(path))
    except (OSError, ValueError, EOFError) as error:
        raise RefusedError(f"cannot read the PSF {path}: {error}") from None


def _checked_psf(psf: NDArray[Any], array: ArrayDescription) -> Floats:
    """A PSF with all the array's axes, each of odd length, that sums to 1. It may have just the last axes of space."""
    if psf.dtype.kind not in "biuf" or not np.isfinite(psf).all():
        raise RefusedError("the PSF must hold finite real numbers.")
    if psf.size < 2 or psf.min() < 0 or not psf.any():
        raise RefusedError("the PSF needs several values, some above 0 and none below. Clip it at 0 if need be.")
    rank, space = len(array.shape), np.flatnonzero(array.spatial).tolist()
    if psf.ndim != rank:
        while psf.ndim > len(space) and psf.shape[0] == 1:
            psf = psf[0]
        if psf.ndim > len(space):
            raise RefusedError(f"the PSF has {psf.ndim} axes, but the array has {rank}, {len(space)} of them of space.")
        lengths = dict(zip(space[-psf.ndim :], psf.shape, strict=True))
        psf = psf.reshape([lengths.get(axis, 1) for axis in range(rank)])
    odd = np.pad(psf.astype(np.float64), [(0, 1 - length % 2) for length in psf.shape])  # Its centre is length // 2.
    return np.asarray(odd / odd.sum())


def _default_halo(psf: Floats, iterations: int) -> Shape:
    """How far the result depends on the data to any extent that matters. Each iteration spreads that as a blur does."""
    halos = []
    for axis, length in enumerate(psf.shape):
        profile = np.moveaxis(psf, axis, 0).reshape(length, -1).sum(axis=1)
        deviation = math.sqrt(profile @ (np.arange(length) - length // 2) ** 2)
        likely = length // 2 + math.ceil(deviation * (2 + math.sqrt(iterations)))
        halos.append(min(likely, iterations * (length - 1)))
    return tuple(halos)


def _default_block(halos: Shape, shape: Shape, blurred_axes: int) -> Shape:
    """A block's length along each axis. It spans one that is not much longer than it would be with its halos."""
    side = round(_BLOCK_ELEMENTS ** (1 / blurred_axes))
    side = 1 << side.bit_length() - 1
    blocks = (max(side, -(-_BLOCK_HALOS * halo // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE) for halo in halos)
    lengths = zip(blocks, halos, shape, strict=True)
    return tuple(block + 2 * halo if length <= block + 2 * halo else block for block, halo, length in lengths)
