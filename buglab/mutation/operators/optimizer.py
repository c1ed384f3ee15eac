"""Mistakes with the optimizer: its settings, its scheduler, and when it is built and stepped."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import median

import libcst as cst
from libcst.helpers import parse_template_statement

from buglab.analysis.run import Run
from buglab.mutation.dormancy import rate_never_moves
from buglab.mutation.hand_written import rate_writes, rates_set_by_hand
from buglab.mutation.mutant import (
    STEP_EXAMPLE,
    Change,
    Entry,
    Group,
    delete,
    example_from,
    remove_statement,
)
from buglab.mutation.operators.model import model_classes
from buglab.source.dataflow import parameter_listing, where_received
from buglab.source.edits import (
    Edit,
    Insert,
    NotApplicable,
    Remove,
    as_line,
    parse_line,
    replace,
    rewrite_as,
    set_keyword,
)
from buglab.source.file import SourceFile, earlier_statements
from buglab.source.moves import beside, loop_edge, move, near
from buglab.source.renaming import Carrier
from buglab.source.roles import batch_loops, check_separable, epoch_loop, in_loop_with, roles_of
from buglab.source.script import (
    CallPath,
    Script,
    Slot,
    Span,
    distinct,
    first_call,
    path_to,
    sites_of,
    span_at,
)
from buglab.source.syntax import (
    argument,
    assigned_value,
    binding_scope,
    bindings,
    called_name,
    calls_within,
    dotted,
    imported_name,
    reads,
    target_of,
    text_of,
    unused_name,
)
from buglab.trace.events import OptimizerBuilt, ScalerCall, ScheduleBuilt, ScheduleStep, Update

# As when 1e3 is typed for 1e-3.
_FACTOR = "1e6"
# These set the rate from their own `max_lr`, whatever the optimizer was given.
_OVERRIDING = ("OneCycleLR", "CyclicLR")
_LAZY = ("parameters", "named_parameters", "filter", "map", "chain", "from_iterable", "iter")


def optimizers(script: Script) -> list[Span]:
    used = {update.optimizer for update in script.run.of(Update)}
    first = {each.optimizer: each for each in reversed(script.run.of(OptimizerBuilt))}
    built = (each for each in reversed(first.values()) if each.optimizer in used)
    return sites_of(script, built, "no statement builds an optimizer that is then stepped")


def _updates_by(script: Script, span: Span) -> list[Update]:
    own = {event.optimizer for event in span.events if isinstance(event, OptimizerBuilt)}
    return [update for update in script.run.of(Update) if update.optimizer in own]


def _settings(node: cst.CSTNode) -> dict[object, cst.BaseExpression]:
    """The options of a parameter group's dict. Empty for any other node."""
    found: dict[object, cst.BaseExpression] = {}
    if isinstance(node, cst.Dict):
        found = {text_of(e.key): e.value for e in node.elements if isinstance(e, cst.DictElement)}
    elif isinstance(node, cst.Call) and dotted(node.func) == ("dict",):
        found = {each.keyword.value: each.value for each in node.args if each.keyword}
    return found if "params" in found else {}


def _groups(path: CallPath) -> list[dict[object, cst.BaseExpression]]:
    """The parameter groups in the optimizer's call, or in variables and functions that it uses."""
    file = path.file

    def sources(node: cst.CSTNode, hops: int) -> Iterator[cst.CSTNode]:
        yield from file.walk(node)
        for name in reads(file, node) if hops else ():
            found = [each.node for each in bindings(file.scope_of(name), name.value)]
            if len(found) == 1 and isinstance(found[0], cst.FunctionDef):
                yield from file.walk(found[0])
            elif len(found) == 1 and isinstance(found[0], cst.Name):
                value = getattr(file.statement_of(found[0]), "value", None)
                yield from sources(value, hops - 1) if value else ()

    nodes = dict.fromkeys(node for call in path.frame.calls for node in sources(call, hops=2))
    return [group for node in nodes if (group := _settings(node))]


def _is_zero(node: cst.CSTNode | None) -> bool:
    return isinstance(node, cst.Integer | cst.Float) and node.evaluated_value == 0


