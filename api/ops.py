"""The built-in steps. Call one with its parameters, and pass what it returns to `run`."""

from tilewright.tasks.analysis.steps import downsample, infer, label
from tilewright.tasks.steps.builtin import (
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
    "threshold",
    "uniform",
]
