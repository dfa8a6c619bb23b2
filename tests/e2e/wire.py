"""A small client written from docs/protocol.md alone, on stock protobuf and none of sonde's code."""
import array
import functools
import socket
import struct
import tempfile
from collections import namedtuple
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support import ROOT, TIMEOUT_S, run

REQUEST, REPLY, EVENT, DATA, CREDIT, CANCEL, END = range(1, 8)
HEADER = struct.Struct("<IBBHHHI")
WINDOW = 256 * 1024
MAX_BODY = 65536
Frame = namedtuple("Frame", "kind flags status service method id body")


@functools.cache
def pool():
    with tempfile.NamedTemporaryFile() as output:
        run("protoc", "-I", ROOT, "--include_imports", "-o", output.name, *ROOT.glob("proto/*.proto"))
        files = descriptor_pb2.FileDescriptorSet.FromString(Path(output.name).read_bytes())
    made = descriptor_pool.DescriptorPool()
    for file in files.file:
        made.Add(file)
    return made


class Schemas:
    """`pb.HelloRequest` is a message's class, and `pb.SESSION_PING` an enum's value."""

    @functools.cache
    def __getattr__(self, name):
        if not name.isupper():
            found = pool().FindMessageTypeByName(f"sonde.{name}")
            return message_factory.MessageFactory(pool()).GetPrototype(found)
        file = pool().FindFileContainingSymbol(f"sonde.{name}")
        return next(enum.values_by_name[name].number for enum in file.enum_types_by_name.values()
                    if name in enum.values_by_name)


pb = Schemas()


def encode(kind, id, body=b"", service=0, method=0, status=0, flags=0):
    body = body if isinstance(body, bytes) else body.SerializeToString()
    return HEADER.pack(len(body), kind, flags, status, service, method, id) + body


def pack(frame):
    return HEADER.pack(len(frame.body), *frame[:-1]) + frame.body


def reason(frame):
    return pb.Failure.FromString(frame.body).message


def varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def varints(data):
    at = 0
    while at < len(data):
        value, at = varint(data, at)
        yield value


def records(data):
    """The (type, payload) pairs of a structured stream, without a last one that is cut short."""
    at = 0
    while at < len(data):
        try:
            kind, at = varint(data, at)
            size, at = varint(data, at)
        except IndexError:
            return
        assert size <= MAX_BODY
        if at + size <= len(data):
            yield kind, data[at:at + size]
        at += size


def segments(data):
    """The profile streams in a recorder's dump."""
    found = []
    for kind, payload in records(data):
        if kind == 2:
            found.append(b"")
        elif kind == 3:
            found[-1] += payload
    return found


# `stack` is (module, address) pairs from the root inwards. `count` is how many samples it stands
# for, and `delivered` how many the totals count for it.
Sample = namedtuple("Sample", "thread cgroup stack is_truncated state count delivered weight unix_ns")


class ProfileStream:
    """A decoded profile stream. A number that is used before it is defined is an error."""

    def __init__(self, data, started=None):
        self.started, self.modules, self.samples, self.totals, self.intervals, self.kinds = started, {}, [], [], [], []
        self.cgroup, self.weight, self.multiple, self.elapsed_us = "", 0, 1, 0
        self.reset()
        for kind, payload in records(data):
            self.kinds.append(kind)
            self.read(kind, payload)

    def reset(self):
        self.stacks = [(None, None, False), (None, None, True)]  # caller, frame, is truncated
        self.threads, self.waits = [], {}

    def sample(self, thread, stack, *rest):
        frames, node = [], self.stacks[stack]
        while node[0]:
            frames.append(node[1])
            node = node[0]
        return Sample(*self.threads[thread], tuple(reversed(frames)), node[2], *rest)

    def read(self, kind, payload):
        if kind == 1:
            thread, stack, microseconds, *rest = varints(payload)
            self.elapsed_us += microseconds
            self.weight, self.multiple, *_ = rest + [self.weight, self.multiple][len(rest):]
            self.samples.append(self.sample(thread, stack, pb.THREAD_RUNNING, self.multiple, 1, self.weight,
                                            self.started.start_unix_ns + 1000 * self.elapsed_us))
        elif kind == 2:
            caller, *rest = varints(payload)
            node = self.stacks[caller]
            for module, address in zip(rest[::2], rest[1::2], strict=True):
                assert module == 0 or module in self.modules
                node = (node, (module, address), None)
                self.stacks.append(node)
        elif kind == 3:
            self.threads.append((pb.ProfileThread.FromString(payload), self.cgroup))
        elif kind == 4:
            module = pb.Module.FromString(payload)
            self.modules[module.id] = module
        elif kind == 5:
            self.totals.append((pb.ProfileTotals.FromString(payload), len(self.samples)))
        elif kind == 6:
            self.reset()
        elif kind in (7, 8):
            thread, stack, state, count, weight, *_ = varints(payload)
            self.samples.append(self.sample(thread, stack, state, count, count, weight, None))
            if kind == 8:
                self.waits[thread] = self.samples[-1]
        elif kind == 9:
            count, weight, *_ = varints(payload)
            self.samples += [wait._replace(count=count, delivered=count, weight=weight) for wait in self.waits.values()]
        elif kind == 10:
            del self.waits[next(varints(payload))]
        elif kind == 11:
            self.cgroup = payload.decode()
        elif kind == 12:
            self.started = pb.ProfileStarted.FromString(payload)
        elif kind == 13:
            self.intervals.append((pb.ProfileInterval.FromString(payload), len(self.samples)))


