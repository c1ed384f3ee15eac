"""`buglab diff`"""

import argparse
from pathlib import Path

from buglab.cli import arguments
from buglab.cli.exits import FOUND, OK
from buglab.cli.progress import waiting_for
from buglab.errors import UsageError
from buglab.gate.formats import render


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="say whether a change altered training, and where",
        description="Compare two versions of a script, step by step.",
        usage=(
            "%(prog)s [options] OLD NEW [-- ARGS]\n"
            "       %(prog)s [options] --against REV SCRIPT [-- ARGS]"
        ),
    )
    arguments.add_target(
        parser,
        metavar="OLD NEW",
        help="each a script, a notebook or a baseline; arguments after -- go to both",
    )
    parser.add_argument(
        "--against", metavar="REV", help="take OLD from this git revision of the project"
    )
    parser.add_argument(
        "--exact", action="store_true", help="count a difference at rounding level too"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="also write a page with the curves overlaid"
    )
    arguments.add_run_options(parser)
    arguments.add_format(parser)
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.gate import diff_inputs
    from buglab.gate.diff import diff_sides

    run_options, given = arguments.run_options(options), options.targets
    if len(given) != (2 if options.against is None else 1):
        raise UsageError(
            "diff takes OLD and NEW, or --against REV and one script, but got "
            + (", ".join(given) or "no script")
        )
    if options.against is None:
        old, new = diff_inputs.pair(given[0], given[1], options.script_args, run_options)
    else:
        old, new = diff_inputs.against(
            options.against, arguments.required_target(options), run_options
        )
    with waiting_for(f"{old.label} and {new.label}"):
        result = diff_sides(old, new, exact=options.exact, page=options.out)
    print(render(result, options.format))
    return OK if result.same else FOUND
