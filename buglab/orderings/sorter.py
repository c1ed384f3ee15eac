"""Judge each order's run, group the orders that behave the same, and summarise the groups."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from buglab.analysis.endings import error_line
from buglab.analysis.run import Run
from buglab.comparison import Cause
from buglab.comparison.files import largest_cell_gap
from buglab.comparison.printed import printed_difference
from buglab.experiment.noise import Noise
from buglab.experiment.verdicts import Judgement, judge
from buglab.lab.curves import curves_of, gaps_between
from buglab.lab.measures import looks_of, measure
from buglab.lab.references import References
from buglab.lab.results import Change, Series
from buglab.orderings import rules
from buglab.orderings.block import Block, Layout, Unit
from buglab.orderings.orders import Leaf, Order, describe_moves, shortest
from buglab.orderings.results import (
    VALID,
    VERDICTS,
    Behaviour,
    LoopOrderings,
    OrderRun,
    Rule,
    Statement,
    behaviour_sentence,
)
from buglab.trace.events import Checkpoint, LoggedScalar, Printed, Update
from buglab.trace.model import Trace

CURVES = ("validation_loss", "loss", "grad_norm", "weight_distance", "lr", "loss_scale")
# In another loop, it could matter on which side of these an idle statement is.
_ACTS_WITH = {"backward", "unscale", "clip", "step", "update"}


@dataclass
class Member:
    leaf: Leaf
    curves: dict[str, Series]
    run: OrderRun  # `summarise` fills in its indices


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
        stored = OrderRun(list(leaf.order), leaf.prefix, 0, {}, change, raised_in)
        stored.sentence, stored.final_loss = own.sentence, own.final_loss
        group.members.append(Member(leaf, self.curves(run), stored))
        return group.behaviour

    def class_of(self, order: Order) -> Behaviour:
        return next(g.behaviour for g in self.groups if any(order in m.leaf for m in g.members))

    def match(self, run: Run, dormant: bool) -> Behaviour | None:
        """The class that a run of some other patch belongs to."""
        group = self._find(fingerprint(run, self._judge(run, dormant), self._noise), run)
        return group.behaviour if group else None

    def curves(self, run: Run) -> dict[str, Series]:
        """The run's curves. Equal curves of different runs share one object, to save memory."""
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


def fingerprint(run: Run, judgement: Judgement, noise: Noise) -> str:
    """Hash a run's weights, evaluations, checkpoints, warnings and exception.

    The hash leaves out source lines and the order of events within a step. For a run that crashed,
    it leaves out the weights too, unless they were saved.
    """
    outcome = run.trace.outcome
    facts: list[object] = [judgement.verdict, sorted(judgement.warnings), error_line(outcome)]
    facts += [run.trace.steps, any(change.cause is Cause.MEMORY for change in judgement.changes)]
    if noise.first is not None:  # the script does not repeat, so only proven changes count
        facts += [(change.step, change.cause) for change in judgement.changes]
    else:
        facts += [(c.step, c.action, c.contents) for c in run.of(Checkpoint)]
    if noise.first is None and outcome.completed:
        # An update that moved nothing may have come before the probe knew the weights.
        facts += [(u.step, u.sketch, u.digest) for u in run.of(Update) if u.size != 0]
        facts += [step.digest for step in run.steps[-1:]]
        facts += [(e.step, e.loss, [f.outputs for f in e.forwards]) for e in run.evaluations]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def print_alike(one: Run, other: Run, noise: Noise) -> bool:
    """Whether two runs print the same, timings aside. A hash could not leave those out."""
    if noise.first is not None or not one.trace.outcome.completed:
        return True
    if largest_cell_gap(one, other, noise.printed):
        return False
    return printed_difference(one, other, lambda step: 0.0, noise.printed) is None


def is_dormant(order: Order, units: Sequence[Unit]) -> bool:
    """Whether this order might change nothing only because a moved statement is idle here."""
    return any(
        (index < other) != (order.index(index) < order.index(other))
        for index, unit in enumerate(units)
        for other, partner in enumerate(units)
        if unit.idle and partner.roles & _ACTS_WITH
    )


