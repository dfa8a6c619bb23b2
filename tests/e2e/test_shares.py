"""Shares and coverage, against the truth that a program or the kernel measured."""
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from recorders import Recorder
from support import (SLOWNESS, SONDE, SONDED, Agent, Profile, Recording, build, needs_root, record, record_running,
                     run, wait_for_cpu)

PERF = ("--source", "perf")
CHAIN = ";main;outer;inner"
SHIFTED = ("unshare", "--time", "--fork", "--kill-child", "--monotonic", 86400, "--boottime", 86400)


@pytest.fixture(scope="session")
def shares(programs):
    return build("programs/shares.c", programs / "shares", "-pthread")


@pytest.fixture
def ordinary(ordinary):
    """A user of our own, because all of one user's captures share an allowance of locked memory."""
    for name in ("user", "sonde", "sonded"):
        setattr(ordinary, name, [str(word).replace("id=65534", "id=65531") for word in getattr(ordinary, name)])
    return ordinary


class Scene:
    def __init__(self, start, *argv):
        self.process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == b"ready\n"

    def play(self):
        self.process.stdin.close()
        return int(self.process.stdout.readline())


def expect_true_share(profile, truth):
    """Within four standard errors, and five points for the ends of timers."""
    awkward, steady = profile.count(";awkward"), profile.count(";steady")
    assert awkward + steady, profile.stderr
    error = (truth * (100 - truth) / (awkward + steady)) ** 0.5
    assert 100 * awkward / (awkward + steady) == pytest.approx(truth, abs=5 + 4 * error), profile.stderr


def launch(*argv, program=(SONDE,)):
    done = run(*program, "record", "-o", "out.folded", "--stats", "out.json", *argv)
    return Profile("out.folded", "out.json", done.stderr), int(done.stdout.split()[-1])


@pytest.mark.parametrize("scene", ["threads", "processes"])
def test_what_lives_for_less_than_a_period_gets_its_share(shares, ordinary, scene):
    for program in ((SONDE,), ordinary.sonde):
        profile, truth = launch("--", shares, scene, 500 * SLOWNESS, program=program)
        expect_true_share(profile, truth)
        for name in ("out.folded", "out.json"):
            os.remove(name)


@pytest.mark.parametrize("hz", [99, pytest.param(999, marks=pytest.mark.slow)])
def test_a_pool_of_threads_that_seldom_run_gets_its_share(start, shares, ordinary, hz):
    scene = Scene(start, *ordinary.user, shares, "pool", 1500)
    recording = Recording(start, "-F", hz, "-p", scene.pid, program=ordinary.sonde)
    truth = scene.play()
    expect_true_share(recording.wait(), truth)