def _decays(script: Script, span: Span) -> list[float]:
    settings = _updates_by(script, span)[0].settings
    return settings.weight_decays if settings else []


def _optimizers_with_exempt_group(script: Script) -> list[Span]:
    decays = ((span, _decays(script, span)) for span in optimizers(script))
    spans = (span for span, values in decays if 0 in values and any(values))
    return distinct(spans, "no optimizer exempts some of its parameters from weight decay")


def _decay_all(script: Script, span: Span) -> Change:
    decays = [group["weight_decay"] for group in _groups(span.path) if "weight_decay" in group]
    zeros = [each for each in decays if _is_zero(each)]
    if not zeros:
        raise NotApplicable("no parameter group is written with a literal `weight_decay` of 0")
    file = span.file
    beside = (d for d in decays if file.statement_of(d) is file.statement_of(zeros[0]))
    observed = cst.parse_expression(repr(max(_decays(script, span))))
    decay = next((each for each in beside if not _is_zero(each)), observed)
    return Change([replace(file, zero, decay) for zero in zeros], site=file.site_of(zeros[0]))


def _multiply(file: SourceFile, rate: cst.BaseExpression) -> list[Edit]:
    if isinstance(rate, cst.List | cst.Tuple):
        if any(isinstance(each, cst.StarredElement) for each in rate.elements):
            raise NotApplicable("some of the learning rates are unpacked with `*`")
        return [edit for each in rate.elements for edit in _multiply(file, each.value)]
    return [rewrite_as(file, rate, "{old} * " + _FACTOR)]


def _raise_max_lr(script: Script, schedule: ScheduleBuilt, groups: int) -> Change:
    path = script.locate(schedule)
    position = 1 + _OVERRIDING.index(schedule.name)
    peak = argument(first_call(path), "max_lr", position) if path else None
    if path is None or peak is None:
        raise NotApplicable("the scheduler sets the learning rate, but its call has no `max_lr`")
    if groups > 1 and not isinstance(peak, cst.BaseNumber | cst.List | cst.Tuple):
        raise NotApplicable("the scheduler's `max_lr` is a list that is built elsewhere")
    return Change(_multiply(path.file, peak), site=path.file.site_of(path.statement))


def _raise_rate(script: Script, span: Span) -> Change:
    own = {update.optimizer for update in _updates_by(script, span)}
    moves = any(update.optimizer in own for update in rates_set_by_hand(script.run))
    # With one optimizer, every assignment is to its rate, even if the value never changes.
    is_alone = own == {update.optimizer for update in script.run.of(Update)}
    writes = rate_writes(script) if moves or is_alone else []
    if moves and not writes and not any(e.optimizer in own for e in script.run.of(ScheduleBuilt)):
        raise NotApplicable("the learning rate changes, but not through a statement of the script")
    absolute = [write for write in writes if not write.is_relative]
    edits = [edit for write in absolute for edit in _multiply(write.file, write.statement.value)]
    try:
        first = _raise_initial_rate(script, span)
    except NotApplicable:
        if not edits:
            raise
        first = Change([])
    site = absolute[0].file.site_of(absolute[0].statement) if absolute else first.site
    return Change([*first.edits, *edits], site=site)


def _raise_initial_rate(script: Script, span: Span) -> Change:
    file, updates = span.file, _updates_by(script, span)
    number, first = updates[0].optimizer, updates[0].lrs
    for schedule in script.run.of(ScheduleBuilt):
        if schedule.optimizer == number and schedule.name in _OVERRIDING:
            return _raise_max_lr(script, schedule, len(set(first)))
    rates = [group["lr"] for group in _groups(span.path) if "lr" in group]
    call = first_call(span.path)
    is_torch = call is not None and imported_name(file, call).startswith("torch.optim.")
    if given := argument(call, "lr", 1 if is_torch else None):
        rates.append(given)
    if rates:
        return Change([edit for rate in rates for edit in _multiply(file, rate)])
    if call is None or not is_torch or any(each.star for each in call.args) or not any(first):
        raise NotApplicable("the call that builds the optimizer has no learning rate to edit")
    return Change([set_keyword(file, call, "lr", f"{max(first)!r} * {_FACTOR}")])


