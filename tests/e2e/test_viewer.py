"""The questions that the page answers: functions, matches, changes, and views that can be shared."""
import itertools
import json
from pathlib import Path

import pytest
from browsers import browser, firefox, page, resize  # noqa: F401
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select
from support import FIXTURES, sonde, wait_until
from test_timeline import JOB, strip, write_input  # noqa: F401

RECURSIVE = """\
app;main;walk;walk;walk;hash 30
app;main;walk;visit;walk;hash 20
app;main;walk;visit 10
app;main;hash 15
job;run;walk 25
"""
LONG_NAME = ("std::vector<int, std::allocator<int> > shop::Cart<" + ", ".join(["std::pair<int, long>"] * 45) +
             ">::price<double>(shop::Item const&, int (*)(char)) const")


def write_lines(path):
    """A script's function at three lines, one of which calls itself."""
    write_input(path, [(JOB, "x", {0: 1})], slot_ns=0, mappings=["python", "", 0, 0, 0, 3, "/lib/libz.so", "", 0, 0, 0, 0],
                functions=["price (shop.py)", "", "/srv/app/shop.py", "deflate", "", ""],
                locations=[0, 1, 1, 0, 2, 1, 0, 3, 1, 1, 4, 1], lines=[0, 10, 0, 20, 0, 30, 1, 0],
                stacks=[-1, 0, 0, 0, 1, 1, -1, 2, 3, 3], samples=[0, 2, "", 6, 0, 0, 0, 3, "", 1, 0, 0, 0, 4, "", 3, 0, 0])


def test_the_table_has_the_figures_of_the_report_and_sorts(page):
    page.open(RECURSIVE)
    reported = json.loads(sonde("report", "--json", "page.html").stdout)["functions"]
    assert sorted(page.table("functions")) == sorted(
        f"{row['self_percent']:.1f}% {row['total_percent']:.1f}% {row['name']}".removeprefix("0.0% ") for row in reported)

    def order_after(column):
        page.browser.find_element(By.CSS_SELECTOR, f"[data-sort={column}] button").click()
        return [row.split()[-1] for row in page.table("functions")]

    assert page.table("functions")[0] == "65.0% 65.0% hash"
    assert order_after("total") == ["walk", "main", "hash", "visit", "run"]
    assert order_after("name") == order_after("name")[::-1] == ["hash", "main", "run", "visit", "walk"]


def test_callers_and_callees_count_a_recursion_once(page):
    page.open(RECURSIVE)
    page["functions"].find_element(By.XPATH, ".//button[.='walk']").click()
    assert page["facts"].text == "Self 25.0% (25 samples) · Total 85.0% (85 samples)"
    assert page.table("callers") == ["60.0% main", "30.0% walk", "25.0% run", "20.0% visit"]
    assert page.table("callees") == ["50.0% hash", "30.0% walk", "30.0% visit"]
    page["callees"].find_element(By.XPATH, ".//button[.='hash']").click()
    assert page.table("callers") == ["50.0% walk", "15.0% main"] and not page["callees"].is_displayed()


def test_a_scripts_frame_has_its_own_colour_its_path_and_its_lines(page):
    write_lines("input.html")
    sonde("report", "input.html", "-o", "page.html")
    page.visit("page.html")
    assert page["legend"].text.split() == ["native", "script"]
    red, green, blue, _ = page.colour(2, 0.8)
    assert blue > green and page.colour(2, 0.1)[2] < page.colour(2, 0.1)[1]
    assert page.tooltip(3, 0.6).startswith("price (shop.py)\npython · /srv/app/shop.py:20\n")
    page.pointer(1, 0.5).click().perform()
    assert page.table("lines") == ["60.0% shop.py:10", "60.0% 60.0% shop.py:20", "10.0% 40.0% shop.py:30"]


