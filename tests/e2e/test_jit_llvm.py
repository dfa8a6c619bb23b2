"""sonde-epc and `sonde jit`, with stock llvm-jitlink and beside LLVM's own executor."""
import json
import os
import re
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from support import BUILD, IS_AARCH64, SLOWNESS, SONDE, TIMEOUT_S, Agent, Profile, build, run, sonde
from test_jit import MACHINE, RETURN_7

EPC = BUILD / "sonde-epc"
AS_WRITTEN = "-fPIC -fno-ipa-cp -fno-ipa-icf -fno-ipa-sra"  # keeps each function
FLAGS = f"-c {AS_WRITTEN} -DSLOWNESS={SLOWNESS}"


@pytest.fixture(scope="session")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    made = {name: build(f"jit/{name}.c", folder / f"{name}.o", FLAGS)
            for name in ("prints", "hot", "helper")}
    made["throws"] = build("jit/throws.cc", folder / "throws.o", "-c -fPIC", "g++")
    made["constructs"] = build("jit/constructs.cc", folder / "constructs.o",
                               "-c -fPIC -ffunction-sections", "g++")
    made["unused"] = folder / "unused.o"
    run("objcopy", "--redefine-sym", "main=unused", made["constructs"], made["unused"])
    made["sections"] = build("jit/hot.c", folder / "sections.o", f"{FLAGS} -ffunction-sections")
    made["catches"] = build("jit/templates.cc", folder / "catches.o", "-c -fPIC -O0 -DMAIN", "g++")
    made["element"] = build("jit/templates.cc", folder / "element.o", "-c -fPIC -O0", "g++")
    return made


# LLVM 14 cannot link for AArch64. Debian 13 lacks it, and Debian 12 has 22 only among its updates.
OTHERS = [version for version in ([22] if IS_AARCH64 else [14, 22])
          if Path(f"/usr/lib/llvm-{version}/bin/llvm-jitlink").exists()]


@pytest.fixture(params=[19, *(pytest.param(version, marks=pytest.mark.slow) for version in OTHERS)])
def llvm(request):
    return Path(f"/usr/lib/llvm-{request.param}/bin")


@pytest.fixture
def chosen(llvm, monkeypatch):
    monkeypatch.setenv("SONDE_LLVM", llvm.parent.name.removeprefix("llvm-"))


def link(llvm, executor, *argv):
    # The linker starts the executor on two pipes. Never give LLVM's own a listen= argument.
    done = run(llvm / "llvm-jitlink", f"--oop-executor={executor}", *argv, check=False,
               input="one\ntwo\n")
    # LLVM 14 complains of a large .bss, with addresses of its own.
    return done.returncode, done.stdout, re.sub(r"0x0\w{15}", "ADDRESS", done.stderr)


@pytest.mark.parametrize("name, status, words", [("prints", 42, "line 101: two"),
                                                 ("throws", 7, "unwound\ncaught thrown")])
def test_programs_behave_as_with_llvms_own_executor(llvm, objects, agent, monkeypatch,
                                                    name, status, words):
    argv = (objects[name], "--args", "first", "sec ond")
    expected = link(llvm, llvm / "llvm-jitlink-executor", *argv)
    assert expected[0] == status and words in expected[1]
    assert link(llvm, EPC, *argv) == expected
    assert "jit.CallMain" not in agent.log.read_text()
    monkeypatch.setenv("SONDE_HOST", agent.address)
    assert link(llvm, EPC, *argv) == expected
    assert agent.log.read_text().count("jit.CallMain") == 1


def test_a_missing_symbol_is_the_linkers_error(llvm, objects):
    status, _, errors = link(llvm, EPC, objects["hot"])
    assert status == 1 and re.search("Symbols not found.*helper", errors)


def test_the_bridge_says_why_it_cannot_serve(llvm, objects, start, monkeypatch):
    monkeypatch.setenv("SONDE_HOST", Agent(start).address)
    status, _, errors = link(llvm, EPC, objects["prints"])
    assert status != 0 and "--allow execute" in errors
    monkeypatch.setenv("SONDE_LLVM", "12")
    assert "takes 14, 19 or 22" in link(llvm, EPC, objects["prints"])[2]
    refusal = run(EPC, "listen=127.0.0.1:0", check=False)
    assert refusal.returncode == 2 and "Usage" in refusal.stderr


def test_the_bridge_reports_a_crash(llvm, objects):
    status, _, errors = link(llvm, EPC, objects["hot"], objects["helper"], "--args", "hot", "crash")
    assert status != 0 and "SIGSEGV" in errors and "#2" in errors


