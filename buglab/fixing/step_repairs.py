"""Candidate edits that put the statements of a training step, or of an evaluation, in order."""

from collections import defaultdict

import libcst as cst
from libcst import matchers as m

from buglab.analysis.row_sets import training_batches
from buglab.fixing.mistake import Candidate, Candidates, Mistake, Variable, inserted, repairs
from buglab.source.dataflow import parameter_listing, where_received
from buglab.source.edits import (
    Alter,
    Edit,
    Insert,
    NotApplicable,
    Remove,
    as_line,
    from_template,
    replace,
    rewrite_as,
    torch_at,
)
from buglab.source.moves import beside, near
from buglab.source.roles import roles_of, updates_of
from buglab.source.script import CallPath, Slot, Span, first_call, span_at
from buglab.source.syntax import argument, dotted, receiver, target_of
from buglab.trace import events as ev


class _Step:
    """Where the script computes and applies the gradients of some parameters."""

    def __init__(self, mistake: Mistake, params: ev.Params) -> None:
        script = mistake.script
        if (found := updates_of(script, params)) is None:
            raise NotApplicable("no statement updates these parameters")
        self.update, updates = found
        usual = updates[:2][-1]  # the first update may come before any backward pass
        events = mistake.run.steps[usual.step - 1].events
        passes = [e for e in events if isinstance(e, ev.Backward) and e.reached & usual.params]
        if not passes:
            raise NotApplicable("no backward pass comes before the update")
        self.params, self.events = usual.params, events
        self.first_backward, self.last_backward = map(mistake.locate, (passes[0], passes[-1]))
        call = self.update.frame.call("step")
        through_scaler = ev.ScalerCall in script.kinds_at(self.update.statement)
        optimizer = argument(call, "optimizer", 0) if through_scaler else receiver(call)
        self.optimizer = Variable(self.update, optimizer)
        self.before_backward = _next_to(self.first_backward, self.update, after=False)
        self.before_update = _next_to(self.update, self.last_backward, after=False)
        closing = map(script.locate, _scaler_calls(mistake, "update")[:1])
        end = next((each for each in closing if each and self.update.precedes(each)), self.update)
        self.after_update = _next_to(end, self.last_backward, after=True)
        self.loops = self.update.shared_loops(self.last_backward)

    def beside_batch_loop(self, *, after: bool) -> list[Slot]:
        """The slots that are passed once an epoch."""
        if len(self.loops) < 2:
            return []
        return beside(self.update, list(range(self.loops[-1], self.loops[-2], -1)), after)


def _next_to(anchor: CallPath, other: CallPath, *, after: bool) -> list[Slot]:
    """The slots that are passed whenever `anchor` runs, in no loop that `other` is outside of."""
    slots = sorted(near(anchor, other, after), key=lambda slot: -len(slot.path.levels))
    return slots or [Slot(anchor, after)]


def _scaler_calls(mistake: Mistake, method: str) -> list[ev.ScalerCall]:
    return [c for c in mistake.run.of(ev.ScalerCall) if c.method == method and not c.implicit]


def _scaler(mistake: Mistake) -> Variable:
    for call in mistake.run.of(ev.ScalerCall)[:1]:
        path = mistake.locate(call)
        return Variable(path, receiver(first_call(path)))
    raise NotApplicable("the script calls no GradScaler")


def _own_statement(mistake: Mistake, kind: type[ev.Event]) -> Span:
    """The statement that causes the finding's event of this kind."""
    stack = mistake.event(kind).stack
    events = [each for each in mistake.run.of(kind) if each.stack is stack]
    return roles_of(mistake.script, events, "a library makes the call")[0]


@repairs("gradient-reused", "gradient-leak", "closure-keeps-gradient")
def _clear_for_each_update(mistake: Mistake) -> Candidates:
    step = _Step(mistake, mistake.event(ev.Update).params)
    clears = mistake.statements([e for e in mistake.run.of(ev.Clear) if e.params & step.params])
    # Another backward pass of the same step may be the one that leaks.
    before_last = _next_to(step.last_backward, step.update, after=False)
    for slots in (step.before_backward, before_last, step.after_update):
        yield from (Candidate(mistake.moved(clear, slots)) for clear in clears)
        yield Candidate(inserted(slots, "{optimizer}.zero_grad()", optimizer=step.optimizer))


