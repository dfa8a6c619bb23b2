"""This machine's client records the guest's programs, and names them without having their files."""
import re

import pytest

from support import FIXTURES, SONDE, build, record, run
from test_unwinding import CALLS, MAIN, TRUNCATED, build_workout, in_user_code


@pytest.fixture
def remote(guest):
    """Records in the guest."""
    def record_there(*argv):
        return record("-F", 499, *argv, program=(SONDE, "-H", guest.address("--allow", "execute")))

    return record_there


def move_in(guest, program):
    """The file is gone from this machine afterwards."""
    destination = guest.copy(program)
    program.unlink()
    return destination


def cross_workout(guest, flags="", compiler="gcc"):
    if guest.cpu != "aarch64":
        flags = re.sub(r"-mbranch-protection=\S+", "", flags)
    if compiler == "clang":
        return move_in(guest, build_workout(f"{flags} --target={guest.cpu}-linux-gnu", compiler))
    return move_in(guest, build_workout(flags, guest.compiler + compiler))


@pytest.mark.parametrize("compiler, flags", [
    ("gcc", ""), ("gcc", "-mbranch-protection=pac-ret+leaf"), ("gcc", "-static"),
    ("clang", "-fuse-ld=lld -fno-omit-frame-pointer -mbranch-protection=pac-ret+b-key")])
def test_stacks_are_whole_and_named(guest, remote, compiler, flags):
    profile = remote("--no-inline", "--", cross_workout(guest, flags, compiler), "calls", 1000)
    profile.expect(TRUNCATED, 0, 3)
    assert in_user_code(profile).count(CALLS) == profile.count(";leaf$") > 0


def test_lines_and_inlined_frames_come_from_the_guests_files(guest, remote):
    program = move_in(guest, build("symbols/program.c", "app", "-g", guest.compiler + "gcc"))
    profile = remote("-o", "out.pb.gz", "--", program, 1000)
    assert profile.count(";_start;__libc_start_main;__libc_start_call_main;main;exported;hidden;inlined_outer")
    listing = run("go", "tool", "pprof", "-symbolize=none", "-raw", "out.pb.gz").stdout
    call = (FIXTURES / "symbols/program.c").read_text().splitlines().index("  hidden(end_ms);") + 1
    assert re.search(rf"exported \S*/program\.c:{call}\b", listing), listing


def test_plt_stubs_the_vdso_and_the_kernel_are_named(guest, remote):
    program = move_in(guest, build("symbols/poll_clock.c", "app", "-fno-builtin", guest.compiler + "gcc"))
    profile = remote("--no-inline", "--", program, 2000)
    assert profile.count(MAIN + r"_*clock_gettime;(.*;)?__(vdso|kernel)_clock_gettime"), profile.stacks
    assert profile.count(MAIN + r"\w+@plt(;|$)"), profile.stacks
    assert profile.count(r";handle_mm_fault_\[k\]"), profile.stacks


def test_a_thread_that_returns_from_a_signal_is_in_the_trampoline(guest, remote):
    profile = remote("--no-inline", "--", cross_workout(guest), "signal", 2000, 0)
    in_kernel = r"[^;]*_\[k\];.*_sys_rt_sigreturn"
    assert profile.count(MAIN + r"part_signal;.*;(__kernel_rt_sigreturn|__restore_rt);" + in_kernel)
    profile.expect(r"(__kernel_rt_sigreturn|__restore_rt);[^;]*[^]];" + in_kernel, 0, 0)


@pytest.mark.parametrize("flags", ["-fno-omit-frame-pointer", "-fomit-frame-pointer"])
def test_blocked_threads_have_whole_stacks(guest, remote, flags):
    program = move_in(guest, build("unwind/blocked.c", "blocked", flags, guest.compiler + "gcc"))
    pid = int(guest.run(program).stdout)
    try:
        profile = remote("--no-inline", "--mode", "wall", "--duration", 2, "-p", pid)
    finally:
        guest.run("kill", pid)
    profile.expect(MAIN + r"waits_in_a_frame;_*(libc_)?pause;\[sleeping\]$", 25, 40)
    profile.expect(r";start_thread;calls_directly;waits_in_a_leaf;syscall;\[sleeping\]$", 25, 40)
    # Only a link register would tell which function was called through a pointer. The stack goes on
    # from the nearest frame record.
    callers = "start_thread;calls_by_pointer;waits_in_a_leaf"
    if guest.cpu == "aarch64":
        callers = "thread_start;" + "start_thread;calls_by_pointer;" * ("no-omit" in flags) + r"\[unknown\]"
    profile.expect(rf";{callers};syscall;\[sleeping\]$", 25, 40)
    assert profile.stats["truncated"] == 0
