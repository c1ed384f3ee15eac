"""Reads the command line, calls a command, and prints what it returns."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from buglab.cli import checking, explain, lab
from buglab.cli.arguments import refuse_launcher
from buglab.cli.output import run_guarded
from buglab.errors import UsageError, unknown_name
from buglab.version import VERSION

# Each adds a parser, and sets a `handler` that returns the exit code. A handler imports anything
# heavy itself, because all of these are loaded for `--help`.
_COMMANDS = (
    *(lab.add_run, lab.add_mutants, lab.add_report, lab.add_orderings),
    *(checking.add_check, checking.add_diff, checking.add_record, explain.add_explain),
)

_EXIT_CODES = """\
exit codes:
  0  nothing wrong
  1  a finding, a difference, a missed mutant or an unexpected verdict
  2  bad usage or unreadable input
  3  could not judge: the script failed, timed out or did no training

`buglab COMMAND --help` describes a command."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        settings.setdefault("allow_abbrev", False)
        super().__init__(**settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(f"buglab {VERSION}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    def command() -> int:
        options = parse(words)
        code: int = options.handler(options)
        return code

    return run_guarded(command, _requested_format(words))


def parse(words: Sequence[str]) -> argparse.Namespace:
    """What follows `--` becomes `script_args`, which is None where there is no `--`."""
    refuse_launcher(words)
    ours = _before_dashes(words)
    parser = _Parser(
        prog="buglab",
        description="Mutation testing and regression checks for PyTorch training loops.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for add_command in _COMMANDS:
        add_command(subparsers)
    if ours and not ours[0].startswith("-") and ours[0] not in subparsers.choices:
        raise unknown_name("command", ours[0], subparsers.choices)

    options, left_over = parser.parse_known_args(ours)
    if options.command is None:
        parser.error(f"name a command: {', '.join(subparsers.choices)}")
    chosen, runs_scripts = subparsers.choices[options.command], hasattr(options, "targets")
    if runs_scripts and not any(word.startswith("-") for word in left_over):
        options.targets = [*options.targets, *left_over]  # an option stood between two scripts
    elif left_over:
        hint = " (arguments for the script go after --)" if runs_scripts else ""
        chosen.error(f"unrecognised arguments: {' '.join(left_over)}{hint}")
    options.script_args = tuple(words[len(ours) + 1 :]) if "--" in words else None
    if options.script_args and not runs_scripts:
        chosen.error(f"{options.command} runs no script, so nothing may follow --")
    return options


def _requested_format(words: Sequence[str]) -> str:
    """Read without the parser, so that the parser's own errors come in that format too."""
    chosen = "text"
    for word, following in itertools.pairwise([*_before_dashes(words), ""]):
        if word == "--format":
            chosen = following
        elif word.startswith("--format="):
            chosen = word.removeprefix("--format=")
    return chosen


def _before_dashes(words: Sequence[str]) -> list[str]:
    return list(itertools.takewhile("--".__ne__, words))
