"""What docs/protocol.md says, through the independent client. test_sessions.py has listeners, credit
towards the client and shutdown; test_rights.py the table of services; test_jit.py calls to the client."""
import bisect
import os
import re
import resource
import socket
import struct
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

import wire
from support import LENIENCE, ROOT, SONDED, Agent, run, wait_for_cpu, wait_until
from wire import CANCEL, CREDIT, DATA, END, EVENT, REPLY, REQUEST, ProfileStream, Session, pb

PAGE = (ROOT / "docs/protocol.md").read_text()
HELLO = dict(min_version=1, max_version=1)


def padded(message, size):
    """A message of that size, filled with field 15, which is unknown to it."""
    return message + b"\x78\x00" * ((size - len(message)) // 2)


def hold(session, *argv):
    """Launches a command, whose stream stays open. Returns the call's id and the reply."""
    request = pb.LaunchRequest(arguments=b"".join(os.fsencode(str(word)) + b"\0" for word in argv))
    launched = session.call("launcher", pb.LAUNCHER_LAUNCH, request, pb.Launched)
    return session.last_id, launched


def enum(name):
    return {value.number: value.name for value in wire.pool().FindEnumTypeByName(f"sonde.{name}").values if value.number}


@pytest.fixture(scope="module", autouse=True)
def silence():
    """An agent that hears nothing. It waits out its timeout while the other tests go on."""
    with subprocess.Popen([SONDED, "--stdio"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def test_the_pages_numbers_are_the_schemas():
    assert {int(number): name for number, name in re.findall(r"\| (\d+) `([A-Z_]+)`", PAGE)} == enum("Status")
    section = PAGE.split("### The profile stream")[1]
    assert {int(number): "PROFILE_RECORD_" + name.upper().replace(" ", "_")
            for number, name in re.findall(r"^\| (\d+) ([a-z ]+) \|", section, re.M)} == enum("ProfileRecord")


def test_requests_may_follow_a_hello_of_512_bytes_and_answers_repeat_their_header(agent):
    session = Session(agent.address, hello=False)
    hello = padded(pb.HelloRequest(min_version=1, max_version=100).SerializeToString(), 512)
    session.socket.sendall(wire.encode(REQUEST, 1, hello, method=1) + wire.encode(REQUEST, 0xFFFFFFFF, method=2, flags=0xFC))
    reply = pb.HelloReply.FromString(session.reply(1).body)
    assert (reply.version, reply.max_calls) == (1, 64) and all(service.version for service in reply.services)
    assert session.read() == (REPLY, 0, 0, 0, 2, 0xFFFFFFFF, b"")
    assert session.refusal(None, pb.SESSION_HELLO, pb.HelloRequest(**HELLO))[0] == pb.INVALID

    service = next(service.id for service in reply.services if service.name == "agent")
    for _ in range(2):  # with the same id
        session.send(REQUEST, 7, padded(b"", wire.MAX_BODY), service, pb.AGENT_LIST_PROCESSES)
        frames = [session.read()]
        while frames[-1].kind != END:
            frames.append(session.read())
            session.send(CREDIT, 7, struct.pack("<I", len(frames[-1].body)), 999, 999)
        assert {frame[2:6] for frame in frames} == {(0, service, pb.AGENT_LIST_PROCESSES, 7)}
        assert [frame[:2] for frame in frames] == [(REPLY, 2)] + [(DATA, 0)] * (len(frames) - 2) + [(END, 0)]
        listed = wire.records(b"".join(frame.body for frame in frames[1:-1]))
        assert agent.pid in [pb.Process.FromString(payload).pid for _, payload in listed]


def test_a_hello_of_513_bytes_gets_only_a_last_status(agent):
    session = Session(agent.address, hello=False)
    session.send(REQUEST, 1, padded(pb.HelloRequest(**HELLO, token=b"x").SerializeToString(), 513), method=1)
    assert session.last_status()[0] == pb.PROTOCOL and not session.held


def test_numbers_differ_between_agents(start, agent):
    other = Session(Agent(start, "--backends", "recorder,sampler", name="other").address).services
    assert "launcher" not in other and other["recorder"] != Session(agent.address).services["recorder"]


def test_what_is_unknown_or_late_is_ignored(agent):
    session = Session(agent.address)
    session.call("agent", pb.AGENT_GET_STATUS, b"\xff")
    session.send(EVENT, 0, b"news", 77, 77)
    for kind in (DATA, CREDIT, CANCEL, END):
        session.send(kind, session.last_id, b"x")
    assert session.refusal("symbols", pb.SYMBOLS_READ_MODULE, padded(b"", 100))[0] == pb.NOT_FOUND
    session.call(None, pb.SESSION_PING)
    assert not session.held


def test_a_strings_maximum_size_includes_its_nul(agent):
    session = Session(agent.address)
    assert "sonde.Recorder*.id max_size:64" in (ROOT / "proto/recorder.options").read_text()
    assert [session.refusal("recorder", pb.RECORDER_DUMP, pb.RecorderDump(id="x" * size))[0]
            for size in (63, 64)] == [pb.NOT_FOUND, pb.INVALID]


def test_the_65th_call_is_refused_after_unknown_methods_and_before_bad_bodies(agent):
    session = Session(agent.address)
    streams = [hold(session, "true")[0] for _ in range(64)]
    assert session.refusal("agent", 99)[0] == pb.UNIMPLEMENTED
    assert session.refusal("symbols", pb.SYMBOLS_READ_MODULE, b"\xff") == (
        pb.EXHAUSTED, "a session can have at most 64 unfinished calls")
    session.call(None, pb.SESSION_PING)
    session.send(CANCEL, streams[0])
    session.drain(streams[0])
    session.call("agent", pb.AGENT_GET_STATUS)


def test_an_upload_follows_its_request_at_once_and_goes_on_with_credit(agent):
    session = Session(agent.address)
    stream = session.request("launcher", pb.LAUNCHER_LAUNCH, pb.LaunchRequest(arguments=b"wc\0-c\0"))
    for _ in range(4):
        session.send(DATA, stream, bytes(wire.MAX_BODY))
    session.call("launcher", pb.LAUNCHER_RELEASE, pb.Launched.FromString(session.reply(stream).body))
    credit = 0
    while credit < wire.WINDOW:
        credit += struct.unpack("<I", session.receive(lambda frame: frame.kind == CREDIT).body)[0]
    assert credit == wire.WINDOW
    session.send(DATA, stream, b"more")
    session.send(END, stream)
    assert list(wire.records(session.drain(stream)[0])) == [(pb.LAUNCHER_RECORD_STDOUT, b"262148\n")]


@pytest.mark.parametrize("frames, sentence", [
    ([(REQUEST, b"")], "not in use"),
    ([(DATA, bytes(wire.MAX_BODY))] * 8, "beyond its credit"),  # the command's pipe takes some
    ([(END, b""), (DATA, b"x")], "after its end"),
    ([(CREDIT, b"abc")], "4-byte count"),
], ids=["id in use", "beyond credit", "after the end", "short credit"])
def test_a_fault_in_an_open_call_closes_the_session(agent, frames, sentence):
    session = Session(agent.address)
    stream, _ = hold(session, "true")
    try:
        for kind, body in frames:
            session.send(kind, stream, body)
    except (BrokenPipeError, ConnectionResetError):
        pass
    status, reason = session.last_status()
    assert status == pb.PROTOCOL and sentence in reason


def test_a_request_takes_the_oldest_descriptor_and_nine_that_wait_are_too_many(agent):
    session = Session(agent.address)
    pipes = [os.pipe() for _ in range(8)]
    socket.send_fds(session.socket, [wire.encode(EVENT, 0)], [writer for _, writer in pipes])
    for reader, writer in pipes:
        os.close(writer)
        os.set_blocking(reader, False)
    session.send(REQUEST, 101, method=pb.SESSION_PING, flags=1)
    session.reply(101)
    assert os.read(pipes[0][0], 1) == b""
    with pytest.raises(BlockingIOError):
        os.read(pipes[1][0], 1)
    socket.send_fds(session.socket, [wire.encode(EVENT, 0)], [pipes[0][0]] * 2)
    assert session.last_status()[0] == pb.PROTOCOL
    assert [os.read(reader, 1) for reader, _ in pipes] == [b""] * 8


def test_a_descriptor_that_the_agent_has_no_room_for_closes_the_session(agent):
    session = Session(agent.address)
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    session.request(None, pb.SESSION_PING, fd=session.socket.fileno())
    assert session.last_status()[0] == pb.EXHAUSTED
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)


def test_closing_the_sending_side_cancels_calls_after_the_answers(agent):
    session = Session(agent.address)
    _, launched = hold(session, "true")
    id = session.request("agent", pb.AGENT_GET_STATUS)
    session.socket.shutdown(socket.SHUT_WR)
    assert session.read()[::5] == (REPLY, id) and session.read() is None
    wait_until(lambda: not Path(f"/proc/{launched.pid}").exists(), "the command to be killed")


class Capture:
    def __init__(self, session, service="sampler", **request):
        self.session = session
        self.started = session.call(service, 1, pb.ProfileRequest(**request), pb.ProfileStarted)
        self.id, self.data = session.last_id, b""

    def read_until(self, condition):
        """Reads until the condition holds for the kinds of record so far."""
        while not condition(Counter(kind for kind, _ in wire.records(self.data))):
            frame = self.session.receive(lambda frame: frame.id == self.id and frame.kind in (DATA, END))
            assert frame.kind == DATA
            self.session.send(CREDIT, self.id, struct.pack("<I", len(frame.body)))
            self.data += frame.body

    def finish(self, cancel=True):
        """Returns the decoded stream and its totals, which must agree with it."""
        if cancel:
            self.session.send(CANCEL, self.id)
        rest, end = self.session.drain(self.id)
        assert end.status == 0, wire.reason(end)
        stream, final = ProfileStream(self.data + rest, self.started), pb.ProfileTotals.FromString(end.body)
        for totals, count in stream.totals + [(final, len(stream.samples))]:
            check_totals(totals, stream.samples[:count])
        return stream, final


def check_totals(totals, samples):
    assert totals.delivered == sum(sample.delivered for sample in samples)
    assert totals.seen == totals.delivered + sum(tally.count for tally in totals.lost)
    assert sum(tally.count for tally in totals.truncated) == sum(s.delivered for s in samples if s.is_truncated)


class Symbolizer:
    """Names the frames of one program, from a copy of its file, with binutils."""

    def __init__(self, stream, program, read):
        self.module = next(module for module in stream.modules.values() if module.path == str(program))
        Path("copy").write_bytes(read(self.module))
        assert self.module.kind == pb.MODULE_FILE and Path("copy").read_bytes() == program.read_bytes()
        self.symbols = [(int(address, 16), name.split(".")[0]) for address, name in
                        re.findall(r"^(\w+) [tT] (\S+)", run("nm", "-n", "copy").stdout, re.M)]

    def names(self, sample):
        return ";".join(self.symbols[bisect.bisect(self.symbols, (address, "~")) - 1][1]
                        for module, address in sample.stack if module == self.module.id)

    def share(self, samples, pattern):
        return sum(s.count for s in samples if re.match(pattern, self.names(s))) / sum(s.count for s in samples)


def test_a_launched_commands_stream_decodes_into_named_stacks_with_times(agent, chain):
    session = Session(agent.address)
    _, launched = hold(session, chain, 200)
    before_ns = time.time_ns()
    capture = Capture(session, target=pb.Target(pids=[launched.pid], at_exec=True), event="cpu-clock", hz=999)
    session.call("launcher", pb.LAUNCHER_RELEASE, launched)
    stream, totals = capture.finish(cancel=False)
    after_ns = time.time_ns()
    symbolizer = Symbolizer(stream, chain, lambda module: session.read_module(module.id))
    assert totals.end_reason == "exit" and symbolizer.share(stream.samples, "_start;main;outer;inner") > 0.9 * LENIENCE
    assert capture.started.weight_is_time and capture.started.host == os.uname().nodename
    assert sum(s.count * s.weight for s in stream.samples) == pytest.approx(200e6, rel=0.3)
    times = [sample.unix_ns for sample in stream.samples]
    assert before_ns <= times[0] and times[0] + 150e6 < times[-1] <= after_ns

    cgroups = {line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    sample = next(s for s in stream.samples if symbolizer.names(s).endswith("inner"))
    assert (sample.thread.pid, sample.thread.tid, sample.thread.comm) == (launched.pid, launched.pid, "chain")
    assert (sample.cgroup or "/") in cgroups
    after_calls = {int(address, 16) for address in
                   re.findall(r"\t(?:call |bl\t).*\n +(\w+):", run("objdump", "-d", "--no-show-raw-insn", "copy").stdout)}
    callers = [address + 1 for module, address in sample.stack if module == symbolizer.module.id][1:3]
    assert len(callers) == 2 and set(callers) <= after_calls
    assert Session(agent.address).refusal("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(
        module=symbolizer.module.id))[0] == pb.NOT_FOUND

    # A copy is not drained: this one, of the C library, waits at its credit.
    libc = next(module for module in stream.modules.values() if "libc" in module.path)
    session.call("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(module=libc.id, size=libc.size))
    session.send(DATA, session.last_id, b"unwanted")
    session.send(CANCEL, session.last_id)
    assert session.drain(session.last_id)[1].status == pb.CANCELLED
    assert not [frame for frame in session.held if frame.kind == CREDIT]


def test_a_renamed_thread_is_defined_again_and_a_cut_stack_goes_back_to_stack_1(start, agent):
    script = ("import time\ndef spin(depth):\n  if depth: return list(map(spin, [depth - 1]))\n"
              "  end = time.process_time() + 0.1\n  while time.process_time() < end: pass\n"
              "for name, depth in (('deep', 400), ('shallow', 0)):\n"
              "  with open('/proc/self/comm', 'w') as comm: comm.write(name)\n  spin(depth)")
    session = Session(agent.address)
    _, launched = hold(session, "/usr/bin/python3", "-c", script)
    capture = Capture(session, target=pb.Target(pids=[launched.pid], at_exec=True), hz=499, source="perf")
    session.call("launcher", pb.LAUNCHER_RELEASE, launched)
    stream, _ = capture.finish(cancel=False)
    seen = Counter((sample.thread.tid, sample.thread.comm, sample.is_truncated) for sample in stream.samples)
    assert seen[launched.pid, "deep", True] > 10 and seen[launched.pid, "shallow", False] > 10


def test_the_interrupter_gives_the_same_stream(start, agent, chain):
    session = Session(agent.address)
    capture = Capture(session, "interrupter", target=pb.Target(pids=[start(chain).pid]), hz=499)
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_SAMPLE] >= 30)
    stream, _ = capture.finish()
    assert Symbolizer(stream, chain, lambda module: session.read_module(module.id)).share(
        stream.samples, "_start;main;outer;inner") > 0.8


def test_stacks_stay_right_after_a_reset(start, agent, history):
    session = Session(agent.address)
    target = start(history, "wanders", 1000000)
    capture = Capture(session, target=pb.Target(pids=[target.pid]), hz=1999)
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_RESET])
    seen = sum(kind == pb.PROFILE_RECORD_SAMPLE for kind, _ in wire.records(capture.data))
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_SAMPLE] > seen + 50)
    target.kill()
    stream, _ = capture.finish()
    symbolizer = Symbolizer(stream, history, lambda module: session.read_module(module.id))
    # Each stack is on the way down, at the bottom or on the way up.
    assert symbolizer.share(stream.samples[seen:], "_start;main;wanders(;wander){1,301}") > 0.8
    assert symbolizer.share(stream.samples[seen:], "_start;main;wanders(;wander){301}") > 0.2
    assert all(sample.weight and sample.thread.pid == target.pid for sample in stream.samples)


