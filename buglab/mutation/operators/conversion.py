"""Converting a model after its optimizer has been built."""

from dataclasses import dataclass
from functools import partial

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.mutant import Change, Entry, Group
from buglab.mutation.operators.optimizer import optimizers
from buglab.source.dataflow import PARAMETER_METHODS, parameter_listing
from buglab.source.edits import Edit, Insert, NotApplicable, Remove, parse_line, replace, torch_at
from buglab.source.file import Statement
from buglab.source.moves import beside
from buglab.source.renaming import Carrier
from buglab.source.roles import next_update
from buglab.source.script import CallPath, Frame, Script, Slot, Span
from buglab.source.syntax import called_name, dotted, is_attribute, receiver, target_of
from buglab.trace.events import Conversion, Forward, OptimizerBuilt, Update

_FLAG = "__future__.set_overwrite_module_params_on_conversion(True)"
_CONVERTING = ("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type")


@dataclass(frozen=True)
class ConversionPoint:
    """The model, and the statement above the optimizer where it is, or could be, converted."""

    path: CallPath
    model: cst.BaseExpression
    call: cst.Call | None = None  # the script's own conversion, if that is the one to move
    changes: bool = False  # that conversion changes a dtype or a device


def _own_conversion(script: Script, built: OptimizerBuilt) -> ConversionPoint | None:
    earlier = (each for each in script.before(built, Conversion) if each.params & built.params)
    event = next(earlier, None)
    if event is None or (path := script.locate(event)) is None or path.frame.detached:
        return None
    statement = path.statement
    call = getattr(statement, "value", None)
    if call not in path.frame.calls or called_name(call) not in _CONVERTING:
        return None
    model = target_of(statement) or receiver(call)
    if not isinstance(statement, cst.Assign | cst.Expr) or model is None or not dotted(model):
        return None
    return ConversionPoint(path, model, call, event.changed)


def _used_meanwhile(start: ConversionPoint, slot: Slot, there: str) -> bool:
    """Whether the model is used before the moved conversion, and so in the set-up's dtype."""
    frames = slot.path.frames
    shared = frames[min(len(start.path.frames), len(frames)) - 1]
    stretches: list[tuple[Frame, Statement | None, tuple[str, ...]]] = [
        (shared, start.path.statement, dotted(start.model))
    ]
    if shared is not frames[-1]:
        stretches.append((frames[-1], None, tuple(there.split("."))))
    for frame, since, model in stretches:
        file = frame.file
        low = file.end(since) if since is not None and file is start.path.file else (0, 0)
        for node in file.walk(frame.function.body if frame.function else file.module):
            if dotted(node) == model and low < file.start(node) < file.start(frame.statement):
                is_listed = is_attribute(file.parent(node), *PARAMETER_METHODS)
                if not is_listed and file.function_of(node) is frame.function:
                    return True
    return False


def _weight_dtypes(script: Script, built: OptimizerBuilt) -> set[str]:
    """The dtypes in which the optimizer's model trains."""
    for forward in script.after(built, Forward):
        if forward.params & built.params:
            return set(forward.dtypes) - {forward.autocast}
    # The model is never called, so only the dtypes at the end of the run are known.
    return {dtype for each in script.run.trace.cohorts_in(built.params) for dtype in each.dtypes}


def _dtype_methods(dtypes: set[str]) -> tuple[str, str]:
    """The two methods that convert such weights to another dtype, and back."""
    if dtypes & {"float16", "bfloat16"}:
        raise NotApplicable("the model is built in half precision, with no conversion to move")
    return ("float", "double") if "float64" in dtypes else ("double", "float")


