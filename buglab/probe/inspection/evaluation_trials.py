"""Trials of an evaluation: regrouping its rows, changing some batches, and reading its numbers."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from buglab.analysis.printed_lines import Line, as_line, last_place
from buglab.probe import tensors
from buglab.probe.inspection.experiment import Scene
from buglab.probe.inspection.tape import Operation, Value
from buglab.trace.events import Forward, LoggedScalar, Printed
from buglab.trace.experiments import Lines, lines_of
from buglab.trace.sites import Stack

# A reported number: its line's call site and template, which such line it is, and its column.
Key = tuple[Lines, str, int, int]
Regroup = Callable[[list[list[int]]], list[list[int]]]


@dataclass(frozen=True)
class Disturbance:
    """Changes what the model returns for some batches, and the totals that are taken from that."""

    batches: Callable[[Lines, int], bool] = lambda *_: False  # by call site and call number
    rows: slice | None = field(default_factory=lambda: slice(None))  # None leaves the outputs
    totals: Callable[[Stack], bool] = lambda _: True  # by the line that sums or averages
    shift: int = 4
    seed: int | None = None  # with one, only a random half of the values in `rows` change


@dataclass
class Evaluated:
    """What one trial of an evaluation computed and reported."""

    numbers: dict[Key, str] = field(default_factory=dict)
    lines: dict[Key, Line] = field(default_factory=dict)
    calls: list[Forward] = field(default_factory=list)
    outputs: float = 0.0  # the sum of their squares, which does not depend on the grouping
    resolution: float = 0.0  # a smaller relative change may be rounding
    totals: dict[Stack, list[float]] = field(default_factory=dict)
    losses: set[Stack] = field(default_factory=set)  # among the totals
    # How often each line worked on a loss, or else on the outputs. The latest line comes last.
    loss_lines: dict[Stack, int] = field(default_factory=dict)
    later_lines: dict[Stack, int] = field(default_factory=dict)
    is_random: bool = False
    pairs_rows: bool = False  # it compares each row with the others of its batch

    def moved_in(self, other: "Evaluated", resolution: float = 0.0) -> set[Key]:
        """The numbers that differ. With a `resolution`, by more than that and their last digit."""
        moved = set()
        for key in self.numbers.keys() & other.numbers.keys():
            ours, theirs = self.numbers[key], other.numbers[key]
            slack = 1.5 * last_place(ours) + resolution * abs(float(ours)) if resolution else 0
            if abs(float(ours) - float(theirs)) > slack:
                moved.add(key)
        return moved


class EvaluationTrials:
    def __init__(self, scene: Scene, choose: Regroup | None = None) -> None:
        """With `choose`, each trial starts from the batches that it picks."""
        self._scene, self._choose, self._set_clocks = scene, choose, repeatable_clocks()
        # The sums and means that training differentiates: by their line, and by their operators.
        self._losses = {
            mark
            for each in scene.tape.operations
            if _is_reduction(each) and not each.outputs[0].shape and each.inputs[0].requires_grad
            for mark in _marks(each)
        }

    def run(
        self,
        disturbance: Disturbance | None = None,
        regroup: Regroup | None = None,
        *,
        on_all_ranks: bool = False,
    ) -> Evaluated:
        """With `on_all_ranks`, only the first loader is regrouped, and its pass is made whole."""

        def change(measured: dict[str, Any]) -> None:
            follower = _EvaluationFollower(self._scene, disturbance or Disturbance(), self._losses)
            measured["seen"] = follower.seen
            for each in filter(None, (self._choose, regroup)):
                _regroup_loaders(each, self._scene.loader if on_all_ranks else None)
            self._set_clocks()

        trial = self._scene.trials.run(change, on_all_ranks=on_all_ranks).unless_failed()
        seen: Evaluated = trial.measured["seen"]
        repeats: Counter[tuple[Lines, str]] = Counter()
        for line in (as_line(e) for e in trial.events if isinstance(e, Printed | LoggedScalar)):
            repeats[kind := (lines_of(line.stack), line.template)] += 1
            for column, text in enumerate(line.numbers):
                key = (*kind, repeats[kind], column)
                seen.numbers[key], seen.lines[key] = text.replace(",", ""), line
        return seen


class OutputFollower:
    """Follows what the script computes from its models' outputs, in the process of a trial."""

    def __init__(self, scene: Scene) -> None:
        self._tape = scene.tape
        self._running: nn.Module | None = None
        self._from_outputs: set[Operation | Value] = set()
        scene.context.before_forward.append(self._called)
        nn.modules.module.register_module_forward_hook(self._returned)
        scene.tape.listeners.append(self._operated)

    def on_call(self, event: Forward) -> None:
        raise NotImplementedError

    def on_output(self, output: Tensor) -> Tensor:
        """Return what the script gets in place of this floating-point output of a model."""
        raise NotImplementedError

    def on_result(self, operation: Operation, result: Any) -> Any:
        """Return what the script gets in place of the first result of a later operator."""
        raise NotImplementedError

    def _called(self, module: nn.Module, event: Forward) -> None:
        self._running = module
        self._tape.stop()  # what happens inside the model is of no interest here
        self.on_call(event)

    def _returned(self, module: nn.Module, args: Any, result: Any) -> Any:
        if module is not self._running:
            return None
        self._running = None
        self._tape.start()
        return tree_map_only(Tensor, self._output, result)

    def _output(self, output: Tensor) -> Tensor:
        if tensors.is_readable(output) and output.is_floating_point() and output.numel():
            output = self.on_output(output)
            self._from_outputs.add(self._tape.value_of(output))
        return output

    def _operated(self, operation: Operation, args: tuple[Any, ...], result: Any) -> Any:
        sources = (*operation.inputs, *operation.parents)
        if operation.in_backward or self._from_outputs.isdisjoint(sources):
            return None
        self._from_outputs.add(operation)
        if type(result) is tuple:
            return (self.on_result(operation, result[0]), *result[1:])
        return self.on_result(operation, result)


