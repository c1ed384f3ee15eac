"""Rules for backward, step and zero_grad: each gradient reaches exactly one update."""

import itertools
from collections import Counter
from collections.abc import Iterator

from buglab.analysis.ledger import Gradient, Use
from buglab.analysis.run import Run, by_call_site, grouped, union
from buglab.analysis.wording import count, figure, line_of, parameters
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.parameters import left_out
from buglab.trace.events import Backward, Checkpoint, Clear, Forward, Read, Update

_ByPass = dict[object, list[Forward]]  # by the number of the backward pass that ran through them
_FOLLOW_FROM_NO_GRADIENT = (
    *("update-without-gradient", "clip-before-backward", "clip-after-step"),
    *("parameter-never-moves", "gradient-wiped"),
)


def _forwards_by_pass(run: Run) -> _ByPass:
    return grouped(run.training, lambda forward: forward.backward)


@rule(
    "step-before-backward",
    severity=Severity.ERROR,
    what="the optimizer steps before there is a gradient",
    why="`step` applies whatever is in `.grad`. Before the backward pass that is nothing, or the "
    "previous batch's gradient.",
    fix="call step() after backward()",
    explains=_FOLLOW_FROM_NO_GRADIENT,
)
def step_before_backward(run: Run) -> Iterator[Sighting]:
    for uses in run.ledger.uses_by_optimizer():
        first = uses[0].update
        passes = [backward for backward in run.of(Backward) if backward.reached & first.params]
        if not passes or run.position(passes[0]) < run.position(first) or first.with_gradient:
            continue
        empty = sum(not use.update.with_gradient for use in uses)
        # One empty step at the start is a known way to quieten a scheduler's warning.
        if sum(use.update.stack is first.stack for use in uses) < 2 or passes[0].step > first.step:
            continue
        seen = f"the first update came before the first backward pass, and {empty:,} of "
        seen += f"{len(uses):,} updates had no gradient"
        here = first.stack
        fix = f"move {line_of(here, here)} below {line_of(passes[0].stack, here)}"
        yield Sighting(first.stack, seen, fix, (passes[0].stack,), first.params)


@rule(
    "updates-stop",
    severity=Severity.ERROR,
    what="backward passes go on, and the optimizer has stopped stepping",
    why="A condition that never holds again, or an exception that is swallowed, skips `step` in "
    "silence. The loop runs to its end, and the weights stay as they were.",
    fix="make sure that step() is reached after each batch, or each accumulation window",
    explains=("gradient-wiped", "schedule-overrun", "schedule-underrun", "schedule-never-stepped"),
)
def updates_stop(run: Run) -> Iterator[Sighting | Remark]:
    if not run.trace.outcome.completed:
        return
    forwards = _forwards_by_pass(run)
    for passes in by_call_site(b for b in run.of(Backward) if b.accumulates):
        gradients = [run.ledger.gradients[backward.number] for backward in passes]
        last = max((index for index, g in enumerate(gradients) if g.used), default=None)
        if last is None:
            continue
        idle = [g for g in gradients[last + 1 :] if not _served_another_purpose(g, forwards)]
        window = max(Counter(backward.step for backward in passes[: last + 1]).values())
        # The last window may be incomplete, and the one before it skipped for a bad batch.
        if len(idle) <= 2 * window:
            continue
        used = (use.update for use in run.ledger.uses if gradients[last] in use.sources)
        update = next(used, None)
        # An update by hand shows only while it is large enough to move the weights.
        if update is None or update.optimizer is None or run.trace.steps > update.step:
            continue
        seen = f"the last {len(idle):,} of {len(passes):,} backward passes reached no update; "
        seen += f"up to update {update.step:,}, one came after at most "
        seen += count(window, "pass", "passes")
        found = Sighting(update.stack, seen, related=(passes[0].stack,), params=update.params)
        yield found.only_noted_if(_are_only_inspected(run, [each.backward for each in idle]))


