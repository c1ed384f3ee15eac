"""Rules for targets: they line up with the inputs, are not among them, and are the real tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from buglab.analysis.row_sets import (
    CHANCE,
    STANDARD_ERRORS,
    Fed,
    batches_fed,
    digests_in,
    is_beyond_chance,
)
from buglab.analysis.run import Run, by_call_site
from buglab.analysis.wording import count
from buglab.rules import origins
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.origins import Inquiry
from buglab.trace.events import InputRows, Loss, TargetRows, TokenTargets, Update
from buglab.trace.experiments import Attempt, Experiment, Obstacle


def _trained_tokens(run: Run) -> list[list[TokenTargets]]:
    trained = {id(loss.stack) for loss in run.of(Loss) if loss.consumed}
    return by_call_site(event for event in run.of(TokenTargets) if id(event.stack) in trained)


def _trained_rows(run: Run) -> list[list[tuple[Fed, TargetRows]]]:
    """Pair each training batch with its targets, for each call site that computes a loss."""
    fed = {id(batch.inputs): batch for batch in batches_fed(run)}
    sites: dict[int, list[tuple[Fed, TargetRows]]] = defaultdict(list)
    batch = None
    for event in run.trace.events:
        if isinstance(event, InputRows):
            batch = fed[id(event)]
        elif isinstance(event, TargetRows) and batch and batch.forward.consumed:
            sites[id(event.stack)].append((batch, event))
    return list(sites.values())


@rule(
    "no-targets",
    severity=Severity.ERROR,
    what="every target is ignored",
    why="A loss over no targets is zero or NaN, and has no gradient. Truncation may have cut off "
    "every answer, or a mask may cover all of them.",
    fix="look at the labels of one batch, and leave the ones to learn unmasked",
    explains=("update-without-gradient",),
)
def no_targets(run: Run) -> Iterator[Sighting]:
    if any(update.grad_norm > 0 for update in run.of(Update)):
        return
    for calls in _trained_tokens(run):
        if not any(call.counted for call in calls):
            targets = count(sum(call.targets for call in calls), "target")
            seen = f"none of the {targets} in the first {count(len(calls), 'batch', 'batches')} "
            seen += "counted, and no update had a gradient"
            inquiry = Inquiry.about(origins.where_targets_were_masked, calls[0])
            yield Sighting(calls[0].stack, seen, inquiry=inquiry)


def _shifts(run: Run) -> Iterator[tuple[list[TokenTargets], int, int | None]]:
    """Yield the calls whose targets are the input's tokens: their offset, and how far it sees."""
    # Beside a loss on the next token, one on another token is an extra objective.
    if any(call.offset == 1 for calls in _trained_tokens(run) for call in calls):
        return
    for calls in _trained_tokens(run):
        offsets = {call.offset for call in calls if call.counted}
        if len(offsets) == 1 and (offset := offsets.pop()) is not None:
            reaches = [call.sees_ahead for call in calls if call.sees_ahead is not None]
            yield calls, offset, max(reaches, default=None)


@rule(
    "targets-shifted-twice",
    severity=Severity.WARNING,
    what="the model is trained to predict the token after the next",
    why="A model that shifts its own labels, as Hugging Face's do, must be given them unshifted. "
    "The loss still falls, and generated text skips every other token.",
    fix="shift once: give a model that shifts its own labels the input ids as labels",
)
def targets_shifted_twice(run: Run) -> Iterator[Sighting]:
    for calls, offset, reach in _shifts(run):
        # With a prediction for every token, there is only one way to line the two up.
        if offset == 2 and (reach == 0 or (reach is None and not calls[0].length_gap)):
            seen = f"in each of {count(len(calls), 'batch', 'batches')} inspected, every target "
            seen += "was the input token two positions ahead"
            inquiry = Inquiry.about(origins.where_targets_diverge, calls[0])
            yield Sighting(calls[0].stack, seen, inquiry=inquiry)


