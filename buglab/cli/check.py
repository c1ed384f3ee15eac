"""`buglab check`"""

import argparse
import sys
from pathlib import Path

from buglab.cli import arguments
from buglab.cli.exits import FOUND, OK
from buglab.cli.progress import waiting_for
from buglab.gate.formats import render


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "check",
        help="find mistakes in a training script, with no reference",
        description="Run a script once, unedited, and report the mistakes that the run shows.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [-- ARGS]",
    )
    arguments.add_target(parser)
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help="suppress a rule; may be repeated",
    )
    parser.add_argument(
        "--fail-on",
        choices=("error", "warning"),
        default="warning",
        help="the lowest severity that gives exit 1 (default: warning)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="also write a page of what the run did"
    )
    parser.add_argument(
        "--resume-args",
        type=arguments.words,
        metavar="ARGS",
        help="also stop after a checkpoint, resume with these further arguments, and compare; "
        "write --resume-args=ARGS, which may be empty",
    )
    mending = parser.add_mutually_exclusive_group()
    mending.add_argument(
        "--fix", action="store_true", help="write each fix that a rerun proves into your files"
    )
    mending.add_argument(
        "--diff", action="store_true", help="print those fixes as a patch, and write nothing"
    )
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    arguments.add_threads(parser, "the script's own")
    arguments.add_device(parser)
    arguments.add_compile(parser)
    arguments.add_short_and_as_gpu(parser)
    arguments.add_format(parser)
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.execution import progress
    from buglab.gate.check import check_target

    run_options, target = arguments.run_options(options), arguments.required_target(options)
    with waiting_for(target.label) as show, progress.reported_to(show):
        result = check_target(
            target,
            run_options,
            ignore=options.ignore,
            fail_on=options.fail_on,
            resume_args=options.resume_args,
            page=options.out,
            fix=options.fix,
            diff=options.diff,
        )
    if options.diff and options.format == "text":  # so that the patch can be piped to `git apply`
        print(render(result, "text"), file=sys.stderr, flush=True)
        sys.stdout.buffer.write((result.patch or "").encode(errors="surrogateescape"))
    else:
        print(render(result, options.format))
    return OK if result.clean else FOUND
