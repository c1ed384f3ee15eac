"""Running statistics of the script's own layers that go on changing in eval mode."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from buglab.probe.context import Context
from buglab.probe.observers.model_state import saved_buffers
from buglab.probe.projections import project_each
from buglab.probe.weak import WeakMap
from buglab.trace.events import Forward
from buglab.trace.model_state import Edit, StateEdit
from buglab.trace.sites import Stack

_Values = dict[str, bytes]
_EVALUATIONS_WATCHED = 2
_MOST_LINES = 2000


def _values(module: nn.Module) -> _Values:
    """torch's own layers heed their mode, or have a switch of their own, as its observers do."""
    own: dict[str, Tensor] = {
        f"{name} {tuple(buffer.shape)}": buffer
        for name, owner, buffer in saved_buffers(module)
        if not type(owner).__module__.startswith("torch.")
    }
    rows = project_each(list(own.values())).now()
    return {key: row.tobytes() for key, row in zip(own, rows, strict=True)}


def _changed(before: _Values, after: _Values) -> set[str]:
    return {key for key, value in after.items() if before.get(key, value) != value}


@dataclass
class _Module:
    evaluations: int = 0
    is_evaluating: bool = False
    changed: set[str] = field(default_factory=set)  # by the evaluation that is going on
    left: _Values = field(default_factory=dict)  # as its latest pass left them
    called_at: Stack = ()
    edit: StateEdit | None = None
    line: Stack = ()


class BufferObserver:
    def __init__(self, context: Context, found: list[StateEdit]) -> None:
        self._context, self._found = context, found
        self._modules = WeakMap[_Module]()
        self._before: _Values = {}
        context.before_forward.append(self._calling)
        context.after_forward.append(self._called)

    def _calling(self, module: nn.Module, event: Forward) -> None:
        self._before, known = {}, self._modules.get(module)
        if module.training:
            if known is not None and known.is_evaluating:
                known.is_evaluating = False
                self._before = _values(module) if known.changed else {}
                known.changed -= _changed(known.left, self._before)  # put back, or reset
            return
        if known is None:
            known = self._modules[module] = _Module()
        is_first, known.is_evaluating = not known.is_evaluating, True
        if is_first:
            known.evaluations += 1
            known.changed, known.called_at = set(), event.stack
        if known.evaluations <= _EVALUATIONS_WATCHED and (is_first or known.changed):
            self._before = _values(module)
            if known.left and not known.line and self._before:
                self._find_line(module, known)

    def _called(self, module: nn.Module, event: Forward) -> None:
        if not self._before or (known := self._modules.get(module)) is None:
            return
        changed = _changed(self._before, after := _values(module))
        if not module.training:
            known.changed |= changed
            known.left = after if known.changed else {}
        # A statistic is one that training updates too.
        elif known.edit is None and (statistics := known.changed & changed):
            name = min(statistics).partition(" ")[0]
            known.edit = StateEdit(
                Edit.BUFFER_IN_EVAL_MODE, event.step, known.line, name, known.called_at
            )
            self._found.append(known.edit)

    def _find_line(self, module: nn.Module, known: _Module) -> None:
        before = self._before

        def check(line: Stack) -> bool:
            if self._before is not before:
                return True
            if _changed(before, _values(module)):
                known.line = line
                if known.edit is not None:
                    known.edit.stack = line
            return bool(known.line)

        self._context.lines.start(check, lines=_MOST_LINES)
