"""Each batch's loss moves a printed mean by its share.

A trial gives a known value to each sum or mean that the script takes of its model's outputs, the
same on every rank. A printed number then shows which batches went into it, and what divided them.
Scripts scale a loss for good reasons, so only a divisor that counts something else is a finding.
"""

import itertools
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from buglab.analysis.printed_lines import Line, as_line, by_template, last_place
from buglab.probe import tensors
from buglab.probe.inspection.evaluation_trials import OutputFollower, has_plain_batches, is_total
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import ROUNDING, Operation, Value
from buglab.probe.inspection.trials import Blocked
from buglab.trace.events import Batch, Event, Forward, LoaderPass, LoggedScalar, Printed, Read
from buglab.trace.experiments import Evidence, Experiment, Lines, Obstacle, lines_of
from buglab.trace.sites import Stack

_AMOUNTS = (32, 96)  # far more than a loss, for the sake of digits, and small enough for `math.exp`
_RIGHT, _NEVER_RESET = "right", "never reset"
_FIRST_LINES, _MORE_LINES = 2, 12  # of each result, that a trial waits for
_CHANCE = 1e-4  # the most at which an unrelated number may match to all of its digits


@dataclass
class _Term:
    """A sum or a mean of one batch, or a multiple or a sum of such numbers."""

    stack: Stack
    call: Forward  # the model's last
    is_mean: bool
    width: float = 1  # the values for each row that went into a sum
    is_divided: bool = False  # by the number of micro-batches in an update
    value: float = 0
    position: int = 0  # among the trial's events


_Series = dict[tuple[Lines, str, int], list[_Term]]  # by line, operator and turn within a batch


class _TermFollower(OutputFollower):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.series: _Series = defaultdict(list)
        self._events, self._passes = scene.context.recorder.events, scene.plan.passes
        self._first_event = len(self._events)
        self._terms: dict[Operation | Value | None, _Term] = {}
        self._turns = Counter[tuple[Lines, str]]()
        # Most operators belong to the backward pass and the optimizer, and taping them is slow.
        scene.context.before_backward.append(self._tape.stop)
        scene.context.after_each_update.append(lambda step: self._tape.start())

    def on_call(self, event: Forward) -> None:
        self._call = event
        self._turns.clear()

    def on_output(self, output: Tensor) -> Tensor:
        if not output.ndim:  # the model computes its own loss
            output, term = self._note(
                "", output, _Term(self._call.stack, self._call, True), is_new=True
            )
            self._terms[self._tape.value_of(output)] = term
        return output

    def on_result(self, operation: Operation, result: Any) -> Any:
        sources = (each.source for each in operation.inputs)
        parts = [t for v in sources if (t := self._terms.get(v) or self._terms.get(v.made_by))]
        if is_new := is_total(operation, result):
            width = torch.Size(operation.inputs[0].shape).numel() / (self._call.rows or 1)
            term = _Term(operation.stack, self._call, _is_mean(operation), width)
        elif parts and operation.name in ("add", "sub", "mul", "div", "neg") and not result.ndim:
            is_divided = (operation.name, operation.constants) == ("div", [self._passes])
            is_mean = all(each.is_mean for each in parts)
            term = _Term(operation.stack, self._call, is_mean, parts[0].width)
            term.is_divided = is_divided and term.is_mean and self._passes > 1
        else:
            return result
        result, self._terms[operation] = self._note(operation.name, result, term, is_new=is_new)
        return result

    def _note(
        self, name: str, number: Tensor, term: _Term, *, is_new: bool
    ) -> tuple[Tensor, _Term]:
        self._turns[line := (lines_of(term.stack), name)] += 1
        series = self.series[key := (*line, self._turns[line])]
        if is_new:
            amount = random.Random(f"{key} {len(series)}").randrange(*_AMOUNTS)
            number = number + (amount - tensors.item(number))  # which keeps its gradient
        term.value, term.position = tensors.as_float(number), len(self._events) - self._first_event
        series.append(term)
        return number, term


