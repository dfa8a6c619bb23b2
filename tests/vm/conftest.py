import os

import pytest

from machine import Machine


@pytest.fixture(scope="session")
def guest():
    """A running machine, for the tests in which this machine's client talks to another's agent."""
    with Machine(os.environ.get("SONDE_VM", "arm64")) as machine:
        yield machine
