"""The manual pages in man, and the completions in each real shell."""
import os
import pty
import re
import select
import shlex
from pathlib import Path

import pytest

from support import TIMEOUT_S, run


def test_every_command_has_a_page_with_all_its_options(prefix):
    sonde = prefix / "bin/sonde"
    commands = re.findall(r"^  ([a-z]+) ", run(sonde, "--help").stdout, re.M)
    pages = {f"sonde-{name}": (sonde, name) for name in commands}
    pages |= {name: (prefix / "bin" / name,) for name in ("sonde", "sonded", "sonde-epc")}
    assert "sonde-record" in pages
    for name, command in pages.items():
        page = run("man", "--warnings", "-M", prefix / "share/man", name, env={**os.environ, "MANWIDTH": "500"})
        assert not page.stderr
        assert set(re.findall(r"--[a-z][\w-]*", run(*command, "--help").stdout)) <= set(re.findall(r"--[\w-]+", page.stdout))


def bash(share, line, start):
    script = 'source "$1"; COMP_LINE=$2 COMP_POINT=${#2}; _sonde; printf "%s\\n" "${COMPREPLY[@]}"'
    return run("bash", "-c", script, "-", share / "bash-completion/completions/sonde", line).stdout.split()


def fish(share, line, start):
    offers = run("fish", "-c", "source $argv[1]; complete -C $argv[2]",
                 share / "fish/vendor_completions.d/sonde.fish", line)
    assert not offers.stderr
    return [offer.split("\t")[0] for offer in offers.stdout.splitlines()]


def zsh(share, line, start):
    """It completes only on a terminal. Ctrl-X makes it put in every match, and print the line."""
    Path(".zshrc").write_text(f"""
        fpath=({shlex.quote(str(share / "zsh/vendor-completions"))} $fpath)
        autoload compinit; compinit -u -D
        all() {{ _main_complete; compstate[insert]=all }}; zle -C all complete-word all
        show() {{ zle all; print -r -- $BUFFER >line; exit }}; zle -N show; bindkey -e; bindkey -rp '^X'
        bindkey '^X' show
        zle-line-init() {{ print ready }}; zle -N zle-line-init""")
    ours, theirs = pty.openpty()
    shell = start("zsh", "-d", "-i", stdin=theirs, stdout=theirs, stderr=theirs,
                  env={**os.environ, "ZDOTDIR": os.getcwd(), "TERM": "xterm"})
    shown = b""
    while b"ready" not in shown:
        assert select.select([ours], [], [], TIMEOUT_S)[0], shown
        shown += os.read(ours, 4096)
    os.write(ours, line.encode() + b"\x18")
    shell.wait(TIMEOUT_S)
    os.close(ours)
    os.close(theirs)
    return [word.rstrip("=") for word in Path("line").read_text().split()[line.count(" "):]]


@pytest.mark.parametrize("shell", [bash, fish, zsh])
@pytest.mark.parametrize("line, offers", [
    ("sonde rec", "record recorder"),
    ("sonde -H ssh:web1 --deploy sta", "stacks status"),
    ("sonde --dep", "--deploy"),
    ("sonde record --dur", "--duration"),
    ("sonde record --mode ", "cpu interrupt wall"),
    ("sonde recorder st", "start stop"),
    ("sonde record -q -- dpkg-que", "dpkg-query"),
])
def test_each_shell_completes(unpacked, start, monkeypatch, shell, line, offers):
    monkeypatch.setenv("PATH", f"{unpacked}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", os.getcwd())
    assert sorted(set(shell(unpacked / "share", line, start))) == offers.split()
