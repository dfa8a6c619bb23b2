"""The outputs for speedscope and the Firefox Profiler. The slow tier has their real consumers."""
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from support import FIXTURES, run, sonde, wait_until

STORED = FIXTURES / "stored/capture-1.sonde"


def converted(ending):
    sonde("report", STORED, "-o", f"x.{ending}.json")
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


@pytest.mark.slow
def test_speedscopes_schema_accepts_it(node_modules):
    converted("speedscope")
    run("node", "-e", """const [ajv, schema, file] = process.argv.slice(1).map(path => require(path));
        const check = new ajv().compile(schema);
        if (!check(file)) throw new Error(JSON.stringify(check.errors));""",
        node_modules / "ajv", node_modules / "speedscope/dist/release/file-format-schema.json",
        Path("x.speedscope.json").resolve())


@pytest.mark.slow
def test_the_firefox_profiler_reads_it(node_modules):
    converted("firefox")
    command = ("node", node_modules / "@firefox-devtools/profiler-cli/dist/profiler-cli.js")
    options = {"env": {**os.environ, "PROFILER_CLI_SESSION_DIR": str(Path("s").resolve())}}
    # It gives its daemon only half a second to start, and then leaves it to go on.
    run(*command, "load", "x.firefox.json", "--session", "test", check=False, **options)
    try:
        wait_until(lambda: run(*command, "session", "use", "test", check=False, **options).returncode == 0
                   and run(*command, "profile", "info", check=False, **options).returncode == 0)
        assert "flusher" in run(*command, "profile", "info", "--all", **options).stdout
        run(*command, "thread", "select", "t-0", **options)
        found = json.loads(run(*command, "thread", "functions", "--json", **options).stdout)["functions"]
    finally:
        run(*command, "stop", "test", **options)
    totals, expected = {row["name"]: row["totalSamples"] for row in found}, expected_totals()
    assert all(totals[name] == expected[name] for name in ("parse", "render", "checksum"))
