import dataclasses
import io

import pytest
from rich.console import Console

from buglab.lab.claims.cases import cases_of
from buglab.report.crib_sheet import best_example, crib_sheet_of
from buglab.report.markdown import summary_markdown
from buglab.report.outputs import write_outputs
from buglab.report.patches import edited_statement
from buglab.report.terminal import print_table
from buglab.report.wording import Tally


def line_of(results, name):
    return next(line for line in crib_sheet_of(results).core_lines if line.name == name)


def test_a_line_has_one_loop_s_verdict_in_each_precision(results_of):
    line = line_of(results_of(), "zero-grad-after-backward")
    assert {cell.case.row.loop for cell in line.cells} == {"amp"}
    assert list(map(str, line.cells)) == [
        *["silent, looks broken: no gradient on 144 of 144 updates"] * 2,
        "crash: raises AssertionError",
    ]


def test_a_cell_without_a_trial_says_why_and_one_from_another_loop_names_it(results_of):
    fp32, bf16, _ = line_of(results_of(), "scheduler-per-epoch").cells
    assert fp32.where == "on onecycle"
    assert str(bf16).startswith("does not apply: the script already steps the schedule")


@pytest.mark.parametrize(
    "words",
    [
        "silent, looks better only on spiral (Adam with clipping)",
        "dormant: the GradScaler is disabled, so the loss is never scaled",
    ],
)
def test_a_verdict_has_its_condition_or_its_reason_beside_it(conditions_results, words):
    console = Console(file=io.StringIO(), width=1000)
    print_table(conditions_results, console)
    assert words in console.file.getvalue()
    assert words in summary_markdown(conditions_results).replace("**", "")


def test_the_summary_opens_with_the_crib_sheet_and_names_the_eight(conditions_results):
    summary = summary_markdown(conditions_results)
    headings = [line[3:] for line in summary.splitlines() if line.startswith("## ")]
    assert [each.split()[0] for each in headings[:4]] == ["Crib", "Adam", "What", "Further"]
    assert summary.count(" ★ |") == 8
    assert "| Call `scaler.scale(loss).backward()`. |" in summary


def test_the_headline_counts_the_mistakes_that_have_a_line(results_of):
    results = results_of()
    first = next(row for row in results.results if row.verdict == "silent")
    results.results.append(dataclasses.replace(first, mutant="again", same_as=first.mutant))
    sheet = crib_sheet_of(results)
    mistakes = [line for line in sheet.core_lines if line.lead.row.group == "core"]
    assert len(mistakes) == Tally(results).mistakes == 20
    assert sheet.not_run["again"] == f"it is the same patch as {first.mutant}"


def test_a_further_mistake_names_only_the_loop_whose_figures_it_quotes(conditions_results):
    lines = crib_sheet_of(conditions_results).further_lines
    (cell,) = next(line.cells for line in lines if line.name == "lr-too-high")
    assert cell.case.row.loop.split("-")[0] in cell.where and " and " not in cell.where


def test_a_mistake_opens_on_the_trial_where_it_does_most(results_of):
    cases = cases_of(results_of("clip-after-step"))
    clipped = [case.reference.measures.steps_clip_bound for case in cases]
    measures = best_example(cases).reference.measures
    assert clipped[0] == 2 and measures.steps_clip_bound > measures.steps / 2


def test_each_device_gets_a_row_of_its_own(results_of, open_page, tmp_path):
    results = results_of("zero-grad-after-backward", loop="amp")
    for items in (results.experiments, results.results):
        items[:] = [item for item in items if item.device == "cpu"]
        items += [dataclasses.replace(item, device="cuda") for item in items]
    page = open_page(write_outputs(results, tmp_path))
    row = page.locator("#crib tbody tr", has=page.locator(".device", has_text="cuda"))
    assert row.locator(".cell a").evaluate_all("all => all.map(a => a.hash)") == [
        f"#zero-grad-after-backward--amp-cuda-{each}" for each in ("fp32", "bf16", "fp16")
    ]
    assert "| cpu fp16 | cuda fp32 |" in summary_markdown(results)
    page.close()


@pytest.mark.parametrize(
    ("hunk", "edit"),
    [
        ("@@ -1,2 +1,2 @@\n-a()\n b()\n+a()\n", ("moved", "a()")),
        ("@@ -1,2 +1 @@\n-with a():\n-    b()\n+b()\n", ("deleted", "with a():")),
        ("@@ -1,3 +1,3 @@\n-a(1,\n+a(2,\n   3)\n b()\n", ("changed", "a(1, 3)")),
        ("@@ -1 +1,2 @@\n a()\n+b()\n", ("added", "b()")),
    ],
)
def test_the_edited_statement_is_quoted_whole(hunk, edit):
    assert edited_statement(hunk) == edit
