"""Judge a claim from all the trials that test it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from buglab.lab.claims.cases import AllOf, Case, explain, in_words, listed, meets, what_was_tried

CONFIRMED, REFUTED, CONDITIONAL, NOT_TESTED = "confirmed", "refuted", "conditional", "not tested"

# Whether the claim held, or None where this run cannot tell; and what was measured.
Reading = tuple[bool | None, str]
THE_EIGHT = (
    *("convert-after-optimizer", "zero-grad-after-backward", "clip-before-backward"),
    *("clip-after-step", "scheduler-per-batch", "train-mode-missing", "no-grad-missing"),
    "loss-logged",
)
_PRECISIONS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    criterion: str  # what `read` looks for, in words
    mutants: Mapping[str, str]  # each with the words that distinguish it from the others
    read: Callable[[Case], Reading]
    # The evidence that the report shows for each trial: the names of measures and of curves,
    # or "timeline", "changes", "output" and "unseeded_runs".
    shows: Sequence[str]
    # Whether a loop in which the mistake has no effect counts against the claim.
    dormant_counts: bool = False
    # Whether `read` judges a crash too. Otherwise a crash counts against the claim.
    reads_crashes: bool = False
    # The conditions under which theory says that the claim should hold. It is refuted only if a
    # trial under one of them fails.
    causes: Sequence[AllOf] = ()
    about: AllOf = ()  # only trials under these conditions test the claim
    needs_gpu: bool = False
    limit: str = ""  # what no trial covers


@dataclass(frozen=True)
class Evidence:
    case: Case
    holds: bool | None
    measured: str
    shows: Sequence[str]


@dataclass(frozen=True)
class Judgement:
    name: str
    statement: str
    criterion: str
    outcome: str
    condition: str = ""  # completes "true only ...", or says why it was not tested
    evidence: list[Evidence] = field(default_factory=list)
    limit: str = ""

    @property
    def tried(self) -> str:
        cases = [each.case for each in self.evidence if each.holds is not None]
        return "; ".join(filter(None, (what_was_tried(cases), self.limit)))


def judge(claim: Claim, cases: Sequence[Case]) -> Judgement:
    evidence = [
        Evidence(case, *_reading(claim, case), claim.shows)
        for mutant in claim.mutants
        for case in cases
        if case.row.entry == mutant and meets(case, claim.about)
    ]
    outcome, condition = _outcome(claim, evidence)
    return Judgement(
        claim.name, claim.statement, claim.criterion, outcome, condition, evidence, claim.limit
    )


def how_it_stops(case: Case) -> str:
    return f"raises {case.row.exception}" if case.row.exception else "stops before its end"


def _outcome(claim: Claim, evidence: Sequence[Evidence]) -> tuple[str, str]:
    held = [each.case for each in evidence if each.holds]
    failed = [each.case for each in evidence if each.holds is False]
    ran = {each.case.row.entry for each in evidence}
    absent = [name for name in claim.mutants if name not in ran]
    not_run = f"{listed(absent)} {'were' if absent[1:] else 'was'} not run" if absent else ""
    if held and failed:
        return CONDITIONAL, _condition(claim, held, failed)
    if held:
        return CONFIRMED, not_run
    if not evidence:
        unknown = f"it needs a trial of {listed(absent)} {in_words(claim.about)}"
        return NOT_TESTED, unknown if claim.about else not_run
    if not failed:
        lacks_gpu = claim.needs_gpu and all(each.case.row.device == "cpu" for each in evidence)
        return (
            NOT_TESTED,
            "it needs a GPU" if lacks_gpu else "none of the loops that ran can test it",
        )
    missing = not_run or _fair_trial_missing(claim, failed)
    return (NOT_TESTED, missing) if missing else (REFUTED, "")


def _fair_trial_missing(claim: Claim, failed: Sequence[Case]) -> str:
    fair = [case for case in failed if claim.reads_crashes or case.row.verdict != "crash"]
    if not fair:
        return "every trial crashed"
    if claim.causes and not any(meets(case, cause) for cause in claim.causes for case in fair):
        return f"it needs a trial {', or '.join(map(in_words, claim.causes))}"
    return ""


def _reading(claim: Claim, case: Case) -> Reading:
    row = case.row
    if row.verdict == "crash" and not claim.reads_crashes:
        return False, how_it_stops(case)
    if row.verdict in ("dormant", "inconclusive"):
        counts = row.verdict == "dormant" and claim.dormant_counts
        opening = "no effect" if row.verdict == "dormant" else row.verdict
        return False if counts else None, f"{opening}: {row.reason}"
    if not (row.runs and case.references):
        return None, "no measurements are stored"
    holds, measured = claim.read(case)
    return None if claim.needs_gpu and row.device == "cpu" else holds, measured


def _condition(claim: Claim, held: list[Case], failed: list[Case]) -> str:
    conditions = []
    for entry in dict.fromkeys(case.row.entry for case in held):
        yes, no = ([case for case in cases if case.row.entry == entry] for cases in (held, failed))
        why = explain(yes, no, claim.causes) if no else ""
        conditions.append(", ".join(filter(None, (claim.mutants[entry], why))))
    return "; and ".join(conditions)


def judge_none_raises(cases: Sequence[Case]) -> Iterator[Judgement]:
    for precision in _PRECISIONS:
        ran = [c for c in cases if c.row.precision == precision and c.row.entry in THE_EIGHT]
        raised = [case for case in ran if case.row.verdict == "crash"]
        absent = [name for name in THE_EIGHT if all(case.row.entry != name for case in ran)]
        evidence = [Evidence(case, False, how_it_stops(case), ["output"]) for case in raised]
        completed = (case for case in ran if case.row.verdict != "crash")
        evidence += [Evidence(case, True, "runs to its end", ["steps"]) for case in completed]
        outcome, condition = REFUTED if raised else CONFIRMED, ""
        if absent and not raised:
            outcome = NOT_TESTED
            condition = f"none of them ran in {precision}"
            if ran:
                condition = f"{listed(absent)} did not run in {precision}; the rest did not raise"
        yield Judgement(
            f"none-raises-{precision}",
            f"None of the eight common mistakes raises an exception (in {precision}).",
            f"each of the eight ran in {precision}, and none crashed",
            outcome,
            condition,
            evidence,
        )
