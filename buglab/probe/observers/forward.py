"""Module calls, and the modes that their layers really ran in."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.pictures import Pictures
from buglab.probe.raw import Array
from buglab.probe.recorder import Observation
from buglab.trace.events import Forward, GradGuard

_DROPOUT_FUNCTIONS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_MOST_TENSORS = 16
_MOST_COPIED = 4096  # values
_CLOSE_LOOKS = 3  # calls from each place in which every layer's parameters are noted


_BASES = (
    ("dropout", nn.modules.dropout._DropoutNd),
    ("norm", nn.modules.batchnorm._NormBase),
    ("inner dropout", (nn.RNNBase, nn.MultiheadAttention)),
    ("", (nn.Softmax, nn.LogSoftmax)),
)


class _Kinds(dict[type, str]):
    """What a class of module does with its mode. Most of torch's own are "inert"."""

    def __missing__(self, kind: type) -> str:
        is_torchs = kind.__module__.startswith("torch.nn.modules.")
        found = (name for name, bases in _BASES if issubclass(kind, bases))
        name = next(found, "inert" if is_torchs else "")
        if is_torchs:  # a class of the script's may hold its objects, and must be free to die
            self[kind] = name
        return name


_KINDS = _Kinds()
_MODAL = ("dropout", "norm", "inner dropout")


