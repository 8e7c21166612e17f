"""The CUDA sources compile with the definitions that their launchers give them. This needs nvcc, but no GPU."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")

SOURCES = sorted((ROOT / "tasks" / "cuda").glob("*.cu"))
# In a process of its own, since the launchers import CuPy and here get a stand-in.
PRELUDES = """
import json, sys
from unittest.mock import MagicMock
import numpy as np
import tilewright as tw
from tilewright.storage.conventions.description import ArrayDescription
from tilewright.storage.conventions.packing import Packing
from tilewright.tasks.steps.step import StepInput

sys.modules["cupy"] = MagicMock()
from tilewright.tasks.analysis.label.gpu_mask_labelling import _prelude
from tilewright.tasks.cuda import take
from tilewright.tasks.gpu.device import _chunks_prelude
from tilewright.tasks.gpu.fusion import fuse
from tilewright.tasks.gpu.lz_encoders import FORMATS

def fused(*steps, **values):
    array, operations = ArrayDescription((9, 9, 9), np.dtype("uint16"), (None,) * 3, ("space",) * 3, **values), []
    for step in steps:
        resolved = step.resolve(StepInput(array, {}, None))
        array, operations = resolved.result, [*operations, *resolved.operations]
    (kernel,) = fuse(operations)
    return kernel._prelude

ops = tw.ops
packed = {"packing": Packing(np.dtype("int16"), 0.01, 273.15), "nodata": 65535, "more_nodata": (7,)}
print(json.dumps({
    "affine.cu": [fused(ops.deskew(30, 0.4, pixel_size=0.1)), fused(ops.affine(np.eye(3) / 2, order=0))],
    "bytes.cu": [""],
    "chunks.cu": [_chunks_prelude(1, 1), _chunks_prelude(3, 16)],
    "components.cu": [_prelude(2, 4, 2), _prelude(3, 8, 8)],
    "filters.cu": [
        fused(ops.rescale(in_range=(0, 9), dtype="uint8")),
        fused(ops.cast("float32"), ops.gaussian(1), ops.threshold(2)),
        fused(ops.median((1, 3, 3))),
        fused(ops.gaussian(2), ops.threshold(290), **packed),  # Unpacking and masking take no kernel of their own.
        fused(ops.cast("float32"), ops.gaussian(6, order=(0, 0, 1)), **packed),
        fused(ops.median(3), ops.rescale(scale=2, dtype="int16"), **packed),
    ],
    "deflate.cu": [FORMATS[name].prelude for name in ("gzip", "zlib")],
    "lz4.cu": [""],
    "take.cu": [take._prelude(1, 4, 1), take._prelude(3, 8, 16)],
    "zstd.cu": [""],
}))
"""


@pytest.fixture(scope="module")
def preludes():
    return json.loads(subprocess.check_output([sys.executable, "-c", PRELUDES]))


@pytest.mark.parametrize("file", SOURCES, ids=lambda file: file.name)
def test_a_source_compiles_and_has_the_kernels_that_it_declares(file, preludes, tmp_path):
    text = file.read_text()
    for prelude in preludes[file.name]:
        (unit := tmp_path / file.name).write_text(f"{prelude}\n{text}")
        command = ["nvcc", "--std=c++17", f"-I{file.parent}", "--ptx", "-o", "-", unit]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        entries = re.findall(r"\.entry (\w+)", done.stdout)
        assert entries and all(f" {name}(" in text for name in entries)  # A mangled name could not be looked up.
