"""A trace, read as a sequence of training steps, evaluations and scheduler steps."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import TypeVar

from buglab.analysis.evaluations import Evaluation, find_evaluations, training_forwards
from buglab.analysis.ledger import Ledger
from buglab.trace.events import (
    Backward,
    Clip,
    Event,
    Forward,
    LoaderPass,
    Params,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)
from buglab.trace.experiments import Attempt, Evidence
from buglab.trace.model import Trace
from buglab.trace.watch import BlindSpot

AnEvent = TypeVar("AnEvent", bound=Event)
Item = TypeVar("Item")
_UPDATES_TO_WAIT = 100  # for an optimizer or a loss that is used only now and then


@dataclass
class Step:
    """One training step: the events after the previous step's last update, up to its own last."""

    number: int
    updates: list[Update] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)  # without those for evaluation
    backwards: list[Backward] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    @property
    def loss(self) -> float | None:
        """The training loss: the sum over micro-batches, or that of a closure's last call."""
        passes = [b for b in self.backwards if b.reached or b.accumulates]
        counted = [b for b in passes if not b.in_closure] + [b for b in passes if b.in_closure][-1:]
        losses = [b.loss for b in counted if b.loss is not None]
        return sum(losses) if losses else None

    @property
    def grad_norm(self) -> float:
        """The norm of all the gradients that the optimizers were given."""
        return math.hypot(*(update.grad_norm for update in self.updates))

    @property
    def size(self) -> float:
        return math.hypot(*(update.size for update in self.updates))

    @property
    def lrs(self) -> tuple[float, ...]:
        """The distinct learning rates, so that regrouping parameters changes nothing."""
        return tuple(sorted({lr for update in self.updates for lr in update.lrs}, reverse=True))

    @property
    def skipped(self) -> bool:
        return any(update.skipped for update in self.updates)

    @property
    def digest(self) -> int | None:
        digests = [update.digest for update in self.updates if update.digest is not None]
        return sum(digests) % 2**64 if len(digests) == len(self.updates) else None


@dataclass
class Schedule:
    """A learning-rate scheduler, with its steps and the updates of its optimizer."""

    built: ScheduleBuilt
    steps: list[ScheduleStep]
    updates: list[Update]

    @property
    def rates(self) -> list[float]:
        return [max(update.lrs, default=0.0) for update in self.updates]


class Run:
    def __init__(self, trace: Trace, job: "Run | None" = None) -> None:
        self.trace = trace
        self._job = job  # rank 0's run, for any other rank
        # For `--resume-args`: a run that began after this update of it, or why there is none.
        self.resumed: tuple[Run, int] | Attempt | None = None
        self._by_kind: dict[type, list[Event]] = defaultdict(list)
        for event in trace.events:
            self._by_kind[type(event)].append(event)

    @cached_property
    def _peers(self) -> list["Run"]:
        return [Run(peer, self) for peer in self.trace.peers]

    @property
    def ranks(self) -> tuple["Run", ...]:
        """The run of each of the job's processes, this one first."""
        return (self, *self._peers)

    @property
    def other_ranks(self) -> list["Run"]:
        return [rank for rank in (self._job or self).ranks if rank is not self]

    def of(self, kind: type[AnEvent]) -> list[AnEvent]:
        return self._by_kind[kind]  # type: ignore[return-value]

    def of_all_ranks(self, kind: type[AnEvent]) -> list[AnEvent]:
        return [event for rank in self.ranks for event in rank.of(kind)]

    def evidence_for(self, rule: str) -> list[Evidence]:
        return [each for each in self.trace.evidence if each.rule == rule]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(event): position for position, event in enumerate(self.trace.events)}

    def position(self, event: Event) -> int:
        return self._positions[id(event)]

    def before(self, event: Event, kind: type[AnEvent]) -> list[AnEvent]:
        events = self.of(kind)
        return events[: bisect.bisect_left(events, self.position(event), key=self.position)]

    def after(self, event: Event, kind: type[AnEvent]) -> list[AnEvent]:
        events = self.of(kind)
        return events[bisect.bisect_right(events, self.position(event), key=self.position) :]

    def optimizer_after(self, event: Event) -> int | None:
        """The optimizer that makes the next step."""
        return self.steps[event.step].updates[0].optimizer if event.step < len(self.steps) else None

    @cached_property
    def training(self) -> list[Forward]:
        """The forward passes that are for training, as opposed to evaluation."""
        return training_forwards(self.of(Forward))

    @cached_property
    def training_ids(self) -> set[int]:
        return set(map(id, self.training))

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        return find_evaluations(self.trace, self.training_ids)

    @cached_property
    def evaluations_by_site(self) -> list[list[Evaluation]]:
        return list(grouped(self.evaluations, lambda each: id(each.forwards[0].stack)).values())

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.trace.events)

    @cached_property
    def steps(self) -> list[Step]:
        """The training steps in order: `steps[0]` is step 1."""
        steps = [Step(number) for number in range(1, self.trace.steps + 1)]
        for event in self.trace.events:
            if isinstance(event, Update):
                steps[event.step - 1].updates.append(event)
                steps[event.step - 1].events.append(event)
            elif event.step < len(steps):
                step = steps[event.step]
                step.events.append(event)
                if isinstance(event, Backward):
                    step.backwards.append(event)
                elif isinstance(event, Clip):
                    step.clips.append(event)
                elif isinstance(event, Forward) and id(event) in self.training_ids:
                    step.forwards.append(event)
        return steps

    @cached_property
    def schedules(self) -> list[Schedule]:
        """The run's schedulers, without those inside another, such as a SequentialLR."""
        parts = {part for built in self.of(ScheduleBuilt) for part in built.parts}
        steps = grouped(self.of(ScheduleStep), lambda step: step.schedule)
        updates = grouped(self.of(Update), lambda update: update.optimizer)
        return [
            Schedule(built, steps[built.schedule], updates[built.optimizer])
            for built in self.of(ScheduleBuilt)
            if built.schedule not in parts
        ]

    @cached_property
    def given_gradients(self) -> Params:
        return union(b.reached for b in self.of(Backward) if b.accumulates and b.norm)

    @cached_property
    def follows_a_metric(self) -> bool:
        """Whether a schedule sets the learning rate by a result, as `ReduceLROnPlateau` does."""
        return any(built.wants for built in self.of(ScheduleBuilt))

    @property
    def blind_spots(self) -> list[BlindSpot]:
        return [spot for rank in self.ranks for spot in rank.trace.blind_spots]

    @property
    def ran_to_its_end(self) -> bool:
        return self.trace.outcome.status == "finished"

    @cached_property
    def was_cut(self) -> bool:
        """Whether `--short` cut a pass over a loader."""
        return any(start.cut for start in self.of(LoaderPass))

    @property
    def ran_in_full(self) -> bool:
        """Whether it made every update that the script was written to make."""
        return self.ran_to_its_end and not self.was_cut

    @property
    def was_stopped_early(self) -> bool:
        """Whether buglab may have stopped it before a second optimizer or loss had its turn."""
        return not self.ran_in_full and self.trace.steps < _UPDATES_TO_WAIT


def union(sets: Iterable[Params]) -> Params:
    return reduce(or_, sets, 0)


def grouped(items: Iterable[Item], key: Callable[[Item], object]) -> dict[object, list[Item]]:
    """Group items by a key, in order. Looking up any other key gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def by_call_site(events: Iterable[AnEvent]) -> list[list[AnEvent]]:
    """Group events by call stack, in the order in which each stack first ran."""
    return list(grouped(events, lambda event: id(event.stack)).values())  # stacks are interned