@rule(
    "targets-in-inputs",
    severity=Severity.WARNING,
    what="the inputs give the targets away",
    why="The model learns to copy. Its loss and its validation score look excellent, and it is of "
    "no use where the answer is not known.",
    fix="take the target out of the inputs",
)
def targets_in_inputs(run: Run) -> Iterator[Sighting | Attempt]:
    tokens, rows = _trained_tokens(run), _trained_rows(run)
    is_compared = rows or any(call.offset is not None for calls in tokens for call in calls)
    yield Attempt(Experiment.TARGETS, None if is_compared else Obstacle.NO_TARGETS)
    for calls, offset, reach in _shifts(run):
        seen = f"in each of {count(len(calls), 'batch', 'batches')} inspected, every target was a "
        seen += "token of the input"
        if reach is None:
            if offset <= 0:
                yield Attempt(Experiment.TARGET_REACH, Obstacle.NO_OWN_BACKWARD)
            continue
        yield Attempt(Experiment.TARGET_REACH)
        # An autoencoder sees the whole sequence, and a model that shifts inside stops short.
        if offset <= reach <= 0:
            seen += ", and a prediction depended on that token and on none after its own position"
            fix = "make each target the token after the input's"
            inquiry = Inquiry.about(origins.where_targets_diverge, calls[0])
            yield Sighting(calls[0].stack, seen, fix, inquiry=inquiry)
        elif offset == 0 < reach and all(call.scattered for call in calls):
            seen += ": the positions chosen for the loss were not hidden"
            inquiry = Inquiry.about(origins.where_inputs_diverge, calls[0])
            yield Sighting(
                calls[0].stack, seen, "give the model the masked tokens", inquiry=inquiry
            )
    for pairs in rows:
        inspected = [(batch, targets) for batch, targets in pairs if targets.inspected]
        columns = {targets.column for _, targets in inspected}
        # A column of coin flips matches each row with a chance of one in two.
        matches = len({row for batch, _ in inspected for row in batch.rows})
        if len(columns) == 1 and None not in columns and 0.5**matches < CHANCE:
            seen = f"column {columns.pop()} of the input held the target in each of "
            seen += f"{count(matches, 'row')} inspected"
            batch, targets = inspected[0]
            inquiry = Inquiry.about(origins.where_columns_were_chosen, targets)
            yield Sighting(batch.forward.stack, seen, related=(targets.stack,), inquiry=inquiry)


@rule(
    "targets-shuffled-apart",
    severity=Severity.ERROR,
    what="inputs and targets are shuffled separately",
    why="Each input is paired with another row's target, so there is nothing to learn but the "
    "targets' average.",
    fix="draw one order, and index both the inputs and the targets with it",
    explains=("separate-draws",),
)
def targets_shuffled_apart(run: Run) -> Iterator[Sighting]:
    for pairs in _trained_rows(run):
        last: dict[int, int] = {}  # each row's latest target
        pool, kept, swapped = Counter[int](), 0, 0
        repeats: list[tuple[Fed, TargetRows]] = []  # the first epoch may come before any shuffle
        for batch, targets in pairs:
            if not last.keys().isdisjoint(batch.rows):
                repeats.append((batch, targets))
            for row, target in zip(batch.rows, digests_in(targets.digests), strict=True):
                # A target that is new, as noise or a Q-value is, did not come from another row.
                if row in last and target in pool:
                    kept, swapped = kept + (last[row] == target), swapped + (last[row] != target)
                last[row] = target
                pool[target] += 1
        chance = sum(times**2 for times in pool.values()) / (pool.total() or 1) ** 2
        if 0.5**swapped > CHANCE or is_beyond_chance(kept, kept + swapped, chance):
            continue
        if _rows_are_examples([batch for batch, _ in pairs]) and not _suit_the_batch(repeats):
            seen = f"of {count(kept + swapped, 'row')} that came again, {kept:,} had the same "
            seen += f"target as before, where chance gives {chance * (kept + swapped):,.0f}; the "
            seen += "predictions suited other rows' targets as well as their own"
            batch, targets = repeats[0]
            inquiry = Inquiry.about(origins.where_rows_were_reordered, targets)
            yield Sighting(targets.stack, seen, related=(batch.forward.stack,), inquiry=inquiry)


