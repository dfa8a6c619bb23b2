"""`sonde push`, against a stand-in for Pyroscope."""
import base64
import hashlib
import os
import re
import signal
import socket
import ssl
import time
from pathlib import Path

import pytest
from fleet import (CHAIN, SECRET, SECRET_FILE, Daemon, busy, make_certificate,  # noqa: F401
                   no_proxy, start_recorder)
from pyroscope import CLOSE, HANG, HANG_IN_OUTAGE, INVALID, OUTAGE, PUSH, STORED_UNANSWERED, THROTTLED, pyroscope  # noqa: F401
from recorders import Phases, phases  # noqa: F401
from support import TIMEOUT_S, Agent, Profile, run, sonde, wait_for_cpu, wait_until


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


def checkpoint():
    [path] = Path("state/sonde").iterdir()
    return path


def rewind(seconds):
    """As if the last push had stopped this long ago."""
    checkpoint().write_text(f"sonde-push-1 {int(time.time()) - seconds} 0\r\n")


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
    assert first.headers["X-Scope-OrgID"] == "team-a" and first.path == PUSH
    assert first.labels == {"__name__": "process_cpu", "__delta__": "false", "pyroscope_spy": "sonde",
                            "service_name": "shop/web",
                            "zone": "eu west&=1", "host": socket.gethostname(), "recorder": "default"}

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


def test_a_window_in_flight_is_sent_again_after_a_kill_and_awaited_at_a_stop(start, agent, busy, pyroscope):
    start_recorder(agent, busy)
    pyroscope.script = [(HANG, {}), (HANG, {})]
    pusher = Daemon(start, "push", *push(agent, pyroscope.url))
    wait_until(lambda: pyroscope.uploads)
    pusher.process.kill()
    pusher.process.wait()

    # A longer window with the same start would be taken for a repeat, and its end lost.
    pusher = Daemon(start, "push", *push(agent, pyroscope.url, "--interval", 7))
    wait_until(lambda: len(pyroscope.uploads) == 2)
    pusher.process.send_signal(signal.SIGTERM)
    pyroscope.release.set()
    assert pusher.process.wait(TIMEOUT_S) == 0
    assert "windows: 1 sent, 0 empty, 0 dropped" in pusher.log.read_text()
    first, repeat = pyroscope.uploads
    assert first.window == repeat.window and pyroscope.stored_samples() == stacks_of(repeat).total
    assert checkpoint().read_text().split() == ["sonde-push-1", str(repeat.window[1]), "0" * 10]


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
        pyroscope.script = [(307, location), (401, {}), (400, {}), (INVALID, {})]
        for cause in ("307 (a redirect is not followed", "401 (check the credentials", "400 (check the URL",
                      "dropped 1 window"):
            log = push_once(agent, url, "--ca-file", "tls.crt", "--user", "me", status=1,
                            SONDE_PUSH_PASSWORD=SECRET)
            assert cause in log and "no, Basic ***" in log and basic not in log
        elsewhere.setblocking(False)
        pytest.raises(BlockingIOError, elsewhere.accept)
    assert {upload.headers["Authorization"] for upload in pyroscope.uploads} == {f"Basic {basic}"}
    windows = [upload.window for upload in pyroscope.uploads]
    assert windows[:4] == windows[:1] * 4 and windows[0] not in windows[4:]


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

    checkpoint().write_text("sonde-push-3 1 2")
    assert "is damaged, or from a later version" in push_once(agent, pyroscope.url, status=1)


@pytest.fixture
def varied(start, agent, phases):
    """A stopped recorder with hundreds of deep stacks. Returns how many samples it has."""
    target = Phases(start, phases)
    run(*agent.client, "recorder", "start", "-F", 1999, "--cpu-budget", "100%", "-p", target.pid)
    target.do("varied", 200)
    run(*agent.client, "recorder", "stop")
    run(*agent.client, "recorder", "dump", "-o", "all.folded")
    return Profile("all.folded").total


@pytest.mark.parametrize("routes", ["both", "only /ingest"])
def test_an_outage_of_storage_loses_nothing(agent, varied, pyroscope, routes):
    pyroscope.has_push_route = routes == "both"
    pyroscope.script = [(OUTAGE, {})]
    assert ("answered 503" if routes == "both" else "answered 422") in push_once(agent, pyroscope.url)
    assert pyroscope.stored_samples() == varied


@pytest.mark.parametrize("limit", [{"max_rows": 50}, {"max_bytes": 6000}, {"burst_bytes": 17000}, {"max_series": 0}])
def test_what_is_past_a_limit_of_the_server_is_sent_in_a_form_that_is_not(agent, varied, pyroscope, limit):
    vars(pyroscope).update(limit)
    push_once(agent, pyroscope.url, "--interval", 3600, "--catch-up", "2h")
    assert len(pyroscope.accepted()) < len(pyroscope.uploads)
    assert pyroscope.stored_samples() == varied


@pytest.mark.parametrize("last", [HANG, HANG_IN_OUTAGE])
def test_a_window_that_is_partly_sent_goes_on_after_a_restart(start, agent, varied, pyroscope, last):
    options = (pyroscope.url, "--interval", 3600, "--catch-up", "2h")
    pyroscope.max_rows, pyroscope.script = 50, [(200, {}), (200, {}), (last, {})]
    pusher = Daemon(start, "push", *push(agent, *options, "--once"))
    wait_until(lambda: not pyroscope.script)
    pusher.process.kill()
    pusher.process.wait()
    assert checkpoint().read_text().startswith("sonde-push-2 ")
    pyroscope.max_rows = 16000
    # Inlined frames change which stacks are alike.
    push_once(agent, *options, "--inline")
    assert pyroscope.stored_samples() == varied


def test_a_window_that_may_be_stored_is_not_halved_for_a_passing_rate_limit(agent, varied, pyroscope):
    pyroscope.script = [(STORED_UNANSWERED, {}), (THROTTLED, {})]
    push_once(agent, pyroscope.url, "--interval", 3600, "--catch-up", "2h")
    assert len({upload.body for upload in pyroscope.uploads[:3]}) == 1
    assert pyroscope.stored_samples() == varied


def test_a_clock_ahead_of_the_server_and_wrong_labels_keep_the_window(agent, varied, pyroscope):
    pyroscope.max_labels = 3
    assert "check the URL and the labels" in push_once(agent, pyroscope.url, status=1)
    pyroscope.max_labels, pyroscope.clock_errors_s = 30, [-3600]
    assert "outside of ingestion window" in push_once(agent, pyroscope.url)
    assert pyroscope.stored_samples() == varied


def test_progress_of_the_first_format_is_found_and_opens(agent, varied, pyroscope, work):
    identity = f"{work}/agent.sock\ndefault\n{pyroscope.url}/ingest\n"
    path = Path("state/sonde", "push-" + hashlib.sha256(identity.encode()).hexdigest()[:24])
    path.parent.mkdir(parents=True)
    path.write_text(f"sonde-push-1 {int(time.time()) + 1:010} {0:010}\n")
    assert "windows: 0 sent" in push_once(agent, pyroscope.url)
    assert checkpoint() == path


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
