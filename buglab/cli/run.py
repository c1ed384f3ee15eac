"""`buglab run`"""

import argparse
import gc
from pathlib import Path
from typing import TYPE_CHECKING

from buglab.cli import arguments
from buglab.cli.exits import FOUND, OK
from buglab.cli.progress import print_aside, progress_bar, say
from buglab.errors import CannotJudge

if TYPE_CHECKING:
    from collections.abc import Iterator

    from buglab.lab.expectations import Outcome
    from buglab.lab.results import Experiment, Results


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run every mutant of a loop, and write the report",
        description="Generate each mistake as a patch, run it, and measure whether anything "
        "would have told you.",
        usage="%(prog)s [options] [SCRIPT | -m MODULE] [-- ARGS]",
    )
    arguments.add_subject(parser)
    arguments.add_names(parser, "--device", "D", "cpu or cuda (default: each that is present)")
    arguments.add_names(parser, "--precision", "P", "fp32, bf16 or fp16 (default: all)")
    add = parser.add_argument
    add(
        "--all",
        action="store_true",
        help="also run each mistake on the other built-in loops that it applies to",
    )
    add(
        "--seeds",
        type=int,
        metavar="N",
        help="run both sides on N seeds (default: the reference on 5, and a mutant on 1, or on 5 "
        "if it then looks better or worse)",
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
    add(
        "--tests",
        metavar="COMMAND",
        help="run this shell command on each mutant that changes something; exit 1 if it passes",
    )
    add(
        "--min-score",
        metavar="SCORE",
        help="with --tests, exit 1 only below this score: a share (0.8) or a percentage (80%%)",
    )
    arguments.add_workers(parser)
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    arguments.add_threads(parser, "1")
    arguments.add_compile(parser)
    arguments.add_short_and_as_gpu(parser)
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.commands.run import LabCommand, run

    arguments.check_workers(options)
    gc.set_threshold(100_000)  # traces are many small objects, which it would walk again and again
    command = LabCommand(
        arguments.request_of(options),
        options.out,
        jobs=options.jobs,
        ray=options.ray,
        resume=options.resume,
        expect=options.expect,
        write_verdicts=options.write_verdicts,
        tests=options.tests,
        min_score=options.min_score,
    )
    done = run(command, progress_bar, say)
    _show(done.results, done.report, options.format)
    code = OK if done.expected is None else _show_expected(done.expected, options)
    return max(code, show_score(done.results, options))


def _show(results: "Results", report: Path, format: str) -> None:
    from rich.console import Console

    from buglab.report.results_file import dumps
    from buglab.report.terminal import print_table

    if format == "json":
        print(dumps(results))
    else:
        print_table(results, Console())
    lines = [line for each in results.experiments if not each.built_in for line in _notes(each)]
    if any(each.left_out for each in results.experiments):
        lines.append("--all also runs each mistake on the other loops that it applies to")
    for line in (*lines, f"report: {report}"):
        print_aside(line, format)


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


def _show_expected(outcome: "Outcome", options: argparse.Namespace) -> int:
    summary = f"{options.expect}: {outcome.checked} checked, {len(outcome.changed)} changed"
    for line in [*(f"changed: {line}" for line in outcome.changed), *outcome.not_checked, summary]:
        print_aside(line, options.format)
    if not outcome.checked and not outcome.changed:
        reasons = "; ".join(outcome.not_checked)
        raise CannotJudge(f"no row of {options.expect} could be checked ({reasons})")
    return FOUND if outcome.changed else OK


def show_score(results: "Results", options: argparse.Namespace) -> int:
    """Print how the user's tests did, and return the exit code that follows."""
    from buglab.suite.score import CAUGHT, MISSED, NOT_JUDGED, least_score, score_of

    if (score := score_of(results)) is None:
        return OK
    for row in score.rows[NOT_JUDGED]:
        print_aside(f"not judged: {row.mutant}: {row.tests_output.splitlines()[0]}", options.format)
    least = least_score(options.min_score)
    passes = score.meets(least)
    line = f"tests: {len(score.rows[CAUGHT])} caught and {len(score.rows[MISSED])} missed, "
    line += f"{'which meets' if passes else 'below'} the minimum score of {float(100 * least):g}%"
    if score.apart:
        line += f"; in neither the score nor the exit code: {score.apart}"
    print_aside(line, options.format)
    return OK if passes else FOUND
