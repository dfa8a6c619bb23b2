"""Planted waits, as a recorder in wall mode keeps them: their times, their stacks and their causes."""
import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from recorders import Recorder
from support import FIXTURES, Recording, build, needs_root, run, sonde, wait_until

pytestmark = needs_root
MS = 1_000_000
CLOCKS_NS = 2 * MS  # the agent reads two clocks to turn its own into Unix time
VICTIM = ";start_thread;victim;handle_request;"


@pytest.fixture(scope="session")
def spikes(programs):
    return build("waits/spikes.c", programs / "spikes", "-D_GNU_SOURCE -pthread")


class Service:
    """A fixture that plants a wait for each line that it is sent."""

    def __init__(self, start, *argv):
        self.process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.pid, self.victim = self.process.pid, int(self.process.stdout.readline())

    def spike(self):
        self.process.stdin.write("\n")
        return [int(word) for word in self.process.stdout.readline().split()]


def listed(path="dump.sonde"):
    waits = json.loads(sonde("waits", "--json", path).stdout)["waits"]
    for side in waits + [wait["waker"] for wait in waits if wait["waker"]]:
        side["stack"] = ";".join(side["stack"]) + ";"
    return waits


def dumped(recorder, *window):
    recorder.ask("dump", "-o", "dump.sonde", "--stats", "dump.json", *window)
    return listed()


def troubles():
    return json.loads(Path("dump.json").read_text())["troubles"]


def recording(start, service, *argv, **options):
    recorder = Recorder(start, **options)
    recorder.said = recorder.ask("start", "--mode", "wall", "-p", service.pid, *argv).stderr
    return recorder


def end(wait):
    return wait["start_unix_ns"] + wait["duration_ns"]


def during(waits, service, spike):
    """The victim's waits that lie within its call."""
    return [wait for wait in waits if wait["tid"] == service.victim and wait["state"] != "runnable"
            and spike[0] - CLOCKS_NS <= wait["start_unix_ns"] and end(wait) <= spike[3] + CLOCKS_NS
            and "handle" in wait["stack"]]


def planted(waits, service, spike):
    """The one that covers the time for which the victim was seen to be blocked."""
    [wait] = during(waits, service, spike)
    assert wait["start_unix_ns"] <= spike[1] + CLOCKS_NS and end(wait) >= spike[2] - CLOCKS_NS
    assert end(wait) + wait["runnable_ns"] <= spike[3] + CLOCKS_NS
    assert wait["state"] == "sleeping" and not wait["unfinished"]
    return wait


@pytest.mark.parametrize("argv, kernel, waker", [
    (["mutex"], "futex_wait", ";main;hold_mutex;"),
    (["rwlock"], "futex_wait", ";main;hold_rwlock;"),
    (["pipe"], "pipe_read", ";main;answer_late;"),
    (["pipe", "peer"], "pipe_read", ";answer_late;"),
    (["unix", "peer"], "unix_stream_read", ";answer_late;"),
    (["tcp", "peer"], "tcp_recvmsg", ";answer_late;"),
], ids=lambda value: "-".join(value) if isinstance(value, list) else "")
def test_a_dump_has_each_spike_with_the_function_that_ended_it(start, spikes, argv, kernel, waker):
    service = Service(start, spikes, *argv)
    recorder = recording(start, service)
    truth = [service.spike() for _ in range(2)]
    waits = dumped(recorder)
    for spike in truth:
        wait = planted(waits, service, spike)
        assert re.search(f"{VICTIM}.*{kernel}.*;__schedule[^;]*;(finish_task_switch[^;]*;)?$", wait["stack"])
        assert re.search(f"^_start;.*{waker}.*;try_to_wake_up[^;]*;$", wait["waker"]["stack"])
        assert wait["waker"]["comm"] == ("peer" if "peer" in argv else "spikes")
    assert "wakers" not in recorder.said and "waits_lost" not in troubles()


def test_a_timer_is_no_waker_whatever_it_interrupts(start, spikes, chain):
    cpu = min(os.sched_getaffinity(0))
    service = Service(start, "taskset", "-c", cpu, spikes, "timer")
    service.pid = f"{service.pid},{start('taskset', '-c', cpu, chain).pid}"
    recorder = recording(start, service)

    # The kernel can skip the program of a wake-up. A thread can also be preempted just before it sleeps.
    def with_cause():
        spike = service.spike()
        waits = during(dumped(recorder), service, spike)
        assert all(wait["cause"] != "unknown" for wait in waits) or troubles()["wakers_lost"]
        return [wait for wait in waits if wait["cause"] != "unknown" and wait["duration_ns"] > 40 * MS]
    [wait] = wait_until(with_cause)
    assert (wait["cause"], wait["waker"]) == ("timer", None)