class Linker:
    """Calls sonde-epc as llvm-jitlink does, but in an order of the test's choosing."""

    def __init__(self, start):
        self.process = start(EPC, "filedescs=0,1", stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                             env=os.environ | {"SONDE_LLVM": "19"})
        self.setup = self.receive()[1]

    def receive(self):
        size, _, sequence, _ = struct.unpack("<4Q", self.process.stdout.read(32))
        return sequence, self.process.stdout.read(size - 32)

    def send(self, sequence, function, *parts):
        tag, = struct.unpack_from("<Q", self.setup.split(function.encode())[1])
        body = b"".join(struct.pack("<Q", p) if isinstance(p, int) else p for p in parts)
        self.process.stdin.write(struct.pack("<4Q", 32 + len(body), 3, sequence, tag) + body)
        self.process.stdin.flush()


@pytest.mark.parametrize("fate", ["linked", "abandoned"])
def test_main_waits_for_objects_that_are_still_being_linked(start, fate):
    linker = Linker(start)
    linker.send(1, "reserve_wrapper", 0, 8192)
    base, = struct.unpack("<xQ", linker.receive()[1])
    linker.send(2, "run_as_main_wrapper", base, 0)
    if fate == "linked":
        code = RETURN_7
        rules = "04781e01" if IS_AARCH64 else "01781001"
        frames = bytes.fromhex(f"10000000 00000000 017a5200 {rules} 1b000000 00000000")  # a CIE
        linker.send(3, "finalize_wrapper", 0, 2, b"\5", base, len(code), len(code), code,
                    b"\1", base + 4096, len(frames), len(frames), frames, 0)
        linker.send(4, "_registerEHFrameSectionWrapper", base + 4096, base + 4096 + len(frames))
        expected = [(3, b"\0"), (4, b"\0"), (2, struct.pack("<Q", 7))]
    else:
        linker.send(3, "deallocate_wrapper", 0, 1, base)
        expected = [(3, b"\0"), (2, struct.pack("<Q", 1))]
    assert [linker.receive() for _ in expected] == expected
    linker.process.communicate(timeout=TIMEOUT_S)
    assert linker.process.returncode == 0


def test_exceptions_cross_objects_that_share_templates(chosen, objects):
    done = sonde("jit", "run", objects["catches"], objects["element"], check=False)
    assert (done.returncode, done.stderr) == (4, "caught\n")


def test_an_object_needs_no_flags_and_may_come_from_a_pipe(chosen):
    build("jit/prints.c", "plain.o", "-c -fPIE")  # what gcc does by default, in most distributions
    done = run("bash", "-c", '"$0" jit run <(cat plain.o)', SONDE, check=False)
    assert (done.returncode, done.stderr) == (41, "1.913 0.000\n")


def test_run_passes_arguments_input_and_status(chosen, objects):
    done = sonde("jit", "run", objects["prints"], "--", "-x", "", input="one\n", check=False)
    assert (done.returncode, done.stderr) == (43, "2.080 0.000\n")
    assert done.stdout == (f"argument 0: {objects['prints']}\nargument 1: -x\nargument 2: \n"
                           "line 100: one\n")
    done = sonde("jit", "run", objects["throws"], check=False)
    assert (done.returncode, done.stdout) == (7, "unwound\ncaught thrown\n")


def test_run_calls_constructors_and_exit_handlers(chosen, objects):
    done = sonde("jit", "run", objects["constructs"], objects["helper"])
    assert (done.stdout, done.stderr) == ("early\nmade\nmain 6\nhandler\ndestroyed\n", "")
    done = sonde("jit", "run", objects["throws"], objects["unused"], check=False)
    assert done.returncode == 7 and "2 of the static constructors will not run" in done.stderr
    run("ar", "rcs", "main.a", objects["constructs"])
    done = sonde("jit", "run", objects["helper"], "main.a", check=False)
    assert "constructors in archives will not run" in done.stderr


def expect_hot_names(path):
    profile = Profile(path)
    for side, other in (("left", "right"), ("right", "left")):
        assert profile.count(f"^sonde-executor;_start;.*;main;{side};helper;spin;for_{side}"), \
            profile.stacks
        assert profile.count(f";{side};.*for_{other}") == 0
    assert profile.count(";dropped") == 0


@pytest.mark.parametrize("name", ["hot", "sections"])
def test_a_profile_has_the_objects_own_names(chosen, objects, name):
    done = sonde("jit", "run", "-o", "p.folded", objects[name], objects["helper"])
    assert done.stdout == "burned\n" and "wrote p.folded" in done.stderr
    expect_hot_names("p.folded")


def test_an_ordinary_user_profiles_from_any_folder(objects, ordinary, work):
    for file in (EPC, BUILD / "sonde-executor", objects["hot"]):
        shutil.copy(file, work)
    run("ar", "rcs", "helper.a", objects["helper"])
    done = run(*ordinary.sonde, "jit", "run", "--profile", "p.folded", "hot.o", "helper.a", "--",
               "exit", check=False)
    assert done.returncode == 3, done.stderr
    expect_hot_names("p.folded")


