"""Learning-rate schedulers, including the subclasses that a script defines."""

import sys
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from buglab.probe.context import Context
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.recorder import MUTED, Observation, Observer
from buglab.probe.schedule_curves import ScheduleCurves
from buglab.probe.variables import whole_arguments
from buglab.probe.weak import Numbering
from buglab.trace.events import Restore, ScheduleBuilt, ScheduleStep, StateKind


class ScheduleObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._number = Numbering()
        self.curves = ScheduleCurves()
        pending: list[type] = [LRScheduler]
        while pending:
            kind = pending.pop()
            pending += kind.__subclasses__()
            self._watch(kind)
        setattr(LRScheduler, "__init_subclass__", classmethod(self._subclassed))  # noqa: B010

    def _subclassed(self, kind: type, /, **kwargs: Any) -> None:
        super(LRScheduler, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
        self._watch(kind)

    def _watch(self, kind: type) -> None:
        observers: dict[str, Observer] = {
            "__init__": self._built,
            "step": self._step,
            "load_state_dict": self._loaded,
        }
        for name, observer in observers.items():
            if name in vars(kind):
                self._context.recorder.patch(kind, name, observer)

    def _built(self, schedule: Any, /, *args: Any, **kwargs: Any) -> Observation:
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, Optimizer))
        before = next(map(learning_rates, given), None)
        yield MUTED  # which also hides the step that a constructor makes
        is_plateau = isinstance(schedule, lr_scheduler.ReduceLROnPlateau)
        event = self._context.recorder.emit(
            ScheduleBuilt,
            schedule=self._number(schedule),
            optimizer=self._optimizer_number(schedule),
            name=type(schedule).__name__,
            horizon=_horizon(schedule),
            parts=tuple(map(self._number, getattr(schedule, "_schedulers", ()))),
            holds=isinstance(schedule, lr_scheduler.LinearLR),
            wants=schedule.mode if is_plateau else "",
        )
        frames = self._context.recorder.stacks.user_frames(sys._getframe())
        event.arguments = tuple(map(whole_arguments, reversed(frames)))
        if before is not None and before != (after := learning_rates(schedule.optimizer)):
            event.first_rates = after
        is_torchs = type(schedule).__module__.startswith("torch.")
        if event.horizon is None and (not is_torchs or type(schedule) is lr_scheduler.LambdaLR):
            self.curves.remember(event, schedule)

    def _step(self, schedule: Any, /, *args: Any, **kwargs: Any) -> Observation:
        self._context.updates.notice_hand_updates()
        before = learning_rates(schedule.optimizer)
        yield MUTED
        metric = None
        if isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
            given: Any = args[0] if args else kwargs.get("metrics")
            metric = given.item() if hasattr(given, "item") else given
        self._context.recorder.emit(
            ScheduleStep,
            schedule=self._number(schedule),
            optimizer=self._optimizer_number(schedule),
            position=float(getattr(schedule, "last_epoch", 0)),
            before=before,
            after=learning_rates(schedule.optimizer),
            metric=None if metric is None else float(metric),
        )

    def _loaded(self, schedule: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield MUTED
        number = self._number(schedule)
        self._context.recorder.emit(Restore, state=StateKind.SCHEDULER, number=number)

    def _optimizer_number(self, schedule: Any) -> int:
        number, optimizer = self._context.optimizer_number, schedule.optimizer
        # Frameworks hand out a wrapper, and step the optimizer inside it.
        for _ in range(4):
            if optimizer in number or not hasattr(optimizer, "optimizer"):
                break
            optimizer = optimizer.optimizer
        return number(optimizer)


def _horizon(schedule: Any) -> int | None:
    if isinstance(schedule, lr_scheduler.SequentialLR):
        last = _horizon(schedule._schedulers[-1])
        return None if last is None else last + max(schedule._milestones, default=0)
    if isinstance(schedule, lr_scheduler.LinearLR):  # a warm-up is no measure of the run
        return schedule.total_iters if schedule.end_factor < schedule.start_factor else None
    for kind, attribute in (
        (lr_scheduler.CosineAnnealingLR, "T_max"),
        (lr_scheduler.OneCycleLR, "total_steps"),
        (lr_scheduler.PolynomialLR, "total_iters"),
    ):
        if isinstance(schedule, kind):
            return int(getattr(schedule, attribute))
    return None
