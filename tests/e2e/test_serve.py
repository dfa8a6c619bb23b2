"""`sonde serve`, as pprof and Prometheus use it."""
import base64
import http.client
import json
import os
import re
import shutil
import signal
import socket
import ssl
import time
from collections import namedtuple
from pathlib import Path

import pytest
from fleet import (CHAIN, SECRET, SECRET_FILE, Daemon, busy, make_certificate,  # noqa: F401
                   no_proxy, start_recorder)
from support import BUILD, ROOT, SONDE, TIMEOUT_S, Agent, Profile, run, sonde, wait_until

PROFILE = "/debug/pprof/profile"
HISTORY = "/debug/pprof/history"
BEARER = {"Authorization": f"Bearer {SECRET}"}
OURS = ("-p", os.getpid())  # the test, and all that it starts
UNSHARE = ["unshare"] + ["--map-root-user"] * (os.geteuid() != 0)

Reply = namedtuple("Reply", "status headers text")


def read_reply(connection):
    reply = connection.getresponse()
    text = reply.read().decode(errors="replace")
    connection.close()
    return Reply(reply.status, reply.headers, text)


class Server(Daemon):
    def __init__(self, start, program, *options, listen="127.0.0.1:0", **popen):
        super().__init__(start, "serve", *program, "serve", "--listen", listen, *options, **popen)
        self.url, port = self.wait_for_log(r"listening on (https?://.*:(\d+))\n").groups()
        self.port = int(port)

    def send(self, path, headers=None, method="GET", body=None):
        if self.url.startswith("https"):
            context = ssl.create_default_context(cafile="tls.crt")
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=TIMEOUT_S,
                                                     context=context)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        connection.request(method, path, body, headers or {})
        return connection

    def get(self, *request, **options):
        return read_reply(self.send(*request, **options))

    def folded(self, path):
        reply = self.get(f"{path}&format=folded")
        assert reply.status == 200, reply.text
        Path("reply.folded").write_text(reply.text)
        return Profile("reply.folded")

    def metrics(self):
        reply = self.get("/metrics")
        assert reply.status == 200
        pairs = (line.rsplit(" ", 1) for line in reply.text.splitlines() if line[0] != "#")
        return {name: float(value) for name, value in pairs}

    def children(self):
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.fixture
def serve(start, agent, busy):
    """Starts servers whose target is `busy`, so no mistake profiles the whole machine."""
    started = []

    def start_server(*options, client=agent.client, target=("-p", busy)):
        started.append(Server(start, client, *target, *options))
        return started[-1]

    yield start_server
    for server in started:
        if server.process.returncode is None:
            server.stop()


@pytest.fixture
def guarded():
    Path("token").write_bytes(SECRET_FILE)
    return "--bearer-file", "token"


def pprof(*argv, **options):
    environment = {**os.environ, "PPROF_TMPDIR": os.getcwd(), "SSL_CERT_FILE": "tls.crt"}
    return run("go", "tool", "pprof", *argv, env=environment, **options)


def test_pprof_pulls_a_profile_and_shows_why_one_is_refused(serve, start, chain):
    server = serve(target=OURS)
    other = start(shutil.copy(chain, "./other")).pid
    traces = pprof("-traces", f"{server.url}{PROFILE}?seconds=1&hz=999&pid={other}").stdout
    assert "Type: cpu" in traces and re.search(r"inner\n +outer\n +main\n", traces)
    assert set(re.findall(r"comm: +(\S+)", traces)) == {"other"}
    refused = pprof("-top", f"{server.url}{PROFILE}?seconds=601", check=False)
    assert refused.returncode and "a capture lasts at most 600 s" in refused.stderr


def test_parameters_choose_the_target_rate_mode_and_format(serve, start):
    server = serve(target=OURS)
    name = f"nap{os.getpid()}"
    sleeper = start(shutil.copy(shutil.which("sleep"), f"./{name}"), 1000).pid
    wait_until(lambda: ") S " in Path(f"/proc/{sleeper}/stat").read_text())
    waits = server.folded(f"{PROFILE}?seconds=0.2&name={name}&mode=Wall&hz=1000")
    waits.expect(f"^{name};.*nanosleep", 99)
    assert waits.total > 100
    # With no target and `seconds` twice, as Parca can ask.
    serve().folded(f"{PROFILE}?seconds=0.3&seconds=600&hz=999").expect(f"^chain;.*{CHAIN}")
    graph = server.get(f"{PROFILE}?seconds=0.05&format=svg")
    assert graph.headers["Content-Type"] == "image/svg+xml" and "<svg" in graph.text
    assert graph.headers["Content-Security-Policy"].startswith("sandbox")


