"""The page's lanes and waits, in a real browser."""
import pytest
from browsers import browser, firefox, page, resize  # noqa: F401
from pathlib import Path
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from support import FIXTURES, sonde
from wait_captures import service

GUTTER, AXIS, LANE = 170, 18, 18


class Lanes:
    def __init__(self, page, **options):
        self.page = page
        sonde("report", service(**options), "-o", "page.html")
        page.visit("page.html")

    def place(self, lane, across):
        self.page.settle()
        width = self.page["lane-canvas"].rect["width"]
        return GUTTER + (width - GUTTER) * across, AXIS + (lane + 0.5) * LANE

    def pointer(self, lane, across):
        (x, y), box = self.place(lane, across), self.page["lane-canvas"].rect
        actions = ActionChains(self.page.browser, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(box["x"] + x, box["y"] + y)
        return actions

    def state(self, lane, across):
        """The legend's word for the colour there, or None."""
        return self.page.browser.execute_script(
            """const [canvas, x, y] = arguments, [r, g, b] = canvas.getContext('2d').getImageData(x, y, 1, 1).data;
            return [...document.querySelectorAll('#lane-legend li')].find(
                item => item.firstChild.style.backgroundColor === `rgb(${r}, ${g}, ${b})`)?.textContent""",
            self.page["lane-canvas"], *self.place(lane, across))

    def functions(self):
        self.page.settle()
        return [row.split()[-1] for row in self.page.table("functions")]


def test_a_wait_leads_to_its_waker_and_what_that_was_doing(page):
    lanes = Lanes(page)
    assert [lanes.state(*place) for place in [(0, 0.26), (1, 0.26), (2, 0.505), (3, 0.6)]] == [
        "running", "blocked", "disk wait", "idle"]
    assert page.table("wait-groups")[:2] == ["80.0 ms 2 a lock look_up", "40.0 ms 1 the disk fsync"]
    lanes.pointer(1, 0.26).click().perform()
    assert page["wait-heading"].text == "80.0 ms waiting for a lock" and "At 12:00:01.000" in page["wait-facts"].text
    assert page["wait-stacks"].text.split("\n") == [
        "server (2)", "pthread_mutex_lock", "look_up", "serve",
        "Woken by refresher (1)", "pthread_mutex_unlock", "refresh_cache", "main"]
    page["meanwhile"].click()
    assert page.table("functions")[:2] == ["75.0% 75.0% rebuild_index", "25.0% 25.0% log"]
    assert page["summary"].text.startswith("80 samples")

    page["idle"].click()
    assert (page["lane-count"].text, lanes.state(1, 0.6), lanes.state(1, 0.26)) == ("3 of 6 threads", None, "blocked")
    assert not {"epoll_wait", "usleep", "pthread_cond_wait"} & set(lanes.functions())
    assert {"pthread_mutex_lock", "fsync"} <= set(lanes.functions())
    lanes.pointer(1, 0.4).click_and_hold().perform()
    lanes.pointer(1, 0.6).release().perform()
    assert "fsync" in lanes.functions() and "pthread_mutex_lock" not in lanes.functions()
    assert lanes.state(2, 0.53) == "disk wait" and lanes.state(2, 0.45) is None


@pytest.mark.slow
def test_keys_the_list_and_the_address_reach_every_wait(page):
    lanes = Lanes(page)
    page["wait-groups"].find_elements(By.TAG_NAME, "button")[1].click()
    assert page["wait-stacks"].text.split("\n") == ["<b>saver (3)", "fsync", "</script>", "save", "Woken by a timer"]
    assert not page["meanwhile"].is_displayed()
    page["idle"].click()
    page["lane-scroller"].send_keys(Keys.UP)
    assert page["wait-heading"].text == "80.0 ms waiting for a lock"
    page.press(Keys.RIGHT)
    page["meanwhile"].click()
    page.browser.refresh()
    assert page["within"].text == "What refresher (1) was doing during the 60.0 ms from 12:00:03.000"
    page.press(Keys.ESCAPE, Keys.ESCAPE)
    assert page["wait-groups"].is_displayed() and page["within"].text == ""
    lanes.pointer(1, 0.26).perform()
    assert "refresher (1) refresh_cache" in page["tooltip"].text
    page.press("l")
    assert not page["waits"].is_displayed()


@pytest.mark.slow
def test_a_page_made_from_a_page_has_the_waits_and_one_without_has_no_lanes(page):
    Lanes(page)
    sonde("report", "page.html", "-o", "again.html")
    page.visit("again.html")
    page["wait-groups"].find_element(By.TAG_NAME, "button").click()
    page["meanwhile"].click()
    assert page.table("functions")[0].endswith("rebuild_index")
    sonde("report", FIXTURES / "stored/capture-1.sonde", "-o", "cpu.html")
    page.visit("cpu.html")
    assert not any(page[name].is_displayed() for name in ("waits", "lanes", "idle"))


@pytest.mark.slow
def test_a_thousand_threads_are_drawn_only_where_they_are_seen(page):
    lanes = Lanes(page, pool=1000, pool_waits=125)
    assert page["lane-count"].text == "1,003 threads" and lanes.state(1, 0.26) == "blocked"
    assert page.table("wait-groups")[0] == "80.0 ms 2 a lock look_up" and "are not shown" in page["wait-note"].text
    page.browser.execute_script("""const {prototype} = CanvasRenderingContext2D, {fillText} = prototype;
        window.labels = new Set();
        prototype.fillText = function(text, ...rest) { labels.add(text); fillText.call(this, text, ...rest); };
        arguments[0].scrollTop = 1e6""", page["lane-scroller"])
    page.settle()
    labels = [label for label in page.browser.execute_script("return [...labels]") if label.startswith("pool")]
    assert "pool (1099)" in labels and len(labels) < 20


@pytest.mark.slow
def test_a_phone_has_room_for_the_lanes_and_the_graph(page):
    resize(page.browser, 390, 800)
    Lanes(page)
    assert min(page[name].rect["height"] for name in ("lane-scroller", "wait-list", "scroller")) > 100
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_firefox_shows_a_wait(firefox):
    sonde("report", service(), "-o", "page.html")
    firefox.call("WebDriver:Navigate", url=Path("page.html").resolve().as_uri() + "#wait=0&showsWaker=1")
    assert firefox.text("#wait-heading") == "80.0 ms waiting for a lock"
    assert firefox.text("#functions tbody .name") == "rebuild_index"
