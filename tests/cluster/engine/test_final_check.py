"""Before a job is called complete, the notes of all its workers must agree on what its tasks used."""

import pytest
from support import assert_same, noise, read, run, write

import tilewright as tw
from tilewright.cluster.engine.stage_loop import StageLoop
from tilewright.storage.checkpoint.code_changes import RunOutputs
from tilewright.storage.checkpoint.dependencies import Dependencies, DependencyNotes
from tilewright.storage.checkpoint.marks import read_record
from tilewright.storage.locations import store_at


@tw.task(halo=0)
def halve(tile):
    return tile // 2


@pytest.fixture
def let_workers_disagree(output, monkeypatch):
    """Makes the next run find, once its chunks are done, that its workers each had their own two libraries."""
    run_until_done = StageLoop.run_until_done

    def disagreeing(loop):
        run_until_done(loop)
        monkeypatch.setattr(StageLoop, "run_until_done", run_until_done)
        seen = Dependencies({"library own": {"1", "2"}, "library other": {"3", "4"}})
        DependencyNotes(store := store_at(output), read_record(store).job_id).publish(loop._staging, seen)

    return lambda: monkeypatch.setattr(StageLoop, "run_until_done", disagreeing)


def test_a_dependency_that_the_run_itself_writes_excuses_no_other(let_workers_disagree, source, output, monkeypatch):
    write(source, noise(8), 2)
    monkeypatch.setattr(RunOutputs, "written_dependencies", lambda self, afresh=False: {"library own"})
    let_workers_disagree()
    with pytest.raises(tw.FailedError, match="other") as caught:
        run(source, output, halve)
    assert " own " not in str(caught.value)
    assert tw.status(output).state == "failed"


def test_overwrite_starts_afresh_for_a_change_that_only_the_last_check_finds(let_workers_disagree, source, output):
    write(source, noise(8), 2)
    run(source, output, halve)
    let_workers_disagree()
    assert run(source, output, halve, overwrite=True).objects.computed == 4
    assert_same(read(output), noise(8) // 2)
