"""A frame gets the names of the very file and content that its process mapped, or none."""
import os
import re
import shutil
import signal
import subprocess
import zipfile

import pytest

from support import LENIENCE, SONDE, Profile, Recording, build, needs_root, record, record_running, run, wait_for_cpu

WHOLE = ";_start;.*;main;outer;inner"


def in_library(name):
    return f";_start;.*;main;library_entry;{name}"


def library(name, flags="", output=None):
    return build("identity/library.c", output or f"{name}.so", f"-shared -fPIC -DNAME={name} {flags}")


@pytest.fixture(scope="session")
def caller(programs):
    return build("identity/caller.c", programs / "caller", "-ldl")


class Caller:
    def __init__(self, start, *argv):
        self.process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == "ready\n"

    def run(self, ms):
        self.process.stdin.write(f"{ms}\n")
        assert self.process.stdout.readline() == "ready\n"


def record_twins(caller, mount, first, second):
    """After the commands `mount`, the two libraries have one inode number in their mappings."""
    script = f"""{mount} && [ $(stat -c %i {first}) = $(stat -c %i {second}) ] &&
        {SONDE} record -o out.folded --stats out.json -- sh -c \
            'for library in {first} {second} {first}; do echo 100 | {caller} $library; done'"""
    run("unshare", "-m", "sh", "-c", script)
    profile = Profile("out.folded", "out.json")
    profile.expect(in_library("alpha"), 55, 72)
    profile.expect(in_library("gamma"), 25, 39)


@needs_root
def test_files_in_two_layers_of_an_overlay_with_one_inode_number(caller):
    library("alpha"), library("gamma")
    record_twins(caller, """mkdir a b both && mount -t tmpfs none a && mount -t tmpfs none b &&
        cp alpha.so a && cp gamma.so b && mount -t overlay none -o lowerdir=a:b,xino=off both""",
                 "both/alpha.so", "both/gamma.so")


@needs_root
def test_a_program_in_an_overlay_on_disk_and_out_of_the_page_cache(chain):
    script = f"""mkdir a b both && cp {chain} a && sync a/chain && dd if=a/chain iflag=nocache count=0 &&
        mount -t overlay none -o lowerdir=a:b both && exec "$@" """
    record("--", "both/chain", 200, program=("unshare", "-m", "sh", "-c", script, "sh", SONDE)).expect(WHOLE)


CHANGES = {
    "touch": os.utime,
    "chmod": lambda path: os.chmod(path, 0o700),
    "link": lambda path: os.link(path, "other"),
    "rename": lambda path: os.rename(path, "other"),
}


@pytest.mark.parametrize("flags", ["", "-Wl,--build-id=none"])
def test_what_leaves_the_content_alone_keeps_stacks_and_names(start, caller, flags):
    """The changes come after the file is opened: before its first sample, and after it."""
    shutil.copy(caller, "caller")
    running = Caller(start, "./caller", library("alpha", flags))
    recording = Recording(start, "-p", running.pid)
    for name in ("touch", "chmod", "link", "touch", "rename"):
        CHANGES[name]("alpha.so" if name != "link" else "caller")
        os.utime("caller")
        running.run(40)
    profile = recording.stop()
    profile.expect(in_library("alpha"))
    assert "changed" not in profile.stderr and "rewritten" not in profile.stderr


def test_a_touch_before_the_agent_has_seen_the_mapping(start, agent, caller):
    shutil.copy(caller, "caller")
    library("alpha")
    shell = start("sh", "-c", "read go; exec ./caller ./alpha.so", stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                  text=True, bufsize=1)
    recording = Recording(start, "-p", shell.pid, program=agent.client)
    agent.process.send_signal(signal.SIGSTOP)
    shell.stdin.write("go\n")
    assert shell.stdout.readline() == "ready\n"
    run("sh", "-c", "sleep 0.02; touch caller alpha.so")
    agent.process.send_signal(signal.SIGCONT)
    shell.stdin.write("200\n")
    assert shell.stdout.readline() == "ready\n"
    recording.stop().expect(in_library("alpha"), 85)


@pytest.mark.parametrize("rewrite", ["cp gamma.so used.so", "cp -p gamma.so used.so",
                                     "dd if=gamma.so of=used.so conv=notrunc"])
