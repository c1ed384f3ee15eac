"""A call of a model that can be made again, and how two of its outputs are compared."""

import copy
import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from buglab.probe import tensors
from buglab.probe.context import Arguments
from buglab.probe.frames import running_layer
from buglab.probe.inspection.trials import Blocked
from buglab.trace.events import Forward
from buglab.trace.experiments import Obstacle

# Is given each function's name, arguments and result, and may return another result.
Listener = Callable[[str, tuple[Any, ...], Any], Any]
# Where a layer can keep a tensor: the layer's path, the name of a dictionary or "", and a key.
Slot = tuple[str, str, Any]


@dataclass(frozen=True)
class Targets:
    """What a classification loss was given."""

    classes: Tensor
    ignored: int
    vocabulary: int | None  # None where the model returns the targets' log-probabilities


@dataclass(frozen=True)
class Change:
    """What one replay does differently."""

    inputs: Mapping[int, Tensor] = field(default_factory=dict)  # by position in `Call.inputs`
    listener: Listener | None = None
    # Whether autocast may use its cached casts of the weights. None: without autocast or gradients.
    cached_casts: bool | None = None
    prepare: Callable[[nn.Module], None] = lambda model: None  # its edits are not undone


@dataclass(frozen=True)
class Output:
    values: Tensor  # the predictions: what the model returns, or what it gives to its own loss
    # The least change that counts, as a share of the largest value: half of the digits of the
    # coarsest type that it computed in. Rounding, in an FFT or a routed expert, stays far below.
    resolution: float

    def gaps(self, other: "Output") -> Tensor:
        """How far each value has moved, as a share of the largest."""
        if other.values.shape != self.values.shape:
            raise Blocked(Obstacle.NOT_REPEATABLE)
        # In place, since a language model's logits are most of its memory.
        gaps = other.values.detach().float() - self.values.detach().float()
        return gaps.nan_to_num_(0, 0, 0).abs_().div_(self._largest)

    @functools.cached_property
    def _largest(self) -> float:
        parts = self.values.detach().flatten().split(2**20)
        return max(1e-30, *(float(part.float().nan_to_num(0, 0, 0).abs().max()) for part in parts))


class Call:
    """A call of a model, with copies of the tensors that it was given."""

    def __init__(self, model: nn.Module, event: Forward, arguments: Arguments) -> None:
        self.model, self.event = model, event
        self.inputs: list[Tensor] = []
        self._arguments = _with_tensors(arguments, self._keep)
        self._autocast = [
            (device, torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        ]
        self._needs_autocast = self._needs_copies = False
        self._originals: dict[int, nn.Module] = {}  # by the id of a layer of the latest copy
        self.is_sequence_first = False  # the rows were found along its first input's second axis
        # What was seen around it: the losses' targets, and those that its gradient implies.
        self.targets: list[Targets] = []
        self.implied_targets: list[Targets] = []
        self.batch_sizes: Collection[int] = ()  # of the loaders that stack examples

    def _keep(self, tensor: Tensor) -> Tensor:
        self.inputs.append(tensors.plain(tensor).clone())
        return self.inputs[-1]

    @property
    def unchanged(self) -> Output:
        return self._first_replay[0]

    @property
    def masks(self) -> list[Tensor]:
        return self._first_replay[1]

    @functools.cached_property
    def _first_replay(self) -> tuple[Output, list[Tensor]]:
        """Find a way to replay that repeats. Without this control, a change would prove nothing."""
        try:
            first = self.replay_for_masks(Change())  # in full precision, to show the least leak
        except RuntimeError:
            if self._needs_autocast or not self._autocast:
                raise
            self._needs_autocast = True
            return self._first_replay
        if first[0].gaps(self.replay(Change())).max() <= first[0].resolution / 10:
            return first
        if self._needs_copies:
            raise Blocked(Obstacle.NOT_REPEATABLE)
        self._needs_copies = True  # the model may have a generator or a counter of its own
        return self._first_replay

    def replay_for_masks(self, change: Change) -> tuple[Output, list[Tensor]]:
        """Also return the Boolean tables that the model makes."""
        masks = []

        def note(name: str, args: Any, result: Any) -> None:
            if type(result) is Tensor and result.dtype is torch.bool and result.squeeze().ndim == 2:
                masks.append(result.clone())

        return self.replay(change, note), masks

    def gaps(self, change: Change) -> Tensor:
        """How far this change moves each value of the output, as a share of the largest."""
        return self.unchanged.gaps(self.replay(change))

    def replay(self, change: Change, listener: Listener | None = None) -> Output:
        """Call the model in eval mode."""
        swaps = {id(self.inputs[index]): tensor for index, tensor in change.inputs.items()}
        args, kwargs = _with_tensors(self._arguments, lambda each: swaps.get(id(each), each))
        _require_replayable(self.model)
        model = self._copy_model() if self._needs_copies else self.model
        layers = list(model.modules())
        listeners = [each for each in (change.listener, listener) if each]
        operations = _Operations(listeners, bool(change.cached_casts))
        with ExitStack() as stack:
            if hasattr(torch.compiler, "set_stance"):  # from torch 2.6
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            _start_alike(stack, layers, [*self.inputs, *change.inputs.values()])
            if torch.distributed.is_initialized():
                stack.enter_context(_WithoutCollectives())  # type: ignore[no-untyped-call]
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            if change.cached_casts is None:
                stack.enter_context(torch.no_grad())
                for device in ("cpu", "cuda"):
                    stack.callback(
                        torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)
                    )
                    torch.set_autocast_enabled(device, False)
                for device, dtype in self._autocast if self._needs_autocast else ():
                    stack.enter_context(torch.autocast(device, dtype))
            change.prepare(model)
            for layer in layers:
                stack.callback(vars(layer).__setitem__, "training", layer.training)
                vars(layer)["training"] = False  # an overridden `train` may do more
            with torch._C._EnableTorchFunction(), operations:
                result = model(*args, **kwargs)
        values = next(predictions_in(result), operations.scored)
        if values is None:
            raise Blocked(Obstacle.NO_PREDICTIONS)
        return Output(values, operations.epsilon**0.5)

    def running_layer(self) -> nn.Module | None:
        """During a replay, the innermost of the script's own modules that is running."""
        layer = running_layer(until=Call.replay.__code__)
        return self._originals.get(id(layer), layer)

    def _copy_model(self) -> nn.Module:
        """Make a deep copy that shares the weights, and what `deepcopy` refuses for its graph."""
        kept = (each for _, each in slots(self.model) if each is not None and each.grad_fn)
        try:
            model = copy.deepcopy(self.model, {id(t): t for t in (*self.model.parameters(), *kept)})
        except Exception:
            raise Blocked(Obstacle.NOT_REPEATABLE) from None
        self._originals = dict(zip(map(id, model.modules()), self.model.modules(), strict=False))
        return model