@repairs("gradient-wiped")
def _move_the_clear(mistake: Mistake) -> Candidates:
    event, clear = mistake.event(ev.Clear), _own_statement(mistake, ev.Clear)
    step = _Step(mistake, event.params)
    others = (each for each in mistake.run.of(ev.Clear) if each.stack is not event.stack)
    if any(each.params & event.params for each in others):
        yield Candidate([Remove(clear.file, statement) for statement in clear.statements])
    yield Candidate(mistake.moved(clear, step.before_backward))
    yield Candidate(mistake.moved(clear, step.after_update))


@repairs("step-before-backward")
def _step_after_backward(mistake: Mistake) -> Candidates:
    step = _Step(mistake, mistake.event(ev.Update).params)
    clips = (mistake.script.locate(each) for each in step.events if isinstance(each, ev.Clip))
    later = [clip for clip in clips if clip and step.last_backward.precedes(clip)]
    slots = _next_to([step.last_backward, *later][-1], step.update, after=True)
    yield Candidate(mistake.moved(_own_statement(mistake, ev.Update), slots, as_often=True))


@repairs("optimizer-never-stepped")
def _step_the_optimizer(mistake: Mistake) -> Candidates:
    built, backward = where_received(mistake.path), mistake.locate(mistake.event(ev.Backward))
    clips = mistake.script.by_path(mistake.run.of(ev.Clip))
    last = [backward, *(clip for clip in clips if backward.precedes(clip))][-1]
    optimizer = Variable(built, target_of(built.statement))
    yield Candidate(
        inserted(_next_to(last, backward, after=True), "{optimizer}.step()", optimizer=optimizer)
    )


@repairs("clip-before-backward", "clip-after-step")
def _clip_before_the_update(mistake: Mistake) -> Candidates:
    step = _Step(mistake, mistake.event(ev.Clip).params)
    edits = mistake.moved(_own_statement(mistake, ev.Clip), step.before_update, as_often=True)
    if edits and _scaler_calls(mistake, "step") and not _scaler_calls(mistake, "unscale"):
        edits[:0] = _unscaling(mistake, step, step.before_update)
    yield Candidate(edits)


@repairs("clip-on-scaled-gradients")
def _unscale_before_the_clip(mistake: Mistake) -> Candidates:
    step = _Step(mistake, mistake.event(ev.Clip).params)
    slots = [Slot(_own_statement(mistake, ev.Clip).path, after=False)]
    slots += _next_to(mistake.path, step.update, after=False)
    calls = [call for call in _scaler_calls(mistake, "unscale") if call.params & step.params]
    yield from (Candidate(mistake.moved(late, slots)) for late in mistake.statements(calls))
    yield Candidate([] if calls else _unscaling(mistake, step, slots))


def _unscaling(mistake: Mistake, step: _Step, slots: list[Slot]) -> list[Edit]:
    template = "{scaler}.unscale_({optimizer})"
    return inserted(slots, template, scaler=_scaler(mistake), optimizer=step.optimizer)


@repairs("step-bypasses-scaler")
def _step_through_the_scaler(mistake: Mistake) -> Candidates:
    path, scaler, here = mistake.path, _scaler(mistake), Slot(mistake.path, after=True)
    if (call := path.frame.call("step")) and (optimizer := receiver(call)):
        step = from_template(f"{scaler.name_at(here)}.step({{it}})", it=optimizer)
        is_updated = _scaler_calls(mistake, "update")
        update = [] if is_updated else inserted([here], "{scaler}.update()", scaler=scaler)
        yield Candidate([replace(path.file, call, step), *update])


@repairs("loss-not-scaled")
def _scale_the_loss(mistake: Mistake) -> Candidates:
    path = mistake.path
    if loss := receiver(path.frame.call("backward")):
        scaler = _scaler(mistake).name_at(Slot(path, after=False))
        yield Candidate([rewrite_as(path.file, loss, f"{scaler}.scale({{old}})")])


