"""sonde gator, against a FUSE stand-in: no current kernel can load the real driver."""
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import SONDE, TIMEOUT_S, Agent, build, needs_root, run, sonde, wait_until

pytestmark = needs_root
MIB = 1 << 20


@pytest.fixture(scope="module")
def stand_in():
    folder = Path(tempfile.mkdtemp(prefix="sonde-gator-"))
    flags = run("pkg-config", "--cflags", "--libs", "fuse3").stdout
    yield build("gator/stand_in.c", folder / "stand_in", flags)
    shutil.rmtree(folder)


class Driver:
    """A stand-in in a mount namespace of its own, which is reached through /proc."""

    def __init__(self, start, program, settings):
        mount = Path("gator").resolve()
        mount.mkdir()
        process = start("unshare", "-m", program, mount,
                        *(f"{name}={value}" for name, value in settings.items()))
        self.root = Path(f"/proc/{process.pid}/root{mount}")
        wait_until((self.root / "version").exists, "the stand-in to mount")

    def log(self):
        return Path("log").read_text().splitlines()

    def writes(self):
        return [line for line in self.log() if line.startswith("write")]

    def sent(self):
        return Path("sent").read_bytes()

    def wait_for_sent(self, size):
        wait_until(lambda: Path("sent").stat().st_size >= size)

    def wait_until_idle(self):
        wait_until(lambda: self.log()[-1] == "close buffer")


@pytest.fixture
def mount(start, stand_in, monkeypatch):
    def mount_driver(**settings):
        driver = Driver(start, stand_in, settings)
        monkeypatch.setenv("SONDE_GATOR_ROOT", str(driver.root))
        return driver

    return mount_driver


def gator(*argv, program=(SONDE,), **options):
    return run(*program, "gator", "-o", "out.bin", "--stats", "stats.json", *argv, **options)


def begin(start, *argv, program=(SONDE,), output="out.bin", **options):
    with open("gator.log", "w") as log:
        process = start(*program, "gator", "-o", output, "--stats", "stats.json", *argv, stderr=log,
                        **options)
    wait_until(lambda: "reading gator" in Path("gator.log").read_text() or process.poll())
    assert process.poll() is None, Path("gator.log").read_text()
    return process


def stats():
    return json.loads(Path("stats.json").read_text())


def saved():
    return Path("out.bin").read_bytes()


def test_the_driver_is_set_up_in_order_and_what_it_accepted_is_reported(mount):
    driver = mount(cpu_cores=0, max_tick=500, supply=1000)
    done = gator("--duration", "50ms", "-F", 2000, "--depth", 7, "--flush-interval", "5s",
                 "--names", "names.jsonl")
    driver.wait_until_idle()
    assert driver.log() == [
        "read version", "read enable", "read cpu_cores", "read buffer_size",
        "write backtrace_depth 7", "open buffer", "write tick 2000", "write response_type 0",
        "write live_rate 5000000000", "write enable 1", "read backtrace_depth", "read tick",
        "read live_rate", "write enable 0", "close buffer"]
    assert "on 1 core: tick 500 Hz, depth 7, live rate 5000 ms" in done.stderr
    assert "did not accept tick 2000" in done.stderr
    assert stats().items() >= {"tick_hz": 500, "cpu_cores": 1, "live_rate_ns": 5 * 10**9,
                               "end_reason": "duration", "bytes": len(saved())}.items()
    assert saved() == driver.sent() and saved()[-81:-77] == struct.pack("<I", 77)
    names = [json.loads(line) for line in open("names.jsonl")]
    assert {"pid": os.getpid(), "tid": os.getpid(),
            "comm": Path("/proc/self/comm").read_text().strip()} in names


def test_a_stream_arrives_byte_for_byte_while_other_sessions_are_answered(start, mount):
    driver = mount(supply=20 * MIB, interrupts=1)
    agent = Agent(start)
    client = begin(start, "--stream", program=agent.client)
    driver.wait_for_sent(20 * MIB)
    assert agent.status() and agent.task_count() == 1  # with the driver's read now blocked
    assert not Path("out.bin").exists()
    client.send_signal(signal.SIGINT)
    assert client.wait(TIMEOUT_S) == 0
    assert saved() == driver.sent() and saved()[0] == 3
    assert stats()["end_reason"] == "stopped"
    agent.stop()


def test_a_stalled_client_holds_the_driver_back_and_loses_nothing(start, mount):
    driver = mount(supply=-1)
    agent = Agent(start)
    # It may fill the pipe before it has said that it is reading.
    client = start(*agent.client, "gator", "-o", "-", "--stats", "stats.json", "--fifo-size", "256K",
                   stdout=subprocess.PIPE)
    driver.wait_for_sent(MIB)
    for _ in range(10):
        assert agent.status()
    assert len(driver.sent()) < 3 * MIB
    client.send_signal(signal.SIGINT)
    assert client.stdout.read() == driver.sent() and client.wait(TIMEOUT_S) == 0
    assert stats()["fifo_peak_bytes"] <= 256 * 1024
    agent.stop()