SETTINGS = (
    Entry(
        "decay-on-all-parameters",
        loops=("onecycle",),
        what="The parameter group without weight decay gets the same decay as the others.",
        why="Decay pulls biases and normalisation gains toward zero, though a gain starts at one.",
        fix="Keep one-dimensional parameters in a group with `weight_decay=0.0`.",
        find=_optimizers_with_exempt_group,
        edit=_decay_all,
        example="""
             groups = [
                 {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
            -    {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
            +    {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.1},
             ]
             optimizer = torch.optim.AdamW(groups)
        """,
    ),
    Entry(
        "lr-too-high",
        loops=(
            "spiral",
            "spiral-sgd",
            "spiral-sgd-unclipped",
            "spiral-unclipped",
            "accumulation",
            "recurrent",
        ),
        what="The learning rate is a million times too high, as with 1e3 typed for 1e-3.",
        why=(
            "Each update overshoots. If the errors compound, the weights overflow and the loss "
            "turns NaN; a clip or Adam bounds each step, so the loss may only become very large."
        ),
        fix="Lower the learning rate until the loss falls over the first updates.",
        find=optimizers,
        edit=_raise_rate,
        example="""
            -optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            +optimizer = torch.optim.SGD(model.parameters(), lr=1e-3 * 1e6)
        """,
    ),
)


def schedule_steps(script: Script) -> list[Span]:
    return roles_of(script, script.run.of(ScheduleStep), "no statement steps a scheduler")


def _nearest_update(script: Script, step: ScheduleStep) -> Update | None:
    """The nearest update by the scheduler's optimizer, or by any if a wrapper hides that one."""
    for own_only in (True, False):
        for updates in (script.before(step, Update), script.after(step, Update)):
            for update in updates:
                if update.optimizer == step.optimizer or not own_only:
                    return update
    return None


def _scheduled_update(script: Script, span: Span) -> CallPath:
    return in_loop_with(
        span, script.usual(span.of(ScheduleStep), partial(_nearest_update, script)), "update"
    )


def _batch_loop(script: Script, update: CallPath) -> int:
    """The level of the innermost loop that holds both the backward pass and the update."""
    if loops := batch_loops(script, update, script.by_path(script.run.of(Update))[update]):
        return loops[-1]
    raise NotApplicable("the optimizer's step is not inside a loop")


def _is_per_update(script: Script, span: Span, update: CallPath) -> bool:
    if _batch_loop(script, update) not in span.path.shared_loops(update):
        return False
    # Inside the batch loop, a condition may still let it run once an epoch.
    first = span.of(ScheduleStep)[0]
    own = [step for step in span.of(ScheduleStep) if step.schedule == first.schedule]
    driven = _nearest_update(script, first)
    steps = {u.step for u in script.run.of(Update) if driven and u.optimizer == driven.optimizer}
    marks = [0, *(event.step for event in own)]
    return median(len(steps.intersection(range(a + 1, b + 1))) for a, b in pairwise(marks)) <= 1


def _per_batch(script: Script, span: Span) -> Change:
    update = _scheduled_update(script, span)
    if _is_per_update(script, span, update):
        raise NotApplicable("the script already steps the scheduler on every update")
    loop = _batch_loop(script, update)
    closing = script.by_path(e for e in script.run.of(ScalerCall) if e.method == "update")
    last = next((p for p in closing if update.precedes(p) and p.shared(update) > loop), update)
    inner = range(loop + 1, len(last.levels))
    end = next((depth for depth in inner if last.levels[depth].repeats), len(last.levels) - 1)
    slots = beside(last, list(range(end, loop, -1)), after=True)
    if not slots:
        raise NotApplicable("the batch loop is a comprehension, so nothing can be inserted")
    return Change(move(script, span, slots, as_often=False))


