"""Learning rates: schedulers, and the script's variables from which an optimizer took its rate.

A scheduler that declares no length is asked for its rate at other steps. That happens once the run
is over, so a function with side effects cannot alter the run.
"""

import ast
import bisect
import contextlib
import functools
import gc
import io
import itertools
import math
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from buglab.probe.context import Context
from buglab.probe.frames import (
    Scope,
    integer_arguments,
    last_name,
    reachable,
    statements_around,
    subclasses,
    tree_of,
    variables_in,
)
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.parameters import ParameterSet
from buglab.probe.recorder import MUTED, Numbering, Observation, Observer
from buglab.probe.updates import UpdateListener
from buglab.trace.events import (
    RateVariableChanged,
    Restore,
    ScheduleBuilt,
    ScheduleStep,
    StateKind,
    Update,
)

Curve = Callable[[int], float]

_STEPS_ASKED = sorted({0, *(int(1.05**power) for power in range(340))})  # up to 15 million
_MOST_REFERENTS = 2000
_ROUNDING = 1e-14  # of the peak rate: a smaller change is float64's noise
_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For


class ScheduleObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._number = Numbering()
        # By call stack, the latest scheduler that declares no length, and a way to get it again.
        self._curves: dict[int, tuple[ScheduleBuilt, Callable[[], Any]]] = {}
        for kind in (LRScheduler, *subclasses(LRScheduler)):
            self._watch(kind)
        setattr(LRScheduler, "__init_subclass__", classmethod(self._subclassed))  # noqa: B010

    def measure_horizons(self) -> None:
        """Fill in the horizon of each schedule that is a function of its step alone."""
        last_steps = {e.schedule: e for e in self._context.trace.of(ScheduleStep)}
        for built, held in self._curves.values():
            schedule, last = held(), last_steps.get(built.schedule)
            if schedule is None or last is None:
                continue
            rate = functools.partial(_rate_at, _shallow_copy(schedule))
            silent = io.StringIO()
            with contextlib.redirect_stdout(silent), contextlib.redirect_stderr(silent):
                if math.isclose(rate(int(last.position)), max(last.after)):
                    built.horizon = end_of_decay(rate)
                    built.holds = built.horizon is not None and rate(built.horizon + 1) > 0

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
        frames = self._context.recorder.stacks.user_frames()
        event.arguments = tuple(map(integer_arguments, reversed(frames)))
        if before is not None and before != (after := learning_rates(schedule.optimizer)):
            event.first_rates = after
        is_torchs = type(schedule).__module__.startswith("torch.")
        if event.horizon is None and (not is_torchs or type(schedule) is lr_scheduler.LambdaLR):
            copy = _shallow_copy(schedule)
            held = weakref.ref(schedule) if _may_hold_a_model(copy) else lambda: copy
            self._curves[id(event.stack)] = event, held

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
    if isinstance(schedule, lr_scheduler.LinearLR):  # a warm-up says nothing of the run's length
        return schedule.total_iters if schedule.end_factor < schedule.start_factor else None
    for kind, attribute in (
        (lr_scheduler.CosineAnnealingLR, "T_max"),
        (lr_scheduler.OneCycleLR, "total_steps"),
        (lr_scheduler.PolynomialLR, "total_iters"),
    ):
        if isinstance(schedule, kind):
            return int(getattr(schedule, attribute))
    return None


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


def _shallow_copy(schedule: Any) -> Any:
    """Copy a scheduler, with a stub that holds only the rates in place of its optimizer."""
    groups = [
        {"lr": group["lr"], "initial_lr": group.get("initial_lr")}
        for group in schedule.optimizer.param_groups
    ]
    copy = object.__new__(type(schedule))
    vars(copy).update(vars(schedule), optimizer=types.SimpleNamespace(param_groups=groups))
    return copy


def _rate_at(copy: Any, step: int) -> float:
    vars(copy).update(last_epoch=step, _step_count=step + 1, _get_lr_called_within_step=True)
    try:
        return float(max(copy.get_lr()))
    except Exception:  # the user's function need not be defined at every step
        return math.nan


def _may_hold_a_model(root: object) -> bool:
    found = enumerate(reachable([root], _referents), 1)
    return any(n > _MOST_REFERENTS or issubclass(type(e), nn.Module | Optimizer) for n, e in found)


def _referents(item: object) -> Iterator[object]:
    if type(item) is types.FunctionType:  # its globals live on in any case
        return filter(gc.is_tracked, [item.__closure__, item.__defaults__, item.__kwdefaults__])
    is_shared = issubclass(type(item), type | types.ModuleType)
    return filter(gc.is_tracked, [] if is_shared else gc.get_referents(item))


@dataclass
class _RateWatch:
    rates: tuple[float, ...]
    names: set[str]
    files: set[str]
    # By its text, each variable that may change: its expression, and the file that changes it.
    variables: dict[str, tuple[ast.expr, str]] | None = None
    held: dict[tuple[CodeType, str], float] = field(default_factory=dict)  # seen at a rate


