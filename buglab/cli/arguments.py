"""The arguments that every command which runs a script shares."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from buglab.errors import UsageError
from buglab.execution.defaults import DEFAULT_STEPS, DEFAULT_TIMEOUT
from buglab.gate.formats import FORMATS

if TYPE_CHECKING:
    from buglab.execution.target import Target
    from buglab.experiment.options import RunOptions

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"


class _AddTargets(argparse.Action):
    """Scripts and modules go into one list, in the order in which they were given."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        if values is not self.default:
            options.targets = [*options.targets, *([f"-m {values}"] if flag else values)]


def add_target(
    parser: argparse.ArgumentParser,
    *,
    metavar: str = "SCRIPT",
    help: str = "a script or a notebook; arguments after -- go to it",
) -> None:
    parser.add_argument(
        "targets", nargs="*", action=_AddTargets, default=(), metavar=metavar, help=help
    )
    parser.add_argument(
        "-m",
        dest="targets",
        action=_AddTargets,
        default=(),
        metavar="MODULE",
        help="run a module in place of a script, as `python -m` does",
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help=f"stop after N updates (default: the script's end, or {DEFAULT_STEPS:,})",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"give up on a run that takes longer (default: {DEFAULT_TIMEOUT:g})",
    )


def add_format(parser: argparse.ArgumentParser, formats: Sequence[str] = FORMATS) -> None:
    parser.add_argument(
        "--format", choices=formats, default="text", help="the form of the output (default: text)"
    )


def optional_target(options: argparse.Namespace) -> "Target | None":
    """SCRIPT or `-m MODULE`, with what followed `--`."""
    if not options.targets:
        if options.script_args:
            raise UsageError("arguments after -- need a script: give SCRIPT or -m MODULE before --")
        return None
    return required_target(options)


def required_target(options: argparse.Namespace) -> "Target":
    from buglab.gate.targets import resolve

    if not options.targets:
        raise UsageError(f"name a script, or a module with -m: buglab {options.command} train.py")
    if len(options.targets) > 1:
        raise UsageError(
            f"{options.command} takes one script, but got {', '.join(options.targets)} "
            "(arguments for the script go after --)"
        )
    return resolve(options.targets[0], options.script_args or ())


def limits(options: argparse.Namespace) -> "RunOptions":
    """`--steps` and `--timeout`, checked. Each is None where it was not given."""
    from buglab.experiment.options import RunOptions

    return RunOptions(options.steps, options.timeout)
