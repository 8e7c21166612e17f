"""CUDA source for operations that work on each value alone. It does the same arithmetic as they do."""

from collections.abc import Sequence

import numpy as np

from tilewright.tasks.compute.arrays import DType, integer_range
from tilewright.tasks.compute.operation import Operation
from tilewright.tasks.filters.masking import Masked, nudged
from tilewright.tasks.filters.operations import Cast, Rescale, Threshold
from tilewright.tasks.filters.recoding import Reinterpret, ReplaceNodata

C_TYPES = {
    "uint8": "unsigned char",
    "int8": "signed char",
    "uint16": "unsigned short",
    "int16": "short",
    "uint32": "unsigned int",
    "int32": "int",
    "float32": "float",
    "float64": "double",
}


def has_c_types(operation: Operation) -> bool:
    """Whether the kernels have the types of an operation's input and result."""
    return operation.input_dtype.name in C_TYPES and operation.dtype.name in C_TYPES


def has_source(operation: Operation) -> bool:
    """Whether `function_source` can express an operation."""
    unmasked = operation.original if isinstance(operation, Masked) else operation
    return isinstance(unmasked, Cast | Rescale | Threshold | Reinterpret | ReplaceNodata) and has_c_types(operation)


def function_source(name: str, takes: DType, operations: Sequence[Operation]) -> str:
    """A function that applies these operations in turn."""
    body = [line for i, operation in enumerate(operations) for line in _statements(operation, f"v{i}", f"v{i + 1}")]
    result = C_TYPES[(operations[-1].dtype if operations else takes).name]
    return f"__device__ {result} {name}({C_TYPES[takes.name]} v0) {{ {' '.join(body)} return v{len(operations)}; }}"


def _statements(operation: Operation, value: str, result: str) -> list[str]:
    """Statements that define the variable `result` as an operation's result for the variable `value`."""
    takes, dtype = operation.input_dtype, operation.dtype
    lines = []
    if isinstance(operation, Masked):
        lines = _statements(operation.original, value, valid := f"{result}_valid")
        missing = missing_source(value, takes, operation.nodata)
        expression = mark_source(valid, missing, dtype, operation.output_nodata)
    elif isinstance(operation, Threshold):
        expression = "1" if operation.floor is None else f"{value} > {_literal(operation.floor, takes)}"
    elif isinstance(operation, Rescale):
        origin, scale, offset = map(_literal, (operation.origin, operation.scale, operation.offset))
        exact = f"{result}_exact"
        lines = [f"double {exact} = __dadd_rn(__dmul_rn(__dadd_rn({value}, -{origin}), {scale}), {offset});"]
        clipped = _clip_source(exact, *map(_literal, operation.bounds)) if operation.bounds else exact
        expression = convert_source(clipped, np.dtype(np.float64), dtype)
    elif isinstance(operation, ReplaceNodata):
        missing = " || ".join(f"{value} == {_literal(nodata, takes)}" for nodata in operation.values)
        expression = f"{missing} ? {_literal(operation.replacement, dtype)} : ({C_TYPES[dtype.name]}){value}"
    elif isinstance(operation, Reinterpret):
        expression = f"({C_TYPES[dtype.name]}){value}"
    else:
        expression = convert_source(value, takes, dtype)
    return [*lines, f"const {C_TYPES[dtype.name]} {result} = {expression};"]


def missing_source(value: str, dtype: DType, nodata: float) -> str:
    """An expression that does what `masking.is_missing` does."""
    return f"({value} == {_literal(nodata, dtype)} || {value} != {value})"


def mark_source(value: str, missing: str, dtype: DType, nodata: float | None) -> str:
    """An expression that does what `masking.mark_missing` does."""
    mark = _literal(nodata or 0, dtype)
    if nodata is not None and dtype.kind != "f":
        value = f"({value} == {mark} ? {_literal(nudged(nodata, dtype), dtype)} : {value})"
    return f"({missing} ? {mark} : {value})"


def convert_source(value: str, takes: DType, dtype: DType) -> str:
    """An expression that converts as `arrays.convert` does. To integers it rounds and clips, and NaN is 0."""
    if dtype.kind != "f" and takes != dtype:
        low, high = integer_range(dtype)
        # Integers are clipped as floats, which is exact. For Hopper, CUDA 13.0 merges a clip of integers with a
        # later comparison into one instruction that compares wrongly.
        if takes.kind != "f" and dtype.itemsize < 4:
            value = f"fminf(fmaxf((float){value}, {low}.f), {high}.f)"
        elif takes.kind != "f":
            value = f"fmin(fmax((double){value}, {low}.), {high}.)"
        elif takes == np.float32 and dtype.itemsize < 4:
            value = f"({value} != {value} ? 0.f : {_clip_source(f'rintf({value})', f'{low}.f', f'{high}.f')})"
        else:
            value = f"({value} != {value} ? 0. : {_clip_source(f'rint((double){value})', f'{low}.', f'{high}.')})"
    return f"({C_TYPES[dtype.name]})({value})"


def _clip_source(value: str, low: str, high: str) -> str:
    """An expression that clips a value. NaN stays NaN."""
    return f"({value} < {low} ? {low} : {value} > {high} ? {high} : {value})"


def _literal(value: float, dtype: DType | None = None) -> str:
    """An expression for exactly this value of `dtype`, by default a double. A float is given by its bits."""
    if dtype is not None and dtype.kind != "f":
        return f"({C_TYPES[dtype.name]}){int(value)}LL"
    if dtype == np.float32:
        return f"__uint_as_float({int(np.float32(value).view(np.uint32))}U)"
    return f"__longlong_as_double((long long){int(np.float64(value).view(np.uint64))}ULL)"
