"""From a capture to an answer: the .sonde file, filters, callers, lines, and the gate."""
import json
import re
import shutil
import struct
import time
import zlib
from pathlib import Path

import pytest

from recorders import Phases, Recorder, phases  # noqa: F401
from support import FIXTURES, SONDE, Agent, build, run, sonde, wait_until

FLAGS = "-g -D_GNU_SOURCE -pthread"
SOURCE = FIXTURES / "programs/release.c"


def report(*argv, command="report"):
    return json.loads(sonde(command, "--json", *argv).stdout)


def shares(*argv, key="total_percent"):
    return {row["name"]: row[key] for row in report(*argv)["functions"]}


def refusal(*argv, status=1):
    done = sonde(*argv, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def release(programs):
    return build("programs/release.c", programs / "release", FLAGS)


@pytest.fixture(scope="module")
def captured(release, tmp_path_factory):
    """One capture in every format: 200 ms in parse, 100 in render, and 100 in a second thread."""
    folder = tmp_path_factory.mktemp("captured")
    outputs = [f"-o{folder}/x.{ending}"
               for ending in ("sonde", "folded", "html", "pb.gz", "speedscope.json", "firefox.json")]
    sonde("record", *outputs, "--stats", folder / "stats.json", "--", release, 100, 100)
    return folder


def flusher_of(captured):
    threads = json.loads((captured / "x.firefox.json").read_text())["threads"]
    return next(thread for thread in threads if thread["name"] == "flusher")


@pytest.mark.parametrize("ending", ["sonde", "speedscope.json", "firefox.json"])
def test_what_sonde_writes_it_reads(captured, ending):
    expected = shares(captured / "x.folded")
    assert shares(captured / f"x.{ending}") == pytest.approx(expected, abs=1)
    assert report(captured / f"x.{ending}")["quality"] == report(captured / "x.html")["quality"]
    assert set(shares(captured / f"x.{ending}", "--thread", "flusher")) & {"flush", "parse"} == {"flush"}
    sonde("report", captured / f"x.{ending}", "-o", "again.sonde")
    assert shares("again.sonde") == pytest.approx(expected, abs=1)


def test_a_stripped_program_is_named_after_it_is_gone(release):
    Path("debug").mkdir()
    run("objcopy", "--only-keep-debug", release, "debug/any-name")
    run("strip", "-o", "stripped", release)
    sonde("record", "-o", "x.sonde", "-o", "x.html", "-o", "x.pprof", "-o", "x.folded", "--", "./stripped", 100, 100)
    Path("stripped").unlink()
    assert "parse" not in shares("x.sonde")
    assert "no source lines" in refusal("report", "x.sonde", "--lines", r"stripped\+")
    Path("empty").mkdir()
    assert "found no debug file for" in sonde("report", "x.sonde", "--debug-dir", "empty").stderr
    for name in "x.sonde", "x.html", "x.pprof":
        assert shares(name, "--debug-dir", "debug")["parse"] == pytest.approx(50, abs=8)
    assert "without an address" in sonde("report", "x.folded", "--debug-dir", "debug").stderr
    sonde("report", "x.sonde", "--debug-dir", "debug", "--focus", "^render$", "-o", "x.pb.gz")
    assert shares("x.pb.gz")["render"] == 100 and "the hot line" in sonde("report", "x.pb.gz", "--lines", "checksum").stdout

    build_id = re.search(r"Build ID: (\w+)", run("readelf", "-n", release).stdout)[1]
    served = Path(f"server/buildid/{build_id}/debuginfo")
    served.parent.mkdir(parents=True)
    shutil.copy("debug/any-name", served)
    environment = {"DEBUGINFOD_URLS": Path("server").resolve().as_uri(), "DEBUGINFOD_CACHE_PATH": str(Path("cache").resolve())}
    assert " parse " in sonde("report", "x.sonde", env=environment).stdout


def test_a_killed_client_leaves_a_readable_file(start, release):
    busy = start(release, 100000, 0)
    client = start(SONDE, "record", "-q", "-o", "x.sonde", "-p", busy.pid)
    wait_until(lambda: " parse " in sonde("report", "x.sonde", check=False).stdout)
    client.kill()
    client.wait()
    done = sonde("report", "x.sonde")
    assert " checksum " in done.stdout and "stops short" in done.stderr
    assert "incomplete" in refusal("diff", "x.sonde", "x.sonde", "--fail-above", "5%")


def test_a_capture_whose_agent_died_is_incomplete(start, release):
    busy, agent = start(release, 100000, 0), Agent(start)
    client = start(*agent.client, "record", "-q", "-o", "x.sonde", "-p", busy.pid)
    wait_until(lambda: " parse " in sonde("report", "x.sonde", check=False).stdout)
    agent.process.kill()
    assert client.wait() == 1
    assert "x.sonde is incomplete, so" in refusal("diff", "x.sonde", "x.sonde", "--fail-above", "5%")


def test_names_of_generated_code_that_come_late_are_kept():
    done = sonde("record", "-o", "x.sonde", "-o", "x.folded", "--", build("programs/jit.c", "jit"), "late")
    Path(done.stdout.strip()).unlink()
    assert shares("x.sonde")["fresh"] == shares("x.folded")["fresh"] > 50


def test_overloads_are_told_apart_whenever_they_ran_and_whenever_they_are_named():
    program = build("programs/overloads.cc", "overloads", "-g", "g++")
    sonde("record", "-o", "x.sonde", "-o", "x.folded", "--", program)
    assert sonde("report", "x.sonde", "-o", "-").stdout == Path("x.folded").read_text()
    Path("debug").mkdir()
    shutil.copy(program, "debug")
    run("strip", program)
    sonde("record", "-o", "stripped.sonde", "--", program)
    for found in shares("x.sonde"), shares("stripped.sonde", "--debug-dir", "debug"):
        assert found["price(int)"] > 55 and found["price(double)"] > 10 and "price" not in found


def test_a_sample_takes_few_bytes(captured):
    data, at, sample_bytes = (captured / "x.sonde").read_bytes(), 12, 0
    while at < len(data):
        size, checksum = struct.unpack_from("<II", data, at)
        block, at = data[at + 8:at + 8 + size], at + 8 + size
        assert zlib.crc32(block) == checksum
        while block:
            length = re.match(rb"[\x80-\xff]*.", block[1:], re.S)[0]
            size = sum((byte & 127) << 7 * i for i, byte in enumerate(length))
            sample_bytes += size if block[0] == 8 else 0
            block = block[1 + len(length) + size:]
    assert 2 <= sample_bytes / json.loads((captured / "stats.json").read_text())["samples"] <= 10


def test_damage_is_found_and_what_precedes_it_is_read(captured):
    data = bytearray((captured / "x.sonde").read_bytes())
    data[-3] ^= 1
    Path("x.sonde").write_bytes(data)
    done = sonde("report", "x.sonde")
    assert "damaged at byte" in done.stderr and " parse " in done.stdout
    data[30] ^= 1
    Path("x.sonde").write_bytes(data)
    assert "damaged at its start" in refusal("report", "x.sonde")
    data[8] = 2
    Path("x.sonde").write_bytes(data)
    assert "newer sonde" in refusal("report", "x.sonde")


def test_the_first_version_of_the_file_still_reads():
    stored = FIXTURES / "stored/capture-1.sonde"
    assert sonde("report", stored, "-o", "-").stdout == stored.with_suffix(".folded").read_text()
    assert set(shares(stored, "--to", "0.1")) & {"parse", "render", "flush"} == {"parse"}
    lines = report(stored, "--lines", "checksum")["functions"][0]["lines"]
    assert max(lines, key=lambda line: line["self"])["line"] == 12


@pytest.mark.parametrize("ending", ["sonde", "html", "pb.gz", "folded"])
def test_filters_work_on_every_format_that_has_the_data(captured, ending):
    path = captured / f"x.{ending}"
    assert shares(path, "--focus", "^pars")["parse"] == 100
    assert shares(path, "--ignore", "parse|flush")["render"] > 90
    assert shares(path, "--thread", "^flusher$")["flush"] > 95
    assert "filtered to" in sonde("report", path, "--focus", "parse").stdout
    assert report(path, "--sort", "total")["functions"][0]["total_percent"] > 70
    if ending in ("pb.gz", "folded"):
        assert "no times" in refusal("report", path, "--from", "0.1")
    else:
        cut = f"{flusher_of(captured)['samples']['time'][0] // 100 * 100:.0f}ms"  # where a page's slots meet
        early, late = (report(path, option, cut)["total"] for option in ("--to", "--from"))
        assert early and late and early + late == report(path)["total"]
        assert "flush" not in shares(path, "--to", cut) and "parse" not in shares(path, "--from", "-50ms")


def test_a_thread_is_chosen_by_its_id_and_a_time_by_the_clock(captured):
    firefox = json.loads((captured / "x.firefox.json").read_text())
    flusher = flusher_of(captured)
    assert "parse" not in shares(captured / "x.sonde", "--thread", flusher["tid"])
    began = (firefox["meta"]["startTime"] + flusher["samples"]["time"][0]) / 1000
    assert shares(captured / "x.sonde", "--from", began)["flush"] > 90
    tomorrow = time.strftime("%H:%M:%S", time.localtime(began + 3600))
    assert report(captured / "x.sonde", "--from", tomorrow)["total"] == 0


def test_files_are_merged(captured):
    one = report(captured / "x.sonde")["total"]
    assert report(*(captured / f"x.{ending}" for ending in ("sonde", "html", "pb.gz", "folded")))["total"] == 4 * one
    sonde("report", captured / "x.sonde", FIXTURES / "stored/capture-1.sonde", "-o", "both.sonde")
    began = json.loads((captured / "x.firefox.json").read_text())["meta"]["startTime"] / 1000
    assert one < report("both.sonde")["total"] and report("both.sonde", "--from", began - 0.1, "--to", began + 100)["total"] == one


def test_callers_and_callees():
    Path("in").write_text("main;a;f;g 50\nmain;b;f 30\nmain;b;f;f;g 10\nmain;other 10\n")
    assert sonde("report", "in", "--callers", "f").stdout == (
        "in: 100 samples\n\n30.0% self, 90.0% total: f\n\n"
        "  Total  Callers\n  50.0%  a\n  40.0%  b\n  10.0%  f\n\n"
        "  Total  Callees\n  60.0%  g\n  10.0%  f\n")
    assert [(row["name"], row["total"]) for row in report("in", "--callers", "^oth")["functions"][0]["callers"]] == [("main", 10)]
    assert "no function" in refusal("report", "in", "--callers", "absent")
    sonde("report", "in", "-o", "in.pprof", "-o", "in.html", "-o", "in.sonde")
    for name in "in", "in.pprof", "in.html", "in.sonde":
        assert "does not name its threads" in refusal("report", name, "--thread", "a")


@pytest.mark.parametrize("ending", ["sonde", "html", "pb.gz"])
def test_lines_come_with_their_source(captured, ending):
    hot = next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if "the hot line" in line)
    text = sonde("report", captured / f"x.{ending}", "--lines", "checksum").stdout
    assert re.search(rf"^ +[67]\d\.\d% +[67]\d\.\d% +{hot} .*the hot line$", text, re.M), text
    lines = report(captured / f"x.{ending}", "--lines", "main")["functions"][0]["lines"]
    assert next(line["total_percent"] for line in lines if "parse(" in line["source"]) == pytest.approx(50, abs=8)


