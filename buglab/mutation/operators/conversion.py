"""Converting a model after its optimizer has been built."""

from functools import partial

from buglab.analysis.run import Run
from buglab.mutation.change import Change, NotApplicable
from buglab.mutation.entry import Entry
from buglab.mutation.moving.rename_for_scope import Carrier
from buglab.mutation.moving.slots import Slot, beside
from buglab.mutation.operators.conversion_sites import (
    Start,
    dtype_methods,
    own_conversion,
    parameter_listing,
    used_meanwhile,
)
from buglab.mutation.operators.hyperparameters import optimizers
from buglab.source.edits import Edit, Insert, Remove, parse_line, replace
from buglab.source.imports import torch_at
from buglab.source.names import called_name, dotted, receiver
from buglab.source.place import Place, Span
from buglab.source.roles import next_update
from buglab.source.script import Script
from buglab.trace.events import Conversion, OptimizerBuilt, Update

_FLAG = "__future__.set_overwrite_module_params_on_conversion(True)"
_optimizers = partial(optimizers, missing="no optimizer is built and then stepped")


def _convert_late(script: Script, span: Span, overwrite: bool) -> Change:
    built = span.events[0]
    assert isinstance(built, OptimizerBuilt)
    last = max(
        script.run.position(u) for u in script.run.of(Update) if u.optimizer == built.optimizer
    )
    later = (each for each in script.after(built, Conversion) if each.params & built.params)
    if any(script.run.position(each) < last for each in later):
        raise NotApplicable("the script already converts the model after building the optimizer")
    update = next_update(script, built, built.params)
    training = span.place.shared(script.place(update) or span.place) if update else 0
    refusal = NotApplicable("no module can be named whose parameters the optimizer is given")
    frames = span.place.frames
    listings = (parameter_listing(Place(frames[:size])) for size in range(len(frames), 0, -1))
    in_modules = any(cohort.in_module for cohort in script.run.trace.cohorts_in(built.params))
    listing = next(filter(None, listings), None) if in_modules else None
    for start in filter(None, (own_conversion(script, built), listing)):
        first = max(min(start.place.shared(span.place), len(span.place.levels) - 1), training)
        depths = [*range(first, len(span.place.levels)), *range(first - 1, training - 1, -1)]
        for slot in beside(span.place, depths, after=True):
            try:
                return _change(script, start, slot, overwrite)
            except NotApplicable as error:
                refusal = error
    raise refusal


def _change(script: Script, start: Start, slot: Slot, overwrite: bool) -> Change:
    file, statement, call = start.place.file, start.place.statement, start.call
    carrier = Carrier(start.place, slot)
    here, parts = file.code(start.model), dotted(start.model)
    there = carrier.spell(parts) if parts else file.code(carrier.carry(start.model))
    if call is not None and not start.changes and used_meanwhile(start, slot, there):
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
        away, back = dtype_methods(script)
        preparation.append(f"{here}.{away}()  # gives the conversion something to change")
        early, late = f"{early}.{back}()", f"{late}.{back}()"
    bare = receiver(call)
    if call is not None and bare is not None:
        only_converts = bare.deep_equals(start.model)
        common.append(Remove(file, statement) if only_converts else replace(file, call, bare))

    def lines(codes: list[str]) -> Insert:
        return Insert(file, statement, [parse_line(file, c) for c in codes], after=call is not None)

    common += [lines(preparation)] if preparation else []
    moved = Insert(slot.file, slot.place.statement, [parse_line(slot.file, late)], after=True)
    setup = [*common, lines([early])] if preparation else []
    return Change([*common, *carrier.edits, moved], setup, file.site_of(statement))


def _changes_nothing(run: Run) -> str | None:
    if any(conversion.changed for conversion in run.of(Conversion)):
        return None
    return "the conversion changes no dtype and no device"


ENTRIES = (
    Entry(
        "convert-after-optimizer",
        "core",
        what="The model's conversion to a device and dtype is moved after the optimizer is built.",
        why=(
            "The optimizer holds the Parameter objects that it was given. Whether those are still "
            "the model's depends on how the conversion is done."
        ),
        fix="Convert the model first, and build the optimizer afterwards.",
        find=_optimizers,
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
        "core",
        what="The same move, with `set_overwrite_module_params_on_conversion(True)` on both sides.",
        why="Under this flag a conversion makes new Parameters, and the optimizer keeps the old.",
        fix="Convert the model first, and build the optimizer afterwards.",
        find=_optimizers,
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
