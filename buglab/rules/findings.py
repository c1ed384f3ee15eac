"""How a rule is declared, and the findings that it reports."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from buglab.analysis.run import Run
from buglab.rules.origins import Inquiry
from buglab.trace.events import Params
from buglab.trace.experiments import Attempt
from buglab.trace.sites import Site, Stack, innermost

EVERY_PARAMETER: Params = -1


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


@dataclass(frozen=True)
class Sighting:
    """A violation that a rule saw: the line to blame, and the evidence in words."""

    stack: Stack
    seen: str
    fix: str = ""  # replaces the rule's general advice
    related: tuple[Stack, ...] = ()
    params: Params = EVERY_PARAMETER
    severity: Severity | None = None  # replaces the rule's
    ranks: tuple[int, ...] = ()  # given by a rule that compares ranks, and by no other
    inquiry: Inquiry | None = None

    def only_noted_if(self, may_be_meant: object) -> "Sighting | Remark":
        return Remark(self.stack, self.seen) if may_be_meant else self


@dataclass(frozen=True)
class Remark:
    """A fact for the summary: correct code does this too, so it is no finding."""

    stack: Stack
    seen: str


# A rule that makes an experiment also yields whether it could.
Detect = Callable[[Run], Iterable[Sighting | Remark | Attempt]]


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    what: str
    why: str
    fix: str
    detect: Detect
    explains: tuple[str, ...]  # rules whose findings on the same parameters follow from this one's

    def finding(self, sighting: Sighting) -> Finding:
        site = innermost(sighting.stack)
        related = dict.fromkeys(stack[-1] for stack in sighting.related if stack)
        others = tuple(other for other in related if site is None or other.place != site.place)
        fix, severity = sighting.fix or self.fix, sighting.severity or self.severity
        return Finding(
            self.name,
            site,
            self.what,
            sighting.seen,
            fix,
            others,
            severity=severity,
            ranks=sighting.ranks,
            inquiry=sighting.inquiry,
            stacks=(sighting.stack, *sighting.related),
        )


def rule(
    name: str, *, severity: Severity, what: str, why: str, fix: str, explains: tuple[str, ...] = ()
) -> Callable[[Detect], Rule]:
    return lambda detect: Rule(name, severity, what, why, fix, detect, explains)
