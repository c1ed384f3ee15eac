"""`buglab run`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from buglab.cli import arguments, lab_arguments, suite, workers
from buglab.cli.exits import FOUND, OK
from buglab.cli.progress import progress_bar
from buglab.errors import CannotJudge
from buglab.report.printable import printable

if TYPE_CHECKING:
    from collections.abc import Iterator

    from buglab.lab.expectations import Key
    from buglab.lab.plan import Request
    from buglab.lab.results import Experiment, Results


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run every mutant of a loop, and write the report",
        description="Generate each mistake as a patch, run it, and measure whether anything "
        "would have told you.",
        usage="%(prog)s [options] [SCRIPT | -m MODULE] [-- ARGS]",
    )
    lab_arguments.add_subject(parser)
    lab_arguments.add_names(parser, "--device", "D", "cpu or cuda (default: each that is present)")
    lab_arguments.add_names(parser, "--precision", "P", "fp32, bf16 or fp16 (default: all)")
    add = parser.add_argument
    add(
        "--seeds",
        type=int,
        metavar="N",
        help="run both sides on N seeds (default: the reference on 5, each mutant on 1)",
    )
    add(
        "--out",
        type=Path,
        default=Path("reports/latest"),
        metavar="DIR",
        help="where the results go (default: %(default)s)",
    )
    add("--expect", type=Path, metavar="CSV", help="exit 1 if a verdict is not the one listed")
    add("--write-verdicts", type=Path, metavar="CSV", help="write the file that --expect reads")
    add("--resume", action="store_true", help="do only the jobs that --out does not hold yet")
    add("--shard", metavar="I/N", help="do one of N parts; `buglab report` merges them")
    suite.add_tests(parser)
    workers.add_workers(parser)
    arguments.add_limits(parser)
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.lab import expectations
    from buglab.output_files import replacing, require_writable

    request = lab_arguments.request_of(options)
    suite.check_usage(options, request)
    expected = None if options.expect is None else expectations.read(options.expect)
    if options.write_verdicts is not None:
        require_writable(options.write_verdicts)

    results, report = _run(request, options)
    if options.write_verdicts is not None:
        with replacing(options.write_verdicts) as unfinished:
            unfinished.write_text(expectations.to_csv(results), encoding="utf-8")
    _show(results, report, options.format)
    code = OK if expected is None else _check_expected(results, expected, request, options)
    return max(code, suite.exit_code(results, options))


def _run(request: "Request", options: argparse.Namespace) -> "tuple[Results, Path]":
    from buglab.lab.job_store import JobStore
    from buglab.lab.laboratory import run_lab
    from buglab.lab.out_folder import claimed
    from buglab.lab.plan import subjects_of

    with workers.runner_of(options) as runner:
        subjects_of(request, runner.gpus())  # so that bad usage leaves --out as it was
        with claimed(options.out):
            scoring = suite.start(options, request)
            with progress_bar("jobs") as progress:
                store = JobStore(runner, options.out, request.conditions, options.resume, progress)
                results = run_lab(request, store, scoring.add if scoring else lambda *_: None)
            if options.resume:
                print(f"resumed: {store.reused} of {store.known} jobs were done", file=sys.stderr)
            if scoring is not None:
                suite.finish(scoring, store, options)
                results.tests_command = options.tests
            results.command = suite.command_of(request, options)

            from buglab.report.outputs import write_outputs

            return results, write_outputs(results, options.out)


def _show(results: "Results", report: Path, format: str) -> None:
    from rich.console import Console

    from buglab.report.results_file import dumps
    from buglab.report.terminal import print_table

    if format == "json":
        print(dumps(results))
    else:
        print_table(results, Console())
    lines = [line for each in results.experiments if not each.built_in for line in _notes(each)]
    for line in (*lines, f"report: {report}"):
        print(printable(line), file=sys.stderr if format == "json" else sys.stdout)


def _notes(experiment: "Experiment") -> "Iterator[str]":
    """What the verdicts on a user's script rest on."""
    from buglab.analysis.wording import extent

    for reference in experiment.references[:1]:
        seen = reference.measures
        yield (
            f"The reference made {extent(seen.steps, seen.evaluations)}; "
            f"`looks` uses the {experiment.metric}."
        )
    yield from (f"note: {note}" for note in experiment.notes)


def _check_expected(
    results: "Results", expected: "dict[Key, str]", request: "Request", options: argparse.Namespace
) -> int:
    from buglab.lab import expectations

    outcome = expectations.check(results, expected, request.is_partial)
    summary = f"{options.expect}: {outcome.checked} checked, {len(outcome.changed)} changed"
    lines = [*(f"changed: {line}" for line in outcome.changed), *outcome.not_checked, summary]
    for line in lines:
        print(printable(line), file=sys.stderr if options.format == "json" else sys.stdout)
    if not outcome.checked and not outcome.changed:
        raise CannotJudge(f"no row of {options.expect} could be checked")
    return FOUND if outcome.changed else OK
