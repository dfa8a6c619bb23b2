"""The agent without memory or descriptors. docs/fuzzing.md says how to run every case."""
import itertools
from pathlib import Path

import pytest

from fault_scenarios import each, fault_programs, named, on, stage  # noqa: F401
from faults import FOR_EVER, Control, case, some
from support import TIMEOUT_S, needs_root, wait_until
from wire import Session, pb

pytestmark = needs_root
# Opened and closed again within one stage, by a spawn above all.
PASSING_FDS = 12


def allocations_in(stage):
    before = stage.control.count
    stage.play()
    count = stage.control.count - before
    stage.check()
    return count


@each(always=["perf_collect"])
def test_each_allocation_fails_in_turn(stage):
    """One alone, or all from that one on until the agent has fallen silent."""
    stage.warm_up()
    cases = itertools.product(range(allocations_in(stage)), (1, FOR_EVER))
    for skipped, count in some(cases, stage.share(12)):
        with case(skipped=skipped, count=count):
            stage.control.fail(skipped, count)
            stage.play(when_idle=stage.heal)
            stage.heal()
            stage.check()
    stage.play_through()


@on("trace_list", *(pytest.param(name, marks=pytest.mark.slow) for name in ("debug", "debug_launch")))
def test_no_lack_of_memory_is_passed_over_in_silence(stage):
    """Where a wrong answer or an endless wait is one missed check away, no case is left out."""
    stage.warm_up()
    for skipped in range(allocations_in(stage)):
        with case(skipped=skipped):
            stage.control.fail(skipped)
            stage.play()
            stage.heal()
            stage.check()


@each()
def test_each_allocation_of_a_first_call_fails_in_turn(stage):
    """Tables and caches that stay are made only once, so each case needs a new agent."""
    for skipped in some(range(allocations_in(stage)), 1):
        with case(skipped=skipped):
            stage.stop()
            stage.launch()
            stage.control.fail(skipped)
            stage.play(when_idle=stage.heal)
            stage.heal()
            stage.check()
            stage.play_through()


@each()
def test_descriptors_run_out_at_each_count(stage):
    stage.warm_up()
    counts = []
    stage.play_through(at_stage=lambda client, number: counts.append(len(stage.fds())))
    enough = max(counts) - stage.baseline["descriptors"] + PASSING_FDS
    for count in some(range(enough), stage.share(4)):
        with case(descriptors=count):
            stage.allow_fds(count)
            stage.play(when_idle=stage.heal)
            stage.heal()
            stage.check()
    stage.allow_fds(enough)
    stage.play_through()


@each()
def test_descriptors_run_out_at_each_stage(stage):
    """Stopping needs some too, and the ones that the start gave back are gone."""
    stage.warm_up()
    for chosen in some(range(stage.stages), stage.share(2)):
        with case(stage=chosen):
            stage.play(at_stage=lambda client, number: number >= chosen and stage.allow_fds(0), when_idle=stage.heal)
            stage.heal()
            stage.check()
    stage.play_through()


@on("processes")
def test_a_process_list_is_whole_or_fails(stage):
    stage.allow_fds(2)  # the session and /proc itself
    assert "open files" in stage.play()
    stage.heal()
    stage.check()


@on(*(name for name in named("children") if name not in named("state")))
def test_a_call_that_cannot_fork_is_refused(stage):
    stage.control.refuses_forks = 1
    assert "temporarily unavailable" in stage.play()
    stage.heal()
    stage.check()


class StartUp:
    """An agent with every part that start-up builds: two listeners, a state folder, a recorder."""

    def __init__(self, start, target):
        self.start = start
        Path("token").write_text("secret")
        Path("agent.conf").write_text(
            f"listen = unix:{Path.cwd()}/agent.sock\nlisten = tcp:127.0.0.1:0\n"
            f"token-file = {Path.cwd()}/token\nstate-dir = {Path.cwd()}/state\nallow = debug,execute\n"
            f"[recorder kept]\npid = {target.pid}\n")

    def attempt(self, prefix=(), skipped=0, count=0):
        """It either serves, or exits with a sentence. Returns whether it served."""
        control, program = Control.create()
        control.fail(skipped, count)
        with open("agent.log", "w") as log:
            process = self.start(*prefix, *program, "--config", "agent.conf", stderr=log)
        wait_until(lambda: "listening on tcp" in Path("agent.log").read_text() or process.poll() is not None)
        self.allocations = control.count
        control.heal()
        serves = process.poll() is None
        if serves:
            if not prefix:
                session = Session("unix:agent.sock")
                session.call("agent", pb.AGENT_GET_STATUS)
                session.close()
            process.terminate()
        assert process.wait(TIMEOUT_S) in ((0,) if serves else (1, 2)), Path("agent.log").read_text()
        assert not Path("agent.sock").exists()
        self.log = Path("agent.log").read_text()
        return serves


@pytest.fixture
def start_up(start):
    made = StartUp(start, start("sleep", "1d"))
    assert made.attempt()
    yield made
    assert made.attempt()


def test_each_allocation_of_start_up_fails_in_turn(start_up):
    assert start_up.attempt()
    for skipped, count in some(itertools.product(range(start_up.allocations), (1, FOR_EVER)), 8):
        with case(skipped=skipped, count=count):
            assert start_up.attempt(skipped=skipped, count=count) or "memory" in start_up.log.lower(), start_up.log


def test_descriptors_run_out_at_each_count_of_start_up(start_up):
    # With fewer, the loader itself fails.
    for count in some(range(4, 20), 4):
        with case(descriptors=count):
            assert start_up.attempt(("prlimit", f"--nofile={count}")) or "open files" in start_up.log, start_up.log
    assert start_up.attempt(("prlimit", "--nofile=20"))
