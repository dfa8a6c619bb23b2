"""`--deploy` from this machine to the guest. $SONDE_AGENT_DIR can choose the packaged agents."""
import json
import os

from support import SONDE, build, record, run


def test_the_agent_for_the_hosts_cpu_is_chosen_run_and_gone(guest):
    chain = guest.copy(build("programs/chain.c", "chain", compiler=f"{guest.compiler}gcc"))
    environment = {"SONDE_AGENT_DIR": str(guest.build), **os.environ, "PATH": guest.path}
    client = (SONDE, "-H", "ssh:machine", "--deploy")
    guest.run("mv", "/usr/bin/sonded", "/usr/bin/sonded.away")
    try:
        assert json.loads(run(*client, "status", "--json", env=environment).stdout)["architecture"] == guest.cpu
        profile = record("-F", 99, "--", chain, 2000, program=client, env=environment)
        profile.expect(";_start;.*;main;outer;inner", 50)  # under emulation, its start is a large share
        assert not guest.run("find", "/tmp", "/run", "/dev/shm", "-name", ".sonded-*").stdout
    finally:
        guest.run("mv", "/usr/bin/sonded.away", "/usr/bin/sonded")
