"""`sonde report` and `sonde diff`, against the real pprof and a real Go program's profiles."""

import gzip
import json
import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import SONDE, sonde

SVG = "{http://www.w3.org/2000/svg}"

FOLDED = """\
app;main;</script><b> 30
app;main;parse<a & "b">;read_[k] 50
wörker;[truncated];spin 20
"""

# Its profiles are written by Go's own runtime.
GO_PROGRAM = """
package main

import ("os"; "runtime"; "runtime/pprof"; "syscall")

var kept [][]byte
var sum uint64

func step(x uint64) uint64 { return x*x%1000003 + x/7 }

//go:noinline
func burn() {
	for usage := (syscall.Rusage{}); usage.Utime.Nano() < 300e6; syscall.Getrusage(0, &usage) {
		for i := uint64(0); i < 1e6; i++ { sum = step(sum + i) }
	}
}

//go:noinline
func hoard() { kept = append(kept, make([]byte, 8<<20)) }

func main() {
	runtime.MemProfileRate = 1
	hoard()
	runtime.GC()
	heap, _ := os.Create("heap.pprof")
	pprof.WriteHeapProfile(heap)
	cpu, _ := os.Create("cpu.pprof")
	pprof.StartCPUProfile(cpu)
	burn()
	pprof.StopCPUProfile()
}
"""


@pytest.fixture(autouse=True)
def input_file(work):
    Path("in.folded").write_text(FOLDED)


@pytest.fixture(scope="module")
def go_profiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    (folder / "main.go").write_text(GO_PROGRAM)
    subprocess.run(["go", "run", "main.go"], cwd=folder, check=True)
    return folder


def run(*arguments, status=0, **options):
    done = sonde(*arguments, check=False, encoding="utf-8", **options)
    assert done.returncode == status, done.stderr
    return done


