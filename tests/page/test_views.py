"""What the live page and the report have in common, tested on both."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from h2scope.config.rules import parse_rules
from h2scope.wire import codes
from tests.support.page_traffic import HOSTILE, HOSTILE_AS_SHOWN, WATCH, Stage, address


@pytest.fixture(scope="module")
def incident():
    with Stage() as stage:
        stage.play_incident()
        stage.proxy.wait_for("finding")
        yield stage


@pytest.fixture(scope="module", params=["live", "report"])
def url(request, incident, tmp_path_factory):
    return address(request.param, incident, tmp_path_factory.mktemp("report"))


def ended_rows(page):
    return page.locator(".row.stream").filter(has=page.locator(".mark"))


def test_findings_come_first_with_their_reasons_and_lead_to_the_timeline(visit, url, incident):
    page = visit(url)
    card = page.locator(".finding").first
    kind = card.locator(".kind").inner_text()
    advice = [finding["advice"].replace("`", "").split("\n")[0] for finding in incident.proxy.findings(kind=kind)]
    assert card.locator(".advice .line").first.inner_text() in advice
    if card.get_attribute("open") is None:
        card.locator("summary").first.click()
    expect(card.locator(".reasons li").first).to_be_visible()
    assert card.bounding_box()["y"] < page.locator("#timeline").bounding_box()["y"]
    card.get_by_role("button", name="Show on the timeline").click()
    expect(page.locator("#rows")).to_be_focused()
    expect(page.locator(".row.stream[aria-selected=true]")).to_be_in_viewport()


def test_filters_by_method_code_and_sender(visit, url):
    page = visit(url)
    methods = ended_rows(page).locator(".method")
    expect(methods).to_have_count(3)
    page.get_by_label("Method").fill("pUT")
    expect(methods).to_have_text(["Store/Put", "Store/Put"])
    page.get_by_label("Sender").select_option("client")
    expect(ended_rows(page)).to_contain_text(["INTERNAL_ERROR"])
    page.get_by_label("Code").select_option("STREAM_CLOSED")
    expect(page.locator("#rows")).to_contain_text("Nothing matches")
    page.get_by_role("button", name="Clear filters").click()
    page.get_by_label("Code").select_option("STREAM_CLOSED")
    expect(methods).to_have_text(["Store/Watch"])


def test_a_reset_shows_its_frames_and_offers_its_rule(visit, url):
    page = visit(url, permissions=["clipboard-read", "clipboard-write"])
    page.locator(".row.stream", has_text="Store/Watch").click()
    steps = page.locator("#detail .step")
    expect(steps.locator("b")).to_have_text(["HEADERS", "DATA", "HEADERS", "DATA", "RST_STREAM"])
    assert [step.get_attribute("data-from") for step in steps.all()] == ["client"] * 2 + ["upstream"] * 3
    expect(steps.last).to_contain_text("STREAM_CLOSED")
    page.get_by_role("button", name="Copy rule").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    rule = page.evaluate("navigator.clipboard.readText()")
    assert WATCH in rule and "STREAM_CLOSED" in rule
    assert len(parse_rules(rule.encode(), "copied").rules) == 1


def test_the_keyboard_reaches_everything(visit, url):
    page = visit(url)
    chosen = page.locator(".row[aria-selected=true]")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    expect(ended_rows(page)).to_have_count(3)
    press("Tab", "Enter", "Home", "n")
    expect(chosen).to_contain_text("INTERNAL_ERROR")
    assert page.locator("#rows").get_attribute("aria-activedescendant") == chosen.get_attribute("id")
    press("ArrowLeft", "ArrowLeft")
    expect(chosen).to_have_attribute("aria-expanded", "false")
    expect(ended_rows(page)).to_have_count(2)
    press("/", *"watch", "Enter", "End")
    expect(page.locator("#detail h3")).to_have_text(WATCH)
    expect(page.get_by_role("button", name="Copy rule")).to_be_visible()
    press("Enter", "Tab")
    expect(page.get_by_role("button", name="Copy rule")).to_be_focused()


def test_dragging_on_the_axis_zooms_and_a_range_undoes_it(visit, url):
    page = visit(url)
    expect(ended_rows(page)).to_have_count(3)
    page.locator("#axis").scroll_into_view_if_needed()
    box = page.locator("#axis").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 9)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 50, box["y"] + 9)
    page.mouse.up()
    expect(page.locator("#ranges [aria-pressed=true]")).to_have_count(0)
    page.get_by_role("button", name="All", exact=True).click()
    expect(page.locator("#ranges [aria-pressed=true]")).to_have_text("All")
    expect(ended_rows(page)).to_have_count(3)


def test_the_theme_follows_the_system_until_one_is_picked(visit, url):
    page = visit(url, color_scheme="dark")

    def brightness():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))

    assert brightness() < 50
    page.get_by_role("button", name="Light").click()
    assert brightness() > 200


@pytest.mark.parametrize("view", ["live", "report"])
def test_markup_and_escapes_from_the_wire_stay_text(start, visit, view, tmp_path):
    stage = start(Stage())
    stage.play_hostile_text()
    # A path is logged whole only if it has no more than two segments.
    ends = stage.connect()
    stream = ends.call(f"/{HOSTILE}")
    ends.answer(stream)
    ends.finish(stream, codes.UNAVAILABLE, quote(HOSTILE))
    stage.proxy.wait_for("call", status="UNAVAILABLE")
    page = visit(address(view, stage, tmp_path))
    page.locator(".row.stream", has_text="UNAVAILABLE").click()
    expect(page.locator("#detail h3")).to_have_text(f"/{HOSTILE_AS_SHOWN}")
    expect(page.locator(".row[aria-selected=true] .method")).to_have_text(f"/{HOSTILE_AS_SHOWN}")
    expect(page.locator("#detail .message")).to_have_text(HOSTILE_AS_SHOWN)
    page.locator(".row.connection", has_text="#1").click()
    expect(page.locator("#detail .step")).to_contain_text([HOSTILE_AS_SHOWN])
    expect(page.get_by_role("button", name="Copy rule")).to_be_visible()
    assert page.evaluate("[document.images.length, document.scripts.length, window.ran]") == [0, 2, None]
    assert not {"\x1b", "\u202e"} & set(page.locator("main").text_content())
