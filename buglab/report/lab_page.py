"""Render `report.html`, the page of `buglab run`."""

from collections import Counter, defaultdict

from buglab.lab.claims import Judgement, judge_claims
from buglab.lab.claims.cases import Case, cases_of, listed, setting_of
from buglab.lab.claims.judging import Reading
from buglab.lab.results import Results, Row
from buglab.lab.sentences import has_example_seed
from buglab.report import sections, symptoms, wording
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
from buglab.report.merging import missing_shards
from buglab.report.patches import edited_statement, patch_lines
from buglab.suite.score import score_of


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
