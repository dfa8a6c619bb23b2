"""Real browsers, and the flame graph as a reader drives it. All tests of a run share one Chromium."""
import atexit
import functools
import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By
from support import TIMEOUT_S, sonde, wait_until

ROW_HEIGHT = 20
HOSTILE = "</script><b>"
SETTLE = """const done = arguments[arguments.length - 1], again = () => requestAnimationFrame(
    () => document.querySelector('[aria-busy=true]') ? again() : done());
    requestAnimationFrame(again)"""


@functools.cache
def chromium():
    folder = tempfile.mkdtemp(prefix="sonde-chromium-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chromium-browser")
    flags = """headless disable-gpu disable-quic no-first-run disable-background-networking
        disable-component-update disable-sync disable-dev-shm-usage window-size=1200,800""".split()
    for flag in [*flags, f"user-data-dir={folder}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument("--" + flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    options.accept_insecure_certs = True  # the tests' own
    # A sandboxed frame keeps this zone, whatever set_zone() gives the page around it.
    service = Service(shutil.which("chromedriver"), env={**os.environ, "TZ": "Asia/Tokyo"})
    driver = webdriver.Chrome(service=service, options=options)
    atexit.register(driver.quit)
    return driver


def resize(browser, width, height):
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride",
                            {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False})


def set_zone(browser, zone):
    browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": zone})


@pytest.fixture
def browser():
    driver = chromium()
    resize(driver, 1400, 800)
    set_zone(driver, "UTC")
    yield driver
    driver.get("about:blank")
    # A script error, or a request that a page's policy had to block, would show here.
    assert [entry for entry in driver.get_log("browser") if entry["level"] == "SEVERE" and entry["source"] != "network"] == []


class Page:
    def __init__(self, browser):
        self.browser = browser

    def visit(self, path):
        self.browser.get(Path(path).resolve().as_uri())
        self.settle()

    def open(self, *texts, options=()):
        """Shows one folded profile, or the comparison of two."""
        paths = [Path(f"<i>{index}") for index in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_text(text)
        sonde("report" if len(texts) == 1 else "diff", *paths, *options, "-o", "page.html")
        self.visit("page.html")

    def __getitem__(self, name):
        return self.browser.find_element(By.ID, name)

    def settle(self):
        self.browser.execute_async_script(SETTLE)

    def pointer(self, row, across):
        """A move to a row in view, at a fraction of the graph's width."""
        self.settle()
        box = self["canvas"].rect
        actions = ActionChains(self.browser, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(
            box["x"] + box["width"] * across, box["y"] + (row + 0.5) * ROW_HEIGHT)
        return actions

    def tooltip(self, row, across):
        self.pointer(row, across).perform()
        return self["tooltip"].text

    def name(self, row, across):
        return self.tooltip(row, across).split("\n")[0]

    def colour(self, row, across, down=2):
        self.settle()
        return tuple(self.browser.execute_script(
            """const [canvas, x, y] = arguments;
            return [...canvas.getContext('2d').getImageData(canvas.width * x, y, 1, 1).data]""",
            self["canvas"], across, row * ROW_HEIGHT + down))

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def table(self, name):
        """Each row's cells, joined."""
        return self.browser.execute_script(
            "return [...arguments[0].tBodies[0].rows].map(row => [...row.cells].map(c => c.textContent).join(' ').trim())",
            self[name])


@pytest.fixture
def page(browser):
    return Page(browser)


class Firefox:
    """Driven through its own protocol, Marionette, as Debian has no geckodriver."""

    def __init__(self, start):
        folder = Path("firefox").resolve()
        folder.mkdir()
        # Whatever it would ask of the network goes to a port of this machine that is closed.
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            proxy = {"network.proxy.type": 1, **{f"network.proxy.{kind}{key}": value for kind in ("http", "ssl")
                     for key, value in (("", "127.0.0.1"), ("_port", closed.getsockname()[1]))}}
        preferences = {"marionette.port": 0, "network.proxy.failover_direct": False, "network.trr.mode": 5,
                       "network.proxy.allow_bypass": False, "network.dns.disablePrefetch": True, **proxy}
        (folder / "user.js").write_text(
            "".join(f"user_pref({json.dumps(key)}, {json.dumps(value)});\n" for key, value in preferences.items()))
        self.process = start("firefox-esr", "--headless", "--marionette", "--no-remote", "--profile", folder,
                             env={**os.environ, "HOME": str(folder)})
        port = folder / "MarionetteActivePort"
        wait_until(lambda: port.exists() and port.read_text())
        self.stream = socket.create_connection(("127.0.0.1", int(port.read_text())), TIMEOUT_S).makefile("rwb")
        self.receive()
        self.call("WebDriver:NewSession")
        self.call("WebDriver:SetWindowRect", width=1400, height=900)

    def receive(self):
        return json.loads(self.stream.read(int(b"".join(iter(lambda: self.stream.read(1) or b":", b":")))))

    def call(self, command, **parameters):
        text = json.dumps([0, 0, command, parameters]).encode()
        self.stream.write(b"%d:%s" % (len(text), text))
        self.stream.flush()
        _, _, error, result = self.receive()
        assert not error, error
        return result.get("value") if isinstance(result, dict) else result

    def run(self, script):
        self.call("WebDriver:ExecuteAsyncScript", script=SETTLE, args=[])
        return self.call("WebDriver:ExecuteScript", script=script, args=[])

    def text(self, selector):
        return self.run(f"return document.querySelector({json.dumps(selector)})?.textContent")

    def press(self, keys):
        self.call("WebDriver:PerformActions", actions=[{"type": "key", "id": "keys", "actions": [
            {"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]}])

    def quit(self):
        self.call("Marionette:Quit")
        self.process.wait(TIMEOUT_S)
        self.stream.close()


@pytest.fixture
def firefox(start):
    driver = Firefox(start)
    yield driver
    driver.quit()
