"""Wall-clock captures whose every wait is known, written as docs/layouts.md says."""
import struct
import zlib
from pathlib import Path

MS = 10**6
NOON = 1700049600 * 10**9  # 12:00:00 UTC
STATES = {"runnable": 1, "sleeping": 2, "disk wait": 3}
THREAD, TIMER = 1, 4


def varints(*numbers):
    out = bytearray()
    for number in numbers:
        while number >= 128:
            out.append(number % 128 + 128)
            number //= 128
        out.append(number)
    return bytes(out)


class Capture:
    """Times are in milliseconds. A thread is (name, tid), and a stack is names from the root, joined by ';'."""

    def __init__(self, length):
        self.length, self.records, self.tables = length, [], {}
        self.last_sample = self.last_wait = 0

    def record(self, kind, payload):
        self.records.append(varints(kind, len(payload)) + payload)

    def row(self, kind, payload, key=None):
        table = self.tables.setdefault(kind, {})
        if (key or payload) not in table:
            table[key or payload] = len(table)
            self.record(kind, payload)
        return table[key or payload]

    def text(self, text):
        return self.row(2, text.encode()) + 1

    def thread(self, thread):
        return self.row(7, varints(self.text(thread[0]), 0, 0, 0, 1, thread[1]))

    def stack(self, names):
        caller = None
        for name in names.split(";"):
            function = self.row(4, varints(self.text(name), 0, 0))
            location = self.row(5, varints(0, 0, 1, function, 0))
            back = 0 if caller is None else len(self.tables[6]) - caller
            caller = self.row(6, varints(back, location), (caller, location))
        return caller

    def span(self, thread, stack, at, length, state="running"):
        step, self.last_sample = 1000 * (at - self.last_sample), at
        self.record(8, varints(4 * abs(step) + 2 * (step < 0) + 1, self.stack(stack) + 1, 15,
                               self.thread(thread), self.text(state), length, length * MS))

    def wait(self, thread, stack, at, length, waker=None, waker_stack=None, state="sleeping", runnable=0):
        self.span(thread, stack, at, length, state)
        step, self.last_wait = NOON + at * MS - self.last_wait, NOON + at * MS
        wakers = (self.thread(waker) + 1, self.stack(waker_stack) + 1) if waker else (0, 0)
        self.record(12, varints(2 * abs(step) - (step < 0), length * MS, runnable * MS, self.thread(thread),
                                self.stack(stack) + 1, *wakers, STATES[state], THREAD if waker else TIMER, 0, 0))

    def write(self, path):
        info = b"app\0\0wall\0\0\0\0\0" + varints(MS, NOON, self.length * MS, 10000, 4, 10 * MS)
        block = varints(1, len(info)) + info + b"".join(self.records) + varints(11, 0)
        Path(path).write_bytes(b"\x89SONDE\r\n" + struct.pack("<III", 1, len(block), zlib.crc32(block)) + block)
        return path


HOLDER, SERVER, SAVER = ("refresher", 1), ("server", 2), ("<b>saver", 3)


def service(path="app.sonde", pool=3, pool_waits=4):
    """Four seconds. The holder keeps the server from a lock for 80 ms at 1 s and 60 ms at 3 s, and
    the saver waits 40 ms for the disk at 2 s. All else is idle."""
    capture = Capture(4000)
    for at, length in (1000, 80), (3000, 60):
        capture.wait(HOLDER, "main;usleep", at - 1000, 990)
        capture.span(HOLDER, "main;prepare", at - 10, 10)
        capture.span(HOLDER, "main;refresh_cache;rebuild_index", at, length * 3 // 4)
        capture.span(HOLDER, "main;refresh_cache;log", at + length * 3 // 4, length // 4)
        capture.wait(HOLDER, "main;usleep", at + length, 1000 - length)
        capture.wait(SERVER, "serve;epoll_wait", at - 1000, 1000)
        capture.wait(SERVER, "serve;look_up;pthread_mutex_lock", at, length, HOLDER,
                     "main;refresh_cache;pthread_mutex_unlock", runnable=2)
        capture.wait(SERVER, "serve;epoll_wait", at + length + 2, 998 - length)
    capture.wait(SAVER, "save;</script>;fsync", 2000, 40, state="disk wait")
    for tid in range(100, 100 + pool):
        for i in range(pool_waits):
            length = 4000 // pool_waits
            capture.span(("pool", tid), "pool_main;job", i * length, 1)
            capture.wait(("pool", tid), "pool_main;take;pthread_cond_wait", i * length + 1, length - 1, SERVER, "serve;submit")
    return capture.write(path)
