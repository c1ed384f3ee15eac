"""Test what the tutorials say about each mistake against what the lab measured."""

from buglab.lab.claims.cases import cases_of
from buglab.lab.claims.core import CORE_CLAIMS
from buglab.lab.claims.further import FURTHER_CLAIMS
from buglab.lab.claims.judging import Judgement, judge, judge_none_raises
from buglab.lab.results import Results

__all__ = ["Judgement", "judge_claims"]


def judge_claims(results: Results) -> list[Judgement]:
    """Empty unless a built-in loop ran, since a user's own loop does not test a tutorial."""
    cases = [case for case in cases_of(results) if case.experiment.built_in]
    if not cases:
        return []
    return [
        *(judge(claim, cases) for claim in CORE_CLAIMS),
        *judge_none_raises(cases),
        *(judge(claim, cases) for claim in FURTHER_CLAIMS),
    ]
