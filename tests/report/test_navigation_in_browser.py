"""Finding a trial and getting back."""

import dataclasses

import pytest

from buglab.report.outputs import write_outputs

pytestmark = pytest.mark.slow

MUTANTS = (
    *("zero-grad-missing", "zero-grad-after-backward", "clip-after-step", "no-grad-missing"),
    *("loss-accumulated", "step-bypasses-scaler", "scheduler-before-step", "eval-mode-missing"),
)
LAPTOP, PHONE = ({"width": width, "height": 600} for width in (1280, 360))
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
        if row.mutant == "zero-grad-missing":
            row.why += " In the end the loss may turn NaN."
    page = open_page(write_outputs(results, tmp_path_factory.mktemp("navigation")))
    yield page
    page.close()


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size(LAPTOP)
    shared_page.evaluate("document.querySelector('[data-filter-reset]').click(); scrollTo(0, 0)")
    return shared_page


def found(page):
    return page.locator("[data-section]:visible .mistake > a").all_inner_texts()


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
        ("diverge", {"step-bypasses-scaler"}),
        ("out of memory", {"loss-accumulated"}),
        ("fp16 crash", {"zero-grad-after-backward"}),
        ("amp", set(MUTANTS)),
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


@pytest.mark.parametrize(("place", "focused"), [(".filters", "input"), ("#mutants", "h2")])
def test_show_all_passes_the_focus_on(page, place, focused):
    page.fill("[name=text]", "leak")
    page.press(f"{place} [data-filter-reset]", "Enter")
    assert len(found(page)) == len(MUTANTS)
    assert page.locator(f"{place} {focused}:focus").count() == 1


def test_the_headings_stay_above_their_columns(page):
    cell = page.locator("[data-section=loss-accumulated] .cell").last
    cell.evaluate("e => e.scrollIntoView({block: 'center'})")
    heading = page.locator("#crib thead th", has_text="fp16")
    assert heading.evaluate(IN_SIGHT) and cell.evaluate(IN_SIGHT)


def test_a_phone_shows_the_whole_bar_the_matching_cell_and_the_selected_tab(page):
    page.set_viewport_size(PHONE)
    assert all(link.evaluate(IN_SIGHT) for link in page.locator(".bar nav a, .bar button").all())
    page.fill("[name=text]", "fp16")
    page.locator("td > a:not(.passed-over)").first.click()
    page.wait_for_function("document.activeElement.matches('article')")
    tab = page.locator("article:focus [aria-selected=true]")
    assert tab.inner_text().startswith("amp fp16") and tab.evaluate(IN_SIGHT)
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
    page.wait_for_function("document.activeElement.matches('#clip-after-step .proof[open]')")
    assert page.locator(".proof:focus .reading").is_visible()
    assert found(page) == ["loss-accumulated"]
    if clears_the_filter:
        page.click("#mutants [data-filter-reset]")
    go_back_to(page, link)
    assert link.evaluate(TOP) == pytest.approx(top, abs=1)
    assert found(page) == ["loss-accumulated"]
