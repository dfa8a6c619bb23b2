"""`--deploy`: a host that has no agent is given one for a single command, and keeps nothing."""
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from support import (BUILD, RUNS_IN_RELEASE, SLOWNESS, SONDE, SONDED, Agent, Recording, needs_root, record, run,
                     wait_for_cpu, wait_until)
from test_remote import CHAIN, sshd  # noqa: F401

MACHINE = os.uname().machine
STATIC = BUILD / f"sonded-{MACHINE}"

pytestmark = pytest.mark.skipif(BUILD.name != "release" and not STATIC.exists(), reason=RUNS_IN_RELEASE)


@pytest.fixture
def host(work):
    """The folder `tools` is all of a host's PATH, and `tmp` is its $TMPDIR. Gives its settings."""
    os.mkdir("tools")
    os.mkdir("tmp")
    for tool in ("sh", "uname", "chmod", "dd", "rm", "wc"):
        os.symlink(shutil.which(tool), f"tools/{tool}")
    return f"env -i PATH={work}/tools TMPDIR={work}/tmp"


def replace_tool(name, script):
    Path("tools", name).unlink()
    Path("tools", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("tools", name).chmod(0o755)


@pytest.fixture
def over_ssh(sshd, host):  # noqa: F811
    """The client, for that host behind a real sshd."""
    key = Path("user_key.pub")
    key.write_text(f'command="exec {shutil.which("env")} {host} $SSH_ORIGINAL_COMMAND" {key.read_text()}')
    return SONDE, "-H", "ssh:box", "--deploy"


def deploy(shell, *argv, **options):
    return run(SONDE, "-H", f"exec:{shell}", "--deploy", *argv, **options)


def refusal(shell, **options):
    done = deploy(shell, "status", check=False, **options)
    assert done.returncode == 1 and not os.listdir("tmp"), done.stderr
    return done.stderr


def programs_on_host():
    """By pid, the files of the processes that have the host's PATH."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"PATH={Path.cwd()}/tools\0".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = os.readlink(process / "exe")
        except OSError:
            pass
    return found


def test_a_host_with_no_agent_is_profiled_through_sshd(over_ssh, chain):
    assert "add --deploy" in run(*over_ssh[:-1], "status", check=False).stderr
    record("--", chain, 200 * SLOWNESS, program=over_ssh).expect(CHAIN)
    wait_until(lambda: not programs_on_host())
    assert not os.listdir("tmp")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_capture_leaves_nothing(start, over_ssh, chain, number):
    target = start(chain)
    recording = Recording(start, "-p", target.pid, program=over_ssh)
    wait_until(lambda: len(programs_on_host()) == 1, "its helpers to leave")
    [(pid, program)] = programs_on_host().items()
    assert program.endswith("(deleted)") and Path(f"/proc/{pid}/comm").read_text() == "sonded\n"
    assert not os.listdir("tmp")
    wait_for_cpu(target.pid, 0.1)
    os.killpg(recording.process.pid, number)
    if number == signal.SIGINT:
        recording.wait().expect(CHAIN)
    wait_until(lambda: not programs_on_host())


def test_an_interrupted_copy_leaves_nothing(start, over_ssh, work):
    os.mkfifo("gate")
    replace_tool("wc", f': >{work}/copying; read -r _ <{work}/gate; exec {shutil.which("wc")} "$@"')
    client = start(*over_ssh, "status")
    gate = os.open("gate", os.O_RDWR)
    wait_until(Path("copying").exists)
    os.killpg(client.pid, signal.SIGINT)
    assert client.wait() == -signal.SIGINT
    os.write(gate, b"\n" * 1000)
    wait_until(lambda: not programs_on_host())
    os.close(gate)
    assert not os.listdir("tmp")


@pytest.mark.parametrize("shell", ["dash", "bash", "busybox sh"])
def test_any_shell_will_do_even_after_a_greeting(host, shell):
    name, *rest = shell.split()
    done = deploy(f"printf 'Welcome\\nhome'; {host} {shutil.which(name)} {shlex.join(rest)}", "status", "--json")
    assert json.loads(done.stdout)["architecture"] == MACHINE and not os.listdir("tmp")


def test_a_host_that_has_an_agent_gets_no_copy(host):
    os.symlink(SONDED, "tools/sonded")
    environment = {**os.environ, "SONDE_AGENT_DIR": "/nonexistent", "SONDE_HOST": f"deploy:exec:{host} sh"}
    assert "jit" in json.loads(run(SONDE, "status", "--json", env=environment).stdout)["services"]


@pytest.mark.parametrize("tool, script, error_text", [
    ("uname", "echo Linux riscv64", "it is Linux riscv64, and sonded runs only on Linux x86_64 and aarch64"),
    ("uname", "echo Darwin x86_64", "it is Darwin x86_64"),
    ("wc", "echo 0", "the agent could not be written"),
])
def test_an_unfit_host_is_explained(host, tool, script, error_text):
    replace_tool(tool, script)
    assert error_text in refusal(f"{host} sh")


def test_a_missing_tool_or_shell_is_named(host):
    os.unlink("tools/dd")
    assert "it has no dd command" in refusal(f"{host} sh")
    assert "deploying needs a POSIX shell" in refusal("true")


def test_only_a_whole_static_agent_for_that_cpu_is_sent(host, work):
    chosen = {**os.environ, "SONDE_AGENT_DIR": str(work)}
    assert f"cannot read the static agent {work / STATIC.name}" in refusal(f"{host} sh", env=chosen)
    whole = STATIC.read_bytes()
    for content in (b"", whole[:100_000], SONDED.read_bytes(), whole[:18] + b"\xf3" + whole[19:]):
        Path(STATIC.name).write_bytes(content)
        assert "is not a whole, statically linked program" in refusal(f"{host} sh", env=chosen)


@needs_root
def test_folders_that_are_noexec_full_or_read_only_are_passed_over_or_named(host, work):
    def confined(last):
        # The mounts may hide the test's own folder.
        return shlex.join(["unshare", "--mount", "sh", "-ec", f"""
            mount -t tmpfs -o noexec none /tmp; mount -t tmpfs -o size=64k none /dev/shm
            mount -t tmpfs -o {last} none /var/tmp; mkdir /tmp/tools
            for tool in uname chmod dd rm wc; do ln -s /bin/$tool /tmp/tools; done
            env -i PATH=/tmp/tools /bin/sh || :
            find /tmp /dev/shm /var/tmp -type f >&3; echo looked >&3"""]) + " 3>left"

    deploy(confined("rw"), "status")
    assert Path("left").read_text() == "looked\n"
    assert "; /tmp is mounted noexec; /dev/shm is full; /var/tmp cannot be written" in refusal(confined("ro"))
    assert Path("left").read_text() == "looked\n"


@pytest.mark.parametrize("argv, error_text", [
    (("--deploy", "status"), "--deploy needs a host"),
    (("-H", "unix:agent.sock", "--deploy", "status"), "deploying needs a shell"),
    (("-H", "exec:false", "status", "--deploy"), "--deploy goes before the command's name"),
    (("-H", "exec:false", "--deploy", "recorder", "list"), "a recorder needs one that lasts"),
])
def test_wrong_usage_is_explained(argv, error_text):
    done = run(SONDE, *argv, check=False)
    assert done.returncode == 2 and error_text in done.stderr


def test_the_static_agent_listens_and_says_what_it_lacks(start):
    Path("token").write_text("secret\n")
    for host in ("localhost", "[::1]"):
        agent = Agent(start, "--token-file", "token", "--group", "root", address=f"tcp:{host}:0",
                      program=(STATIC,))
        run(*agent.client, "--token-file", "token", "status")
        agent.stop()
    for argv, error_text in [
        (("--listen", "tcp:name.invalid:0", "--token-file", "token"), "only numeric addresses"),
        (("--listen", "unix:a.sock", "--group", "no-such-group"), "there is no group"),
        (("--listen", "unix:a.sock", "--module", SONDED), "statically linked"),
    ]:
        done = run(STATIC, *argv, check=False)
        assert done.returncode != 0 and error_text in done.stderr