def test_source_that_has_moved_is_found(captured):
    Path("programs").mkdir()
    Path("programs/release.c").write_text(SOURCE.read_text().replace("hot line", "moved line"))
    text = sonde("report", captured / "x.sonde", "--lines", "checksum", "--source-dir", ".").stdout
    assert "moved line" in text and "changed since the capture" in text


def test_diff_leads_with_time_and_the_gate_names_the_function(captured, release):
    old = captured / "x.sonde"
    sonde("record", "-o", "same.sonde", "--", release, 100, 100)
    sonde("record", "-o", "slower.sonde", "--", release, 100, 200)
    sonde("diff", old, "same.sonde", "--fail-above", "10%")
    assert "all CPU time grew" in refusal("diff", old, "slower.sonde", "--fail-above", "10%", status=3)
    sonde("diff", old, "slower.sonde", "--fail-above", "50")
    assert re.search(r"^CPU time: \d+ ms -> \d+ ms, \+[\d.]+ ms \(\+[123]\d\.\d%\)$", sonde("diff", old, "slower.sonde").stdout, re.M)
    changes = {row["name"]: row["total_amount"] for row in report(old, "slower.sonde", command="diff")["functions"]}
    assert changes["render"]["significant"] and changes["render"]["change"] == pytest.approx(100e6, rel=0.5)
    assert not changes.get("parse", {}).get("significant")


