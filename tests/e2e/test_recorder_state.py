"""The recorder's state folder: restarts, kills, damage, and disks that are full or do not answer."""
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from recorders import FIRST, SECOND, Phases, Recorder, blocks, phases, segments, wait_until_stored  # noqa: F401
from support import FIXTURES, SONDED, build, needs_root, run, wait_until
from wire import CANCEL, Session, pb

FAST = ("-F", 499, "--cpu-budget", "100%")
# Which leaves no room for the kernel's symbols, and so saves the time that storing them takes.
STATE = ("--state-dir", "state", "--state-size", "8M")


@pytest.mark.parametrize("flags", ["", "-DLARGE"])
def test_a_past_phase_outlasts_a_kill_of_the_agent_and_the_loss_of_its_file(start, flags):
    program = build("programs/phases.c", "program", flags)
    recorder = Recorder(start, *STATE)
    target = Phases(start, program)
    recorder.ask("start", *FAST, "-p", target.pid)
    first = target.do("first", 200)
    target.do("second", 50)
    before = recorder.dump(*first)
    wait_until_stored(first[3])
    assert recorder.task_count() == 1
    recorder.kill()
    target.exit()
    shutil.copyfile(build("programs/phases.c", "other", flags + " -DFIRST=wrong"), program)

    recorder = Recorder(start, *STATE)
    assert "recorder default was not shut down in order" in recorder.log.read_text()
    assert recorder.info()["state_reason"] == "its target has ended"
    after = recorder.dump(*first)
    after.expect(FIRST, 95)
    assert after.stacks == before.stacks
    assert after.stats["damaged_segments"] == 1 and "cut short" in after.stderr
    recorder.stop()


def test_a_shutdown_loses_nothing_and_the_next_agent_goes_on(start, phases):
    recorder = Recorder(start, *STATE)
    target = Phases(start, phases)
    recorder.ask("start", *FAST, "-p", target.pid)
    recorder.ask("start", "--id", "stopped", "-p", target.pid)
    recorder.ask("start", "--id", "gone", "-p", target.pid)
    recorder.ask("stop", "--id", "stopped")
    recorder.ask("stop", "--id", "gone", "--discard")
    target.do("first", 200)
    recorder.stop()
    assert not Path("state/recorders/gone").exists()
    assert list(blocks(segments()[-1]))[-1][1] == b""
    assert all(path.stat().st_mode & 0o077 == 0 for path in Path("state").rglob("*"))

    recorder = Recorder(start, *STATE)
    recorder.wait_for("recording")
    assert {id: found["state"] for id, found in recorder.all().items()} == {"default": "recording", "stopped": "stopped"}
    target.do("second", 200)
    found = recorder.dump()
    found.expect(FIRST, 45, 55)
    found.expect(SECOND, 45, 55)
    assert found.stats["damaged_segments"] == 0
    recorder.stop()


def test_the_configuration_starts_recorders_and_decides_whether_they_go_on(start, phases):
    name = f"c{os.getpid()}"
    Path("sonded.conf").write_text(f"[recorder app]\nname = {name}\nhz = 499\n")
    recorder = Recorder(start, *STATE, "--config", "sonded.conf")
    wait_until(lambda: "no process is named" in recorder.info("app")["state_reason"])
    target = Phases(start, shutil.copy(phases, Path(name).resolve()))
    recorder.wait_for("recording", "app")
    target.do("first", 100)
    recorder.stop()
    recorder = Recorder(start, *STATE)
    assert "no longer in the agent's configuration" in recorder.info("app")["state_reason"]
    recorder.dump().expect(FIRST)
    recorder.stop()


def test_stored_recorders_that_take_every_place_do_not_keep_the_agent_from_starting(start):
    for id in range(16):
        Path(f"state/recorders/{id}").mkdir(parents=True)
    Path("sonded.conf").write_text("[recorder new]\nname = nothing\n")
    recorder = Recorder(start, *STATE, "--config", "sonded.conf")
    assert "recorder new is not started: the agent already has 16" in recorder.log.read_text()
    recorder.ask("stop", "--id", 0, "--discard")
    recorder.stop()
    recorder = Recorder(start, *STATE, "--config", "sonded.conf")
    recorder.wait_for("waiting", "new")
    recorder.stop()


