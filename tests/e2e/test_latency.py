"""`sonde latency` on programs whose calls are known. Counts are exact, and times are compared with what the
program measured on either side of each call, so a busy machine changes nothing."""
import contextlib
import functools
import json
import math
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import FIXTURES, SLOWNESS, SONDE, TIMEOUT_S, Agent, build, needs_root, run, sonde, wait_until
from test_recorder import cgroup

pytestmark = needs_root
PRECISION = 1 / 64
SOURCES = [(), ("--source", "perf")]


@functools.cache
def built(folder, source, flags="", compiler="gcc"):
    name = Path(source).stem + re.sub(r"\W", "", flags)
    return build(f"latency/{source}", folder / f"latency-{compiler}-{name}", flags, compiler)


@pytest.fixture
def calls(programs):
    return built(programs, "calls.c", "-g")


class Result(dict):
    def __init__(self, text, stderr):
        super().__init__(json.loads(text))
        self.stderr = stderr
        self.functions = {function["name"]: function for function in self["functions"]}
        self.counts = {name: (function["calls"], function["lost"]) for name, function in self.functions.items()}


def latency(*argv, program=(SONDE,), **options):
    # An emulated CPU takes too long over each hit.
    argv = ("--max-slowdown", "100%", *argv) if SLOWNESS > 1 and "hot" not in argv else argv
    done = run(*program, "latency", "--json", *argv, **options)
    return Result(done.stdout, done.stderr)


class Paused:
    """calls.c, waiting before its work."""

    def __init__(self, start, *argv):
        self.process = start(*argv, "pausing", stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                             stderr=subprocess.DEVNULL, text=True)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == "ready\n"

    def go_on(self, until="done", line="\n"):
        self.process.stdin.write(line)
        self.process.stdin.flush()
        assert self.process.stdout.readline() == f"{until}\n"


class Timing:
    """A `sonde latency` whose probes are in place."""

    def __init__(self, start, *argv, program=(SONDE,), name="timing"):
        self.out, self.log = Path(f"{name}.json"), Path(f"{name}.log")
        with self.out.open("w") as out, self.log.open("w") as log:
            self.process = start(*program, "latency", "--json", *argv, stdout=out, stderr=log)
        wait_until(lambda: "timing " in self.log.read_text() or self.process.poll() is not None)
        assert "timing " in self.log.read_text(), self.log.read_text()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(TIMEOUT_S) == 0, self.log.read_text()
        return Result(self.out.read_text(), self.log.read_text())


def breakpoints(pid, program, over=None):
    """How many bytes of the program's code differ from its file; with `over`, of those that were that byte."""
    line = next(line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
                if line.endswith(str(program)) and "x" in line.split()[1])
    start, end = (int(address, 16) for address in line[0].split("-"))
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        code = os.pread(memory.fileno(), end - start, start)
    return sum(ours != theirs and over in (None, theirs)
               for ours, theirs in zip(code, Path(program).read_bytes()[int(line[2], 16):]))


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_a_planted_tail_gets_its_exact_count_percentiles_and_caller(calls, source):
    result = latency(*source, "--slower-than", "10ms", "-o", "slow.folded", "-o", "slow.sonde", "serve", "--", calls,
                     "tail")
    truth = [(kind, int(inside), int(outside)) for kind, inside, outside in
             re.findall(r"^(from_\w+) (\d+) (\d+)$", result.stderr, re.M)]
    inside, outside = (sorted(call[i] for call in truth) for i in (1, 2))
    serve = result.functions["serve"]
    assert len(truth) == 500 and result.counts == {"serve": (500, 0)}
    assert sum(bucket["calls"] for bucket in serve["histogram"]) == 500
    assert sum(inside) <= serve["total_ns"] <= sum(outside) and inside[-1] <= serve["max_ns"] <= outside[-1]
    for key, share in (("p50_ns", 0.5), ("p90_ns", 0.9), ("p99_ns", 0.99)):
        rank = math.ceil(500 * share - 1e-9) - 1
        assert inside[rank] * (1 - PRECISION) <= serve[key] <= outside[rank] * (1 + PRECISION)

    planted = [call for call in result["slow_calls"] if "from_disk" in call["stack"]]
    assert len(planted) == 10 and result["lost_stacks"] == 0
    assert len(result["slow_calls"]) <= sum(time >= 10e6 for time in outside)
    for call, least, most in zip(planted, *(sorted((call[i] for call in truth if call[0] == "from_disk"), reverse=True)
                                            for i in (1, 2))):
        assert least <= call["duration_ns"] <= most
        assert call["stack"][0] == "_start" and call["stack"][-3:] == ["from_disk", "serve_and_print", "serve"]
    sonde("report", "slow.sonde", "-o", "again.folded")
    for folded in ("slow.folded", "again.folded"):
        assert sum(int(line.split()[-1]) for line in Path(folded).read_text().splitlines()
                   if ";from_disk;" in line) == sum(call["duration_ns"] for call in planted)