def test_a_sleep_never_passes_for_a_wait_for_a_cpu():
    """Not even one whose wake-up the kernel did not report."""
    sonde("waits", "-o", "dump.sonde", "--", build("waits/naps.c", "naps", "-D_GNU_SOURCE -pthread"))
    delays = dict(map(int, line.split()) for line in Path("delays").read_text().splitlines())
    naps = [wait for wait in listed() if ";nap;" in wait["stack"] and ";do_nanosleep;" in wait["stack"]]
    assert len(naps) > len(delays) / 2
    assert not [wait for wait in naps if wait["state"] == "runnable"
                and wait["duration_ns"] > delays[wait["tid"]] + 25 * MS]


def test_nothing_is_shown_of_a_waker_outside_the_target(start, spikes):
    service = Service(start, spikes, "pipe", "stranger")
    recorder = recording(start, service)
    spike = service.spike()
    wait = planted(dumped(recorder), service, spike)
    assert "outside" in wait["cause"] and wait["waker"] is None
    assert set(re.findall(b"handle_request|peer|answer_late", Path("dump.sonde").read_bytes())) == {b"handle_request"}


def test_nothing_is_shown_of_the_task_that_an_interrupt_found_running(start, spikes):
    stranger = start("dd", "if=/dev/zero", "of=/dev/null", "bs=8M")
    service = Service(start, spikes, "interrupt", stranger.pid)
    recorder = recording(start, service)

    def stacks():
        truth = [service.spike() for _ in range(3)]
        waits = dumped(recorder)
        return [";".join(wait["interrupt_stack"]) for spike in truth for wait in during(waits, service, spike)
                if (wait["cause"], wait["waker"]) == ("interrupt", None)]
    for stack in wait_until(stacks):
        assert "try_to_wake_up" in stack and not re.search("read_zero|vfs_", stack)


def test_a_slow_fsync_leads_to_the_file_system(start, spikes):
    flags = run("pkg-config", "--cflags", "--libs", "fuse3").stdout
    mount = Path("mount").resolve()
    mount.mkdir()
    disk = start("unshare", "-m", build("waits/slow_disk.c", "slow_disk", f"-D_GNU_SOURCE {flags}"), mount)
    wait_until(Path(f"/proc/{disk.pid}/root{mount}/file").exists, "the mount")
    service = Service(start, spikes, "fsync", f"/proc/{disk.pid}/root{mount}/file")
    service.pid = f"{service.pid},{disk.pid}"
    recorder = recording(start, service)
    spike = service.spike()
    [wait] = during(dumped(recorder), service, spike)
    assert re.search(f"{VICTIM}_*fsync;.*fuse_fsync", wait["stack"])
    assert wait["waker"]["comm"] == "slow_disk" and "fuse_dev" in wait["waker"]["stack"]


@contextlib.contextmanager
def cpu_quota(service):
    """5 ms in each 100."""
    version_1 = run("findmnt", "-n", "-t", "cgroup", "-O", "cpu", "-o", "TARGET", check=False).stdout.split()
    mount = (version_1 or run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET").stdout.split())[0]
    group = Path(mount) / f"sonde-test-{service.pid}"
    group.mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if version_1 else "cpu.max")).write_text("5000")
        (group / "cgroup.procs").write_text(str(service.pid))
        yield
    finally:
        service.process.kill()
        service.process.wait()
        group.rmdir()


def test_a_cgroup_that_has_used_up_its_quota_is_named_as_the_cause(start, spikes):
    service = Service(start, spikes, "compute")
    recorder = recording(start, service)

    # A busy machine can keep the thread from its CPU as long as its quota does.
    def throttled():
        called, _, _, returned = service.spike()
        return [wait for wait in dumped(recorder) if wait["tid"] == service.victim and "throttl" in wait["cause"]
                and called - CLOCKS_NS <= wait["start_unix_ns"] and end(wait) <= returned + CLOCKS_NS
                and wait["duration_ns"] > (returned - called) / 2]
    with cpu_quota(service):
        [wait] = wait_until(throttled)
    assert wait["state"] == "runnable" and ";victim;compute;" in wait["stack"] and wait["waker"] is None


def joined(recorder, service, holder):
    """Both runtimes wait in timed slices. A lock that is freed between two of them wakes nobody."""
    def whole():
        spike = service.spike()
        return [wait for wait in during(dumped(recorder), service, spike)
                if wait["waker"] and holder in wait["waker"]["stack"] and wait["duration_ns"] > 70 * MS
                and end(wait) >= spike[2] - CLOCKS_NS]
    [wait] = wait_until(whole)
    return wait


