"""What an operator makes of one site."""

from collections.abc import Sequence
from dataclasses import dataclass

from buglab.source.edits import Edit
from buglab.trace.sites import Site


class NotApplicable(Exception):
    """There is no site, or the edit cannot be made there. The message says why."""


@dataclass(frozen=True)
class Change:
    edits: Sequence[Edit]  # from the original to the mutant, so the set-up is among them
    setup: Sequence[Edit] = ()  # from the original to the mutant's own reference
    site: Site | None = None  # where that is not the span that the operator was given
