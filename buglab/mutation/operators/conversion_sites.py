"""Where a model is converted before its optimizer is built, or could be."""

import math
from dataclasses import dataclass

import libcst as cst
import numpy as np
from libcst.metadata import ComprehensionScope

from buglab.mutation.change import NotApplicable
from buglab.mutation.moving.slots import Slot
from buglab.source.file import Statement
from buglab.source.names import bound_in, called_name, dotted, home, reads, receiver
from buglab.source.place import Frame, Place
from buglab.source.script import Script
from buglab.trace.events import Backward, Conversion, Forward, OptimizerBuilt

_CONVERTING = ("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type")
_LISTING = ("parameters", "named_parameters")


@dataclass(frozen=True)
class Start:
    """Where the model is converted in good time."""

    place: Place
    model: cst.BaseExpression
    call: cst.Call | None = None  # the script's own conversion, if that is the one to move
    changes: bool = False


def own_conversion(script: Script, built: OptimizerBuilt) -> Start | None:
    earlier = (each for each in script.before(built, Conversion) if each.params & built.params)
    event = next(earlier, None)
    if event is None or (place := script.place(event)) is None or place.frame.detached:
        return None
    statement = place.statement
    call = getattr(statement, "value", None)
    if call not in place.frame.calls or called_name(call) not in _CONVERTING:
        return None
    model = statement.targets[0].target if isinstance(statement, cst.Assign) else receiver(call)
    if not isinstance(statement, cst.Assign | cst.Expr) or model is None or not dotted(model):
        return None
    return Start(place, model, call, event.changed)


def parameter_listing(place: Place) -> Start | None:
    """The first statement that lists a module's parameters for the optimizer built here."""
    file, found = place.file, None
    siblings = file.siblings(place.statement)
    wanted: set[str] = set()
    for statement in reversed(siblings[: siblings.index(place.statement) + 1]):
        if statement is not place.statement and not wanted & bound_in(file, statement):
            continue
        owners = (receiver(node) for node in file.walk(statement) if called_name(node) in _LISTING)
        model = next((each for each in owners if each and _is_nameable(place, each)), None)
        if model is not None and (found is None or model.deep_equals(found.model)):
            found = Start(place.at(statement), model)
        wanted |= {name.value for name in reads(file, statement)}
        wanted -= {name.value for name in reads(file, found.model)} if found else set()
    return found


def _is_nameable(place: Place, model: cst.BaseExpression) -> bool:
    """Can the expression be written again, in a statement of its own?"""
    file = place.file
    scopes = (home(file.scope_of(name), name.value) for name in reads(file, model))
    in_comprehension = any(isinstance(scope, ComprehensionScope) for scope in scopes)
    return not in_comprehension and not any(isinstance(n, cst.Call) for n in file.walk(model))


def used_meanwhile(start: Start, slot: Slot, there: str) -> bool:
    """A copy or a forward pass would meet the set-up's dtype, which is not the mistake."""
    frames = slot.place.frames
    shared = frames[min(len(start.place.frames), len(frames)) - 1]
    stretches: list[tuple[Frame, Statement | None, tuple[str, ...]]] = [
        (shared, start.place.statement, dotted(start.model))
    ]
    if shared is not frames[-1]:
        stretches.append((frames[-1], None, tuple(there.split("."))))
    for frame, since, model in stretches:
        file = frame.file
        low = file.end(since) if since is not None and file is start.place.file else (0, 0)
        for node in file.walk(frame.function.body if frame.function else file.module):
            if dotted(node) == model and low < file.start(node) < file.start(frame.statement):
                user = file.parent(node)
                is_listed = isinstance(user, cst.Attribute) and user.attr.value in _LISTING
                if not is_listed and file.function_of(node) is frame.function:
                    return True
    return False


def dtype_methods(script: Script) -> tuple[str, str]:
    """The methods that lead away from the weights' dtype and back. The losses' digits show it."""
    losses = np.array([b.loss for b in script.run.of(Backward) if b.loss and math.isfinite(b.loss)])
    with np.errstate(all="ignore"):
        single = losses.astype(np.float32)
    if 2 * (single != losses).sum() > len(losses):
        texts = (file.format.text for file in script.files.values())
        if any("float64" in text or "double" in text for text in texts):
            return "float", "double"
    is_coarse = len(set(losses)) > 2 and not (single.view(np.uint32) & 0x1FFF).any()
    if is_coarse and not any(forward.autocast for forward in script.run.of(Forward)):
        raise NotApplicable("the model is built in half precision, with no conversion to move")
    return "double", "float"
