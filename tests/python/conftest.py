from pathlib import Path

import pytest

from kvtide._cli.main import main


@pytest.fixture(scope="session")
def handbook():
    return Path(__file__).parents[2] / "examples" / "handbook.txt"


@pytest.fixture
def command(capfd):
    """Runs the kvtide command, and gives its exit status, standard output and standard error."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return (status, *capfd.readouterr())

    return run
