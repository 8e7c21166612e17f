"""Whole jobs on Azurite, as it is and with a hierarchical namespace imitated."""

import contextlib
import signal

import pytest
from support import assert_same, cli, noise, read, recorded, run, write
from support.commands import invoke, invoke_json
from support.servers import HierarchicalAzure, Place

import tilewright as tw
from tilewright.storage.locations import store_at

STEPS = """
import os, signal, time
import tilewright as tw

@tw.task(halo=0)
def copy(tile, context):
    if context.origin == (6,) and "DIE_AFTER" in os.environ:
        while tw.status(os.environ["DIE_AFTER"]).objects.done < 1:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    return tile
"""
hierarchical = pytest.mark.parametrize("azure", ["hierarchical"], indirect=True)


@pytest.fixture(params=["flat", "hierarchical, and no folder can be deleted"])
def azure(request, use, monkeypatch):
    azurite = use("az")
    if request.param == "flat":
        yield azurite
        return
    with contextlib.closing(HierarchicalAzure(azurite)) as proxy:
        proxy.deletes_folders = request.param == "hierarchical"
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", proxy.environment["AZURE_STORAGE_ENDPOINT"])
        yield proxy


def test_a_killed_job_resumes(azure, source, fresh, tmp_path, monkeypatch):
    write(source, data := noise(8) | 1, 2)
    (tmp_path / "steps.py").write_text(STEPS)
    there, output = Place(f"{azure.bucket()}/in").upload(source), Place(f"{azure.bucket()}/out")
    words = "run", there, output, f"{tmp_path}/steps.py:copy", "--tile=2", "--inline", "--no-check", "--device=cpu"
    with monkeypatch.context() as patch:
        patch.setenv("DIE_AFTER", str(output))
        assert cli(*words).returncode == -signal.SIGKILL
    assert tw.status(output).state == "interrupted"
    assert 0 < (kept := recorded(output)) < 4
    assert [invoke_json(*words)["objects"]["computed"] for _ in range(2)] == [4 - kept, 0]
    assert tw.verify(output).state == "complete"
    assert_same(read(output.download(fresh())), data)
    assert store_at(output).names(".tilewright/tmp") == []


def test_a_group_is_overwritten_and_then_left_alone(azure, source, fresh):
    write(source, data := noise((4, 4)), 4)
    output = Place(f"{azure.bucket()}/out")
    run(source, output, tw.ops.minimum(size=3), pyramid=1)
    computed = [run(source, output, tw.ops.copy, pyramid=1, overwrite=True).objects.computed for _ in range(2)]
    assert computed[0] > computed[1] == 0
    assert sorted(store_at(output).names()) == ["0", "1", "zarr.json"]
    assert_same(read(output.download(fresh()) / "0"), data)


@hierarchical
def test_a_chunk_can_take_the_name_of_a_folder_that_was_overwritten(azure, source, fresh):
    output = Place(f"{azure.bucket()}/out")
    for shape in ((2, 2), (2,)):  # The key c/0/0, and then c/0.
        write(source, data := noise(shape) | 1, 2)
        run(source, output, tw.ops.copy, overwrite=True)
        assert_same(read(output.download(fresh())), data)


@hierarchical
def test_doctor_leaves_no_folder_in_the_output(azure, monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    assert "out can be written" in invoke("doctor", "--output", f"{azure.bucket()}/out").stdout
    assert [folder.rpartition("/")[2] for folder in azure.folders] == ["out"]
