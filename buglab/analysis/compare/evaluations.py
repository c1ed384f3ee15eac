"""Evaluations that both runs make after the same update."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from buglab.analysis.compare.difference import (
    Cause,
    Comparison,
    Difference,
    Ignored,
    Shown,
    between,
    on_any_rank,
    site_of,
)
from buglab.analysis.compare.first_step import same_inputs, same_outputs, unlike_modes
from buglab.analysis.compare.precision import Tolerance, alike, describe, gap, rounding_of, total
from buglab.analysis.evaluations import Evaluation
from buglab.analysis.run import Run
from buglab.analysis.wording import count, told_apart
from buglab.trace.events import Forward, Summary


def evaluation_difference(old: Run, new: Run, tolerance_at: Tolerance) -> Difference | None:
    moved = set(_shared_out_otherwise(old, new, tolerance_at)) if old.trace.peers else set()
    return on_any_rank(lambda a, b: _difference_on_rank(a, b, tolerance_at, moved), old, new)


def pooled_evaluation_difference(
    old: Run, new: Run, tolerance_at: Tolerance, result: Comparison, ignore: Collection[Ignored]
) -> Difference | None:
    """For jobs of different sizes. An evaluation of other rows is left out of `result`."""
    before, after, unlike = _pooled_by_step(old), _pooled_by_step(new), []
    if not after and (removed := _all_removed(old, new, set())):
        return removed
    for step in sorted(before.keys() & after.keys()):
        a, b = before[step], after[step]
        sites, tolerance = (site_of(*a), site_of(*b)), max(tolerance_at(step) or 0, rounding_of(a))
        if modes := unlike_modes(a, b):
            detail = "the mode in evaluation"
            return between(step, Cause.EVALUATION, detail, modes, sites, Shown.MODES)
        if found := _outputs_differ(step, a, b, tolerance):
            return found
        inputs, outputs = _totals(a, b)
        if not alike(*inputs, tolerance) or outputs[0][1] != outputs[1][1]:
            unlike.append(step)
        elif not alike(*outputs, tolerance):
            values = map(describe, outputs)
            return between(step, Cause.EVALUATION, "the outputs", values, sites, Shown.DIGESTS)
    count_compared(old, new, unlike, result, ignore)
    return None


def count_compared(
    old: Run, new: Run, unlike: Collection[int], result: Comparison, ignore: Collection[Ignored]
) -> None:
    """Only evaluations after one update, and not at the `unlike` steps, have been compared."""
    steps = {step for step in _pooled_by_step(old) if step <= result.steps}
    compared = (steps & _pooled_by_step(new).keys()).difference(unlike)
    result.evaluations = sum(evaluation.step in compared for evaluation in new.evaluations)
    if left_out := steps - compared:
        what = f"{count(len(left_out), 'evaluation')} of the old run, which the new one "
        what += "makes on other rows" if unlike else "does not make after the same update"
        # One before any update has not seen a result of training.
        if max(left_out) and not any(compared) and Ignored.PRINTED not in ignore:
            result.unverified.append(f"{what} (--ignore {Ignored.PRINTED})")
        else:
            result.uncompared.append(what)


def _shared_out_otherwise(old: Run, new: Run, tolerance_at: Tolerance) -> Iterator[int]:
    """The steps after which the ranks split the same evaluation differently among them."""
    before, after = _pooled_by_step(old), _pooled_by_step(new)
    by_rank = [[_by_step(rank) for rank in run.ranks] for run in (old, new)]
    for step in before.keys() & after.keys():
        tolerance = tolerance_at(step) and max(tolerance_at(step) or 0, rounding_of(before[step]))
        shares = [
            [total(f.inputs for each in rank[step] for f in each.forwards)[:2] for rank in side]
            for side in by_rank
        ]
        totals = _totals(before[step], after[step])
        if tolerance and shares[0] != shares[1] and all(alike(*t, tolerance) for t in totals):
            yield step


def _pooled_by_step(job: Run) -> dict[int, list[Forward]]:
    pooled: dict[int, list[Forward]] = defaultdict(list)
    for evaluation in (evaluation for rank in job.ranks for evaluation in rank.evaluations):
        pooled[evaluation.step] += evaluation.forwards
    return pooled


def _totals(a: list[Forward], b: list[Forward]) -> list[tuple[Summary, Summary]]:
    """Both sides' inputs, and their outputs. A pass that several ranks make alike counts once."""
    old, new = (dict.fromkeys((f.inputs, f.outputs) for f in side) for side in (a, b))
    return [(total(f[edge] for f in old), total(f[edge] for f in new)) for edge in (0, 1)]


