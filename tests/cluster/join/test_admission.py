"""What a copy says to a driver that it may not join, and which outcomes bind it. The driver is just a lease here."""

import contextlib
import threading
from dataclasses import replace

import pytest
from support import noise, run, wait_until, write

import tilewright as tw
from tilewright.cluster.join import copy, following, meeting_place, network
from tilewright.cluster.join.meeting_place import MeetingPlace
from tilewright.cluster.join.notice import DriverNotice, PlanDigests
from tilewright.core.result import Result
from tilewright.storage.checkpoint.lease import Lease
from tilewright.storage.checkpoint.run_status import RunStatus
from tilewright.storage.locations import store_at
from tilewright.tasks.planning.array_request import ArrayRequest
from tilewright.tasks.planning.options import with_defaults

STEP = tw.ops.gaussian(sigma=1)


class TookTheLead(Exception):
    pass


@pytest.fixture(autouse=True)
def _never_leads(source, monkeypatch):
    write(source, noise(8), 4)

    def lead(self, lease, *_):
        lease.release("interrupted")
        raise TookTheLead

    monkeypatch.setattr(copy.Copy, "_lead", lead)


@pytest.fixture(autouse=True)
def _looks_often(monkeypatch):
    monkeypatch.setattr(meeting_place, "_POLL_SECONDS", 0.05)


@pytest.fixture
def notice(source, output, token):
    """What a driver of the same job would post."""
    return notice_of(source, output, token)


def notice_of(source, output, token):
    request = ArrayRequest(sources=[source], output=output, steps=[STEP], options=with_defaults({}))
    return PlanDigests.of(request.plan(lambda: None), token).added_to(DriverNotice()).signed(token)


@contextlib.contextmanager
def posted(output, notice):
    lease = MeetingPlace(output).take(notice, lambda: None)
    try:
        yield lease
    finally:
        lease.release("interrupted")


def join(source, output, step=STEP, **options):
    return tw.run(source, output, step, join=True, device="cpu", **options)


@pytest.mark.parametrize("name", ["Tilewright", "Ray", "Python"])
def test_another_version_is_named(source, output, notice, name):
    theirs = replace(notice, versions=notice.versions | {name: "0.0.1"})
    with posted(output, theirs), pytest.raises(tw.RefusedError, match=rf"has {name} 0\.0\.1, but this copy has \d"):
        join(source, output)


def test_another_token_is_refused(source, output, notice):
    with posted(output, notice.signed("another")), pytest.raises(tw.RefusedError, match="token is not that of the"):
        join(source, output)


def test_an_address_that_was_altered_in_the_store_is_not_contacted(source, output, notice, closed_address, monkeypatch):
    monkeypatch.setattr(following, "address_seen_by", pytest.fail)
    with posted(output, replace(notice, address=closed_address)), pytest.raises(tw.RefusedError, match="was altered"):
        join(source, output)


@pytest.mark.parametrize("change", [{"step": tw.ops.gaussian(sigma=2)}, {"chunks": 8}, {"region": "0:4"}])
def test_another_job_is_refused_even_with_overwrite(source, output, notice, change):
    with posted(output, notice), pytest.raises(tw.RefusedError, match="at work on another job"):
        join(source, output, overwrite=True, **change)


@pytest.mark.parametrize(
    "change", [{"signature": "of another token"}, {"versions": {}}, {"samples": {}}, {"gpu": True}]
)
def test_a_dead_driver_on_another_machine_is_replaced_whatever_it_was(source, output, notice, monkeypatch, change):
    monkeypatch.setattr(meeting_place, "TAKEOVER_SECONDS", 1)
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.storage.checkpoint.lease._machine_id", lambda: "elsewhere")
        MeetingPlace(output).take(replace(notice, **change), lambda: None).stop()
    with pytest.raises(TookTheLead):
        join(source, output)


@pytest.mark.parametrize("grown", [False, True])
def test_a_copy_whose_glob_matches_more_helps_and_then_drives_the_rest(token, monkeypatch, grown):
    for name in "bc":
        write(f"in/{name}.zarr", noise(8), 4)
    theirs = notice_of("in/*.zarr", pattern := "out/{name}.zarr", token)
    if grown:
        write("in/a.zarr", noise(8), 4)
    lease = MeetingPlace(pattern).take(theirs, lambda: None)

    def complete(*_):
        lease.status = RunStatus(notice=replace(theirs, outcome=Result(state="complete").to_dict()).encode())
        lease.release("complete")

    monkeypatch.setattr(following.Follower, "follow", complete)
    with pytest.raises(TookTheLead) if grown else contextlib.nullcontext():
        assert join("in/*.zarr", pattern).state == "complete"
    assert lease.status.state == "complete"


