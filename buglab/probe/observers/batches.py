"""What batches hold: their rows and targets, edits to them, and how often predictions match."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.inspection.tape import Measure, Operation
from buglab.probe.recorder import MUTED, Observation, WeakMap
from buglab.probe.tensors import Array
from buglab.trace.events import (
    DataEdited,
    Forward,
    InputRows,
    Loss,
    TargetRows,
    TargetSample,
)
from buglab.trace.model import Agreement

_MOST_ROWS, _MOST_CALLS = 2**17, 2**11  # from each call site
_MOST_ROW_VALUES = 2**10  # of a row; a wider one is sampled
_DETAILED_CALLS = 3  # calls from each call site whose values are read on the host
_MOST_SAMPLED_VALUES, _MOST_SAMPLES = 512, 1024
_STRETCH = 32  # every update of the first so many is sampled, every second of the next, and so on
_OVER_CLASSES = ("cross_entropy", "nll_loss")
_ARITHMETIC = ("add", "sub", "mul", "div", "addcmul", "lerp", "pow", "neg")
_MOST_SLICES = 16
_METHODS = {"__eq__": True, "eq": True, "__ne__": False, "ne": False}


class RowObserver:
    """Digests each row that a model is given, and the targets that go with it."""

    def __init__(self, context: Context) -> None:
        self._recorder, self._readings = context.recorder, context.readings
        self._calls, self._rows = Counter[int](), Counter[int]()
        self._slices = WeakMap[tuple[int, tuple[int, ...], int]]()  # by the tensor that is sliced
        self._latest: InputRows | None = None
        self._flat_inputs: Array | None = None  # the latest batch, during those first calls
        context.on_batch.append(self._given)
        context.on_targets.append(self._scored)

    def _given(self, forward: Forward, inputs: Sequence[Tensor]) -> None:
        self._latest = self._flat_inputs = None
        site = id(forward.stack)
        if not (inputs and _has_rows(inputs[0])) or forward.inputs_have_graph:
            return
        if self._calls[site] >= _MOST_CALLS or self._rows[site] >= _MOST_ROWS:
            return
        first = inputs[0]
        self._calls[site] += 1
        self._rows[site] += len(first)
        event = self._latest = InputRows(forward.step, forward.stack, len(first))
        event.shape, event.rows_after = tuple(first.shape[1:]), _rows_after(first)
        if first._base is not None:
            now = site, tensors.versions(first), int(first.storage_offset())
            before, self._slices[first._base] = self._slices.get(first._base) or now, now
            event.is_next_slice = before[:2] == now[:2] and before != now
        self._recorder.events.append(event)
        parts = [_sampled(each) for each in inputs if _has_rows(each) and len(each) == len(first)]
        self._fill(event, "digests", _digests(parts), np.ndarray.tobytes)
        if len(parts) > 1:
            event.tensors = len(parts)
            self._fill(event, "first_digests", _digests(parts[:1]), np.ndarray.tobytes)
        if first.is_floating_point():
            values = parts[0].float()
            moments = torch.stack([values.mean(), values.std(correction=0), *values.aminmax()])
            self._fill(event, "moments", moments, lambda read: tuple(read.tolist()))
            if self._calls[site] <= _DETAILED_CALLS:
                host = tensors.array_of(values)
                event.continuous = 2 * len(np.unique(host)) > host.size
                if first[0].numel() <= _MOST_ROW_VALUES:
                    self._flat_inputs = host

    def _scored(self, loss: Loss, given: Tensor, target: Tensor, options: dict[str, Any]) -> None:
        """Note the targets of the first loss that follows a batch, if it has one for each row."""
        inputs, host = self._latest, self._flat_inputs
        self._latest = self._flat_inputs = None
        if inputs is None or not (loss.graph and _has_rows(target)) or target.requires_grad:
            return
        if options.get("reduction") == "none":  # such as actions, which rewards then weigh
            return
        given, target = tensors.plain(given), tensors.plain(target)
        if target.numel() % inputs.rows or (fit := _fit(loss.function, given, target)) is None:
            return
        event = TargetRows(loss.step, loss.stack)
        self._recorder.events.append(event)
        self._fill(event, "fit", fit, lambda read: float(read[0]))
        digests = _digests([_sampled(target.reshape(inputs.rows, -1))])  # tokens come flattened
        self._fill(event, "digests", digests, np.ndarray.tobytes)
        if host is not None and target.numel() == len(host):
            event.inspected = True
            event.column = _column_with(tensors.values_of(target), host, inputs.shape)

    def _fill(
        self, event: object, field: str, tensor: Tensor, read: Callable[[Array], Any]
    ) -> None:
        self._readings.fill(event, field, tensors.pending_values(tensor).map(read))


def _has_rows(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_complex())
    return is_plain and tensor.ndim > 0 and tensor.numel() > 0


def _sampled(tensor: Tensor) -> Tensor:
    flat = tensors.plain(tensor).reshape(len(tensor), -1)
    # An odd stride does not keep to one column of an image.
    return flat[:, :: -(-flat.shape[1] // _MOST_ROW_VALUES) | 1]


def _digests(parts: Sequence[Tensor]) -> Tensor:
    """Sum the bits of each row under random weights. Integers wrap, so the sum is exact."""
    sums = []
    for number, part in enumerate(parts):
        bits = part.float().contiguous().view(torch.int32) if part.is_floating_point() else part
        sums.append((bits.long() * _weights(number, part.device)[: part.shape[1]]).sum(1))
    return functools.reduce(torch.add, sums)


@functools.cache
def _weights(number: int, device: torch.device) -> Tensor:
    drawn = np.random.Generator(np.random.PCG64(number)).integers(2**63, size=_MOST_ROW_VALUES)
    return torch.from_numpy(drawn | 1).to(device)


def _rows_after(batch: Tensor) -> int | None:
    whole: Any = batch._base
    if whole is None or not whole.ndim or not 0 < whole.stride(0) == batch.stride(0):
        return None
    if batch.numel() > len(batch) * batch.stride(0):  # sliding windows, whose rows overlap
        return None
    start = (batch.storage_offset() - whole.storage_offset()) // whole.stride(0)
    return int(len(whole) - start - len(batch))


def _fit(function: str, given: Tensor, target: Tensor) -> Tensor | None:
    """Measure how much better the predictions suit their own targets than their neighbours'."""
    if target.is_floating_point() and given.shape == target.shape:
        own = _sampled(target).float()
        return (_sampled(given).float() * (own - own.roll(1, 0))).mean()
    is_classes = function in _OVER_CLASSES and target.dtype is torch.int64
    if not is_classes or given.ndim != target.ndim + 1:
        return None
    own = target.clamp(0, given.shape[1] - 1).unsqueeze(1)
    return (given.gather(1, own).float() - given.gather(1, own.roll(1, 0)).float()).mean()


