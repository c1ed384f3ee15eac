"""Optimizers and GradScaler: construction, `step`, `zero_grad`, and saving and loading state."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.frames import subclasses
from buglab.probe.gradients import any_gradient, norm_of, on_backward
from buglab.probe.parameters import ParameterSet
from buglab.probe.readings import Number
from buglab.probe.recorder import MUTED, Observation, WeakMap
from buglab.trace.events import (
    Clear,
    LostWrite,
    OptimizerBuilt,
    OptimizerSettings,
    Restore,
    ScalerCall,
    Setting,
    StateKind,
    Update,
)
from buglab.trace.sites import Stack

Groups = list[dict[str, Any]]
_OWN_HOOK = -1  # torch numbers hooks from zero
_UNSEEN = "an optimizer stepped outside the main thread, where nothing is seen"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_DECAY_KEYS = ("weight_decay", "wd")
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def learning_rates(optimizer: Any) -> tuple[float, ...]:
    rates = (group.get("lr", group.get("learning_rate")) for group in optimizer.param_groups)
    return tuple([tensors.as_float(rate) for rate in rates if rate is not None])


class OptimizerObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._settings: dict[int, tuple[list[str], list[Any]]] = {}
        self._copies: list[tuple[weakref.ref[Optimizer], Stack, Groups, Groups]] = []
        recorder = context.recorder
        recorder.patch(Optimizer, "__init__", self._built)
        recorder.patch(Optimizer, "add_param_group", self._built)
        recorder.patch(Optimizer, "zero_grad", self._zero_grad)
        recorder.patch(nn.Module, "zero_grad", self._zero_grad)
        recorder.patch(Optimizer, "state_dict", self._copied)
        recorder.patch(Optimizer, "load_state_dict", self._loaded)

        # ZeroRedundancyOptimizer counts as one optimizer, and the one inside it goes unobserved.
        recorder.patch_on_import(_ZERO, "ZeroRedundancyOptimizer.__init__", self._built)
        recorder.patch_on_import(_ZERO, "ZeroRedundancyOptimizer.add_param_group", self._built)
        recorder.patch_on_import(_ZERO, "ZeroRedundancyOptimizer.load_state_dict", self._loaded)

        # torch passes the `step` of every optimizer class through this, once.
        profiled = Optimizer.profile_hook_step
        observed = staticmethod(lambda step: recorder.wrap(profiled(step), self._step, _UNSEEN))
        setattr(Optimizer, "profile_hook_step", observed)  # noqa: B010
        for kind in subclasses(Optimizer):
            if getattr(vars(kind).get("step"), "hooked", False):
                recorder.patch(kind, "step", self._step, _UNSEEN)

    def record_skipped(self, optimizer: Any) -> None:
        context = self._context
        event = self._describe(optimizer, context.parameters.of_optimizer(optimizer))
        event.skipped = True
        context.updates.record(event)

    def _built(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Observation:
        yield MUTED
        context = self._context
        params = context.parameters.of_optimizer(optimizer).mask
        listed = [id(p) for group in optimizer.param_groups for p in group["params"]]
        context.updates.in_optimizers |= params
        context.recorder.emit(
            OptimizerBuilt,
            optimizer=context.optimizer_number(optimizer),
            name=type(optimizer).__name__,
            params=params,
            duplicates=len(listed) - len(set(listed)),
            lrs=learning_rates(optimizer),
        )

    def _zero_grad(self, owner: Any, /, *args: Any, **kwargs: Any) -> Observation:
        context, parameters = self._context, self._context.parameters
        if hasattr(owner, "param_groups"):
            group = parameters.of_optimizer(owner)
        else:
            group = parameters.group(list(owner.parameters()))
        context.updates.notice_hand_updates()
        event = Clear(context.recorder.step, context.recorder.stacks.current(), group.mask)
        context.readings.then(lambda: setattr(event, "norm", norm_of(group)))
        yield MUTED
        context.gradients.measure(group.members)
        context.gradients.forget(group.mask)
        context.recorder.events.append(event)

    def _step(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        if context.updates.in_step:
            return  # a subclass or a wrapper is calling the step that it is built on
        context.updates.stop_at_limit(context.optimizer_number(optimizer))
        if self._copies:
            self._notice_lost_writes()
        group = context.parameters.of_optimizer(optimizer)
        context.updates.in_optimizers |= group.mask
        had_state = bool(_inner(optimizer).state)
        is_new = not had_state and context.optimizer_number(optimizer) not in self._settings
        rewound = is_new and context.updates.sampler.have_moved(group)

        def record(event: Update) -> None:
            event.fresh_state = not had_state and any(_inner(optimizer).state.values())
            event.rewound = rewound
            context.updates.record(event)

        hooks = (
            getattr(optimizer, f"_optimizer_step_{when}_hooks", ()) for when in ("pre", "post")
        )
        if callable(args[0] if args else kwargs.get("closure")) or any(hooks):
            yield from self._step_with_callbacks(optimizer, group, record)
            return
        event = self._describe(optimizer, group)
        # A fused optimizer is handed the scale, and skips an overflow by itself.
        overflow = getattr(optimizer, "found_inf", None)
        scale = getattr(optimizer, "grad_scale", None)
        factor = Number() if scale is None else context.readings.number(scale)
        if overflow is not None:
            overflows = context.readings.number(overflow)

            def unscale() -> None:
                event.skipped = bool(overflows.value)
                event.grad_norm /= factor.value

            context.readings.then(unscale)
        if context.updates.listeners:
            context.updates.announce_gradient(event, group, factor, ahead=True)
        yield MUTED
        if scale is not None or optimizer.defaults.get("nesterov"):
            context.gradients.measure(group.members)  # these change the gradients in place
        record(event)

    def _step_with_callbacks(
        self, optimizer: Optimizer, group: ParameterSet, record: Callable[[Update], None]
    ) -> Observation:
        """Record the update after the closure and the pre-hooks, and before the post-hooks."""
        updates = self._context.updates

        def stepped(*_: object) -> None:
            if updates.in_step:
                updates.in_step = False
                with self._context.recorder.own_work("a step"):
                    event = self._describe(optimizer, group)
                    updates.announce_gradient(event, group, Number(), ahead=False)
                    record(event)

        later: Any = getattr(optimizer, "_optimizer_step_post_hooks", None)
        if later:
            later[_OWN_HOOK] = stepped
            later.move_to_end(_OWN_HOOK, last=False)
        updates.in_step = True
        try:
            yield None
            stepped()
        finally:
            updates.in_step = False
            if later:
                del later[_OWN_HOOK]

    def _describe(self, optimizer: Any, group: ParameterSet) -> Update:
        context, gradients = self._context, self._context.gradients
        stack, number = context.recorder.stacks.current(), context.optimizer_number(optimizer)
        gradients.notice_hand_changes(group, stack)
        event, scale = Update(0, stack, number, group.mask), context.scaler_scale

        def note_gradients() -> None:
            event.with_gradient, event.grad_norm = group.mask & gradients.holding, norm_of(group)
            event.scale = None if scale is None else scale.value
            if event.with_gradient & ~gradients.ever_reached:
                context.updates.prepare(event.with_gradient)

        unreached = group.mask & ~gradients.ever_reached
        if unreached and any_gradient(context.parameters.among(unreached)):
            context.readings.flush()  # they must be sampled before their first update
        context.readings.then(note_gradients)
        event.lrs = learning_rates(optimizer)
        event.settings = self._changed_settings(number, optimizer)
        if event.settings is not None:
            decayed: list[Any] = []
            for each in optimizer.param_groups:
                decay = next(filter(None, map(each.get, _DECAY_KEYS)), 0.0)
                decayed += each["params"] if decay else []
                for parameter in each["params"]:
                    context.parameters.track(parameter).decay = _setting(decay)[0] or 0.0
            event.decayed = context.parameters.mask(decayed)
            event.decayed_vectors = context.parameters.mask(p for p in decayed if p.ndim < 2)
        return event

    def _changed_settings(self, number: int, optimizer: Any) -> OptimizerSettings | None:
        groups = optimizer.param_groups
        keys, last = self._settings.get(number) or (_setting_names(optimizer), [])
        values = [group.get(key) for group in groups for key in (*keys, *_DECAY_KEYS)]
        if len(values) == len(last) and all(map(operator.is_, values, last)):
            return None
        self._settings[number] = keys, values
        distinct = {key: {_setting(group.get(key)) for group in groups} for key in keys}
        return OptimizerSettings({key: tuple(sorted(distinct[key], key=str)) for key in keys})

    def _copied(self, optimizer: Optimizer, /) -> Observation:
        state = yield MUTED
        groups = state["param_groups"]
        stack = self._context.recorder.stacks.current()
        original = [dict(group) for group in groups]
        self._copies = [*self._copies[-7:], (weakref.ref(optimizer), stack, groups, original)]

    def _loaded(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Observation:
        self._copies.clear()
        yield MUTED
        number = self._context.optimizer_number(optimizer)
        self._context.recorder.emit(Restore, state=StateKind.OPTIMIZER, number=number)

    def _notice_lost_writes(self) -> None:
        """Record hyperparameters that were set in a `state_dict()` copy, to no effect."""
        context = self._context
        copies, self._copies = self._copies, []
        for ref, stack, groups, originals in copies:
            optimizer = ref()
            if optimizer is None:
                continue
            for group, original, live in zip(
                groups, originals, optimizer.param_groups, strict=False
            ):
                for key, written in group.items():
                    actual: Any = live.get(key)
                    numeric = isinstance(written, float) and isinstance(actual, int | float)
                    if numeric and written not in (original.get(key), actual):
                        number = context.optimizer_number(optimizer)
                        context.recorder.events.append(
                            LostWrite(context.recorder.step, stack, number, key, written, actual)
                        )


def _inner(optimizer: Any) -> Any:
    """The optimizer that has the state and the defaults: a sharded one keeps another inside."""
    inner = vars(optimizer).get("optim")
    return inner if isinstance(inner, Optimizer) else optimizer


def _setting_names(optimizer: Any) -> list[str]:
    plain = (bool, int, float, tuple, list)
    return sorted(
        key
        for key, value in _inner(optimizer).defaults.items()
        if key != "lr" and key not in _NOT_SETTINGS and isinstance(value, plain)
    )


def _setting(value: object) -> Setting:
    if isinstance(value, tuple | list):
        return tuple(number for part in value for number in _setting(part))
    return (float(value) if isinstance(value, int | float) else None,)


class ScalerObserver:
    def __init__(self, context: Context, optimizers: OptimizerObserver) -> None:
        self._context, self._optimizers = context, optimizers
        self._scales = WeakMap[Number]()
        scaler = torch.amp.GradScaler
        context.recorder.patch(scaler, "scale", self._scale)
        context.recorder.patch(scaler, "unscale_", self._unscale)
        context.recorder.patch(scaler, "step", self._step)
        context.recorder.patch(scaler, "update", self._update)
        context.recorder.patch(scaler, "load_state_dict", self._loaded)
        self._unwatch = context.recorder.patch(torch.autocast, "__init__", self._autocast_built)

    def _autocast_built(self, block: Any, /, *args: Any, **kwargs: Any) -> Observation:
        """Look at the script's first block. A library's blocks often keep a layer in float32."""
        # A subclass, such as `torch.cuda.amp.autocast`, hides its caller.
        is_users = type(block) is not torch.autocast or self._context.recorder.called_by_user()
        yield None
        if is_users:
            self._context.trace.autocast_disabled = not block._enabled
            self._unwatch()

    def _scale_of(self, scaler: Any) -> Number:
        """Get the loss scale, once for each update. `get_scale` would make the host wait."""
        scale = self._scales.get(scaler)
        if scale is None:
            held, readings = getattr(scaler, "_scale", None), self._context.readings
            scale = Number(scaler.get_scale()) if held is None else readings.number(held)
            self._scales[scaler] = scale
        return scale

    def _loaded(self, scaler: Any, /, *args: Any, **kwargs: Any) -> Observation:
        self._scales.pop(scaler, None)
        yield MUTED
        self._context.recorder.emit(Restore, state=StateKind.SCALER)

    def _scale(self, scaler: Any, /, outputs: Any) -> Observation:
        context = self._context
        scaled = yield MUTED
        context.recorder.emit(ScalerCall, method="scale", enabled=scaler.is_enabled())
        if isinstance(outputs, Tensor):
            context.losses[outputs] = True
        if scaler.is_enabled():
            scale = self._scale_of(scaler)

            def passed(_: Any) -> None:
                context.backward_scale = scale

            on_backward(filter(tensors.is_readable, tensors.operands(scaled)), passed)

    def _unscale(self, scaler: Any, /, optimizer: Any) -> Observation:
        context = self._context
        group = context.parameters.of_optimizer(optimizer)
        if scaler.is_enabled():
            context.gradients.notice_hand_changes(group, context.recorder.stacks.current())
        yield MUTED
        if scaler.is_enabled():
            context.gradients.measure(group.members)
        context.recorder.emit(
            ScalerCall,
            method="unscale",
            enabled=scaler.is_enabled(),
            params=group.mask,
            implicit=context.scaler_scale is not None,
        )

    def _step(self, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Observation:
        context, recorder = self._context, self._context.recorder
        context.updates.stop_at_limit(context.optimizer_number(optimizer))
        params = context.parameters.of_optimizer(optimizer).mask
        recorder.emit(ScalerCall, method="step", enabled=scaler.is_enabled(), params=params)
        if not scaler.is_enabled():
            return
        start = len(recorder.events)
        context.scaler_scale = self._scale_of(scaler)
        try:
            yield None
            if not any(isinstance(event, Update) for event in recorder.events[start:]):
                self._optimizers.record_skipped(optimizer)
        finally:
            context.scaler_scale = None

    def _update(self, scaler: Any, /, *args: Any, **kwargs: Any) -> Observation:
        self._scales.pop(scaler, None)
        yield MUTED
        self._context.recorder.emit(ScalerCall, method="update", enabled=scaler.is_enabled())
