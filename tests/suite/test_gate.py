"""The arguments, and the exit code."""

import shlex
from fractions import Fraction

import pytest

from buglab.cli import arguments, main, parse
from buglab.cli.lab import show_score
from buglab.commands.lab import LabCommand
from buglab.errors import CannotJudge
from buglab.lab.results import Results, Row
from buglab.suite.score import least_score


@pytest.mark.parametrize(
    ("text", "share"),
    [("0.8", "4/5"), ("80%", "4/5"), ("80", "4/5"), ("1", "1"), ("1%", "1/100"), ("0", "0")],
)
def test_a_score_is_a_share_or_a_percentage(text, share):
    assert least_score(text) == Fraction(share)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tests", "true"], "SCRIPT or -m"),
        (["src/loop.py", "--min-score", "0.5"], "needs --tests"),
        (["src/loop.py", "--tests", " "], "needs a command"),
        *(
            (["src/loop.py", "--tests", "true", f"--min-score={score}"], f"not {score!r}")
            for score in ("1.5", "101%", "-1", "nan", "")
        ),
    ],
)
def test_bad_usage_is_named_before_anything_is_written(project, capsys, words, cause):
    assert main(["run", *words]) == 2
    assert cause in capsys.readouterr().err
    assert not (project.root / "reports").exists()


def test_failing_tests_end_the_run_before_any_training(project, capsys):
    assert main(["run", "src/loop.py", "--tests", "echo b''roken; false", "--out", "out"]) == 3
    assert "broken" in capsys.readouterr().err
    assert not (project.root / "out/.jobs").exists()


def exit_code(statuses, *words):
    rows = [
        Row(mutant=f"m-{status}", tests_status=status, tests_output="why") for status in statuses
    ]
    return show_score(
        Results(results=rows, tests_command="true"), parse(["run", "--tests", "true", *words])
    )


def test_what_could_not_be_judged_stays_out_of_the_exit_code(capsys):
    apart = ["timeout", "not judged", ""]
    assert exit_code(["caught", *apart]) == 0
    assert "1 timed out, 1 not judged" in capsys.readouterr().out
    assert exit_code(["caught", "missed", *apart]) == 1
    assert exit_code(["caught", "missed", *apart], "--min-score", "50%") == 0
    assert exit_code(["caught", "missed", *apart], "--min-score", "0.51") == 1


def test_a_mutant_that_the_tests_never_reach_lowers_the_score(capsys):
    assert exit_code(["caught", "not reached"]) == 1
    assert "1 caught, 0 missed, 1 not reached, below the minimum" in capsys.readouterr().out
    assert exit_code(["caught", "not reached"], "--min-score", "50%") == 0


@pytest.mark.parametrize("statuses", [[], ["not reached", "timeout", "not judged"]])
def test_no_score_is_no_pass(statuses):
    with pytest.raises(CannotJudge, match="no score"):
        exit_code(statuses, "--min-score", "0")


def test_the_recorded_command_gives_the_same_options(project):
    words = ["run", "src/loop.py", "--tests", "a 'b' && c", "--min-score", "5%", "--", "-x", "y z"]
    options = parse(words)
    request = arguments.request_of(options)
    command = LabCommand(request, options.out, tests=options.tests, min_score=options.min_score)
    assert shlex.split(command.command_line) == ["python", "-m", "buglab", *words]
