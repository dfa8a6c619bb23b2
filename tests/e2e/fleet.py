"""What the tests of `sonde serve` and `sonde push` share."""
import re
from pathlib import Path

import pytest
from support import TIMEOUT_S, run, wait_for_cpu, wait_until

SECRET = "s3cret+of/the=test"
# As a Windows editor saves it.
SECRET_FILE = f"\ufeff{SECRET} \r\n".encode()
CHAIN = "main;outer;inner"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def busy(start, chain):
    return start(chain).pid


def make_certificate(name="tls"):
    run("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
        "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1",
        "-keyout", f"{name}.key", "-out", f"{name}.crt")


def start_recorder(agent, pid, *options):
    """Returns once the recorder has seen the process run."""
    run(*agent.client, "recorder", "start", "-F", "199", *options, "-p", pid)
    wait_for_cpu(pid, 0.1)


class Daemon:
    """A command that runs until it is told to stop."""

    def __init__(self, start, name, *argv, **options):
        self.log = Path(f"{name}.log")
        with self.log.open("w") as log:
            self.process = start(*argv, stderr=log, **options)

    def wait_for_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log.read_text()) or self.process.poll() is not None,
                   pattern)
        found = re.search(pattern, self.log.read_text())
        assert found, self.log.read_text()
        return found

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT_S) == 0, self.log.read_text()
        assert SECRET not in self.log.read_text()
        return self.log.read_text()
