"""The agent's configuration file, its token file and --check-config."""
import json
import re
from pathlib import Path

import pytest

from support import FIXTURES, ROOT, SONDE, SONDED, TIMEOUT_S, Agent, run, wait_until

CLEAN = """\
# An agent.
listen = unix:from-file.sock
allow = trace, debug
allow-plaintext = no
memory-budget = 64M
"""


def check(text, *argv):
    Path("a.conf").write_bytes(text if isinstance(text, bytes) else text.encode())
    return run(SONDED, "--config", "a.conf", "--check-config", *argv, check=False)


def error_lines(done):
    assert done.returncode != 0 and not done.stdout
    found = [re.fullmatch(r"sonded: a\.conf:(\d+): (.*)", line) for line in done.stderr.splitlines()]
    assert all(found), done.stderr
    return [(int(match[1]), match[2]) for match in found]


def rights_of(*client):
    return re.search(r"(?m)^rights +(.*)", run(*client, "status").stdout)[1]


def start_configured(start, path):
    log = Path("agent.log")
    with log.open("w") as stream:
        process = start(SONDED, "--config", path, stderr=stream)
    wait_until(lambda: "listening on" in log.read_text() or process.poll() is not None)
    assert process.poll() is None, log.read_text()
    return process


@pytest.mark.parametrize("saved", [
    CLEAN,
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    CLEAN.replace("\n", "\r").rstrip(),
    CLEAN.replace(" ", "\t\u00a0 ").replace("\n", " \t\n\n  "),
    CLEAN.replace(" = ", "=").replace("\n", " ; why\n"),
    re.sub("= (.*)", r'= "\1" # why', CLEAN),
    re.sub("= (.*)", "= \u201c\\1\u201d", CLEAN),
    CLEAN.upper().replace("-", "_").replace("FROM_FILE.SOCK", "from-file.sock"),
], ids=["clean", "windows", "cr", "spaces", "comments", "quotes", "curly", "capitals"])
def test_a_file_is_read_as_people_save_it(start, saved):
    Path("a.conf").write_bytes(saved.encode())
    process = start_configured(start, "a.conf")
    assert rights_of(SONDE, "-H", "unix:from-file.sock") == "status,profile,trace,debug"
    process.terminate()
    assert process.wait(TIMEOUT_S) == 0


def test_paths_start_at_the_files_folder_and_listen_may_repeat(start):
    Path("etc").mkdir()
    Path("etc/the #1 token").write_bytes(b"\xef\xbb\xbf secret \r\n")
    Path("token").write_text("secret")
    Path("etc/a.conf").write_text("listen = unix:s#1\nlisten = tcp:127.0.0.1:0\ntoken-file = 'the #1 token'\n")
    start_configured(start, "etc/a.conf")
    tcp = wait_until(lambda: re.search(r"tcp:\S+", Path("agent.log").read_text()))[0]
    run(SONDE, "-H", "unix:etc/s#1", "status")
    run(SONDE, "-H", tcp, "--token-file", "token", "status")


def test_the_command_line_wins_wherever_it_names_the_file(start):
    Path("a.conf").write_text(CLEAN + "token-file = missing\n")
    Path("token").write_text("secret")
    agent = Agent(start, "--allow", "execute", "--config", "a.conf", "--token-file", "token")
    assert rights_of(*agent.client) == "status,profile,trace,execute"
    assert not Path("from-file.sock").exists()
    agent.stop()
    run(SONDE, "-H", f"exec:{SONDED} --stdio --config a.conf --token-file token", "status")
    assert error_lines(check("cpu-budget = lots", "--cpu-budget", "1"))[0][0] == 1


