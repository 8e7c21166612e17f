"""The clouds' notices, from a mock on loopback."""

import threading
import time

import pytest
from support import assert_same, clouds, noise, read, run, wait_until, write

import tilewright as tw
from tilewright.cluster.pools import preemption
from tilewright.cluster.pools.preemption import URL_VARIABLE, Preemption


@pytest.fixture(autouse=True)
def cloud(monkeypatch):
    monkeypatch.setattr(preemption, "_PERIOD_SECONDS", 0.01)
    with clouds.cloud() as mock:
        monkeypatch.setenv(URL_VARIABLE, mock.url)
        yield mock


@pytest.mark.parametrize("name", ["aws", "gcp", "azure"])
def test_only_this_machines_notice_counts_and_an_outage_is_told_and_outlasted(name, cloud, said):
    noticed = threading.Event()
    with Preemption.for_cloud(name).watching(noticed.set):
        wait_until(lambda: cloud.answered > 2)
        cloud.token = "renewed"
        wait_until(lambda: cloud.answered > 6)
        assert not said
        cloud.failing = True
        wait_until(lambda: said)
        assert not noticed.is_set()
        cloud.failing, cloud.preempted = False, True
        assert noticed.wait(30)
    (warning,) = said
    assert f"Cannot read {name}'s preemption notice" in warning
    assert "429" in warning


def test_a_notice_suspends_a_run_on_one_machine_only_if_asked(cloud, source, output):
    @tw.task(halo=0)
    def slow(tile):
        time.sleep(0.02)
        return tile

    def give_notice(update):
        """It waits for the output, since a run that is suspended before that leaves none."""
        if (output / "zarr.json").exists():
            cloud.preempted = True
            wait_until(lambda: all(thread.name != "preemption" for thread in threading.enumerate()))

    write(source, data := noise(30), 1)
    with pytest.raises(tw.SuspendedError, match="Suspended by a preemption notice"):
        run(source, output, slow, tile=1, preemption="gcp", check=False, progress=give_notice)
    assert tw.status(output).state == "suspended"
    cloud.answered = 0
    run(source, output, slow, tile=1)
    assert cloud.answered == 0
    assert_same(read(output), data)


def test_a_bad_cloud_or_address_is_refused(cloud, source, output, monkeypatch):
    with pytest.raises(tw.RefusedError, match="Did you mean 'azure'"):
        run(source, output, tw.ops.copy, preemption="azur")
    monkeypatch.setenv(URL_VARIABLE, cloud.url.removeprefix("http://"))
    with pytest.raises(tw.RefusedError, match="must have the form http://HOST:PORT"):
        run(source, output, tw.ops.copy, preemption="aws")
