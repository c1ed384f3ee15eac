"""What an operator returns for one site, or raises if it cannot edit there."""

from collections.abc import Sequence
from dataclasses import dataclass

from buglab.source.edits import Edit, NotApplicable
from buglab.source.moving.moves import deletion
from buglab.source.place import Span
from buglab.source.script import Script
from buglab.trace.sites import Site

__all__ = ["Change", "NotApplicable", "delete"]


@dataclass(frozen=True)
class Change:
    edits: Sequence[Edit]  # from the original to the mutant, so the set-up is among them
    setup: Sequence[Edit] = ()  # from the original to the mutant's own reference
    site: Site | None = None  # where that is not the span that the operator was given


def delete(script: Script, span: Span) -> Change:
    return Change(deletion(script, span))