def test_a_wait_for_pythons_lock_is_one_wait_with_both_sides_in_python(start):
    service = Service(start, "/usr/bin/python3", FIXTURES / "waits/spikes.py")
    wait = joined(recording(start, service), service, ";serve (spikes.py);")
    assert re.search(r";victim \(spikes.py\);handle_request \(spikes.py\);.*futex_wait", wait["stack"])


def test_a_wait_for_a_monitor_is_one_wait_with_both_sides_in_java(start):
    run("javac", "-J-XX:TieredStopAtLevel=1", "-d", ".", FIXTURES / "waits/Spikes.java")
    service = Service(start, "java", "-XX:+UseSerialGC", "Spikes")
    wait = joined(recording(start, service), service, ";Spikes.main;Spikes.holdMonitor;")
    assert re.search(r";Spikes\$1.run;Spikes.handleRequest;.*futex_wait", wait["stack"])


def test_a_dump_has_the_waits_that_still_go_on_and_later_their_ends(start, spikes):
    service = Service(start, spikes, "mutex")
    recorder = recording(start, service, "--longer-than", "1ms")

    def of_main():
        return [wait for wait in dumped(recorder) if wait["tid"] == service.pid and "fgets;" in wait["stack"]]
    [first] = wait_until(of_main)
    assert first["unfinished"] and first["began_earlier"]
    service.spike()
    [ended] = [wait for wait in of_main() if wait["began_earlier"]]
    assert not ended["unfinished"] and ended["duration_ns"] > first["duration_ns"] and "outside" in ended["cause"]


def test_a_flood_of_long_waits_is_counted_and_does_not_hide_the_spike(start, spikes):
    service = Service(start, spikes, "mutex", 200)
    recorder = recording(start, service)
    wait_until(lambda: dumped(recorder) and troubles().get("waits_thinned"))
    began = time.time()
    spike = service.spike()
    assert ";hold_mutex;" in planted(dumped(recorder, "--from", began), service, spike)["waker"]["stack"]


def test_threads_that_wake_all_at_once_do_not_hide_the_end_of_an_old_wait(start, spikes):
    # They use up the memory that the kernel has ready for threads that are new to the programs.
    def ends():
        service = Service(start, spikes, "mutex", 100)
        recorder = recording(start, service)
        wait_until(lambda: any(wait["cause"] == "timer" for wait in dumped(recorder)))
        service.spike()
        waits = dumped(recorder)
        service.process.kill()
        recorder.stop()
        return [wait for wait in waits if wait["tid"] == service.victim and wait["began_earlier"] and wait["waker"]]
    [wait] = wait_until(ends)
    assert "sem_wait" in wait["stack"] and ";hold_mutex;" in wait["waker"]["stack"]


def test_stored_waits_outlast_the_agent_and_it_goes_on_in_wall_mode(start, spikes):
    service = Service(start, spikes, "mutex")
    recorder = Recorder(start, "--state-dir", "state")
    recorder.ask("start", "--mode", "wall", "--longer-than", "30ms", "-p", service.pid)
    first = service.spike()
    recorder.stop()
    assert Path("state/recorders/default/settings").read_bytes()[:12] == b"SONDEREC\2\0\0\0"
    recorder = Recorder(start, "--state-dir", "state")
    recorder.wait_for("recording")
    second = service.spike()
    waits = dumped(recorder)
    for spike in (first, second):
        assert ";hold_mutex;" in planted(waits, service, spike)["waker"]["stack"]
    assert min(wait["duration_ns"] for wait in waits) >= 30 * MS
    window = dumped(recorder, "--from", second[0] / 1e9)
    assert during(window, service, second) and not during(window, service, first)


def test_without_bpf_waits_have_times_and_that_is_said_once(start, spikes):
    service = Service(start, spikes, "mutex")

    # The agent must get a CPU during the wait to read its stack.
    def seen():
        capture = Recording(start, "--mode", "wall", "--source", "perf", "-p", service.pid, "-o", "dump.sonde")
        spike = service.spike()
        assert capture.stop().stderr.count("no wakers") == 1
        return [(wait, spike) for wait in during(listed(), service, spike)]
    [(wait, spike)] = wait_until(seen)
    assert wait["start_unix_ns"] <= spike[1] + CLOCKS_NS and wait["waker"] is None
    assert spike[2] - CLOCKS_NS <= end(wait) + wait["runnable_ns"] <= spike[3] + CLOCKS_NS


def test_options_that_make_no_sense_for_a_recorder_are_refused(start):
    recorder = Recorder(start)
    assert "only with --mode wall" in recorder.refusal("start", "--longer-than", "1s", "-p", recorder.pid, status=2)
    assert "cpu or wall" in recorder.refusal("start", "--mode", "interrupt", "-p", recorder.pid, status=2)
    assert "on none" in recorder.refusal("start", "--mode", "wall", "-C", "0", "-p", recorder.pid)
