"""Compare the evaluations that both runs make after the same update."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.run import Run
from buglab.analysis.wording import count, told_apart
from buglab.comparison.difference import (
    Cause,
    Comparison,
    Difference,
    Ignored,
    Shown,
    between,
    on_any_rank,
    site_of,
)
from buglab.comparison.first_step import same_inputs, same_outputs, unlike_modes
from buglab.comparison.older_baselines import is_older, with_older_losses
from buglab.comparison.precision import Tolerance, alike, describe, gap, rounding_of, total
from buglab.trace.events import Forward, Summary
from buglab.trace.sites import Site


def evaluation_difference(old: Run, new: Run, tolerance_at: Tolerance) -> Difference | None:
    moved = set(_steps_split_differently(old, new, tolerance_at)) if old.trace.peers else set()
    older = is_older(old) or is_older(new)
    return on_any_rank(lambda a, b: _difference_on_rank(a, b, tolerance_at, moved, older), old, new)


def first_other_output(old: Run, new: Run) -> Difference | None:
    """The first evaluation after an update that gives another output for the very same input."""
    before, after = _pooled_by_step(old), _pooled_by_step(new)
    steps = sorted(before.keys() & after.keys() - {0})
    return next(filter(None, (_outputs_differ(s, before[s], after[s], 0.0) for s in steps)), None)


def pooled_evaluation_difference(
    old: Run, new: Run, tolerance_at: Tolerance, result: Comparison, ignore: Collection[Ignored]
) -> Difference | None:
    """Compare the evaluations of jobs with different numbers of ranks, summed over the ranks."""
    before, after, unlike = _pooled_by_step(old), _pooled_by_step(new), []
    if not after and (removed := _all_removed(old, new, set())):
        return removed
    for step in sorted(before.keys() & after.keys()):
        a, b = before[step], after[step]
        tolerance = max(tolerance_at(step) or 0, rounding_of(a))
        if found := _modes_differ(step, a, b) or _outputs_differ(step, a, b, tolerance):
            return found
        inputs, outputs = _totals(a, b)
        if not alike(*inputs, tolerance) or outputs[0][1] != outputs[1][1]:
            unlike.append(step)
        elif not alike(*outputs, tolerance):
            return _other_values(step, "the outputs", outputs, (site_of(*a), site_of(*b)))
    count_compared(old, new, unlike, result, ignore)
    return None


def count_compared(
    old: Run, new: Run, unlike: Collection[int], result: Comparison, ignore: Collection[Ignored]
) -> None:
    """Record in `result` which evaluations were compared. Those at the `unlike` steps were not."""
    steps = {step for step in _pooled_by_step(old) if step <= result.steps}
    compared = (steps & _pooled_by_step(new).keys()).difference(unlike)
    result.evaluations = sum(evaluation.step in compared for evaluation in new.evaluations)
    if left_out := steps - compared:
        what = f"{count(len(left_out), 'evaluation')} of the old run, which the new one "
        what += "makes on other rows" if unlike else "does not make after the same update"
        # An evaluation before the first update is no result of training, and may go.
        if max(left_out) and not any(compared) and Ignored.PRINTED not in ignore:
            result.unverified.append(f"{what} (--ignore {Ignored.PRINTED})")
        else:
            result.uncompared.append(what)


def _steps_split_differently(old: Run, new: Run, tolerance_at: Tolerance) -> Iterator[int]:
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
    """Sum each side's inputs, and its outputs. A pass that several ranks repeat counts once."""
    old, new = (dict.fromkeys((f.inputs, f.outputs) for f in side) for side in (a, b))
    return [(total(f[edge] for f in old), total(f[edge] for f in new)) for edge in (0, 1)]


def _difference_on_rank(
    old: Run, new: Run, tolerance_at: Tolerance, moved: set[int], older: bool
) -> Difference | None:
    before, after = _by_step(old, older), _by_step(new, older)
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
        # Outputs that give the same loss differ only in form, as logits and log-probabilities do.
        outputs_count = outputs_compare and not _same_losses(before[step], after[step])
        if tolerance is not None and outputs_count:
            found = _outputs_differ(step, a, b, tolerance)
        if found is None and paired and inputs_compare and _sizes(old, a) == _sizes(new, b):
            found = _data_differs(step, a, b, tolerance, outputs_count)
        if found is None and paired and tolerance is not None:
            found = _loss_differs(before[step], after[step], tolerance)
        if found or (paired and (tolerance is None or not outputs_compare)):
            found = _modes_differ(step, a, b) or found
        if found:
            return found
    return _all_removed(old, new, moved)


def _modes_differ(step: int, a: list[Forward], b: list[Forward]) -> Difference | None:
    if (modes := unlike_modes(a, b)) is None:
        return None
    sites = site_of(*a), site_of(*b)
    return between(step, Cause.EVALUATION, "the mode in evaluation", modes, sites, Shown.MODES)


