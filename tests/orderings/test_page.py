import functools

import pytest
from playwright.sync_api import expect

from buglab.report.orderings_page import render_orderings

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}


@pytest.fixture(scope="module")
def open_page(open_page, five, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "orderings.html"
    path.write_text(render_orderings(five), encoding="utf-8")
    return functools.partial(open_page, path)


@pytest.fixture(scope="module")
def shared_page(open_page):
    return open_page()


@pytest.fixture
def page(shared_page):
    shared_page.get_by_role("button", name="As written", exact=True).click()
    return shared_page


@pytest.fixture
def loop(five):
    return next(iter(five.loops.values()))


def shown(page):
    names = page.locator(".lines .name").all_inner_texts()
    assert (names[0], names[-1]) == ("line 10", "line 17")  # these stay in place
    return " ".join(names[1:-1]), page.inner_text('[data-show="label"]').partition(",")[0]


def middle(locator):
    box = locator.bounding_box()
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def test_the_keyboard_moves_a_line_and_its_measured_curve_is_drawn(page, loop):
    page.focus('[data-statement="0"]')
    page.keyboard.press("ArrowDown")
    assert shown(page) == ("forward zero_grad backward clip step", "equivalent")
    page.keyboard.press("ArrowDown")
    assert shown(page) == ("forward backward zero_grad clip step", "silent")
    assert "zero-grad-after-backward" in page.inner_text(".result")
    assert page.locator("tr[data-broken] th").all_inner_texts() == [loop.rules[3].text]
    assert page.locator(".edge[data-broken] title").all_text_contents() == [loop.rules[3].text]

    run = next(run for run in loop.runs if run.order == [1, 2, 0, 3, 4])
    curves = [loop.series[side["loss"]].y for side in (loop.reference_curves, run.curves)]
    assert curves[0] != curves[1]
    page.wait_for_function(
        "ys => String(document.querySelectorAll('.plot')[1].data?.map(l => l.y)) === String(ys)",
        arg=curves,
    )
    page.keyboard.press("End")
    assert shown(page) == ("forward backward clip step zero_grad", "equivalent")


def test_the_mouse_drags_a_line(page):
    start, end = (middle(page.locator(f'[data-statement="{index}"]')) for index in (2, 0))
    page.mouse.move(**start)
    page.mouse.down()
    page.mouse.move(**end, steps=6)
    page.mouse.up()
    assert shown(page) == ("backward zero_grad forward clip step", "crash")
    assert "NameError" in page.inner_text(".result") and page.url.endswith("#loop-1:20134")
    assert page.locator(".raised .name").all_inner_texts() == ["backward"]


def test_each_example_shows_its_own_behaviour(page, loop):
    for index, behaviour in enumerate(loop.classes):
        row = page.locator(f'[data-behaviour="{index}"]')
        row.get_by_role("button").press("Enter")
        names = " ".join(loop.statements[i].name for i in behaviour.example)
        assert shown(page) == (names, behaviour.verdict)
        expect(row).to_have_attribute("aria-current", "true")


def test_the_page_has_a_verdict_for_every_order_and_its_rules_agree(page):
    seen = page.evaluate(
        """() => {
          const orders = (rest) => rest.length ? rest.flatMap((first) =>
            orders(rest.filter((other) => other !== first)).map((tail) => first + tail)) : [""];
          return orders([..."01234"]).map((order) => {
            history.replaceState(null, "", `#loop-1:${order}`);
            dispatchEvent(new Event("hashchange"));
            const verdict = document.querySelector("[data-show=label]").textContent.split(",")[0];
            return `${verdict} ${Boolean(document.querySelector("[data-broken]"))}`;
          });
        }"""
    )
    tally = {each: seen.count(each) for each in seen}
    assert tally == {"equivalent false": 3, "silent true": 52, "crash true": 65}


def test_the_users_code_stays_text(page):
    assert "</script><img src=x" in page.inner_text('[data-statement="3"]')
    assert page.evaluate("window.hacked") is None


def test_a_link_opens_its_order_on_a_phone_where_a_finger_moves_lines(open_page):
    page = open_page("#loop-1:01243", **PHONE)
    assert shown(page) == ("zero_grad forward backward step clip", "silent")
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_label("Move clip up").tap()
    expect(page.locator(".tools").get_by_text("equivalent")).to_be_in_viewport()
    assert shown(page) == ("zero_grad forward backward clip step", "equivalent")

    start, end = (middle(page.locator(f'[data-statement="{index}"] .grip')) for index in (3, 2))
    finger = page.context.new_cdp_session(page)
    for kind, points in (("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])):
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_url("**#loop-1:01324")
    assert shown(page) == ("zero_grad forward clip backward step", "silent")
