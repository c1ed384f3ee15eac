"""Finding a trial and getting back, on a matrix with more columns than a phone can show."""

import dataclasses

import pytest

from buglab.report.outputs import write_outputs

MUTANTS = (
    *("zero-grad-missing", "zero-grad-after-backward", "clip-after-step", "no-grad-missing"),
    *("loss-accumulated", "step-bypasses-scaler", "scheduler-before-step", "eval-mode-missing"),
)
LAPTOP, TABLET, PHONE = ({"width": width, "height": 600} for width in (1280, 1000, 360))
# Whether a tap on its middle would reach it, so that it is neither off the screen nor covered.
IN_SIGHT = """e => {
    const box = e.getBoundingClientRect();
    const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return e.contains(top) && box.x >= 0 && box.right <= innerWidth;
}"""
TOP = "e => Math.round(e.getBoundingClientRect().top)"


@pytest.fixture(scope="module")
def shared_page(open_page, results_of, tmp_path_factory):
    results = results_of(*MUTANTS)
    for row in results.results:
        for run in row.runs:
            run.curves = {}  # or following a link would load plotly
            run.measures.leak = run.measures.leak and dataclasses.replace(
                run.measures.leak, slope=0
            )
    columns = {(row.loop, row.precision) for row in results.results if row.runs}
    for items in (results.experiments, results.results):
        spiral = [item for item in items if item.loop == "spiral"]
        for number in range(13 - len(columns)):
            items += [dataclasses.replace(item, loop=f"variant-{number}") for item in spiral]
    page = open_page(write_outputs(results, tmp_path_factory.mktemp("wide")))
    yield page
    page.close()


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size(LAPTOP)
    shared_page.evaluate("document.querySelector('[data-filter-reset]').click(); scrollTo(0, 0)")
    return shared_page


def found(page):
    return page.locator("[data-section]:visible > th").all_inner_texts()


def go_back_to(page, link):
    page.go_back()
    page.wait_for_function("e => e === document.activeElement", arg=link.element_handle())


@pytest.mark.parametrize(
    ("text", "mutants"),
    [
        ("zero_grad", {"zero-grad-missing", "zero-grad-after-backward"}),
        ("memory", {"no-grad-missing", "loss-accumulated"}),
        ("leak", {"loss-accumulated"}),
        ("nan", {"step-bypasses-scaler"}),
        ("eak", set()),
    ],
)
def test_the_search_finds_code_and_symptoms(page, text, mutants):
    page.fill("[name=text]", text)
    assert set(found(page)) == mutants


def test_a_search_for_what_was_measured_picks_the_trial_that_showed_it(page):
    page.fill("[name=text]", "zero-grad-missing skips")
    (cell,) = page.locator("[data-section]:visible td > a:not(.passed-over)").all()
    assert cell.get_attribute("href") == "#zero-grad-missing--amp-cpu-fp16"


def test_each_harm_on_the_first_screen_filters_to_as_many_mutants_as_it_counts(page):
    counted = {}
    for button in page.locator(".harms button").all():
        assert button.evaluate(IN_SIGHT)
        button.click()
        counted[button.locator("span").inner_text()] = found(page)
        assert len(found(page)) == int(button.locator("b").inner_text())
    assert counted["memory"] == ["no-grad-missing", "loss-accumulated"]
    assert page.inner_text("h1").startswith(f"{sum(map(len, counted.values()))} of 8 ")
    page.click(".harms [aria-pressed=true]")
    assert len(found(page)) == len(MUTANTS)


def test_thirteen_columns_fit_on_a_laptop(page):
    headings = page.locator(".matrix-headings th").all()
    assert len(headings) == 14 and all(heading.evaluate(IN_SIGHT) for heading in headings)
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth).length"
    assert page.locator(".matrix td > *").evaluate_all(cut) == 0


@pytest.mark.parametrize("viewport", [TABLET, PHONE])
def test_the_headings_stay_above_their_columns(page, viewport):
    page.set_viewport_size(viewport)
    cell = page.locator("[data-section=clip-after-step] td").last
    cell.evaluate("e => { e.scrollIntoView({inline: 'end'}); scrollBy(0, -70); }")
    page.wait_for_function("document.querySelector('.matrix-headings').scrollLeft > 0")
    heading = page.locator(".matrix-headings th").last
    assert page.locator(".matrix-frame thead").evaluate(TOP) < 0
    assert heading.evaluate(IN_SIGHT) and cell.evaluate(IN_SIGHT)
    assert heading.bounding_box()["x"] == pytest.approx(cell.bounding_box()["x"], abs=1)


def test_a_phone_shows_the_whole_bar_the_matching_column_and_the_selected_tab(page):
    page.set_viewport_size(PHONE)
    assert all(link.evaluate(IN_SIGHT) for link in page.locator(".bar nav a, .bar button").all())
    page.select_option("[name=loop]", "variant-5")
    page.locator(".filters").evaluate("e => e.scrollIntoView()")
    cell = page.locator("td > a:not(.passed-over)").first
    assert cell.evaluate(IN_SIGHT)
    cell.click()
    page.wait_for_function("document.activeElement.matches('article')")
    tab = page.locator("article:focus [aria-selected=true]")
    assert tab.inner_text().startswith("variant-5") and tab.evaluate(IN_SIGHT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_back_returns_the_focus_to_the_cell(page):
    cell = page.locator("td > a[href='#clip-after-step--amp-cpu-bf16']")
    cell.press("Enter")
    page.wait_for_function("document.activeElement.id === 'clip-after-step'")
    go_back_to(page, cell)
    page.keyboard.press("ArrowRight")
    assert page.evaluate("document.activeElement.hash") == "#clip-after-step--amp-cpu-fp16"


@pytest.mark.parametrize("clears_the_filter", [False, True])
def test_following_a_claim_keeps_the_filter_and_back_returns_to_it(page, clears_the_filter):
    page.fill("[name=text]", "leak")
    page.click(".bar a[href='#claims']")
    link = page.locator("#claims a[href^='#clip-after-step--']").first
    link.scroll_into_view_if_needed()
    top = link.evaluate(TOP)
    link.press("Enter")
    page.wait_for_function("document.activeElement.id === 'clip-after-step'")
    assert page.locator("#clip-after-step h3").evaluate(IN_SIGHT)
    assert found(page) == ["loss-accumulated"]
    if clears_the_filter:
        page.click("#mutants [data-filter-reset]")
    go_back_to(page, link)
    assert link.evaluate(TOP) == pytest.approx(top, abs=1)
    assert found(page) == ["loss-accumulated"]
