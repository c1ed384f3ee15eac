"""The summary of `check`: what a run did, and what it never reached. Fields are JSON keys."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from buglab.analysis.endings import unexamined_mixed_precision
from buglab.analysis.evaluations import Evaluation
from buglab.analysis.experiments import NAMES, REASONS
from buglab.analysis.losses import LossPath, loss_path
from buglab.analysis.ranks import divergences, pairs_of, replica_distance, replicated
from buglab.analysis.row_sets import batches_fed, evaluations_of_data
from buglab.analysis.run import Run, union
from buglab.analysis.wording import count, example_in, figure
from buglab.trace.events import (
    Checkpoint,
    Forward,
    InputRows,
    Loss,
    OptimizerBuilt,
    Params,
    Read,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)
from buglab.trace.experiments import INAPPLICABLE, Attempt, Experiment
from buglab.trace.ranks import Collective, Standing
from buglab.trace.watch import BlindSpot

_MOST_OPTIMIZERS = 4
_NO_GROUPS = "not seen, because the script updates its weights without a torch optimizer"
_STEPS_FOR_TRENDS = 5
_ACROSS_RANKS = (Experiment.REPEATED_ROWS, Experiment.OTHER_RANKS)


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
    trains: str | None = None  # one of its parameters, if the run has several optimizers


@dataclass(frozen=True)
class RanksOverview:
    world_size: int
    updates: tuple[int, ...]  # on each rank
    rows_trained: tuple[int, ...]
    collectives: dict[str, int]  # how many rank 0 made, by kind
    # Rank 0's trained parameters: those compared with another rank's, those sharded, and the rest.
    replicated: int
    sharded: int
    uncompared: int
    parted_at: int | None  # the first update after which replicas differed
    exchange_weights: bool  # the replicas are then made equal again, as in local SGD
    distance: float | None  # at the end, as a share of the weights' norm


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
    other_calls: int = 0  # that are not trained on, and are not seen to evaluate data


def overview_of(run: Run, attempts: Sequence[Attempt], remarks: Sequence[str] = ()) -> Overview:
    trace, updates = run.trace, run.of(Update)
    in_models = _in_models_for_training(run)
    reached = run.given_gradients | union(update.with_gradient for update in updates)
    trained, evaluations = trace.moved, evaluations_of_data(run)
    if len(run.ranks) == 1:
        attempts = [a for a in attempts if a.obstacle is None or a.experiment not in _ACROSS_RANKS]

    def described(params: Params) -> Parameters:
        cohorts = trace.cohorts_in(params)
        example = example_in(run.trace, params)
        return Parameters(sum(c.tensors for c in cohorts), sum(c.values for c in cohorts), example)

    return Overview(
        trained=described(trained),
        frozen=described(in_models & ~reached & ~trained),
        unmoved=described(in_models & reached & ~trained),
        decayed=described(trained & union(update.decayed for update in updates)),
        decayed_vectors=described(trained & union(update.decayed_vectors for update in updates)),
        backward_passes=_span([len(step.backwards) for step in run.steps]),
        learning_rates=tuple(_rate_paths(run)),
        rows_evaluated=_span(list(_rows_evaluated(run, evaluations))),
        experiments=tuple(_one_for_each_experiment(attempts)),
        loss=loss_path(run),
        ranks=ranks_overview(run),
        noted=tuple(dict.fromkeys(remarks)),
        other_calls=sum(len(each.calls) for each in set(run.evaluations) - set(evaluations)),
    )


def _in_models_for_training(run: Run) -> Params:
    """A copy that is only evaluated, as a reloaded checkpoint is, has not been frozen."""
    evaluating = {id(forward) for each in run.evaluations for forward in each.forwards}
    used = {forward.model for forward in run.of(Forward) if id(forward) not in evaluating}
    return union(model.params for number, model in enumerate(run.trace.models) if number in used)


def _rows_evaluated(run: Run, evaluations: Sequence[Evaluation]) -> Iterator[int]:
    fed = [(each.forward, each.inputs.shape) for each in batches_fed(run) if each.inputs]
    shapes = {id(forward): shape for forward, shape in fed}
    row_shapes = {shape for forward, shape in fed if id(forward) in run.training_ids}
    # These call sites pass a single row, with no batch dimension.
    unbatched = {
        id(forward.stack)
        for forward, shape in fed
        if shape not in row_shapes and (forward.rows, *shape) in row_shapes
    }
    # By class, since a model that is loaded again for a test is another object.
    sequence_first = {run.trace.models[model].name for model in run.trace.sequence_first}
    for evaluation in evaluations:
        first, calls = evaluation.forwards[0], evaluation.calls
        if evaluation.source is None:
            calls = calls[:: _calls_per_batch(run, calls)]
        rows = sum(forward.rows for forward in calls)
        if id(first.stack) in unbatched:
            rows = len(calls)
        elif run.trace.models[first.model].name in sequence_first:
            # Only a call site's first shapes are recorded. Assume that the rest are full batches.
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
    for (name, params), rates in paths.items():
        high, low = max(rates, key=rates.__getitem__), min(rates, key=rates.__getitem__)
        first, last = rates[min(rates)], rates[max(rates)]
        trains = example_in(run.trace, params) if len(paths) > 1 else None
        yield RatePath(name, first, rates[high], high, rates[low], low, last, trains)


def _one_for_each_experiment(attempts: Sequence[Attempt]) -> Iterator[Attempt]:
    """An experiment that ran on any model ran. Otherwise, report its first real obstacle."""
    for experiment in Experiment:
        if own := [attempt for attempt in attempts if attempt.experiment is experiment]:
            yield min(own, key=lambda a: (a.obstacle is not None, a.obstacle in INAPPLICABLE))


def ranks_overview(job: Run) -> RanksOverview | None:
    if len(job.ranks) < 2:
        return None
    own = [pair for pair in pairs_of(job) if pair.ranks[0] == 0]
    compared = len({id(ours) for pair in own for ours, _ in replicated(pair)})
    sharded = sum(history.standing is Standing.SHARDED for history in job.trace.histories)
    diverged = list(divergences(job))
    return RanksOverview(
        world_size=len(job.ranks),
        updates=tuple(rank.trace.steps for rank in job.ranks),
        rows_trained=tuple(map(_rows_trained, job.ranks)),
        collectives=dict(Counter(each.kind.value for each in job.of(Collective)).most_common()),
        replicated=compared,
        sharded=sharded,
        uncompared=len(job.trace.histories) - compared - sharded,
        parted_at=min((each.step for each in diverged), default=None),
        exchange_weights=bool(diverged) and all(each.is_resynchronised for each in diverged),
        distance=next((distance for _, distance in reversed(replica_distance(job))), None),
    )


def _rows_trained(run: Run) -> int:
    """Layers that are called one after another see the same rows, so the first layer counts."""
    return sum(each.rows for each in run.training if each.params == run.training[0].params)


def rank_lines(ranks: RanksOverview) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""

    def of_each(numbers: tuple[int, ...], noun: str) -> str:
        if len(set(numbers)) == 1:
            return f"{count(numbers[0], noun)} each"
        return f"{' / '.join(f'{number:,}' for number in numbers)} {noun}s"

    work = f"{of_each(ranks.updates, 'update')} and {of_each(ranks.rows_trained, 'training row')}"
    yield "ranks", f"{ranks.world_size}, with {work}"
    yield "replicas", _replicas(ranks)
    made = ", ".join(f"{times:,} {kind}" for kind, times in ranks.collectives.items())
    yield "collectives", f"{made or 'none'} (this line and those below are rank 0's)"


def _replicas(ranks: RanksOverview) -> str:
    sharded = f"; {count(ranks.sharded, 'parameter')} sharded" if ranks.sharded else ""
    compared = count(ranks.replicated, "parameter")
    if not ranks.replicated:
        return f"none{sharded}"
    if ranks.parted_at is None:
        return f"{compared}, equal on the ranks at every update compared{sharded}"
    text = f"{compared}, which diverge at update {ranks.parted_at:,}"
    if ranks.distance is not None:
        text += f" and are about {figure(100 * ranks.distance, 2)}% apart after the last"
    return text + ("; the ranks exchange weights" if ranks.exchange_weights else "") + sharded


def unexamined_across_ranks(job: Run) -> Iterator[str]:
    if (ranks := ranks_overview(job)) is None:
        return
    if ranks.uncompared:
        yield (
            f"{count(ranks.uncompared, 'parameter')} of rank 0 were not compared with another "
            "rank's, because nothing showed that they are replicas"
        )
    if not any(pair.is_data_parallel for pair in pairs_of(job)):
        yield (
            "the ranks' data, noise and metrics were not compared, because the ranks were not "
            "seen to average their gradients or weights"
        )
    elif not job.of(InputRows):
        yield "the ranks' rows were not compared, because no module was given a tensor of rows"


def overview_lines(overview: Overview) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""
    if overview.ranks is not None:
        yield from rank_lines(overview.ranks)
    yield "trained", _parameters(overview.trained, with_example=False)
    yield "frozen", _parameters(overview.frozen)
    if overview.unmoved.tensors:
        yield "given gradients, and never moved", _parameters(overview.unmoved)
    decayed = _parameters(overview.decayed, with_example=False)
    if vectors := overview.decayed_vectors.tensors:
        decayed += f", with {count(vectors, 'bias or scale', 'biases or scales')} among them"
    is_hidden = overview.backward_passes is not None and not overview.learning_rates
    yield "decayed", _NO_GROUPS if is_hidden and not overview.decayed.tensors else decayed
    if overview.backward_passes is not None:
        yield "backward passes", f"{_span_text(overview.backward_passes)} for each update"
    if is_hidden:
        yield "learning rate", _NO_GROUPS
    for path in overview.learning_rates[:_MOST_OPTIMIZERS]:
        trains = f", which updates {path.trains}" if path.trains else ""
        yield "learning rate", f"{_path(path)} ({path.optimizer}{trains})"
    if more := overview.learning_rates[_MOST_OPTIMIZERS:]:
        yield "learning rate", f"not shown for {count(len(more), 'more optimizer')}"
    rows = overview.rows_evaluated
    evaluated = "none" if rows is None else f"{_span_text(rows)} in each evaluation"
    if overview.other_calls:
        evaluated += f" (not counting {count(overview.other_calls, 'call')} of the model with no "
        evaluated += "sign of a data set, as in sampling or a rollout)"
    yield "rows evaluated", evaluated
    yield from (("noted", remark) for remark in overview.noted)
    if overview.loss is not None:
        yield "loss", _loss(overview.loss)

    by_reason: dict[str, list[str]] = defaultdict(list)
    for attempt in overview.experiments:
        detail = f" ({attempt.detail})" if attempt.detail else ""
        if attempt.obstacle is not None and attempt.obstacle not in INAPPLICABLE:
            by_reason[REASONS[attempt.obstacle] + detail].append(NAMES[attempt.experiment])
    ran = [NAMES[each.experiment] for each in overview.experiments if each.obstacle is None]
    yield "experiments run", "; ".join(ran) or "none"
    for reason, names in by_reason.items():
        yield "could not run", f"{'; '.join(names)}, because {reason}"


def _parameters(group: Parameters, *, with_example: bool = True) -> str:
    if not group.tensors:
        return "none"
    example = f", such as {group.example}" if with_example and group.example else ""
    return f"{count(group.tensors, 'parameter')} ({count(group.values, 'value')}{example})"


def _loss(path: LossPath) -> str:
    text = _ends(path.first, path.last)
    if path.total is not None:
        text = f"{_ends(*path.total)}; the mean {path.function} alone is {text}"
    if path.trains is not None:
        text += f", in the updates of {path.trains}"
    guess = "no constant guess is known for this loss"
    if path.constant_guess is not None:
        guess = f"a constant guess scores {figure(path.constant_guess)} ({path.function})"
    return f"{text}; {guess}"


def _ends(*ends: float | None) -> str:
    first, last = ("not finite" if end is None else figure(end) for end in ends)
    return f"{first} at first, {last} at last"


def _span_text(span: Span) -> str:
    return f"{span.least:,}" if span.least == span.most else f"{span.least:,} to {span.most:,}"


def _path(path: RatePath) -> str:
    if path.highest == path.lowest:
        return f"{figure(path.first)} throughout"
    turns = sorted([(path.highest_at, path.highest), (path.lowest_at, path.lowest)])
    ends = figure(path.first), figure(path.last)
    between = [f"{figure(rate)} at update {at:,}" for at, rate in turns if figure(rate) not in ends]
    if not between and ends[0] == ends[1]:
        between = [
            f"{figure(rate, 6)} at update {at:,}" for at, rate in turns if rate != path.first
        ]
    return ", ".join([f"{ends[0]} at first", *between, f"{ends[1]} at last"])


def not_reached(run: Run) -> list[str]:
    """What the rules could not check, because the run was too short or never did it."""
    within = f"within {count(run.trace.steps, 'update')}"
    # Of a run that the script itself ended, `--short` would show no more.
    may_shorten = not (run.ran_to_its_end or run.trace.setup.short)
    advice = "; --short may reach one" if may_shorten else ""
    gaps = []
    if run.trace.steps < _STEPS_FOR_TRENDS:
        gaps.append(
            f"too few updates to see mistakes that build up across updates ({run.trace.steps})"
        )
    if BlindSpot.UNREADABLE_WEIGHTS in run.blind_spots:
        gaps.append("some trained weights cannot be read, so their updates were not checked")
    if not run.of(Forward):
        gaps.append("no module was called, so modes and kept graphs were not checked")
    elif not any(e.step or not run.trace.steps for rank in run.ranks for e in rank.evaluations):
        gaps.append(f"no evaluation {within}{advice}")
    if not run.ran_to_its_end:
        if run.of(ScheduleBuilt):
            stepped = "the end of the schedule" if run.of(ScheduleStep) else "a scheduler step"
            gaps.append(f"{stepped} was not reached {within}")
        if not run.of(Checkpoint):
            gaps.append(f"no checkpoint {within}{advice}")
    elif run.was_cut and run.of(ScheduleBuilt):
        gaps.append("the schedule's length was not checked, because --short cut the run")
    return [*gaps, *unexamined_mixed_precision(run.trace), *unexamined_across_ranks(run)]
