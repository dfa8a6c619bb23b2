"""`sonde waits`: its table, its JSON and its filters, on known captures and on real programs."""
import json
import os
import re
import shutil
import subprocess
import time

import pytest
from support import FIXTURES, ROOT, Agent, build, needs_root, sonde, wait_until
from wait_captures import MS, NOON, service


@pytest.fixture(scope="module")
def lock_spike(programs):
    return build("programs/lock_spike.c", programs / "lock_spike", "-pthread")


@pytest.fixture(autouse=True)
def in_utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")


def listed(*argv):
    return json.loads(sonde("waits", "--json", *argv).stdout)["waits"]


def spikes(*argv):
    return [wait["duration_ns"] // MS for wait in listed(*argv) if not wait["idle"]]


def test_the_first_screen_has_the_problem_among_hundreds_of_idle_threads():
    done = sonde("waits", service(pool=200))
    lines = done.stdout.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100 and done.stderr == ""
    assert [" ".join(line.split()) for line in lines[3:8]] == [
        "80.0 ms 12:00:01.000 2 140 ms a lock server (2)",
        "waited in pthread_mutex_lock < look_up < serve",
        "and then 2.00 ms for a CPU",
        "woken by refresher (1) in pthread_mutex_unlock < refresh_cache < main",
        "meanwhile running in rebuild_index < refresh_cache < main (75% of 140 samples)"]
    assert "200 threads  pool: pthread_cond_wait < take < pool_main" in done.stdout
    assert "idle in    pthread_cond_wait < take" in sonde("waits", "app.sonde", "--idle").stdout


def test_json_has_every_wait_longest_first():
    waits = listed(service())
    lengths = [wait["duration_ns"] for wait in waits]
    assert len(waits) == 23 and lengths == sorted(lengths, reverse=True)
    assert waits[-3].items() >= {
        "start_unix_ns": NOON + 1000 * MS, "duration_ns": 80 * MS, "runnable_ns": 2 * MS, "tid": 2, "comm": "server",
        "state": "sleeping", "stack": ["serve", "look_up", "pthread_mutex_lock"], "kind": "lock", "cause": "thread",
        "waker": {"pid": 1, "tid": 1, "comm": "refresher", "stack": ["main", "refresh_cache", "pthread_mutex_unlock"]},
    }.items()
    assert (waits[-1]["state"], waits[-1]["waker"]) == ("disk wait", None)
    assert len(listed("app.sonde", "-n", 2)) == 2


def test_filters_choose_whole_waits():
    service()
    for options, expected in {
        ("--longer-than", "50ms"): [80, 60], ("--focus", "look_up"): [80, 60], ("--focus", "refresh_cache"): [80, 60],
        ("--ignore", "mutex"): [40], ("--focus", "disk wait"): [40], ("--thread", "3"): [40],
        ("--from", "1.05", "--to", "2.01"): [80, 40], ("--from", "12:00:02.5"): [60], ("--to=-2.5s",): [80],
    }.items():
        assert spikes("app.sonde", *options) == expected, options
        if options[0] != "--longer-than":
            sonde("report", "app.sonde", *options, "-o", "part.sonde", "-o", "part.html")
            assert spikes("part.sonde") == spikes("part.html") == expected, options
    assert "rebuild_index" in sonde("waits", "app.sonde", "--thread", "server").stdout
    assert "No other wait passes the filters" in sonde("waits", "app.sonde", "--focus", "nothing").stdout


def test_a_file_without_waits_and_wrong_usage_are_explained():
    stored = FIXTURES / "stored"
    for argv, status, words in [
        ((stored / "capture-1.sonde",), 1, "has no waits: it is a CPU profile"),
        ((stored / "capture-1.folded",), 1, "has no waits: only a wall-clock capture"),
        ((), 2, "name either a FILE"), ((service(), "-p", os.getpid()), 2, "name either a FILE"),
        (("app.sonde", "--duration", 1), 2, "only with a TARGET"),
    ]:
        done = sonde("waits", *argv, check=False)
        assert (done.returncode, done.stdout) == (status, "") and words in done.stderr, done.stderr
    assert "only waits of at least 10 ms were kept" in sonde("waits", "app.sonde", "--longer-than", "1ms").stderr


def test_without_wakers_a_capture_has_the_true_times_and_says_so_once(lock_spike):
    def capture():  # without BPF, a starved agent can come too late for a wait's stack and its runnable time
        done = sonde("waits", "--source", "perf", "--json", "-o", "app.sonde", "--", lock_spike, 3)
        found = [wait for wait in json.loads(done.stdout)["waits"] if wait["kind"] == "lock" and "look_up" in wait["stack"]]
        return found and found[0]["duration_ns"] >= 75 * MS and (found, done.stderr)

    found, said = wait_until(capture)
    assert said.count("no wakers") == 1
    truths = [int(end) - int(start) for start, end in re.findall(r"waited (\d+) (\d+)", said)]
    assert all(wait["duration_ns"] <= max(truths) + MS and wait["waker"] is None for wait in found)
    assert all(wait in listed("app.sonde") for wait in found)
    assert sonde("waits", "app.sonde").stderr.count("no wakers") == 1


@needs_root
def test_the_how_to_leads_from_a_time_to_the_function_at_fault(start, lock_spike, monkeypatch):
    name = f"app{os.getpid()}"  # that no other test's program has
    monkeypatch.setenv("SONDE_HOST", Agent(start).address)
    start(shutil.copy(lock_spike, f"./{name}"), stderr=subprocess.DEVNULL)
    commands = re.findall(r"^(?:sudo )?sonde (.*)", (ROOT / "docs/how-to/slow-then.md").read_text(), re.M)
    begin, dump, table, page, live = (command.replace("--name app", f"--name {name}").split() for command in commands)
    spike = r" 03:1\d:.* a lock +server .*\n +waited in +pthread_mutex_lock < look_up < serve\n"
    if "no wakers" not in sonde(*begin).stderr:
        spike += r"( +and then .*\n)? +woken by +app.* < refresh_cache < main\n"

    def finds_it():
        time.sleep(0.5)
        west = (int(time.time()) - 3 * 3600 - 15 * 60) % 86400  # a zone in which it has just been 03:15
        monkeypatch.setenv("TZ", f"XXX+{west // 3600}:{west // 60 % 60}:{west % 60}")
        sonde(*dump, check=False)
        return re.search(spike, sonde(*table, check=False).stdout)

    wait_until(finds_it)
    sonde(*page)
    assert "look_up" in sonde("waits", "slow.html").stdout
    assert "waits of at least 10 ms" in sonde(*live[:-1], 0.3).stdout