def _scheduled_step(mistake: Mistake, optimizer: int) -> _Step:
    updates = (each for each in mistake.run.of(ev.Update) if each.optimizer == optimizer)
    return _Step(mistake, next((each.params for each in updates), 0))


@repairs("schedule-overrun", "schedule-underrun", "schedule-before-step")
def _move_the_schedules_step(mistake: Mistake) -> Candidates:
    step = _scheduled_step(mistake, mistake.event(ev.ScheduleStep).optimizer)
    call = _own_statement(mistake, ev.ScheduleStep)
    if mistake.finding.rule == "schedule-before-step":
        yield Candidate(
            mistake.moved(call, _next_to(step.update, call.path, after=True), as_often=True)
        )
    else:
        yield Candidate(mistake.moved(call, step.after_update))
    if mistake.finding.rule == "schedule-overrun":
        yield Candidate(mistake.moved(call, step.beside_batch_loop(after=True)))


@repairs("schedule-never-stepped")
def _step_the_schedule(mistake: Mistake) -> Candidates:
    step = _scheduled_step(mistake, mistake.event(ev.ScheduleBuilt).optimizer)
    built = where_received(mistake.path)
    scheduler = Variable(built, target_of(built.statement))
    for slots in (step.beside_batch_loop(after=True), step.after_update):
        yield Candidate(inserted(slots, "{scheduler}.step()", scheduler=scheduler))


@repairs("parameter-not-optimized")
def _finish_the_model_before_the_optimizer(mistake: Mistake) -> Candidates:
    event = mistake.event(ev.OptimizerBuilt)
    built, change = where_received(mistake.locate(event)), mistake.path
    if built.precedes(change):
        change = change.up_to(change.shared(built))
        listing = parameter_listing(built)
        before = _next_to(listing.path if listing else built, change, after=False)
        yield Candidate(mistake.moved(span_at(change, [event]), before[::-1]))
        yield Candidate(mistake.moved(span_at(built, [event]), [Slot(change, after=True)]))


@repairs("optimizer-state-reset")
def _build_the_optimizer_once(mistake: Mistake) -> Candidates:
    event, built = mistake.event(ev.OptimizerBuilt), where_received(mistake.path)
    all_built = [each for each in mistake.run.of(ev.OptimizerBuilt) if each.params == event.params]
    if len({each.lrs for each in all_built}) > 1:
        return  # building it again is how the script changes its learning rate
    update = mistake.locate(mistake.event(ev.Update))
    inner_loops = sum(depth >= update.shared(built) for depth in update.loops)
    may_be_folds = inner_loops > 1 or (inner_loops and not _get_the_same_data(mistake, all_built))
    doubt = "each fold or trial may need a new model instead" if may_be_folds else ""
    if all_built[0].stack is not event.stack:
        yield Candidate([Remove(built.file, built.statement)], doubt)
    else:
        for slot in reversed(beside(built, built.loops, after=False)):
            yield Candidate(mistake.moved(span_at(built, [event]), [slot]), doubt)


def _get_the_same_data(mistake: Mistake, built: list[ev.OptimizerBuilt]) -> bool:
    """Whether these optimizers all read one loader, or the first two read the same rows."""
    batches = defaultdict(list)
    for batch in training_batches(mistake.run):
        batches[mistake.run.optimizer_after(batch.forward)].append(batch)
    fed = [batches[each.optimizer] for each in built if each.optimizer in batches]
    loaders = {batch.source and batch.source.loader for each in fed for batch in each}
    rows = [{row for batch in each for row in batch.rows} for each in fed[:2]]
    is_one_loader = len(loaders) == 1 and None not in loaders
    return is_one_loader or (len(rows) == 2 and all(rows) and rows[0] == rows[1])


def _models(mistake: Mistake, forward: ev.Forward) -> list[Variable]:
    """The names of the model: those on which the script switches its mode, and the one it calls."""
    switches = (e for e in mistake.run.of(ev.ModeSet) if e.whole and e.model == forward.model)
    paths = mistake.script.by_path(switches)
    called = mistake.locate(forward)
    models = [Variable(each, receiver(each.frame.call("train", "eval"))) for each in paths]
    return [*models, Variable(called, getattr(first_call(called), "func", None))]