def test_under_a_budget_a_sample_stands_for_several(start, agent, chain):
    target = start(chain)
    capture = Capture(Session(agent.address), target=pb.Target(pids=[target.pid]), hz=9999, cpu_budget_ppm=2000)
    while not any(sample.count > 1 for sample in ProfileStream(capture.data, capture.started).samples):
        size = len(capture.data)
        capture.read_until(lambda _: len(capture.data) > size)
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_TOTALS])
    stream, totals = capture.finish()
    assert totals.slowed_ns and 0 < totals.lowest_hz < 9999
    assert sum(sample.count for sample in stream.samples) > totals.delivered


def test_spans_and_waits_add_up_to_the_time_that_passed(start, agent):
    session = Session(agent.address)
    target = start("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def wake():
        target.stdin.write(b"\n")
        target.stdout.read(1)

    wake()
    capture = Capture(session, target=pb.Target(pids=[target.pid]), wall_clock=True)
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_WAIT] and kinds[pb.PROFILE_RECORD_WAITS_GO_ON])
    for _ in range(20):
        wake()
        run("sleep", "0.005")
    capture.read_until(lambda kinds: kinds[pb.PROFILE_RECORD_WAIT_END] and kinds[pb.PROFILE_RECORD_SPAN])
    stream, totals = capture.finish()
    assert sum(s.count * s.weight for s in stream.samples) == pytest.approx(totals.duration_ns, rel=0.2)
    assert max(stream.samples, key=lambda sample: sample.count).state == pb.THREAD_SLEEPING


