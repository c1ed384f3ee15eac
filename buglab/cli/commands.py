"""The list of commands.

A command is a module with `add_parser(subparsers)`, which sets `handler` on its parser. The handler
takes the parsed options and returns the exit code. It imports anything heavy itself, because every
module here is loaded for `--help`.
"""

from buglab.cli import check, diff, explain, mutants, orderings, record, report, run

COMMANDS = [
    run,
    mutants,
    report,
    orderings,
    check,
    diff,
    record,
    explain,
]
