"""The scripts in tests/corpus, through the code that `buglab check` and `buglab diff` run."""

import json
from pathlib import Path

import pytest

from buglab.commands.check import check_target
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

pytestmark = pytest.mark.slow

CORPUS = Path(__file__).parent.parent / "corpus"
CASES = sorted((CORPUS / "cases").iterdir())


def truth_of(case):
    return json.loads((case / "case.json").read_text())


def is_blamed(result, truth):
    lines = {each.location.line for each in result.findings[:2] if each.rule == truth["rule"]}
    return bool(lines & set(truth["lines"]))


def findings_in(script, runner):
    result = check_target(script_target(script), RunOptions(), runner=runner)
    assert result.steps and not result.notes and not result.suppressed, result
    return result.findings


def diff_from_good(script, runner):
    return diff_sides(*resolve_sides("good.py", script, RunOptions()), runner=runner)


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_the_mistake_is_seen_and_its_refactors_are_not(case, runner, monkeypatch):
    monkeypatch.chdir(case)
    truth = truth_of(case)
    assert (truth["rule"] is None) == truth["needs_reference"]

    assert findings_in("good.py", runner) == ()
    bad = diff_from_good("bad.py", runner)
    assert not bad.same and bad.cause != "crash", bad
    if truth["rule"]:
        # As good.py has no finding, those that the diff calls new are all that bad.py has.
        assert is_blamed(bad, truth), bad
    for refactor in sorted(case.glob("same*.py")):
        result = diff_from_good(refactor.name, runner)
        assert result.same and not result.findings and not result.notes, result


@pytest.mark.parametrize(
    "case", [case for case in CASES if truth_of(case)["rule"]], ids=lambda path: path.name
)
def test_check_finds_the_mistake_with_no_reference(case, runner, monkeypatch):
    monkeypatch.chdir(case)
    result = check_target(script_target("bad.py"), RunOptions(), runner=runner)
    assert is_blamed(result, truth_of(case)), result


@pytest.mark.parametrize("script", sorted(CORPUS.glob("correct/*.py")), ids=lambda path: path.stem)
def test_an_unusual_but_correct_loop_has_no_finding(script, runner):
    assert findings_in(script, runner) == ()
