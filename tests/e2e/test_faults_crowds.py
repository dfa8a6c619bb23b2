"""Many sessions at once, and floods of connections that never say hello."""
import resource
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import wire
from fault_scenarios import SCENARIOS, fault_programs  # noqa: F401
from faults import IS_WHOLE, Client, Watched, chance
from support import needs_root
from wire import pb

pytestmark = needs_root
SESSIONS = 1000
FLOOD = 5000 if IS_WHOLE else 500
STRANGERS = 128  # LIMIT_UNAUTHENTICATED_SESSIONS
HELLO = wire.encode(wire.REQUEST, 1, pb.HelloRequest(min_version=1, max_version=1, token=b"wrong"),
                    method=pb.SESSION_HELLO)


@pytest.fixture(params=["unix", "tcp"])
def watched(request, start, fault_programs):  # noqa: F811
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    Path("token").write_text("secret")
    made = Watched(start, fault_programs, "--token-file", "token",
                   address="tcp:127.0.0.1:0" if request.param == "tcp" else None)
    made.token = b"secret"
    serve(made)
    made.settle_memory()
    yield made
    made.stop()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def serve(watched):
    with Client(watched) as client:
        SCENARIOS["cpu"](client)


def test_a_thousand_sessions_are_served_at_once(watched):
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(watched)) for _ in range(SESSIONS)]
        ids = [client.submit("agent", pb.AGENT_GET_STATUS) for client in clients]
        for client, id in zip(clients, ids):
            assert client.outcome(wire.REPLY, id, pb.AgentStatus).sessions == SESSIONS
        serve(watched)
        assert watched.agent.task_count() == 1
        # They all leave at once, some with a stream open, and some with a reset.
        for client in clients[::49]:
            client.submit("agent", pb.AGENT_LIST_PROCESSES, is_stream=True)
        for client in clients[::2]:
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    watched.check()


def flood(watched, stack, say, count):
    for _ in range(count):
        stranger = wire.Session(watched.address, hello=False)
        stack.callback(stranger.close)
        with suppress(BrokenPipeError, ConnectionResetError):
            stranger.socket.sendall(say())


FLOODS = {
    "silent": lambda random: b"",
    "half a hello": lambda random: HELLO[:random.randrange(1, len(HELLO))],
    "garbage": lambda random: random.choice((
        random.randbytes(random.randrange(1, 2000)), b"GET / HTTP/1.1\r\n\r\n", bytes(64),
        wire.HEADER.pack(0xFFFFFFFF, wire.REQUEST, 0, 0, 0, 1, 1))),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_locks_no_client_out(watched, kind):
    random = chance()
    with ExitStack() as stack:
        earlier = stack.enter_context(Client(watched))
        oldest = wire.Session(watched.address, hello=False)
        stack.callback(oldest.close)
        for _ in range(5):
            flood(watched, stack, lambda: FLOODS[kind](random), FLOOD // 5)
            serve(watched)
            earlier.ask(None, pb.SESSION_PING)
            assert len(watched.fds()) < watched.baseline["descriptors"] + STRANGERS + 32
        assert kind == "garbage" or oldest.read() is None
    watched.check()


def test_a_flood_that_takes_every_descriptor_locks_no_client_out(watched):
    watched.allow_fds(20)
    with ExitStack() as stack:
        flood(watched, stack, lambda: b"", 200)
        with Client(watched) as client:
            status = client.ask("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus)
        # With one stranger dropped for each pause, a full backlog would take minutes.
        assert status.sessions_refused >= 170 and 0 < status.accept_pauses < 100
    watched.heal()
    watched.check()