def _convert_late(script: Script, span: Span, overwrite: bool) -> Change:
    built = span.of(OptimizerBuilt)[0]
    last = max(
        script.run.position(u) for u in script.run.of(Update) if u.optimizer == built.optimizer
    )
    later = (each for each in script.after(built, Conversion) if each.params & built.params)
    if any(script.run.position(each) < last for each in later):
        raise NotApplicable("the script already converts the model after building the optimizer")
    update = next_update(script, built, built.params)
    training = span.path.shared(script.locate(update) or span.path) if update else 0
    refusal = NotApplicable("the optimizer's parameters do not come from a module in a variable")
    listings = map(parameter_listing, span.path.with_callers)
    in_modules = any(cohort.in_module for cohort in script.run.trace.cohorts_in(built.params))
    listing = (
        next((ConversionPoint(*each) for each in listings if each), None) if in_modules else None
    )
    for start in filter(None, (_own_conversion(script, built), listing)):
        first = max(min(start.path.shared(span.path), len(span.path.levels) - 1), training)
        depths = [*range(first, len(span.path.levels)), *range(first - 1, training - 1, -1)]
        for slot in beside(span.path, depths, after=True):
            try:
                return _move_conversion(start, slot, overwrite, _weight_dtypes(script, built))
            except NotApplicable as error:
                refusal = error
    raise refusal


def _move_conversion(
    start: ConversionPoint, slot: Slot, overwrite: bool, dtypes: set[str]
) -> Change:
    file, statement, call = start.path.file, start.path.statement, start.call
    carrier = Carrier(start.path, slot)
    here, parts = file.code(start.model), dotted(start.model)
    there = carrier.spell(parts) if parts else file.code(carrier.carry(start.model))
    if call is not None and not start.changes and _used_meanwhile(start, slot, there):
        raise NotApplicable("the model is used between its conversion and the optimizer")
    early, late = here, there
    if call is not None:
        carried = ", ".join(file.code(carrier.carry(each)).rstrip(", \n") for each in call.args)
        early += f".{called_name(call)}({''.join(map(file.code, call.args)).strip()})"
        late += f".{called_name(call)}({carried})"
    common: list[Edit] = []
    preparation = []
    if overwrite:
        torch, common = torch_at(file, statement)
        preparation.append(f"{torch}.{_FLAG}")
    if not start.changes:
        away, back = _dtype_methods(dtypes)
        preparation.append(f"{here}.{away}()  # gives the conversion something to change")
        early, late = f"{early}.{back}()", f"{late}.{back}()"
    bare = receiver(call)
    if call is not None and bare is not None:
        only_converts = bare.deep_equals(start.model)
        common.append(Remove(file, statement) if only_converts else replace(file, call, bare))

    def lines(codes: list[str]) -> Insert:
        return Insert(file, statement, [parse_line(file, c) for c in codes], after=call is not None)

    common += [lines(preparation)] if preparation else []
    moved = Insert(slot.file, slot.path.statement, [parse_line(slot.file, late)], after=True)
    setup = [*common, lines([early])] if preparation else []
    return Change([*common, *carrier.edits, moved], setup, file.site_of(statement))


def _changes_nothing(run: Run) -> str | None:
    if any(conversion.changed for conversion in run.of(Conversion)):
        return None
    return "the conversion changes no dtype and no device"


ENTRIES = (
    Entry(
        "convert-after-optimizer",
        Group.CORE,
        what="The model's conversion to a device and dtype is moved after the optimizer is built.",
        why=(
            "The optimizer holds the Parameter objects that it was given. Whether those are still "
            "the model's depends on how the conversion is done."
        ),
        fix="Convert the model first, and build the optimizer afterwards.",
        find=optimizers,
        edit=partial(_convert_late, overwrite=False),
        dormant=_changes_nothing,
        example="""
             model = nn.Linear(4, 3, dtype=torch.float64)
            -model.float()
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            +model.float()
        """,
    ),
    Entry(
        "convert-after-optimizer-overwrite",
        Group.CORE,
        what="The late conversion runs under `set_overwrite_module_params_on_conversion(True)`.",
        why="Under this flag a conversion makes new Parameters, and the optimizer keeps the old.",
        fix="Convert the model first, and build the optimizer afterwards.",
        find=optimizers,
        edit=partial(_convert_late, overwrite=True),
        dormant=_changes_nothing,
        example="""
             model = nn.Linear(4, 3, dtype=torch.float64)
            -model.float()
            +torch.__future__.set_overwrite_module_params_on_conversion(True)
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            +model.float()
        """,
    ),
)
