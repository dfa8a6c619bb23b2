"""The same profile over every kind of connection."""
import os
import shutil
import socket
from pathlib import Path

import pytest

from support import (BUILD, SLOWNESS, SONDE, SONDED, Agent, Recording, build, needs_root, record,
                     record_running, run, wait_for_cpu, wait_until)

CHAIN = ";_start;.*;main;outer;inner"


def test_over_a_unix_socket_named_in_the_environment(start, agent, chain, monkeypatch):
    monkeypatch.setenv("SONDE_HOST", agent.address)
    record_running(start, start(chain).pid).expect(CHAIN)
    assert agent.status()["requests"] > 1


def test_over_tcp_with_a_token(start, chain, monkeypatch):
    Path("token").write_text("secret\n")
    agent = Agent(start, "--token-file", "token", address="tcp:[::1]:0")
    monkeypatch.setenv("SONDE_TOKEN_FILE", "token")
    record_running(start, start(chain).pid, program=agent.client).expect(CHAIN)
    refused = run(*agent.client, "record", "--", "touch", "ran", check=False)
    assert refused.returncode == 1 and "--allow execute" in refused.stderr and not Path("ran").exists()
    agent.stop()


def test_through_a_commands_pipes(start, chain):
    client = (SONDE, "-H", f"exec:cat | {SONDED} --stdio | cat")
    record_running(start, start(chain).pid, program=client).expect(CHAIN)


@pytest.fixture
def sshd(start, work, monkeypatch):
    """A real sshd on loopback, known to ssh as `box` (with sonded in its PATH) and `bare`."""
    for key in ("host_key", "user_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path("sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nListenAddress [::1]:{port}\nHostKey {work}/host_key\n"
        f"AuthorizedKeysFile {work}/user_key.pub\nStrictModes no\nPidFile none\nUsePAM no\n"
        f"PasswordAuthentication no\nMatch LocalAddress 127.0.0.1\n"
        f"SetEnv PATH={BUILD}:/usr/bin:/bin HOME={work} ASAN_OPTIONS={os.environ['ASAN_OPTIONS']}\n"
        f"Match LocalAddress ::1\nSetEnv PATH=/nonexistent HOME={work}\n")
    Path("ssh_config").write_text(
        f"Host box\nHostName 127.0.0.1\nHost bare\nHostName ::1\nHost *\nPort {port}\nIdentityFile {work}/user_key\n"
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nBatchMode yes\n")
    os.mkdir("bin")
    Path("bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {work}/ssh_config "$@"\n')
    os.chmod("bin/ssh", 0o755)
    monkeypatch.setenv("PATH", f"{work}/bin:{os.environ['PATH']}")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    server = start("/usr/sbin/sshd", "-D", "-f", work / "sshd_config", "-E", work / "sshd.log")
    log = Path("sshd.log")
    wait_until(lambda: server.poll() is not None or log.exists() and log.read_text().count("listening") == 2)
    assert server.poll() is None, log.read_text()


def test_through_a_real_sshd(start, sshd, chain):
    client = (SONDE, "-H", "ssh:box")
    target = start(chain)
    recording = Recording(start, "-p", target.pid, program=client)
    wait_for_cpu(target.pid, 0.3)
    # As Ctrl-C does, this reaches ssh too.
    os.killpg(recording.process.pid, 2)
    recording.wait().expect(CHAIN)
    record("--", chain, 200 * SLOWNESS, program=client).expect(CHAIN)
    missing = run(SONDE, "-H", "ssh:bare", "status", check=False)
    assert missing.returncode == 1 and "sonded is not in the PATH on bare" in missing.stderr


def test_recorder_commands_reach_the_system_service_through_ssh(start, sshd, agent, chain):
    """Our `ssh` puts the test's own agent in the service's place."""
    Path("bin/ssh").write_text(Path("bin/ssh").read_text().replace("/bin/sh", "/bin/bash").replace(
        '"$@"', f'"${{@/#unix:\\/run\\/sonde.sock/{agent.address}}}"'))
    client = (SONDE, "-H", "ssh:box", "recorder")
    target = start(chain)
    run(*client, "start", "-F", 499, "-p", target.pid)
    wait_for_cpu(target.pid, 0.05)
    assert ";main;outer;inner " in run(*client, "dump", "-o", "-").stdout
    agent.stop()
    gone = run(*client, "list", check=False)
    assert gone.returncode == 1 and f"cannot reach the daemon on {agent.address}" in gone.stderr


@needs_root
def test_a_client_that_has_none_of_the_targets_files(start, agent, work):
    """The client sees other files at the target's paths, no debug files, and another boot."""
    os.mkdir("app")
    shutil.copy(f"/lib/{os.uname().machine}-linux-gnu/libc.so.6", "app")
    program = build("programs/chain.c", "app/chain", f"-g -Wl,-rpath,{work}/app")
    run("objcopy", "--only-keep-debug", program, "app/chain.debug")
    run("objcopy", "--strip-all", "--add-gnu-debuglink=app/chain.debug", program)
    Path("boot_id").write_text("00000000-0000-0000-0000-000000000000\n")
    elsewhere = ("unshare", "--mount", "sh", "-c", """
        set -e; mount -t tmpfs none app; cp /bin/ls app/chain; mount -t tmpfs none /usr/lib/debug
        mount --bind boot_id /proc/sys/kernel/random/boot_id; export XDG_CACHE_HOME=$PWD/cache
        exec "$@" """, "-", *agent.client)
    target = start(program)
    reader = start("dd", "if=/dev/urandom", "of=/dev/null")
    wait_for_cpu(target.pid, 0.02)
    profile = record_running(start, target.pid, "-p", f"{target.pid},{reader.pid}", program=elsewhere)
    assert profile.count("^chain;_start;__libc_start_main;__libc_start_call_main;main;outer;inner") >= \
        0.9 * profile.count("^chain;") > 0
    assert profile.count(r"^dd;.*;vfs_read_\[k\]")


@pytest.mark.parametrize("address, error_text", [
    ("unix:nobody.sock", "no agent is listening"),
    ("exec:exit 3", "exited with status 3"),
    ("exec:echo Welcome to this very friendly host; cat >/dev/null", "does not speak sonde's protocol"),
    ("ssh:-oProxyCommand=x", "cannot begin with '-'"),
    ("somehost", "ssh:[USER@]HOST"),
])
def test_a_bad_address_names_the_cause(address, error_text):
    done = run(SONDE, "-H", address, "status", check=False)
    assert done.returncode != 0 and error_text in done.stderr


def test_libsonde_gives_a_reply_a_stream_and_a_refusal(agent, monkeypatch):
    monkeypatch.setenv("SONDE_HOST", agent.address)
    example = BUILD / "call-example"
    assert os.uname().release.encode() in run(example, "agent", 1, text=False).stdout
    assert b"call-example" in run(example, "agent", 2, text=False).stdout
    refused = run(example, "nothing", 1, check=False)
    assert refused.returncode == 1 and "nothing" in refused.stderr
