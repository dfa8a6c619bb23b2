"""Folded stacks as other tools write them, and files that would inflate past all reason."""
import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

from support import SONDE, sonde


def functions(text):
    return {row["name"]: (row["self"], row["total"])
            for row in json.loads(sonde("report", "-", "--json", input=text).stdout)["functions"]}


@pytest.mark.parametrize("text, root", [
    ("main;work 70\nmain;io 20\nmain 10\n", "main"),
    ("_start;__libc_start_main;main 90\n_start;main 10\n", "_start"),
    ("<module> (app.py:9);main (app.py:3) 100\n", "<module> (app.py:9)"),
    ("<module>;main 100\n", "<module>"),
    ("java/lang/Thread.run;Worker.run 100\n", "java/lang/Thread.run"),
    ("libc.so.6+0x108ec;start_thread;run 100\n", "libc.so.6+0x108ec"),
])
def test_a_root_function_is_not_taken_for_a_thread(text, root):
    assert functions(text)[root][1] == 100
    assert sorted(sonde("report", "-", "-o", "-", input=text).stdout.splitlines()) == sorted(text.splitlines())


@pytest.mark.parametrize("text", [
    "app;_start;main 60\nworker;clone3;start_thread;main 40\n",
    "main;_start;main 100\n",
    "app;[truncated];main 100\n",
    "app;app+0x1040;main 100\n",
    "app;fiber;main 99\napp;runtime.goexit;main 1\n",
])
def test_a_thread_is_not_taken_for_a_function(text):
    found = functions(text)
    assert found["main"] == (100, 100) and not {"app", "worker"} & set(found)


def test_a_stripped_program_may_be_called_main():
    assert set(functions("main;main+0x1040;main+0x1200 100\n")) == {"main+0x1040", "main+0x1200"}


def test_fractions_and_empty_stacks():
    text = "main;print 4\nmain;parse 1.5\nmain;print 5e-1\n 2\n"
    assert functions(text) == {"print": (4.5, 4.5), "parse": (1.5, 1.5), "main": (0, 6), "[no stack]": (2, 2)}
    assert sonde("report", "-", "-o", "-", input=text).stdout == "[no stack] 2\nmain;parse 1.5\nmain;print 4.5\n"
    assert sonde("report", "-", "-o", "-", input="a 1.125\nb 0.25\n").stdout == "a 1.1250\nb 0.25\n"
    Path("whole").write_text("main;parse 3\n")
    assert sonde("report", "-", "whole", "-o", "-", input="main;parse 1.5\n").stdout == "main;parse 4.5\n"


def test_a_long_file_reads_the_same_from_a_pipe_and_through_gzip():
    text = "".join(f"app;_start;f{i % 97};g{i % 1013};h{i} {i % 7 + 1}\r\n" for i in range(40000))
    Path("x.gz").write_bytes(gzip.compress(text.encode()))
    expected = "".join(sorted(text.replace("\r", "").splitlines(True)))
    assert sonde("report", "x.gz", "-o", "-").stdout == expected
    for name in "x.pb.gz", "x.sonde":
        sonde("report", "-", "-o", name, input=text.encode(), text=False)
        assert sonde("report", "-", "-o", "-", input=Path(name).read_bytes(), text=False).stdout.decode() == expected


def field(number, payload):
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


START = field(6, b"") + field(6, b"n") + field(1, b"\x08\x01") + b"".join(field(4, bytes([8, i, 24, i])) for i in range(1, 100))


def sample(locations):
    return field(2, field(1, locations) + b"\x10\x01")


def inlining(count):
    return field(5, b"\x08\x01") + field(4, b"\x08\x7f" + field(4, b"\x08\x01") * count)


BOMBS = {
    "a deep pprof stack": (lambda: START + sample(b"\x01" * 7000000), "frames"),
    "empty pprof strings": (lambda: START + field(6, b"") * 7000000, "inflates"),
    "pprof lines": (lambda: START + inlining(4000000), "inflates"),
    "inlined calls": (lambda: START + inlining(4000) + sample(b"\x7f" * 4000), "frames"),
    "many inlined calls": (lambda: START + inlining(400) + b"".join(sample(b"\x7f" * 400 + bytes([i])) for i in range(1, 100)), None),
    "zeros": (lambda: bytes(20000000), "not pprof"),
    "a deep folded stack": (lambda: b"f;" * 7000000 + b"f 1\n", "frames"),
    "many deep pprof stacks": (lambda: START + b"".join(sample(b"\x01" * 50000 + bytes([i])) for i in range(1, 100)), None),
    "many deep folded stacks": (lambda: b"".join(b"%d" % i + b";f" * 50000 + b" 1\n" for i in range(99)), None),
}


@pytest.mark.parametrize("name", BOMBS)
def test_memory_follows_the_size_of_a_file(name):
    def peak(path):
        with subprocess.Popen([SONDE, "report", path], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                              env={**os.environ, "ASAN_OPTIONS": "quarantine_size_mb=0"}) as process:
            text = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode, text, usage.ru_maxrss >> 10

    make, cause = BOMBS[name]
    Path("bomb").write_bytes(gzip.compress(make()))
    status, text, megabytes = peak("bomb")
    assert (status == 1 and cause in text) if cause else (status == 0 and "99" in text and "[rare stacks]" in text), text
    assert megabytes - peak("/dev/null")[2] < 100
