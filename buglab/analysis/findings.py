"""What a rule reports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from buglab.analysis.origins import Inquiry
from buglab.trace.sites import Site, Stack


class Severity(StrEnum):
    ERROR = "error"  # the run proves harm
    WARNING = "warning"  # waste, or a likely mistake that the author may have meant


@dataclass(frozen=True)
class Finding:
    rule: str
    site: Site | None  # None where no line of the user's was running
    message: str
    seen: str  # the evidence, in numbers
    fix: str
    related: tuple[Site, ...] = ()
    consequences: tuple["Finding", ...] = ()
    severity: Severity = Severity.ERROR
    ranks: tuple[int, ...] = (0,)  # the ranks that show it
    inquiry: Inquiry | None = None  # how a second run can find the line that caused it
    stacks: tuple[Stack, ...] = ()  # the whole call stacks: the finding's own, then the related

    def is_like(self, other: "Finding") -> bool:
        """Whether both are one rule's finding on the same code, which an edit may have moved."""
        return (self.rule, _source(self)) == (other.rule, _source(other))


def only_in_new(old: Sequence[Finding], new: Sequence[Finding]) -> list[Finding]:
    """The findings that `new` has and `old` lacks.

    Lines move and get reworded, so a finding pairs with any of its rule that is left over.
    """
    unpaired = [(found.rule, _source(found)) for found in with_consequences(old)]
    reworded = []
    for found in new:
        if (key := (found.rule, _source(found))) in unpaired:
            unpaired.remove(key)
        else:
            reworded.append(found)
    rules, fresh = [rule for rule, _ in unpaired], []
    for found in reworded:
        if found.rule in rules:
            rules.remove(found.rule)
        else:
            fresh.append(found)
    return fresh


def with_consequences(findings: Sequence[Finding]) -> Iterator[Finding]:
    for found in findings:
        yield found
        yield from with_consequences(found.consequences)


def _source(found: Finding) -> str:
    return "" if found.site is None else found.site.text.strip()
