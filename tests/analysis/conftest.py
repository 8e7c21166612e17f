import pytest
from typer.testing import CliRunner

from tilewright._cli import app


@pytest.fixture
def command():
    """The command line in this process, which has already imported what a new one would take seconds to."""

    def command(*words, status=0):
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return command
