"""The manual's container command, with Debian's Docker and Debian's kernel settings."""
import os
import platform
import re
import shlex
from pathlib import Path

from support import BUILD, NOBODY, ROOT, SONDE, record_running, run, wait_until
from test_whole_machine import CHAIN, LIGHT, setting


def test_the_documented_command_profiles_the_host(start, chain, monkeypatch, work):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{work}/docker.sock")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    Path("daemon.json").write_text('{"bridge": "none", "iptables": false, "storage-driver": "vfs"}')
    start("dockerd", "--config-file", "daemon.json", "--host", os.environ["DOCKER_HOST"], "--data-root", work / "data",
          "--exec-root", work / "run", "--pidfile", work / "pid")
    wait_until(lambda: run("docker", "info", check=False).returncode == 0)
    run("install", "-D", BUILD / f"sonded-{platform.machine()}", "image/bin/sonded")
    run("sh", "-c", "tar -c -C image . | docker import - sonde")

    command = re.search(r"^docker run .*?\n(?=```)", (ROOT / "docs/service.md").read_text(), re.M | re.S)[0]
    command = command.replace("\\\n", "").replace("IMAGE", "--detach --name agent sonde")
    client = (SONDE, "-H", "unix:/run/sonde/sonde.sock")
    with setting("/proc/sys/kernel/perf_event_paranoid", 3):
        run(*shlex.split(command.replace("/usr/local/share/sonde", str(ROOT / "core/daemon/service"))))
        wait_until(lambda: run(*client, "status", check=False).returncode == 0)
        target = start(*NOBODY, chain)
        found = record_running(start, target.pid, *LIGHT, "-p", target.pid, program=client, seconds=3)
    run("docker", "rm", "--force", "agent")
    assert found.count(CHAIN) >= 20
    assert found.stats["source"] == ("perf" if platform.release().startswith("5.") else "bpf")
