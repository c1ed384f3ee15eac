"""`buglab run --tests` and `--min-score`: the arguments, and the exit code that they give."""

import argparse
import re
import sys
from collections import Counter
from fractions import Fraction
from typing import TYPE_CHECKING

from buglab.cli.exits import FOUND, OK
from buglab.cli.progress import progress_bar
from buglab.errors import CannotJudge, UsageError
from buglab.report.printable import printable

if TYPE_CHECKING:
    from buglab.execution.runner import Runner
    from buglab.lab.plan import Request
    from buglab.lab.results import Results
    from buglab.suite.scoring import Scoring


def add_tests(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tests",
        metavar="COMMAND",
        help="run this shell command on each mutant that changes something; exit 1 if it passes",
    )
    parser.add_argument(
        "--min-score",
        metavar="SCORE",
        help="with --tests, exit 1 only below this score: a share (0.8) or a percentage (80%%)",
    )


def check_usage(options: argparse.Namespace, request: "Request") -> None:
    if options.tests is None:
        if options.min_score is not None:
            raise UsageError("--min-score needs --tests COMMAND")
        return
    if not options.tests.strip():
        raise UsageError('--tests needs a command, as in --tests "pytest -x"')
    if request.target is None:
        raise UsageError("--tests needs the loop that they test: give SCRIPT or -m MODULE")
    least_score(options.min_score)


def least_score(text: str | None) -> Fraction:
    if text is None:
        return Fraction(1)
    if number := re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(%?)", text.strip()):
        value = Fraction(number[1])
        # No share is a whole number above 1, but 1.5 may be a slip for either.
        is_percentage = number[2] or (value > 1 and value.denominator == 1)
        if (share := value / 100 if is_percentage else value) <= 1:
            return share
    raise UsageError(
        f"--min-score must be a share from 0 to 1, as in 0.8, or a percentage from 0% to 100%, "
        f"as in 80%, not {text!r}"
    )


def start(options: argparse.Namespace, request: "Request") -> "Scoring | None":
    """Runs the command on the unmutated code."""
    if options.tests is None or request.target is None:
        return None
    from buglab.execution.runner import usable_cores
    from buglab.suite.scoring import Scoring
    from buglab.suite.suite import Suite

    jobs = options.jobs or usable_cores()
    if options.ray is not None:  # then --jobs is meant for the cluster, and the tests run here
        jobs = min(jobs, usable_cores())
    print("running the tests on the unmutated code", file=sys.stderr, flush=True)
    suite = Suite(options.tests, request.target, options.out, jobs, request.timeout)
    return Scoring(suite, request)


def finish(scoring: "Scoring", runner: "Runner", options: argparse.Namespace) -> None:
    with progress_bar("test runs") as progress:
        scoring.finish(runner, progress)
    if options.resume:
        done = f"{scoring.suite.reused} of {len(scoring.rows)}"
        print(f"resumed: {done} test runs were done", file=sys.stderr)


def command_of(request: "Request", options: argparse.Namespace) -> str:
    return request.command_with(("--tests", options.tests), ("--min-score", options.min_score))


def exit_code(results: "Results", options: argparse.Namespace) -> int:
    if options.tests is None:
        return OK
    from buglab.suite.outcomes import CAUGHT, MISSED, NOT_JUDGED

    def say(line: str) -> None:
        print(printable(line), file=sys.stderr if options.format == "json" else sys.stdout)

    for row in results.results:
        if row.tests_status == NOT_JUDGED:
            say(f"not judged: {row.mutant}: {row.tests_output.splitlines()[0]}")
    counts = Counter(row.tests_status for row in results.results if row.tests_status)
    caught, missed = counts.pop(CAUGHT, 0), counts.pop(MISSED, 0)
    apart = ", ".join(f"{number} {status}" for status, number in counts.items())
    if not caught + missed:
        why = f"no mutant was caught or missed ({apart})" if apart else "no mutant changed anything"
        raise CannotJudge(f"the tests have no score: {why}")
    least = least_score(options.min_score)
    passes = Fraction(caught, caught + missed) >= least
    line = f"tests: {caught} caught and {missed} missed, "
    line += f"{'which meets' if passes else 'below'} the minimum score of {float(100 * least):g}%"
    say(f"{line}; in neither the score nor the exit code: {apart}" if apart else line)
    return OK if passes else FOUND
