"""From the runs that bear on a claim to one judgement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from buglab.lab.claims.cases import Case, listed

CONFIRMED, REFUTED, CONDITIONAL, NOT_TESTED = "confirmed", "refuted", "conditional", "not tested"

# Whether the claim held, or None where this run cannot tell; and what was measured.
Reading = tuple[bool | None, str]


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    criterion: str  # what `read` looks for, in words
    mutants: Mapping[str, str]  # each with the condition that sets it apart from the others
    read: Callable[[Case], Reading]
    # Most claims presuppose that the mistake can bite. These say that it always does.
    dormant_counts: bool = False


@dataclass(frozen=True)
class Evidence:
    case: Case
    holds: bool | None
    measured: str


@dataclass(frozen=True)
class Judgement:
    name: str
    statement: str
    criterion: str
    outcome: str
    condition: str = ""  # completes "true only ...", or says why it was not tested
    evidence: list[Evidence] = field(default_factory=list)


def judge(claim: Claim, cases: Sequence[Case]) -> Judgement:
    evidence = [
        Evidence(case, *_reading(claim, case))
        for mutant in claim.mutants
        for case in cases
        if case.row.entry == mutant
    ]
    held = [each.case for each in evidence if each.holds]
    failed = [each.case for each in evidence if each.holds is False]
    if held and failed:
        outcome, condition = CONDITIONAL, _condition(claim, held, failed)
    elif held or failed:
        outcome, condition = CONFIRMED if held else REFUTED, ""
        ran = {each.case.row.entry for each in evidence}
        if absent := [name for name in claim.mutants if name not in ran]:
            condition = f"{listed(absent)} was not run"
    elif evidence:
        outcome, condition = NOT_TESTED, "no loop that ran can show it"
    else:
        outcome, condition = NOT_TESTED, f"{next(iter(claim.mutants))} was not run"
    return Judgement(claim.name, claim.statement, claim.criterion, outcome, condition, evidence)


def how_it_stops(case: Case) -> str:
    return f"raises {case.row.exception}" if case.row.exception else "stops before its end"


def _reading(claim: Claim, case: Case) -> Reading:
    row = case.row
    if row.verdict == "crash":
        return False, how_it_stops(case)
    if row.verdict in ("dormant", "inconclusive"):
        counts = row.verdict == "dormant" and claim.dormant_counts
        return False if counts else None, f"{row.verdict}: {row.reason}"
    if not (row.runs and case.references):
        return None, "no measurements are stored"
    return claim.read(case)


def _condition(claim: Claim, held: list[Case], failed: list[Case]) -> str:
    """The simplest description that covers each run where it held, and none where it failed."""
    variants = {case.row.entry: claim.mutants[case.row.entry] for case in held}
    conditions = []
    for entry, variant in variants.items():
        where = _where(*([c for c in cases if c.row.entry == entry] for cases in (held, failed)))
        conditions.append(", ".join(filter(None, (variant, where))))
    return "; and ".join(conditions)


def _where(held: list[Case], failed: list[Case]) -> str:
    if not failed:
        return ""
    for preposition, aspect in (("on", "loop"), ("in", "precision"), ("on", "device")):
        yes, no = ([getattr(case.row, aspect) for case in cases] for cases in (held, failed))
        if not set(yes) & set(no):
            return f"{preposition} {listed(yes)}"
    return f"on {listed(case.where for case in held)}"
