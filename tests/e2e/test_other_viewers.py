"""The outputs for speedscope and the Firefox Profiler. The slow tier has their real consumers."""
import contextlib
import itertools
import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from support import FIXTURES, run, sonde, wait_until
from wait_captures import MS, service

STORED = FIXTURES / "stored/capture-1.sonde"


def converted(ending, source=STORED):
    sonde("report", source, "-o", f"x.{ending}.json")
    return json.loads(Path(f"x.{ending}.json").read_text())


def expected_totals():
    return {row["name"]: row["total"] for row in json.loads(sonde("report", STORED, "--json").stdout)["functions"]}


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    run("npm", "install", "--prefix", folder, "--ignore-scripts", "ajv@8",
        "speedscope@1.25.0", "@firefox-devtools/profiler-cli@0.10.0")
    return folder / "node_modules"


def test_speedscope_gets_each_threads_samples_at_their_times():
    file = converted("speedscope")
    names = [frame["name"] for frame in file["shared"]["frames"]]
    starts = {}
    for profile in file["profiles"]:
        assert profile["unit"] == "nanoseconds" and len(profile["samples"]) == len(profile["weights"])
        at = profile["startValue"]
        for stack, weight in zip(profile["samples"], profile["weights"]):
            for frame in stack:
                starts.setdefault(names[frame], at)
            at += weight
        assert at == profile["endValue"]
    assert any(profile["name"].startswith("flusher (") for profile in file["profiles"])
    assert starts["parse"] + 190e6 < starts["render"] < starts["flush"] - 90e6


def test_the_firefox_profiler_gets_whole_tables_threads_and_times():
    file = converted("firefox")
    shared, totals = file["shared"], Counter()
    for table in [*(value for value in shared.values() if isinstance(value, dict)), *(t["samples"] for t in file["threads"])]:
        assert {len(column) for column in table.values() if isinstance(column, list)} == {table["length"]}
    for samples in (thread["samples"] for thread in file["threads"]):
        assert samples["time"] == sorted(samples["time"])
        for stack, weight in zip(samples["stack"], samples["weight"]):
            names = set()
            while stack is not None:
                function = shared["frameTable"]["func"][shared["stackTable"]["frame"][stack]]
                names.add(shared["stringArray"][shared["funcTable"]["name"][function]])
                stack = shared["stackTable"]["prefix"][stack]
            totals.update(dict.fromkeys(names, weight))
    assert totals == expected_totals()


def test_speedscope_gets_each_threads_waits_with_their_wakers():
    file = converted("speedscope", service())
    names = [frame["name"] for frame in file["shared"]["frames"]]
    [profile] = [profile for profile in file["profiles"] if profile["name"] == "server (2): long waits"]
    ends = itertools.accumulate(profile["weights"], initial=profile["startValue"])
    found = {(at // MS, weight // MS): ";".join(names[frame] for frame in stack)
             for at, weight, stack in zip(ends, profile["weights"], profile["samples"])}
    assert found[1000, 80] == ("serve;look_up;pthread_mutex_lock;[waiting for a lock];[woken by refresher (1)];"
                               "main;refresh_cache;pthread_mutex_unlock")
    assert found[1080, 2] == "serve;look_up;pthread_mutex_lock;[runnable]"
    assert found[0, 1000] == "serve;epoll_wait;[idle, waiting for events];[woken by timer]"
    # Read back, a wait's time counts once.
    assert sonde("report", "x.speedscope.json", "-o", "-").stdout == sonde("report", "app.sonde", "-o", "-").stdout


def test_the_firefox_profiler_gets_waits_and_wake_ups_as_markers():
    file = converted("firefox", service())
    shared, found = file["shared"], {}
    for thread in file["threads"]:
        markers = thread["markers"]
        assert {len(column) for column in markers.values() if isinstance(column, list)} == {markers["length"]}
        for name, start, end, data in zip(*(markers[key] for key in ("name", "startTime", "endTime", "data"))):
            caller = shared["stackTable"]["prefix"][data["cause"]["stack"]]
            function = shared["frameTable"]["func"][shared["stackTable"]["frame"][caller]]
            found[thread["name"], shared["stringArray"][name], start, end] = (
                shared["stringArray"][shared["funcTable"]["name"][function]], data.get("waker") or data.get("woke"))
    assert found["server", "Wait", 1000, 1080] == ("look_up", "refresher (1)")
    assert found["server", "Runnable", 1080, 1082] == ("look_up", None)
    assert found["refresher", "Wake-up", 1080, None] == ("refresh_cache", "server (2)")
    assert found["server", "Idle", 0, 1000] == ("serve", "timer")


@pytest.mark.slow
@pytest.mark.parametrize("has_waits", [False, True])
def test_speedscopes_schema_accepts_it(node_modules, has_waits):
    converted("speedscope", service() if has_waits else STORED)
    run("node", "-e", """const [ajv, schema, file] = process.argv.slice(1).map(path => require(path));
        const check = new ajv().compile(schema);
        if (!check(file)) throw new Error(JSON.stringify(check.errors));""",
        node_modules / "ajv", node_modules / "speedscope/dist/release/file-format-schema.json",
        Path("x.speedscope.json").resolve())


@contextlib.contextmanager
def firefox_profiler(node_modules, source):
    converted("firefox", source)
    command = ("node", node_modules / "@firefox-devtools/profiler-cli/dist/profiler-cli.js")
    options = {"env": {**os.environ, "PROFILER_CLI_SESSION_DIR": str(Path("s").resolve())}}
    # It gives its daemon only half a second to start, and then leaves it to go on.
    run(*command, "load", "x.firefox.json", "--session", "test", check=False, **options)
    try:
        wait_until(lambda: run(*command, "session", "use", "test", check=False, **options).returncode == 0
                   and run(*command, "profile", "info", check=False, **options).returncode == 0)
        yield lambda *words: run(*command, *words, **options).stdout
    finally:
        run(*command, "stop", "test", **options)


@pytest.mark.slow
def test_the_firefox_profiler_reads_the_waits(node_modules):
    with firefox_profiler(node_modules, service()) as ask:
        ask("thread", "select", "t-1")
        markers = ask("thread", "markers", "--search", "lock", "--list")
        assert "waiting for a lock" in markers
        marker = re.search(r"m-\d+", markers)[0]
        assert "refresher (1)" in ask("marker", "info", marker) and "look_up" in ask("marker", "stack", marker)


@pytest.mark.slow
def test_the_firefox_profiler_reads_it(node_modules):
    with firefox_profiler(node_modules, STORED) as ask:
        assert "flusher" in ask("profile", "info", "--all")
        ask("thread", "select", "t-0")
        found = json.loads(ask("thread", "functions", "--json"))["functions"]
    totals, expected = {row["name"]: row["totalSamples"] for row in found}, expected_totals()
    assert all(totals[name] == expected[name] for name in ("parse", "render", "checksum"))
