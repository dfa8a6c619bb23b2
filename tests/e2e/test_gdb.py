"""Stock gdb and lldb through `sonde gdb`, with gdbserver as the reference."""
import re
import signal
import subprocess
from pathlib import Path

import pytest

from debugging import Crowd, answers, debuggees, expect_in_order, gdb_command, story_line  # noqa: F401
from support import IS_AARCH64, SONDE, TIMEOUT_S, run, wait_until

LOCAL_FILES = ["set sysroot /"]
if IS_AARCH64:
    REGISTER_COMMANDS = ["set $v3.s.f[1] = 2.5", "set $d9 = 1.5", "set $fpcr = 0x400000", "stepi", "print $v3.s.f[1]",
                         "print $d9", "print/x $fpcr", "print/x $fpsr", "print $pauth_cmask", "print $tpidr"]
else:
    REGISTER_COMMANDS = ["set $xmm3.v4_float[1] = 2.5", "set $st0 = 1.5", "stepi", "print $xmm3.v4_float[1]",
                         "print $st0", "print/x $ftag", "print $mxcsr", "print $cs"]


def test_gdb_gives_the_same_answers_as_through_gdbserver(debuggees):
    commands = [
        "break compute", "break plugin_twice", "continue", "backtrace 2", "next", "print local", "step",
        "finish", "next", "set var local = 100", "watch watched", "continue", "continue", "delete 3",
        "print add(20, 22)", "print scale(1.5, 3)", "print pair", *REGISTER_COMMANDS,
        "awatch total", "continue", "delete 4", "continue", "print $_siginfo.si_signo",
        "continue", "backtrace", "print total", "finish", "continue", "print $_exitcode"]
    program = debuggees.story, debuggees.plugin
    theirs, _ = answers(["gdbserver", "-", *program], *commands, setup=LOCAL_FILES)
    ours, errors = answers([SONDE, "gdb", "--", *program], *commands, setup=LOCAL_FILES)
    assert ours == theirs, errors
    for answer in ("$1 = 20", "New value = 22", "= 42", "= 4.5", "SIGUSR1", "plugin_twice (number=4)",
                   "exited with code 011"):
        assert any(answer in line for line in ours), answer
    assert "total 198" in errors


def test_a_gdb_that_reads_no_xml_has_the_same_registers_and_threads(debuggees):
    commands = ["break compute", "continue", "backtrace 2", "print add(20, 22)", "print scale(1.5, 3)",
                *(command for command in REGISTER_COMMANDS if not re.search("pauth|tpidr", command)),
                "print $_inferior_thread_count", "thread 1", "print $_thread"]
    stub = [SONDE, "gdb", "--", debuggees.story, debuggees.plugin]
    unread = [f"set remote {name}-packet off" for name in ("target-features", "threads", "library-info-svr4")]
    with_xml, _ = answers(stub, *commands, setup=LOCAL_FILES)
    without, errors = answers(stub, *commands, "info threads", setup=LOCAL_FILES + unread)
    values = [[line for line in lines if line.startswith(("$", "#"))] for lines in (with_xml, without)]
    assert values[0] == values[1] and len(values[0]) > 10, errors
    assert sum("(story)" in line for line in without) == 2


