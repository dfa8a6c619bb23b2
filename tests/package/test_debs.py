"""The Debian packages as dpkg and apt see them, and the static agents."""
import os
import re
import subprocess

import pytest

from support import ROOT, needs_root, run


def depends(package):
    return set(re.findall(r"(?:^|, )([^ ,\n]+)", run("dpkg-deb", "-f", package, "Depends").stdout))


def test_the_agent_needs_none_of_the_clients_libraries(packages):
    [agent], [client] = packages.glob("sonde-agent_*.deb"), packages.glob("sonde_*.deb")
    assert depends(agent) == {"libc6", "libgcc-s1", "liburing2", "libzstd1", "zlib1g"}
    assert {"sonde-agent", "libdw1", "libmicrohttpd12"} < depends(client)


def test_apt_can_install_them_here(packages):
    plan = run("apt-get", "install", "--simulate", "--reinstall", *packages.glob("*.deb")).stdout
    assert sorted(re.findall(r"^Inst (sonde\S*)", plan, re.M)) == ["sonde", "sonde-agent", "sonde-dev", "sonde-lib"]


@needs_root
def test_installing_enables_nothing_and_purging_leaves_nothing(packages, work):
    root = work / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ("dpkg", f"--root={root}", "--log=/dev/null", "--force-depends", "--force-script-chrootless")

    def files():
        return [str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir() and "dpkg" not in path.parts]

    run(*dpkg, "--install", *packages.glob("*.deb"))
    assert not run(*dpkg, "--verify").stdout
    assert [name for name in files() if not name.startswith("usr/") or ".wants" in name] == ["etc/sonde/sonded.conf"]
    assert not re.search(r"^\w", (root / "etc/sonde/sonded.conf").read_text(), re.M)
    (root / "var/lib/sonde").mkdir()
    (root / "var/lib/sonde/history").touch()
    run(*dpkg, "--purge", "sonde", "sonde-agent", "sonde-dev", "sonde-lib")
    assert not files()


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_each_static_agent_is_small_and_needs_no_library(packages, unpacked, cpu):
    agent = packages / f"sonded-{cpu}"
    assert agent.stat().st_size < 3 << 19
    assert agent.read_bytes() == (unpacked / "lib/sonde" / agent.name).read_bytes()
    assert not re.search("INTERP|NEEDED|symtab", run("readelf", "-ldS", agent).stdout)
    assert run(f"qemu-{cpu}", agent, "--version").stdout.startswith("sonded ")


def test_the_static_agent_passes_the_tests_of_each_backend(unpacked, work):
    """It has another C library than the agent that the end-to-end tests usually run."""
    os.mkdir("build")
    run("cp", *unpacked.glob("bin/*"), "build")
    run("cp", unpacked / f"lib/sonde/sonded-{os.uname().machine}", "build/sonded")
    names = ["record", "wall", "interrupt", "recorder_state", "trace", "gator", "perf", "debug_commands", "jit"]
    subprocess.run(["/usr/bin/python3", "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-n", "auto",
                    "-k", "not example and not bench", *(f"tests/e2e/test_{name}.py" for name in names)],
                   cwd=ROOT, env={**os.environ, "SONDE_BUILD": str(work / "build")}, check=True)