class ForwardObserver:
    def __init__(
        self, context: Context, structure: StructureObserver, pictures: Pictures | None
    ) -> None:
        self._context, self._structure, self._pictures = context, structure, pictures
        self.ran_with_grad = 0
        self.ran_in_train_mode = 0
        self.running: nn.Module | None = None  # the innermost module
        self._event: Forward | None = None
        self._looking_closely = self._following_peak = False
        self._history: dict[tuple[int, int, bool, bool], tuple[int, int, Forward]] = {}
        self._guards: set[int] = set()
        recorder = context.recorder
        recorder.patch(nn.Module, "__call__", self._called)
        for name in _DROPOUT_FUNCTIONS:
            default = "alpha" not in name
            recorder.patch(nn.functional, name, functools.partial(self._dropout, default))
        for guard in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            recorder.patch(guard, "__init__", self._guard_built)

    def _called(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Observation | None:
        if self._context.in_backward:
            return None  # activation checkpointing is running it again
        if self._event is not None:
            if _KINDS[type(module)] == "inert" and not (
                self._looking_closely or self._following_peak
            ):
                return None
            return self._inner_call(module)
        model, params = self._structure.place(module)
        if params or (model >= 0 and _KINDS[type(module)] in _MODAL):
            return self._outer_call(module, model, params, args, kwargs)
        return self._inner_call(module)

    def _inner_call(self, module: nn.Module) -> Observation:
        if self._event is not None:
            self._note_layer(module, self._event)
        outer, self.running = self.running, module
        try:
            yield None
        finally:
            self.running = outer
        if self._event is not None and self._following_peak:
            self._note_memory(self._event)

    def _note_memory(self, event: Forward) -> None:
        if (level := self._context.memory()) is not None:
            event.memory = max(level, event.memory or 0)

    def _outer_call(
        self, module: nn.Module, model: int, params: int, args: Any, kwargs: Any
    ) -> Observation:
        context, recorder = self._context, self._context.recorder
        context.updates.notice_hand_updates()
        context.check_size()
        inputs = tensors.tensors_in((*args, *kwargs.values()))[:_MOST_TENSORS]
        event = Forward(recorder.step, recorder.stacks.current(), model, params, module.training)
        recorder.events.append(event)
        event.rng, event.live_graphs = tensors.rng_digest(), context.graphs.live
        if torch._C._is_any_autocast_enabled():
            event.autocast = _autocast(inputs)
        if inputs:
            event.rows = inputs[0].shape[0] if inputs[0].ndim else 0
            if len(inputs) == 1 and inputs[0].numel() <= _MOST_COPIED:
                context.backlog.add(_summarize_input, event, tensors.values_of(inputs[0]).copy())
            else:
                event.inputs = tensors.summarize(inputs)
            event.inputs_have_graph = any([t.requires_grad for t in inputs])  # noqa: C419
        del inputs
        key = id(event.stack), params, module.training, torch.is_grad_enabled()
        calls, version, previous = self._history.get(key, (0, -1, event))
        self._history[key] = calls + 1, context.structure_version, event
        self._looking_closely = (
            calls < _CLOSE_LOOKS or calls.bit_count() == 1 or version != context.structure_version
        )
        event.memory_before = context.memory()
        # A pass for training keeps its activations, so its peak is at its end.
        self._following_peak = event.memory_before is not None and not previous.consumed
        self._event = event
        try:
            self._note_layer(module, event)
            outer, self.running = self.running, module
            try:
                result = yield None
            finally:
                self.running = outer
        finally:
            self._event = None
        outputs = _outputs_in(result)[:_MOST_TENSORS]
        event.graph = torch.is_grad_enabled() and context.graphs.follow(outputs, event)
        if not previous.consumed:
            event.outputs = tensors.summarize(outputs)
        self._note_memory(event)
        if self._pictures is not None and not previous.consumed and event.step:
            self._pictures.consider(module, event, (args, kwargs), result)

    def _note_layer(self, module: Any, event: Forward) -> None:
        kind = _KINDS[type(module)]
        if kind == "norm":
            if module.track_running_stats:
                event.norm_on += module.training
                event.norm_off += not module.training
        elif kind in _MODAL and _drops(module, kind):
            event.dropout_on += module.training
            event.dropout_off += not module.training
        if self._looking_closely and module._parameters:
            self._structure.name_parameters(module)
            own = [p for p in module._parameters.values() if p is not None and p.requires_grad]
            mask = self._context.parameters.mask(own)
            self.ran_with_grad |= mask if torch.is_grad_enabled() else 0
            self.ran_in_train_mode |= mask if module.training else 0

    def _dropout(self, default: bool, /, *args: Any, **kwargs: Any) -> None:
        event, module = self._event, self.running
        if event is None or module is None or _KINDS[type(module)] in _MODAL:
            return
        if not (args[1] if len(args) > 1 else kwargs.get("p", 0.5)):
            return
        active = bool(args[2] if len(args) > 2 else kwargs.get("training", default))
        event.dropout_on += active
        event.dropout_off += not active
        if active and not module.training and not event.forced_dropout:
            event.forced_dropout = self._context.recorder.stacks.current()

    def _guard_built(self, guard: object, /, *args: Any, **kwargs: Any) -> None:
        recorder = self._context.recorder
        caller = recorder.caller().f_code
        # A decorator without brackets is constructed by torch's `__new__`.
        if recorder.stacks.owned[caller.co_filename] or caller.co_name == "__new__":
            stack = recorder.stacks.current()
            if id(stack) not in self._guards:
                self._guards.add(id(stack))
                recorder.emit(GradGuard, name=type(guard).__name__)


def _summarize_input(event: Forward, values: Array) -> None:
    event.inputs = tensors.summarize_values([values])


def _drops(module: Any, kind: str) -> bool:
    if kind == "dropout":
        return bool(module.p)
    return bool(module.dropout) and getattr(module, "num_layers", 2) > 1


def _outputs_in(result: object) -> list[Tensor]:
    """Models also return dataclasses and distributions, which keep tensors as attributes."""
    if isinstance(result, Tensor):
        return tensors.tensors_in(result)
    parts = result if isinstance(result, tuple | list) else [result]
    plain = (Tensor, tuple, list, dict, nn.Module)
    opened = [
        part if isinstance(part, plain) else getattr(part, "__dict__", None) for part in parts
    ]
    return tensors.tensors_in(opened, depth=4)


def _autocast(inputs: list[Tensor]) -> str:
    # A model may move its inputs to the GPU itself.
    on_host = not any(tensor.is_cuda for tensor in inputs)
    is_cpu = on_host and (torch.is_autocast_enabled("cpu") or not torch.cuda.is_initialized())
    device = "cpu" if is_cpu else "cuda"
    if not torch.is_autocast_enabled(device):
        return ""
    return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