def test_with_no_target_anywhere_it_asks_for_the_whole_machine(start, forbid):
    agent = Agent(start, program=(forbid, "perf_event_open", BUILD / "sonded"))
    reply = Server(start, agent.client).get(f"{PROFILE}?seconds=1&mode=cpu")
    assert reply.status == 403 and reply.text.startswith("cannot profile all processes: ")


def test_bad_requests_are_refused_with_their_cause(serve):
    server = serve(target=())
    for path, status, cause in [
        (f"{PROFILE}?pdi=1", 400, "'pdi' is not a parameter here; use seconds, format, keep, pid,"),
        (f"{PROFILE}?seconds=0", 400, "seconds: '0' is not a time"),
        (f"{PROFILE}?seconds=1e9", 400, "seconds: '1e9' is not a time"),
        (f"{PROFILE}?hz=10001", 400, "from 1 to 10000"),
        (f"{PROFILE}?pid=", 400, "pid: the list of process ids is empty"),
        (f"{PROFILE}?pid=4194305&pid=4194306", 400, "separate ids with commas"),
        (f"{PROFILE}?pid=4194305&name=no-such-name", 400, "give only one of"),
        (f"{PROFILE}?name=no-such-name%00b", 400, "zero byte"),
        (f"{PROFILE}?mode=%0d%0aX:%20y", 400, "mode: '??X: y' is not a mode"),
        (f"{PROFILE}?format=png", 400, "use pprof, html, svg or folded"),
        (f"{PROFILE}?pid=4194305", 404, "cannot profile pid 4194305"),
        (f"{PROFILE}?cgroup=/no/such/group", 404, "cannot profile cgroup /no/such/group"),
        (f"{PROFILE}?unit=no-such-unit", 404, "cannot profile unit no-such-unit"),
        (f"{HISTORY}?pid=1", 400, "'pid' is not a parameter"),
        (f"{HISTORY}?last=1m&from=-5m", 400, "either last or from"),
        (f"{HISTORY}?from=-1m&to=-5m", 400, "from must be before to"),
        (f"{HISTORY}?from=tuesday", 400, "from: 'tuesday' is not a point in time"),
        (f"{HISTORY}?id={'x' * 64}", 400, "id: at most 63 bytes"),
        ("/debug/pprof/heap", 404, "no such route"),
    ]:
        reply = server.get(path)
        assert (reply.status, cause in reply.text) == (status, True), (path, reply.text)
    assert server.get(PROFILE, method="HEAD").status == 405
    assert server.get("/metrics", method="POST").status == 405
    assert server.get("/metrics", {"Content-Length": str(1 << 40)}).status == 400
    assert server.get("/healthz", method="HEAD").status == 200


def test_a_server_with_no_token_refuses_other_names_and_other_sites(serve):
    server = serve()
    for path in "/", "/metrics", "/v1/overview", PROFILE:
        for host in "rebound.example", "127.0.0.1.example:80", "localhost.example", "0.0.0.0":
            assert server.get(path, {"Host": host}).status == 403
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"},
                    {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"},
                    {"Referer": f"{server.url}.example/"}):
        assert server.get(PROFILE, headers).status == 403
        assert server.get("/", headers).status == 200, "a link to the page does no harm"
    for headers in ({"Host": "LocalHost:9"}, {"Host": "[::1]:9"}, {"Origin": server.url},
                    {"Sec-Fetch-Site": "none"}):
        assert server.get("/metrics", headers).status == 200


