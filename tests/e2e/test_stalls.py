"""A target that is stuck holds up nobody else. Each stall lasts until its test ends it, so whatever
has to finish meanwhile would otherwise wait for ever."""
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from faults import Control
from recorders import Recorder
from support import (SONDED, TIMEOUT_S, Agent, Recording, build, needs_root, record, record_running, run, wait_for_cpu,
                     wait_until)

pytestmark = needs_root
WHOLE = "^chain;_start;.*;main;outer;inner"


@pytest.fixture(scope="session")
def file_system_program(programs):
    flags = run("pkg-config", "--cflags", "--libs", "fuse3").stdout
    return build("stalls/file_system.c", programs / "file_system", f"-D_GNU_SOURCE {flags}")


class FileSystem:
    """The folder `files`, mounted on `mount` for the commands that begin with `enter`."""

    def __init__(self, start, program, chain):
        self.mount, self.files = Path("mount").resolve(), Path("files").resolve()
        self.mount.mkdir()
        self.files.mkdir()
        shutil.copy(chain, self.files)
        pid = start("unshare", "-m", program, self.mount, self.files).pid
        wait_until(Path(f"/proc/{pid}/root{self.mount}/chain").exists, "the mount")
        self.enter = ("nsenter", "-m", "-t", pid, f"--wd={Path.cwd()}")
        self.start = start

    def run_chain(self):
        target = self.start(*self.enter, self.mount / "chain")
        wait_for_cpu(target.pid, 0.05)
        return target

    def agent(self, *argv, kind=Agent):
        agent = kind(self.start, *argv, program=(*self.enter, SONDED))
        agent.client = (*self.enter, *agent.client)
        return agent

    def stall(self):
        (self.files / "stall").touch()

    def is_waited_for(self):
        return (self.files / "stalled").exists()

    def resume(self):
        (self.files / "stall").unlink(missing_ok=True)


@pytest.fixture
def file_system(start, file_system_program, chain):
    mounted = FileSystem(start, file_system_program, chain)
    yield mounted
    mounted.resume()


def record_briefly(agent, pid, *argv):
    return record("-p", pid, "--duration", "0.3", *argv, program=agent.client)


def test_a_dead_file_system_marks_its_own_samples_until_it_is_back(start, file_system, chain):
    stuck, well = file_system.run_chain(), start(chain)
    agent = file_system.agent()
    file_system.stall()
    profile = record_briefly(agent, stuck.pid)
    assert file_system.is_waited_for()
    profile.expect(r"^chain;\[truncated\]", 100)
    assert "timed_out" in json.dumps(profile.stats)
    record_briefly(agent, well.pid).expect(WHOLE)
    assert agent.task_count() == 1
    file_system.resume()
    wait_until(lambda: record_briefly(agent, stuck.pid).share(WHOLE) > 90, "whole stacks")
    agent.stop()


def test_a_stuck_process_holds_up_no_library_that_it_shares(start, file_system, chain):
    shutil.copy("/bin/dd", file_system.files)
    stuck = start(*file_system.enter, file_system.mount / "dd", "if=/dev/zero", "of=/dev/null").pid  # mostly in libc
    wait_for_cpu(stuck, 0.05)
    well, agent = start(chain), file_system.agent()
    file_system.stall()
    recording = Recording(start, "-p", stuck, program=agent.client, name="stuck")
    wait_for_cpu(stuck, 0.05)
    record_briefly(agent, well.pid).expect(WHOLE)
    file_system.resume()
    recording.stop()
    agent.stop()


def test_a_file_system_that_dies_under_open_files_stops_neither_client_nor_agent(start, file_system, chain):
    stuck, well = file_system.run_chain(), start(chain)
    agent = file_system.agent()
    recording = Recording(start, "-p", stuck.pid, program=agent.client, name="stuck")
    wait_for_cpu(stuck.pid, 0.3)
    # A child that the agent starts from now on has to close its copies of the agent's descriptors.
    wait_until(lambda: not agent.children(), "idle helpers to exit")
    file_system.stall()
    record_briefly(agent, well.pid).expect(WHOLE)
    # This client has yet to read the names.
    assert record_briefly(agent, stuck.pid).total
    agent.stop()
    recording.process.wait(TIMEOUT_S)
    assert not Path(f"/proc/{agent.pid}").exists() and file_system.is_waited_for()
    file_system.agent().stop()  # on the same socket, while the first one's helpers are still stuck


