"""Helpers for the tests of the recorder and the budgets."""
import json
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest

from support import Agent, Profile, build, run, wait_until

FIRST = "^[^;]+;_start;.*;main;first"
SECOND = "^[^;]+;_start;.*;main;second"


@pytest.fixture(scope="session")
def phases(programs):
    return build("programs/phases.c", programs / "phases")


class Phases:
    """The fixture `phases`, running."""

    def __init__(self, start, *argv):
        self.process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.pid = self.process.pid
        self.do("first", 0)

    def begin(self, phase, ms):
        self.process.stdin.write(f"{phase} {ms}\n")

    def do(self, phase, ms):
        """Returns the options for a dump of just this phase."""
        began = time.time()
        self.begin(phase, ms)
        assert self.process.stdout.readline() == "done\n"
        return "--from", began, "--to", time.time()

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


class Recorder(Agent):
    """An agent, and `sonde recorder` on it."""

    def ask(self, *argv, **options):
        return run(*self.client, "recorder", *argv, **options)

    def refusal(self, *argv, status=1):
        done = self.ask(*argv, check=False)
        assert done.returncode == status, done.stderr
        return done.stderr

    def all(self):
        return {found["id"]: found for found in json.loads(self.ask("list", "--json").stdout)}

    def info(self, id="default"):
        return self.all()[id]

    def wait_for(self, state, id="default"):
        wait_until(lambda: self.info(id)["state"] == state, f"the recorder to be {state}")

    def dump(self, *argv):
        done = self.ask("dump", "-o", "dump.folded", "--stats", "dump.json", *argv)
        return Profile("dump.folded", "dump.json", done.stderr)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def store_pid(self):
        [store] = [pid for pid, name in self.children().items() if name == "sonde-store"]
        return store


def segments(state="state", id="default"):
    return sorted(Path(state, "recorders", id).glob("*.seg"))


def wait_until_stored(moment, state="state"):
    """Until a segment's blocks, read as docs/operations.md describes them, reach this Unix time."""
    wait_until(lambda: any(tag >= float(moment) * 1e9 for path in segments(state)[-2:] for tag, _ in blocks(path)),
               "the history to reach the disk")


def blocks(path):
    try:
        data = Path(path).read_bytes()
    except FileNotFoundError:  # renamed, as it has ended
        return
    at = 16
    assert not data or data[:12] == b"SONDEREC\1\0\0\0"
    while at + 16 <= len(data):
        checksum, size, tag = struct.unpack_from("<IIQ", data, at)
        if zlib.crc32(data[at + 4:at + 16 + size]) != checksum:
            return
        yield tag, data[at + 16:at + 16 + size]
        at += 16 + size
