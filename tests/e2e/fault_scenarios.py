"""One ordinary use of each kind of call, for the fault tests to disturb.

A scenario either raises Interrupted or gets right answers: its assertions hold under any fault.
A new one gets every fault. A stage is each point at which the client has sent a request or a cancel,
or has had a reply, awaited data or a stream's end. Faults come at a stage, and up to 10 ms after it.
"""
import os
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import wire
from faults import IS_WHOLE, SEED, Client, Interrupted, Watched
from support import build, run, wait_until
from test_gator import Driver
from wire import pb

MS = 1_000_000
SCENARIOS = {}


def scenario(*traits):
    """Traits: "target" if it has one, "sampled" if that has to use CPU time,
    "children" if the agent starts any, "slow" if each run waits
    for the kernel or for perf, "recorder", and what the agent needs: "tracefs", "gator" or "state"."""
    def register(play):
        play.traits = set(traits)
        SCENARIOS[play.__name__] = play
        return play

    return register


def named(*traits):
    return [name for name, play in SCENARIOS.items() if play.traits >= set(traits)]


def target_of(client):
    return pb.Target(pids=[client.watched.target.pid])


def packed(*argv):
    return b"".join(os.fsencode(word) + b"\0" for word in argv)


def payloads(client, stream, wanted):
    return [payload for kind, payload in client.records(stream) if kind == wanted]


@scenario()
def queries(client):
    assert client.ask("agent", pb.AGENT_GET_STATUS, reply_type=pb.AgentStatus).pid == client.watched.pid
    assert client.ask("agent", pb.AGENT_DIAGNOSE, reply_type=pb.Diagnosis).findings


@scenario()
def processes(client):
    stream, _ = client.open("agent", pb.AGENT_LIST_PROCESSES)
    client.await_data(stream)
    client.finish(stream)
    listed = [pb.Process.FromString(payload) for _, payload in client.records(stream)]
    assert ["--listen" in process.command for process in listed if process.pid == client.watched.pid] == [True]


def profile(client, service, awaited=pb.PROFILE_RECORD_SAMPLE, **options):
    stream, _ = client.open(service, pb.PROFILE_METHOD_START,
                            pb.ProfileRequest(target=target_of(client), hz=500, **options))
    client.await_record(stream, awaited)
    totals = client.cancel(stream, pb.ProfileTotals)
    assert totals.seen == totals.delivered + sum(tally.count for tally in totals.lost)
    if not options:
        assert totals.delivered == len(payloads(client, stream, pb.PROFILE_RECORD_SAMPLE))
    return stream


@scenario("target", "sampled")
def cpu(client):
    profile(client, "sampler")


@scenario("target", "sampled")
def wall(client):
    profile(client, "sampler", pb.PROFILE_RECORD_FRAMES, wall_clock=True)


@scenario("target", "sampled")
def interrupt(client):
    profile(client, "interrupter")


def read_module(client, module):
    stream, _ = client.open("symbols", pb.SYMBOLS_READ_MODULE, pb.ReadModuleRequest(module=module.id, size=400_000))
    client.await_data(stream)
    client.finish(stream)
    return client.data[stream]


def first_file(modules):
    """The largest, so that reading it needs more than a stream's first credit."""
    files = [module for module in modules if module.kind == pb.MODULE_FILE and module.path.startswith("/")]
    if not files:
        raise Interrupted("no file was held")
    return max(files, key=lambda module: module.size)


@scenario("target", "sampled")
def module(client):
    def modules():
        return [pb.Module.FromString(payload) for payload in payloads(client, stream, pb.PROFILE_RECORD_MODULE)]

    stream, _ = client.open("sampler", pb.PROFILE_METHOD_START, pb.ProfileRequest(target=target_of(client), hz=2000))
    client.await_record(stream, pb.PROFILE_RECORD_SAMPLE, 10)
    client.cancel(stream)
    file = first_file(modules())
    assert read_module(client, file) == Path(file.path).read_bytes()[:400_000]


