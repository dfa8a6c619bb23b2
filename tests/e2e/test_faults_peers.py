"""Clients, targets and children that stall, leave or die. docs/fuzzing.md says how to run every case."""
import itertools
import signal
import struct
import time

import pytest

import wire
from fault_scenarios import SCENARIOS, each, fault_programs, on, stage  # noqa: F401
from faults import Client, Interrupted, case, chance, expect_none, some, status_of
from support import TIMEOUT_S, needs_root, wait_until
from wire import pb

pytestmark = needs_root
# From a stage to the fault. They spread it over what the agent does in between.
DELAYS_S = (0, 0.0003, 0.002, 0.01)


def at_each_stage(stage, fault, count, delays=DELAYS_S, after=lambda: None, **options):
    """Plays the scenario once for each stage and delay, with `fault` called there."""
    stage.warm_up()
    for chosen, delay_s in some(itertools.product(range(stage.stages), delays), stage.share(count)):
        def at_stage(client, number):
            stage.descendants()
            if number == chosen:
                time.sleep(delay_s)
                fault(client)

        with case(stage=chosen, delay_s=delay_s):
            stage.play(at_stage=at_stage, **options)
            after()
            stage.check()
    stage.play_through()


@each()
def test_the_client_vanishes_at_each_stage(stage):
    ping = wire.encode(wire.REQUEST, 1001, b"a body", method=pb.SESSION_PING)
    random = chance()

    def vanish(client):
        client.socket.sendall(ping[:random.choice((0, 0, 7, len(ping) - 1))])
        raise Interrupted("gone")

    at_each_stage(stage, vanish, 6)


@each()
def test_the_client_stops_reading_at_each_stage(stage):
    """It gives all the credit there is, and asks until the agent takes no more."""
    def stall(client):
        before = stage.control.live_bytes
        for stream in client.streams:
            client.send(wire.CREDIT, stream, struct.pack("<I", 1 << 30))
        client.socket.setblocking(False)
        requests = wire.encode(wire.REQUEST, 1001, method=999) * 4000
        pending, sent, refusals = b"", 0, 0
        with Client(stage) as other:
            while refusals < 20:
                try:
                    pending = pending or requests
                    count = client.socket.send(pending)
                    pending, sent, refusals = pending[count:], sent + count, 0
                except BlockingIOError:
                    refusals += 1
                    other.ask(None, pb.SESSION_PING)
                assert sent < 4 << 20, "the agent reads without limit"
        assert stage.control.live_bytes - before < 8 << 20
        raise Interrupted("gone")

    at_each_stage(stage, stall, 1, delays=(0,))


@on(*SCENARIOS)
def test_the_client_reads_a_byte_at_a_time(stage):
    stage.play_through(read_size=1)


@each(always=["perf_stream"])
def test_a_cancel_races_each_stage(stage):
    """The client's own checks demand one reply and at most one end, and nothing after that."""
    def cancel(client):
        client.wind_up()
        raise Interrupted("cancelled")

    at_each_stage(stage, cancel, 6)


@each("target")
def test_the_target_is_killed_at_each_stage(stage):
    at_each_stage(stage, lambda client: stage.target.kill(), 4, after=stage.renew_target)


@each("children")
@pytest.mark.parametrize("victim", [0, -1], ids=["child", "youngest"])
def test_a_child_is_killed_at_each_stage(stage, victim):
    def kill(client):
        if found := stage.descendants():
            found[victim].kill()

    def renew_target():
        # docs/debugger.md: with the tracer gone, a thread can reach a breakpoint before the watchdog does.
        if stage.scenario.__name__ == "debug" and victim == 0 and not stage.target.answers():
            assert stage.target.process.wait() == -signal.SIGTRAP
            stage.renew_target()

    at_each_stage(stage, kill, 3, after=renew_target)


@on("trace")
def test_a_killed_trace_helper_leaves_no_instance(stage):
    def kill(client, number):
        if client.streams and not client.unanswered:
            assert stage.instances()
            client.at_stage = None
            stage.descendants()[0].kill()

    assert "helper process ended unexpectedly" in stage.play(at_stage=kill)
    assert not stage.instances()
    stage.check()


@each()
def test_both_sides_are_killed_at_each_stage(stage):
    """A closed socket is all that an agent sees of a client's death."""
    def kill(client):
        # Stopped, so that it starts no child that the check does not know of.
        stage.agent.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: status_of(stage.pid, "State") == "T")
        stage.descendants()
        stage.agent.process.kill()
        raise Interrupted("killed")

    def start_again():
        stage.agent.process.wait(TIMEOUT_S)
        expect_none(stage.traces)
        assert stage.target.answers()
        stage.launch()

    at_each_stage(stage, kill, 2, delays=(0, 0.002), after=start_again)


@each()
def test_the_agent_is_told_to_stop_at_each_stage(stage):
    def start_again():
        assert stage.agent.process.wait(TIMEOUT_S) == 0, stage.agent.log.read_text()
        expect_none(stage.traces)
        stage.launch()

    def terminate(client):
        stage.agent.process.terminate()

    at_each_stage(stage, terminate, 1, delays=(0, 0.002), after=start_again)
