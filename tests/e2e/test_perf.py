"""sonde perf, with the real perf. No test watches the whole machine."""
import json
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest

from support import (SLOWNESS, SONDE, SONDED, TIMEOUT_S, Agent, build, needs_root, run, sonde,
                     wait_for_cpu, wait_until)

WRONG_ID = "0123456789abcdef" * 2
# Samples of 16 KiB and more, so that every buffer on the way fills at once.
FLOOD = ("--call-graph", "dwarf,16K", "-F", 2000)


def samples(path="perf.data", sort="comm"):
    """Sample counts, as stock perf report gives them. It must find nothing wrong with the file."""
    done = run("perf", "report", "-i", path, "--stdio", "--no-children", "-g", "none", "-q",
               "--no-inline", "-F", f"sample,{sort}", "-t", "|")
    assert not re.search("unexpected|failed|incompatible", done.stderr), done.stderr
    rows = [line.split("|") for line in done.stdout.splitlines() if "|" in line]
    return {name.strip().removeprefix("[.] "): int(count) for count, name in rows}


def counts(text):
    return {row[2].split(":u")[0]: float(row[0]) for row in
            (line.split(",") for line in text.splitlines()) if re.match(r"\d", row[0])}


def refusal(*argv, status=1, **options):
    done = run(*argv, check=False, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert not Path("perf.data").exists()
    return done.stderr


def children(pid):
    """Zombies included."""
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def wait_until_blocked_writing(pid):
    wait_until(lambda: "pipe_write" in Path(f"/proc/{pid}/wchan").read_text(), "perf to block")


def agent_with_perf(start, script):
    """An agent whose `perf` is this shell script, in which $PERF is the real one."""
    Path("bin").mkdir()
    Path("bin/perf").write_text(f"#!/bin/sh\nPERF={shutil.which('perf')}\n{script}\n")
    Path("bin/perf").chmod(0o755)
    return Agent(start, "--allow", "execute", program=("env", f"PATH={Path.cwd()}/bin:/bin", SONDED))


class Run:
    """A `sonde perf` that is attached and running in the background."""

    def __init__(self, start, client, *argv, name="perf", output=None, **options):
        self.log, self.data = Path(f"{name}.log"), Path(f"{name}.data")
        with self.log.open("w") as log:
            self.process = start(*client, "perf", argv[0], "-o", output or self.data, *argv[1:],
                                 stderr=log, **options)
        wait_until(lambda: "is attached" in self.log.read_text() or self.process.poll() is not None)
        assert "is attached" in self.log.read_text(), self.log.read_text()
        found = re.search(r"its id is (\w+)", self.log.read_text())
        self.id = found and found[1]

    def wait(self, status=0):
        assert self.process.wait(TIMEOUT_S) == status, self.log.read_text()
        return self.log.read_text()

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.wait()


@pytest.fixture
def busy(start, chain):
    return start(chain).pid


@pytest.fixture
def idle(start):
    return start("sleep", 1000).pid


@pytest.mark.parametrize("form", [(), ("--collect",), ("--direct",)])
def test_stock_perf_report_reads_the_file(chain, form):
    sonde("perf", "record", *form, "-F", 1000, "--", chain, 200 * SLOWNESS)
    by_symbol = {name: count for name, count in samples(sort="sym").items() if "[k]" not in name}
    assert by_symbol["inner"] > 0.8 * sum(by_symbol.values()) > 100 / SLOWNESS
    assert stat.S_IMODE(os.stat("perf.data").st_mode) == 0o600
    assert os.listdir() == ["perf.data"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_command_waits_until_perf_is_attached(start, is_remote):
    """It touches its pages at once, and perf is slow to start, yet every fault is counted."""
    agent = agent_with_perf(start, 'sleep 0.3; exec $PERF "$@"')
    client = agent.client if is_remote else ("env", f"PATH={Path.cwd()}/bin:/bin", SONDE)
    done = run(*client, "perf", "stat", "--csv", "-e", "page-faults", "--",
               build("programs/touch_pages.c", "touch"), 5000)
    assert 5000 <= counts(done.stdout)["page-faults"] < 5500


def test_a_command_keeps_its_status_and_its_output_stays_out_of_the_data(chain):
    done = sonde("perf", "record", "-o", "-", "--", "sh", "-c", f"echo noise; {chain} 50; exit 7",
                 check=False, text=False)
    assert done.returncode == 7 and b"noise" in done.stderr
    Path("piped.data").write_bytes(done.stdout)
    assert samples("piped.data")["chain"] > 10
    assert "cannot run 'absent'" in refusal(SONDE, "perf", "record", "--", "absent", status=127)


def test_the_duration_ends_the_run_and_its_command():
    done = sonde("perf", "stat", "--collect", "--duration", "200ms", "--", "sleep", 1000)
    assert float(re.search(r"([\d.]+) seconds time elapsed", done.stdout)[1]) >= 0.2


@pytest.mark.parametrize("form", ["-p", "-t", "--name"])
def test_only_the_target_is_recorded_and_ctrl_c_keeps_the_data(start, chain, form):
    name = f"burn-{os.getpid()}"
    shutil.copy(chain, name)
    start(chain)
    pid = start(f"./{name}").pid
    running = Run(start, (SONDE,), "record", form, name if form == "--name" else pid)
    wait_for_cpu(pid, 0.05)
    assert not running.data.exists()
    running.interrupt()
    assert list(samples()) == [name]


@pytest.mark.parametrize("flags, expected", [((), True), (("-i",), False)])
def test_children_are_followed_unless_told_otherwise(chain, flags, expected):
    sonde("perf", "record", *flags, "--", "sh", "-c", f"{chain} 50; true")
    assert ("chain" in samples()) == expected


def test_the_run_ends_with_its_target_and_a_command_can_set_the_duration(start, idle):
    assert "task-clock" in sonde("perf", "stat", "-p", idle, "--", "true").stdout
    running = Run(start, (SONDE,), "stat", "-p", idle)
    os.kill(idle, signal.SIGKILL)
    running.wait()
    assert "task-clock" in running.data.read_text()


def test_counts_are_streamed_as_they_are_produced(start, busy):
    running = Run(start, (SONDE,), "stat", "--json", "-I", 20, "-e", "task-clock", "-p", busy,
                  output="-", stdout=subprocess.PIPE)
    assert [json.loads(running.process.stdout.readline())["event"] for _ in range(2)] == [
        "task-clock"] * 2
    running.interrupt()


@needs_root
def test_a_cgroup_and_the_machine_become_arguments_that_perf_accepts(start):
    """--dry-run makes the real perf check its arguments and record nothing."""
    agent = agent_with_perf(start, 'exec $PERF "$@" --dry-run')
    mount = re.search(r"^\S+ (\S+) cgroup2 ", Path("/proc/mounts").read_text(), re.M)[1]
    cgroup = Path(mount) / f"sonde-perf-{os.getpid()}"
    cgroup.mkdir()
    try:
        for target, arguments in [
            (("--cgroup", cgroup), f"--event=cycles --all-cpus --cgroup={cgroup.name}"),
            (("-a", "-C", "0"), "--all-cpus --cpu=0"),
        ]:
            assert "ended early with status 0" in refusal(*agent.client, "perf", "record", *target)
            assert agent.log.read_text().rstrip().endswith(arguments)
    finally:
        cgroup.rmdir()


@needs_root
def test_tracepoints_are_recorded_and_can_be_collected(start):
    """tracefs need not be mounted, and is not mounted afterwards."""
    script = ("umount -q /sys/kernel/tracing; mount --make-rshared /; \"$@\" && "
              "ls /sys/kernel/tracing")
    done = run("unshare", "-m", "sh", "-c", script, "-", SONDE, "perf", "record", "--max-size",
               "8MiB", "-e", "syscalls:sys_enter_write", "--", "dd", "if=/dev/zero", "of=/dev/null",
               "count=300", "status=none")
    assert samples()["dd"] == 300 and done.stdout == ""


@pytest.mark.parametrize("argv, frames", [
    ((), "inner"), (("-g",), r"inner\n\s"), (("--call-graph", "dwarf"), r"outer\s+\w+ main")])
def test_an_ordinary_user_can_record_its_own_command(ordinary, chain, argv, frames):
    run(*ordinary.sonde, "perf", "record", *argv, "-F", 999, "-o", "own.data", "--", chain, 50)
    shutil.copy("own.data", "perf.data")
    assert samples()["chain"] > 10
    assert re.search(frames, run("perf", "script", "--no-inline", "-F", "ip,sym").stdout)


@needs_root
def test_an_ordinary_user_is_told_why_anothers_process_is_refused(ordinary, idle):
    assert "run the agent as root" in refusal(*ordinary.sonde, "perf", "record", "-p", idle)


def test_an_ordinary_user_can_run_the_benchmark(ordinary):
    text = run(*ordinary.sonde, "bench", "perf", "-r", 1, "--duration", "10ms").stdout
    assert re.search(r"sonde perf record --collect +\d", text), text


def test_perfs_own_flags_choose_the_format_of_counts():
    count = ("-e", "page-faults", "--", "true")
    assert re.match(r"\d+,,page-faults", sonde("perf", "stat", "-x,", *count).stdout)
    assert '"event" : "page-faults' in sonde("perf", "stat", "-j", *count).stdout
    assert "only separator" in sonde("perf", "stat", "-x;", *count, check=False).stderr


def test_stop_takes_the_id_and_a_restart_works_at_once(start, agent, busy):
    ids = set()
    for _ in range(3):
        running = Run(start, agent.client, "record", "-p", busy, name=f"run{len(ids)}")
        ids.add(running.id)
        wait_for_cpu(busy, 0.03)
        run(*agent.client, "perf", "stop", running.id)
        assert children(agent.pid) == []
    running.wait()
    assert len(ids) == 3 and {len(id) for id in ids} == {32}
    assert samples(running.data)["chain"] > 0
    assert not any(id in agent.log.read_text() for id in ids)


def test_the_stream_ends_only_after_perf_is_reaped(start, idle):
    """This perf closes its output long before it exits."""
    agent = agent_with_perf(start, "echo counts; echo ack >&4; exec sleep 0.3 >&- 2>&- 4>&-")
    for _ in range(2):
        assert run(*agent.client, "perf", "stat", "-p", idle).stdout == "counts\n"
        assert children(agent.pid) == []


def test_a_wrong_id_or_nothing_running_is_an_error_that_disturbs_nothing(start, agent, busy):
    assert "no streamed perf run is going" in refusal(*agent.client, "perf", "stop", WRONG_ID)
    running = Run(start, agent.client, "record", "-p", busy)
    perf = children(agent.pid)
    for wrong in (WRONG_ID, running.id[:-1] + ("1" if running.id[-1] == "0" else "0")):
        assert "no perf run has this id" in refusal(*agent.client, "perf", "stop", wrong)
    wait_for_cpu(busy, 0.05)
    assert children(agent.pid) == perf and running.process.poll() is None
    run(*agent.client, "perf", "stop", running.id.upper())
    running.wait()
    assert samples()["chain"] > 0
    assert "no streamed" in run(*agent.client, "perf", "stop", running.id, check=False).stderr


def test_one_streamed_run_goes_at_a_time_unless_asked_otherwise(start, agent, idle):
    first = Run(start, agent.client, "stat", "-p", idle, name="first")
    assert "another streamed perf run" in refusal(*agent.client, "perf", "record", "--", "touch", "x")
    assert not Path("x").exists()
    run(*agent.client, "perf", "stat", "--collect", "--duration", "50ms", "-p", idle)
    second = Run(start, agent.client, "stat", "--concurrent", "-p", idle, name="second")
    run(*agent.client, "perf", "stop", second.id)
    second.wait()
    assert first.process.poll() is None and agent.task_count() == 1
    first.interrupt()


def test_the_number_of_runs_is_limited(start, idle):
    agent = agent_with_perf(start, "echo ack >&4; exec sleep 1000")
    for number in range(8):
        Run(start, agent.client, "stat", "--concurrent", "-p", idle, name=f"run{number}")
    assert "8 perf runs" in refusal(*agent.client, "perf", "stat", "--collect", "-p", idle)


def test_a_perf_that_outlasts_the_grace_period_is_killed(start, agent, idle):
    Path("perf.data").write_text("older")
    running = Run(start, agent.client, "record", "--grace", "200ms", "-p", idle)
    os.kill(children(agent.pid)[0], signal.SIGSTOP)
    asked = time.monotonic()
    run(*agent.client, "perf", "stop", running.id)
    assert time.monotonic() - asked >= 0.2 and children(agent.pid) == []
    assert "within 200 ms of SIGINT and was killed" in running.wait(1)
    assert Path("perf.data").read_text() == "older"
    run(*agent.client, "perf", "record", "--duration", "50ms", "-p", idle)
    assert Path("perf.data").read_bytes().startswith(b"PERFILE2")


@pytest.mark.parametrize("form", [("record",), ("stat",), ("stat", "--collect"),
                                  ("record", "--direct")])
def test_perfs_error_is_an_error_and_never_data_and_a_restart_works(agent, idle, form):
    error = refusal(*agent.client, "perf", *form, "-o", "-", "-e", "no-such-event", "-p", idle)
    assert "perf failed with status 129: event syntax error: 'no-such-event'" in error
    assert "Usage" not in error and children(agent.pid) == []
    assert run(*agent.client, "perf", *form, "-o", "-", "--duration", "50ms", "-p", idle,
               text=False).stdout


@pytest.mark.parametrize("form", [(), ("--collect",)])
def test_a_perf_that_dies_leaves_no_file(start, agent, idle, form):
    running = Run(start, agent.client, "record", *form, "-p", idle)
    os.kill(children(agent.pid)[0], signal.SIGKILL)
    assert "perf was killed by signal 9" in running.wait(1)
    assert not running.data.exists()


def test_a_command_outlives_a_perf_that_fails(start, agent):
    running = Run(start, agent.client, "record", "--", "sh", "-c", "touch began; read x; exit 7",
                  stdin=subprocess.PIPE)
    wait_until(Path("began").exists)
    os.kill(int(re.search(r"process (\d+) runs perf", agent.log.read_text())[1]), signal.SIGKILL)
    wait_until(lambda: "was not written" in running.log.read_text())
    running.process.stdin.close()
    running.wait(7)


def test_ctrl_c_before_perf_is_attached_runs_nothing(start):
    agent = agent_with_perf(start, "exec sleep 1000")
    client = start(*agent.client, "perf", "record", "--", "touch", "x", stderr=subprocess.PIPE)
    wait_until(lambda: "runs perf" in agent.log.read_text())
    client.send_signal(signal.SIGINT)
    assert b"cancelled before perf was attached" in client.communicate(timeout=TIMEOUT_S)[1]
    wait_until(lambda: not children(agent.pid))
    assert not Path("x").exists() and not Path("perf.data").exists()


def test_a_client_that_vanishes_leaves_no_perf_and_no_descriptor(start, agent, idle):
    before = agent.fd_count()
    for form in ("--concurrent", "--collect", "--direct"):
        Run(start, agent.client, "record", form, "-p", idle).process.kill()
        wait_until(lambda: not children(agent.pid) and agent.fd_count() == before)
    assert sorted(os.listdir()) == ["agent.log", "agent.sock", "perf.log"]


def test_shutdown_keeps_the_data(start, agent, busy):
    running = Run(start, agent.client, "record", "-p", busy)
    wait_for_cpu(busy, 0.05)
    agent.stop()
    assert "shutting down" in running.wait()
    assert samples()["chain"] > 0


def test_perf_dies_with_a_killed_agent(start, agent, idle):
    running = Run(start, agent.client, "record", "--direct", "-p", idle)
    perf = os.pidfd_open(children(agent.pid)[0])
    agent.process.kill()
    agent.process.wait()
    assert "perf.data was not written" in running.wait(1)
    assert select.select([perf], [], [], TIMEOUT_S)[0]


def test_a_stalled_client_holds_perf_back_but_not_a_stop_or_a_restart(start, agent, busy):
    running = Run(start, agent.client, "record", *FLOOD, "-p", busy, name="slow")
    running.process.send_signal(signal.SIGSTOP)
    wait_for_cpu(busy, 0.2)
    wait_until_blocked_writing(children(agent.pid)[0])
    run(*agent.client, "perf", "stop", running.id)
    run(*agent.client, "perf", "stat", "--duration", "50ms", "-p", busy)
    running.process.send_signal(signal.SIGCONT)
    running.wait()
    assert 0 < running.data.stat().st_size < 4 << 20  # of more than 6 MiB that were sampled
    assert samples(running.data)["chain"] > 10


def test_a_passed_descriptor_is_perfs_own_output(start, agent, busy):
    running = Run(start, agent.client, "record", "--direct", "-F", 100, "-p", busy, output="-",
                  stdout=subprocess.PIPE, pipesize=1 << 20)
    perf, pipe = children(agent.pid)[0], running.process.stdout
    assert pipe.read(8) == b"PERFILE2"
    assert os.stat(f"/proc/{perf}/fd/1").st_ino == os.fstat(pipe.fileno()).st_ino
    pipe.close()
    wait_for_cpu(busy, 0.05)
    running.process.send_signal(signal.SIGINT)
    assert "the reader of perf's output has gone" in running.wait(1)


def test_a_descriptor_that_cannot_work_is_refused(start, agent, idle):
    record = ("perf", "record", "--direct", "--duration", "50ms", "-p", idle)
    Path("token").write_text("0123456789abcdef0123456789abcdef")
    Path("token").chmod(0o600)
    tcp = Agent(start, "--token-file", "token", address="tcp:127.0.0.1:0", name="tcp")
    assert "Unix socket" in refusal(*tcp.client, "--token-file", "token", *record)
    assert "could not write" in refusal(*agent.client, *record, "-o", "/dev/full")
    for flags, cause in [(os.O_RDONLY, "not open for writing"),
                         (os.O_WRONLY | os.O_NONBLOCK, "non-blocking")]:
        with open(os.open("/dev/null", flags)) as output:
            client = start(*agent.client, *record, "-o", "-", stdout=output, stderr=subprocess.PIPE)
        assert cause in client.communicate(timeout=TIMEOUT_S)[1].decode()


@needs_root
@pytest.mark.parametrize("form", [(), ("--direct",)])
def test_a_disk_that_fills_is_an_error_and_leaves_no_file(busy, form):
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=256k none disk && "$@"; status=$?; ls -A disk; exit $status'
    assert "No space left" in refusal("unshare", "-m", "sh", "-c", script, "-", SONDE, "perf",
                                      "record", *form, *FLOOD, "-o", "disk/out", "-p", busy)


def test_the_output_is_checked_first_and_a_link_is_followed(idle):
    assert "folder does not exist" in refusal(SONDE, "perf", "stat", "-o", "a/b", "--", "touch", "x")
    assert not Path("x").exists()
    Path("link").symlink_to("counts.txt")
    sonde("perf", "stat", "-o", "link", "--", "true")
    assert Path("link").is_symlink() and "task-clock" in Path("counts.txt").read_text()


def test_collected_data_stops_at_its_limit_and_can_still_be_read(busy):
    done = sonde("perf", "record", "--max-size", "3M", *FLOOD, "-p", busy)
    assert "size limit" in done.stderr
    assert (3 << 20) - 20000 < os.stat("perf.data").st_size <= 3 << 20
    assert samples()["chain"] > 10
    os.remove("perf.data")
    for tool in ("record", "stat"):
        assert "larger than the limit of 100 bytes" in refusal(
            SONDE, "perf", tool, "--max-size", 100, "--duration", "50ms", "-p", busy)


def test_raw_stacks_need_the_debug_right(start, chain, idle):
    plain = Agent(start)
    assert "--allow debug" in refusal(*plain.client, "perf", "record", "--call-graph", "dwarf",
                                      "-p", idle)
    assert "--call-graph" in refusal(*plain.client, "perf", "record", "-e",
                                     "software/config=0,call-graph=dwarf/", "-p", idle)
    assert "--allow debug" in refusal(*plain.client, "perf", "record", "-e", "syscalls:*_write",
                                      "-p", idle)
    assert "runs perf" not in plain.log.read_text()
    sonde("perf", "record", "--call-graph", "dwarf", "-F", 500, "--", chain, 50)
    stacks = run("perf", "script", "--no-inline", "-F", "ip,sym").stdout
    assert re.search(r"inner\s+\w+ outer\s+\w+ main", stacks)
    assert "ustack" in run("perf", "report", "-D").stdout


@needs_root
def test_perf_is_confined(start, busy):
    Path(".perfconfig").write_text("[record]\ncall-graph = dwarf\n")
    agent = Agent(start, program=("env", f"HOME={Path.cwd()}", "DEBUGINFOD_URLS=file:///nowhere",
                                  f"PERF_CONFIG={Path.cwd()}/.perfconfig", SONDED))
    running = Run(start, agent.client, "record", "-p", busy)
    wait_for_cpu(busy, 0.03)
    perf = Path(f"/proc/{children(agent.pid)[0]}")
    status = dict(line.split(":\t", 1) for line in (perf / "status").read_text().splitlines())
    assert status["Uid"].split() == status["Gid"].split() == ["65534"] * 4
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    allowed = sum(1 << bit for bit in (2, 14, 19, 34, 38))
    if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 2:
        allowed |= 1 << 21
    assert int(status["CapPrm"], 16) == int(status["CapBnd"], 16) == allowed
    assert re.search(r"core file size +0 +0", (perf / "limits").read_text())
    assert re.search(r"data size +4294967296 +4294967296", (perf / "limits").read_text())
    assert not re.search(rb"DEBUGINFOD|sonde-test", (perf / "environ").read_bytes())
    links = [os.readlink(fd) for fd in (perf / "fd").iterdir()]
    assert not [link for link in links if re.search("socket|io_uring|sonde-test", link)]
    running.interrupt()
    dump = run("perf", "report", "-D").stdout
    assert "PERF_RECORD_SAMPLE" in dump and "ustack" not in dump


def test_perf_cannot_make_a_socket(start, idle):
    agent = agent_with_perf(start, "/usr/bin/python3 -c 'import socket; socket.socket()' 2>&1 "
                                   "| tail -n 1 >&2; exit 1")
    assert "Operation not permitted" in refusal(*agent.client, "perf", "stat", "-p", idle)


def test_perf_mem_records_or_says_why_it_cannot(chain):
    done = sonde("perf", "mem", "--", chain, 50, check=False)
    if run("perf", "mem", "record", "-e", "list", check=False).returncode == 0:
        assert done.returncode == 0 and samples(), done.stderr
    else:
        assert done.returncode == 1 and not Path("perf.data").exists()
        assert "(perf mem needs a CPU" in done.stderr


def test_a_missing_perf_is_named(start, idle):
    agent = Agent(start, program=("env", "PATH=/nowhere", SONDED))
    assert "install it" in refusal(*agent.client, "perf", "stat", "-p", idle)
    assert "perf is not in the agent's PATH" in run(*agent.client, "doctor", check=False).stdout


@pytest.mark.parametrize("argv, status, cause", [
    ((), 2, "record, stat, mem or stop"),
    (("record",), 2, "name a target"),
    (("stat", "-F", "99", "true"), 2, "not for perf stat"),
    (("stat", "--pre", "touch x", "true"), 2, "--pre is not an option"),
    (("record", "--call-graph", "all", "true"), 2, "not a call graph"),
    (("record", "--collect", "--direct", "true"), 2, "only for a streamed run"),
    (("stop", "12"), 2, "32 hexadecimal digits"),
    (("record", "-e", "--output=x", "true"), 1, "are refused"),
    (("record", "-e", "program.o", "true"), 1, "cannot name a file"),
    (("record", "-C", "0", "true"), 1, "use -C with -a"),
    (("record", "--max-size", "65M", "true"), 1, "at most 64 MiB"),
    (("record", "-p", "2147483647"), 1, "no process 2147483647"),
    (("record", "--name", "no-such-name"), 1, "no process is named"),
])
def test_bad_input_is_named(argv, status, cause):
    assert cause in refusal(SONDE, "perf", *argv, status=status)