def _suit_the_batch(pairs: Sequence[tuple[Fed, TargetRows]]) -> bool:
    """Whether the targets are rightly set for each batch, and so do not stay with a row.

    In-batch negatives have the same targets in every batch of a size. An episode's labels are
    learnt: the predictions suit them better than other rows' labels.
    """
    distinct, fits = {each.digests for _, each in pairs}, [each.fit for _, each in pairs]
    if len(distinct) == len(set(map(len, distinct))) or not math.isfinite(sum(fits)):
        return True
    return fmean(fits) > STANDARD_ERRORS * stdev(fits) / math.sqrt(len(fits))


def _rows_are_examples(batches: Sequence[Fed]) -> bool:
    """Whether equal rows are one example, and not two that a small input space made alike."""
    if any(batch.inputs and batch.inputs.continuous for batch in batches):
        return True
    distinct = len({row for batch in batches for row in batch.rows})
    first = [row for batch in batches for row in batch.rows][:distinct]
    return len(set(first)) == distinct > max(len(batch.rows) for batch in batches)


def _agree_on_pad(padded: Sequence[TokenTargets], calls: Sequence[TokenTargets]) -> bool:
    """A run of one token can end a batch's rows by chance, so a second batch must show it too."""
    return len(padded) >= min(2, len(calls)) and len({call.pad for call in padded}) == 1


def _counts_padding(call: TokenTargets) -> bool:
    """Unless the targets are the next tokens, some of those beside the padding may be real."""
    return call.padded_counted >= (1 if call.offset == 1 else call.padded)


@rule(
    "padding-in-loss",
    severity=Severity.WARNING,
    what="the model is trained to predict padding",
    why="Padding is trivial to predict. It lowers the loss, dilutes the real tokens' gradient, and "
    "makes both depend on how long the batch is padded.",
    fix="set the labels of padding to the loss's ignore_index",
    explains=("real-tokens-ignored", "loss-depends-on-padding"),
)
def padding_in_loss(run: Run) -> Iterator[Sighting | Remark]:
    for calls in _trained_tokens(run):
        # One position cannot show that the padding's targets are all alike.
        padded = [call for call in calls if call.padded > 1]
        if _agree_on_pad(padded, calls) and all(map(_counts_padding, padded)):
            seen = f"token {padded[0].pad} fills the end of the rows, and at least "
            seen += f"{sum(call.padded_counted for call in padded):,} of the "
            seen += f"{count(sum(call.counted for call in padded), 'target')} inspected lay in it"
            # A library's model that computes its own loss can only be told through its labels.
            is_inside = any(forward.stack is calls[0].stack for forward in run.training)
            inquiry = Inquiry.about(origins.where_targets_diverge, calls[0]) if is_inside else None
            found = Sighting(calls[0].stack, seen, inquiry=inquiry)
            yield found.only_noted_if(all(call.pad_ends_text for call in padded))


@rule(
    "real-tokens-ignored",
    severity=Severity.WARNING,
    what="real tokens are left out of the loss with the padding",
    why="A token that is never a target is never predicted. Where that is the end of the text, "
    "the model does not learn to stop.",
    fix="correct code ignores the padding alone; if a real token has its id, it masks by position",
)
def real_tokens_ignored(run: Run) -> Iterator[Sighting]:
    for calls in _trained_tokens(run):
        padded = [call for call in calls if call.pad is not None]
        if _agree_on_pad(padded, calls) and all(call.real_ignored for call in padded):
            seen = f"{count(sum(call.real_ignored for call in padded), 'real token')} in "
            seen += f"{count(len(padded), 'batch', 'batches')} inspected did not count: the last "
            seen += f"of each row, or those with the pad's id, {padded[0].pad}"
            inquiry = Inquiry.about(origins.where_targets_were_masked, calls[0])
            yield Sighting(calls[0].stack, seen, inquiry=inquiry)