def _is_mean(total: Operation) -> bool:
    if "sum" in total.name or "mean" in total.name or total.name == "count_nonzero":
        return "mean" in total.name
    # A loss function's first whole number is its reduction, unless that is the default.
    reductions = [each for each in total.constants if isinstance(each, int)]
    return reductions[:1] != [nn._reduction.get_enum("sum")]


@dataclass
class _Shown:
    """A printed number."""

    line: Line
    text: str
    start: int  # the positions of the previous line of its kind, and of its own
    end: int

    @property
    def value(self) -> float:
        return float(self.text.replace(",", ""))

    @property
    def slack(self) -> float:
        return last_place(self.text.replace(",", "")) + ROUNDING * abs(self.value)


@experiment(Experiment.SHARES, When.START, reads_tape=False)
def set_each_loss(scene: Scene) -> Iterator[Evidence]:
    if (reports := scene.plan.reports) is None:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    if not reports:
        raise Blocked(Obstacle.REPORT_TOO_LATE)
    found = list(_read_means(scene, dict(reports), _FIRST_LINES))
    yield from (each for each in found if each.names["kind"] != _NEVER_RESET)
    # At first, a mean of the last few evaluations looks like one of them all.
    if any(each.names["kind"] == _NEVER_RESET for each in found):
        later = {template: update * _MORE_LINES for template, update in reports}
        found = list(_read_means(scene, later, _MORE_LINES))
        yield from (each for each in found if each.names["kind"] == _NEVER_RESET)


def _read_means(scene: Scene, reports: dict[str, int], wanted: int) -> Iterator[Evidence]:
    """Make a trial that prints each result `wanted` times, or lasts until its update."""

    def change(measured: dict[str, Any]) -> None:
        measured["series"] = _TermFollower(scene).series
        measured["intervals"] = scene.context.trace.intervals
        _show_full_lengths(scene)
        _end_when_printed(scene, reports, wanted)

    last = max(reports.values())
    trial = scene.trials.run(change, until=last, on_all_ranks=True).unless_failed()
    series: list[list[_Term]] = list(trial.measured["series"].values())
    # A script may divide by an interval that was shortened, in batches or in updates.
    lengths = (each.was for each in trial.measured["intervals"])
    passes = scene.plan.passes
    intervals = {length * factor for length in lengths for factor in (1, passes, 1 / passes)}
    kinds = _lines_by_kind(trial.events)
    if reports.keys().isdisjoint(template for _, template in kinds):
        raise Blocked(Obstacle.REPORT_TOO_LATE)
    columns = []
    for lines in kinds.values():
        windows = [
            (lines[end], start, end)
            for start, end in itertools.pairwise([0, *lines])
            if any(start < term.position <= end for terms in series for term in terms)
        ]
        for column in range(len(windows[0][0].numbers) if windows else 0):
            numbers = (_Shown(line, line.numbers[column], *ends) for line, *ends in windows)
            shown = [each for each in numbers if abs(each.value) > each.slack][:wanted]
            if math.prod(each.slack / abs(each.value) for each in shown) <= _CHANCE:
                columns.append(shown)
    yield from _miscounts(columns, series, trial.events, intervals)


def _end_when_printed(scene: Scene, awaited: dict[str, int], wanted: int) -> None:
    """End the trial when each result has been printed often enough, or is overdue."""
    recorder = scene.context.recorder

    def end_if_done(module: nn.Module, call: Forward) -> None:
        if (lines_of(call.stack), call.training) not in scene.plan.training_calls:
            return
        lines = (as_line(e) for e in recorder.events if isinstance(e, Printed | LoggedScalar))
        printed = by_template(line for line in lines if line.step)
        if all(len(printed[each]) >= wanted or call.step >= last for each, last in awaited.items()):
            recorder.stop("")

    # Ranks may print different lines, and must end together.
    if _world_size() == 1:
        scene.context.before_forward.append(end_if_done)