def test_a_comparison_leads_with_time_and_leaves_noise_grey(page):
    def compare(parse, send, *options):
        for name, counts in ("old", (2000, 2000)), ("new", (parse, send)):
            write_input(f"{name}.html", [(JOB, f"main;{function}", {0: count})
                                         for function, count in zip(("parse", "send"), counts)])
        sonde("diff", "old.html", "new.html", *options, "-o", "page.html")
        page.visit("page.html")
        return [(red > blue + 20) - (blue > red + 20) for red, _, blue, _ in (page.colour(2, 0.1), page.colour(2, 0.9))]

    assert compare(4000, 4000) == [1, 1]
    assert page["summary"].text == "40.0 s → 80.0 s of CPU time: 2.0× as much"
    page["shares"].click()
    assert page.tooltip(2, 0.1).endswith("Change +0.00 points same")
    assert compare(3000, 1890) == [1, 0]
    assert page.tooltip(2, 0.1) == "parse\nOld 20.0 s 50.0%\nNew 30.0 s 61.3%\nChange +10.0 s 50.0% more"
    assert page.tooltip(2, 0.9).endswith("−1.10 s within noise")
    assert page.table("functions")[0] == "+10.0 s +10.0 s parse"
    # Where the counts are themselves time, the period tells how many samples they stand for.
    for name in "old", "new":
        sonde("report", f"{name}.html", "-o", f"{name}.pb.gz")
    sonde("diff", "old.pb.gz", "new.pb.gz", "--value", "cpu", "-o", "page.html")
    page.visit("page.html")
    assert page.tooltip(2, 0.9).endswith("within noise") and page.tooltip(2, 0.1).endswith("50.0% more")


@pytest.mark.slow
def test_a_view_outlasts_a_reload_and_goes_back_step_by_step(page, strip):
    def view():
        page.settle()
        return page.name(3, 0.95), page["search"].get_attribute("value"), strip.range(), page["matched"].text

    strip.open()
    views = [view()]
    page.pointer(2, 0.3).click().perform()
    page.pointer(3, 0.1).click().perform()
    views.append(view())
    page.press("/", "copy")
    views.append(view())
    strip.drag(0.02, 0.28)
    assert view() == ("load", "copy", "12:00:00 – 12:00:06 (6 s)", "100.0% matched")
    last, url = view(), page.browser.current_url
    page.browser.refresh()
    assert view() == last
    for earlier in views[:0:-1]:
        page.browser.back()
        assert view() == earlier
    page.browser.get("about:blank")
    page.browser.get(url)
    assert view() == last
    page.browser.get(url.split("#")[0] + "#zooms=1.zz.-4_x&range=5-99999&threads=77&frame=9999&sort=%00&widths=?")
    assert view()[::2] == views[0][::2]


@pytest.mark.slow
def test_a_long_name_shows_its_method_module_and_share_and_can_be_copied(page):
    write_input("input.html", [(JOB, "x", {0: 7})], mappings=["/lib/libshop.so", "", 0, 0, 0, 0],
                functions=[LONG_NAME, "", ""], locations=[0, 1, 1])
    sonde("report", "input.html", "-o", "page.html")
    resize(page.browser, 600, 500)
    page.visit("page.html")
    page.press(Keys.DOWN, Keys.DOWN)
    status = page["status"]
    assert len(LONG_NAME) > 1000 and all(part in status.text for part in ("Cart<…>::price", "Total 100.0%", "libshop.so"))
    assert status.get_property("scrollHeight") <= status.get_property("clientHeight")
    page.press("c", "/")
    page["search"].send_keys(Keys.CONTROL, "v")
    assert page["search"].get_attribute("value") == LONG_NAME
    name, origin, total, *_ = page.tooltip(1, 0.9).split("\n")
    assert ("Cart<…>::price" in name, origin, total) == (True, "libshop.so", "Total 100.0% 7 samples")
    box = page["tooltip"].rect
    assert box["x"] >= 0 and box["x"] + box["width"] <= 600 and box["y"] + box["height"] <= 500


@pytest.mark.slow
def test_a_wall_clock_profile_has_a_timeline_and_inverts_to_the_reports_shares(page):
    sonde("record", "--mode", "wall", "-o", "page.html", "--", "sh", "-c", "sleep 0.3; sleep 0.1")
    page.visit("page.html")
    assert page["timeline"].is_displayed() and page["scale"].text.startswith("wall time")
    hottest = json.loads(sonde("report", "--json", "page.html").stdout)["functions"][0]
    page.press("i")
    lines = page.tooltip(1, 0.05).split("\n")
    assert lines[0] == hottest["name"] and abs(float(lines[-1].split()[1][:-1]) - hottest["self_percent"]) < 0.11


