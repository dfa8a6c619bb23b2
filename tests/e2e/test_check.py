"""`sonde check`: it passes on the real agent, harms nothing, and notices each broken rule."""
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import wire
from meddler import Fault, Meddler
from support import ROOT, SONDE, SONDED, TIMEOUT_S, Agent, sonde, wait_until
from test_remote import sshd  # noqa: F401
from wire import CREDIT, DATA, END, EVENT, REPLY, REQUEST, Frame, Session, pb

NEVER_TRIED = {"streams.profile", "session.shutdown"}
# These can be told only while the list of processes lasts.
NEED_A_LONG_LIST = {"calls.limit", "streams.credit", "streams.busy-id", "streams.overrun", "streams.after-end",
                    "streams.short-credit"}


def check(*argv, **options):
    done = sonde("check", "--json", *argv, check=False, **options)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (report["failed"] > 0)
    return report


def rules(report, verdict):
    return {row["rule"]: row["detail"] for row in report["rules"] if row["verdict"] == verdict}


@pytest.fixture(scope="module", autouse=True)
def whole_run():
    """A run with no options. It waits out the agent's timeout while the other tests go on."""
    with subprocess.Popen([SONDE, "check"], stdout=subprocess.PIPE, text=True, env={}) as process:
        yield process
        process.kill()


def test_the_real_agent_passes_over_every_transport(start, sshd):  # noqa: F811
    Path("token").write_text("secret\n")
    local = Agent(start)
    remote = Agent(start, "--token-file", "token", address="tcp:127.0.0.1:0", name="remote")
    own_agent = {"hello.token", "calls.denied", "streams.disconnect"}
    descriptors = {"descriptors.taken", "descriptors.unclaimed"}
    cases = [
        (["check", local.address], {"hello.token"}),
        (["-H", remote.address, "--token-file", "/dev/stdin", "check"], descriptors),
        (["check"], own_agent),
        (["check", f"exec:cat | {SONDED} --stdio | cat"], own_agent | descriptors),
        # Each connection is a login, so only one group goes through sshd.
        (["check", "ssh:box", "--rule", "hello"], own_agent),
    ]
    running = [start(SONDE, *argv, "--json", "--quick", stdin=subprocess.PIPE, stdout=subprocess.PIPE) for argv, _ in cases]
    for process in running:
        process.stdin.write(b"secret\n")
        process.stdin.close()
    for process, (argv, excused) in zip(running, cases):
        report = json.load(process.stdout)
        assert (rules(report, "fail"), process.wait(TIMEOUT_S)) == ({}, 0), (argv, report["seed"])
        assert set(rules(report, "skip")) <= excused | NEVER_TRIED | NEED_A_LONG_LIST | {"hello.deadline"}, argv
        assert report["passed"] >= 5
    local.stop()
    remote.stop()


def test_a_long_list_of_processes_decides_the_rules_of_streams_and_the_agent_is_left_as_it_was(start):
    agent = Agent(start)
    crowd = start("bash", "-c", f"for i in {{1..560}}; do (exec -a {'x' * 600} sleep 1000) & done; echo; wait",
                  stdout=subprocess.PIPE)
    crowd.stdout.readline()

    def state():
        status = agent.status()
        return [status[key] for key in ("sessions", "open_calls", "captures", "modules", "sessions_refused",
                                        "accept_pauses", "events_dropped")]

    descriptors, before = agent.fd_count(), state()
    report = check(agent.address, "--quick")
    assert not rules(report, "fail"), report["seed"]
    assert set(rules(report, "skip")) == NEVER_TRIED | {"hello.token", "hello.deadline"}
    wait_until(lambda: agent.fd_count() == descriptors and state() == before, "the baseline")
    assert agent.task_count() == 1 and not Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text()
    agent.stop()