class Session:
    def __init__(self, address, token=b"", hello=True):
        scheme, _, rest = address.partition(":")
        if scheme == "unix":
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(rest)
        else:
            host, _, port = rest.rpartition(":")
            self.socket = socket.create_connection((host.strip("[]"), int(port)))
        self.socket.settimeout(TIMEOUT_S / 2)
        self.input = self.socket.makefile("rb")
        self.held = []  # frames that came while another was awaited
        self.last_id = -1
        self.services = {None: 0}
        if hello:
            self.hello = self.call(None, pb.SESSION_HELLO, pb.HelloRequest(
                min_version=1, max_version=1, token=token), pb.HelloReply)
            self.services.update((service.name, service.id) for service in self.hello.services)

    def close(self):
        self.input.close()
        self.socket.close()

    def send(self, *frame, **fields):
        self.socket.sendall(encode(*frame, **fields))

    def read(self):
        """The next frame from the socket, or None at its end."""
        try:
            header = self.input.read(HEADER.size)
        except ConnectionResetError:
            return None
        if not header:
            return None
        size, *fields = HEADER.unpack(header)
        return Frame(*fields, self.input.read(size))

    def receive(self, wanted=lambda frame: True):
        """The first frame that `wanted` accepts. The others are held for later."""
        for frame in self.held:
            if wanted(frame):
                self.held.remove(frame)
                return frame
        while (frame := self.read()) and not wanted(frame):
            self.held.append(frame)
        assert frame, f"the connection closed after {self.held[-1:]}"
        return frame

    def request(self, service, method, message=b"", fd=None):
        """Sends a request to a service, by name or number, and returns the call's id."""
        self.last_id += 2
        data = encode(REQUEST, self.last_id, message, self.services.get(service, service), method,
                      flags=fd is not None)
        if fd is not None:
            passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
            data = data[self.socket.sendmsg([data], passed):]
        if data:  # even an empty send fails once the agent has closed
            self.socket.sendall(data)
        return self.last_id

    def reply(self, id):
        return self.receive(lambda frame: frame.kind == REPLY and frame.id == id)

    def call(self, service, method, message=b"", reply_type=None, fd=None):
        """Makes a call that must succeed. For a stream, its id is `last_id`."""
        frame = self.reply(self.request(service, method, message, fd))
        assert frame.status == 0, reason(frame)
        return reply_type.FromString(frame.body) if reply_type else frame

    def refusal(self, service, method, message=b""):
        """Makes a call that must fail, and returns its status and sentence."""
        frame = self.reply(self.request(service, method, message))
        assert frame.status != 0
        return frame.status, reason(frame)

    def drain(self, id):
        """Reads a stream to its end, giving credit. Returns its bytes and its end frame."""
        data = bytearray()
        while (frame := self.receive(lambda f: f.id == id and f.kind in (DATA, END))).kind == DATA:
            data += frame.body
            self.send(CREDIT, id, struct.pack("<I", len(frame.body)))
        return bytes(data), frame

    def read_module(self, id, size=1 << 32):
        self.call("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(module=id, size=size))
        data, end = self.drain(self.last_id)
        assert end.status == 0, reason(end)
        return data

    def last_status(self):
        """The status and sentence that the session ends with. Nothing may follow them."""
        frame = self.receive(lambda frame: frame.kind == END and frame.id == 0)
        assert self.read() is None
        return frame.status, reason(frame)