def test_a_recorder_stores_and_dumps_beside_a_dead_file_system(start, file_system, chain):
    stuck, well = file_system.run_chain(), start(chain)
    agent = file_system.agent("--state-dir", "state", kind=Recorder)
    agent.ask("start", "--id", "stuck", "-p", stuck.pid)
    wait_for_cpu(stuck.pid, 0.2)
    file_system.stall()
    agent.ask("start", "--id", "late", "-p", stuck.pid)
    agent.ask("start", "--id", "well", "-p", well.pid)
    wait_for_cpu(well.pid, 0.5)
    agent.dump("--id", "well").expect(WHOLE)
    agent.stop()
    assert list(Path("state/recorders/well").glob("*.seg"))


def test_a_held_memory_lock_stops_no_listing_and_no_other_capture(start, file_system, chain):
    (file_system.files / "data").write_bytes(bytes(4096))
    locker = start(*file_system.enter, build("stalls/memory_lock.c", "locker", "-pthread"), file_system.mount / "data",
                   stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert locker.stdout.readline() == b"ready\n"
    well = start(chain)
    agent = Agent(start)
    file_system.stall()
    locker.stdin.close()
    wait_until(file_system.is_waited_for)

    listed = {found["pid"]: found for found in json.loads(run(*agent.client, "ps", "--json").stdout)}
    assert (listed[locker.pid]["comm"], listed[locker.pid]["command"]) == ("locker", "")
    assert listed[well.pid]["command"] == str(chain)
    record_briefly(agent, locker.pid, "--mode", "wall").expect(r"\[truncated\]", 50)
    record_briefly(agent, well.pid, "--mode", "wall").expect("^chain;.*main;outer;inner")
    agent.stop()


def test_a_process_that_sleeps_in_an_exec_stops_no_capture(start, chain):
    """Only some kernels hold `stat` up then, so mounts stand in: of its sizes, and of a FIFO that nobody writes."""
    stuck, well = start("sleep", 1000).pid, start(chain).pid
    wait_until(lambda: "sleep) S" in Path(f"/proc/{stuck}/stat").read_text())
    Path("statm").write_text("33 1 0 0 0 33 0\n")
    os.mkfifo("fifo")
    mounts = (f"mount --bind statm /proc/{stuck}/statm && mount --bind fifo /proc/{stuck}/stat && "
              f'mount --bind fifo /proc/{stuck}/task/{stuck}/stat && exec "$@"')
    agent = Agent(start, program=("unshare", "-m", "sh", "-c", mounts, "sh", SONDED))
    recording = Recording(start, "-p", stuck, program=agent.client, name="stuck")
    wait_until(lambda: record_briefly(agent, well).share(WHOLE) > 90, "whole stacks")
    recording.stop()
    agent.stop()


def perf_event_count(agent):
    return run("ls", "-l", f"/proc/{agent.pid}/fd", check=False).stdout.count("[perf_event]")


def test_a_process_that_sleeps_in_an_exec_gets_its_perf_events_when_it_goes_on(start, chain):
    """Kernels differ in what an exec waits for under the lock that perf_event_open takes, so a mount stands in."""
    stuck = start("sh", "-c", f"echo; read line; exec {chain}", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    stuck.stdout.readline()
    wait_until(lambda: ") S " in Path(f"/proc/{stuck.pid}/stat").read_text())
    Path("statm").write_text("33 1 0 0 0 33 0\n")
    mount = f'mount --bind statm /proc/{stuck.pid}/statm && exec "$@"'
    agent = Agent(start, program=("unshare", "-m", "sh", "-c", mount, "sh", SONDED))
    recording = Recording(start, "-p", stuck.pid, "--source", "perf", program=agent.client)
    rings = perf_event_count(agent)
    stuck.stdin.close()
    wait_until(lambda: perf_event_count(agent) > rings, "the target's events")
    wait_for_cpu(stuck.pid, 0.3)
    recording.stop().expect(WHOLE, 50)
    agent.stop()


def test_an_agent_that_cannot_fork_marks_samples_and_reads_no_target_itself(start, file_system, chain):
    stuck = file_system.run_chain()
    control, program = Control.create()
    agent = Agent(start, program=(*file_system.enter, *program))
    control.refuses_forks = 1
    file_system.stall()
    profile = record_running(start, stuck.pid, seconds=0.1, program=agent.client)
    profile.expect(r"^chain;\[truncated\]", 100)
    assert "timed_out" in json.dumps(profile.stats) and not file_system.is_waited_for()
    assert "temporarily unavailable" in run(*agent.client, "ps", check=False).stderr
    control.heal()
    file_system.resume()
    wait_until(lambda: record_running(start, stuck.pid, seconds=0.1, program=agent.client).share(WHOLE) > 90, "whole stacks")
    agent.stop()
