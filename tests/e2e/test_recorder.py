"""`sonde recorder`, with its history in memory."""
import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from recorders import FIRST, SECOND, Phases, Recorder, phases  # noqa: F401
from support import SLOWNESS, SONDED, build, needs_root, record, run, sonde, wait_until


@pytest.fixture
def recorder(start):
    running = Recorder(start)
    yield running
    running.stop()


def test_a_past_window_has_its_own_phase_in_every_format(start, recorder, phases):
    target = Phases(start, phases)
    assert "at 499 Hz" in recorder.ask("start", "-F", 499, "--cpu-budget", "100%", "-p", target.pid).stderr
    first = target.do("first", 200)
    second = target.do("second", 200)
    assert recorder.task_count() == 1
    for window, pattern in ((first, FIRST), (second, SECOND)):
        found = recorder.dump(*window)
        found.expect(pattern, 95)
        assert 60 <= found.total <= 140  # four standard errors, as a CPU's timer meets a shared CPU
        assert found.stats["covered_ns"] == found.stats["duration_ns"]
    recorder.dump("--last", "5m").expect(FIRST, 40, 60)
    recorder.ask("dump", *first, "-o", "a.html", "-o", "a.svg", "-o", "a.pb.gz")
    assert ">first" in Path("a.svg").read_text()
    for name in ("a.html", "a.pb.gz"):
        folded = sonde("report", name, "-o", "-").stdout
        assert ";main;first" in folded and ";second" not in folded
    assert '"slot_ns":250000000' in Path("a.html").read_text()


def test_windows_that_meet_share_no_sample_and_miss_none(start, recorder, phases):
    target = Phases(start, phases)
    recorder.ask("start", "-F", 999, "--cpu-budget", "100%", "--keep", "8s", "-p", target.pid)
    _, began, _, ended = target.do("first", 300)
    cuts = [began + (ended - began) * part / 3 for part in range(4)]
    parts = [recorder.dump("--from", cuts[i], "--to", cuts[i + 1]).total for i in range(3)]
    assert sum(parts) == recorder.dump("--from", cuts[0], "--to", cuts[3]).total > 200


def test_the_defaults(start, recorder, phases):
    recorder.ask("start", "-p", Phases(start, phases).pid)
    found = recorder.info()
    assert (found["hz"], found["cpu_budget_ppm"], found["keep_ns"]) == (19, 10000, 86400 * 10**9)
    assert "default: recording\n  target   pid " in recorder.ask("list").stdout
    assert "idle throughout" in recorder.dump().stderr


