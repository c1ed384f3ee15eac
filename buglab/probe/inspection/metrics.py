"""A reported metric counts each batch and each row once, however the rows are grouped."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from operator import eq
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from buglab.probe.inspection.evaluation_trials import (
    Disturbance,
    Evaluated,
    EvaluationTrials,
    Key,
    has_plain_batches,
)
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.trials import Blocked
from buglab.trace.experiments import Evidence, Experiment, Obstacle, lines_of
from buglab.trace.sites import Stack

_MOST_TOTALS = 3  # that are tried one by one, to find the line
_MOST_BATCHES = 64  # of a pass that is run whole
_SUBSTITUTES = 3  # for a repeated row, since two rows may score the same
_REDRAWS = 8  # of the earlier outputs, since two sets of wrong predictions may score the same
Batches = list[list[int]]


@experiment(Experiment.METRICS, When.EVALUATION)
def change_batches(scene: Scene) -> Iterator[Evidence]:
    trials = EvaluationTrials(scene)
    control = trials.run()
    calls = Counter(lines_of(each.stack) for each in control.calls)
    if len({each.inputs for each in control.calls}) < 2 or max(calls.values()) < 2:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    if not control.numbers:
        raise Blocked(Obstacle.NOTHING_REPORTED)
    earlier = Disturbance(lambda site, number: number < calls[site] - 1)
    last = Disturbance(lambda site, number: 0 < number == calls[site] - 1)
    by_earlier, by_last = (control.moved_in(trials.run(each)) for each in (earlier, last))
    if by_last - by_earlier:
        yield from _only_last_batch(trials, control, by_last - by_earlier, earlier, last)
    # A number that only some of the batches move is about those batches, and is no metric.
    if by_earlier & by_last:
        if scene.loader is None or not has_plain_batches(scene.loader):
            raise Blocked(Obstacle.NO_PLAIN_BATCHES)
        yield from _depends_on_grouping(scene, trials, control, by_earlier & by_last)


def _only_last_batch(
    trials: EvaluationTrials,
    control: Evaluated,
    suspects: set[Key],
    earlier: Disturbance,
    last: Disturbance,
) -> Iterator[Evidence]:
    """Find a value that is computed for every batch, and is reported for the last one alone."""
    steady = control.numbers.keys() - control.moved_in(trials.run())

    def moves(disturbance: Disturbance, **changes: Any) -> set[Key]:
        return control.moved_in(trials.run(replace(disturbance, **changes))) & steady

    def found(stack: Stack, keys: set[Key]) -> Evidence:
        batches = sum(each.stack == control.calls[0].stack for each in control.calls)
        return _evidence("metric-from-last-batch", stack, control, min(keys), batches=batches)

    repeated = [stack for stack, values in control.totals.items() if len(values) > 1]
    for stack in repeated[:_MOST_TOTALS]:
        alone: dict[str, Any] = {"rows": None, "totals": stack.__eq__}
        shown = moves(last, **alone) & suspects
        # Both ways, since the script may keep the greatest or the least.
        if shown and not any(moves(earlier, shift=shift, **alone) for shift in (4, -4)):
            yield found(stack, shown)
            return
    # The metric may be computed outside torch. Unlike a sample, it depends on several rows.
    outputs: dict[str, Any] = {"totals": lambda _: False}
    changed = trials.run(replace(earlier, **outputs))
    are_separate = [each.inputs for each in changed.calls] == [e.inputs for e in control.calls]
    if are_separate and not control.moved_in(changed) & steady:
        odd, even = (moves(last, rows=slice(start, None, 2), **outputs) for start in (0, 1))
        redrawn = (moves(earlier, seed=seed, **outputs) for seed in range(_REDRAWS))
        if (shown := suspects & odd & even) and not any(redrawn):
            yield found(_line_that_scores(control), shown)


def _depends_on_grouping(
    scene: Scene, trials: EvaluationTrials, control: Evaluated, metrics: set[Key]
) -> Iterator[Evidence]:
    if control.is_random or control.pairs_rows or control.calls[0].rows < 2:
        return
    split = trials.run(regroup=_split)
    if len(split.calls) == len(control.calls) and not _has_same_outputs(control, split):
        # A loop that has counted its batches beforehand, as Lightning's has, takes no more of them.
        trials = EvaluationTrials(scene, lambda batches: _equal(batches)[: len(batches) // 2])
        control, split = trials.run(), trials.run(regroup=_halves)
    if not _has_same_outputs(control, split):
        raise Blocked(Obstacle.OUTPUTS_MOVED)
    if not (moved := metrics & _regrouped(control, split)):
        return
    moved -= control.moved_in(trials.run())
    # Equal batches leave a mean of the batches' means as it is.
    whole, halves = trials.run(regroup=_equal), trials.run(regroup=_halves)
    blamed = moved & _regrouped(whole, halves) if _has_same_outputs(whole, halves) else set()
    blamed = {key for key in blamed if not _is_doubled_or_halved(whole, halves, key)}
    if blamed and not _losses_are_plain_means(scene, whole, halves):
        losses = Disturbance(lambda *_: True, None, whole.losses.__contains__)
        blamed -= whole.moved_in(trials.run(losses, _equal))
    if blamed:  # a spread over the batches is zero when they are all the same
        alike = trials.run(regroup=lambda batches: batches[:1] * len(batches))
        blamed = {key for key in blamed if float(alike.numbers.get(key, 0))}
    if blamed:
        stack = _line_that_scores(halves)
        yield _evidence("metric-depends-on-batches", stack, whole, min(blamed), halves)
    elif moved:
        yield _evidence("mean-of-batches", (), control, min(moved))


def _split(batches: Batches) -> Batches:
    """Keep the last batch whole, since Accelerate cuts that one to a length of its own."""
    halves = ((rows[: len(rows) // 2], rows[len(rows) // 2 :]) for rows in batches[:-1])
    return [half for pair in halves for half in pair if half] + batches[-1:]


def _equal(batches: Batches) -> Batches:
    size = len(batches[0])
    return [rows[: size - size % 2] or rows for rows in batches if len(rows) == size]


def _halves(batches: Batches) -> Batches:
    return _split([*_equal(batches), []])[:-1]


def _has_same_outputs(before: Evaluated, after: Evaluated) -> bool:
    return math.isclose(before.outputs, after.outputs, rel_tol=before.resolution**2 * 16)


def _regrouped(before: Evaluated, after: Evaluated) -> set[Key]:
    """The numbers that differ between two groupings of the same rows."""
    # A line that is printed for each batch comes more often, and is about other rows.
    progress = {key[:2] for key in before.numbers.keys() ^ after.numbers.keys()}
    return {key for key in before.moved_in(after, before.resolution) if key[:2] not in progress}


def _is_doubled_or_halved(whole: Evaluated, halves: Evaluated, key: Key) -> bool:
    """As is a sum of the batches' means, or one over a fixed count, or the perplexity of that."""
    number = float(halves.numbers[key])
    undone = number / 2, number * 2, abs(number) ** 0.5, number * number
    trials = (replace(halves, numbers={key: str(each)}) for each in undone)
    return any(not whole.moved_in(each, whole.resolution) for each in trials)


