"""An optimizer that is built too early, is rebuilt every epoch, or stops stepping."""

import libcst as cst
from libcst.helpers import parse_template_statement

from buglab.analysis.run import Run
from buglab.mutation.dormancy import rate_never_moves
from buglab.mutation.entry import Change, Entry, Group
from buglab.mutation.operators.conversion import parameter_listing
from buglab.mutation.operators.hyperparameters import optimizers, updates_by
from buglab.mutation.operators.layer_arguments import model_classes
from buglab.mutation.syntax import calls_within, loop_edge, target_of
from buglab.source.definitions import imported_name
from buglab.source.edits import Insert, NotApplicable, Remove, as_line, parse_line
from buglab.source.file import SourceFile, earlier_statements, statements_in
from buglab.source.moving.moves import move
from buglab.source.moving.rename_for_scope import Carrier
from buglab.source.moving.slots import Slot
from buglab.source.names import (
    assigned_value,
    binding_scope,
    bindings,
    called_name,
    dotted,
    reads,
    unused_name,
)
from buglab.source.place import Place, Span, span_at
from buglab.source.roles import check_separable, distinct, sites_of
from buglab.source.script import Script
from buglab.source.training_loop import epoch_loop
from buglab.trace.events import Update

_LAZY = ("parameters", "named_parameters", "filter", "map", "chain", "from_iterable", "iter")


def where_received(place: Place) -> Place:
    """Follow an object that a function builds and returns out to the caller that receives it."""
    while len(place.frames) > 1 and (function := place.frame.function) is not None:
        statement, last = place.statement, statements_in(function.body)[-1]
        name = dotted(target_of(statement))
        is_handed_on = isinstance(last, cst.Return) and name and dotted(last.value) == name
        is_returned = isinstance(statement, cst.Return) and statement.value in place.frame.calls
        if not is_handed_on and not is_returned:
            break
        place = Place(place.frames[:-1])
    return place


def _exhausted_generator(file: SourceFile, call: cst.CSTNode) -> str | None:
    """The name of a generator in this call, which the first optimizer has exhausted."""
    for name in reads(file, call):
        for binding in bindings(file.scope_of(name), name.value):
            value = (
                assigned_value(file, binding.node) if isinstance(binding.node, cst.Name) else None
            )
            if isinstance(value, cst.GeneratorExp) or called_name(value) in _LAZY:
                return name.value
    return None


def _rebuild(script: Script, span: Span) -> Change:
    places = script.places(updates_by(script, span))
    if not places:
        raise NotApplicable("no statement of the script steps this optimizer")
    update = max(places, key=lambda place: len(places[place]))
    loop, place = epoch_loop(script, update, places[update]), where_received(span.place)
    if loop in place.shared_loops(update):
        raise NotApplicable("the script already builds the optimizer on every epoch")
    statement = place.statement
    target = dotted(target_of(statement))
    if not (target and isinstance(statement, cst.Assign) and statement.value in place.frame.calls):
        raise NotApplicable("the optimizer is not assigned directly to a variable")
    if spent := _exhausted_generator(place.file, statement.value):
        raise NotApplicable(f"`{spent}` is a generator, which the first optimizer uses up")
    # At the start of the epoch, a scheduler would warn that its own optimizer never stepped.
    slot = loop_edge(update, loop, after=True)
    carrier, scope = Carrier(place, slot), slot.place.frame.scope
    name, value = carrier.spell(target), carrier.carry(statement.value)
    if "." not in name and binding_scope(scope, name) is not scope:
        raise NotApplicable(f"the function with the loop over epochs cannot assign `{name}`")
    line = parse_template_statement(f"{name} = {{value}}", value=value)
    return Change([*carrier.edits, Insert(slot.file, slot.place.statement, [line], after=True)])


def _has_no_state(run: Run) -> str | None:
    if any(update.fresh_state for update in run.of(Update)) or not rate_never_moves(run):
        return None
    return "the optimizer keeps no state, and its learning rate never changes"


def _updates(script: Script) -> list[Span]:
    updates = (each for each in script.run.of(Update) if each.optimizer is not None)
    # A GradScaler raises if its step is left out.
    plain = (each for each in updates if each.scale is None)
    return sites_of(script, plain, "no optimizer steps without a GradScaler")


