import ctypes
import errno
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")
import support  # noqa: E402


# A shell's background job, or nohup, ignores these, and every program under test would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "slow", "all"), default="quick",
                     help="quick leaves out the tests that are marked slow, and slow all others")
    parser.addoption("--deny", default="", metavar="CALL,...",
                     help="system calls that fail with EPERM in every test, as under a seccomp profile")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a version matrix or a soak, for ./dev test --slow")
    if config.option.deny:
        deny(config.option.deny.split(","))


def deny(calls):
    """Needs root, since set-user-id programs have to go on working."""
    allow, refuse, no_new_privileges = 0x7FFF0000, 0x50000 | errno.EPERM, 3
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
    assert seccomp.seccomp_attr_set(rules, no_new_privileges, 0) == 0
    for call in calls:
        assert seccomp.seccomp_rule_add(rules, refuse, seccomp.seccomp_syscall_resolve_name(call.encode()), 0) == 0
    assert seccomp.seccomp_load(rules) == 0


def pytest_collection_modifyitems(config, items):
    if config.option.tier != "all":
        items[:] = [item for item in items if bool(item.get_closest_marker("slow")) == (config.option.tier == "slow")]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    if os.environ.get("SONDE_FAIL_ON_SKIP") and any(
            support.RUNS_IN_RELEASE not in str(report.longrepr) for report in skipped):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Each test runs in a new folder that any user can write, and fails on a sanitizer's report."""
    folder = Path(tempfile.mkdtemp(prefix="sonde-test-"))
    reports = Path(tempfile.mkdtemp(prefix="sonde-reports-"))
    folder.chmod(0o777)
    reports.chmod(0o777)
    monkeypatch.chdir(folder)
    for name in ("SONDE_HOST", "SONDE_TOKEN_FILE", "DEBUGINFOD_URLS", "SUDO_UID", "SUDO_GID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(support.BUILD / "test-cache"))
    monkeypatch.setenv("ASAN_OPTIONS", f"abort_on_error=1:log_path={reports}/asan")
    monkeypatch.setenv("UBSAN_OPTIONS", f"halt_on_error=1:log_path={reports}/ubsan")
    yield folder
    found = "".join(report.read_text() for report in reports.iterdir())
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(reports)
    assert not found, found


@pytest.fixture(autouse=True)
def one_emulated_cpu_for_the_debugger(request):
    """qemu can miss a breakpoint that is set from another CPU: see docs/virtual-machines.md."""
    cpus = os.sched_getaffinity(0)
    if support.SLOWNESS > 1 and "debuggees" in request.fixturenames:
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        os.sched_setaffinity(0, [sorted(cpus)[worker % len(cpus)]])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.fixture
def start(work):
    """Starts a process in a group of its own, which is ended after the test."""
    started = []

    def start_process(*argv, **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        started.append(subprocess.Popen(support.words(*argv), start_new_session=True, **options))
        return started[-1]

    yield start_process
    for process in reversed(started):
        if process.returncode is None:  # not yet reaped, so the group's id is still ours
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def agent(start):
    """An agent on a Unix socket, with every right. It must exit cleanly at the end."""
    running = support.Agent(start, "--allow", "debug,execute")
    yield running
    if running.process.returncode is None:
        running.stop()


@pytest.fixture
def ordinary(work):
    """`user` prefixes a command to run it with no privileges; `sonde` and `sonded` run that way."""
    for program in (support.SONDE, support.SONDED):
        shutil.copy(program, work)

    class Ordinary:
        user = support.NOBODY if os.geteuid() == 0 else []
        sonde = (*user, work / "sonde")
        sonded = (*user, work / "sonded")

    return Ordinary


@pytest.fixture(scope="session")
def programs():
    """A folder that any user can read, for fixtures that are built once."""
    folder = Path(tempfile.mkdtemp(prefix="sonde-programs-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def chain(programs):
    """A program that burns the given milliseconds of CPU time in main -> outer -> inner."""
    return support.build("programs/chain.c", programs / "chain")


@pytest.fixture(scope="session")
def history(programs):
    return support.build("programs/history.c", programs / "history", "-pthread")


@pytest.fixture(scope="session")
def forbid(programs):
    return support.build("programs/forbid.c", programs / "forbid")
