"""The arguments that choose loops and mutants."""

import argparse
from typing import TYPE_CHECKING

from buglab.cli import arguments

if TYPE_CHECKING:
    from buglab.lab.plan import Request


def add_names(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(
        flag,
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=[],
        metavar=metavar,
        help=f"{help}; may be repeated, or separated by commas",
    )


def add_subject(parser: argparse.ArgumentParser) -> None:
    arguments.add_target(parser, help="a script or a notebook (default: the reference loops)")
    add_names(parser, "--loop", "NAME", "only this reference loop")
    add_names(parser, "--only", "MUTANT", "only this mutant")


def request_of(options: argparse.Namespace) -> "Request":
    from buglab.lab import selection
    from buglab.lab.plan import Request

    limits, shard = arguments.limits(options), getattr(options, "shard", None)
    selection.check_early(options.only)
    return Request(
        target=arguments.optional_target(options),
        loops=tuple(options.loop),
        only=tuple(options.only),
        devices=tuple(getattr(options, "device", ())),
        precisions=tuple(getattr(options, "precision", ())),
        seeds=getattr(options, "seeds", None),
        steps=limits.steps,
        timeout=limits.timeout,
        shard=None if shard is None else selection.parse_shard(shard),
    )