def test_lldb_debugs_through_a_socket_that_only_its_user_can_reach(start, debuggees, work):
    path = work / "lldb.sock"
    assert "takes unix:PATH" in run(SONDE, "gdb", "--listen", "tcp:127.0.0.1:1", "--", "true", check=False).stderr
    bridge = start(SONDE, "gdb", "--listen", f"unix:{path}", "--", debuggees.story, debuggees.plugin,
                   stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    assert "waiting" in bridge.stderr.readline() and path.stat().st_mode & 0o777 == 0o600
    commands = [f"process connect -p gdb-remote unix-connect://{path}", "b compute", "continue", "bt", "next",
                "p local", "step", "finish", "watchpoint set variable watched", "continue", "watchpoint delete 1",
                "p add(20, 22)", "thread list", "process handle SIGUSR1 -s false", "b plugin_twice", "continue",
                "continue"]
    done = run("lldb-19", "-b", "-x", *(word for command in commands for word in ("-o", command)), debuggees.story,
               stdin=subprocess.DEVNULL, check=False)
    expect_in_order(done.stdout, r"stop reason = breakpoint 1\.1", r"frame #1: .*`worker", r"\(int\) 20", "`add",
                    r"Return value: .* = 23", "new value: 11", r"\(int\) 42", "thread #1: .*name = 'story'",
                    r"plugin_twice\(number=4\)", "exited with status = 9")
    assert bridge.wait(TIMEOUT_S) == 0 and not path.exists()


def test_gdb_reads_thread_local_variables_and_steps_over_a_wait_for_a_signal(debuggees):
    lines, errors = answers(
        [SONDE, "gdb", "--", debuggees.scopes], "break grow", "continue", "print mine", "print (int) errno",
        "thread 1", "print mine", f"break {story_line('spins', 'scopes.cc')}", "continue", "delete", "next",
        setup=LOCAL_FILES)
    assert [line for line in lines if line.startswith("$")] == ["$1 = 6", "$2 = 77", "$3 = 5"], errors
    assert lines[-1].endswith("// has spun")


@pytest.mark.parametrize("name, handled", [("INT", 0), ("USR1", 1)])
def test_a_detach_delivers_only_the_signals_that_gdb_passes(start, debuggees, name, handled):
    target = Crowd(start, debuggees, "count")
    lines, errors = answers([SONDE, "gdb", "-p", target.pid], f"shell kill -{name} {target.pid}", "continue",
                            "detach", setup=LOCAL_FILES)
    assert any(f"received signal SIG{name}" in line for line in lines), errors
    assert target.finish() == handled


def test_gdb_has_every_register_that_gdbserver_has(debuggees):
    def names(stub):
        lines, _ = answers([*stub, debuggees.story], "info all-registers", setup=LOCAL_FILES)
        assert not any("unavailable" in line for line in lines)
        return {line.split()[0] for line in lines if not line.startswith(("bnd", "tpidr2"))}  # of MPX and SME

    assert names([SONDE, "gdb", "--"]) == names(["gdbserver", "-"])


def test_gdb_attaches_through_an_agent_reads_its_files_and_detaches(agent, start, debuggees):
    target = Crowd(start, debuggees, "wait", threads=5)
    wait_until(lambda: target.statuses("State") == {"S"})
    lines, errors = answers([*agent.client, "gdb", "-p", target.pid], "info threads", "thread 2", "backtrace",
                            "info sharedlibrary", "gcore core", "detach")
    text = "\n".join(lines)
    assert text.count('"a<b>&\'?[1m"') == 4, text + errors
    assert re.search(r"#[1-4] .* waiting \(", text) and re.search(r"Yes .*target:\S*/libc.so.6", text)
    assert "warning: Could not" not in errors and "gcore does not work" in errors
    assert target.is_free()
    target.finish()


def test_gdb_counts_every_hit_of_many_threads(start, debuggees):
    target = Crowd(start, debuggees, "count")
    gdb = start(*gdb_command([SONDE, "gdb", "-p", target.pid], "break work", "ignore 1 1000", "continue",
                             "info breakpoints", setup=LOCAL_FILES), stdout=subprocess.PIPE, text=True)
    while "===" not in (line := gdb.stdout.readline()):
        assert line
    target.go()
    target.finish()
    assert "already hit 400 times" in gdb.stdout.read()


def test_ctrl_c_in_gdb_stops_the_target_and_quitting_frees_it(start, debuggees):
    target = Crowd(start, debuggees, "wait", threads=5)
    with Path("out").open("w") as out:
        gdb = start(*gdb_command([SONDE, "gdb", "-p", target.pid], "continue", "backtrace",
                                 setup=LOCAL_FILES), stdout=out)
    wait_until(lambda: "===" in Path("out").read_text() and target.statuses("State") == {"S"})
    gdb.send_signal(signal.SIGINT)
    gdb.wait(TIMEOUT_S)
    assert re.search(r"received signal SIGINT.* main \(", Path("out").read_text(), re.S)
    wait_until(target.is_free)
    target.finish()


def test_gdb_follows_an_exec_and_sees_a_fatal_signal(debuggees):
    lines, errors = answers([SONDE, "gdb", "--", "env", debuggees.story, debuggees.plugin], "break compute",
                            "continue", "signal SIGTERM", setup=LOCAL_FILES)
    text = "\n".join(lines)
    assert f"is executing new program: {debuggees.story}" in text, text + errors
    assert "compute (seed=10)" in text and "terminated with signal SIGTERM" in text


def test_bad_packets_get_errors_and_an_endless_one_is_refused(start, debuggees):
    target = Crowd(start, debuggees, "busy")
    bodies = ["m", "m0,8", "pffff", "P0=00", "M10,2:00", "Z0,0,1", "Z1,0,1", "vCont;q", "Hgp1.1", "qUnknown"]
    packets = "".join(f"${body}#{sum(body.encode()) % 256:02x}" for body in bodies)
    done = run(SONDE, "gdb", "-p", target.pid, input=f"$g#00{packets}$?#3f")
    assert done.stdout.startswith("-+")
    assert "".join(reply[:1] or "." for reply in re.findall(r"\$(.*?)#", done.stdout)) == "EEEEEE.EE.T"
    done = run(SONDE, "gdb", "-p", target.pid, input="$" + "m" * 40000, check=False)
    assert done.returncode == 1 and "more than 32768 bytes" in done.stderr
    target.finish()


def test_a_packet_that_gdb_repeats_while_the_bridge_starts_is_answered_once(start):
    done = run(SONDE, "gdb", "-p", start("sleep", 1000).pid, input="+" + "$qSupported#37" * 3 + "--")
    assert re.fullmatch(r"\+\$PacketSize[^$]*", done.stdout)