def _losses_are_plain_means(scene: Scene, whole: Evaluated, halves: Evaluated) -> bool:
    """If so, a number that follows them and still moves is no mean of losses."""
    is_trained_on_a_root = any(
        each.inputs[0].requires_grad and not each.inputs[0].shape
        for each in scene.tape.operations
        if each.name in ("sqrt", "pow", "log", "log10", "exp", "div") and not each.in_backward
        if each.name != "div" or len(each.inputs) > 1
    )
    means = ((fmean(whole.totals[s]), fmean(halves.totals.get(s, [0]))) for s in whole.losses)
    return not is_trained_on_a_root and all(math.isclose(*pair, rel_tol=1e-5) for pair in means)


@experiment(Experiment.REPEATED_ROWS, When.EVALUATION, reads_tape=False)
def change_repeated_row(scene: Scene) -> Iterator[Evidence]:
    """A `DistributedSampler` evens out the ranks by giving its first rows out again at the end."""
    loader = scene.loader
    sampler: Any = getattr(loader and loader.batch_sampler, "sampler", None)
    if getattr(sampler, "replacement", False):
        yield Evidence("drawn-with-replacement", scene.context.recorder.stacks.current())
    if loader is None or not isinstance(sampler, DistributedSampler) or loader.drop_last:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    if sampler.total_size <= rows:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    if len(loader.batch_sampler) > _MOST_BATCHES:  # type: ignore[arg-type]
        raise Blocked(Obstacle.PASS_TOO_LONG)
    trials = EvaluationTrials(scene)

    def run(substitute: int) -> Evaluated:
        def repeat_another(batches: Batches) -> Batches:
            own = [row for batch in batches for row in batch]
            if sampler.rank == rows % sampler.num_replicas:
                batches[-1][-1] = own[min(substitute, len(own) - 1)]
            return batches

        return trials.run(regroup=repeat_another, on_all_ranks=True)

    control = run(-1)
    for substitute in range(_SUBSTITUTES):
        moved = control.moved_in(other := run(substitute), control.resolution)
        if moved and (moved := moved - control.moved_in(run(-1))):
            stack, counts = _line_that_scores(control), {"rows": rows, "scored": sampler.total_size}
            yield _evidence("metric-counts-repeats", stack, control, min(moved), other, **counts)
            return