def test_it_asks_only_for_what_is_harmless_and_little_of_it(start):
    agent = Agent(start)
    other = Session(agent.address)
    with Meddler(agent.address) as meddler:
        report = check(meddler.address, "--quick")
    assert not rules(report, "fail") and "other clients" in rules(report, "skip")["streams.disconnect"]
    names = {number: name for name, number in other.services.items()}
    requests = [frame for link in meddler.links for frame in link.sent if frame.kind == REQUEST]
    assert {(names[frame.service], frame.method) for frame in requests if frame.service and frame.service in names} == {
        ("agent", pb.AGENT_GET_STATUS), ("agent", pb.AGENT_LIST_PROCESSES), ("symbols", pb.SYMBOLS_READ_MODULE),
        ("debug", pb.DEBUG_GET_STATUS), ("jit", pb.JIT_GET_REMOTE_INFO)}
    assert len(requests) < 1000 and len(meddler.links) <= 50
    other.call(None, pb.SESSION_PING)


def test_a_seed_replays_the_same_frames(agent):
    def traffic(*argv):
        with Meddler(agent.address) as meddler:
            output = sonde("check", meddler.address, *argv).stdout
        return re.search(r"replay with --seed (\d+)\n$", output)[1], meddler.links[1].sent

    seed, frames = traffic("--rule", "stress")
    assert len(frames) > 300
    assert traffic("--rule", "Stress.Requests", "--seed", seed) == (seed, frames)
    assert traffic("--rule", "stress.requests", "--seed", int(seed) ^ 1)[1] != frames


def failure(frame, status):
    return frame._replace(status=status, flags=0, body=pb.Failure(message="meddled").SerializeToString())


def when(condition, action):
    """A filter that puts the frames of `action` in the place of each that meets the condition."""
    return lambda frame, link: action(frame) if condition(frame) else None


def drop(condition):
    return when(condition, lambda frame: [])


def restatus(old, new):
    return when(lambda frame: frame.status == old, lambda frame: [failure(frame, new)])


def is_hello(frame):
    return (frame.service, frame.method) == (0, pb.SESSION_HELLO)


def is_ping(frame):
    return (frame.service, frame.method) == (0, pb.SESSION_PING)


def is_end(frame):
    return frame.kind == END and frame.id != 0


def edit(message_type, condition, change):
    def changed(frame):
        message = message_type.FromString(frame.body)
        change(message)
        return [frame._replace(body=message.SerializeToString())]

    return when(condition, changed)


