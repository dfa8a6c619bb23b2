"""The agent's protocol, listeners and shutdown, mostly through an independent client."""
import os
import resource
import signal
import struct
from pathlib import Path

import pytest

import wire
from support import (NOBODY, SONDE, SONDED, TIMEOUT_S, Agent, Recording, needs_root, run, sonde,
                     wait_for_cpu, wait_until)
from wire import Session, pb


def launch(session, *argv):
    packed = b"".join(os.fsencode(word) + b"\0" for word in argv)
    launched = session.call("launcher", pb.LAUNCHER_LAUNCH, pb.LaunchRequest(arguments=packed), pb.Launched)
    stream = session.last_id
    session.call("launcher", pb.LAUNCHER_RELEASE, launched)
    return stream, launched.pid


@pytest.fixture
def tcp_agent(start):
    Path("token").write_text("open sesame\n")
    agent = Agent(start, "--token-file", "token", address="tcp:127.0.0.1:0")
    yield agent
    agent.stop()


def test_hello_lists_services_limits_and_rights(start):
    hello = Session(Agent(start).address).hello
    assert (hello.version, hello.rights, hello.max_body_bytes) == (1, 0b111, 65536)
    assert {"agent", "sampler", "symbols", "launcher"} <= {service.name for service in hello.services}


def test_a_failed_request_leaves_the_session_alive(start):
    session = Session(Agent(start).address)
    for service, method in (("agent", 999), (999, 1), (None, 999)):
        status, sentence = session.refusal(service, method)
        assert status == pb.UNIMPLEMENTED and "unimplemented" in sentence
    assert session.refusal("sampler", pb.PROFILE_METHOD_START, b"\xff\xff")[0] == pb.INVALID
    assert session.refusal("sampler", pb.PROFILE_METHOD_START)[0] == pb.INVALID
    assert session.refusal("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(module=1))[0] == pb.NOT_FOUND
    status, sentence = session.refusal("launcher", pb.LAUNCHER_LAUNCH)
    assert status == pb.DENIED and "--allow execute" in sentence
    session.call(None, pb.SESSION_PING)


def test_pipelined_requests_split_anywhere_are_answered_in_order(agent):
    session = Session(agent.address)
    ids = range(3, 2003, 2)
    data = b"".join(wire.encode(wire.REQUEST, id, method=pb.SESSION_PING) for id in ids)
    for at in range(0, 100):
        session.socket.sendall(data[at:at + 1])
    session.socket.sendall(data[100:])
    assert [session.read().id for _ in ids] == list(ids)


@pytest.mark.parametrize("data", [
    wire.HEADER.pack(65537, wire.REQUEST, 0, 0, 0, 2, 3),
    wire.HEADER.pack(0, 99, 0, 0, 0, 2, 3),
    wire.HEADER.pack(0, wire.REQUEST, 0, 0, 0, 2, 4),
    wire.HEADER.pack(0, wire.REPLY, 0, 0, 0, 2, 4),
], ids=["too large", "unknown kind", "even id", "reply to nothing"])
def test_broken_framing_closes_the_session_with_a_last_status(agent, data):
    session = Session(agent.address)
    session.socket.sendall(data)
    assert session.last_status()[0] == pb.PROTOCOL
    Session(agent.address).call(None, pb.SESSION_PING)


def test_a_client_of_another_version_is_told_so(agent):
    session = Session(agent.address, hello=False)
    session.request(None, pb.SESSION_HELLO, pb.HelloRequest(min_version=7, max_version=9))
    status, sentence = session.last_status()
    assert status == pb.UNAVAILABLE and "version 1 and the client 7 to 9" in sentence and not session.held


def test_a_stream_stops_at_its_credit_and_loses_nothing(agent):
    session = Session(agent.address)
    stream, pid = launch(session, "seq", "300000")
    received = b""
    while len(received) < wire.WINDOW:
        received += session.receive(lambda frame: frame.kind == wire.DATA).body
    wait_until(lambda: "pipe_write" in Path(f"/proc/{pid}/wchan").read_text(), "a full pipe")
    session.call(None, pb.SESSION_PING)
    assert len(received) == wire.WINDOW and not session.held

    session.send(wire.CREDIT, stream, struct.pack("<I", wire.WINDOW))
    rest, end = session.drain(stream)
    text = b"".join(payload for _, payload in wire.records(received + rest))
    assert text.split() == [b"%d" % number for number in range(1, 300001)]
    assert (end.status, pb.CommandExit.FromString(end.body).code) == (0, 0)


def test_a_client_that_never_reads_delays_nobody_and_costs_little(agent):
    before = agent.status()
    stuck = Session(agent.address)
    stuck.socket.setblocking(False)
    request = wire.encode(wire.REQUEST, 3, service=stuck.services["agent"], method=999)
    pending, sent, stalls = b"", 0, 0
    other = Session(agent.address)
    while stalls < 50:
        try:
            pending = pending or request * 1000
            count = stuck.socket.send(pending)
            pending, sent, stalls = pending[count:], sent + count, 0
        except BlockingIOError:
            stalls += 1
            other.call(None, pb.SESSION_PING)
        assert sent < 4 << 20, "the agent reads without limit"
    assert agent.status()["requests"] - before["requests"] < sent / len(request)


def test_cancelling_or_leaving_ends_a_launched_command(agent):
    session = Session(agent.address)
    stream, _ = launch(session, "sleep", "1000")
    session.send(wire.CANCEL, stream)
    assert pb.CommandExit.FromString(session.drain(stream)[1].body).signal == signal.SIGTERM
    _, pid = launch(session, "sh", "-c", "trap '' TERM; echo ready; sleep 1000")
    session.receive(lambda frame: frame.kind == wire.DATA)
    status, _ = Session(agent.address).refusal("launcher", pb.LAUNCHER_SIGNAL, pb.SignalRequest(pid=pid, signal=9))
    assert status == pb.NOT_FOUND
    session.close()
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the command to be killed and reaped")


def test_a_launched_command_starts_clean(agent):
    session = Session(agent.address)
    stream, pid = launch(session, "sh", "-c", "echo; exec sleep 1000")
    session.receive(lambda frame: frame.kind == wire.DATA)
    wait_until(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])
    status = Path(f"/proc/{pid}/status").read_text()
    assert "SigBlk:\t0000000000000000" in status and "SigIgn:\t0000000000000000" in status
    agent.process.kill()
    agent.process.wait()
    wait_until(lambda: not Path(f"/proc/{pid}/fd/0").exists(), "the command to die with the agent")


