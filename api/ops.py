"""The built-in steps. Call one with its parameters, and pass what it returns to `run`."""

from tilewright.tasks.analysis.deconvolution import deconvolve
from tilewright.tasks.analysis.downsampling import downsample
from tilewright.tasks.analysis.holes.step import fill_holes
from tilewright.tasks.analysis.infer.step import infer
from tilewright.tasks.analysis.label.step import label
from tilewright.tasks.analysis.reduction import reduce
from tilewright.tasks.steps.basic.affine import affine, deskew
from tilewright.tasks.steps.basic.filters import (
    cast,
    closing,
    convolve,
    copy,
    diffuse,
    gaussian,
    gradient_magnitude,
    laplace,
    maximum,
    median,
    minimum,
    opening,
    rescale,
    threshold,
    uniform,
)
from tilewright.tasks.steps.basic.indexing import select, transpose
from tilewright.tasks.steps.basic.tophat import tophat

__all__ = [
    "affine",
    "cast",
    "closing",
    "convolve",
    "copy",
    "deconvolve",
    "deskew",
    "diffuse",
    "downsample",
    "fill_holes",
    "gaussian",
    "gradient_magnitude",
    "infer",
    "label",
    "laplace",
    "maximum",
    "median",
    "minimum",
    "opening",
    "reduce",
    "rescale",
    "select",
    "threshold",
    "tophat",
    "transpose",
    "uniform",
]
