import dataclasses
import json
from pathlib import Path

import pytest

from buglab.analysis.compare import compare, noisy_lines
from buglab.analysis.rules import find
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target

CORPUS = Path(__file__).parent.parent / "corpus"


def completed(future):
    trace = future.result()
    assert trace.outcome.completed and trace.steps and not trace.notes, trace.outcome
    return Run(trace)


@pytest.mark.parametrize("case", sorted((CORPUS / "cases").iterdir()), ids=lambda path: path.name)
def test_the_mistake_is_seen_and_its_refactors_are_not(case, runner, monkeypatch):
    monkeypatch.chdir(case)
    truth = json.loads((case / "case.json").read_text())
    names = ["good.py", "bad.py", *(path.name for path in case.glob("same*.py"))]
    jobs = [Job(script_target(name)) for name in names]
    good, bad, *refactors = map(completed, [runner.submit(job) for job in jobs])

    assert find(good) == []
    assert not compare(good, bad).same
    if not truth["needs_reference"]:
        assert {finding.site.line for finding in find(bad)[:2]} & set(truth["lines"])
    for refactor in refactors:
        comparison = compare(good, refactor)
        if comparison.only_printed:
            rerun = completed(runner.submit(dataclasses.replace(jobs[0], fast_clock=True)))
            comparison = compare(good, refactor, noisy=noisy_lines(good, rerun))
        assert comparison.differences == []
        assert find(refactor) == []


@pytest.mark.parametrize("script", sorted(CORPUS.glob("correct/*.py")), ids=lambda path: path.stem)
def test_an_unusual_but_correct_loop_has_no_finding(script, runner):
    assert find(completed(runner.submit(Job(script_target(script))))) == []
