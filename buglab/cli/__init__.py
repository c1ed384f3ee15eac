"""Private. Arguments and terminal output only."""

import sys
from collections.abc import Sequence

from buglab.cli.exits import run_guarded
from buglab.cli.parsing import parse, requested_format


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    def command() -> int:
        options = parse(words)
        code: int = options.handler(options)
        return code

    return run_guarded(command, requested_format(words))
