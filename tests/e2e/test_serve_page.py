"""The page of `sonde serve`, in a real browser."""
import http.client
import os
import re
import shutil
import signal
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browsers import HOSTILE, Page, browser, firefox, page, resize, set_zone  # noqa: F401
from fleet import SECRET, busy, make_certificate, no_proxy, start_recorder  # noqa: F401
from recorders import blocks, segments
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select
from support import FIXTURES, SONDED, Agent, Profile, needs_root, run, sonde, wait_for_cpu, wait_until
from test_recorder import cgroup, within
from test_serve import Server, guarded, serve  # noqa: F401
from wire import pb, records


class Home:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def has(self, selector):
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].some(found => found.checkVisibility())", selector)

    def text(self, selector):
        return self.browser.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def open(self, url):
        self.browser.get("about:blank")
        self.browser.get(url)
        wait_until(lambda: self.has("#filter, #token, iframe"))

    def sign_in(self, token):
        wait_until(self["#token"].is_displayed)
        self.browser.execute_script("arguments[0].value = arguments[1]", self["#token"], token)
        self["#token"].send_keys("\n")

    def pids(self):
        return self.browser.execute_script(
            "return [...document.querySelectorAll('[data-pid]')].map(row => +row.dataset.pid)")

    def profile(self, pid, seconds=1):
        wait_until(lambda: pid in self.pids())
        Select(self["#seconds"]).select_by_value(str(seconds))
        self.browser.execute_script(f"document.querySelector('[data-pid=\"{pid}\"] button').click()")

    @contextmanager
    def graph(self):
        wait_until(lambda: self.has("iframe") and not self.has("#progress") and " to " in self.browser.title, "a graph")
        self.browser.switch_to.frame(self["iframe"])
        try:
            page = Page(self.browser)
            page.settle()
            yield page
        finally:
            self.browser.switch_to.default_content()


@pytest.fixture
def home(browser):
    return Home(browser)


@pytest.fixture
def idle(start):
    return start("sh", "-c", "read line", stdin=-1).pid


@pytest.mark.slow
def test_the_page_takes_a_token_ranks_processes_and_shows_a_graph(serve, start, agent, busy, idle, guarded, home):
    os.kill(busy, signal.SIGSTOP)  # leaves a core to the browser
    rename = f"open('/proc/self/comm', 'w').write({HOSTILE!r})\nwhile True: pass"
    hostile = start("/usr/bin/python3", "-c", rename).pid
    wait_for_cpu(hostile, 0.1)
    start_recorder(agent, hostile)
    make_certificate()
    home.open(serve(*guarded, "--tls-cert", "tls.crt", "--tls-key", "tls.key", target=("-p", f"{hostile},{idle}")).url)
    for wrong in "wrong", "x" * 40000:
        home.sign_in(wrong)
        wait_until(lambda: home["#problem"].text == "That is not the token.")
        home.browser.refresh()
    home.sign_in(SECRET)
    wait_until(home["#filter"].is_displayed)
    home.browser.refresh()
    wait_until(lambda: "%" in home.text(f"[data-pid='{hostile}'] .cpu"))
    assert home.pids() == [hostile, idle] and home.text(f"[data-pid='{hostile}'] .comm") == HOSTILE

    for choose in lambda: home.profile(hostile), home["#recorders button"].click:
        choose()
        with home.graph() as page:
            assert HOSTILE in page["threads"].get_attribute("textContent") and HOSTILE in page["title"].text
            assert page["canvas"].is_displayed() and home.browser.execute_script("return origin") == "null"
    assert not home.browser.find_elements(By.TAG_NAME, "b")


@pytest.mark.slow
def test_a_graph_and_its_view_outlast_a_cancelled_profile_a_reload_and_a_link(serve, agent, busy, home):
    server = serve()
    home.open(server.url)
    home.profile(busy)
    home["#filter"].send_keys("cha")
    with home.graph():
        pass
    ActionChains(home.browser).send_keys("in").perform()
    assert home["#filter"].get_attribute("value") == "chain", "the graph leaves the focus alone"
    os.kill(busy, signal.SIGSTOP)
    assert re.match(rf"chain, pid {busy}, \d{{4}}-.* to .* · sonde", home.browser.title)
    assert re.fullmatch(rf".*-chain-pid-{busy}-[\d-]+\.html", home["#save"].get_attribute("download"))
    with home.graph() as page:
        page["search"].send_keys("inner")
        shown = page["summary"].text, page["matched"].text

    def is_still_shown():
        with home.graph() as page:
            wait_until(lambda: (page["summary"].text, page["matched"].text) == shown)

    home.profile(busy, 60)
    wait_until(lambda: agent.status()["captures"])
    assert home["#headline"].text == "Sampling chain" and home.has("iframe")
    home["#cancel"].click()
    wait_until(lambda: not agent.status()["captures"])
    is_still_shown()
    home.browser.refresh()
    is_still_shown()
    url = home.browser.current_url
    home.browser.back()
    with home.graph() as page:
        wait_until(lambda: page["matched"].text == "")
    home.browser.execute_script("sessionStorage.clear()")
    home.open(url)
    is_still_shown()

    for size in (375, 667), (667, 375), (683, 700):
        resize(home.browser, *size)
        with home.graph() as page:
            wait_until(lambda: page["scroller"].rect["height"] > size[1] * 0.35 and
                       size[0] * 0.9 < page["scroller"].rect["width"] <= size[0], f"a graph at {size}")
    home["#back"].click()
    assert home.has("#filter") and not home.has("iframe")