def summarise(
    references: References, block: Block, layout: Layout, sorter: Sorter
) -> LoopOrderings:
    moving, fixed = layout.moving(), layout.fixed()
    names = [unit.name for unit in block.units]
    # People say that the clip comes after the step, not that the step comes before the clip.
    anchors = [i for i, unit in enumerate(block.units) if unit.roles & {"backward", "step"}]
    verdicts: dict[Order, str] = {}
    groups = sorter.groups
    for group in groups:
        orders = [order for member in group.members for order in member.leaf.orders()]
        behaviour, example = group.behaviour, shortest(orders)
        behaviour.orders, behaviour.example = len(orders), list(example)
        behaviour.example_moves = describe_moves(example, names, anchors)
        own = next(member.run for member in group.members if example in member.leaf)
        behaviour.sentence, behaviour.final_loss = own.sentence, own.final_loss
        verdicts |= dict.fromkeys(orders, behaviour.verdict)
    groups.sort(key=lambda group: _listing_order(group.behaviour))

    series: dict[int, tuple[int, Series]] = {}

    def numbered(curves: Mapping[str, Series]) -> dict[str, int]:
        return {n: series.setdefault(id(s), (len(series), s))[0] for n, s in curves.items()}

    reference_curves = numbered(sorter.curves(references.runs[0]))
    members = [(member, index) for index, group in enumerate(groups) for member in group.members]
    runs = [
        dataclasses.replace(m.run, behaviour=index, curves=numbered(m.curves))
        for m, index in sorted(members, key=lambda pair: pair[0].leaf.order)
    ]
    found, mispredicted = checked_rules(verdicts, moving, fixed)
    experiment, counts = references.experiment, Counter(verdicts.values())
    measures = experiment.references[0].measures
    idle = [f"`{each.name}` does nothing here: {each.idle}" for each in moving if each.idle]
    notes = [*experiment.notes, *idle]
    if block.outside:
        notes.append(
            f"left in place, outside this block: {', '.join(block.outside)}; "
            "`--statements` with line numbers chooses another block"
        )
    return LoopOrderings(
        loop=experiment.loop,
        precision=experiment.precision,
        file=block.file.name,
        cell=block.file.site_of(block.statements[0]).cell,
        statements=moving,
        fixed=fixed,
        orders=len(verdicts),
        run=len(runs),
        inferred=len(verdicts) - len(runs),
        counts={verdict: counts[verdict] for verdict in VERDICTS},
        classes=[group.behaviour for group in groups],
        rules=found,
        mispredicted=mispredicted,
        updates=measures.steps,
        evaluations=measures.evaluations,
        metric=experiment.metric,
        final_loss=measures.final_loss,
        notes=notes,
        reference_curves=reference_curves,
        runs=runs,
        series=[each for _, each in series.values()],
    )


def _listing_order(behaviour: Behaviour) -> tuple[int, int, list[int]]:
    return VERDICTS.index(behaviour.verdict), -behaviour.orders, behaviour.example


def checked_rules(
    verdicts: Mapping[Order, str], moving: Sequence[Statement], fixed: Sequence[Statement]
) -> tuple[list[Rule], int | None]:
    """The rules, and the number of orders whose validity they get wrong."""
    valid = {order for order, verdict in verdicts.items() if verdict in VALID}
    if not valid:
        return [], None
    positions = [statement.position or 0 for statement in fixed]
    derived = rules.derive(sorted(verdicts), valid, positions)

    mispredicted, breakers = 0, Counter[rules.Constraint]()
    alone: dict[rules.Constraint, list[Order]] = defaultdict(list)
    for order in verdicts:
        broken = rules.broken(derived, order, positions)
        mispredicted += (not broken) != (order in valid)
        breakers.update(broken)
        if len(broken) == 1:
            alone[broken[0]].append(order)
    names = [statement.name for statement in (*moving, *fixed)]
    found = []
    for rule in derived:
        counts = Counter(verdicts[order] for order in alone[rule])
        outcomes = {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}
        example = list(shortest(alone[rule]))
        text = rule.text(names)
        found.append(
            Rule(rule.form, list(rule.statements), text, breakers[rule], outcomes, example)
        )
    return found, mispredicted