def test_damage_costs_only_what_follows_it_in_one_segment(start, phases):
    recorder = Recorder(start, *STATE)
    target = Phases(start, phases)
    recorder.ask("start", *FAST, "-p", target.pid)
    first = target.do("first", 100)
    recorder.dump()
    wait_until_stored(first[3])
    target.do("second", 100)
    recorder.ask("stop")
    recorder.ask("start", *FAST, "-p", target.pid)
    target.do("varied", 100)
    recorder.ask("stop")
    recorder.stop()
    path = segments()[0]
    whole = path.read_bytes()
    Path("state/recorders/default/notes.txt").write_text("not ours")
    recorder = Recorder(start, *STATE)
    for damaged, keeps_first in ((whole[:-30], True), (whole[:-30] + bytes(4096), True),
                                 (whole[:-25] + bytes([whole[-25] ^ 1]) + whole[-24:], True), (b"", False),
                                 (whole[:8] + b"\2" + whole[9:], False)):
        path.write_bytes(damaged)
        found = recorder.dump()
        assert found.stats["damaged_segments"] == 1 and "1 damaged segment" in found.stderr
        assert (found.count(FIRST) >= 40) == keeps_first and found.count(";varied;") >= 40
    assert "from a later version" in found.stderr
    recorder.stop()

    path.write_bytes(whole)
    Path("state/recorders/default/settings").write_bytes(b"junk")
    recorder = Recorder(start, *STATE)
    assert "are missing or damaged" in recorder.log.read_text()
    assert recorder.dump().count(SECOND) >= 40
    recorder.stop()
    assert Path("state/recorders/default/notes.txt").exists()


def test_history_that_memory_has_dropped_comes_from_the_disk_which_has_a_limit_too(start, phases):
    recorder = Recorder(start, "--state-dir", "state", "--state-size", "3M")
    target = Phases(start, phases)
    recorder.ask("start", "-F", 4999, "--cpu-budget", "100%", "--memory-budget", "8M", "-p", target.pid)
    first = target.do("first", 20)
    wait_until(lambda: target.do("varied", 50) and recorder.info()["evicted_segments"])
    recorder.dump(*first).expect(FIRST)
    wait_until(lambda: target.do("varied", 100) and recorder.info()["oldest_unix_ns"] > first[3] * 1e9)
    assert int(run("du", "-s", "-B1", "state", check=False).stdout.split()[0]) <= 3 << 20
    recorder.dump().expect(";main;varied", 95)
    recorder.stop()


def test_where_names_fill_the_folder_the_history_that_stays_keeps_its_own(start):
    """As after ten hours of ever new programs."""
    shutil.copytree(FIXTURES / "recorder/state-1", "state", ignore=shutil.ignore_patterns("*.seg", "*.names"))
    for hour in range(10):
        began_s = int(time.time()) - (10 - hour) * 3600
        Path(f"state/recorders/default/{hour + 1:010}-{began_s}000-{began_s + 60}000.seg").write_bytes(bytes(4096))
        names = Path(f"state/names/{hour + 1:016x}.names")
        names.write_bytes(bytes(200 << 10))
        os.utime(names, (began_s + 1, began_s + 1))
    Recorder(start, "--state-dir", "state", "--state-size", "1M").stop()
    assert [int(path.name[:10]) for path in segments()] == [7, 8, 9, 10]
    assert sorted(int(path.stem, 16) for path in Path("state/names").iterdir()) == [7, 8, 9, 10]


