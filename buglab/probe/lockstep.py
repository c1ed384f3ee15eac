"""Handing one run's gradients and weights to another, a few tensors at a time, through a pipe.

The leader only writes and the follower only reads, so neither can wait for the other in a circle.
When either ends, the pipe closes and the other runs on alone. Each rank of a follower has a pipe of
its own, and takes its shard out of a whole tensor.
"""

import contextlib
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from io import BufferedIOBase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from buglab.probe import accelerators, tensors
from buglab.probe.context import Context
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.readings import Number
from buglab.probe.snapshots import movement
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Update
from buglab.trace.model import Trace
from buglab.trace.ranks import unwrapped
from buglab.trace.watch import Handover, Lockstep

# Opened on first use, since only a process that trains takes part in lockstep.
Pipes = Callable[[], list[BufferedIOBase]]


class _Label(NamedTuple):
    """What precedes a tensor's bytes in the pipe."""

    step: int
    is_gradient: bool
    key: str
    first_digest: int | None
    gradient_norm: float
    shape: tuple[int, ...]
    dtype: torch.dtype
    ahead: bool  # a gradient that the optimizer has yet to use
    moved: float  # since the last update; for a gradient, how far the script moved its weights
    is_partial: bool  # a DTensor's gradient that has yet to be summed over the ranks
    is_last: bool  # of those that are sent at once


class _Pair(NamedTuple):
    label: _Label
    tracked: TrackedParameter
    own: Tensor
    theirs: Tensor


def _key(tracked: TrackedParameter) -> str:
    return f"{tracked.path}#{tracked.number + 1}"


def _gradients(group: ParameterSet) -> dict[TrackedParameter, Tensor]:
    parameters = ((t, t.ref()) for t in group.members if t.first_digest is not None)
    held = {t: tensors.local(p.grad) for t, p in parameters if p is not None and p.is_leaf}
    return {t: g.data for t, g in held.items() if tensors.is_readable(g)}


def _is_partial(tracked: TrackedParameter) -> bool:
    gradient: Any = tracked.gradient
    placements = enumerate(gradient.placements if tensors.is_distributed(gradient) else ())
    return any(how.is_partial() and gradient.device_mesh.size(dim) > 1 for dim, how in placements)


def _own_shard(tracked: TrackedParameter, own: Tensor, theirs: Tensor) -> Tensor:
    is_cut = tracked.shard is not None and theirs.shape == tracked.shard.whole
    return theirs[tracked.shard.slices] if tracked.shard and is_cut else theirs.view(own.shape)


def _weights(group: ParameterSet) -> dict[TrackedParameter, Tensor]:
    return {t: alias.data for t in group.members if (alias := t.follow()) is not None}


def _norm(tensor: Tensor) -> float:
    return math.sqrt(tensors.squared_norms([tensor])[0])


def _compared(own: Tensor, theirs: Tensor, squares: list[float]) -> tuple[float, float]:
    """The distance and the larger norm. Values that overflow on both sides are left out."""
    if all(map(math.isfinite, squares)):
        return math.sqrt(squares[0]), math.sqrt(max(squares[1:]))
    own, theirs = accelerators.to_host([own.to_dense(), theirs])  # not every device has float64
    if not torch.equal(finite := own.isfinite(), theirs.isfinite()):
        return math.inf, 1.0
    own, theirs = (side[finite].double() for side in (own, theirs))
    return _norm(own - theirs), max(_norm(own), _norm(theirs))


def _measured(pairs: Iterable[_Pair], scale: float = 1.0) -> Iterator[tuple[_Pair, list[float]]]:
    """Bring the leader's tensors to the device, times `scale`, with few transfers.

    With each pair come the squared norms of the difference, of its own tensor and of theirs.
    """
    for batch in accelerators.batches(pairs, lambda pair: pair.own):
        arrived = accelerators.moved([p.theirs for p in batch], [p.own.device for p in batch])
        arrived = arrived if scale == 1 else [theirs * scale for theirs in arrived]
        sides = zip((pair.own.to_dense() for pair in batch), arrived, strict=True)
        squares = tensors.squared_norms([t for a, b in sides for t in (a - b, a, b)])
        for index, (pair, theirs) in enumerate(zip(batch, arrived, strict=True)):
            yield pair._replace(theirs=theirs), squares[3 * index : 3 * index + 3]