def test_unclaimed_passed_descriptors_are_closed(agent):
    session = Session(agent.address)
    reader, writer = os.pipe()
    session.call(None, pb.SESSION_PING, fd=writer)
    os.close(writer)
    assert os.read(reader, 1) == b""


def test_running_out_of_descriptors_pauses_accepting(agent):
    first = Session(agent.address)
    limit = agent.fd_count() + 3
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    crowd = []
    while "accepting is paused" not in agent.log.read_text():
        crowd.append(Session(agent.address, hello=False))
        crowd[-1].request(None, pb.SESSION_HELLO, pb.HelloRequest(min_version=1, max_version=1))
        first.call(None, pb.SESSION_PING)
    waiting = Session(agent.address, hello=False)
    id = waiting.request(None, pb.SESSION_HELLO, pb.HelloRequest(min_version=1, max_version=1))
    first.call(None, pb.SESSION_PING)
    for session in crowd:
        session.close()
    assert waiting.reply(id).status == 0
    assert first.call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus).accept_pauses >= 1


def test_tcp_needs_the_right_token(tcp_agent):
    for token in (b"", b"open", b"open sesame\0", b"open sesamE"):
        session = Session(tcp_agent.address, hello=False)
        session.request(None, pb.SESSION_HELLO, pb.HelloRequest(min_version=1, max_version=1, token=token))
        assert session.last_status()[0] == pb.UNAUTHENTICATED
    session = Session(tcp_agent.address, hello=False)
    session.request(1, pb.AGENT_GET_STATUS)
    assert session.last_status()[0] == pb.PROTOCOL
    assert "--token-file" in run(*tcp_agent.client, "status", check=False).stderr
    Session(tcp_agent.address, b"open sesame").call(None, pb.SESSION_PING)


@pytest.mark.parametrize("saved", [b"open sesame", b"\xef\xbb\xbfopen sesame\r\n", b"  open sesame \n\n"])
def test_a_token_file_is_read_as_people_save_it(tcp_agent, saved):
    Path("copy").write_bytes(saved)
    assert "sessions" in run(*tcp_agent.client, "--token-file", "copy", "status").stdout


def test_tcp_has_keepalive_and_can_be_rebound_at_once(start, tcp_agent):
    session = Session(tcp_agent.address, b"open sesame")
    port = tcp_agent.address.rsplit(":", 1)[1]
    wait_until(lambda: "keepalive" in run("ss", "-Htno", f"sport = :{port}").stdout)
    tcp_agent.stop()
    session.close()
    Agent(start, "--token-file", "token", address=tcp_agent.address, name="again").stop()


@needs_root
def test_a_wildcard_address_takes_both_families(start):
    Path("token").write_text("t")
    isolated = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", SONDED)
    agent = Agent(start, "--token-file", "token", "--allow-plaintext", address="tcp::7000", program=isolated)
    for host in ("127.0.0.1", "[::1]"):
        run("nsenter", "--net", "-t", agent.pid, SONDE, "-H", f"tcp:{host}:7000", "--token-file", "token", "status")
    refused = run(*isolated, "--listen", "tcp:0.0.0.0:7000", "--token-file", "token", check=False)
    assert refused.returncode == 1 and "--allow-plaintext" in refused.stderr


