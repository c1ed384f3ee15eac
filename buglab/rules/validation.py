"""Rules for validation data: it is held out, scaled as in training, and scored in full."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from buglab.analysis.ranks import lines_in
from buglab.analysis.row_sets import (
    EvaluatedSet,
    Fed,
    batches_fed,
    chance_of_coinciding,
    evaluated_series,
    is_beyond_chance,
    is_fixed,
    training_batches,
)
from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.rules import origins
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.origins import Inquiry
from buglab.trace.events import InputRows, Update
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.sites import Stack

_NEARLY_ALL = 0.9  # of the training rows: a set with more is the training set itself
# The last fifth of a steady trend lies 2.5 deviations from the mean of the rest, and noise that is
# as strong as the signal widens training inputs by 1.4. No split or augmentation comes near this.
_OTHER_SCALE = 4
# The mildest normalisation in use divides by 0.5, and so stretches values twofold. A series that
# drifts out of the range that it was scaled to stays near 1. The bound lies halfway.
_STRETCH = 1.5


def _rows(batches: Iterable[Fed]) -> set[int]:
    return {row for batch in batches for row in batch.rows}


def _latest(series: Sequence[EvaluatedSet]) -> EvaluatedSet | None:
    """The last of them whose rows are known, if the same layers had been trained by then."""
    known = (each for each in reversed(series) if all(batch.rows for batch in each.batches))
    latest = next(known, None)
    return latest if latest and _comparable(latest) else None


def _comparable(evaluated: EvaluatedSet) -> list[Fed]:
    """The training batches that went into the same module, or its original."""
    own = evaluated.batches[0]

    def is_comparable(batch: Fed) -> bool:
        is_same = batch.trains == own.trains and batch.forward.params & own.forward.params
        return bool(is_same) or batch.forward.model != own.forward.model

    return [batch for batch in evaluated.training if batch.rows and is_comparable(batch)]


def _origin(batch: Fed, other: Fed) -> Stack:
    """Where its loader was built or its model called, up to the frame that differs from `other`."""
    stack, others = (
        (each.source and each.source.built_at) or each.forward.stack for each in (batch, other)
    )
    if batch.source and stack[-1:] != others[-1:]:  # and not by a helper that builds both
        return stack
    pairs = enumerate(zip(stack, others, strict=False))
    return stack[: next((depth + 1 for depth, (a, b) in pairs if a != b), len(stack))]


@rule(
    "validation-in-training",
    severity=Severity.WARNING,
    what="the model is validated on rows that it was trained on",
    why="A score on rows that the model has fitted measures its memory. It looks better than the "
    "model is, and hides overfitting.",
    fix="keep every validation row out of the data that training draws from",
)
def validation_in_training(run: Run) -> Iterator[Sighting | Remark | Attempt]:
    everything = evaluated_series(run)
    judged = [(series, latest) for series in everything if (latest := _latest(series))]
    obstacle = Obstacle.NO_INPUT_ROWS if everything else Obstacle.NO_EVALUATION
    yield Attempt(Experiment.VALIDATION_DATA, None if judged else obstacle)
    elsewhere = [s for rank in run.other_ranks for each in evaluated_series(rank) for s in each]
    leaks = [(series, each, _leaked_rows(each, elsewhere)) for series, each in judged]
    held_out = {id(each.history) for _, each, leaked in leaks if leaked == 0}
    for series, each, leaked in leaks:
        if not leaked:
            continue
        first = _comparable(each)[0]
        blamed, related = _origin(first, each.batches[0]), (_origin(each.batches[0], first),)
        seen = f"{leaked:,} of the {count(len(each.rows), 'row')} evaluated after update "
        seen += f"{each.forward.step:,} had been trained on, which chance does not explain"
        inquiry = Inquiry.about(origins.where_rows_were_split, first.forward, series[0].forward)
        if _split_changes(series, each):
            seen += "; the split changes as it trains"
            fix = "keep one split for the life of a model: build a new model for each fold"
            is_one_run = len({update.optimizer for update in run.of(Update)}) == 1
            yield Sighting(
                related[0], seen, fix, (blamed,), inquiry=inquiry if is_one_run else None
            )
        # Beside a set that is held out, this one is a part of the training set, scored as such.
        elif id(each.history) not in held_out and _is_validation(series, each, leaked):
            if first.source is None:
                blamed, related = related[0], (blamed,)
            found = Sighting(blamed, seen, related=related, inquiry=inquiry)
            yield found.only_noted_if(leaked == len(each.rows) and _are_first_rows(each))
            return


def _leaked_rows(evaluated: EvaluatedSet, on_other_ranks: Sequence[EvaluatedSet]) -> int | None:
    """Count the rows that were trained on, beyond chance. None for the training set itself."""
    training = _comparable(evaluated)
    trained = _rows(training)
    hits = sum(row in trained for row in evaluated.rows)
    if not hits or _is_grid(training):
        return 0
    if _is_cut_training_set(evaluated, training):
        return None
    moment = evaluated.forward.step, lines_in(evaluated.forward.stack)
    parts = (s for s in on_other_ranks if (s.forward.step, lines_in(s.forward.stack)) == moment)
    whole = {row for part in (evaluated, *parts) for row in part.rows}
    if len(trained & whole) >= _NEARLY_ALL * len(trained):
        return None
    chance = chance_of_coinciding(training, evaluated)
    return hits if is_beyond_chance(hits, len(evaluated.rows), chance) else 0


def _is_cut_training_set(evaluated: EvaluatedSet, training: Sequence[Fed]) -> bool:
    """Whether it is as long as the training set, of which `--short` shows only some rows."""
    scored, trained = evaluated.source, training[0].source
    if scored is None or not scored.cut:
        return False
    if trained is None:
        return (scored.dataset_rows or math.inf) >= _NEARLY_ALL * len(_rows(training))
    return scored.dataset_rows == trained.dataset_rows


def _is_grid(training: Sequence[Fed]) -> bool:
    """Whether the rows are coordinates in up to three dimensions, which two grids may share."""
    inputs = training[0].inputs
    assert inputs is not None
    width = math.prod(inputs.shape)
    return width == 1 or (bool(inputs.moments) and width <= 3 and not inputs.continuous)


def _is_validation(series: Sequence[EvaluatedSet], each: EvaluatedSet, leaked: int) -> bool:
    if each.source is not None:
        return is_fixed(series)
    if len(each.batches) == 1 and each.rows in (batch.rows for batch in each.training):
        return False  # a training batch that is scored again
    trained = _rows(each.training)
    is_mixed = any(0 < len(trained.intersection(b.rows)) < len(set(b.rows)) for b in each.batches)
    if leaked < len(each.rows) and not is_mixed:
        return False  # one line scores a part of the training set, and then the validation set
    # A sample of a pool that training has not used up is mixed too.
    is_used_up = _rows(each.training[: each.trained // 2]) == trained
    return is_fixed(series) or (len(series) == 1 and is_mixed and is_used_up)


def _are_first_rows(evaluated: EvaluatedSet) -> bool:
    """Whether it is sliced off the training data's start, as `x[:100]` is for a quick score."""
    first = evaluated.batches[0].inputs
    if first is None or first.rows_after is None:
        return False
    return first.rows + first.rows_after >= len(_rows(evaluated.training))


