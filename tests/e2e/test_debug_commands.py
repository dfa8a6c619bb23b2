"""sonde debug and sonde stacks."""
import fcntl
import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
from pathlib import Path

import pytest

from debugging import Crowd, debuggees, expect_in_order, script, story_line  # noqa: F401
from support import IS_AARCH64, SONDE, TIMEOUT_S, Profile, run, sonde, wait_until


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_scripted_session_on_a_launched_program(request, debuggees, is_remote):
    client = request.getfixturevalue("agent").client if is_remote else [SONDE]
    done = run(*client, *script(
        "break compute", "break plugin_twice", "continue", "threads", "backtrace", "print seed", "next",
        "print local", "set local = 40", "step", "print left", "frame 2", "print kept", "finish",
        "print total", "print watched", "x &pair 8", "set ratio = 2.5", "print ratio", "print small",
        "set flag = false", "print flag", "continue", "next", "print number", "breakpoints", "modules", "continue"),
        "--", debuggees.story, debuggees.plugin, check=False)
    expect_in_order(
        done.stdout, rf"breakpoint 1: 0x\w+ compute at story.c:{story_line('first')} ",
        "breakpoint 2: plugin_twice is pending", "hit breakpoint 1 in compute", r"^\* \d+ +story +compute",
        r"#0 .* compute", rf"#1 .* worker at story.c:{story_line('in worker')} ", "^seed = 10$",
        f"^compute at story.c:{story_line('second')} ", "^local = 20$",
        f"^add at story.c:{story_line('in add')} ", "^left = 40$", "#2 worker", "^kept = -7$",
        "^total = 84$", "^watched = 22$", "01 00 00 00 02 00 00 00", "^ratio = 2.5$", "^small = 200$",
        "^flag = false$", "hit breakpoint 2 in plugin_twice", "^number = 4$",
        "breakpoint 1, hit 1 time", re.escape(str(debuggees.plugin)), "^total 84$", "exited with status 9")
    assert done.returncode == 9, done.stderr


def test_lines_watchpoints_registers_and_instructions(debuggees):
    scratch = "x11" if IS_AARCH64 else "r11"
    done = sonde(*script(
        f"b debug/story.c:{story_line('second')}", "c", "delete 1", f"until story.c:{story_line('third')}",
        "watch watched", "c", "p watched", "c", "p watched", "delete", "stepi", "nexti",
        f"set ${scratch} = 0x1234", "registers", "kill"), "--", debuggees.story, debuggees.plugin, check=False)
    expect_in_order(done.stdout, f"^compute at story.c:{story_line('third')} ", "hit watchpoint 2",
                    "watched = 11", "watched = 22", r"^0x\w+ compute", r"^0x\w+ compute",
                    f"^{scratch} +0x0000000000001234", "ended by signal 9")


def test_an_argument_is_not_read_before_it_is_stored(debuggees):
    done = sonde(*script("break plugin_twice", "continue", "print number"), "--", debuggees.story,
                 debuggees.plugin, check=False)
    assert "has not set up its frame" in done.stderr and "number =" not in done.stdout


def test_variables_of_optimized_code_are_found_in_registers(debuggees):
    done = sonde(*script("break add", "continue", "print left", "set right = 100", "print right", "frame 2",
                         "print kept", "continue"), "--", debuggees.optimized, debuggees.plugin, check=False)
    expect_in_order(done.stdout, "left = 20", "right = 100", "kept = -7", "^total 238$")


def test_names_mean_what_they_do_in_the_source(debuggees):
    done = sonde(*script(
        "break Box::grow", "break bump", "break second::peek", "break twice", "continue", "print size",
        "print inherited", "print ::size", "print made", "print level", "print second::level",
        "print plugin_setting", "set plugin_setting = 43", "continue", "print count", "print given", "continue",
        "print level", "continue", "print value", "continue", "print value", "continue"), "--", debuggees.scopes)
    expect_in_order(done.stdout, "^size = 7$", "^inherited = 8$", "^::size = -1$", "^made = 2$", "^level = 3$",
                    "^second::level = 9$", "^plugin_setting = 42$", "^count = 100$", "^given = 1$",
                    "^level = 9$", "^value = 2$", "^value = 1.5$", "^setting 43, count 41$")
    for place, name, error_text in (("main", "level", "several scopes"), ("grow", "bits", "bit-field")):
        assert error_text in sonde(*script(f"break {place}", "continue", f"print {name}"), "--",
                                  debuggees.scopes, check=False).stderr