@pytest.mark.slow
@pytest.mark.parametrize("hz", [49, 999])
def test_a_pool_that_starts_during_the_capture_gets_its_share(shares, hz):
    expect_true_share(*launch(*PERF, "-F", hz, "--", shares, "pool", 6000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pool", "threads"])
def test_a_default_recorder_gives_true_shares(start, shares, ordinary, name):
    recorder = Recorder(start, program=ordinary.sonded)
    scene = Scene(start, *ordinary.user, shares, name, 8000)
    recorder.ask("start", "-p", scene.pid)
    truth = scene.play()
    recorder.wait_for("stopped")
    expect_true_share(recorder.dump(), truth)


def test_a_program_with_the_samplers_period_does_not_fall_in_step(shares):
    expect_true_share(*launch(*PERF, "-F", 250, "--", shares, "periodic", 800 * SLOWNESS))


@pytest.fixture
def server(start, chain):
    """An idle parent, whose child is idle too and whose grandchild works."""
    parent = start("sh", "-c", f"sh -c '{chain} & echo $!; wait' & wait", stdout=subprocess.PIPE)
    parent.worker = int(parent.stdout.readline())
    wait_for_cpu(parent.worker, 0.02)
    return parent


@pytest.mark.parametrize("options", [(), PERF, ("--mode", "interrupt")], ids=["default", "perf", "interrupt"])
def test_descendants_that_already_run_are_included(start, server, options):
    profile = record_running(start, server.worker, *options, "-p", server.pid)
    profile.expect(f"^chain;.*{CHAIN}")


def test_descendants_are_included_by_wall_clock_and_by_a_recorder_but_not_with_no_inherit(start, server):
    profile = record_running(start, server.worker, "--mode", "wall", "-p", server.pid, seconds=0.1)
    profile.expect("^chain;", 28, 38)
    assert record_running(start, server.worker, "-i", "-p", server.pid, seconds=0.05).total == 0
    recorder = Recorder(start)
    recorder.ask("start", "-F", 499, "-p", server.pid)
    wait_for_cpu(server.worker, 0.1)
    recorder.dump().expect(CHAIN)
    recorder.stop()


def test_descendants_of_a_name_are_included(start, chain):
    name = f"parent{os.getpid()}"
    parent = start(shutil.copy("/bin/sh", Path(name).absolute()), "-c", f"{chain} & echo $!; wait",
                   stdout=subprocess.PIPE)
    record_running(start, int(parent.stdout.readline()), "--name", name, seconds=0.1).expect(CHAIN, 80)


def set_user_id(program, name):
    shutil.copy(program, name)
    os.chown(name, 61234, 61234)
    os.chmod(name, 0o4755)


@needs_root
@pytest.mark.parametrize("mode", ["cpu", "wall"])
def test_root_follows_a_set_user_id_program_and_its_children(chain, mode):
    set_user_id(chain, "other")
    set_user_id("/usr/bin/timeout", "wrapper")
    shutil.copy(chain, "wrapped")
    profile = record(*PERF, "--mode", mode, "--", "sh", "-c", f"{chain} 200; ./other 200; ./wrapper 99 ./wrapped 200")
    for name in ("chain", "other", "wrapped"):
        assert profile.count(rf"^{name};.*{CHAIN}(?!.*\]$)") == pytest.approx(200, rel=0.25), profile.stacks


@needs_root
def test_what_an_ordinary_user_may_not_sample_is_missing_from_the_coverage(start, ordinary, chain):
    set_user_id(chain, "other")
    script = f"echo ready; read _; {chain} 300; ./other 300; echo 50; exec sleep 999"
    scene = Scene(start, *ordinary.user, "sh", "-c", script)
    recording = Recording(start, "-p", scene.pid, program=ordinary.sonde)
    scene.play()
    profile = recording.stop()
    assert profile.stats["coverage"] == pytest.approx(0.5, abs=0.12)
    assert profile.stats["troubles"]["threads_not_permitted"] == 1
    assert re.search(r"covering [3-6]\d% of its CPU time", profile.stderr)


@pytest.mark.parametrize("source", [(), PERF], ids=["default", "perf"])
def test_an_orphan_is_sampled_and_does_not_inflate_the_coverage(chain, source):
    shutil.copy(chain, "orphan")
    found = record(*source, "--", "sh", "-c", f"( (./orphan 300 &); {chain} 300 ) | cat")
    assert found.count("^orphan;") == pytest.approx(found.count("^chain;"), rel=0.25)
    assert found.stats["sampled_cpu_ns"] <= 1.2 * found.stats["account_cpu_ns"]


def test_a_short_command_always_has_a_coverage(start, chain):
    agent = Agent(start, "--allow", "execute")
    for program in 2 * [(SONDE,), agent.client]:
        assert record("--", chain, 260, program=program).stats["coverage"] == pytest.approx(1, abs=0.2)


def test_coverage_counts_children_that_have_ended(chain):
    profile = record("--", "sh", "-c", f"for i in 1 2 3 4 5 6; do {chain} 100 & done; wait")
    assert profile.stats["account_cpu_ns"] == pytest.approx(600e6, rel=0.15 * SLOWNESS)
    assert profile.stats["coverage"] == pytest.approx(1, abs=0.15)
    assert profile.stats["achieved_hz"] == pytest.approx(999, rel=0.15)
    assert profile.stats["event"] == "cpu-clock" and profile.stats["longest_wall_stall_ns"]


@pytest.mark.parametrize("user", ["root", "ordinary"])
def test_a_woken_thread_is_runnable_until_it_runs(start, chain, ordinary, user):
    waits = build("modes/waits.c", "waits", "-pthread")
    pinned = ("taskset", "-c", min(os.sched_getaffinity(0)))
    start(*pinned, chain)
    profile, truth = launch("--mode", "wall", "--", *pinned, "chrt", "--batch", 0, "nice", "-n", 5, waits, "starved",
                            700 * SLOWNESS, program=(SONDE,) if user == "root" else ordinary.sonde)
    shown = 100 * profile.count(r"^waits;.*\[runnable\]$") / profile.count("^waits;")
    assert truth > 15 and shown == pytest.approx(truth, abs=12), profile.stacks.most_common(6)


@needs_root
@pytest.mark.parametrize("source", [(), PERF], ids=["default", "perf"])
def test_a_time_namespace_changes_nothing(chain, source):
    fresh, waits = shutil.copy(chain, "./fresh"), build("modes/waits.c", "waits", "-pthread")
    program = (*SHIFTED, SONDE)
    record(*source, "--", fresh, 200, program=program).expect(CHAIN, 80)
    if not source:
        record("--mode", "interrupt", "--", fresh, 200, program=program).expect(CHAIN, 80)
    profile, waited = launch(*source, "--mode", "wall", "--", waits, "split", 3, program=program)
    asleep = profile.count(r";split;wait_ms;.*\[sleeping\]$")
    assert 100 * asleep / profile.count(";split;") == pytest.approx(waited, abs=10)


@needs_root
def test_a_recorder_in_a_time_namespace_dates_its_samples(start, shares):
    recorder = Recorder(start, program=(*SHIFTED, SONDED))
    scene = Scene(start, shares, "periodic", 200)
    recorder.ask("start", "-F", 499, "-p", scene.pid)
    time.sleep(0.3)
    began = time.time()
    scene.play()
    recorder.wait_for("stopped")
    assert recorder.dump("--from", began).count(";awkward|;steady") == pytest.approx(100, rel=0.4)
