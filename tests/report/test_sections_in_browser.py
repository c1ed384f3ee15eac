"""What a reader sees of a test score, a missing shard, several seeds and the less common proofs."""

import copy
import dataclasses

import pytest

from buglab.comparison import Cause
from buglab.lab.results import Change, Effect, PrintedNumber, Series, Shard
from buglab.lab.sentences import sentence_of
from buglab.report.outputs import write_outputs

STATUSES = {
    "zero-grad-missing": "missed",
    "clip-after-step": "caught",
    "train-mode-missing": "caught",
    "eval-mode-missing": "timeout",
    "clip-before-backward": "not reached",
}
PRINTED = PrintedNumber("val", "update", Series([6, 12], [1.5, 0.5]), Series([6, 12], [1.25, 0.75]))


@pytest.fixture(scope="module")
def page(open_page, results_of, tmp_path_factory):
    results = results_of(*STATUSES, loop="amp", precision="fp16")
    results.results = [row for row in results.results if row.runs]
    results.tests_command, results.shards = "pytest -q", [Shard(1, 3), Shard(3, 3)]
    rows = {row.mutant: row for row in results.results}

    several = rows["train-mode-missing"]
    several.runs += [copy.deepcopy(several.runs[0]) for _ in range(4)]
    several.effect = Effect(5, 0.25, 0.125, 0.375)
    rows["clip-after-step"].effect = Effect(5, 0.125, -0.25, 0.5)
    rows["eval-mode-missing"].changes = [Change(6, Cause.PRINTED, "", "val 1.5", "val 1.25")]
    rows["eval-mode-missing"].printed = PRINTED
    wandering = rows["clip-before-backward"]
    wandering.changes = [Change(1, Cause.REPEATABILITY, mutant="a change in the weights")]
    wandering.runs = [dataclasses.replace(wandering.runs[0], seed=1)]
    for name, row in rows.items():
        row.tests_status, row.tests_hint = STATUSES[name], "def test_it(buglab): ..."
        row.sentence = sentence_of(row, results.experiments[0])
    page = open_page(write_outputs(results, tmp_path_factory.mktemp("sections")))
    yield page
    page.close()


def test_the_first_screen_names_the_missing_shard(page):
    notice = page.get_by_role("alert")
    assert notice.inner_text() == "Shard 2/3 is missing. These results are incomplete."
    assert notice.evaluate("e => e.getBoundingClientRect().bottom + scrollY < innerHeight")
    page.emulate_media(media="print")
    assert notice.is_visible()
    page.emulate_media(media="screen")


def test_the_score_leads_to_each_miss_and_a_test_that_would_catch_it(page):
    score = "The tests caught 2 of 4 mutants (50%), and never reached 1."
    assert f"{score} Outside the score: 1 timed out." in page.inner_text(".answer")
    assert "tests: missed" in page.inner_text("[data-section=zero-grad-missing] td > a")
    page.get_by_role("link", name=score).click()
    assert page.inner_text(":target h2") == score
    assert page.locator(".miss h3").all_inner_texts() == ["Missed: zero-grad-missing"]
    assert "zero_grad" in page.inner_text(".miss del")
    assert page.inner_text(".miss samp") == "def test_it(buglab): ..."


@pytest.mark.parametrize(
    ("mutant", "words", "spans_zero"),
    [
        ("train-mode-missing", "0.125 to 0.375). The mutant's loss is reliably higher", False),
        ("clip-after-step", "-0.25 to 0.5). The interval includes zero", True),
    ],
)
def test_an_interval_is_drawn_on_the_side_of_zero_that_it_states(page, mutant, words, spans_zero):
    seeds = page.locator(f"#{mutant} .seeds")
    assert words in seeds.inner_text()
    span, zero = (seeds.locator(line).bounding_box() for line in (".range", ".zero"))
    assert (span["x"] < zero["x"]) == spans_zero and zero["x"] < span["x"] + span["width"]


def test_only_a_label_from_one_seed_says_so(page):
    labels = (f"#{name} .sentence .verdict" for name in ("zero-grad-missing", "train-mode-missing"))
    assert list(map(page.inner_text, labels)) == [
        "silent, looks worse (1 seed)",
        "silent, looks worse",
    ]
    assert page.inner_text("#train-mode-missing .sentence").endswith(
        "5 seeds the loss looks worse."
    )


def test_skipped_updates_are_in_the_verdict(page):
    assert "The scaler skips 102 of 144 updates" in page.inner_text("#zero-grad-missing .sentence")
    assert "scaler" not in page.inner_text("#clip-before-backward .sentence")


def test_curves_from_a_stand_in_seed_say_so(page):
    assert "On example seed 1" in page.inner_text("#clip-before-backward .sentence")
    assert page.locator("#clip-before-backward .stand-in").is_visible()
    assert page.locator(".stand-in").count() == 1


def test_the_timeline_outlines_the_call_that_moved(page):
    outlined = page.locator("#clip-after-step .odd .call b").all_inner_texts()
    assert "clip" in outlined and "step" not in outlined


def test_the_printed_number_leads_the_charts_when_it_is_what_differs(page):
    chart = page.locator("#eval-mode-missing .chart.large")
    chart.scroll_into_view_if_needed()
    chart.locator(".js-line").first.wait_for(state="attached")
    assert chart.locator("figcaption").inner_text() == "The number shown as “val”"
    drawn = chart.locator(".plot").evaluate("e => e.data.map(line => line.y)")
    assert drawn == [PRINTED.reference.y, PRINTED.mutant.y]
