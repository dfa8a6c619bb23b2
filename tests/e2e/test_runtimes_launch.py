"""The first milliseconds of a program that sonde starts, before its frames can be read."""
import os
import re
from pathlib import Path

from support import needs_root, record, run, wait_until

pytestmark = needs_root


def test_the_agent_is_ready_for_an_interpreter_before_it_runs(agent):
    """The commands are shells, which list what the agent has loaded."""
    os.symlink("/bin/sh", "python3")
    Path("job").write_text(f'#!{Path.cwd()}/python3\neval "$2"\n')
    Path("job").chmod(0o755)
    listing = f"readlink /proc/{agent.pid}/fd/*; true"

    def maps_during(command):
        wait_until(lambda: "bpf-map" not in run("sh", "-c", listing).stdout)
        return run(*agent.client, "record", "-q", "-o", "out.folded", "--", command, "-c", listing).stdout.count("bpf-map")

    assert maps_during("./job") == maps_during("./python3") > maps_during("/bin/sh") > 0


def test_stacks_from_before_the_frames_can_be_read_are_counted(agent):
    """The agent learns of this one only when it has ended."""
    script = f"kill -STOP {agent.pid}; /usr/bin/python3 -S -c 'for _ in range(10**6): pass'; kill -CONT {agent.pid}"
    profile = record("-F", 999, "--", "sh", "-c", script, program=agent.client)
    counted = re.search(r"(\d+) stacks? without runtime frames", profile.stderr)
    assert counted and 0 < profile.count("_PyEval_EvalFrameDefault") <= int(counted[1]), profile.stderr
