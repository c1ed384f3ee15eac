"""`report.html`"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from buglab.lab.claims import Judgement, judge_claims
from buglab.lab.claims.cases import Case, cases_of, listed, setting_of
from buglab.lab.claims.core import LARGE_MEMORY
from buglab.lab.results import Results, Row
from buglab.lab.sentences import has_stand_in_seed
from buglab.report import symptoms, wording
from buglab.report.charts import Charts
from buglab.report.crib_sheet import (
    Places,
    conditions_map,
    crib_sheet_of,
    final_losses,
    loss_or_reason,
    most_telling,
)
from buglab.report.html import render_page
from buglab.report.merging import missing_shards
from buglab.report.patches import edited_statement, patch_lines
from buglab.report.sections import Anchors, section_of
from buglab.report.symptoms import search_words, symptom_index
from buglab.report.wording import tally_of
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
        tally=tally_of(results),
        score=score_of(results),
        missing_shards=missing_shards(results),
        sheet=sheet,
        places=Places(results),
        trials=trials,
        sections=[section_of(own, skipped[n], judgements, charts) for n, own in trials.items()],
        conditions=conditions_map(results),
        claims=[(judgement, _statements(judgement)) for judgement in judgements],
        claim_counts=Counter(judgement.outcome for judgement in judgements),
        symptoms=symptom_index([case for own in trials.values() for case in own]),
        silent_by_harm=symptoms.silent_by_harm(results),
        anchors=Anchors(),
        wording=wording,
        harms=symptoms,
        search_words=search_words,
        most_telling=most_telling,
        loss_or_reason=loss_or_reason,
        final_losses=final_losses,
        has_stand_in_seed=has_stand_in_seed,
        patch_lines=patch_lines,
        edited_statement=edited_statement,
        projected_bytes=LARGE_MEMORY,
    )


@dataclass(frozen=True)
class _Statement:
    """Runs that measured the same thing share a line."""

    holds: bool | None
    measured: str
    cases: list[Case]


def _statements(judgement: Judgement) -> list[_Statement]:
    alike: dict[tuple[bool | None, str], list[Case]] = {}
    for each in judgement.evidence:
        alike.setdefault((each.holds, each.measured), []).append(each.case)
    statements = [_Statement(*reading, cases) for reading, cases in alike.items()]
    return sorted(statements, key=lambda statement: (True, False, None).index(statement.holds))
