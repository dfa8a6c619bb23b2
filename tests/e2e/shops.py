"""What the tests of Python, Java, JavaScript, Ruby and PHP share."""
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support import FIXTURES, run

SHOP = FIXTURES / "runtimes"
INSTALLED = Path(os.environ.get("SONDE_RUNTIMES", "/nonexistent"))
slow = pytest.mark.slow


def versions(program):
    """Debian's own, and then the others."""
    others = sorted(INSTALLED.glob(f"{program.rstrip('3')}-*/bin/{program}"))
    return [pytest.param(f"/usr/bin/{program}", id="debian"),
            *(pytest.param(path, id=path.parts[-3], marks=slow) for path in others)]


def start_shop(start, *argv, **options):
    process = start(*argv, stdout=subprocess.PIPE, **options)
    if not process.stdout.readline().endswith(b"ready\n"):
        pytest.fail(f"{argv} did not start")
    return process.pid


@pytest.fixture(scope="session")
def classes(programs):
    folder = programs / "classes"
    run("javac", "-J-XX:TieredStopAtLevel=1", "--release", "8", "-nowarn", "-d", folder, SHOP / "Shop.java")
    return folder


def on_threads(profile, pattern):
    """Leaves out the compilers and the collector."""
    profile.stacks = Counter({stack: n for stack, n in profile.stacks.items() if re.match(pattern, stack)})
    profile.total = sum(profile.stacks.values())
    return profile