class _EvaluationFollower(OutputFollower):
    """Applies a `Disturbance`, and fills in what the evaluation computed."""

    def __init__(self, scene: Scene, disturbance: Disturbance, losses: set[object]) -> None:
        super().__init__(scene)
        self._disturbance, self._losses = disturbance, losses
        self.seen = Evaluated()
        self._calls: Counter[Lines] = Counter()
        self._is_chosen = False  # the current batch
        self._from_losses: set[Operation] = set()

    def on_call(self, event: Forward) -> None:
        number = self._calls[site := lines_of(event.stack)]
        self._calls[site] += 1
        self._is_chosen = self._disturbance.batches(site, number)
        self.seen.calls.append(event)

    def on_output(self, output: Tensor) -> Tensor:
        seen, rows = self.seen, self._disturbance.rows
        seen.resolution = max(seen.resolution, torch.finfo(output.dtype).eps ** 0.5)
        if not output.ndim:  # the model computes its own loss
            return self._total(output, seen.calls[-1].stack, is_loss=True)
        seen.outputs += sum(float(row.float().square().sum()) for row in tensors.plain(output))
        if self._is_chosen and rows is not None:
            are_probabilities = bool(output.min() >= 0 and output.max() <= 1)
            output, flipped = output.clone(), int(are_probabilities) - output[rows]
            if (seed := self._disturbance.seed) is not None:
                draws = np.random.default_rng((seed, len(seen.calls))).random(flipped.shape)
                flipped = flipped.where(flipped.new_tensor(draws < 0.5).bool(), output[rows])
            output[rows] = flipped
        return output

    def on_result(self, operation: Operation, result: Any) -> Any:
        seen, parents = self.seen, operation.parents
        seen.is_random |= any(each.is_random for each in (operation, *parents))
        if operation.name in ("mm", "matmul", "_cdist_forward", "cdist") and result.shape:
            seen.pairs_rows |= not any(size % (seen.calls[-1].rows or 1) for size in result.shape)
        is_summed = is_total(operation, result)
        is_loss = is_summed and (
            _is_torch_loss(operation) or bool(self._losses & _marks(operation))
        )
        lines = seen.later_lines
        if is_loss or not self._from_losses.isdisjoint(parents):
            self._from_losses.add(operation)
            lines = seen.loss_lines
        lines[operation.stack] = lines.pop(operation.stack, 0) + 1
        return self._total(result, operation.stack, is_loss=is_loss) if is_summed else result

    def _total(self, total: Tensor, stack: Stack, *, is_loss: bool) -> Tensor:
        self.seen.totals.setdefault(stack, []).append(float(tensors.plain(total)))
        self.seen.losses |= {stack} if is_loss else set()
        is_chosen = self._is_chosen and self._disturbance.totals(stack)
        return total + self._disturbance.shift if is_chosen else total


def repeatable_clocks() -> Callable[[], None]:
    """Return a change that makes the clocks tick alike, so that no duration passes for a result."""
    now = {"time": time.time(), "perf_counter": time.perf_counter()}

    def set_clocks() -> None:
        for name, start in now.items():
            setattr(time, name, itertools.count(start, 0.001).__next__)

    return set_clocks


def _is_torch_loss(operation: Operation) -> bool:
    return any(word in operation.name for word in ("loss", "cross_entropy", "kl_div"))


def _is_reduction(operation: Operation) -> bool:
    is_summing = operation.name in ("sum", "mean", "nansum", "nanmean", "count_nonzero")
    is_forward = not operation.in_backward
    return (
        is_forward and (is_summing or _is_torch_loss(operation)) and bool(operation.inputs[0].shape)
    )


def is_total(operation: Operation, result: Any) -> bool:
    """Whether it sums or averages a tensor into one number."""
    return _is_reduction(operation) and not tensors.tensors_in(result)[0].ndim


def _marks(total: Operation) -> set[object]:
    return {lines_of(total.stack[-1:]), (total.name, *(each.name for each in total.parents))}


def has_plain_batches(loader: DataLoader[Any]) -> bool:
    """A sampler of the script's own may give its batches a meaning, such as an episode."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    return type(loader.batch_sampler) is BatchSampler and not is_stream


def _regroup_loaders(regroup: Regroup, uncut: DataLoader[Any] | None) -> None:
    kind: Any = DataLoader
    sampler_of, length_of = kind._index_sampler.fget, kind.__len__

    def is_chosen(loader: DataLoader[Any]) -> bool:
        return has_plain_batches(loader) if uncut is None else loader is uncut

    def batches(loader: Any) -> Iterator[list[int]]:
        yield from regroup(list(sampler_of(loader) if uncut is None else loader.batch_sampler))

    def length(loader: DataLoader[Any]) -> int:
        with torch.random.fork_rng(devices=()):  # the sampler may shuffle
            return len(list(batches(loader))) if is_chosen(loader) else int(length_of(loader))

    kind.__len__ = length
    kind._index_sampler = property(lambda each: (batches if is_chosen(each) else sampler_of)(each))
