"""What the agent has in memory goes to the state folder again after the folder has lost it."""
import shutil
import subprocess
from pathlib import Path

import pytest

from recorders import FIRST, SECOND, Phases, Recorder, phases, segments, wait_until_stored  # noqa: F401
from support import FIXTURES, needs_root, run, wait_until

FAST = ("-F", 499, "--cpu-budget", "100%")
STATE = ("--state-dir", "state", "--state-size", "8M")
DAMAGES = {
    "emptied": "rm -r state/*",
    "removed": "rm -r state",
    "moved away": "mv state old && mkdir state",
    "replaced by another agent's": f"rm -r state && cp -r {FIXTURES}/recorder/state-1 state",
    "no files": "find state -type f -delete",
    "files cut to nothing": "find state -type f -exec truncate -s 0 {} +",
    "no names": "rm state/names/*",
    "no settings": "rm state/recorders/default/settings",
    "no first segment": "rm $(ls state/recorders/default/*.seg | head -n 1)",
}


def record_twice(start, program):
    """Leaves one segment that has ended, and one that is being written."""
    recorder = Recorder(start, *STATE)
    target = Phases(start, program)
    recorder.ask("start", *FAST, "-p", target.pid)
    first = target.do("first", 50)
    recorder.ask("stop")
    recorder.ask("start", *FAST, "-p", target.pid)
    second = target.do("second", 50)
    return recorder, target, first, second


def expect_after_restart(start, target, program, first, second, *options):
    target.exit()
    Path(program).unlink()
    recorder = Recorder(start, *(options or STATE))
    assert recorder.info()["hz"] == 499
    for window, stacks in ((first, FIRST), (second, SECOND)):
        found = recorder.dump(*window)
        found.expect(stacks)
    recorder.stop()
    return found


@pytest.mark.parametrize("damage", [
    name if name in ("emptied", "replaced by another agent's", "files cut to nothing")
    else pytest.param(name, marks=pytest.mark.slow) for name in DAMAGES])
def test_settings_names_and_history_survive_a_restart(start, phases, damage):
    program = shutil.copy(phases, Path("program").resolve())
    recorder, target, first, second = record_twice(start, program)
    wait_until(lambda: segments() and list(Path("state/names").glob("*.names")))
    wait_until(lambda: run("sh", "-c", DAMAGES[damage], check=False).returncode == 0)
    recorder.stop()
    assert expect_after_restart(start, target, program, first, second).stats["damaged_segments"] == 0


def test_a_stopped_recorder_is_stored_again_with_no_shutdown(start, phases):
    program = shutil.copy(phases, Path("program").resolve())
    recorder, target, first, second = record_twice(start, program)
    recorder.ask("stop")
    wait_until_stored(second[3])
    recorder.dump()
    shutil.rmtree("state")
    wait_until_stored(second[3])
    wait_until(lambda: any(b"/program" in path.read_bytes() for path in Path("state/names").glob("*.names")))
    recorder.kill()
    expect_after_restart(start, target, program, first, second)


def test_a_folder_that_cannot_be_made_again_is_reported_until_it_can(start, phases):
    program = shutil.copy(phases, Path("program").resolve())
    recorder, target, first, second = record_twice(start, program)
    run("sh", "-c", "mv state old && touch state")
    wait_until(lambda: "Not a directory" in recorder.info()["storage_problem"])
    Path("state").unlink()
    recorder.stop()
    expect_after_restart(start, target, program, first, second)


@needs_root
def test_what_a_full_disk_refused_is_stored_once_there_is_room(start, phases):
    Path("disk").mkdir()
    holder = start("unshare", "-m", "sh", "-c", "mount -t tmpfs -o size=4M none disk && echo && exec sleep 1000",
                   stdout=subprocess.PIPE)
    holder.stdout.readline()
    disk = Path(f"/proc/{holder.pid}/root{Path.cwd()}/disk")
    options = ("--state-dir", disk / "state", "--state-size", "8M")
    recorder = Recorder(start, *options)
    run("cp", "/dev/zero", disk / "filler", check=False)
    program = shutil.copy(phases, Path("program").resolve())
    target = Phases(start, program)
    recorder.ask("start", *FAST, "-p", target.pid)
    first, second = target.do("first", 50), target.do("second", 50)
    recorder.ask("stop")
    wait_until(lambda: "No space left" in recorder.info()["storage_problem"])
    (disk / "filler").unlink()
    recorder.stop()
    expect_after_restart(start, target, program, first, second, *options)


@needs_root
def test_with_no_state_folder_a_file_out_of_use_is_closed_and_keeps_its_names(start, phases):
    """A system file gets no snapshot at first, as nobody overwrites those."""
    holder = start("unshare", "-m", "sh", "-c", f"mount -t tmpfs none /usr/src && cp {phases} /usr/src/program && "
                   "echo && exec sleep 1000", stdout=subprocess.PIPE)
    holder.stdout.readline()
    inside = ("nsenter", "-t", holder.pid, "-m")
    recorder = Recorder(start)
    target = Phases(start, *inside, "/usr/src/program")
    recorder.ask("start", *FAST, "-p", target.pid)
    first = target.do("first", 50)
    target.exit()
    recorder.wait_for("stopped")
    wait_until(lambda: run(*inside, "umount", "/usr/src", check=False).returncode == 0, "the file to be closed")
    recorder.dump(*first).expect(FIRST)
    recorder.stop()


def test_a_new_recorder_lists_its_samples_while_it_pays_off_its_start(start, phases):
    recorder = Recorder(start)
    target = Phases(start, phases)
    recorder.ask("start", "-F", 99, "--cpu-budget", "0.02%", "-p", target.pid)
    target.do("first", 200)
    assert recorder.info()["samples"] > 0
    recorder.stop()
