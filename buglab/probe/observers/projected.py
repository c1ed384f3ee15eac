"""Projections that `diff` asks for: gradients, untrained state, batches and outputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.fingerprints import packed, project_each
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.parameters import ParameterSet
from buglab.probe.readings import Number, Readings
from buglab.probe.recorder import Numbering, Observation, WeakMap
from buglab.probe.updates import UpdateListener, is_milestone
from buglab.trace.events import Update
from buglab.trace.model import Trace
from buglab.trace.sites import Stack
from buglab.trace.watch import Projected, State

_MOST_OUTPUTS = 2000


class _Slot(NamedTuple):
    """Where a module keeps a tensor, which the script may replace by another."""

    name: str
    table: Mapping[str, Tensor | None]
    key: str

    @property
    def tensor(self) -> Tensor | None:
        return dict(self.table.items()).get(self.key)


def _projected(named: list[tuple[str, Tensor]]) -> list[Projected]:
    rows = project_each([tensor for _, tensor in named]).now()
    return [
        Projected(name, tuple(tensor.shape), packed(row))
        for (name, tensor), row in zip(named, rows, strict=True)
    ]


class GradientFingerprints(UpdateListener):
    """The whole gradient at every update, and each layer's at those that are digested."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._by_layer: dict[str, list[tensors.Array]] = defaultdict(list)

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        held = [(tracked, tracked.gradient) for tracked in group.members if tracked.mark]
        found = {t: g for t, g in held if g is not None and tensors.has_local_values(g)}
        owners = list(found)

        def keep(rows: tensors.Array) -> None:
            for tracked, row in zip(owners, rows, strict=True):
                if tracked.squared_norm:
                    self._by_layer[tracked.path.rpartition(".")[0]].append(row / scale.value)

        self._readings.later(project_each(list(found.values())), keep)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._readings.then(lambda: self._fill(event))

    def _fill(self, event: Update) -> None:
        by_layer, self._by_layer = self._by_layer, defaultdict(list)
        if by_layer:
            event.gradient = packed(np.concatenate(list(by_layer.values())))
        if is_milestone(event.step):
            event.layer_gradients = {name: packed(np.array(r)) for name, r in by_layer.items()}


class StateFingerprints(UpdateListener):
    """Buffers and the parameters of copies, whenever the steps have doubled."""

    def __init__(self, context: Context, structure: StructureObserver) -> None:
        self._context, self._structure = context, structure
        context.trace.state_watched = True
        self._module_number = Numbering()
        self._numbers: dict[tuple[int, str], int] = {}
        self._latest: dict[int, bytes] = {}
        # Modules are freed when `main` returns, so keep their tensors until the next snapshot.
        self._held: dict[int, _Slot] = {}

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        if event.step.bit_count() == 1:
            self._take(State(event.step))

    def finish(self, trace: Trace) -> None:
        self._take(State(self._context.recorder.step, final=True))

    def _take(self, state: State) -> None:
        earlier, self._held = self._held, dict(self._untrained())
        named = {
            number: (slot.name, tensor)
            for number, slot in (earlier | self._held).items()
            if (tensor := slot.tensor) is not None and self._is_state(tensor)
        }
        for number, found in zip(named, _projected(list(named.values())), strict=True):
            if self._latest.get(number) != found.projection:
                self._latest[number], state.tensors[number] = found.projection, found
        if state.tensors:
            self._context.trace.states.append(state)

    def _is_state(self, tensor: Tensor) -> bool:
        context, tracked = self._context, self._context.parameters.find(tensor)
        trained = context.updates.in_optimizers | context.gradients.ever_reached
        is_own = tracked is None or (tracked.bit and not tracked.bit & trained)
        return tensors.has_local_values(tensor) and bool(is_own)

    def _untrained(self) -> Iterator[tuple[int, _Slot]]:
        modules = [module for module in self._structure.modules() if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in module._modules.values()}
        tops = (module for module in modules if id(module) not in children)
        for path, module in (named for top in tops for named in top.named_modules()):
            # Not the module's own table of parameters, which would keep the trained ones alive.
            loose = {
                key: self._context.parameters.values_of(p)
                for key, p in module._parameters.items()
                if p is not None and self._is_state(p)
            }
            tables: list[Mapping[str, Tensor | None]] = [loose, module._buffers]
            for table in tables:
                for key in dict(table.items()):  # TorchScript's tables cannot be iterated
                    slot = self._module_number(module), key
                    number = self._numbers.setdefault(slot, len(self._numbers))
                    yield number, _Slot(f"{path}.{key}".removeprefix("."), table, key)


class LayerFingerprints:
    """In one step, what each model is given and what each of its layers returns."""

    def __init__(self, context: Context, structure: StructureObserver, step: int) -> None:
        self._context, self._structure, self._step = context, structure, step
        self._names = WeakMap[str]()
        self._in_model = False
        context.trace.layers_at = step
        context.recorder.patch(nn.Module, "__call__", self._called)

    def _called(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Observation:
        context, trace = self._context, self._context.trace
        context.updates.notice_hand_updates()
        if context.recorder.step + 1 != self._step or context.in_backward:
            return
        if len(trace.layer_outputs) >= _MOST_OUTPUTS:
            return
        was_in_model = self._in_model
        if not was_in_model:
            if not torch.is_grad_enabled() or next(module.parameters(), None) is None:
                return
            parts = dict(module.named_modules())
            for name, part in parts.items():
                self._names[part] = name
                parent = parts.get(name.rpartition(".")[0], part)
                methods = self._forward_of(part) + self._forward_of(parent)
                trace.layer_sites[name] = self._structure.built_at(part)[-1:] + methods
            given = {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
            named = (pair for name, value in given.items() for pair in _named(name, value))
            trace.batch_tensors += _projected([pair for pair in named if not pair[1].requires_grad])
            self._in_model = True
        try:
            result = yield None
        finally:
            self._in_model = was_in_model
        if layer := self._names.get(module):
            for output in tensors.tensors_in(result, distributed=True)[:1]:
                values = tensors.plain(output) if tensors.is_distributed(output) else output
                trace.layer_outputs += _projected([(layer, values)])
                trace.layer_outputs[-1].sums = _sums(values)

    def _forward_of(self, module: nn.Module) -> Stack:
        stacks = self._context.recorder.stacks
        code = getattr(getattr(module, "forward", None), "__code__", None)
        if code is None or not stacks.owns(code.co_filename):
            return ()
        return stacks.at_line(code.co_filename, code.co_firstlineno, 0)


def _sums(tensor: Tensor) -> tuple[float, ...]:
    values = tensors.dense(tensor)
    values = (torch.view_as_real(values) if values.is_complex() else values).float()
    return tuple(torch.stack([values.sum(), values.abs().sum()]).tolist())


def _named(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    """Name a batch's tensors by their paths. pytree would not open a tokenizer's mapping."""
    if isinstance(value, Tensor):
        yield from ((name, tensor) for tensor in tensors.tensors_in(value))
    elif depth and isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", part, depth - 1)
