"""The page of `sonde serve`, in a real browser."""
import os
import signal

from fleet import SECRET, busy, no_proxy, start_recorder  # noqa: F401
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select
from support import wait_for_cpu, wait_until
from test_browser import HOSTILE, browser  # noqa: F401
from test_serve import OURS, guarded, serve  # noqa: F401


def test_the_page_takes_a_token_ranks_processes_and_shows_a_graph(serve, start, agent, busy, guarded,
                                                                  browser, work):
    os.kill(busy, signal.SIGSTOP)  # leaves a core to the browser
    rename = f"open('/proc/self/comm', 'w').write({HOSTILE!r})\nwhile True: pass"
    idle = start("sh", "-c", "read line", work, stdin=-1).pid
    hostile = start("/usr/bin/python3", "-c", rename, work).pid
    wait_for_cpu(hostile, 0.1)
    start_recorder(agent, hostile)
    server = serve(*guarded, target=OURS)

    def find(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    def sign_in(token):
        wait_until(find("#token").is_displayed)
        find("#token").clear()
        find("#token").send_keys(token + "\n")

    def graph_holds(text):
        wait_until(find("#graph").is_displayed, "a graph")
        browser.switch_to.frame(find("iframe"))
        wait_until(lambda: browser.execute_script("return document.readyState == 'complete'"))
        wait_until(lambda: "sample" in find("#summary").text)
        assert find("#canvas").is_displayed() and not find("#empty").is_displayed()
        assert text in find("#threads").get_attribute("textContent")
        assert browser.execute_script("return origin") == "null"
        browser.switch_to.default_content()

    browser.get(server.url)
    sign_in("wrong")
    wait_until(lambda: find("#problem").text == "That is not the token.")
    sign_in(SECRET)
    wait_until(find("#filter").is_displayed)
    browser.refresh()
    wait_until(find("#filter").is_displayed)
    find("#filter").send_keys(str(work))
    wait_until(lambda: "%" in find(f"[data-pid='{hostile}'] .cpu").text)
    order = browser.execute_script(
        "return [...document.querySelectorAll('[data-pid]')].map(row => +row.dataset.pid)")
    assert order.index(hostile) < order.index(idle) and os.getpid() not in order
    assert find(f"[data-pid='{hostile}'] .comm").text == HOSTILE

    Select(find("#seconds")).select_by_value("60")
    before = agent.status()["captures"]
    find(f"[data-pid='{hostile}'] button").click()
    assert find("#headline").text == f"Sampling {HOSTILE}"
    wait_until(lambda: agent.status()["captures"] == before + 1)
    find("#cancel").click()
    wait_until(lambda: agent.status()["captures"] == before)

    Select(find("#seconds")).select_by_value("1")
    find(f"[data-pid='{hostile}'] button").click()
    graph_holds(HOSTILE)
    find("#recorders button").click()
    graph_holds(HOSTILE)
    assert not browser.find_elements(By.TAG_NAME, "b")
    assert [entry for entry in browser.get_log("browser") if "401" not in entry["message"]] == []
    browser.get("about:blank")
