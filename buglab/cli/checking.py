"""The commands that guard a user's script: `check`, `diff` and `record`."""

import argparse
import sys
from pathlib import Path

from buglab.cli import arguments
from buglab.cli.output import FOUND, OK, print_result, waiting_for


def add_check(subparsers: arguments.Subparsers) -> None:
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
    parser.set_defaults(handler=_check)


def _check(options: argparse.Namespace) -> int:
    from buglab.commands.check import check_target
    from buglab.execution.supervisor import progress_reported_to

    run_options, target = arguments.run_options(options), arguments.required_target(options)
    with waiting_for(target.label) as show, progress_reported_to(show):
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
        print(result, file=sys.stderr, flush=True)
        sys.stdout.buffer.write((result.patch or "").encode(errors="surrogateescape"))
    else:
        print_result(result, options.format)
    return OK if result.clean else FOUND


def add_diff(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="say whether a change altered training, and where",
        description="Compare two versions of a script, step by step.",
        usage=(
            "%(prog)s [options] OLD NEW [-- ARGS]\n"
            "       %(prog)s [options] --against REV SCRIPT [-- ARGS]\n"
            "       %(prog)s [options] SCRIPT --old-args=ARGS --new-args=ARGS [-- ARGS]\n"
            "       %(prog)s [options] SCRIPT --old-nproc 1 --nproc N [-- ARGS]"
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
    for side in ("old", "new"):
        parser.add_argument(
            f"--{side}-args",
            type=arguments.words,
            metavar="ARGS",
            help=f"added to {side.upper()}'s arguments; write it with =, as --{side}-args='--lr 1'",
        )
    arguments.add_names(
        parser,
        "--ignore",
        "KIND",
        "a difference that does not count: autocast, printed, checkpoint or memory",
    )
    parser.add_argument(
        "--exact", action="store_true", help="count a difference at rounding level too"
    )
    parser.add_argument(
        "--blame",
        action="store_true",
        help="try the edits one at a time, and name each that changes the run",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help="also write a page with the curves overlaid"
    )
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    parser.add_argument(
        "--old-nproc",
        type=int,
        metavar="N",
        help="OLD's number of ranks, where it is not NEW's; with 1, is the parallel run the same?",
    )
    arguments.add_threads(parser, "a baseline's, or half of the cores")
    arguments.add_device(parser)
    arguments.add_compile(parser)
    arguments.add_short_and_as_gpu(parser)
    arguments.add_format(parser)
    parser.set_defaults(handler=_diff)


def _diff(options: argparse.Namespace) -> int:
    from buglab.commands.diff import diff_sides
    from buglab.commands.diff.sides import resolve_sides, wrong_sides

    run_options, given = arguments.run_options(options), options.targets
    if not 1 <= len(given) <= 2:
        raise wrong_sides(given)
    old, new = resolve_sides(
        given[0],
        given[1] if given[1:] else None,
        run_options,
        args=options.script_args,
        old_args=options.old_args,
        new_args=options.new_args,
        against=options.against,
        old_nproc=options.old_nproc,
    )
    with waiting_for(f"{old.label} and {new.label}"):
        result = diff_sides(
            old,
            new,
            exact=options.exact,
            ignore=options.ignore,
            blame=options.blame,
            page=options.out,
        )
    print_result(result, options.format)
    return OK if result.same else FOUND


def add_record(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "record",
        help="store a run as a baseline for diff",
        description="Run a script twice, to prove that it repeats, and store the run as text.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) --out FILE [-- ARGS]",
    )
    arguments.add_target(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the baseline to write"
    )
    arguments.add_run_options(parser)
    arguments.add_nproc(parser)
    arguments.add_threads(parser, "those of the baseline it replaces, or half of the cores")
    arguments.add_device(parser)
    arguments.add_compile(parser)
    arguments.add_short_and_as_gpu(parser)
    arguments.add_format(parser)
    parser.set_defaults(handler=_record)


def _record(options: argparse.Namespace) -> int:
    from buglab.commands.record import record_target

    run_options, target = arguments.run_options(options), arguments.required_target(options)
    with waiting_for(target.label):
        result = record_target(target, options.out, run_options)
    print_result(result, options.format)
    return OK