class _Operations(TorchFunctionMode):
    """Shows each of torch's functions to the listeners. It also turns off fused fast paths."""

    def __init__(self, listeners: list[Listener], cache: bool) -> None:
        self._listeners, self._cache = listeners, cache
        self.scored: Tensor | None = None
        self.epsilon = torch.finfo(torch.float32).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._cache:  # a cast that is cached without a graph would stop training
            torch.set_autocast_cache_enabled(False)
        result = func(*args, **kwargs or {})
        name, given = getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
        if self.scored is None and ("cross_entropy" in name or name.endswith("_loss")):
            self.scored = next(predictions_in(given), None)
        if isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        for listener in self._listeners:
            if (other := listener(name, given, result)) is not None:
                result = other
        return result


def _start_alike(stack: ExitStack, layers: list[nn.Module], inputs: list[Tensor]) -> None:
    """Give each replay the same random numbers, inputs and buffers, so that two can be compared."""
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    for generator in (torch.default_generator, *generators):
        stack.callback(generator.set_state, generator.get_state())
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    for tensor in inputs:
        stack.callback(tensor.data.copy_, tensor.clone())
    for layer in layers:
        own = {name: each for name, each in layer._buffers.items() if each is not None}
        stack.callback(layer._buffers.update, own)
        layer._buffers.update({name: each.clone() for name, each in own.items()})


class _WithoutCollectives(TorchDispatchMode):
    """Each rank makes other replays, so their collectives would not match."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Blocked(Obstacle.NOT_REPLAYABLE, "it talks to other processes")
        return func(*args, **kwargs or {})


def _require_replayable(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise Blocked(Obstacle.NOT_REPLAYABLE, "it holds TorchScript")
        if any(kind.__module__.startswith("torch.distributed") for kind in type(layer).__mro__):
            raise Blocked(Obstacle.NOT_REPLAYABLE, "it is sharded")
        if isinstance(layer, nn.parallel.DistributedDataParallel):
            raise Blocked(Obstacle.NOT_REPLAYABLE, "it holds a DDP wrapper")
        if not all(map(tensors.is_readable, layer.parameters(recurse=False))):
            raise Blocked(Obstacle.NOT_REPLAYABLE, "its weights cannot be read")


def predictions_in(result: object) -> Iterator[Tensor]:
    found = filter(tensors.is_readable, tensors.outputs_in(result))
    return (each for each in found if each.is_floating_point() and each.numel() > 1)


def slots(model: nn.Module) -> Iterator[tuple[Slot, Tensor | None]]:
    """List the tensors that the model keeps, apart from its parameters, and its empty slots."""
    for path, layer in model.named_modules():
        holders = {name: each for name, each in vars(layer).items() if type(each) is dict}
        for name, holder in {"": vars(layer), **holders}.items():
            for key, value in holder.items():
                if value is None or type(value) is Tensor:
                    yield (path, name, key), value


def _with_tensors(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        is_data = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
        return replace(value) if is_data else value
    if type(value) in (tuple, list):
        return type(value)(_with_tensors(part, replace) for part in value)
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key in list(value):
            value[key] = _with_tensors(value[key], replace)
    return value