@scenario("children")
def command(client):
    stream, launched = client.open("launcher", pb.LAUNCHER_LAUNCH,
                                   pb.LaunchRequest(arguments=packed("seq", "60000")), pb.Launched)
    client.ask("launcher", pb.LAUNCHER_RELEASE, launched)
    client.await_data(stream)
    end = client.finish(stream, pb.CommandExit)
    if end.signal or end.code:
        raise Interrupted(str(end))
    assert b"".join(payloads(client, stream, pb.LAUNCHER_RECORD_STDOUT)).split() == [b"%d" % n for n in range(1, 60001)]


@scenario("target", "children", "slow")
def perf_stream(client):
    stream, started = client.open("perftool", pb.PERF_METHOD_STREAM, pb.PerfRequest(
        target=target_of(client), events="cpu-clock", hz=500), pb.PerfStarted)
    client.await_data(stream)
    client.ask("perftool", pb.PERF_METHOD_STOP, pb.PerfStopRequest(id=started.id))
    client.finish(stream)
    assert client.data[stream].startswith(b"PERFILE2")


@scenario("target", "children", "slow")
def perf_collect(client):
    stream, _ = client.open("perftool", pb.PERF_METHOD_COLLECT, pb.PerfRequest(
        target=target_of(client), tool=pb.PERF_TOOL_STAT, events="task-clock", duration_ns=10 * MS))
    client.finish(stream)
    assert b"task-clock" in client.data[stream]


SEEKS = pb.TraceSelector(pattern="syscalls:sys_enter_lseek")


@scenario("target", "children", "slow", "tracefs")
def trace(client):
    stream, _ = client.open("trace", pb.TRACE_METHOD_START, pb.TraceRequest(
        target=target_of(client), events=[SEEKS], buffer_bytes=64 * 1024,
        options=pb.DriverOptions(flush_interval_ns=5 * MS)))
    client.await_record(stream, pb.TRACE_RECORD_PAGE)
    client.cancel(stream)
    assert any(b"sys_enter_lseek" in text for text in payloads(client, stream, pb.TRACE_RECORD_FORMAT))
    assert b"commit" in payloads(client, stream, pb.TRACE_RECORD_HEADER_PAGE)[0]
    assert b"time_delta" in payloads(client, stream, pb.TRACE_RECORD_HEADER_EVENT)[0]


@scenario("children", "tracefs")
def trace_list(client):
    stream, _ = client.open("trace", pb.TRACE_METHOD_LIST, pb.TraceListRequest(events=[SEEKS]))
    client.finish(stream)
    assert client.records(stream) == [(pb.TRACE_RECORD_EVENT_NAME, SEEKS.pattern.encode())]


@scenario("children", "gator")
def gator(client):
    before = len(client.watched.gator.sent())
    stream, _ = client.open("gator", pb.GATOR_METHOD_START, pb.GatorRequest(
        options=pb.DriverOptions(flush_interval_ns=5 * MS)))
    client.await_record(stream, pb.GATOR_RECORD_DATA)
    client.cancel(stream)
    assert b"".join(payloads(client, stream, pb.GATOR_RECORD_DATA)) == client.watched.gator.sent()[before:]


def debug_session(client, stream, pid):
    placed = client.ask("debug", pb.DEBUG_ADD_BREAKPOINT, pb.DebugBreakpoint(pid=pid, function="work"), pb.DebugBreakpoint)
    if not placed.address:
        # It may be pending only in a file that the client was told could not be opened.
        client.await_data(stream, lambda: any(
            pb.DebugModule.FromString(payload).file.problem
            for payload in payloads(client, stream, pb.DEBUG_RECORD_MODULE_LOADED)))
        raise Interrupted("the program could not be opened")
    client.ask("debug", pb.DEBUG_RESUME, pb.DebugThreads(pid=pid))
    tid = pb.DebugStop.FromString(client.await_record(stream, pb.DEBUG_RECORD_STOPPED)).invocation.tid
    listing, _ = client.open("debug", pb.DEBUG_LIST_INVOCATIONS, pb.DebugInvocationQuery(pid=pid, with_stacks=True))
    client.finish(listing)
    client.ask("debug", pb.DEBUG_STEP, pb.DebugStep(pid=pid, tid=tid))
    client.await_record(stream, pb.DEBUG_RECORD_STOPPED, 2)
    client.ask("debug", pb.DEBUG_RESUME, pb.DebugThreads(pid=pid))


