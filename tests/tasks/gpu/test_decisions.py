"""What the GPU's code decides before any kernel runs. Each test has a process with stand-ins for CuPy and nvCOMP."""

import subprocess
import sys

import pytest

from tilewright.cluster.doctor import checks

STAND_INS = """
import sys
from unittest.mock import MagicMock

cupy, nvidia = MagicMock(), MagicMock()
sys.modules.update({"cupy": cupy, "cupyx": cupy, "cupyx.scipy": cupy, "nvidia": nvidia})
nvidia.libnvcomp.__version__ = "6.0.0"
cupy.cuda.get_current_stream().ptr = 0
calls = []

class Library:
    def __getattr__(self, name):
        return lambda *arguments: calls.append((name, arguments)) or 0

nvidia.libnvcomp.load_library = Library
"""
OPTIONS = """
import numpy as np
from tilewright.tasks.gpu import nvcomp

nvcomp._address, nvcomp.upload_table = id, list
cupy.zeros, cupy.full = np.zeros, np.full
for codec in (nvcomp.LZ4, nvcomp.ZSTD, nvcomp.DEFLATE):
    codec.decompress(np.ones((1, 4), int), MagicMock(address=lambda *_: 0))
for name, arguments in calls:
    print(*(bytes(each).hex() for each in arguments if isinstance(each, nvcomp._Options)))
"""
CARD = """
from tilewright.tasks.gpu import device

cupy.cuda.runtime.getDeviceProperties = lambda number: dict(name=b"card", major={major}, minor=0)
cupy.cuda.runtime.memGetInfo = lambda: (800, 800)
cupy.cuda.runtime.runtimeGetVersion = lambda: {cuda}
device.PinnedRing = MagicMock()  # It loads the driver.
"""
IDLE_BLOCKS = """
pool, gpu = cupy.get_default_memory_pool(), device.GpuDevice(share=0.5)
for idle, limit in ((100, None), (101, None), (0, 10)):
    pool.free_all_blocks.reset_mock()
    pool.free_bytes.return_value = idle
    gpu.limit_memory(limit)
    print(pool.free_all_blocks.called)
"""
CODECS = """
from dataclasses import replace
import numpy as np
from tilewright.storage.arrays.layout import Layout

gpu, plain = device.GpuDevice(), Layout.plain((4,), np.dtype("u1"), (4,), bytes(1))
for layout in (plain, replace(plain, compressor=type(plain.compressor)("zstd"))):
    print(*("GPU" if codec(layout) else "CPU" for codec in (gpu.decoder, gpu.encoder)))
"""


def printed(code):
    done = subprocess.run([sys.executable, "-c", STAND_INS + code], capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).splitlines()


def test_every_call_asks_for_nvcomps_cuda_backend():
    """Its headers put the backend first in 64 bytes of options, and give CUDA's the number 2."""
    assert printed(OPTIONS) == [(2).to_bytes(4, sys.byteorder).ljust(64, b"\0").hex()] * 6


@pytest.mark.parametrize(("major", "cuda", "zstd"), [(6, 12090, "CPU"), (7, 12090, "GPU"), (9, 13000, "GPU")])
def test_a_gpu_older_than_volta_leaves_compression_to_the_cpu(major, cuda, zstd):
    assert printed(CARD.format(major=major, cuda=cuda) + CODECS) == ["GPU GPU", f"{zstd} {zstd}"]


def test_cuda_13_on_volta_fails_with_what_to_install():
    error = printed(CARD.format(major=7, cuda=13000) + CODECS)[-1]
    assert "CUDA 13 cannot compile for the card" in error
    assert 'pip install ".[cuda12]"' in error


def test_a_stage_begins_by_freeing_idle_blocks_if_they_are_many_or_it_has_a_limit():
    assert printed(CARD.format(major=9, cuda=13000) + IDLE_BLOCKS) == ["False", "True", "True"]


def test_doctors_probe_of_nvcomp_fits_the_binding():
    assert printed(checks._NVCOMP_PROBE) == ["nvCOMP 6.0.0 loads"]
