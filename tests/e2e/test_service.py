"""The agent as a service: systemd's sockets, notes and units, capabilities, and seccomp."""
import contextlib
import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from support import (BUILD, FIXTURES, NOBODY, ROOT, SONDE, SONDED, TIMEOUT_S, Agent, build,
                     needs_root, record, record_running, run, wait_for_cpu, wait_until)

CHAIN = ";main;outer;inner"


class Activated:
    """An agent that gets the test's own sockets, as it would get systemd's."""

    def __init__(self, start, sockets, *argv, owner="$$", count=None):
        moves = " ".join(f"{100 + i}<&{each.fileno()} {each.fileno()}<&-" for i, each in enumerate(sockets))
        places = " ".join(f"{3 + i}<&{100 + i} {100 + i}<&-" for i in range(len(sockets)))
        script = f'LISTEN_PID={owner} LISTEN_FDS={count or len(sockets)} exec "$@" {moves} {places}'
        with open("agent.log", "w") as log:
            self.process = start("bash", "-c", script, "-", SONDED, *argv, stderr=log,
                                 pass_fds=[each.fileno() for each in sockets])

    def standard_error(self):
        assert self.process.wait(TIMEOUT_S) != 0
        return Path("agent.log").read_text()


def activate(start, *addresses, argv=(), before=()):
    with open("agent.log", "w") as log:
        process = start(*before, "systemd-socket-activate", "-E", "ASAN_OPTIONS", "-E", "UBSAN_OPTIONS",
                        *(f"--listen={address}" for address in addresses), SONDED, *argv,
                        stderr=log)
    wait_until(lambda: Path("agent.log").read_text().count("Listening on") == len(addresses))
    return process


def status(address, *argv):
    return json.loads(run(SONDE, "-H", address, *argv, "status", "--json").stdout)


def test_the_first_client_starts_the_agent_and_the_socket_outlives_it(start, work):
    path = work / "s"
    process = activate(start, path, argv=("--listen", f"unix:{path}", "--listen", "unix:own"))
    assert status("unix:s")["pid"] == status("unix:own")["pid"] == process.pid
    process.terminate()
    assert process.wait(TIMEOUT_S) == 0
    assert path.is_socket() and not Path("own").exists()


def test_children_get_neither_the_sockets_nor_the_variables(start, work):
    activate(start, work / "s", work / "t", argv=("--allow", "execute"))
    seen = run(SONDE, "-H", "unix:t", "record", "-o", "out.folded", "--", "sh", "-c",
               "env; ls -l /proc/$$/fd/").stdout
    assert "PATH=" in seen and "LISTEN_" not in seen
    assert re.findall(r"(\d+) -> ", seen) == ["0", "1", "2"]


def test_an_inherited_tcp_socket_needs_the_token(start):
    Path("token").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp:127.0.0.1:{server.getsockname()[1]}"
        assert f"{address} needs --token-file" in Activated(start, [server]).standard_error()
        agent = Activated(start, [server], "--token-file", "token")
    assert status(address, "--token-file", "token")["pid"] == agent.process.pid
    assert "--token-file" in run(SONDE, "-H", address, "status", check=False).stderr


