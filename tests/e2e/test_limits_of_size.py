"""Limits that take megabytes to reach."""
import gzip
import os
import platform
import struct
from pathlib import Path

import pytest

import wire
from meddler import Fault, Meddler
from support import BUILD, SONDE, SONDED, Agent, build, needs_root, run, wait_for_cpu
from test_limits import capped, field, limit  # noqa: F401
from test_serve import Server
from wire import pb


def refusal(*argv, **options):
    done = run(*argv, check=False, **options)
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_a_host_that_prints_without_end_during_a_deployment(limit):
    said = refusal(*capped(SONDE), "-H", "exec:yes", "--deploy", "status")
    assert f"printed over {limit['DEPLOY_TEXT_BYTES']} bytes" in said


def test_a_static_agent_that_is_too_large(limit, work):
    with open(f"sonded-{platform.machine()}", "w") as agent:
        agent.truncate(limit["DEPLOY_AGENT_BYTES"] + 1)
    Path("bin").mkdir()  # with no sonded
    for name in ("sh", "uname", "chmod", "dd", "rm", "wc"):
        Path("bin", name).symlink_to(f"/bin/{name}")
    said = refusal(*capped(SONDE), "-H", f"exec:env PATH={work}/bin sh", "--deploy", "status",
                   env=os.environ | {"SONDE_AGENT_DIR": str(work)})
    assert "cannot read the static agent" in said and "too large" in said


def test_a_dump_of_too_much_memory(limit):
    said = refusal(*capped(SONDE), "debug", "--batch", "-ex", f"x 4096 {limit['DEBUG_DUMP_BYTES'] + 1}", "--", "true")
    assert "too large" in said and "cannot read" not in said


def test_a_linkers_message_that_is_too_long(limit):
    header = struct.pack("<4Q", limit["EPC_MESSAGE_BYTES"] + 1, 3, 1, 0)
    assert b"over 1 GiB" in refusal(*capped(BUILD / "sonde-epc"), "filedescs=0,1", input=header, text=False,
                                    env=os.environ | {"SONDE_LLVM": "19"})


@needs_root
@pytest.mark.parametrize("is_listing", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["names", "strings"])
def test_an_agent_that_describes_events_without_end(start, agent, limit, is_listing):
    kind = pb.TRACE_RECORD_EVENT_NAME if is_listing else pb.TRACE_RECORD_STRINGS
    record = bytes([kind]) + field(1, b"x" * 60000)[1:]

    def add(frame, link):
        more = [frame._replace(kind=wire.DATA, flags=0, body=record)] * (limit["TRACE_HEADER_BYTES"] // 60000 + 2)
        return [frame, *more] if frame.flags else None

    argv = ["--list"] if is_listing else ["-e", "sched:sched_switch", "-p", start("sleep", 1000).pid, "-o", "out.txt",
                                          "--duration", 1]
    with Meddler(agent.address, Fault(down=add, on_first_link=True)) as meddler:
        said = refusal(*capped(SONDE), "-H", meddler.address, "trace", *argv)
    assert ("cannot take the agent's data" if is_listing else "cannot decode the whole trace") in said


@needs_root
@pytest.mark.slow
def test_a_kernel_whose_formats_are_too_long(start):
    long_formats = build("faults/long_formats.c", "long_formats.so", "-shared -fPIC")
    agent = Agent(start, program=("env", f"ASAN_OPTIONS={os.environ['ASAN_OPTIONS']}:verify_asan_link_order=0",
                                  f"LD_PRELOAD={long_formats}", SONDED))
    said = refusal(*agent.client, "trace", "-e", "syscalls:*", "-p", start("sleep", 1000).pid, "--duration", 1, "-o", "out.txt")
    assert "too many events and threads to describe" in said
    agent.stop()


@pytest.mark.slow
def test_a_profile_with_too_many_frames(limit):
    """Each is another line of one function, whose name takes a thousand steps."""
    def number(value):
        return bytes([value & 127 | 128, value >> 7 & 127 | 128, value >> 14])

    lines = [number(line) for line in range(1, limit["CALL_TREE_STEPS"] // 1000 + 1000)]
    Path("file").write_bytes(gzip.compress(b"".join([
        field(1, b"\x08\x01\x10\x01"), field(6, b""), field(6, b"n"), field(6, b"f" * 16000), field(5, b"\x08\x01\x10\x02"),
        *(field(4, b"\x08" + line + field(4, b"\x08\x01\x10" + line)) for line in lines),
        *(field(2, b"\x08" + line + b"\x10\x01") for line in lines)]), 1))
    assert str(limit["CALL_TREE_STEPS"]) in refusal(SONDE, "report", "file")


@pytest.mark.slow
def test_a_reply_that_is_too_long(start, agent, limit):
    """A stack's line takes half a megabyte, and there are 256 of them."""
    name = "f" * 1000
    leaves = "".join(f"void leaf{n}(void) {{ for (volatile int i = 0; i < 99999; i++); }}\n" for n in range(256))
    calls = "".join(f"leaf{n}();" for n in range(256))
    Path("deep.c").write_text(f"{leaves}void {name}(int n) {{ if (n) {name}(n - 1); else for (;;) {{ {calls} }} }}\n"
                              f"int main(void) {{ {name}(500); }}\n")
    run("gcc", "deep.c", "-o", "deep")
    target = start("./deep")
    run(*agent.client, "recorder", "start", "-F", 999, "--cpu-budget", "100%", "-p", target.pid)
    server = Server(start, agent.client, "-p", target.pid)
    for _ in range(20):
        wait_for_cpu(target.pid, 0.5)
        reply = server.get("/debug/pprof/history?format=folded")
        if reply.status != 200:
            break
    assert reply.status == 400 and f"over {limit['HTTP_REPLY_BYTES'] >> 20} MiB" in reply.text
    server.stop()