def test_the_gate_tells_growth_from_noise():
    def verdict(old, new, *options):
        Path("old").write_text("main;a {}\nmain;b {}\n".format(*old))
        Path("new").write_text("main;a {}\nmain;b {}\n".format(*new))
        return sonde("diff", "old", "new", "--fail-above", "10%", *options, check=False)

    assert verdict((20, 20), (27, 13)).returncode == 0 and "+7~" in verdict((20, 20), (27, 13)).stdout
    moved = verdict((2000, 2000), (2700, 1300))
    assert moved.returncode == 3 and "a grew from 2,000 to 2,700" in moved.stderr
    assert verdict((500, 500), (1000, 1000)).returncode == 3
    assert verdict((500, 500), (1000, 1000), "--shares").returncode == 0
    assert verdict((1000, 1000), (500, 500)).returncode == 0
    assert "new is empty" in verdict((1000, 1000), (0, 0)).stderr


def test_noise_is_told_when_time_itself_is_the_value(captured):
    path = captured / "x.sonde"
    sonde("report", path, "--from", "0s", "--ignore", "^flush$", "-o", "old.sonde")
    times = [time for thread in json.loads((captured / "x.firefox.json").read_text())["threads"] for time in thread["samples"]["time"]]
    sonde("report", path, "--to", f"{sorted(times)[-2]:.3f}ms", "-o", "nearly.sonde")
    verdicts = [report(path, other, "--value", "cpu", command="diff")["amount"] for other in ("nearly.sonde", "old.sonde")]
    assert [(amount["change"] < 0, amount["significant"]) for amount in verdicts] == [(True, False), (True, True)]
    assert "'0abc' is not" in refusal("report", path, "--from", "0abc", status=2)


