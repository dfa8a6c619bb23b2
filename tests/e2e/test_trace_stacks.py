"""`sonde trace --stacks`."""
import json
import subprocess
from pathlib import Path

import pytest

from support import build, needs_root, sonde, wait_until

pytestmark = needs_root
SEEK = "syscalls:sys_enter_lseek"


@pytest.fixture(scope="session")
def seeks(programs):
    return build("waits/seeks.c", programs / "seeks")


def events():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def traced(seeks, *argv):
    """While another task is preempted within the tracepoint's program, the kernel skips it on that CPU."""
    def whole():
        done = sonde("trace", "--stacks", "-e", SEEK, "-o", "out.jsonl", "--stats", "stats", *argv, "--", seeks)
        missing = sum(not event["stack"] for event in events())
        assert json.loads(Path("stats").read_text())["without_stack"] == missing
        return not missing and done
    return wait_until(whole)


def test_each_event_has_its_own_whole_stack_in_every_format(seeks):
    done = traced(seeks, "-o", "out.json", "-o", "-")
    assert len(events()) == 200
    for event in events():
        stack = event["stack"]
        called = ["shallow"] if event["fields"]["offset"] == 1 else ["deep"] * 100
        assert stack[0] == "_start" and stack[stack.index("main") + 1:-1] == called and "lseek" in stack[-1]
    assert done.stdout.count("\n => shallow\n => main\n") == 100
    entries = json.loads(Path("out.json").read_text())["traceEvents"]
    assert [entry["args"]["user_stack"] for entry in entries if entry["name"] == SEEK] == [
        event["stack"] for event in events()]


def test_an_event_does_not_get_the_stack_of_one_that_was_filtered_out(seeks):
    traced(seeks, "--filter", "offset == 1")
    assert [event["stack"][-2] for event in events()] == ["shallow"] * 100


def test_a_running_script_has_its_functions_in_a_schedulers_event(start):
    script = start("/usr/bin/python3", "-c", "import time\ndef nap(): time.sleep(0.01)\nprint(flush=True)\nwhile True: nap()",
                   stdout=subprocess.PIPE)
    script.stdout.readline()

    def naps():
        sonde("trace", "--stacks", "-e", "sched_switch", "--filter", "prev_state == 1", "-o", "out.jsonl",
              "--duration", 0.1, "-p", script.pid)
        return [event for event in events() if event["pid"] == script.pid and event["stack"]]
    assert all("nap (<string>)" in event["stack"] for event in wait_until(naps))
    assert not any(event["stack"] for event in events() if event["pid"] != script.pid)


def test_what_cannot_hold_stacks_is_refused(seeks):
    done = sonde("trace", "--stacks", "-e", SEEK, "-o", "out.dat", "--", seeks, check=False)
    assert done.returncode == 1 and "holds no stacks" in done.stderr
    done = sonde("trace", "--stacks", "-e", "*", "--", seeks, check=False)
    assert done.returncode == 1 and "at most 128 kinds" in done.stderr