def _are_only_inspected(run: Run, passes: list[Backward]) -> bool:
    """Whether the script reads a value right after each pass, as it never did in training."""
    earlier, events = {id(read.stack) for read in run.before(passes[0], Read)}, run.trace.events

    def is_inspected(backward: Backward) -> bool:
        following = (events[at] for at in range(run.position(backward) + 1, len(events)))
        reads = itertools.takewhile(lambda event: isinstance(event, Read), following)
        return any(id(read.stack) not in earlier for read in reads)

    return all(map(is_inspected, passes))


@rule(
    "gradient-wiped",
    severity=Severity.ERROR,
    what="gradients are cleared before any update has used them",
    why="`zero_grad` empties `.grad`. Between a backward pass and the step, it throws that "
    "pass's work away: all of it, or all but the last micro-batch.",
    fix="clear the gradients once for each update: after step(), or before the first backward()",
    explains=_FOLLOW_FROM_NO_GRADIENT[:-1],
)
def gradient_wiped(run: Run) -> Iterator[Sighting | Remark]:
    ledger, forwards = run.ledger, _forwards_by_pass(run)
    for passes in by_call_site(b for b in run.of(Backward) if b.accumulates):
        gradients = [ledger.gradients[backward.number] for backward in passes]
        lost = [
            g
            for g in gradients
            if g.wiped_by and not g.used and not _served_another_purpose(g, forwards)
        ]
        params = lost[0].backward.reached if lost else 0
        updates = [use.update for use in ledger.uses if use.update.params & params]
        steps = {update.step - 1 for update in updates}
        lost = [each for each in lost if each.backward.step in steps]
        if len(lost) < 2 or _are_rebuilt_by_hand(updates):
            continue
        clear = lost[0].wiped_by
        assert clear is not None
        empty = sum(not update.with_gradient for update in updates)
        seen = f"{len(lost):,} of {count(len(gradients), 'gradient')} from "
        seen += f"{line_of(passes[0].stack, clear.stack)} reached no update (the first had norm "
        seen += f"{figure(lost[0].backward.norm / (lost[0].backward.scale or 1))})"
        seen += f", and {empty:,} of {len(updates):,} updates had no gradient" if empty else ""
        harms = _leaves_updates_short(gradients, lost) or _is_routine(gradients, lost, len(steps))
        found = Sighting(clear.stack or passes[0].stack, seen, "", (passes[0].stack,), params)
        yield found.only_noted_if(not harms)


def _leaves_updates_short(gradients: list[Gradient], lost: list[Gradient]) -> bool:
    """Whether updates counted on the wiped gradients, and so had fewer batches than the others.

    A script that skips a batch, or drops an epoch's leftover, fills the next update in full.
    """
    used = Counter(each.backward.step for each in gradients if each.used)
    window = max(used.values(), default=0)
    last_lost = {each.backward.step: each for each in lost}
    short = [each for step, each in last_lost.items() if used[step] < window]
    return not all(_is_spike(each, gradients) for each in short)


def _is_spike(gradient: Gradient, gradients: list[Gradient]) -> bool:
    """Whether it is NaN, or larger than the last one that was used: a guard may wipe those."""
    own = gradient.backward
    used = [each.backward for each in gradients if each.used]
    last = next((each for each in reversed(used) if each.number < own.number), used[0])
    return not (own.norm <= last.norm and (own.loss or 0) <= (last.loss or 0))


def _is_routine(gradients: list[Gradient], lost: list[Gradient], updates: int) -> bool:
    """Whether gradients are wiped too often for skipped batches, leftovers or a diagnostic pass.

    A run shows no other difference. An epoch's leftover needs accumulation, and affects one
    update in each epoch. Skipped batches and diagnostics leave most updates alone.
    """
    hit = len({each.backward.step for each in lost})
    used = Counter(each.backward.step for each in gradients if each.used)
    return hit >= updates - 1 if max(used.values(), default=0) > 1 else 2 * hit >= updates


def _served_another_purpose(gradient: Gradient, forwards: _ByPass) -> bool:
    """Whether the backward pass served a line search, an adversarial attack or a saliency map."""
    through = forwards[gradient.backward.number]
    for_input = bool(through) and (through[0].inputs_have_graph or not through[0].training)
    return gradient.backward.in_closure or for_input


