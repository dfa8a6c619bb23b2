"""This machine's client and gdb, on a program that runs in the other machine."""
import json
import subprocess

import pytest

from debugging import Debuggees, answers, expect_in_order, script, story_line
from support import SONDE, TIMEOUT_S, sonde, wait_until


@pytest.fixture(scope="module")
def debuggees(guest, tmp_path_factory):
    """On AArch64 they sign their return addresses."""
    flags = "-mbranch-protection=standard" if guest.cpu == "aarch64" else ""
    built = Debuggees(tmp_path_factory.mktemp("debuggees"), guest.compiler + "gcc", flags)
    for program in (built.story, built.plugin, built.crowd):
        guest.copy(program)
    return built


@pytest.fixture
def host(guest):
    return "-H", guest.address("--allow", "debug,execute")


def test_a_scripted_session(guest, host, debuggees):
    result = "x0" if guest.cpu == "aarch64" else "rax"
    done = sonde(*host, *script(
        "break compute", "break plugin_twice", "continue", "print seed", "next", "set local = 40", "step",
        "backtrace", "print left", "frame 2", "print kept", "frame 0", "finish", f"print ${result}", "registers",
        "watch watched", "continue", "print watched", "delete 3", "continue", "next", "print number", "continue"),
        "--", debuggees.story, debuggees.plugin, check=False)
    expect_in_order(
        done.stdout, "hit breakpoint 1 in compute", "^seed = 10$", f"^add at story.c:{story_line('in add')} ",
        "#0 .* add", "#1 .* compute", "#2 .* worker", "#3 .* start_thread", "^left = 40$", "^kept = -7$",
        f"{result} = 0x2b$", f"^{result} +0x0+2b 43$", "hit watchpoint 3", "^watched = 11$",
        "hit breakpoint 2 in plugin_twice", "^number = 4$", "^total 84$", "exited with status 9")
    assert done.returncode == 9 and "truncated" not in done.stdout, done.stderr


def test_stacks_are_whole_and_no_wait_is_disturbed(guest, host, debuggees, start):
    target = start(*guest.command("sh", "-c", 'echo $$; exec "$0" wait', debuggees.crowd),
                   stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    pid = int(target.stdout.readline())
    assert target.stdout.readline() == "ready\n"
    wait_until(lambda: guest.run("ps", "-L", "-o", "state=", pid).stdout.split() == ["S"] * 5)
    [process] = json.loads(sonde(*host, "stacks", "--json", "-p", pid).stdout)
    main, workers = process["stacks"]
    assert not main["truncated"] and not workers["truncated"] and len(workers["threads"]) == 4
    assert {"waiting", "start_thread"} <= {frame["function"] for frame in workers["frames"]}
    assert target.communicate(timeout=TIMEOUT_S)[0] == "ok 0\n"


def test_gdb_reads_the_files_through_the_agent_and_debugs(host, debuggees):
    lines, errors = answers(
        [SONDE, *host, "gdb", "--", debuggees.story, debuggees.plugin], "break add", "continue", "backtrace 3",
        "finish", "print scale(1.5, 3)", "watch watched", "continue", "continue", "delete", "continue", "continue",
        gdb="gdb-multiarch")
    expect_in_order("\n".join(lines) + errors, r"^#0 .*add \(left=20, right=3\)", r"^#1 .* compute \(seed=10\)",
                    r"^#2 .* worker \(", r"returned is \$1 = 23$", r"^\$2 = 4.5$", "New value = 11",
                    "New value = 22", "SIGUSR1", "exited with code 011")
