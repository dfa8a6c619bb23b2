"""By the time that a recorder tells of a new state, the target's files and the agent may go."""
import os
import signal
from pathlib import Path

import pytest

from recorders import FIRST, Phases, Recorder, phases  # noqa: F401
from wire import Session, pb, records


def state(session):
    session.call("recorder", pb.RECORDER_LIST)
    data, _ = session.drain(session.last_id)
    [(_, payload)] = records(data)
    return pb.Recorder.FromString(payload).state


@pytest.mark.parametrize("moment", ["exit", "stop", "dump"])
def test_a_program_may_be_overwritten_at_once(start, phases, moment):
    recorder = Recorder(start)
    session = Session(recorder.address)
    Path("program").write_bytes(Path(phases).read_bytes())
    os.chmod("program", 0o755)
    target = Phases(start, "./program")
    recorder.ask("start", "-F", 499, "--cpu-budget", "100%", "-p", target.pid)
    # The agent then meets the first sample and the exit together.
    recorder.process.send_signal(signal.SIGSTOP)
    target.do("first", 40)
    target.exit()
    with open("program", "r+b", buffering=0) as program:
        recorder.process.send_signal(signal.SIGCONT)
        if moment == "stop":
            session.call("recorder", pb.RECORDER_STOP)
        elif moment == "dump":
            session.call("recorder", pb.RECORDER_DUMP)
        while moment == "exit" and state(session) != pb.RECORDER_STOPPED:
            continue
        program.truncate(0)
    session.close()
    found = recorder.dump()
    found.expect(FIRST, 70)
    assert not found.stats["unreadable_modules"]
    recorder.stop()


@pytest.mark.parametrize("last", ["start", "stop"])
def test_the_agent_may_be_killed_at_once(start, phases, last):
    recorder = Recorder(start, "--state-dir", "state")
    session = Session(recorder.address)
    target = Phases(start, phases)
    session.call("recorder", pb.RECORDER_START, pb.RecorderStart(
        target=pb.Target(pids=[target.pid]), hz=499, cpu_budget_ppm=10**6))
    if last == "stop":
        target.do("first", 40)
        session.call("recorder", pb.RECORDER_STOP)
    recorder.kill()
    session.close()
    recorder = Recorder(start, "--state-dir", "state", name="next")
    recorder.wait_for("recording" if last == "start" else "stopped")
    if last == "stop":
        recorder.dump().expect(FIRST, 70)
    recorder.stop()
