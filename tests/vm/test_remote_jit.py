"""This machine's `sonde jit` and llvm-jitlink, with code compiled here for the guest's agent."""
import json
import re
import signal
from pathlib import Path

import pytest

from support import BUILD, build, run, sonde
from test_jit_llvm import AS_WRITTEN, EPC, expect_hot_names

LINKER = "/usr/lib/llvm-{}/bin/llvm-jitlink"


@pytest.fixture(autouse=True)
def remote(guest, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(BUILD / "test-cache"))
    monkeypatch.setenv("SONDE_HOST", guest.address())
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


@pytest.fixture
def cross(guest):
    """Compiles a fixture for the guest. Flags that start with -m are for AArch64 alone."""
    def compile(source, flags="-fPIC", compiler="gcc"):
        if guest.cpu != "aarch64":
            flags = re.sub(r"(^| )-m\S+", "", flags)
        if compiler == "clang":
            flags += f" --target={guest.cpu}-linux-gnu"
        else:
            compiler = guest.compiler + compiler
        return build(f"jit/{source}", f"{source}.o", f"-c {flags}", compiler)

    return compile


def link(version, *argv):
    return run(LINKER.format(version), f"--oop-executor={EPC}", *argv, check=False, input="one\n")


def test_info_is_the_agents(guest):
    info = json.loads(sonde("jit", "info", "--json").stdout)
    assert info["triple"] == f"{guest.cpu}-unknown-linux-gnu"
    assert info["page_size"] == int(guest.run("getconf", "PAGESIZE").stdout)


def test_the_lazy_example_writes_the_agents_code():
    assert run(BUILD / "jit-lazy-example").stdout == "compiling answer\n" + "answer() = 42\n" * 2


@pytest.mark.parametrize("compiler, flags", [("gcc", ""), ("gcc", "-fPIC"), ("gcc", "-fpic -O0"),
                                             ("gcc", "-fPIC -mcmodel=tiny"),
                                             ("clang", "-fPIC"), ("clang", "")])
def test_run_relays_arguments_input_and_status(cross, compiler, flags):
    done = sonde("jit", "run", cross("prints.c", flags, compiler), "--", "x", input="one\n",
                 check=False)
    assert (done.returncode, done.stderr) == (42, "2.000 0.000\n")
    assert done.stdout.endswith("argument 1: x\nline 100: one\n")


@pytest.mark.parametrize("flags", ["", "-fPIC -mbranch-protection=standard"])
def test_exceptions_pass_through_the_code(cross, flags):
    done = sonde("jit", "run", cross("throws.cc", flags, "g++"), check=False)
    assert (done.returncode, done.stdout) == (7, "unwound\ncaught thrown\n"), done.stderr


def test_constructors_and_exit_handlers_run(cross):
    done = sonde("jit", "run", cross("constructs.cc", "", "g++"), cross("helper.c"))
    assert (done.stdout, done.stderr) == ("early\nmade\nmain 6\nhandler\ndestroyed\n", "")


def test_an_archive_that_needs_a_small_got_gets_advice(guest, cross):
    run("ar", "rcs", "main.a", cross("prints.c", "-fpic"))
    done = sonde("jit", "run", cross("helper.c"), "main.a", check=False)
    if guest.cpu == "x86_64":
        assert done.returncode == 41
    else:
        assert done.returncode == 1 and "compile main.a with -fPIC" in done.stderr


def test_atomic_operations_link(cross):
    assert sonde("jit", "run", cross("counts.c")).stdout == "8000 7\n"


@pytest.mark.parametrize("flags", ["", "-ffunction-sections -mbranch-protection=standard"])
def test_a_profile_has_the_objects_own_names(cross, flags):
    sonde("jit", "run", "--profile", "p.folded", cross("hot.c", f"{AS_WRITTEN} -DSLOWNESS=5 {flags}"),
          cross("helper.c", flags))
    expect_hot_names("p.folded")


def test_a_crash_gives_its_stack(cross):
    done = sonde("jit", "run", cross("hot.c", AS_WRITTEN),
                 cross("helper.c", "-mbranch-protection=standard"), "--", "crash", check=False)
    assert done.returncode == 128 + signal.SIGSEGV and "at address 0x10" in done.stderr
    assert re.findall(r"#\d+ +0x\w+ (.*)", done.stderr) == ["[jit]", "helper", "main"]


def test_llvm_jitlink_runs_code_through_the_bridge(cross):
    done = link(19, cross("prints.c"), "--args", "first", "sec ond")
    assert (done.returncode, done.stdout) == (
        42, "argument 0: first\nargument 1: sec ond\nline 100: one\n"), done.stderr
    done = link(19, cross("throws.cc", compiler="g++"))
    assert (done.returncode, done.stdout) == (7, "unwound\ncaught thrown\n"), done.stderr


def test_llvm_14_links_only_for_x86_64(guest, cross):
    if not Path(LINKER.format(14)).exists():
        pytest.skip("this release has no LLVM 14")
    done = link(14, cross("prints.c"))
    if guest.cpu == "x86_64":
        assert done.returncode == 40
    else:
        assert done.returncode != 0 and "for which LLVM 14 cannot link" in done.stderr


def test_an_object_for_another_cpu_is_refused_and_never_run(guest):
    other = "x86_64" if guest.cpu == "aarch64" else "aarch64"
    wrong = build("jit/prints.c", "wrong.o", "-c -fPIC", f"{other}-linux-gnu-gcc")
    for done in (sonde("jit", "run", wrong, check=False), link(19, wrong)):
        assert (done.returncode, done.stdout) == (1, "") and "SIG" not in done.stderr
        assert f"compile it for {guest.cpu}-unknown-linux-gnu" in done.stderr
