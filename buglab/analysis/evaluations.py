"""Sort forward passes into training, evaluation, and auxiliary ones such as a teacher's."""

from collections import Counter
from collections.abc import Callable, Sequence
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

_Place = tuple[int, int, bool, bool]


@dataclass
class Evaluation:
    """Consecutive forward passes whose outputs are not trained on, such as one validation run."""

    step: int
    forwards: list[Forward] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    # Whether the script used a result. It does not when it only refreshes BatchNorm statistics.
    read: bool = False

    @property
    def loss(self) -> float | None:
        """The mean loss per sample. Of several loss functions, the first one called counts."""
        return self._loss_over(lambda loss: loss.rows * loss.counted)

    @property
    def comparable_loss(self) -> float | None:
        """As `loss`, but a sum is spread over the ignored targets too, as in older baselines."""
        return self._loss_over(lambda loss: loss.rows)

    def _loss_over(self, weight: Callable[[Loss], float]) -> float | None:
        calls = [e for e in self.losses if e.stack is self.losses[0].stack and e.value is not None]
        total = sum((each.value or 0.0) * each.counted * each.rows for each in calls)
        rows = sum(map(weight, calls))
        return total / rows if rows else None


def _place(forward: Forward) -> _Place:
    return id(forward.stack), forward.params, forward.graph, forward.training


def training_forwards(forwards: Sequence[Forward]) -> list[Forward]:
    consumed = {_place(forward) for forward in forwards if forward.consumed}
    return [forward for forward in forwards if _place(forward) in consumed]


def find_evaluations(events: Sequence[Event], for_training: set[int]) -> list[Evaluation]:
    evaluating = _evaluating_places(events, for_training)
    evaluations: list[Evaluation] = []
    current: Evaluation | None = None
    for event in events:
        if isinstance(event, Forward) and _place(event) in evaluating:
            if current is None:
                evaluations.append(current := Evaluation(event.step))
            current.forwards.append(event)
        elif current is None:
            continue
        elif isinstance(event, Loss) and not event.consumed:
            current.losses.append(event)
            current.read = True
        elif isinstance(event, Read):
            current.read = True
        elif isinstance(event, Printed | Checkpoint):
            current.read, current = True, None
        elif isinstance(event, Update | Backward | LoaderPass | ModeSet) or (
            id(event) in for_training
        ):
            current = None
    return evaluations


def _evaluating_places(events: Sequence[Event], for_training: set[int]) -> set[_Place]:
    """Find the call sites that mostly evaluate, and do not feed a training step as a teacher's."""
    votes: Counter[_Place] = Counter()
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
                votes[_place(forward)] += vote
            waiting.clear()
    for forward in waiting:
        votes[_place(forward)] += 1
    return {place for place, count in votes.items() if count > 0}
