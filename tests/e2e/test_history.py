"""Right stacks whatever a process, its threads and its files go through."""
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import (SLOWNESS, SONDE, Profile, Recording, build, needs_root, record, record_running, run,
                     wait_for_cpu, wait_until)

CHAIN = ";_start;.*;main;outer;inner"
BRIEF_SHARE = 70 // SLOWNESS  # under emulation, a brief program mostly loads


def library(name):
    return build("programs/library.c", f"{name}.so", f"-shared -fPIC -DNAME={name}")


def scene(start, *argv):
    """Starts a scene and waits until it is ready. Returns the process and the id that it printed."""
    process = start(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    return process, int(process.stdout.readline())


def play_recorded(start, process, *argv, **options):
    recording = Recording(start, *(argv or ("-p", process.pid)), **options)
    process.stdin.write(b"\n")
    return recording.wait()


@pytest.mark.parametrize("name", ["forks", "vforks"])
def test_a_child_that_never_execs_has_its_parents_mappings(history, name):
    profile = record("--", history, name)
    profile.expect(f";_start;.*;main;{name};in_child", 35, 60)
    profile.expect(f";_start;.*;main;{name};in_parent", 35, 60)


@pytest.mark.parametrize("name", ["exec_in_main", "exec_in_thread"])
def test_exec_replaces_code_at_the_same_addresses(name):
    first = build("programs/history.c", "first", "-no-pie -pthread")
    second = build("programs/chain.c", "second", "-no-pie")
    profile = record("--", first, name, second, 150)
    profile.expect("^first;[^[].*;exec_now;in_parent", 35, 60)
    profile.expect("^second" + CHAIN, 35, 60)


def test_processes_that_live_for_milliseconds(chain):
    profile = record("--", "sh", "-c", f"for i in $(seq 60); do {chain} 5; done")
    profile.expect("^chain" + CHAIN, BRIEF_SHARE)
    profile.expect(r";\[truncated\]", 0, 5)


def test_threads_that_live_for_milliseconds(history):
    record("--", history, "brief_threads").expect("^history;[^[].*;worker", 85)


def test_a_main_thread_that_exited_before_the_attach(start, history):
    process = start(history, "main_exits")
    wait_until(lambda: ") Z " in Path(f"/proc/{process.pid}/stat").read_text())
    record_running(start, process.pid).expect("^history;[^[].*;worker")


def test_threads_and_children_that_start_after_the_attach(start, history):
    profile = play_recorded(start, scene(start, history, "later_children")[0])
    for function in ("worker", "in_child", "in_parent"):
        profile.expect(f"^history;[^[].*;{function}", 25, 42)


def test_no_inherit_leaves_them_out(start, history):
    process, _ = scene(start, history, "later_children")
    play_recorded(start, process, "--no-inherit", "-p", process.pid).expect(";in_parent")


def test_a_renamed_thread_is_shown_under_each_name(history):
    profile = record("--", history, "renames")
    profile.expect("^before;_start;.*;in_parent", 40, 60)
    profile.expect(r"^a.b\?<i>\? 7;_start;.*;in_parent", 40, 60)


@pytest.mark.parametrize("descriptors_per_cpu", [9000, 2200], ids=["plenty", "few"])
def test_thousands_of_threads(start, history, descriptors_per_cpu):
    process, _ = scene(start, history, "crowd")
    limit = descriptors_per_cpu * os.cpu_count()
    profile = play_recorded(start, process, program=("prlimit", f"--nofile={limit}", SONDE))
    assert profile.count("^history;[^[].*;crowd_member") >= 200 // SLOWNESS
    assert not profile.stats["truncated_by_reason"].get("unknown_mapping")


def test_too_many_threads_for_the_descriptor_limit_is_explained(start, history):
    process, _ = scene(start, history, "crowd")
    done = run("prlimit", "--nofile=500", SONDE, "record", "--source", "perf", "-p", process.pid, check=False)
    assert done.returncode == 1 and "ulimit" in done.stderr


def test_threads_born_during_the_attach_are_sampled_once(start, history):
    process, _ = scene(start, history, "breeds")
    profile = play_recorded(start, process, "-e", "cpu-clock", "-o", "out.pprof", "-p", process.pid)
    per_thread = run("go", "tool", "pprof", "-tags", "-sample_index=samples", "-focus=waiting_worker",
                     "-tagshow=tid", "out.pprof").stdout
    counts = [float(line.split()[0]) for line in per_thread.splitlines() if "%)" in line]
    # Each burns 8 ms. A thread that had two sets of events would show twice that.
    assert counts and sum(count >= 14 for count in counts) <= 1, per_thread
    assert profile.count(";waiting_worker") == sum(counts)


def test_an_address_reused_after_dlclose(history):
    profile = record("--", history, "swaps_libraries", library("first"), library("second"))
    profile.expect(";_start;.*;use;entry;first", 40, 60)
    profile.expect(";_start;.*;use;entry;second", 40, 60)


def test_one_thread_sees_a_library_that_another_loaded(start, history):
    process, tid = scene(start, history, "other_thread_loads", library("late"))
    play_recorded(start, process, "-t", tid).expect(";_start;.*;use;entry;late")


@needs_root
def test_a_reused_pid_gets_nothing_of_its_last_owner(history, chain):
    isolated = ("unshare", "--pid", "--fork", "--mount-proc", SONDE)
    profile = record("--", history, "reuses_pid", chain, 50, program=isolated)
    profile.expect("^history;_start;.*;reuses_pid;in_child", 35, 60)
    profile.expect("^chain" + CHAIN, 35, 60)


def test_a_stack_is_whole_up_to_perfs_copy_and_marked_beyond(history):
    record("--source", "perf", "--", "env", "-i", history, "deep", 58).expect(";_start;.*;deep;(descend;){59}in_parent")
    profile = record("--source", "perf", "--", history, "deep", 400)
    profile.expect(r"^history;\[truncated\];(descend;){55,}in_parent")
    assert profile.stats["truncated_by_reason"]["deep_stack"] >= profile.count(";in_parent")
    record("--", history, "many_frames", 3800).expect(";_start;.*;many_frames;(recurse;){3801}in_parent", 80)


def test_endless_new_stacks_stay_right_when_the_table_starts_over(history):
    profile = record("-e", "cpu-clock:u", "-F", 2999, "--", history, "wanders", 400)
    # More distinct frames than the agent's table holds.
    assert profile.stats["stream_bytes"] > 131072 * 3
    profile.expect("^history;_start;[^;]+;[^;]+;main;wanders;(wander;){0,300}wander$", 80)
    profile.expect(";wanders;(wander;){300}wander$", 10)
    profile.expect(r";\[truncated\]", 0, 1)


def test_records_split_by_a_small_rings_end(ordinary, chain):
    """A ring of at most 1 MiB wraps every 16 samples, each time inside one."""
    # The kernel's allowance is for each user, so this one shares it with no other test.
    user = ["setpriv", "--reuid=64001", "--regid=64001", "--clear-groups"] if ordinary.user else []
    profile = record("-F", 499, "--", chain, 500 * SLOWNESS, program=("prlimit", "--memlock=65536", *user, "./sonde"))
    profile.expect(CHAIN, 97)
    assert profile.total > 50


@pytest.mark.parametrize("change", ["rm case", "rm case; cp /bin/ls case", "mv case other; cp /bin/ls case"])
def test_a_program_deleted_or_replaced_before_the_attach(start, ordinary, chain, change):
    shutil.copy(chain, "case")
    process = start(*ordinary.user, "./case")
    wait_for_cpu(process.pid, 0.02)
    run("sh", "-c", change)
    record_running(start, process.pid, program=ordinary.sonde).expect(CHAIN)


@needs_root
def test_a_library_replaced_before_the_attach(start, history):
    process, _ = scene(start, history, "holds_library", library("old"))
    os.rename(library("new"), "old.so")
    record_running(start, process.pid).expect(";_start;.*;use;entry;old")


def test_an_ordinary_user_gets_a_replaced_library_from_memory(start, ordinary, history):
    process, _ = scene(start, *ordinary.user, history, "holds_library", library("old"))
    os.rename(library("new"), "old.so")
    profile = record_running(start, process.pid, program=ordinary.sonde)
    # Only exported names are in memory.
    profile.expect(r";_start;.*;use;entry;old\.so\+0x[0-9a-f]+(;|$)")
    assert profile.count(";new") == 0


def test_programs_rebuilt_at_one_path_keep_their_own_names(history):
    for name in ("first", "second"):
        library(name)
    script = f"""for name in first second first second; do
                   rm -f lib.so; cp $name.so lib.so
                   {history} swaps_libraries ./lib.so ./lib.so
                 done"""
    profile = record("-F", 299, "--", "sh", "-c", script)
    profile.expect(";_start;.*;entry;first", 40, 60)
    profile.expect(";_start;.*;entry;second", 40, 60)


def test_a_file_truncated_while_the_agent_holds_it_costs_only_that_module(start, agent, history, chain):
    victim, _ = scene(start, history, "holds_library", library("shrinks"))
    victim.send_signal(signal.SIGSTOP)
    bystander = start(chain)
    recording = Recording(start, "-p", f"{victim.pid},{bystander.pid}", program=agent.client)
    # The code's page stays. The unwind rules and the symbols go.
    os.truncate("shrinks.so", 0x2000)
    victim.send_signal(signal.SIGCONT)
    wait_for_cpu(bystander.pid, 0.3)
    profile = recording.stop()
    assert profile.count("^chain" + CHAIN) >= 0.9 * profile.count("^chain;") > 0
    assert agent.status()["captures"] == 0


def test_a_malformed_library_is_counted_and_affects_nothing_else(history):
    data = bytearray(library("bad").read_bytes())
    sections = run("readelf", "-SW", "bad.so").stdout
    for line in sections.splitlines():
        if " .eh_frame" in line or " .symtab" in line:
            offset, size = (int(field, 16) for field in line.split("]")[1].split()[3:5])
            data[offset:offset + size] = b"\xfe" * size
    Path("bad.so").write_bytes(data)
    profile = record("--", history, "swaps_libraries", library("good"), "./bad.so")
    profile.expect(";_start;.*;use;entry;good", 40, 60)
    profile.expect(r"bad\.so\+0x", 40, 60)
    assert profile.stats["truncated_by_reason"].get("unreadable_module") or profile.stats["unreadable_modules"]


def test_nameless_files(ordinary, history, chain):
    record("--", history, "nameless_program", chain, 300 * SLOWNESS, program=ordinary.sonde).expect(CHAIN)
    record("--", history, "nameless_library", library("hidden"), program=ordinary.sonde).expect(
        ";_start;.*;use;entry;hidden")


@needs_root
def test_brief_programs_that_exist_only_in_a_container(chain):
    os.mkdir("inside")
    script = f"mount -t tmpfs none inside; cp {chain} inside/app; for i in $(seq 40); do inside/app 8; done"
    profile = record("--", "unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script)
    profile.expect("^app" + CHAIN, BRIEF_SHARE)


@needs_root
@pytest.mark.parametrize("mount", [
    "mount --bind {chain} app",
    "mkdir -p a b; mount -t tmpfs none a; cp {chain} a/app; mount -t overlay -o lowerdir=a:b none $PWD; cd $PWD",
], ids=["bind mount", "overlay"])
def test_a_container_has_another_file_at_the_same_path(start, chain, mount):
    shutil.copy("/bin/ls", "app")
    process = start("unshare", "--mount", "sh", "-c", mount.format(chain=chain) + "; exec ./app")
    wait_until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "app\n")
    wait_for_cpu(process.pid, 0.05)
    record_running(start, process.pid).expect(CHAIN)


@needs_root
def test_a_program_below_another_root():
    os.mkdir("jail")
    build("programs/chain.c", "jail/app", "-static")
    record("--", "chroot", "jail", "/app", 300).expect("^app" + CHAIN)


def test_a_stack_with_pages_that_were_never_used(history):
    record("--", history, "untouched_stack").expect("^history;[^[].*;untouched_worker;untouched_buffer;in_parent", 75)


def test_an_exec_on_a_cpu_that_is_not_sampled(history, chain):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    profile = record("-C", first, "--", history, "execs_elsewhere", first, last, "taskset", "-c", first, chain, 100)
    profile.expect("^history;_start;.*;in_parent", 35, 60)
    profile.expect("^chain" + CHAIN, 35, 60)


@pytest.mark.parametrize("name", ["plain", "file", "moved", "rewrites", "forks"])
def test_jit_code_has_its_newest_name_and_its_true_caller(name):
    program = build("programs/jit.c", "jit")
    # With "forks", this is too few descriptors to keep one for each process that has exited.
    done = run("prlimit", "--nofile=150", SONDE, "record", "-o", "out.folded", "--", program, name)
    os.unlink(done.stdout.split()[-1])
    profile = Profile("out.folded")
    assert profile.count("^jit;_start;.*;main;call;fresh$") >= 150
    assert profile.count(";stale") == 0 and profile.count(";helper;fresh") == 0
