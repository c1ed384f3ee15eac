"""`buglab orderings`"""

import argparse
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from buglab.cli import arguments
from buglab.cli.exits import OK
from buglab.cli.progress import print_aside, progress_bar
from buglab.report.printable import printable

if TYPE_CHECKING:
    from buglab.orderings.results import LoopOrderings

_MOST_CLASSES = 30


def add_parser(subparsers: arguments.Subparsers) -> None:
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
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.commands.orderings import orderings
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
            print(*map(printable, _lines(loop)), sep="\n", end="\n\n")
    print_aside(f"report: {page}", options.format)
    return OK


def _lines(loop: "LoopOrderings") -> Iterator[str]:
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