@needs_root
@pytest.mark.parametrize("consent", [(), ("--allow-plaintext",)])
def test_an_inherited_open_address_needs_consent(start, consent):
    Path("token").write_text("secret")
    isolated = ("unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "-")
    process = activate(start, "0.0.0.0:7000", argv=("--token-file", "token", *consent), before=isolated)
    done = run("nsenter", "--net", "-t", process.pid, SONDE, "-H", "tcp:127.0.0.1:7000", "--token-file",
               "token", "status", check=False)
    assert (done.returncode == 0) == bool(consent)
    if not consent:
        assert process.wait(TIMEOUT_S) == 1 and "--allow-plaintext" in Path("agent.log").read_text()


@needs_root
def test_an_inherited_socket_admits_by_credentials_whatever_its_mode(start, work, ordinary):
    activate(start, work / "s")
    os.chmod("s", 0o666)
    assert run(*ordinary.sonde, "-H", "unix:s", "status", check=False).returncode != 0
    assert status("unix:s")


def test_a_wrong_handover_is_refused(start):
    with socket.socket(socket.AF_UNIX) as idle, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram:
        for each in (idle, datagram):
            assert "ListenStream= with Accept=no" in Activated(start, [each]).standard_error()
        assert "descriptor 4 is not open" in Activated(start, [idle], count=2).standard_error()
        assert "at most 16" in Activated(start, [idle], count="many").standard_error()
        assert "either --listen" in Activated(start, [idle], owner=1).standard_error()


@pytest.fixture(params=["path", "abstract"])
def manager(request, work, monkeypatch):
    name = f"{work}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notes:
        notes.bind(name if request.param == "path" else "\0" + name)
        notes.settimeout(TIMEOUT_S)
        monkeypatch.setenv("NOTIFY_SOCKET", name if request.param == "path" else "@" + name)
        yield notes


def test_the_manager_hears_of_readiness_and_of_stopping(start, manager):
    process = start(SONDED, "--listen", "unix:s", "--allow", "execute")
    assert manager.recv(100) == b"READY=1"
    seen = run(SONDE, "-H", "unix:s", "record", "-o", "out.folded", "--", "env").stdout
    assert "PATH=" in seen and "NOTIFY_SOCKET" not in seen
    process.terminate()
    assert manager.recv(100) == b"STOPPING=1"
    assert process.wait(TIMEOUT_S) == 0


def test_an_agent_that_cannot_listen_is_never_ready(manager):
    assert run(SONDED, "--listen", "unix:no/s", check=False).returncode == 1
    manager.setblocking(False)
    with pytest.raises(BlockingIOError):
        manager.recv(100)


def test_a_manager_that_does_not_read_holds_nothing_up(start, manager):
    def fill():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sent = 0
            with contextlib.suppress(BlockingIOError):
                while True:
                    sent += sender.sendto(b"x", socket.MSG_DONTWAIT, manager.getsockname())
            return sent

    queued = sum(iter(fill, 0))
    agent = Agent(start)
    assert agent.status()["pid"] == agent.pid
    assert [manager.recv(100) for _ in range(queued + 1)][-1] == b"READY=1"
    assert sum(iter(fill, 0)) == queued
    agent.stop()


@pytest.mark.parametrize("owner, argv, expected", [("$$", [], ["handed"]), ("1", [], []),
                                                   ("$$", ["--state-dir", "chosen"], ["chosen"])])
def test_systemds_state_folder_is_the_default(start, chain, owner, argv, expected):
    manager = ("sh", "-c", f'SYSTEMD_EXEC_PID={owner} STATE_DIRECTORY=$PWD/handed:$PWD/second exec "$@"', "-")
    agent = Agent(start, *argv, program=(*manager, SONDED))
    run(*agent.client, "recorder", "start", "-p", start(chain).pid)
    agent.stop()
    assert [path.name for path in Path().iterdir() if path.is_dir()] == expected


def test_the_installed_units_are_sound(work):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", work / "staged")
    service = next(work.glob("staged/**/lib/systemd/system/sonded.service"))
    prefix = service.parents[3]
    assert {path.name for path in (prefix / "share/sonde").iterdir()} == {
        "sonded.conf", "seccomp.json", "daemonset.yaml"}
    path = re.search(r'SYSTEM_SOCKET_PATH "(.*)"', (ROOT / "proto/address.h").read_text())[1]
    assert f"ListenStream={path}\n" in service.with_suffix(".socket").read_text()
    service.write_text(service.read_text().replace("ExecStart=", f"ExecStart={work}/staged"))
    verified = run("systemd-analyze", "verify", service, service.with_suffix(".socket"))
    assert "sonded" not in verified.stdout + verified.stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=50", service)


def capabilities(pid, kind="Eff"):
    mask = re.search(rf"Cap{kind}:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return set(re.findall(r"cap_(\w+)", run("/sbin/capsh", f"--decode={mask}").stdout))


READING = {"sys_ptrace", "dac_read_search", "checkpoint_restore"}
SAMPLING = {"perfmon", "ipc_lock", "syslog"}
if int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 2:
    SAMPLING.add("sys_admin")
CONFINING = {"setuid", "setgid", "setpcap", "kill", "dac_read_search"}
WITH_TRACEFS = ("unshare", "-m", "sh", "-c",
                '[ -d $0/instances ] || mount -t tracefs none $0; exec "$@"', "/sys/kernel/tracing")
WITHOUT_TRACEFS = ("unshare", "-m", "sh", "-c", 'mount -t tmpfs none $0; exec "$@"', "/sys/kernel/tracing")


def started(start, *argv, before=()):
    agent = Agent(start, *argv, program=(*before, SONDED))
    agent.status()
    return agent


@needs_root
@pytest.mark.parametrize("before, argv, expected", [
    (WITH_TRACEFS, [], READING | SAMPLING | CONFINING | {"bpf"}),
    (WITH_TRACEFS, ["--backends", "trace"], {"dac_read_search", "syslog"}),
    (WITHOUT_TRACEFS, ["--backends", "trace"], {"dac_read_search", "syslog", "sys_admin"}),
    ((), ["--backends", "sampler", "--allow", "debug,execute"], READING | SAMPLING | {"bpf"}),
    (WITHOUT_TRACEFS, ["--backends", "perftool"], SAMPLING | CONFINING | {"sys_ptrace", "sys_admin"}),
    ((), ["--backends", "recorder"], READING | SAMPLING | {"bpf"}),
    ((), ["--backends", "launcher,interrupter,debug,jit,gator"], set()),
    ((), ["--backends", "debug", "--allow", "debug"], READING | {"kill", "dac_override"}),
    ((), ["--backends", "jit", "--allow", "execute"], CONFINING),
    (("env", "SONDE_GATOR_ROOT=."), ["--backends", "gator"], {"sys_admin", "dac_override", "sys_ptrace"}),
])
def test_only_needed_capabilities_are_kept(start, before, argv, expected):
    agent = started(start, *argv, before=before)
    for kind in ("Eff", "Prm", "Bnd"):
        assert capabilities(agent.pid, kind) == expected & capabilities("self")
    agent.stop()


@needs_root
def test_a_launched_command_has_all_the_privileges(start):
    agent = started(start, "--allow", "execute")
    show = ("grep", "-E", "^(Cap|NoNewPrivs)", "/proc/self/status")
    assert run(*agent.client, "record", "-o", "out.folded", "--", *show).stdout == run(*show).stdout


@needs_root
@pytest.mark.parametrize("before", [(), ("setpriv", "--bounding-set=-setpcap")], ids=["root", "no setpcap"])
def test_a_helper_does_not_regain_them(start, chain, before):
    agent = started(start, "--backends", "trace", before=(*WITH_TRACEFS, *before))
    target = start(chain)
    with open("trace.log", "w") as log:
        client = start(*agent.client, "trace", "-e", "sched:sched_switch", "-p", target.pid, "-o", "out.txt",
                       stderr=log)
    wait_until(lambda: "tracing " in Path("trace.log").read_text())
    [helper] = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
    assert capabilities(helper, "Prm") == {"dac_read_search", "syslog"}
    agent.stop()
    client.wait(TIMEOUT_S)


@needs_root
def test_a_state_folder_of_another_user_is_still_written(start, chain):
    os.mkdir("theirs", 0o755)
    os.chown("theirs", 65534, 65534)
    agent = started(start, "--backends", "recorder", "--state-dir", "theirs/state")
    run(*agent.client, "recorder", "start", "-p", start(chain).pid)
    agent.stop()
    assert os.listdir("theirs/state")


@needs_root
def test_a_socket_in_another_users_folder_is_still_removed(start):
    os.mkdir("theirs", 0o700)
    os.chown("theirs", 65534, 65534)
    agent = Agent(start, "--backends", "sampler", "--group", 65534, address="unix:theirs/s")
    agent.status()
    assert os.stat("theirs/s").st_gid == 65534
    assert capabilities(agent.pid) == READING | SAMPLING | {"bpf", "dac_override"}
    agent.stop()
    assert not os.listdir("theirs")


@needs_root
def test_an_ordinary_user_with_capabilities_drops_them_too(start, ordinary):
    given = ",".join(f"+{name}" for name in ("net_admin", "sys_ptrace", "dac_read_search"))
    agent = Agent(start, program=(*NOBODY, f"--inh-caps={given}", f"--ambient-caps={given}", "./sonded"))
    agent.status()
    for kind in ("Eff", "Prm", "Inh", "Amb"):
        assert capabilities(agent.pid, kind) == {"sys_ptrace", "dac_read_search"}


def start_stranger(start, chain):
    """Another user's process, which runs a private program that is then deleted."""
    shutil.copy(chain, "chain")
    os.chown("chain", 65534, 65534)
    os.chmod("chain", 0o700)
    target = start(*NOBODY, "./chain")
    wait_until(lambda: Path(f"/proc/{target.pid}/comm").read_text() == "chain\n")
    wait_for_cpu(target.pid, 0.02)
    os.unlink("chain")
    return target


def sample(start, agent, chain):
    target = start_stranger(start, chain)
    found = record_running(start, target.pid, seconds=0.1, program=agent.client)
    found.expect(CHAIN, low=70)
    assert found.stats["source"] == record("--", "true").stats["source"]
    copier = start(*NOBODY, "dd", "if=/dev/zero", "of=/dev/null", "bs=1M")
    assert record_running(start, copier.pid, seconds=0.1, program=agent.client).count(r"vfs_read_\[k\]")
    sleeper = start(*NOBODY, "sleep", 1000)
    wait_until(lambda: "(sleep) S" in Path(f"/proc/{sleeper.pid}/stat").read_text())
    record("--mode", "wall", "-p", sleeper.pid, "--duration", "0.1", program=agent.client).expect("nanosleep")


def keep_history(start, agent, chain):
    target = start_stranger(start, chain)
    run(*agent.client, "recorder", "start", "-F", 199, "--cpu-budget", "50%", "-p", target.pid)
    wait_for_cpu(target.pid, 0.2)
    run(*agent.client, "recorder", "stop")
    assert CHAIN in run(*agent.client, "recorder", "dump", "-o", "-").stdout
    wait_until(lambda: any(b"chain" in path.read_bytes() for path in Path("state").rglob("*") if path.is_file()))


def interrupt(start, agent, chain):
    pid = start_stranger(start, chain).pid
    record_running(start, pid, "--mode", "interrupt", "-p", pid, seconds=0.1,
                   program=agent.client).expect(CHAIN, low=70)


def debug(start, agent, chain):
    pid = start_stranger(start, chain).pid
    assert "outer" in run(*agent.client, "debug", "--batch", "-ex", "break outer", "-ex", "backtrace", "-p", pid).stdout


def count(start, agent, chain):
    pid = start_stranger(start, chain).pid
    assert "task-clock" in run(*agent.client, "perf", "stat", "--duration", "0.1", "-p", pid).stdout
    run(*agent.client, "perf", "record", "--duration", "0.1", "-p", pid, "-o", "perf.data")
    assert b"/chain" in Path("perf.data").read_bytes()


def trace(start, agent, chain):
    pid = start(*NOBODY, "sh", "-c", "while :; do sleep 0.01; done").pid
    wait_until(lambda: "sched_switch" in run(*agent.client, "trace", "-e", "sched:sched_switch", "-p", pid,
                                             "--duration", "0.1", "-o", "-").stdout)


def execute(start, agent, chain):
    Path("seven.c").write_text("int main(void) { return 7; }")
    build(Path("seven.c").resolve(), "seven.o", "-fPIC -c")
    done = run(*agent.client, "jit", "run", "seven.o", check=False)
    assert done.returncode == 7, done.stderr


@needs_root
@pytest.mark.parametrize("backend, use", [("sampler", sample), ("interrupter", interrupt), ("debug", debug),
                                          ("perftool", count), ("trace", trace), ("jit", execute),
                                          ("recorder", keep_history)])
def test_each_backend_works_with_its_own_capabilities_and_the_seccomp_profile(start, monkeypatch, chain, backend, use):
    # The leak checker makes system calls of its own.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ["ASAN_OPTIONS"] + ":detect_leaks=0")
    confined = (sys.executable, FIXTURES / "service/with_seccomp.py", ROOT / "core/daemon/service/seccomp.json")
    agent = started(start, "--backends", backend, "--allow", "execute" if backend == "jit" else "debug",
                    "--state-dir", "state", before=(*WITHOUT_TRACEFS, *confined))
    assert "sys_module" not in capabilities(agent.pid)
    use(start, agent, chain)
    agent.stop()
