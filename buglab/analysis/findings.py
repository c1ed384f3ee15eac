"""What a rule reports."""

from dataclasses import dataclass

from buglab.trace.sites import Site


@dataclass(frozen=True)
class Finding:
    rule: str
    site: Site | None  # None where no line of the user's was running
    message: str
    seen: str  # the evidence, in numbers
    fix: str
    related: tuple[Site, ...] = ()
    consequences: tuple["Finding", ...] = ()
