"""Modules, built against an installed tree alone, and sonde call."""
import os
import pty
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import BUILD, FIXTURES, ROOT, TIMEOUT_S, Agent, build, needs_root, record, record_running, run, wait_until
from wire import Session, pb

EXAMPLE = ROOT / "backends/examples/pressure"
EMPTY = '#include <sonde/backend.h>\nconst struct sonde_backend sonde_backend = {%s};\n'


class Installed:
    """The build, installed and then moved, and a copy of the example built against that."""

    def __init__(self, folder):
        run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged")
        self.prefix = next(folder.glob("staged/**/bin/sonded")).parents[1].rename(folder / "moved")
        self.sonded, self.sonde = self.prefix / "bin/sonded", self.prefix / "bin/sonde"
        self.env = {**os.environ, "PKG_CONFIG_LIBDIR": str(self.prefix / "share/pkgconfig")}
        self.flags = run("pkg-config", "--cflags", "sonde-backend", env=self.env).stdout.split()
        self.folder = folder
        self.module = self.build_example("pressure")
        self.build = self.module.parent

    def build_example(self, name):
        source = shutil.copytree(EXAMPLE.parent / name, self.folder / name)
        run("meson", "setup", "--werror", source / "build", source, env=self.env, umask=0o022)
        run("ninja", "-C", source / "build", umask=0o022)
        return source / "build" / f"{name}.so"

    def compile(self, name, text, *arguments):
        run("cc", "-shared", "-fPIC", *self.flags, *arguments, "-o", name, "-xc", "-", input=text,
            umask=0o022)
        return name

    def agent(self, start, *modules):
        return Agent(start, *(f"--module={module}" for module in modules), program=(self.sonded,))

    def refusal(self, *modules):
        done = run(self.sonded, "--listen", f"unix:{Path.cwd()}/agent.sock",
                   *(f"--module={module}" for module in modules), check=False)
        assert done.returncode == 1 and not Path("agent.sock").exists()
        assert f"cannot load the module {modules[-1]}: " in done.stderr
        return done.stderr


@pytest.fixture(scope="module")
def installed():
    folder = Path(tempfile.mkdtemp(prefix="sonde-install-"))
    yield Installed(folder)
    shutil.rmtree(folder)


@pytest.fixture
def pressure(installed, start):
    agent = installed.agent(start, installed.module)
    yield agent
    agent.stop()


def protoc(action, data, schema=EXAMPLE / "pressure.proto"):
    return run("protoc", f"-I{schema.parent}", action, schema, input=data, text=False).stdout


def watch_request(text):
    return protoc("--encode=pressure.WatchRequest", text.encode())


def cpu_stall_us():
    return int(re.search(r"some .*total=(\d+)", Path("/proc/pressure/cpu").read_text())[1])


def test_the_example_uses_only_the_installed_tree_and_exports_one_symbol(installed):
    assert [Path(flag[2:]).resolve() for flag in installed.flags if not flag.endswith("/nanopb")] == [
        installed.prefix / "include"]
    assert str(ROOT) not in (installed.build / "compile_commands.json").read_text()
    exported = run("nm", "-D", "--defined-only", "-j", installed.module).stdout
    assert exported.split() == ["sonde_backend"]


def test_the_example_gives_the_kernels_counters(installed, pressure):
    before = cpu_stall_us()
    reply = run(installed.sonde, "-H", pressure.address, "call", "pressure", 1, text=False).stdout
    text = protoc("--decode=pressure.Reading", reply).decode()
    assert before <= int(re.search(r"cpu {\s+some_us: (\d+)", text)[1]) <= cpu_stall_us()
    assert "pressure-stall counters" in run(*pressure.client, "doctor", check=False).stdout
    assert pressure.task_count() == 1


def test_a_stream_can_be_decoded(pressure):
    done = run(*pressure.client, "call", "pressure", 2, text=False,
               input=watch_request("interval_ms: 20 count: 3"))
    text = protoc("--decode=pressure.Readings", done.stdout).decode()
    times = [int(time) for time in re.findall(r"time_ns: (\d+)", text)]
    assert len(times) == 3 and times[2] - times[0] >= 40e6


