"""`sonde record --mode wall`."""
import contextlib
import gzip
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support import (IS_AARCH64, SLOWNESS, SONDE, Agent, Profile, Recording, build, needs_root, record, record_running,
                     run, sonde, wait_for_cpu, wait_until)
from wire import CANCEL, DATA, Session, pb, records, varint

WALL = ("--mode", "wall")
IDLER = r"^idler;(_*clone3?|thread_start);start_thread;never_wakes;wait_ms;epoll_p?wait;\[sleeping\]$"


@pytest.fixture(scope="session")
def waits(programs):
    return build("modes/waits.c", programs / "waits", "-pthread")


@pytest.fixture
def ordinary(ordinary):
    """A user of our own, because all of one user's captures share an allowance of locked memory."""
    for name in ("user", "sonde"):
        setattr(ordinary, name, [str(word).replace("id=65534", "id=65533") for word in getattr(ordinary, name)])
    return ordinary


@pytest.fixture(params=["root", "ordinary"])
def user(request, ordinary):
    """The prefix of a target, and the client."""
    return ((), (SONDE,)) if request.param == "root" else (ordinary.user, ordinary.sonde)


def states(pid):
    return {path.read_text().rsplit(")", 1)[1].split()[0] for path in Path(f"/proc/{pid}/task").glob("*/stat")}


