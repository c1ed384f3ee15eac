"""Evaluating, saving and reading a sample leave the weights, buffers and data as they were."""

import itertools
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, _utils

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.precision import HALF
from buglab.probe.inspection.trials import Blocked
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.snapshots import saved_buffers, snapshot_weights
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Checkpoint, Forward, Update
from buglab.trace.experiments import EDITED, Evidence, Experiment, Obstacle, lines_of
from buglab.trace.model import Trace
from buglab.trace.sites import Stack

_SAMPLED_VALUES = 64  # of each trained tensor
_ROWS = 16
_MOST_OBJECTS = 500_000
_MOST_BYTES = 2**28  # of an array that is compared
_PLAIN = (bool, int, float, str, bytes, np.generic, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class EditWatcher(UpdateListener):
    """Notices, in the main run, weights that are changed between an update and the next pass.

    It samples them only after a save or a second forward pass, of which an evaluation makes one.
    """

    def __init__(self, context: Context) -> None:
        self._readings = context.readings
        self._left: dict[TrackedParameter, bytes] = {}  # a sample from after the latest update
        self._calls, self._is_edited = 0, False
        context.before_forward.append(self._called)
        context.before_save.append(self._called)
        context.before_backward.append(self._training_goes_on)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._readings.then(lambda: self._left.update((t, t.sample) for t in trained.members))

    def finish(self, trace: Trace) -> None:
        trace.evidence += [Evidence(EDITED, ())] * self._is_edited

    def _called(self, *_: object) -> None:
        self._calls += 1

    def _training_goes_on(self) -> None:
        if self._calls > 1 and not self._is_edited:
            self._readings.later(snapshot_weights(self._left), self._compare)
        self._calls = 0

    def _compare(self, samples: dict[TrackedParameter, bytes]) -> None:
        self._is_edited |= any(sample != self._left[each] for each, sample in samples.items())


@dataclass
class _Change:
    """The script changed its weights between an update and the next pass for training."""

    step: int
    before: Tensor  # a sample of them
    after: Tensor
    occasion: Forward | Checkpoint | None  # an evaluation or a save in between
    written_at: Stack


@experiment(Experiment.WEIGHTS, When.START, reads_tape=False)
def follow_weights(scene: Scene) -> Iterator[Evidence]:
    """Find weights that are changed around an evaluation or a save, and are not put back."""
    if not scene.plan.pauses_by:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    if not scene.plan.edits_weights:  # the main run has compared them at every evaluation and save
        return

    def run(until: int, marks_until: int = 0) -> dict[str, Any]:
        def change(measured: dict[str, Any]) -> None:
            _WeightFollower(scene, measured, marks_until)

        return scene.trials.run(change, until=until, on_all_ranks=True).unless_failed().measured

    control = run(scene.plan.pauses_by)
    if (change := control.get("change")) is None:
        if "has_paused" not in control:
            raise Blocked(Obstacle.EVALUATION_TOO_LATE)
        return
    if change.occasion is None:
        raise Blocked(Obstacle.WEIGHTS_EDITED)
    # Pruning and the like change the weights on purpose, and from the latest weights alone.
    kind = "other"
    if any(torch.allclose(change.before.to(half).double(), change.after, 0, 0) for half in HALF):
        kind = "rounded"
    elif marked := run(change.step + 1, marks_until=change.step).get("change"):
        is_average = (
            torch.equal(marked.before, change.before) and marked.after.ne(change.after).any()
        )
        kind = "averaged" if is_average else kind
    occasion = "save" if isinstance(change.occasion, Checkpoint) else "evaluation"
    stack, names = change.occasion.stack, {"kind": kind, "occasion": occasion}
    yield Evidence("evaluation-changes-weights", change.written_at or stack, {}, names, (stack,))


class _WeightFollower:
    """Keeps the first `_Change` in a trial.

    After each update before `marks_until`, it adds 1 to the sampled weights and takes that away
    before training goes on. Only a running average of the weights remembers such a mark.
    """

    def __init__(self, scene: Scene, measured: dict[str, Any], marks_until: int) -> None:
        self._scene, self._measured, self._marks_until = scene, measured, marks_until
        self._recorder = scene.context.recorder
        self._left: list[Tensor] = []  # by the last update, until training goes on
        self._trained: Sequence[TrackedParameter] = ()
        self._first_event, self._is_marked = 0, False
        scene.context.after_each_update.append(self._updated)
        scene.context.before_forward.append(self._called)
        scene.context.before_backward.append(self._training_goes_on)

    def _weights(self) -> list[Tensor]:
        weights = (tracked.follow() for tracked in self._trained)
        return [each for each in weights if each is not None and each.is_contiguous()]

    def _samples(self) -> list[Tensor]:
        return [each.data.view(-1)[:_SAMPLED_VALUES] for each in self._weights()]

    def _updated(self, step: int) -> None:
        if "change" in self._measured:
            return
        self._unmark()  # a second optimizer may step before training goes on
        context = self._scene.context
        self._trained = context.parameters.among(context.gradients.ever_reached).members
        self._left = [each.clone() for each in self._samples()]
        self._first_event, self._is_marked = len(self._recorder.events), step < self._marks_until
        for each in self._samples() if self._is_marked else ():
            each.add_(1)
        self._scene.tape.start()

    def _called(self, module: nn.Module, event: Forward) -> None:
        self._scene.tape.stop()  # it is only needed for what is written before the call
        if torch.is_grad_enabled() and not self._evaluates(event):
            self._training_goes_on()

    def _evaluates(self, call: Forward) -> bool:
        return (lines_of(call.stack), call.training) in self._scene.plan.evaluation_calls

    def _training_goes_on(self) -> None:
        self._unmark()
        left, self._left = self._left, []
        if not left:
            return
        occasions = (
            each
            for each in self._recorder.events[self._first_event :]
            if (isinstance(each, Forward) and self._evaluates(each))
            or (isinstance(each, Checkpoint) and each.action == "save")
        )
        if occasion := next(occasions, None):
            self._measured["has_paused"] = True
        now = self._samples()
        if len(now) == len(left) and (before := _joined(left)).ne(after := _joined(now)).any():
            writes = (self._scene.tape.value_of(each).source.made_by for each in self._weights())
            step = self._recorder.step
            stack = next((e.stack for e in writes if e and e.in_place and e.step == step), ())
            self._measured["change"] = _Change(step, before, after, occasion, stack)

    def _unmark(self) -> None:
        for sample, left in zip(self._samples(), self._left, strict=False):
            if self._is_marked and torch.equal(sample, left + 1):
                sample.copy_(left)


def _joined(samples: list[Tensor]) -> Tensor:
    return torch.cat([each.cpu().double().nan_to_num() for each in samples])


@experiment(Experiment.BUFFERS, When.EVALUATION, reads_tape=False)
def follow_buffers(scene: Scene) -> Iterator[Evidence]:
    """Find a buffer that eval mode changes, and that the next update changes further from there."""
    if not any(
        _own_buffers(each) for each in scene.structure.modules() if "_buffers" in vars(each)
    ):
        raise Blocked(Obstacle.DOES_NOT_APPLY)

    def change(measured: dict[str, Any]) -> None:
        before: dict[str, int] = {}
        left: dict[tuple[int, str], tuple[int, Evidence]] = {}  # by the evaluation

        def called(module: nn.Module, event: Forward) -> None:
            before.update({name: tensors.digest(b) for name, b in _own_buffers(module).items()})

        def returned(module: nn.Module, event: Forward) -> None:
            for name, buffer in _own_buffers(module).items():
                if before.get(name) in (None, now := tensors.digest(buffer)):
                    continue
                if not module.training:
                    writer = scene.tape.value_of(buffer).made_by
                    line, names = writer.stack if writer else event.stack, {"buffer": name}
                    found = Evidence("evaluation-changes-buffers", line, {}, names, (event.stack,))
                    left[id(module), name] = now, found
                elif (known := left.get((id(module), name))) and known[0] == before[name]:
                    measured.setdefault("found", known[1])

        scene.context.before_forward.append(called)
        scene.context.after_forward.append(returned)

    next_update = scene.context.recorder.step + 1
    yield from scene.trials.run(change, until=next_update).unless_failed().measured.values()


def _own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """torch's own layers heed their mode, or have a switch of their own, as its observers do."""
    return {
        name: buffer
        for name, owner, buffer in saved_buffers(module)
        if not type(owner).__module__.startswith("torch.")
    }


@experiment(Experiment.STORED_DATA, When.END, reads_tape=False)
def read_samples_again(scene: Scene) -> Iterator[Evidence]:
    loaders = [pair for pair in scene.loaders.items() if _can_be_read_again(pair[1])]
    if not loaders:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    for began_at, loader in loaders:
        yield from _alterations(scene, loader, began_at)


def _can_be_read_again(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _alterations(scene: Scene, loader: Any, began_at: Stack) -> Iterator[Evidence]:
    fetcher = _utils.fetch._MapDatasetFetcher(loader.dataset, True, loader.collate_fn, False)
    rows = list(next(iter(loader.batch_sampler)))[:_ROWS]
    generators: list[Any] = []

    def read(seed: int) -> list[object]:
        for each in (random, np.random, *generators):
            _reseed(each, seed)
        torch.manual_seed(seed)
        return [_contents(part) for part in _parts([fetcher.fetch(rows)])]

    def repeats() -> bool:
        """With the same draws, the same rows come back, whatever was drawn in between."""
        first = read(0)
        return all(read(seed) and read(0) == first for seed in (1, 2))

    if repeats():
        return
    owns = scene.context.recorder.stacks.owns
    functions = (type(loader.dataset).__getitem__, loader.collate_fn)
    shared = [
        f.__globals__ for f in functions if hasattr(f, "__code__") and owns(f.__code__.co_filename)
    ]
    stored = list(_parts([loader.dataset, loader.collate_fn, *(dict(each) for each in shared)]))
    generators += [each for each in stored if isinstance(each, _GENERATORS)]
    if repeats():
        return
    before = [_contents(each) for each in stored]
    read(3)
    altered = [each for each, was in zip(stored, before, strict=True) if _contents(each) != was]
    # An object's own numbers, such as a count of its calls, are no data.
    attributes = {id(getattr(each, "__dict__", None)) for each in stored}
    if altered := [each for each in altered if id(each) not in attributes]:
        line = _line_that_alters(scene, altered[:_ROWS], lambda: read(4))
        names = {"container": type(altered[-1]).__name__}
        yield Evidence("dataset-altered", line or began_at, names=names, related=(began_at,))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _parts(roots: list[Any]) -> Iterator[Any]:
    """Every object that these hold, nearest first, apart from plain values and code."""
    pending, seen = list(roots), set(map(id, roots))
    for each in itertools.islice(pending, _MOST_OBJECTS):
        yield each
        if isinstance(each, dict):
            held: Any = each.values()
        elif isinstance(each, list | tuple) or (
            isinstance(each, np.ndarray) and each.dtype.hasobject
        ):
            held = each
        else:
            held = [getattr(each, "__dict__", None)]
        for part in itertools.islice(held, _MOST_OBJECTS):
            if id(part) not in seen and not isinstance(part, (*_PLAIN, type, ModuleType)):
                seen.add(id(part))
                pending.append(part)


def _contents(value: Any) -> object:
    """What an array holds, or the plain values and the arrays that a container holds directly."""
    if isinstance(value, Tensor):
        return (
            tensors.digest(value)
            if tensors.is_readable(value) and value.nbytes <= _MOST_BYTES
            else None
        )
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes()) if value.nbytes <= _MOST_BYTES else None
    if isinstance(value, dict | list):
        held = value.values() if isinstance(value, dict) else value
        return hash(
            tuple(repr(each) if isinstance(each, _PLAIN) else _array(each) for each in held)
        )
    return None


def _array(value: Any) -> object:
    return _contents(value) if isinstance(value, Tensor | np.ndarray) else None


def _line_that_alters(scene: Scene, altered: list[Any], read: Callable[[], object]) -> Stack:
    stacks, before = scene.context.recorder.stacks, list(map(_contents, altered))
    ran: list[Stack] = [()]

    def trace(frame: FrameType, event: str, arg: Any) -> Any:
        if not stacks.owns(frame.f_code.co_filename) or list(map(_contents, altered)) != before:
            return None
        ran.append(stacks.of(frame.f_back if event == "return" else frame))
        return trace

    tracing = sys.gettrace()
    sys.settrace(trace)
    try:
        read()
    finally:
        sys.settrace(tracing)
    return ran[-1][-1:]
