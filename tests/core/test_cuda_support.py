"""The choice of CUDA's libraries, from what a stand-in for nvidia-smi prints."""

import os
import subprocess

import pytest
from support import ROOT

from tilewright.core.cuda_support import CudaSupport


@pytest.mark.parametrize(
    ("gpus", "extra", "torch"),
    [
        (["580.65.06, 9.0"], "cuda13", '".[torch]"'),
        (["580.65.06, 7.5", "580.65.06, 12.0"], "cuda13", '".[torch]"'),
        (["580.65.06, [N/A]"], "cuda13", '".[torch]"'),
        (["550.54.15, 9.0"], "cuda12", '".[cuda12,torch]" "torch<2.10"'),
        (["580.65.06, 10.0", "580.65.06, 7.0"], "cuda12", '".[cuda12,torch]" "torch<2.10"'),
        (["580.65.06, 6.1"], "cuda12", '".[cuda12,torch]" "torch<2.7"'),
    ],
    ids=str,
)
def test_messages_and_the_makefile_choose_by_the_driver_and_the_oldest_gpu(gpus, extra, torch, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{gpu}'\n" for gpu in gpus))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    support = CudaSupport.of_this_machine()
    assert f'`pip install ".[{extra}]"`' in support.install_command()
    assert f"`pip install {torch}`" in support.torch_install_command()
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    make = ["make", "--silent", "--eval=show: ; echo $(EXTRAS)", "show"]
    assert subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout == f"dev,{extra}\n"
