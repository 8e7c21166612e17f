"""An error on the thread of one array's job ends a run of many, and is never taken for success."""

import threading
from concurrent.futures import Future

import pytest
from support import assert_same, noise, read, run, write

import tilewright as tw
from tilewright.cluster.driver import batch


@pytest.fixture
def copy_all(tmp_path):
    """Copies three arrays. A run that hangs fails the test."""
    for name in "abc":
        write(tmp_path / f"in/{name}.zarr", noise(4), 2)

    def copy_all():
        outcome = Future()

        def call():
            try:
                outcome.set_result(run(f"{tmp_path}/in/*.zarr", f"{tmp_path}/out/{{name}}.zarr", tw.ops.copy))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return outcome.result(timeout=60)

    return copy_all


@pytest.mark.parametrize("kind", [MemoryError, SystemExit])
@pytest.mark.parametrize(
    "place",
    ["Engine.__init__", "Engine.run", "output_result", "_JobProgress.count_reused", "RunStats.merge", "PoolView.close"],
)
def test_an_unexpected_error_is_raised_and_the_run_resumes(place, kind, copy_all, tmp_path, monkeypatch):
    def fail(*_):
        raise kind("the cause")

    with monkeypatch.context() as patch:
        patch.setattr(f"{batch.__name__}.{place}", fail)
        with pytest.raises(kind, match="the cause"):
            copy_all()
    assert copy_all().objects.done == 6
    for name in "abc":
        assert_same(read(tmp_path / f"out/{name}.zarr"), noise(4))


def test_a_thread_that_cannot_start_gives_the_error(copy_all, monkeypatch):
    start = threading.Thread.start

    def start_no_job(thread):
        if thread.name == "job":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_no_job)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        copy_all()


@pytest.mark.parametrize("message", ["no room", ""])
def test_a_job_that_fails_before_it_begins_stops_no_other(message, copy_all, monkeypatch):
    build = batch.Engine

    def engine(job, *arguments):
        if job.output.store.root.endswith("b.zarr"):
            raise tw.FailedError(message)
        return build(job, *arguments)

    monkeypatch.setattr(batch, "Engine", engine)
    with pytest.raises(tw.FailedError, match=f"(?s)1 of 3 outputs.*b.zarr: {message}") as caught:
        copy_all()
    assert [output.state for output in caught.value.result.outputs] == ["complete", "failed", "complete"]