@pytest.mark.slow
def test_a_process_that_exits_is_said_to_and_old_figures_are_marked(start, agent, idle, chain, home):
    brief = start(chain)
    server = Server(start, agent.client, "-p", f"{idle},{brief.pid}")
    home.open(server.url)
    home.profile(brief.pid, 60)
    wait_until(lambda: agent.status()["captures"])
    wait_for_cpu(brief.pid, 0.5)  # which the start of the capture does not outlast
    home["#seconds"].send_keys(Keys.TAB)
    brief.kill()
    brief.wait()
    with home.graph() as page:
        assert "the process exited after" in page["quality"].text
    assert re.fullmatch(r"The process exited after [\d.]+ s of the 60 s asked for\.", home["#warning li"].text)
    wait_until(lambda: home.text(f"[data-pid='{brief.pid}'] .cpu") == "exited")

    agent.stop()
    home.profile(idle)
    wait_until(lambda: home["#summary"].text.startswith("Out of date: as of") and home.has(".stale #processes"))
    assert home["#headline"].text == "There is no new graph"
    again = Agent(start)
    wait_until(lambda: not home.has("#problem, #notice, .stale"))
    server.stop()
    again.stop()


@pytest.mark.slow
def test_the_parent_of_short_lived_children_comes_first(serve, start, busy, idle, home):
    os.kill(busy, signal.SIGSTOP)
    make = start("sh", "-c", "while :; do sh -c 'i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done'; done").pid
    home.open(serve(target=("-p", f"{make},{idle}")).url)
    wait_until(lambda: home.text(f"[data-pid='{make}'] .memory") == "in brief children")
    assert home.pids()[0] == make


@pytest.mark.slow
def test_last_night_is_found_by_its_times_in_the_readers_zone(start, home):
    """The stored history is long past, and the server is in another zone than the browser."""
    shutil.copytree(FIXTURES / "recorder/state-1", "state")
    agent = Agent(start, "--state-dir", "state")
    server = Server(start, agent.client, env={**os.environ, "TZ": "XXX+8"})
    set_zone(home.browser, "Asia/Tokyo")
    home.open(server.url)
    assert home["#recorders summary"].text == "Holds 2026-12-26 01:00:58 to 01:01:00"
    home["#recorders summary"].click()
    home.browser.execute_script("""const from = document.querySelector('[name=from]');
        from.value = '2026-12-25T22:00:00'; from.dispatchEvent(new Event('input', {bubbles: true}))""")
    home["#recorders form button"].click()
    with home.graph() as page:
        assert page["title"].text.startswith("recorder default: ") and "1:00:58" in page["summary"].text
        summary = page["summary"].text.split(" · ")[0]
    assert home["#warning li"].text == "The history goes back only to 2026-12-26 01:00:58."
    assert "|" not in home["#warning"].text and "2026-12-26 01:00:58 to" in home.browser.title

    url = re.sub(r"graph=\w+", "graph=forgotten", home.browser.current_url)
    home.open(url)
    with home.graph() as page:
        assert page["summary"].text.startswith(summary)
    server.stop()
    agent.stop()


def repeat_segment(path, hours):
    """Stores it again for each of these hours before it."""
    stream = b"".join(payload for _, payload in blocks(path))
    _, first_ms, last_ms = map(int, path.stem.split("-"))
    for sequence, hour in enumerate(sorted(hours, reverse=True), 2):
        shift_ms, shifted = hour * 3600_000, b""
        for kind, payload in records(stream):
            if kind in (pb.PROFILE_RECORD_STARTED, pb.PROFILE_RECORD_INTERVAL):
                message = (pb.ProfileStarted if kind == pb.PROFILE_RECORD_STARTED else pb.ProfileInterval).FromString(payload)
                [field] = [field.name for field, _ in message.ListFields() if field.name.endswith("unix_ns")]
                setattr(message, field, getattr(message, field) - shift_ms * 10**6)
                payload = message.SerializeToString()
            shifted += bytes([kind, 128 | len(payload) & 127, len(payload) >> 7]) + payload
        rests = [struct.pack("<IQ", len(part), (last_ms - shift_ms) * 10**6) + part for part in (shifted, b"")]
        path.with_name(f"{sequence:010}-{first_ms - shift_ms}-{last_ms - shift_ms}.seg").write_bytes(
            path.read_bytes()[:16] + b"".join(struct.pack("<I", zlib.crc32(rest)) + rest for rest in rests))
    path.unlink()


