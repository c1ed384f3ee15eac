"""The arguments that say where jobs run."""

import argparse
from typing import TYPE_CHECKING

from buglab.errors import UsageError

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from buglab.execution.runner import Runner

_MOST_JOBS = 4096


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="run N jobs at a time (default: one for each core)"
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run the jobs on a Ray cluster, or with no address on a local instance",
    )


def runner_of(options: argparse.Namespace) -> "AbstractContextManager[Runner]":
    """Starts nothing until it is entered."""
    if options.jobs is not None and not 1 <= options.jobs <= _MOST_JOBS:
        raise UsageError(f"--jobs must be from 1 to {_MOST_JOBS:,}, not {options.jobs}")
    if options.ray is None:
        from buglab.execution.runner import LocalRunner

        return LocalRunner(options.jobs)
    if options.ray.endswith((".py", ".ipynb")):
        raise UsageError(f"--ray took {options.ray} for an address; put the script before --ray")
    from buglab.execution.cluster.ray_runner import RayRunner

    return RayRunner(options.ray or None, options.jobs)