def _difference_on_rank(
    old: Run, new: Run, tolerance_at: Tolerance, moved: set[int]
) -> Difference | None:
    before, after = _by_step(old), _by_step(new)
    inputs_compare = same_inputs(old, new)
    outputs_compare = inputs_compare and same_outputs(old, new)
    for step in sorted(before.keys() & after.keys() - moved):
        a = [forward for evaluation in before[step] for forward in evaluation.forwards]
        b = [forward for evaluation in after[step] for forward in evaluation.forwards]
        paired = len(before[step]) == len(after[step])
        tolerance = tolerance_at(step)
        if tolerance:
            tolerance = max(tolerance, rounding_of(a))
        found = None
        # Outputs that give the same loss differ in form only.
        outputs_count = outputs_compare and not _same_losses(before[step], after[step])
        if tolerance is not None and outputs_count:
            found = _outputs_differ(step, a, b, tolerance)
        if found is None and paired and inputs_compare and _sizes(old, a) == _sizes(new, b):
            found = _data_differs(step, a, b, tolerance, outputs_count)
        if found is None and paired and tolerance is not None:
            found = _loss_differs(before[step], after[step], tolerance)
        modes = unlike_modes(a, b)
        if modes and (found or (paired and (tolerance is None or not outputs_compare))):
            detail = "the mode in evaluation"
            return between(
                step, Cause.EVALUATION, detail, modes, (site_of(*a), site_of(*b)), Shown.MODES
            )
        if found:
            return found
    return _all_removed(old, new, moved)


def _all_removed(old: Run, new: Run, moved: set[int]) -> Difference | None:
    """Evaluating more or less often is logging. Not evaluating at all loses the metric."""
    reached = [e for e in old.evaluations if e.read and 0 < e.step < new.trace.steps]
    reached = [evaluation for evaluation in reached if evaluation.step not in moved]
    if not reached or len(new.training) < len(new.of(Forward)) or not new.ran_to_its_end:
        return None
    first, values = reached[0], (f"{len(old.evaluations):,}", "0")
    sites = site_of(*first.forwards), None
    return between(first.step, Cause.EVALUATION, "the number of evaluations", values, sites)


def _same_losses(old: list[Evaluation], new: list[Evaluation]) -> bool:
    losses = [[evaluation.comparable_loss for evaluation in side] for side in (old, new)]
    if len(old) != len(new) or None in losses[0] or None in losses[1]:
        return False
    return all(gap(a, b) <= 1e-6 for a, b in zip(*losses, strict=True))


def _by_step(run: Run) -> dict[int, list[Evaluation]]:
    grouped = defaultdict(list)
    for evaluation in run.evaluations:
        grouped[evaluation.step].append(evaluation)
    return grouped


def _sizes(run: Run, forwards: list[Forward]) -> set[int]:
    """These differ where one side calls a model and the other calls its parts."""
    sets = {forward.params for forward in forwards}
    return {sum(cohort.values for cohort in run.trace.cohorts_in(params)) for params in sets}


