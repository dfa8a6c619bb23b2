"""A debugged process outlives whatever debugs it, and is left as it was."""
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

import wire
from debugging import TRAP, Crowd, Debugger, debuggees  # noqa: F401
from support import SONDE, SONDED, wait_until
from wire import pb

ROUNDS = int(os.environ.get("SONDE_KILL_ROUNDS", 4))
# What the debugger does over and over, after its first stop.
ACTIVITIES = {"breakpoint": (["break work"], "continue"), "watchpoint": (["watch last_input"], "continue"),
              "step": (["break work", "continue"], "stepi")}


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def masked_crowd(start, debuggees):
    target = Crowd(start, debuggees, "masked", threads=3)
    # A thread that is being made has every signal blocked, as has its maker.
    both = 1 << signal.SIGTRAP - 1 | 1 << signal.SIGUSR1 - 1
    wait_until(lambda: [int(mask, 16) & both for mask in target.masks()] == [0] + [1 << signal.SIGTRAP - 1] * 2)
    return target


@pytest.mark.parametrize("victim", ["agent", "client", "group"])
@pytest.mark.parametrize("activity", ACTIVITIES)
def test_sigkill_at_any_moment_leaves_the_target_whole(start, debuggees, tmp_path, activity, victim):
    target = masked_crowd(start, debuggees)
    masks = target.masks()
    setup, repeated = ACTIVITIES[activity]
    commands = tmp_path / "commands"
    commands.write_text("\n".join(setup + [repeated] * 100000))
    delays = random.Random(1)
    for _ in range(ROUNDS):
        with commands.open() as lines:
            client = start(SONDE, "debug", "-p", target.pid, stdin=lines, stdout=subprocess.PIPE)
        for _ in range(20):
            assert client.stdout.readline()
        time.sleep(delays.random() / 200)
        [agent] = children(client.pid)
        assert Path(f"/proc/{agent}/exe").resolve() == Path(SONDED).resolve()
        for pid in {"agent": [agent], "client": [client.pid], "group": [-client.pid, agent]}[victim]:
            os.kill(pid, signal.SIGKILL)
        client.stdout.read()
        client.wait()
        wait_until(target.is_free, "the detach")
        assert target.masks() == masks
    # A trap, a watchpoint or a step flag that was left would kill it as it runs on.
    target.finish()


def test_the_signal_that_a_thread_was_stopped_for_outlives_the_agent(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid, stop_signals=1 << signal.SIGUSR1 - 1)
    os.kill(target.pid, signal.SIGUSR1)
    debugger.event("STOPPED")
    agent.process.kill()
    agent.process.wait()
    wait_until(target.is_free, "the detach")
    assert target.finish() == 1


def test_the_watchdog_takes_out_what_a_killed_tracer_leaves(agent, start, debuggees):
    target = Crowd(start, debuggees, "count")
    debugger = Debugger(agent, target.pid)
    work = debugger.function("work").function.address
    debugger.ask("ADD_BREAKPOINT", function="work")
    debugger.ask("ADD_BREAKPOINT", kind=pb.DEBUG_WATCH_WRITE, size=8, address=debugger.variable("last_input"))
    wait_until(lambda: target.code_at(work) == TRAP)
    [tracer] = map(int, target.statuses("TracerPid"))
    [watchdog] = children(tracer)
    os.kill(tracer, signal.SIGKILL)
    assert debugger.drain(debugger.stream)[1].status != 0
    wait_until(lambda: not Path(f"/proc/{watchdog}/fd/0").exists(), "the watchdog's end")
    assert target.code_at(work) != TRAP
    target.go()
    target.finish()


def test_a_tracer_that_is_held_up_holds_neither_other_sessions_nor_the_shutdown(agent, start, debuggees):
    held, other = Crowd(start, debuggees, "count"), Crowd(start, debuggees, "count")
    debugger = Debugger(agent, held.pid, suspend=True)
    [tracer] = map(int, held.statuses("TracerPid"))
    os.kill(tracer, signal.SIGSTOP)
    try:
        debugger.request(*debugger.message("RESUME", {}))
        assert Debugger(agent, other.pid, suspend=True).threads(with_stacks=True)[0].frames
        contexts = wire.Session(agent.address).call("debug", pb.DEBUG_LIST_CONTEXTS, b"", pb.DebugContexts)
        assert held.pid in [context.pid for context in contexts.contexts]
        agent.process.terminate()
        assert agent.process.wait(60) == 0
    finally:
        os.kill(tracer, signal.SIGCONT)
    wait_until(held.is_free, "the detach")
    held.finish()