def _show_full_lengths(scene: Scene) -> None:
    """The passes stay short, but the script divides by the lengths that it would in a whole run."""
    kind: Any = DataLoader
    cut_length, owns = kind.__len__, scene.context.recorder.stacks.owns

    def length(loader: Any) -> int:
        is_asked = owns(sys._getframe(1).f_code.co_filename) and has_plain_batches(loader)
        return len(loader.batch_sampler) if is_asked else int(cut_length(loader))

    kind.__len__ = length


def _lines_by_kind(events: list[Event]) -> dict[tuple[Lines, str], dict[int, Line]]:
    kinds: dict[tuple[Lines, str], dict[int, Line]] = defaultdict(dict)
    for position, event in enumerate(events):
        if isinstance(event, Printed | LoggedScalar):
            line = as_line(event)
            kinds[lines_of(line.stack), line.template][position] = line
    return kinds


def _miscounts(
    columns: list[list[_Shown]],
    every: list[list[_Term]],
    events: list[Event],
    intervals: set[float],
) -> Iterator[Evidence]:
    """Find one wrong divisor that explains each of a column's lines, unless each can be right."""
    explained = [
        [[_matching(each, terms, events, intervals) for each in shown] for terms in every]
        for shown in columns
    ]
    for shown, matches in zip(columns, explained, strict=True):
        if all(any(_RIGHT in found for found in line) for line in zip(*matches, strict=True)):
            continue
        wrong = (
            _miscount(kind, by_line[-1][kind], shown[-1], every[number], events)
            for number, by_line in enumerate(matches)
            for kind in by_line[-1]
            if all(kind in found for found in by_line)
            # Beside each evaluation's own result, a mean of them all is meant.
            if kind != _NEVER_RESET or not any(_RIGHT in each[number][-1] for each in explained)
        )
        yield from itertools.islice(wrong, 1)


def _miscount(
    kind: str, divisor: float, last: _Shown, series: list[_Term], events: list[Event]
) -> Evidence:
    terms = [each for each in series if last.start < each.position <= last.end]
    reads = (e for e in events[terms[-1].position : last.end] if isinstance(e, Read))
    printed = last.line.stack
    summed = next((each.stack for each in reads), terms[-1].stack)
    # A function that sums the losses for another to print also divides them.
    blamed = printed if summed[-1].function == printed[-1].function else summed
    names = {"kind": kind, "line": last.line.text, "shown": last.text}
    numbers = {"divisor": divisor, "batches": len(terms)}
    rule = "metric-misscaled" if "ranks" in kind else "printed-loss-miscounted"
    return Evidence(rule, blamed, numbers, names, (summed, printed))


def _matching(
    shown: _Shown, series: list[_Term], events: list[Event], intervals: set[float]
) -> dict[str, float]:
    """The kinds of divisor that explain the number, each with its value."""
    terms = [each for each in series if shown.start < each.position <= shown.end]
    earlier = [each for each in series if each.position <= shown.start]
    if not terms or not (counts := _counts(terms, events, shown)):
        return {}
    counts.batches |= intervals
    counts.rows |= {batches * terms[0].call.rows for batches in intervals}
    units = (1,) if terms[0].is_mean else (1, 100)  # an accuracy may be in percent
    return {
        kind: divisor
        for kind, total, divisors in _divisions(terms, earlier, counts)
        for divisor in filter(None, divisors)
        if any(abs(unit * total / divisor - shown.value) <= shown.slack for unit in units)
    }


@dataclass
class _Counts:
    """What a script might divide by. The own ones count what was summed, here or in a whole run."""

    batches: set[float]
    rows: set[float]
    other_batches: set[float]
    other_rows: set[float]


