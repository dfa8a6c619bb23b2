"""`sonde top`, through a pipe and through a pseudo-terminal."""
import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest
from support import SONDE, TIMEOUT_S, sonde, wait_until

QUICK = ("top", "-d", "100ms", "--no-inline", "-e", "cpu-clock:u")
TAKEN, RETURNED = b"\033[?1049h", b"\033[?25h\033[?1049l"


def rows(lines):
    """(self, total, function) for each row of a table."""
    found = (re.match(r" *([\d.]+)% +([\d.]+)%  (\S+)", line) for line in lines)
    return [(float(row[1]), float(row[2]), row[3]) for row in found if row]


class Terminal:
    def __init__(self, start, *argv, size=(24, 80)):
        self.master, self.slave = os.openpty()
        self.resize(*size)
        self.settings = termios.tcgetattr(self.slave)
        self.output = b""
        self.process = start(*argv, stdin=self.slave, stdout=self.slave, stderr=self.slave,
                             env={**os.environ, "TERM": "xterm", "PS1": "prompt> ", "HISTFILE": ""},
                             preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))

    def resize(self, height, width):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", height, width, 0, 0))

    def read(self):
        while select.select([self.master], [], [], 0)[0]:
            self.output += os.read(self.master, 65536)
        return self.output

    def type(self, keys):
        os.write(self.master, keys)

    def screens(self):
        """Every screen that has been drawn in full, as lines of text."""
        frames = self.read().decode(errors="replace").split("\033[H")[1:-1]
        return [re.sub(r"\033\[[?\d]*\w", "", frame).split("\r\n") for frame in frames]

    def wait_for_screen(self, condition):
        def latest():
            screens = self.screens()
            return screens[-1] if screens and condition(screens[-1]) else None
        return wait_until(latest, "a screen")

    def is_restored(self):
        output = self.read()
        return (termios.tcgetattr(self.slave) == self.settings
                and output.count(TAKEN) == output.count(RETURNED) > 0)

    def wait(self):
        wait_until(lambda: self.read() and self.process.poll() is not None, "the end")
        return self.process.returncode


@pytest.fixture
def terminal(start):
    opened = []

    def open_terminal(*argv, **options):
        opened.append(Terminal(start, *argv, **options))
        return opened[-1]

    yield open_terminal
    for each in opened:
        os.close(each.master)
        os.close(each.slave)


def shows_inner(screen):
    return "inner" in (name for _, _, name in rows(screen))


def test_a_pipe_gets_plain_tables_until_the_command_exits(chain):
    done = sonde(*QUICK, "--window", "50", "--sort", "total", "--", chain, 800)
    tables = done.stdout.strip().split("\n\n")
    assert len(tables) > 1 and "\033" not in done.stdout
    lines = tables[-1].splitlines()
    assert 400 < int(re.match(r"(\d+) samples in the last .* \d+ lost", lines[0])[1]) < 1600
    shares = {name: (own, total) for own, total, name in rows(lines)}
    assert shares["outer"][0] < 5 and shares["outer"][1] > 90 and shares["inner"][1] > 90
    totals = [total for _, total, _ in rows(lines)]
    assert totals == sorted(totals, reverse=True)
    assert "the target has exited" in done.stderr


def test_duration_rows_and_an_idle_target(start, chain, agent):
    busy, idle = start(chain), start("sleep", 1000)
    done = sonde("-H", agent.address, *QUICK, "-n", 2, "--duration", 1, "-p", busy.pid)
    assert len(rows(done.stdout.strip().split("\n\n")[-1].splitlines())) == 2
    os.kill(idle.pid, signal.SIGSTOP)
    assert "the target is idle" in sonde(*QUICK, "--duration", 0.2, "-p", idle.pid).stdout


def test_wall_mode_shows_where_an_idle_target_waits(start):
    idle = start("sleep", 1000)
    wait_until(lambda: "sleep" in open(f"/proc/{idle.pid}/wchan").read())
    done = sonde("top", "--mode", "wall", "--sort", "total", "-n", 50, "--duration", 0.5, "-p", idle.pid)
    assert "wall clock of" in done.stderr
    assert [total for _, total, name in rows(done.stdout.splitlines()) if name.endswith("clock_nanosleep")][0] == 100


