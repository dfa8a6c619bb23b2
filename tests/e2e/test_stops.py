"""Looking at a program, or stopping it, does not change what its system calls do."""
import ctypes
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from debugging import Debugger, script
from support import IS_AARCH64, SLOWNESS, SONDE, TIMEOUT_S, Recording, build, needs_root, record, run, sonde, wait_for_cpu, wait_until

TIMEOUT_MS, LOOK_MS = 3000 * SLOWNESS, 1200 * SLOWNESS


@pytest.fixture(scope="session")
def calls(programs):
    return build("modes/calls.c", programs / "calls", "-D_GNU_SOURCE -pthread")


class Calls:
    def __init__(self, start, *argv):
        self.process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == "ready\n"

    def field(self, name):
        """From the status of each thread."""
        return [re.search(rf"^{name}:\s+(\S+)", path.read_text(), re.M)[1]
                for path in sorted(Path(f"/proc/{self.pid}/task").glob("*/status"))]

    def settle(self):
        wait_until(lambda: set(self.field("State")) == {"S"}, "every thread to block")
        return self

    def finish(self):
        output, _ = self.process.communicate(timeout=TIMEOUT_S)
        assert self.process.returncode == 0
        return output


def stacks(pid, program=(SONDE,)):
    """The functions of each thread, from the root. None may be cut."""
    [process] = json.loads(run(*program, "stacks", "--json", "-p", pid).stdout)
    assert [stack["truncated"] for stack in process["stacks"] if stack["truncated"]] == []
    return [";".join(frame["function"] for frame in reversed(stack["frames"]))
            for stack in process["stacks"] for _ in stack["threads"]]


def truncated_stacks(pid):
    """The frames of each thread whose stack is marked as cut."""
    [process] = json.loads(sonde("stacks", "--json", "-p", pid).stdout)
    return [stack["frames"] for stack in process["stacks"] if stack["truncated"] for _ in stack["threads"]]


def keeps_deadlines():
    """Whether the kernel lets a repeated wait end on time, as docs/debugger.md has it."""
    getpid = ctypes.c_long(1 << 32 | 39)
    return not IS_AARCH64 and ctypes.CDLL(None).syscall(getpid) > 0 and Path("/proc/self/sched").exists()


def count(found, pattern):
    return sum(bool(re.search(pattern, stack)) for stack in found)


def test_a_wait_neither_fails_nor_ends_early_or_late(start, calls, agent):
    def by_stacks_twice(pid):
        for _ in range(2):
            if keeps_deadlines():
                assert count(stacks(pid), "start_thread;waiter;below_alloca;") == 6
            else:
                assert truncated_stacks(pid)

    def by_attaching_twice(pid):
        for _ in range(2):
            sonde(*script("threads"), "-p", pid)

    def by_attaching(pid):
        sonde(*script("threads"), "-p", pid)

    def by_staying_attached(pid):
        debugger = Debugger(agent, pid)
        for _ in range(5):
            debugger.ask("SEND_SIGNAL", tid=max(map(int, os.listdir(f"/proc/{pid}/task"))), signal=signal.SIGWINCH)
            debugger.ask("SUSPEND")
            debugger.ask("RESUME")
        return debugger

    # The seventh thread keeps its tracer until its call is over.
    looks = {by_stacks_twice: 6, by_attaching_twice: 6, by_attaching: 7, by_staying_attached: 7}
    targets, sessions = [], []
    for look, threads in looks.items():
        targets.append(Calls(start, calls, "timeouts", TIMEOUT_MS, threads).settle())
        time.sleep(LOOK_MS / 1000)
        sessions.append(look(targets[-1].pid))
    for target, (look, threads) in zip(targets, looks.items()):
        lengths = {name: int(ms) for name, ms in map(str.split, target.finish().splitlines())}
        assert len(lengths) == threads
        if not keeps_deadlines():
            lengths.pop("io_uring_submit", None)
        latest_ms = TIMEOUT_MS + 0.8 * LOOK_MS if keeps_deadlines() else 10 * TIMEOUT_MS
        assert all(TIMEOUT_MS - 5 <= ms < latest_ms for ms in lengths.values()), (look.__name__, lengths)


