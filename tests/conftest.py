import os
from unittest import mock

# XLA logs a warning for each full rematerialisation, and many tests cause one on purpose.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest

from shardsim.cli import main
from shardsim.rules import registry
from shardsim.rules.named import NAMED_OPS


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives (exit status, stdout, stderr)."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def registries_restored():
    """For tests that register ops or rules."""
    with mock.patch.dict(NAMED_OPS), mock.patch.dict(registry._USERS):
        yield