MISTAKES = [
    ("lisen = unix:s", "'lisen' is not a key; the keys are listen,"),
    ("verbose", "not of the form key = value"),
    ("verbose = perhaps", "neither yes nor no"),
    ("Verbose = yes", "already set on line 3"),
    ("hz = 19", "belongs in a [recorder] section"),
    ("group = no-such-group", "there is no group"),
    ("allow = all", "'all' is not a right"),
    ("backends = sampler, ebpf", "'ebpf' is not a backend"),
    ("cpu-budget = 101%", "not a share of one core"),
    ("memory-budget = 64", "at least 8M"),
    ("state-size = 1023K", "at least 1M"),
    ("state-dir =  # later", "has no value"),
    ('token-file = "token', "closing \" is missing"),
    ("module = 'a' b", "follows the closing quote"),
    ("listen = ssh:host", "unix:PATH or tcp:HOST:PORT"),
    ("listen = unix:s", None),
    ("listen = UNIX:s", "given twice"),
    ("[agent]", "'agent' is not a section"),
    ("anything = goes", None),
    ("[recorder", "[recorder ID] on a line of its own"),
    ("[recorder ../up]", "not a recorder's id"),
    (f"[recorder {'x' * 64}]", "longer than 63 bytes"),
    ("[recorder]", "'default' needs a target"),
    ("all = no", None),
    ("[recorder default]", "already on line 23"),
    ("pid = 12, nginx", "'nginx' is not a process id"),
    ("unit = nginx", "only one of"),
    ("cpu = 3-1", "not a list of CPUs"),
    ("hz = 0", "not a rate"),
    ("keep = long", "not a time"),
    ("memory_budget = 1M", "at least 8M"),
    ("listen = unix:t", "belongs above the first section"),
    ("rate = 1", "a recorder's keys are pid,"),
]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_every_mistake_is_reported_at_once_with_its_line(ending):
    done = check(ending.join(line for line, _ in MISTAKES))
    expected = [(number, words) for number, (_, words) in enumerate(MISTAKES, 1) if words]
    found = error_lines(done)
    assert [line for line, _ in found] == [line for line, _ in expected]
    for (_, message), (_, words) in zip(found, expected):
        assert words in message
    started = run(SONDED, "--config", "a.conf", check=False)
    assert (started.returncode, started.stderr) == (2, done.stderr)
    assert not Path("s").exists()


def test_recorders_start_with_the_files_values(start, chain):
    pid = start(chain).pid
    Path("a.conf").write_text(f"""
        backends = Recorder
        [recorder]
        PID = {pid}
        [Recorder "Web.1"]
        name = "no such name"
        hz = 49
        keep = 2H
        cpu_budget = 2.5 %
        memory-budget = 16 MiB""")
    agent = Agent(start, "--config", "a.conf")
    wait_until(lambda: '"recording"' in run(*agent.client, "recorder", "list", "--json").stdout)
    listed = json.loads(run(*agent.client, "recorder", "list", "--json").stdout)
    fields = ("id", "target", "state", "hz", "keep_ns", "cpu_budget_ppm")
    assert [[recorder[field] for field in fields] for recorder in listed] == [
        ["default", f"pid {pid}", "recording", 19, 24 * 3600e9, 10000],
        ["Web.1", "no such name", "waiting", 49, 2 * 3600e9, 25000]]
    assert listed[1]["memory_budget_bytes"] == 16 << 20
    refused = run(*agent.client, "record", "--mode", "cpu", "-p", pid, "--duration", "0.1", check=False)
    assert refused.returncode != 0 and "sampler" in refused.stderr
    agent.stop()


def test_recorders_are_counted_and_need_their_backend():
    sections = [f"[Recorder r{number}]\nname = x\n" for number in range(17)]
    assert "recorders: default, r0, r1\n" in check("[RECORDER]\npid = 1 2,3\n" + "".join(sections[:2])).stdout
    assert check("".join(sections[:16])).returncode == 0
    assert error_lines(check("".join(sections))) == [(33, "an agent can have at most 16 recorders")]
    assert "not among the backends" in error_lines(check(sections[0], "--backends", "sampler"))[0][1]


