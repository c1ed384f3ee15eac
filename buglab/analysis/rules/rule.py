"""How a rule is declared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from buglab.analysis.findings import Finding, Severity
from buglab.analysis.origins import Inquiry
from buglab.analysis.run import Run
from buglab.trace.events import Params
from buglab.trace.experiments import Attempt
from buglab.trace.sites import Stack, innermost

EVERY_PARAMETER: Params = -1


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