@np.errstate(all="ignore")
def _column_with(target: Array, inputs: Array, shape: tuple[int, ...]) -> int | None:
    """Find the column of a table, or of a window's last step, that holds the targets."""
    kinds = len(np.unique(target))
    if kinds < 2 or inputs.shape[1] < 2 or len(shape) > 2:
        return None
    target = target.astype(np.float32)
    holds = (inputs == target[:, None]).all(0)
    if 4 * kinds <= len(target):  # classes are still there when the table has been standardised
        slopes = (inputs[target.argmax()] - inputs[target.argmin()]) / np.ptp(target)
        line = inputs[target.argmin()] + slopes * (target - target.min())[:, None]
        holds |= (slopes > 0) & (np.abs(inputs - line).max(0) <= 1e-4 * slopes)
    holds[: inputs.shape[1] - shape[-1]] = False  # recalling an earlier step may be the task
    return int(holds.argmax()) if holds.any() else None


class TargetSampler:
    """Samples the training targets, spread over the whole run."""

    def __init__(self, context: Context) -> None:
        self._context, self._room = context, _MOST_SAMPLES
        context.on_targets.append(self._scored)

    def _scored(self, loss: Loss, given: Tensor, target: Tensor, options: dict[str, Any]) -> None:
        if loss.step % (loss.step // _STRETCH + 1) or not (self._room and loss.graph):
            return
        is_weighted = any(options.get(key) is not None for key in ("weight", "pos_weight"))
        if target.requires_grad or target.is_complex() or not target.numel() or target.is_sparse:
            return
        columns = target.shape[1] if target.ndim > 1 and target.is_floating_point() else 1
        if loss.function in _OVER_CLASSES and target.is_floating_point():
            if target.ndim != 2 or columns > _MOST_SAMPLED_VALUES:
                return
        elif target.ndim > 2 or columns > _MOST_SAMPLED_VALUES // 8:
            columns = 1
        self._room -= 1
        event = TargetSample(loss.step, loss.stack, columns=columns)
        event.shape = tuple(target.shape)
        event.is_plain = not is_weighted and options.get("reduction") != "none"
        event.settings = {
            key: float(options[key])
            for key in ("ignore_index", "label_smoothing", "beta", "delta")
            if key in options
        }
        if loss.function in _OVER_CLASSES:
            event.classes = given.shape[:2][-1]
        self._context.recorder.events.append(event)
        rows = tensors.plain(target).reshape(-1, columns)
        sample = rows[:: -(-rows.numel() // _MOST_SAMPLED_VALUES) | 1].float().clone()
        pending = tensors.pending_values(sample).map(np.ndarray.tobytes)
        self._context.readings.fill(event, "values", pending)


@Measure
def _is_edit(context: Context, operation: Operation, args: Any, result: Any) -> bool | None:
    """Whether it changes a tensor's values in place, as opposed to refilling a buffer."""
    if not operation.in_place or operation.is_internal or result is not args[0]:
        return None
    is_masked = any(each.dtype is torch.bool for each in operation.inputs[1:])
    return operation.name in _ARITHMETIC or is_masked or None


class BatchEditObserver:
    """Finds in-place changes to a batch that is a slice of the data, and so outlast the step.

    The main run sees that the slice comes back changed. The tape shows which line changed it.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._recorder = context, context.recorder
        # By a slice's address: its first step, the version that it shares with the data, a digest.
        self._first_uses: dict[tuple[int, int], tuple[int, int, int]] = {}
        context.on_batch.append(self._given)

    def _given(self, forward: Forward, inputs: Sequence[Tensor]) -> None:
        if not (inputs and (self._first_uses or forward.step < WATCHED_STEPS)):
            return
        batch, step = inputs[0], forward.step
        if not tensors.is_data(batch) or not any(tensors.versions(batch)):
            return
        key = batch.data_ptr(), batch.untyped_storage().nbytes()
        if key[1] < 2 * batch.nbytes:
            return
        if (tape := self._context.tape) is not None:
            writes = [each for each in tape.writes_to(batch) if each.step == step > 0]
            writes = [each for each in writes if math.prod(each.outputs[0].shape) <= batch.numel()]
            for edit in _is_edit.among(writes[:1]):
                self._recorder.events.append(DataEdited(step, edit.stack, forward.stack))
        elif (first := self._first_uses.get(key)) is None:
            if step < WATCHED_STEPS and len(self._first_uses) < _MOST_SLICES:
                self._first_uses[key] = step, batch._version, tensors.digest(batch)
        # A fresh copy at the same address starts its versions again.
        elif step > first[0] + 1 and batch._version > first[1]:
            del self._first_uses[key]
            if tensors.digest(batch) != first[2]:
                self._recorder.events.append(DataEdited(step, (), forward.stack))
                self._first_uses.clear()


class AgreementObserver:
    """Counts the matches in the first comparison after a pass for evaluation, as for an accuracy.

    It cannot use the tape, because the best checkpoint is judged by every evaluation of the run.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pass: tuple[int, int] | None = None  # its position and rows, until one comparison
        self._is_patched = False
        context.after_each_update.append(self._updated)
        context.after_forward.append(self._called)

    def _updated(self, step: int) -> None:
        self._pass = None

    def _called(self, module: nn.Module, event: Forward) -> None:
        recorder = self._context.recorder
        is_scoring = event.step and not (module.training and torch.is_grad_enabled())
        self._pass = (recorder.position_of(event), event.rows) if is_scoring else None
        if is_scoring and not self._is_patched:
            self._is_patched = True
            for name, is_equal in _METHODS.items():
                recorder.patch(Tensor, name, functools.partial(self._compared, is_equal))

    def _compared(self, is_equal: bool, one: Tensor, /, other: Any = None) -> Observation | None:
        if self._pass is None or type(one) is not Tensor or type(other) is not Tensor:
            return None
        position, rows = self._pass
        # With another shape it picks out a class or the padding, or is a broadcast.
        if one.shape != other.shape or one.numel() < max(rows, 2) or not tensors.is_readable(one):
            return None
        self._pass = None
        return self._count(is_equal, position)

    def _count(self, is_equal: bool, position: int) -> Observation:
        result = yield MUTED
        self._context.trace.agreements.append(found := Agreement(position, result.numel()))
        matches = (result if is_equal else ~result).sum()
        self._context.readings.fill(
            found, "equal", tensors.pending_values(matches).map(np.ndarray.item)
        )
