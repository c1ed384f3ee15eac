"""Judging runs as they come in, and sorting them into classes of behaviour."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from buglab.analysis.endings import error_line
from buglab.analysis.run import Run
from buglab.experiment.verdicts import Judgement, judge
from buglab.lab.curves import curves_of, gaps_between
from buglab.lab.measures import looks_of, measure
from buglab.lab.references import References
from buglab.lab.results import Change, Series
from buglab.orderings.block import Unit
from buglab.orderings.classes import fingerprint, is_dormant, print_alike
from buglab.orderings.orders import Order
from buglab.orderings.results import Behaviour
from buglab.orderings.search import Leaf
from buglab.orderings.sentences import behaviour_sentence
from buglab.trace.events import LoggedScalar, Printed
from buglab.trace.model import Trace

CURVES = ("validation_loss", "loss", "grad_norm", "weight_distance", "lr", "loss_scale")


@dataclass
class Member:
    leaf: Leaf
    curves: dict[str, Series]
    change: Change | None
    raised_in: str
    own: Behaviour  # as this run measured it


@dataclass
class Group:
    behaviour: Behaviour
    printed: Run  # only what it printed, so that thousands of groups stay small
    members: list[Member] = field(default_factory=list)


class Sorter:
    def __init__(self, references: References, units: Sequence[Unit]) -> None:
        self._references, self._units = references, units
        self._reference, self._noise = references.runs[0], references.noise
        self._groups: dict[str, list[Group]] = defaultdict(list)
        self._series: dict[str, Series] = {}

    @property
    def groups(self) -> list[Group]:
        return [group for alike in self._groups.values() for group in alike]

    def add(self, leaf: Leaf, run: Run) -> Behaviour:
        judgement = self._judge(run, is_dormant(leaf.order, self._units))
        key = fingerprint(run, judgement, self._noise)
        own = self._behaviour(run, judgement)
        if (group := self._find(key, run)) is None:
            group = Group(dataclasses.replace(own), _only_printed(run))
            self._groups[key].append(group)
        stack = run.trace.outcome.stack if run.trace.outcome.status == "raised" else ()
        change = next(map(Change.of, judgement.changes), None)
        raised_in = stack[-1].text.strip() if stack else ""
        group.members.append(Member(leaf, self.curves(run), change, raised_in, own))
        return group.behaviour

    def class_of(self, order: Order) -> Behaviour:
        return next(g.behaviour for g in self.groups if any(order in m.leaf for m in g.members))

    def match(self, run: Run, dormant: bool) -> Behaviour | None:
        """The class that a run of some other patch belongs to."""
        group = self._find(fingerprint(run, self._judge(run, dormant), self._noise), run)
        return group.behaviour if group else None

    def curves(self, run: Run) -> dict[str, Series]:
        """Equal curves are one object."""
        curves = curves_of(run)
        if run is not self._reference:
            curves |= gaps_between(self._reference, run)
            # Before the first backward pass, the probe does not know which weights are trained.
            unknown = {step.number for step in run.steps if step.digest == 0}
            _drop(curves, "weight_distance", unknown)
        if not run.trace.outcome.completed:
            # A forward pass that never got its backward looks like an evaluation.
            evaluated = {evaluation.step for evaluation in self._reference.evaluations}
            _drop(curves, "validation_loss", {e.step for e in run.evaluations} - evaluated)
        return {
            name: self._series.setdefault(repr(curves[name]), curves[name])
            for name in CURVES
            if name in curves
        }

    def _judge(self, run: Run, dormant: bool) -> Judgement:
        return judge(self._reference, run, self._noise, is_dormant=dormant)

    def _find(self, key: str, run: Run) -> Group | None:
        alike = self._groups.get(key, ())
        return next((g for g in alike if print_alike(g.printed, run, self._noise)), None)

    def _behaviour(self, run: Run, judgement: Judgement) -> Behaviour:
        experiment, spread = self._references.experiment, self._references.spread
        own = measure(run, experiment.metric)
        behaviour = Behaviour(judgement.verdict, updates=own.steps, warnings=judgement.warnings)
        behaviour.error = error_line(run.trace.outcome)
        behaviour.final_loss = None if behaviour.error else own.final_loss
        if judgement.verdict == "silent" and spread is not None:
            behaviour.looks = looks_of([run], spread, experiment.metric)
        reason = ", and ".join(dict.fromkeys(unit.idle for unit in self._units if unit.idle))
        behaviour.sentence = behaviour_sentence(behaviour, own, experiment, reason)
        return behaviour


def _drop(curves: dict[str, Series], name: str, steps: set[int]) -> None:
    series = curves.pop(name, Series())
    if kept := [index for index, step in enumerate(series.x) if step not in steps]:
        curves[name] = Series([series.x[i] for i in kept], [series.y[i] for i in kept])


def _only_printed(run: Run) -> Run:
    last_update = [update for step in run.steps[-1:] for update in step.updates]
    outcome = dataclasses.replace(run.trace.outcome, traceback="")
    events = [*run.of(Printed), *run.of(LoggedScalar), *last_update]
    return Run(
        Trace(
            outcome=outcome,
            events=events,
            files=run.trace.files,
            partial_lines=run.trace.partial_lines,
        )
    )