def _per_epoch(script: Script, span: Span) -> Change:
    update = _scheduled_update(script, span)
    if not _is_per_update(script, span, update):
        raise NotApplicable("the script already steps the scheduler less often than the optimizer")
    loop = _batch_loop(script, update)
    outer = [depth for depth in update.loops if depth < loop]
    if not outer:
        raise NotApplicable("the batch loop is not inside a loop over epochs")
    slots = beside(update, list(range(loop, outer[-1], -1)), after=True)
    if not slots:
        raise NotApplicable("no statement can follow the batch loop within an epoch")
    return Change(move(script, span, slots, as_often=False))


def _before_step(script: Script, span: Span) -> Change:
    update = _scheduled_update(script, span)
    if span.path.precedes(update):
        raise NotApplicable("the script already steps the scheduler before the optimizer")
    return Change(move(script, span, near(update, span.path, after=False)))


def _rate_changes(script: Script) -> list[Span]:
    """Find the schedulers' steps, and the statements that set the learning rate by hand."""
    writes = rate_writes(script) if rates_set_by_hand(script.run) else []
    by_hand = [span_at(path_to(write.file, write.statement)) for write in writes]
    stepped = schedule_steps(script) if script.by_path(script.run.of(ScheduleStep)) else []
    return distinct(
        [*stepped, *by_hand], "no statement steps a scheduler or sets the learning rate"
    )


def _never_change(script: Script, span: Span) -> Change:
    return delete(script, span) if span.events else remove_statement(script, span)


SCHEDULING = (
    Entry(
        "scheduler-per-batch",
        Group.CORE,
        what="A scheduler that is stepped once an epoch is stepped in the batch loop.",
        why="A scheduler counts its own steps, so each batch now advances it by a whole epoch.",
        fix="Call `scheduler.step()` once after each epoch, because its length is set in epochs.",
        find=schedule_steps,
        edit=_per_batch,
        dormant=rate_never_moves,
        example="""
             for epoch in range(2):
                 for x, y in loader:
                     optimizer.zero_grad()
                     criterion(model(x), y).backward()
                     optimizer.step()
            +        scheduler.step()
            -    scheduler.step()
        """,
    ),
    Entry(
        "scheduler-per-epoch",
        Group.CORE,
        what="A scheduler that is stepped on every update is stepped once an epoch.",
        why="A scheduler counts its own steps, so each epoch now advances it by only one batch.",
        fix="Call `scheduler.step()` after every update, because its length is set in updates.",
        find=schedule_steps,
        edit=_per_epoch,
        dormant=rate_never_moves,
        example="""
             for epoch in range(2):
                 for x, y in loader:
                     optimizer.zero_grad()
                     criterion(model(x), y).backward()
                     optimizer.step()
            -        scheduler.step()
            +    scheduler.step()
        """,
    ),
    Entry(
        "scheduler-before-step",
        Group.CORE,
        what="The scheduler is stepped before the optimizer.",
        why="The scheduler replaces its first learning rate before any update has used it.",
        fix="Call `scheduler.step()` after `optimizer.step()`.",
        find=schedule_steps,
        edit=_before_step,
        dormant=rate_never_moves,
        example=example_from(
            STEP_EXAMPLE, {"scheduler": "", "optimizer.step": "scheduler.step()\n{old}"}
        ),
    ),
    Entry(
        "scheduler-never-stepped",
        loops=("onecycle",),
        what="`scheduler.step()`, or the statement that sets the learning rate, is deleted.",
        why="Only the scheduler's `step` changes the learning rate, so it keeps its first value.",
        fix="Call `scheduler.step()` after each update or each epoch, as the schedule was sized.",
        find=_rate_changes,
        edit=_never_change,
        dormant=rate_never_moves,
        example=example_from(STEP_EXAMPLE, {"scheduler": ""}),
    ),
)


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
    paths = script.by_path(_updates_by(script, span))
    if not paths:
        raise NotApplicable("no statement of the script steps this optimizer")
    update = max(paths, key=lambda path: len(paths[path]))
    loop, path = epoch_loop(script, update, paths[update]), where_received(span.path)
    if loop in path.shared_loops(update):
        raise NotApplicable("the script already builds the optimizer on every epoch")
    statement = path.statement
    target = dotted(target_of(statement))
    if not (target and isinstance(statement, cst.Assign) and statement.value in path.frame.calls):
        raise NotApplicable("the optimizer is not assigned directly to a variable")
    if spent := _exhausted_generator(path.file, statement.value):
        raise NotApplicable(f"`{spent}` is a generator, which the first optimizer uses up")
    # At the start of the epoch, a scheduler would warn that its own optimizer never stepped.
    slot = loop_edge(update, loop, after=True)
    carrier, scope = Carrier(path, slot), slot.path.frame.scope
    name, value = carrier.spell(target), carrier.carry(statement.value)
    if "." not in name and binding_scope(scope, name) is not scope:
        raise NotApplicable(f"the function with the loop over epochs cannot assign `{name}`")
    line = parse_template_statement(f"{name} = {{value}}", value=value)
    return Change([*carrier.edits, Insert(slot.file, slot.path.statement, [line], after=True)])


