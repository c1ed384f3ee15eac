"""`report.html`"""

from collections import Counter
from dataclasses import dataclass

from buglab.lab.claims import Judgement, judge_claims
from buglab.lab.claims.cases import Case, cases_of, listed, setting_of
from buglab.lab.claims.claim_checks import LARGE_MEMORY
from buglab.lab.results import Results
from buglab.lab.sentences import has_stand_in_seed
from buglab.report import harms, search, wording
from buglab.report.charts import Charts
from buglab.report.conditions import MEANINGS, conditions_map
from buglab.report.crib_sheet import crib_lines
from buglab.report.html import render_page
from buglab.report.patches import patch_lines
from buglab.report.sections import Anchors, section_of
from buglab.report.shards import missing_shards
from buglab.report.symptoms import symptom_index
from buglab.report.tables import GROUPS, matrix_of
from buglab.report.tally import tally_of
from buglab.suite.score import score_of


def lab_page(results: Results) -> str:
    matrix, cases, charts = matrix_of(results), cases_of(results), Charts()
    by_mutant: dict[str, list[Case]] = {name: [] for name in matrix.mutants}
    order = {column: index for index, column in enumerate(matrix.columns)}
    for case in sorted(cases, key=lambda case: order.get(setting_of(case.row), len(order))):
        by_mutant[case.row.mutant].append(case)
    judgements = judge_claims(results)
    return render_page(
        "lab/page.html",
        charts,
        results=results,
        subject=listed(each.loop for each in results.experiments if not each.built_in),
        tally=tally_of(results),
        score=score_of(results),
        missing_shards=missing_shards(results),
        matrix=matrix,
        trials={(name, setting_of(c.row)): c for name, each in by_mutant.items() for c in each},
        silent_by_harm=harms.silent_by_harm(results),
        sections=[
            section_of(by_mutant[name], rows, charts) for name, rows in matrix.mutants.items()
        ],
        conditions=conditions_map(results),
        bite_meanings=MEANINGS,
        claims=[(judgement, _statements(judgement)) for judgement in judgements],
        claim_counts=Counter(judgement.outcome for judgement in judgements),
        symptoms=symptom_index(cases),
        crib=crib_lines([case for trials in by_mutant.values() for case in trials]),
        anchors=Anchors(),
        wording=wording,
        harms=harms,
        search=search,
        has_stand_in_seed=has_stand_in_seed,
        patch_lines=patch_lines,
        group_names=GROUPS,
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
