"""Trace, gator and supervised perf within the agent's memory budget."""
import os
from pathlib import Path

import pytest

import wire
from support import Agent, needs_root
from test_gator import mount, stand_in  # noqa: F401
from wire import pb

pytestmark = needs_root
MIB = 1 << 20
CPUS = os.sysconf("SC_NPROCESSORS_ONLN")
BUDGET = (80 + CPUS) * MIB


class Budgeted(wire.Session):
    def __init__(self, start, monkeypatch):
        # Freed memory that the sanitizer holds back would fill the budget.
        monkeypatch.setenv("ASAN_OPTIONS", os.environ["ASAN_OPTIONS"] + ":quarantine_size_mb=0")
        self.agent = Agent(start, "--memory-budget", BUDGET)
        super().__init__(self.agent.address)
        self.target = pb.Target(pids=[start("sleep", "1000").pid])

    def status(self):
        return self.call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus)

    def reserved(self):
        """To the nearest MiB, as the two figures are not read at one instant."""
        status = self.status()
        return round((status.memory_bytes - status.rss_bytes) / MIB)

    def room(self):
        return BUDGET * 9 // 10 - self.status().memory_bytes

    def begin(self, *request):
        self.call(*request)
        return self.last_id

    def stop(self, *streams):
        for stream in streams:
            self.send(wire.CANCEL, stream)
            assert self.drain(stream)[1].status == 0

    def trace(self, size=0, fifo=0):
        return "trace", pb.TRACE_METHOD_START, pb.TraceRequest(
            target=self.target, events=[pb.TraceSelector(pattern="syscalls:sys_enter_lseek")],
            buffer_bytes=size // CPUS, options=pb.DriverOptions(fifo_bytes=fifo))

    def gator(self, fifo=0):
        return "gator", pb.GATOR_METHOD_START, pb.GatorRequest(options=pb.DriverOptions(fifo_bytes=fifo))

    def perf(self, size=0, method="COLLECT"):
        return "perftool", getattr(pb, f"PERF_METHOD_{method}"), pb.PerfRequest(
            target=self.target, tool=pb.PERF_TOOL_STAT, events="task-clock", max_bytes=size)

    def expect_refusal(self, *request):
        before = self.status().memory_refusals
        status, sentence = self.refusal(*request)
        assert status == pb.EXHAUSTED and "--memory-budget" in sentence
        assert self.status().memory_refusals == before + 1


@pytest.fixture
def session(request, start, mount, monkeypatch):  # noqa: F811
    driver = mount(buffer_size=getattr(request, "param", MIB // 4))
    made = Budgeted(start, monkeypatch)
    made.driver = driver
    yield made
    assert made.reserved() == 0
    made.close()
    made.agent.stop()


def test_a_capture_reserves_what_it_may_come_to_use(session):
    for request, mebibytes in ((session.trace(8 * MIB, fifo=6 * MIB), 8 + 6 + CPUS / 4),
                               (session.gator(fifo=6 * MIB), 6 + 1 + 0.25),
                               (session.perf(9 * MIB), 9)):
        stream = session.begin(*request)
        assert abs(session.reserved() - mebibytes) < 1
        session.stop(stream)
        assert session.reserved() == 0


def test_a_chosen_size_that_does_not_fit_is_refused(session):
    for request in (session.trace(BUDGET), session.trace(fifo=BUDGET), session.gator(fifo=BUDGET)):
        session.expect_refusal(*request)
    assert not session.driver.writes()
    filler = session.begin(*session.trace(MIB, fifo=session.room() - 16 * MIB - CPUS * MIB // 4))
    session.expect_refusal(*session.perf(32 * MIB))
    session.stop(filler)


def test_default_sizes_shrink_to_fit(session):
    filler = session.begin(*session.trace(MIB, fifo=session.room() - 11 * MIB - CPUS * MIB // 2))
    before = session.reserved()
    for request in (session.trace(), session.gator(), session.perf(), session.perf(method="STREAM")):
        stream = session.begin(*request)
        assert session.reserved() > before + 1 and session.room() > 0
        session.stop(stream)
    session.stop(filler)


@pytest.mark.parametrize("session", [256 * MIB], indirect=True)
def test_a_gator_driver_whose_buffer_does_not_fit_is_left_disabled(session):
    session.expect_refusal(*session.gator())
    assert Path(session.driver.root, "enable").read_text().strip() == "0"
