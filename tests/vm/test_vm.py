"""What needs a machine of its own: system-wide capture, CPU hotplug, and the oldest kernel.

One virtual machine runs the script `init`, and the tests look at what it recorded.
"""
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, SONDE, SONDED, Profile, build, run

CHAIN = "^chain;_start;.*;main;outer;inner"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vm")
    root = folder / "root"
    for name in ("bin", "dev", "etc", "proc", "root", "sys"):
        (root / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("init"), root)
    build("programs/chain.c", root / "bin/chain")
    for program in (SONDE, SONDED, shutil.which("busybox")):
        shutil.copy(program, root / "bin")
    for library in set(re.findall(r"\s(/\S+) \(", run("ldd", SONDE, SONDED).stdout)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    run("sh", "-c", "chmod -R a+rX . && find . | cpio -o -H newc -R 0:0 >../initrd", cwd=root)
    console = run("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-smp", 2, "-m", 512,
                  "-kernel", ROOT / "build/vm/vmlinuz", "-initrd", "initrd", "-append", "console=ttyS0 quiet panic=-1",
                  "-serial", "stdio", "-serial", "file:out.tar.gz", cwd=folder, errors="replace").stdout
    assert (folder / "out.tar.gz").stat().st_size, console
    run("tar", "-xf", "out.tar.gz", cwd=folder)
    return folder


def profile(out, name):
    log = (out / f"{name}.log").read_text()
    assert (out / f"{name}.json").exists(), log
    return Profile(out / f"{name}.folded", out / f"{name}.json", log)


def assert_chain_is_whole(found):
    assert found.count(CHAIN) >= max(20, 0.6 * found.count("^chain;")), found.stacks.most_common(5)


def test_the_whole_machine_has_old_and_new_processes_and_kernel_frames(out):
    found = profile(out, "system")
    assert_chain_is_whole(found)
    assert found.count(r"^chain;\[truncated\]") <= 0.05 * found.count("^chain;")
    assert found.count(r";do_syscall_64_\[k\]")


def test_one_cpu_has_only_what_ran_there_and_its_idle_time(out):
    found = profile(out, "one_cpu")
    assert_chain_is_whole(found)
    assert found.count("^other;.*;inner") == 0
    assert found.count(r"^swapper;[^[].*;do_idle_\[k\]")


@pytest.mark.parametrize("name", ["offline_system", "offline_command", "comes_online", "goes_offline"])
def test_cpus_that_are_offline_or_change(out, name):
    assert_chain_is_whole(profile(out, name))


def test_choosing_an_offline_cpu_is_refused(out):
    assert "CPU 1 is offline" in (out / "offline_chosen.log").read_text()


def test_the_agent_has_one_task_on_the_oldest_kernel(out):
    assert_chain_is_whole(profile(out, "attached"))
    assert_chain_is_whole(profile(out, "piped"))
    assert {len(line.split()) for line in (out / "agent.tasks").read_text().splitlines()} == {1}


def test_an_ordinary_user_is_told_how_to_allow_perf_events_and_then_gets_stacks(out):
    assert "sysctl kernel.perf_event_paranoid=2" in (out / "denied.log").read_text()
    assert_chain_is_whole(profile(out, "ordinary"))


def test_an_ordinary_user_who_is_denied_perf_events_gets_the_interrupter(out):
    found = profile(out, "fallback")
    assert found.stats["mode"] == "interrupt"
    assert_chain_is_whole(found)


def test_the_whole_machine_by_wall_clock_shows_waits(out):
    assert profile(out, "wall").count(r"^sleep;.*;\[sleeping\]$") >= 100


def test_a_recorder_of_the_whole_machine_takes_in_a_cpu_that_comes_online(out):
    found = profile(out, "recorder")
    assert_chain_is_whole(found)
    assert found.count(r"^swapper;.*;do_idle_\[k\]")
