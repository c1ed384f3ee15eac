"""Rules for evaluation's side effects, and for copies that follow a model, as an EMA does."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.wording import count, line_of, some_of
from buglab.trace.events import Forward, Update
from buglab.trace.model import Edit, Moment, Twin, Weights

Sketches = NDArray[np.float64]
_DECAYS = 1 - np.geomspace(0.5, 1e-4, 40)


def _evaluated(run: Run) -> list[Weights]:
    """The snapshots of weights that an evaluation then used."""
    positions = {run.position(f) for evaluation in run.evaluations for f in evaluation.forwards}
    called = (snapshot for snapshot in run.trace.weights if snapshot.moment is Moment.CALLED)
    return [snapshot for snapshot in called if snapshot.position in positions]


def _values(sketch: bytes) -> Sketches:
    return np.frombuffer(sketch, "<f4").astype(np.float64)


def _is_an_average(weights: Sketches, path: Sketches) -> bool:
    """Whether some average of the path explains most of the jump from its end to these weights.

    Pruning, clipping and noise lead off the path. A step back to one of its points is no average.
    """
    jump = np.linalg.norm(weights - path[-1])
    # Each row weighs the path as a moving average does, whose first value is the path's.
    powers = _DECAYS[:, None] ** np.arange(len(path))[::-1]
    moving = np.concatenate([powers[:, :1], (powers * (1 - _DECAYS[:, None]))[:, 1:]], axis=1)
    averages = np.concatenate([moving, powers / powers.sum(axis=1, keepdims=True)]) @ path
    is_rewound = (path == weights).all(axis=1).any()
    return not is_rewound and bool(np.linalg.norm(averages - weights, axis=1).min() < jump / 2)


@np.errstate(all="ignore")
def _left_in(snapshots: list[Weights], updates: list[Update]) -> Iterator[Weights]:
    path = np.array([_values(update.sketch) for update in updates])
    moves = np.linalg.norm(np.diff(path, axis=0), axis=1)
    steps, start = [update.step for update in updates], 0
    for snapshot in snapshots:
        last = int(np.searchsorted(steps, snapshot.step, "right")) - 1
        weights = _values(snapshot.trained)
        if not start < last < len(updates) - 1:
            continue
        jump = np.linalg.norm(weights - path[last])
        went_on_from_it = np.linalg.norm(path[last + 1] - weights) < moves[last] / 2
        # Lookahead and federated averaging make such jumps between evaluations too.
        is_lone = moves[start:last].max() < jump / 2
        if went_on_from_it and is_lone and _is_an_average(weights, path[: last + 1]):
            yield snapshot
        start = last + 1


@rule(
    "evaluation-changes-weights",
    severity=Severity.WARNING,
    what="averaged weights are put into the model for evaluation, and training goes on from them",
    why="An average lags behind training. Left in the model, it takes back part of the progress "
    "at every evaluation, so the result depends on how often you evaluate.",
    fix="keep a clone of the live weights, and copy it back after the evaluation",
)
def evaluation_changes_weights(run: Run) -> Iterator[Sighting]:
    by_optimizer: dict[int | None, dict[int, Weights]] = defaultdict(dict)
    for each in _evaluated(run):
        if each.trained:
            by_optimizer[each.optimizer][each.step] = each  # the live weights may come first
    for optimizer, by_step in by_optimizer.items():
        snapshots = list(by_step.values())
        updates = [u for u in run.of(Update) if u.optimizer == optimizer and u.sketch]
        # Once is a second stage, which starts from the average of the first.
        if updates and len(left := list(_left_in(snapshots, updates))) > 1:
            first = left[0]
            loads = (w for w in run.trace.weights if w.moment is Moment.LOADED)
            load = next((w.stack for w in loads if w.step == first.step), ())
            seen = f"after {count(len(left), 'evaluation')}, from update {first.step:,} on, the "
            seen += "next update started from an average of earlier weights, not from the latest"
            yield Sighting(load or first.stack, seen, related=(first.stack,))


@rule(
    "evaluation-changes-buffers",
    severity=Severity.WARNING,
    what="a running statistic is updated in eval mode",
    why="`eval()` only sets a flag. A layer that does not read it folds the validation data into "
    "the buffers that it is trained and saved with.",
    fix="update the buffer only `if self.training`",
    explains=("rows-mixed",),
)
def evaluation_changes_buffers(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("evaluation-changes-buffers"):
        seen = f"the evaluation at {line_of(found.related[0], found.stack)} changed "
        seen += f"{found.names['buffer']}, and the next update went on from the new values"
        yield Sighting(found.stack, seen, related=found.related)


def _copies(run: Run) -> Iterator[tuple[list[Forward], Twin]]:
    """Each untrained module with a trained one's shapes: its passes, and its latest state."""
    latest: dict[int, Twin] = {}
    for snapshot in run.trace.weights:
        if snapshot.twin is not None and snapshot.position < len(run.trace.events):
            forward = run.trace.events[snapshot.position]
            if isinstance(forward, Forward) and not forward.params & run.ledger.updated:
                latest[forward.params] = snapshot.twin
    for params, copy in latest.items():
        yield [forward for forward in run.of(Forward) if forward.params == params], copy


