"""Which of CUDA's libraries suit a machine's GPUs and driver. It starts no CUDA itself."""

import re
import subprocess
from dataclasses import dataclass

from tilewright.core.errors import install_command

Capability = tuple[int, int]  # A GPU's compute capability, such as (7, 0) for a V100.

FIRST_CUDA13_CAPABILITY = (7, 5)  # CUDA 13 compiles for nothing older than Turing.
FIRST_CODEC_CAPABILITY = (7, 0)  # nvCOMP has no code for anything older than Volta.
_FIRST_CUDA13_DRIVER = 580
# Later releases of PyTorch conflict with CuPy for CUDA 12, and with the oldest GPUs.
_TORCH_FOR_CUDA12 = "torch<2.10"
_TORCH_BEFORE_VOLTA = "torch<2.7"


@dataclass(frozen=True)
class CudaSupport:
    """What decides the libraries to install. None means unknown, as on a machine without a GPU."""

    driver: int | None = None  # The major version of NVIDIA's driver.
    capability: Capability | None = None  # That of the oldest GPU.

    @classmethod
    def of_this_machine(cls) -> "CudaSupport":
        """Asks `nvidia-smi`."""
        command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
        try:
            text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
        except (OSError, subprocess.SubprocessError):
            return cls()
        driver = re.match(r"\d+", text)
        capabilities = [(int(major), int(minor)) for major, minor in re.findall(r", (\d+)\.(\d+)", text)]
        return cls(int(driver[0]) if driver else None, min(capabilities, default=None))

    @property
    def extra(self) -> str:
        """The extra that installs CuPy and nvCOMP."""
        has_old_driver = self.driver is not None and self.driver < _FIRST_CUDA13_DRIVER
        return "cuda12" if has_old_driver or self._is_older_than(FIRST_CUDA13_CAPABILITY) else "cuda13"

    @property
    def has_codecs(self) -> bool:
        """Whether the GPUs can compress and decompress. Otherwise the CPU does, and they only compute."""
        return not self._is_older_than(FIRST_CODEC_CAPABILITY)

    def install_command(self) -> str:
        """The command that installs CuPy and nvCOMP, for a message."""
        return install_command(self.extra)

    def torch_install_command(self) -> str:
        """The command that installs a PyTorch which runs here beside CuPy, for a message."""
        if self.extra == "cuda13":
            return install_command("torch")
        return install_command(
            "cuda12,torch", _TORCH_BEFORE_VOLTA if self._is_older_than((7, 0)) else _TORCH_FOR_CUDA12
        )

    def _is_older_than(self, capability: Capability) -> bool:
        return self.capability is not None and self.capability < capability
