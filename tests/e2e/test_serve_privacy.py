"""Whom `sonde serve` answers, and what its TARGET keeps from them."""
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from fleet import CHAIN, busy, no_proxy, start_recorder  # noqa: F401
from support import NOBODY, needs_root, run, sonde, wait_for_cpu, wait_until
from test_recorder import cgroup, within
from test_serve import HISTORY, PROFILE, Server, serve  # noqa: F401

DATA_ROUTES = ["/metrics", "/v1/overview", "/v1/graph?id=0", f"{PROFILE}?seconds=0.01", HISTORY]


def status_for(user, url):
    return int(run(*user, "curl", "-sg", "-o", "/dev/null", "-w", "%{http_code}", url).stdout)


def comms(server):
    return {process["comm"] for process in json.loads(server.get("/v1/overview").text)["processes"]}


@needs_root
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_with_no_token_only_its_user_and_root_are_answered(start, agent, busy, listen):
    server = Server(start, agent.client, "-p", busy, listen=listen, env={**os.environ, "SUDO_UID": "61234"})
    assert {status_for(NOBODY, server.url + route) for route in DATA_ROUTES} == {403}
    assert status_for(NOBODY, server.url + "/healthz") == status_for((), server.url + "/metrics") == 200
    assert status_for(("setpriv", "--reuid=61234"), server.url + "/metrics") == 200
    if listen[0] != "[":
        mapped = ("--connect-to", f"::[::ffff:127.0.0.1]:{server.port}", server.url + "/metrics")
        assert "sonde_agent_up" in run("curl", "-s", *mapped).stdout
        assert "--allow-user 65534" in run(*NOBODY, "curl", "-s", *mapped).stdout
    server.stop()
    server = Server(start, agent.client, "-p", busy, "--allow-user", "nobody", listen=listen)
    assert status_for(NOBODY, server.url + "/metrics") == 200
    server.stop()


