import dataclasses
import re

import pytest
from findings import find

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.report.outputs import write_outputs
from buglab.report.script_pages import write_diff_page

pytestmark = pytest.mark.slow

MUTANTS = ("zero-grad-missing", "zero-grad-after-backward", "train-mode-missing", "inference-mode")
PHONE = {"width": 360, "height": 740}
SCRIPT = """
import torch
torch.manual_seed(0)
model, x = torch.nn.Linear(3, 1), torch.randn(8, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def report(results_of, tmp_path_factory):
    return write_outputs(results_of(*MUTANTS), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def page(open_page, report):
    """Shared, since loading plotly takes seconds. A test clears any filter that it sets."""
    return open_page(report)


def shown(page, selector):
    return page.locator(f"{selector}:visible").evaluate_all("all => all.map(each => each.id)")


def drawn_lines(page, within):
    plot = page.locator(f"{within} .plot:visible").first
    plot.scroll_into_view_if_needed()
    plot.locator(".js-line").first.wait_for(state="attached")
    return plot.evaluate("e => e.data.filter(line => line.name).map(line => [line.name, line.y])")


def test_the_first_screen_has_the_answer_and_needs_no_plotly(open_page, report):
    page = open_page(report, viewport=PHONE, color_scheme="dark")
    assert page.inner_text("h1").split("\n") == [
        "3 of 3 mistakes were silent.",
        "2 of those looked normal or better.",
    ]
    cell = page.locator(".crib td > a").first
    assert cell.inner_text().startswith("silent, looks normal")
    assert cell.bounding_box()["y"] < PHONE["height"]
    assert page.evaluate("typeof Plotly") == "undefined"
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    background = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    page.get_by_role("button", name="Light theme").click()
    assert (dark, page.evaluate(background)) == ("rgb(23, 24, 27)", "rgb(253, 252, 250)")
    page.close()


def test_a_cell_leads_to_its_trial_whose_charts_then_draw(page, results_of):
    trial = "#train-mode-missing--amp-cpu-bf16"
    page.click(f".crib a[href='{trial}']")
    page.wait_for_selector(trial)
    (row, _) = results_of("train-mode-missing", precision="bf16").results
    lines = dict(drawn_lines(page, trial))
    assert list(lines) == ["reference", "mutant"]
    assert lines["mutant"] == row.runs[0].curves[row.telling_curve].y
    assert page.locator("#inference-mode [data-drawn]").count() == 0


def test_filters_narrow_the_crib_sheet_and_the_sections(page):
    page.select_option("[name=verdict]", "crash")
    assert page.locator(".crib [data-section]:visible").count() == 1
    assert shown(page, ".panel") == ["zero-grad-after-backward--amp-cpu-fp16"]
    page.fill("[name=text]", "spiral")
    assert page.inner_text("[role=status]") == "0 matches"
    page.click("[data-filter-reset]")
    page.fill("[name=text]", "MODE missing")
    assert shown(page, "article") == ["train-mode-missing"]
    page.click("[data-filter-reset]")
    assert shown(page, "article") == list(MUTANTS)


def test_the_keyboard_reaches_any_trial(page):
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.name") == "text"
    for key in ["Tab"] * 4 + ["ArrowDown", "ArrowRight", "Enter"]:
        page.keyboard.press(key)
    page.wait_for_selector("#zero-grad-after-backward--amp-cpu-fp32")
    page.wait_for_function("document.activeElement.id === 'zero-grad-after-backward'")
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert page.url.endswith("#zero-grad-after-backward--amp-cpu-bf16")
    assert shown(page, "#zero-grad-after-backward .panel") == [page.url.partition("#")[2]]


def test_the_slider_moves_the_decision_boundary(page):
    page.click("[role=tab][href='#zero-grad-missing--spiral-cpu-fp32']")
    block = page.locator("#zero-grad-missing--spiral-cpu-fp32 .boundaries")
    pictures = "e => [...e.querySelectorAll('canvas')].map(canvas => canvas.toDataURL())"
    block.scroll_into_view_if_needed()
    block.get_by_text("after update 300").wait_for()
    last = block.evaluate(pictures)
    block.locator("input").press("Home")
    block.get_by_text("after update 300").wait_for(state="detached")
    assert len({*last, *block.evaluate(pictures)}) == 4


def test_every_link_has_one_target(page):
    ids = page.locator("[id]:not(.plot *)").evaluate_all("all => all.map(each => each.id)")
    links = page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href').slice(1))")
    assert len(ids) == len(set(ids)) and set(links) <= set(ids)


def test_the_printed_crib_sheet_is_legible_and_cuts_nothing_short(open_page, results_of, tmp_path):
    results = results_of()
    statement = f"total = accumulate({', '.join(f'argument_{n}' for n in range(12))})"
    results.results = [dataclasses.replace(row, runs=[]) for row in results.results]
    for row in (row for row in results.results if row.mutant == "loss-logged"):
        first, rest = statement.split("argument_6")
        row.patch = f"@@ -1,2 +0,0 @@\n-{first}\n-    argument_6{rest}\n"
    page = open_page(write_outputs(results, tmp_path), viewport={"width": 726, "height": 1000})
    page.emulate_media(media="print")  # at the width of A4, less the margins
    assert page.locator("#crib [data-section]:visible").count() == 23
    assert page.inner_text("[data-section=loss-logged] .source code") == statement
    pixels = "all => all.map(each => parseFloat(getComputedStyle(each).fontSize))"
    assert min(page.locator("#crib tbody :is(a, span, code)").evaluate_all(pixels)) * 72 / 96 >= 7.5
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight)"
    assert page.locator("#crib tbody :is(th, td)").evaluate_all(cut) == []
    page.add_style_tag(content="#claims { display: none }")
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type\s*/Page\b", page.pdf(format=paper))) == 2
    page.close()


def test_a_user_s_text_stays_text(open_page, own_results, hostile, tmp_path):
    page = open_page(write_outputs(own_results(hostile), tmp_path), viewport=PHONE)
    assert page.locator("img").count() == 0 and page.evaluate("window.hacked") is None
    assert "{{ 7*7 }}" in page.inner_text("#tests .patch del")
    assert page.locator("#tests dt").evaluate_all("all => all.map(e => e.firstChild.data)") == [
        *("Missed: 1 ", "Caught: 1 ", "Not reached: 1 ", "Timed out: 1 ")
    ]
    assert page.locator("#claims").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.close()


def test_the_page_of_a_diff_overlays_both_runs(open_page, trace_of, hostile, tmp_path):
    old, new = (Run(trace_of(s)) for s in (SCRIPT, SCRIPT.replace("optimizer.zero_grad()", "")))
    path = tmp_path / "diff.html"
    write_diff_page(path, [("old.py", old), (hostile, new)], compare(old, new), find(new))
    page = open_page(path)
    assert page.inner_text("h1") == "The runs first differ at update 2: gradient."
    assert "gradient-reused" in page.inner_text("#findings")
    lines = dict(drawn_lines(page, "#curves"))
    # The loss leads, and it shows the second update's gradient one update later.
    assert lines["old"][:2] == lines["new"][:2] and lines["old"][2] != lines["new"][2]
    assert page.locator("img").count() == 0
    page.close()


def test_charts_print_whole_although_they_were_never_scrolled_to(open_page, trace_of, tmp_path):
    old, new = (Run(trace_of(s)) for s in (SCRIPT, SCRIPT.replace("0.1", "0.2")))
    write_diff_page(tmp_path / "diff.html", [("a", old), ("b", new)], compare(old, new), [])
    page = open_page(tmp_path / "diff.html", viewport={"width": 1600, "height": 100})
    page.wait_for_function("!document.querySelector('.plot:not([data-drawn])')")
    # Printing narrows the page with no `resize` event, so nothing is drawn again.
    page.emulate_media(media="print")
    page.add_style_tag(content="main { width: 400px }")
    overhang = """all => all.map(line => line.getBoundingClientRect().right
        - line.closest(".plot").getBoundingClientRect().right)"""
    assert max(page.locator(".js-line").evaluate_all(overhang)) <= 0
    page.close()