@pytest.mark.parametrize("kind", ["threads", "children"])
def test_those_that_live_for_less_than_a_period_are_counted(start, recorder, kind):
    program = build("programs/brief.c", "brief", "-pthread")
    target = start(program, kind, 300, 2, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    recorder.ask("start", "-F", 299, "--cpu-budget", "100%", "-p", target.pid)

    def run_once():
        target.stdin.write("\n")
        return int(target.stdout.readline())

    run_once()
    before = recorder.dump().total
    truth_ms = run_once()
    assert (recorder.dump().total - before) * 1000 / 299 == pytest.approx(truth_ms, rel=0.33)


@pytest.mark.parametrize("flags", ["", "-DLARGE"])
@pytest.mark.parametrize("replace", [shutil.copyfile, os.replace, lambda new, old: os.unlink(old)],
                         ids=["overwritten", "renamed over", "deleted"])
def test_names_outlast_the_process_and_its_file(start, recorder, flags, replace):
    program = build("programs/phases.c", "program", flags)
    build("programs/phases.c", "other", flags + " -DFIRST=wrong")
    target = Phases(start, program)
    recorder.ask("start", "-F", 499, "-p", target.pid)
    target.do("first", 100)
    target.exit()
    recorder.wait_for("stopped")
    assert recorder.info()["state_reason"] == "its target has ended"
    replace("other", program)
    found = recorder.dump()
    found.expect(FIRST, 90)
    assert not found.stats["unreadable_modules"]


def test_a_name_is_waited_for_and_each_version_keeps_its_own_functions(start, recorder):
    name = f"v{os.getpid()}"
    for version in ("old", "new"):
        target = Phases(start, build("programs/phases.c", name, f"-DFIRST={version}"))
        if version == "old":
            recorder.ask("start", "-F", 499, "--name", name)
        recorder.wait_for("recording")
        target.do("first", 100)
        target.exit()
        recorder.wait_for("waiting")
    found = recorder.dump()
    found.expect(";main;old", 35, 65)
    found.expect(";main;new", 35, 65)
    assert found.stats["gaps"] and "nothing was recorded from" in found.stderr


def test_a_long_keep_is_listed_in_plain_hours(start, recorder, phases):
    recorder.ask("start", "--keep", "90d", "-p", Phases(start, phases).pid)
    assert "keeps up to 2160 h\n" in recorder.ask("list").stdout


def test_history_older_than_keep_goes(start, recorder, phases):
    target = Phases(start, phases)
    recorder.ask("start", "-F", 499, "--keep", f"{500 * SLOWNESS}ms", "-p", target.pid)
    first = target.do("first", 50)
    target.do("second", 600 * SLOWNESS)
    found = recorder.dump("--last", "1h")
    found.expect(SECOND, 98)
    assert "the history goes back only to" in found.stderr
    assert "has nothing of that window" in recorder.refusal("dump", *first, "-o", "x.folded")
    assert not Path("x.folded").exists()


def test_stop_keeps_the_history_a_new_start_adds_to_it_and_discard_frees_all(start, recorder, phases):
    target = Phases(start, phases)
    idle = recorder.fd_count()
    recorder.ask("start", "-F", 999, "-p", target.pid)
    assert "already running" in recorder.refusal("start", "-p", target.pid)
    target.do("first", 200)
    recorder.ask("stop")
    target.do("varied", 50)
    assert "there is no process" in recorder.refusal("start", "-p", 2**22 + 1)
    assert (recorder.info()["state"], recorder.info()["hz"]) == ("stopped", 999)
    recorder.ask("start", "-F", 199, "-p", target.pid)
    target.do("second", 200)
    found = recorder.dump()
    found.expect(FIRST, 40, 60)  # by time, whatever the rate was
    assert not found.count("varied")
    recorder.ask("stop", "--discard")
    assert recorder.all() == {}
    wait_until(lambda: recorder.fd_count() == idle and recorder.status()["modules"] == 0)


def test_several_recorders_up_to_the_limit(start, recorder, phases):
    targets = [Phases(start, phases) for _ in range(2)]
    for id, target in zip("ab", targets):
        recorder.ask("start", "--id", id, "-F", 499, "-p", target.pid)
    targets[0].do("first", 50)
    targets[1].do("second", 50)
    recorder.dump("--id", "b").expect(SECOND)
    assert "choose one with --id: a, b" in recorder.refusal("dump")
    assert "no recorder 'c'; this agent has: a, b" in recorder.refusal("stop", "--id", "c")
    for id in range(14):
        recorder.ask("start", "--id", id, "--memory-budget", "8M", "-p", targets[0].pid)
    assert "16 recorders, its limit" in recorder.refusal("start", "-p", targets[0].pid)


@pytest.mark.parametrize("argv, status, sentence", [
    (["start"], 2, "name a target"),
    (["start", "--", "true"], 2, "runs no command"),
    (["start", "-p", "1", "--keep", "long"], 2, "'long' is not a time"),
    (["start", "-p", "1", "--cpu-budget", "0"], 2, "not a share of one core"),
    (["start", "-p", "1", "--memory-budget", "1M"], 1, "at least 8 MiB"),
    (["start", "-p", "1", "--id", "../up"], 1, "cannot be a recorder's id"),
    (["start", "--unit", "no-such-unit-here"], 1, "no unit no-such-unit-here.service is running"),
    (["dump", "--last", "1", "--from", "now"], 2, "either --last or --from"),
    (["dump", "--from", "-1m", "--to", "-2m"], 2, "earlier than --to, but they mean 2"),
    (["dump", "--from", "noon"], 2, "not a point in time"),
    (["dump"], 1, "has no recorder"),
    (["rewind"], 2, "not start, list, dump or stop"),
])
def test_mistakes_are_named_and_leave_no_recorder(recorder, argv, status, sentence):
    assert sentence in recorder.refusal(*argv, status=status)
    assert recorder.all() == {}


def test_an_agent_that_ends_with_its_session_refuses_to_start_one(start, phases):
    done = sonde("-H", f"exec:{SONDED} --stdio", "recorder", "start", "-p", Phases(start, phases).pid, check=False)
    assert done.returncode == 1 and "needs a daemon" in done.stderr


def test_an_ordinary_user(start, ordinary, phases):
    recorder = Recorder(start, "--state-dir", "state", program=ordinary.sonded)
    target = Phases(start, *ordinary.user, phases)
    recorder.ask("start", "-F", 499, "-p", target.pid)
    found = recorder.dump(*target.do("first", 100))
    found.expect(FIRST)
    assert ("kernel is left out" in found.stderr) == ("kernel is left out" in recorder.log.read_text())
    recorder.stop()


@contextlib.contextmanager
def cgroup(*names):
    """Its processes are ended afterwards."""
    mount = run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET").stdout.split()[0]
    top = Path(mount, f"sonde{os.getpid()}.slice")
    top.joinpath(*names).mkdir(parents=True)
    try:
        yield top.joinpath(*names)
    finally:
        (top / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (top / "cgroup.events").read_text())
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


def within(group, *argv):
    return "sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group, *argv


@needs_root
def test_samples_have_host_cgroup_container_and_unit_labels(start, recorder, phases, chain):
    container = "0123456789abcdef" * 4
    with cgroup(f"docker-{container}.scope", "inner") as group:
        target = Phases(start, *within(group, phases))
        recorder.ask("start", "-F", 499, "--cpu-budget", "100%", "--unit", f"docker-{container}.scope")
        target.do("first", 50)
        run(*within(group, "sh", "-c", f"{chain} 50; true"))  # gone before its samples are read
        recorder.ask("dump", "-o", "dump.pb.gz")
        target.begin("first", 100000)
        record("--unit", group.parents[1].name, "--duration", 0.3, "-o", "live.pb.gz").expect(FIRST)
    for name, focus in (("dump.pb.gz", "first"), ("dump.pb.gz", "outer"), ("live.pb.gz", "first")):
        tags = run("go", "tool", "pprof", "-tags", f"-focus={focus}", name).stdout
        for label, value in (("host", socket.gethostname()), ("container_id", container),
                             ("unit", f"docker-{container}.scope"), ("cgroup", "/".join(("", *group.parts[-3:])))):
            assert re.search(rf"{label}: Total.*\n.*\(\s*100%\): {re.escape(value)}\n", tags), tags


@needs_root
def test_a_unit_that_restarts_is_followed(start, recorder, phases):
    unit = f"web{os.getpid()}"
    for phase in ("first", "second"):
        with cgroup(f"{unit}.service") as group:
            if phase == "first":
                recorder.ask("start", "-F", 499, "--unit", unit)
            recorder.wait_for("recording")
            Phases(start, *within(group, phases)).do(phase, 100)
        if phase == "first":
            recorder.wait_for("waiting")
    found = recorder.dump()
    found.expect(FIRST, 30, 65)
    found.expect(SECOND, 30, 65)


def test_ever_new_programs_do_not_pile_up(start, recorder, chain):
    shell = start("sh", "-c", f"while n=$((n + 1)); do cp {chain} p$n; ./p$n 4; rm p$n; echo >>count; done")
    recorder.ask("start", "-F", 999, "--keep", "1s", "--cpu-budget", "100%", "-p", shell.pid)
    wait_until(lambda: Path("count").exists() and Path("count").stat().st_size >= 150)
    recorder.dump().expect(r"^p\d+;_start;.*;main;outer;inner", 10 // SLOWNESS)
    shell.kill()
    recorder.wait_for("stopped")
    wait_until(lambda: recorder.status()["modules"] < 30 and recorder.fd_count() < 50)
