"""The rules that a correct training run obeys, and how their findings are grouped by cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from buglab.analysis.run import Run
from buglab.analysis.wording import line_of
from buglab.rules import (
    batching,
    best_checkpoint,
    checkpoints,
    clipping,
    copies,
    data,
    fitting,
    gradients,
    losses,
    modes,
    parameters,
    rank_data,
    rank_gradients,
    replays,
    replicas,
    reported_numbers,
    schedules,
    targets,
    unused,
    validation,
)
from buglab.rules.causes import Causes
from buglab.rules.findings import Finding, Remark, Rule, Severity, Sighting
from buglab.trace.experiments import Attempt

__all__ = ["RULES", "RULES_ACROSS_RANKS", "RuleResults", "apply_rules"]

# Findings are listed in this order, and a rule comes before those that it explains.
_ACROSS_RANKS = (replicas, rank_gradients, rank_data, reported_numbers)
_FAMILIES = (
    *_ACROSS_RANKS,
    *(checkpoints, copies, best_checkpoint),
    *(targets, batching),
    *(parameters, gradients, clipping, schedules),
    *(replays, modes, data, validation, losses),
    *(unused, fitting),
)
RULES: dict[str, Rule] = {
    rule.name: rule
    for family in _FAMILIES
    for rule in vars(family).values()
    if isinstance(rule, Rule)
}
RULES_ACROSS_RANKS = {
    rule.name for each in _ACROSS_RANKS for rule in vars(each).values() if isinstance(rule, Rule)
}
# A NaN loss is a symptom, so it is listed under any other finding that could have caused it.
_SYMPTOM = losses.loss_not_finite.name


@dataclass
class RuleResults:
    findings: list[Finding] = field(default_factory=list)  # root causes, with their consequences
    suppressed: list[Finding] = field(default_factory=list)
    failures: dict[str, Exception] = field(default_factory=dict)  # rules that raised, by name
    attempts: list[Attempt] = field(default_factory=list)  # the probe's, and then the rules'
    remarks: list[tuple[str, str]] = field(default_factory=list)  # a rule, and its summary line


def apply_rules(run: Run, is_ignored: Callable[[Finding], bool] = lambda _: False) -> RuleResults:
    """Apply every rule to every rank. Ignoring a finding also hides those that its rule explains.

    A rule that compares ranks finds them in the `ranks` of rank 0's run.
    """
    results = RuleResults(attempts=[each for rank in run.ranks for each in rank.trace.attempts])
    sightings = [pair for rank in range(len(run.ranks)) for pair in _detect(run, rank, results)]
    order = {name: index for index, name in enumerate(RULES)}
    sightings.sort(key=lambda pair: order[pair[0].name])

    findings: dict[tuple[str, str], Finding] = {}
    for root, *effects in _by_root_cause(sightings, is_ignored):
        finding, shown = root[0].finding(root[1]), [rule.finding(each) for rule, each in effects]
        key = finding.rule, finding.site.place if finding.site else ""
        first = findings.get(key, finding)
        findings[key] = _with_consequences(first, finding, [f for f in shown if not is_ignored(f)])
    for finding in findings.values():
        (results.suppressed if is_ignored(finding) else results.findings).append(finding)
    return results


def _detect(job: Run, rank: int, results: RuleResults) -> Iterator[tuple[Rule, Sighting]]:
    """Yield what the rules see on one rank. Their attempts and failures go into `results`."""
    run = job.ranks[rank]
    causes = Causes(run)
    for rule in RULES.values():
        try:
            said = list(rule.detect(run))
        except Exception as error:
            results.failures[rule.name] = error
            continue
        results.attempts += [each for each in said if isinstance(each, Attempt)]
        remarks = (each for each in said if isinstance(each, Remark))
        results.remarks += [(rule.name, f"{line_of(each.stack)}: {each.seen}") for each in remarks]
        sighted = [each for each in said if isinstance(each, Sighting)]
        yield from ((rule, each) for each in sighted if each.ranks)
        for each in causes.merged([each for each in sighted if not each.ranks]):
            yield rule, replace(each, ranks=(rank,))


def _by_root_cause(
    sightings: list[tuple[Rule, Sighting]], is_ignored: Callable[[Finding], bool]
) -> list[list[tuple[Rule, Sighting]]]:
    """Each group is a root cause, and then what follows from it, directly or not."""
    groups: list[list[tuple[Rule, Sighting]]] = []
    for effect in sorted(sightings, key=lambda pair: _causes_among(sightings, *pair) > 0):
        causes = (group for group in groups if _causes_among(group, *effect))
        if effect[0].name == _SYMPTOM:  # ignoring a guessed cause must not hide the NaN
            causes = (group for group in causes if not is_ignored(group[0][0].finding(group[0][1])))
        if (cause := next(causes, None)) is None:
            groups.append([effect])
        else:
            cause.append(effect)
    return groups


def _with_consequences(first: Finding, again: Finding, effects: list[Finding]) -> Finding:
    """Merge two findings on one line. The result is an error if any part of it is one."""
    by_rule: dict[str, Finding] = {}
    for effect in (*first.consequences, *effects):
        by_rule[effect.rule] = _on_ranks_of_both(by_rule.get(effect.rule, effect), effect)
    is_error = any(each.severity is Severity.ERROR for each in (first, again, *effects))
    severity = Severity.ERROR if is_error else Severity.WARNING
    merged = _on_ranks_of_both(first, again)
    return replace(merged, consequences=tuple(by_rule.values()), severity=severity)


def _on_ranks_of_both(first: Finding, again: Finding) -> Finding:
    return replace(first, ranks=tuple(sorted({*first.ranks, *again.ranks})))


def _causes_among(sightings: list[tuple[Rule, Sighting]], rule: Rule, sighting: Sighting) -> int:
    return sum(_explains(*other, rule, sighting) for other in sightings)


def _explains(cause: Rule, of_cause: Sighting, effect: Rule, of_effect: Sighting) -> bool:
    if {*of_cause.ranks}.isdisjoint(of_effect.ranks):
        return False
    if effect.name == _SYMPTOM:
        return cause is not effect and cause not in (modes.graph_kept, modes.graph_in_evaluation)
    return effect.name in cause.explains and bool(of_cause.params & of_effect.params)