def _stop_early(script: Script, span: Span) -> Change:
    check_separable(script, span)
    file, statement = span.file, span.place.statement
    outermost = next(each for each in file.module.body if file.holds(each, statement))
    is_bare_call_in_loop = span.place.loops and isinstance(statement, cst.Expr)
    if not is_bare_call_in_loop or not isinstance(outermost, cst.BaseCompoundStatement):
        raise NotApplicable("`optimizer.step()` is not a separate statement inside a loop")
    name, allowed = unused_name(file, "step_budget"), max(len(span.of(Update)) // 3, 1)
    budget = parse_line(file, f"{name} = iter([True] * {allowed})")
    body = cst.IndentedBlock([as_line(file, statement)])
    guarded = cst.If(cst.parse_expression(f"next({name}, False)"), body)
    return Change(
        [
            Insert(file, outermost, [budget], witnessed=False),
            Insert(file, statement, [guarded]),
            Remove(file, statement),
        ]
    )


def _replaces_layer(script: Script, place: Place, model: tuple[str, ...]) -> bool:
    """Whether `model.head = nn.Linear(...)` or `model[2] = ...` replaces an existing layer."""
    file, statement = place.file, place.statement
    if not isinstance(statement, cst.Assign) or not model:
        return False
    owner = target = statement.targets[0].target
    if not isinstance(target, cst.Attribute | cst.Subscript):
        return False
    while isinstance(owner, cst.Attribute | cst.Subscript) and dotted(owner) != model:
        owner = owner.value  # type: ignore[assignment]
    if owner is target or dotted(owner) != model:
        return False
    calls = calls_within(file, statement.value)
    if not any(imported_name(file, call).startswith("torch.nn.") for call in calls):
        return False
    if isinstance(target, cst.Subscript):
        return True
    end = file.end(statement)
    return any(
        name is not target.attr
        and isinstance(each.parent(name), cst.Attribute)
        and (each.function_of(name) is not place.frame.function or file.start(name) < end)
        for each in script.files.values()
        for name in each.named(target.attr.value)
    )


def _replacements(script: Script) -> list[Span]:
    """Find layers replaced before an optimizer is built. A site's event is that optimizer's."""
    list(model_classes(script))  # reads the files that define the layers
    spans = []
    for built in optimizers(script):
        if (listing := parameter_listing(built.place)) is None:
            continue
        earlier = map(built.place.at, earlier_statements(built.file, listing.place.statement))
        found = (each for each in earlier if _replaces_layer(script, each, dotted(listing.model)))
        if place := next(found, None):
            spans.append(span_at(place, built.events))
    return distinct(spans, "no layer is replaced before the optimizer is built")


def _optimizer_first(script: Script, span: Span) -> Change:
    built = script.place(span.events[0])
    assert built is not None
    listing = parameter_listing(built)
    if listing is not None and listing.place.statement is built.statement:
        optimizer = Span(built, [built.statement], span.events)
        return Change(move(script, optimizer, [Slot(span.place, after=False)]))
    # Other statements build the parameter groups, so it is simpler to move the layer down.
    return Change(move(script, span, [Slot(built, after=True)]))


ENTRIES = (
    Entry(
        "optimizer-rebuilt-each-epoch",
        Group.FURTHER,
        loops=("onecycle",),
        what="A new optimizer is built at the end of every epoch.",
        why=(
            "Momentum and Adam's moments restart from zero each time, and a scheduler goes on "
            "driving the first optimizer."
        ),
        fix="Build the optimizer once. To change its rate, use a scheduler or `param_groups`.",
        find=optimizers,
        edit=_rebuild,
        dormant=_has_no_state,
        example="""
             optimizer = torch.optim.Adam(model.parameters())
             for epoch in range(2):
                 for x, y in loader:
                     optimizer.zero_grad()
                     criterion(model(x), y).backward()
                     optimizer.step()
            +    optimizer = torch.optim.Adam(model.parameters())
        """,
    ),
    Entry(
        "updates-stop",
        Group.FURTHER,
        loops=("onecycle",),
        what="The optimizer's step is skipped after the first third of the run.",
        why="Backward passes and the log go on, and the weights stay as they were.",
        fix="Make sure that every batch, or every accumulation window, reaches `optimizer.step()`.",
        find=_updates,
        edit=_stop_early,
        example="""
            +step_budget = iter([True] * 1)
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
            +    if next(step_budget, False):
            +        optimizer.step()
            -    optimizer.step()
        """,
    ),
    Entry(
        "optimizer-before-layer-replaced",
        Group.FURTHER,
        loops=("accumulation",),
        what="The optimizer is built before a layer of the model is replaced.",
        why="It holds the old layer's parameters, so the new layer is never updated or cleared.",
        fix="Finish changing the model, and then build the optimizer.",
        find=_replacements,
        edit=_optimizer_first,
        example="""
             model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 10))
            +optimizer = torch.optim.Adam(model.parameters())
             model[2] = nn.Linear(8, 3)
            -optimizer = torch.optim.Adam(model.parameters())
        """,
    ),
)
