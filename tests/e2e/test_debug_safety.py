"""The debugger never harms its target."""
import contextlib
import os
import random
import select
import signal
import subprocess
from pathlib import Path

import pytest

import wire
from debugging import TRAP, Crowd, Debugger, debuggees  # noqa: F401
from support import IS_AARCH64, SLOWNESS, SONDE, TIMEOUT_S, Recording, run, sonde, wait_for_cpu, wait_until
from wire import pb


def attach_refusal(agent, pid):
    return wire.Session(agent.address).refusal("debug", pb.DEBUG_ATTACH, pb.DebugAttach(pid=pid))[1]


def test_detach_while_many_threads_hit_one_breakpoint(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    for round in range(30):
        debugger = Debugger(agent, target.pid)
        debugger.ask("ADD_BREAKPOINT", function="work", thread_only=round % 2)
        debugger.event("STOPPED")
        debugger.request(*debugger.message("RESUME", {}))
        debugger.ask("DETACH")
        assert target.is_free()
        debugger.close()
    target.finish()


def test_detach_in_the_middle_of_a_step_leaves_no_trap_queued(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    wait_until(lambda: target.statuses("State") == {"S"})
    debugger = Debugger(agent, target.pid, suspend=True)
    debugger.ask("STEP", tid=target.pid)
    # Breaking into the system call ends the step, and our stop is reported ahead of its trap.
    wait_until(lambda: target.statuses("State") == {"S"})
    debugger.ask("DETACH")
    target.finish()


def test_a_killed_client_leaves_no_breakpoint(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    client = start(*agent.client, "debug", "-p", target.pid, "-ex", "break work", "-ex", "watch last_input",
                   "-ex", "continue", stdout=subprocess.PIPE, text=True)
    client.stdout.readline()
    address = int(client.stdout.readline().split()[2], 16)
    wait_until(lambda: target.code_at(address) == TRAP, "the breakpoint")
    client.kill()
    wait_until(target.is_free, "the detach")
    assert target.code_at(address) != TRAP
    target.go()
    target.finish()


def test_children_do_not_die_of_inherited_breakpoints(agent, start, debuggees):
    target = Crowd(start, debuggees, "fork")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work")
    debugger.ask("ADD_BREAKPOINT", module="libc", function="execve")  # posix_spawn's child gets there
    assert [list(stop.breakpoints) for stop in debugger.count_stops(target)] == [[1]] * 20
    target.finish()


def test_attach_races_exec_without_leaving_a_trap(agent, start, debuggees):
    target = Crowd(start, debuggees, "exec")
    for _ in range(100):
        debugger = Debugger(agent, target.pid)
        debugger.ask("DETACH")
        debugger.event("CONTEXT_UNREGISTERED")
        assert not debugger.all_seen("SIGNAL_RECEIVED")
        debugger.close()
        wait_until(lambda: "TracerPid:\t0\n" in Path(f"/proc/{target.pid}/status").read_text(), "the detach")
    target.finish()


def test_a_detach_lets_go_of_a_thread_that_changes_its_id_in_an_exec(agent, start, debuggees):
    target = Crowd(start, debuggees, "slow-exec")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", module="libc", function="execve")
    target.go()
    tid = debugger.event("STOPPED").invocation.tid
    debugger.ask("REMOVE_BREAKPOINT", id=1)
    began_ns = Path(f"/proc/{tid}/schedstat").read_text().split()[0]
    debugger.ask("RESUME", tids=[tid])
    with contextlib.suppress(OSError):  # the id is gone
        wait_until(lambda: Path(f"/proc/{tid}/schedstat").read_text().split()[0] != began_ns, "the exec")
    debugger.ask("DETACH")
    target.finish()


@pytest.mark.parametrize("mode", ["churn", "headless"])
def test_threads_may_come_and_go(agent, start, debuggees, mode):
    target = Crowd(start, debuggees, mode, threads=3)
    for _ in range(20):
        debugger = Debugger(agent, target.pid, suspend=True)
        debugger.ask("ADD_BREAKPOINT", function="work")
        for _ in range(3):
            assert debugger.names_in(debugger.run_to_stop().invocation)[0] == "work"
        debugger.close()
    target.finish()


def test_no_signal_is_lost(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    sent = 0
    for round in range(20):
        debugger = Debugger(agent, target.pid, stop_signals=(round % 2) << signal.SIGRTMIN - 1)
        debugger.ask("ADD_BREAKPOINT", function="work")
        for _ in range(5):
            debugger.event("STOPPED")
            for tid in target.tids():
                debugger.ask("SEND_SIGNAL", tid=tid, signal=signal.SIGRTMIN)
                sent += 1
            debugger.ask("RESUME")
        debugger.close()
    wait_until(lambda: target.is_free() and target.statuses("SigPnd") == {"0" * 16}, "the deliveries")
    assert target.finish() == sent


def test_a_wait_ends_for_a_handler_and_for_no_stop(agent, start, debuggees):
    target = Crowd(start, debuggees, "wake", threads=2)
    tid = target.tids()[1]
    for release in ("RESUME", "DETACH"):
        for number in (0, signal.SIGWINCH, signal.SIGUSR1):
            wait_until(lambda: target.statuses("State") == {"S"})
            debugger = Debugger(agent, target.pid, suspend=True)
            debugger.ask("SEND_SIGNAL", tid=tid, signal=number)
            debugger.ask(release)
            if number == signal.SIGUSR1:
                assert select.select([target.process.stdout], [], [], TIMEOUT_S / 2)[0]
                assert target.process.stdout.readline() == b"woken\n"
            wait_until(lambda: target.statuses("State") == {"S"})
            debugger.close()
            wait_until(target.is_free)
    assert target.finish() == 2


def test_no_hit_is_missed_or_doubled_while_threads_step_over_a_breakpoint(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work", thread_only=True)
    target.go()
    hits, at = {}, 0 if IS_AARCH64 else 112  # where the kernel keeps the first argument
    for _ in range(400):
        stop = debugger.event("STOPPED")
        tid, argument = stop.invocation.tid, int.from_bytes(stop.registers[at:at + 8], "little")
        hits.setdefault(tid, []).append(argument)
        # A handler that ran before the step would come back to the same breakpoint.
        debugger.ask("SEND_SIGNAL", tid=tid, signal=signal.SIGRTMIN)
        debugger.ask("RESUME", tids=[tid])
    assert list(hits.values()) == [list(range(100))] * 4
    assert target.finish() == 400


def test_a_process_that_was_stopped_stays_stopped(agent, start, debuggees):
    target = Crowd(start, debuggees, "busy", threads=5)
    os.kill(target.pid, signal.SIGSTOP)
    wait_until(lambda: target.statuses("State") == {"T"})
    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work")
    debugger.ask("SUSPEND")
    debugger.ask("RESUME")
    assert all(thread.is_job_stopped for thread in debugger.threads())
    assert [found.hits for found in debugger.listing("LIST_BREAKPOINTS", pb.DebugBreakpoint)] == [0]
    debugger.ask("DETACH")
    wait_until(lambda: target.statuses("State") == {"T"}, "the threads to be stopped as before")

    debugger = Debugger(agent, target.pid)
    debugger.ask("ADD_BREAKPOINT", function="work")
    os.kill(target.pid, signal.SIGCONT)
    debugger.event("STOPPED")
    debugger.close()
    target.finish()


def test_the_agent_refuses_itself_and_its_transport_and_shares_with_the_interrupter(agent, start, debuggees):
    assert "the agent itself" in attach_refusal(agent, agent.pid)
    assert "no process 0" in attach_refusal(agent, 0)
    target = Crowd(start, debuggees, "busy", threads=5)
    recording = Recording(start, "--mode", "interrupt", "-p", target.pid, program=agent.client)
    assert "carries a connection" in attach_refusal(agent, recording.process.pid)
    # The interrupter holds a thread only for a moment, so the two take turns.
    for _ in range(20):
        debugger = Debugger(agent, target.pid)
        debugger.ask("ADD_BREAKPOINT", function="work")
        debugger.event("STOPPED")
        debugger.ask("DETACH")
        debugger.close()
    wait_for_cpu(target.pid, 0.1 * SLOWNESS)
    recording.stop().expect(";busy", 1)

    wait_until(target.is_free)
    debugger = Debugger(agent, target.pid)
    [tracer] = target.statuses("TracerPid")
    assert f"already traced by process {tracer}" in sonde("debug", "-p", target.pid, check=False).stderr
    assert "the agent itself" in attach_refusal(agent, int(tracer))
    debugger.close()
    target.finish()

    own = run("sh", "-c", 'exec "$0" debug --batch -p $$', SONDE, check=False)
    assert own.returncode == 1 and "carries a connection" in own.stderr


def test_rounds_of_attach_break_and_disconnect_harm_neither_the_target_nor_a_capture(
        agent, start, debuggees, chain):
    target = Crowd(start, debuggees, "busy", threads=5)
    bystander = start(chain, 10**7)
    recording = Recording(start, "-F", 99 // SLOWNESS, "-p", f"{bystander.pid},{target.pid}", program=agent.client)
    choices = random.Random(1)
    for _ in range(int(os.environ.get("SONDE_DEBUG_ROUNDS", 100))):
        debugger = Debugger(agent, target.pid)
        debugger.request(*debugger.message("ADD_BREAKPOINT", {"function": "work"}))
        if choices.random() < 0.8:
            tid = debugger.event("STOPPED").invocation.tid
            last = choices.choice([("RESUME", {}), ("STEP", {"tid": tid}), ("SUSPEND", {})])
            debugger.request(*debugger.message(*last))
        debugger.close()
    wait_until(target.is_free, "the last detach")
    wait_for_cpu(target.pid, 0.05)
    profile = recording.stop()
    assert not profile.stats["lost_by_reason"] and profile.count("main;outer;inner")
    assert agent.task_count() == 1
    target.finish()
