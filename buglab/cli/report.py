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

    from buglab.report import outputs, results_file
    from buglab.report.merging import merge
    from buglab.report.printable import printable
    from buglab.report.terminal import print_table

    results = merge([results_file.load(path) for path in options.runs])
    if options.out is None and len(options.runs) == 1:
        # The stored results stay as they are: they may hold fields from a later version.
        out = options.runs[0] if options.runs[0].is_dir() else options.runs[0].parent
        outputs.replace_files(out, outputs.rendered(results))
    else:
        out = options.out or _MERGED
        outputs.write_outputs(results, out)
    print_table(results, Console())
    print(f"report: {printable(str(out / outputs.PAGE_NAME))}")
    return OK