def test_a_token_guards_all_data_over_tls(serve, guarded):
    make_certificate()
    for kind in "crt", "key":
        Path(f"saved.{kind}").write_text("\ufeff" + Path(f"tls.{kind}").read_text(), "utf-8", newline="\r\n")
    server = serve(*guarded, "--tls-cert", "saved.crt", "--tls-key", "saved.key")
    for path in "/metrics", "/v1/overview", PROFILE, HISTORY, "/other":
        reply = server.get(path)
        assert reply.status == 401 and reply.headers["WWW-Authenticate"].startswith("Bearer")
    as_user = base64.b64encode(f"{SECRET}:".encode()).decode()
    for wrong in ("Bearer ", f"Bearer {SECRET[:-1]}", f"Bearer {SECRET}x", f"Bearer {SECRET.upper()}",
                  f"Bearer {SECRET * 50}", SECRET, f"Basic {as_user}", "Basic !"):
        assert server.get("/metrics", {"Authorization": wrong}).status == 401, wrong
    assert server.get("/metrics", {**BEARER, "Host": "any.example"}).status == 200
    assert server.get("/metrics", {"Authorization": f"bearer  {SECRET}"}).status == 200
    assert server.get("/healthz").text == "ok\n"
    url = server.url.replace("//", f"//:{SECRET.replace('/', '%2F')}@")
    assert "inner" in pprof("-top", f"{url}{PROFILE}?seconds=0.3&hz=999").stdout


def test_it_does_not_start_unsafe_or_half_set_up(start, agent, guarded):
    isolated = (*UNSHARE, "--net", *agent.client)
    make_certificate()
    make_certificate("other")
    for options, status, cause in [
        (["--listen", "0.0.0.0:0"], 2, "clients need a token"),
        (["--listen", "[::]:0"], 2, "clients need a token"),
        (["--listen", "localhost"], 2, "is not HOST:PORT"),
        (["--tls-cert", "tls.crt"], 2, "give both"),
        (["--bearer-file", "/dev/null"], 1, "is empty"),
        (["--tls-cert", "token", "--tls-key", "tls.key"], 1, "token is not in PEM format"),
        (["--listen", "0.0.0.0:0", *guarded, "--tls-cert", "tls.crt", "--tls-key", "other.key"], 1,
         "cannot serve with the certificate tls.crt and the key other.key"),
    ]:
        done = run(*isolated, "serve", *options, check=False)
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    assert "unencrypted" in Server(start, isolated, *guarded, listen="0.0.0.0:0").stop()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run(*agent.client, "serve", "--listen", port, check=False)
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in done.stderr


def test_profiles_are_bounded_and_end_with_their_client_or_the_server(serve, agent):
    server = serve("--max-profiles", 2)
    first, second = (server.send(f"{PROFILE}?seconds=600") for _ in range(2))
    wait_until(lambda: agent.status()["captures"] == 2)
    refused = server.get(f"{PROFILE}?seconds=1")
    assert refused.status == 429 and refused.headers["Retry-After"]
    probes = [server.send(path) for path in ["/healthz", "/metrics"] * 20]
    assert {read_reply(probe).status for probe in probes} == {200}

    first.close()
    wait_until(lambda: agent.status()["captures"] == 1)
    metrics = server.metrics()
    assert metrics["sonde_serve_profiles"] == metrics["sonde_serve_hang_ups_total"] == 1
    assert metrics[f'sonde_serve_replies_total{{route="{PROFILE}",code="429"}}'] == 1
    assert server.get(f"{PROFILE}?seconds=0.01").status == 200

    os.kill(server.children()[0], signal.SIGKILL)
    assert read_reply(second).status == 500
    third = server.send(f"{PROFILE}?seconds=600")
    wait_until(lambda: server.children() and agent.status()["captures"] == 1)
    server.stop()
    assert read_reply(third)[::2] == (503, "the server is shutting down\n")
    wait_until(lambda: agent.status()["captures"] == 0)


def test_it_outlasts_a_restart_of_the_agent(serve, start, agent):
    server = serve()
    waiting = server.send(f"{PROFILE}?seconds=600")
    wait_until(lambda: agent.status()["captures"] == 1)
    agent.stop()
    cut = read_reply(waiting)
    assert cut.status == 503 and "cut short" in cut.text
    assert server.get("/healthz").status == 503
    assert server.metrics()["sonde_agent_up"] == 0
    assert "no agent is listening" in server.get(PROFILE).text
    again = Agent(start)
    assert server.get("/healthz").status == 200
    server.folded(f"{PROFILE}?seconds=0.3&hz=999").expect(CHAIN)
    again.stop()