def test_a_driver_out_of_reach_is_named(source, output, notice, token, closed_address, monkeypatch):
    monkeypatch.setattr(following, "_UNREACHABLE_SECONDS", 0.1)
    expected = rf"Cannot reach the driver \(process .*\) at {closed_address}: Connection refused.*TILEWRIGHT_HEAD_IP"
    unreachable = replace(notice, address=closed_address).signed(token)
    with posted(output, unreachable), pytest.raises(tw.RefusedError, match=expected):
        join(source, output)


def test_a_copy_without_a_gpu_does_not_idle_in_a_job_on_gpus(source, output, notice):
    with posted(output, replace(notice, gpu=True)), pytest.raises(tw.RefusedError, match="computes on GPUs"):
        join(source, output)


@pytest.mark.parametrize("environment", [{"RAY_AUTH_TOKEN": ""}, {"RAY_AUTH_MODE": "disabled"}])
def test_nothing_starts_without_a_token(source, output, tmp_path, monkeypatch, environment):
    for name, value in (environment | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tw.RefusedError, match="--join needs a token"):
        join(source, output)
    assert not output.exists()


def test_rays_token_file_will_do(source, output, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("0123456789abcdef\n")
    with pytest.raises(TookTheLead):
        join(source, output)


@pytest.mark.parametrize("option", [{"inline": True}, {"address": "auto"}])
def test_another_ray_is_refused(source, output, option):
    with pytest.raises(tw.RefusedError, match="Leave out --inline and --address"):
        join(source, output, **option)


def test_a_foreign_output_is_refused_untouched(source, output):
    write(output, noise(8), 4)
    with pytest.raises(tw.RefusedError, match="already exists"):
        join(source, output)
    assert not (output / ".tilewright").exists()


def test_a_dry_run_needs_no_token_and_writes_nothing(source, output, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert (join(source, output, dry_run=True).state, output.exists()) == ("planned", False)


@pytest.mark.parametrize(
    ("state", "batch", "raised"),
    [
        ("failed", "theirs", tw.FailedError),
        ("suspended", "theirs", tw.SuspendedError),
        ("refused", "theirs", tw.RefusedError),
        ("failed", "later", TookTheLead),
        ("suspended", "", TookTheLead),
        ("complete", "theirs", TookTheLead),  # The sources may have changed since.
    ],
)
def test_an_old_outcome_binds_only_copies_that_were_queued(source, output, notice, monkeypatch, state, batch, raised):
    monkeypatch.setenv("TILEWRIGHT_BATCH", batch)
    with posted(output, replace(notice, batches=["theirs"], outcome=Result(state=state, error="so").to_dict())):
        pass
    with pytest.raises(raised):
        join(source, output)


def test_a_new_outcome_ends_a_copy_that_waits(source, output, notice, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(following.Follower, "follow", lambda *_: waiting.set())
    with posted(output, notice) as lease:

        def fail():
            wait_until(waiting.is_set)
            failed = replace(notice, outcome=Result(state="failed", error="a real failure").to_dict())
            lease.publish(RunStatus(notice=failed.encode()))

        threading.Thread(target=fail).start()
        with pytest.raises(tw.FailedError, match="a real failure"):
            join(source, output)


def test_a_pause_between_two_drivers_ends_the_copies_that_are_queued(source, output, notice, monkeypatch):
    with posted(output, replace(notice, batches=["theirs"])):
        pass
    assert tw.pause(output).state == "suspended"
    monkeypatch.setenv("TILEWRIGHT_BATCH", "theirs")
    with pytest.raises(tw.SuspendedError, match="tilewright pause"):
        join(source, output)
    assert run(source, output, STEP).state == "complete"


def test_a_pause_reaches_a_plain_run_that_has_resumed_after_the_copies(source, output, notice):
    with posted(output, notice):
        pass
    plain = Lease(store_at(output), RunStatus(), lambda: None)
    threading.Thread(target=lambda: wait_until(lambda: plain.pause_requested) and plain.release("suspended")).start()
    assert tw.pause(output).state == "suspended"


def test_patterns_meet_apart_and_beside_their_outputs(tmp_path):
    patterns = "out/{name}.zarr", f"{tmp_path}/out/{{name}}.zarr/", "out/b-{name}.zarr", "out/{name}/mask.zarr"
    first, same, *others = (MeetingPlace(pattern).store for pattern in patterns)
    assert first == same
    assert len({first, *others}) == 3
    assert {place.split()[0].root for place in (first, *others)} == {str(tmp_path / "out")}


@pytest.mark.parametrize("chosen", ["127.0.0.1", "127.0.0.0/8", "127.0.0.9", "localhost"])
def test_a_copy_listens_at_its_own_address_on_the_chosen_network(monkeypatch, chosen):
    monkeypatch.setenv("TILEWRIGHT_HEAD_IP", chosen)
    assert network.own_address() in ("127.0.0.1", "::1")


def test_a_malformed_network_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_HEAD_IP", "127.0.0.0/99")
    with pytest.raises(tw.RefusedError, match=r"TILEWRIGHT_HEAD_IP is 127\.0\.0\.0/99"):
        network.own_address()
