"""The words by which the page's search box finds a mutant, and each of its trials."""

import re
from collections.abc import Iterable

from buglab.lab.claims.cases import Case
from buglab.lab.results import Row
from buglab.report import wording
from buglab.report.harms import harms_of
from buglab.report.patches import patch_lines
from buglab.report.symptoms import symptoms_of


def mutant_words(row: Row) -> str:
    """Its name, its description and the lines that it edits."""
    edited = (line.text for line in patch_lines(row.patch) if line.kind in ("added", "removed"))
    return _searchable([row.mutant, row.what, row.why, *edited])


def trial_words(case: Case) -> str:
    """What was measured, so that "nan" finds only the trials in which a loss turned NaN."""
    row = case.row
    found = [*symptoms_of(case), *harms_of(case), *sorted(case.causes), *row.rules, row.exception]
    return _searchable([wording.label(row), wording.harm(case), *found])


def _searchable(texts: Iterable[str]) -> str:
    """The search matches the starts of words, so `DataLoader` is also listed as two."""
    text = " ".join(texts)
    parts = re.findall(r"(?<=[a-z])[A-Z][a-z]+", text)
    return " ".join(dict.fromkeys([*text.split(), *parts]))
