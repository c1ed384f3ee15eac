"""`buglab report`"""

import argparse
from pathlib import Path

from buglab.cli import arguments
from buglab.cli.exits import OK

_MERGED = Path("reports", "merged")


def add_parser(subparsers: arguments.Subparsers) -> None:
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
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from rich.console import Console

    from buglab.commands.report import report
    from buglab.report.printable import printable
    from buglab.report.terminal import print_table

    results, page = report(options.runs, options.out or (_MERGED if options.runs[1:] else None))
    print_table(results, Console())
    print(f"report: {printable(str(page))}")
    return OK
