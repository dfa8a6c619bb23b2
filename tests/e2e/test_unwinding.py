"""Every layout of a program and every source of unwind rules gives whole, true stacks."""
import os
import struct
from collections import Counter
from pathlib import Path

import pytest

from support import BUILD, FIXTURES, IS_AARCH64, SLOWNESS, build, record, run

SOURCES = FIXTURES / "unwind"
LOADER = "/lib/ld-linux-aarch64.so.1" if IS_AARCH64 else "/lib64/ld-linux-x86-64.so.2"
TRUNCATED = r"\[truncated\]"
MAIN = r"^[^;]*;_start;(.*;)?main;"
CALLS = MAIN + r"part_calls;chooses;(chooses;|busy;|(realigns;)?grows;busy;)?leaf$"
PART_MS = 200 * SLOWNESS
NO_EH_FRAME = "-fno-asynchronous-unwind-tables -fno-unwind-tables"


def build_workout(flags="", compiler="gcc", output="workout"):
    return build("unwind/workout.c", output, f"{SOURCES / 'rules.S'} {flags}", compiler)


def in_user_code(profile):
    """Leaves out the samples in the kernel and in the loading of the program, whose share depends on the machine."""
    profile.stacks = Counter({stack: count for stack, count in profile.stacks.items()
                              if not stack.endswith("_[k]") and ";_dl_start;" not in stack})
    profile.total = profile.stacks.total()
    return profile


def record_command(*command):
    return record("-F", 1999 // SLOWNESS, "--no-inline", "--", *command)


def record_whole(*command):
    profile = record_command(*command)
    # A page fault can find the stack unreadable, and an emulator makes faults long.
    profile.expect(TRUNCATED, 0, 3 if SLOWNESS == 1 else 10)
    in_user_code(profile).expect(TRUNCATED, 0, 3)
    return profile


def record_part(program, part):
    return record_whole(program, part, PART_MS)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unwinding")
    return {
        "glibc": build_workout(output=folder / "glibc"),
        "musl": build_workout(compiler="musl-gcc", output=folder / "musl"),
        "musl-static": build_workout("-static", "musl-gcc", folder / "musl-static"),
    }


LAYOUTS = {
    "gnu-ld": "-pie",
    "gnu-ld-fixed-address": "-no-pie",
    "gnu-ld-code-with-data": "-Wl,-z,noseparate-code",
    "gold": "-fuse-ld=gold",
    "lld": "-fuse-ld=lld",
    "lld-fixed-address": "-fuse-ld=lld -no-pie",
    "lld-huge-pages": "-fuse-ld=lld -Wl,-z,max-page-size=0x200000",
    "static": "-static",
    "static-pie": "-static-pie",
    "several-code-segments": "-no-pie -Wl,--section-start=.text=0x900000",
    "no-index": "-Wl,--no-eh-frame-hdr",
    "absolute-pointers": "-fno-pic -no-pie -fno-dwarf2-cfi-asm",
    "64-bit-pointers": "-mcmodel=large -fno-dwarf2-cfi-asm" + " -fno-pic -no-pie" * IS_AARCH64,
    "frame-pointers": "-fno-omit-frame-pointer",
    "frame-pointers-alone": f"{NO_EH_FRAME} -fno-omit-frame-pointer",
    "no-rules-at-all": NO_EH_FRAME,
    "debug-frame-1": f"{NO_EH_FRAME} -g",
    "debug-frame-3": f"{NO_EH_FRAME} -g -Wa,--gdwarf-cie-version=3",
    "debug-frame-4": f"{NO_EH_FRAME} -g -Wa,--gdwarf-cie-version=4",
    "debug-frame-64-bit": f"{NO_EH_FRAME} -g -gdwarf64 -fno-dwarf2-cfi-asm",
    "debug-frame-compressed": f"{NO_EH_FRAME} -g -gz=zlib",
    "debug-frame-zstd": f"{NO_EH_FRAME} -g -Wl,--compress-debug-sections=zstd",
    "debug-frame-compressed-gnu": f"{NO_EH_FRAME} -g -gz=zlib-gnu",
}
if IS_AARCH64:
    LAYOUTS["signed-returns"] = "-mbranch-protection=standard"
    LAYOUTS["signed-returns-without-rules"] = f"{NO_EH_FRAME} -mbranch-protection=pac-ret+leaf"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout):
    record_part(build_workout(LAYOUTS[layout]), "calls").expect(CALLS)


def test_debug_frame_in_a_separate_file():
    program = build_workout(f"{NO_EH_FRAME} -g")
    run("objcopy", "--only-keep-debug", "--compress-debug-sections", program, "workout.debug")
    run("objcopy", "--strip-debug", "--add-gnu-debuglink=workout.debug", program)
    record_part(program, "calls").expect(CALLS)


def test_no_section_headers():
    program = build_workout()
    image = bytearray(program.read_bytes())
    struct.pack_into("<Q", image, 0x28, 0)
    struct.pack_into("<HH", image, 0x3C, 0, 0)
    program.write_bytes(image)
    record_part(program, "plain").expect(r";__libc_start_main[^;]*(;[^;]+){6}$")


def test_started_through_the_loader(programs):
    record_whole(LOADER, programs["glibc"], "calls", PART_MS).expect(CALLS)


