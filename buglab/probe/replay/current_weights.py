"""A forward pass must use the current weights, and not something made from earlier ones."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from buglab.probe.inspection.attempts import Blocked
from buglab.probe.recorder import Stacks
from buglab.probe.replay.call import Call, Casts, Change
from buglab.probe.replay.leaks import Leak, Origin, Tape
from buglab.trace.experiments import Mixing, Obstacle

# A place where a layer can keep a tensor: the layer's path, its dictionary's name or "", and a key.
Slot = tuple[str, str, Any]


def stale_casts(call: Call) -> float:
    """How far the output moves when autocast casts the weights afresh. Call it inside the block."""
    fresh = call.replay(Change(casts=Casts.FRESH))
    gap = float(fresh.gaps(call.replay(Change(casts=Casts.CACHED))).max())
    if gap and fresh.gaps(call.replay(Change(casts=Casts.FRESH))).any():
        raise Blocked(Obstacle.NOT_REPEATABLE)
    return gap


def slots(model: nn.Module) -> Iterator[tuple[Slot, Any]]:
    """List the model's tensors, apart from its parameters, and its empty places."""
    for path, layer in model.named_modules():
        holders = {name: each for name, each in vars(layer).items() if type(each) is dict}
        for name, holder in {"": vars(layer), **holders}.items():
            for key, value in holder.items():
                if value is None or type(value) is Tensor:
                    yield (path, name, key), value


@dataclass(frozen=True, eq=False)
class Kept:
    """A tensor that a forward pass left in a place that was empty."""

    slot: Slot
    was_none: bool  # and not absent
    mode: tuple[bool, bool]  # whether the model was training, and whether gradients were on
    tensor: weakref.ref[Tensor]
    version: int
    step: int

    def holder(self, model: nn.Module) -> dict[Any, Any]:
        path, name, _ = self.slot
        attributes = vars(model.get_submodule(path))
        return attributes[name] if name else attributes

    def is_untouched(self, model: nn.Module) -> bool:
        tensor = self.tensor()
        is_held = tensor is not None and self.holder(model).get(self.slot[2]) is tensor
        return is_held and tensor is not None and version_of(tensor) == self.version


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def stale_tensor(call: Call, kept: list[Kept], now: int, stacks: Stacks) -> Leak | None:
    """Empty the places, and see whether the model fills one from its weights alone, differently."""
    holders = [each.holder(call.model) for each in kept]
    remade: dict[int, Tensor] = {}

    def empty() -> None:
        for each, holder in zip(kept, holders, strict=True):
            holder[each.slot[2]] = None
            if not each.was_none:
                del holder[each.slot[2]]

    def look(*_: object) -> None:
        for number, (each, holder) in enumerate(zip(kept, holders, strict=True)):
            if (tensor := holder.get(each.slot[2])) is not None:
                remade[number] = tensor

    unchanged, olds = call.unchanged, [each.tensor() for each in kept]
    call.require_repeating()
    tape = Tape(call, Change(listener=look, prepare=empty), stacks)
    for number, tensor in remade.items():
        place, old = tape.place_of(tensor), olds[number]
        if place is None or old is None or old.shape != tensor.shape or old.equal(tensor):
            continue
        step = tape.steps[place]
        # A table of two values is a pruning mask, which is chosen once on purpose.
        if step.from_weights and not step.from_inputs and len(tensor.unique()) > 2:
            gap = float(unchanged.gaps(tape.output).max())
            if gap > unchanged.resolution:
                return Leak(gap, Origin(step, Mixing.OTHER, 0.0), now - kept[number].step, 0)
    return None
