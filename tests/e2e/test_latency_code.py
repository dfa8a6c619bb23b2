"""Probes go only on instructions: in assembly that holds data, and in real libraries."""
import bisect
import itertools
import os
import re
import shutil
from pathlib import Path

import pytest

from support import BUILD, FIXTURES, build, needs_root, run
from test_latency import Paused, Timing, latency

LIBRARIES = Path("/usr/lib") / f"{os.uname().machine}-linux-gnu"


@needs_root
@pytest.mark.parametrize("flags", ["-DRULES", "-fno-asynchronous-unwind-tables -fno-pie -no-pie"])
def test_data_in_code_gets_no_probe_and_each_call_is_counted(start, flags):
    program = build("latency/tables.c", "tables", f"{FIXTURES}/latency/tables.S -rdynamic {flags}")
    names = ["switches", *re.findall(r" T (data_\w+)", run("nm", program).stdout)]
    target = Paused(start, program, *names)
    timing = Timing(start, "--max-slowdown", "100%", *names, "-p", target.pid)
    target.go_on()
    assert len(names) > 7 and timing.stop().counts == {name: (10, 0) for name in names}


@needs_root
def test_the_assembly_of_openssl_gives_the_same_answers():
    Path("plain").write_bytes(bytes(range(256)))
    command = ["openssl", "enc", "-K", "5a" * 16, "-in", "plain", "-nopad", "-camellia-128-ecb", "-out"]
    run(*command, "expected")
    result = latency("--max-slowdown", "100%", "Camellia_*", "AES_*", "RC4*", "SHA*_Transform", "--", *command, "probed")
    assert Path("probed").read_bytes() == Path("expected").read_bytes()
    assert result.counts["Camellia_encrypt"] == (16, 0) and not any(lost for _, lost in result.counts.values())


def ask(path, addresses, *argv):
    done = run(BUILD / "tests/unit/probe/probe-shapes", path, *argv, input="".join(f"{at:x}\n" for at in addresses))
    return [[int(word, 16) for word in line.split()] for line in done.stdout.splitlines()]


def shapes(path):
    """For each function that has unwind rules: its bounds, entry, whether it has unknown exits, and its returns."""
    bounds = {int(start, 16): int(end, 16) for start, end in
              re.findall(r" FDE .* pc=(\w+)\.\.(\w+)", run("readelf", "-wfN", path).stdout)}
    found = ask(path, bounds)
    assert len(found) == len(bounds) and sum(len(words) > 1 for words in found) > 0.95 * len(bounds)
    return [(words[0], bounds[words[0]], words[1], words[2], set(words[3:])) for words in found if len(words) > 1]


@pytest.mark.slow
@pytest.mark.parametrize("path", [LIBRARIES / "libc.so.6", LIBRARIES / "libsqlite3.so.0", shutil.which("sqlite3")], ids=str)
def test_the_returns_of_compiled_code_are_those_of_objdump(path):
    code = {int(address, 16): text for address, text in
            re.findall(r"^ +(\w+):\t(.*)", run("objdump", "-d", "--no-show-raw-insn", path).stdout, re.M)}
    returns = sorted(address for address, text in code.items() if re.match(r"(repz |bnd )?ret", text))
    probed, owned, missed = set(), set(), 0
    for start, end, entry, has_unknown_exits, exits in shapes(path):
        if start not in code:  # the rules of a signal's trampoline start a byte early
            continue
        own = set(returns[bisect.bisect_left(returns, start):bisect.bisect_left(returns, end)])
        assert entry in code and all(code[address].split()[-1].startswith("ret") for address in exits), hex(start)
        missed += not has_unknown_exits and not own <= exits
        probed |= exits
        owned |= own
    # libc's assembly has two returns that no entry reaches, and jumps by an index that it does not check.
    most_missed, least_share = (2, 0.9) if "libc.so" in str(path) else (0, 1)
    assert missed <= most_missed and len(probed & owned) >= least_share * len(owned) > 100
    resumed = [after for at, after in itertools.pairwise(code) if re.match(r"call|bl", code[at])][::20]
    sites = [words[1] for words in ask(path, resumed, "callers") if len(words) > 1]
    assert set(sites) <= set(code) and len(sites) > 0.85 * len(resumed)


@pytest.mark.slow
def test_no_probe_lies_in_a_table_of_libcrypto():
    path = LIBRARIES / "libcrypto.so.3"
    image = path.read_bytes()
    # How some of them start, and their least sizes: SHA-256, SHA-512, Camellia, AES and Whirlpool.
    starts = {"982f8a4291443771": 256, "22ae28d7982f8a42": 640, "c66363a5c66363a5": 2048, "637c777bf26b6fc5": 256,
              "7070700082828200": 4096, "0070707000828282": 1024, "18186018c07830d8": 2048}
    tables = [range(found.start(), found.start() + size) for start, size in starts.items()
              for found in re.finditer(re.escape(bytes.fromhex(start)), image)]
    sites = {address for _, _, entry, _, exits in shapes(path) for address in (entry, *exits)}
    assert len(tables) > 4 and len(sites) > 10000
    assert not [hex(address) for table in tables for address in table if address in sites]
