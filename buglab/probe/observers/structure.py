"""Modules: where they are built, who owns them, and how they are moved, sharded or compiled."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe.context import Context
from buglab.probe.recorder import MUTED, Numbering, Observation, WeakMap
from buglab.trace.events import Conversion, ModeSet
from buglab.trace.model import Model
from buglab.trace.sites import Stack

_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed._composable.fsdp._fsdp_param",  # before torch 2.6
)


class StructureObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._number = Numbering()
        self._parents = WeakMap[weakref.ref[nn.Module]]()
        self._known: dict[int, tuple[weakref.ref[nn.Module], int, int, int]] = {}
        self.attention_built_at: dict[bool, list[Stack]] = defaultdict(list)  # by `batch_first`
        recorder = context.recorder
        # `__setstate__` builds a copy, or a module that is unpickled.
        self._built_at = recorder.note_stacks(nn.Module, "__init__", "__setstate__")
        recorder.patch(nn.Module, "train", self._mode_set)
        recorder.patch(nn.Module, "_apply", self._converted)
        recorder.patch(torch, "compile", self._compiled)
        for name in _FSDP_MODULES:
            recorder.patch_on_import(name, "FSDPParam._setattr_on_modules", self._unsharded)
        nn.modules.module.register_module_module_registration_hook(self._child_added)
        nn.modules.module.register_module_parameter_registration_hook(self._parameter_added)

    def built_at(self, module: nn.Module) -> Stack:
        return self._built_at.get(module) or ()

    def modules(self) -> list[nn.Module]:
        """List the modules that are alive, in the order in which they were built or copied."""
        return list(self._built_at)

    def owner_of(self, module: nn.Module) -> tuple[int, int]:
        """Return the number of the model that owns the module, and its parameters' mask."""
        version = self._context.structure_version
        known = self._known.get(id(module))
        if known is not None and known[0]() is module and known[1] == version:
            return known[2], known[3]
        top = self.top(module)
        params = self._context.parameters.mask(module.parameters())
        number = self._describe(top) if params or top is not module else -1
        self._known[id(module)] = weakref.ref(module), version, number, params
        return number, params

    def name_parameters(self, module: nn.Module, path: str = "") -> None:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                tracked = self._context.parameters.track(parameter)
                if path or not tracked.name:
                    tracked.name = f"{path or type(module).__name__}.{name}"
                tracked.built_at = tracked.built_at or self.built_at(module)

    def unregistered_weights(self, module: nn.Module) -> list[Tensor]:
        """Track the tensor attributes that require a gradient and are not Parameters."""
        found = []
        for name, value in vars(module).items():
            if type(value) is Tensor and value.requires_grad and value.is_leaf:
                tracked = self._context.parameters.track(value)
                tracked.name = f"{type(module).__name__}.{name}"
                found.append(value)
        return found

    def top(self, module: nn.Module) -> nn.Module:
        """The outermost module that holds this one."""
        for _ in range(100):  # modules can hold each other in a circle
            ref = self._parents.get(module)
            parent = None if ref is None else ref()
            if parent is None or not any(child is module for child in parent._modules.values()):
                break
            module = parent
        return module

    def _describe(self, top: nn.Module) -> int:
        number, models = self._number(top), self._context.trace.models
        if number == len(models):
            models.append(Model(type(top).__name__))
        for path, module in top.named_modules(prefix=type(top).__name__):
            self.name_parameters(module, path)
            models[number].recurrent |= isinstance(module, nn.RNNBase | nn.RNNCellBase)
            models[number].attention |= isinstance(module, nn.MultiheadAttention)
            if isinstance(module, torch.jit.ScriptModule):
                self._context.recorder.note("the modes of layers inside TorchScript are not seen")
            for child in module.children():
                if child not in self._parents:  # a copied module runs no registration hook
                    self._parents[child] = weakref.ref(module)
        models[number].params |= self._context.parameters.mask(top.parameters())
        return number

    def _child_added(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and self._context.recorder.thread is not None:
            self._context.structure_version += 1
            self._parents[child] = weakref.ref(parent)

    def _parameter_added(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        self._context.structure_version += 1

    def _mode_set(self, module: nn.Module, /, mode: bool = True) -> Observation:
        yield MUTED
        model, _ = self.owner_of(module)
        whole = self.top(module) is module
        self._context.recorder.emit(ModeSet, model=model, training=bool(mode), whole=whole)

    def _converted(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        context.updates.digest_latest()
        before = context.parameters.mask(module.parameters())
        kinds = [(each.dtype, each.device) for each in module.parameters()]
        moving = context.parameters.among(before)
        for tracked in moving.members:
            context.updates.sampler.check_moved(tracked)
            tracked.release()  # or the old memory would outlive the move
        yield MUTED
        after = context.parameters.mask(module.parameters())
        changed = kinds != [(each.dtype, each.device) for each in module.parameters()]
        context.structure_version += 1
        if changed:
            context.updates.sampler.start_afresh(context.parameters.among(before & after))
        if after:
            context.recorder.emit(
                Conversion, params=after, changed=changed, replaced=before & ~after
            )

    def _compiled(self, *args: Any, disable: bool = False, **kwargs: Any) -> None:
        """Ignore a library that decorates functions as it is imported: they may never be called."""
        frames = self._context.recorder.library_frames()
        if all(frame.f_code.co_name != "<module>" for frame in frames):
            self._context.trace.asked_to_compile |= not disable

    def _unsharded(self, state: Any, /, parameter: Tensor) -> None:
        """FSDP2 puts an unsharded stand-in in a parameter's place while its module runs."""
        parameters = self._context.parameters
        if parameter is not state.sharded_param and parameters.find(parameter) is None:
            tracked, ref = parameters.track(state.sharded_param), weakref.ref(state)
            parameters.stand_ins[parameter] = tracked
            tracked.unreduced = lambda: _unreduced_gradient(ref())


def _unreduced_gradient(state: Any) -> Tensor | None:
    """What has piled up on the stand-in, after `set_requires_gradient_sync(False)`."""
    widened: Tensor | None = getattr(state, "unsharded_accumulated_grad", None)
    stand_in = getattr(state, "_unsharded_param", None)
    return widened if widened is not None or stand_in is None else stand_in.grad