def test_it_ends_quietly_when_its_reader_leaves(start, chain):
    top = start(SONDE, *QUICK, "-p", start(chain).pid, stdout=subprocess.PIPE)
    assert b"samples" in top.stdout.readline()
    top.stdout.close()
    assert top.wait(TIMEOUT_S) == 0


def test_keys_sort_scroll_pause_and_quit_and_the_screen_follows_its_size(start, chain, terminal):
    top = terminal(SONDE, *QUICK, "-p", start(chain).pid)
    screen = top.wait_for_screen(shows_inner)
    assert len(screen) == 24 and ">Self" in screen[2] and "q quit" in screen[-1]
    assert rows(screen)[0][0] == max(own for own, _, _ in rows(screen))

    top.type(b"tp")
    paused = top.wait_for_screen(lambda screen: "[paused]" in screen[0] and ">Total" in screen[2])
    assert rows(paused)[0][1] == max(total for _, total, _ in rows(paused))
    drawn = len(top.screens())
    wait_until(lambda: len(top.screens()) > drawn + 3)
    assert rows(top.screens()[-1]) == rows(paused)

    top.resize(6, 40)
    screen = top.wait_for_screen(lambda screen: len(screen) == 6 and len(screen[2]) == 40)
    assert max(map(len, screen)) <= 40
    top.type(b"\033[B")
    top.wait_for_screen(lambda scrolled: rows(scrolled)[0] == rows(screen)[1])
    top.type(b" ")
    top.wait_for_screen(lambda screen: "[paused]" not in screen[0])

    top.type(b"q")
    assert top.wait() == 0 and top.is_restored()
    assert b"inner" in top.output.split(RETURNED)[1]


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 0), (signal.SIGTERM, 0),
                                            (signal.SIGUSR1, -signal.SIGUSR1)])
def test_a_signal_leaves_the_terminal_as_it_was(start, chain, terminal, number, status):
    top = terminal(SONDE, *QUICK, "-p", start(chain).pid)
    top.wait_for_screen(bool)
    assert not top.is_restored()
    top.process.send_signal(number)
    assert top.wait() == status and top.is_restored()


def test_ctrl_z_gives_the_terminal_back_until_fg(start, chain, terminal):
    shell = terminal("dash", "-i")
    shell.type(f"{SONDE} {' '.join(QUICK)} -p {start(chain).pid}\n".encode())
    shell.wait_for_screen(bool)
    shell.type(b"\x1a")
    wait_until(lambda: b"Stopped" in shell.read())
    assert shell.is_restored()
    shell.type(b"fg; exit\n")
    wait_until(lambda: shell.read().count(TAKEN) == 2)
    shell.type(b"q")
    assert shell.wait() == 0 and shell.is_restored()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_command_cannot_write_over_the_screen_and_gives_its_status(terminal, agent, is_remote):
    script = "import sys; print('LOUD'.lower()); print('LOUD'.lower(), file=sys.stderr); exit(7)"
    top = terminal(*(agent.client if is_remote else [SONDE]), *QUICK, "--", sys.executable, "-c", script)
    assert top.wait() == 7 and top.is_restored()
    assert b"loud" not in top.output


def test_a_failure_to_start_is_said_on_the_ordinary_screen(terminal):
    top = terminal(SONDE, "top", "--", "./absent")
    assert top.wait() == 127
    assert b"cannot run './absent'" in top.read() and TAKEN not in top.output


@pytest.mark.parametrize("arguments, message", [
    ([], "name a target"),
    (["-n", "0", "--", "true"], "not a number of rows"),
    (["--sort", "name", "--", "true"], "self or total"),
    (["-d", "1ms", "--", "true"], "at least 100 ms"),
    (["--window", "1h", "--", "true"], "at most 600 times"),
])
def test_wrong_usage(arguments, message):
    done = sonde("top", *arguments, check=False)
    assert done.returncode == 2 and message in done.stderr
