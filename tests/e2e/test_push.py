"""`sonde push`, against a stand-in for Pyroscope that was written from its API documentation."""
import base64
import gzip
import os
import re
import signal
import socket
import ssl
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from fleet import (CHAIN, SECRET, SECRET_FILE, Daemon, busy, make_certificate,  # noqa: F401
                   no_proxy, start_recorder)
from support import TIMEOUT_S, Agent, Profile, run, sonde, wait_for_cpu, wait_until

Upload = namedtuple("Upload", "service labels window body headers time status")
HANG, CLOSE = "hang", "close"


class Ingest(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, strict_parsing=True))
        name = re.fullmatch(r"([\w./-]+)\{(.*)\}", query.get("name", ""))
        if url.path != "/ingest":
            return self.answer(404)
        if not name or query["format"] != "pprof" or b"nanoseconds" not in gzip.decompress(body):
            return self.answer(400)
        status, headers = self.server.script.pop(0) if self.server.script else (self.server.usual, {})
        labels = dict(pair.split("=", 1) for pair in name[2].split(","))
        self.server.uploads.append(Upload(name[1], labels, (int(query["from"]), int(query["until"])),
                                          body, self.headers, time.monotonic(), status))
        if status == HANG:
            self.server.release.wait(TIMEOUT_S)
        if status == CLOSE:
            self.close_connection = True
        else:
            self.answer(200 if status == HANG else status, headers)

    def answer(self, status, headers=None):
        # Careless servers quote the request.
        body = b"" if status == 200 else f"no, {self.headers['Authorization']}".encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Pyroscope(ThreadingHTTPServer):
    """Answers with the statuses in `script`, and then with `usual`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Ingest)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.usual, self.uploads = [], 200, []
        self.release = threading.Event()

    def accepted(self):
        return [upload for upload in self.uploads if upload.status in (200, HANG)]

    def check_nothing_came_twice(self):
        windows = [upload.window for upload in self.accepted()]
        assert windows and all(begin < end for begin, end in windows)
        assert all(a[1] <= b[0] for a, b in zip(windows, windows[1:])), windows


@pytest.fixture
def pyroscope():
    with Pyroscope() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def environment(monkeypatch, work):
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "state"))
    for name in "STATE_DIRECTORY", "SONDE_PUSH_BEARER", "SONDE_PUSH_PASSWORD":
        monkeypatch.delenv(name, raising=False)


def push(agent, url, *options):
    return (*agent.client, "push", url, "--interval", "1", *options)


def push_once(*arguments, status=0, **environment):
    done = run(*push(*arguments, "--once"), check=False, env={**os.environ, **environment})
    assert done.returncode == status and SECRET not in done.stderr, done.stderr
    return done.stderr


def ledger():
    [path] = Path("state/sonde").iterdir()
    return path


def rewind(seconds):
    """As if the last push had stopped this long ago."""
    ledger().write_text(f"sonde-push-1 {int(time.time()) - seconds} 0\r\n")


def stacks_of(upload):
    Path("upload.pb.gz").write_bytes(upload.body)
    sonde("report", "upload.pb.gz", "-o", "upload.folded")
    return Profile("upload.folded")


def test_every_sample_arrives_once_through_an_outage_and_restarts(start, busy, pyroscope):
    agent = Agent(start, "--state-dir", "history")
    start_recorder(agent, busy)
    Path("token").write_bytes(SECRET_FILE)
    options = (pyroscope.url, "--service", "shop/web", "--label", "zone=eu west&=1",
               "--tenant", "team-a", "--bearer-file", "token")
    pyroscope.script = [(CLOSE, {}), (429, {"Retry-After": "2"})]
    pusher = Daemon(start, "push", *push(agent, *options))
    wait_until(lambda: pyroscope.uploads)
    assert "another push sends this recorder" in push_once(agent, *options, status=1)
    Path("token").write_text("replaced")
    wait_until(lambda: len(pyroscope.accepted()) >= 3)
    wait_until(lambda: pyroscope.uploads[-1].headers["Authorization"] == "Bearer replaced")
    lost, limited, first = pyroscope.uploads[:3]
    assert lost.window == limited.window == first.window and first.time - limited.time >= 2
    assert lost.headers["Authorization"] == f"Bearer {SECRET}"
    assert first.headers["X-Scope-OrgID"] == "team-a" and first.service == "shop/web"
    assert first.labels == {"zone": "eu west&=1", "host": socket.gethostname(), "recorder": "default"}

    agent.stop()
    pusher.wait_for_log("no agent is listening")
    agent = Agent(start, "--state-dir", "history")
    wait_until(lambda: "recording" in run(*agent.client, "recorder", "list").stdout)
    wait_for_cpu(busy, 0.1)
    run(*agent.client, "recorder", "stop")
    assert "0 dropped" in pusher.stop()
    push_once(agent, f"{pyroscope.url}/ingest/", *options[1:], "--id", "default", "--interval", "7",
              "--inline")

    pyroscope.check_nothing_came_twice()
    run(*agent.client, "recorder", "dump", "--last", "10m", "-o", "all.folded")
    recorded = Profile("all.folded")
    recorded.expect(CHAIN)
    assert sum(stacks_of(upload).total for upload in pyroscope.accepted()) == recorded.total
    # Pyroscope goes by the time inside the profile.
    whole = pyroscope.accepted()[1]
    Path("whole.pb.gz").write_bytes(whole.body)
    raw = run("go", "tool", "pprof", "-raw", "whole.pb.gz", env={**os.environ, "TZ": "UTC"}).stdout
    assert time.strftime("Time: %Y-%m-%d %H:%M:%S +0000", time.gmtime(whole.window[0])) in raw
    assert "cpu/nanoseconds" in raw and f"host:[{socket.gethostname()}]" in raw
    agent.stop()


def test_a_window_in_flight_is_not_sent_again_after_a_kill_or_a_stop(start, agent, busy, pyroscope):
    start_recorder(agent, busy)
    pyroscope.script = [(HANG, {}), (HANG, {})]
    pusher = Daemon(start, "push", *push(agent, pyroscope.url))
    wait_until(lambda: pyroscope.uploads)
    pusher.process.kill()
    pusher.process.wait()

    pusher = Daemon(start, "push", *push(agent, pyroscope.url))
    pusher.wait_for_log(r"dropped 1 window, .*the server may have it already")
    wait_until(lambda: len(pyroscope.uploads) == 2)
    pusher.process.send_signal(signal.SIGTERM)
    pyroscope.release.set()
    assert pusher.process.wait(TIMEOUT_S) == 0
    assert re.search(r"windows: 1 sent, \d+ empty, 1 dropped", pusher.log.read_text())
    pyroscope.check_nothing_came_twice()
    assert ledger().read_text().split() == ["sonde-push-1", str(pyroscope.uploads[1].window[1]), "0" * 10]


def test_refusals_keep_the_window_and_the_secret(agent, busy, pyroscope):
    start_recorder(agent, busy)
    make_certificate()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("tls.crt", "tls.key")
    pyroscope.socket = context.wrap_socket(pyroscope.socket, server_side=True)
    url = pyroscope.url.replace("http", "https")
    assert "certificate" in push_once(agent, url, status=1, SONDE_PUSH_BEARER=SECRET)
    assert not pyroscope.uploads

    basic = base64.b64encode(f"me:{SECRET}".encode()).decode()
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        location = {"Location": f"http://127.0.0.1:{elsewhere.getsockname()[1]}/ingest"}
        pyroscope.script = [(307, location), (401, {}), (400, {})]
        for cause in "307 (a redirect is not followed", "401 (check the credentials", "dropped 1 window":
            log = push_once(agent, url, "--ca-file", "tls.crt", "--user", "me", status=1,
                            SONDE_PUSH_PASSWORD=SECRET)
            assert cause in log and "no, Basic ***" in log and basic not in log
        elsewhere.setblocking(False)
        pytest.raises(BlockingIOError, elsewhere.accept)
    assert {upload.headers["Authorization"] for upload in pyroscope.uploads} == {f"Basic {basic}"}
    windows = [upload.window for upload in pyroscope.uploads]
    assert windows[:3] == windows[:1] * 3 and windows[0] not in windows[3:]


def test_what_cannot_be_sent_in_time_is_dropped_and_counted(start, agent, busy, pyroscope):
    start_recorder(agent, busy)
    pyroscope.usual = 503
    pusher = Daemon(start, "push", *push(agent, pyroscope.url, "--catch-up", "1"))
    pusher.wait_for_log(r"(?s)answered 503.*dropped \d+ windows?, .*older than --catch-up")
    pusher.stop()

    pyroscope.usual = 200
    rewind(1000)
    pusher = Daemon(start, "push", *push(agent, pyroscope.url, "--catch-up", "10m"))
    wait_until(pyroscope.accepted)
    log = pusher.stop()
    (old, why_old), (gone, why_gone) = re.findall(r"dropped (\d+) windows, .*\): (.*)", log)
    assert (why_old, why_gone) == ("older than --catch-up", "not in the recorder's history")
    assert int(old) >= 400 and 900 < int(old) + int(gone) <= 1000
    assert f" {int(old) + int(gone)} dropped" in log

    ledger().write_text("sonde-push-2 what comes later")
    assert "is damaged, or from a later version" in push_once(agent, pyroscope.url, status=1)


def test_wrong_usage_is_named_without_a_secret(agent, pyroscope):
    Path("two-lines").write_text(f"{SECRET}\nX-Header: more\n")
    url = pyroscope.url
    for arguments, status, cause in [
        ([url.replace("//", "//me:hidden@")], 2, "use --user and --password-file"),
        ([f"{url}/?key=hidden"], 2, "takes no ? or #"),
        (["file:///dev/null"], 2, "give an http:// or https:// URL"),
        ([url, "--user", "me:hidden"], 2, "takes a name alone"),
        ([url, "--user", "me"], 2, "needs --password-file"),
        ([url, "--label", "a=b,c=d"], 2, "no comma or brace"),
        ([url, "--label", "a-b=c"], 2, "is not NAME=VALUE"),
        ([url, "--label", "a=1", "--label", "a=2"], 2, "given twice"),
        ([url, "--service", "a{b}"], 2, "--service takes"),
        ([url, "--tenant", "a\r\nX: y"], 2, "--tenant takes one line"),
        ([url, "--interval", "1.5"], 2, "whole seconds"),
        ([url, "--token-file", "two-lines"], 2, "goes before the command's name"),
        ([url, "--bearer-file", "two-lines"], 1, "as one line"),
        ([url, "--bearer-file", "missing"], 1, "cannot read missing"),
    ]:
        log = push_once(agent, *arguments, status=status)
        assert cause in log and "hidden" not in log, log
    assert not pyroscope.uploads