@scenario("target", "children")
def debug(client):
    pid = client.watched.target.pid
    stream, _ = client.open("debug", pb.DEBUG_ATTACH, pb.DebugAttach(pid=pid, suspend=True))
    debug_session(client, stream, pid)
    client.ask("debug", pb.DEBUG_DETACH, pb.DebugProcess(pid=pid))
    client.finish(stream)


@scenario("children")
def debug_launch(client):
    stream, context = client.open("debug", pb.DEBUG_LAUNCH, pb.DebugLaunch(
        arguments=packed("echo", "hello")), pb.DebugContext)
    client.ask("debug", pb.DEBUG_MAKE_READY, pb.DebugProcess(pid=context.pid))
    end = client.finish(stream, pb.DebugEnd)
    if end.signal or end.code or not end.has_exited:
        raise Interrupted(str(end))
    assert b"".join(payloads(client, stream, pb.DEBUG_RECORD_OUTPUT)).strip() == b"hello"


@scenario("children")
def jit(client):
    content = bytes(range(256)) * 200
    stream, info = client.open("jit", pb.JIT_OPEN, pb.JitOpen(), pb.JitInfo)
    client.ask("jit", pb.JIT_CREATE_ALLOCATOR, pb.JitId(id=1))
    block = pb.JitRange(size=len(content), address=client.ask(
        "jit", pb.JIT_RESERVE_MEM, pb.JitReserve(allocator=1, size=len(content)), pb.JitAddress).address)
    writing, _ = client.open("jit", pb.JIT_WRITE_MEM, block)
    client.send(wire.DATA, writing, content)
    client.send(wire.END, writing)
    client.finish(writing)
    reading, _ = client.open("jit", pb.JIT_READ_MEM, block)
    client.finish(reading)
    assert client.data[reading] == content
    getpid = client.ask("jit", pb.JIT_GET_SYMBOL_ADDRESS, pb.JitName(name="getpid"), pb.JitAddress)
    assert client.ask("jit", pb.JIT_CALL_INT_VOID, pb.JitCall(address=getpid.address), pb.JitResult).value == info.pid
    client.ask("jit", pb.JIT_TERMINATE_SESSION)
    client.finish(stream)


def record_and_dump(client):
    client.ask("recorder", pb.RECORDER_START, pb.RecorderStart(target=target_of(client), hz=1000, cpu_budget_ppm=500_000))
    for _ in range(5):
        if client.watched.target.process.returncode is None:
            client.watched.target.answers()
    client.ask("recorder", pb.RECORDER_STOP, pb.RecorderStop())
    listing, _ = client.open("recorder", pb.RECORDER_LIST)
    client.finish(listing)
    assert len(client.records(listing)) == 1
    stream, _ = client.open("recorder", pb.RECORDER_DUMP, pb.RecorderDump(last_ns=60_000 * MS))
    client.await_data(stream)
    client.finish(stream)
    client.data["history"] = b"".join(payloads(client, stream, pb.RECORDER_RECORD_BYTES))
    file = first_file(pb.Module.FromString(payload) for payload in payloads(client, "history", pb.PROFILE_RECORD_MODULE))
    opened = client.ask("recorder", pb.RECORDER_OPEN_MODULE, pb.RecorderModule(key=file.key), pb.Module)
    assert read_module(client, opened).startswith(b"\x7fELF")
    client.ask("recorder", pb.RECORDER_STOP, pb.RecorderStop(discard=True))


