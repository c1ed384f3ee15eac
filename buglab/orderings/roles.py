"""What each statement of the training step was seen to do."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import libcst as cst

from buglab.analysis.wording import figure
from buglab.source.file import SourceFile, Statement
from buglab.source.names import bindings, bound_in, reads
from buglab.source.roles import wipes_gradient
from buglab.source.script import Script
from buglab.trace import events as ev

ROLES = (
    "forward",
    "loss",
    "backward",
    "unscale",
    "clip",
    "step",
    "update",
    "schedule",
    "zero_grad",
)
COMPUTING = frozenset({"forward", "loss"})
_ROLE_OF = {
    ev.Backward: "backward",
    ev.Clear: "zero_grad",
    ev.Clip: "clip",
    ev.Update: "step",
    ev.ScheduleStep: "schedule",
}


class Roles:
    def __init__(self, script: Script) -> None:
        self._script = script
        # Everything that happened while the statement ran, however deep inside it.
        self.events: dict[Statement, list[ev.Event]] = defaultdict(list)
        self.files: dict[Statement, SourceFile] = {}
        telling = (e for e in script.run.trace.events if self.of(e) or isinstance(e, ev.Forward))
        for place, events in script.places(telling).items():
            for level in place.levels:
                self.events[level.statement] += events
                self.files[level.statement] = level.file

    def of(self, event: ev.Event) -> str | None:
        if isinstance(event, ev.Forward):
            return "forward" if id(event) in self._script.run.training_ids else None
        if isinstance(event, ev.Loss):
            return "loss" if event.consumed else None
        if isinstance(event, ev.ScalerCall):
            return None if event.implicit or event.method == "scale" else event.method
        return _ROLE_OF.get(type(event))

    def in_block(self, file: SourceFile, block: Sequence[Statement]) -> list[set[str]]:
        roles = [set(filter(None, map(self.of, self.events[each]))) for each in block]
        events = [event for each in block for event in self.events[each]]
        # The probe watches one parameter, so it sees one line of several that work by hand.
        clears = any(isinstance(e, ev.Clear) and e.by_hand for e in events)
        steps = any(isinstance(e, ev.Update) and e.optimizer is None for e in events)
        for statement, own in zip(block, roles, strict=True):
            if clears and wipes_gradient(statement):
                own.add("zero_grad")
            elif steps and not own and _descends(file, statement):
                own.add("step")
        for index, own in enumerate(roles):
            if "backward" in own:
                self._add_arithmetic(file, block[: index + 1], roles)
        return roles

    def idle(self, statements: Iterable[Statement]) -> str:
        """Why they did nothing, if that was seen."""
        events = [e for each in statements for e in self.events[each] if self.of(e)]
        # The scaler skips a step that has overflowed, whatever the clip did.
        clips = [e for e in events if isinstance(e, ev.Clip) and math.isfinite(e.before)]
        calls = [e for e in events if isinstance(e, ev.ScalerCall)]
        if not events or not {self.of(e) for e in events} <= {"clip", "unscale", "update"}:
            return ""
        if any(call.enabled for call in calls) or any(c.after < c.before for c in clips):
            return ""
        if not clips:
            return "the scaler is disabled" if calls else ""
        largest = figure(max(clip.before for clip in clips))
        return f"the clip never binds (the largest gradient norm is {largest})"

    def _add_arithmetic(
        self, file: SourceFile, block: Sequence[Statement], roles: list[set[str]]
    ) -> None:
        """Tensor arithmetic leaves no event, so follow the names from the model to the backward."""
        read = [_variables(file, statement) for statement in block]
        bound = [bound_in(file, statement) for statement in block]
        needed = set(read[-1])
        feeding: list[int] = []
        for index in reversed(range(len(block) - 1)):
            if bound[index] & needed:
                feeding.insert(0, index)
                needed -= bound[index] if isinstance(block[index], cst.Assign) else set()
                needed |= read[index]

        has_module = any("forward" in own for own in roles)
        derived = set() if has_module else self._weights()
        for index in feeding:
            if any(isinstance(event, ev.Forward) for event in self.events[block[index]]):
                roles[index].add("forward")  # a teacher's too
            elif not roles[index] and read[index] & derived:
                roles[index].add("loss" if has_module else "forward")
            if roles[index] & COMPUTING:
                derived |= bound[index]
        computing = [index for index in feeding if roles[index] & COMPUTING]
        if feeding and not computing and not has_module and not roles[feeding[-1]]:
            roles[feeding[-1]].add("forward")  # the weights are hidden in a function
        for index in feeding:
            # A penalty, say. Data movement only rebinds what it reads.
            is_within = computing and computing[0] < index < computing[-1]
            if is_within and not roles[index] and not bound[index] <= read[index]:
                roles[index].add("loss")

    def _weights(self) -> set[str]:
        """The names that hold the weights, in a script that trains bare tensors."""
        run, names = self._script.run, set()
        for place in self._script.places(run.of(ev.OptimizerBuilt)):
            for call in place.frame.calls[:1]:
                names |= _variables(place.file, call.args[0] if call.args else call)
        for place in self._script.places(u for u in run.of(ev.Update) if u.optimizer is None):
            names |= _variables(place.file, place.statement)
            for outer in place.file.statements_around(place.statement):
                if isinstance(outer, cst.For) and not self._holds_backward(outer):
                    names |= _variables(place.file, outer.iter)
        return names

    def _holds_backward(self, statement: Statement) -> bool:
        return any(isinstance(event, ev.Backward) for event in self.events[statement])


def _variables(file: SourceFile, node: cst.CSTNode) -> set[str]:
    """Those that it reads, without imports and built-ins."""
    return {
        name.value
        for name in reads(file, node)
        if any(
            not isinstance(binding.node, cst.Import | cst.ImportFrom)
            for binding in bindings(file.scope_of(name), name.value)
        )
    }


def _descends(file: SourceFile, statement: Statement) -> bool:
    """`w.data -= rate * w.grad`"""
    return (
        isinstance(statement, cst.AugAssign)
        and isinstance(statement.operator, cst.SubtractAssign)
        and any(
            isinstance(node, cst.Attribute) and node.attr.value == "grad"
            for node in file.walk(statement.value)
        )
    )