@pytest.mark.slow
def test_a_dump_of_twenty_hours_has_a_timeline_from_which_one_can_be_picked(page):
    shutil.copytree(FIXTURES / "recorder/state-1", "state")
    repeat_segment(segments()[0], range(21))
    sonde("-H", f"exec:{SONDED} --stdio --state-dir state", "recorder", "dump", "--to", "2026-12-25T16:01:01Z", "-o", "page.html")
    page.visit("page.html")
    each = Profile(FIXTURES / "recorder/state-1.folded").total
    assert page["summary"].text.startswith(f"{21 * each} samples") and "recorded for 20 h" in page["summary"].text
    assert "22:00\nDec 25\n02:00" in page["axis"].text and " gaps of " in page["quality"].text
    page["strip"].send_keys(Keys.HOME)
    page.settle()
    assert page["range"].text.startswith("20:00:58 – ") and page["summary"].text.startswith(f"{each} samples")


@pytest.fixture
def proxy():
    """Starts a proxy that has a server below /tools/sonde/, and returns that URL."""
    class Forward(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            assert self.path.startswith("/tools/sonde/")
            connection = http.client.HTTPConnection("127.0.0.1", self.server.behind)
            connection.request("GET", self.path.removeprefix("/tools/sonde"), headers=dict(self.headers))
            reply = connection.getresponse()
            self.send_response(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.read())
            connection.close()

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        def forward_to(behind):
            server.behind = behind.port
            return f"http://127.0.0.1:{server.server_port}/tools/sonde/"

        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield forward_to
        server.shutdown()


@pytest.mark.slow
@needs_root
def test_units_and_containers_are_filtered_below_a_proxys_prefix(serve, start, agent, busy, chain, proxy, home):
    os.kill(busy, signal.SIGSTOP)
    container = "0123456789abcdef" * 4
    with cgroup("shop.service") as unit:
        boxed = unit.with_name(f"docker-{container}.scope")
        boxed.mkdir()
        pids = [start(*within(group, shutil.copy(chain, name))).pid for group, name in ((unit, "./shop"), (boxed, "./boxed"))]
        run(*agent.client, "recorder", "start", "-F", 199, "--cgroup", unit.parent)
        for pid in pids:
            wait_for_cpu(pid, 0.1)
            os.kill(pid, signal.SIGSTOP)
        home.open(proxy(serve(target=("--cgroup", unit.parent))))
        for text, pid in zip(("shop.service", container[:12]), pids):
            home["#filter"].send_keys(Keys.CONTROL, "a", Keys.NULL, text)
            assert home.pids() == [pid]
        home["#recorders button"].click()
        for label, thread in ("shop.service", "shop"), (container[:12], "boxed"):
            with home.graph() as page:
                page["threads"].find_element(By.XPATH, f".//option[starts-with(., '{label}')]").click()
                page["scroller"].send_keys(Keys.DOWN, Keys.DOWN)
                assert page["status"].text.startswith(f"{thread} · Total 100.0%") and f"in {label}" in page["summary"].text
        home.browser.execute_script("sessionStorage.clear()")
        home.browser.refresh()
        with home.graph() as page:
            wait_until(lambda: f"in {container[:12]}" in page["summary"].text)


@pytest.mark.slow
def test_firefox_profiles_a_process_and_keeps_the_view(serve, busy, firefox):
    def in_graph(script):
        wait_until(lambda: " to " in firefox.call("WebDriver:GetTitle"), "a graph")
        firefox.call("WebDriver:SwitchToFrame", id=0)
        result = firefox.run(script)
        firefox.call("WebDriver:SwitchToFrame", id=None)
        return result

    firefox.call("WebDriver:Navigate", url=serve().url)
    wait_until(lambda: firefox.text(".comm") == "chain")
    firefox.run("document.querySelector('#seconds').value = 1; document.querySelector('.process').click()")
    in_graph("document.querySelector('#invert').click()")
    wait_until(lambda: "inverted" in firefox.call("WebDriver:GetCurrentURL"))
    firefox.call("WebDriver:Refresh")
    wait_until(lambda: in_graph("return document.querySelector('#invert').ariaPressed") == "true")