def _counts(terms: list[_Term], events: list[Event], shown: _Shown) -> _Counts | None:
    """None for a line in the middle of a shortened pass, whose interval was shortened too."""
    window, call = events[shown.start : shown.end], terms[-1].call
    fed: dict[Stack, list[int]] = defaultdict(list)
    for each in window:
        if isinstance(each, Forward):
            fed[each.stack].append(each.rows)
    passes = [each for each in events if isinstance(each, LoaderPass)]
    counts = _Counts(
        {len(terms), len(fed[call.stack])},
        {sum(each.call.rows for each in terms), sum(fed[call.stack])},
        {*map(len, fed.values()), *(each.full_length or each.length or 0 for each in passes)},
        {*map(sum, fed.values()), *(n or 0 for e in passes for n in (e.rows, e.dataset_rows))},
    )
    fetched = [each.loader for each in events[: terms[-1].position] if isinstance(each, Batch)]
    if source := next((each for each in passes if [each.loader] == fetched[-1:]), None):
        taken = sum(isinstance(each, Batch) and each.loader == source.loader for each in window)
        if source.cut and taken != source.length:
            return None
        length, size = source.full_length or source.length or 0, terms[0].call.rows
        counts.batches |= {taken, length}
        # Less than a batch is what `drop_last` leaves out, or a distributed sampler adds.
        sizes = (rows / ranks for rows in counts.other_rows for ranks in (1, _world_size()))
        counts.rows |= {rows for rows in sizes if abs(rows - source.rows) < size}
        if abs(length * size - source.rows) >= size:  # the model's rows are not the loader's
            counts.rows |= counts.other_rows
    return counts


def _divisions(
    terms: list[_Term], earlier: list[_Term], counts: _Counts
) -> Iterator[tuple[str, float, Iterable[float]]]:
    """Each kind of division, with its total and the divisors that it may have."""
    last, world, own = terms[-1], _world_size(), counts.batches
    summed, weighted = _totals(terms)
    means: list[tuple[float, set[float]]]
    if last.is_mean:
        means = [(summed, own), (weighted, counts.rows), (last.value, {1})]
    else:
        means = [(summed, {rows * each for rows in counts.rows for each in (1, last.width)})]
    yield _RIGHT, summed, {1, len({each.call.step for each in terms})}
    if last.is_divided:
        yield _RIGHT, last.value, {1}
        yield "micro-batches", summed, own
        return
    for total, divisors in means:
        yield _RIGHT, total, divisors
        if world > 1:
            yield "ranks summed", total, {each / world for each in divisors}
            yield "ranks divided", total, {each * world for each in divisors}
    if last.is_mean:  # a sum over the rows or the batches, perhaps of all ranks
        yield _RIGHT, weighted, {1, 1 / world}
        yield _RIGHT, summed, {1 / world} if len(terms) > 1 else ()
    else:  # a sum, a mean of the batches' sums, or the last batch's
        yield _RIGHT, summed, {each / ranks for each in (1, *own) for ranks in (1, world)}
        yield _RIGHT, last.value, {1, last.call.rows}
    all_summed, all_weighted = _totals(earlier + terms)
    yield (
        "carried",
        all_weighted if last.is_mean else all_summed,
        counts.rows if len(terms) > 1 else (),
    )
    # Training, and a test on new rows each time, may report a mean over the whole run.
    calls = [{(each.call.params, each.call.inputs) for each in part} for part in (earlier, terms)]
    if not last.call.graph and calls[0] <= calls[1]:
        times = 1 + len(earlier) / len(terms)
        carried = (all_summed, all_weighted) if last.is_mean else (all_summed,)
        for total, (_, divisors) in zip(carried, means, strict=False):
            yield _NEVER_RESET, total, {each * times for each in divisors}
    yield "other rows", weighted if last.is_mean else summed, counts.other_rows
    if last.is_mean:
        yield "rows", summed, counts.other_rows
    if last.is_mean and len(terms) > 1:
        yield "carried", all_summed, own
        yield "other batches", summed, counts.other_batches
        yield "index", summed, {len(terms) - 1}
        yield "last alone", last.value, own


def _totals(terms: list[_Term]) -> tuple[float, float]:
    """Their sum, and their sum with each weighted by its batch's rows."""
    return sum(each.value for each in terms), sum(each.value * each.call.rows for each in terms)


def _world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
