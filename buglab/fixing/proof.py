"""Decides whether a run of the edited script proves that the edit mends a finding."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from buglab.analysis.run import Run
from buglab.comparison import Ignored, compare
from buglab.experiment.runs import LiveRun
from buglab.rules import RuleResults
from buglab.rules.findings import Finding, with_consequences
from buglab.trace.events import Checkpoint, LoaderPass, ModeSet, Printed, ScheduleStep
from buglab.trace.experiments import Experiment

MEMORY_RULES = ("graph-kept", "graph-in-evaluation")
_MODE_RULES = ("training-in-eval-mode", "evaluation-in-train-mode")


@dataclass(frozen=True)
class Examined:
    """One version of the script, with all that `check` learnt about it."""

    live: LiveRun
    run: Run
    results: RuleResults


def train_alike(one: Run, other: Run) -> bool:
    """Whether two runs make the same updates and get the same outputs in evaluation."""
    ignore = Ignored.PRINTED, Ignored.CHECKPOINT, Ignored.MEMORY
    return compare(one, other, exact=True, ignore=ignore).same


def objections(finding: Finding, before: Examined, after: Examined) -> Iterator[str]:
    """Yield each reason why the edit is no fix. `after` is a run that completed."""
    old, new = _all_findings(before), _all_findings(after)
    had, has = (Counter(each.rule for each in side) for side in (old, new))
    alike = [sum(map(finding.is_like, side)) for side in (old, new)]
    if has[finding.rule] >= had[finding.rule] or alike[1] >= alike[0]:
        yield "the finding is still there"
    yield from (f"it causes {rule}" for rule in has - had)
    notes = [Counter(rule for rule, _ in side.results.remarks) for side in (before, after)]
    if finding.rule in notes[1] - notes[0]:
        yield "the finding only turns into a note"
    if _gaps(after) - _gaps(before) or _experiments(before, True) & _experiments(after, False):
        yield "the edited script cannot be examined as fully"
    for loss, measure in _WORK.items():
        if measure(after.run) < measure(before.run):
            yield loss
    yield from _purpose_missed(finding.rule, before.run, after.run)


def _purpose_missed(rule: str, before: Run, after: Run) -> Iterator[str]:
    """What the script meant to do must happen once this rule's finding is mended."""
    if rule.startswith("clip-") and _clips_in_force(after) <= _clips_in_force(before):
        yield "the clip is still not in force"
    is_about_the_rate = rule.startswith(("schedule-", "optimizer-write-lost"))
    if is_about_the_rate and len({step.lrs for step in after.steps}) < 2:
        yield "the learning rate never changes"
    if rule in _MODE_RULES and not _keeps_layers_frozen(before, after):
        yield "it switches on layers that the script kept in eval mode"
    if rule == "evaluation-drops-rows" and _loader_lengths(before) != _loader_lengths(after):
        yield "it changes the training batches too"
    if rule in MEMORY_RULES and not train_alike(before, after):
        yield "it changes the training"


def _all_findings(examined: Examined) -> list[Finding]:
    return list(with_consequences([*examined.results.findings, *examined.results.suppressed]))


def _gaps(examined: Examined) -> set[str]:
    faults = (fault for rank in examined.run.trace.ranks for fault in rank.probe_faults)
    return {*faults, *examined.run.blind_spots, *examined.results.failures}


def _experiments(examined: Examined, ran: bool) -> set[Experiment]:
    """The experiments that ran, or those that were attempted and could not run."""
    attempts = examined.results.attempts
    finished = {each.experiment for each in attempts if each.obstacle is None}
    return finished if ran else {each.experiment for each in attempts} - finished


def _share_of_gradients_used(run: Run) -> float:
    finished = [g for g in run.ledger.gradients.values() if g.used or g.wiped_by]
    return sum(bool(each.used) for each in finished) / (len(finished) or 1)


def _clips_in_force(run: Run) -> int:
    """Count the lines whose clip acts on the true gradients that an update then uses."""
    given_nothing = {id(each.clip.stack) for each in run.ledger.clippings if not each.clip.params}
    acting = (each.clip for each in run.ledger.clippings if each.guards and not each.scaled)
    return len({id(clip.stack) for clip in acting if clip.before} - given_nothing)


def _keeps_layers_frozen(before: Run, after: Run) -> bool:
    """Whether the layers that the script put in eval mode one by one are still in it."""
    old, new = (
        {(each.dropout_on, each.norm_on) for each in run.training if each.training}
        for run in (before, after)
    )
    return new <= old if old else all(each.whole or each.training for each in before.of(ModeSet))


def _loader_lengths(run: Run) -> set[int | None]:
    for_evaluation = {id(each.source) for each in run.evaluations}
    return {each.length for each in run.of(LoaderPass) if id(each) not in for_evaluation}


# What the script did, which no edit may do less of. An edit could hide a finding in that way.
_WORK: dict[str, Callable[[Run], float]] = {
    "fewer weights train": lambda run: sum(c.values for c in run.trace.cohorts_in(run.trace.moved)),
    "more gradients are thrown away": _share_of_gradients_used,
    "a clip is no longer in force": _clips_in_force,
    "the scheduler is no longer stepped": lambda run: bool(run.of(ScheduleStep)),
    "dropout no longer runs in training": lambda run: any(f.dropout_on for f in run.training),
    "the script no longer evaluates": lambda run: any(each.read for each in run.evaluations),
    "the script no longer saves or loads": lambda run: bool(run.of(Checkpoint)),
    "the script no longer prints": lambda run: bool(run.of(Printed)),
}
