"""`sonde record --mode interrupt`."""
import os
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support import (SLOWNESS, SONDE, SONDED, Agent, Recording, build, needs_root, record, record_running, run,
                     wait_for_cpu, wait_until)
from test_wall import cgroup_above
from wire import CANCEL, DATA, Session, pb, records

PACE = SLOWNESS**2  # a sample takes about this many times as long under emulation
INTERRUPT = ("--mode", "interrupt")
FAST = (*INTERRUPT, "-F", 5000)
CHAIN = r"^chain;_start;.*;main;outer;inner"


@pytest.fixture(scope="session")
def antics(programs):
    return build("modes/antics.c", programs / "antics", f"-D_GNU_SOURCE -DPACE={PACE}L -pthread")


@pytest.fixture
def busy(start, chain):
    process = start(chain)
    wait_for_cpu(process.pid, 0.01)
    return process


def threads(pid):
    """The state and the tracer of each thread."""
    texts = {int(path.parent.name): path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")}
    return {tid: (re.search(r"State:\t(.)", text)[1], int(re.search(r"TracerPid:\t(\d+)", text)[1]))
            for tid, text in texts.items()}


def begin(session, pid, **fields):
    started = session.call("interrupter", pb.INTERRUPTER_START, pb.ProfileRequest(
        target=pb.Target(pids=[pid]), **fields), pb.ProfileStarted)
    return session.last_id, started


def finish(session, id):
    session.send(CANCEL, id)
    totals = pb.ProfileTotals.FromString(session.drain(id)[1].body)
    assert totals.seen == totals.delivered + sum(tally.count for tally in totals.lost)
    return totals


def test_it_works_where_perf_events_are_denied(forbid, ordinary):
    split = build("programs/split.c", "split")
    shares, counts = {"half": 50, "three_tenths": 30, "fifth": 20}, Counter()
    # A busy machine leaves ticks out in bursts, and then it takes the sum of several runs.
    for _ in range(6):
        profile = record(*INTERRUPT, "--", split, program=(forbid, "perf_event_open", *ordinary.sonde))
        assert profile.stats["mode"] == "interrupt"
        counts.update({name: profile.count(rf"^split;_start;.*;main;{name};work") for name in shares},
                      all=profile.total)
        if all(abs(100 * counts[name] / counts["all"] - share) <= 5 for name, share in shares.items()):
            return
    pytest.fail(str(counts))


def test_an_empty_profile_says_that_nothing_ran(start):
    sleeper = start("sleep", 1000)
    wait_until(lambda: "nanosleep" in Path(f"/proc/{sleeper.pid}/wchan").read_text())
    profile = record(*INTERRUPT, "-p", sleeper.pid, "--duration", 0.2)
    assert profile.total == 0 and "no thread of the target was running" in profile.stderr


def test_it_needs_the_debug_right_and_never_overrides_a_chosen_mode(start, forbid, busy):
    agent = Agent(start, program=(forbid, "perf_event_open", SONDED))
    for argv, sentence in (((*agent.client, "record"), "perf events are forbidden"),
                           ((*agent.client, "record", *INTERRUPT), "debug"),
                           ((forbid, "perf_event_open", SONDE, "record", "--mode", "cpu"), "perf events are forbidden")):
        done = run(*argv, "-p", busy.pid, "--duration", 0.1, check=False)
        assert done.returncode == 1 and sentence in done.stderr
    agent.stop()


@pytest.mark.parametrize("scene", ["signals", "polls", "alarms", "job-control", "execs"])
def test_the_target_behaves_as_without_us(antics, scene):
    profile = record(*FAST, "--", antics, scene, 40)
    assert profile.count(r";main;|;start_thread;") > 5


def test_a_capture_outlasts_execs_by_other_threads(start, antics):
    process = start(antics, "execs", 10**6)
    profile = record(*FAST, "--duration", 0.5, "-p", process.pid)
    assert profile.stats["end_reason"] == "duration" and process.poll() is None


def test_threads_and_children_are_followed_and_forks_are_undisturbed(antics, agent):
    profile = record(*FAST, "--", antics, "family", program=agent.client)
    assert profile.count(r";start_thread;in_thread") > 5 and profile.count(r";main;family;in_child") > 5
    assert agent.task_count() == 1


def test_no_inherit_keeps_to_the_first_threads(antics):
    profile = record(*FAST, "-i", "--", antics, "family")
    assert profile.count(";main;family") and not profile.count("in_thread|in_child")


def test_names_follow_an_exec(chain):
    profile = record(*FAST, "--", "sh", "-c", f"i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done; exec {chain} {100 * PACE}")
    assert profile.count("^sh;") and profile.count(CHAIN)
    assert profile.count(";outer;inner") == profile.count(CHAIN)


@pytest.mark.parametrize("kernel", ["this", "old"])
def test_libraries_that_take_turns_at_one_address_keep_their_names(antics, kernel):
    libraries = [build("programs/library.c", f"{name}.so", f"-shared -fPIC -DNAME=in_{name}")
                 for name in ("first", "other")]
    profile = record(*FAST, "--", antics, "swaps", *libraries,
                     program=(antics, "old-kernel", SONDE) if kernel == "old" else (SONDE,))
    assert profile.count("use_first;.*in_first") > 5 and profile.count("use_second;.*in_other") > 5
    assert not profile.count("use_first;.*in_other|use_second;.*in_first")


def test_threads_that_are_not_running_are_left_alone(start):
    process = start("sleep", 1000)
    wait_until(lambda: "nanosleep" in Path(f"/proc/{process.pid}/wchan").read_text())
    before = Path(f"/proc/{process.pid}/schedstat").read_text()
    assert record(*INTERRUPT, "--duration", 0.2, "-p", process.pid).stats["seen"] == 0
    assert Path(f"/proc/{process.pid}/schedstat").read_text() == before


def test_a_thread_that_was_idle_is_sampled_once_it_runs(start, agent, chain):
    process = start("sh", "-c", 'read line; exec "$0"', chain, stdin=subprocess.PIPE)

    def is_watched():
        return f"/task/{process.pid}/schedstat" in run("ls", "-l", f"/proc/{agent.pid}/fd",
                                                       check=False).stdout

    recording = Recording(start, *FAST, "-p", process.pid, program=agent.client)
    wait_until(is_watched)
    process.stdin.close()
    wait_for_cpu(process.pid, 0.1 * PACE)
    recording.stop().expect(CHAIN, low=70)
    assert not is_watched()


def test_a_thread_that_cannot_stop_is_counted_and_resumed_later(start, agent, antics):
    process = start(antics, "vforks")
    session = Session(agent.address)
    id, _ = begin(session, process.pid, hz=5000)
    data, totals = b"", pb.ProfileTotals()
    while not any(tally.reason == "stop_timed_out" for tally in totals.lost):
        data += session.receive(lambda frame: frame.kind == DATA).body
        for kind, payload in records(data):
            totals = pb.ProfileTotals.FromString(payload) if kind == pb.PROFILE_RECORD_TOTALS else totals
    assert finish(session, id).delivered > 0
    wait_until(lambda: all(tracer == 0 and state != "t" for state, tracer in threads(process.pid).values()))
    assert process.poll() is None


def test_a_traced_thread_is_skipped_and_counted(start, antics):
    process = start(antics, "traces", stdout=subprocess.PIPE)
    child = int(process.stdout.readline())
    profile = record_running(start, process.pid, *INTERRUPT, "-p", f"{process.pid},{child}", seconds=0.1 * PACE)
    profile.expect(";main;.*spin", 100)
    assert profile.stats["lost_by_reason"]["already_traced"] > 0 and "were skipped" in profile.stderr
    assert threads(child) == {child: ("R", process.pid)}


def test_the_period_changes_while_it_runs(agent, busy):
    session, other = Session(agent.address), Session(agent.address)
    hour_ns = 3600 * 10**9

    def period(started, period_ns):
        return "interrupter", pb.INTERRUPTER_SET_PERIOD, pb.InterrupterPeriod(
            capture_id=started.capture_id, period_ns=period_ns)

    id, started = begin(session, busy.pid, period=hour_ns)
    assert "no running capture" in other.refusal(*period(started, 10**6))[1]
    assert "at most 10000 times" in session.refusal(*period(started, 0))[1]
    session.call(*period(started, 10**6))
    wait_for_cpu(busy.pid, 0.2 * PACE)
    assert finish(session, id).delivered > 10
    assert "no running capture" in session.refusal(*period(started, 10**6))[1]

    id, started = begin(session, busy.pid, period=10**8)
    session.call(*period(started, hour_ns))
    wait_for_cpu(busy.pid, 0.5)
    assert finish(session, id).seen <= 2


def test_ticks_that_pass_are_counted_and_not_made_up(start, agent, busy):
    session, other = Session(agent.address), start(*busy.args)
    id, _ = begin(session, busy.pid, hz=1000)
    agent.process.send_signal(signal.SIGSTOP)
    wait_for_cpu(other.pid, 0.2)
    agent.process.send_signal(signal.SIGCONT)
    agent.status()
    totals = finish(session, id)
    missed = sum(tally.count for tally in totals.troubles if tally.reason == "ticks_missed")
    assert missed > 100 and totals.seen + missed <= totals.duration_ns / 10**6 + 20


def test_stop_and_restart_can_be_repeated(agent, busy):
    session = Session(agent.address)
    fd_counts, delivered = set(), 0
    for round in range(100):
        if round >= 25 and delivered >= 10:
            break
        id, _ = begin(session, busy.pid, hz=5000)
        wait_for_cpu(busy.pid, 0.005 * PACE)
        totals = finish(session, id)
        delivered += totals.delivered
        assert totals.end_reason == "stopped"
        wait_until(lambda: threads(busy.pid) == {busy.pid: ("R", 0)})
        fd_counts.add(agent.fd_count())
    assert delivered >= 10 and max(fd_counts) - min(fd_counts) < 8


def test_the_agent_never_samples_itself(start, agent, busy):
    done = run(*agent.client, "record", *INTERRUPT, "-p", agent.pid, check=False)
    assert done.returncode == 1 and "cannot interrupt itself" in done.stderr
    profile = record_running(start, busy.pid, *INTERRUPT, "-p", f"{agent.pid},{busy.pid}", seconds=0.1 * PACE,
                             program=agent.client)
    profile.expect(CHAIN, 100)
    assert not {"not_permitted", "already_traced"} & set(profile.stats["lost_by_reason"])


def test_one_thread_is_sampled_until_it_exits(start, antics):
    process = start(antics, "vforks")
    wait_for_cpu(process.pid, 0.05)
    recording = Recording(start, *INTERRUPT, "-t", process.pid)
    wait_for_cpu(process.pid, 0.1 * PACE)
    process.kill()
    profile = recording.wait()
    assert profile.stats["end_reason"] == "exit" and profile.count(";spin") and not profile.count("vfork_for_ever")


def test_a_name_and_a_list_of_cpus_choose_threads(start, chain):
    name, cpus = f"n{os.getpid()}", sorted(os.sched_getaffinity(0))
    os.symlink(chain, name)
    process = start("taskset", "-c", cpus[0], f"./{name}")
    wait_for_cpu(process.pid, 0.02)
    for cpu in {cpus[0], cpus[-1]}:
        profile = record_running(start, process.pid, *INTERRUPT, "--name", name, "-C", cpu, seconds=0.1 * PACE)
        assert bool(profile.count(";outer;inner")) == (cpu == cpus[0])


@needs_root
def test_a_cgroup_includes_those_below_it(start, busy):
    with cgroup_above(busy) as cgroup:
        record_running(start, busy.pid, *INTERRUPT, "--cgroup", cgroup, seconds=0.1 * PACE).expect(CHAIN, 100)


@needs_root
def test_another_users_process_is_refused(ordinary, busy):
    done = run(*ordinary.sonde, "record", *INTERRUPT, "-p", busy.pid, check=False)
    assert done.returncode == 1 and "no permission to stop" in done.stderr