@pytest.mark.parametrize("look", ["stacks", "debug", "killed agent"])
def test_a_blocked_transfer_moves_every_byte_in_one_call(start, calls, agent, look):
    target = Calls(start, calls, "transfers").settle()
    if look == "stacks" and set(target.field("Seccomp")) != {"0"}:
        assert len(truncated_stacks(target.pid)) <= 2  # writev and sendmsg would go on as other calls
    elif look == "stacks":
        assert count(stacks(target.pid), "start_thread;transferrer;below_alloca;") == 6
    else:
        for _ in range(2):
            debugger = Debugger(agent, target.pid, suspend=True)
            debugger.ask("RESUME")
            target.settle()
            debugger.ask("SUSPEND")
            debugger.ask("DETACH")
            debugger.close()
    if look == "killed agent":
        agent.process.kill()
        agent.process.wait()
    tracers = set(target.settle().field("TracerPid")) - {"0"}
    target.finish()
    wait_until(lambda: not any(Path(f"/proc/{tracer}/fd/0").exists() for tracer in tracers), "the tracers' end")


def test_stacks_stops_no_thread_whose_call_it_could_not_put_right(start, calls):
    target = Calls(start, calls, "fragile").settle()
    before = target.field("voluntary_ctxt_switches")
    cut = truncated_stacks(target.pid)
    assert target.field("voluntary_ctxt_switches") == before or IS_AARCH64
    target.finish()
    assert (len(cut) == 7 or IS_AARCH64) and all(cut)
    assert IS_AARCH64 or all(frames[-1]["function"] == "below_alloca" for frames in cut)


def test_sigterm_makes_a_tracer_let_go_of_a_transfer(start, calls):
    target = Calls(start, calls, "transfers").settle()
    sonde(*script("threads"), "-p", target.pid)
    [tracer] = set(target.field("TracerPid")) - {"0"}
    os.kill(int(tracer), signal.SIGTERM)
    assert target.process.wait(TIMEOUT_S) == 3  # as it has seen a short count


def test_interrupts_cut_no_read_or_write_short(calls):
    profile = record("--mode", "interrupt", "-F", 2000, "--", calls, "busy", 300 * SLOWNESS)
    assert profile.count(";main;busy;.*read") > 10


def test_dd_copies_every_byte_under_interrupts():
    record("--mode", "interrupt", "--", "dd", "if=/dev/urandom", "of=copy", "bs=1M", "count=30", "status=none")
    assert os.path.getsize("copy") == 30 << 20


def test_a_killed_agent_leaves_no_transfer_half_done(start, calls):
    target = Calls(start, calls, "busy", 0)
    for _ in range(3):
        recording = Recording(start, "--mode", "interrupt", "-p", target.pid)
        wait_until(lambda: set(target.field("TracerPid")) != {"0"}, "a stop")
        os.killpg(recording.process.pid, signal.SIGKILL)
        recording.process.wait()
        wait_until(lambda: set(target.field("TracerPid")) == {"0"}, "the detach")
    target.finish()


@pytest.mark.parametrize("perf", ["allowed", "denied"])
def test_stacks_of_running_and_deep_threads_are_whole(start, calls, forbid, ordinary, perf):
    program = (*((forbid, "perf_event_open") if perf == "denied" else ()), *ordinary.sonde)
    target = Calls(start, *ordinary.user, calls, "stacks", 0)
    wait_until(lambda: count(stacks(target.pid, program), ";rest;|;spin") == 4, "the threads to get there")
    found = stacks(target.pid, program)
    for pattern in ("shallow;descend;rest", "shallow;descend;spin", "deep(;descend){1501};rest",
                    "deep(;descend){1501};spin"):
        assert count(found, "start_thread;" + pattern) == 1
    target.finish()

    target = Calls(start, *ordinary.user, calls, "busy", 0)
    for _ in range(3):
        assert count(stacks(target.pid, program), ";main;busy") == 1
    target.finish()