class Leader(UpdateListener):
    def __init__(self, pipes: Pipes, role: Lockstep) -> None:
        self._pipes, self._role = pipes, role

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        if not self._role.gradients:
            return
        gradients = _gradients(group)
        moved = movement(gradients) if ahead else {}
        self._send(step, True, gradients, ahead, moved, scale.value)

    def weights_updated(self, event: Update, trained: ParameterSet) -> None:
        weights = _weights(trained)
        self._send(event.step, False, weights, False, movement(weights))

    def _send(
        self,
        step: int,
        is_gradient: bool,
        owned: dict[TrackedParameter, Tensor],
        ahead: bool,
        moved: dict[TrackedParameter, float],
        scale: float = 1.0,
    ) -> None:
        last = next(reversed(owned), None)
        unscaled = (
            (tracked, values.to_dense() if scale == 1 else values.to_dense() / scale)
            for tracked, values in owned.items()
        )
        for batch in accelerators.batches(unscaled, lambda pair: pair[1]):
            on_host = accelerators.to_host([values for _, values in batch])
            for (tracked, _), values in zip(batch, on_host, strict=True):
                label = _Label(
                    step=step,
                    is_gradient=is_gradient,
                    key=_key(tracked),
                    first_digest=tracked.first_digest,
                    gradient_norm=math.sqrt(tracked.squared_norm),
                    shape=tuple(values.shape),
                    dtype=values.dtype,
                    ahead=ahead,
                    moved=moved.get(tracked, 0.0),
                    is_partial=_is_partial(tracked),
                    is_last=tracked is last,
                )
                for pipe in self._pipes():
                    with contextlib.suppress(BrokenPipeError):
                        pipe.write(pickle.dumps(label))
                        pipe.write(_bytes_of(values.contiguous()))
                        pipe.flush()


