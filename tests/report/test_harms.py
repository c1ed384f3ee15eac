from dataclasses import replace

import pytest

from buglab.comparison import Cause
from buglab.lab.claims.cases import Case
from buglab.lab.results import Change, Experiment, Measures, Observation, Row
from buglab.report.markdown import summary_markdown
from buglab.report.symptoms import Harm, harms_of, silent_by_harm
from buglab.report.wording import Tally


def case_with(causes, digest):
    old, new = (Observation(measures=Measures(weights_digest=each)) for each in ("same", digest))
    row = Row(changes=[Change(cause=cause) for cause in causes], runs=[new], reference=old)
    return Case(row, Experiment())


@pytest.mark.parametrize(
    ("causes", "digest", "harms"),
    [
        ([Cause.GRADIENT], "other", [Harm.WEIGHTS]),
        ([Cause.GRADIENT], "same", [Harm.OTHER]),
        ([Cause.PRINTED, Cause.CHECKPOINT], "same", [Harm.CHECKPOINT, Harm.NUMBERS]),
        ([Cause.REPEATABILITY], "other", [Harm.REPEATABILITY]),
        ([Cause.MEMORY, Cause.HOST_SYNCS], "other", [Harm.MEMORY]),
        ([Cause.HOST_SYNCS], "same", [Harm.TIME]),
        ([], "same", []),
    ],
)
def test_harm_is_read_from_the_changes(causes, digest, harms):
    assert harms_of(case_with(causes, digest)) == harms


def test_the_split_counts_every_silent_mistake_once(results_of):
    results = results_of()
    first = next(row for row in results.results if row.verdict == "silent")
    results.results.append(replace(first, mutant="the-same-patch", same_as=first.mutant))
    split = silent_by_harm(results)
    names = [case.row.mutant for each in split.values() for case in each]
    assert len(names) == len(set(names)) == Tally(results).silent
    assert "zero-grad-missing" in [case.row.mutant for case in split[Harm.WEIGHTS]]
    listed = "- **memory** (3): no-grad-missing, no-grad-missing-retained, loss-accumulated\n"
    assert listed in summary_markdown(results)