def test_a_constructor_runs_below_the_loader_and_a_destructor_below_crt_code():
    library = build("unwind/library.c", "libslow.so", "-shared -fPIC")
    profile = record_whole(build_workout(f"-Wl,--no-as-needed {library}"), "plain", 0)
    profile.expect(r";on_load;spin$", 15, 85)
    profile.expect(r";_start;.*;__do_global_dtors_aux;.*on_unload;spin$", 15, 85)


PARTS = {
    "calls": CALLS,
    "libc": MAIN + r"part_libc;.*;compare;leaf$",
    "clock": MAIN + r"part_clock",
    "signal": MAIN + r"part_signal;.*;on_signal;busy;leaf$",
    "fault": MAIN + r"part_fault;faults_at_once;[^;]+;on_fault;busy;leaf$",
    "longjmp": MAIN + r"part_longjmp;ends_with_call;jumps_back;busy;leaf$",
    "thread": r"^[^;]*(;[^;]+){2};in_thread;busy;leaf$",
    "clone": r"^[^;]*;[^;]+;in_clone;busy;leaf$",
    "vfork": MAIN + r"part_vfork;busy;leaf$",
}


# Starting a task takes a share of its own, which grows on a busy machine.
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("library", ["glibc", "musl", "musl-static"])
def test_part(programs, library, part):
    pattern = PARTS[part]
    if IS_AARCH64 and library != "glibc":  # its entry point leaves no frame, only a return address of zero
        pattern = pattern.replace(MAIN, r"^[^;]*;[^;[]+;main;")
    record_part(programs[library], part).expect(pattern, 70)


def test_a_coroutine_has_a_root(programs):
    record_part(programs["glibc"], "context").expect(r"^[^;]*;[^;]+;in_context;busy;leaf$")


def test_rules_in_other_registers_and_in_expressions(programs):
    profile = record_part(programs["glibc"], "rules")
    for caller in ("cfa_in_low_register", "cfa_in_high_register", "cfa_by_expression",
                   "return_in_register", "remembers_state"):
        profile.expect(MAIN + f"part_rules;{caller};busy;leaf$", 3, 60)


def test_assembly_without_rules(programs):
    record_part(programs["glibc"], "bare").expect(MAIN + r"part_bare;bare_\w+;busy;leaf$")


def test_jit_code_with_and_without_frames(programs):
    profile = record_part(programs["glibc"], "jit")
    profile.expect(MAIN + r"part_jit;[^;]+;[^;]+;busy;leaf$", 10, 90)
    profile.expect(MAIN + r"part_jit;[^;]+$", 10, 90)


@pytest.mark.parametrize("flags", ["", "-fuse-ld=lld", "-static", "-static -fuse-ld=lld"])
def test_plt_stubs(flags):
    record_part(build_workout(flags), "plt").expect(MAIN + "part_plt")


@pytest.mark.parametrize("flags", [[], ["-ldflags=-s -w"], pytest.param(["-buildmode=pie"], marks=pytest.mark.slow)],
                         ids=["plain", "stripped", "pie"])
def test_go_keeps_the_caller_of_a_leaf_without_a_frame(flags):
    run("go", "build", *flags, "-o", "workout", SOURCES / "workout.go",
        env={**os.environ, "GOCACHE": str(BUILD / "test-cache/go")})
    profile = in_user_code(record_command(Path("workout").resolve()))
    profile.expect(r"^[^;]*;runtime.goexit[^;]*;.*;main.work;main.middle;main.leaf$", 85)


def test_rust():
    run("rustc", "-O", "-o", "workout", SOURCES / "workout.rs")
    profile = record_whole(Path("workout").resolve())
    profile.expect(MAIN + r".*;work;leaf", 20, 80)
    profile.expect(r";work;leaf")


def test_node_through_jit_code_and_builtins():
    script = """
        const fibonacci = n => n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
        for (const end = process.cpuUsage().user + 700000 * process.argv[1]; process.cpuUsage().user < end;)
          Array.from({length: 3000}, (_, i) => ({i, text: `${i}`.replace(/1+/, fibonacci(9))}))
            .sort((a, b) => a.text < b.text ? -1 : 1);
    """
    # Debian's node has no names for its builtins.
    entry = r"(Builtins_JSEntry|v8::internal::Execution::Call(;libnode[^;]+){2})"
    record_whole("node", "-e", script, SLOWNESS).expect(rf"^[^;]*;_start;.*;{entry};", 40)


def test_malformed_rules_cost_only_their_own_module():
    program = build_workout()
    run("objcopy", "--dump-section", ".eh_frame=rules", program, "unused")
    rules = Path("rules").read_bytes()
    program.write_bytes(program.read_bytes().replace(rules, b"\xee" * len(rules)))
    good = build_workout(output="good")
    profile = in_user_code(record_command("sh", "-c", f"{program} calls {PART_MS}; {good} calls {PART_MS}"))
    profile.expect(TRUNCATED + r".*leaf$", 25, 75)
    profile.expect(CALLS, 25, 75)


@pytest.mark.parametrize("part", ["clone", "thread", "vfork"])
def test_tasks_are_whole_while_they_start_and_exit(programs, part):
    profile = record("-F", 9999 // SLOWNESS, "--no-inline", "--", programs["glibc"], part, 300 * SLOWNESS, 30000)
    profile.expect(TRUNCATED + r";_*(clone3?|thread_start|vfork)(;|$)", 0, 0.5)
