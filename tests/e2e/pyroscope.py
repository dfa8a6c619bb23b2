"""A stand-in for Pyroscope's two routes for profiles.

The order of its checks, their default limits, its statuses and the words that tell its refusals
apart are those of Pyroscope's distributor, validation and ingest handler, at commit 3fe6a457a.
"""
import gzip
import json
import re
import threading
import time
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from support import TIMEOUT_S

PUSH = "/push.v1.PusherService/Push"
# Besides a status, which is a proxy's own answer. Only the first of the two that hang stores.
HANG, HANG_IN_OUTAGE, CLOSE, OUTAGE, INVALID = "hang", "hang in outage", "close", "outage", "invalid"
STORED_UNANSWERED, THROTTLED = "stored and unanswered", "throttled"
STATUSES = {"invalid_argument": 400, "resource_exhausted": 429, "unavailable": 503}

Upload = namedtuple("Upload", "path labels window body headers time status")


def varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def fields(data):
    """A protobuf message's values, by field."""
    found, at = defaultdict(list), 0
    while at < len(data):
        tag, at = varint(data, at)
        value, at = varint(data, at)
        if tag & 7 == 2:
            value, at = data[at:at + value], at + value
        found[tag >> 3].append(value)
    return found


class Refusal(Exception):
    """A Connect code, and a message."""


def time_text(unix_s):
    return time.strftime("%Y-%m-%d %H:%M:%S +0000 UTC", time.gmtime(unix_s))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = urlsplit(self.path)
        if url.path == PUSH and self.server.has_push_route:
            if self.headers["Content-Type"] != "application/proto":
                return self.answer(415)
            [series] = map(fields, fields(body)[1])
            labels = {pair[1][0].decode(): pair[2][0].decode() for pair in map(fields, series[1])}
            [body] = fields(series[2][0])[1]
        elif url.path == "/ingest":
            service, rest = re.fullmatch(r"([\w./-]+)\{(.*)\}", dict(parse_qsl(url.query))["name"]).groups()
            labels = {"service_name": service, **dict(pair.split("=", 1) for pair in rest.split(","))}
        else:
            return self.answer(404)
        self.receive(url.path, labels, body)

    def receive(self, path, labels, body):
        server, profile = self.server, fields(gzip.decompress(body))
        window = profile[9][0] // 10**9, -(-(profile[9][0] + sum(profile[10])) // 10**9)
        outcome, headers, refusal = None, {}, None
        try:
            server.validate(labels, body, profile)
            outcome, headers = server.script.pop(0) if server.script else (server.usual, {})
            if outcome == OUTAGE:
                raise Refusal("unavailable", "service is unavailable")
            if outcome == THROTTLED:
                raise Refusal("resource_exhausted", "push rate limit (4.0 MiB) exceeded")
            if outcome == INVALID:
                raise Refusal("invalid_argument", f"no, {self.headers['Authorization']}")
        except Refusal as raised:
            refusal = raised.args
        server.uploads.append(Upload(path, labels, window, body, self.headers, time.monotonic(), outcome))
        if outcome in (200, HANG, STORED_UNANSWERED):
            # Of two profiles of a series with one timestamp, queries and compaction keep the first.
            server.stored.setdefault((str(labels), profile[9][0] // 10**6), profile)
        if outcome in (HANG, HANG_IN_OUTAGE):
            server.release.wait(TIMEOUT_S)
        if outcome in (CLOSE, HANG_IN_OUTAGE, STORED_UNANSWERED):
            self.close_connection = True
        elif refusal:
            code, message = refusal
            status = STATUSES[code] if path == PUSH or code == "resource_exhausted" else 422
            self.answer(status, body=json.dumps({"code": code if path == PUSH else "unknown", "message": message}))
        else:
            # Careless proxies quote the request.
            status = 200 if outcome == HANG else outcome
            self.answer(status, headers, "" if status == 200 else f"no, {self.headers['Authorization']}")

    def answer(self, status, headers=None, body=""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body.encode())}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


class Pyroscope(ThreadingHTTPServer):
    """Answers what passes its checks as `script` says, and then with `usual`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.usual, self.uploads, self.stored = [], 200, [], {}
        self.release = threading.Event()
        self.has_push_route, self.clock_errors_s = True, []
        self.max_bytes, self.burst_bytes, self.max_rows = 4 << 20, 2 << 20, 16000
        self.max_labels, self.max_series = 30, 5000

    def validate(self, labels, body, profile):
        size, time_s = len(gzip.decompress(body)), profile[9][0] / 1e9
        now_s = time.time() + (self.clock_errors_s.pop(0) if self.clock_errors_s else 0)
        if size > self.max_bytes:
            raise Refusal("invalid_argument", f"uncompressed profile payload size exceeds limit of {self.max_bytes} B")
        if size > self.burst_bytes:
            raise Refusal("resource_exhausted", f"push rate limit (4.0 MiB) exceeded while adding {size} B")
        if not now_s - 3600 < time_s < now_s + 600:
            raise Refusal("invalid_argument", f"outside of ingestion window (profile timestamp: {time_text(time_s)}, "
                          f"starts at {time_text(now_s - 3600)} and ends at {time_text(now_s + 600)})")
        if len(profile[2]) > self.max_rows:
            raise Refusal("invalid_argument", "exceeds the samples count limit")
        if len(labels) > self.max_labels:
            raise Refusal("invalid_argument", f"has {len(labels)} label names; limit {self.max_labels}")
        # Each value of a sample's text label is a series; here, only those past the request's own count.
        texts = {(label[1][0], label[2][0]) for row in profile[2] for label in map(fields, fields(row)[3])
                 if label[2] and profile[6][label[1][0]].decode() not in labels}
        if len(texts) > self.max_series:
            raise Refusal("resource_exhausted", "Maximum active series limit exceeded")

    def accepted(self):
        return [upload for upload in self.uploads if upload.status in (200, HANG)]

    def stored_samples(self):
        return sum(varint(fields(row)[2][0], 0)[0] for profile in self.stored.values() for row in profile[2])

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