class Follower(UpdateListener):
    def __init__(self, pipes: Pipes, role: Lockstep, context: Context) -> None:
        self._pipes, self._role, self._context = pipes, role, context
        self._matches: dict[str, TrackedParameter] = {}
        self._keys: dict[TrackedParameter, str] = {}
        self._next: _Label | None = None  # read from the pipe, while its tensor is not
        self._is_sending = False  # the leader has more to send before it can go on
        # Sent before they were needed, as when the two sides split their optimizers differently.
        self._early: list[tuple[_Label, Tensor]] = []
        self._handovers = context.trace.handovers

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        if not self._role.gradients:
            return
        handover, wanted, factor = self._handover(step), _gradients(group), scale.value
        moved = movement(wanted) if ahead else {}
        handover.shared = ahead and self._role.share_gradients
        for pair, squares in _measured(self._receive(step, True, wanted), factor):
            label, tracked, own, theirs = pair
            if label.is_partial != _is_partial(tracked):  # then only the updates can be compared
                handover.shared = False
                continue
            distance, norm = _compared(own, theirs, squares)
            handover.gradients[label.key] = distance / factor, norm / factor
            apart = abs(math.sqrt(squares[1]) - math.sqrt(squares[2])) / factor
            handover.norm_gaps[label.key] = apart if math.isfinite(apart) else 0.0
            if label.moved or moved.get(tracked):
                handover.edited.append(label.key)
            handover.shared &= label.ahead and not own.is_sparse
            # Given the same gradient, Adam cannot amplify rounding, so the updates stay comparable.
            if ahead and self._role.share_gradients and not own.is_sparse:
                own.copy_(theirs)
        for tracked, own in wanted.items():
            if norm := _norm(own) / factor:
                handover.gradients[self._name(tracked, handover)] = norm, norm
        self._context.gradients.measure(group.members)

    def weights_updated(self, event: Update, trained: ParameterSet) -> None:
        handover, wanted = self._handover(event.step), _weights(trained)
        for (label, _, own, theirs), squares in _measured(self._receive(event.step, False, wanted)):
            handover.weights[label.key] = *_compared(own, theirs, squares), label.moved
            own.copy_(theirs)
        for tracked, moved in movement(wanted).items():
            if moved:
                weights = moved, _norm(wanted[tracked]), moved
                handover.weights[self._name(tracked, handover)] = weights

    def finish(self, trace: Trace) -> None:
        self._close_step()

    def _name(self, tracked: TrackedParameter, handover: Handover) -> str:
        if tracked not in self._keys:
            handover.unmatched.append(_key(tracked))
        return self._keys.get(tracked, _key(tracked))

    def _handover(self, step: int) -> Handover:
        if not self._handovers or self._handovers[-1].step != step:
            self._close_step()
            self._handovers.append(Handover(step))
        return self._handovers[-1]

    def _close_step(self) -> None:
        """Count what the leader trained in the last step and this side did not."""
        if not self._handovers:
            return
        handover = self._handovers[-1]
        for label, theirs in self._arrivals(handover.step):
            norm = _norm(theirs)
            if label.key not in self._matches and (norm if label.is_gradient else label.moved):
                handover.unmatched.append(label.key)
            if label.is_gradient:
                handover.gradients[label.key] = norm, norm
            else:
                handover.weights[label.key] = label.moved, norm, label.moved

    def _receive(
        self, step: int, is_gradient: bool, wanted: dict[TrackedParameter, Tensor]
    ) -> Iterator[_Pair]:
        """Yield own and the leader's tensors in pairs. Those it did not send stay in `wanted`."""
        arrivals, unwanted = self._arrivals(step), []
        # Read all that was sent: a blocked leader would hold up the other ranks, and so this one.
        while (wanted or self._is_sending) and (arrival := next(arrivals, None)):
            label, theirs = arrival
            tracked = self._matches.get(label.key) or self._match(label)
            if label.is_gradient == is_gradient and tracked is not None and tracked in wanted:
                own = wanted.pop(tracked)
                yield _Pair(label, tracked, own, _own_shard(tracked, own, theirs))
            elif tracked is None or tracked.bit:  # an empty shard has no use for it
                unwanted.append(arrival)
        self._early += unwanted

    def _arrivals(self, step: int) -> Iterator[tuple[_Label, Tensor]]:
        while self._early:
            yield self._early.pop(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the leader has ended
            while pipe := next(iter(self._pipes()), None):
                label = self._next = self._next or pickle.load(pipe)
                if label.step > step:
                    return
                self._next, self._is_sending = None, not label.is_last
                values = torch.empty(label.shape, dtype=label.dtype, device="cpu")
                # Not through DLPack, whose views are read-only in older releases of NumPy.
                space = values.view(-1).view(torch.uint8).numpy().data
                if pipe.readinto(space) < values.nbytes:
                    return
                yield label, values

    def _match(self, label: _Label) -> TrackedParameter | None:
        """Find a parameter's counterpart by its initial values, since it may have been renamed."""
        path = unwrapped(label.key.rpartition("#")[0])

        def is_shard(tracked: TrackedParameter) -> bool:
            """Shards are matched by name, and then in order: their digests and norms differ."""
            shard = tracked.shard
            return shard is not None and not shard.is_whole and shard.whole == label.shape

        def fits(tracked: TrackedParameter) -> bool:
            if tracked in self._keys:
                return False
            if is_shard(tracked):
                return tracked.first_digest is not None or not tracked.bit
            if tracked.alias is None or tracked.first_digest is None:
                return False
            has_same_name = unwrapped(tracked.path) == path and tracked.alias.shape == label.shape
            return has_same_name or tracked.first_digest == label.first_digest

        def mismatch(tracked: TrackedParameter) -> tuple[bool, bool, float]:
            is_renamed = unwrapped(tracked.path) != path
            if is_shard(tracked):
                return False, is_renamed, 0.0
            # Norm layers all start alike. Once renamed, their gradients tell them apart.
            norms = math.sqrt(tracked.squared_norm), label.gradient_norm
            gap = abs(norms[0] - norms[1]) / (max(norms) or 1.0)
            other_start = tracked.first_digest != label.first_digest
            return other_start, is_renamed, gap

        candidates = filter(fits, list(self._context.parameters.live.values()))
        best = min(candidates, key=mismatch, default=None)
        if best is not None:
            self._matches[label.key], self._keys[best] = best, label.key
        return best


def _bytes_of(tensor: Tensor) -> memoryview:
    view = tensors.view_of(tensor.reshape(-1).view(torch.uint8))
    return memoryview(bytearray()) if view is None else view.data