@pytest.mark.parametrize("contents, words", [
    (CLEAN.encode("utf-16"), "may be UTF-16"),
    (CLEAN.encode("utf-16-be"), "may be UTF-16"),
    (b"#" * (256 * 1024 + 1), "larger than 256 KiB"),
    (b"?\n" * 1000, "and 900 more problems"),
], ids=["utf-16", "utf-16-be", "large", "garbage"])
def test_what_is_no_configuration_file_is_refused(contents, words):
    done = check(contents)
    assert done.returncode == 2 and words in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("path, words", [("missing", "No such file"), (".", "Is a directory"),
                                         ("/dev/zero", "larger than")])
def test_a_file_that_cannot_be_read_is_refused(path, words):
    done = run(SONDED, "--config", path, check=False)
    assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1


def test_the_check_looks_at_the_machine_and_changes_nothing():
    Path("precious").write_text("")
    found = error_lines(check("listen = tcp:0.0.0.0:7000\nlisten = unix:precious\nlisten = unix:no/s\n"
                             "token-file = missing\nstate-dir = precious\nmodule = missing.so\n"))
    expected = ["--allow-plaintext", "is not a socket", "No such file", "cannot read the token file",
                "is not a folder", "cannot load missing.so"]
    assert [line for line, _ in sorted(found)] == [1, 2, 3, 4, 5, 6]
    assert all(words in message for (_, message), words in zip(sorted(found), expected))
    assert "needs --token-file" in error_lines(check("listen = tcp:127.0.0.1:0"))[0][1]

    Path("token").write_text("secret")
    done = check("listen = tcp:0.0.0.0:7000\nlisten = unix:s\ntoken-file = token\nallow-plaintext = on\n"
                 "state-dir = state\n")
    assert (done.returncode, done.stdout) == (0, "a.conf is valid\n")
    assert {path.name for path in Path().iterdir()} == {"a.conf", "precious", "token"}


@pytest.mark.parametrize("contents, words", [
    ("secret\n".encode("utf-16"), "may be UTF-16"),
    (b"secret" + b" " * 5000 + b"more", "too large"),
    (b"x" * 256, "longer than 255"),
    (b"one\r\ntwo\r\n", "more than one line"),
    (b"\xef\xbb\xbf\r\n", "is empty"),
], ids=["utf-16", "large", "long", "lines", "empty"])
def test_what_is_no_token_is_refused(contents, words):
    Path("token").write_bytes(contents)
    assert words in error_lines(check("token-file = token"))[0][1]


@pytest.mark.parametrize("argv, words", [
    (["--cpu-budget", "0"], "--cpu-budget: '0' is not a share"),
    (["--memory-budget", "7M"], "at least 8M"),
    (["--state-size", "1M"], "needs --state-dir"),
    (["--state-dir", ""], "the path is empty"),
    (["--backends", ","], "is not a backend"),
    (["--config", "a", "--config", "b"], "only once"),
])
def test_wrong_options_name_the_cause(argv, words):
    done = run(SONDED, "--listen", "unix:s", *argv, check=False)
    assert done.returncode == 2 and words in done.stderr


def test_the_examples_are_valid():
    folder = ROOT / "core/daemon/service"
    example = (folder / "sonded.conf").read_text()
    assert "needs a socket from systemd" in check(example).stdout
    Path("token").write_text("secret")
    everything = re.sub(r"(?m)^#(?=\S)", "", example)
    assert "recorders: default, web" in check(everything, "--token-file", "token").stdout
    in_cluster = re.search(r"(?s)sonded\.conf: \|\n(.*?)---", (folder / "daemonset.yaml").read_text())[1]
    assert "recorders: default" in check(in_cluster, "--listen", "unix:s").stdout


def test_a_stored_file_of_the_first_release_still_opens():
    Path("token").write_text("secret")
    done = check((FIXTURES / "stored/sonded-1.conf").read_text(), "--token-file", "token", "--state-dir", "state")
    assert done.returncode == 0 and "recorders: default, web" in done.stdout, done.stderr