def test_the_table_has_a_histogram_and_the_stacks_of_slow_calls(calls):
    table = sonde("latency", "--slower-than", "10ms", "serve", "--", calls, "tail").stdout
    assert re.match(r" +calls +lost +total +p50 +p90 +p99 +max  function\n +500 +0 .* serve\n", table)
    assert sum(int(count) for count in re.findall(r"s to +[\d.]+ .?s +(\d+)", table)) == 500
    assert re.search(r"\n10 slow calls, .*:\n  serve  calls.c:\d+\n  serve_and_print .*\n  from_disk ", table)


def test_recursion_in_threads_is_counted_at_every_depth(calls):
    result = latency("--max-slowdown", "100%", "descend", "serve", "--", calls, "threads")
    assert result.counts == {"descend": (800, 0), "serve": (40, 0)}
    assert result.functions["descend"]["total_ns"] >= 20 * result.functions["serve"]["total_ns"] >= 20 * 40 * 100_000


@pytest.mark.parametrize("flags", ["-g", "-rdynamic"])
def test_tail_calls_are_timed_to_their_end_and_a_loop_is_one_call(start, programs, flags):
    target = Paused(start, built(programs, "calls.c", flags), "jumps")
    timing = Timing(start, "--max-slowdown", "100%", "--slower-than", "2ms", "jumps_*", "empty", "spins", "-p",
                    target.pid)
    target.go_on()
    result = timing.stop()
    assert result.counts == {"jumps_directly": (10, 0), "jumps_to_library": (10, 0), "jumps_by_pointer": (10, 0),
                             "empty": (10, 0), "spins": (10, 0)}
    for name in ("jumps_directly", "jumps_to_library"):
        assert [call["stack"][-3:] for call in result["slow_calls"] if call["stack"][-1] == name] == \
            [["main", "jumps", name]] * 10


def test_a_jump_through_a_pointer_is_timed_in_the_caller(start, calls):
    target = Paused(start, calls, "pointers")
    timing = Timing(start, "--slower-than", "2ms", "jumps_by_pointer", "-p", target.pid)
    before = breakpoints(target.pid, calls)
    target.go_on("called", "\ncall\n")
    wait_until(lambda: breakpoints(target.pid, calls) > before, "the caller's probe")
    for _ in range(5):
        target.go_on("called", "call\n")
    result = timing.stop()
    assert result.counts["jumps_by_pointer"] in [(5, 1), (6, 0)]
    assert [call["stack"][-4:] for call in result["slow_calls"]] == \
        [["main", "pointers", "pointer_call", "jumps_by_pointer"]] * result.counts["jumps_by_pointer"][0]


def test_a_library_function_that_jumps_through_a_pointer_is_timed_from_its_first_call(programs):
    library = built(programs, "relay.c", "-shared -fPIC")
    program = build("latency/relay.c", "relays", f"-DPROGRAM {library}")
    assert latency("relay", "--", program).counts == {"relay": (20, 0)}