@pytest.mark.slow
def test_every_match_of_a_thinly_spread_function_can_be_reached(page):
    page.open("app;main;busy 100000\n" + "".join(f"app;main;caller{i:03};copy {1 + (i == 77)}\n" for i in range(300)))
    plain = page.colour(1, 0.0005, down=17)
    page.press("/", "copy")
    assert page["matched"].text == "0.30% matched" and page.table("functions") == ["0.30% 0.30% copy"]
    assert page.colour(1, 0.0005, down=17) not in (plain, page.colour(1, 0.5, down=17)), "an underline leads there"
    page.press(Keys.ENTER)
    assert (page["step"].text, page.name(2, 0.5), page.name(3, 0.5)) == ("1 of 300", "caller077", "copy")
    page["previous"].click()
    assert (page["step"].text, page.name(2, 0.5)) == ("300 of 300", "caller299")


@pytest.mark.slow
def test_the_header_follows_the_thread_and_the_zoom_outlasts_a_change_of_view(page):
    page.open(RECURSIVE)
    Select(page["threads"]).select_by_visible_text("app (75.0%)")
    assert page["summary"].text == "75 samples in app"
    page["search"].send_keys("/visit|app/")
    page.pointer(4, 0.3).click().perform()
    assert page["status"].text.startswith("visit · Total 40.0%")
    for button, row, names in [("invert", 1, ["hash", "visit"]), ("split", 1, ["hash", "visit"]),
                               ("invert", 3, ["visit", "visit"]), ("split", 4, ["visit", "visit"])]:
        page[button].click()
        assert [page.name(row, across) for across in (0.1, 0.9)] == names and page["matched"].text == "40.0% matched"
    page["invert"].click()
    assert page["within"].text == "Zoomed to visit" and page.tooltip(1, 0.1) == "hash\nSelf 26.7% 20 samples"


def test_a_page_of_the_first_release_is_read_whole():
    sonde("report", FIXTURES / "pages/page-1.html.gz", "-o", "again.html", "-o", "out.folded")
    sonde("report", "again.html", "-o", "again.folded")
    assert Path("out.folded").read_text() == Path("again.folded").read_text() == (FIXTURES / "pages/page-1.folded").read_text()


def write_many(path, names, depth):
    with open(path, "w") as out:
        out.writelines(f"app;main;{';'.join(stack)} {1 + at % 3}\n"
                       for at, stack in enumerate(itertools.product([f"f{i}" for i in range(names)], repeat=depth)))


def test_a_large_page_is_packed_and_reads_back_in_sonde_and_in_the_browser(page):
    write_many("many.folded", 8, 6)
    sonde("report", "many.folded", "-o", "page.html")
    assert '{"version":2,' in Path("page.html").read_text() and Path("page.html").stat().st_size < 2.5e6
    assert sonde("report", "page.html", "-o", "-").stdout == Path("many.folded").read_text()
    page.visit("page.html")
    assert page["summary"].text == "524,287 samples"
    page.press("/", "f7")
    assert page["matched"].text == f"{100 * (1 - (7 / 8) ** 6):.1f}% matched"


@pytest.mark.slow
def test_firefox_shows_zooms_searches_and_goes_back(firefox):
    Path("in.folded").write_text(RECURSIVE)
    sonde("report", "in.folded", "-o", "page.html")
    firefox.call("WebDriver:Navigate", url=Path("page.html").resolve().as_uri())
    firefox.press(Keys.DOWN * 4 + Keys.ENTER)
    assert firefox.text("#status").startswith("walk · Total 60.0%") and "main" in firefox.text("#callers")
    assert firefox.run("return document.querySelector('#canvas').getContext('2d').getImageData(9, 62, 1, 1).data[3]")
    firefox.press("/hash")
    firefox.call("WebDriver:Refresh")
    assert firefox.text("#matched") == "65.0% matched" and firefox.text("#status").startswith("walk ·")
    firefox.call("WebDriver:Back")
    wait_until(lambda: firefox.text("#matched") == "")