def faults():
    """For each rule: a way to break it, and what the check must then say that it saw."""
    hello = Frame(REQUEST, 0, 0, 0, pb.SESSION_HELLO, 1, pb.HelloRequest(min_version=1, max_version=1).SerializeToString())
    good_hello = Fault(up=when(is_hello, lambda frame: [hello]))
    twice = lambda frame: [frame, frame]  # noqa: E731
    seen = lambda frame, link: any((sent.kind, sent.id) == (frame.kind, frame.id) for sent in link.sent[1:])  # noqa: E731
    leak = edit(pb.AgentStatus, lambda frame: frame.service, lambda m: setattr(m, "open_calls", 1))
    went_on = "the session went on"
    return {
        "hello.reply": (Fault(down=edit(pb.HelloReply, is_hello, lambda m: setattr(m.services[1], "id", m.services[0].id))),
                        "share a name or a number"),
        "hello.version": (good_hello, went_on),
        "hello.first": (Fault(up=when(is_ping, lambda frame: [hello._replace(id=99), frame]), down=drop(is_hello)), went_on),
        "hello.size": (good_hello, went_on),
        "hello.token": (Fault(), went_on),  # the agent behind the proxy has none
        "hello.once": (Fault(down=restatus(pb.INVALID, pb.FAILED)), r"got FAILED \(meddled\), and not INVALID"),
        "hello.deadline": (Fault(opened=lambda link: (
            link.client.sendall(wire.pack(failure(Frame(END, 0, 0, 0, 0, 0, b""), pb.DEADLINE))), link.cut())),
            r"closed after \d+ ms"),
        "frames.split": (Fault(up=lambda frame, link: link.cut() if link.pending else None, read_bytes=20),
                         "closed with no last status"),
        "frames.flags": (Fault(up=when(lambda frame: frame.flags, lambda frame: [frame._replace(kind=99)])),
                         "closed with PROTOCOL"),
        "frames.size": (Fault(up=when(is_ping, lambda frame: [frame._replace(body=b"")])), went_on),
        "frames.kind": (Fault(up=drop(lambda frame: frame.kind > END)), went_on),
        "descriptors.taken": (Fault(descriptors="keep"), "still has the descriptor"),
        "descriptors.unclaimed": (Fault(descriptors="close"), went_on),
        "calls.ping": (Fault(down=when(is_ping, lambda frame: [frame._replace(body=b"\x08\x01")])), "has 2 bytes"),
        "calls.pipelined": (Fault(down=when(lambda frame: frame.id > 65535, twice)), "which is not open"),
        "calls.reuse": (Fault(up=lambda frame, link: [frame._replace(id=2)] if seen(frame, link) else None),
                        "closed with PROTOCOL"),
        "calls.unknown": (Fault(down=when(lambda frame: frame.status, lambda frame: [frame._replace(body=b"")])),
                          "UNIMPLEMENTED came with no sentence"),
        "calls.denied": (Fault(down=when(lambda frame: frame.status, lambda frame: [frame._replace(status=0, body=b"")])),
                         "got OK, and not DENIED"),
        "calls.invalid": (Fault(up=when(lambda frame: frame.service, lambda frame: [frame._replace(body=b"")])),
                          "got NOT_FOUND .*, and not INVALID"),
        "calls.new-fields": (Fault(down=restatus(pb.NOT_FOUND, pb.INVALID)), "got INVALID"),
        "calls.late-frames": (Fault(up=when(lambda frame: frame.kind == EVENT, lambda frame: [frame._replace(kind=99)])),
                              "closed with PROTOCOL"),
        "calls.limit": (Fault(down=lambda frame, link: [] if is_end(frame) else edit(
            pb.HelloReply, is_hello, lambda m: setattr(m, "max_calls", 8))(frame, link)), "8 of 8 calls open, another got OK"),
        "calls.even-id": (Fault(up=drop(lambda frame: frame.id % 2 == 0)), went_on),
        "calls.stray-reply": (Fault(up=drop(lambda frame: frame.kind == REPLY)), went_on),
        "streams.records": (Fault(down=when(is_end, lambda frame: [frame._replace(kind=DATA, body=b"\x01\x05"), frame])),
                            "2 bytes of another record"),
        "streams.refused": (Fault(down=when(lambda frame: frame.status, lambda frame: [frame, frame._replace(kind=END)])),
                            "which is not open"),
        "streams.cancel": (Fault(down=when(is_end, twice)), "which is not open"),
        "streams.credit": (Fault(down=when(lambda frame: frame.flags, lambda frame: [frame] + 5 * [
            frame._replace(kind=DATA, body=bytes(wire.MAX_BODY))])), "65536 bytes of data with 0 of credit"),
        "streams.busy-id": (Fault(up=lambda frame, link: [] if seen(frame, link) else None, down=drop(is_end)), went_on),
        "streams.overrun": (Fault(up=drop(lambda frame: frame.kind == DATA), down=drop(is_end)), went_on),
        "streams.after-end": (Fault(up=drop(is_end), down=drop(is_end)), went_on),
        "streams.short-credit": (Fault(up=drop(lambda frame: frame.kind == CREDIT), down=drop(is_end)), went_on),
        "streams.disconnect": (Fault(down=lambda frame, link: leak(frame, link) if link.meddler.links[1:] else None,
                                     on_first_link=True), "1 calls of closed sessions"),
        "stress.requests": (Fault(down=when(lambda frame: frame.status, lambda frame: [frame._replace(method=7)])),
                            "names method 7"),
        "stress.garbage": (Fault(down=drop(lambda frame: frame.kind == END)), "closed with no last status"),
        "stress.vanish": (Fault(opened=lambda link: link.meddler.saw_cut_frame and link.cut()), "connection closed"),
        "session.bystander": (Fault(up=lambda frame, link: link.cut() if is_ping(frame) else None, on_first_link=True),
                              "was lost"),
    }


