"""What the fault tests share: an agent that is watched for leaks, and a client that has stages.

After each case a new client is served; no session, call, module, reservation, orphan, trace instance or
enabled driver is left; descriptors, heap blocks, shared mappings, tasks and children are no more than
after one undisturbed run; and the target is neither stopped nor traced, and still runs its code.
"""
import ctypes
import itertools
import mmap
import os
import random
import resource
import select
import signal
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import wire
from support import BUILD, TIMEOUT_S, Agent
from wire import pb

FAULTY = BUILD / "sonded-faulty"
IS_WHOLE = os.environ.get("SONDE_FAULTS") == "all"
SEED = os.environ.get("SONDE_FAULTS_SEED", "1")
PATIENCE_S = TIMEOUT_S / 2
FOR_EVER = 1 << 62
IDLE_MS = 50


def chance():
    """The same in every run of one test."""
    return random.Random(SEED + os.environ["PYTEST_CURRENT_TEST"].split("::")[1])


def some(cases, count):
    """Every case in the whole sweep, and otherwise a fixed few."""
    cases = list(cases)
    assert cases
    if IS_WHOLE or len(cases) <= count:
        return cases
    return [cases[index] for index in sorted(chance().sample(range(len(cases)), count))]


@contextmanager
def case(**values):
    """Says which case of a sweep failed."""
    try:
        yield
    except Exception as failure:
        failure.add_note(f"in the case {values}, with seed {SEED}")
        raise