def test_longjmp_survives_and_its_calls_are_lost_not_timed(calls):
    result = latency("may_escape", "--", calls, "escapes")
    assert result.counts == {"may_escape": (75, 25)} and "25 calls began and had no time" in result.stderr


@pytest.mark.parametrize("flags", ["", *(pytest.param(flag, marks=pytest.mark.slow) for flag in ("-fno-plt", "-static"))])
def test_a_longjmp_that_goes_on_after_the_call_is_no_return(programs, flags):
    calls = built(programs, "calls.c", f"-O0 {flags}")
    assert latency("--max-slowdown", "100%", "may_escape", "--", calls, "escapes").counts == {"may_escape": (75, 25)}


def test_a_call_after_one_that_left_a_split_function_is_a_new_call(calls):
    assert latency("split", "--", calls, "parts").counts == {"split": (75, 25)}


def test_coroutines_survive_and_each_call_has_its_own_time(calls):
    result = latency("yields", "--", calls, "coroutines")
    assert result.counts == {"yields": (20, 0)}
    assert result.functions["yields"]["histogram"][0]["to_ns"] > 2e6


def test_exceptions_survive_and_names_are_as_shown(programs):
    program = built(programs, "throws.cpp", "", "g++")
    result = latency("--max-slowdown", "100%", "shop::Cart::total", "shop::Cart::price(int) const", "shop::Cart::operator*",
                     "*::pr?ce", "fails", "--", program)
    assert result.counts == {"shop::Cart::total": (100, 0), "shop::Cart::price(int) const": (90, 10),
                             "shop::Cart::operator*": (7, 0), "shop::Cart::price": (97, 10), "fails": (5, 5)}


@pytest.mark.parametrize("flags", [(), pytest.param(("-ldflags=-s -w",), marks=pytest.mark.slow)], ids=str)
def test_go_survives_while_its_stacks_move(flags):
    run("go", "build", *flags, "-o", "grows", FIXTURES / "latency/grows.go")
    result = latency("--max-slowdown", "100%", "--slower-than", "2ms", "main.(*Cart).Price", "main.mayPanic",
                     "runtime.memmove", "--", "./grows")
    assert result.counts == {"main.(*Cart).Price": (800, 0), "main.mayPanic": (15, 5)}
    assert result.functions["main.(*Cart).Price"]["histogram"][0]["to_ns"] > 2e6
    stacks = [call["stack"] for call in result["slow_calls"]
              if call["stack"][-1] == "main.(*Cart).Price" and "[truncated]" not in call["stack"]]
    assert stacks and all(set(stack[stack.index("main.main.func1") + 1:]) == {stack[-1]} for stack in stacks)
    assert "Go assembly" in result["refused"]["runtime.memmove"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-Csymbol-mangling-version=v0",)], ids=str)
def test_rust_names_and_panics(flags):
    run("rustc", "-O", *flags, "-o", "names", FIXTURES / "latency/names.rs")
    assert list(latency("*shop::Cart*::price", "--", "./names").counts.values()) == [(19, 1)]


def test_a_library_that_loads_later_is_timed_from_its_constructor_on(start, calls, programs):
    shutil.copy(built(programs, "plugin.c", "-shared -fPIC"), "plugin.so")
    target = Paused(start, calls, "plugin")
    timing = Timing(start, "--max-slowdown", "100%", "plugin_*", "-p", target.pid)
    target.go_on()
    result = timing.stop()
    assert "no function matches 'plugin_*' so far" in result.stderr
    assert result.counts == {"plugin_work": (101, 0)} and result["probed_late"] == 0


def test_a_stripped_program_is_timed_by_its_debug_file_through_a_wrapper(calls):
    run("objcopy", "--only-keep-debug", calls, "app.debug")
    run("objcopy", "--strip-all", "--add-gnu-debuglink=app.debug", calls, "app")
    assert latency("--max-slowdown", "100%", "may_escape", "--", "env", "./app", "escapes").counts == \
        {"may_escape": (75, 25)}
    os.remove("app.debug")
    done = sonde("latency", "may_escape", "--", "./app", "escapes", check=False)
    assert done.returncode == 1 and "no function matches 'may_escape'" in done.stderr


def test_a_forked_child_is_timed_and_said_to_be_late(start, calls):
    target = Paused(start, calls, "child")
    agent = Agent(start, "--allow", "probe")
    timing = Timing(start, "serve", "-p", target.pid, program=agent.client)
    before = bpf_links(agent.pid)
    target.go_on("forked")
    wait_until(lambda: bpf_links(agent.pid) >= before + 3, "the child's entry, returns and loader")
    target.go_on()
    result = timing.stop()
    assert result.counts == {"serve": (30, 0)} and "before it had its probes" in result.stderr
    agent.stop()


def test_a_child_that_is_gone_before_its_probes_is_said_to_be_late(start, calls):
    target = Paused(start, calls, "brief_child")
    agent = Agent(start, "--allow", "probe")
    timing = Timing(start, "busy", "-p", target.pid, program=agent.client)
    with stopped(agent):
        target.go_on()
    result = timing.stop()
    assert result.counts == {"busy": (0, 0)} and result["probed_late"]


@contextlib.contextmanager
def stopped(agent):
    agent.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: "T (stopped)" in Path(f"/proc/{agent.pid}/status").read_text())
        yield
    finally:
        agent.process.send_signal(signal.SIGCONT)