def test_functions_are_found_without_debug_info_and_never_in_the_loader(debuggees):
    done = sonde(*script("break first::Box::grow", "break peek", "break mmap", "break main", "continue",
                         "continue", "delete 3", "continue", "continue", "break malloc", "break strlen"),
                 "--", debuggees.bare_scopes, check=False)
    expect_in_order(done.stdout, r"hit breakpoint 3 in .*\(libc", "hit breakpoint 1 in first::Box::grow",
                    "hit breakpoint 2 in second::peek", r"^breakpoint 5: .*\(libc")
    assert "ld-linux" not in done.stdout and "'strlen' is an indirect function" in done.stderr


def test_a_line_that_waits_for_a_signal_can_be_stepped_over(debuggees):
    done = sonde(*script("break main", "continue", f"until {story_line('spins', 'scopes.cc')}", "next"),
                 "--", debuggees.scopes)
    assert f"spin at scopes.cc:{story_line('has spun', 'scopes.cc')} " in done.stdout


def test_a_breakpoint_on_a_line_returns_with_its_library(debuggees):
    done = sonde(*script("break plugin_twice", "continue", "delete", "break plugin.c: 8", "continue",
                         "print doubled", "continue", "print doubled"),
                 "--", debuggees.crowd, "load", debuggees.plugin, input="g")
    expect_in_order(done.stdout, "^doubled = 0$", "^doubled = 2$")


def test_a_process_that_is_killed_at_the_prompt_is_said_to_be(agent, start):
    target = start("sleep", 1000)
    client = start(*agent.client, "debug", "-p", target.pid, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                   text=True)
    assert "attached" in client.stdout.readline()
    target.kill()
    target.wait()
    run(*agent.client, "status")  # answered after the end has been sent
    assert "ended by signal 9" in client.communicate("backtrace\n", timeout=TIMEOUT_S)[0]


def test_a_launched_program_has_the_callers_folder_environment_and_input():
    done = sonde(*script("continue"), "--", "sh", "-c", 'read line; echo "$PWD $GIVEN $line"; exit 3',
                 env={**os.environ, "GIVEN": "given"}, input="typed\n", check=False)
    assert f"{Path.cwd()} given typed" in done.stdout and done.returncode == 3


def test_a_crash_stops_first_and_is_then_delivered():
    done = sonde(*script("continue", "backtrace", "continue"), "--", "sh", "-c",
                 "ulimit -c 0; kill -SEGV $$", check=False)
    expect_in_order(done.stdout, "got signal 11", "#0 .*kill", "ended by signal 11")
    assert done.returncode == 128 + signal.SIGSEGV


@pytest.mark.parametrize("command, error_text", [
    ("frobnicate", "not a command"), ("print", "usage: print NAME"), ("print pair", "not a number or pointer"),
    ("set small = 256", "does not fit"), ("break story.c:9999", "no loaded module"),
    ("x 8", "cannot read memory at 0x8"), ("frame 50", "too large"), ("thread 1", "no thread 1"),
    ("break story.c:x", "not a line number"), ("break add if left", "no parameters or condition")])
def test_a_mistake_ends_a_script_and_is_named(debuggees, command, error_text):
    done = sonde(*script(command, "continue"), "--", debuggees.story, debuggees.plugin, check=False)
    assert done.returncode == 1 and error_text in done.stderr and "exited" not in done.stdout


def test_a_missing_program_is_named(agent):
    for client in ([SONDE], agent.client):
        done = run(*client, "debug", "--", "/no/such/program", check=False)
        assert done.returncode and "cannot run '/no/such/program'" in done.stderr


