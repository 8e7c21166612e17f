"""Runs a command in this process, which saves the second that a new one takes to start."""

import json

from typer.testing import CliRunner

from tilewright._cli.app import app


def invoke(*words, status=0, charset="utf-8"):
    done = CliRunner(charset=charset).invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def invoke_json(*words, status=0):
    return json.loads(invoke(*words, "--json", status=status).stdout)