def test_a_cgroup_has_probes_in_each_of_its_processes(start, calls):
    with cgroup("latency") as folder:
        targets = [Paused(start, calls, "escapes") for _ in range(2)]
        for target in targets:
            (folder / "cgroup.procs").write_text(str(target.pid))
        timing = Timing(start, "may_escape", "-G", folder)
        for target in targets:
            target.go_on()
        assert timing.stop().counts == {"may_escape": (150, 50)}


def bpf_links(pid):
    return run("ls", "-l", f"/proc/{pid}/fd", check=False).stdout.replace("-", "_").count("bpf_link")


def test_slow_calls_have_the_frames_of_a_script(start):
    script = "import sys, time\ndef nap(): time.sleep(0.02)\nprint('ready', flush=True); input()\n" \
             "for _ in range(int(sys.argv[1])): nap()\nprint('done', flush=True); input()"
    Path("shop.py").write_text(script)
    # On a busy machine the first calls can come before the interpreter has been found.
    for count in (3, 30, 300):
        target = Paused(start, "/usr/bin/python3", "shop.py", count)
        timing = Timing(start, "--slower-than", "20ms", "clock_nanosleep", "-p", target.pid)
        target.go_on()
        result = timing.stop()
        assert result.counts == {"clock_nanosleep": (count, 0)}
        if any("nap (shop.py)" in call["stack"] for call in result["slow_calls"]):
            return
    pytest.fail(str(result["slow_calls"]))


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_only_the_target_is_changed_and_a_killed_agent_leaves_nothing(start, calls, source):
    target, bystander = Paused(start, calls, "escapes"), Paused(start, calls, "escapes")
    agent = Agent(start, "--allow", "debug,execute")  # keeps the capability that perf events need
    Timing(start, *source, "may_escape", "-p", target.pid, program=agent.client)
    assert breakpoints(target.pid, calls) and not breakpoints(bystander.pid, calls)
    assert agent.task_count() == 1
    agent.process.kill()
    wait_until(lambda: not breakpoints(target.pid, calls), "the probes to go")
    target.go_on()