def test_a_debugged_process_can_be_profiled(start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    hits = "continue\r\n" * 50
    sonde("debug", "-p", target.pid, input=f"\ufeff Profile start 4999\r\nbreak work\n{hits}delete\n"
          "continue 300ms\nprofile stop out.folded\n")
    assert Profile("out.folded").count(";busy")
    assert target.is_free()
    target.finish()


def test_the_prompt_edits_lines_and_ctrl_c_suspends(start, debuggees):
    ours, theirs = pty.openpty()
    client = start(SONDE, "debug", "--", "sleep", 1000, stdin=theirs, stdout=theirs, stderr=theirs,
                   env={**os.environ, "TERM": "xterm"}, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    os.close(theirs)

    def await_text(pattern):
        text = b""
        while not re.search(pattern, text, re.S):
            assert select.select([ours], [], [], TIMEOUT_S / 2)[0], text
            text += os.read(ours, 4096)
        wait_until(lambda: not termios.tcgetattr(ours)[3] & termios.ICANON, "the line editor")
        return text

    pid = int(re.search(rb"process (\d+)", await_text(rb"\(sonde\) "))[1])
    os.write(ours, b"ontinue\x01c\n")  # Ctrl-A goes to the start of the line
    for _ in range(2):
        wait_until(lambda: "State:\tS" in Path(f"/proc/{pid}/status").read_text())
        os.write(ours, b"\x03")
        await_text(rb"(nanosleep|syscall_cancel).*\(sonde\) ")
        os.write(ours, b"\x10\n")  # Ctrl-P brings the last line back
    wait_until(lambda: "State:\tS" in Path(f"/proc/{pid}/status").read_text())
    os.kill(pid, signal.SIGTERM)
    await_text(rb"ended by signal 15.*\(sonde\) ")
    os.write(ours, b"quit\n")
    assert client.wait(TIMEOUT_S) == 128 + signal.SIGTERM
    os.close(ours)


def test_stacks_groups_threads_and_disturbs_no_wait(start, debuggees, ordinary):
    target = Crowd(start, debuggees, "wait", threads=5, prefix=ordinary.user)
    wait_until(lambda: target.statuses("State") == {"S"})
    text = run(*ordinary.sonde, "stacks", "-p", target.pid).stdout
    expect_in_order(text, rf"process {target.pid} \(crowd\): 5 threads", rf"^1 thread: {target.pid} ",
                    "main at crowd.c", r"^4 threads: \d+ \(a<b>&'\?\[1m\), ", "epoll_p?wait", "waiting at crowd.c")
    wait_until(lambda: target.statuses("State") == {"S"})
    [process] = json.loads(sonde("stacks", "--json", "-t", target.tids()[1]).stdout)
    assert [len(stack["threads"]) for stack in process["stacks"]] == [1, 4]
    assert "waiting" in [frame["function"] for frame in process["stacks"][1]["frames"][1:5]]
    assert not any(stack["truncated"] for stack in process["stacks"])
    target.finish()


def test_stacks_shows_a_thread_that_cannot_be_stopped(agent, start, debuggees):
    target = Crowd(start, debuggees, "block", threads=2)
    wait_until(lambda: "D" in target.statuses("State"))
    for _ in range(2):
        text = run(*agent.client, "stacks", "-p", target.pid).stdout
        expect_in_order(text, r"\[blocked in the kernel\]", "vfork")
    target.finish()


def test_stacks_finds_every_process_of_a_name(start, work):
    program = work / f"nap{os.getpid()}"
    program.symlink_to("/bin/sleep")
    pids = [start(program, 1000).pid for _ in range(2)]
    assert [found["pid"] for found in json.loads(sonde("stacks", "--json", "--name", program.name).stdout)] == pids
    assert "choose one with -p" in sonde("debug", "--name", program.name, check=False).stderr
    assert sonde("stacks", "-a", check=False).returncode == 2


@pytest.mark.parametrize("command", ["stacks", "debug", "gdb"])
@pytest.mark.parametrize("target", [("--unit", "x"), ("--cgroup", "/x"), ("-a",)], ids=lambda target: target[0])
def test_a_target_that_is_not_a_process_is_refused(command, target):
    done = run(SONDE, command, *target, check=False)
    assert done.returncode == 2 and "stops whole processes" in done.stderr


def test_a_dump_of_memory_past_its_limit_is_refused(start):
    done = sonde(*script("x $sp 16", f"x $sp {2**20 + 1}"), "-p", start("sleep", 1000).pid, check=False)
    assert done.returncode == 1 and "the most is 1048576" in done.stderr
    assert len(re.findall(r"^0x", done.stdout, re.M)) == 1