def test_a_disk_that_does_not_answer_holds_up_nothing_and_catches_up(start, phases):
    recorder = Recorder(start, *STATE)
    target = Phases(start, phases)
    os.kill(recorder.store_pid(), signal.SIGSTOP)
    recorder.ask("start", *FAST, "-p", target.pid)
    first = target.do("first", 100)
    recorder.dump(*first).expect(FIRST)
    assert not segments()
    os.kill(recorder.store_pid(), signal.SIGCONT)
    wait_until_stored(first[3])

    os.kill(recorder.store_pid(), signal.SIGKILL)
    wait_until_stored(target.do("second", 100)[3])
    assert recorder.info()["storage_failures"]
    recorder.stop()
    recorder = Recorder(start, *STATE)
    found = recorder.dump()
    found.expect(FIRST, 40, 60)
    assert found.stats["damaged_segments"] == 0
    recorder.stop()


def test_a_search_for_stored_names_that_is_cancelled_does_not_blame_the_disk(start, phases):
    recorder = Recorder(start, *STATE)
    recorder.ask("start", "-p", Phases(start, phases).pid)
    os.kill(recorder.store_pid(), signal.SIGSTOP)
    session = Session(recorder.address)
    id = session.request("recorder", pb.RECORDER_OPEN_MODULE, pb.RecorderModule(key=2))
    session.send(CANCEL, id)
    status = session.reply(id).status
    session.close()
    os.kill(recorder.store_pid(), signal.SIGCONT)
    assert status == pb.CANCELLED
    recorder.stop()


@needs_root
def test_a_full_disk_is_reported_and_costs_nothing_once_there_is_room(start, phases):
    Path("disk").mkdir()
    holder = start("unshare", "-m", "sh", "-c", "mount -t tmpfs -o size=2M none disk && echo && exec sleep 1000",
                   stdout=subprocess.PIPE)
    holder.stdout.readline()
    disk = Path(f"/proc/{holder.pid}/root{Path.cwd()}/disk")
    options = ("--state-dir", disk / "state", "--state-size", "8M")
    recorder = Recorder(start, *options)
    target = Phases(start, phases)
    recorder.ask("start", *FAST, "-p", target.pid)
    wait_until_stored(target.do("first", 100)[3], disk / "state")
    run("cp", "/dev/zero", disk / "filler", check=False)
    during = target.do("varied", 100)
    wait_until(lambda: "No space left" in recorder.info()["storage_problem"])
    assert "keeps its history only in memory for now" in recorder.log.read_text()
    assert "new history is not being stored" in recorder.dump().stderr
    (disk / "filler").unlink()
    wait_until(lambda: not recorder.info()["storage_problem"])
    recorder.stop()
    recorder = Recorder(start, *options)
    recorder.dump(*during).expect(";main;varied")
    recorder.dump().expect(FIRST, 40, 60)
    recorder.stop()


def test_a_folder_that_cannot_be_used_stops_the_agent_from_starting(start):
    Path("file").touch()
    done = run(SONDED, "--listen", "unix:other.sock", "--state-dir", "file/state", check=False)
    assert done.returncode != 0 and "file/state" in done.stderr and "Not a directory" in done.stderr
    recorder = Recorder(start, *STATE)
    done = run(SONDED, "--listen", "unix:other.sock", *STATE, check=False)
    assert done.returncode == 1 and "another agent is using the state folder" in done.stderr
    recorder.stop()


def test_jit_names_outlast_their_perf_map(start):
    recorder = Recorder(start, *STATE)
    jit = start(build("runtimes/perf_map.c", "jit"))
    try:
        recorder.ask("start", *FAST, "-p", jit.pid)
        wait_until(lambda: recorder.dump().count("crunch") >= 20)
        recorder.ask("stop")
        recorder.stop()
    finally:
        jit.kill()
        jit.wait()
        Path(f"/tmp/perf-{jit.pid}.map").unlink()
    recorder = Recorder(start, *STATE)
    assert recorder.dump().count("crunch") >= 20
    recorder.stop()


def test_the_first_format_still_opens(start):
    """The folder is from another boot, and none of the files that it names is here."""
    shutil.copytree(FIXTURES / "recorder/state-1", "state")
    recorder = Recorder(start, *STATE)
    found = recorder.dump()
    assert Path("dump.folded").read_text() == (FIXTURES / "recorder/state-1.folded").read_text()
    assert found.count(FIRST) and found.stats["damaged_segments"] == 0
    recorder.stop()
