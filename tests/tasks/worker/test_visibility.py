"""A worker that sees other stores than its driver computes nothing."""

import pickle
import shutil
from dataclasses import replace

import pytest
import zarr
from support import assert_same, noise, read, run, write
from support.servers import Place

import tilewright as tw
from tilewright.storage.stores.staging_factory import staging_for
from tilewright.tasks.worker import session
from tilewright.tasks.worker.visibility import require_visible


def on_another_node(monkeypatch, change):
    """`change` makes this process look like the worker's node, just before that proves what it sees."""

    def changed(begin, stage):
        change()
        monkeypatch.setattr(session, "require_visible", unchanged)
        unchanged(begin, stage)

    def unchanged(begin, stage):
        staging, inputs = pickle.loads(pickle.dumps((begin.staging, stage.inputs)))
        require_visible(replace(begin, staging=staging), replace(stage, inputs=inputs))

    monkeypatch.setattr(session, "require_visible", changed)


def assert_stops(source, output, message):
    with pytest.raises(tw.FailedError, match=f"The workers cannot start. A worker on .*{message}") as caught:
        run(source, output, tw.ops.copy)
    assert caught.value.result.objects.done == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda source: shutil.rmtree(source), "does not see .*in.zarr"),
        (lambda source: write(source, noise((8, 8), seed=1), 2, compressors=None), "sees a different array"),
        (lambda source: zarr.open_array(source).resize((8, 9)), "sees a different array"),
        (lambda source: shutil.rmtree(source / "c"), "sees a different array"),
    ],
    ids=["missing", "other values", "other shape", "metadata alone"],
)
def test_a_source_that_is_local_to_a_node(change, message, source, output, monkeypatch):
    write(source, noise((8, 8)), 2, compressors=None)
    on_another_node(monkeypatch, lambda: change(source))
    assert_stops(source, output, message)


def test_an_edit_of_the_shared_source_is_no_other_array(source, output, monkeypatch):
    array = write(source, noise((8, 8)), 2)
    on_another_node(monkeypatch, lambda: (array.__setitem__(0, 5), array.attrs.put({"note": 1})))
    run(source, output, tw.ops.copy)
    assert_same(read(output), array[...])


def test_an_output_that_is_local_to_a_node(source, output, fresh, monkeypatch):
    write(source, noise((8, 8)), 2)
    run(source, earlier := fresh(), tw.ops.copy)  # The same job's, left on that node.

    def elsewhere(begin, stage):
        store = replace(begin.staging.store, root=str(earlier))
        require_visible(replace(begin, staging=staging_for(store, begin.staging.folder)), stage)

    monkeypatch.setattr(session, "require_visible", elsewhere)
    assert_stops(source, output, f"does not see {earlier}")


@pytest.mark.parametrize("remote", ["source", "output"])
def test_a_worker_without_credentials(remote, s3, source, output, monkeypatch):
    write(source, noise(2), 2)
    place = Place(f"{s3.bucket()}/array")
    places = (place.upload(source), output) if remote == "source" else (source, place)
    on_another_node(monkeypatch, lambda: monkeypatch.delenv("AWS_ACCESS_KEY_ID"))
    assert_stops(*places, f"needs access of its own. Cannot read {place}.*no credentials were found")
