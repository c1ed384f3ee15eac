"""`buglab mutants`"""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from buglab.cli import arguments, lab_arguments
from buglab.cli.exits import OK
from buglab.cli.waiting import waiting_for
from buglab.report.printable import printable

if TYPE_CHECKING:
    from buglab.mutation.mutant import Mutant


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "mutants",
        help="list the mutants, or write their patches",
        description="Run the reference once, and list the mutants that its trace gives sites for.",
        usage="%(prog)s [options] [SCRIPT | -m MODULE] [-- ARGS]",
    )
    lab_arguments.add_subject(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write a patch for each, for `git apply`"
    )
    arguments.add_limits(parser)
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=handle)


def handle(options: argparse.Namespace) -> int:
    from buglab.execution.runner import LocalRunner
    from buglab.lab.patches import mutants_by_loop, write_patches
    from buglab.output_files import require_writable

    request = lab_arguments.request_of(options)
    if options.out is not None:
        require_writable(options.out / "mutant.patch")
    label = request.target.label if request.target else "the reference loops"
    notes: list[str] = []
    with waiting_for(label), LocalRunner() as runner:
        found = mutants_by_loop(request, runner, notes.extend)
    for note in dict.fromkeys(notes):
        print(printable(f"note: {note}"), file=sys.stderr)
    written = []
    for loop, mutants in found.items() if options.out is not None else ():
        folder = options.out if request.target else options.out / loop
        written += write_patches(mutants, folder, remove_stale=not request.only)

    if options.format == "json":
        listed = [_as_json(loop, mutant) for loop, mutants in found.items() for mutant in mutants]
        print(json.dumps({"mutants": listed, "written": list(map(str, written))}, indent=2))
        return OK
    for loop, mutants in found.items():
        print(printable(loop))
        width = max(len(mutant.name) for mutant in mutants)
        for mutant in sorted(mutants, key=lambda mutant: bool(mutant.not_applicable)):
            where = mutant.not_applicable or (mutant.site.place if mutant.site else "")
            print(printable(f"  {mutant.name:{width}}  {where}"))
    if options.out is not None:
        root = request.target.project.root if request.target else "the project's root"
        print(printable(f"wrote {len(written)} patches to {options.out}; they apply from {root}"))
    return OK


def _as_json(loop: str, mutant: "Mutant") -> dict[str, object]:
    return {
        "loop": loop,
        "mutant": mutant.name,
        "group": mutant.entry.group,
        "file": mutant.site.file if mutant.site else None,
        "line": mutant.site.shown_line if mutant.site else None,
        "skipped": mutant.not_applicable or None,
    }
