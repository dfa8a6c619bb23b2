"""A proxy in front of a real agent that can change, drop or add frames in either direction."""
import contextlib
import os
import socket
import threading
from dataclasses import dataclass
from typing import Callable, Optional

import wire
from support import TIMEOUT_S
from wire import Frame

# Gets a frame and its link. Returns the frames to send in its place, or None to leave it alone.
Filter = Callable[[Frame, "Link"], Optional[list[Frame]]]


@dataclass
class Fault:
    up: Filter = lambda frame, link: None
    down: Filter = lambda frame, link: None
    opened: Callable[["Link"], object] = lambda link: None
    descriptors: str = "pass"  # or "keep" or "close"
    read_bytes: int = 1 << 20
    on_first_link: bool = False  # instead of on all the others


class Link:
    """One client's connection, and the one to the agent that goes with it."""

    def __init__(self, meddler: "Meddler", client: socket.socket, fault: Fault):
        self.meddler, self.client, self.fault = meddler, client, fault
        self.agent = socket.socket(socket.AF_UNIX)
        self.agent.connect(meddler.agent_path)
        self.sent: list[Frame] = []  # by the client, before the one that a filter is given
        self.pending = b""  # the client's bytes after that one
        self.threads = [threading.Thread(target=self.carry, args=(is_up,), daemon=True) for is_up in (True, False)]
        fault.opened(self)

    def cut(self) -> list[Frame]:
        with contextlib.suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)
        return []

    def carry(self, is_up: bool) -> None:
        source, sink = (self.client, self.agent) if is_up else (self.agent, self.client)
        data, fds = b"", []
        with contextlib.suppress(ConnectionResetError):
            while (got := socket.recv_fds(source, self.fault.read_bytes, 16))[0]:
                data, fds = data + got[0], fds + got[1]
                while len(data) >= wire.HEADER.size:
                    size, *fields = wire.HEADER.unpack_from(data)
                    end = wire.HEADER.size + size
                    if size > 2 * wire.MAX_BODY:  # not a frame at all
                        self.send(sink, data, [])
                        data = b""
                    if len(data) < end:
                        break
                    frame, data = Frame(*fields, data[wire.HEADER.size:end]), data[end:]
                    if is_up:
                        self.pending = data
                    frames = (self.fault.up if is_up else self.fault.down)(frame, self)
                    if is_up:
                        self.sent.append(frame)
                    self.send(sink, b"".join(map(wire.pack, [frame] if frames is None else frames)), fds)
                    fds = []
        self.meddler.saw_cut_frame |= is_up and bool(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def send(self, sink: socket.socket, data: bytes, fds: list[int]) -> None:
        with contextlib.suppress(OSError):
            if fds and self.fault.descriptors == "pass":
                data = data[socket.send_fds(sink, [data], fds):]
            sink.sendall(data)
        for fd in fds:
            (self.meddler.kept.append if self.fault.descriptors == "keep" else os.close)(fd)

    def finish(self) -> None:
        for thread in self.threads:
            thread.join(TIMEOUT_S)
            assert not thread.is_alive(), "a connection stayed open"
        self.client.close()
        self.agent.close()


class Meddler:
    """Serves a first connection, and beside it only one other at a time."""

    def __init__(self, agent_address: str, fault: Fault = Fault(), tcp: bool = False):
        self.agent_path, self.fault = agent_address.removeprefix("unix:"), fault
        self.links: list[Link] = []
        self.kept: list[int] = []
        self.saw_cut_frame = False
        if tcp:
            self.server = socket.create_server(("127.0.0.1", 0))
            self.address = f"tcp:127.0.0.1:{self.server.getsockname()[1]}"
        else:
            self.server = socket.create_server("meddler.sock", family=socket.AF_UNIX)
            self.address = "unix:meddler.sock"
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def serve(self) -> None:
        while True:
            try:
                client, _ = self.server.accept()
            except OSError:
                return
            if len(self.links) > 1:
                self.links[-1].finish()
            is_faulty = self.fault.on_first_link != bool(self.links)
            self.links.append(Link(self, client, self.fault if is_faulty else Fault()))
            for thread in self.links[-1].threads:
                thread.start()

    def __enter__(self) -> "Meddler":
        return self

    def __exit__(self, *_) -> None:
        self.server.shutdown(socket.SHUT_RDWR)
        self.thread.join(TIMEOUT_S)
        self.server.close()
        for link in self.links:
            link.finish()
        for fd in self.kept:
            os.close(fd)
        if self.address.startswith("unix:"):
            os.unlink("meddler.sock")
