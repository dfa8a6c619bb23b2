"""Each source of names, through `sonde record`."""

import os
import re
from pathlib import Path

import pytest
from support import build, FIXTURES, SLOWNESS, SONDE, Profile, record, run, sonde, wait_for_cpu, wait_until
from test_unwinding import in_user_code

APP_MS = 300 * SLOWNESS
BUILD = "gcc -O2 -o app $F/program.c"
PLAIN = r";main;exported;hidden(;|$)"
INLINED = r";main;exported;hidden;inlined_outer(;|$)"

HOT_SAMPLES = 100 // SLOWNESS


def shell(script):
    names = {"F": str(FIXTURES / "symbols"), "SONDE": str(SONDE)}
    return run("sh", "-ec", script, env=os.environ | names).stdout


def record_app(*options, amount=APP_MS):
    return in_user_code(record("-F", 999 // SLOWNESS, *options, "--", "./app", amount))


@pytest.mark.parametrize(
    "build, pattern",
    [
        pytest.param(BUILD, ";_start;.*" + PLAIN, id="symtab"),
        pytest.param(f"{BUILD} -g", INLINED, id="dwarf-gcc"),
        pytest.param("clang -O2 -g -o app $F/program.c", INLINED, id="dwarf-clang"),
        pytest.param(f"{BUILD} -rdynamic; mv app full; $F/add_mini_debug_info.sh full app", PLAIN,
                     id="mini-debug-info"),
        pytest.param(f"{BUILD} -g -Wl,--build-id=none; objcopy --only-keep-debug app app.dbg;"
                     "objcopy --strip-all --add-gnu-debuglink=app.dbg app", INLINED,
                     id="debug-link"),
        pytest.param("g++ -O2 -g -o app $F/program.cc",
                     r";main;shop::Cart<int>::fill;shop::Cart<int>::add", id="c++"),
        pytest.param("rustc -O -o app $F/program.rs", r";program::shop::fill", id="rust"),
        pytest.param("go build -ldflags='-s -w' -o app $F/program.go", r";main\.cold",
                     id="stripped-go"),
    ],
)
def test_names_come_from(build, pattern):
    shell(build)
    counts_rounds = build.startswith(("rustc", "go "))
    record_app(amount=300 if counts_rounds else APP_MS).expect(pattern, low=60)


def test_no_inline_keeps_the_real_function():
    shell(f"{BUILD} -g")
    profile = record_app("--no-inline")
    profile.expect(PLAIN, low=80)
    assert profile.count("inlined") == 0


def test_pprof_has_source_lines():
    shell(f"{BUILD} -g")
    record_app("-o", "out.pb.gz")
    listing = run("go", "tool", "pprof", "-symbolize=none", "-raw", "out.pb.gz").stdout
    lines = (FIXTURES / "symbols/program.c").read_text().splitlines()
    call = lines.index("  hidden(end_ms);") + 1
    assert re.search(rf"exported \S*/program\.c:{call}\b", listing), listing


def test_stripped_code_is_named_by_its_start():
    symbols = shell(f"{BUILD} -rdynamic; nm app; strip app")
    start = int(re.search(r"(\w+) t hidden", symbols)[1], 16)
    record_app().expect(rf";main;exported;app\+{start:#x}(;|$)", low=80)


def test_the_closing_table_leaves_out_callers_without_a_name(start):
    target = start("sleep", 1000)
    wait_until(lambda: "sleep" in Path(f"/proc/{target.pid}/wchan").read_text())
    said = sonde("record", "--mode", "wall", "--duration", 0.1, "-p", target.pid).stderr
    assert "nanosleep" in said and "sleep+0x" not in said
    assert "sleep+0x" in sonde("report", "sonde.html", "-o", "-").stdout


def test_debug_folder_by_build_id():
    build_id = re.search(r"Build ID: (\w+)", shell(f"{BUILD} -g; readelf -n app"))[1]
    shell(f"install -D app debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug; strip app")
    record_app("--debug-dir", "debug").expect(INLINED, low=60)
    assert " hidden " in sonde("top", "--debug-dir", "debug", "--sort", "total", "--", "./app", 200).stdout


def test_the_debugger_takes_a_debug_folder_too(start):
    build_id = re.search(r"Build ID: (\w+)", shell(f"{BUILD} -g; readelf -n app"))[1]
    shell(f"install -D app debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug; strip app")
    target = start("./app", 10**6)
    wait_for_cpu(target.pid, 0.05 * SLOWNESS)
    assert " hidden" not in sonde("stacks", "-p", target.pid).stdout
    named = ("--debug-dir", "debug", "-p", target.pid)
    assert " hidden at " in sonde("stacks", *named).stdout
    assert re.search(r" hidden(?! at )", sonde("stacks", "--no-inline", *named).stdout)
    assert " hidden at " in sonde("debug", "--batch", "-ex", "bt", *named).stdout


def test_libc_is_named_from_its_debug_package():
    shell(BUILD)
    record_app().expect(";_start;__libc_start_main;__libc_start_call_main;main;", low=80)


def test_plt_stubs_and_the_vdso():
    shell("gcc -O2 -fno-builtin -o app $F/poll_clock.c")
    profile = record("-F", 1999 // SLOWNESS, "--", "./app", 500 * SLOWNESS)
    profile.expect(r";main;clock_gettime;(.*;)?__(vdso|kernel)_clock_gettime", low=10)
    faults = record("-e", "page-faults", "-c", 1, "--", "./app", 20 * SLOWNESS)
    assert faults.count(r";main;clock@plt$"), faults.stacks


def test_debuginfod():
    shell(f"{BUILD} -g; mkdir served; objcopy --only-keep-debug app served/app.debug; strip app")
    # The server listens on every address, so it gets a network of its own. It ends with the
    # pid namespace.
    Path("session.sh").write_text(f"""
        PATH=$PATH:/usr/sbin ip link set lo up
        debuginfod -p 8002 -d index.sqlite -F served >&2 &
        export DEBUGINFOD_URLS=http://127.0.0.1:8002 no_proxy=127.0.0.1
        until DEBUGINFOD_CACHE_PATH=$PWD/probe debuginfod-find debuginfo ./app; do
          kill -0 $!; rm -rf probe; sleep 0.05
        done
        DEBUGINFOD_CACHE_PATH=$PWD/cache $SONDE record -e cpu-clock:u -o out.folded -- ./app {APP_MS}
    """)
    user = "--map-current-user --keep-caps" if os.geteuid() else ""
    shell(f"exec unshare {user} --net --pid --kill-child --mount-proc sh -e session.sh")
    Profile("out.folded").expect(INLINED, low=60)


def record_jit(*command):
    build("runtimes/perf_map.c", "jit")
    return record("-F", 999 // SLOWNESS, "--no-inline", "--", *command)


def test_perf_map():
    try:
        profile = record_jit("sh", "-c", "echo $$ >pid; exec ./jit 300")
    finally:
        shell("rm -f /tmp/perf-$(cat pid).map")
    assert profile.count(r"crunch hot\.script") > HOT_SAMPLES


def test_perf_map_in_a_container():
    """The map is /tmp/perf-1.map, in a /tmp that only the target sees."""
    inside = 'mount -t tmpfs none /tmp; exec ./jit 300'
    container = ["unshare", "-r", "--pid", "--fork", "--mount"]
    assert record_jit(*container, "sh", "-ec", inside).count(r"crunch hot\.script") > HOT_SAMPLES
