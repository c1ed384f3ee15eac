"""Precision: a running value that stalls in half precision would not in float32."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import MOVES, Measure, Operation, ancestors
from buglab.probe.inspection.trials import Blocked
from buglab.probe.recorder import WeakMap
from buglab.trace.events import Params
from buglab.trace.experiments import STALLED, Evidence, Experiment, Lines, Obstacle, lines_of
from buglab.trace.sites import Stack

HALF = (torch.bfloat16, torch.float16)
_ADDITIONS = ("add", "sub", "lerp")
_ARITHMETIC = {*_ADDITIONS, "mul", "div", "copy", "clone", "_to_copy"}
_RUNNING = MOVES | _ARITHMETIC
_MOST_VALUES = 2**20  # of a tensor that is followed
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
    trained = scene.context.gradients.ever_reached
    totals = (each for each in operations if _adds_in_half(each, trained))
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
        # A larger value that is added to within one update may be a network's residual stream.
        spans_updates = any(each.step < operation.step for each in again)
        is_total = bool(again) and operation.outputs[0].shape in ((), (1,))
        if operation in decays and spans_updates:
            yield Evidence(STALLED, operation.stack, {"decay": decays[operation]}, names)
        elif (is_total or spans_updates) and operation not in decays:
            yield Evidence(STALLED, operation.stack, {}, names)


def _adds_in_half(operation: Operation, trained: Params) -> bool:
    if operation.name not in _ADDITIONS or operation.in_backward or not operation.outputs:
        return False
    total, weights = operation.outputs[0], operation.inputs[0].source.parameter
    is_training = (
        total.requires_grad or operation.is_internal or (weights and weights.bit & trained)
    )
    return total.dtype in HALF and not is_training


class _Followed(NamedTuple):
    kept: Tensor  # the script's value, as it was last seen
    exact: Tensor
    # The size of the largest value that went into it. A difference, or the compensation in Kahan's
    # sum, is mostly rounding error, and is small beside that.
    scale: float


class TotalFollower(TorchDispatchMode):
    """Computes each running value in float32 too, and ends the run once one has stalled."""

    supports_higher_order_operators = True

    def __init__(self, context: Context, lines: tuple[Lines, ...]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder, self._lines = context.recorder, lines
        self._followed = WeakMap[dict[object, _Followed]]()  # by storage and layout
        self._lost = Counter[Lines]()
        self._found = context.trace.evidence
        context.after_each_update.append(self._updated)
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "overloadpacket", None), "__name__", "").removesuffix("_")
        given = tensors.operands(args) if name in _ARITHMETIC and "out" not in kwargs else []
        if not (given and all(map(_can_follow, given))):
            return func(*args, **kwargs)
        stack = self._recorder.stacks.current() if any(e.dtype in HALF for e in given) else ()
        is_suspect = name in _ADDITIONS and bool(stack) and lines_of(stack) in self._lines
        known = {id(each): found for each in given if (found := self._look_up(each))}
        if not (is_suspect or known):
            return func(*args, **kwargs)

        def widened(tensor: Tensor) -> Tensor:
            exact = known[id(tensor)].exact if id(tensor) in known else tensor
            return exact.to(_wide(exact.dtype), copy=True)

        before = max(given, key=_size).clone()  # the running value, as against the term
        scales = (each.scale for each in known.values())
        scale = max([_size(before) if name in _ADDITIONS else 0, *scales])
        options = tree_map_only(torch.dtype, _wide, kwargs)
        exact, result = (
            func(*tree_map_only(Tensor, widened, args), **options),
            func(*args, **kwargs),
        )
        if result.is_floating_point():
            now = _Followed(result.clone(), exact, scale)
            self._followed.setdefault(result.untyped_storage(), {})[tensors.layout_of(result)] = now
            if is_suspect and result.dtype in HALF:
                self._judge(stack, before, now)
        return result

    def _look_up(self, tensor: Tensor) -> _Followed | None:
        """None also if the script has set the value in another way, as to start a total again."""
        known = (self._followed.get(tensor.untyped_storage()) or {}).get(tensors.layout_of(tensor))
        return known if known and torch.equal(known.kept, tensor) else None

    def _judge(self, stack: Stack, before: Tensor, now: _Followed) -> None:
        kept, exact, scale = now
        gap, size = _size(kept - exact), max(_size(exact), scale)
        self._lost[line := lines_of(stack)] += bool(((kept == before) & (kept != exact)).any())
        if self._lost[line] and gap > _WRONG_BY * size and not self._found:
            numbers = {"lost": self._lost[line], "gap": gap / size}
            if kept.numel() == 1:
                numbers |= {"kept": tensors.as_float(kept), "exact": tensors.as_float(exact)}
            names = {"dtype": tensors.dtype_name(kept.dtype)}
            self._found.append(Evidence(STALLED, stack, numbers, names))

    def _updated(self, step: int) -> None:
        if self._found:
            self._recorder.stop("")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def _size(values: Tensor) -> float:
    return tensors.as_float(values.double().norm())


def _can_follow(tensor: Tensor) -> bool:
    has_graph = tensor.requires_grad and torch.is_grad_enabled()
    is_plain = tensors.is_strided(tensor) and not tensor.is_complex()
    return is_plain and tensor.numel() <= _MOST_VALUES and not has_graph
