"""How a rule is declared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from buglab.analysis.findings import Finding
from buglab.analysis.run import Run
from buglab.trace.events import Params
from buglab.trace.sites import Stack, innermost

EVERY_PARAMETER: Params = -1


@dataclass(frozen=True)
class Sighting:
    stack: Stack
    seen: str
    fix: str = ""  # replaces the rule's general advice
    related: tuple[Stack, ...] = ()
    params: Params = EVERY_PARAMETER


@dataclass(frozen=True)
class Rule:
    name: str
    what: str
    why: str
    fix: str
    detect: Callable[[Run], Iterable[Sighting]]
    explains: tuple[str, ...]  # rules whose findings on the same parameters follow from this one's

    def finding(self, sighting: Sighting) -> Finding:
        site = innermost(sighting.stack)
        related = dict.fromkeys(stack[-1] for stack in sighting.related if stack)
        others = tuple(other for other in related if site is None or other.place != site.place)
        return Finding(self.name, site, self.what, sighting.seen, sighting.fix or self.fix, others)


def rule(
    name: str, *, what: str, why: str, fix: str, explains: tuple[str, ...] = ()
) -> Callable[[Callable[[Run], Iterable[Sighting]]], Rule]:
    return lambda detect: Rule(name, what, why, fix, detect, explains)