def _are_rebuilt_by_hand(updates: list[Update]) -> bool:
    """Whether the script writes `.grad` itself, as gradient surgery and per-sample clipping do."""
    return any(update.edited for update in updates) and all(u.with_gradient for u in updates)


@rule(
    "gradient-reused",
    severity=Severity.ERROR,
    what="an update uses gradients that an earlier update has already used",
    why="`backward` adds to `.grad`, and `step` does not empty it. Unless it is cleared, each "
    "update is made with the sum of the earlier batches' gradients.",
    fix="call zero_grad() once for each update",
    explains=("gradient-leak",),
)
def gradient_reused(run: Run) -> Iterator[Sighting]:
    # A replaced layer keeps its last gradient in the optimizer, which another rule reports.
    idle = left_out(run)
    diverted = {backward.step + 1 for backward in run.of(Backward) if backward.reached & idle}
    for uses in run.ledger.uses_by_optimizer():
        uncleared = [use for use in uses if use.added_to]
        repeated = [use for use in uses if use.repeated and use.update.step not in diverted]
        if uncleared and (len(uncleared) >= 2 or len(uses) <= 3):
            backward = uncleared[0].added_by
            assert backward is not None
            params = union(use.added_to for use in uncleared)
            seen = f"on {len(uncleared):,} of {len(uses):,} updates the backward pass added to a "
            seen += "gradient that was already used (at first, of norm "
            seen += f"{figure(backward.held_norm)})"
            if params != union(use.update.with_gradient for use in uses):
                seen += f"; this affects {parameters(run.trace, params)}"
            clears = [c.stack for c in run.of(Clear) if c.params & uncleared[0].update.params][:1]
            fix = "clear every trained parameter's gradient between two updates" if clears else ""
            related = (uncleared[0].update.stack, *clears)
            yield Sighting(backward.stack, seen, fix, related, params)
        elif len(repeated) >= 2:
            update = repeated[0].update
            seen = f"on {len(repeated):,} of {len(uses):,} updates no backward pass had run since "
            seen += "the previous update, whose gradient was applied again"
            fix = "step once for each gradient, and clear it afterwards"
            yield Sighting(update.stack, seen, fix, params=update.params)


@rule(
    "closure-keeps-gradient",
    severity=Severity.ERROR,
    what="a closure adds its gradient to that of its previous call",
    why="An optimizer such as L-BFGS calls the closure several times in one step, each time with "
    "other weights. It reads `.grad` as the gradient at those weights alone.",
    fix="call zero_grad() at the start of the closure",
    explains=("gradient-reused",),
)
def closure_keeps_gradient(run: Run) -> Iterator[Sighting]:
    for uses in run.ledger.uses_by_optimizer():
        mixed = [(use, stale) for use in uses if (stale := _pass_on_stale_gradient(run, use))]
        if mixed:
            use, backward = mixed[0]
            seen = f"on {len(mixed):,} of {len(uses):,} updates the backward pass added to a "
            seen += "gradient from earlier weights (at first, of norm "
            seen += f"{figure(backward.held_norm)})"
            yield Sighting(backward.stack, seen, "", (use.update.stack,), use.update.params)


def _pass_on_stale_gradient(run: Run, use: Use) -> Backward | None:
    """Find a closure's backward pass that added to a gradient from before the weights moved."""
    passes = [gradient.backward for gradient in use.sources if gradient.backward.in_closure]
    in_step = run.steps[use.update.step - 1].backwards
    if not passes or passes[:1] != [b for b in in_step if b.in_closure and b.reached][:1]:
        return None
    return next((b for b in passes[1:] if b.after_move and b.held & use.update.params), None)


