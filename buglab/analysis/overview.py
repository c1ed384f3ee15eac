"""What a run did, whether or not a rule objects. The field names are keys of `check`'s JSON."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from buglab.analysis.loss_path import LossPath, loss_path
from buglab.analysis.rank_overview import RanksOverview, ranks_overview
from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run, union
from buglab.trace.events import Forward, Loss, OptimizerBuilt, Params, Read, Update
from buglab.trace.experiments import INAPPLICABLE, Attempt, Experiment


@dataclass(frozen=True)
class Parameters:
    tensors: int
    values: int
    example: str | None


@dataclass(frozen=True)
class Span:
    least: int
    most: int


@dataclass(frozen=True)
class RatePath:
    """An optimizer's learning rate over the run: at each update, that of its highest group."""

    optimizer: str
    first: float
    highest: float
    highest_at: int
    lowest: float
    lowest_at: int
    last: float


@dataclass(frozen=True)
class Overview:
    trained: Parameters  # they got gradients, and moved
    frozen: Parameters  # in a model that takes part in training, and no gradient reached them
    unmoved: Parameters  # they got gradients, and stayed as they were
    decayed: Parameters  # trained under an optimizer's weight decay
    decayed_vectors: Parameters  # those of them with one dimension: biases and norms' scales
    backward_passes: Span | None  # for each update
    learning_rates: tuple[RatePath, ...]
    rows_evaluated: Span | None  # in each evaluation
    experiments: tuple[Attempt, ...]
    loss: LossPath | None = None
    ranks: RanksOverview | None = None  # with several, the fields above describe rank 0
    noted: tuple[str, ...] = ()  # what may be a mistake, and is as often meant


def overview_of(run: Run, attempts: Sequence[Attempt], remarks: Sequence[str] = ()) -> Overview:
    trace, updates = run.trace, run.of(Update)
    in_models = _in_models_for_training(run)
    reached = run.given_gradients | union(update.with_gradient for update in updates)
    trained = trace.moved

    def described(params: Params) -> Parameters:
        cohorts = trace.cohorts_in(params)
        example = next((cohort.example for cohort in cohorts if cohort.example), None)
        return Parameters(sum(c.tensors for c in cohorts), sum(c.values for c in cohorts), example)

    return Overview(
        trained=described(trained),
        frozen=described(in_models & ~reached & ~trained),
        unmoved=described(in_models & reached & ~trained),
        decayed=described(trained & union(update.decayed for update in updates)),
        decayed_vectors=described(trained & union(update.decayed_vectors for update in updates)),
        backward_passes=_span([len(step.backwards) for step in run.steps]),
        learning_rates=tuple(_rate_paths(run)),
        rows_evaluated=_span(list(_rows_evaluated(run))),
        experiments=tuple(_one_for_each_experiment(attempts)),
        loss=loss_path(run),
        ranks=ranks_overview(run),
        noted=tuple(dict.fromkeys(remarks)),
    )


def _in_models_for_training(run: Run) -> Params:
    """A copy that is only evaluated, as a reloaded checkpoint is, has not been frozen."""
    evaluating = {id(forward) for each in run.evaluations for forward in each.forwards}
    used = {forward.model for forward in run.of(Forward) if id(forward) not in evaluating}
    return union(model.params for number, model in enumerate(run.trace.models) if number in used)


def _rows_evaluated(run: Run) -> Iterator[int]:
    shapes = {id(each.forward): each.inputs.shape for each in batches_fed(run) if each.inputs}
    # By class, since a model that is loaded again for a test is another object.
    sequence_first = {run.trace.models[model].name for model in run.trace.sequence_first}
    for evaluation in run.evaluations:
        # Layers that are called one after another see the same rows, so the first call counts.
        first = evaluation.forwards[0]
        calls = [forward for forward in evaluation.forwards if forward.stack is first.stack]
        if evaluation.source is None:
            calls = calls[:: _calls_per_batch(run, calls)]
        rows = sum(forward.rows for forward in calls)
        if run.trace.models[first.model].name in sequence_first:
            # Only a place's first calls have their shapes kept. The rest are taken as full batches.
            known = [shapes[id(forward)][0] for forward in calls if shapes.get(id(forward))]
            rows = sum(known) + known[0] * (len(calls) - len(known)) if known else 0
        # A row may go through the model several times: in two towers, or once for each new token.
        if rows := min(rows, evaluation.rows_loaded or rows):
            yield rows


def _calls_per_batch(run: Run, calls: list[Forward]) -> int:
    """How often a loop sends each batch through the model, as it does the two sides of a pair.

    Such calls have one size, and their results are read together. If all results are read at the
    end, training has to show the same loop.
    """
    batches = [[calls[0].rows]]
    for earlier, call in itertools.pairwise(calls):
        between = run.trace.events[run.position(earlier) : run.position(call)]
        if any(isinstance(event, Loss | Read) for event in between):
            batches.append([])
        batches[-1].append(call.rows)
    times = len(batches[0])
    in_training = Counter((id(forward.stack), forward.backward) for forward in run.training)
    is_regular = all(sizes == sizes[:1] * times for sizes in batches)
    return times if is_regular and (len(batches) > 1 or times in in_training.values()) else 1


def _span(numbers: Sequence[int]) -> Span | None:
    return Span(min(numbers), max(numbers)) if numbers else None


def _rate_paths(run: Run) -> Iterator[RatePath]:
    names = {built.optimizer: built.name for built in run.of(OptimizerBuilt)}
    # An optimizer that is built again for the same parameters carries on the same path.
    keys: dict[int, tuple[str, Params]] = {}
    paths: dict[tuple[str, Params], dict[int, float]] = defaultdict(dict)
    for update in run.of(Update):
        if update.optimizer is not None and update.lrs and math.isfinite(max(update.lrs)):
            name = names.get(update.optimizer, "an optimizer")
            key = keys.setdefault(update.optimizer, (name, update.params))
            paths[key][update.step] = max(update.lrs)
    for (name, _), rates in paths.items():
        high, low = max(rates, key=rates.__getitem__), min(rates, key=rates.__getitem__)
        yield RatePath(
            name, rates[min(rates)], rates[high], high, rates[low], low, rates[max(rates)]
        )


def _one_for_each_experiment(attempts: Sequence[Attempt]) -> Iterator[Attempt]:
    """An experiment that ran on any model ran. Otherwise, report its first real obstacle."""
    for experiment in Experiment:
        if own := [attempt for attempt in attempts if attempt.experiment is experiment]:
            yield min(own, key=lambda a: (a.obstacle is not None, a.obstacle in INAPPLICABLE))
