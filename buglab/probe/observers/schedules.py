"""Learning-rate schedulers, including the subclasses that a script defines.

One that declares no length is asked for its rate at other steps. That happens once the run is over,
so a function with side effects cannot alter the run.
"""

import bisect
import contextlib
import functools
import gc
import io
import itertools
import math
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from buglab.probe.context import Context
from buglab.probe.frames import whole_arguments
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.recorder import MUTED, Numbering, Observation, Observer
from buglab.trace.events import Event, Restore, ScheduleBuilt, ScheduleStep, StateKind

Curve = Callable[[int], float]

_STEPS_ASKED = sorted({0, *(int(1.05**power) for power in range(340))})  # up to 15 million
_MOST_REFERENTS = 2000
_ROUNDING = 1e-14  # of the peak rate: a smaller change is float64's noise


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


class ScheduleCurves:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[ScheduleBuilt, Callable[[], Any]]] = {}  # by call stack

    def remember(self, event: ScheduleBuilt, schedule: Any) -> None:
        """Keep a twin of the schedule, unless that would keep a model alive."""
        twin = _twin(schedule)
        held = weakref.ref(schedule) if _may_hold_a_model(twin) else lambda: twin
        self._latest[id(event.stack)] = event, held

    def measure(self, events: list[Event]) -> None:
        """Fill in the horizon of each schedule that is a function of its step alone."""
        last_steps = {e.schedule: e for e in events if isinstance(e, ScheduleStep)}
        for built, held in self._latest.values():
            schedule, last = held(), last_steps.get(built.schedule)
            if schedule is None or last is None:
                continue
            rate = functools.partial(_rate_at, _twin(schedule))
            silent = io.StringIO()
            with contextlib.redirect_stdout(silent), contextlib.redirect_stderr(silent):
                if math.isclose(rate(int(last.position)), max(last.after)):
                    built.horizon = end_of_decay(rate)
                    built.holds = built.horizon is not None and rate(built.horizon + 1) > 0


def end_of_decay(rate: Curve) -> int | None:
    """Find the step at which a steady decay ends. A staircase or a restart has no such step."""
    steps, rates = _STEPS_ASKED, list(map(rate, _STEPS_ASKED))
    falls = [before > after for before, after in itertools.pairwise(rates)]
    if True not in falls:
        return None
    start = falls.index(True)
    end = next((i for i in range(start + 1, len(falls)) if not falls[i] or rates[i] <= 0), None)
    if end is None:
        return None

    def has_ended(step: int) -> bool:
        return rate(step) <= 0 or not rate(step + 1) < rate(step)

    near = range(steps[max(end - 1, start + 1)], steps[end + 1])
    horizon = near.start + bisect.bisect_left(near, True, key=has_ended)
    if horizon < 2:
        return None
    peak, (third, second, last, beyond) = rates[start], map(rate, range(horizon - 2, horizon + 2))
    is_steady = third - second > _ROUNDING * peak < second - last
    restarts = beyond - last > (peak - last) / 2 and beyond - last > 2 * (second - last)
    return horizon if is_steady and not restarts and not math.isnan(beyond) else None


def _twin(schedule: Any) -> Any:
    """Copy a schedule shallowly, with the rates of its optimizer in place of that."""
    groups = [
        {"lr": group["lr"], "initial_lr": group.get("initial_lr")}
        for group in schedule.optimizer.param_groups
    ]
    twin = object.__new__(type(schedule))
    vars(twin).update(vars(schedule), optimizer=types.SimpleNamespace(param_groups=groups))
    return twin


def _rate_at(twin: Any, step: int) -> float:
    vars(twin).update(last_epoch=step, _step_count=step + 1, _get_lr_called_within_step=True)
    try:
        return float(max(twin.get_lr()))
    except Exception:  # the user's function need not be defined at every step
        return math.nan


def _may_hold_a_model(root: object) -> bool:
    found, seen = [root], {id(root)}
    for item in itertools.islice(found, _MOST_REFERENTS):
        if issubclass(type(item), nn.Module | Optimizer):
            return True
        if type(item) is types.FunctionType:  # its globals live on in any case
            parts = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            parts = (
                [] if issubclass(type(item), type | types.ModuleType) else gc.get_referents(item)
            )
        new = [part for part in parts if gc.is_tracked(part) and id(part) not in seen]
        seen.update(map(id, new))
        found += new
    return len(found) > _MOST_REFERENTS
