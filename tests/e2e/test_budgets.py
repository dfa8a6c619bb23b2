"""The CPU and memory budgets. How closely the CPU budget is kept is for `sonde bench recorder`."""
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from recorders import FIRST, SECOND, Phases, Recorder, phases  # noqa: F401
from support import BUILD, RUNS_IN_RELEASE, SLOWNESS, SONDED, Recording, record, run, wait_for_cpu, wait_until

TIGHT = "0.1%"
# A sanitizer's own memory is far more than any budget here.
IS_SANITIZED = "__asan_init" in run("nm", BUILD / "sonded").stdout


def milliseconds(profile, pattern):
    return profile.count(pattern) * 1000 / profile.stats["requested_hz"]


def run_time_ns(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])


def test_a_lowered_rate_keeps_the_totals_and_rises_again(start, phases):
    recorder = Recorder(start)
    target = Phases(start, phases)
    recorder.ask("start", "-F", 9999, "--cpu-budget", "2%" if IS_SANITIZED else "0.5%", "-p", target.pid)
    total_ms = 0
    while total_ms < 1000 or recorder.info()["current_hz"] == 9999:
        target.do("varied", 100)
        total_ms += 100
    assert "by a CPU budget" in recorder.ask("list").stdout
    wait_until(lambda: recorder.info()["current_hz"] == 9999)
    target.do("first", 20)  # whose samples make up for any that the last rest dropped
    found = recorder.dump()
    assert milliseconds(found, "") == pytest.approx(total_ms + 20, rel=0.1)
    assert found.stats["samples"] < found.total and found.stats["slowed_ns"]
    assert re.search(r"held back for .* to keep the CPU budget, with the rate lowered to \d+ Hz", found.stderr)
    recorder.stop()


def record_a_family(phases, *options):
    """The shell's children are born before and after the kernel's period is changed."""
    script = f"echo first 700 | {phases} & echo varied 300 | {phases}; echo second 700 | {phases}; wait"
    return record(*options, "-F", 9999, "--cpu-budget", "2%" if IS_SANITIZED else "0.5%", "--", "sh", "-c", script)


@pytest.mark.slow
def test_lost_duplicates_of_the_perf_source_are_not_made_up_for(phases):
    totals = sorted(milliseconds(record_a_family(phases, "--source", "perf"), "") for _ in range(7))
    assert totals[3] == pytest.approx(1700, rel=0.1), totals


def test_threads_that_inherited_the_full_rate_are_weighed_like_the_rest(phases):
    found = record_a_family(phases)
    assert found.stats["lowest_hz"] < 9999
    assert milliseconds(found, "") == pytest.approx(1700, rel=0.1)
    assert found.count(FIRST) and found.count(SECOND)


def test_a_capture_that_ends_during_a_rest_keeps_its_total(start, phases):
    target = Phases(start, phases)
    recording = Recording(start, "--source", "perf", "-F", 9999, "--cpu-budget", "0.02%", "-p", target.pid)
    target.do("varied", 300)
    found = recording.stop()
    assert milliseconds(found, "") == pytest.approx(300, rel=0.1)
    assert found.stats["slowed_ns"] and found.stats["samples"] < found.total


def test_a_target_that_keeps_restarting_is_followed_only_as_the_budget_allows(start, phases):
    recorder = Recorder(start)
    program = shutil.copy(phases, Path(f"r{os.getpid()}").resolve())
    target = Phases(start, program)
    began, before_ns = time.monotonic(), run_time_ns(recorder.pid)
    recorder.ask("start", "-F", 999, "--cpu-budget", "1%", "--name", program.name)
    starting_ns = run_time_ns(recorder.pid) - before_ns
    target.exit()
    recorder.wait_for("waiting")
    first = recorder.info()
    Phases(start, program)
    recorder.wait_for("recording")
    assert first["cpu_ns"] > starting_ns / 4
    assert time.monotonic() - began >= min(first["cpu_ns"] / first["cpu_budget_ppm"] / 1000, 60) * 0.99
    recorder.stop()


@pytest.mark.parametrize("mode", ["cpu", "wall", "interrupt"])
def test_the_agents_own_budget_holds_every_capture_back(start, phases, mode):
    # Starting the tracer alone would spend the tight one, and leave a short capture no sample.
    budget, ppm = ("2%", 20000) if mode == "interrupt" else (TIGHT, 1000)
    agent = Recorder(start, "--cpu-budget", budget, "--allow", "debug")
    assert agent.status()["cpu_budget_ppm"] == ppm
    target = Phases(start, phases)
    target.begin("varied", 200000)  # from before the first samples, which may spend all of the budget
    wait_for_cpu(target.pid, 0.02)
    recording = Recording(start, "--mode", mode, "-F", 4999, "-p", target.pid, program=agent.client)
    wait_for_cpu(target.pid, 0.3)
    found = recording.stop()
    assert found.stats["slowed_ns"] and "to keep the CPU budget" in found.stderr
    assert found.count(";main;varied"), found.stacks
    agent.stop()


def test_a_recorder_drops_its_oldest_history_for_its_memory_budget(start, phases):
    recorder = Recorder(start)
    target = Phases(start, phases)
    recorder.ask("start", "-F", 4999, "--cpu-budget", "100%", "--memory-budget", "8M", "-p", target.pid)
    target.do("first", 20)
    wait_until(lambda: target.do("varied", 50 * SLOWNESS) and recorder.info()["evicted_segments"] >= 3)
    assert recorder.info()["memory_bytes"] <= 3 << 20
    found = recorder.dump("--last", "1h")
    found.expect(";main;varied", 95)
    assert not found.count(FIRST)
    assert "older history was evicted to keep the memory budget" in found.stderr
    recorder.stop()


def test_near_the_agents_memory_budget_history_goes_and_captures_are_refused(start, phases):
    budget = 12 << 20
    if IS_SANITIZED:
        budget += (unbudgeted := Recorder(start, name="unbudgeted")).status()["rss_bytes"] + (8 << 20)
        unbudgeted.stop()
    agent = Recorder(start, "--memory-budget", budget)
    target = Phases(start, phases)
    agent.ask("start", "-F", 4999, "--cpu-budget", "100%", "--memory-budget", "1G", "-p", target.pid)
    wait_until(lambda: target.do("varied", 50) and agent.info()["evicted_segments"])
    status = agent.status()
    assert status["memory_evictions"] and (IS_SANITIZED or status["budgeted_memory_bytes"] <= budget)
    done = run(*agent.client, "record", "-p", target.pid, "--duration", 0.1, check=False)
    assert done.returncode == 1 and "too near its memory budget" in done.stderr
    assert agent.status()["memory_refusals"] == 1
    agent.dump(*target.do("second", 20 * SLOWNESS)).expect(SECOND)
    agent.stop()


@pytest.mark.skipif(IS_SANITIZED, reason=f"{RUNS_IN_RELEASE}: a sanitizer keeps what is freed")
def test_history_makes_room_for_a_recorder(start, phases, forbid):
    """As it must for one whose target has restarted. The perf source's rings fill most of the budget."""
    agent = Recorder(start, "--memory-budget", "16M", program=(forbid, "bpf", SONDED))
    target = Phases(start, phases)
    agent.ask("start", "-F", 9999, "--cpu-budget", "100%", "--memory-budget", "16M", "-p", target.pid)
    wait_until(lambda: target.do("varied", 50) and agent.info()["memory_bytes"] > 9 << 20)
    agent.ask("start", "--id", "other", "-p", target.pid)
    assert agent.status()["memory_evictions"] and agent.info()["memory_bytes"] < 9 << 20
    agent.stop()
