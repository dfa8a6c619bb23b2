"""What needs a machine of its own: system-wide capture, CPU hotplug, and Debian's own settings.

These run one at a time inside the virtual machine, and refuse to run anywhere else.
"""
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import SONDE, SONDED, Agent, Profile, Recording, record, run, sonde, wait_for_cpu, wait_until

assert Path("/machine/path").exists(), "run these with ./dev vm-test: they change the whole machine"

CHAIN = "^chain;_start;.*;main;outer;inner"
LIGHT = ("-F", 199, "--no-inline")
SECOND_CPU = Path("/sys/devices/system/cpu/cpu1/online")


@contextmanager
def setting(file, value):
    before = Path(file).read_text()
    Path(file).write_text(str(value))
    try:
        yield
    finally:
        Path(file).write_text(before)


def assert_chain_is_whole(found):
    assert found.count(CHAIN) >= max(20, 0.6 * found.count("^chain;")), found.stacks.most_common(5)


def test_the_whole_machine_has_old_and_new_processes_and_kernel_frames(start, chain):
    run("cp", chain, "older")
    start("./older")
    found = record(*LIGHT, "-a", "--", "sh", "-c", f"{chain} 2000; dd if=/dev/urandom of=/dev/null bs=1M count=40")
    assert_chain_is_whole(found)
    assert found.count("^older;_start;.*;main;outer;inner") >= 20
    assert found.count(r"^chain;\[truncated\]") <= 0.05 * found.count("^chain;")
    assert found.count(r"^dd;.*;vfs_read_\[k\]")


def test_kernel_threads_are_named_and_have_only_kernel_frames(start):
    # ksmd scans for as long as it is asked to.
    with setting("/sys/kernel/mm/ksm/sleep_millisecs", 0), setting("/sys/kernel/mm/ksm/run", 1):
        start("python3", "-c", "import mmap, os, time; pages = mmap.mmap(-1, 1 << 24, mmap.MAP_PRIVATE);"
              "pages.write(os.urandom(1 << 24)); pages.madvise(mmap.MADV_MERGEABLE); time.sleep(1000)")
        wait_until(lambda: int(Path("/sys/kernel/mm/ksm/full_scans").read_text()))
        found = record(*LIGHT, "-a", "--duration", 1)
    assert found.count(r"^ksmd;(\S+_\[k\];)+ksm_scan_thread_\[k\]") >= 20, found.stacks.most_common(5)


def test_one_cpu_has_only_what_ran_there_and_its_idle_time(chain):
    run("cp", chain, "other")
    found = record(*LIGHT, "-a", "-C", 1, "--", "sh", "-c", f"taskset 1 ./other 300; taskset 2 {chain} 500")
    assert_chain_is_whole(found)
    assert found.count("^other;.*;inner") == 0
    assert found.count(r"^swapper;[^[].*;do_idle_\[k\]")


def test_the_whole_machine_by_wall_clock_shows_waits():
    found = record("-F", 19, "--no-inline", "--mode", "wall", "-a", "--", "sleep", 5)
    assert found.count(r"^sleep;.*;\[sleeping\]$") >= 50


def record_as_the_second_cpu_goes(before, after, chain, *target):
    with setting(SECOND_CPU, before):
        return record(*LIGHT, *target, "--", "sh", "-c",
                      f"echo {after} >{SECOND_CPU}; exec taskset {1 << after} {chain} 2000")


@pytest.mark.parametrize("before, after", [(0, 0), (0, 1), (1, 0)], ids=["offline", "comes-online", "goes-offline"])
def test_a_command_is_followed_whichever_cpus_are_online(chain, before, after):
    assert_chain_is_whole(record_as_the_second_cpu_goes(before, after, chain))


@pytest.mark.parametrize("before", [0, 1], ids=["offline", "goes-offline"])
def test_the_whole_machine_without_a_cpu(chain, before):
    found = record_as_the_second_cpu_goes(before, 0, chain, "-a")
    assert_chain_is_whole(found)
    assert "cpus_not_sampled" not in found.stats["troubles"]


@pytest.mark.parametrize("source", [(), ("--source", "perf")], ids=["default", "perf"])
@pytest.mark.parametrize("target", [("-a",), ("--cgroup", "/")], ids=["machine", "cgroup"])
@pytest.mark.parametrize("before", [0, 1], ids=["comes-online", "comes-back-unseen"])
def test_a_cpu_that_comes_online_is_sampled(chain, before, target, source):
    """The agent is stopped meanwhile, as it is in a suspend."""
    with setting(SECOND_CPU, before):
        found = record(*LIGHT, *source, *target, "--", "sh", "-c",
                       f"sleep 2; agent=$(pgrep -x -P $PPID sonded); kill -STOP $agent; echo 0 >{SECOND_CPU}; echo 1 >{SECOND_CPU};"
                       f"kill -CONT $agent; exec taskset 2 {chain} 6000")
    assert_chain_is_whole(found)
    assert "cpus_not_sampled" not in found.stats["troubles"]


def test_choosing_an_offline_cpu_is_refused():
    with setting(SECOND_CPU, 0):
        assert "CPU 1 is offline" in sonde("record", "-a", "-C", 1, "--", "true", check=False).stderr


def test_the_agent_has_one_task_on_the_oldest_kernel(start, agent, chain):
    target = start(chain)
    recording = Recording(start, *LIGHT, "-a", program=agent.client)
    for _ in range(20):
        wait_for_cpu(target.pid, 0.05)
        assert agent.task_count() == 1
    assert_chain_is_whole(recording.stop())


def test_an_ordinary_user_on_debian_is_told_of_the_interrupter_and_how_to_allow_perf_events(ordinary, chain):
    with setting("/proc/sys/kernel/perf_event_paranoid", 3):
        denied = run(*ordinary.sonde, "record", "--", chain, 1, check=False)
        found = record("--mode", "interrupt", "-F", 99, "--", chain, 2000, program=ordinary.sonde)
    assert "sysctl kernel.perf_event_paranoid=2" in denied.stderr and "--mode interrupt" in denied.stderr
    assert found.stats["mode"] == "interrupt"
    assert found.count(CHAIN)


def test_a_recorder_of_the_whole_machine_takes_in_a_cpu_that_comes_online(start, chain):
    agent = Agent(start, "--state-dir", "state", "--state-size", "64M")
    with setting(SECOND_CPU, 0):
        run(*agent.client, "recorder", "start", "-a", "-F", 99, "--cpu-budget", "100%")
    run("taskset", 2, chain, 4000)
    agent.stop()
    run(SONDE, "-H", f"exec:{SONDED} --stdio --state-dir state", "recorder", "dump", "--no-inline",
        "-o", "out.folded", "--stats", "out.json")
    found = Profile("out.folded", "out.json")
    assert_chain_is_whole(found)
    assert found.count(r"^swapper;.*;do_idle_\[k\]")