@scenario("target", "sampled", "recorder")
def recorder(client):
    record_and_dump(client)


@scenario("target", "sampled", "children", "recorder", "state")
def stored_recorder(client):
    record_and_dump(client)


class Stage(Watched):
    """A watched agent with all that one scenario needs."""

    def __init__(self, start, programs, name):
        self.scenario = SCENARIOS[name]
        self.traits = self.scenario.traits
        needs = {}
        if "tracefs" in self.traits:
            Path("tracefs").mkdir()
            holder = start("unshare", "-m", "sh", "-c", "mount -t tracefs none tracefs && exec sleep 1d")
            needs["tracefs"] = Path(f"/proc/{holder.pid}/root{Path.cwd()}/tracefs")
            wait_until((needs["tracefs"] / "instances").exists, "tracefs to be mounted")
        if "gator" in self.traits:
            needs["gator"] = Driver(start, programs.stand_in, {"supply": 1000, "stops_closed": 1})
            os.environ["SONDE_GATOR_ROOT"] = str(needs["gator"].root)
        state = ("--state-dir", Path("state").resolve()) if "state" in self.traits else ()
        super().__init__(start, programs, *state, is_busy="sampled" in self.traits, **needs)

    def play(self, **options):
        """Returns None, or what interrupted the scenario. `stages` is then how many it had."""
        client = Client(self, **options)
        try:
            with client:
                try:
                    self.scenario(client)
                finally:
                    self.stages = client.stages
        except Interrupted as interruption:
            return str(interruption)
        return None

    def play_through(self, **options):
        """With no fault. The kernel may at first give a short run no sample, and a helper that was
        killed is started again only after a pause."""
        def succeeds():
            self.outcome = self.play(**options)
            self.check()
            return self.outcome is None

        if "recorder" in self.traits:
            wait_until(succeeds, "the recorder to work")
        else:
            assert succeeds(), self.outcome

    def check(self, **options):
        """A recorder outlives its client on purpose, so it is discarded first."""
        if "recorder" in self.traits:
            wait_until(self.discard_recorder, "the recorder to be discarded")
        super().check(**options)

    def discard_recorder(self):
        with Client(self) as client:
            id = client.submit("recorder", pb.RECORDER_STOP, pb.RecorderStop(discard=True))
            return client.reply(id).status in (0, pb.NOT_FOUND)

    def share(self, count):
        """How many cases to run, where a quick scenario would run `count`."""
        return max(count // 6, 1) if "slow" in self.traits else count

    def warm_up(self):
        self.play_through()
        self.settle_memory()


@pytest.fixture(scope="session")
def fault_programs():
    folder = Path(tempfile.mkdtemp(prefix="sonde-faults-"))
    folder.chmod(0o755)
    fuse = run("pkg-config", "--cflags", "--libs", "fuse3").stdout
    yield SimpleNamespace(target=build("faults/target.c", folder / "target", "-pthread"),
                          stand_in=build("gator/stand_in.c", folder / "stand_in", fuse))
    shutil.rmtree(folder)


@pytest.fixture
def stage(request, start, fault_programs, monkeypatch):
    """For the scenario that the parameter names. Afterwards the scenario must work, and the agent
    exit in order, which is when a sanitizer looks for leaks."""
    monkeypatch.setenv("SONDE_GATOR_ROOT", "")
    made = Stage(start, fault_programs, request.param)
    yield made
    if made.agent.process.returncode is None:
        made.stop()


def on(*names):
    return pytest.mark.parametrize("stage", names, indirect=True)


def each(*traits, always=()):
    """Every scenario with these traits in the whole sweep, and otherwise a few quick ones."""
    def decorate(test):
        quick = [name for name in named(*traits) if name not in (*named("slow"), *always)]
        few = random.Random(SEED + test.__name__).sample(quick, 3)
        return on(*(named(*traits) if IS_WHOLE else (*always, *few)))(test)

    return decorate