@experiment(Experiment.OTHER_RANKS, When.EVALUATION, reads_tape=False)
def change_other_ranks(scene: Scene) -> Iterator[Evidence]:
    """Find the reported numbers that rank 0's part of an evaluation moves, and no other rank's."""
    if not scene.plan.splits_evaluation:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    trials, is_first = EvaluationTrials(scene), not torch.distributed.get_rank()

    def run(*, is_changed: bool) -> Evaluated:
        # The first row stays, since a script may print it as a sample.
        return trials.run(Disturbance(lambda *_: is_changed, slice(1, None)), on_all_ranks=True)

    control = run(is_changed=False)
    if not control.numbers:
        raise Blocked(Obstacle.NOTHING_REPORTED)
    shared = control.moved_in(run(is_changed=not is_first))
    changed = run(is_changed=is_first)
    moves = {
        key: float(changed.numbers[key]) - float(control.numbers[key])
        for key in control.moved_in(changed)
    }
    # Beside the figure for the whole, which moves by this rank's share, it is shown as a part's.
    world = torch.distributed.get_world_size()
    wholes = [world * moves[key] for key in shared & moves.keys()]
    for key in sorted(moves.keys() - shared):
        if not any(math.isclose(moves[key], whole, rel_tol=0.1) for whole in wholes):
            yield _evidence("metric-from-one-rank", (), control, key)


def _line_that_scores(seen: Evaluated) -> Stack:
    """The last line of the evaluation's own function that works on each batch's outputs."""
    called_at = seen.calls[0].stack
    often = sum(each.stack == called_at for each in seen.calls)
    lines = [*seen.loss_lines.items(), *seen.later_lines.items()]
    stack = next((each for each, times in reversed(lines) if times >= often), ())
    shared = sum(1 for _ in takewhile(bool, map(eq, stack, called_at)))
    return stack[: shared + 1] or called_at


def _evidence(
    rule: str, stack: Stack, seen: Evaluated, key: Key, other: Evaluated | None = None, **more: int
) -> Evidence:
    line = seen.lines[key]
    names = {"line": line.text, "shown": seen.numbers[key]}
    numbers: dict[str, float] = {"size": seen.calls[0].rows, **more}
    if other is not None:
        names["then"], numbers["then"] = other.numbers[key], other.calls[0].rows
    return Evidence(rule, stack or line.stack, numbers, names, (line.stack,))