@pytest.mark.parametrize("agent_lags", [False, True])
def test_a_rewrite_of_the_same_size_never_lends_its_names(start, agent, caller, rewrite, agent_lags):
    flags = "-Wl,--build-id=none"
    shutil.copy(caller, "first"), shutil.copy(caller, "second")
    assert library("gamma", flags).stat().st_size == library("alpha", flags, "used.so").stat().st_size
    shell = start("sh", "-c", f"""read go; echo 40 | ./first ./used.so; sleep 0.02; {rewrite}; sleep 0.02
        exec ./second ./used.so""", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    recording = Recording(start, "-p", shell.pid, "-F", 299, program=agent.client)
    if agent_lags:
        agent.process.send_signal(signal.SIGSTOP)
    shell.stdin.write("go\n")
    assert [shell.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
    agent.process.send_signal(signal.SIGCONT)
    shell.stdin.write("100\n")
    assert shell.stdout.readline() == "ready\n"
    profile = recording.stop()
    assert profile.count("^first;.*(alpha|used.so)") and not profile.count("^first;.*gamma")
    assert profile.count("^second" + in_library("gamma")) and not profile.count("^second;.*alpha")


@needs_root
@pytest.mark.parametrize("seconds", [86400, -30])
@pytest.mark.parametrize("mode", ["cpu", "wall"])
def test_a_time_namespace_changes_nothing(caller, seconds, mode):
    library("alpha")
    shifted = ("unshare", "--time", f"--monotonic={seconds}", f"--boottime={seconds}", SONDE)
    profile = record("--mode", mode, "--", caller, "./alpha.so", input="200", program=shifted)
    # A busy machine preempts it where it asks for its CPU time.
    running = profile.total - profile.count(r"\[runnable\]$")
    assert profile.count("main;library_entry;alpha$") >= 0.5 * LENIENCE * running > 0, profile.stacks
    assert profile.total <= 1.1 * profile.stats["duration_ns"] / 1e6


@pytest.fixture(scope="session")
def moved_code(programs):
    return build("identity/moved_code.c", programs / "moved_code", "-ldl")


def test_code_that_is_copied_over_itself_keeps_its_file(start, moved_code):
    library("alpha", output="library.so")
    running = start(moved_code, 100000, "copy")
    wait_for_cpu(running.pid, 0.05)
    record_running(start, running.pid, seconds=0.2).expect(in_library("alpha"))
    running.kill()
    record("--", moved_code, 400, "copy").expect(in_library("alpha"))


def test_other_code_in_a_librarys_place_does_not_get_its_names(moved_code):
    library("alpha", output="library.so")
    profile = record("--", moved_code, 300, "other")
    assert profile.total > 20 and not profile.count("library_entry|alpha")


def test_libraries_inside_an_archive(start, caller):
    """Stored and aligned, as in an APK."""
    places = {}
    with zipfile.ZipFile("bundle.apk", "w") as archive:
        for name in ("alpha", "gamma"):
            path = library(name, "-nostdlib -Wl,-z,noseparate-code")
            member = zipfile.ZipInfo(path.name)
            start_of_data = archive.fp.tell() + zipfile.sizeFileHeader + len(path.name)
            member.extra = bytes(-start_of_data % 65536)
            archive.writestr(member, path.read_bytes())
            entry = re.search(r"(\w+) T library_entry", run("nm", path).stdout)[1]
            places[name] = f"{start_of_data + len(member.extra)} 0x{entry}"
    profile = record("--", "sh", "-c", "; ".join(f"echo 150 | {caller} bundle.apk {at}" for at in places.values()))
    for name in places:
        profile.expect(in_library(name), 40, 55)


@needs_root
@pytest.mark.slow
def test_files_in_two_btrfs_subvolumes_with_one_inode_number(caller):
    library("alpha"), library("gamma")
    record_twins(caller, """truncate -s 128M disk && mkfs.btrfs -q disk && mkdir top && mount -o loop disk top &&
        btrfs subvolume create top/a && btrfs subvolume create top/b &&
        cp alpha.so top/a/same.so && cp gamma.so top/b/same.so""", "top/a/same.so", "top/b/same.so")