class RateVariableObserver(UpdateListener):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_site: dict[int, _RateWatch] = {}
        self._by_optimizer: dict[int | None, _RateWatch] = {}
        context.updates.listeners.append(self)
        context.recorder.patch(Optimizer, "__init__", self._built)

    def _built(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        stacks = self._context.recorder.stacks
        if not (frames := stacks.user_frames()):
            return
        if (site := id(stacks.current())) not in self._by_site:
            rates, scope = learning_rates(optimizer), Scope(frames[0])
            given = (v for each in statements_around(frames[0])[-1:] for v in variables_in(each))
            names = {last_name(each) for each in given if scope.number(each) in rates}
            self._by_site[site] = _RateWatch(rates, names, {f.f_code.co_filename for f in frames})
        if self._by_site[site].names:
            self._by_optimizer[self._context.optimizer_number(optimizer)] = self._by_site[site]

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        watch = self._by_optimizer.get(event.optimizer)
        if watch is None or watch.variables == {}:
            return
        if event.lrs != watch.rates:
            watch.variables = {}
            return
        recorder = self._context.recorder
        frames = recorder.stacks.user_frames()
        if watch.variables is None:
            files = watch.files | {frame.f_code.co_filename for frame in frames}
            watch.variables = _changing_variables(watch.names, sorted(files))
        for frame in frames:
            scope = Scope(frame)
            for text, (node, file) in watch.variables.items():
                value, key = scope.number(node), (frame.f_code, text)
                if value is not None and value in watch.rates:
                    watch.held[key] = value
                elif value is not None and key in watch.held:
                    stack = recorder.stacks.at_line(file, node.lineno, node.col_offset)
                    has_other_use = last_name(node) not in watch.names and _is_used(text, file)
                    fields = event.optimizer, text, watch.held[key], value, has_other_use
                    recorder.events.append(RateVariableChanged(recorder.step, stack, *fields))
                    watch.variables = {}
                    return


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, _Assignment):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from filter(last_name, target.elts if isinstance(target, ast.Tuple) else [target])


def _reads(node: ast.AST, names: set[str]) -> bool:
    return any(last_name(each) in names for each in ast.walk(node))


def _is_used(variable: str, file: str) -> bool:
    """Whether anything reads the variable, apart from formatting, `print` and its own update."""
    nodes = list(ast.walk(tree_of(file)))
    passive = (
        node
        for node in nodes
        if isinstance(node, ast.JoinedStr)
        or (isinstance(node, ast.Call) and last_name(node.func) in ("print", "format"))
        or variable in map(ast.unparse, _targets(node))
    )
    others = set(nodes).difference(*map(ast.walk, passive))
    return any(last_name(node) and ast.unparse(node) == variable for node in others)


def _related_names(names: set[str], nodes: list[ast.AST]) -> set[str]:
    """Add the names that these were copied from, and then those that are computed from them."""
    keywords = (node for node in nodes if isinstance(node, ast.keyword))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    copies = [(node.arg, last_name(node.value)) for node in keywords]
    copies += [(last_name(node.targets[0]), last_name(node.value)) for node in assignments]
    names = names | {source for target, source in copies if source and target in names}
    returning = {
        function.name
        for function in nodes
        if isinstance(function, ast.FunctionDef)
        and any(isinstance(each, ast.Return) and _reads(each, names) for each in ast.walk(function))
    }
    computed = (node for node in assignments if _reads(node.value, names | returning))
    return names | {last_name(target) for node in computed for target in node.targets} - {""}


def _changing_variables(names: set[str], files: list[str]) -> dict[str, tuple[ast.expr, str]]:
    """Find the rate's variables that are assigned in a loop or twice, and where that is done."""
    nodes = {node: file for file in files for node in ast.walk(tree_of(file))}
    names = _related_names(names, list(nodes))
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    repeated = {node for loop in loops for node in ast.walk(loop)}
    assigned = [(n, target) for n in nodes for target in _targets(n) if last_name(target) in names]
    times = Counter(ast.unparse(target) for _, target in assigned)

    def likelihood(pair: tuple[ast.AST, ast.expr]) -> tuple[bool, bool, int]:
        """Rank a variable's assignments: the one that changes it comes last."""
        node, target = pair
        value = node.value if isinstance(node, ast.Assign) else None
        is_from_itself = isinstance(node, ast.AugAssign) or (
            value is not None and not last_name(value) and _reads(value, {last_name(target)})
        )
        return is_from_itself, node in repeated, target.lineno

    return {
        text: (target, nodes[node])
        for node, target in sorted(assigned, key=likelihood)
        if times[text := ast.unparse(target)] > 1 or any(likelihood((node, target))[:2])
    }
