"""Raw Ethernet frames over a veth pair, each end in a network namespace of its own."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

import pytest
from support import COMMAND, assert_same, noise, read, recorded, started, wait_until, write
from support.streams import receiving

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]

URL = "eth://wire/02:00:00:00:00:02"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def ends():
    """For the sender and the receiver: the words that run a command there. Neither has an IP address."""
    near, far = (f"tw{secrets.token_hex(3)}-{name}" for name in ("near", "far"))
    with contextlib.ExitStack() as stack:
        for space in (near, far):
            ip(f"netns add {space}")
            stack.callback(ip, f"netns delete {space}")
        ip(f"-n {near} link add wire mtu 1000 type veth peer name wire mtu 1000 address {URL[-17:]} netns {far}")
        for space in (near, far):
            ip(f"-n {space} link set wire up")
        yield [["ip", "netns", "exec", space] for space in (near, far)]


def test_a_killed_sender_resumes(ends, source, output, tmp_path):
    write(source, data := noise((160, 400)), 40)
    words = "run", source, output, "copy", "--inline", "--tile", 40, "--emit", URL, "--emit-rate"
    with receiving("eth://wire", copy := tmp_path / "copy.zarr", within=ends[1]) as (receiver, _):
        with started(*words, "20kB", within=ends[0]):
            wait_until(lambda: recorded(output))
        assert recorded(output) < 40
        with started(*words, "1MB", within=ends[0]) as sender:
            assert sender.wait(60) == 0, sender.stderr.read()
        assert receiver.wait(60) == 0, receiver.stderr.read()
    assert_same(read(copy), data)


def test_a_switch_that_drops_long_frames_leaves_just_the_named_chunks_missing(ends, source, output, tmp_path):
    data = noise((40, 1600))
    data[:, 400:] = 7  # These compress to frames that are short enough.
    write(source, data, 40)
    for words in (
        "add switch up type bridge",
        "add onward mtu 900 type veth peer name narrow mtu 900",
        "set wire master switch",
        "set onward master switch up",
        "set narrow up",
    ):
        ip(f"-n {ends[1][-1]} link {words}")
    everyone = "eth://wire/ff:ff:ff:ff:ff:ff"
    with receiving("eth://narrow", copy := tmp_path / "copy.zarr", within=ends[1]) as (receiver, _):
        with started("run", source, output, "copy", "--inline", "--emit", everyone, within=ends[0]) as sender:
            assert sender.wait(60) == 0, sender.stderr.read()
        result = json.loads(receiver.communicate(timeout=60)[0])
    assert (receiver.returncode, result["outputs"][0]["missing"]) == (1, [f"c/0/{n}" for n in range(10)])
    assert_same(read(copy)[:, 400:], data[:, 400:])


def test_a_missing_privilege_or_interface_is_named(ends, source, output):
    write(source, noise(4), 2)
    unable = "setpriv", "--bounding-set=-net_raw"
    for before, words, message in (
        (unable, ("run", source, output, "copy", "--emit", URL), "needs the capability CAP_NET_RAW"),
        (unable, ("receive", URL, output), "needs the capability CAP_NET_RAW"),
        ((), ("run", source, output, "copy", "--emit", URL.replace("wire", "none")), "No such device"),
    ):
        done = subprocess.run([*ends[0], *before, *COMMAND, *words], capture_output=True, text=True, timeout=60)
        assert (done.returncode, message in done.stderr, output.exists()) == (2, True, False), done.stderr