def _outputs_differ(
    step: int, a: list[Forward], b: list[Forward], tolerance: float
) -> Difference | None:
    """For one input, one side's outputs must be among the other's: it may evaluate more."""
    sides: list[dict[tuple[int, int], list[tuple[Summary, Forward]]]] = []
    for forwards in (a, b):
        sides.append(defaultdict(list))
        for forward in forwards:
            if forward.inputs is not None and forward.outputs is not None:
                sides[-1][forward.inputs[0], forward.outputs[1]].append((forward.outputs, forward))
    for key, old_outputs in sides[0].items():
        new_outputs = sides[1].get(key, [])
        lone = [
            next((x for x in mine if not any(alike(x[0], y[0], tolerance) for y in theirs)), None)
            for mine, theirs in ((old_outputs, new_outputs), (new_outputs, old_outputs))
        ]
        if lone[0] and lone[1]:
            values = describe(lone[0][0]), describe(lone[1][0])
            sites = site_of(lone[0][1]), site_of(lone[1][1])
            return between(
                step,
                Cause.EVALUATION,
                "the output for the same input",
                values,
                sites,
                Shown.DIGESTS,
            )
    return None


def _data_differs(
    step: int, a: list[Forward], b: list[Forward], tolerance: float | None, with_outputs: bool
) -> Difference | None:
    """Batches may be cut differently, as long as they add up to the same."""
    sites = site_of(*a), site_of(*b)
    # An input that is evaluated twice is counted once.
    a, b = (list({(f.params, f.inputs): f for f in side}.values()) for side in (a, b))
    rows = [sum(forward.rows for forward in side) for side in (a, b)]
    inputs = [total(forward.inputs for forward in side) for side in (a, b)]
    places = [len({id(forward.stack) for forward in side}) for side in (a, b)]
    evaluates_more = {forward.inputs for forward in a} <= {forward.inputs for forward in b}
    if places[0] != places[1] or inputs[0][0] == inputs[1][0] or evaluates_more:
        return None
    if rows[0] != rows[1] and inputs[0][1] != inputs[1][1]:
        counts = (count(number, "row") for number in rows)
        return between(step, Cause.EVALUATION, "the data evaluated", counts, sites)
    # Padding depends on the batches, and a later module's input on the weights.
    if inputs[0][1] != inputs[1][1] or tolerance is None:
        return None
    if not alike(inputs[0], inputs[1], max(tolerance, 1e-5)):
        return between(
            step,
            Cause.EVALUATION,
            "the data evaluated",
            map(describe, inputs),
            sites,
            Shown.DIGESTS,
        )
    outputs = [total(forward.outputs for forward in side) for side in (a, b)]
    if (
        with_outputs
        and outputs[0][1] == outputs[1][1]
        and not alike(outputs[0], outputs[1], tolerance)
    ):
        return between(
            step, Cause.EVALUATION, "the outputs", map(describe, outputs), sites, Shown.DIGESTS
        )
    return None


def _losses_are_among(few: list[Evaluation], many: list[Evaluation], tolerance: float) -> bool:
    """The same losses in another order, or beside further ones."""
    mine, theirs = (
        [loss.value and loss.value * loss.counted for e in side for loss in e.losses]
        for side in (few, many)
    )
    known, allowed = set(theirs), max(tolerance, 1e-6)
    return all(a in known or any(gap(a, b) <= allowed for b in known) for a in mine)


def _loss_differs(
    old: list[Evaluation], new: list[Evaluation], tolerance: float
) -> Difference | None:
    if sorted(e.comparable_loss or 0 for e in old) == sorted(e.comparable_loss or 0 for e in new):
        return None
    if _losses_are_among(old, new, tolerance) or _losses_are_among(new, old, tolerance):
        return None
    for a, b in zip(old, new, strict=True):
        if not a.losses or len(a.losses) != len(b.losses):
            continue
        same_call = a.losses[0].function == b.losses[0].function
        losses = a.comparable_loss, b.comparable_loss
        if same_call and gap(*losses) > max(tolerance, 1e-6):
            sites = site_of(*a.losses), site_of(*b.losses)
            return between(a.step, Cause.EVALUATION, "the loss", told_apart(*losses), sites)
    return None
