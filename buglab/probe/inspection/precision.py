"""Precision: a running value that stalls in half precision would not in float32."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import MOVES, Measure, Operation, ancestors
from buglab.probe.inspection.trials import Blocked
from buglab.trace.experiments import STALLED, Evidence, Experiment, Lines, Obstacle, lines_of

HALF = (torch.bfloat16, torch.float16)
_RUNNING = MOVES | {"add", "mul", "div", "sub", "lerp", "copy"}
_ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)
_WRONG_BY = 0.05  # a share of the total, and several times what one rounding can do


@Measure
def _lost_decay(context: Context, operation: Operation, args: Any, result: Any) -> float | None:
    """An average's decay, if it is so near to 1 that multiplying by it changes no value."""
    name, numbers = operation.name.removeprefix("_foreach_"), operation.constants
    if name not in ("mul", "lerp") or len(numbers) != 1 or not isinstance(numbers[0], float):
        return None
    dtype, trained = operation.outputs[0].dtype, context.gradients.ever_reached
    if dtype not in HALF or context.updates.in_step:
        return None
    if (parameter := operation.inputs[0].parameter) and parameter.bit & trained:
        return None
    share = numbers[0] if name == "lerp" else 1 - numbers[0]
    return 1 - share if 0 < share < torch.finfo(dtype).eps / 4 else None


@experiment(Experiment.PRECISION, When.END)
def precision(scene: Scene) -> Iterator[Evidence]:
    """A total takes long to stall, so its line is only named here, for `TotalFollower`."""
    operations = scene.tape.operations
    if not (scene.tape.has_gaps or any(v.dtype in HALF for e in operations for v in e.outputs)):
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    decays = _lost_decay.among(operations)
    totals = (each for each in operations if _adds_half_scalars(each))
    for operation in {each.stack: each for each in (*totals, *decays)}.values():
        earlier = ancestors(
            operation.parents, lambda each: each.name.removeprefix("_foreach_") in _RUNNING
        )
        again = [
            each
            for each in earlier
            if each.stack == operation.stack and each.name == operation.name
        ]
        names = {"dtype": tensors.dtype_name(operation.outputs[0].dtype)}
        if operation in decays and any(each.step < operation.step for each in again):
            yield Evidence(STALLED, operation.stack, {"decay": decays[operation]}, names)
        elif again and operation not in decays:
            yield Evidence(STALLED, operation.stack, {}, names)


def _adds_half_scalars(operation: Operation) -> bool:
    if operation.name != "add" or operation.in_backward or not operation.outputs:
        return False
    total = operation.outputs[0]
    return total.dtype in HALF and total.shape in ((), (1,)) and not total.requires_grad


class TotalFollower(TorchDispatchMode):
    """Keeps a float32 total beside each of the script's, and ends the run once one has stalled."""

    supports_higher_order_operators = True

    def __init__(self, context: Context, lines: tuple[Lines, ...]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._lines = context.recorder, lines
        self._totals: dict[Lines, tuple[float, float]] = {}  # the script's, and the exact one
        self._lost = Counter[Lines]()
        self._found = context.trace.evidence
        context.after_each_update.append(self._updated)
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _ADDITIONS or not all(map(_is_number, args)):
            return func(*args, **kwargs)
        total, term = map(tensors.as_float, args)
        result = func(*args, **kwargs)
        stack = self._recorder.stacks.current()
        if result.dtype in HALF and (line := lines_of(stack)) in self._lines:
            term *= kwargs.get("alpha", 1)
            last, exact = self._totals.get(line, (total, total))
            if last == term != total:
                total, term = term, total
            if last != total:  # the script has started it again
                exact, self._lost[line] = total, 0
            kept, exact = self._totals[line] = tensors.as_float(result), exact + term
            self._lost[line] += kept == total and term != 0
            if self._lost[line] and abs(kept - exact) > _WRONG_BY * abs(exact) and not self._found:
                numbers = {"kept": kept, "exact": exact, "lost": self._lost[line]}
                names = {"dtype": tensors.dtype_name(result.dtype)}
                self._found.append(Evidence(STALLED, stack, numbers, names))
        return result

    def _updated(self, step: int) -> None:
        if self._found:
            self._recorder.stop("")


def _is_number(value: object) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, int | float)
    return tensors.is_readable(value) and value.numel() == 1 and not value.is_complex()
