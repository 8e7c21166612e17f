"""`doctor` on this machine."""

import pytest
from support import cli_json, noise, snapshot, write
from support.commands import invoke, invoke_json

from tilewright.cluster.doctor import checks


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts in a stand-in for nvidia-smi. At first there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(version, capability="9.0"):
        script = f"case $1 in *compute_cap) echo {version}, {capability};; *) echo {version};; esac"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_each_missing_part_comes_with_its_remedy(driver, monkeypatch):
    assert "install NVIDIA's driver" in invoke("doctor").stdout
    driver("470.82")
    assert "Install 525 or later" in invoke("doctor", status=1).stdout
    driver("550.54")
    monkeypatch.setattr(checks, "_CUPY_PROBE", "import cupy_of_another_name")
    _, cupy = invoke_json("doctor", status=1)["checks"]
    assert (cupy["check"], cupy["state"]) == ("CuPy", "failed")
    assert "No module named" in cupy["detail"]
    assert 'pip install ".[cuda12]"' in cupy["remedy"]
    monkeypatch.setattr(checks, "_CUPY_PROBE", "print('It works')")
    monkeypatch.setattr(checks, "_NVCOMP_PROBE", "import os; os._exit(139)")
    assert "warning nvCOMP    It crashed with status 139" in invoke("doctor").stdout
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Unset CUDA_VISIBLE_DEVICES" in invoke("doctor").stdout


def test_an_old_gpu_under_a_new_driver_is_told_what_suits_it(driver, monkeypatch):
    driver("580.65.06", "7.0")
    monkeypatch.setattr(checks, "_CUPY_PROBE", "import cupy_of_another_name")
    assert 'pip install ".[cuda12]"' in invoke("doctor", status=1).stdout
    driver("580.65.06", "6.0")
    monkeypatch.setattr(checks, "_CUPY_PROBE", "print('It works')")
    assert "warning nvCOMP    It needs a GPU of compute capability 7.0" in invoke("doctor").stdout


def test_stores_are_tried_and_left_as_they_were(driver, source, tmp_path):
    write(source, noise((4, 6)), 2)
    before = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    said = invoke("doctor", source, "--output", tmp_path / "new/out.zarr").stdout
    assert "uint16. A chunk was read." in said
    assert "out.zarr can be written" in said
    report = invoke_json("doctor", tmp_path / "im.zarr", "--output", source / "zarr.json/out", status=1)
    assert [check["state"] for check in (report, *report["checks"][1:])] == ["failed"] * 3
    assert "Did you mean 'in.zarr'?" in report["checks"][1]["detail"]
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_the_cluster_that_submit_would_use_is_checked_instead(closed_address, monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", url := f"http://{closed_address}")
    (check,) = invoke_json("doctor", status=1)["checks"]
    assert (check["check"], check["state"]) == ("server", "failed")
    assert url in check["detail"]


@pytest.mark.gpu
def test_a_real_gpu_passes():
    findings = cli_json("doctor")["checks"]
    assert [(c["check"], c["state"]) for c in findings] == [("driver", "ok"), ("CuPy", "ok"), ("nvCOMP", "ok")]