def folds_share_a_model(run: Run) -> bool:
    latest = ((series, _latest(series)) for series in evaluated_series(run))
    return any(each and _split_changes(series, each) for series, each in latest)


def _split_changes(series: Sequence[EvaluatedSet], latest: EvaluatedSet) -> bool:
    """Whether rows change sides: those that one fold or epoch holds out, a later one trains on."""
    earlier = [each for each in series if 0 < each.trained < latest.trained]
    if not earlier:
        return False
    epoch, evaluated = _rows(latest.training[earlier[-1].trained :]), set(latest.rows)
    is_split = not epoch & evaluated and len(epoch | evaluated) >= _NEARLY_ALL * len(
        _rows(latest.training)
    )
    was_held_out = _rows(earlier[0].training).isdisjoint(earlier[0].rows)
    return is_split and was_held_out and not _rows(latest.training).isdisjoint(earlier[0].rows)


@rule(
    "validation-prepared-differently",
    severity=Severity.WARNING,
    what="validation inputs are on another scale than training inputs",
    why="A model expects its inputs as they were in training. Without the same scaling, the "
    "score says nothing about it.",
    fix="put training and validation inputs through the same normalisation, once each",
)
def validation_prepared_differently(run: Run) -> Iterator[Sighting]:
    rescaled: list[Sighting] = []
    for series in evaluated_series(run):
        if (each := _latest(series)) is None:
            continue
        training = _comparable(each)
        ours, theirs = _inputs(each.batches), _inputs(training)
        if not (ours and theirs) or ours[0].shape[-1:] != theirs[0].shape[-1:]:
            continue
        if not _is_on_another_scale(ours, theirs):
            if not _rows(training).issuperset(each.rows):
                return  # beside an ordinary set, a shifted one is a test of robustness
        elif is_fixed(series) or (len(series) == 1 and each.has_loss):
            seen = (
                f"evaluated inputs had {_describe(ours)}; training inputs had {_describe(theirs)}"
            )
            here, there = each.batches[0], training[0]
            inquiry = Inquiry.about(origins.where_scales_diverge, there.forward, series[0].forward)
            related = (_origin(there, here),)
            rescaled.append(Sighting(_origin(here, there), seen, related=related, inquiry=inquiry))
    yield from rescaled[:1]


