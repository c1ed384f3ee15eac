"""Sort forward passes into training, evaluation, and auxiliary ones such as a teacher's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from buglab.trace.events import (
    Backward,
    Batch,
    Checkpoint,
    Event,
    Forward,
    LoaderPass,
    Loss,
    ModeSet,
    Printed,
    Read,
    Update,
)
from buglab.trace.model import Trace

_CallSite = tuple[int, int, bool, bool]


@dataclass(eq=False)
class Evaluation:
    """Consecutive forward passes whose outputs are not trained on, such as one validation run."""

    step: int
    forwards: list[Forward] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    # Whether the script used a result. It does not when it only refreshes BatchNorm statistics.
    read: bool = False
    source: LoaderPass | None = None  # the pass over a loader that fed it
    batches: int = 0  # how many that pass gave
    # How many predictions the script compared with targets, and how many of them were equal.
    compared: int = 0
    equal: int = 0

    @property
    def calls(self) -> list[Forward]:
        """Layers that are called one after another see the same rows, so the first layer counts."""
        return [each for each in self.forwards if each.stack is self.forwards[0].stack]

    @property
    def rows_loaded(self) -> int:
        """The rows that its loader gave, if it ran to its end. Otherwise zero."""
        source = self.source
        if source is None or source.cut or self.batches != source.length:
            return 0
        return source.rows - source.dropped

    @property
    def loss(self) -> float | None:
        """The mean loss per sample. Of several loss functions, the first one called counts."""
        calls = [e for e in self.losses if e.stack is self.losses[0].stack and e.value is not None]
        total = sum((each.value or 0.0) * each.counted * each.rows for each in calls)
        rows = sum(each.counted * each.rows for each in calls)
        return total / rows if rows else None

    @property
    def accuracy(self) -> float | None:
        return self.equal / self.compared if self.compared else None


def _call_site(forward: Forward) -> _CallSite:
    return id(forward.stack), forward.params, forward.graph, forward.training


def training_forwards(forwards: Sequence[Forward]) -> list[Forward]:
    consumed = {_call_site(forward) for forward in forwards if forward.consumed}
    return [forward for forward in forwards if _call_site(forward) in consumed]


def find_evaluations(trace: Trace, for_training: set[int]) -> list[Evaluation]:
    """Training, or a new pass over a loader, ends an evaluation. A progress line does not."""
    events, agreements = trace.events, {each.position: each for each in trace.agreements}
    evaluating = _evaluating_call_sites(events, for_training)
    evaluations: list[Evaluation] = []
    current: Evaluation | None = None
    batches = _batches_of_passes(events)
    source: LoaderPass | None = None
    may_be_over = False
    kept: set[Evaluation] = set()
    has_trained = False
    for position, event in enumerate(events):
        if isinstance(event, Forward) and _call_site(event) in evaluating:
            fetched = batches[id(source)]
            has_more = bool(fetched) and position < fetched[-1]
            if current is None or (may_be_over and not (has_more or _continues(current, event))):
                current = Evaluation(event.step, source=source, batches=len(fetched))
                if evaluations and evaluations[-1].source is source:
                    current.source = None
                evaluations.append(current)
            current.forwards.append(event)
            may_be_over = False
            if agreement := agreements.get(position):
                current.compared += agreement.values
                current.equal += agreement.equal
            if has_trained:
                kept.add(current)
        elif isinstance(event, LoaderPass):
            current, source = None, event
        elif isinstance(event, Update | Backward) or id(event) in for_training:
            current = source = None
            has_trained |= isinstance(event, Backward) and bool(event.reached)
        elif current is None:
            continue
        elif isinstance(event, Loss) and not event.consumed:
            current.losses.append(event)
            current.read = True
            kept.add(current)
        elif isinstance(event, Read):
            current.read = True
            if event.method != "detach":
                kept.add(current)
        elif isinstance(event, Printed | Checkpoint | ModeSet):
            current.read |= not isinstance(event, ModeSet)
            may_be_over = True
    # Before training, passes whose results are not read only check shapes or prepare features.
    return [each for each in evaluations if each.step or each in kept]


def _batches_of_passes(events: Sequence[Event]) -> defaultdict[int, list[int]]:
    """Map the id of each pass over a loader to the positions of its batches."""
    latest: dict[int, int] = {}
    batches = defaultdict(list)
    for position, event in enumerate(events):
        if isinstance(event, LoaderPass):
            latest[event.loader] = id(event)
        elif isinstance(event, Batch) and event.loader in latest:
            batches[latest[event.loader]].append(position)
    return batches


def _continues(evaluation: Evaluation, forward: Forward) -> bool:
    """Whether this call takes the next batch. With no loader, all but the last have one size."""
    calls = (each for each in evaluation.forwards if _call_site(each) == _call_site(forward))
    if evaluation.source is not None:
        return any(calls)
    if not (batches := list(calls)) or forward.inputs == batches[-1].inputs:
        return False
    size, is_full = batches[0].rows, batches[0].rows == batches[-1].rows
    return is_full and (forward.rows == size or (len(batches) > 1 and forward.rows < size))


def _evaluating_call_sites(events: Sequence[Event], for_training: set[int]) -> set[_CallSite]:
    """Find the call sites whose results are usually read, and not trained on as a teacher's are."""
    votes: Counter[_CallSite] = Counter()
    waiting: list[Forward] = []
    awaited_pass = 0  # a training forward has run, and this backward pass will consume it
    for event in events:
        vote = 0
        if isinstance(event, Forward) and id(event) in for_training:
            awaited_pass, vote = max(awaited_pass, event.backward or 0), -1
        elif isinstance(event, Forward):
            waiting.append(event)
            vote = -1 if awaited_pass else 0
        elif isinstance(event, Backward):
            awaited_pass, vote = (0 if event.number >= awaited_pass else awaited_pass), -1
        elif isinstance(event, Loss):
            vote = -1 if event.consumed else 1
        elif isinstance(event, Read):
            vote = event.method != "detach"
        elif isinstance(event, Printed | Checkpoint | ModeSet | Batch | LoaderPass | Update):
            vote = 1
        if vote:
            for forward in waiting:
                votes[_call_site(forward)] += vote
            waiting.clear()
    for forward in waiting:
        votes[_call_site(forward)] += 1
    return {site for site, count in votes.items() if count > 0}
