"""The data of a run: its epochs, the rows that it trained on, and the sets that it evaluated."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.run import Run
from buglab.trace.events import (
    Batch,
    Checkpoint,
    Forward,
    InputRows,
    LoaderPass,
    OptimizerBuilt,
    Params,
    Update,
)

# Anything less likely than this is not put down to chance. One run makes at most hundreds of tests.
CHANCE = 1e-6
STANDARD_ERRORS = 3  # by which two means must differ to be told apart


def digests_in(packed: bytes) -> list[int]:
    return memoryview(packed).cast("q").tolist()


@dataclass
class Fed:
    """A batch that a model was given."""

    forward: Forward
    inputs: InputRows | None
    source: LoaderPass | None
    trains: Params  # those of the module's parameters that any update moves
    is_new: bool  # this is the first call since a loader gave a batch

    @cached_property
    def rows(self) -> list[int]:
        return digests_in(self.inputs.digests) if self.inputs else []


@dataclass
class EvaluatedSet:
    """The batches of one evaluation that came from one loader, or from one call site."""

    batches: list[Fed] = field(default_factory=list)
    has_loss: bool = False
    history: list[Fed] = field(default_factory=list)  # all of the model's training batches
    trained: int = 0  # how many of them came before this evaluation

    @property
    def forward(self) -> Forward:
        return self.batches[0].forward

    @property
    def source(self) -> LoaderPass | None:
        return self.batches[0].source

    @property
    def training(self) -> list[Fed]:
        return self.history[: self.trained]

    @cached_property
    def rows(self) -> list[int]:
        return [row for batch in self.batches for row in batch.rows]


@dataclass
class Epoch:
    """A pass over a DataLoader that was trained on."""

    start: LoaderPass
    batches: list[int]  # a digest of each one's first input
    optimizer: int | None


def batches_fed(run: Run) -> list[Fed]:
    fed: list[Fed] = []
    passes: dict[int, LoaderPass] = {}
    sources: dict[int, LoaderPass] = {}  # by call stack: a loader may be read ahead, or split up
    fetched: LoaderPass | None = None
    for event in run.trace.events:
        if isinstance(event, LoaderPass):
            passes[event.loader] = event
        elif isinstance(event, Batch):
            fetched = passes.get(event.loader)
        elif isinstance(event, Forward):
            if fetched is not None:
                sources[id(event.stack)] = fetched
            source, trains = sources.get(id(event.stack)), event.params & run.trace.moved
            fed.append(Fed(event, None, source, trains, fetched is not None))
            fetched = None
        elif isinstance(event, InputRows):
            fed[-1].inputs = event
    return fed


def training_batches(run: Run) -> list[Fed]:
    return [batch for batch in batches_fed(run) if id(batch.forward) in run.training_ids]


def training_epochs(run: Run) -> list[Epoch]:
    epochs: dict[int, Epoch] = {}
    for batch in training_batches(run):
        if batch.is_new and batch.source and batch.forward.inputs:
            blank = Epoch(batch.source, [], run.optimizer_after(batch.forward))
            epochs.setdefault(id(batch.source), blank).batches.append(batch.forward.inputs[0])
    return list(epochs.values())


def evaluations_of_data(run: Run) -> list[Evaluation]:
    """The evaluations, without the call sites that only sample or act, as in an RL rollout."""
    fed = {id(batch.forward): batch.inputs for batch in batches_fed(run)}
    return [e for series in run.evaluations_by_site if _evaluates_data(series, fed) for e in series]


def _evaluates_data(series: Sequence[Evaluation], fed: dict[int, InputRows | None]) -> bool:
    """Whether anything shows that the inputs were there beforehand, and not made from outputs."""
    if any(each.losses or each.compared for each in series) or all(each.source for each in series):
        return True
    calls = series[0].calls
    # One call is a whole set, unless it comes at every update, as an agent's action may.
    is_every_update = any(b.step == a.step + 1 for a, b in pairwise(series))
    is_whole = not is_every_update and all(len(each.calls) == 1 for each in series)
    inputs = {tuple(call.inputs for call in each.calls) for each in series}
    is_sliced = any(rows.is_next_slice for call in calls if (rows := fed[id(call)]))
    ends_short = len({call.rows for call in calls[:-1]}) == 1 and calls[-1].rows < calls[0].rows
    return is_whole or len(inputs) == 1 < len(series) or is_sliced or ends_short


def evaluated_series(run: Run) -> list[list[EvaluatedSet]]:
    """List, for each call site and loader that evaluates a model, what it evaluated each time."""
    fed = {id(batch.forward): batch for batch in batches_fed(run)}
    evaluation_of = {id(f): each for each in run.evaluations if each.read for f in each.forwards}
    _match_inputs(list(fed.values()))
    histories: dict[int, list[Fed]] = defaultdict(list)
    series: dict[object, dict[object, EvaluatedSet]] = defaultdict(dict)
    restarts = _optimizers_that_restart(run)
    for event in run.trace.events:
        if isinstance(event, OptimizerBuilt) and event.optimizer in restarts:
            histories.clear()
        elif not isinstance(event, Forward):
            continue
        elif id(event) in run.training_ids:
            histories[event.model].append(fed[id(event)])
        elif (evaluation := evaluation_of.get(id(event))) is not None:
            batch = fed[id(event)]
            # A copy that is never trained, such as an average, has the only model's history.
            history = next(iter(histories.values()), []) if len(histories) == 1 else []
            history = histories.get(event.model, history)
            loader = batch.source and (id(batch.source.built_at), batch.source.length)
            sets = series[id(event.stack), event.model, id(history), loader]
            blank = EvaluatedSet([], bool(evaluation.losses), history, len(history))
            sets.setdefault((id(evaluation), id(batch.source)), blank).batches.append(batch)
    return [list(sets.values()) for sets in series.values()]


def _match_inputs(fed: Sequence[Fed]) -> None:
    """Compare first tensors only where calls differ, as when training also passes the labels."""
    counts: dict[object, set[int]] = defaultdict(set)
    for batch in fed:
        if batch.inputs:
            counts[batch.inputs.shape].add(batch.inputs.tensors)
    for batch in fed:
        if batch.inputs and batch.inputs.first_digests and len(counts[batch.inputs.shape]) > 1:
            batch.rows = digests_in(batch.inputs.first_digests)


def _optimizers_that_restart(run: Run) -> set[int | None]:
    """Find the optimizers that begin a fold or trial: their weights are new, reset or loaded."""
    known: set[int | None] = set()
    restarts: set[int | None] = set()
    trained = 0
    for event in run.trace.events:
        if isinstance(event, Checkpoint):
            trained &= ~event.params
        elif isinstance(event, Update):
            if event.optimizer not in known and (event.rewound or event.params & ~trained):
                restarts.add(event.optimizer)
            known.add(event.optimizer)
            trained |= event.params
    return restarts


def is_fixed(series: Sequence[EvaluatedSet]) -> bool:
    """Whether it evaluates the same whole set each time, and not a sample or a few examples."""
    known = [each for each in series if all(batch.rows for batch in each.batches)]
    if len(known) > 1:  # a framework may try a few batches before it trains
        return len({frozenset(each.rows) for each in known[-4:]}) < len(known[-4:])
    source = series[0].source
    return bool(known) and source is not None and len(known[0].batches) == source.length


def chance_of_coinciding(training: Sequence[Fed], evaluated: EvaluatedSet) -> float:
    """Bound the chance that a fresh row from the same source equals a row of the training set.

    It is the share of rows that have a duplicate within their own set (Good and Turing's estimate).
    """
    duplicates = _share_with_duplicates(evaluated.rows)
    rows = [row for batch in training for row in batch.rows]
    distinct = len(set(rows))
    # Later epochs repeat every row. The first ends about when few rows are still new.
    first = list(_until_distinct(rows, math.ceil(0.9 * distinct)))
    # Measurements do not coincide, so their duplicates are copies, as from oversampling. Where
    # most kinds of row have duplicates, they are the entries of a codebook.
    is_codebook = duplicates and median(Counter(first).values()) > 1
    if not is_codebook and any(batch.inputs and batch.inputs.continuous for batch in training):
        return _upper_bound(0, distinct)
    bound = _upper_bound(_share_with_duplicates(first) * len(first), len(first))
    return max(duplicates, bound / 0.9)


def is_beyond_chance(hits: int, trials: int, chance: float) -> bool:
    """Whether so many hits are less likely than `CHANCE`, by Chernoff's bound on the binomial."""
    if hits <= chance * trials:
        return False
    misses = trials - hits
    surprise = hits * math.log(hits / trials / chance)
    surprise += misses * math.log(misses / trials / (1 - chance)) if misses else 0
    return surprise > -math.log(CHANCE)


def _share_with_duplicates(rows: Sequence[int]) -> float:
    return sum(times for times in Counter(rows).values() if times > 1) / len(rows)


def _upper_bound(duplicates: float, rows: int) -> float:
    """Pairs of duplicates are Poisson-distributed. Add three deviations, and three pairs."""
    return (duplicates + 3 * math.sqrt(2 * duplicates) + 6) / rows


def _until_distinct(rows: Sequence[int], wanted: int) -> Iterator[int]:
    seen: set[int] = set()
    for row in rows:
        if len(seen) >= wanted:
            return
        seen.add(row)
        yield row