def test_each_rule_fails_when_it_is_broken(start):
    agent = Agent(start)
    Path("token").write_text("secret")
    for rule, (fault, saw) in faults().items():
        with Meddler(agent.address, fault, tcp=rule == "hello.token") as meddler:
            report = check(meddler.address, "--rule", rule, env={**os.environ, "SONDE_TOKEN_FILE": "token"})
        assert re.search(saw, rules(report, "fail").get(rule, "")), report
    agent.stop()


def test_calls_are_open_when_it_disconnects(agent):
    """A short list is over at once, and then there would be no call for the agent to forget."""
    with Meddler(agent.address) as meddler:
        sonde("check", meddler.address, "--rule", "streams.disconnect")
    assert [frame.method for frame in meddler.links[1].sent[-3:]] == 3 * [pb.AGENT_LIST_PROCESSES]


def test_an_agent_that_talks_without_end_fails(agent):
    def chatter(frame):
        return 1026 * [Frame(EVENT, 0, 0, 0, 99, 0, bytes(wire.MAX_BODY))] + [frame]

    with Meddler(agent.address, Fault(down=when(is_ping, chatter))) as meddler:
        assert rules(check(meddler.address, "--rule", "calls.ping"), "fail") == {"calls.ping": "the agent sent more than 64 MiB"}


def test_every_rule_has_a_fault_above_and_a_row_in_the_protocol_page():
    names = [row["rule"] for row in check("--quick")["rules"]]
    assert set(names) == set(faults()) | NEVER_TRIED
    groups = re.search(r"this group: (.*?)\n *--", sonde("check", "--help").stdout, re.S)[1]
    assert set(re.findall(r"\w+", groups)) - {"or"} == {name.split(".")[0] for name in names}
    page = (ROOT / "docs/protocol.md").read_text().split("## Checking an agent")[1]
    assert names == [f"{group}.{name}" for group, row in re.findall(r"^\| `([a-z]+)` \| (.*?) \|", page, re.M)
                     for name in re.findall(r"`(.+?)`", row)]


def test_a_failure_is_one_printable_line_and_a_dead_agent_ends_the_run(agent):
    def die(frame, link):
        for each in link.meddler.links[:1]:
            each.cut()
        return [frame._replace(status=pb.FAILED, body=pb.Failure(message="a\n\x1b[2Jb").SerializeToString())]

    with Meddler(agent.address, Fault(down=die)) as meddler:
        done = sonde("check", meddler.address, check=False)
    first, *rest, summary = done.stdout.splitlines()
    assert done.returncode == 1 and re.match(r"FAIL  hello.reply .*; but .* got FAILED \(a\?\?\[2Jb\)", first)
    assert all(re.match("skip .* has not answered since hello.reply", line) for line in rest)
    assert summary.startswith(f"0 passed, 1 failed, {len(rest)} skipped") and len(meddler.links) == 2


@pytest.mark.parametrize("argv, status, error_text", [
    (["--seed", "-1"], 2, "--seed takes a number"),
    (["--seed", "4294967296"], 2, "--seed takes a number"),
    (["--rule", "hell"], 2, "'hell' is not a rule"),
    (["unix:a", "unix:b"], 2, "unexpected argument 'unix:b'"),
    (["nowhere"], 2, "nowhere"),
    (["unix:nobody.sock", "--json"], 1, "no agent is listening"),
])
def test_wrong_usage_names_the_cause(argv, status, error_text):
    done = sonde("check", *argv, check=False)
    assert (done.returncode, done.stdout) == (status, "") and error_text in done.stderr


def test_a_whole_run_prints_a_line_for_each_rule(whole_run):
    *lines, summary = whole_run.stdout.read().splitlines()
    assert whole_run.wait(TIMEOUT_S) == 0, lines
    assert "pass  hello.deadline         a silent peer is closed after 10 s" in lines
    assert "skip  hello.token            only TCP has a token" in lines
    passed = sum(line.startswith("pass") for line in lines)
    assert summary.startswith(f"{passed} passed, 0 failed, {len(lines) - passed} skipped; replay with --seed ")
