"""What the debugger's tests share: the fixtures, and a client of the debug service."""
import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

import wire
from support import FIXTURES, IS_AARCH64, TIMEOUT_S, build, run, wait_until, words
from wire import pb

# DWARF numbers. The last is of the first register that a function saves for its caller.
PC, SP, FIRST_ARGUMENT, FIRST_SAVED = (32, 31, 0, 19) if IS_AARCH64 else (16, 7, 5, 3)
TRAP = bytes.fromhex("000020d4" if IS_AARCH64 else "cc")


class Debuggees:
    """Builds each fixture when it is first asked for, with `compiler` and any more `flags`."""

    RECIPES = {"crowd": ("crowd.c", "-g -pthread"), "story": ("story.c", "-g -O0 -fno-omit-frame-pointer -pthread"),
               "optimized": ("story.c", "-g -pthread -fno-ipa-cp"),
               "plugin": ("plugin.c", "-g -O0 -fno-omit-frame-pointer -shared -fPIC"),
               "scopes": ("scopes.cc", "-g -O0 -pthread {0.plugin} -lstdc++"),
               "bare_scopes": ("scopes.cc", "-O0 -pthread {0.plugin} -lstdc++")}

    def __init__(self, folder, compiler="gcc", flags=""):
        self.folder, self.compiler, self.flags = folder, compiler, flags

    def __getattr__(self, name):
        source, flags = self.RECIPES[name]
        setattr(self, name, build(f"debug/{source}", self.folder / name, f"{flags.format(self)} {self.flags}",
                                  self.compiler))
        return getattr(self, name)


@pytest.fixture(scope="session")
def debuggees():
    folder = Path(tempfile.mkdtemp(prefix="sonde-debug-"))
    folder.chmod(0o755)
    yield Debuggees(folder)
    shutil.rmtree(folder)