def _other_values(
    step: int, detail: str, values: Iterable[Summary], sites: Iterable[Site | None]
) -> Difference:
    return between(step, Cause.EVALUATION, detail, map(describe, values), sites, Shown.DIGESTS)


def _all_removed(old: Run, new: Run, moved: set[int]) -> Difference | None:
    """NEW may evaluate more or less often, but if it never evaluates, it has lost the metric."""
    reached = [e for e in old.evaluations if e.read and 0 < e.step < new.trace.steps]
    reached = [evaluation for evaluation in reached if evaluation.step not in moved]
    if not reached or len(new.training) < len(new.of(Forward)) or not new.ran_to_its_end:
        return None
    first, values = reached[0], (f"{len(old.evaluations):,}", "0")
    sites = site_of(*first.forwards), None
    return between(first.step, Cause.EVALUATION, "the number of evaluations", values, sites)


def _same_losses(old: list[Evaluation], new: list[Evaluation]) -> bool:
    losses = [[evaluation.loss for evaluation in side] for side in (old, new)]
    if len(old) != len(new) or None in losses[0] or None in losses[1]:
        return False
    return all(gap(a, b) <= 1e-6 for a, b in zip(*losses, strict=True))


def _by_step(run: Run, older: bool = False) -> dict[int, list[Evaluation]]:
    """Group the evaluations. With `older`, their losses are as an older baseline holds them."""
    grouped = defaultdict(list)
    for each in run.evaluations:
        grouped[each.step].append(with_older_losses(each) if older else each)
    return grouped


def _sizes(run: Run, forwards: list[Forward]) -> set[int]:
    """The parameter counts of the modules called, which differ if one side calls submodules."""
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
            values = lone[0][0], lone[1][0]
            sites = site_of(lone[0][1]), site_of(lone[1][1])
            return _other_values(step, "the output for the same input", values, sites)
    return None


def _data_differs(
    step: int, a: list[Forward], b: list[Forward], tolerance: float | None, with_outputs: bool
) -> Difference | None:
    """Compare the evaluated data as a whole, since it may be cut into other batches."""
    sites = site_of(*a), site_of(*b)
    # An input that is evaluated twice is counted once.
    a, b = (list({(f.params, f.inputs): f for f in side}.values()) for side in (a, b))
    rows = [sum(forward.rows for forward in side) for side in (a, b)]
    inputs = [total(forward.inputs for forward in side) for side in (a, b)]
    call_sites = [len({id(forward.stack) for forward in side}) for side in (a, b)]
    evaluates_more = {forward.inputs for forward in a} <= {forward.inputs for forward in b}
    if call_sites[0] != call_sites[1] or inputs[0][0] == inputs[1][0] or evaluates_more:
        return None
    if rows[0] != rows[1] and inputs[0][1] != inputs[1][1]:
        counts = (count(number, "row") for number in rows)
        return between(step, Cause.EVALUATION, "the data evaluated", counts, sites)
    # Padding depends on the batches, and a later module's input on the weights.
    if inputs[0][1] != inputs[1][1] or tolerance is None:
        return None
    if not alike(inputs[0], inputs[1], max(tolerance, 1e-5)):
        return _other_values(step, "the data evaluated", inputs, sites)
    outputs = [total(forward.outputs for forward in side) for side in (a, b)]
    is_comparable = with_outputs and outputs[0][1] == outputs[1][1]
    if is_comparable and not alike(outputs[0], outputs[1], tolerance):
        return _other_values(step, "the outputs", outputs, sites)
    return None


def _losses_are_among(few: list[Evaluation], many: list[Evaluation], tolerance: float) -> bool:
    """Whether every loss of `few` also occurs in `many`, in any order."""
    mine, theirs = ([loss.value for e in side for loss in e.losses] for side in (few, many))
    known, allowed = set(theirs), max(tolerance, 1e-6)
    return all(a in known or any(gap(a, b) <= allowed for b in known) for a in mine)


def _loss_differs(
    old: list[Evaluation], new: list[Evaluation], tolerance: float
) -> Difference | None:
    if sorted(e.loss or 0 for e in old) == sorted(e.loss or 0 for e in new):
        return None
    if _losses_are_among(old, new, tolerance) or _losses_are_among(new, old, tolerance):
        return None
    for a, b in zip(old, new, strict=True):
        if not a.losses or len(a.losses) != len(b.losses):
            continue
        same_call = a.losses[0].function == b.losses[0].function
        losses = a.loss, b.loss
        if same_call and gap(*losses) > max(tolerance, 1e-6):
            sites = site_of(*a.losses), site_of(*b.losses)
            return between(a.step, Cause.EVALUATION, "the loss", told_apart(*losses), sites)
    return None
