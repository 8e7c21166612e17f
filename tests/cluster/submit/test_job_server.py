"""The job server's client, where tests/cluster/submit/test_submit.py cannot make a real server show it."""

import io
from urllib.error import HTTPError

import pytest

from tilewright.cluster.submit.job_server import JobServer


@pytest.mark.parametrize("before", [0, 290])
def test_no_part_of_the_token_shows_in_a_shortened_answer(before, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", token := "hunter2" * 4)
    answer = io.BytesIO(f"Traceback\n{'x' * before}{token} is odd\n".encode())
    said = str(JobServer("http://127.0.0.1:1")._explain(HTTPError("", 500, "Error", {}, answer)))
    assert "answered 500" in said
    assert "hunter2" not in said and "Traceback" not in said