@rule(
    "copy-buffers-stale",
    severity=Severity.ERROR,
    what="a copy follows the model's weights, but not its buffers",
    why="`parameters()` leaves out BatchNorm's running statistics. In eval mode the copy then "
    "applies trained weights to the statistics of an untrained model.",
    fix="copy the model's buffers() whenever the copy's weights are updated",
)
def copy_buffers_stale(run: Run) -> Iterator[Sighting]:
    for forwards, copy in _copies(run):
        used = [forward for forward in forwards if not forward.training and forward.step]
        if copy.weights_moved and copy.stale_buffers and used:
            seen = f"it ran in eval mode after update {used[-1].step:,} with the first values of "
            seen += f"{some_of(copy.stale_buffers, 2)}, while the model's had moved"
            lines = copy.written_at, copy.made_at, used[0].stack
            yield Sighting(next(filter(None, lines), ()), seen, related=lines)


def _update_is_lost(run: Run, copy: Twin) -> bool:
    """Whether the script averages the copy's weights, and the result goes into no module.

    A model soup does so now and then, and loads the result.
    """
    if copy.weights_moved or len(copy.averaged) < 2:
        return False
    goes_elsewhere = any(
        snapshot.step in copy.averaged
        and (snapshot.moment is Moment.LOADED or (snapshot.twin and snapshot.twin.weights_moved))
        for snapshot in run.trace.weights
    )
    return copy.averaged[1] == copy.averaged[0] + 1 or not goes_elsewhere


@rule(
    "copy-never-updated",
    severity=Severity.WARNING,
    what="a copy that should follow the model never changes",
    why="`deepcopy` takes the weights once. Assigning to a loop's variable, or to an entry of a "
    "`state_dict()`, does not write to the copy, which stays the model as it was before training.",
    fix="update the copy's weights in place after each step, as with lerp_ or copy_",
)
def copy_never_updated(run: Run) -> Iterator[Sighting]:
    passes = [forward for evaluation in run.evaluations for forward in evaluation.forwards]
    evaluating = set(map(id, passes))
    for forwards, copy in _copies(run):
        steps = {forward.step for forward in forwards}
        if _update_is_lost(run, copy):
            seen = "this line takes the copy's weights into a weighted mean on step after step, "
            seen += f"and the copy was called {count(len(forwards), 'time')} without changing"
            yield Sighting(copy.averaged_at, seen, related=(copy.made_at, forwards[0].stack))
            continue
        # A teacher or a reference feeds the loss, and a baseline is evaluated beside the model.
        is_only_evaluated = all(id(forward) in evaluating for forward in forwards)
        is_baseline = any(forward.params & run.ledger.updated for forward in passes)
        is_stuck = run.ran_in_full and not copy.weights_moved and 1 < len(steps) < run.trace.steps
        if is_stuck and is_only_evaluated and not is_baseline:
            seen = f"it had the same weights in {count(len(steps), 'evaluation')}, up to update "
            seen += f"{max(steps):,}, and the trained model was never evaluated"
            yield Sighting(copy.made_at or forwards[0].stack, seen, related=(forwards[0].stack,))


@rule(
    "copy-is-the-model",
    severity=Severity.ERROR,
    what="a copy that should follow the model shares its weights",
    why="Assignment, `copy.copy`, `.data` and `detach()` copy nothing. The average or the target "
    "network then never lags, and an in-place update of it edits the model.",
    fix="make the copy with copy.deepcopy(model), or clone() each tensor",
)
def copy_is_the_model(run: Run) -> Iterator[Sighting]:
    for edit in run.trace.state_edits:
        if edit.edit is Edit.FROM_ITSELF:
            seen = f"after update {edit.step:,}, {line_of(edit.stack, edit.cause or edit.stack)} "
            seen += f"updated {edit.name or 'a trained tensor'} from its own memory"
            yield Sighting(edit.cause or edit.stack, seen, related=(edit.stack,))