@repairs("training-in-eval-mode")
def _switch_to_train_mode(mistake: Mistake) -> Candidates:
    forward = mistake.event(ev.Forward)
    step = _Step(mistake, forward.params)
    before_loop = beside(step.update, step.loops[-1:], after=False)
    for slots in (before_loop, near(mistake.locate(forward), step.update, after=False)):
        for model in _models(mistake, forward):
            yield Candidate(inserted(slots, "{model}.train()", model=model))


def _evaluation_levels(mistake: Mistake, forward: CallPath) -> list[int]:
    """The statements that hold this evaluation and no training, from the one to edit outward.

    That one is the evaluation's loop over batches, or what holds it in the same function.
    """
    training = mistake.script.by_path([*mistake.run.training, *mistake.run.of(ev.Backward)])
    shared, levels = {level for path in training for level in path.levels}, forward.levels
    own = [depth for depth, level in enumerate(levels) if level not in shared] or [len(levels) - 1]
    frame = levels[max({*forward.loops} & {*own}, default=own[-1])].frame
    inside = (depth for depth in own if levels[depth].frame == frame)
    chosen = next((d for d in inside if not isinstance(levels[d].statement, cst.If)), own[-1])
    return own[own.index(chosen) :: -1]


@repairs("evaluation-in-train-mode")
def _switch_to_eval_mode(mistake: Mistake) -> Candidates:
    forward = mistake.event(ev.Forward)
    path = mistake.locate(forward)
    levels = _evaluation_levels(mistake, path)
    for model in _models(mistake, forward):
        if edits := inserted(beside(path, levels, after=False), "{model}.eval()", model=model):
            yield Candidate(edits)
            yield Candidate(
                edits + inserted(beside(path, levels, after=True), "{model}.train()", model=model)
            )


@repairs("graph-in-evaluation")
def _evaluate_under_no_grad(mistake: Mistake) -> Candidates:
    forwards = map(mistake.locate, mistake.events(ev.Forward))
    levels = [path.levels[_evaluation_levels(mistake, path)[0]] for path in forwards]
    file, siblings = levels[0].file, levels[0].file.siblings(levels[0].statement)
    indices = [siblings.index(each.statement) for each in levels if each.statement in siblings]
    body = siblings[min(indices) : max(indices) + 1]
    torch, edits = torch_at(file, body[0])
    guard, function = cst.parse_expression(f"{torch}.no_grad()"), file.function_of(body[0])
    if function and any(m.findall(each, m.Yield()) for each in body):
        # A `with` around a `yield` would leave gradients off in the caller too.
        decorators = [*function.decorators, cst.Decorator(guard)]
        yield Candidate(
            [*edits, replace(file, function, function.with_changes(decorators=decorators))]
        )
        return
    lines = [as_line(file, each) for each in body]
    for index, each in enumerate(body[1:], 1):  # the comments between them move too
        line = file.parent(each) if isinstance(each, cst.BaseSmallStatement) else each
        if line is not file.parent(body[index - 1]):
            above = getattr(line, "leading_lines", ())
            lines[index] = lines[index].with_changes(leading_lines=above)
            edits.append(Alter(file, line, lambda old: old.with_changes(leading_lines=())))
    block = cst.With([cst.WithItem(guard)], cst.IndentedBlock(lines))
    yield Candidate(
        [*edits, Insert(file, body[0], [block]), *(Remove(file, each) for each in body)]
    )


@repairs("sampler-epoch-stuck", "batches-repeat")
def _set_the_samplers_epoch(mistake: Mistake) -> Candidates:
    path = mistake.path
    batches = getattr(path.statement, "iter", None)
    while isinstance(batches, cst.Call) and batches.args:  # enumerate(loader), tqdm(loader)
        batches = batches.args[0].value
    for depth in path.loops[-1:]:
        loop = path.up_to(depth)
        if isinstance(loop.statement, cst.For) and dotted(loop.statement.target):
            yield Candidate(
                inserted(
                    [Slot(path, after=False), *beside(path, [depth + 1], after=False)],
                    "{loader}.sampler.set_epoch({epoch})",
                    loader=Variable(path, batches),
                    epoch=Variable(path.up_to(depth + 1), loop.statement.target),
                )
            )
