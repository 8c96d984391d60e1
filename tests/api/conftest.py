import json

import pytest

from opswitch.cli import main


@pytest.fixture
def command(capsys):
    """Run the command line here. Gives the exit code, the output (parsed if JSON) and stderr."""

    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out, err

    return run
