import secrets

import pytest


@pytest.fixture(autouse=True)
def token(monkeypatch, tmp_path):
    """The copies keep to loopback, and know of no scheduler."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_HEAD_IP", "127.0.0.1")
    monkeypatch.setenv("RAY_AUTH_TOKEN", token := secrets.token_hex(16))
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "TILEWRIGHT_BATCH", "SLURM_ARRAY_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return token