class Control(ctypes.Structure):
    """Shared with tests/fixtures/faults/allocator.c."""

    _fields_ = [*((name, ctypes.c_int64) for name in (
        "count", "first_failing", "past_failing", "refuses_forks", "agent_pid", "live_blocks",
        "live_bytes", "folder_count")), ("folders", ctypes.c_char * 32 * 64)]

    @classmethod
    def create(cls):
        """Returns it, and the command of an agent that obeys it."""
        path = Path("control").resolve()
        path.unlink(missing_ok=True)
        path.write_bytes(bytes(ctypes.sizeof(cls)))
        with path.open("r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0)), ("env", f"SONDE_FAULTS_FILE={path}", FAULTY)

    def fail(self, skipped, count=1):
        """Fails `count` allocations, after the next `skipped`."""
        self.first_failing = self.count + skipped
        self.past_failing = self.first_failing + count

    def heal(self):
        self.past_failing = self.refuses_forks = 0


def proc_text(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


def status_of(pid, field):
    return (proc_text(pid, "status").partition(f"\n{field}:")[2].split() or [""])[0]


def children_of(pid):
    return [int(word) for word in proc_text(pid, f"task/{pid}/children").split()]


class Descendant:
    """Held by a pidfd, so that a signal cannot reach a stranger who has inherited the pid."""

    def __init__(self, pid):
        self.pid, self.fd = pid, os.pidfd_open(pid)

    def __del__(self):
        with suppress(AttributeError):
            os.close(self.fd)

    def is_alive(self):
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return not poll.poll(0)

    def kill(self):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.fd, signal.SIGKILL)


def descendants_of(parent):
    for pid in children_of(parent):
        with suppress(ProcessLookupError):
            child = Descendant(pid)
            if status_of(pid, "PPid") == str(parent):
                yield child
                yield from descendants_of(pid)


class Target:
    """A running tests/fixtures/faults/target.c."""

    def __init__(self, start, program, is_busy):
        self.process = start(program, int(is_busy), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.pid = self.process.pid
        assert self.answers()

    def answers(self):
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"?")
            return self.process.stdout.read(1) == b"?"
        return False

    def held_threads(self):
        tids = os.listdir(f"/proc/{self.pid}/task")
        return [tid for tid in tids
                if status_of(tid, "State") in ("t", "T") or status_of(tid, "TracerPid") not in ("0", "")]

    def kill(self):
        """Does not wait: a tracer has to let go first."""
        self.process.kill()

    def bury(self):
        self.process.kill()
        self.process.wait(PATIENCE_S)
        self.process.stdin.close()
        self.process.stdout.close()


class Watched:
    """An agent of the test's own, with a target, and the check that a fault has left nothing."""

    def __init__(self, start, programs, *argv, is_busy=True, tracefs=None, gator=None, **options):
        self.start, self.programs, self.tracefs, self.gator = start, programs, tracefs, gator
        self.argv, self.options = ("--allow", "debug,execute", *argv), options
        self.token = b""
        self.is_busy = is_busy
        self.target = Target(start, programs.target, is_busy)
        self.seen = []
        self.launch()

    def launch(self):
        self.control, program = Control.create()
        self.agent = Agent(self.start, *self.argv, program=program, **self.options)
        self.pid, self.address = self.agent.pid, self.agent.address
        self.fd_limits = resource.prlimit(self.pid, resource.RLIMIT_NOFILE)
        self.baseline = self.holdings()
        # A first call makes tables that stay, so the heap counts only from settle_memory on.
        self.baseline["heap blocks"] = self.baseline["heap bytes"] = FOR_EVER

    def renew_target(self):
        self.target.bury()
        self.target = Target(self.start, self.programs.target, self.is_busy)

    def fds(self):
        return {int(name) for name in os.listdir(f"/proc/{self.pid}/fd")}

    def allow_fds(self, count):
        """Lets the agent open only so many more descriptors."""
        taken = self.fds()
        free = (fd for fd in itertools.count() if fd not in taken)
        limit = next(itertools.islice(free, count, None))
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, (limit, self.fd_limits[1]))

    def heal(self):
        self.control.heal()
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, self.fd_limits)

    def descendants(self):
        """They are remembered, so that the check sees those that lose their parent."""
        found = list(descendants_of(self.pid))
        self.seen = [old for old in self.seen if old.is_alive() and all(old.pid != new.pid for new in found)] + found
        return found

    def instances(self):
        names = {bytes(name).rstrip(b"\0").decode() for name in self.control.folders} - {""}
        return [name for name in names if (self.tracefs / "instances" / name).exists()]

    def traces(self):
        """What can outlive the agent itself."""
        own = children_of(self.pid)
        return {
            "orphans": sum(old.is_alive() and old.pid not in own for old in self.seen),
            "trace instances": len(self.instances()),
            "enabled drivers": int((self.gator.root / "enable").read_text()) if self.gator else 0,
            "stopped threads": len(self.target.held_threads()),
        }

    def holdings(self):
        return {
            "descriptors": len(self.fds()),
            "heap blocks": self.control.live_blocks,
            "heap bytes": self.control.live_bytes,
            "shared mappings": sum(line.split()[1].endswith("s") for line in proc_text(self.pid, "maps").splitlines()),
            "tasks": self.agent.task_count(),
            "children": len(children_of(self.pid)),
            **self.traces(),
        }

    def excess(self):
        assert self.agent.process.poll() is None, f"the agent died: {self.agent.log.read_text()[-2000:]}"
        return {name: count - self.baseline[name] for name, count in self.holdings().items()
                if count > self.baseline[name]}

    def settle_memory(self):
        """Takes the heap as it is now, after a call has run once, as the baseline."""
        self.check()
        # A table that a fault has made grow one step further stays that size.
        self.baseline["heap blocks"] = self.control.live_blocks
        self.baseline["heap bytes"] = self.control.live_bytes + 32 * 1024

    def check(self, patience_s=PATIENCE_S):
        """The agent serves a new client, holds no more than at its baseline, and did no harm."""
        def unfinished():
            with Client(self) as client:
                status = client.ask("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus)
            found = {"sessions": status.sessions - 1, "calls": status.open_calls,
                     "captures": status.captures, "modules": status.modules,
                     # To the MiB, as the two figures are not read at one instant.
                     "MiB reserved": round((status.memory_bytes - status.rss_bytes) / (1 << 20))}
            return {name: count for name, count in found.items() if count > 0}

        expect_none(lambda: self.excess() or unfinished(), patience_s)
        expect_none(self.excess, patience_s)
        assert self.target.answers(), f"the target was harmed: {self.target.process.wait()}"

    def stop(self):
        self.heal()
        self.agent.stop()
        expect_none(self.traces)


def expect_none(count, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while left := {name: number for name, number in count().items() if number}:
        assert time.monotonic() < deadline, f"left behind: {left}"
        time.sleep(0.002)


class Interrupted(Exception):
    """A call failed in order, or its session ended. Under a fault, that is no error."""


class Reader:
    """Stands in for a session's buffered input, which can neither time out nor read in bytes."""

    def __init__(self, client):
        self.client, self.unread = client, bytearray()
        self.poll = select.poll()
        self.poll.register(client.socket, select.POLLIN)

    def read(self, size):
        client = self.client
        while len(self.unread) < size:
            if client.when_idle and not self.poll.poll(IDLE_MS):
                client.when_idle()
            try:
                data = client.socket.recv(client.read_size)
            except ConnectionResetError:
                data = b""
            if not data:
                raise Interrupted("the connection closed")
            self.unread += data
        data = bytes(self.unread[:size])
        del self.unread[:size]
        return data

    def close(self):
        pass


class Client(wire.Session):
    """A session that holds the agent to one reply and one end for each call.

    A stage is a point at which the client has just sent a request or a cancel, or has just had a
    reply, a stream's awaited data or its end. `at_stage` is called at each, with its number.
    `when_idle` is called whenever the agent has been silent for a while.
    """

    def __init__(self, watched, at_stage=None, when_idle=None, read_size=1 << 16):
        super().__init__(watched.address, hello=False)
        self.input.close()
        self.input = Reader(self)
        self.socket.settimeout(PATIENCE_S)
        self.watched, self.at_stage, self.when_idle, self.read_size = watched, at_stage, when_idle, read_size
        self.stages = 0
        self.unanswered, self.streams, self.data = set(), set(), {}

    def __enter__(self):
        try:
            hello = self.ask(None, pb.SESSION_HELLO, pb.HelloRequest(
                min_version=1, max_version=1, token=self.watched.token), pb.HelloReply)
        except BaseException:
            self.close()
            raise
        self.services.update((service.name, service.id) for service in hello.services)
        return self

    def __exit__(self, *exception):
        self.close()

    def stage(self):
        self.stages += 1
        if self.at_stage:
            self.at_stage(self, self.stages - 1)

    def read(self):
        frame = super().read()
        if frame.status:
            assert wire.reason(frame), f"a failure with no sentence: {frame}"
        if frame.kind == wire.END and frame.id == 0:
            raise Interrupted(wire.reason(frame))
        if frame.kind == wire.REPLY:
            assert frame.id in self.unanswered, f"a second reply: {frame}"
            self.unanswered.remove(frame.id)
        elif frame.kind in (wire.DATA, wire.END):
            assert frame.id in self.streams - self.unanswered, f"outside any stream: {frame}"
        if frame.kind == wire.END or (frame.kind == wire.REPLY and frame.status):
            self.streams.discard(frame.id)
        if frame.kind == wire.DATA:
            self.data[frame.id] += frame.body
            self.send(wire.CREDIT, frame.id, struct.pack("<I", len(frame.body)))
        return frame

    def send(self, *frame, **fields):
        # What the agent said before it closed is still to be read.
        with suppress(BrokenPipeError, ConnectionResetError):
            super().send(*frame, **fields)

    def submit(self, service, method, message=b"", is_stream=False):
        self.last_id += 2
        self.unanswered.add(self.last_id)
        if is_stream:
            self.streams.add(self.last_id)
            self.data[self.last_id] = bytearray()
        self.send(wire.REQUEST, self.last_id, message, self.services[service], method)
        return self.last_id

    def outcome(self, kind, id, body_type):
        frame = self.receive(lambda frame: frame.kind == kind and frame.id == id)
        self.stage()
        if frame.status:
            raise Interrupted(wire.reason(frame))
        return body_type and body_type.FromString(frame.body)

    def ask(self, service, method, message=b"", reply_type=None, is_stream=False):
        id = self.submit(service, method, message, is_stream)
        self.stage()
        return self.outcome(wire.REPLY, id, reply_type)

    def open(self, service, method, message=b"", reply_type=None):
        """Returns the stream's id, and the reply."""
        reply = self.ask(service, method, message, reply_type, is_stream=True)
        return self.last_id, reply

    def records(self, id):
        """The whole records so far."""
        data, at, found = bytes(self.data[id]), 0, []
        with suppress(IndexError):
            while True:
                kind, at = wire.varint(data, at)
                size, at = wire.varint(data, at)
                if at + size > len(data):
                    break
                found.append((kind, data[at:at + size]))
                at += size
        return found

    def await_data(self, id, is_enough=lambda: True):
        deadline = time.monotonic() + PATIENCE_S
        while not (self.data[id] and is_enough()):
            if id not in self.streams:
                raise Interrupted(f"the stream ended early: {self.held[-1:]}")
            assert time.monotonic() < deadline, "the awaited data never came"
            if (frame := self.read()).kind != wire.DATA:
                self.held.append(frame)
        self.stage()

    def await_record(self, id, wanted, count=1):
        def found():
            return [payload for kind, payload in self.records(id) if kind == wanted]

        self.await_data(id, lambda: len(found()) >= count)
        return found()[count - 1]

    def finish(self, id, end_type=None):
        return self.outcome(wire.END, id, end_type)

    def cancel(self, id, end_type=None):
        self.send(wire.CANCEL, id)
        self.stage()
        return self.finish(id, end_type)

    def cancel_all(self):
        for id in self.unanswered | self.streams:
            self.send(wire.CANCEL, id)

    def wind_up(self):
        """Every call completes once it is cancelled, and the session goes on."""
        self.at_stage = None
        self.cancel_all()
        while self.unanswered or self.streams:
            self.read()
        self.ask(None, pb.SESSION_PING)