def test_ctrl_c_ends_a_stream_in_order(start, pressure):
    Path("request").write_bytes(watch_request("interval_ms: 10"))
    with open("request") as request, open("out", "w") as out:
        client = start(*pressure.client, "call", "-d", "pressure", 2, stdin=request, stdout=out)
    wait_until(lambda: len(re.findall("^1 {", Path("out").read_text(), re.M)) >= 5)
    client.send_signal(signal.SIGINT)
    assert client.wait(TIMEOUT_S) == 0


@pytest.mark.parametrize("argv, request_bytes, status, cause", [
    (("pressure", 2), b"", 1, "interval_ms must be at least 10"),
    (("pressure", 2), b"\x08", 1, "malformed"),
    (("pressure", 2), bytes(65537), 1, "at most 65536 bytes"),
    (("pressure", 9), b"", 1, "unimplemented: method 9"),
    (("pressure", "Read"), b"", 2, "not a method's number"),
    (("pressure",), b"", 2, "a method's number"),
    (("presure", 1), b"", 1, "no service 'presure'; it has agent, "),
    (("launcher", 2), b"", 1, "needs the right 'execute'"),
], ids=range(8))
def test_a_bad_call_is_named(pressure, argv, request_bytes, status, cause):
    done = run(*pressure.client, "call", *argv, input=request_bytes, text=False, check=False)
    assert (done.returncode, done.stdout) == (status, b"") and cause in done.stderr.decode()


def test_built_in_services_can_be_called_and_a_terminal_gets_a_dump(agent):
    raw = run(*agent.client, "call", "agent", 1, text=False).stdout
    assert f"pid: {agent.pid}\n".encode() in protoc("--decode=sonde.AgentStatus", raw,
                                                    ROOT / "proto/agent.proto")
    ours, theirs = pty.openpty()
    subprocess.run([*agent.client, "call", "agent", "1"], stdin=theirs, stdout=theirs, check=True,
                   timeout=TIMEOUT_S)
    assert os.read(ours, 4096).startswith(f"1: {agent.pid}\r\n".encode())
    records = run(*agent.client, "call", "--records", "agent", 2).stdout
    assert re.search(rf'record 1 {{\n  1: {agent.pid}\n(  .*\n)*?  4: "sonded"\n', records)


SAMPLE = """
#include <sonde/backend.h>
static const struct sonde_host *host;
static int init(const struct sonde_host *given) { host = given; return 0; }
static void send(struct sonde_call *call, const void *request) {
  static const char nested[] = "\\x0a\\x07\\x08\\x96\\x01\\x12\\x02hi" "\\x15\\x01\\0\\0\\0"
                               "\\x1a\\x05\\x1b[2J\\xff" "\\x22\\x03\\xc3\\xa9\\"";
  host->reply(call, NULL);
  host->stream_write(call, nested, sizeof nested - 1);
  host->stream_write(call, "\\x1b]0;x\\n", 6);
  host->stream_end(call, NULL);
}
static const struct sonde_method methods[] = {
    {"Send", 1, SONDE_METHOD_STREAM, SONDE_RIGHT_STATUS, .handle = send}};
const struct sonde_backend sonde_backend = {
    SONDE_BACKEND_HEADER, .name = "sample", SONDE_METHODS(methods), .init = init};
"""


def test_two_modules_load_and_a_dump_shows_every_kind_of_field_as_plain_text(installed, start):
    agent = installed.agent(start, installed.module, installed.compile("sample.so", SAMPLE))
    assert run(*agent.client, "call", "-d", "sample", 1).stdout.splitlines() == [
        "1 {", "  1: 150", '  2: "hi"', "}", "2: 0x00000001", r'3: "\033[2J\377"', r'4: "é\""',
        r'"\033]0;x\n"']
    assert run(*agent.client, "call", "-d", "pressure", 1).stdout.startswith("1: ")
    agent.stop()