def listing(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def pprof(*arguments):
    done = subprocess.run(["go", "tool", "pprof", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def pprof_top(path):
    """Each function's self and total samples, as pprof counts them."""
    text = pprof("-top", "-sample_index=samples", "-nodefraction=0", path)
    rows = re.findall(r"^ *(\d+) +\S+% +\S+% +(\d+) +\S+% +(.+?)(?: \(\S*inline\))?$", text, re.M)
    return {name: (int(own), int(total)) for own, total, name in rows}


def svg_frames(path):
    """Each frame's rectangle, by name."""
    groups = ElementTree.parse(path).iter(SVG + "g")
    return {g.findtext(SVG + "title").split("\n")[0]: g.find(SVG + "rect").attrib for g in groups}


def test_report_lists_the_hottest_functions():
    assert run("report", "-", "-n", "2", input=FOLDED).stdout == (
        "standard input: 100 samples\n\n"
        "  Self   Total  Function      Module\n"
        " 50.0%   50.0%  read          [kernel]\n"
        " 30.0%   30.0%  </script><b>\n"
    )


def test_report_lists_as_json():
    report = listing("report", "in.folded")
    assert (report["title"], report["total"], len(report["functions"])) == ("in.folded", 100, 6)
    assert report["functions"][3] == {
        "name": "main", "module": "", "kind": "native",
        "self": 0, "total": 80, "self_percent": 0, "total_percent": 80,
    }


@pytest.mark.parametrize("name", ["x.html", "x.pb.gz", "X.PPROF", "x.folded"])
def test_each_output_reads_back_whatever_it_is_called(name):
    assert run("report", "in.folded", "-o", name).stdout == ""
    os.rename(name, "renamed")
    assert run("report", "renamed", "-o", "-").stdout == FOLDED


@pytest.mark.parametrize("name", ["x.html", "x.folded"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(name, encoding):
    run("report", "in.folded", "-o", name)
    Path(name).write_text(Path(name).read_text(), encoding=encoding, newline="\r\n")
    assert run("report", name, "-o", "-").stdout == FOLDED


def test_pprof_reads_our_output_without_looking_for_binaries():
    run("report", "in.folded", "-o", "x.pb.gz")
    assert pprof_top("x.pb.gz") == {
        "read": (50, 50), "</script><b>": (30, 30), "spin": (20, 20),
        "main": (0, 80), 'parse<a & "b">': (0, 50), "[truncated]": (0, 20),
    }
    assert re.search(r"20\.0 \(20\.00%\): wörker", pprof("-tags", "x.pb.gz"))
    pprof("-top", "x.pb.gz", "x.pb.gz")


def test_pprof_sees_types_labels_and_mappings_and_keeps_our_notes():
    profile = {
        "title": "server", "quality": "4 samples, 0 lost", "time_name": "wall",
        "event_name": "cycles", "count_name": "samples", "count_unit": "count",
        "period_ns": 1000, "start_unix_ns": 0, "duration_ns": 0,
        "mappings": ["/absent/server", "0123abcd", 4096, 8192, 0, 0, "ext4", "", 0, 64, 0, 1],
        "functions": ["f<int>()", "f<int>()", "f.cc", "sync", "", ""],
        "locations": [0, 4100, 1, 1, 8, 1], "lines": [0, 12, 1, 0], "stacks": [-1, 0, 0, 1],
        "threads": ["server", 41, 42], "samples": [0, 1, "sleeping", 4, 4000, 77],
    }
    data = json.dumps({"version": 1, "profile": profile}).replace("<", "\\u003c")
    run("report", "-", "-o", "x.pb.gz", input=f'<html><script id="sonde-data">{data}</script>')
    raw = pprof("-raw", "x.pb.gz")
    for expected in [
        "samples/count wall/nanoseconds cycles/count[dflt]", "Period: 1000",
        "comm:[server] state:[sleeping]", "pid:[41] tid:[42]",
        "/absent/server 0123abcd [FN]", "f<int>() f.cc:12",
    ]:
        assert expected in raw
    assert re.search(r"\b4 +4000 +77:", raw)

    subprocess.run(["go", "tool", "pprof", "-proto", "-output=y.pb.gz", "x.pb.gz"], check=True)
    assert run("report", "y.pb.gz", "-o", "-").stdout == "server;f<int>();sync_[k];[sleeping] 77\n"
    report = listing("report", "y.pb.gz")
    assert (report["title"], report["quality"]) == ("server", "4 samples, 0 lost")


def test_a_recording_is_the_same_in_every_format(chain):
    run("record", "-o", "x.folded", "-o", "x.html", "-o", "x.pb.gz", "--", chain, "200")
    for name in "x.html", "x.pb.gz":
        assert run("report", name, "-o", "-").stdout == Path("x.folded").read_text()
    report = listing("report", "x.html")
    assert report["quality"] and report == listing("report", "x.pb.gz")
    inner = next(f for f in report["functions"] if f["name"] == "inner")
    assert pprof_top("x.pb.gz")["inner"] == (inner["self"], inner["total"])


def test_a_go_cpu_profile_counts_as_in_pprof(go_profiles):
    original = go_profiles / "cpu.pprof"
    expected = pprof_top(original)
    assert "main.burn" in expected
    Path("plain").write_bytes(gzip.decompress(original.read_bytes()))
    for path in original, "plain":
        functions = listing("report", path)["functions"]
        assert {f["name"]: (f["self"], f["total"]) for f in functions} == expected
    run("report", original, "-o", "x.html")
    run("report", "x.html", "-o", "x.pb.gz")
    assert pprof_top("x.pb.gz") == expected


def test_a_go_heap_profile_counts_bytes_or_the_value_asked_for(go_profiles):
    heap = go_profiles / "heap.pprof"
    report = listing("report", heap)
    assert (report["value"], report["unit"]) == ("inuse_space", "bytes")
    assert report["functions"][0]["name"] == "main.hoard"
    assert report["functions"][0]["self"] == pytest.approx(8 << 20, abs=1000)
    assert listing("report", heap, "--value", "alloc_objects")["unit"] == "count"
    assert "only alloc_objects, " in run("report", heap, "--value", "cpu", status=1).stderr
    assert "cannot compare" in run("diff", heap, "in.folded", status=1).stderr


def test_the_svg_is_to_scale_and_keeps_names_as_text():
    run("report", "in.folded", "-o", "x.svg")
    frames = svg_frames("x.svg")
    whole = float(frames["all"]["width"])
    for name, share in {"app": 0.8, "</script><b>": 0.3, 'parse<a & "b">': 0.5}.items():
        assert float(frames[name]["width"]) / whole == pytest.approx(share, abs=0.002)
    assert frames["read"]["x"] == frames['parse<a & "b">']["x"] != frames["</script><b>"]["x"]
    assert len({frames[name]["fill"] for name in ["app", "main", "read", "[truncated]"]}) == 4


def test_the_svg_says_so_when_it_leaves_out_a_rare_deep_stack():
    run("report", "-", "-o", "x.svg", input="t;f 99\nt" + ";g" * 500 + " 1\n")
    assert int(ElementTree.parse("x.svg").getroot().get("height")) < 400
    assert "may go on" in Path("x.svg").read_text()


def test_an_empty_profile_gives_valid_files():
    assert "no samples" in run("report", "/dev/null").stdout
    run("report", "/dev/null", "-o", "x.svg", "-o", "x.pb.gz", "-o", "x.folded")
    assert "no samples" in "".join(ElementTree.parse("x.svg").getroot().itertext())
    assert "samples/count" in pprof("-raw", "x.pb.gz")
    assert listing("report", "x.pb.gz")["functions"] == []
    assert Path("x.folded").read_text() == ""


def test_diff_shows_what_grew_and_what_vanished():
    Path("old").write_text("v1;main;gone 400\nv1;main;same 600\n")
    Path("new").write_text("v2;main;added 40\nv2;main;same 60\n")
    done = run("diff", "--shares", "old", "new", "-o", "d.svg", "-o", "d.folded", "-o", "d.html")
    assert re.search(r"40\.0% +0\.0% +-40\.0 .* gone", done.stdout)
    changes = {f["name"]: f["self_change"] for f in listing("diff", "--shares", "old", "new")["functions"]}
    assert changes == {"added": 40, "gone": -40}
    assert Path("d.folded").read_text().startswith("v1;main;gone 400 0\n")
    assert run("diff", "old", "new", "-o", "-").stdout == Path("d.folded").read_text()
    frames = svg_frames("d.svg")
    assert float(frames["gone"]["width"]) == float(frames["added"]["width"]) > 200
    assert len({frames[name]["fill"] for name in ["gone", "added", "same"]}) == 3
    for name in "d.folded", "d.html":
        assert "this is a comparison" in run("report", name, status=1).stderr


@pytest.mark.parametrize("arguments, status, words", [
    (["report"], 2, "name one profile"),
    (["report", "in.folded", "-o", "x.png"], 2, "ends in .html"),
    (["report", "in.folded", "-n", "many"], 2, "whole number"),
    (["report", "in.folded", "--json", "-o", "-"], 2, "share standard output"),
    (["diff", "in.folded"], 2, "name two profiles"),
    (["diff", "-", "-"], 2, "only one profile"),
    (["diff", "in.folded", "in.folded", "-o", "x.pb.gz"], 2, ".svg or .folded"),
    (["report", "absent", "-o", "x.html"], 1, "cannot read absent: No such file"),
    (["report", "."], 1, "it is a folder"),
    (["report", "in.folded", "-o", "x.svg", "-o", "no/x.html"], 1, "create the folder"),
])
def test_mistakes_get_a_sentence_and_write_nothing(arguments, status, words):
    assert words in run(*arguments, status=status).stderr
    assert os.listdir() == ["in.folded"]


@pytest.mark.slow
def test_a_decompression_bomb_is_refused():
    Path("bomb").write_bytes(gzip.compress((b"#" * 1023 + b"\n") * (16 << 10)) * 1000)
    assert "more than 512 MiB" in run("report", "bomb", status=1).stderr


def test_a_kill_leaves_the_old_file_and_no_litter():
    Path("x.html").write_text("old")
    os.mkfifo("input")
    with subprocess.Popen([SONDE, "report", "input", "-o", "x.html", "-o", "y.svg"]) as process:
        with open("input", "w"):  # sonde opens its outputs before its input
            process.kill()
    assert sorted(os.listdir()) == ["in.folded", "input", "x.html"]
    assert Path("x.html").read_text() == "old"


def with_own_mounts(script):
    command = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount", "sh", "-c", script, SONDE]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_a_full_disk_leaves_the_old_file_and_spares_the_other_outputs():
    done = with_own_mounts("""
        mkdir small && mount -t tmpfs -o size=16k none small && echo old > small/x.html
        "$0" report in.folded -o small/x.html -o x.folded
        echo $?; ls -A small; cat small/x.html""")
    assert done.stdout == "1\nx.html\nold\n"
    assert "free some space" in done.stderr
    assert Path("x.folded").read_text() == FOLDED


def test_a_file_that_is_a_mount_point_is_written_in_place():
    Path("host").write_text("old " * 100)
    done = with_own_mounts(
        'touch x.folded && mount --bind host x.folded && "$0" report in.folded -o x.folded')
    assert Path("host").read_text() == FOLDED, done.stderr


def test_dev_stdout_appends_to_a_redirected_file():
    Path("log").write_text("before\n")
    with open("log", "a") as log:
        subprocess.run([SONDE, "report", "in.folded", "-o", "/dev/stdout"], stdout=log, check=True)
    assert Path("log").read_text() == "before\n" + FOLDED
