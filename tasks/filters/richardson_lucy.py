"""Richardson-Lucy deconvolution of one block, by FFT."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.core.grid import Box, Shape
from tilewright.tasks.compute.arrays import Array, array_module, on_gpu, to_device_of
from tilewright.tasks.compute.context import Context
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters.masking import is_missing
from tilewright.tasks.filters.operations import is_positive_zero

_WORKING_ARRAYS = 14  # Of the padded block's size: the data, the estimate, two spectra, and the FFT's own.
_LEAST_WEIGHT = 0.01  # As a part of the PSF's peak. An element that less of the data bears on is left out.


@dataclass(frozen=True, kw_only=True, eq=False)
class RichardsonLucy(Operation):
    """Deconvolves fixed blocks, its `tile`, so the result depends on no other tiling.

    Beyond the array's edge the object is taken to be dark. Beyond a block's halo, and at missing elements, the data is
    taken to be unknown, so that neither makes an edge in it.
    """

    psf: NDArray[np.float64]  # It has all the axes, each of odd length, and sums to 1.
    iterations: int
    owns_tile: bool = True
    trims_halo: bool = False

    def scratch_bytes(self, input_size: int, result_size: int) -> int:
        assert self.tile
        lengths = zip(self.tile, self.halo, self.psf.shape, strict=True)
        padding = math.prod(1 + (psf - 1) / (block + 2 * halo) for block, halo, psf in lengths)
        return int(_WORKING_ARRAYS * padding * input_size * self.dtype.itemsize)

    def constant_result(self, value: Any) -> Any:
        if self.nodata is not None and is_missing(np.asarray(value), self.nodata):
            return self.dtype.type(math.nan)
        return self.dtype.type(0) if is_positive_zero(value) else None

    def apply(self, tile: Array, context: Context) -> Array:
        xp, fft = array_module(tile), _fft_module(tile)
        axes = tuple(axis for axis, length in enumerate(self.psf.shape) if length > 1)
        radius = tuple(length // 2 for length in self.psf.shape)
        shape = _padded_shape(tile.shape, radius)
        lengths = [shape[axis] for axis in axes]
        own = Box(radius, tuple(r + n for r, n in zip(radius, tile.shape, strict=True))).slices()
        corner = [r - at for r, at in zip(radius, context.origin, strict=True)]
        in_array = Box(tuple(corner), tuple(c + n for c, n in zip(corner, context.shape, strict=True))).clipped(shape)

        def filtered(values: Array, spectrum: Array) -> Array:
            transformed = fft.rfftn(values, axes=axes)
            transformed *= spectrum
            return fft.irfftn(transformed, lengths, axes=axes, norm="forward", overwrite_x=True)

        kernel = xp.zeros(shape, self.dtype)
        kernel[Box.whole(self.psf.shape).slices()] = to_device_of(tile, self.psf.astype(self.dtype))
        # The spectra carry the inverse transform's factor, which saves a pass over each result.
        blur = fft.rfftn(xp.roll(kernel, tuple(-radius[axis] for axis in axes), axes), axes=axes, norm="forward")
        unblur = blur.conj()
        del kernel

        is_valid = xp.isfinite(tile) if self.nodata is None else xp.isfinite(tile) & ~is_missing(tile, self.nodata)
        data = xp.zeros(shape, self.dtype)
        data[own] = xp.where(is_valid, xp.maximum(tile.astype(self.dtype), 0), 0)

        # Each element's correction is a mean over the known data that it bears on.
        weight = xp.ones(shape, self.dtype)
        weight[in_array.slices()] = 0
        weight[own] = is_valid
        weight = filtered(weight, unblur)
        gain = xp.zeros(shape, self.dtype)
        inside = weight[in_array.slices()]
        gain[in_array.slices()] = xp.where(inside > _LEAST_WEIGHT * float(self.psf.max()), 1 / inside, 0)
        del weight, inside
        limits = np.finfo(self.dtype)
        peak = data.max()
        least_blurred = xp.maximum(peak * limits.eps, limits.tiny)  # Below this lies only the FFT's rounding.

        def iteration(estimate: Array) -> Array:
            ratio = filtered(estimate, blur)
            xp.divide(data, xp.maximum(ratio, least_blurred, out=ratio), out=ratio)
            correction = filtered(ratio, unblur)
            xp.maximum(correction, 0, out=correction)
            correction *= gain
            correction *= estimate
            return correction

        estimate = context.iterate(iteration, (gain > 0).astype(self.dtype) * peak, self.iterations)
        return xp.where(is_valid, xp.abs(estimate[own]), self.dtype.type(math.nan))


def _fft_module(tile: Array) -> Any:
    """SciPy's FFTs or CuPy's. Both keep float32."""
    if on_gpu(tile):
        from cupyx.scipy import fft
    else:
        from scipy import fft
    return fft


def _padded_shape(shape: Shape, radius: Shape) -> Shape:
    """A shape with room for the PSF on both sides, whose lengths have only small factors."""
    from scipy.fft import next_fast_len

    return tuple(next_fast_len(n + 2 * r, real=True) if r else n for n, r in zip(shape, radius, strict=True))