def test_a_socket_that_is_closed_before_it_is_looked_up_is_not_taken_for_roots(serve):
    server = serve()
    os.kill(server.process.pid, signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", server.port)) as early:
        early.sendall(b"GET /v1/overview HTTP/1.1\r\nHost: localhost\r\n\r\n")
    os.kill(server.process.pid, signal.SIGCONT)
    assert 'sonde_serve_replies_total{route="/v1/overview",code="200"}' not in server.metrics()
    assert server.metrics()["sonde_serve_hang_ups_total"] == 0


def test_a_process_bounds_every_route(serve, start, agent, chain):
    parent = start("sh", "-c", f"{shutil.copy(chain, './child')} & read line; kill $!", stdin=subprocess.PIPE)
    payroll = start(shutil.copy(chain, "./payroll")).pid
    server = serve(target=("-p", parent.pid))
    wait_until(lambda: comms(server) == {"sh", "child"})
    child = int(Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text())
    for inside in f"pid={child}", "name=child":
        server.folded(f"{PROFILE}?seconds=0.2&hz=999&{inside}").expect(f"^child;.*{CHAIN}")
    refusals = {server.get(f"{PROFILE}?seconds=0.1&{outside}")[::2] for outside in (
        f"pid={payroll}", f"pid={child},{payroll}", "pid=4194305", "name=payroll", "name=absent", "cgroup=/", "unit=a")}
    assert [status for status, _ in refusals] == [403], "and none says whether it exists"

    start_recorder(agent, payroll, "--id", "payroll")
    start_recorder(agent, payroll, "--id", "reused")
    run(*agent.client, "recorder", "stop", "--id", "reused")
    assert {server.get(HISTORY + query)[::2] for query in ("", "?id=payroll", "?id=absent")} == {
        (404, "this server has no such recorder; /v1/overview lists those that sample only its target\n")}
    start_recorder(agent, child, "--id", "reused")
    wait_for_cpu(child, 0.1)
    for query in "last=1h", "id=reused&from=-1h":
        found = server.folded(f"{HISTORY}?{query}")
        assert found.count("^child;") == found.total > 0
    for route in "/metrics", "/v1/overview":
        assert "reused" in server.get(route).text and "payroll" not in server.get(route).text
    parent.stdin.close()
    parent.wait()
    assert server.get(f"{PROFILE}?seconds=0.1")[::2] == (404, "this server's target has exited\n")


def test_a_recorder_of_a_pid_that_is_gone_must_have_run_at_the_servers_start(serve, start, agent, chain):
    """Otherwise it may be of another process that had the pid, as in an earlier boot."""
    target = start(chain)
    start_recorder(agent, target.pid, "--id", "during")
    start_recorder(agent, target.pid, "--id", "before")
    run(*agent.client, "recorder", "stop", "--id", "before")
    server = serve(target=("-p", target.pid))
    start_recorder(agent, target.pid, "--id", "after")
    target.kill()
    target.wait()
    wait_until(lambda: "recording" not in run(*agent.client, "recorder", "list").stdout)
    assert [server.get(f"{HISTORY}?id={name}").status for name in ("before", "during", "after")] == [404, 200, 404]


def test_chosen_cpus_bound_the_recorders(serve, agent, busy):
    cpu = min(os.sched_getaffinity(0))
    start_recorder(agent, busy, "--id", "anywhere")
    start_recorder(agent, busy, "--id", "there", "-C", cpu)
    for target in ("-C", cpu), ("-C", cpu, "-p", busy):
        server = serve(target=target)
        assert [server.get(f"{HISTORY}?id={name}").status for name in ("anywhere", "there")] == [404, 200]
        assert "anywhere" not in server.get("/metrics").text


def test_the_root_cgroup_holds_every_process(serve, busy):
    server = serve(target=("--cgroup", "/"))
    assert "chain" in comms(server)
    server.folded(f"{PROFILE}?seconds=0.2&hz=999&pid={busy}").expect("^chain;", 100)


def test_a_page_that_is_kept_to_a_cgroup_has_its_waits(serve, start):
    sleeper = start("sleep", 1000).pid
    wait_until(lambda: "(sleep) S" in Path(f"/proc/{sleeper}/stat").read_text())
    reply = serve(target=("--cgroup", "/")).send(f"{PROFILE}?seconds=0.2&mode=wall&format=html&pid={sleeper}")
    Path("page.html").write_bytes(reply.getresponse().read())
    assert {wait["pid"] for wait in json.loads(sonde("waits", "--json", "page.html").stdout)["waits"]} == {sleeper}


def test_a_thread_is_no_bound(agent):
    done = run(*agent.client, "serve", "--listen", "127.0.0.1:0", "-t", os.getpid(), check=False)
    assert done.returncode == 2 and "give their process with -p" in done.stderr


def test_a_later_process_with_the_pid_is_not_the_target(start, agent):
    """In a namespace of its own, where pids can be foreseen."""
    script = """sonde serve --listen 127.0.0.1:0 -p 500 2>log & sleep 0.1
        until url=$(grep -o 'http://[0-9.:]*' log) && curl -sf $url/healthz; do sleep 0.05; done
        echo 499 >/proc/sys/kernel/ns_last_pid; sleep 100 & echo pid $!
        curl -s $url/v1/overview "$url/debug/pprof/profile?seconds=0.1&pid=500"; kill %1; wait %1"""
    done = run("unshare", *["--map-root-user"] * (os.geteuid() != 0), "--pid", "--fork", "--mount-proc", "bash", "-c",
               "mount -t tmpfs none /run\n" + script,
               env={**os.environ, "PATH": f"{agent.client[0].parent}:{os.environ['PATH']}"})
    assert "pid 500" in done.stdout and '"processes":[]' in done.stdout and "this server has only" in done.stdout


@needs_root
@pytest.mark.parametrize("form", [pytest.param("--cgroup", marks=pytest.mark.slow), "--unit"])
def test_a_cgroup_or_unit_bounds_every_route(serve, start, agent, chain, busy, form):
    unit = f"sonde{os.getpid()}"
    with cgroup(f"{unit}.service", "inner") as inner:
        member = start(*within(inner, shutil.copy(chain, "./member"))).pid
        # A child that leaves, as a login does from sshd.
        leave = f"(echo 0 >{inner.parents[1]}/away/cgroup.procs; exec {shutil.copy(chain, './leaver')})"
        (inner.parents[1] / "away").mkdir()
        parent = start(*within(inner, "sh", "-c", f"read line; {leave}; :"), stdin=subprocess.PIPE)
        server = serve(target=(form, unit if form == "--unit" else inner.parent))
        wait_until(lambda: comms(server) == {"member", "sh"})
        for inside in f"cgroup={inner}", f"unit={unit}.service", f"pid={member}":
            server.folded(f"{PROFILE}?seconds=0.2&hz=999&{inside}").expect("^member;", 100)
        for outside in f"cgroup={inner.parents[1]}", f"cgroup={inner}/../../away", f"pid={busy}", "name=chain":
            assert server.get(f"{PROFILE}?seconds=0.1&{outside}").status == 403

        before = agent.status()["captures"]
        request = server.send(f"{PROFILE}?seconds=0.7&hz=999&pid={parent.pid}&format=folded")
        wait_until(lambda: agent.status()["captures"] > before)
        parent.stdin.close()
        assert "leaver" not in request.getresponse().read().decode()


def test_a_kept_graph_is_served_again_and_says_that_its_process_exited(serve, start, agent, chain):
    brief = start(shutil.copy(chain, "./brief"))
    server = serve(target=("-p", brief.pid))
    request = server.send(f"{PROFILE}?seconds=600&format=html&keep=1")
    wait_until(lambda: agent.status()["captures"])
    wait_for_cpu(brief.pid, 0.5)  # which the start of the capture does not outlast
    brief.kill()
    first = request.getresponse()
    page = first.read().decode()
    assert first.status == 200, page
    assert re.match(r"the process exited after [\d.]+ s of the 600 s asked for", first.headers["Sonde-Warning"])
    assert f"<title>brief, pid {brief.pid} " in page and "the process exited after" in page
    again = server.get(f"/v1/graph?id={first.headers['Sonde-Graph']}")
    assert (again.text, again.headers["Sonde-Warning"]) == (page, first.headers["Sonde-Warning"])
    assert server.get("/v1/graph?id=0123456789abcdef").status == server.get("/v1/graph").status == 404
