"""The built-in steps. Call one with its parameters, and pass what it returns to `run`."""

from tilewright.tasks.analysis.downsampling import downsample
from tilewright.tasks.analysis.infer.step import infer
from tilewright.tasks.analysis.label.step import label
from tilewright.tasks.steps.filters import (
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
from tilewright.tasks.steps.indexing import select, transpose

__all__ = [
    "cast",
    "closing",
    "convolve",
    "copy",
    "diffuse",
    "downsample",
    "gaussian",
    "gradient_magnitude",
    "infer",
    "label",
    "laplace",
    "maximum",
    "median",
    "minimum",
    "opening",
    "rescale",
    "select",
    "threshold",
    "transpose",
    "uniform",
]