def story_line(mark, source="story.c"):
    lines = (FIXTURES / "debug" / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {mark}"))


def script(*commands):
    return ["debug", "--batch", *(word for command in commands for word in ("-ex", command))]


def expect_in_order(text, *patterns):
    at = 0
    for pattern in patterns:
        found = re.compile(pattern, re.M).search(text, at)
        assert found, f"no '{pattern}' after\n{text[:at]}\nin\n{text[at:]}"
        at = found.end()


def gdb_command(stub, *commands, setup=(), gdb="gdb"):
    lines = ["set breakpoint pending on", "set print thread-events off",
             "set debug-file-directory", f"set remotetimeout {TIMEOUT_S}", *setup,
             "target remote | " + shlex.join(words(*stub)), "echo ===\\n", *commands]
    return [gdb, "-nx", "-q", "-batch", *(word for line in lines for word in ("-ex", line))]


def answers(stub, *commands, **options):
    """What gdb prints, without what differs from run to run."""
    done = run(*gdb_command(stub, *commands, **options), check=False)
    text = re.sub(r"(Thread|process) \d+(\.\d+)?", r"\1 N", done.stdout.partition("===\n")[2])
    text = re.sub(r"0x[0-9a-f]{9,}", "ADDRESS", text)
    return [line for line in text.splitlines() if line], done.stderr


def symbols(program):
    lines = [line.split() for line in run("nm", "-S", "--defined-only", program).stdout.splitlines()]
    return {line[3]: (int(line[0], 16), int(line[1], 16), line[2]) for line in lines if len(line) == 4}


class Crowd:
    """A running crowd.c, with this many threads."""

    def __init__(self, start, debuggees, mode, *more, threads=1, prefix=()):
        self.process = start(*prefix, debuggees.crowd, mode, *more, stdin=subprocess.PIPE,
                             stdout=subprocess.PIPE, bufsize=0)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == b"ready\n"
        wait_until(lambda: len(self.tids()) >= threads, "the threads to start")

    def tids(self):
        return sorted(int(name) for name in os.listdir(f"/proc/{self.pid}/task"))

    def statuses(self, field):
        found = set()
        for tid in self.tids():
            text = Path(f"/proc/{self.pid}/task/{tid}/status").read_text()
            found.add(text.split(f"\n{field}:")[1].split()[0])
        return found

    def masks(self):
        """The blocked signals of each thread."""
        return [re.search(r"SigBlk:\t(\w+)", Path(f"/proc/{self.pid}/task/{tid}/status").read_text())[1]
                for tid in self.tids()]

    def is_free(self):
        return self.statuses("TracerPid") == {"0"} and not self.statuses("State") & {"t", "T"}

    def code_at(self, address):
        """As much as a breakpoint replaces."""
        with open(f"/proc/{self.pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), len(TRAP), address)

    def go(self):
        self.process.stdin.write(b"g")

    def finish(self):
        """Lets it end, which it must do with right results. Returns its count of signals."""
        output, _ = self.process.communicate(timeout=TIMEOUT_S)
        assert self.process.returncode == 0 and output.startswith(b"ok "), output
        return int(output.split()[1])


def frames_of(invocation):
    at, frames = 0, []
    while at < len(invocation.frames):
        module, at = wire.varint(invocation.frames, at)
        address, at = wire.varint(invocation.frames, at)
        frames.append((module, address))
    return frames


class Debugger(wire.Session):
    """One session, attached to one process."""

    EVENTS = {"CONTEXT_REGISTERED": "Context", "CONTEXT_UNREGISTERED": "End",
              "MODULE_LOADED": "Module", "MODULE_UNLOADED": "Module",
              "INVOCATION_REGISTERED": "Invocation", "INVOCATION_UNREGISTERED": "Invocation",
              "BREAKPOINT_RESOLVED": "Breakpoint", "STOPPED": "Stop", "SIGNAL_RECEIVED": "Signal",
              "MISSED": "Missed", "OUTPUT": None}
    METHODS = {"DETACH": ("Process", None), "MAKE_READY": ("Process", None),
               "GET_MODULE": ("ModuleQuery", "ModulePage"),
               "GET_FUNCTION": ("FunctionQuery", "FunctionCode"), "SUSPEND": ("Threads", None),
               "RESUME": ("Threads", None), "STEP": ("Step", None), "GET_LOCAL": ("Local", "Value"),
               "SET_LOCAL": ("Local", None), "ADD_BREAKPOINT": ("Breakpoint", "Breakpoint"),
               "REMOVE_BREAKPOINT": ("Breakpoint", None), "SEND_SIGNAL": ("Signal", None),
               "SET_STOP_SIGNALS": ("StopSignals", None), "LIST_BREAKPOINTS": ("Process", None),
               "LIST_INVOCATIONS": ("InvocationQuery", None)}

    def __init__(self, agent, pid=None, launch=None, **options):
        super().__init__(agent.address)
        request = pb.DebugAttach(pid=pid, **options)
        if launch:
            arguments = b"".join(os.fsencode(word) + b"\0" for word in launch)
            request = pb.DebugLaunch(options=request, arguments=arguments)
        method = pb.DEBUG_LAUNCH if launch else pb.DEBUG_ATTACH
        self.context = self.call("debug", method, request, pb.DebugContext)
        self.pid, self.stream = self.context.pid, self.last_id
        self.unread, self.seen = b"", []
        self.names = {getattr(pb, f"DEBUG_RECORD_{name}"): name for name in self.EVENTS}

    def message(self, method, fields):
        request = getattr(pb, f"Debug{self.METHODS[method][0]}")(pid=self.pid, **fields)
        return "debug", getattr(pb, f"DEBUG_{method}"), request

    def ask(self, method, **fields):
        reply = self.METHODS[method][1]
        return self.call(*self.message(method, fields), reply and getattr(pb, f"Debug{reply}"))

    def refused(self, method, **fields):
        return self.refusal(*self.message(method, fields))[1]

    def listing(self, method, kind, **fields):
        self.ask(method, **fields)
        data, end = self.drain(self.last_id)
        assert end.status == 0
        return [kind.FromString(payload) for _, payload in wire.records(data)]

    def threads(self, **fields):
        return self.listing("LIST_INVOCATIONS", pb.DebugInvocation, **fields)

    def record(self):
        while True:
            try:
                kind, at = wire.varint(self.unread, 0)
                size, at = wire.varint(self.unread, at)
                if at + size <= len(self.unread):
                    payload, self.unread = self.unread[at:at + size], self.unread[at + size:]
                    return self.names[kind], payload
            except IndexError:
                pass
            frame = self.receive(lambda frame: frame.id == self.stream)
            assert frame.kind == wire.DATA, f"the stream ended after {self.seen[-3:]}"
            self.unread += frame.body
            try:
                self.send(wire.CREDIT, self.stream, struct.pack("<I", len(frame.body)))
            except BrokenPipeError:
                pass  # an agent that shuts down does not wait for credit that it has no use for

    def event(self, *wanted):
        """The next event of one of these kinds. `seen` keeps all that were read."""
        while True:
            name, payload = self.record()
            kind = self.EVENTS[name]
            self.seen.append((name, getattr(pb, f"Debug{kind}").FromString(payload) if kind else payload))
            if name in wanted:
                return self.seen[-1][1]

    def all_seen(self, wanted):
        return [event for name, event in self.seen if name == wanted]

    def program(self):
        while not (found := [module for module in self.all_seen("MODULE_LOADED") if module.is_program]):
            self.event("MODULE_LOADED")
        return found[-1]

    def function(self, name):
        return self.ask("GET_FUNCTION", module=self.program().file.id, name=name)

    def variable(self, name):
        program = self.program()
        return symbols(program.file.path)[name][0] + program.bias

    def instructions(self, function):
        """The address and mnemonic of each."""
        program = self.program()
        listing = run("objdump", f"--disassemble={function}", "--no-show-raw-insn", program.file.path).stdout
        return [(int(address, 16) + program.bias, name)
                for address, name in re.findall(r"^ +(\w+):\t(\w+)", listing, re.M)]

    def names_in(self, invocation):
        """The functions of the program itself in a stack, innermost first."""
        program = self.program()
        return [self.ask("GET_FUNCTION", module=module, address=address + program.bias).function.name
                for module, address in frames_of(invocation) if module == program.file.id]

    def register(self, tid, number, frame=0):
        reply = self.ask("GET_LOCAL", kind=pb.DEBUG_REGISTER, tid=tid, frame=frame, number=number)
        return int.from_bytes(reply.value, "little")

    def run_to_stop(self):
        self.ask("RESUME")
        return self.event("STOPPED")

    def count_stops(self, target):
        """Resumes at each stop of a gated crowd, until it exits. Returns the stops."""
        target.go()
        target.process.stdin.close()
        target.process.stdin = None
        while hasattr(self.event("STOPPED", "CONTEXT_UNREGISTERED"), "reason"):
            if not self.seen[-1][1].is_followed:
                self.ask("RESUME")
        return self.all_seen("STOPPED")
