"""Rules for what ranks exchange: the same collectives, a mean of the gradients, and whole norms."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from buglab.analysis.ranks import (
    POINT_TO_POINT,
    Pair,
    gradient_exchanges,
    lines_in,
    pairs_of,
    side_by_side,
)
from buglab.analysis.run import Run, Step, union
from buglab.analysis.wording import figure, line_of, parameters, ranks_named, told_apart
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Clip, Loss, OptimizerBuilt, Update
from buglab.trace.ranks import Collective, GradientSketch, HandEdit, Standing, Subject, Wrapped
from buglab.trace.sites import Stack

_ROUNDING = 1e-3  # of a factor between gradients; a wrong one is at least two
_MOST_LEFT_OUT = 16  # collectives in a row


@rule(
    "collectives-mismatched",
    severity=Severity.ERROR,
    what="one rank leaves out a collective, and its next one is paired with it",
    why="Collectives are matched by their order alone. Two of one size pair up without an error, "
    "whatever they hold, and every result from then on mixes unrelated numbers.",
    fix="make this call on every rank, with zeros where a rank has nothing to add",
    explains=("metric-from-one-rank", "metric-misscaled"),
)
def collectives_mismatched(run: Run) -> Iterator[Sighting]:
    by_group: dict[tuple[int, ...], dict[int, list[Collective]]] = defaultdict(dict)
    for rank, each in enumerate(run.ranks if run.trace.peers else ()):
        for call in each.of(Collective):
            if not call.by_wrapper and call.kind not in POINT_TO_POINT:
                by_group[call.group].setdefault(rank, []).append(call)
    for calls in by_group.values():
        for rank in list(calls)[1:]:
            yield from _first_left_out(calls, min(calls), rank)


def _first_left_out(calls: dict[int, list[Collective]], *ranks: int) -> Iterator[Sighting]:
    """Find the first skipped collective: calls from two lines pair up, and one rank makes both."""

    def key(call: Collective) -> object:
        return lines_in(call.stack), call.step

    for index, paired in enumerate(zip(*(calls[rank] for rank in ranks), strict=False)):
        if lines_in(paired[0].stack) == lines_in(paired[1].stack) or not paired[0].values:
            continue
        for side, rank in enumerate(ranks):
            made, instead = paired[side], paired[1 - side]
            if key(instead) in map(key, calls[rank][index + 1 : index + 1 + _MOST_LEFT_OUT]):
                frames = zip(lines_in(made.stack), lines_in(instead.stack), strict=False)
                depth = [*(ours == theirs for ours, theirs in frames), False].index(False)
                here, there = made.stack[: depth + 1], instead.stack[: depth + 1]
                seen = f"after update {made.step:,}, this {made.kind} of rank {rank} was paired "
                seen += (
                    f"with the {instead.kind} of rank {ranks[1 - side]} at {line_of(there, here)}"
                )
                yield Sighting(here, seen, related=(there,), ranks=ranks)
                return


@rule(
    "optimizer-before-sharding",
    severity=Severity.ERROR,
    what="the optimizer holds parameters that sharding has since replaced",
    why="`fully_shard` puts new Parameter objects into the model. An optimizer that was built "
    "earlier steps the old ones, which never get a gradient.",
    fix="build the optimizer after the model has been sharded",
    explains=(
        *("parameter-not-optimized", "parameter-without-gradient", "update-without-gradient"),
        *("gradient-leak", "gradient-wiped", "clip-without-parameters"),
    ),
)
def optimizer_before_sharding(run: Run) -> Iterator[Sighting]:
    replaced = union(wrapped.replaced for wrapped in run.of(Wrapped))
    for built in run.of(OptimizerBuilt) if replaced else ():
        updates = [update for update in run.of(Update) if update.optimizer == built.optimizer]
        if updates and (stale := built.params & updates[-1].params & replaced):
            sharding = next(each.stack for each in run.of(Wrapped) if each.replaced & stale)
            seen = f"{parameters(run.trace, stale)} were replaced at "
            seen += (
                f"{line_of(sharding, built.stack)}, and got no gradient in {len(updates):,} updates"
            )
            yield Sighting(built.stack, seen, related=(sharding,))


@rule(
    "clip-on-shards",
    severity=Severity.ERROR,
    what="each rank scales its shard of the gradient by a factor of its own",
    why="A shard's norm is not the gradient's. Clipping by it bends the gradient's direction, and "
    "lets the whole pass the limit.",
    fix="all-reduce the squared norm first, or give clip_grad_norm_ the sharded parameters",
)
def clip_on_shards(run: Run) -> Iterator[Sighting]:
    for pair in pairs_of(run):
        uneven = {
            step: (ours[0], theirs[0])
            for step, (ours, theirs) in sorted(_factors_on_shards(pair).items())
            # One factor for all of a rank's shards: a clip by value gives each its own.
            if len(ours) > 1 or any(not clip.by_value for clip in pair.steps[step - 1][0].clips)
            if _are_equal(ours) and _are_equal(theirs)
            if not _are_equal([ours[0], theirs[0]]) and 0 < min(ours[0], theirs[0]) < 1
        }
        for number, factors in list(uneven.items())[:1]:
            side = factors.index(min(factors))
            step = pair.steps[number - 1][side]
            seen = f"on {len(uneven):,} of {len(pair.steps):,} updates the factors differed; at "
            seen += f"update {number:,} {ranks_named(pair.ranks)} scaled by "
            seen += "{} and by {}".format(*told_apart(*factors))
            clips = (clip.stack for clip in step.clips)
            stack = next(clips, _last_edit(pair.runs[side]) or step.updates[0].stack)
            yield Sighting(stack, seen, related=(step.updates[0].stack,), ranks=pair.ranks)


def _factors_on_shards(pair: Pair) -> dict[int, tuple[list[float], list[float]]]:
    """By update and rank, what became of each shard's norm between backward pass and update."""
    factors: dict[int, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for replicas in pair.parameters:
        for marks in side_by_side(replicas) if replicas[0].standing is Standing.SHARDED else ():
            if all(0 < mark.computed < math.inf for mark in marks):
                for side, mark in zip(factors[marks[0].step], marks, strict=True):
                    side.append(mark.applied / mark.computed)
    return factors


def _are_equal(factors: list[float]) -> bool:
    return math.isclose(min(factors), max(factors), rel_tol=_ROUNDING)


def _last_edit(run: Run) -> Stack:
    edits = (edit for edit in reversed(run.of(HandEdit)) if edit.subject is Subject.GRADIENTS)
    return next((edit.stack for edit in edits), ())


@rule(
    "gradients-misscaled",
    severity=Severity.WARNING,
    what="the averaged gradient is off by a factor of the number of ranks",
    why="`all_reduce` adds, and DDP has divided already. One division too few or too many changes "
    "the size of the gradient with the number of ranks, and with it the clip and SGD's step.",
    fix="divide the sum over the ranks by their number exactly once",
)
def gradients_misscaled(run: Run) -> Iterator[Sighting | Remark]:
    pairs = [pair for pair in pairs_of(run) if pair.ranks[0] == 0 and pair.is_data_parallel]
    ranks = (0, *(pair.ranks[1] for pair in pairs))
    steps = list(zip(*(run.ranks[rank].steps for rank in ranks), strict=False)) if pairs else []
    sketched = [each for each in steps[: len(run.of(GradientSketch))] if not each[0].skipped]
    factors = [_share_of_mean(each) for each in sketched]
    for wrong, what in (
        (len(ranks), "the sum of"),
        (1 / len(ranks), f"1/{len(ranks)} of the mean of"),
    ):
        if len(factors) > 1 and all(_are_equal([factor, wrong]) for factor in factors):
            seen = f"in each of the first {len(factors)} updates the optimizer got {what} "
            seen += f"the ranks' gradients of their mean losses, a factor of {figure(wrong)}"
            backward = steps[0][0].backwards[-1].stack
            in_hooks = (c for c in run.of(Collective) if c.stack[:-1][: len(backward)] == backward)
            exchange = next((each.stack for each in (*gradient_exchanges(run), *in_hooks)), ())
            lines = (exchange, _last_edit(run)) if wrong > 1 else (_last_edit(run), exchange)
            stack = next(filter(None, lines), steps[0][0].updates[0].stack)
            # Adam divides the gradient's size out, but a clip does not.
            settings = [update.settings for update in run.of(Update) if update.settings]
            if settings and all(each.adaptive for each in settings) and not run.of(Clip):
                yield Remark(stack, f"{seen}; it is adaptive, and so cancels the factor")
            else:
                yield Sighting(stack, seen, related=lines, ranks=ranks)


@np.errstate(all="ignore")
def _share_of_mean(steps: tuple[Step, ...]) -> float:
    """The applied gradient over the mean of the ranks' own, clips aside. Zero if unknown."""
    sketches = [[e for e in step.events if isinstance(e, GradientSketch)] for step in steps]
    losses = [e.value or 0 for e in steps[0].events if isinstance(e, Loss) and e.consumed]
    # A loss that is scaled, or is no mean of torch's, may make up for the factor.
    if not (
        all(sketches) and losses and _are_equal([sum(losses) / len(losses), steps[0].loss or 0])
    ):
        return 0.0
    mean = np.mean([np.frombuffer(own[0].computed, "<f4") for own in sketches], axis=0)
    applied = np.frombuffer(sketches[0][0].applied, "<f4")
    factor = float(applied @ mean / (mean @ mean))
    if not np.linalg.norm(applied - factor * mean) <= _ROUNDING * np.linalg.norm(applied):
        return 0.0
    return factor * math.prod(clip.before / clip.after for clip in steps[0].clips if clip.after)