def test_two_captures_count_the_same_calls_and_leave_nothing(start, calls, agent):
    target = Paused(start, calls, "escapes")
    timings = [Timing(start, "may_escape", "-p", target.pid, program=agent.client, name=name) for name in "ab"]
    target.go_on()
    assert [timing.stop().counts for timing in timings] == [{"may_escape": (75, 25)}] * 2
    assert not breakpoints(target.pid, calls)
    wait_until(lambda: not bpf_links(agent.pid), "the links to close")


def test_a_busy_function_is_sampled_and_a_rare_one_beside_it_stays_exact(calls):
    result = latency("busy", "serve", "--", calls, "hot")
    busy, made = result.functions["busy"], int(result.stderr.split()[0])
    assert result.counts["serve"] == (20, 0) and result.functions["serve"]["unprobed_ns"] == 0
    assert 0 < busy["calls"] < made / 10 and busy["unprobed_ns"] > 0
    assert re.search(r"busy was probed for [\d.]+% of the time", result.stderr)


def test_a_function_with_only_direct_calls_has_no_stepped_return(start, calls):
    target = Paused(start, calls, "threads")
    timing = Timing(start, "--max-slowdown", "100%", "descend", "-p", target.pid)
    assert breakpoints(target.pid, calls) and not breakpoints(target.pid, calls, 0xc3)
    target.go_on()
    assert timing.stop().counts == {"descend": (800, 0)}


def test_a_busy_function_stays_exact_when_its_probes_move_to_its_callers(start, programs):
    calls = built(programs, "calls.c", "-rdynamic")  # so that it could have other callers
    target = Paused(start, calls, "bursts")
    timing = Timing(start, "--max-slowdown", "100%", "busy", "-p", target.pid)
    returns = breakpoints(target.pid, calls, 0xc3)
    bursts = 0

    def has_moved():
        nonlocal bursts
        target.go_on("called", "\ncall\n" if not bursts else "call\n")
        bursts += 1
        return not breakpoints(target.pid, calls, 0xc3)

    if os.uname().machine == "x86_64" and "uprobe_multi" in Path("/proc/kallsyms").read_text():
        assert returns
        wait_until(has_moved, "the probe of the return instruction to go")
    has_moved()
    target.go_on()
    assert timing.stop().counts == {"busy": (1000 * bursts + 1, 0)}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="its functions are x86-64 assembly")
def test_data_that_looks_like_a_return_gets_no_probe(calls):
    assert latency("leaf_table", "call_table", "--", calls, "tables").counts == \
        {"leaf_table": (10, 0), "call_table": (10, 0)}


@pytest.mark.parametrize("argv, status, message", [
    ("-p 1", 2, "give a function"),
    ("serve", 2, "TARGET|target"),
    ("serve -o out.html -- true", 2, "needs --slower-than"),
    ("serve --json --slower-than 1ms -o - -- true", 2, "cannot both"),
    ("serve --slower-than soon -- true", 2, "not a time"),
    ("serve --max-slowdown 0 -- true", 2, "not a slowdown"),
    ("serve -i -- true", 1, "child inherits probes"),
    ("* -- true", 1, "more than 1024 functions match"),
])
def test_bad_requests_name_their_cause(argv, status, message):
    done = sonde("latency", *argv.split(), check=False)
    assert done.returncode == status and re.search(message, done.stderr), done.stderr


def test_probes_need_their_right_and_privileges(start, ordinary):
    target = start(*ordinary.user, "sleep", "1000")
    done = run(*Agent(start).client, "latency", "main", "-p", target.pid, check=False)
    assert done.returncode == 1 and "--allow probe" in done.stderr
    done = run(*ordinary.sonde, "latency", "main", "-p", target.pid, check=False)
    assert done.returncode == 1 and "needs root, or CAP_BPF" in done.stderr
    assert re.search(r"probes, for latency.*needs root", run(*ordinary.sonde, "doctor").stdout, re.S)


@pytest.mark.slow
def test_the_benchmark_times_calls():
    assert re.search(r"sonde, own function +[\d,]+ ", sonde("bench", "latency", "--rounds", "1").stdout)