def test_a_profile_is_made_where_perf_events_are_denied(objects, forbid):
    argv = (forbid, "perf_event_open", SONDE, "jit", "run", "-q", "--profile", "p.folded",
            objects["hot"], objects["helper"])
    done = run(*argv, check=False)
    assert done.returncode == 1 and "--mode interrupt" in done.stderr and not done.stdout
    assert run(*argv, "--mode", "interrupt").stderr == ""
    Profile("p.folded").expect(r";_start;.*;main;(left|right);helper;spin", 50)


def test_a_crash_gives_its_stack_and_still_a_profile(objects, agent):
    done = run(*agent.client, "jit", "run", "--profile", "p.folded", objects["hot"],
               objects["helper"], "--", "crash", check=False)
    assert done.returncode == 128 + signal.SIGSEGV and "at address 0x10" in done.stderr
    assert re.findall(r"#\d+ +0x\w+ (.*)", done.stderr) == ["[jit]", "helper", "main"]
    expect_hot_names("p.folded")


def test_a_deadline_ends_the_run(objects):
    done = sonde("jit", "run", "--deadline", "1", objects["hot"], objects["helper"], "--", "linger",
                 check=False)
    assert done.returncode == 1 and "overran the deadline of 1 s" in done.stderr


def test_ctrl_c_keeps_the_profile(objects, start):
    process = start(SONDE, "jit", "run", "--profile", "p.folded", objects["hot"], objects["helper"],
                    "--", "linger", stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"burned\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(TIMEOUT_S) == 128 + signal.SIGINT
    Profile("p.folded").expect("main;(left|right);helper;spin")


def test_a_library_of_the_target_can_be_loaded(objects, work):
    failed = sonde("jit", "run", objects["hot"], check=False)
    assert failed.returncode == 1 and re.search("helper.*could not link", failed.stderr, re.S)
    library = build("jit/helper.c", work / "helper.so", "-shared -fPIC")
    assert sonde("jit", "run", "-l", library, objects["hot"]).stdout == "burned\n"


def test_bad_input_is_named(objects):
    Path("text.o").write_text("int main;\n")
    Path("cut.o").write_bytes(objects["prints"].read_bytes()[:200])
    other = bytearray(objects["prints"].read_bytes())
    other[18] = 62 if IS_AARCH64 else 183  # EM_X86_64, EM_AARCH64
    Path("other.o").write_bytes(other)
    run("gcc", "-c", "-xc", "-", "-o", "tls.o", input="__thread int n; int main() { return n; }")
    build("jit/prints.c", "fixed.o", "-c -fno-pic")
    build("jit/prints.c", "lto.o", "-c -fPIC -flto")
    Path("bitcode.o").write_bytes(b"BC\xc0\xde")
    run("ar", "rcsT", "thin.a", "fixed.o")
    for argv, status, words in [
        *([] if IS_AARCH64 else [(("run", "fixed.o"), 1, "compile fixed.o with -fPIC")]),
        (("run", "lto.o"), 1, "compile lto.o without -flto"),
        (("run", "bitcode.o"), 1, "LLVM bitcode"), (("run", "thin.a"), 1, "thin archive"),
        (("run", "-lm", objects["prints"]), 1, "such as libz.so.1"),
        ((), 2, "run or info"), (("walk",), 2, "'walk' is not run or info"), (("run",), 2, "at least one object"),
        (("run", "-F", "99", "a.o"), 2, "needs --profile"),
        (("run", "--profile", "p.xyz", "a.o"), 2, "p.xyz"),
        (("run", "--profile", "no/p.svg", "a.o"), 1, "no/p.svg"),
        (("run", "absent.o"), 1, "cannot read absent.o"),
        (("run", "text.o"), 1, "not an ELF object"),
        (("run", "cut.o"), 1, "cut short"), (("run", "other.o"), 1, f"compile it for {MACHINE}"),
        (("run", objects["helper"]), 1, "main"), (("run", "tls.o"), 1, "thread-local variable 'n'"),
    ]:
        done = sonde("jit", *argv, check=False)
        assert done.returncode == status and words in done.stderr, (argv, done.stderr)


def test_info_shows_the_target_and_the_limits(monkeypatch):
    monkeypatch.setenv("SONDE_JIT_MEMORY_MIB", "200")
    assert re.search(rf"(?s){MACHINE}-unknown-linux-gnu.*memory +200 MiB", sonde("jit", "info").stdout)
    info = json.loads(sonde("jit", "info", "--json").stdout)
    assert (info["memory_bytes"], info["pointer_size"], info["network"]) == (200 << 20, 8, False)
