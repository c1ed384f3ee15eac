"""Find the length of a schedule that declares none, by asking it for its rate at other steps.

It is asked once the run is over, so a function with side effects cannot alter the run.
"""

import bisect
import contextlib
import functools
import gc
import io
import itertools
import math
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from buglab.trace.events import Event, ScheduleBuilt, ScheduleStep

Curve = Callable[[int], float]

_STEPS_ASKED = sorted({0, *(int(1.05**power) for power in range(340))})  # up to 15 million
_MOST_REFERENTS = 2000
_ROUNDING = 1e-14  # of the peak rate: a smaller change is float64's noise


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