def start_waiting(start, *argv, state="S"):
    process = start(*argv, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"ready\n"
    wait_until(lambda: states(process.pid) == {state})
    return process


def record_measured(*argv, program):
    """Also returns the share that the program measured for itself."""
    done = run(*program, "record", *WALL, "-F", 999 // SLOWNESS, "-o", "out.folded", "--stats", "out.json",
               "--", *argv)
    return Profile("out.folded", "out.json", done.stderr), int(done.stdout)


@contextlib.contextmanager
def cgroup_above(process):
    """A new cgroup, with the process in one below it. The process is ended afterwards."""
    mount = run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET").stdout.split()[0]
    group = Path(mount) / f"sonde-test-{process.pid}"
    (group / "below").mkdir(parents=True)
    try:
        (group / "below/cgroup.procs").write_text(str(process.pid))
        yield group
    finally:
        process.kill()
        process.wait()
        (group / "below").rmdir()
        group.rmdir()


def thread_periods(profile):
    return profile.stats["duration_ns"] * profile.stats["requested_hz"] / 1e9


def test_waiting_and_computing_get_their_shares_and_no_wait_is_interrupted(waits, user):
    profile, waited = record_measured(waits, "split", 10 * SLOWNESS, program=user[1])
    # The program does not measure its own start and end, which take long on a busy machine.
    total = profile.count(";main;split;")
    asleep = profile.count(r"^waits;_start;.*;main;split;wait_ms;epoll_p?wait;\[sleeping\]$")
    assert total > profile.total / 2 and 100 * asleep / total == pytest.approx(waited, abs=5)
    assert profile.count(r";main;split;compute_us|\[runnable\]$") >= 0.9 * (total - asleep)
    assert profile.stats["mode"] == "wall" and profile.stats["lost"] == 0


def test_waits_shorter_than_a_period_are_not_given_to_longer_ones(waits):
    profile, short = record_measured(waits, "mixed", program=(SONDE,))
    # On a busy machine some waits are over before the agent gets a CPU, and say so.
    unseen = profile.share(r"\[truncated\];\[waiting\]")
    assert unseen < 60
    profile.expect(r";mixed;short_wait;.*\[(sleeping|waiting)\]$", short - 8 - unseen, short + 8)


def test_threads_that_never_wake_count_for_the_whole_capture(start, waits, user):
    count = 1000 // SLOWNESS ** 2
    process = start_waiting(start, *user[0], waits, "idle", count)
    switches = Path(f"/proc/{process.pid}/schedstat").read_text()
    profile = record(*WALL, "--duration", 0.5 * SLOWNESS, "-p", process.pid, program=user[1])
    assert profile.count(IDLER) == pytest.approx(count * thread_periods(profile), rel=0.05)
    assert profile.count(r";main;idle;wait_ms;") * count == profile.count(IDLER)
    assert profile.stats["truncated"] == 0 and profile.stats["stream_bytes"] < 100 * 1000
    assert Path(f"/proc/{process.pid}/schedstat").read_text() == switches and process.poll() is None


def test_one_thread_can_be_chosen(start, waits):
    process = start_waiting(start, waits, "idle", 3)
    tid = max(set(map(int, os.listdir(f"/proc/{process.pid}/task"))) - {process.pid})
    profile = record(*WALL, "--duration", 0.2 * SLOWNESS, "-t", tid)
    profile.expect(IDLER, 100)
    assert profile.total == pytest.approx(thread_periods(profile), rel=0.1)


def test_stopped_and_uninterruptible_threads_are_labelled(start, waits):
    stopped, parent = start_waiting(start, waits, "idle", 0), start_waiting(start, waits, "vfork", state="D")
    stopped.send_signal(signal.SIGSTOP)
    wait_until(lambda: states(stopped.pid) == {"T"})
    profile = record(*WALL, "--duration", 0.2 * SLOWNESS, "-p", f"{stopped.pid},{parent.pid}", "-i",
                     "-o", "out.pb.gz")
    profile.expect(r";main;idle;wait_ms;epoll_p?wait;\[stopped\]$", 50, 50)
    # vfork has no frame, so on AArch64 its caller is in a register that /proc does not show.
    callers = r"\[unknown\]" if IS_AARCH64 else "main;in_vfork"
    profile.expect(rf"^waits;_start;.*;{callers};_*vfork;\[disk wait\]$", 50, 50)
    pprof = gzip.decompress(Path("out.pb.gz").read_bytes())
    assert all(word in pprof for word in (b"wall", b"state", b"disk wait", b"stopped"))


def test_threads_that_share_a_cpu_are_runnable_where_they_compute(start, chain):
    cpu = min(os.sched_getaffinity(0))
    pids = [start("taskset", "-c", cpu, chain).pid for _ in range(3)]
    for pid in pids:
        wait_for_cpu(pid, 0.02)
    recording = Recording(start, *WALL, "-F", 999 // SLOWNESS, "-p", ",".join(map(str, pids)))
    wait_for_cpu(pids[0], 0.15 * SLOWNESS)
    profile = recording.stop()
    profile.expect(r";main;outer;inner;(.*;)?\[runnable\]$", 55, 99)
    assert profile.total == pytest.approx(3 * thread_periods(profile), rel=0.1)


def test_an_ordinary_user_still_sees_how_long_the_kernel_ran(ordinary):
    profile = record(*WALL, "--", "dd", "if=/dev/urandom", "of=/dev/null", "bs=1M", "count=100",
                     program=ordinary.sonde)
    assert profile.count(r"^dd;\[truncated\];\[in kernel\]$") > 0.7 * profile.stats["target_cpu_ns"] / 1e6


def test_a_storm_of_switches_is_counted_by_time(start, waits):
    process = start(waits, "ping", -1, stdout=subprocess.PIPE)
    process.stdout.readline()
    profile = record_running(start, process.pid, *WALL, "-p", process.pid)
    assert profile.stats["seen"] == pytest.approx(2 * thread_periods(profile), rel=0.25)
    assert profile.stats["stream_bytes"] < 200 * 1000 and process.poll() is None
    for thread in ("main;ping", "start_thread;pong"):
        assert profile.count(rf";{thread};.*read;\[(sleeping|waiting)\]$")


@pytest.mark.parametrize("source, hz", [("perf", 99), pytest.param("bpf", 4999, marks=needs_root)])
def test_time_whose_records_were_lost_is_counted(start, waits, source, hz):
    # The BPF source sends only some of the waits, so it takes a high rate to fill even a small ring.
    agent = Agent(start, *(["--memory-budget", "9M"] if source == "bpf" else []))
    busy = start("taskset", "-c", min(os.sched_getaffinity(0)), waits, "ping", -1, stdout=subprocess.PIPE)
    busy.stdout.readline()
    recording = Recording(start, *WALL, "-F", hz, "--source", source, "-p", busy.pid, program=agent.client)
    agent.process.send_signal(signal.SIGSTOP)
    wait_for_cpu(busy.pid, 0.6)
    agent.process.send_signal(signal.SIGCONT)
    agent.status()
    wait_for_cpu(busy.pid, 0.2)
    profile = recording.stop()
    assert profile.stats["lost_by_reason"]["ring_full"] and profile.stats["troubles"]["records_lost"]
    assert profile.stats["seen"] == pytest.approx(2 * thread_periods(profile), rel=0.3)


def test_waits_keep_their_time_when_the_stream_starts_over_and_the_client_stalls(start, agent, waits):
    process = start(waits, "churn", 3, stdout=subprocess.PIPE)
    process.stdout.readline()
    recording = Recording(start, *WALL, "--no-inline", "-p", process.pid, program=agent.client)
    wait_for_cpu(process.pid, 0.2)
    recording.process.send_signal(signal.SIGSTOP)
    wait_for_cpu(process.pid, 0.7)
    recording.process.send_signal(signal.SIGCONT)
    wait_for_cpu(process.pid, 0.3)
    profile = recording.stop()
    assert profile.stats["lost"]
    assert profile.stats["seen"] == pytest.approx(4 * thread_periods(profile), rel=0.1)
    assert profile.count(IDLER) > 0, profile.stats


def test_a_long_wait_is_sent_once(start, agent, waits):
    process = start_waiting(start, waits, "idle", 0)
    session = Session(agent.address)
    started = session.call("sampler", pb.PROFILE_METHOD_START, pb.ProfileRequest(
        target=pb.Target(pids=[process.pid]), wall_clock=True), pb.ProfileStarted)
    id, data = session.last_id, b""
    while sum(kind == pb.PROFILE_RECORD_WAITS_GO_ON for kind, _ in records(data)) < 4:
        data += session.receive(lambda frame: frame.kind == DATA).body
    session.send(CANCEL, id)
    rest, end = session.drain(id)
    kinds, total, is_open = Counter(), 0, False
    for kind, payload in records(data + rest):
        kinds[kind] += 1
        if kind in (pb.PROFILE_RECORD_SPAN, pb.PROFILE_RECORD_WAIT):
            assert payload[2] == pb.THREAD_SLEEPING
            total += varint(payload, 3)[0]
        total += varint(payload, 0)[0] if kind == pb.PROFILE_RECORD_WAITS_GO_ON and is_open else 0
        is_open = kind == pb.PROFILE_RECORD_WAIT or is_open and kind != pb.PROFILE_RECORD_WAIT_END
    totals = pb.ProfileTotals.FromString(end.body)
    assert kinds[pb.PROFILE_RECORD_WAIT] == 1 and kinds[pb.PROFILE_RECORD_SPAN] <= 1
    assert started.wall_clock and totals.seen == totals.delivered == total > 500


def test_open_waits_survive_a_lost_connection(start, agent, waits):
    process = start_waiting(start, waits, "idle", 4)
    recording = Recording(start, *WALL, "-p", process.pid, program=agent.client)
    # A second capture shows that the agent has run for a while.
    second = Session(agent.address)
    second.call("sampler", pb.PROFILE_METHOD_START, pb.ProfileRequest(
        target=pb.Target(pids=[process.pid]), wall_clock=True, duration_ns=900_000_000))
    second.drain(second.last_id)
    agent.process.kill()
    agent.process.wait()
    profile = recording.wait(status=1)
    assert profile.count(IDLER) >= 4 * 150 and profile.stats["end_reason"] == "failure"


@needs_root
def test_a_cgroup_includes_its_threads_that_were_already_blocked(start, waits):
    with cgroup_above(start_waiting(start, waits, "idle", 3)) as cgroup:
        record(*WALL, "--duration", 0.2 * SLOWNESS, "--cgroup", cgroup).expect(IDLER, 75, 75)


def test_options_that_make_no_sense_by_wall_clock_are_refused():
    for option, sentence in (("-ecycles", "-e goes only"), ("-C0", "on no CPU"), ("--mode=x", "cpu, wall or")):
        done = sonde("record", *WALL, option, "--", "true", check=False)
        assert done.returncode == 2 and sentence in done.stderr


def test_an_idle_target_is_pointed_here(start, waits):
    process = start_waiting(start, waits, "idle", 0)
    assert "--mode wall" in record("--duration", 0.1, "-p", process.pid).stderr