def test_the_example_source_gives_a_flame_graph(installed, start):
    module = installed.build_example("frame_pointers")
    agent = Agent(start, "--allow", "execute", "--module", module, program=(installed.sonded,))
    descriptors = agent.fd_count()
    program = build("programs/split.c", "split", "-fno-omit-frame-pointer")
    profile = record("--source", "fp", "-o", "out.svg", "--", program, program=agent.client)
    for caller, share in (("half", 50), ("three_tenths", 30), ("fifth", 20)):
        profile.expect(f"^split;_start;.*;main;{caller};work", share - 6, share + 6)
    assert profile.stats["source"] == "fp" and "three_tenths" in Path("out.svg").read_text()

    running = start(build("programs/chain.c", "chain"))
    record_running(start, running.pid, "--source", "fp", "-p", running.pid, seconds=0.1,
                   program=agent.client).expect(";main;outer;inner", 80)
    for options, cause in ((("--source", "fp", "--mode", "wall"), "the source 'fp' failed: it samples only"),
                           (("--source", "pf"), "no source 'pf'")):
        done = run(*agent.client, "record", *options, "-p", running.pid, check=False)
        assert done.returncode == 1 and cause in done.stderr
    wait_until(lambda: agent.fd_count() == descriptors, "the source's descriptors to be closed")
    agent.stop()


def test_a_driver_that_blocks_is_read_in_a_helper(installed, start):
    module = installed.compile("blocking.so", (FIXTURES / "plugins/blocking_reader.c").read_text())
    os.mkfifo("driver")
    agent = installed.agent(start, module)
    with open("out", "wb") as out:
        client = start(*agent.client, "call", "blocking", 1, stdout=out)
    data = os.urandom(3 << 20)
    with open("driver", "wb") as driver:
        status = Session(agent.address).call("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus)
        assert status.memory_bytes - status.rss_bytes > 7 << 20 and agent.task_count() == 1
        driver.write(data)
    assert client.wait(TIMEOUT_S) == 0 and Path("out").read_bytes() == data and Path("restored").exists()
    agent.stop()


def test_what_is_not_a_module_is_refused(installed):
    Path("text.so").write_text("INPUT(-lc)\n" * 20)
    Path("cut.so").write_bytes(installed.module.read_bytes()[:5000])
    for name in ("text.so", "cut.so"):
        os.chmod(name, 0o644)
    os.mkfifo("fifo.so")
    for path, cause in [
        ("absent.so", "No such file"),
        (".", "not a module"),
        ("fifo.so", "not a module"),
        ("text.so", "not a module"),
        ("cut.so", "cut short"),
        (installed.compile("other.so", "int other;"), "does not export sonde_backend"),
        (installed.compile("needy.so", "extern int missing; int *p = &missing;"),
         "needy.so: undefined symbol: missing"),
    ]:
        assert cause in installed.refusal(path)


@pytest.mark.parametrize("fields, cause", [
    ("SONDE_BACKEND_ABI_VERSION + 1, sizeof sonde_backend", "ABI version 2 "),
    ("SONDE_BACKEND_ABI_VERSION, 16", "(size 16)"),
    ('SONDE_BACKEND_HEADER, .name = "sampler"', "two backends are named 'sampler'"),
    ("SONDE_BACKEND_HEADER", "needs a name"),
    ('SONDE_BACKEND_HEADER, .name = "x", .method_count = 1', "methods is missing"),
])
def test_a_bad_descriptor_is_refused(installed, fields, cause):
    assert cause in installed.refusal(installed.compile("bad.so", EMPTY % fields))


def test_the_same_module_twice_is_refused(installed):
    assert "two backends are named 'pressure'" in installed.refusal(*[installed.module] * 2)


def test_another_nanopb_abi_is_refused(installed):
    installed.compile("wide.so", (EXAMPLE / "pressure.c").read_text(), "-DPB_FIELD_32BIT",
                      f"-I{installed.build}", installed.build / "pressure.pb.c",
                      "-Wl,--whole-archive", "-lprotobuf-nanopb", "-Wl,--no-whole-archive")
    assert "PB_FIELD_32BIT" in installed.refusal("wide.so")


@needs_root
@pytest.mark.parametrize("mode, owner, cause", [
    (0o664, 0, "chmod go-w"), (0o646, 0, "chmod go-w"), (0o444, 65534, "user 65534 owns it")])
def test_a_file_that_others_can_write_is_refused_before_any_of_it_runs(installed, mode, owner, cause):
    installed.compile("eager.so", '#include <fcntl.h>\n__attribute__((constructor)) '
                                  'static void run(void) { creat("ran", 0600); }')
    os.chmod("eager.so", mode)
    os.chown("eager.so", owner, 0)
    assert cause in installed.refusal("eager.so") and not Path("ran").exists()
    os.chmod("eager.so", 0o644)
    os.chown("eager.so", 0, 0)
    assert "does not export" in installed.refusal("eager.so") and Path("ran").exists()
