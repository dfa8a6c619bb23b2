"""What the client does unasked: it stops no thread, weighs its samples, and bounds its memory."""
import json
import os
import re
from pathlib import Path

import pytest

from recorders import Recorder
from support import SONDE, SONDED, Agent, Profile, build, needs_root, record, run, sonde, wait_for_cpu, wait_until
from test_serve import PROFILE, Server

# Linux does not enforce this limit, so it works under the sanitizers too. sonde keeps to it.
LITTLE_MEMORY = ("prlimit", f"--rss={8 << 20}", SONDE)


@pytest.fixture(scope="session")
def random_stacks(programs):
    return build("programs/random_stacks.c", programs / "random_stacks")


def shares(*argv, key="total_percent"):
    return {row["name"]: row[key] for row in json.loads(sonde("report", "--json", *argv).stdout)["functions"]}


@pytest.mark.parametrize("command", ["record", "top"])
def test_denied_perf_events_are_refused_before_the_command_starts(forbid, command):
    done = run(forbid, "perf_event_open", SONDE, command, "--", "touch", "ran", check=False)
    assert done.returncode == 1 and os.listdir() == []
    assert all(way in done.stderr for way in ("sudo", "perf_event_paranoid", "--mode interrupt")), done.stderr


def test_a_recorder_is_refused_where_perf_events_are_denied(start, forbid):
    agent = Recorder(start, program=(forbid, "perf_event_open", SONDED))
    said = agent.refusal("start", "-p", start("sleep", 1000).pid)
    assert "sudo" in said and "perf_event_paranoid" in said and not agent.all()
    agent.stop()


def test_serve_refuses_where_perf_events_are_denied_unless_asked_to_interrupt(start, forbid):
    agent = Agent(start, "--allow", "debug", program=(forbid, "perf_event_open", SONDED))
    server = Server(start, agent.client, "-p", start("sleep", 1000).pid)
    reply = server.get(f"{PROFILE}?seconds=0.1")
    assert reply.status == 403 and all(way in reply.text for way in ("sudo", "perf_event_paranoid", "interrupt")), reply.text
    assert server.get(f"{PROFILE}?seconds=0.1&mode=interrupt").status == 200
    server.stop()
    agent.stop()


def test_every_output_is_weighed_by_the_period():
    program = build("programs/uneven_faults.c", "faults")
    outputs = ["out.html", "out.pb.gz"]
    profile = record("-e", "page-faults", "-o", "out.svg", *(f"-o{name}" for name in outputs), "--", program)
    assert profile.share(";heavy") >= 90 and re.search(r" 9\d\.\d%  heavy", profile.stderr)
    assert re.search(r"heavy\n.*\ntotal: 9\d\.\d\d%, [\d,]+ page-faults", Path("out.svg").read_text())
    for name in outputs:
        assert shares(name)["heavy"] == pytest.approx(profile.share(";heavy"), abs=0.01)
    top = sonde("top", "-e", "page-faults", "-d", 60, "--window", 60, "--", program).stdout
    assert re.search(r" 9\d\.\d%  heavy", top), top


def test_many_distinct_stacks_are_folded_and_the_totals_stay_right(random_stacks):
    profile = record("-o", "out.html", "--", random_stacks, 600, 300, program=LITTLE_MEMORY)
    assert profile.count(r"\[rare stacks\]") == profile.stats["folded_samples"] > profile.total / 4
    assert "under [rare stacks]" in profile.stderr
    profile.expect(r";_start;.*;main;steady", 40, 60)
    profile.expect(r";_start;.*;main;left;", 40, 60)
    assert shares("out.html", key="self_percent")["leaf"] >= 30


def test_serve_folds_too(start, random_stacks):
    server = Server(start, LITTLE_MEMORY, "-p", start(random_stacks, 200000, 300).pid)
    wait_until(lambda: server.folded(f"{PROFILE}?seconds=1&hz=9999").count(r"\[rare stacks\]"))
    server.stop()


def test_a_filter_does_not_hide_that_its_input_was_folded():
    Path("in").write_text("".join(f"main;f{i};g{i};h{i} 1\n" for i in range(20000)))
    assert "to bound memory" in run(*LITTLE_MEMORY, "report", "in", "--focus", "^f1$").stderr


def test_top_folds_too(random_stacks):
    top = run(*LITTLE_MEMORY, "top", "-n", 99, "-d", 60, "--window", 60, "--", random_stacks, 400, 300).stdout
    assert "[rare stacks]" in top and re.search(r"[45]\d\.\d%  steady", top), top


@pytest.mark.parametrize("argv", [
    ["record", "-o", "out.folded"],
    ["perf", "stat", "-e", "task-clock", "-o", "out.txt"],
    pytest.param(["trace", "-e", "sched:sched_process_exec", "-o", "out.txt"], marks=needs_root),
], ids=lambda argv: argv[0])
def test_nothing_is_said_in_the_middle_of_a_commands_output(argv):
    script = "trap 'printf last\\\\n >&2; exit' TERM; printf first- >&2; while :; do sleep 0.05; done"
    said = sonde(*argv, "--duration", 1, "--", "sh", "-c", script).stderr
    assert re.search(r"^first-last\n(.*\n)*sonde: wrote out", said, re.M), said


def test_jit_is_refused_before_an_agent_is_deployed():
    done = sonde("-H", "exec:touch ran", "--deploy", "jit", "info", check=False)
    assert done.returncode == 2 and "drop --deploy" in done.stderr and os.listdir() == []


@needs_root
def test_an_output_made_with_sudo_is_the_users_alone():
    sonde("report", "-", "-o", "out.svg", input="main 1\n", env={"SUDO_UID": "1234", "SUDO_GID": "1235"})
    status = os.stat("out.svg")
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 1235, 0o600)


def test_a_recorders_dump_folds_too(start, random_stacks):
    agent, program = Recorder(start), start(random_stacks, 200000, 300)
    agent.ask("start", "-F", 999, "--cpu-budget", "100%", "-p", program.pid)
    wait_for_cpu(program.pid, 0.4)
    run(*LITTLE_MEMORY, *agent.client[1:], "recorder", "dump", "-o", "out.folded", "--stats", "out.json")
    assert Profile("out.folded", "out.json").count(r"\[rare stacks\]") > 0
    agent.stop()


def test_a_cgroups_limit_bounds_memory():
    """The cgroup's files are a stand-in: the machine's own may not be writable, or have the controller."""
    Path("in").write_text("".join(f"main;f{i};g{i};h{i} 1\n" for i in range(20000)))
    script = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && echo $1 >memory.max &&
                printf 'anon 1000000000\\nfile 5\\n' >memory.stat && exec "$0" report "$OLDPWD/in" -o -"""
    for limit, is_folded in (("max", False), (2000000000, False), (1010000000, True)):
        Path("out").write_text(run("unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount", "sh", "-c", script, SONDE, limit).stdout)
        assert Profile("out").total == 20000 and bool(Profile("out").count("rare stacks")) == is_folded