@pytest.mark.parametrize("argv, error_text", [
    ([], "either --listen"),
    (["--listen", "tcp:127.0.0.1:0"], "needs --token-file"),
    (["--listen", "tcp:::1:80"], "brackets"),
    (["--listen", "ssh:host"], "unix:PATH or tcp:HOST:PORT"),
    (["--stdio", "--allow", "everything"], "'everything' is not a right"),
])
def test_wrong_usage_names_the_cause(argv, error_text):
    done = run(SONDED, *argv, check=False)
    assert done.returncode == 2 and error_text in done.stderr


def test_a_stale_socket_is_replaced_and_a_live_one_is_not(start):
    first = Agent(start, address="unix:s")
    refused = run(SONDED, "--listen", "unix:s", check=False)
    assert refused.returncode == 1 and "in use" in refused.stderr
    assert first.status()["pid"] == first.pid
    first.process.kill()
    first.process.wait()
    assert Path("s").is_socket()
    second = Agent(start, address="unix:s")
    assert second.status()["pid"] == second.pid
    second.stop()
    assert not Path("s").exists()

    Path("s").write_text("precious")
    assert "not a socket" in run(SONDED, "--listen", "unix:s", check=False).stderr
    assert Path("s").read_text() == "precious"


@needs_root
def test_a_unix_socket_admits_by_peer_credentials(start, ordinary):
    agent = Agent(start, "--group", "4242")
    os.chmod("agent.sock", 0o666)
    refused = run(*ordinary.sonde, "-H", agent.address, "status", check=False)
    assert refused.returncode == 1 and "admits only" in refused.stderr
    run(*NOBODY[:3], "--groups=7,4242", "./sonde", "-H", agent.address, "status")


def test_stdio_answers_everything_that_came_before_the_end_of_its_input():
    hello = wire.encode(wire.REQUEST, 1, pb.HelloRequest(min_version=1, max_version=1), method=1)
    output = run(SONDED, "--stdio", input=hello + wire.encode(wire.REQUEST, 3, method=2), text=False).stdout
    assert pb.HelloReply.FromString(output[16:-16]).rights == 0b111111
    assert output[-16:] == wire.encode(wire.REPLY, 3, method=2)


def test_verbose_logs_each_request(start):
    agent = Agent(start, "-v")
    agent.status()
    assert "agent.GetStatus" in agent.log.read_text()


def test_a_log_that_nobody_reads_does_not_stop_the_agent(start):
    reader, writer = os.pipe()
    start(SONDED, "-v", "--listen", "unix:s", stderr=writer)
    assert b"listening" in os.read(reader, 100)
    session = Session("unix:s")
    for _ in range(3000):
        session.call(None, pb.SESSION_PING)
    assert session.call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus).log_lines_dropped > 0


def test_an_idle_agent_never_wakes(agent, start, chain):
    sonde("-H", agent.address, "record", "-o", "out.folded", "--", chain, 20)
    session = Session(agent.address)

    def turns_while(work):
        first = session.call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus)
        work()
        return session.call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus).loop_turns - first.loop_turns

    # A call takes a turn to read and one to finish writing.
    wait_until(lambda: turns_while(lambda: run("sleep", "1.1")) <= 2)


def test_shutdown_tells_sessions_and_drains_captures(start, chain):
    agent = Agent(start, "-v")
    target = start(chain)
    idle, busy = Session(agent.address), Session(agent.address)
    busy.call("sampler", pb.PROFILE_METHOD_START, pb.ProfileRequest(target=pb.Target(pids=[target.pid])))
    stream = busy.last_id
    recording = Recording(start, "-p", target.pid, program=agent.client)
    wait_for_cpu(target.pid, 0.2)
    agent.process.terminate()

    for session in (idle, busy):
        assert session.receive(lambda frame: frame.kind == wire.EVENT).method == pb.SESSION_EVENT_SHUTDOWN
    assert idle.last_status()[0] == pb.SHUTDOWN
    data, end = busy.drain(stream)
    samples = sum(kind == pb.PROFILE_RECORD_SAMPLE for kind, _ in wire.records(data))
    assert 0 < samples == pb.ProfileTotals.FromString(end.body).delivered
    with pytest.raises(FileNotFoundError):
        Session(agent.address)
    assert busy.refusal("agent", pb.AGENT_GET_STATUS)[0] == pb.SHUTDOWN
    assert busy.refusal("launcher", pb.LAUNCHER_LAUNCH)[0] == pb.DENIED
    busy.call(None, pb.SESSION_PING)
    module = next(pb.Module.FromString(payload) for kind, payload in wire.records(data) if kind == pb.PROFILE_RECORD_MODULE)
    assert len(busy.read_module(module.id, 4)) == 4
    for service, method in (("recorder", pb.RECORDER_OPEN_MODULE), ("perftool", pb.PERF_METHOD_STOP)):
        assert busy.refusal(service, method, b"\xff")[0] == pb.INVALID
    assert "stopping the backends" not in agent.log.read_text()
    busy.close()

    profile = recording.wait()
    profile.expect(";main;outer;inner")
    assert "shutting down" in profile.stderr
    assert agent.process.wait(TIMEOUT_S) == 0
    assert "stopping the backends" in agent.log.read_text()
    assert target.poll() is None
