"""Writes the four files of a lab run: the page, the summary, the CSV table and the JSON."""

import csv
import dataclasses
import io
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from buglab.lab.claims import Judgement, judge_claims
from buglab.lab.claims.cases import Case, cases_of, listed, setting_of
from buglab.lab.claims.judging import Reading
from buglab.lab.results import Measures, Results, Row
from buglab.lab.sentences import has_example_seed
from buglab.output_files import PAGE_NAME, Output, lab_outputs, replace_outputs, require_replaceable
from buglab.report import results_file, sections, symptoms, wording
from buglab.report.charts import Charts
from buglab.report.crib_sheet import (
    LoopNames,
    best_example,
    conditions_map,
    crib_sheet_of,
    final_losses,
    loss_or_reason,
)
from buglab.report.html import render_page
from buglab.report.markdown import summary_markdown
from buglab.report.patches import edited_statement, patch_lines
from buglab.report.printable import printable
from buglab.report.results_file import missing_shards
from buglab.suite.score import score_of

_ROW_COLUMNS = (
    *("loop", "mutant", "device", "precision", "verdict", "looks", "first_step", "file", "line"),
    *("tests", "cell", "entry", "group", "tests_status", "sentence", "reason"),
)
_RUN_COLUMNS = tuple(field.name for field in dataclasses.fields(Measures) if field.name != "leak")


def write_outputs(results: Results, out: Path, *, with_results: bool = True) -> Path:
    """Write the page, the tables and, if asked, `results.json`. Returns the path of the page."""
    renderers = {
        Output.RESULTS: results_file.dumps,
        Output.RESULTS_TABLE: as_csv,
        Output.SUMMARY: summary_markdown,
        Output.PAGE: lab_page,
    }
    files = lab_outputs(out, with_results=with_results)
    require_replaceable(files)
    replace_outputs({path: renderers[kind](results) for path, kind in files.items()})
    return out / PAGE_NAME


def as_csv(results: Results) -> str:
    references = {setting_of(each): each.references for each in results.experiments}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_ROW_COLUMNS, "cause", "rules", "reference_final_loss", *_RUN_COLUMNS])
    for row in results.results:
        reference = row.reference or next(iter(references.get(setting_of(row), ())), None)
        cells = [
            *(getattr(row, name) for name in _ROW_COLUMNS),
            row.changes[0].cause if row.changes else None,
            " ".join(row.rules),
            reference and reference.measures.final_loss,
            *(getattr(row.runs[0].measures, name) if row.runs else None for name in _RUN_COLUMNS),
        ]
        writer.writerow(map(_escape_formula, cells))
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def lab_page(results: Results) -> str:
    sheet, cases, charts = crib_sheet_of(results), cases_of(results), Charts()
    judgements = judge_claims(results)
    lines = sheet.core_lines + sheet.further_lines
    trials: dict[str, list[Case]] = defaultdict(list, {line.name: [] for line in lines})
    scripts = [case.experiment.variant_of or case.row.loop for case in cases]
    for _, case in sorted(zip(scripts, cases, strict=True), key=lambda p: scripts.index(p[0])):
        trials[case.row.mutant].append(case)
    skipped: dict[str, list[Row]] = defaultdict(list)
    used = {setting_of(case.row) for case in cases}
    for row in results.results:
        if row.verdict == "skipped" and setting_of(row) in used:
            skipped[row.mutant].append(row)
    return render_page(
        "lab/page.html",
        charts,
        results=results,
        subject=listed(each.loop for each in results.experiments if not each.built_in),
        tally=wording.Tally(results),
        score=score_of(results),
        missing_shards=missing_shards(results),
        sheet=sheet,
        loop_names=LoopNames(results),
        trials=trials,
        skipped=skipped,
        sections=sections,
        conditions=conditions_map(results),
        claims=judgements,
        by_reading=_by_reading,
        claim_counts=Counter(judgement.outcome for judgement in judgements),
        by_symptom=symptoms.symptom_index([case for own in trials.values() for case in own]),
        silent_by_harm=symptoms.silent_by_harm(results),
        anchors=sections.Anchors(),
        wording=wording,
        symptoms=symptoms,
        best_example=best_example,
        loss_or_reason=loss_or_reason,
        final_losses=final_losses,
        has_example_seed=has_example_seed,
        patch_lines=patch_lines,
        edited_statement=edited_statement,
    )


def _by_reading(judgement: Judgement) -> list[tuple[Reading, list[Case]]]:
    """Group the trials that measured the same, starting with those in which the claim held."""
    groups: dict[Reading, list[Case]] = defaultdict(list)
    for each in judgement.evidence:
        groups[each.holds, each.measured].append(each.case)
    return sorted(groups.items(), key=lambda group: (True, False, None).index(group[0][0]))