def test_stacks_wakes_no_thread_that_it_can_read(start, calls):
    target = Calls(start, calls, "stacks", 300).settle()
    before = target.field("voluntary_ctxt_switches")
    assert count(stacks(target.pid), "start_thread;shallow;descend;rest") == 300
    assert target.field("voluntary_ctxt_switches") == before or IS_AARCH64
    target.finish()


def switches(pid):
    return re.search(r"^voluntary_ctxt_switches:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1]


def test_stacks_samples_a_running_thread_without_stopping_it(start, chain, forbid):
    pid = start(chain).pid
    wait_until(lambda: count(stacks(pid), "main;outer;inner"))
    before = switches(pid)
    assert count(stacks(pid), "main;outer") and switches(pid) == before
    assert count(stacks(pid, (forbid, "perf_event_open", SONDE)), "main;outer") and switches(pid) != before


@needs_root
@pytest.mark.parametrize("kind", ["deep", "python"])
def test_stacks_stops_no_deep_or_interpreted_thread_where_bpf_loads(start, calls, kind):
    script = "def inner():\n while True: pass\ndef outer():\n print('ready', flush=True); inner()\nouter()"
    pid = Calls(start, *((calls, "deep") if kind == "deep" else ("/usr/bin/python3", "-c", script))).pid
    wait_for_cpu(pid, 0.02)
    before = switches(pid)
    assert count(stacks(pid), "main(;descend){501};spin" if kind == "deep" else ";outer [^;]*;inner ") == 1
    assert switches(pid) == before


def test_stops_of_running_threads_cut_no_batch_or_copy_short(start, calls, forbid):
    target = Calls(start, calls, "batches")
    for _ in range(5):
        run(forbid, "perf_event_open", SONDE, "stacks", "-p", target.pid)
    recording = Recording(start, "--mode", "interrupt", "-F", 999, "-p", target.pid)
    wait_for_cpu(target.pid, 0.4)
    assert recording.stop().total
    target.finish()


@needs_root
def test_a_running_thread_that_could_be_in_a_driver_is_stopped_only_by_force(start, chain, forbid):
    with open("/dev/kmsg", "rb") as device:
        pid = start(chain, stdin=device).pid
    wait_for_cpu(pid, 0.02)
    before, command = switches(pid), (forbid, "perf_event_open", SONDE, "stacks", "-p", pid)
    done = run(*command)
    assert "[truncated" in done.stdout and "--force-stop" in done.stderr and switches(pid) == before
    done = run(*command, "--force-stop")
    assert " outer " in done.stdout and "[truncated" not in done.stdout and not done.stderr


@needs_root
def test_no_socket_is_borrowed_from_another_network_class(start, calls):
    """The kernel would give it the borrower's class. The cgroup is made up, by a mount over its file."""
    target = Calls(start, calls, "transfers").settle()
    Path("cgroup").write_text("9:net_cls,net_prio:/slow\n0::/\n")
    mount = f'mount --bind cgroup /proc/{target.pid}/cgroup && exec "$@"'
    done = run("unshare", "-m", "sh", "-c", mount, "sh", SONDE, "stacks", "-p", target.pid)
    assert "--force-stop" in done.stderr
    target.finish()


def test_stacks_prints_the_addresses_that_the_debugger_does(start, calls):
    target = Calls(start, calls, "stacks", 1).settle()
    by_stacks, by_debugger = (set(re.findall(r"^ +#\d+ +0x.*", sonde(*argv, "-p", target.pid).stdout, re.M))
                              for argv in (["stacks"], script("backtrace all")))
    assert len(by_stacks) > 8 and (by_stacks == by_debugger or IS_AARCH64)
    target.finish()
