"""Forward passes: outermost calls of a module, and the modes of the layers that run inside them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import accelerators, tensors
from buglab.probe.context import Context
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.recorder import Observation, Recorder
from buglab.trace.events import Forward, GradGuard

MODAL = ("dropout", "norm", "inner dropout")
_DROPOUT_FUNCTIONS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_BASES = (
    ("dropout", getattr(nn.modules.dropout, "_DropoutNd", nn.Dropout)),
    ("norm", getattr(nn.modules.batchnorm, "_NormBase", (nn.BatchNorm1d, nn.BatchNorm2d))),
    ("inner dropout", (nn.RNNBase, nn.MultiheadAttention)),
    ("", (nn.Softmax, nn.LogSoftmax)),
)
_MOST_TENSORS = 16
_DETAILED_CALLS = 3  # calls from each call site in which every layer's parameters are noted


class _Kinds(dict[type, str]):
    """How a class of module depends on train mode. Most of torch's own do not, and are "inert"."""

    def __missing__(self, kind: type) -> str:
        is_torchs = kind.__module__.startswith("torch.nn.modules.")
        found = (name for name, bases in _BASES if issubclass(kind, bases))
        name = next(found, "inert" if is_torchs else "")
        if is_torchs:  # caching one of the script's classes would keep its objects alive
            self[kind] = name
        return name


KINDS = _Kinds()


class LayerModes:
    """Counts a forward pass's layers by mode. `ForwardObserver` sets `event` and `running`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.event: Forward | None = None
        self.running: nn.Module | None = None  # the innermost module
        for name in _DROPOUT_FUNCTIONS:
            default = "alpha" not in name
            recorder.patch(nn.functional, name, functools.partial(self._dropout, default))

    def count(self, layer: Any, event: Forward) -> None:
        kind = KINDS[type(layer)]
        if kind == "norm":
            if layer.track_running_stats:
                event.norm_on += layer.training
                event.norm_off += not layer.training
        elif kind in MODAL and drops(layer):
            event.dropout_on += layer.training
            event.dropout_off += not layer.training

    def note_forced(self, event: Forward) -> None:
        """Note where dropout is active although the module that calls it is in eval mode."""
        if self.running is not None and not self.running.training and not event.forced_dropout:
            event.forced_dropout = self._recorder.stacks.current()

    @contextlib.contextmanager
    def watching_attention(self) -> Iterator[None]:
        """Watch attention's dropout during one forward pass."""
        functions = vars(nn.functional)
        name = "scaled_dot_product_attention"
        original = functions[name]

        def observe(*args: Any, **kwargs: Any) -> Any:
            self._functional(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0), True)
            # torch knows this function by identity, so the original is back during the call.
            installed, functions[name] = functions[name], original
            try:
                yield None
            finally:
                functions[name] = installed

        functions[name] = self._recorder.wrap(original, observe)
        try:
            yield
        finally:
            functions[name] = original

    def _dropout(self, default: bool, /, *args: Any, **kwargs: Any) -> None:
        share = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        self._functional(share, args[2] if len(args) > 2 else kwargs.get("training", default))

    def _functional(self, share: float, training: object) -> None:
        event, module = self.event, self.running
        if event is None or module is None or KINDS[type(module)] in MODAL or not share:
            return
        event.dropout_on += bool(training)
        event.dropout_off += not training
        if training:
            self.note_forced(event)


def drops(layer: Any) -> bool:
    if KINDS[type(layer)] == "dropout":
        return bool(layer.p)
    return bool(layer.dropout) and getattr(layer, "num_layers", 2) > 1


