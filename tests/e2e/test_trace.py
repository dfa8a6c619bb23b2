"""sonde trace, on the real tracefs. Only processes that a test started are ever traced."""
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from support import SONDE, SONDED, TIMEOUT_S, Agent, build, needs_root, run, sonde, wait_until

pytestmark = needs_root
SEEKS = ("-e", "syscalls:sys_enter_lseek")


@pytest.fixture(scope="module")
def steps():
    folder = Path(tempfile.mkdtemp(prefix="sonde-steps-"))
    yield build("trace/steps.c", folder / "steps", "-pthread")
    shutil.rmtree(folder)


def in_tracefs(script):
    mount = "cd /sys/kernel/tracing; [ -d instances ] || mount -t tracefs none .; cd $PWD"
    return run("unshare", "-m", "sh", "-c", f"{mount}; {script}").stdout


def instances():
    return set(in_tracefs("ls instances").split())


def instances_of(pid):
    links = run("ls", "-l", f"/proc/{pid}/fd", check=False).stdout
    return set(re.findall(r"instances/(sonde-[0-9a-f]+)", links))


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def read_events(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def read_stats(events):
    stats = json.loads(Path("stats.json").read_text())
    assert stats["events"] == len(events)
    assert stats["seen"] == len(events) + stats["lost"]
    return stats


def trace(*argv, program=(SONDE,), **options):
    done = run(*program, "trace", "-o", "out.jsonl", "--stats", "stats.json", *argv, **options)
    events = read_events()
    return events, read_stats(events), done


def offsets(events):
    return [event["fields"]["offset"] for event in events]


class Target:
    """The `steps` program, which goes past each `wait` when told to."""

    def __init__(self, start, program, *argv):
        self.process = start(program, "say", *argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self.hear()

    def hear(self):
        return int(self.process.stdout.readline())

    def go(self, count=1):
        self.process.stdin.write(b"." * count)
        self.process.stdin.flush()


class Tracing:
    """A `sonde trace` that is attached and running in the background."""

    def __init__(self, start, *argv, program=(SONDE,), output="out.jsonl", **options):
        self.log = Path("trace.log")
        with self.log.open("w") as log:
            self.process = start(*program, "trace", "-o", output, "--stats", "stats.json", *argv,
                                 stderr=log, **options)
        wait_until(lambda: "tracing " in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def wait(self, status=0):
        assert self.process.wait(TIMEOUT_S) == status, self.log.read_text()
        events = read_events()
        return events, read_stats(events)


def test_known_calls_give_exactly_that_many_events_in_every_format(steps):
    events, stats, done = trace(*SEEKS, "-o", "out.txt", "-o", "out.json", "-o", "out.dat", "--",
                                steps, "say", "seek=50000")
    assert offsets(events) == list(range(50000))
    assert (stats["lost"], stats["end_reason"]) == (0, "exit")
    assert re.search(r"50000 events in .* 0 lost; agent: .* ms CPU", done.stderr.splitlines()[-1])
    last, pid = events[-1], int(done.stdout)
    assert list(last) == ["event", "time_ns", "cpu", "pid", "comm", "fields"]
    assert (last["event"], last["pid"], last["comm"]) == (SEEKS[1], pid, "steps")
    assert last["fields"]["fd"] == 777

    def line_of(event):
        return (f"steps-{pid} [{event['cpu']:03}] {event['time_ns'] // 10**9}."
                f"{event['time_ns'] % 10**9:09}: sys_enter_lseek: fd: 0x00000309, "
                f"offset: 0x{event['fields']['offset']:08x}, whence: 0x00000000").split()

    text = Path("out.txt").read_text().replace("syscalls:", "").splitlines()
    report = run("trace-cmd", "report", "-t", "-N", "-i", "out.dat").stdout
    report = re.sub(r"(?<=\]) +[.\w]{5} +(?=\d+\.)", " ", report).splitlines()[1:]  # newer ones add a column of flags
    for lines in (text, report):
        assert len(lines) == 50000
        assert [line.split() for line in lines[::97]] == [line_of(event) for event in events[::97]]
    timeline = json.loads(Path("out.json").read_text())["traceEvents"]
    assert [entry["args"]["offset"] for entry in timeline if entry["ph"] == "i"] == offsets(events)


@pytest.mark.parametrize("output", ["out.dat", "- >>out.dat", "- | cat >out.dat"])
def test_trace_cmd_reads_the_pages_of_several_cpus_from_a_file_or_a_stream(steps, output):
    run("sh", "-c", f"{{ {SONDE} trace {SEEKS[0]} {SEEKS[1]} --format dat -o {output.split()[0]} -- "
        f"{steps} hop seek=300 hop seek=900; }} {output.partition(' ')[2]}")
    report = run("trace-cmd", "report", "-N", "-i", "out.dat").stdout
    assert [int(offset, 16) for offset in re.findall(r"offset: (\w+)", report)] == [
        *range(300), *range(900)]


def test_a_stalled_client_and_a_tiny_buffer_lose_events_and_count_each(start, steps, agent):
    target = Target(start, steps, "wait", "seek=50000")
    tracing = Tracing(start, *SEEKS, "--buffer-size", "8K", "--fifo-size", "128K", "-o", "out.txt",
                      "-p", target.pid, program=agent.client)
    ours = instances_of(agent.pid)
    tracing.process.send_signal(signal.SIGSTOP)
    target.go()
    target.process.wait(TIMEOUT_S)
    assert agent.status() and agent.task_count() == 1
    tracing.process.send_signal(signal.SIGCONT)
    events, stats = tracing.wait()
    assert len(events) + stats["lost"] == 50000
    assert stats["lost_by_reason"] == {"overwritten": stats["lost"]} and stats["lost"] > 10000
    assert stats["fifo_peak_bytes"] <= 128 * 1024
    assert offsets(events) == sorted(set(offsets(events))) and offsets(events)[-1] == 49999
    assert re.search(r"^CPU:\d+ \[LOST", Path("out.txt").read_text(), re.M)
    assert len(ours) == 2 and not ours & instances()


def test_children_and_threads_are_followed_in_order_under_their_names_of_the_moment(steps):
    odd = 'a"\\\n\xe9'
    events, _, done = trace(*SEEKS, "--", steps, "say", "seek=1", "hop", "seek=2", "hop", "fork=4",
                            "say", "seek=3", f"name={odd}", "seek=4", "thread=3", "say",
                            "name=worker", "seek=5")
    parent, child, thread = map(int, done.stdout.split())
    assert [(event["pid"], event["comm"]) for event in events] == (
        [(parent, "steps")] * 3 + [(child, "steps")] * 3 + [(child, odd)] * 4 +
        [(thread, "worker")] * 5)
    assert len({event["cpu"] for event in events}) >= min(2, len(os.sched_getaffinity(0)))


def test_a_command_is_traced_from_its_exec_with_filters_and_keeps_its_status(steps):
    script = f"{steps} seek=100; exit 7"
    events, _, done = trace(*SEEKS, "--filter", "fd == 777 && offset >= 98", "-e",
                            "Sched_Process_Exec, sys_enter_execve", "--", "sh", "-c", script,
                            check=False)
    assert done.returncode == 7
    assert [(event["event"].split(":")[1], event["comm"]) for event in events] == [
        ("sched_process_exec", "sh"), ("sys_enter_execve", "sh"), ("sched_process_exec", "steps"),
        ("sys_enter_lseek", "steps"), ("sys_enter_lseek", "steps")]
    assert events[2]["fields"]["filename"] == str(steps)


@pytest.fixture
def cgroup():
    mount = next(line.split()[1] for line in open("/proc/mounts") if line.split()[2] == "cgroup2")
    outer = Path(tempfile.mkdtemp(prefix="sonde-test-", dir=mount))
    (outer / "inner").mkdir()
    yield outer
    wait_until(lambda: "populated 0" in (outer / "cgroup.events").read_text())
    (outer / "inner").rmdir()
    outer.rmdir()


@pytest.mark.parametrize("form", ["pid", "tid", "name", "cgroup", "no-inherit"])
def test_each_kind_of_target_gives_its_own_events_and_no_others(cgroup, start, steps, form):
    name = f"steps{os.getpid()}"
    target = Target(start, steps, f"name={name}", "thread=3", "say", "wait", "seek=20", "wait",
                    "seek=1", "fork=1", "seek=300", "say", "nap=1000000")
    thread = target.hear()
    other = Target(start, steps, "wait", "seek=4000")
    (cgroup / "inner/cgroup.procs").write_text(str(target.pid))
    argv, count = {"pid": (("-p", target.pid), 321), "tid": (("-t", thread), 20),
                   "name": (("--name", name), 321), "cgroup": (("--cgroup", cgroup), 321),
                   "no-inherit": (("-i", "-p", target.pid), 21)}[form]
    tracing = Tracing(start, *SEEKS, *argv)
    other.go()
    other.process.wait(TIMEOUT_S)
    target.go(2)
    target.hear()
    if form != "tid":  # whose exit alone ends the trace
        wait_until(lambda: not Path(f"/proc/{thread}").exists())
        tracing.process.send_signal(signal.SIGINT)
    events, stats = tracing.wait()
    assert Counter(event["comm"] for event in events) == {name: count}
    assert stats["end_reason"] == ("exit" if form == "tid" else "stopped")


def test_only_the_chosen_cpus_are_traced(steps):
    first, *others = sorted(os.sched_getaffinity(0))
    events, _, _ = trace(*SEEKS, "-C", first, "--", "taskset", "-c", others[0], "sh", "-c",
                         f"{steps} seek=5; taskset -c {first} {steps} seek=3")
    assert [(event["cpu"], event["fields"]["offset"]) for event in events
            if event["comm"] == "steps"] == [(first, 0), (first, 1), (first, 2)]


def test_the_timeline_has_slices_for_the_targets_threads_alone(steps):
    done = sonde("trace", "-e", "sched_switch,sched_waking", "-o", "out.json", "--", steps, "say",
                 "thread=5", "name=napper", "say", "nap=30", "nap=30", "nap=30")
    pid, tid = map(int, done.stdout.split())
    entries = json.loads(Path("out.json").read_text())["traceEvents"]
    slices = [entry for entry in entries if entry["ph"] == "X"]
    assert {(entry["pid"], entry["tid"]) for entry in slices} <= {(pid, pid), (pid, tid)}
    napper = [entry for entry in slices if entry["tid"] == tid]
    states = "".join({"Running": "R", "Runnable": "w", "Sleeping": "S"}.get(entry["name"], "")
                     for entry in napper)
    assert "RSwR" in states and "RR" not in states
    for before, after in zip(napper, napper[1:]):
        assert before["ts"] + before["dur"] == pytest.approx(after["ts"], abs=0.01)
    assert {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid,
            "args": {"name": "napper"}} in entries


def test_text_arrives_live_and_a_closed_pipe_ends_the_trace(start, steps):
    target = Target(start, steps, "wait", "name=\x1b[2J\n", "seek=1", "wait", "seek=1", "wait")
    tracing = Tracing(start, *SEEKS, "-p", target.pid, output="-", stdout=subprocess.PIPE)
    target.go()
    assert tracing.process.stdout.readline().split()[0] == b"?[2J?-%d" % target.pid
    tracing.process.stdout.close()
    target.go()
    assert tracing.process.wait(TIMEOUT_S) == 0


def test_a_duration_ends_the_trace_and_the_command(steps, agent):
    _, stats, _ = trace(*SEEKS, "--duration", "50ms", "--", steps, "nap=100000",
                        program=agent.client)
    assert stats["end_reason"] == "duration" and stats["duration_ns"] >= 50e6


def test_a_one_shot_trace_ends_when_the_fifo_is_full_and_loses_nothing(start, steps):
    target = Target(start, steps, "wait", "seek=20000", "wait")
    tracing = Tracing(start, *SEEKS, "--one-shot", "--fifo-size", "128K", "-p", target.pid)
    target.go()
    events, stats = tracing.wait()
    assert stats["end_reason"] == "full" and stats["lost"] <= 1  # one may be half written
    assert len(events) > 1000 and offsets(events) == list(range(len(events)))


def test_a_killed_agent_leaves_the_events_so_far_and_no_instance(start, steps, agent):
    target = Target(start, steps, "wait", "seek=100", "wait")
    tracing = Tracing(start, *SEEKS, "--format", "jsonl", "-o", "-", "-p", target.pid,
                      program=agent.client, stdout=subprocess.PIPE)
    ours = instances_of(agent.pid)
    target.go()
    assert all(tracing.process.stdout.readline() for _ in range(100))
    assert not Path("out.jsonl").exists()
    agent.process.kill()
    agent.process.wait()
    events, stats = tracing.wait(status=1)
    assert offsets(events) == list(range(100)) and stats["end_reason"] == "failure"
    assert "keeping what was captured" in tracing.log.read_text()
    assert ours
    wait_until(lambda: not ours & instances())


def test_a_killed_client_leaves_nothing_behind(start, steps, agent):
    descriptors = agent.fd_count()
    target = Target(start, steps, "wait")
    tracing = Tracing(start, *SEEKS, "-p", target.pid, program=agent.client)
    ours = instances_of(agent.pid)
    tracing.process.kill()
    wait_until(lambda: agent.fd_count() == descriptors and not children_of(agent.pid))
    assert ours and not ours & instances()
    assert not list(Path().glob("out*")) and not list(Path().glob(".sonde*"))


def test_the_next_agent_removes_abandoned_instances_and_only_those(start, steps, agent):
    target = Target(start, steps, "wait", "seek=10")
    victim = Agent(start, name="victim")
    Tracing(start, *SEEKS, "-p", target.pid, program=victim.client).log.unlink()
    abandoned, [helper] = instances_of(victim.pid), children_of(victim.pid)
    os.mkdir("live")
    os.chdir("live")
    tracing = Tracing(start, *SEEKS, "-p", target.pid, program=agent.client)
    live = instances_of(agent.pid)
    victim.process.send_signal(signal.SIGSTOP)
    os.kill(helper, signal.SIGSTOP)
    victim.process.kill()
    victim.process.wait()
    assert abandoned and abandoned <= instances()
    os.kill(helper, signal.SIGKILL)

    def restart():  # the kernel lets go of a dead agent's files a moment after its exit
        run("unshare", "-pf", "--mount-proc", SONDED, "--stdio", input="",
            env={**os.environ, "LSAN_OPTIONS": "detect_leaks=0"})
        return not abandoned & instances()

    wait_until(restart)
    assert live and live <= instances()
    target.go()
    assert offsets(tracing.wait()[0]) == list(range(10))


def test_an_agent_that_shuts_down_finishes_the_trace_first(start, steps, agent):
    target = Target(start, steps, "wait", "seek=10", "say", "wait")
    tracing = Tracing(start, *SEEKS, "-p", target.pid, program=agent.client)
    ours = instances_of(agent.pid)
    target.go()
    target.hear()
    agent.stop()
    assert offsets(tracing.wait()[0]) == list(range(10))
    assert ours and not ours & instances()


def test_the_list_is_the_kernels():
    available = in_tracefs("cat available_events").split()
    assert sonde("trace", "--list").stdout.split() == available
    assert json.loads(sonde("trace", "--list", "sched_wak*", "--json").stdout) == [
        name for name in available if ":sched_wak" in name]


@pytest.mark.parametrize("argv, status, error_text", [
    (("-e", "sched:nonesuch"), 1, "no event that matches 'sched:nonesuch'"),
    (("-e", "../../ftrace/print"), 1, "no event that matches"),
    ((*SEEKS, "--filter", "nonesuch == 1"), 1, "sys_enter_lseek: Field not found"),
    ((*SEEKS, "--buffer-size", "1"), 1, "each CPU's buffer must be from 8 to"),
    ((*SEEKS, "--fifo-size", "1G"), 1, "from 128 KiB to 256 MiB"),
    ((*SEEKS, "--fifo-size", "lots"), 2, "'lots' is not a size"),
    ((*SEEKS, "-o", "missing/out.txt"), 1, "its folder does not exist"),
    ((*SEEKS, "-o", "out.html"), 2, "cannot tell the format"),
    (("--filter", "fd == 1", *SEEKS), 2, "follows the -e"),
    ((), 2, "name an event"),
])
def test_a_bad_request_names_its_cause_and_runs_nothing(argv, status, error_text):
    Path("out.jsonl").write_text("precious")
    done = sonde("trace", "-o", "out.jsonl", *argv, "--", "touch", "ran", check=False)
    assert done.returncode == status and error_text in done.stderr
    assert os.listdir() == ["out.jsonl"] and Path("out.jsonl").read_text() == "precious"


def test_a_programs_data_needs_the_debug_right_and_file_names_do_not(start):
    plain = Agent(start, "--allow", "execute").client
    command = ("--", "sh", "-c", "echo hush >some-file")
    done = run(*plain, "trace", "-e", "sys_enter_write", "--filter", 'buf.ustring ~ "h*"', *command,
               check=False)
    assert done.returncode == 1 and "--allow debug" in done.stderr
    kernel_copies = "syscall_user_buf_size" in in_tracefs("ls")
    assert ("hush" in str(trace("-e", "sys_enter_write", *command)[0])) == kernel_copies
    events, _, done = trace("-e", "sys_enter_write", *command, program=plain)
    assert [event["fields"]["count"] for event in events] == [5] and "hush" not in str(events)
    assert ("--allow debug" in done.stderr) == kernel_copies
    events, _, done = trace("-e", "sys_enter_openat", *command, program=plain)
    assert ("some-file" in str(events)) == kernel_copies and "--allow debug" not in done.stderr


def test_an_empty_cgroup_is_not_taken_for_the_whole_machine(cgroup):
    done = sonde("trace", *SEEKS, "--filter", "fd == 778", "--cgroup", cgroup, "--duration", "1ms",
                 check=False)
    assert done.returncode == 1 and "the cgroup has no threads" in done.stderr


def test_pids_of_another_namespace_are_refused_and_not_mistaken():
    done = run("unshare", "-pf", "--mount-proc", SONDE, "trace", *SEEKS, "--filter", "fd == 778",
               "--", "true", check=False, env={**os.environ, "LSAN_OPTIONS": "detect_leaks=0"})
    assert done.returncode == 1 and "pid namespace" in done.stderr


def test_an_ordinary_user_is_told_what_is_needed(ordinary):
    done = run(*ordinary.sonde, "trace", *SEEKS, "--", "true", check=False)
    assert done.returncode == 1 and "run it as root" in done.stderr
    assert "may not use tracefs" in run(*ordinary.sonde, "doctor", check=False).stdout


@pytest.mark.slow  # beside other tests, trace-cmd sometimes leaves no file
def test_the_benchmark_compares_with_trace_cmd_and_leaves_no_instance(start):
    bench = start(SONDE, "bench", "trace", "-r", 1, "--duration", "10ms", stdout=subprocess.PIPE)
    report = bench.communicate(timeout=TIMEOUT_S)[0].decode()
    assert bench.returncode == 0 and re.search(r"trace-cmd record +[\d.,]+ ", report)
    assert f"sonde-bench-{bench.pid}" not in instances()