def test_a_mistyped_filter_does_not_pass_the_gate(captured):
    path = captured / "x.sonde"
    assert "no sample of" in sonde("report", path, "--focus", "prase", "-o", "x.svg").stderr
    assert "leave nothing" in refusal("diff", path, path, "--focus", "prase", "--fail-above", "10%")


def test_a_function_without_a_name_does_not_fail_the_gate_by_moving(release):
    """Both builds have the same code, at other addresses."""
    for name, flags in ("old", ""), ("new", "-no-pie"):
        Path(name).mkdir()
        sonde("record", "-o", f"{name}.sonde", "--", build("programs/release.c", f"{name}/app", f"{FLAGS} -s {flags}"), 100, 0)
    sonde("diff", "old.sonde", "new.sonde", "--fail-above", "20%")
    Path("old.folded").write_text("main;app+0x10 2000\nmain;app+0x20 2000\n")
    Path("new.folded").write_text("main;app+0x10 3000\nmain;app+0x20 1000\n")
    assert "app+0x10 grew" in refusal("diff", "old.folded", "new.folded", "--fail-above", "20%", status=3)


def test_both_counts_of_a_folded_comparison_are_on_one_scale(captured, release):
    def sums(*argv):
        rows = [line.split()[-2:] for line in sonde("diff", *argv, "-o", "-").stdout.splitlines()]
        return [sum(map(int, column)) for column in zip(*rows)]

    sonde("record", "-F", 199, "-o", "coarse.sonde", "--", release, 100, 100)
    old, new = sums(captured / "x.sonde", "coarse.sonde")
    assert old == report(captured / "x.sonde")["total"] == pytest.approx(new, rel=0.5)  # not 5 times
    assert sums(captured / "x.sonde", "coarse.sonde", "--shares") == [old, report("coarse.sonde")["total"]]


def test_a_recorders_dump_can_be_saved_and_cut(start, phases):
    program, agent = Phases(start, phases), Recorder(start)
    agent.ask("start", "-F", 499, "--cpu-budget", "50%", "-p", program.pid)
    program.do("first", 150)
    window = program.do("second", 150)
    agent.ask("dump", "-o", "x.sonde")
    assert {"first", "second"} <= set(shares("x.sonde"))
    assert shares("x.sonde", *window)["second"] > 90
    agent.stop()


def test_a_wall_clock_capture_has_times_and_states():
    sonde("record", "--mode", "wall", "-o", "x.sonde", "-o", "x.folded", "--", "sleep", 0.6)
    # Newer C libraries make the system call in a function of their own.
    leaf = re.search(r";clock_nanosleep(?:;([^;]+))*;\[sleeping\]", Path("x.folded").read_text())[1]
    waiter = report("x.sonde", "--focus", r"\[sleeping\]", "--callers", leaf or "clock_nanosleep")["functions"]
    assert any(row["callees"][0]["name"] == "[sleeping]" and row["self_percent"] > 90 for row in waiter)
    assert sonde("report", "x.sonde", "-o", "-").stdout == Path("x.folded").read_text()
    sonde("report", "x.sonde", "-o", "x.firefox.json")
    last = max(thread["samples"]["time"][-1] for thread in json.loads(Path("x.firefox.json").read_text())["threads"])
    part = report("x.sonde", "--from", f"{last - 400:.0f}ms", "--to", f"{last - 200:.0f}ms")["total"]
    assert 0 < part < report("x.sonde")["total"] / 2 and report("x.sonde", "--focus", r"\[sleeping\]")["total"] > 0


@pytest.mark.slow
def test_the_benchmark_times_every_job_beside_its_peer():
    tables = json.loads(sonde("bench", "formats", "--json", "-r", 1, "--duration", 0.1).stdout)["tables"]
    rows = {row["name"]: row["measures"] for table in tables for row in table["rows"]}
    assert len(rows) == 17 and all(("peer_ratio" in measures) == ("(" in name) for name, measures in rows.items())