class ForwardObserver:
    def __init__(self, context: Context, structure: StructureObserver) -> None:
        self._context, self._structure = context, structure
        self._layers = LayerModes(context.recorder)
        self._is_detailed = self._following_peak = False
        self._history: dict[tuple[int, int, bool, bool], tuple[int, int, Forward]] = {}
        self._guards: set[int] = set()
        recorder = context.recorder
        recorder.patch(nn.Module, "__call__", self._called)
        for guard in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            recorder.patch(guard, "__init__", self._guard_built)

    def _called(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Observation | None:
        if self._context.in_backward:
            return None  # activation checkpointing is running it again
        if self._layers.event is not None:
            if KINDS[type(module)] == "inert" and not (self._is_detailed or self._following_peak):
                return None
            return self._inner_call(module)
        model, params = self._structure.owner_of(module)
        if params or (model >= 0 and KINDS[type(module)] in MODAL):
            return self._outer_call(module, model, params, args, kwargs)
        return self._inner_call(module)

    def _inner_call(self, module: nn.Module) -> Observation:
        if self._layers.event is not None:
            self._note_layer(module, self._layers.event)
        outer, self._layers.running = self._layers.running, module
        try:
            yield None
        finally:
            self._layers.running = outer
        if self._layers.event is not None and self._following_peak:
            self._note_memory(self._layers.event)

    def _note_memory(self, event: Forward) -> None:
        if (level := self._context.memory.read()) is not None:
            event.memory = max(level, event.memory or 0)

    def _outer_call(
        self, module: nn.Module, model: int, params: int, args: Any, kwargs: Any
    ) -> Observation:
        context, recorder = self._context, self._context.recorder
        context.updates.notice_hand_updates()
        context.pass_begins()
        inputs = tensors.tensors_in((*args, *kwargs.values()))[:_MOST_TENSORS]
        event = Forward(recorder.step, recorder.stacks.current(), model, params, module.training)
        recorder.events.append(event)
        key = id(event.stack), params, module.training, torch.is_grad_enabled()
        calls, version, previous = self._history.get(key, (0, -1, event))
        if version != context.structure_version:
            accelerators.notice([*inputs, *module.parameters()])
        event.rng, event.live_graphs = tensors.rng_digest(), context.graphs.live
        if accelerators.seen or torch._C._is_any_autocast_enabled():
            event.autocast = _autocast(inputs)
        if inputs:
            event.rows = inputs[0].shape[0] if inputs[0].ndim else 0
            context.readings.fill(event, "inputs", context.summaries.summary(inputs))
            event.inputs_have_graph = any(t.requires_grad for t in inputs)
        for listener in context.on_batch:
            listener(event, inputs)
        del inputs
        for before in context.before_call:
            before(module, event, (args, kwargs))
        self._history[key] = calls + 1, context.structure_version, event
        self._is_detailed = (
            calls < _DETAILED_CALLS
            or calls.bit_count() == 1
            or version != context.structure_version
        )
        is_as_before = not self._is_detailed and event.autocast == previous.autocast
        event.dtypes = previous.dtypes if is_as_before else _dtypes(module, event.autocast)
        for notify in context.before_forward:
            notify(module, event)
        event.memory_before = context.memory.read()
        # A forward pass for training keeps its activations, so its peak is at its end.
        self._following_peak = event.memory_before is not None and not previous.consumed
        layers, is_evaluating = self._layers, self._is_detailed and not module.training
        self._note_layer(module, event)
        outer, layers.running, layers.event = layers.running, module, event
        try:
            with layers.watching_attention() if is_evaluating else contextlib.nullcontext():
                result = yield None
        finally:
            layers.running, layers.event = outer, None
        if recorder.may_compile and not (event.dropout_on or event.norm_on):
            # Compiled layers run unseen, so their modes are read from the module.
            event.dropout_off = event.norm_off = 0
            for layer in module.modules():
                self._layers.count(layer, event)
        for notify in context.after_forward:
            notify(module, event)
        outputs = tensors.outputs_in(result)[:_MOST_TENSORS]
        event.graph = torch.is_grad_enabled() and context.graphs.follow(outputs, event)
        if not previous.consumed:
            context.readings.fill(event, "outputs", context.summaries.summary(outputs))
        self._note_memory(event)
        for after in context.after_call:
            after(module, event, (args, kwargs), result)

    def _note_layer(self, module: Any, event: Forward) -> None:
        self._layers.count(module, event)
        # `eval()` cannot reach a layer that no module holds.
        is_dropping = KINDS[type(module)] == "dropout" and module.training and drops(module)
        if is_dropping and not event.training and self._structure.top(module) is module:
            self._layers.note_forced(event)
        if self._is_detailed:
            self._structure.name_parameters(module)
            own = [p for p in module._parameters.values() if p is not None and p.requires_grad]
            own += self._structure.unregistered_weights(module)
            mask = self._context.parameters.mask(own)
            self._context.trace.ran_with_grad |= mask if torch.is_grad_enabled() else 0
            self._context.trace.ran_in_train_mode |= mask if module.training else 0

    def _guard_built(self, guard: object, /, *args: Any, **kwargs: Any) -> None:
        recorder = self._context.recorder
        caller = recorder.caller().f_code
        # A decorator without brackets is constructed by torch's `__new__`.
        if recorder.stacks.owns(caller.co_filename) or caller.co_name == "__new__":
            stack = recorder.stacks.current()
            if id(stack) not in self._guards:
                self._guards.add(id(stack))
                recorder.emit(GradGuard, name=type(guard).__name__)


def _dtypes(module: nn.Module, autocast: str) -> tuple[str, ...]:
    dtypes = {parameter.dtype for parameter in module.parameters()}
    names = {tensors.dtype_name(d) for d in dtypes if d.is_floating_point or d.is_complex}
    return tuple(sorted(names | {autocast} if autocast else names))


def _autocast(inputs: list[Tensor]) -> str:
    # A model may move its inputs to the GPU itself.
    on_host = all(tensor.is_cpu for tensor in inputs) and torch.is_autocast_enabled("cpu")
    device = "cpu" if on_host or not accelerators.seen else accelerators.seen[0].type
    if not torch.is_autocast_enabled(device):
        return ""
    return tensors.dtype_name(torch.get_autocast_dtype(device))
