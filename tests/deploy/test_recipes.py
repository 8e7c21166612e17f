"""The Snakefile under the real Snakemake, and the Kubernetes Job against Kubernetes' schema."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from support import ROOT, assert_same, chunk_files, cli, half_done, noise, read, run, wait_until, write

import tilewright as tw

JOB = yaml.safe_load((ROOT / "deploy/kubernetes-job.yaml").read_text())


@pytest.mark.ray
def test_snakemake_retries_a_suspended_job_and_keeps_its_chunks(tmp_path, fresh):
    programs = Path(sys.executable).parent
    if not (programs / "snakemake").exists():
        pytest.skip("needs Snakemake, which `make test` installs")
    source, output, flag = (tmp_path / name for name in ("raw/a b.zarr", "smooth/a b.zarr", "smooth/a b.done"))
    write(source, noise((64, 512, 512)), 32)
    run(source, expected := fresh(), tw.ops.gaussian(sigma=2))
    # A first attempt left half of the chunks, so Snakemake finds a store that it must not delete.
    half_done(source, output, tw.ops.gaussian(sigma=2))
    kept = chunk_files(output)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [programs / "snakemake", "--snakefile", ROOT / "deploy/Snakefile", "--cores=1", "smooth/a b.done"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as snakemake:
        wait_until(lambda: tw.status(output).state == "running")
        next(each for each in psutil.Process(snakemake.pid).children(True) if "sigma=2" in each.cmdline()).terminate()
        said = snakemake.communicate(timeout=300)[1]
    assert (snakemake.returncode, flag.exists()) == (0, True), said
    assert "Suspended by SIGTERM" in said
    assert "Trying to restart job" in said
    assert len(kept) > 100
    assert kept.items() <= chunk_files(output).items()
    assert_same(read(output), read(expected))


def test_the_job_fits_kubernetes_schema_which_notices_a_slip():
    checker = pytest.importorskip("kubernetes_validate")
    checker.validate(JOB, "1.31", strict=True)
    slip = copy.deepcopy(JOB)
    slip["spec"]["podFailurePolicy"]["rules"][0]["onPodConditions"][0]["value"] = "True"
    with pytest.raises(checker.ValidationError, match="'value' was unexpected"):
        checker.validate(slip, "1.31", strict=True)


@pytest.mark.ray
def test_the_jobs_command_runs_with_its_variables(source, output, fresh):
    (container,) = JOB["spec"]["template"]["spec"]["containers"]
    write(source, noise((12, 12)), 4)
    _, verb, _, _, *words = container["command"] + container["args"]
    variables = {each["name"]: "0123456789abcdef" for each in container["env"]} | {"TILEWRIGHT_HEAD_IP": "127.0.0.1"}
    done = cli(verb, source, output, *words, "--device=cpu", "--workers=1", env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    run(source, expected := fresh(), tw.ops.gaussian(sigma=2), device="cpu")
    assert_same(read(output), read(expected))