def _has_no_state(run: Run) -> str | None:
    if any(update.fresh_state for update in run.of(Update)) or not rate_never_moves(run):
        return None
    return "the optimizer keeps no state, and its learning rate never changes"


def _unscaled_updates(script: Script) -> list[Span]:
    updates = (each for each in script.run.of(Update) if each.optimizer is not None)
    # A GradScaler raises if its step is left out.
    plain = (each for each in updates if each.scale is None)
    return sites_of(script, plain, "no optimizer is stepped directly, without a GradScaler")


def _stop_early(script: Script, span: Span) -> Change:
    check_separable(script, span)
    file, statement = span.file, span.path.statement
    outermost = next(each for each in file.module.body if file.holds(each, statement))
    is_bare_call_in_loop = span.path.loops and isinstance(statement, cst.Expr)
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


def _replaces_layer(script: Script, path: CallPath, model: tuple[str, ...]) -> bool:
    """Whether `model.head = nn.Linear(...)` or `model[2] = ...` replaces an existing layer."""
    file, statement = path.file, path.statement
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
        and (each.function_of(name) is not path.frame.function or file.start(name) < end)
        for each in script.files.values()
        for name in each.named(target.attr.value)
    )


def _replacements(script: Script) -> list[Span]:
    """Find layers replaced before an optimizer is built. A site's event is that optimizer's."""
    list(model_classes(script))  # reads the files that define the layers
    spans = []
    for built in optimizers(script):
        if (listing := parameter_listing(built.path)) is None:
            continue
        earlier = map(built.path.at, earlier_statements(built.file, listing.path.statement))
        found = (each for each in earlier if _replaces_layer(script, each, dotted(listing.model)))
        if path := next(found, None):
            spans.append(span_at(path, built.events))
    return distinct(spans, "no layer is replaced before the optimizer is built")


def _optimizer_first(script: Script, span: Span) -> Change:
    built = script.locate(span.events[0])
    assert built is not None
    listing = parameter_listing(built)
    if listing is not None and listing.path.statement is built.statement:
        optimizer = Span(built, [built.statement], span.events)
        return Change(move(script, optimizer, [Slot(span.path, after=False)]))
    # Other statements build the parameter groups, so it is simpler to move the layer down.
    return Change(move(script, span, [Slot(built, after=True)]))


LIFETIME = (
    Entry(
        "optimizer-rebuilt-each-epoch",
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
        loops=("onecycle",),
        what="The optimizer's step is skipped after the first third of the run.",
        why="The loop still runs backward passes and logs, but the weights no longer change.",
        fix="Make sure that every batch, or every accumulation window, reaches `optimizer.step()`.",
        find=_unscaled_updates,
        edit=_stop_early,
        example=example_from(
            STEP_EXAMPLE,
            {
                "optimizer.step": "if next(step_budget, False):\n    {old}",
                "loader": "step_budget = iter([True] * 1)\n{old}",
            },
        ),
    ),
    Entry(
        "optimizer-before-layer-replaced",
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