def _inputs(batches: Iterable[Fed]) -> list[InputRows]:
    known = (batch.inputs for batch in batches if batch.inputs and batch.inputs.moments)
    return [inputs for inputs in known if math.isfinite(sum(inputs.moments))]


def _typical(batches: Sequence[InputRows]) -> list[float]:
    """A batch's mean, deviation, least and greatest value. Medians leave outliers out."""
    return [median(column) for column in zip(*(each.moments for each in batches), strict=True)]


def _describe(batches: Sequence[InputRows]) -> str:
    mean, deviation, *_ = _typical(batches)
    return f"a mean of {figure(mean)} and a deviation of {figure(deviation)}"


def _is_on_another_scale(evaluated: Sequence[InputRows], trained: Sequence[InputRows]) -> bool:
    ours, theirs = _typical(evaluated), _typical(trained)
    distances = [math.hypot(each.moments[0] - theirs[0], each.moments[1]) for each in trained]
    distance, usual = math.hypot(ours[0] - theirs[0], ours[1]), median(distances)
    if not (ours[1] and theirs[1]):
        return False
    is_outside = not min(distances) <= distance <= max(distances)
    is_rescaled = is_outside and not 1 / _OTHER_SCALE < distance / usual < _OTHER_SCALE
    return is_rescaled or _is_left_raw(ours, theirs) or _is_left_raw(theirs, ours)


def _is_left_raw(raw: Sequence[float], centred: Sequence[float]) -> bool:
    """Whether one side lies between 0 and 1, and the other has been centred and stretched."""
    mean, deviation, least, greatest = centred
    is_centred = least < 0 and greatest - least > _STRETCH and deviation > _STRETCH * raw[1]
    # Noise stretches too, but leaves the mean where it was.
    return raw[2] >= 0 and raw[3] <= 1 and is_centred and abs(mean - raw[0]) > raw[1] / 4


@rule(
    "evaluation-drops-rows",
    severity=Severity.ERROR,
    what="evaluation leaves out its last rows",
    why="The rows that do not fill a batch are never scored, so the result changes with the batch "
    "size.",
    fix="pass drop_last=False to the loader that evaluates",
)
def evaluation_drops_rows(run: Run) -> Iterator[Sighting]:
    fed = batches_fed(run)
    training = training_batches(run)
    for_training = {batch.source.loader for batch in training if batch.source}
    for series in evaluated_series(run):
        each = max(series, key=lambda each: len(each.batches))
        trained = _rows(training) | _rows(each.history)
        source, scored = each.source, sum(batch.forward.rows for batch in each.batches)
        if each.rows and trained.issuperset(each.rows):
            continue
        if source is None:
            if left := _left_over(each, fed):
                seen = f"batches were cut from a tensor until {count(left, 'row')} remained, after "
                yield Sighting(
                    each.forward.stack, f"{seen}{scored:,}", "score the last, short batch too"
                )
        # One that stops before its loader does is a sample.
        elif (
            source.dropped
            and source.loader not in for_training
            and len(each.batches) >= (source.length or 0)
        ):
            seen = f"the loader drops {source.dropped:,} of its {count(source.rows, 'row')}"
            yield Sighting(source.built_at or source.stack, seen, related=(each.forward.stack,))


def _left_over(evaluated: EvaluatedSet, fed: Sequence[Fed]) -> int:
    """Count the rows that remain where equal batches are sliced off a tensor while they fit."""
    size = evaluated.forward.rows
    remaining = [batch.inputs.rows_after if batch.inputs else None for batch in evaluated.batches]
    after = [rows for rows in remaining if rows is not None]
    strides = {a - b for a, b in itertools.pairwise(after)}
    if len(strides) != 1 or not 0 < min(strides) <= size:
        return 0
    # Windows that overlap on purpose slide to the end. These stop where whole batches would have.
    if min(strides) < size:
        is_count_of_batches = abs(after[0] + size - size * len(after)) < size
        return after[-1] if is_count_of_batches and after[-1] >= size else 0
    is_taken_up = any(
        b.inputs and b.inputs.rows == after[-1] and b.inputs.rows_after == 0 for b in fed
    )
    return after[-1] if 0 < after[-1] < size and not is_taken_up else 0
