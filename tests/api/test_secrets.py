"""Secrets reach no store, message or report, and what a task says reaches a terminal as text."""

import pytest
from support import cli, half_done, noise, run, snapshot, write
from support.commands import invoke, invoke_json

import tilewright as tw
from tilewright.core.redaction import is_secret_name, redact, redact_word

STEPS = """
from __future__ import annotations
import os
import tilewright as tw

@tw.task(halo=0)
def fetch(tile, context, *, api_key, pin: tw.Secret, url: str, max_tokens: int):
    print("using", api_key, pin)
    assert (type(pin), pin) == (str, "pin-b")
    if context.origin == (0,):
        cause = OSError(f"GET {url} and https://host/x?X-Amz-Signature=sig-e failed for {api_key!r} and {pin}")
        raise RuntimeError(f"denied: {os.environ['LAB_TOKEN']}") from cause
    return tile
"""
SECRETS = ["key-a", "pin-b", "password-c", "sig-d", "sig-e", "environment-f"]
PARAMETERS = ["api-key=key-a", "pin=pin-b", "url=https://me:password-c@host/a?s=sig-d", "max_tokens=512"]


@pytest.mark.parametrize("where", ["--inline", pytest.param("--workers=1", marks=pytest.mark.ray)])
def test_no_secret_is_stored_or_shown(where, source, output, tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "environment-f")
    (tmp_path / "steps.py").write_text(STEPS.replace("sig-e", "sig{chr(45)}e"))
    write(source, noise(8), 4)
    done = cli("run", source, output, f"{tmp_path}/steps.py:fetch", *PARAMETERS, where, "--tile=4", "--json")
    assert (done.returncode, "denied: ***" in done.stderr) == (1, True)
    said = done.stderr.splitlines()
    if where == "--inline":  # There a task prints to the user's terminal by itself.
        said = [line for line in said if not line.startswith("using")]
    status = invoke("status", output, status=1).stdout
    assert "api-key=***" in status
    assert "max_tokens=512" in status
    invoke("report", output, "--to", tmp_path / "report.html")
    texts = [*said, done.stdout, status, (tmp_path / "report.html").read_text()]
    texts += [content.decode("latin1") for content, _ in snapshot(output).values()]
    assert [secret for secret in SECRETS if secret in "\n".join(texts)] == []


@tw.task(halo=0)
def signed(tile, *, key="", pin: tw.Secret = "", url=""):
    return tile


@pytest.mark.parametrize(
    ("name", "was", "now"),
    [("key", "volumes/raw", "volumes/mask"), ("key", 1234567, 7654321), ("url", "https://h/a?s=1", "https://h/a?s=2")],
)
def test_a_new_value_of_a_secret_needs_consent(name, was, now, source, output):
    write(source, noise((16, 16)), 4)
    half_done(source, output, signed(**{name: was}), tile=4)
    with pytest.raises(tw.RefusedError, match=rf"{name} changed.*--accept new-code") as caught:
        run(source, output, signed(**{name: now}))
    assert str(was) not in str(caught.value)
    assert str(now) not in str(caught.value)
    assert run(source, output, signed(**{name: now}), accept="new-code").objects.reused == 8


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:hunter2/x@host/db",
        "host=a password=hunter2",
        '{"api_key": "hunter2"}',
        "Authorization: Bearer hunter2hunter2",
    ],
)
def test_a_secret_inside_a_longer_value_is_not_stored(text, source, output, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import tilewright as tw\n@tw.task(halo=0)\ndef step(tile, *, options: str):\n    return tile"
    )
    write(source, noise(4), 4)
    words = "run", source, output, f"{tmp_path}/steps.py:step", "--inline"
    invoke(*words, f"options={text}")
    assert [key for key, (content, _) in snapshot(output).items() if b"hunter2" in content] == []
    assert invoke_json(*words, f"options={text}")["objects"]["reused"] == 1
    assert "hunter" not in invoke(*words, f"options={text}".replace("hunter2", "hunter3"), status=2).stderr


def test_hashes_of_secrets_are_salted(source, fresh, tmp_path):
    (tmp_path / "steps.py").write_text("import tilewright as tw\nstep = tw.task(halo=0)(lambda tile, key: tile)")
    write(source, noise(4), 4)
    stored, words = [], (f"{tmp_path}/steps.py:step", "key=same", "--inline")
    for output, start in ((fresh(), invoke), (fresh(), cli)):
        start("run", source, output, *words)
        stored.append((output / ".tilewright/job.json").read_text().partition('"key": "***')[2].split()[0])
    assert stored[0] != stored[1]
    assert invoke_json("run", source, output, *words)["objects"]["reused"] == 1


def test_an_annotated_secret_can_be_rotated(source, output):
    write(source, noise((16, 16)), 4)
    half_done(source, output, signed(pin="first"), tile=4)
    result = run(source, output, signed(pin="second"))
    assert (result.objects.reused, result.outputs[0].code_changes) == (8, [])
    assert "second" not in repr(signed(pin="second"))


def test_the_stars_of_a_printed_command_are_not_taken_for_the_secret(source, output):
    write(source, noise(4), 4)
    for name in ("key", "pin"):
        with pytest.raises(tw.RefusedError, match="Put it back"):
            run(source, output, signed(**{name: "***"}))


def test_names_count_by_their_words():
    assert all(map(is_secret_name, ["api_key", "apiKey", "HF_TOKEN", "auth", "db-password", "credentials", "key2"]))
    assert not any(map(is_secret_name, ["keypoints", "author", "monkey", "tokenizer", "sigma"]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("403 for 'https://u:p@h/a@2.zarr?sig=x&y=1' twice", "403 for 'https://***@h/a@2.zarr?***' twice"),
        ("exceeded with url: /a/b?token=x (Caused by", "exceeded with url: /a/b?*** (Caused by"),
        ("""call(api_key="x y", max_tokens=5, n="z")""", """call(api_key=***, max_tokens=5, n="z")"""),
        ("{'Authorization': 'Basic eDp5', 'a': 'b'}", "{'Authorization': ***, 'a': 'b'}"),
        ("sent Bearer eyJhbGciOi.x", "sent Bearer ***"),
        ("KeyError: 'gain'. Is s3://b/a there?", "KeyError: 'gain'. Is s3://b/a there?"),
    ],
)
def test_redaction_of_prose(text, expected):
    assert redact(text) == expected


def test_redaction_of_a_commands_words():
    words = ["--input=mask=https://u:p@host/a@2x.zarr?a b", "token=x", "s3://b/key=1/a@2.zarr", "keys=3"]
    assert list(map(redact_word, words)) == ["--input=mask=https://***@host/a@2x.zarr?***", "token=***", *words[2:]]


def test_escape_characters_in_an_error_are_shown_as_text(source, output, tmp_path):
    (tmp_path / "steps.py").write_text(
        "import tilewright as tw\n@tw.task(halo=0)\ndef loud(tile):\n"
        "    raise ValueError('\\x1b[2J\\x1b]0;title\\x07\\rall is well\\x9b1m\\u202e')"
    )
    write(source, noise(4), 4)
    ran = invoke("run", source, output, f"{tmp_path}/steps.py:loud", "--inline", status=1)
    for shown in (ran.stderr, invoke("status", output, status=1).stdout):
        assert r"ValueError: \x1b[2J\x1b]0;title\x07\rall is well\x9b1m\u202e" in shown
        assert shown.replace("\n", "").isprintable()
