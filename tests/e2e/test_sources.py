"""The choice of a source, and an agent that seldom gets to run."""
import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from meddler import Fault, Meddler
from recorders import Recorder
from support import SONDE, Recording, needs_root, record, run, wait_for_cpu, wait_until
from test_wall import cgroup_above
from wire import pb


def without_source(frame, link):
    """As an agent from before there were sources answers."""
    if b"\x09cpu-clock" not in frame.body:
        return None
    started = pb.ProfileStarted.FromString(frame.body)
    started.ClearField("source")
    return [frame._replace(body=started.SerializeToString())]


def with_perf(frame, link):
    return [frame._replace(body=frame.body.replace(b"\x04mine", b"\x04perf"))]


@pytest.mark.parametrize("source", ["mine", "perf"])
def test_an_agent_that_knows_no_sources_serves_only_perf(start, agent, chain, source):
    target = start(chain)
    with Meddler(agent.address, Fault(up=with_perf, down=without_source, on_first_link=True)) as old:
        done = run(SONDE, "-H", old.address, "record", "--source", source, "-p", target.pid,
                   "--duration", "100ms", "-o", "out.folded", check=False)
    assert done.returncode == (source != "perf"), done.stderr
    assert ("no source 'mine', only perf" in done.stderr) == (source != "perf")
    assert Path("out.folded").exists() == (source == "perf")


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("source", [(), ("--source", "perf")], ids=["default", "perf"])
def test_a_cgroup_is_sampled_on_the_cpus_that_are_said_to_be_online(start, chain, source):
    """The list is a stand-in. tests/vm has real hotplug."""
    cpu, online = max(os.sched_getaffinity(0)), Path("online").resolve()
    online.write_text(f"{cpu + 1}\n")
    target = start("taskset", "-c", cpu, chain)
    bind = f'mount --bind {online} /sys/devices/system/cpu/online && exec "$@"'
    with cgroup_above(target) as group:
        recording = Recording(start, *source, "--cgroup", group,
                              program=("unshare", "--mount", "sh", "-c", bind, "-", SONDE))
        # The agent may take two seconds to look.
        time.sleep(2.5)
        with online.open("r+") as file:
            file.write(f"{cpu},{cpu + 1}\n")
        time.sleep(2.5)
        wait_for_cpu(target.pid, 0.3)
        found = recording.stop()
    assert found.count(";main;outer;inner") >= 200


@contextlib.contextmanager
def starved(process):
    """It may run for 2 ms in every 50."""
    is_over = threading.Event()

    def starve():
        while not is_over.is_set():
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.048)
            process.send_signal(signal.SIGCONT)
            time.sleep(0.002)

    thread = threading.Thread(target=starve)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@pytest.mark.parametrize("user", ["ours", "ordinary"])
def test_a_starved_agent_starts_a_recorder_and_answers_a_dump(start, chain, ordinary, user):
    recorder = Recorder(start, program=ordinary.sonded) if user == "ordinary" else Recorder(start)
    target = start(*(ordinary.user if user == "ordinary" else ()), chain)
    with starved(recorder.process):
        recorder.ask("start", "-F", 99, "--cpu-budget", "100%", "-p", target.pid)
        wait_until(lambda: recorder.info()["state"] == "recording")
        wait_for_cpu(target.pid, 0.5)
        wait_until(lambda: recorder.dump().count(";main;outer;inner") >= 10, "whole stacks in a dump")