def test_a_recorders_segments_decode_alone_and_their_modules_open_by_key(start, agent, chain):
    session = Session(agent.address)
    target = start(chain)
    session.call("recorder", pb.RECORDER_START, pb.RecorderStart(
        target=pb.Target(pids=[target.pid]), hz=499, cpu_budget_ppm=1000000))
    for _ in range(2):  # each start begins a segment
        wait_for_cpu(target.pid, 0.1)
        settings = session.call("recorder", pb.RECORDER_STOP, reply_type=pb.Recorder).settings
        session.call("recorder", pb.RECORDER_START, settings)
    session.call("recorder", pb.RECORDER_STOP)

    reader = Session(agent.address)
    window = reader.call("recorder", pb.RECORDER_DUMP, pb.RecorderDump(last_ns=600 * 10**9), pb.RecorderWindow)
    data, end = reader.drain(reader.last_id)
    assert pb.RecorderDumped.FromString(end.body) == pb.RecorderDumped()
    streams = [ProfileStream(segment) for segment in wire.segments(data)]
    assert len(streams) >= 2 and sum(len(stream.samples) for stream in streams) == window.recorder.samples
    first = next(iter(streams[0].modules))
    assert reader.refusal("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(module=first))[0] == pb.NOT_FOUND

    def read(module):
        opened = reader.call("recorder", pb.RECORDER_OPEN_MODULE, pb.RecorderModule(key=module.key), pb.Module)
        return reader.read_module(opened.id)

    for stream in streams:
        assert stream.kinds[0] == pb.PROFILE_RECORD_STARTED and not stream.totals
        done = 0
        for interval, count in stream.intervals:
            check_totals(interval.totals, stream.samples[done:count])
            done = count
        assert done == len(stream.samples)
        assert all(window.from_unix_ns <= sample.unix_ns < window.to_unix_ns for sample in stream.samples)
    busiest = max(streams, key=lambda stream: len(stream.samples))
    assert Symbolizer(busiest, chain, read).share(busiest.samples, "_start;main;outer;inner") > 0.8


def test_a_peer_that_says_nothing_gets_a_deadline(silence):
    output = silence.stdout.read()
    assert wire.HEADER.unpack_from(output) == (len(output) - wire.HEADER.size, END, 0, pb.DEADLINE, 0, 0, 0)