@rule(
    "gradient-leak",
    severity=Severity.ERROR,
    what="an update includes a gradient that was computed for something else",
    why="A backward pass leaves a gradient on every parameter that it runs through. If another "
    "model's loss, or an analysis, has left one, the next update applies it as well.",
    fix="call zero_grad() just before this optimizer's own backward pass, or detach the input",
    explains=("training-in-eval-mode",),
)
def gradient_leak(run: Run) -> Iterator[Sighting]:
    forwards = _forwards_by_pass(run)
    for uses in run.ledger.uses_by_optimizer():
        leaks = [
            (use, g) for use in uses for g in use.sources[:-1] if _is_foreign(g, use, forwards)
        ]
        affected = len({id(use) for use, _ in leaks})
        if not leaks or (affected < 2 and leaks[0][1].backward.step == 0 and len(uses) > 3):
            continue
        use, gradient = leaks[0]
        own, stack = use.sources[-1].backward, gradient.backward.stack
        seen = f"on {affected:,} of {len(uses):,} updates at {line_of(use.update.stack, stack)}, "
        seen += f"the gradient left by this pass (norm {figure(own.held_norm)} at first) was added "
        seen += f"to that from {line_of(own.stack, stack)}"
        yield Sighting(stack, seen, "", (own.stack, use.update.stack), use.update.params)


def _is_foreign(gradient: Gradient, use: Use, forwards: _ByPass) -> bool:
    """Whether it was computed for another optimizer, or by an analysis in eval mode."""
    backward, own = gradient.backward, use.sources[-1].backward
    if backward.stack is own.stack or not backward.accumulates or use.update.edited:
        return False
    if not own.held & backward.reached & use.update.params:
        return False
    # Another optimizer has finished a step with it since.
    if backward.step < own.step and gradient.used & ~use.update.params:
        return True
    modes = [
        [f.training for f in forwards[source.number] if f.params & use.update.params]
        for source in (backward, own)
    ]
    return bool(modes[0]) and not any(modes[0]) and any(modes[1])


@rule(
    "update-without-gradient",
    severity=Severity.ERROR,
    what="the optimizer steps with no gradient",
    why="`step` skips every parameter whose `.grad` is empty, and says nothing.",
    fix="run backward() on a loss that depends on this optimizer's parameters before step()",
    # With no backward pass, the training passes look like evaluations.
    explains=(
        *("clip-before-backward", "clip-after-step"),
        *("evaluation-in-train-mode", "graph-in-evaluation"),
    ),
)
def update_without_gradient(run: Run) -> Iterator[Sighting]:
    yield from _gradients_stop(run)
    for uses in run.ledger.uses_by_optimizer():
        first = uses[0].update
        empty = sum(not use.update.with_gradient for use in uses)
        # Optimizers that use no gradient move the weights all the same.
        if empty < len(uses) or len(uses) < 2 or first.params & run.trace.moved:
            continue
        passes = run.of(Backward)
        seen = f"all {len(uses):,} updates found no gradient on any of "
        seen += parameters(run.trace, first.params)
        seen += "" if passes else ", and no backward pass ran"
        related = tuple(backward.stack for backward in passes[:1])
        yield Sighting(first.stack, seen, "", related, first.params)


def _gradients_stop(run: Run) -> Iterator[Sighting]:
    """Find the update from which no backward pass reaches any optimizer's parameters again."""
    training = (each for each in reversed(run.of(Backward)) if each.reached & run.ledger.updated)
    if (last := next(training, None)) is None:
        return
    # A constant zero may stand in for the loss once no example is hard any more.
    idle = [step for step in run.steps[last.step + 1 :] if any(b.loss for b in step.backwards)]
    if len(idle) < 2 or any(update.edited for step in idle for update in step.updates):
        return
    seen = f"the last {len(idle):,} of {run.trace.steps:,} updates trained nothing: after update "
    seen += f"{idle[0].number - 1:,} no backward pass reached "
    seen += parameters(run.trace, last.reached & run.ledger.updated)
    fix = "look for what turns off requires_grad, or replaces the parameters, after that update"
    saves = [event.stack for event in idle[0].events if isinstance(event, Checkpoint)]
    update = idle[0].updates[0].stack
    yield Sighting((*saves, update)[0], seen, fix, (update,))