def test_with_no_address_it_takes_the_service_or_keeps_a_private_agent(start, agent, work):
    def with_run(folder):
        Path(folder).mkdir()
        return (*UNSHARE, "--mount", "sh", "-c", f'mount --bind {folder} /run && exec "$@"', "-", SONDE)

    server = Server(start, with_run("bare"), env={**os.environ, "XDG_RUNTIME_DIR": str(work)})
    assert server.get("/healthz").status == 200
    earlier, later = (server.metrics()["sonde_agent_requests_total"] for _ in range(2))
    assert earlier < later
    [private] = server.children()
    os.kill(private, signal.SIGKILL)
    server.wait_for_log("starting another")
    wait_until(lambda: server.get("/healthz").status == 200)
    [private] = server.children()
    server.stop()
    assert not Path(f"/proc/{private}").exists() and not list(work.glob("sonde-serve-*"))

    program = with_run("served")
    Path("served/sonde.sock").symlink_to(work / "agent.sock")
    server = Server(start, program)
    assert server.get("/healthz").status == 200 and not server.children()
    assert "the agent is unix:/run/sonde.sock" in server.stop()


def test_sonde_loads_no_http_library_and_finds_its_sibling_anywhere(work):
    assert not re.search("curl|microhttpd|gnutls", run("ldd", SONDE).stdout)
    moved = shutil.copy(SONDE, work)
    alone = run(moved, "serve", "--help", check=False, env={**os.environ, "PATH": "/nowhere"})
    assert alone.returncode == 1 and "cannot run sonde-http" in alone.stderr
    (work / "sonde-http").symlink_to(BUILD / "sonde-http")
    assert "Usage: sonde [-H ADDRESS] push" in run(moved, "help", "push").stdout
    assert re.search(r"\n  serve .*\n  push ", sonde("--help").stdout)


def test_recorder_windows_hold_what_ran_then(serve, start, agent, busy, chain):
    server = serve(target=())
    assert server.get(HISTORY).status == 404
    began = time.time()
    past = start(shutil.copy(chain, "./past"))
    start_recorder(agent, past.pid, "--id", "past")
    start_recorder(agent, busy, "--id", "now")
    past.kill()
    past.wait()
    server.folded(f"{HISTORY}?id=past&last=5m").expect(f"^past;.*{CHAIN}", 80)
    server.folded(f"{HISTORY}?id=now&from={began - 1}&to=now").expect(f"^chain;.*{CHAIN}")
    assert server.folded(f"{HISTORY}?id=now&from=-10m&to={began - 2}").total == 0
    assert "inner" in pprof("-top", "-seconds", 300, f"{server.url}{HISTORY}?id=past").stdout
    assert server.get(f"{HISTORY}?id=other").status == 404


def test_prometheus_scrapes_the_documented_metrics(serve, start, agent, busy, guarded):
    start_recorder(agent, busy, "--id", "web")
    os.kill(busy, signal.SIGSTOP)
    server = serve(*guarded)
    Path("plain").write_text(SECRET)
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [{
        "job_name": "sonde", "scrape_interval": "1s", "authorization": {"credentials_file": "plain"},
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}]}))
    prometheus = Daemon(start, "prometheus", "prometheus", "--config.file=prometheus.yml",
                        "--web.listen-address=127.0.0.1:0", "--storage.tsdb.path=data",
                        "--scrape.discovery-reload-interval=100ms")
    port = int(prometheus.wait_for_log(r'Listening on" address=127.0.0.1:(\d+)')[1])

    assert server.get("/healthz").status == 200
    text = server.get("/metrics", BEARER).text
    run("promtool", "check", "metrics", input=text)
    manual = (ROOT / "docs/fleet.md").read_text()
    for group, name in re.findall(r"# TYPE (sonde_[a-z]+_)(\S+)", text):
        assert re.search(f"\\| `{group}` \\|.*`{name}`", manual), group + name

    def query(expression):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
        connection.request("GET", f"/api/v1/query?query={expression}")
        reply = read_reply(connection)
        results = json.loads(reply.text)["data"]["result"] if reply.status == 200 else []
        return results and float(results[0]["value"][1])

    wait_until(lambda: query('sonde_recorder_samples_total{recorder="web"}'), "a scrape")
    assert query("sonde_agent_up") == query("sonde_recorder_recording") == 1
    assert query("sonde_recorder_wanted_rate_hertz") == 199
    assert query("sonde_recorder_cpu_budget_ratio") == 0.01
    assert 0 < query("sonde_agent_cpu_seconds_total") <= agent.status()["cpu_ns"] / 1e9
