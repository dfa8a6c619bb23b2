"""The HTML flame graph in a real browser, driven by pointer and keyboard."""

import pytest
from browsers import HOSTILE, ROW_HEIGHT, browser, page  # noqa: F401
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select

FOLDED = f"""\
app;main;{HOSTILE};copy 20
app;main;{HOSTILE};{HOSTILE} 10
app;main;parse;copy 20
app;main;parse;read_[k] 30
<img src=x>;[truncated];copy 20
"""


def test_names_stay_text(page):
    page.open(FOLDED)
    assert page["title"].text == "<i>0"
    assert page.name(1, 0.1) == "<img src=x>"
    assert page.tooltip(3, 0.35) == f"{HOSTILE}\nTotal 30.0% 30 samples\nSelf 0.0% 0 samples"
    assert page.browser.find_elements(By.CSS_SELECTOR, "b, i, img") == []


def test_a_click_zooms_and_the_button_resets(page):
    page.open(FOLDED)
    assert page.name(3, 0.95) == "parse"
    page.pointer(3, 0.35).click().perform()
    assert [page.name(row, 0.95) for row in (2, 3, 4)] == ["main", HOSTILE, "copy"]
    page["reset"].click()
    assert page.name(3, 0.95) == "parse"


def test_search_highlights_and_counts_each_sample_once(page):
    page.open(FOLDED)
    hostile, parse = page.colour(3, 0.35), page.colour(3, 0.95)
    page.press("/", HOSTILE)
    assert page["matched"].text == "30.0% matched"
    assert page.colour(3, 0.35) == hostile
    assert page.colour(3, 0.95) != parse
    for query, result in [("COPY", "60.0% matched"), ("/^(copy|read)$/", "90.0% matched"),
                          ("/(/", "not a valid regex"), ("absent", "no match")]:
        page.press(Keys.ESCAPE, "/", query)
        assert page["matched"].text == result
    page.press(Keys.ESCAPE)
    assert page.colour(3, 0.95) == parse


def test_the_inverted_view_starts_from_the_running_function(page):
    page.open(FOLDED)
    page["invert"].click()
    assert page.tooltip(1, 0.3) == "copy\nSelf 60.0% 60 samples"
    assert {page.name(2, across) for across in (0.1, 0.3, 0.5)} == {HOSTILE, "parse", "[truncated]"}
    assert [page.name(row, 0.75) for row in (1, 2, 3, 4)] == ["read", "parse", "main", "app"]


def test_the_thread_filter_rescales_the_graph_and_the_search(page):
    page.open(FOLDED)
    page.press("/", "copy")
    Select(page["threads"]).select_by_visible_text("app (80.0%)")
    assert page.tooltip(1, 0.05).startswith("app\nthread\nTotal 100.0% 80 samples")
    assert page["matched"].text == "50.0% matched"
    page["split"].click()
    assert page.name(1, 0.05) == "main"


@pytest.mark.slow
def test_the_keyboard_alone_moves_and_zooms(page):
    page.open(FOLDED)
    page.press(*[Keys.DOWN] * 4)
    assert page["status"].text.startswith("parse · Total 50.0%")
    page.press(Keys.LEFT, Keys.ENTER)
    assert page.name(3, 0.95) == HOSTILE
    page.press(Keys.BACKSPACE)
    assert page["status"].text.startswith("main ·")
    page.press(Keys.ESCAPE, "i")
    assert page.name(1, 0.05) == "copy"


@pytest.mark.slow
def test_kinds_of_frame_differ_in_colour_in_both_themes(page):
    page.open(FOLDED)
    assert page["legend"].text.split() == ["native", "kernel", "truncated"]
    places = [(1, 0.9), (2, 0.9), (4, 0.9), (2, 0.15)]
    colours = [page.colour(*place) for place in places]
    paper = page.browser.find_element(By.TAG_NAME, "body").value_of_css_property
    before = paper("background-color")
    page["theme"].click()
    assert paper("background-color") != before
    assert len({*colours, *(page.colour(*place) for place in places)}) == 8


def test_a_comparison_shows_code_that_vanished(page):
    page.open("v1;main;gone 400\nv1;main;same 600\n", "v2;main;added 400\nv2;main;same 600\n")
    assert page.tooltip(2, 0.3) == (
        "gone\nOld 400 samples 40.0%\nNew 0 samples 0.0%\nChange −400 samples gone")
    added, gone = page.colour(2, 0.15), page.colour(2, 0.35)
    assert added[0] > added[2] and gone[0] < gone[2]
    Select(page["widths"]).select_by_value("new")
    assert page.name(2, 0.3) == "added"


def test_an_empty_profile_says_so(page):
    page.open("")
    page.press("i", Keys.DOWN, Keys.ENTER, "/", "x")
    assert page["empty"].text == "There are no samples in this profile."


@pytest.mark.slow
def test_a_hundred_thousand_nodes_in_stacks_a_thousand_deep(page):
    chain = ";".join(f"f{depth}" for depth in range(999))
    page.open("".join(f"t;root{i:03};{chain} 1\n" for i in range(125)))
    page.browser.execute_script("arguments[0].scrollTop = 1e6", page["scroller"])
    last_row = page["canvas"].rect["height"] / ROW_HEIGHT - 1
    assert page.name(last_row, 0.5) == "f998"
    page.press("i", "/", "root00")
    assert page.name(1, 0.5) == "f998"
    assert page["matched"].text == "8.0% matched"