def test_a_one_shot_capture_ends_when_the_fifo_would_fill(mount):
    driver = mount(supply=-1)
    done = gator("--one-shot", "--fifo-size", "2M")
    assert saved() == driver.sent() and len(saved()) > 2 * MIB - 70000
    assert stats()["end_reason"] == "full" and stats()["fifo_peak_bytes"] <= 2 * MIB
    assert "FIFO was full" in done.stderr


def test_a_little_data_is_flushed_without_waiting_for_more(start, mount):
    driver = mount(supply=1)
    client = begin(start, output="-", stdout=subprocess.PIPE)
    driver.wait_for_sent(1)
    assert client.stdout.read(len(driver.sent())) == driver.sent()


def test_a_read_error_is_an_error_and_keeps_the_data_before_it(mount):
    driver = mount(supply=3 * MIB, then_fail=1)
    done = gator(check=False)
    assert done.returncode == 1 and re.search("buffer: (Input/output|I/O) error", done.stderr)
    assert saved() == driver.sent() and len(saved()) >= 3 * MIB
    assert driver.writes()[-1] == "write enable 0" and stats()["end_reason"] == "failure"


def test_a_driver_that_someone_else_stopped_is_not_disabled_again(mount):
    driver = mount(supply=MIB, then_stop=1)
    gator()
    assert saved() == driver.sent() and stats()["end_reason"] == "driver"
    assert driver.writes()[-1] == "write enable 1"


@pytest.mark.parametrize("settings, error_text", [
    ({"version": 20}, "release mismatch: the gator driver has version 20 and 21 is expected"),
    ({"version": 710}, "release mismatch"),
    ({"version": 1021}, "development build mismatch"),
    ({"enable": 1}, "already enabled"),
    ({"buffer_size": 0}, "buffer_size is 0"),
    ({"buffer_size": -5}, "buffer_size does not hold a whole number"),
    ({"buffer_size": 1 << 40}, "from 1 byte to 256 MiB"),
])
def test_an_unusable_driver_is_refused_untouched(mount, settings, error_text):
    driver = mount(**settings)
    done = gator(check=False)
    assert done.returncode == 1 and error_text in done.stderr
    assert not driver.writes() and not Path("out.bin").exists()


def test_another_version_can_be_expected(mount):
    mount(version=231, then_stop=1)
    gator("--driver-version", 231)
    assert stats()["driver_version"] == 231


def test_a_capture_that_is_not_ours_is_never_disabled(mount):
    driver = mount(refuses=1)
    with open(driver.root / "buffer", "rb", buffering=0):
        assert "another capture has the buffer open" in gator(check=False).stderr
    driver.wait_until_idle()
    assert "enable to 1: Invalid argument" in gator(check=False).stderr
    assert "write enable 0" not in driver.writes()


def test_a_second_capture_is_refused_and_a_restart_works_at_once(start, mount):
    driver = mount(supply=1000)
    agent = Agent(start)
    descriptors = agent.fd_count()
    first = begin(start, program=agent.client)
    second = run(*agent.client, "gator", "-o", "second.bin", check=False)
    assert second.returncode == 1 and "already enabled" in second.stderr
    first.send_signal(signal.SIGINT)
    assert first.wait(TIMEOUT_S) == 0
    earlier = saved()
    gator("--duration", "1ms", program=agent.client)
    assert earlier + saved() == driver.sent()
    wait_until(lambda: agent.fd_count() == descriptors)
    agent.stop()


@pytest.mark.parametrize("victim", ["client", "agent"])
def test_the_driver_is_disabled_when_either_side_is_killed(start, mount, victim):
    driver = mount(supply=1000)
    agent = Agent(start)
    client = begin(start, program=agent.client)
    (client if victim == "client" else agent.process).kill()
    driver.wait_until_idle()
    assert driver.writes()[-1] == "write enable 0"
    if victim == "agent":
        assert client.wait(TIMEOUT_S) == 1 and driver.sent().startswith(saved())
    else:
        agent.stop()


def test_naming_a_root_needs_the_execute_right(start, mount, monkeypatch):
    driver = mount(supply=1000, then_stop=1)
    monkeypatch.setenv("SONDE_GATOR_ROOT", str(Path("absent").resolve()))
    agent = Agent(start)
    done = gator("--root", driver.root, program=agent.client, check=False)
    assert done.returncode == 1 and "needs the 'execute' right" in done.stderr
    assert not driver.log()
    assert "no gator driver at" in gator(program=agent.client, check=False).stderr
    gator("--root", driver.root)
    assert saved() == driver.sent()
    agent.stop()


def test_doctor_says_whether_there_is_a_driver(mount, monkeypatch):
    monkeypatch.setenv("SONDE_GATOR_ROOT", "absent")
    assert "none at absent" in sonde("doctor", check=False).stdout
    mount()
    report = sonde("doctor", check=False).stdout
    assert "gator driver" in report and "none at" not in report


def test_the_benchmark_measures_a_driver_only_if_there_is_one(mount, monkeypatch):
    bench = ("bench", "gator", "-r", 1, "--duration", "50ms")
    monkeypatch.setenv("SONDE_GATOR_ROOT", "absent")
    assert "Not measured" in sonde(*bench).stdout
    mount(supply=MIB)
    assert re.search(r"streamed +[\d.,]+ ", sonde(*bench).stdout)
