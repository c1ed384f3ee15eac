"""The commands of the lab: `run`, `mutants`, `report` and `orderings`."""

import argparse
import gc
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from buglab.cli import arguments
from buglab.cli.output import FOUND, OK, print_aside, progress_bar, say, waiting_for
from buglab.errors import CannotJudge
from buglab.report.printable import printable

if TYPE_CHECKING:
    from buglab.lab.expectations import Outcome
    from buglab.lab.results import Experiment, Results
    from buglab.mutation.mutant import Mutant
    from buglab.orderings.results import LoopOrderings

_MERGED = Path("reports", "merged")
_MOST_CLASSES = 30


def add_run(subparsers: arguments.Subparsers) -> None:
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
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    from buglab.commands.lab import LabCommand, run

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


def _notes(experiment: "Experiment") -> Iterator[str]:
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
    from buglab.suite.score import CAUGHT, MISSED, NOT_JUDGED, NOT_REACHED, least_score, score_of

    if (score := score_of(results)) is None:
        return OK
    for row in score.rows[NOT_JUDGED]:
        print_aside(f"not judged: {row.mutant}: {row.tests_output.splitlines()[0]}", options.format)
    least = least_score(options.min_score)
    passes = score.meets(least)
    counts = (f"{len(score.rows[status])} {status}" for status in (CAUGHT, MISSED, NOT_REACHED))
    line = f"tests: {', '.join(counts)}, "
    line += f"{'which meets' if passes else 'below'} the minimum score of {float(100 * least):g}%"
    if score.apart:
        line += f"; in neither the score nor the exit code: {score.apart}"
    print_aside(line, options.format)
    return OK if passes else FOUND


def add_mutants(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "mutants",
        help="list the mutants, or write their patches",
        description="Run the script once, and list the mistakes that can be written into it.",
        usage="%(prog)s [options] [SCRIPT | -m MODULE] [-- ARGS]",
    )
    arguments.add_subject(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write a patch for each, for `git apply`"
    )
    parser.add_argument(
        "--reasons", action="store_true", help="say why each of the other mutants does not apply"
    )
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=_mutants)


def _mutants(options: argparse.Namespace) -> int:
    from buglab.commands.lab import list_mutants

    request = arguments.request_of(options)
    notes: list[str] = []
    with waiting_for(request.target.label if request.target else "the reference loops"):
        found, written = list_mutants(request, options.out, notes.extend)
    for note in dict.fromkeys(notes):
        say(f"note: {note}")

    if options.format == "json":
        listed = [
            _mutant_as_json(loop, mutant) for loop, mutants in found.items() for mutant in mutants
        ]
        print(json.dumps({"mutants": listed, "written": list(map(str, written))}, indent=2))
        return OK
    for loop, mutants in found.items():
        print(printable(loop))
        _print_mutants(mutants, with_reasons=options.reasons or bool(request.only))
    if options.out is not None:
        root = request.target.project.root if request.target else "the project's root"
        print(printable(f"wrote {len(written)} patches to {options.out}; they apply from {root}"))
    return OK


def _print_mutants(mutants: "list[Mutant]", with_reasons: bool) -> None:
    # A patch that buglab failed to write is always shown, because it should have applied.
    shown = [m for m in mutants if with_reasons or m.edit_failed or not m.not_applicable]
    width = max((len(mutant.name) for mutant in shown), default=0)
    for mutant in sorted(shown, key=lambda mutant: bool(mutant.not_applicable)):
        where = mutant.not_applicable or (mutant.site.place if mutant.site else "")
        print(printable(f"  {mutant.name:{width}}  {where}"))
    if hidden := len(mutants) - len(shown):
        print(f"  {hidden} not applicable; --reasons says why")


def _mutant_as_json(loop: str, mutant: "Mutant") -> dict[str, object]:
    return {
        "loop": loop,
        "mutant": mutant.name,
        "group": mutant.entry.group,
        "file": mutant.site.file if mutant.site else None,
        "line": mutant.site.shown_line if mutant.site else None,
        "skipped": mutant.not_applicable or None,
    }


def add_report(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "report",
        help="render stored results again, merging several runs",
        description="Render the report from stored results, with no training. Several runs are "
        "merged: a measured row beats a skipped one, and otherwise the later directory wins.",
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="DIR", help="what `run` wrote, or its results.json"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help=f"where to write (default: beside one run's results, or {_MERGED} for several)",
    )
    parser.set_defaults(handler=_report)


def _report(options: argparse.Namespace) -> int:
    from rich.console import Console

    from buglab.commands.lab import report
    from buglab.report.terminal import print_table

    results, page = report(options.runs, options.out or (_MERGED if options.runs[1:] else None))
    print_table(results, Console())
    print(f"report: {printable(str(page))}")
    return OK


def add_orderings(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "orderings",
        help="judge every order of a training step's statements",
        description="Put the statements of the training step in every order, measure what each "
        "order does, and derive the rules that the valid ones keep.",
        usage="%(prog)s [options] [SCRIPT | -m MODULE] [-- ARGS]",
    )
    arguments.add_target(parser, help="a script or a notebook (default: the amp and spiral loops)")
    arguments.add_names(parser, "--loop", "NAME", "this reference loop")
    arguments.add_names(
        parser,
        "--statements",
        "NAME",
        "move only these, each a role such as clip or a line number (default: all, up to 8)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("reports/orderings"),
        metavar="DIR",
        help="where the results go (default: %(default)s)",
    )
    arguments.add_workers(parser)
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=_orderings)


def _orderings(options: argparse.Namespace) -> int:
    from buglab.commands.lab import orderings
    from buglab.lab.plan import Request

    arguments.check_workers(options)
    run_options, target = arguments.run_options(options), arguments.optional_target(options)
    request = Request(target, tuple(options.loop), options=run_options)
    results, page = orderings(
        request, options.statements, options.out, progress_bar, jobs=options.jobs, ray=options.ray
    )
    if options.format == "json":
        print(results.as_json())
    else:
        for loop in results.loops.values():
            print(*map(printable, _ordering_lines(loop)), sep="\n", end="\n\n")
    print_aside(f"report: {page}", options.format)
    return OK


def _ordering_lines(loop: "LoopOrderings") -> Iterator[str]:
    from buglab.orderings import results

    yield f"{loop.loop} ({loop.precision}): {', '.join(each.name for each in loop.statements)}"
    yield f"{loop.orders:,} orders: {results.counts_sentence(loop.counts)}."
    yield results.coverage_sentence(loop)
    yield from (f"note: {note}" for note in loop.notes)
    yield ""
    width = max(len(results.label(behaviour)) for behaviour in loop.classes)
    yield f"  orders  {'verdict':{width}}  shortest example"
    for behaviour in loop.classes[:_MOST_CLASSES]:
        equals = f"  = {', '.join(behaviour.mutants)}" if behaviour.mutants else ""
        start = f"  {behaviour.orders:6,}  {results.label(behaviour):{width}}  "
        yield start + behaviour.example_moves + equals
        detail = " ".join([behaviour.sentence, behaviour.error, *behaviour.warnings])
        yield " " * len(start) + textwrap.shorten(detail, 140, placeholder=" ...")
    if rest := loop.classes[_MOST_CLASSES:]:
        yield f"  {sum(each.orders for each in rest):6,}  in {len(rest):,} more; see the report"
    yield ""
    yield results.prediction_sentence(loop)
    width = max((len(rule.text) for rule in loop.rules), default=0)
    for rule in loop.rules:
        yield f"  {rule.text:{width}}  broken alone: {results.counts_sentence(rule.alone)}"
